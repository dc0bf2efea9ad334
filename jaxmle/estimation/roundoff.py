"""Estimate how much of a log-likelihood is rounding error, so that such error does not pass for a maximum.

Textbook formulas cancel catastrophically at extreme values, as `log(cdf(b) - cdf(a))` and `gammaln(y + k) - gammaln(k)`
do, and a thorough search is sure to find the points where the error exceeds the true maximum. So points are ranked by
their value plus a *penalty*, which is a multiple of the estimated error.
"""

import numpy as np

from jaxmle.estimation.candidates import LOGLIK_TOLERANCE, find_segment_argmin
from jaxmle.optimizers.protocol import RunResult
from jaxmle.runtime import Engine
from jaxmle.runtime.objective import PerturbationArgs

#: Independent draws of the simulated errors for each point. With four, their root mean square is under a tenth of its
#: expected value about once in 5,000 points.
ERROR_DRAW_COUNT = 4
#: The penalty as a multiple of that root mean square. It allows for such an underestimate, and for the search's
#: selection of the largest errors.
PENALTY_FACTOR = 20
#: In log-likelihood units. A smaller penalty could not affect any decision, and counts as zero.
MIN_PENALTY = 1e-8
#: A point whose first draw gives a smaller penalty gets no more draws. An error of 1e-4 does so once in ten million.
SCREENING_PENALTY = 2e-10
#: In log-likelihood units. It keeps a penalized value finite, as an infinite value marks an infeasible point.
MAX_PENALTY = 1e300


def estimate_penalty(engine: Engine, instance_ids: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return how much of the log-likelihood at each row of `x` may be rounding error, or zero if that is unknown."""
    penalties = PENALTY_FACTOR * _sample_errors(engine, instance_ids, x, range(1))[:, 0]
    if (rows := np.flatnonzero(penalties > SCREENING_PENALTY)).size:
        errors = _sample_errors(engine, instance_ids[rows], x[rows], range(1, ERROR_DRAW_COUNT))
        penalties[rows] = np.hypot(penalties[rows], PENALTY_FACTOR * np.hypot.reduce(errors, axis=1)) / np.sqrt(
            ERROR_DRAW_COUNT
        )
    return np.where(penalties > MIN_PENALTY, penalties, 0)


def penalize_leaders(
    engine: Engine, instance_ids: np.ndarray, results: RunResult, segment_ids: np.ndarray, thresholds: np.ndarray
) -> np.ndarray:
    """Return the values of `results`, with the penalties that decide which point of each segment is best.

    Only a segment's best point is examined, and only if its value is below its entry of `thresholds`. If its penalty
    is large enough to change its rank, every point of the segment is. A value that is not finite becomes infinity.
    """
    values = np.where(np.isfinite(results.value), results.value, np.inf)
    leaders = np.sort(find_segment_argmin(segment_ids, values))
    leaders = leaders[values[leaders] < thresholds[leaders]]
    is_affected = estimate_penalty(engine, instance_ids[leaders], results.x[leaders]) > LOGLIK_TOLERANCE
    if is_affected.any():
        rows = np.flatnonzero(np.isin(segment_ids, segment_ids[leaders[is_affected]]) & np.isfinite(values))
        values[rows] += estimate_penalty(engine, instance_ids[rows], results.x[rows])
    return values


def _sample_errors(engine: Engine, instance_ids: np.ndarray, x: np.ndarray, seeds: range) -> np.ndarray:
    """Return the magnitude of the simulated error in the log-likelihood, by rows of `x` and `seeds`."""
    if not len(x):
        return np.zeros((0, len(seeds)))
    args = PerturbationArgs(np.repeat(x, len(seeds), axis=0), np.tile(seeds, len(x)))
    sizes = np.zeros((len(args.x), 1))
    perturbed = engine.derive_engine(np.repeat(instance_ids, len(seeds)), sizes - 1, sizes + 1, perturbation=args)
    errors = perturbed.evaluate_points(np.arange(len(sizes)), sizes).gradient.reshape(len(x), len(seeds))
    # A derivative is NaN where a term such as `0 * log(1 - p)` is exact but has no derivative.
    return np.where(np.isnan(errors), 0, np.minimum(np.abs(errors), MAX_PENALTY / PENALTY_FACTOR))
