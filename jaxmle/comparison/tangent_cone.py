"""The limiting null distribution of the likelihood ratio statistic where parameters are on bounds.

In coordinates in which the information is the identity, the statistic is the squared norm of the projection of the
score at the null estimate onto the larger model's tangent cone (Self and Liang, 1987). The score has two independent
parts. The efficient score of the tested parameters is standard normal. The other holds the Lagrange multipliers of the
`k` active nuisance bounds, and depends on the true distances to those bounds, which cannot be estimated consistently.

So the test is conditional on the active set and on the direction of the multipliers. Their norm is then chi-distributed
with `k` degrees of freedom if the true values are on the bounds, and decreases in likelihood ratio order toward zero as
they move inside. The statistic is convex in that norm, so one of these two extremes is least favourable for the mean of
every increasing convex function of it. Inactive bounds can only decrease the statistic, so they may be omitted.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy  # which loads `stats` when it is first used

from jaxmle.comparison.nesting import FIXED_BY_NULL, NullHypothesis
from jaxmle.inference.fit_access import CHECK_HESSIANS_PER_GROUP, make_engine
from jaxmle.specification.bounds import find_nearest_bound

#: Quasi-random draws of the score for each group. A tail integrates its norm exactly, so few suffice.
DRAW_COUNT = 256
#: In draws times dimensions. Arrays of this size stay in a processor's cache.
DRAW_CHUNK_SIZE = 2**16
#: The sweeps and the relaxation factor of the projection. They converge up to correlations of about 0.98, and an
#: unconverged projection overestimates the statistic, which is conservative.
SWEEP_COUNT, RELAXATION_FACTOR = 24, 1.5
#: Relative to the scaled information's unit diagonal. It gives a flat direction a finite variance.
MIN_EIGENVALUE = 1e-8
#: A smaller correlation is rounding error, and the mixture of chi-squares with binomial weights applies.
MIN_CORRELATION = 1e-6
#: Relative to the squared norm of the score. A smaller projection is the point mass at zero.
MIN_SCALE = 1e-9


class LimitSample(NamedTuple):
    """Draws from each group's limiting distribution. Arrays have shape (groups, DRAW_COUNT)."""

    statistics: np.ndarray
    squared_norms: np.ndarray  # of the scores
    df: int  # of the chi-square distribution of `squared_norms`

    def compute_tail(self, thresholds: np.ndarray) -> np.ndarray:
        """Return each group's probability of exceeding its entry of `thresholds`, if inactive bounds were omitted.

        The statistic is then the squared norm multiplied by an independent scale.
        """
        scales = np.maximum(self.statistics / self.squared_norms, MIN_SCALE)
        return scipy.special.chdtrc(self.df, thresholds[:, None] / scales).mean(1)

    def compute_moments(self) -> np.ndarray:
        """Return the mean, the variance and the probability of zero, with shape (groups, 3)."""
        is_zero = self.statistics < MIN_SCALE * self.squared_norms
        return np.column_stack([self.statistics.mean(1), self.statistics.var(1), is_zero.mean(1)])


type LimitDistributions = Iterator[tuple[np.ndarray, LimitSample, LimitSample]]


class TangentCones(NamedTuple):
    """Each group's cone, in orthonormal coordinates of which the first `df` are those of the efficient score."""

    normals: np.ndarray  # each coordinate's inward unit normal, with shape (groups, coordinates, coordinates)
    multiplier_direction: np.ndarray  # a unit vector, with shape (groups, coordinates)
    distances: np.ndarray  # to each coordinate's nearest bound, or infinite to omit it, with the same shape
    df: np.ndarray  # the number of restrictions
    active_counts: np.ndarray  # the number of the null model's coordinates that are on a bound
    is_orthogonal: np.ndarray  # whether the mixture of chi-squares with binomial weights applies


