"""Sample starts whose location parameters are at clusters or quantiles of the data, with scales that suit them.

Independent draws rarely put one location in each of many clusters: for 12 clusters, once in 18,000 starts.
"""

import math
from enum import IntEnum

import numpy as np

from jaxmle.problem.locations import Components
from jaxmle.problem.start_sampling import GUESS_KIND_CYCLE, StartSampler
from jaxmle.specification.structures import Covariance, Simplex


class _Method(IntEnum):
    """The ways to choose the clusters. The last three are for nonnegative data, and are otherwise like the first."""

    K_MEANS = 0
    QUANTILES = 1  # for components that overlap, or that differ in spread
    SQUARE_ROOT = 2  # k-means of the square roots, whose variance is constant for counts
    LOGARITHM = 3  # k-means of the logarithms, for locations of the data's logarithms
    LOG_RATE = 4  # as `SQUARE_ROOT`, for locations that are the logarithms of the clusters' means


#: The power of a cluster's standard deviation that a positive scale starts at, as it may be a variance. The length is
#: coprime with the number of methods, so that every pair occurs.
SCALE_POWER_CYCLE = np.array([1, 1, 2])
#: The number of a group's rows that are clustered, which bounds the cost. A component of 1% has about ten of them.
MAX_CLUSTERED_ROWS = 1024
#: Each center is the best of this many draws. With one, k-means++ often misses one of a dozen clusters.
SEED_TRIAL_COUNT = 4
#: The number of Lloyd iterations. The local optimization does the rest, and more would make the starts alike.
LLOYD_ITERATION_COUNT = 2
#: The number of entries in an array of starts by rows by features, so that it fits in a processor's cache.
CLUSTER_CHUNK_SIZE = 2**16
#: Added to the indices of the random starts that supply the other parameters, so that no other round has them.
CLUSTER_INDEX_OFFSET = 2**36
#: The weight of a random draw in the start of a `Simplex`. The rest is uniform, so that no component starts empty.
SIMPLEX_JITTER = 0.1


def sample_feature_rows(
    sampler: StartSampler, components: Components, group_ids: np.ndarray, sample_index: int
) -> np.ndarray:
    """Return each group's rows, or random sample number `sample_index` of them, as (groups, rows, features).

    The rows beyond a group's length are NaN.
    """
    lengths = sampler.groups.lengths[group_ids, None]
    positions = np.arange(min(lengths.max(), MAX_CLUSTERED_ROWS))
    uniform = sampler.sample_cluster_uniform(
        group_ids, np.array([CLUSTER_INDEX_OFFSET + sample_index]), MAX_CLUSTERED_ROWS
    )
    sampled = np.where(lengths > MAX_CLUSTERED_ROWS, uniform[:, 0, positions] * lengths, positions % lengths)
    row_indices = sampler.groups.get_row_indices(group_ids, sampled.astype(int))
    features = [sampler.columns[index][row_indices] for index in components.column_indices]
    rows = np.concatenate([feature.reshape(*row_indices.shape, -1) for feature in features], axis=2)
    return np.where((positions < lengths)[..., None], rows, np.nan)


