"""Evaluate the objective around points that the Hessian does not confirm as strict maxima.

Such a point can have a flat direction, be a saddle point or a nonsmooth maximum, or be diverging. Values are negative
log-likelihoods, so lower is better. Distances are multiples of one of two lengths for each parameter: its typical
size, or its *local step*, over which the gradient or the curvature changes the value by about one.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from jaxmle.data.rows import set_rows
from jaxmle.estimation.divergence import Divergence, classify_paths, make_paths, normalize_directions
from jaxmle.estimation.optimality import OptimalityCheck
from jaxmle.estimation.roundoff import estimate_penalty
from jaxmle.optimizers.newton import estimate_roundoff
from jaxmle.runtime import Engine
from jaxmle.specification.bounds import MAX_MAGNITUDE, move_inside

#: How many of the directions of least curvature are probed. It bounds the cost for a model with many parameters.
FLAT_DIRECTION_COUNT = 4
#: In typical sizes. These reach beyond a region where the value is constant.
WIDE_DISTANCES = np.array([0.03, 0.3, -0.03, -0.3])
#: In local steps. These find the descent from a saddle point.
LOCAL_DISTANCES = np.array([1e-2, 0.3, -1e-2, -0.3])
#: A probe improves on a point if its value is lower by the first, in log-likelihood units, plus the second times the
#: expected rounding error.
IMPROVEMENT_TOLERANCE, ROUNDOFF_FACTOR = 1e-7, 10
#: A probe beyond a bound is moved inside by this fraction of the point's distance, as the bound itself can give NaN.
BOUND_MARGIN = 1e-9

# The test for a nonsmooth maximum.
#: In local steps. Over so short a distance, a smooth gradient changes by much less than `MIN_GRADIENT_JUMP`.
GRADIENT_SAMPLE_DISTANCES = np.array([1e-6, 1e-4, -1e-6, -1e-4])
#: How many more random directions than parameters are sampled, to reach the smooth pieces that no axis enters.
EXTRA_DIRECTION_COUNT = 4
#: In log-likelihood units for each local step. A larger difference between nearby gradients is a discontinuity.
MIN_GRADIENT_JUMP = 1e-2
#: The weight of a gradient's linearization error, which excludes the gradients of pieces that do not reach the point.
LINEARIZATION_ERROR_WEIGHT = 10
#: In log-likelihood units for each local step. A convex combination of gradients with a smaller norm counts as zero.
ZERO_GRADIENT_TOLERANCE = 1e-4
#: Ten times SciPy's default, as nearly equal gradients make the least-squares problem degenerate.
NNLS_ITERATIONS_PER_COLUMN = 30
#: In local steps. They span seven decades, as nothing predicts how far a descent extends from a nonsmooth point.
LINE_SEARCH_DISTANCES = np.logspace(-6, 1, 15)
#: In local steps down the gradient. A run ends well within this distance of a nonsmooth maximum.
SCREENING_DISTANCE = 1e-3


class ProbeResult(NamedTuple):
    """What the probes found around each point."""

    best_x: np.ndarray  # the best of the point and its probes
    has_improved: np.ndarray  # whether `best_x` is better than the point by more than the tolerance
    has_zero_subgradient: np.ndarray  # whether a convex combination of the nearby gradients is zero
    is_nonsmooth: np.ndarray  # for each parameter, whether its gradient jumps near the point
    divergence: Divergence


class _Samples(NamedTuple):
    """Evaluated probes. The leading axes are the probed points and each one's probes."""

    x: np.ndarray
    value: np.ndarray
    gradient: np.ndarray


def has_gradient_jump(engine: Engine, instance_ids: np.ndarray, check: OptimalityCheck) -> np.ndarray:
    """Return whether the slope reverses just downhill of each point: a cheap screen for a nonsmooth maximum."""
    descent = np.where(check.is_free, -check.gradient * check.local_step**2, 0)
    direction = normalize_directions(descent[:, None], check.local_step)[:, 0]
    points = move_inside(check.result.x + SCREENING_DISTANCE * direction, check.lower, check.upper)
    with np.errstate(invalid="ignore", over="ignore"):
        slope = np.vecdot(engine.evaluate_points(instance_ids, points).gradient, direction)
    return slope > MIN_GRADIENT_JUMP