def simulate_limit_distributions(
    hypothesis: NullHypothesis, group_ids: np.ndarray, is_selected: np.ndarray, max_distance: float, seed: int
) -> LimitDistributions:
    """Yield the null distributions in chunks, for the selected groups to which no binomial mixture applies.

    Args:
        hypothesis: The null hypothesis, with a row for each of `group_ids`.
        group_ids: The tested groups.
        is_selected: Which of them to analyze.
        max_distance: In standard errors. A nuisance parameter's bound is omitted if it is farther from the estimate.
        seed: The seed of the draws, which otherwise depend only on a group's key.

    Yields:
        Indices into `group_ids`, and those groups' distributions at the two extremes: with the true nuisance
        parameters on their active bounds, and with multipliers of zero.
    """
    if not is_selected.any():
        return
    problem = hypothesis.problem.select_groups(group_ids[is_selected])
    for chunk in problem.split_valid_groups(CHECK_HESSIANS_PER_GROUP):
        indices = np.searchsorted(group_ids, chunk)
        cones = _compute_tangent_cones(hypothesis, chunk, indices, max_distance)
        shapes = np.column_stack([cones.df, cones.active_counts, np.isfinite(cones.distances).sum(1)])
        is_simulated = ~cones.is_orthogonal & (cones.df > 0)
        for shape in np.unique(shapes[is_simulated], axis=0):
            rows = np.flatnonzero(is_simulated & (shapes == shape).all(1))
            chunk_size = max(DRAW_CHUNK_SIZE // (DRAW_COUNT * shape.max()), 1)
            for part in np.split(rows, range(chunk_size, len(rows), chunk_size)):
                draws = _draw_normals(problem.groups.hashes[chunk[part]], shape[0] + shape[1], seed)
                yield indices[part], *_project_scores(TangentCones(*(array[part] for array in cones)), draws)


def _compute_tangent_cones(
    hypothesis: NullHypothesis, group_ids: np.ndarray, indices: np.ndarray, max_distance: float
) -> TangentCones:
    """Return the cones of `group_ids`, the rows `indices` of `hypothesis`, from the larger model's derivatives."""
    problem, x, null_ids = hypothesis.problem, hypothesis.x[indices], hypothesis.null_element_ids[indices]
    lower, upper = problem.lower[group_ids], problem.upper[group_ids]
    with make_engine(problem, group_ids) as engine:
        result = engine.evaluate_points(np.arange(len(group_ids)), np.clip(x, lower, upper), hessian=True)
    identity, is_free = np.eye(x.shape[1], dtype=bool), lower < upper
    is_on_bound = is_free & (result.optimality.is_at_bound | (x <= lower) | (x >= upper))
    is_nuisance = is_free & (null_ids != FIXED_BY_NULL)

    # Coordinates that equal one parameter of the null model move together, and the first of them represents it.
    is_tied = (null_ids[:, :, None] == null_ids[:, None]) & is_nuisance[:, :, None] & is_nuisance[:, None]
    is_first = is_nuisance & ~np.tril(is_tied, -1).any(2)
    df = is_free.sum(1) - is_first.sum(1)

    score = np.where(is_free, -result.gradient, 0)
    information = np.where(is_free[:, :, None] & is_free[:, None], result.hessian, identity)
    is_finite = np.isfinite(score).all(1) & np.isfinite(information).all((1, 2))
    score[~is_finite], information[~is_finite] = 0, identity
    root, inverse_root = _factor_information(information)

    # The directions that are orthogonal to the null model have the eigenvalue zero, and so come first.
    null_directions = _normalize_rows((is_tied | (identity & ~is_free[:, None])) @ root)
    basis = np.linalg.eigh(null_directions.mT @ null_directions).eigenvectors
    is_efficient = np.arange(x.shape[1]) < df[:, None]
    _, bound_distances, is_lower = find_nearest_bound(x, lower, upper)
    distances = np.where(is_on_bound, 0, bound_distances / np.linalg.norm(inverse_root, axis=2))
    # Without derivatives, the cone is the whole space, which contains every other.
    is_constraint = (is_on_bound | (is_nuisance & (distances < max_distance))) & is_finite[:, None]
    normals = _normalize_rows(inverse_root @ basis) * (np.where(is_lower, 1, -1) * is_constraint)[:, :, None]
    multiplier_direction = _normalize_rows(np.vecmat(score, inverse_root @ basis) * ~is_efficient)

    tested_normals = normals * ~is_nuisance[:, :, None]
    correlations = np.abs(tested_normals @ tested_normals.mT * ~identity)
    correlations += np.abs(normals * is_nuisance[:, :, None] * is_efficient[:, None])
    active_counts = (is_first & is_on_bound).sum(1)
    is_orthogonal = np.where(
        is_finite, correlations.max((1, 2)) < MIN_CORRELATION, (active_counts == 0) & (is_on_bound.sum(1) < 2)
    )
    distances = np.where(is_constraint, distances, np.inf)
    return TangentCones(normals, multiplier_direction, distances, df, active_counts, is_orthogonal)


def _factor_information(information: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a matrix `root` such that `root @ root.mT` is `information`, and its inverse transpose, for each group.

    The observed information can be indefinite at a constrained maximum, so its eigenvalues are made positive.
    """
    scale = np.sqrt(np.abs(np.diagonal(information, axis1=1, axis2=2)))[:, :, None]
    scale = np.where(scale > 0, scale, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(information / scale / scale.mT)
    singular_values = np.sqrt(np.maximum(np.abs(eigenvalues), MIN_EIGENVALUE))[:, None]
    return eigenvectors * scale * singular_values, eigenvectors / scale / singular_values


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` with unit length along the last axis. A zero vector stays zero."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(norms > 0, norms, 1)


def _draw_normals(group_hashes: np.ndarray, dimension: int, seed: int) -> np.ndarray:
    """Return standard normal Sobol points, with shape (groups, dimension, DRAW_COUNT).

    Each group has its own random shift, so that the integration errors do not accumulate in a pooled test.
    """
    points = scipy.stats.qmc.Sobol(dimension, scramble=False).random(DRAW_COUNT).T
    keys = group_hashes[:, None] ^ np.random.default_rng(seed).integers(2**64, size=dimension, dtype=np.uint64)
    shifts = pd.util.hash_array(keys.ravel()).reshape(*keys.shape, 1) / 2.0**64
    return scipy.special.ndtri((points + shifts) % 1)


def _project_scores(cones: TangentCones, draws: np.ndarray) -> tuple[LimitSample, LimitSample]:
    """Return the two extreme distributions for `cones` with one `df`, active count and number of constraints.

    `draws` are standard normal, with shape (groups, df + active count, DRAW_COUNT).
    """
    df, (group_count, dimension, _), is_constraint = int(cones.df[0]), draws.shape, np.isfinite(cones.distances)
    normals = cones.normals[is_constraint].reshape(group_count, -1, cones.normals.shape[2])
    slacks = normals[:, :, :df] @ draws[:, :df] + cones.distances[is_constraint].reshape(group_count, -1, 1)
    multiplier_norms = np.linalg.norm(draws[:, df:], axis=1, keepdims=True)
    multiplier_slacks = normals @ cones.multiplier_direction[:, :, None] * multiplier_norms

    def make_sample(slacks: np.ndarray, norm_df: int) -> LimitSample:
        squared_norms = (draws[:, :norm_df] ** 2).sum(1)
        statistics = squared_norms - _compute_squared_distances(normals @ normals.mT, slacks)
        return LimitSample(np.maximum(statistics, 0), squared_norms, norm_df)

    inside = make_sample(slacks, df)
    return make_sample(slacks + multiplier_slacks, dimension) if dimension > df else inside, inside


def _compute_squared_distances(gram: np.ndarray, slacks: np.ndarray) -> np.ndarray:
    """Return the squared distances from points to an intersection of half-spaces, with shape (groups, points).

    It solves the dual, a non-negative least squares problem, by projected successive over-relaxation.

    Args:
        gram: The inner products of the inward unit normals, with shape (groups, constraints, constraints).
        slacks: How far each point is inside each half-space, with shape (groups, constraints, points).
    """
    duals = np.zeros(slacks.shape)
    for _ in range(SWEEP_COUNT):
        for index in range(gram.shape[1]):
            slack = slacks[:, index] + np.vecmat(gram[:, index], duals)
            duals[:, index] = np.maximum(duals[:, index] - RELAXATION_FACTOR * slack, 0)
    return np.maximum(-(duals * (2 * slacks + gram @ duals)).sum(1), 0)
