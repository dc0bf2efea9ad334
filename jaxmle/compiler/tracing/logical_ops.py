"""Give `~`, `&`, `|` and `^` their logical meaning where they are applied to integer columns.

The bitwise `~` maps 0 and 1 to -1 and -2, which are both true. Passing such a column as booleans would fix that, but a
boolean cannot be an index, and the sum of two is their disjunction. So it stays an integer, and the operators change.

Here the dependencies of an integer value are the integer columns that it is computed from by integer operations. A
shift has none, since it shows that the integers are bit fields.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxmle.compiler.indexed_access import is_indexed_access
from jaxmle.compiler.jax_compat import (
    CALL_PRIMITIVES,
    CUSTOM_CALL_PRIMITIVES,
    JaxprEqn,
    Program,
    get_aval,
    get_body,
    get_specs,
)
from jaxmle.compiler.tracing.interpreter import ControlFlowInterpreter, get_arrays, get_dependencies
from jaxmle.compiler.tracing.jaxprs import (
    NO_DEPENDENCIES,
    Dependencies,
    TrackedArray,
    iterate_equations,
    merge_dependencies,
    trace_program,
)

_LOGICAL_FUNCTIONS: dict[str, Any] = {
    "not": jnp.logical_not,
    "and": jnp.logical_and,
    "or": jnp.logical_or,
    "xor": jnp.logical_xor,
}
#: The dependency of every boolean value, and so of an integer that is promoted from one.
_BOOLEAN_DEPENDENCY: Dependencies = frozenset({object()})


def rewrite_logical_ops(program: Program, input_dependencies: Sequence[Dependencies]) -> tuple[Program, Dependencies]:
    """Return `program` with logical operators on integer columns, and the labels of the columns that they apply to.

    `input_dependencies` has the label of each input that is a column, and is empty for any other input.
    """
    if not _has_bitwise_op(program):
        return program, NO_DEPENDENCIES
    rewriter, input_vars = _LogicalOpPass(), program.jaxpr.invars
    dependencies = list(map(_restrict_to_integers, input_vars, input_dependencies, strict=True))

    def compute_outputs(*arrays: Any) -> list[Any]:
        return get_arrays(rewriter.run_program(program, list(map(TrackedArray, arrays, dependencies, strict=True))))

    rewritten_program = trace_program(compute_outputs, *get_specs(input_vars))
    return rewritten_program if rewriter.mask_labels else program, rewriter.mask_labels


def _is_integer(var: Any) -> bool:
    return bool(jnp.issubdtype(get_aval(var).dtype, jnp.integer))


def _is_bitwise_op(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _LOGICAL_FUNCTIONS and _is_integer(eqn.outvars[0])


def _has_bitwise_op(program: Program) -> bool:
    return any(map(_is_bitwise_op, iterate_equations(program.jaxpr)))


def _restrict_to_integers(var: Any, dependencies: Dependencies) -> Dependencies:
    if _is_integer(var):
        return dependencies
    return _BOOLEAN_DEPENDENCY if get_aval(var).dtype == bool else NO_DEPENDENCIES


class _LogicalOpPass(ControlFlowInterpreter):
    inlined_primitives = frozenset()  # other passes recognize some calls by name, so few are inlined

    def __init__(self) -> None:
        self.mask_labels = NO_DEPENDENCIES

    def run_equation(self, eqn: JaxprEqn, inputs: list[TrackedArray]) -> list[TrackedArray]:
        name, input_dependencies = eqn.primitive.name, get_dependencies(inputs)
        labels = merge_dependencies(input_dependencies) - _BOOLEAN_DEPENDENCY
        if labels and name in CALL_PRIMITIVES | CUSTOM_CALL_PRIMITIVES and _has_bitwise_op(get_body(eqn)):
            return self.run_program(get_body(eqn), inputs)
        if labels and _is_bitwise_op(eqn) and all(input_dependencies):  # `flags & 4` stays bitwise
            self.mask_labels |= labels
            result = _LOGICAL_FUNCTIONS[name](*get_arrays(inputs))
            return [TrackedArray(result.astype(get_aval(eqn.outvars[0]).dtype), labels)]
        outputs = super().run_equation(eqn, inputs)
        if name.startswith("shift_") or is_indexed_access(eqn):
            dependencies = input_dependencies[0] if is_indexed_access(eqn) else NO_DEPENDENCIES
            outputs = [TrackedArray(output.array, dependencies) for output in outputs]
        return [
            TrackedArray(array, _restrict_to_integers(var, dependencies))
            for var, (array, dependencies) in zip(eqn.outvars, outputs, strict=True)
        ]
