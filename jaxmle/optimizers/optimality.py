"""The second-order sufficient conditions for a minimum in a box, and the inverse Hessian there."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.optimizers.newton import estimate_roundoff
from jaxmle.optimizers.quadratic import dot, get_diagonal, multiply_symmetric, outer, solve_free_subsystem
from jaxmle.specification.bounds import find_nearest_bound, get_max_magnitude, is_boxed

# A variable's *unit step* is the reciprocal of its Hessian scale. It changes the value by about one.
#: An eigenvalue of the scaled Hessian below this is a flat direction: if the Hessian is exact, and if it is not.
EXACT_EIGENVALUE_THRESHOLD, INEXACT_EIGENVALUE_THRESHOLD = 1e-12, 1e-7
#: In machine epsilons. It raises those thresholds in single precision.
MIN_EIGENVALUE_EPSILONS = 100
#: In unit steps for each typical size, curvature below this is rounding error. An unbounded variable has the lower
#: threshold, as its typical size is only a guess.
MIN_BOXED_SCALE, MIN_UNBOUNDED_SCALE = 1e-6, 1e-14

#: In machine epsilons of the bound. A variable this near is on it, as the solvers stop at least one short of it.
BOUND_EPSILONS = 4
#: A variable is also on a bound within the first fraction of its typical size, if moving there changes the value by
#: less than the second. A run that approaches a bound geometrically can stop there.
BOUND_DISTANCE_TOLERANCE, BOUND_VALUE_TOLERANCE = 1e-6, 1e-8
#: A bound is active if the outward gradient changes the value by more than the first over a unit step, and by more than
#: the second over a typical size. A smaller gradient may be rounding error.
MIN_ACTIVE_UNIT_CHANGE, MIN_ACTIVE_TOTAL_CHANGE = 1e-7, 1e-11

#: A point is singular if a variable's unit step is less than this many times its floating-point spacing.
MIN_UNIT_STEP_SPACINGS = 12
#: It is also singular if a variable is within this factor of the largest magnitude that a search can reach.
MAGNITUDE_LIMIT_FACTOR = 10
#: It is also singular if a variable is below the reciprocal of that magnitude, and the value still changes by this much
#: for each relative change in the variable. That is a logarithmic singularity at zero, where the Hessian overflows.
MIN_SINGULAR_LOG_DERIVATIVE = 1e-3

#: A point is stationary if a Newton step would decrease the value by less than this and its rounding error.
MAX_NEWTON_DECREASE = 1e-7
#: At a strict minimum the Newton step is at most this fraction of each variable. Toward an asymptote it stays large.
MAX_RELATIVE_STEP = 1e-4
#: For a variable near zero, a step of this fraction of its unit step or typical size passes too: the first, or in
#: single precision the second in machine epsilons.
STEP_FLOOR, STEP_FLOOR_EPSILONS = 1e-9, 1e4
#: In a variable's own units. Above this its gradient may be lost to rounding, so its curvature must determine it.
LARGE_MAGNITUDE = 1e4
#: A variable whose unit step exceeds this multiple of its typical size is not determined by its curvature.
MAX_RELATIVE_UNIT_STEP = 100


class Optimality(NamedTuple):
    """What the gradient and the Hessian show about a point. The first four fields have an entry for each variable."""

    typical_size: Any  # a box's width, or else the variable's magnitude but at least one
    hessian_scale: Any  # the root of the variable's curvature, or zero if that is lost to rounding
    is_at_bound: Any  # on a bound, or so near that the rest is no decrease and a Newton step would go there
    is_free: Any  # neither fixed nor active. A bound is active only if the gradient points out of it.
    is_singular: Any  # whether only the limits of floating point stopped the run, as when a variance goes to zero
    is_strict: Any  # whether the point is an isolated minimum
    inverse_hessian: Any  # if so, the inverse of the free variables' Hessian, and zero for the others


def find_unresolved(x: Any, hessian_scale: Any) -> Any:
    """Return the variables whose unit step is only a few floating-point spacings. It takes NumPy or JAX arrays."""
    spacing = float(np.finfo(x.dtype).eps) * abs(x) + 1 / get_max_magnitude(x.dtype)
    return hessian_scale * MIN_UNIT_STEP_SPACINGS * spacing > 1


def check_optimality(
    x: Array, value: Array, gradient: Array, hessian: Array, lower: Array, upper: Array, is_exact: bool = True
) -> Optimality:
    """Test the one point `x`. `is_exact` is false for a Hessian from finite differences.

    A small Newton decrease alone would pass a point on the way to an asymptote, so the step must be small too.
    """
    float_info, magnitude, is_searched = np.finfo(x.dtype), jnp.abs(x), lower < upper
    epsilon, max_magnitude = float(float_info.eps), get_max_magnitude(x.dtype)
    has_finite_derivatives = jnp.isfinite(hessian).all() & jnp.isfinite(gradient).all()
    gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
    width = jnp.where(is_searched, upper - lower, 1)
    size = jnp.where(is_boxed(lower, upper), width, jnp.minimum(jnp.maximum(magnitude, 1), width))
    scale = jnp.sqrt(jnp.abs(jnp.where(has_finite_derivatives, get_diagonal(hessian), 0)))
    scale = jnp.where(scale * size > jnp.where(is_boxed(lower, upper), MIN_BOXED_SCALE, MIN_UNBOUNDED_SCALE), scale, 0)

    bound, distance, is_lower = find_nearest_bound(x, lower, upper)
    distance, abs_gradient = jnp.minimum(jnp.abs(distance), max_magnitude), jnp.abs(gradient)
    gradient_change = scale**2 * distance
    is_touching = distance <= (
        BOUND_EPSILONS * epsilon * jnp.minimum(jnp.abs(bound), max_magnitude) + BOUND_EPSILONS / max_magnitude
    )
    is_close = distance <= BOUND_DISTANCE_TOLERANCE * size
    is_close &= (abs_gradient + gradient_change) * distance < BOUND_VALUE_TOLERANCE
    is_close &= abs_gradient >= gradient_change / 2
    is_at_bound = (is_touching | is_close) & jnp.isfinite(bound) & is_searched
    outward = jnp.where(is_lower, gradient, -gradient)
    is_active = is_at_bound & (outward > MIN_ACTIVE_UNIT_CHANGE * scale) & (outward * size > MIN_ACTIVE_TOTAL_CHANGE)
    is_free = is_searched & ~is_active
    is_huge = magnitude > max_magnitude / MAGNITUDE_LIMIT_FACTOR
    is_singular_at_zero = (magnitude < 1 / max_magnitude) & (abs_gradient * magnitude > MIN_SINGULAR_LOG_DERIVATIVE)
    is_singular = (is_searched & (find_unresolved(x, scale) | is_huge | is_singular_at_zero)).any()

    unit_step = jnp.where(scale > 0, 1 / scale, size)
    inverse = solve_free_subsystem(
        hessian * unit_step[:, None] * unit_step[None], jnp.eye(len(x), dtype=x.dtype), is_free
    )
    scaled_gradient = jnp.where(is_free, gradient * unit_step, 0)
    scaled_step = multiply_symmetric(inverse, scaled_gradient)
    threshold = EXACT_EIGENVALUE_THRESHOLD if is_exact else INEXACT_EIGENVALUE_THRESHOLD
    threshold = max(threshold, MIN_EIGENVALUE_EPSILONS * epsilon)
    is_definite = get_diagonal(inverse).sum() < 1 / threshold  # the trace bounds the largest eigenvalue
    is_stationary = dot(scaled_gradient, scaled_step) / 2 < MAX_NEWTON_DECREASE + estimate_roundoff(value)
    step_floor = max(STEP_FLOOR, STEP_FLOOR_EPSILONS * epsilon) * jnp.minimum(size, unit_step)
    is_small = jnp.abs(scaled_step * unit_step) <= jnp.maximum(MAX_RELATIVE_STEP * magnitude, step_floor)
    is_small &= (magnitude < LARGE_MAGNITUDE) | (unit_step < MAX_RELATIVE_UNIT_STEP * size)
    is_finite = has_finite_derivatives & jnp.isfinite(value)
    is_strict = is_finite & is_definite & is_stationary & is_small.all() & ~is_singular
    return Optimality(size, scale, is_at_bound, is_free, is_singular, is_strict, inverse * outer(unit_step, unit_step))