def sample_cluster_starts(
    sampler: StartSampler, group_ids: np.ndarray, start_indices: np.ndarray, components: Components, rows: np.ndarray
) -> np.ndarray:
    """Return cluster starts, with shape (groups, starts, coordinates). `rows` are from `sample_feature_rows`."""
    layout, (component_count, _) = sampler.layout, components.location_indices.shape
    # These random starts are uniform in a box, and otherwise of a magnitude near 1.
    random_starts = sampler.sample_random_starts(
        group_ids, (CLUSTER_INDEX_OFFSET + start_indices) * len(GUESS_KIND_CYCLE)
    )
    job_groups, job_starts = np.repeat(group_ids, len(start_indices)), np.tile(start_indices, len(group_ids))
    elements = layout.compute_elements(random_starts.reshape(len(job_groups), -1))
    lower, upper = (
        layout.compute_element_bounds(bounds[job_groups], side)
        for side, bounds in enumerate([sampler.lower, sampler.upper])
    )
    methods = job_starts % len(_Method)
    allows_logarithm = (lower[:, components.location_indices] < 0).all((1, 2))
    methods = np.where((methods >= _Method.LOGARITHM) & ~allows_logarithm, _Method.K_MEANS, methods)
    uniform = sampler.sample_cluster_uniform(group_ids, start_indices, component_count * SEED_TRIAL_COUNT)
    uniform = uniform.reshape(-1, component_count, SEED_TRIAL_COUNT)
    chunk_count = min(-(-len(job_groups) * rows[0].size // CLUSTER_CHUNK_SIZE), len(job_groups))
    with np.errstate(all="ignore"):
        chunks = [
            _find_clusters(rows[jobs // len(start_indices)], methods[jobs], uniform[jobs])
            for jobs in np.array_split(np.arange(len(job_groups)), chunk_count)
        ]
        centers, variances = map(np.concatenate, zip(*chunks, strict=True))
        has_spread = (variances > 0).any((1, 2))  # otherwise there are too few distinct rows to form clusters
        elements[:, components.location_indices] = centers
        for name, features in components.scale_features.items():
            part, spec = layout.element_slices[name], layout.params[name]
            if isinstance(spec, Covariance):
                scales = (_pool_variances(variances[..., features], spec.k)[..., None] * np.eye(spec.k)).reshape(
                    -1, spec.k**2
                )
            else:
                deviations = np.sqrt(_pool_variances(variances[..., features], math.prod(spec.dims)))
                scales = deviations ** SCALE_POWER_CYCLE[job_starts % len(SCALE_POWER_CYCLE), None]
                scales = np.where(lower[:, part] < 0, np.log(scales), scales)  # a signed scale is a logarithm
            elements[:, part] = scales
        for name, structure in layout.structures.items():
            if isinstance(structure, Simplex):
                part = layout.element_slices[name]
                elements[:, part] = SIMPLEX_JITTER * elements[:, part] + (1 - SIMPLEX_JITTER) / structure.k
        x = layout.compute_coordinates(np.clip(elements, lower, upper)).reshape(random_starts.shape)
    has_start_range = np.isfinite(layout.start_hints[1])
    is_used = np.isfinite(x) & has_spread.reshape(len(group_ids), -1, 1) & ~has_start_range
    return sampler.move_inside_bounds(group_ids, np.where(is_used, x, random_starts))


def _pool_variances(variances: np.ndarray, size: int) -> np.ndarray:
    """Average `variances`, of shape (jobs, components, features), over the axes that leave the shape (jobs, size)."""
    for pooled in (variances.reshape(len(variances), -1), variances.mean(2), variances.mean(1)):
        if pooled.shape[1] == size:
            return pooled
    return np.repeat(variances.mean((1, 2))[:, None], size, axis=1)


def _find_clusters(rows: np.ndarray, methods: np.ndarray, uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the clusters' means, in ascending order, and their variances, each as (jobs, components, features).

    Args:
        rows: The data, with shape (jobs, rows, features). A row that is not finite is ignored.
        methods: The `_Method` of each job.
        uniform: Uniform variates, with shape (jobs, components, `SEED_TRIAL_COUNT`).
    """
    is_valid = np.isfinite(rows).all(2)
    rows, methods = np.where(is_valid[..., None], rows, 0), methods[:, None, None]
    is_nonnegative = (rows >= 0).all(1, keepdims=True)
    half_minimum = np.min(rows, 1, keepdims=True, where=rows > 0, initial=np.inf) / 2  # it replaces zero in a logarithm
    rows = np.where(is_nonnegative & (methods == _Method.LOGARITHM), np.log(np.maximum(rows, half_minimum)), rows)
    points = np.where(is_nonnegative & np.isin(methods, (_Method.SQUARE_ROOT, _Method.LOG_RATE)), np.sqrt(rows), rows)
    points = points - _average_clusters(points, is_valid, 0, 1)
    points = np.nan_to_num(points / np.sqrt(_average_clusters(points**2, is_valid, 0, 1)))

    job_indices, component_count = np.arange(len(rows))[:, None], uniform.shape[1]
    centers = _seed_centers(points, is_valid, uniform)
    quantiles = (np.arange(component_count) + uniform[..., 0]) / component_count
    order = np.argsort(np.where(is_valid, points[..., 0], np.inf), axis=1, kind="stable")
    quantile_rows = order[job_indices, (quantiles * is_valid.sum(1, keepdims=True)).astype(int)]
    centers = np.where(methods == _Method.QUANTILES, points[job_indices, quantile_rows], centers)
    for _ in range(LLOYD_ITERATION_COUNT):
        labels = np.argmin([_compute_distances(points, center) for center in centers.swapaxes(0, 1)], axis=0)
        means = _average_clusters(points, is_valid, labels, component_count)
        centers = np.where(np.isnan(means), centers, means)

    means = _average_clusters(rows, is_valid, labels, component_count)
    squared_residuals = (rows - means[job_indices, labels]) ** 2
    pooled_variance = _average_clusters(squared_residuals, is_valid, 0, 1)
    variances = _average_clusters(squared_residuals, is_valid, labels, component_count)
    means = np.where(np.isnan(means), _average_clusters(rows, is_valid, 0, 1), means)  # that of an empty cluster
    means = np.where(is_nonnegative & (methods == _Method.LOG_RATE), np.log(np.maximum(means, half_minimum)), means)
    # A cluster of one row has no variance, and a start near zero would lead to a singularity.
    variances = np.where(variances > 0, variances, pooled_variance)
    order = np.argsort(means[..., 0], axis=1, kind="stable")
    return means[job_indices, order], variances[job_indices, order]


def _seed_centers(points: np.ndarray, is_valid: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Return centers, as (jobs, components, features), by greedy k-means++ (Arthur and Vassilvitskii, 2007)."""
    job_indices, centers = np.arange(len(points)), []
    distances, cumulative_weights = np.where(is_valid, np.inf, 0), np.cumsum(is_valid, axis=1)
    for component_uniform in uniform.transpose(1, 2, 0):
        trial_rows = (cumulative_weights < component_uniform[..., None] * cumulative_weights[:, -1:]).sum(2)
        trials = points[job_indices, trial_rows]
        trial_distances = np.minimum(distances, [_compute_distances(points, trial) for trial in trials])
        trial_weights = np.cumsum(trial_distances, axis=2)  # a sequential sum, which padding does not change
        best = trial_weights[..., -1].argmin(0), job_indices
        distances, cumulative_weights = trial_distances[best], trial_weights[best]
        centers.append(trials[best])
    return np.stack(centers, axis=1)


def _compute_distances(points: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Return the squared distances of `points`, of shape (jobs, rows, features), from `center`, of (jobs, features)."""
    return ((points - center[:, None]) ** 2).sum(2)


def _average_clusters(values: np.ndarray, is_valid: np.ndarray, labels: np.ndarray | int, count: int) -> np.ndarray:
    """Return the mean of the valid rows of `values` for each of `count` labels, as (jobs, count, features), or NaN."""
    bins, bin_count = (np.arange(len(values))[:, None] * count + labels + 0 * is_valid)[is_valid], len(values) * count
    sums = np.stack([np.bincount(bins, feature, bin_count) for feature in values[is_valid].T], axis=1)
    return (sums / np.bincount(bins, minlength=bin_count)[:, None]).reshape(len(values), count, -1)
