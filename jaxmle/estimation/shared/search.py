"""The global search over the shared coordinates.

Every group is first searched separately. Those estimates and random starts are ranked on a sample of the groups, and
the best are optimized there. The maxima that the sample does not rule out move on to larger samples, up to all groups.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from jaxmle.backends import WorkerPool
from jaxmle.errors import ModelError, format_list
from jaxmle.estimation.candidates import LOGLIK_TOLERANCE, MERGE_TOLERANCE, Candidates
from jaxmle.estimation.roundoff import estimate_penalty
from jaxmle.estimation.shared.engine import SharedEngine
from jaxmle.estimation.shared.objective import JointObjective, JointPoint
from jaxmle.estimation.shared.parameters import SharedParameters
from jaxmle.problem import Problem
from jaxmle.problem.random_streams import sample_group_uniform
from jaxmle.runtime.batch import estimate_problem_seconds
from jaxmle.specification.bounds import move_inside

#: Estimated core-seconds for one ranking of proposals, and for one search of the own coordinates at the best of them.
STAGE_SECONDS = 0.5
#: The limits on the groups of the first sample. Each further sample is larger by the factor.
MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE, SAMPLE_GROWTH_FACTOR = 16, 256, 20
#: The limits on the proposals of each kind: separate estimates, and random starts. Within them, the time decides.
MIN_PROPOSAL_COUNT, MAX_PROPOSAL_COUNT = 64, 512
#: The random starts of a group's own coordinates at each proposal, besides its separate estimate.
RANKING_START_COUNT = 3
#: The limits on those random starts at each maximum of the shared coordinates.
MIN_OWN_START_COUNT, MAX_OWN_START_COUNT = 2, 64
#: How many proposals are optimized: the best few, and the best of those that are better than their nearest neighbors.
BEST_PROPOSAL_COUNT, ISOLATED_PROPOSAL_COUNT, NEIGHBOR_COUNT = 4, 16, 3
#: The limit on Newton steps from a proposal. The best maximum is refined further.
MAX_SHARED_STEPS = 40
#: The limit on rounds that repeat as long as they improve the best value: of own starts, and of crossed proposals.
MAX_IMPROVEMENT_ROUNDS = 4
#: A sample rules out a maximum that is lower than its best by the first, in log-likelihood units, plus the second in
#: standard errors of that difference.
MIN_REJECTION_GAP, REJECTION_Z = 10, 4
#: How many maxima move on to a larger sample. It bounds the time for all groups.
MAX_PROMOTED_COUNT = 6
#: The first index of the random starts here. The groups' searches use lower ones.
FIRST_START_INDEX = 2**21


class SharedMaximum(NamedTuple):
    point: JointPoint
    is_strict: bool
    penalty: float  # how much of its value may be rounding error

    @property
    def value(self) -> float:
        return self.point.value + self.penalty


class SharedSearch:
    """Finds the maxima of the shared coordinates, for the valid groups of `problem`.

    Args:
        problem: All groups, with the common bounds.
        shared: The shared parameters.
        separate: The best end point of each valid group's separate search, in one slot.
        build_subset: Returns the problem of some of the groups, with the common bounds.
        search_separately: Returns the candidates of a full separate search of the valid groups of such a problem.
        supplied_x: The shared coordinates of the user's starts, with shape (starts, shared coordinates).
        random_count: The number of random proposals, or None to choose it.
        pool: The threads to run on.

    Attributes:
        objective: That of all the groups.
        proposal_count: How many values of the shared coordinates have been ranked.
    """

    def __init__(
        self,
        problem: Problem,
        shared: SharedParameters,
        separate: Candidates,
        build_subset: Callable[[np.ndarray], Problem],
        search_separately: Callable[[Problem], Candidates],
        supplied_x: np.ndarray,
        random_count: int | None,
        pool: WorkerPool,
    ) -> None:
        self.shared, self.separate, self.supplied_x, self.random_count = shared, separate, supplied_x, random_count
        self._build_subset, self._search_separately, self._pool = build_subset, search_separately, pool
        self.objective = JointObjective(problem, shared, separate.x[:, 0], pool)
        self.proposal_count, self._next_start_index = 0, FIRST_START_INDEX
        self._rng = np.random.default_rng(problem.start_sampler.seed)

    def find_maxima(self) -> list[SharedMaximum]:
        """Return the distinct maxima of `objective` that were found, best first."""
        problem, group_count = self.objective.problem, self.objective.group_count
        seconds = estimate_problem_seconds(problem) / group_count * (RANKING_START_COUNT + 1) * 2 * MIN_PROPOSAL_COUNT
        sample_size = first_size = int(np.clip(STAGE_SECONDS / seconds, MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE))
        hashes = problem.groups.hashes[problem.valid_groups]
        order = np.argsort(sample_group_uniform(hashes, problem.start_sampler.seed), kind="stable")
        maxima: list[SharedMaximum] = []
        while True:
            rows = np.sort(order if 2 * sample_size > group_count else order[:sample_size])
            objective = self._make_objective(rows)
            # A larger sample can make every maximum infeasible, if the support depends on a shared parameter.
            maxima = self._promote_maxima(objective, rows, maxima) or self._search_sample(objective, rows)
            if not maxima:
                raise ModelError(
                    f"The joint log-likelihood is NaN or -inf at all {self.proposal_count:,} starts of the shared "
                    f"parameters {format_list(list(self.shared.names))}. Check that one value is possible for all "
                    "groups, and pass it in `starts`."
                )
            if objective is self.objective:
                return maxima if sample_size == first_size else self._audit_maxima(maxima, first_size)
            maxima, sample_size = _select_plausible_maxima(objective, maxima), sample_size * SAMPLE_GROWTH_FACTOR

    def _audit_maxima(self, maxima: list[SharedMaximum], sample_size: int) -> list[SharedMaximum]:
        """Search the groups that lose most at the best of `maxima`. A random sample misses a few informative groups."""
        losses = np.where(self.objective.is_excluded, -np.inf, maxima[0].point.group_values - self.separate.value[:, 0])
        rows = np.sort(np.argsort(-losses, kind="stable")[: max(sample_size // 4, MIN_SAMPLE_SIZE)])
        objective = self._make_objective(rows)
        expected = self._promote_maxima(objective, rows, maxima[:1])
        max_value = expected[0].value - LOGLIK_TOLERANCE if expected else np.inf
        better = [maximum for maximum in self._search_sample(objective, rows) if maximum.value < max_value]
        all_rows = np.arange(self.objective.group_count)
        return _merge_maxima(maxima + self._promote_maxima(self.objective, all_rows, better[:MAX_PROMOTED_COUNT]))

    def _make_objective(self, rows: np.ndarray) -> JointObjective:
        """Return the objective of the groups that are `rows` of the valid ones."""
        if len(rows) == self.objective.group_count:
            return self.objective
        problem = self._build_subset(self.objective.problem.valid_groups[rows])
        return JointObjective(problem, self.shared, self.separate.x[rows, 0], self._pool)

    def _sample_starts(self, objective: JointObjective, count: int) -> np.ndarray:
        """Return `count` new random starts for each group, with shape (groups, starts, coordinates)."""
        self._next_start_index += count
        return objective.sample_starts(range(self._next_start_index - count, self._next_start_index))

    def _search_sample(self, objective: JointObjective, rows: np.ndarray) -> list[SharedMaximum]:
        """Return the maxima of `objective`, whose groups are `rows` of the valid ones, from new proposals."""
        indices, candidates = self.shared.indices, self._search_separately(objective.problem)
        seconds = estimate_problem_seconds(objective.problem) * (RANKING_START_COUNT + 1) * 2
        count = int(np.clip(STAGE_SECONDS / seconds, MIN_PROPOSAL_COUNT, MAX_PROPOSAL_COUNT))
        estimates = candidates.x.swapaxes(0, 1)[np.isfinite(candidates.value.T)][:count, indices]  # best slots first
        random_count = count if self.random_count is None else self.random_count
        random_x = self._sample_starts(objective, -(-random_count // len(rows))).swapaxes(0, 1)
        quantiles = np.quantile(self.separate.x[:, 0, indices], [0.5, 0, 1], axis=0)
        proposals = np.vstack(
            [self.supplied_x, quantiles, estimates, random_x[..., indices].reshape(-1, len(indices))[:random_count]]
        )
        proposals = np.where(np.isnan(proposals), quantiles[0], proposals)
        own_x = np.where(np.isfinite(candidates.value[:, :1, None]), candidates.x[:, :1], self.separate.x[rows])
        maxima = self._optimize_proposals(objective, proposals, own_x)
        for _ in range(MAX_IMPROVEMENT_ROUNDS if maxima and len(indices) > 1 and self.random_count is None else 0):
            # Groups may each determine only some coordinates, so the best point is crossed with the proposals.
            best_value, best = maxima[0].value, maxima[0].point
            donors = proposals[self._rng.integers(len(proposals), size=count)]
            is_replaced = self._rng.random(donors.shape) < 1 / len(indices)
            crossed = np.where(is_replaced, donors, best.shared_x)[is_replaced.any(1)]
            maxima = _merge_maxima(maxima + self._optimize_proposals(objective, crossed, best.x[:, None]))
            if maxima[0].value > best_value - LOGLIK_TOLERANCE:
                break
        return maxima

    def _optimize_proposals(
        self, objective: JointObjective, proposals: np.ndarray, own_x: np.ndarray
    ) -> list[SharedMaximum]:
        """Rank `proposals` and optimize the best. `own_x`, of shape (groups, 1, coordinates), is a start at each."""
        proposals = np.unique(move_inside(proposals, self.shared.lower, self.shared.upper), axis=0)
        self.proposal_count += len(proposals)
        starts = np.hstack([own_x, self._sample_starts(objective, RANKING_START_COUNT)])
        x, values = objective.search_own(proposals, starts[:, None])
        objective.exclude_singular_groups(values)
        selected = _select_proposals(proposals, objective.sum_values(proposals, values))
        return self._optimize_points(objective, proposals[selected], x[:, selected])

    def _promote_maxima(
        self, objective: JointObjective, rows: np.ndarray, maxima: list[SharedMaximum]
    ) -> list[SharedMaximum]:
        """Return the maxima of `objective`, whose groups are `rows` of the valid ones, from those of other groups."""
        if not maxima:
            return []
        shared_x = np.array([maximum.point.shared_x for maximum in maxima])
        medians = np.array([np.median(maximum.point.x, axis=0) for maximum in maxima])
        starts = np.stack(np.broadcast_arrays(self.separate.x[rows], medians), axis=2)
        return self._optimize_points(objective, shared_x, objective.search_own(shared_x, starts)[0])

    def _optimize_points(self, objective: JointObjective, shared_x: np.ndarray, x: np.ndarray) -> list[SharedMaximum]:
        """Alternate Newton's method with new own starts, from `shared_x` and `x`: (groups, points, coordinates)."""
        maxima = maximize_shared(objective, shared_x, x)
        for _ in range(MAX_IMPROVEMENT_ROUNDS if maxima else 0):
            points = [maximum.point for maximum in maxima]
            affordable_count = STAGE_SECONDS / (estimate_problem_seconds(objective.problem) * len(points))
            count = int(np.clip(affordable_count, MIN_OWN_START_COUNT, MAX_OWN_START_COUNT))
            x, is_improved = restart_own(objective, points, self._sample_starts(objective, count))
            if not is_improved.any():
                break
            shared_x, best_value = np.array([point.shared_x for point in points]), maxima[0].value
            unchanged = [maximum for maximum, is_stale in zip(maxima, is_improved, strict=True) if not is_stale]
            maxima = _merge_maxima(
                unchanged + maximize_shared(objective, shared_x[is_improved], x[:, is_improved]) or maxima
            )
            if maxima[0].value > best_value - LOGLIK_TOLERANCE:
                break
        return maxima


