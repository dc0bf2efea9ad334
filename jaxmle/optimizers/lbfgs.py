"""Projected limited-memory BFGS (Nocedal and Wright, 2006, section 7.2), with one value and gradient per step.

Its initial matrix is diagonal and is updated too (Gilbert and Lemaréchal, Mathematical Programming 45, 1989, equation
4.9), so that it adapts to variables of different scales. As in `bfgs`, the backtracking is part of the state.
"""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxmle.optimizers.bfgs import ARMIJO_FRACTION, MAX_BOX_STEP, compute_backtrack_fraction
from jaxmle.optimizers.newton import estimate_roundoff
from jaxmle.specification.bounds import compute_step_box, is_boxed

#: The pairs of a step and its change in gradient that are kept. It is the customary value.
HISTORY_LENGTH = 10
#: The longest change of a variable in the first step, and in any other, relative to its magnitude or to one.
FIRST_STEP, MAX_STEP = 0.03, 4.0
#: A run stops after this many steps in a row that predict a negligible decrease, as one may come from a stale matrix.
MAX_STAGNANT_STEPS = 2
#: A pair is skipped unless the cosine between its vectors exceeds this, which keeps the matrix positive definite.
MIN_CURVATURE_COSINE = 1e-10
#: The reciprocal of the largest factor by which one update multiplies an entry of the diagonal, relative to the others.
MIN_DIAGONAL_FRACTION = 0.1


class LBFGSState(NamedTuple):
    x: Array  # the best point so far
    value: Array
    gradient: Array
    trial: Array  # the point to evaluate next
    diagonal: Array  # of the initial inverse Hessian
    displacements: Array  # a ring buffer, with shape (HISTORY_LENGTH + 1, variables)
    gradient_changes: Array
    inverse_curvatures: Array  # the reciprocal of each pair's inner product, or zero for an empty slot
    pair_count: Array  # the pairs so far. The next slot of the ring buffer is always empty.
    stagnant_step_count: Array
    evaluation_count: Array
    done: Array


def init(x: Array) -> LBFGSState:
    zeros, count, history = jnp.zeros_like(x), jnp.zeros((), int), jnp.zeros((HISTORY_LENGTH + 1, len(x)), x.dtype)
    value = jnp.full((), jnp.inf, x.dtype)
    return LBFGSState(x, value, zeros, x, zeros + 1, history, history, history[:, 0], count, count, count, count > 0)


def step(state: LBFGSState, value: Array, gradient: Array, lower: Array, upper: Array, min_change: Array) -> LBFGSState:
    """Accept or reject `state.trial`, whose objective has `value` and `gradient`, and choose the next trial."""
    is_first, displacement = state.evaluation_count == 0, state.trial - state.x
    linear_change = state.gradient @ displacement
    is_finite = jnp.isfinite(value) & jnp.isfinite(gradient).all()
    # A decrease too small to see in the value still shows in the gradients (Hager and Zhang, 2005).
    change, estimate = value - state.value, (linear_change + gradient @ displacement) / 2
    change = jnp.where(~is_first & (jnp.abs(change - estimate) < estimate_roundoff(value)), estimate, change)
    is_accepted = is_finite & (change < ARMIJO_FRACTION * jnp.minimum(linear_change, 0))
    fraction = compute_backtrack_fraction(linear_change, state.value, value, is_finite)
    state = _add_pair(state, displacement, gradient - state.gradient, is_accepted & ~is_first)
    x, value, gradient = optax.tree.where(
        is_accepted | is_first, (state.trial, value, gradient), (state.x, state.value, state.gradient)
    )

    low, high = compute_step_box(x, lower, upper)
    distance = jnp.where(gradient > 0, x - low, high - x)
    is_free = (lower < upper) & (distance * jnp.abs(gradient) > min_change / len(x))
    free_gradient = jnp.where(is_free, gradient, 0)
    size = jnp.where(is_boxed(lower, upper) & (lower < upper), upper - lower, jnp.maximum(jnp.abs(x), 1))
    max_step = jnp.where(is_boxed(lower, upper), MAX_BOX_STEP, MAX_STEP) * size

    def project_step(direction: Array) -> Array:
        return jnp.clip(x + direction / jnp.maximum(1, jnp.abs(direction / max_step).max()), low, high)

    direction = jnp.where(is_free, -_multiply_inverse_hessian(state, free_gradient), 0)
    direction *= jnp.where(is_first, FIRST_STEP / jnp.abs(direction / size).max(), 1)
    trial = project_step(direction)
    # The projection can turn the direction uphill, but never that of the diagonal alone.
    trial = jnp.where(free_gradient @ (trial - x) < 0, trial, project_step(-state.diagonal * free_gradient))
    trial = jnp.where(is_accepted | is_first, trial, x + fraction * displacement)

    is_stagnant = ~(-gradient @ (trial - x) / 2 > min_change)  # the negation is true for NaN
    stagnant_step_count = jnp.where(is_stagnant, state.stagnant_step_count + 1, 0)
    done = (stagnant_step_count >= MAX_STAGNANT_STEPS) | (is_first & ~is_finite) | (trial == x).all()
    return state._replace(
        x=x,
        value=value,
        gradient=gradient,
        trial=trial,
        stagnant_step_count=stagnant_step_count,
        evaluation_count=state.evaluation_count + 1,
        done=done,
    )


