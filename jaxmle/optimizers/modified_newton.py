"""Projected Newton with a modified Hessian and backtracking (Nocedal and Wright, 2006, section 3.4).

A step takes one linear solve, where a trust-region step takes up to eleven. The method suits a regular minimum near
the start. It is not robust elsewhere, so a run that does not converge must be repeated with another.
"""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxmle.optimizers.bfgs import ARMIJO_FRACTION, MAX_BOX_STEP, MAX_UNBOUNDED_STEP, compute_backtrack_fraction
from jaxmle.optimizers.newton import estimate_resolution
from jaxmle.optimizers.quadratic import dot, find_active_bounds, get_diagonal, make_diagonal, solve_modified_system
from jaxmle.specification.bounds import is_boxed

#: The factorization is unrolled, so its code grows with the cube of the number of variables.
MAX_VARIABLE_COUNT = 10
#: In units of the objective. A Newton step that predicts a smaller decrease is shorter than 1e-7 standard errors.
DECREASE_TOLERANCE = 5e-15
#: A step covers at most this fraction of the distance to a bound, so that one poor step does not end on it.
MAX_BOUND_FRACTION = 0.9
#: In units of the objective. A variable moves onto a bound once that changes the value by less.
ACTIVE_TOLERANCE = 1e-3


class ModifiedNewtonState(NamedTuple):
    x: Array  # the best point so far
    value: Array
    gradient: Array
    hessian: Array  # at the last point that was evaluated, which is `x` if the run has converged
    trial: Array  # the point to evaluate next, which is not finite if the run has failed
    evaluation_count: Array
    done: Array


def init(x: Array) -> ModifiedNewtonState:
    zeros, count = jnp.zeros_like(x), jnp.zeros((), int)
    return ModifiedNewtonState(x, zeros[0] + jnp.inf, zeros, make_diagonal(zeros), x, count, count > 0)


def step(
    state: ModifiedNewtonState, value: Array, gradient: Array, hessian: Array, lower: Array, upper: Array
) -> ModifiedNewtonState:
    """Accept or reject `state.trial`, whose objective has these derivatives, and choose the next trial."""
    x, displacement = state.trial, state.trial - state.x
    linear_change = dot(state.gradient, displacement)
    max_value = state.value + ARMIJO_FRACTION * jnp.minimum(linear_change, 0) + estimate_resolution(state.value)
    is_accepted = value < max_value

    is_active = find_active_bounds(x, gradient, get_diagonal(hessian), lower, upper, ACTIVE_TOLERANCE) & (gradient != 0)
    bound = jnp.where(gradient > 0, lower, upper)
    direction = -solve_modified_system(hessian, gradient, (lower < upper) & ~is_active)
    has_converged = (-dot(gradient, direction) / 2 < DECREASE_TOLERANCE) & (~is_active | (x == bound)).all()
    max_step = jnp.where(
        is_boxed(lower, upper) & (lower < upper),
        MAX_BOX_STEP * (upper - lower),
        MAX_UNBOUNDED_STEP * jnp.maximum(jnp.abs(x), 1),
    )
    direction *= 1 / jnp.maximum(jnp.abs(direction / max_step).max(), 1)
    direction = jnp.clip(direction, MAX_BOUND_FRACTION * (lower - x), MAX_BOUND_FRACTION * (upper - x))

    fraction = compute_backtrack_fraction(linear_change, state.value, value, jnp.isfinite(value))
    trial = jnp.where(is_accepted, jnp.where(is_active, bound, x + direction), state.x + fraction * displacement)
    trial = jnp.where(is_accepted | (state.evaluation_count > 0), trial, jnp.nan)
    x, value, gradient = optax.tree.where(is_accepted, (x, value, gradient), (state.x, state.value, state.gradient))
    done = (is_accepted & has_converged) | ~jnp.isfinite(trial).all()
    return ModifiedNewtonState(x, value, gradient, hessian, trial, state.evaluation_count + 1, done)
