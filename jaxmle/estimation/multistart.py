"""The rounds of a multi-start search: how many starts, of what kind, and for which groups."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxmle.data.rows import get_rows, set_rows
from jaxmle.estimation.candidates import LOGLIK_TOLERANCE, SECONDARY_OPTIMUM_GAP, Candidates
from jaxmle.estimation.concavity import check_concavity
from jaxmle.estimation.concavity_proof import prove_concavity
from jaxmle.estimation.refinement import Estimates
from jaxmle.estimation.shard_tasks import Round, SearchState, refine_shard, search_shard
from jaxmle.estimation.start_spec import RANDOM_START_COUNT, StartSpec, estimate_starts_per_second
from jaxmle.optimizers.protocol import StoppingCriteria
from jaxmle.problem import Problem
from jaxmle.problem.cluster_starts import sample_cluster_starts, sample_feature_rows
from jaxmle.problem.locations import Components, find_components
from jaxmle.problem.start_sampling import StartSampler
from jaxmle.problem.user_parameters import WarmStarts
from jaxmle.runtime.dispatch import Dispatcher
from jaxmle.specification.bounds import is_boxed

#: A group keeps one candidate for this many starts that it can run in a second, since refining a candidate takes time.
STARTS_PER_SLOT = 4
#: The limits on that number of candidates. The maximum bounds the memory of a search.
MIN_SLOT_COUNT, MAX_SLOT_COUNT = 8, 64

#: A concave group needs only these starts to agree. They are of the simplest kinds, and no other round has them.
CONCAVE_START_IDS = range(2**20 + 8, 2**20 + 12)
#: Without a proof, only a job of at most this many groups may rely on the sampled test of concavity. That test misses
#: narrow maxima, which some of many groups are likely to have.
MAX_SAMPLED_TEST_GROUPS = 8

#: A group with fewer feasible runs than this has barely been searched, so its number of random starts is doubled.
MIN_FEASIBLE_RUNS = RANDOM_START_COUNT // 4
#: The number of starts at which that doubling ends, which bounds the time spent on an infeasible group.
MAX_FEASIBILITY_STARTS = 4096

#: The number of rounds after the first in which a group that is unconfirmed continues.
MAX_ADAPTIVE_ROUNDS = 6
#: Further rounds, up to this total, are for the groups whose best value has fewer than `MIN_REPEAT_HITS` hits.
MAX_EXTENDED_ROUNDS, MIN_REPEAT_HITS = 24, 2
#: Those stop once they have run as many starts as all earlier rounds, or this many estimated core-seconds if more.
MIN_EXTENSION_SECONDS = 10
#: The minimum number of starts of each kind in one of those rounds.
TRANSFERRED_START_COUNT = 24
#: Such a round has at least the first round's starts divided by this, so that a small job gets more in every round.
ADAPTIVE_ROUND_DIVISOR = 4
#: A best value is unconfirmed until it has this many hits, as a maximum that is rarely reached suggests rarer ones.
MIN_HITS = 3
#: A group needs this many feasible runs for each separate optimum within that gap.
MIN_RUNS_PER_OPTIMUM = 8
#: If this fraction of the groups is unconfirmed, the model is a hard one, and the rest have probably missed maxima too.
UNCONFIRMED_FRACTION = 0.04
#: That inference needs at least this many unconfirmed groups, as one may be an outlier.
MIN_UNCONFIRMED_GROUPS = 2
#: A group in which this fraction of the feasible runs are hits has little to gain from other kinds of start.
CONSENSUS_HIT_FRACTION = 0.9

#: One group's starts times parameters in one chunk of a round, so that memory does not grow with the number of starts.
ROUND_CHUNK_SIZE = 2**20
#: The minimum number of starts in a chunk, to fill the lanes.
MIN_CHUNK_STARTS = 256

#: The cost of one group's concavity test, in jobs, for sizing shards. The test compares every pair of its points.
CONCAVITY_COST = 4 * RANDOM_START_COUNT
#: The cost of one group's refinement, in jobs: a minimum, and one job for this many parameters of each Hessian.
MIN_REFINEMENT_COST, HESSIAN_PARAMETERS_PER_JOB = 4, 8


class MultistartSearch:
    """Runs a local optimization from every start, and keeps each group's best distinct end points.

    Every `group_ids` argument is in ascending order.

    Args:
        problem: The model and its groups.
        start_spec: Which starts to use.
        dispatcher: Runs the shards of each round.
        criteria: When each run stops.

    Attributes:
        state: The results so far, with a row for every group of `problem`.
    """

    def __init__(
        self, problem: Problem, start_spec: StartSpec, dispatcher: Dispatcher, criteria: StoppingCriteria
    ) -> None:
        self.problem, self.start_spec, self.dispatcher, self.criteria = problem, start_spec, dispatcher, criteria
        self.max_slot_count = int(
            np.clip(estimate_starts_per_second(problem) // STARTS_PER_SLOT, MIN_SLOT_COUNT, MAX_SLOT_COUNT)
        )
        slot_count = self.max_slot_count
        if not start_spec.is_adaptive:
            slot_count = min(slot_count, start_spec.count_supplied_starts())
        self.state = SearchState.create_empty(len(problem.groups), slot_count, problem.layout.coordinate_count)

    def run_rounds(self, warm_start_sets: list[WarmStarts]) -> None:
        """Run the warm, explicit and random starts of every valid group, and then any adaptive rounds."""
        problem, start_spec, group_ids = self.problem, self.start_spec, self.problem.valid_groups
        is_auto = np.full(len(problem.groups), start_spec.is_adaptive)
        for warm_start_set in warm_start_sets:
            self._run_warm_starts(group_ids, warm_start_set)
            is_auto[warm_start_set.group_ids[warm_start_set.find_usable(problem.lower, problem.upper)]] = (
                start_spec.is_auto
            )
        is_auto |= start_spec.is_adaptive & np.isinf(self.state.candidates.value[:, 0])
        for starts in start_spec.explicit_starts:
            self._run_explicit_starts(group_ids, starts)
        self._run_random_starts(group_ids[~is_auto[group_ids]], range(start_spec.random_count))

        auto_ids, start_count = group_ids[is_auto[group_ids]], start_spec.compute_first_round_size(problem)
        if (
            auto_ids.size
            and start_count == RANDOM_START_COUNT
            and estimate_starts_per_second(problem) < RANDOM_START_COUNT
        ):
            auto_ids = self._screen_concave_groups(auto_ids)
        self._run_random_starts(auto_ids, range(start_count))
        if auto_ids.size and start_count > 1:
            self._run_adaptive_rounds(auto_ids, start_count)

    def refine_candidates(self, group_ids: np.ndarray, is_step_limit_strict: bool) -> Estimates:
        """Return the estimates of `group_ids`, each of which must have a candidate."""
        hessian_cost = (
            self.state.candidates.slot_count * self.problem.layout.coordinate_count // HESSIAN_PARAMETERS_PER_JOB
        )
        estimates: Estimates | None = None
        for shard_ids, shard_estimates in self.dispatcher.map_shards(
            refine_shard,
            group_ids,
            lambda shard_ids: (get_rows(self.state, shard_ids), is_step_limit_strict),
            max(MIN_REFINEMENT_COST, hessian_cost),
        ):
            if estimates is None:
                estimates = allocate_estimates(shard_estimates, len(group_ids))
            estimates = _pad_slots(estimates, shard_estimates.maxima.slot_count)
            padded_shard_estimates = _pad_slots(shard_estimates, estimates.maxima.slot_count)
            set_rows(estimates, np.searchsorted(group_ids, shard_ids), padded_shard_estimates)
        assert estimates is not None
        return estimates

    def _screen_concave_groups(self, group_ids: np.ndarray) -> np.ndarray:
        """Finish the concave groups with a few starts, and return those that need a full search."""
        problem, state = self.problem, self.state
        is_proved, group_count = (
            prove_concavity(problem),
            len(problem.valid_groups) + len(problem.groups.root) - len(problem.groups),
        )
        if not is_proved and (group_count > MAX_SAMPLED_TEST_GROUPS or not self._check_concavity(group_ids).all()):
            return group_ids
        self._run_random_starts(group_ids, CONCAVE_START_IDS)
        hit_counts = state.candidates.best_hit_counts
        remaining_ids = group_ids[hit_counts[group_ids] < len(CONCAVE_START_IDS)]
        if is_proved:  # runs that disagree have stalled, which says nothing about the other groups
            return remaining_ids
        has_second_maximum = remaining_ids.size or (hit_counts < state.feasible_counts).any()
        return group_ids if has_second_maximum or not self._check_concavity(group_ids).all() else remaining_ids

    def _check_concavity(self, group_ids: np.ndarray) -> np.ndarray:
        """Return whether the log-likelihood of each of `group_ids` appears concave."""
        is_concave, best_x = np.zeros(len(self.problem.groups), bool), self.state.candidates.x[:, 0]
        for shard_ids, result in self.dispatcher.map_shards(
            check_concavity, group_ids, lambda shard_ids: (best_x[shard_ids],), CONCAVITY_COST
        ):
            is_concave[shard_ids] = result.is_concave
        return is_concave[group_ids]

    def _run_adaptive_rounds(self, group_ids: np.ndarray, first_round_size: int) -> None:
        """Restart from the best points so far, and continue with the groups whose best value is unconfirmed."""
        round_size = max(TRANSFERRED_START_COUNT, first_round_size // ADAPTIVE_ROUND_DIVISOR)
        next_start_id = self._run_feasibility_rounds(group_ids, first_round_size)
        candidates, feasible_counts = self.state.candidates, self.state.feasible_counts  # rounds update them in place
        active_ids = feasible_ids = group_ids[np.isfinite(candidates.value[group_ids, 0])]
        source_ids = self.problem.start_sampler.select_source_groups(
            np.flatnonzero(np.isfinite(candidates.value[:, 0]))
        )

        def run_adaptive_round(active_ids: np.ndarray, round_index: int) -> np.ndarray:
            """Run every kind of start, and return for all groups whether its best value improved."""
            start_indices = range(round_index * round_size, (round_index + 1) * round_size)
            previous_values = candidates.value[:, 0].copy()
            self._run_cluster_starts(active_ids, start_indices)
            if round_index:
                first_id = next_start_id + start_indices.start - round_size
                self._run_random_starts(active_ids, range(first_id, first_id + round_size))
            self._restart_from_best_points(active_ids, source_ids, start_indices)
            return candidates.value[:, 0] < previous_values - LOGLIK_TOLERANCE

        for round_index in range(MAX_ADAPTIVE_ROUNDS):
            if not active_ids.size:
                return
            has_improved = run_adaptive_round(active_ids, round_index)
            is_unconfirmed = (has_improved | (candidates.best_hit_counts < MIN_HITS))[feasible_ids]
            extends_all_groups = is_unconfirmed.sum() >= max(
                MIN_UNCONFIRMED_GROUPS, UNCONFIRMED_FRACTION * len(feasible_ids)
            )
            has_too_few_runs = feasible_counts < MIN_RUNS_PER_OPTIMUM * candidates.count_optima(SECONDARY_OPTIMUM_GAP)
            active_ids = feasible_ids[extends_all_groups | is_unconfirmed | has_too_few_runs[feasible_ids]]

        spent_count = self.state.start_counts.sum()
        affordable_count = (
            MIN_EXTENSION_SECONDS * estimate_starts_per_second(self.problem) * len(self.problem.valid_groups)
        )
        for round_index in range(MAX_ADAPTIVE_ROUNDS, MAX_EXTENDED_ROUNDS):
            active_ids = active_ids[candidates.best_hit_counts[active_ids] < MIN_REPEAT_HITS]
            if not active_ids.size or self.state.start_counts.sum() - spent_count >= max(spent_count, affordable_count):
                return
            run_adaptive_round(active_ids, round_index)

    def _run_feasibility_rounds(self, group_ids: np.ndarray, start_count: int) -> int:
        """Double the `start_count` random starts of groups with few feasible runs, and return the largest total."""
        while start_count < MAX_FEASIBILITY_STARTS:
            active_ids = group_ids[self.state.feasible_counts[group_ids] < MIN_FEASIBLE_RUNS]
            if not active_ids.size:
                break
            self._run_random_starts(active_ids, range(start_count, 2 * start_count))
            start_count *= 2
        return start_count

    def _restart_from_best_points(self, group_ids: np.ndarray, source_ids: np.ndarray, start_indices: range) -> None:
        """Run transferred starts from the groups `source_ids`.

        If there are few of those, or a parameter's scale is unknown, also run perturbed starts around each group's own
        best point.
        """
        best_x, source_count = self.state.candidates.x[:, 0].copy(), len(source_ids)
        transferred_ids = start_indices[: source_count if source_count > 1 else 0]
        source_args = best_x[source_ids], np.arange(source_count)
        self._run_round(
            group_ids,
            transferred_ids,
            StartSampler.sample_transferred_starts,
            lambda _: source_args,
            is_independent=False,
        )
        if source_count < start_indices.stop or not is_boxed(self.problem.lower, self.problem.upper).all():
            self._run_round(
                self._exclude_consensus_groups(group_ids),
                start_indices,
                StartSampler.sample_perturbed_starts,
                lambda shard_ids: (best_x[shard_ids],),
                is_independent=False,
            )

    def _exclude_consensus_groups(self, group_ids: np.ndarray) -> np.ndarray:
        has_high_hit_rate = self.state.candidates.best_hit_counts >= CONSENSUS_HIT_FRACTION * self.state.feasible_counts
        return group_ids[~has_high_hit_rate[group_ids]]

    @cached_property
    def _components(self) -> Components | None:
        likelihood, layout = self.problem.block_builder.longest_likelihood, self.problem.layout
        key = find_components, tuple(layout.coordinate_slices)
        return likelihood.cache.get_or_build(key, lambda: find_components(likelihood, layout))

    def _run_cluster_starts(self, group_ids: np.ndarray, start_indices: range) -> None:
        """Run cluster starts, if the model has several locations for one column."""
        group_ids = self._exclude_consensus_groups(group_ids)
        if not group_ids.size or not (components := self._components):
            return

        def get_draw_args(shard_ids: np.ndarray) -> tuple[Components, np.ndarray]:
            return components, sample_feature_rows(
                self.problem.start_sampler, components, shard_ids, start_indices.start
            )

        self._run_round(group_ids, start_indices, sample_cluster_starts, get_draw_args)

    def _run_warm_starts(self, group_ids: np.ndarray, warm_start_set: WarmStarts) -> None:
        """Run one round for each distinct number of warm starts, since a round has equally many for every group."""
        start_counts = np.bincount(warm_start_set.group_ids, minlength=len(self.problem.groups))
        first_indices = np.cumsum(start_counts) - start_counts
        for start_count in np.unique(start_counts[group_ids]):

            def get_draw_args(shard_ids: np.ndarray, start_count: int = start_count) -> tuple[np.ndarray]:
                return (warm_start_set.points[first_indices[shard_ids, None] + np.arange(start_count)],)

            active_ids = group_ids[start_counts[group_ids] == start_count]
            self._run_round(active_ids, range(start_count), StartSampler.complete_starts, get_draw_args)

    def _run_explicit_starts(self, group_ids: np.ndarray, starts: np.ndarray) -> None:
        """Run `starts`, whose shape is (start_count, parameter_count), or has a leading axis of all the groups."""

        def get_draw_args(shard_ids: np.ndarray) -> tuple[np.ndarray]:
            return (starts if starts.ndim == 2 else starts[shard_ids],)

        self._run_round(group_ids, range(starts.shape[-2]), StartSampler.complete_starts, get_draw_args)

    def _run_random_starts(self, group_ids: np.ndarray, start_indices: range) -> None:
        self._run_round(group_ids, start_indices, StartSampler.sample_random_starts, lambda _: ())

    def _run_round(
        self,
        group_ids: np.ndarray,
        start_indices: range,
        draw_starts: Callable[..., np.ndarray],
        get_draw_args: Callable[[np.ndarray], tuple[Any, ...]],
        is_independent: bool = True,
    ) -> None:
        """Run the starts `start_indices` of each of `group_ids`, in chunks, and update `state` in place.

        `get_draw_args` returns the extra arguments of `draw_starts`, given the group ids of a shard. The other
        arguments are as in `Round`.
        """
        chunk_size = max(ROUND_CHUNK_SIZE // self.problem.layout.coordinate_count, MIN_CHUNK_STARTS)
        for offset in range(0, len(start_indices), chunk_size):
            chunk_ids = start_indices[offset : offset + chunk_size]
            chunk = Round(
                draw_starts,
                chunk_ids,
                is_independent,
                self.criteria,
                self.max_slot_count,
                draw_starts is StartSampler.complete_starts,
            )

            def get_task_args(shard_ids: np.ndarray, chunk: Round = chunk) -> tuple[Any, ...]:
                return get_rows(self.state, shard_ids), chunk, *get_draw_args(shard_ids)

            cost = len(chunk_ids) + self.state.candidates.slot_count
            for shard_ids, shard_state in self.dispatcher.map_shards(
                search_shard, group_ids, get_task_args, cost, len(chunk_ids)
            ):
                set_rows(self.state, shard_ids, shard_state)


def allocate_estimates(template: Estimates, group_count: int) -> Estimates:
    """Return zeros for `group_count` groups, with the dtypes and the other axes of `template`."""
    return jax.tree.map(lambda array: np.zeros((group_count, *array.shape[1:]), array.dtype), template)


def _pad_slots(estimates: Estimates, min_slot_count: int) -> Estimates:
    """Return `estimates`, with empty slots appended to its candidates if they have fewer than `min_slot_count`."""
    group_count, slot_count, parameter_count = estimates.maxima.x.shape
    if slot_count >= min_slot_count:
        return estimates
    padding = Candidates.create_empty(group_count, min_slot_count - slot_count, parameter_count)
    return estimates._replace(maxima=estimates.maxima.concatenate_slots(padding))
