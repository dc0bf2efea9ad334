"""The tasks that run on one shard of the groups: a round of the search, and the refinement."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxmle.data.rows import get_rows
from jaxmle.estimation.candidates import (
    LOGLIK_TOLERANCE,
    SEPARATE_OPTIMUM_GAP,
    Candidates,
    compute_merge_tolerance,
    merge_duplicates,
    select_candidates,
)
from jaxmle.estimation.device_reduction import EndPoints, run_reduced_round
from jaxmle.estimation.refinement import Estimates, Refiner
from jaxmle.estimation.roundoff import penalize_leaders
from jaxmle.estimation.singularities import is_near_singularity
from jaxmle.optimizers.protocol import StoppingCriteria
from jaxmle.problem.start_sampling import StartSampler
from jaxmle.runtime import Engine
from jaxmle.runtime.engine import FallbackState
from jaxmle.specification.bounds import is_boxed

#: Points with equal values may fill one slot in this many, which leaves the rest for other maxima.
SLOTS_PER_TIED_POINT = 4
#: They may always fill this many, so that a pair of symmetric maxima is kept.
MIN_TIED_POINTS = 2
#: If a group has more distinct points than slots, the candidates are selected from this many times as many.
SELECTION_FACTOR = 8
#: A point is on a plateau if a step of this fraction of each parameter's range, or of its magnitude plus one, changes
#: the log-likelihood by less than the tolerance. That of a maximum changes by over 5e-7 if its errors are within range.
PLATEAU_STEP, PLATEAU_TOLERANCE = 1e-3, 1e-9
#: A reduced round is repeated in full if this fraction of any group's points are singular or inaccurate.
MAX_SPURIOUS_FRACTION = 0.5


class SearchState(NamedTuple):
    """All that is kept of the runs so far. Every array has groups as its first axis.

    Attributes:
        candidates: The best distinct end points.
        singularities: The best end point that appears to be a singularity. It is kept apart, so that singularities do
            not displace local maxima.
        user_candidate: The best end point from a start that the user supplied. It wins a tie.
        start_counts: The number of runs.
        feasible_counts: The number of runs from independent starts that ended with a finite log-likelihood.
        has_infinite_loglik: Whether any run ended with a log-likelihood of +inf.
        fallback_state: The state that the next engine continues from.
    """

    candidates: Candidates
    singularities: Candidates
    user_candidate: Candidates
    start_counts: np.ndarray
    feasible_counts: np.ndarray
    has_infinite_loglik: np.ndarray
    fallback_state: FallbackState

    @classmethod
    def create_empty(cls, group_count: int, slot_count: int, parameter_count: int) -> SearchState:
        return cls(
            candidates=Candidates.create_empty(group_count, slot_count, parameter_count),
            singularities=Candidates.create_empty(group_count, 1, parameter_count),
            user_candidate=Candidates.create_empty(group_count, 1, parameter_count),
            start_counts=np.zeros(group_count, int),
            feasible_counts=np.zeros(group_count, int),
            has_infinite_loglik=np.zeros(group_count, bool),
            fallback_state=FallbackState.create_initial(group_count),
        )


class Round(NamedTuple):
    """One round of starts, or one chunk of a large round.

    Attributes:
        draw_starts: The method of `StartSampler` that draws them.
        start_indices: The starts' numbers, which determine their random draws.
        is_independent: Whether they are random or user-supplied, and not derived from earlier runs. Only such starts
            count as hits.
        criteria: When each run stops.
        max_slot_count: The number of candidates that a group may keep, if it has that many starts.
        is_user_supplied: Whether the user supplied them all. A random round begins with any `Param.start`.
    """

    draw_starts: Callable[..., np.ndarray]
    start_indices: range
    is_independent: bool
    criteria: StoppingCriteria
    max_slot_count: int
    is_user_supplied: bool


def search_shard(
    engine: Engine, start_sampler: StartSampler, state: SearchState, search_round: Round, *draw_args: Any
) -> SearchState:
    """Run `search_round` and return the new `state`. `draw_args` are the extra arguments of its `draw_starts`."""
    engine.fallback_state = state.fallback_state
    group_ids, start_indices = np.arange(len(start_sampler.lower)), search_round.start_indices
    if search_round.draw_starts is StartSampler.sample_random_starts and (
        ends := run_reduced_round(
            engine, start_sampler, start_indices, search_round.criteria, state.candidates.slot_count
        )
    ):
        new_state, is_ordinary = _add_round(engine, start_sampler, state, search_round, ends)
        if is_ordinary:  # otherwise, spurious points may have displaced the maxima in the reduction
            return new_state
    starts = search_round.draw_starts(start_sampler, group_ids, np.array(start_indices), *draw_args)
    results = engine.run_search(
        group_ids.repeat(starts.shape[1]), starts.reshape(-1, starts.shape[2]), search_round.criteria
    )
    return _add_round(engine, start_sampler, state, search_round, EndPoints.from_results(results, len(group_ids)))[0]


def _add_round(
    engine: Engine, start_sampler: StartSampler, state: SearchState, search_round: Round, ends: EndPoints
) -> tuple[SearchState, bool]:
    """Return `state` with the end points `ends`, and whether no group's points are mostly singular or inaccurate."""
    results, run_shape = ends.results, ends.run_counts.shape
    (group_count, start_count), x = run_shape, results.x.reshape(*run_shape, -1)
    instance_ids = np.arange(group_count).repeat(start_count)
    lower, upper = get_rows((start_sampler.lower, start_sampler.upper), instance_ids)
    is_singular = is_near_singularity(results, np.repeat(np.median(x, axis=1), start_count, axis=0), lower, upper)
    best_values = np.where(
        is_singular, state.singularities.value[instance_ids, 0], state.candidates.value[instance_ids, 0]
    )
    values = penalize_leaders(
        engine, instance_ids, results, 2 * instance_ids + is_singular, best_values - LOGLIK_TOLERANCE
    )

    def add_end_points(candidates: Candidates, is_selected: np.ndarray, max_slot_count: int) -> Candidates:
        """Merge the end points of the runs for which `is_selected` holds into `candidates`."""
        if not is_selected.any():
            return candidates
        selected_values = np.where(is_selected, values, np.inf).reshape(run_shape)
        hit_counts = ends.run_counts * search_round.is_independent
        points = candidates.concatenate_slots(
            Candidates(x, selected_values, hit_counts, results.reached_max_steps.reshape(run_shape))
        )
        tolerance = _adapt_merge_tolerance(engine, start_sampler, points)
        max_tied_count = max(MIN_TIED_POINTS, max_slot_count // SLOTS_PER_TIED_POINT)
        slot_count = candidates.slot_count
        distinct_count = min(SELECTION_FACTOR * slot_count, points.slot_count) if slot_count > 1 else 1
        distinct = merge_duplicates(points, distinct_count, tolerance, max_tied_count)
        kept = Candidates(*(array[:, :slot_count].copy() for array in distinct))
        if (full_ids := np.flatnonzero(np.isfinite(distinct.value[:, slot_count:]).any(1))).size:
            distinct = distinct.get_rows(full_ids)
            is_on_plateau = _find_plateau_points(engine, start_sampler, full_ids, distinct)
            kept.set_rows(full_ids, select_candidates(distinct, is_on_plateau, slot_count))
        return kept

    is_user_start = np.full(start_count, search_round.is_user_supplied)
    if search_round.draw_starts is StartSampler.sample_random_starts and search_round.start_indices[0] == 0:
        layout = start_sampler.layout
        is_user_start[0] = layout.has_start_value.any()
    is_user_run = np.tile(is_user_start, group_count) & ~is_singular
    new_state = SearchState(
        user_candidate=add_end_points(
            state.user_candidate,
            is_user_run & (values < state.user_candidate.value[instance_ids, 0] - LOGLIK_TOLERANCE),
            1,
        ),
        candidates=add_end_points(state.candidates, ~is_singular, search_round.max_slot_count),
        singularities=add_end_points(state.singularities, is_singular, 1),
        start_counts=state.start_counts + len(search_round.start_indices),
        feasible_counts=state.feasible_counts + search_round.is_independent * ends.feasible_counts,
        has_infinite_loglik=state.has_infinite_loglik | ends.has_infinite_loglik,
        fallback_state=engine.fallback_state,
    )
    is_spurious = is_singular | (values > results.value + LOGLIK_TOLERANCE)
    return new_state, bool(is_spurious.reshape(run_shape).mean(1).max() < MAX_SPURIOUS_FRACTION)


def _adapt_merge_tolerance(engine: Engine, start_sampler: StartSampler, points: Candidates) -> np.ndarray:
    """Return `compute_merge_tolerance` for `points`, less where it would merge two maxima.

    Far from zero, a parameter's magnitude overstates its scale. So if a valley separates the best point from its
    farthest duplicate, the group's tolerance shrinks to tell them apart.
    """
    tolerance = compute_merge_tolerance(points.x, *start_sampler.get_bounds(slice(None)))
    if is_boxed(start_sampler.lower, start_sampler.upper).all():
        return tolerance
    group_ids = np.arange(len(tolerance))
    best = group_ids, points.value.argmin(1)
    with np.errstate(all="ignore"):  # empty slots are NaN
        distances = np.fmax.reduce(np.abs(points.x - points.x[best][:, None]) / tolerance[best][:, None], axis=2)
    is_tied = np.isfinite(points.value) & (points.value <= points.value[best][:, None] + LOGLIK_TOLERANCE)
    distances = np.where(is_tied & (distances <= 1), distances, 0)
    farthest, group_ids = (group_ids, distances.argmax(1)), np.flatnonzero(distances.any(1))
    midpoints = (points.x[best] + points.x[farthest])[group_ids] / 2
    depths = engine.evaluate_points(group_ids, midpoints).value - points.value[best][group_ids]
    group_ids = group_ids[depths > SEPARATE_OPTIMUM_GAP]
    tolerance[group_ids] *= distances[farthest][group_ids, None, None] / 2
    return tolerance


def _find_plateau_points(
    engine: Engine, start_sampler: StartSampler, group_ids: np.ndarray, points: Candidates
) -> np.ndarray:
    """Return whether the log-likelihood is constant near each of `points`, whose rows are those of `group_ids`."""
    rows, slots = np.nonzero(np.isfinite(points.value))
    x, lower, upper = points.x[rows, slots], start_sampler.lower[group_ids[rows]], start_sampler.upper[group_ids[rows]]
    # The steps are unequal, so that they do not follow a flat direction such as that of `a - b`.
    steps = (
        PLATEAU_STEP
        * np.where(is_boxed(lower, upper), upper - lower, np.abs(x) + 1)
        * np.sqrt(np.linspace(1, 2, x.shape[1]))
    )
    values = engine.evaluate_points(group_ids[rows], np.where(x + steps < upper, x + steps, x - steps)).value
    is_on_plateau = np.zeros(points.value.shape, bool)
    is_on_plateau[rows, slots] = np.abs(values - points.value[rows, slots]) < PLATEAU_TOLERANCE
    return is_on_plateau


def refine_shard(
    engine: Engine, start_sampler: StartSampler, state: SearchState, is_step_limit_strict: bool
) -> Estimates:
    """Refine the candidates in `state`, and return the estimates without the slots that no group uses."""
    engine.fallback_state = state.fallback_state
    refiner = Refiner(engine, start_sampler.lower, start_sampler.upper, is_step_limit_strict)
    candidates, user_candidate = state.candidates.concatenate_slots(state.singularities), state.user_candidate
    distances = np.abs(user_candidate.x - candidates.x[:, :1])
    tolerance = compute_merge_tolerance(user_candidate.x, *start_sampler.get_bounds(slice(None)))
    if (is_distinct := (distances > tolerance).any(2)).any():
        # The first slot wins a tie. The hits of this point are counted in its duplicate among the candidates.
        values, no_hits = np.where(is_distinct, user_candidate.value, np.inf), np.zeros_like(user_candidate.hit_counts)
        candidates = user_candidate._replace(value=values, hit_counts=no_hits).concatenate_slots(candidates)
    estimates = refiner.refine_candidates(np.arange(len(start_sampler.lower)), candidates)
    used_slot_count = max(np.isfinite(estimates.maxima.value).any(0).sum(), 1)
    return estimates._replace(maxima=Candidates(*(array[:, :used_slot_count].copy() for array in estimates.maxima)))
