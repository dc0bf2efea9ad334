"""Rules for the factorizations of small matrices, which are unrolled."""

import functools
import math
from collections.abc import Callable, Sequence

from jaxmle.compiler.arrays import (
    Array,
    Context,
    Getter,
    Index,
    Rule,
    make_index_node,
    replace_entry,
)
from jaxmle.compiler.graph import (
    FLOAT,
    INT,
    Node,
    UnsupportedError,
    apply_op,
    make_constant,
    select_value,
)
from jaxmle.compiler.jax_compat import JaxprEqn

#: The maximum row count of a matrix. The size of an unrolled factorization is cubic in it.
MAX_MATRIX_SIZE = 12


def _unroll_matrix(shape: Index, axes: Sequence[int], compute_entry: Callable[[Array, Index], Node]) -> Getter:
    """Return the getter of an array whose elements depend on each other, at constant indices along `axes`."""

    def compute_element(index: Index) -> Node:
        axis = next((axis for axis in axes if isinstance(index[axis], Node)), None)
        return compute_entry(result, index) if axis is None else result.select_along_axis(axis, index)

    if max(shape[axis] for axis in axes) > MAX_MATRIX_SIZE:
        raise UnsupportedError(f"a factorization of a matrix with more than {MAX_MATRIX_SIZE} rows")
    result = Array(shape, FLOAT, compute_element)
    return result.get_element


def _lower_cholesky(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> Getter:
    def compute_entry(factor: Array, index: Index) -> Node:
        *batch, row, column = index
        if column > row:
            return make_constant(0)
        residual = arrays[0].get_element(index)
        for k in range(column):
            residual -= factor.get_element((*batch, row, k)) * factor.get_element((*batch, column, k))
        return (
            apply_op("sqrt", select_value(residual > 0, residual, math.nan))
            if row == column
            else residual / factor.get_element((*batch, column, column))
        )

    rank = len(arrays[0].shape)
    return _unroll_matrix(arrays[0].shape, (rank - 2, rank - 1), compute_entry)


def _lower_triangular_solve(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> Getter:
    (matrix, right_side), params = arrays, eqn.params
    axis = len(right_side.shape) - 1 - params["left_side"]
    is_transposed = params["transpose_a"] == params["left_side"]

    def compute_entry(solution: Array, index: Index) -> Node:
        row, residual = index[axis], right_side.get_element(index)
        for k in range(row) if params["lower"] != is_transposed else range(row + 1, matrix.shape[-1]):
            element = matrix.get_element((*index[:-2], *((k, row) if is_transposed else (row, k))))
            residual -= element * solution.get_element(replace_entry(index, axis, k))
        return residual if params["unit_diagonal"] else residual / matrix.get_element((*index[:-2], row, row))

    return _unroll_matrix(right_side.shape, (axis,), compute_entry)


def _lower_lu(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> list[Getter]:
    """Return the factors, the row swaps and the permutation, from Gaussian elimination with partial pivoting."""
    *_, size, column_count = arrays[0].shape
    if size != column_count or size > MAX_MATRIX_SIZE:
        raise UnsupportedError(f"`lu` of a matrix that is not square, or has more than {MAX_MATRIX_SIZE} rows")

    @functools.cache
    def factorize_matrix(batch: Index) -> list[Array]:
        rows = [
            [*(arrays[0].get_element((*batch, i, j)) for j in range(size)), make_index_node(i)] for i in range(size)
        ]
        swaps = []
        for k in range(size):
            pivot, pivot_index = rows[k], make_index_node(k)
            for i in range(k + 1, size):
                is_larger = abs(rows[i][k]) > abs(pivot[k])
                pivot = [select_value(is_larger, *pair) for pair in zip(rows[i], pivot, strict=True)]
                pivot_index = select_value(is_larger, i, pivot_index)
            for i in range(k + 1, size):
                row = [select_value(pivot_index.equals(i), *pair) for pair in zip(rows[k], rows[i], strict=True)]
                ratio = row[k] / select_value(pivot[k].equals(0), 1, pivot[k])
                rows[i] = [*row[:k], ratio, *(row[j] - ratio * pivot[j] for j in range(k + 1, size)), row[size]]
            rows[k] = pivot
            swaps.append(pivot_index)
        factors = context.wrap_elements([entry for row in rows for entry in row[:size]], (size, size), FLOAT)
        return [
            factors,
            *(context.wrap_elements(indices, (size,), INT) for indices in (swaps, [row[size] for row in rows])),
        ]

    def compute_element(position: int, index: Index) -> Node:
        return factorize_matrix(index[:batch_rank])[position].get_element(index[batch_rank:])

    batch_rank = len(arrays[0].shape) - 2
    return [functools.partial(compute_element, position) for position in range(3)]


RULES: dict[str, Rule] = {"cholesky": _lower_cholesky, "triangular_solve": _lower_triangular_solve, "lu": _lower_lu}
