"""Prove from a jaxpr that no row of the data affects the values that are computed for another."""

from collections.abc import Sequence

from jaxmle.compiler.jax_compat import CALL_PRIMITIVES, CUSTOM_CALL_PRIMITIVES, JaxprEqn, Program, get_aval
from jaxmle.compiler.tracing.index_rewrite import PARAMETER_DEPENDENCY
from jaxmle.compiler.tracing.jaxprs import Dependencies, propagate_dependencies

#: The primitives that keep rows apart if the first axis of their data and of their output, and no other, has the rows.
#: They are elementwise, or they would change the length of that axis if they acted on it.
_ROWWISE_PRIMITIVES = (
    CALL_PRIMITIVES
    | CUSTOM_CALL_PRIMITIVES
    | frozenset(
        """
    abs add and atan2 bessel_i0e bessel_i1e broadcast_in_dim ceil clamp concatenate convert_element_type copy cos cosh
    digamma div dot_general eq erf erfc exp expm1 floor ge gt integer_pow is_finite le lgamma log log1p logistic lt max
    min mul ne neg not or pow reduce_max reduce_min reduce_sum rem reshape round rsqrt select_n sign sin sinh slice
    sqrt square squeeze stack stop_gradient sub tan tanh xor
    """.split()  # noqa: SIM905
    )
)


def has_independent_rows(program: Program, input_dependencies: Sequence[Dependencies], row_count: int) -> bool:
    """Return True only if each output row of `program` depends on no other row of the data."""
    flags = []

    def check_equation(eqn: JaxprEqn, dependencies: list[Dependencies]) -> None:
        name, shapes = eqn.primitive.name, [get_aval(atom).shape for atom in (*eqn.invars, *eqn.outvars)]
        reads_data = [bool(each - PARAMETER_DEPENDENCY) for each in dependencies]
        if name == "iota":  # the position of a row
            flags.append(row_count not in shapes[-1])
        elif any(reads_data):
            has_rows = [*reads_data, *[True] * len(eqn.outvars)]
            flags.append(name in _ROWWISE_PRIMITIVES or (name == "gather" and not reads_data[0]))
            flags.extend(
                row_count not in shape[1:] and (shape[:1] == (row_count,) or not is_by_row)
                for shape, is_by_row in zip(shapes, has_rows, strict=True)
            )

    propagate_dependencies(program.jaxpr, input_dependencies, check_equation)
    return all(flags)
