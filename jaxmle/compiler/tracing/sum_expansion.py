"""Recover the terms of a likelihood that returns their sum.

Terms can be masked and a sum cannot, so this lets groups of different lengths share one program.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.compiler.jax_compat import (
    CALL_PRIMITIVES,
    JaxprEqn,
    Literal,
    Program,
    decode_loop,
    get_aval,
    get_body,
    get_branches,
    get_scan_options,
)
from jaxmle.compiler.tracing.interpreter import Interpreter, get_arrays
from jaxmle.compiler.tracing.jaxprs import NO_DEPENDENCIES, TrackedArray

#: The primitives that pass on an accumulator with the coefficient 1, each with whether its operands hold it.
_ACCUMULATING_USES = frozenset(
    {
        ("add", True, False),
        ("add", False, True),
        ("sub", True, False),
        ("convert_element_type", True),
        ("select_n", False, True, True),
    }
)


def expand_sum(program: Program) -> tuple[Program, float]:
    """Return a program for an array `terms`, and `factor`, such that the output of `program` is `factor * sum(terms)`.

    A scalar output is followed back through negations, constant factors, sums and the accumulator of a `scan`.
    """
    jaxpr, consts = program
    producers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
    var, factor = jaxpr.outvars[0], 1.0
    while not isinstance(var, Literal) and var in producers and not var.aval.shape:
        eqn, name = producers[var], producers[var].primitive.name
        if name in CALL_PRIMITIVES:
            return expand_sum(Interpreter().retrace_program(program))  # which inlines the calls
        if name == "scan" and _is_accumulator(eqn, carry_index := eqn.outvars.index(var)):
            equation_count = next(k for k, other in enumerate(jaxpr.eqns) if other is eqn) + 1
            truncated = Program(jaxpr.replace(outvars=[var], eqns=jaxpr.eqns[:equation_count]), consts)
            return SumExpansionPass(eqn, carry_index).retrace_program(truncated), factor
        inputs = sorted(eqn.invars, key=lambda atom: isinstance(atom, Literal))
        if not inputs or inputs[0].aval.dtype != np.float64:
            break
        if name == "neg":
            factor = -factor
        elif name == "mul" and isinstance(inputs[1], Literal):
            factor *= float(inputs[1].val)
        elif name not in ("reduce_sum", "convert_element_type"):
            break
        var = inputs[0]
    return Program(jaxpr.replace(outvars=[var]), consts), factor


def _is_accumulator(scan: JaxprEqn, carry_index: int) -> bool:
    """Return whether entry `carry_index` of the carry starts at zero, is only added to, and affects no other value."""
    loop = decode_loop(scan)
    body, initial = loop.body.jaxpr, scan.invars[loop.carry][carry_index]
    if not isinstance(initial, Literal) or initial.val != 0:
        return False
    flags = _track_accumulator(body, [var is body.invars[loop.carry][carry_index] for var in body.invars])
    return flags == [index == carry_index for index in range(len(body.outvars))]


def _track_accumulator(jaxpr: Any, input_flags: list[bool]) -> list[bool] | None:
    """Return whether each output of `jaxpr` is the flagged input plus an increment, or None if it has another use."""
    holders = set(compress(jaxpr.invars, input_flags))

    def get_flags(atoms: Sequence[Any]) -> list[bool]:
        return [not isinstance(atom, Literal) and atom in holders for atom in atoms]

    for eqn in jaxpr.eqns:
        name, flags = eqn.primitive.name, get_flags(eqn.invars)
        if not any(flags):
            continue
        if name in CALL_PRIMITIVES:
            output_flags = _track_accumulator(get_body(eqn).jaxpr, flags)
        elif name == "cond":
            first, *others = (_track_accumulator(branch.jaxpr, flags[1:]) for branch in get_branches(eqn))
            output_flags = first if all(other == first for other in others) else None
        else:
            is_accumulation = (name, *flags) in _ACCUMULATING_USES and get_aval(eqn.outvars[0]).dtype == np.float64
            output_flags = [True] if is_accumulation else None
        if output_flags is None:
            return None
        holders.update(compress(eqn.outvars, output_flags))
    return get_flags(jaxpr.outvars)


class SumExpansionPass(Interpreter):
    """Replaces the accumulator at `carry_index` of the equation `scan` with the stack of its increments.

    The accumulator is reset to zero in each iteration, so that its value at the end of the body is the increment.
    """

    def __init__(self, scan: JaxprEqn, carry_index: int) -> None:
        self.scan, self.carry_index = scan, carry_index

    def run_scan(self, eqn: JaxprEqn, inputs: list[TrackedArray]) -> list[TrackedArray]:
        if eqn is not self.scan:
            return super().run_scan(eqn, inputs)
        loop = decode_loop(eqn)

        def run_iteration(carry: list[Any], slices: list[Any]) -> tuple[list[Any], Any]:
            varying_inputs = [TrackedArray(array, NO_DEPENDENCIES) for array in (*carry, *slices)]
            outputs = get_arrays(self.run_program(loop.body, [*inputs[loop.body_constants], *varying_inputs]))
            increment, outputs[self.carry_index] = outputs[self.carry_index], jnp.zeros(())
            return outputs[: loop.carry_count], increment

        arrays = get_arrays(inputs)
        _, terms = jax.lax.scan(run_iteration, arrays[loop.carry], arrays[loop.scanned], **get_scan_options(eqn))
        return [TrackedArray(terms, NO_DEPENDENCIES)] * len(eqn.outvars)  # only the accumulator's output is used
