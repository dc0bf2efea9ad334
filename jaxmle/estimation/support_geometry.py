"""Locate the boundary of a likelihood's support by evaluation alone: an interior point, crossings and tangent planes.

Values are negative log-likelihoods, so lower is better. Every search is a bisection along rays, with a fixed number of
engine calls for any number of instances.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.data.rows import get_rows
from jaxmle.runtime import Engine
from jaxmle.specification.bounds import MAX_MAGNITUDE

#: One engine call divides a bracket into this many parts. More parts take fewer calls, but more evaluations.
SECTION_COUNT = 4
#: The numbers of calls. They find an extent within 7%, and a crossing and its neighbours within `MIN_RESOLUTION`.
EXTENT_CALL_COUNT, CROSSING_CALL_COUNT, TANGENT_CALL_COUNT = 6, 25, 18
#: The natural logarithm of the smallest fraction of a ray at which a crossing is sought.
MIN_LOG_FRACTION = -40.0
#: In scales. A crossing is known to within the first, plus the second times the floating-point spacing of the center.
MIN_RESOLUTION, RESOLUTION_SPACINGS = 1e-13, 2

#: In log-likelihood units. A ray's extent ends where the value has changed by this, so that the center stays nearby.
MAX_EXTENT_CHANGE = 1.0
#: Each sweep frees at least one more axis from the faces of a vertex, and then the rays leave the remaining faces.
CENTERING_SWEEP_COUNT = 3
#: A sweep has this many random directions besides the axes, for a vertex at which no axis is feasible.
RANDOM_DIRECTION_COUNT = 4

#: A difference that spans two faces is repeated with its step divided by the first, up to the second in all.
DIFFERENCE_STEP_DIVISOR, MAX_DIFFERENCE_ATTEMPTS = 30, 4
#: For each scale. Forward and backward differences of the gauge that differ by more than this are on different faces.
MAX_SLOPE_CHANGE = 1e-3
#: For each scale. The gauge of a convex support has a slope of at most one, and this allows for other shapes.
MAX_GAUGE_SLOPE = 8


class Support(NamedTuple):
    """For each of some instances, the points within its bounds whose value is finite and at most `max_value`."""

    instance_ids: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    max_value: np.ndarray


class Frame(NamedTuple):
    """Coordinates `(x - center) / scale` that have no units, in which the support contains the unit cross-polytope.

    The *gauge* of a point is its distance from the center, divided by that of the boundary on the same ray.
    """

    center: np.ndarray  # strictly inside the support
    scale: np.ndarray  # zero for a fixed parameter
    resolution: np.ndarray  # the rounding error of the gauge, which is infinite if no interior point was found

    def scale_points(self, x: np.ndarray) -> np.ndarray:
        return np.divide(x - self.center, self.scale, out=np.zeros_like(x), where=self.scale > 0)


def evaluate_in_support(engine: Engine, support: Support, points: np.ndarray) -> np.ndarray:
    """Return the values at `points`, of shape `(instance_count, point_count, parameter_count)`, or inf outside."""
    is_in_box = ((support.lower[:, None] <= points) & (points <= support.upper[:, None])).all(2)
    values = np.full(is_in_box.shape, np.inf)
    values[is_in_box] = engine.evaluate_points(support.instance_ids[np.nonzero(is_in_box)[0]], points[is_in_box]).value
    return np.where(np.isfinite(values) & (values <= support.max_value[:, None]), values, np.inf)


def find_frame(
    engine: Engine,
    support: Support,
    x: np.ndarray,
    inward: np.ndarray,
    local_step: np.ndarray,
    default_step: np.ndarray,
) -> Frame:
    """Move `x` into the interior by averaging the ends of chords through it, and measure each axis there.

    Args:
        engine: Evaluates the rays.
        support: The instances.
        x: Points in the support, of shape `(instance_count, parameter_count)`, which the other arguments share.
        inward: A direction that probably leads from `x` to the interior.
        local_step: A guess at each parameter's scale, which is zero if the parameter is fixed.
        default_step: The extent along an axis on which the value never changes.
    """
    parameter_count, is_searched = x.shape[1], support.lower < support.upper
    axes = np.eye(parameter_count) * (default_step * is_searched)[:, None]
    random_directions = np.random.default_rng(0).normal(size=(RANDOM_DIRECTION_COUNT, parameter_count))

    def measure_chords(origins: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return the extents along and against `directions`, of shape `(instance_count, 2, direction_count)`."""
        values = evaluate_in_support(engine, support, origins[:, None])[:, 0]
        nearby = support._replace(max_value=np.minimum(values + MAX_EXTENT_CHANGE, support.max_value))
        rays, limit = np.concatenate([directions, -directions], axis=1), np.log(MAX_MAGNITUDE)
        extents = _bisect_rays(engine, nearby, origins, rays, -limit, limit, EXTENT_CALL_COUNT, values)
        return np.where(extents > MAX_MAGNITUDE / 2, 1, extents).reshape(len(origins), 2, -1)

    center, directions = x, np.concatenate([axes, inward[:, None], random_directions * local_step[:, None]], axis=1)
    for _ in range(CENTERING_SWEEP_COUNT):
        extents = measure_chords(center, directions)
        # The mean of the midpoints of the chords is in a convex support. In any other, it must be tested.
        moved = center + np.mean((extents[:, 0] - extents[:, 1])[..., None] * directions, axis=1) / 2
        center = np.where(np.isfinite(evaluate_in_support(engine, support, moved[:, None])), moved, center)
        directions = axes
    scale = measure_chords(center, axes).min(1) * default_step * is_searched
    with np.errstate(divide="ignore"):
        spacings = np.sum(np.spacing(np.abs(center)) / scale, axis=1, where=is_searched)
    return Frame(center, scale, MIN_RESOLUTION + RESOLUTION_SPACINGS * spacings)


