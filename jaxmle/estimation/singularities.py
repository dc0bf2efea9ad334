"""Recognize a likelihood that increases without limit toward a bound.

A mixture's does so when one component shrinks onto one observation.
"""

import numpy as np

from jaxmle.estimation.optimality import OptimalityCheck
from jaxmle.optimizers.protocol import RunResult
from jaxmle.runtime import Engine
from jaxmle.specification.bounds import find_nearest_bound, is_extremely_near_bound

#: A parameter may be at a singularity if its distance from a bound is below this fraction of that of a reference point.
SINGULARITY_DISTANCE_RATIO = 1e-3
#: In log-likelihood units for each relative change in that distance. The gradient at a singularity exceeds it: one
#: observation contributes 1 through `-log(sd)`, and 1/2 through a variance.
SINGULARITY_GRADIENT_THRESHOLD = 0.2
#: For each relative change in any parameter. So large a gradient shows a scale that has shrunk as far as the error in
#: its location allows, where the scale's own gradient can be zero.
LOCATION_GRADIENT_THRESHOLD = 1e7


def has_singular_bound(
    engine: Engine, instance_ids: np.ndarray, check: OptimalityCheck, is_tested: np.ndarray
) -> np.ndarray:
    """Return whether each log-likelihood is undefined or infinite with one of the parameters `is_tested` on its bound.

    A likelihood that is finite on a bound can be very steep near it, but has no singularity there.
    """
    rows, columns = np.nonzero(is_tested & np.isfinite(check.nearest_bound))
    points = np.where(np.eye(is_tested.shape[1], dtype=bool)[columns], check.nearest_bound[rows], check.result.x[rows])
    is_singular = ~np.isfinite(engine.evaluate_points(instance_ids[rows], points).value)
    return np.bincount(rows, is_singular, len(instance_ids)) > 0


def is_near_singularity(results: RunResult, reference: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return whether each end point is much nearer a bound than `reference`, and has a singularity's gradient there.

    `reference`, `lower` and `upper` have the shape of `results.x`, which is `(point_count, parameter_count)`.
    """
    distance, is_extreme = (
        find_nearest_bound(results.x, lower, upper).distance,
        is_extremely_near_bound(results.x, lower, upper),
    )
    with np.errstate(invalid="ignore", over="ignore"):
        reference_distance = find_nearest_bound(reference, lower, upper).distance
        is_near_bound = is_extreme | ((distance > 0) & (distance < SINGULARITY_DISTANCE_RATIO * reference_distance))
        has_steep_location = (np.abs(results.gradient * results.x) > LOCATION_GRADIENT_THRESHOLD).any(1, keepdims=True)
        is_steep = np.abs(results.gradient) * distance > SINGULARITY_GRADIENT_THRESHOLD
        return (is_near_bound & (has_steep_location | is_steep)).any(1)
