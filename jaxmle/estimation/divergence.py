"""Detect parameters that diverge: the log-likelihood has its supremum where they are infinite.

Values are negative log-likelihoods, so lower is better.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.estimation.optimality import OptimalityCheck
from jaxmle.estimation.roundoff import estimate_penalty
from jaxmle.runtime import Engine
from jaxmle.specification.bounds import MAX_MAGNITUDE

#: Each path has this many points beyond the end point, and then some before it, nearest first.
OUTWARD_POINT_COUNT = 3
#: A ray multiplies parameters' distances from their bound, or from zero, by these. The last undo almost any divergence.
RAY_FACTORS = np.array([1.5, 10, 1e3, 0.95, 0.1, 1e-4, 1e-12, 1e-30, 1e-60])
#: The distances along a flat direction, in typical sizes.
LINE_OUTWARD_DISTANCES, LINE_INWARD_DISTANCES = np.array([0.5, 10, 100]), np.array([0.05, 0.5, 1, 2, 3, 10])
#: A line stops at this fraction of the distance to a bound, so that it stays straight and strictly inside.
MAX_LINE_FRACTION = 0.999
#: In typical sizes. A smaller component of a line's direction counts as error in the eigenvector, and meets no bound.
MIN_LINE_COMPONENT = 1e-6
#: The value may increase outward by this multiple of the improvement tolerance, as its rounding error grows there.
OUTWARD_TOLERANCE_FACTOR = 10
#: In log-likelihood units. A larger increase inward tells divergence from a direction that is flat throughout.
MIN_INWARD_INCREASE = 1e-4
#: In log-likelihood units. A point is at the end of an asymptote if the value changes by less than the first up to the
#: nearest inward point, and increases by the second farther in. Only an accurate value farther out can then refute it.
ASYMPTOTE_TOLERANCE, MIN_ASYMPTOTE_DEPTH = 1e-3, 0.1
#: A path moves a parameter if it changes it by more than this fraction of its typical size at the first outward point.
MIN_RELATIVE_CHANGE = 1e-2


class Divergence(NamedTuple):
    """Masks of shape `(point_count, parameter_count)`."""

    is_diverging: np.ndarray  # alone, or together with other parameters
    is_diverging_alone: np.ndarray


def make_paths(check: OptimalityCheck, flat_directions: np.ndarray) -> np.ndarray:
    """Return paths through each point, of shape `(point_count, path_count, probe_count, parameter_count)`.

    The first `parameter_count` paths move one parameter each.
    """
    return np.concatenate([_make_rays(check), _make_lines(check, flat_directions)], axis=1)


def classify_paths(
    engine: Engine,
    instance_ids: np.ndarray,
    check: OptimalityCheck,
    paths: np.ndarray,
    values: np.ndarray,
    tolerance: np.ndarray,
) -> Divergence:
    """Return the parameters on the paths along which the value increases inward, and does not increase outward.

    Args:
        engine: Evaluates the likelihood.
        instance_ids: Each point's instance in `engine`.
        check: The points.
        paths: From `make_paths`.
        values: The value at each probe of `paths`.
        tolerance: For each point, the smallest change in value that counts.
    """
    increase = values - check.result.value[:, None, None]
    outward, inward = increase[..., :OUTWARD_POINT_COUNT], increase[..., OUTWARD_POINT_COUNT:]
    depth = np.max(inward, axis=2, where=np.isfinite(inward), initial=0)
    change = np.abs(paths[:, :, [0, OUTWARD_POINT_COUNT]] - check.result.x[:, None, None])
    is_moved = change.max(2) > MIN_RELATIVE_CHANGE * check.typical_size[:, None]
    has_outward_probes = change[:, :, 0].any(2)
    is_no_worse = outward <= OUTWARD_TOLERANCE_FACTOR * tolerance[:, None, None]

    # At the end of an asymptote, the outward probes are often lost to rounding error or overflow.
    is_asymptote = has_outward_probes & (np.abs(inward[..., 0]) < ASYMPTOTE_TOLERANCE) & (depth > MIN_ASYMPTOTE_DEPTH)
    is_no_worse |= is_asymptote[..., None] & ~np.isfinite(outward)
    rows, path_indices, probe_indices = np.nonzero(is_asymptote[..., None] & ~is_no_worse)
    penalties = estimate_penalty(engine, instance_ids[rows], paths[rows, path_indices, probe_indices])
    # A probe that looked like an improvement has its penalty in its value already.
    is_no_worse[rows, path_indices, probe_indices] = outward[rows, path_indices, probe_indices] < 2 * penalties

    is_divergent = has_outward_probes & is_no_worse.all(2) & (depth > MIN_INWARD_INCREASE)
    is_alone = is_divergent[:, : paths.shape[-1]]
    # Noise in the derivatives of a parameter that diverges alone spoils the other paths.
    is_diverging = np.where(is_alone.any(1, keepdims=True), is_alone, (is_divergent[..., None] & is_moved).any(1))
    return Divergence(is_diverging, is_alone)


def normalize_directions(directions: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Scale each of `directions` so that it moves some parameter by its entry of `lengths`, and none by more."""
    norms = np.abs(directions / np.maximum(lengths, 1 / MAX_MAGNITUDE)[:, None]).max(2, keepdims=True)
    return directions / np.where(norms > 0, norms, 1)


def _make_rays(check: OptimalityCheck) -> np.ndarray:
    """Return paths that scale the unbounded parameters by `RAY_FACTORS`: each alone, the unidentified ones, and all."""
    point_count, parameter_count = check.result.x.shape
    x, is_unbounded = check.result.x[:, None, None], np.isinf(check.upper - check.lower)[:, None]
    origin = np.where(np.isfinite(check.nearest_bound), check.nearest_bound, 0)[:, None, None]
    axes = np.broadcast_to(np.eye(parameter_count, dtype=bool), (point_count, parameter_count, parameter_count))
    is_scaled = np.concatenate([axes, check.is_unidentified[:, None], is_unbounded], axis=1) & is_unbounded
    return np.where(is_scaled[:, :, None], origin + RAY_FACTORS[:, None] * (x - origin), x)


def _make_lines(check: OptimalityCheck, flat_directions: np.ndarray) -> np.ndarray:
    """Return paths each way along the unbounded components of `flat_directions`.

    A path that would meet a bound outward stays at the point instead.
    """
    x, lower, upper = check.result.x[:, None], check.lower[:, None], check.upper[:, None]
    directions = normalize_directions(flat_directions * np.isinf(upper - lower), check.typical_size)
    directions = np.concatenate([directions, -directions], axis=1)

    def compute_max_distance(directions: np.ndarray) -> np.ndarray:
        gap, rate = np.where(directions > 0, upper - x, x - lower), np.abs(directions)
        is_moving = rate > MIN_LINE_COMPONENT * check.typical_size[:, None]
        return np.divide(gap, rate, out=np.full(rate.shape, np.inf), where=is_moving).min(2, keepdims=True)

    outward = np.where(np.isinf(compute_max_distance(directions)), LINE_OUTWARD_DISTANCES, 0)
    inward = np.minimum(LINE_INWARD_DISTANCES, MAX_LINE_FRACTION * compute_max_distance(-directions))
    return x[:, None] + np.concatenate([outward, -inward], axis=2)[..., None] * directions[:, :, None]