def restart_own(
    objective: JointObjective, points: list[JointPoint], starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Search the own coordinates at each of `points` from `starts`, with shape (groups, starts, coordinates).

    Returns:
        Each group's best point, with shape (groups, points, coordinates), and whether each of `points` improved.
    """
    x, values = objective.search_own(np.array([point.shared_x for point in points]), starts[:, None])
    is_better = values < np.column_stack([point.group_values for point in points]) - LOGLIK_TOLERANCE
    is_better &= ~objective.is_excluded[:, None]
    return np.where(is_better[:, :, None], x, np.stack([point.x for point in points], axis=1)), is_better.any(0)


def maximize_shared(objective: JointObjective, shared_x: np.ndarray, x: np.ndarray) -> list[SharedMaximum]:
    """Return the distinct end points of Newton's method from `shared_x`, with `x`: (groups, points, coordinates)."""

    def solve_points() -> list[JointPoint]:
        chunks = objective.split_points(len(shared_x), x.shape[2] ** 2)
        return [point for chunk in chunks for point in objective.solve_own(shared_x[chunk], x[:, chunk])]

    if not (points := solve_points()):
        return []
    was_excluded = objective.is_excluded
    objective.exclude_singular_groups(np.column_stack([point.group_values for point in points]))
    points = points if (objective.is_excluded == was_excluded).all() else solve_points()
    engine = SharedEngine(objective, points)
    instance_ids = np.flatnonzero([point.value < np.inf for point in points])
    is_strict = engine.run_newton(instance_ids, shared_x[instance_ids], MAX_SHARED_STEPS).optimality.is_strict
    points = [engine.points[index] for index in instance_ids]
    penalties = estimate_penalty(engine, instance_ids, np.array([point.shared_x for point in points]))
    return _merge_maxima([*map(SharedMaximum, points, is_strict, penalties, strict=True)])


def _select_proposals(proposals: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the indices of the proposals to optimize, by the topographical method (Törn and Viitanen, 1992).

    Distances are between ranks, as the proposals of an unbounded coordinate span many orders of magnitude.
    """
    order = np.argsort(values, kind="stable")[: np.isfinite(values).sum()]
    ranks = np.column_stack([np.unique(column, return_inverse=True)[1] for column in proposals[order].T])
    neighbors = np.argsort(cdist(ranks, ranks), axis=1, kind="stable")[:, : NEIGHBOR_COUNT + 1]
    isolated = np.flatnonzero((neighbors >= np.arange(len(order))[:, None]).all(1))
    return np.union1d(order[:BEST_PROPOSAL_COUNT], order[isolated[:ISOLATED_PROPOSAL_COUNT]])


def _merge_maxima(maxima: list[SharedMaximum]) -> list[SharedMaximum]:
    """Return `maxima` best first, without duplicates. Of tied points, only strict ones can be distinct."""

    def is_duplicate(maximum: SharedMaximum, better: SharedMaximum) -> bool:
        step = maximum.point.shared_x - better.point.shared_x
        is_near = step @ better.point.hessian @ step < MERGE_TOLERANCE
        is_tied = maximum.value < better.value + LOGLIK_TOLERANCE
        return (is_tied or better.is_strict) and (is_near or (is_tied and not (maximum.is_strict and better.is_strict)))

    distinct: list[SharedMaximum] = []
    for maximum in sorted(maxima, key=lambda maximum: maximum.value):
        if not any(is_duplicate(maximum, better) for better in distinct):
            distinct.append(maximum)
    return distinct


def _select_plausible_maxima(objective: JointObjective, maxima: list[SharedMaximum]) -> list[SharedMaximum]:
    """Return those of a sample's `maxima` that may be the best for all groups, by a paired comparison with its best."""
    best = maxima[0].point

    def is_plausible(point: JointPoint) -> bool:
        differences = (point.group_values - best.group_values)[~objective.is_excluded]
        standard_error = np.linalg.norm(differences - differences.sum() / max(len(differences), 1))
        return bool(point.value - best.value < MIN_REJECTION_GAP + REJECTION_Z * standard_error)

    return [maximum for maximum in maxima if is_plausible(maximum.point)][:MAX_PROMOTED_COUNT]
