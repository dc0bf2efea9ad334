"""Projected BFGS (Nocedal and Wright, 2006, section 6.1) that takes exactly one value and gradient per step.

A step is accepted by Armijo's rule (Armijo, 1966), and otherwise shortened by quadratic interpolation. That
backtracking is part of the state, so that in a batch no problem waits for another's line search.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxmle.optimizers.quadratic import (
    compute_box_step,
    dot,
    find_active_bounds,
    get_diagonal,
    make_diagonal,
    multiply_symmetric,
    outer,
)
from jaxmle.specification.bounds import BOUNDARY_FRACTION, compute_step_box, is_boxed

#: The lengths of the first step and of the first after a restart, as fractions of a variable's scale. They are short,
#: so that the run stays in the basin that it is in.
FIRST_STEP, RESTART_STEP = 0.03, 1e-3
#: For the same reason, a step is at most this fraction of a box's width, or multiple of an unbounded variable's size.
MAX_BOX_STEP, MAX_UNBOUNDED_STEP = 0.25, 4.0
#: Among more variables than this, some start near zero by chance. Scaled by that, each would cost several steps.
MAX_SEPARATELY_SCALED = 10
#: So the first scale of each unbounded variable is then at least this multiple of their geometric mean size.
MIN_RELATIVE_SCALE = 4

#: The fraction of the linear model's decrease that Armijo's rule requires. It is the customary value.
ARMIJO_FRACTION = 1e-4
#: The customary safeguards on the interpolated step, as fractions of the rejected one.
MIN_BACKTRACK_FRACTION, MAX_BACKTRACK_FRACTION = 0.1, 0.5
#: The fraction, midway between those, for when there is nothing to interpolate, as after a value that is not finite.
DEFAULT_BACKTRACK_FRACTION = 0.3
#: After an accepted step the next may be this many times as long, so that a few steps undo any backtracking.
RADIUS_GROWTH_FACTOR = 3

# Thresholds relative to `min_change`.
#: A bound is active if moving onto it would change the value by less than `min_change` divided by this.
ACTIVE_TOLERANCE_DIVISOR = 10
#: A line search ends once its predicted decrease is below this fraction. A shortened step predicts less than remains.
BACKTRACK_TOLERANCE_FRACTION = 0.01
#: A stagnant run restarts if it has improved by more than this multiple since its last restart.
RESTART_IMPROVEMENT_FACTOR = 10

#: One update shrinks the matrix by at most this factor, so that a single step cannot discard the earlier curvature.
MIN_SELF_SCALING = 0.2
#: Powell's customary value: the curvature along a step is kept at or above this fraction of the model's.
DAMPING_THRESHOLD = 0.2

#: The assumed rounding error of a noisy value: this many machine epsilons of it, plus this much log-likelihood for the
#: cancellation within its terms.
NOISE_EPSILON_COUNT, NOISE_FLOOR = 8, 1e-2


class BFGSState(NamedTuple):
    x: Array  # the best point so far
    value: Array
    gradient: Array
    hessian: Array  # the BFGS approximation
    trial: Array  # the point to evaluate next
    scale: Array  # each variable's size, since the last restart
    radius: Array  # the longest next step, in units of `scale`
    restart_value: Array  # the value at the last restart
    is_initial: Array  # whether `hessian` has had no update since then
    evaluation_count: Array
    done: Array


def init(x: Array) -> BFGSState:
    zero, false, ones = jnp.zeros((), x.dtype), jnp.zeros((), bool), jnp.ones_like(x)
    infinity = zero + jnp.inf
    return BFGSState(
        x, infinity, 0 * ones, make_diagonal(ones), x, ones, zero, infinity, ~false, false.astype(int), false
    )


@partial(jax.jit, static_argnames="boundary_fraction")  # so that the search and the profiles share one trace
def step(
    state: BFGSState,
    value: Array,
    gradient: Array,
    lower: Array,
    upper: Array,
    min_change: Array | float,
    boundary_fraction: float = BOUNDARY_FRACTION,
) -> BFGSState:
    """Accept or reject `state.trial`, whose objective has `value` and `gradient`, and choose the next trial.

    `done` means that the predicted decrease is below `min_change`, not that the point is a minimum.
    """
    is_first = state.evaluation_count == 0
    displacement = state.trial - state.x
    linear_change = dot(state.gradient, displacement)
    is_finite = jnp.isfinite(value) & jnp.isfinite(gradient).all()
    is_accepted = is_finite & (value < state.value + ARMIJO_FRACTION * jnp.minimum(linear_change, 0))
    hessian = _update_hessian(state, displacement, jnp.where(displacement == 0, 0, gradient - state.gradient))
    is_updated = is_accepted & ~is_first & jnp.isfinite(hessian).all()
    hessian = jnp.where(is_updated, hessian, state.hessian)
    x, best_value, gradient = optax.tree.where(
        is_accepted | is_first, (state.trial, value, gradient), (state.x, state.value, state.gradient)
    )

    width = upper - lower
    has_box = is_boxed(lower, upper)
    size = jnp.where(has_box & (width > 0), width, jnp.minimum(jnp.abs(x), width))
    scale = jnp.maximum(state.scale, size)
    length = jnp.abs(displacement / scale).max()
    backtrack_fraction = compute_backtrack_fraction(linear_change, state.value, value, is_finite)
    expanded_radius = jnp.maximum(state.radius, RADIUS_GROWTH_FACTOR * length)
    radius = jnp.where(is_accepted, expanded_radius, backtrack_fraction * length)

    known_curvature = jnp.where(is_first, 0, get_diagonal(hessian))
    is_free = ~find_active_bounds(x, gradient, known_curvature, lower, upper, min_change / ACTIVE_TOLERANCE_DIVISOR)
    low, high = compute_step_box(x, lower, upper, boundary_fraction)
    direction, decrease = compute_box_step(hessian, gradient, is_free, low - x, high - x)
    is_stagnant = ~is_first & jnp.where(  # the negated comparisons are true for NaN
        is_accepted,
        ~(decrease >= min_change),
        ~(-backtrack_fraction * linear_change >= BACKTRACK_TOLERANCE_FRACTION * min_change),
    )

    # A stale matrix can underestimate the decrease, so reset it for as long as that improves the value.
    is_restart = is_first | (is_stagnant & (state.restart_value - best_value > RESTART_IMPROVEMENT_FACTOR * min_change))
    size = jnp.where(size > 0, size, 1)
    if len(x) > MAX_SEPARATELY_SCALED:
        mean_size = jnp.exp(jnp.where(has_box, 0, jnp.log(size)).sum() / (~has_box).sum(dtype=x.dtype))
        size = jnp.where(is_first & ~has_box, jnp.maximum(size, MIN_RELATIVE_SCALE * mean_size), size)
    scale = jnp.where(is_restart, size, scale)
    gradient_norm = jnp.abs(jnp.where(is_free, gradient * scale, 0)).max()
    curvature = gradient_norm / jnp.where(is_first, FIRST_STEP, RESTART_STEP) / scale**2
    hessian = jnp.where(is_restart, make_diagonal(curvature), hessian)
    steepest_descent = jnp.clip(jnp.where(is_free, -gradient / curvature, 0), low - x, high - x)
    direction = jnp.where(is_restart, steepest_descent, direction)
    radius = jnp.where(is_restart, jnp.inf, radius)

    max_step = jnp.minimum(radius, jnp.where(has_box, MAX_BOX_STEP, MAX_UNBOUNDED_STEP)) * scale
    trial = jnp.clip(x + direction / jnp.maximum(1, jnp.abs(direction / max_step).max()), low, high)
    done = (is_stagnant & ~is_restart) | (is_first & ~is_finite) | ~jnp.isfinite(trial).all() | (trial == x).all()
    restart_value = jnp.where(is_restart & ~is_first, best_value, state.restart_value)
    is_initial = is_restart | (state.is_initial & ~is_updated)
    trial, evaluation_count = jnp.where(done, x, trial), state.evaluation_count + 1
    return BFGSState(
        x, best_value, gradient, hessian, trial, scale, radius, restart_value, is_initial, evaluation_count, done
    )


def step_with_noisy_value(
    state: BFGSState, value: Array, gradient: Array, lower: Array, upper: Array, min_change: Array | float
) -> BFGSState:
    """Take a `step` for a `value` whose rounding error may exceed `min_change`, as in float32.

    Near a minimum the gradient is far more accurate. So the change in value is taken from the trapezoidal rule where
    the two agree to within the noise (Hager and Zhang, 2005). `restart_value` is relative to the state's `value`.
    """
    is_first = state.evaluation_count == 0
    change = jnp.where(is_first, value, value - state.value)
    estimate = dot(state.gradient + gradient, state.trial - state.x) / 2
    noise = NOISE_EPSILON_COUNT * float(jnp.finfo(value.dtype).eps) * jnp.abs(state.value) + NOISE_FLOOR
    change = jnp.where(~is_first & (jnp.abs(change - estimate) < noise), estimate, change)
    stepped = step(state._replace(value=jnp.zeros_like(value)), change, gradient, lower, upper, min_change)
    return stepped._replace(
        value=jnp.where(is_first | (stepped.value < 0), value, state.value),
        restart_value=stepped.restart_value - stepped.value,
    )


def compute_backtrack_fraction(linear_change: Array, old_value: Array, value: Array, is_finite: Array) -> Array:
    """Return the fraction of a rejected step to try next, by quadratic interpolation."""
    interpolated_fraction = linear_change / (2 * (linear_change + old_value - value))
    fraction = jnp.where(is_finite & (linear_change < 0), interpolated_fraction, DEFAULT_BACKTRACK_FRACTION)
    return jnp.clip(fraction, MIN_BACKTRACK_FRACTION, MAX_BACKTRACK_FRACTION)


def _update_hessian(state: BFGSState, displacement: Array, gradient_change: Array) -> Array:
    """Return the BFGS update of `state.hessian` for one step.

    Self-scaling (Oren and Luenberger, 1974) first shrinks a matrix that is too large. Damping (Powell, 1978) keeps the
    result positive definite, which Armijo's rule alone does not.
    """
    model_change = multiply_symmetric(state.hessian, displacement)
    curvature, model_curvature = dot(displacement, gradient_change), dot(displacement, model_change)
    scaling = jnp.where(
        state.is_initial & (curvature > 0),
        curvature / model_curvature,
        jnp.clip(curvature / model_curvature, MIN_SELF_SCALING, 1),
    )
    model_change, model_curvature = scaling * model_change, scaling * model_curvature
    is_damped = curvature < DAMPING_THRESHOLD * model_curvature
    weight = jnp.where(is_damped, (1 - DAMPING_THRESHOLD) * model_curvature / (model_curvature - curvature), 1)
    damped_change = weight * gradient_change + (1 - weight) * model_change
    return (
        scaling * state.hessian
        + outer(damped_change, damped_change / dot(displacement, damped_change))
        - outer(model_change, model_change / model_curvature)
    )
