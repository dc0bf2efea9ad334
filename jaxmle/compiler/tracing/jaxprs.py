"""Traverse and evaluate a jaxpr, and track which of its inputs each value depends on."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxmle.compiler.jax_compat import (
    CALL_PRIMITIVES,
    CUSTOM_CALL_PRIMITIVES,
    JaxprEqn,
    Literal,
    LoopStructure,
    Program,
    decode_loop,
    evaluate_jaxpr,
    get_body,
    get_branches,
    is_callback,
    iterate_nested_jaxprs,
    make_program,
    prune_program,
)

#: The labels of the inputs that a value depends on. The caller chooses the labels.
Dependencies = frozenset[Hashable]
NO_DEPENDENCIES: Dependencies = frozenset()


class TrackedArray(NamedTuple):
    """An array with the labels of the inputs that it depends on."""

    array: Any
    dependencies: Dependencies


def trace_program(function: Callable[..., Any], *specs: Any) -> Program:
    """Return the program of `function` for arguments with the shapes and dtypes of `specs`."""
    return make_program(jax.make_jaxpr(function)(*specs))


def evaluate_program(program: Program, *arrays: Any) -> list[Any]:
    return evaluate_jaxpr(program.jaxpr, program.consts, arrays)


def remove_dead_code(program: Program) -> Program:
    """Return `program` without the equations that no output depends on. It keeps all its inputs."""
    return prune_program(program, required_inputs=True)[0]


def iterate_equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """Yield every equation of `jaxpr` and of the jaxprs nested in it."""
    for eqn in jaxpr.eqns:
        yield eqn
        for nested_jaxpr in iterate_nested_jaxprs(eqn):
            yield from iterate_equations(nested_jaxpr)


def has_callback(program: Program) -> bool:
    """Return whether `program` calls Python, to print or to compute."""
    return any(map(is_callback, iterate_equations(program.jaxpr)))


def merge_dependencies(dependencies: Iterable[Dependencies]) -> Dependencies:
    return NO_DEPENDENCIES.union(*dependencies)


def propagate_dependencies(
    jaxpr: Any,
    input_dependencies: Sequence[Dependencies],
    visit_equation: Callable[[JaxprEqn, list[Dependencies]], None] | None = None,
    enter: frozenset[str] = CALL_PRIMITIVES | CUSTOM_CALL_PRIMITIVES,
) -> list[Dependencies]:
    """Return the dependencies of each output of `jaxpr`, by forward data-flow analysis.

    Args:
        jaxpr: An open jaxpr.
        input_dependencies: The dependencies of each of its inputs.
        visit_equation: Called once for each equation that is analyzed, with the dependencies of its inputs.
        enter: The call primitives whose bodies are analyzed, as those of loops and branches always are. Each output
            of any other equation depends on all its inputs.
    """
    environment = dict(zip(jaxpr.invars, input_dependencies, strict=True))

    def get_dependencies(atom: Any) -> Dependencies:
        return NO_DEPENDENCIES if isinstance(atom, Literal) else environment.get(atom, NO_DEPENDENCIES)

    for eqn in jaxpr.eqns:
        name, inputs = eqn.primitive.name, [get_dependencies(atom) for atom in eqn.invars]
        if visit_equation:
            visit_equation(eqn, inputs)
        if name in enter:
            outputs = propagate_dependencies(get_body(eqn).jaxpr, inputs, visit_equation, enter)
        elif name in ("scan", "while"):
            loop = decode_loop(eqn)
            inputs = find_loop_dependencies(loop, inputs)
            outputs = propagate_dependencies(
                loop.body.jaxpr, inputs[loop.body_constants.start :], visit_equation, enter
            )
            outputs[: loop.carry_count] = inputs[loop.carry]
        elif name == "cond":
            outputs = find_cond_dependencies(eqn, inputs, visit_equation, enter)
        else:
            outputs = [merge_dependencies(inputs)] * len(eqn.outvars)
        environment.update(zip(eqn.outvars, outputs, strict=True))
    return [get_dependencies(atom) for atom in jaxpr.outvars]


def find_cond_dependencies(
    eqn: JaxprEqn,
    input_dependencies: Sequence[Dependencies],
    visit_equation: Callable[[JaxprEqn, list[Dependencies]], None] | None = None,
    enter: frozenset[str] = CALL_PRIMITIVES | CUSTOM_CALL_PRIMITIVES,
) -> list[Dependencies]:
    """Return the dependencies of each output of a `cond`: those in any branch, and those of the branch index."""
    branch_index, *operands = input_dependencies
    branch_outputs = [
        propagate_dependencies(branch.jaxpr, operands, visit_equation, enter) for branch in get_branches(eqn)
    ]
    return [merge_dependencies([branch_index, *outputs]) for outputs in zip(*branch_outputs, strict=True)]


def find_loop_dependencies(loop: LoopStructure, input_dependencies: Sequence[Dependencies]) -> list[Dependencies]:
    """Return `input_dependencies`, with those of the carry extended to their fixed point over all iterations."""
    inputs = list(input_dependencies)
    if loop.condition:  # the iteration count can depend on any input
        inputs[loop.carry] = [merge_dependencies(inputs)] * loop.carry_count
    while True:
        outputs = propagate_dependencies(loop.body.jaxpr, inputs[loop.body_constants.start :])
        next_carry = [current | output for current, output in zip(inputs[loop.carry], outputs, strict=False)]
        if next_carry == inputs[loop.carry]:
            return inputs
        inputs[loop.carry] = next_carry
