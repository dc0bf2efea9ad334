"""Projected trust-region Newton (Nocedal and Wright, 2006, chapter 4), with one value, gradient and Hessian per step.

Each variable is scaled by the root of its own curvature, so the steps do not depend on the user's units.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxmle.optimizers.quadratic import (
    compute_box_step,
    dot,
    find_active_bounds,
    get_diagonal,
    make_diagonal,
    outer,
    predict_decrease,
)
from jaxmle.specification.bounds import compute_step_box

#: The rounding error of a value is taken as the first, for terms that cancel, plus the second in machine epsilons.
ABSOLUTE_ROUNDOFF, RELATIVE_ROUNDOFF = 1e-11, 8
#: Values are reliably different if they differ by this multiple of that estimate, which ignores how they were computed.
RESOLUTION_FACTOR = 100

#: The customary thresholds on the actual decrease over the predicted one. A step is accepted above the first. The trust
#: region shrinks below the second, and grows above the third.
ACCEPTANCE_RATIO, SHRINK_RATIO, GROWTH_RATIO = 1e-4, 0.25, 0.75
#: The new radius is then the step's length divided by the first, or at least that length multiplied by the second.
RADIUS_SHRINK_DIVISOR, RADIUS_GROWTH_FACTOR = 4, 3
#: One step divides a variable's scale by at most this, so that an inflection point does not allow a huge step.
MAX_SCALE_DECAY = 2
#: For a variable that has shown no curvature, so that a unit radius is a thousand times its magnitude.
DEFAULT_RELATIVE_SCALE = 1e-3
#: In units of the objective. A bound is active if moving onto it would change the value by less.
ACTIVE_TOLERANCE = 1e-9

#: A run has converged if its step is below the first, relative to each variable, and predicts a decrease below the
#: second, in units of the objective.
STEP_TOLERANCE, DECREASE_TOLERANCE = 1e-10, 1e-12
#: A step is stagnant if it predicts a decrease below this. A variable at zero or along a flat direction never meets
#: `STEP_TOLERANCE`, so a run also stops after more than `MAX_STAGNANT_STEPS` such steps in a row.
STAGNANT_DECREASE, MAX_STAGNANT_STEPS = 1e-10, 3

#: Relative to the scaled Hessian's unit diagonal. It makes a singular matrix definite, and is near its rounding error.
MIN_DAMPING = 1e-14
#: These bisections of the damping's logarithm narrow a range of 16 decades to about 7%.
BISECTION_COUNT = 9


class NewtonState(NamedTuple):
    x: Array  # the best point so far
    value: Array
    gradient: Array
    hessian: Array
    trial: Array  # the point to evaluate next
    hessian_scale: Array  # the root of each variable's recent curvature
    radius: Array  # of the trust region, in units of 1 / hessian_scale
    stagnant_step_count: Array  # how many steps in a row had a negligible predicted decrease
    evaluation_count: Array
    done: Array


def init(x: Array) -> NewtonState:
    zero, count, zeros = jnp.zeros((), x.dtype), jnp.zeros((), int), jnp.zeros_like(x)
    return NewtonState(x, zero + jnp.inf, zeros, outer(zeros, zeros), x, zeros, zero + 1, count, count, count > 0)


def estimate_roundoff(value: Any) -> Any:
    """Return the rounding error to expect in a log-likelihood of the size of `value`."""
    return ABSOLUTE_ROUNDOFF + RELATIVE_ROUNDOFF * float(np.finfo(value.dtype).eps) * abs(value)


def estimate_resolution(value: Any) -> Any:
    """Return the smallest change in the log-likelihood `value` that is clearly more than rounding error."""
    return RESOLUTION_FACTOR * estimate_roundoff(value)


def step(state: NewtonState, value: Array, gradient: Array, hessian: Array, lower: Array, upper: Array) -> NewtonState:
    """Accept or reject `state.trial`, whose objective has these derivatives, and choose the next trial."""
    is_first = state.evaluation_count == 0
    displacement = state.trial - state.x
    is_finite = jnp.isfinite(value) & jnp.isfinite(gradient).all() & jnp.isfinite(hessian).all()
    predicted, actual = predict_decrease(state.hessian, state.gradient, displacement), state.value - value
    # A decrease too small to see in the value still shows in the gradients at the two ends of the step.
    resolution = estimate_resolution(state.value)
    is_unresolved = (predicted < resolution) & (actual > -resolution)
    ratio = jnp.where(is_unresolved, -dot(gradient + state.gradient, displacement) / 2, actual) / predicted
    is_accepted = is_finite & (ratio > ACCEPTANCE_RATIO)
    x, value, gradient, hessian = optax.tree.where(
        is_accepted | is_first,
        (state.trial, value, gradient, hessian),
        (state.x, state.value, state.gradient, state.hessian),
    )

    length = jnp.sqrt(dot(displacement * state.hessian_scale, displacement * state.hessian_scale))
    expanded_radius = jnp.maximum(state.radius, jnp.where(ratio > GROWTH_RATIO, RADIUS_GROWTH_FACTOR * length, 0))
    radius = jnp.where(is_accepted & (ratio > SHRINK_RATIO), expanded_radius, length / RADIUS_SHRINK_DIVISOR)
    radius = jnp.where(is_first, state.radius, radius)

    curvature = get_diagonal(hessian)
    scale = jnp.maximum(jnp.sqrt(jnp.abs(curvature)), state.hessian_scale / MAX_SCALE_DECAY)
    scale = jnp.where(scale > 0, scale, DEFAULT_RELATIVE_SCALE / jnp.where(x == 0, 1, jnp.abs(x)))
    is_free = ~find_active_bounds(x, gradient, curvature, lower, upper, ACTIVE_TOLERANCE)
    low, high = compute_step_box(x, lower, upper)
    scaled_hessian = jnp.where(outer(is_free, is_free), hessian / outer(scale, scale), 0)
    scaled_gradient = jnp.where(is_free, gradient / scale, 0)
    scaled_step = _compute_trust_region_step(
        scaled_hessian, scaled_gradient, is_free, (low - x) * scale, (high - x) * scale, radius
    )
    trial = jnp.clip(x + scaled_step / scale, low, high)

    decrease = predict_decrease(scaled_hessian, scaled_gradient, scaled_step)
    stagnant_step_count = jnp.where(decrease < STAGNANT_DECREASE, state.stagnant_step_count + 1, 0)
    has_converged = (jnp.abs(trial - x) <= STEP_TOLERANCE * jnp.abs(x)).all() & (decrease < DECREASE_TOLERANCE)
    has_stagnated = stagnant_step_count > MAX_STAGNANT_STEPS
    done = has_converged | has_stagnated | (is_first & ~is_finite) | ~(decrease > 0) | (trial == x).all()
    trial, evaluation_count = jnp.where(done, x, trial), state.evaluation_count + 1
    return NewtonState(x, value, gradient, hessian, trial, scale, radius, stagnant_step_count, evaluation_count, done)


def _compute_trust_region_step(
    hessian: Array, gradient: Array, is_free: Array, lower: Array, upper: Array, radius: Array
) -> Array:
    """Return the step with about the least damping that keeps `hessian` definite and the step within `radius`.

    Damping adds a multiple of the identity, as in the Levenberg-Marquardt method. The first two iterations try the
    ends of its range, and the others bisect. `lower` and `upper` bound the step.
    """
    max_damping = jnp.sqrt(dot(gradient, gradient)) / radius + jnp.abs(hessian).sum(0).max() + MIN_DAMPING

    def bisect_damping(state: tuple[Any, ...]) -> tuple[Any, ...]:
        best_step, low, high, iteration = state
        damping = jnp.where(iteration == 0, low, jnp.where(iteration == 1, high, jnp.sqrt(low * high)))
        damped_hessian = hessian + make_diagonal(jnp.full_like(gradient, damping))
        trial_step, _ = compute_box_step(damped_hessian, gradient, is_free, lower, upper)
        is_inside = dot(trial_step, trial_step) <= radius**2
        return *optax.tree.where(is_inside, (trial_step, low, damping), (best_step, damping, high)), iteration + 1

    def is_undecided(state: tuple[Any, ...]) -> Array:
        _, low, high, iteration = state
        return (iteration == 0) | ((low < high) & (iteration < BISECTION_COUNT + 2))

    initial = (jnp.zeros_like(gradient), jnp.full_like(radius, MIN_DAMPING), 2 * max_damping, 0)
    return lax.while_loop(is_undecided, bisect_damping, initial)[0]