def probe_points(engine: Engine, instance_ids: np.ndarray, check: OptimalityCheck) -> ProbeResult:
    """Probe around each point of `check`, whose instances in `engine` are `instance_ids`."""
    prober = _Prober(engine, instance_ids, check)
    point_count, parameter_count = check.result.x.shape
    local_step = check.local_step

    flat_directions = check.eigenvectors.mT[:, :FLAT_DIRECTION_COUNT] * (check.unit_step * check.is_free)[:, None]
    wide_axes = np.eye(parameter_count) * check.typical_size[:, None]
    wide_directions = np.concatenate([wide_axes, normalize_directions(flat_directions, check.typical_size)], axis=1)
    all_points = np.ones(point_count, bool)
    prober.evaluate_directions(all_points, wide_directions, WIDE_DISTANCES)
    prober.evaluate_directions(all_points, normalize_directions(flat_directions, local_step), LOCAL_DISTANCES)

    has_zero_subgradient, is_nonsmooth = _sample_gradients(prober, local_step)
    divergence = _probe_divergence(prober, flat_directions)
    has_improved = prober.best_value < check.result.value - prober.tolerance
    return ProbeResult(prober.best_x, has_improved, has_zero_subgradient, is_nonsmooth, divergence)


class _Prober:
    """Evaluates probes around the points of `check`, and records the best for each point.

    Each method probes only the points that the mask `is_probed` selects.
    """

    def __init__(self, engine: Engine, instance_ids: np.ndarray, check: OptimalityCheck) -> None:
        self.engine, self.instance_ids, self.check = engine, instance_ids, check
        self.best_x, self.best_value = check.result.x.copy(), check.result.value.copy()
        self.tolerance = IMPROVEMENT_TOLERANCE + ROUNDOFF_FACTOR * estimate_roundoff(check.result.value)

    def evaluate_directions(self, is_probed: np.ndarray, directions: np.ndarray, distances: np.ndarray) -> _Samples:
        """Evaluate `distances` along `directions`, of shape `(point_count, direction_count, parameter_count)`."""
        steps = directions[is_probed][:, :, None] * distances[:, None]
        probes = self.check.result.x[is_probed, None] + steps.reshape(len(steps), -1, steps.shape[-1])
        return self.evaluate_probes(is_probed, probes)

    def evaluate_probes(self, is_probed: np.ndarray, probes: np.ndarray) -> _Samples:
        """Evaluate `probes`, of shape `(is_probed.sum(), probe_count, parameter_count)`, moved inside the bounds.

        The value of a probe that improves on the best includes its rounding penalty.
        """
        check, rows = self.check, np.flatnonzero(is_probed)
        x, lower, upper = check.result.x[rows, None], check.lower[rows, None], check.upper[rows, None]
        lower_margin, upper_margin = (BOUND_MARGIN * np.minimum(gap, MAX_MAGNITUDE) for gap in (x - lower, upper - x))
        probes = move_inside(probes, lower, upper, (lower_margin, upper_margin))
        probe_rows = np.repeat(rows, probes.shape[1])
        evaluated = self.engine.evaluate_points(self.instance_ids[probe_rows], probes.reshape(-1, probes.shape[2]))

        is_better = evaluated.value < self.best_value[probe_rows] - self.tolerance[probe_rows]
        better_ids = self.instance_ids[probe_rows[is_better]]
        evaluated.value[is_better] += estimate_penalty(self.engine, better_ids, evaluated.x[is_better])

        values = evaluated.value.reshape(probes.shape[:2])
        best_indices = np.where(np.isfinite(values), values, np.inf).argmin(1)
        min_values = values[np.arange(len(rows)), best_indices]
        has_improved = np.isfinite(min_values) & (min_values < self.best_value[rows])
        self.best_x[rows[has_improved]] = probes[has_improved, best_indices[has_improved]]
        self.best_value[rows[has_improved]] = min_values[has_improved]
        return _Samples(probes, values, evaluated.gradient.reshape(probes.shape))