def find_crossings(engine: Engine, support: Support, frame: Frame, outside_points: np.ndarray) -> np.ndarray:
    """Return the last point of the support on each segment from the center to a row of `outside_points`."""
    rays = (outside_points - frame.center)[:, None]
    fractions = _bisect_rays(engine, support, frame.center, rays, MIN_LOG_FRACTION, 0.0, CROSSING_CALL_COUNT)
    return frame.center + fractions * rays[:, 0]


def find_tangent_planes(engine: Engine, support: Support, frame: Frame, crossings: np.ndarray) -> np.ndarray:
    """Return the gradient of the gauge at `crossings` by central differences, or zero where that fails.

    The tangent plane is where the dot product of this normal and `frame.scale_points(x)` is one.
    """
    normals, rows = np.zeros_like(crossings), np.arange(len(crossings))
    steps = np.cbrt(frame.resolution)  # balances rounding error against truncation error
    offsets = np.concatenate([np.eye(crossings.shape[1]), -np.eye(crossings.shape[1])])
    for attempt in range(MAX_DIFFERENCE_ATTEMPTS):
        if not rows.size:
            break
        center, scale, resolution = row_frame = get_rows(frame, rows)
        step = steps[rows, None]
        rays = (crossings[rows] - center)[:, None] + offsets * (step * scale)[:, None]
        limit = MAX_GAUGE_SLOPE * step
        changes = 1 / _bisect_rays(engine, get_rows(support, rows), center, rays, -limit, limit, TANGENT_CALL_COUNT) - 1
        forward, backward = np.split(changes, 2, axis=1)
        noise = 2 * resolution[:, None]
        slopes = np.where(np.abs(forward - backward) > noise, (forward - backward) / (2 * step), 0)
        # The gauge is homogeneous, so this is one if the differences are accurate.
        gauges = np.sum(slopes * row_frame.scale_points(crossings[rows]), axis=1)
        is_plausible = np.abs(gauges - 1) < 1 / 2
        is_single_face = (np.abs(forward + backward) <= MAX_SLOPE_CHANGE * step + noise).all(1)
        # Exactly between two faces every attempt fails, and the first gives the mean of their normals.
        is_used = is_plausible & (is_single_face | (attempt == 0))
        normals[rows[is_used]] = slopes[is_used] / gauges[is_used, None]
        steps /= DIFFERENCE_STEP_DIVISOR
        rows = rows[~(is_plausible & is_single_face) & (steps[rows] > DIFFERENCE_STEP_DIVISOR * resolution)]
    return normals


def _bisect_rays(
    engine: Engine,
    support: Support,
    origins: np.ndarray,
    rays: np.ndarray,
    min_log_factor: float | np.ndarray,
    max_log_factor: float | np.ndarray,
    call_count: int,
    origin_values: np.ndarray | None = None,
) -> np.ndarray:
    """Return the largest multiple of each ray that stays in the support, by k-ary bisection of its logarithm.

    `rays` has the shape `(instance_count, ray_count, parameter_count)`. With `origin_values`, a ray also ends where
    the value has decreased by `MAX_EXTENT_CHANGE`.
    """
    instance_count, ray_count, parameter_count = rays.shape
    low = np.zeros((instance_count, ray_count)) + min_log_factor
    width = max_log_factor - low
    min_values = -np.inf if origin_values is None else origin_values[:, None] - MAX_EXTENT_CHANGE
    for _ in range(call_count if instance_count else 0):
        width = width / SECTION_COUNT
        factors = np.exp(low[..., None] + width[..., None] * np.arange(1, SECTION_COUNT))
        points = origins[:, None] + (factors[..., None] * rays[:, :, None]).reshape(instance_count, -1, parameter_count)
        values = evaluate_in_support(engine, support, points)
        is_inside = (np.isfinite(values) & (values >= min_values)).reshape(factors.shape)
        low = low + width * np.logical_and.accumulate(is_inside, axis=2).sum(2)
    return np.exp(low)
