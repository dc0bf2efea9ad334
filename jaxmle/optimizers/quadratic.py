"""The quadratic model that both BFGS and Newton steps minimize within a box.

Matrices are reduced only along their first axis, which the native back end runs a loop over.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmle.specification.bounds import compute_interior

#: Up to this many variables, Gauss-Jordan elimination is faster than a LAPACK call for each problem.
MAX_ELIMINATION_SIZE = 32
#: How many times one step adds variables to the active set, before it clips the rest. Each time costs a solve.
MAX_ACTIVE_SET_STEPS = 3
#: A negative pivot is replaced by at least this fraction of its diagonal entry, so that the step is not huge.
MIN_PIVOT_FRACTION = 0.1


def dot(a: Array, b: Array) -> Array:
    return (a * b).sum()


def outer(a: Array, b: Array) -> Array:
    return a[:, None] * b[None]


def multiply_symmetric(matrix: Array, vector: Array) -> Array:
    return (matrix * vector[:, None]).sum(0)


def make_diagonal(vector: Array) -> Array:
    return jnp.where(jnp.eye(len(vector), dtype=bool), vector[None], 0)


def get_diagonal(matrix: Array) -> Array:
    return jnp.where(jnp.eye(len(matrix), dtype=bool), matrix, 0).sum(0)


def predict_decrease(matrix: Array, gradient: Array, step: Array) -> Array:
    return -dot(step, gradient + multiply_symmetric(matrix, step) / 2)


def find_active_bounds(
    x: Array, gradient: Array, curvature: Array, lower: Array, upper: Array, tolerance: Any
) -> Array:
    """Return which variables are at a bound that their descent direction points out of.

    A variable near a bound counts too, as in Bertsekas (1982), if moving there changes the value by less than
    `tolerance`, and a Newton step with its `curvature` would pass the bound.
    """
    low, high = compute_interior(lower, upper)
    distance, abs_gradient = jnp.where(gradient > 0, x - low, high - x), jnp.abs(gradient)
    return (distance <= 0) | ((abs_gradient * distance < tolerance) & (abs_gradient > curvature * distance))


def solve_free_subsystem(matrix: Array, right_sides: Array, is_free: Array) -> Array:
    """Solve for the free variables, for each column of `right_sides`, and leave the others at zero.

    The result is NaN unless the free variables' matrix is positive definite.
    """
    matrix = jnp.where(is_free[:, None] & is_free[None], matrix, jnp.eye(len(is_free), dtype=matrix.dtype))
    right_sides = jnp.where(is_free[:, None], right_sides, 0)
    return (_solve_gauss_jordan if len(is_free) <= MAX_ELIMINATION_SIZE else _solve_cholesky)(matrix, right_sides)


def solve_modified_system(matrix: Array, right_side: Array, is_free: Array) -> Array:
    """Solve for the free variables by an unrolled LDL factorization, and leave the others at zero.

    Each negative pivot is made positive, so the system that is solved is positive definite.
    """
    size = len(right_side)
    rows = [[matrix[row, column] for column in range(row + 1)] for row in range(size)]
    solution = list(right_side)
    min_pivots = [MIN_PIVOT_FRACTION * jnp.abs(rows[k][k]) for k in range(size)]
    for k in range(size):
        pivot = jnp.where(rows[k][k] > 0, rows[k][k], jnp.maximum(-rows[k][k], min_pivots[k]))
        inverse_pivot = jnp.where(is_free[k], 1 / pivot, 0)
        for row in reversed(range(k + 1, size)):
            factor = rows[row][k] * inverse_pivot
            for column in range(k + 1, row + 1):
                rows[row][column] -= factor * rows[column][k]
            rows[row][k] = factor
            solution[row] -= factor * solution[k]
        solution[k] *= inverse_pivot
    for k in reversed(range(size)):
        for row in range(k + 1, size):
            solution[k] -= rows[row][k] * solution[row]
    return jnp.stack(solution)


def compute_box_step(matrix: Array, gradient: Array, is_free: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Return a step between `lower` and `upper` that lowers the model, and the predicted decrease without bounds.

    It moves toward the model's minimum, makes the first variable to meet a bound active, and solves again for the rest.
    """

    def extend_step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        step, is_free, decrease, _, iteration = state
        model_gradient = gradient + multiply_symmetric(matrix, step)
        direction = -solve_free_subsystem(matrix, model_gradient[:, None], is_free)[:, 0]
        bound = jnp.where(direction > 0, upper, lower)
        fraction = jnp.where(direction == 0, jnp.inf, (bound - step) / direction)
        min_fraction = fraction.min()
        is_blocked, is_last = (fraction <= min_fraction) & (fraction < 1), iteration + 1 >= MAX_ACTIVE_SET_STEPS
        truncated = jnp.where(is_blocked, bound, step + jnp.minimum(min_fraction, 1) * direction)
        clipped = jnp.clip(step + direction, lower, upper)
        is_clipping_better = predict_decrease(matrix, gradient, clipped) > predict_decrease(matrix, gradient, truncated)
        is_clipped = is_last & is_clipping_better
        decrease = jnp.where(iteration == 0, -dot(model_gradient, direction) / 2, decrease)
        step = jnp.where(is_clipped, clipped, truncated)
        return step, is_free & ~is_blocked, decrease, is_blocked.any() & ~is_last, iteration + 1

    initial = (jnp.zeros_like(gradient), is_free, jnp.zeros((), gradient.dtype), True, 0)
    step, _, decrease, _, _ = lax.while_loop(lambda state: state[3], extend_step, initial)
    return step, decrease


def _solve_gauss_jordan(matrix: Array, right_sides: Array) -> Array:
    """Solve by Gauss-Jordan elimination, which needs no pivoting on a positive definite matrix."""
    size = len(matrix)

    def eliminate_column(rows: Array, index: Array) -> tuple[Array, None]:
        row, column = (lax.dynamic_index_in_dim(rows, index, axis, allow_negative_indices=False) for axis in (0, 1))
        pivot = lax.dynamic_index_in_dim(column, index, 0, allow_negative_indices=False)
        row = row * jnp.where(pivot > 0, 1 / pivot, jnp.nan)
        return jnp.where(jnp.arange(size)[:, None] == index, row, rows - column * row), None

    return lax.scan(eliminate_column, jnp.concatenate([matrix, right_sides], axis=1), jnp.arange(size))[0][:, size:]


def _solve_cholesky(matrix: Array, right_sides: Array) -> Array:
    """Solve by Cholesky factorization. A CPU takes one problem at a time, as batched LAPACK calls can deadlock."""

    def solve_system(matrix: Array, right_sides: Array) -> Array:
        return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(matrix), right_sides)

    return lax.platform_dependent(
        matrix, right_sides, cpu=jax.custom_batching.sequential_vmap(solve_system), default=solve_system
    )
