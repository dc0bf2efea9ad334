"""Box constraints. Every function works elementwise, on one vector or on many."""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

#: In a parameter's own units. No search goes further from zero than this, or nearer to a bound of zero than its
#: reciprocal. Its fifth power is still finite in float64.
MAX_MAGNITUDE = 1e60
#: In a parameter's own units. A wider box says little about the parameter's scale, so it is treated as unbounded.
MAX_BOX_WIDTH = 1e3
#: The fraction of its distance from a bound that one step leaves. Repeated steps then approach the bound geometrically.
BOUNDARY_FRACTION = 1e-3
#: The default margin of `move_inside`, relative to the bound's magnitude: well above rounding error, yet negligible.
RELATIVE_MARGIN = 1e-12
#: A parameter is extremely near a bound within this fraction of one, or of its box's width if that is less.
EXTREME_DISTANCE = 1e-6


class NearestBound(NamedTuple):
    value: Any
    distance: Any
    is_lower: Any


def get_namespace(*arrays: Any) -> ModuleType:
    """Return `jax.numpy` if any of `arrays` is a JAX array, and otherwise NumPy, which compiles nothing."""
    return jnp if any(isinstance(array, Array) for array in arrays) else np


def get_max_magnitude(dtype: Any) -> float:
    """Return `MAX_MAGNITUDE`, or less if its square would overflow `dtype`."""
    return min(MAX_MAGNITUDE, float(np.finfo(dtype).max) ** 0.5)


def is_boxed(lower: Any, upper: Any) -> Any:
    """Return whether the bounds are near enough to each other for their distance to be the parameter's scale."""
    return upper - lower <= MAX_BOX_WIDTH


def find_nearest_bound(x: Any, lower: Any, upper: Any) -> NearestBound:
    xp, is_lower = get_namespace(x, lower, upper), x - lower <= upper - x
    return NearestBound(xp.where(is_lower, lower, upper), xp.minimum(x - lower, upper - x), is_lower)


def is_extremely_near_bound(x: Any, lower: Any, upper: Any) -> Any:
    """Return which parameters are within `EXTREME_DISTANCE` of a bound, but not on it."""
    distance = find_nearest_bound(x, lower, upper).distance
    return (distance > 0) & (distance < EXTREME_DISTANCE * get_namespace(lower, upper).minimum(upper - lower, 1))


def move_inside(x: Any, lower: Any, upper: Any, margins: tuple[Any, Any] | None = None) -> Any:
    """Return `x` with each element that is on or beyond a bound moved inside it. The other elements are unchanged.

    `margins` are the resulting distances from `lower` and from `upper`. By default they are negligible.
    """
    xp = get_namespace(x, lower, upper)
    lower, upper = xp.maximum(lower, -MAX_MAGNITUDE), xp.minimum(upper, MAX_MAGNITUDE)
    lower_margin, upper_margin = margins or (
        RELATIVE_MARGIN * xp.minimum(upper - lower, xp.maximum(xp.abs(bound), 1)) for bound in (lower, upper)
    )
    return xp.where(x <= lower, lower + lower_margin, xp.where(x >= upper, upper - upper_margin, x))


@jax.jit
def compute_interior(lower: Array, upper: Array) -> tuple[Array, Array]:
    """Return the finite box just inside the bounds. A formula such as `0 * log(w)` is NaN on a bound, but not there."""
    float_info = jnp.finfo(lower.dtype)
    max_magnitude = min(MAX_MAGNITUDE, float(float_info.max) ** 0.5)
    lower, upper = jnp.maximum(lower, -max_magnitude), jnp.minimum(upper, max_magnitude)
    half_width = (upper - lower) / 2
    lower_margin, upper_margin = (
        jnp.minimum(jnp.maximum(float_info.eps * jnp.abs(bound), 1 / max_magnitude), half_width)
        for bound in (lower, upper)
    )
    return lower + lower_margin, upper - upper_margin


def compute_step_box(
    x: Array, lower: Array, upper: Array, boundary_fraction: float = BOUNDARY_FRACTION
) -> tuple[Array, Array]:
    """Return the box that a step from `x` is projected onto, by the fraction-to-the-boundary rule.

    `boundary_fraction` is relative to the remaining distance, so it has no units. A run approaches a bound only while
    that improves the objective, which keeps it away from extreme values at which formulas lose all precision.
    """
    inner_lower, inner_upper = compute_interior(lower, upper)
    return (
        jnp.minimum(x, inner_lower + boundary_fraction * (x - inner_lower)),
        jnp.maximum(x, inner_upper - boundary_fraction * (inner_upper - x)),
    )