def _sample_gradients(prober: _Prober, local_step: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Take one step of gradient sampling (Burke, Lewis and Overton, 2005) at each point that is not stationary.

    Returns:
        The fields `has_zero_subgradient` and `is_nonsmooth` of `ProbeResult`.
    """
    check = prober.check
    point_count, parameter_count = local_step.shape
    has_zero_subgradient, is_nonsmooth = np.zeros(point_count, bool), np.zeros(local_step.shape, bool)
    if not (is_probed := ~check.is_stationary).any():
        return has_zero_subgradient, is_nonsmooth

    axes = np.broadcast_to(np.eye(parameter_count), (point_count, parameter_count, parameter_count))
    random_directions = np.random.default_rng(0).normal(size=(parameter_count + EXTRA_DIRECTION_COUNT, parameter_count))
    directions = np.concatenate([axes, random_directions * check.is_free[:, None]], axis=1) * local_step[:, None]
    samples = prober.evaluate_directions(is_probed, directions, GRADIENT_SAMPLE_DISTANCES)
    with np.errstate(invalid="ignore"):
        gradient_change = np.abs(samples.gradient - check.gradient[is_probed, None]) * local_step[is_probed, None]
    is_nonsmooth[is_probed] = (gradient_change > MIN_GRADIENT_JUMP).any(1) & check.is_free[is_probed]

    descent = np.zeros((point_count, 1, parameter_count))
    for row, *arrays in zip(np.flatnonzero(is_probed).tolist(), *samples, strict=True):
        has_zero_subgradient[row], descent[row] = _find_descent_direction(
            check, row, local_step[row], _Samples(*arrays)
        )
    prober.evaluate_directions(is_probed, normalize_directions(descent, local_step), LINE_SEARCH_DISTANCES)
    return has_zero_subgradient, is_nonsmooth


def _find_descent_direction(
    check: OptimalityCheck, row: int, local_step: np.ndarray, samples: _Samples
) -> tuple[bool, np.ndarray]:
    """Find the convex combination of the gradients in `samples` with the least norm, by nonnegative least squares.

    The bounds that the point is on absorb any outward gradient. A gradient counts for less the worse that its tangent
    plane predicts the value at the point, as in a bundle method.

    Args:
        check: The points.
        row: The index of the one point that `local_step` and `samples` belong to.
        local_step: Of shape `(parameter_count,)`.
        samples: The probes around it.

    Returns:
        Whether the combination is zero, and if it is not, a direction of descent for all the gradients.
    """
    x, value = check.result.x[row], check.result.value[row]
    with np.errstate(invalid="ignore", over="ignore"):
        predicted_change = np.sum(samples.gradient * (x - samples.x), axis=1)
        error = np.maximum(np.abs(value - samples.value - predicted_change) - estimate_roundoff(value), 0)
        # The last entry of each term makes the weights sum to one.
        gradient_terms = np.column_stack(
            [samples.gradient * local_step, LINEARIZATION_ERROR_WEIGHT * error, np.ones(len(error))]
        )
    gradient_terms = gradient_terms[np.isfinite(gradient_terms).all(1)]
    if not len(gradient_terms):
        return False, np.zeros_like(x)
    is_at_bound, inward_sign = check.is_at_bound[row], np.where(check.nearest_bound[row] == check.lower[row], 1, -1)
    bound_terms = -np.eye(len(x), len(x) + 2)[is_at_bound] * inward_sign[is_at_bound, None]
    matrix, target = np.vstack([gradient_terms, bound_terms]).T, np.eye(len(x) + 2)[-1]
    weights, residual_norm = nnls(matrix, target, maxiter=NNLS_ITERATIONS_PER_COLUMN * matrix.shape[1])
    return bool(residual_norm < ZERO_GRADIENT_TOLERANCE), -(matrix @ weights)[: len(x)] * local_step


def _probe_divergence(prober: _Prober, flat_directions: np.ndarray) -> Divergence:
    """Evaluate the paths on which each point with an unbounded parameter could be diverging, and classify them."""
    check = prober.check
    is_probed = np.isinf(check.upper - check.lower).any(1)
    divergence = Divergence(*np.zeros((2, *check.lower.shape), bool))
    if is_probed.any():
        probed_check = check.get_rows(is_probed)
        paths = make_paths(probed_check, flat_directions[is_probed])
        samples = prober.evaluate_probes(is_probed, paths.reshape(len(paths), -1, paths.shape[-1]))
        values, tolerance = samples.value.reshape(paths.shape[:3]), prober.tolerance[is_probed]
        instance_ids, paths = prober.instance_ids[is_probed], samples.x.reshape(paths.shape)
        set_rows(
            divergence, is_probed, classify_paths(prober.engine, instance_ids, probed_check, paths, values, tolerance)
        )
    return divergence
