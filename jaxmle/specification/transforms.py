"""The search space of projected BFGS and annealing.

Every function works elementwise. `x` is a point on the user's scale, with bounds `lower` and `upper`, and `u` is the
same point in the search space.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.specification.bounds import compute_interior, get_max_magnitude, is_boxed

#: As a fraction of a box's width, the offset that is added to the distance from a bound before its logarithm is taken.
#: The search is logarithmic down to about this distance and linear from there, so that it can reach the bound.
LOG_OFFSET = 0.005
#: The minimum distance of an interior point from each end of the unit interval, so that it is not rounded to a bound.
MIN_UNIT_MARGIN = 1e-15
#: The offset logit of the upper bound. That of the lower bound is its negative.
_MAX_LOGIT = math.log1p(1 / LOG_OFFSET)

#: Whether each coordinate is on a log scale. The functions that take it are jitted so that each is traced once.
type LogScaleMask = tuple[bool, ...]


@partial(jax.jit, static_argnums=3)
def map_to_search_space(x: Array, lower: Array, upper: Array, is_log_scale: LogScaleMask) -> Array:
    """Return the point `u` for `x`.

    A box becomes the unit interval, by a logit that `LOG_OFFSET` keeps finite. That stretches both ends, where local
    maxima are dense and differ by ratios, and a step can still land on a bound. A log-scale parameter becomes its
    logarithm, and an unbounded one is unchanged.
    """
    is_unit, width = _find_unit_coordinates(lower, upper, is_log_scale)
    log_above_lower, log_below_upper = (
        jnp.log1p(distance / (LOG_OFFSET * width)) for distance in (x - lower, upper - x)
    )
    is_at_lower, is_at_upper = x <= lower, x >= upper
    position = (log_above_lower - log_below_upper) / (2 * _MAX_LOGIT) + 0.5
    margin = max(MIN_UNIT_MARGIN, float(jnp.finfo(position.dtype).eps))
    position = jnp.clip(position, margin, 1 - margin)
    position = jnp.where(is_at_lower, 0, jnp.where(is_at_upper, 1, position))
    return jnp.where(is_unit, position, _apply_log_scale(x, is_log_scale))


@partial(jax.jit, static_argnums=2)
def compute_search_bounds(lower: Array, upper: Array, is_log_scale: LogScaleMask) -> tuple[Array, Array]:
    """Return the lower and the upper bounds of `u`."""
    is_unit, _ = _find_unit_coordinates(lower, upper, is_log_scale)
    return (
        jnp.where(is_unit, 0, _apply_log_scale(lower, is_log_scale)),
        jnp.where(is_unit, 1, _apply_log_scale(upper, is_log_scale)),
    )


@partial(jax.jit, static_argnums=3)
def map_from_search_space(u: Array, lower: Array, upper: Array, is_log_scale: LogScaleMask) -> tuple[Array, Array]:
    """Return the point `x` for `u`, and the derivative of `x` with respect to `u`."""
    is_unit, width = _find_unit_coordinates(lower, upper, is_log_scale)
    # The distance is measured from the nearer bound, which avoids cancellation.
    relative_odds_increase = jnp.expm1(2 * _MAX_LOGIT * jnp.minimum(u, 1 - u))
    odds = (relative_odds_increase + 1) * LOG_OFFSET / (1 + LOG_OFFSET)
    distance = width * LOG_OFFSET * relative_odds_increase / (1 + odds)
    x = jnp.where(is_unit, jnp.where(u < 0.5, lower + distance, upper - distance), u)
    derivative = jnp.where(is_unit, width * 2 * _MAX_LOGIT * (1 + 2 * LOG_OFFSET) * odds / (1 + odds) ** 2, 1)
    if any(is_log_scale):
        x, derivative = (jnp.where(np.array(is_log_scale), jnp.exp(u), value) for value in (x, derivative))
    u_lower, u_upper = compute_search_bounds(lower, upper, is_log_scale)
    x = jnp.where(u <= u_lower, lower, jnp.where(u >= u_upper, upper, jnp.clip(x, *compute_interior(lower, upper))))
    return x, derivative


def _apply_log_scale(x: Array, is_log_scale: LogScaleMask) -> Array:
    if not any(is_log_scale):
        return x
    max_magnitude = get_max_magnitude(jnp.result_type(x, float))
    return jnp.where(np.array(is_log_scale), jnp.log(jnp.clip(x, 1 / max_magnitude, max_magnitude)), x)


def _find_unit_coordinates(lower: Array, upper: Array, is_log_scale: LogScaleMask) -> tuple[Array, Array]:
    """Return a mask of the coordinates that are mapped to the unit interval, and the width of every coordinate."""
    width = upper - lower
    return (width > 0) & is_boxed(lower, upper) & ~np.array(is_log_scale), width
