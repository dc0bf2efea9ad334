"""Test whether a log-likelihood appears concave, as a generalized linear model's is. It then has no second maximum."""

from typing import NamedTuple

import numpy as np

from jaxmle.optimizers.newton import estimate_roundoff
from jaxmle.problem.start_sampling import StartSampler
from jaxmle.runtime import Engine

#: The number of directions toward random starts. At least as many more run along one axis each, because strong
#: curvature in one parameter would hide a lack of concavity in another.
RANDOM_DIRECTION_COUNT = 8
#: The test points in each direction, as fractions of the distance to its random start, to cover three length scales.
DISTANCE_FRACTIONS = np.array([0.03, 0.3, 1])
#: A point may violate a tangent plane by this multiple of the estimated rounding error, so that rounding fails no test.
ROUNDOFF_FACTOR = 100
#: More than this fraction of the comparisons must be finite, so that a lack of evidence does not pass the test.
MIN_FINITE_FRACTION = 0.5


class ConcavityResult(NamedTuple):
    is_concave: np.ndarray  # for each group


def check_concavity(engine: Engine, start_sampler: StartSampler, best_x: np.ndarray) -> ConcavityResult:
    """Test the first-order condition for concavity: that no test point is above the tangent plane at another.

    Args:
        engine: Has one instance for each group.
        start_sampler: Draws random starts for the same groups.
        best_x: The centers of the test points, with shape (group_count, parameter_count). A random start replaces NaN.
    """
    center, x = _make_test_points(start_sampler, best_x)
    group_count, point_count, parameter_count = x.shape
    results = engine.evaluate_points(np.repeat(np.arange(group_count), point_count), x.reshape(-1, parameter_count))
    values, gradients = results.value.reshape(group_count, point_count), results.gradient.reshape(x.shape)

    # Entry [group, i, j] of these arrays is for the tangent plane at point i, evaluated at point j. The values are
    # negative log-likelihoods, so each must be on or above every plane.
    offsets = x - center
    with np.errstate(invalid="ignore", over="ignore"):
        plane_values = (values - (gradients * offsets).sum(2))[..., None] + gradients @ offsets.mT
        intercept_magnitudes = np.abs(values) + np.abs(gradients * offsets).sum(2)
        magnitudes = intercept_magnitudes[..., None] + np.abs(gradients) @ np.abs(offsets).mT + np.abs(values[:, None])
        margins = values[:, None] - plane_values + ROUNDOFF_FACTOR * estimate_roundoff(magnitudes)
    is_finite = np.isfinite(margins)
    has_evidence = is_finite.mean((1, 2)) > MIN_FINITE_FRACTION
    return ConcavityResult(np.all(margins >= 0, axis=(1, 2), where=is_finite) & has_evidence)


def _make_test_points(start_sampler: StartSampler, best_x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's center and test points, with shapes (group_count, 1 or point_count, parameter_count)."""
    group_ids, parameter_count = np.arange(len(best_x)), best_x.shape[1]
    # A test before any run only screens the model, so it need not cover every axis.
    axis_count = RANDOM_DIRECTION_COUNT if np.isnan(best_x).all() else max(RANDOM_DIRECTION_COUNT, parameter_count)
    direction_masks = np.r_[
        np.ones((RANDOM_DIRECTION_COUNT, parameter_count)),
        np.resize(np.eye(parameter_count), (axis_count, parameter_count)),
    ]
    random_starts = start_sampler.sample_random_starts(group_ids, np.arange(len(direction_masks) + 1))
    center = np.where(np.isnan(best_x), random_starts[:, 0], best_x)[:, None]
    points = center + DISTANCE_FRACTIONS[:, None, None, None] * direction_masks * (random_starts[:, 1:] - center)
    return center, start_sampler.move_inside_bounds(group_ids, np.concatenate([center, *points], axis=1))
