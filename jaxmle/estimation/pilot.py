"""Choose the short search of a large job from the full search of a sample, and audit that choice on another.

Suppose that a fraction `f` of a group's random starts end at one lower maximum, and `b` at better ones. Then `k` starts
reach that maximum before any does better with probability `(f / (f + b)) ** k`. That is a miss, unless a guard rejects
the maximum. The rule takes the smallest `k` for which the pilot's mean probability of a miss is negligible.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxmle.data.rows import get_rows
from jaxmle.estimation.candidates import LOGLIK_TOLERANCE
from jaxmle.estimation.refinement import REFINEMENT_STEPS
from jaxmle.estimation.report import EstimationResult
from jaxmle.estimation.short_search import FeatureRange, Method, ShortResult, ShortSearch, compute_features
from jaxmle.optimizers.protocol import StoppingCriteria
from jaxmle.problem import Problem
from jaxmle.runtime import Engine, make_batches
from jaxmle.status import Status

#: The expected number of groups in a pilot. Up to 3 in 1,000 others may then be of a kind that it does not hold.
PILOT_GROUP_COUNT = 1000
#: The fraction of all groups that get the full search as an audit.
AUDIT_FRACTION = 0.01
#: The largest acceptable probability of a miss in a group like the pilot's.
MAX_MISS_PROBABILITY = 1e-6
#: The range of `k`. The minimum allows for unseen kinds of group, and above the maximum a full search costs as little.
MIN_HIT_COUNT, MAX_HIT_COUNT = 3, 24
#: At least this many of the first `k` starts are independent of any start that the model supplies.
MIN_INDEPENDENT_COUNT = 2
#: A feature's range leaves out this fraction of the pilot's groups on each side. They may be of a rare kind, whose
#: other maxima the pilot has not seen.
TRIMMED_FRACTION = 0.005
#: The range is then extended by this fraction on both sides, so that few ordinary groups are outside it.
RANGE_MARGIN = 0.15
#: A short search must finish this fraction of the pilot's groups, or it would only add to the time.
MIN_FINISHED_FRACTION = 0.25
#: Compared with BFGS, a faster method may leave this fraction more of the groups unfinished, and take this many more
#: starts.
MAX_UNFINISHED_FRACTION, MAX_EXTRA_START_FRACTION = 0.02, 0.1

#: Runs a short search on the valid groups of a problem.
type RunShortSearch = Callable[[Problem, ShortSearch], ShortResult]


class AuditResult(NamedTuple):
    search: ShortSearch | None  # one that misses nothing in the audited groups, if there is one
    miss_count: int  # of the search that was audited


def plan_short_search(
    pilot: EstimationResult, methods: Sequence[Method], criteria: StoppingCriteria, run_search: RunShortSearch
) -> ShortSearch | None:
    """Return the short search for groups like those of `pilot`, or None if they need the full search.

    It uses the first of `methods` that loses nothing in the pilot, or else BFGS.
    """
    problem, maxima = pilot.problem, pilot.estimates.maxima
    rows, slots = np.nonzero(np.isfinite(maxima.value))
    with Engine(make_batches(problem, problem.valid_groups), 1) as engine, np.errstate(all="ignore"):
        points = engine.run_regular_newton(rows, maxima.x[rows, slots], REFINEMENT_STEPS)
        features = compute_features(points, problem.groups.lengths[problem.valid_groups][rows])
    is_best = slots == 0
    has_second_maximum = np.bincount(rows, ~is_best & points.is_regular & ~points.is_at_bound.any(1)) > 0
    is_unimodal = points.is_regular[is_best] & _has_unique_estimate(pilot) & ~has_second_maximum
    if is_unimodal.mean() < MIN_FINISHED_FRACTION:
        return None
    feature_range = _find_feature_range(features[is_best][is_unimodal])

    is_acceptable = np.zeros(maxima.value.shape, bool)
    is_acceptable[rows, slots] = points.is_regular & feature_range.contains(features)
    if (hit_count := _select_hit_count(pilot, is_acceptable)) is None:
        return None
    search = ShortSearch(Method.BFGS, criteria, hit_count, feature_range)
    baseline = run_search(problem, search)
    for method in methods:
        result = run_search(problem, search._replace(method=method))
        if (
            not count_misses(pilot, result)
            and result.point.is_regular.mean() >= baseline.point.is_regular.mean() - MAX_UNFINISHED_FRACTION
            and result.start_counts.mean() <= (1 + MAX_EXTRA_START_FRACTION) * baseline.start_counts.mean()
        ):
            return search._replace(method=method)
    return audit_short_search(pilot, search, run_search).search if count_misses(pilot, baseline) else search


def audit_short_search(audit: EstimationResult, search: ShortSearch, run_search: RunShortSearch) -> AuditResult:
    """Compare `search` with the full search `audit`. After a miss it uses BFGS, and twice as many hits."""
    miss_counts = []
    while search.required_hit_count <= MAX_HIT_COUNT:
        miss_counts.append(count_misses(audit, run_search(audit.problem, search)))
        if not miss_counts[-1]:
            return AuditResult(search, miss_counts[0])
        search = search._replace(method=Method.BFGS, required_hit_count=2 * search.required_hit_count)
    return AuditResult(None, miss_counts[0])


def _has_unique_estimate(full: EstimationResult) -> np.ndarray:
    return (full.estimates.status == Status.CONVERGED) & ~full.estimates.uncertainty.is_unidentified.any(1)


def count_misses(full: EstimationResult, short: ShortResult) -> int:
    """Return how many groups `short` finished in which `full` found a higher maximum, a tie or a singularity."""
    point = short.point
    is_lower = point.value > full.estimates.maxima.value[:, 0] + LOGLIK_TOLERANCE
    return int((point.is_regular & (is_lower | ~_has_unique_estimate(full))).sum())


def _find_feature_range(features: np.ndarray) -> FeatureRange:
    """Return the extended range of each column of `features`, without its extremes. NaN is ignored."""
    ordered, counts = np.sort(features, axis=0), (~np.isnan(features)).sum(0)
    trimmed_counts, columns = (TRIMMED_FRACTION * counts).astype(int), np.arange(features.shape[1])
    low, high = ordered[trimmed_counts, columns], ordered[counts - 1 - trimmed_counts, columns]
    margin = RANGE_MARGIN * (high - low)
    return FeatureRange(low - margin, high + margin)


def _select_hit_count(pilot: EstimationResult, is_acceptable: np.ndarray) -> int | None:
    """Return `k`, or None if none is enough. `is_acceptable` marks the pilot's maxima that pass the guards."""
    maxima = pilot.estimates.maxima
    rows, slots = np.nonzero(is_acceptable & (maxima.value > maxima.value[:, :1] + LOGLIK_TOLERANCE))
    groups, hit_counts = get_rows(maxima, rows), maxima.hit_counts[rows, slots]
    is_better = groups.value < maxima.value[rows, slots, None] - LOGLIK_TOLERANCE
    probabilities = hit_counts / np.maximum(hit_counts + groups.hit_counts.sum(1, where=is_better), 1)
    for hit_count in range(MIN_HIT_COUNT, MAX_HIT_COUNT + 1):
        # The other starts may be certain hits.
        count = pilot.problem.start_sampler.count_independent_starts(hit_count)
        if count >= MIN_INDEPENDENT_COUNT and (probabilities**count).sum() < MAX_MISS_PROBABILITY * len(maxima.value):
            return hit_count
    return None
