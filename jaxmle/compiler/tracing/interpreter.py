"""The base class of the passes that rewrite a jaxpr by evaluating it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxmle.compiler.jax_compat import (
    CALL_PRIMITIVES,
    JaxprEqn,
    Literal,
    Program,
    decode_loop,
    evaluate_equation,
    get_body,
    get_branches,
    get_scan_options,
    get_specs,
)
from jaxmle.compiler.tracing.jaxprs import (
    NO_DEPENDENCIES,
    Dependencies,
    TrackedArray,
    find_cond_dependencies,
    find_loop_dependencies,
    merge_dependencies,
    trace_program,
)


def get_arrays(values: Sequence[TrackedArray]) -> list[Any]:
    return [value.array for value in values]


def get_dependencies(values: Sequence[TrackedArray]) -> list[Dependencies]:
    return [value.dependencies for value in values]


class Interpreter:
    """Evaluates a program one equation at a time, inside its calls and scans too, and tracks dependencies.

    A subclass overrides `wrap_constant`, `rewrite_inputs`, `run_equation` or `run_scan` to change the program.
    """

    #: The call primitives that are replaced by their bodies.
    inlined_primitives = CALL_PRIMITIVES

    def run_program(self, program: Program, args: Sequence[TrackedArray]) -> list[TrackedArray]:
        jaxpr = program.jaxpr
        environment = dict(zip(jaxpr.constvars, map(self.wrap_constant, program.consts), strict=True))
        environment.update(zip(jaxpr.invars, args, strict=True))

        def read_atom(atom: Any) -> TrackedArray:
            return self.wrap_constant(atom.val) if isinstance(atom, Literal) else environment[atom]

        for eqn in jaxpr.eqns:
            name, inputs = eqn.primitive.name, self.rewrite_inputs(eqn, [read_atom(atom) for atom in eqn.invars])
            if name in self.inlined_primitives:
                outputs = self.run_program(get_body(eqn), inputs)
            else:
                outputs = self.run_scan(eqn, inputs) if name == "scan" else self.run_equation(eqn, inputs)
            environment.update(zip(eqn.outvars, outputs, strict=True))
        return [read_atom(atom) for atom in jaxpr.outvars]

    def retrace_program(self, program: Program) -> Program:
        """Return the trace of this interpreter's evaluation of `program`."""

        def compute_outputs(*args: Any) -> list[Any]:
            return get_arrays(self.run_program(program, [TrackedArray(arg, NO_DEPENDENCIES) for arg in args]))

        return trace_program(compute_outputs, *get_specs(program.jaxpr.invars))

    def wrap_constant(self, array: Any) -> TrackedArray:
        """Return the value of a literal or of a captured constant."""
        return TrackedArray(array, NO_DEPENDENCIES)

    def rewrite_inputs(self, eqn: JaxprEqn, inputs: list[TrackedArray]) -> list[TrackedArray]:
        """Return the inputs to evaluate `eqn` on. This is called for every equation, calls and scans included."""
        return inputs

    def run_equation(self, eqn: JaxprEqn, inputs: list[TrackedArray]) -> list[TrackedArray]:
        """Return the outputs of an equation that is neither an inlined call nor a `scan`."""
        dependencies = merge_dependencies(get_dependencies(inputs))
        return [TrackedArray(array, dependencies) for array in evaluate_equation(eqn, *get_arrays(inputs))]

    def run_scan(self, eqn: JaxprEqn, inputs: list[TrackedArray]) -> list[TrackedArray]:
        loop = decode_loop(eqn)
        dependencies = find_loop_dependencies(loop, get_dependencies(inputs))
        stacked_dependencies: list[Dependencies] = []

        def run_iteration(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            varying_inputs = map(TrackedArray, [*carry, *slices], dependencies[loop.carry.start :], strict=True)
            outputs = self.run_program(loop.body, [*inputs[loop.body_constants], *varying_inputs])
            stacked_dependencies[:] = get_dependencies(outputs[loop.carry_count :])
            return get_arrays(outputs[: loop.carry_count]), get_arrays(outputs[loop.carry_count :])

        arrays = get_arrays(inputs)
        carry, stacked = jax.lax.scan(run_iteration, arrays[loop.carry], arrays[loop.scanned], **get_scan_options(eqn))
        return list(
            map(TrackedArray, [*carry, *stacked], [*dependencies[loop.carry], *stacked_dependencies], strict=True)
        )


class ControlFlowInterpreter(Interpreter):
    """An interpreter that also enters the programs of `cond` and `while`."""

    def run_equation(self, eqn: JaxprEqn, inputs: list[TrackedArray]) -> list[TrackedArray]:
        match eqn.primitive.name:
            case "cond":
                return self._run_cond(eqn, inputs)
            case "while":
                return self._run_while(eqn, inputs)
        return super().run_equation(eqn, inputs)

    def _run_cond(self, eqn: JaxprEqn, inputs: list[TrackedArray]) -> list[TrackedArray]:
        def run_branch(branch: Program) -> list[Any]:
            return get_arrays(self.run_program(branch, inputs[1:]))

        outputs = jax.lax.switch(
            inputs[0].array, [functools.partial(run_branch, branch) for branch in get_branches(eqn)]
        )
        return list(map(TrackedArray, outputs, find_cond_dependencies(eqn, get_dependencies(inputs)), strict=True))

    def _run_while(self, eqn: JaxprEqn, inputs: list[TrackedArray]) -> list[TrackedArray]:
        loop = decode_loop(eqn)
        carry_dependencies = find_loop_dependencies(loop, get_dependencies(inputs))[loop.carry]

        def run_on_carry(program: Any, constants: slice, carry: list[Any]) -> list[Any]:
            args = [*inputs[constants], *map(TrackedArray, carry, carry_dependencies, strict=True)]
            return get_arrays(self.run_program(program, args))

        def evaluate_condition(carry: list[Any]) -> Any:
            return run_on_carry(loop.condition, loop.condition_constants, carry)[0]

        def run_iteration(carry: list[Any]) -> list[Any]:
            next_carry = run_on_carry(loop.body, loop.body_constants, carry)
            if not jnp.ndim(is_running := evaluate_condition(carry)):
                return next_carry
            # Under `vmap` the condition has the leading axes of the carry, and the finished entries keep their values.
            return [jnp.where(is_running.T, new.T, old.T).T for new, old in zip(next_carry, carry, strict=True)]

        outputs = jax.lax.while_loop(
            lambda carry: jnp.any(evaluate_condition(carry)), run_iteration, get_arrays(inputs[loop.carry])
        )
        return list(map(TrackedArray, outputs, carry_dependencies, strict=True))
