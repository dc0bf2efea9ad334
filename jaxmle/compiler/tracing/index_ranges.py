"""Derive from a program's structure the range that each column must be in for no index to be out of bounds."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmle.compiler.jax_compat import (
    CALL_PRIMITIVES,
    CUSTOM_CALL_PRIMITIVES,
    JaxprEqn,
    Literal,
    Program,
    decode_loop,
    get_aval,
    get_body,
)
from jaxmle.compiler.tracing.index_rewrite import PARAMETER_DEPENDENCY, depends_only_on_data, find_index_inputs
from jaxmle.compiler.tracing.jaxprs import Dependencies, propagate_dependencies

#: Each element of the result of one of these is an element of its input.
_REARRANGING_PRIMITIVES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "slice", "rev", "transpose", "copy"})
_PRIMITIVES_WITH_BODY = CALL_PRIMITIVES | CUSTOM_CALL_PRIMITIVES | {"scan"}


class _ShiftedColumn(NamedTuple):
    """An array whose elements are those of `column` plus `offset`, or if `is_sign_test`, whether those are negative."""

    column: Hashable
    offset: float
    is_sign_test: bool = False


def find_index_ranges(
    program: Program, input_dependencies: Sequence[Dependencies]
) -> list[tuple[Hashable, float, float]] | None:
    """Return `(column, minimum, maximum)` for each index that is computed from the data alone.

    The result is None unless every such index is one column plus a constant. Each of `input_dependencies` is
    `PARAMETER_DEPENDENCY`, or holds the name of one column.
    """
    forms: dict[Any, _ShiftedColumn | None] = {
        var: _ShiftedColumn(next(iter(dependencies)), 0)
        for var, dependencies in zip(program.jaxpr.invars, input_dependencies, strict=True)
        if dependencies != PARAMETER_DEPENDENCY
    }
    ranges: list[Any] = []

    def record_ranges(eqn: JaxprEqn, dependencies: list[Dependencies]) -> None:
        name = eqn.primitive.name
        input_forms = [None if isinstance(atom, Literal) else forms.get(atom) for atom in eqn.invars]
        for position, bounds in find_index_inputs(eqn).items():
            if depends_only_on_data(dependencies[position]):
                if (form := input_forms[position]) and not form.is_sign_test:
                    ranges.append((form.column, -form.offset, bounds.max_indices.min() - form.offset))
                else:
                    ranges.append(None)
        output_form = _propagate_form(eqn, input_forms)
        forms.update(dict.fromkeys(eqn.outvars, output_form))
        if output_form and name == "select_n":
            ranges.append((output_form.column, -output_form.offset, math.inf))
        if name == "scan":
            loop = decode_loop(eqn)
            input_forms[loop.carry] = [None] * loop.carry_count
        if name in _PRIMITIVES_WITH_BODY:
            forms.update(zip(get_body(eqn).jaxpr.invars, input_forms, strict=True))

    propagate_dependencies(program.jaxpr, input_dependencies, record_ranges)
    return None if None in ranges else ranges


def _propagate_form(eqn: JaxprEqn, input_forms: list[_ShiftedColumn | None]) -> _ShiftedColumn | None:
    """Return the output of `eqn` as a shifted column, or None if it is not known to be one."""
    name, form = eqn.primitive.name, input_forms[0] if input_forms else None
    if form is None:
        return None
    if name == "select_n":  # the wraparound of a negative index, which has no effect if no element is negative
        is_wraparound = (
            form.is_sign_test and len(input_forms) == 3 and input_forms[1] == form._replace(is_sign_test=False)
        )
        return input_forms[1] if is_wraparound else None
    if name in _REARRANGING_PRIMITIVES:
        return form
    if form.is_sign_test:
        return None
    if name == "convert_element_type":
        is_integer = get_aval(eqn.invars[0]).dtype.kind in "bi"
        return form if is_integer and eqn.params["new_dtype"].name in ("int32", "int64") else None
    if name in ("add", "sub", "lt") and isinstance(operand := eqn.invars[1], Literal) and not np.ndim(operand.val):
        if name == "lt":
            return form._replace(is_sign_test=True) if operand.val == 0 else None
        return form._replace(offset=form.offset + float(operand.val) * (1 if name == "add" else -1))
    return None