def _add_pair(state: LBFGSState, displacement: Array, gradient_change: Array, is_accepted: Array) -> LBFGSState:
    """Return `state` with this pair in place of its oldest, if the step `is_accepted` and has positive curvature."""
    s, y, diagonal = displacement, jnp.where(displacement == 0, 0, gradient_change), state.diagonal
    curvature, y_norm, s_norm = s @ y, (diagonal * y) @ y, (s / diagonal) @ s
    is_added = is_accepted & (curvature > MIN_CURVATURE_COSINE * jnp.sqrt(y_norm * s_norm))
    retained_fraction = jnp.maximum(1 - s**2 / (diagonal * s_norm), MIN_DIAGONAL_FRACTION)
    new_diagonal = curvature / (y_norm * retained_fraction / diagonal + y**2)
    # Along negative curvature the matrix is kept, but enlarged, so that the steps grow.
    kept_diagonal = diagonal * jnp.where(is_accepted, 2, 1)
    slot, next_slot = (state.pair_count + jnp.arange(2)) % len(state.inverse_curvatures)
    inverse_curvatures = state.inverse_curvatures.at[slot].set(1 / curvature).at[next_slot].set(0)
    return state._replace(
        diagonal=jnp.where(is_added, new_diagonal, kept_diagonal),
        displacements=state.displacements.at[slot].set(jnp.where(is_added, s, 0)),
        gradient_changes=state.gradient_changes.at[slot].set(jnp.where(is_added, y, 0)),
        inverse_curvatures=jnp.where(is_added, inverse_curvatures, state.inverse_curvatures),
        pair_count=state.pair_count + is_added,
    )


def _multiply_inverse_hessian(state: LBFGSState, vector: Array) -> Array:
    """Return the product with `vector`, by the two-loop recursion."""
    slots = (state.pair_count - 1 - jnp.arange(HISTORY_LENGTH)) % len(state.inverse_curvatures)  # newest first

    def remove_pair(q: Array, slot: Array) -> tuple[Array, Array]:
        alpha = state.inverse_curvatures[slot] * (state.displacements[slot] @ q)
        return q - alpha * state.gradient_changes[slot], alpha

    def restore_pair(r: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        slot, alpha = inputs
        beta = state.inverse_curvatures[slot] * (state.gradient_changes[slot] @ r)
        return r + (alpha - beta) * state.displacements[slot], None

    q, alphas = lax.scan(remove_pair, vector, slots)
    return lax.scan(restore_pair, state.diagonal * q, (slots, alphas), reverse=True)[0]
