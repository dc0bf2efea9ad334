"""The search for a network, a large model or minibatches: a few starts, of which the best is the estimate."""

import numpy as np

from jaxmle.data.rows import get_rows, set_rows
from jaxmle.estimation.candidates import LOGLIK_TOLERANCE, Candidates
from jaxmle.estimation.concavity_proof import prove_concavity
from jaxmle.estimation.multistart import allocate_estimates
from jaxmle.estimation.refinement import Estimates, Refiner
from jaxmle.estimation.report import EstimationResult, diagnose_infeasible_group
from jaxmle.estimation.settings import LBFGS_CRITERIA, SearchSettings
from jaxmle.estimation.standard_errors import Uncertainty
from jaxmle.estimation.start_spec import StartSpec
from jaxmle.optimizers.optimality import BOUND_DISTANCE_TOLERANCE
from jaxmle.optimizers.protocol import RunResult, StoppingCriteria
from jaxmle.problem import Problem
from jaxmle.problem.start_sampling import StartSampler
from jaxmle.problem.user_parameters import WarmStarts
from jaxmle.runtime import Engine
from jaxmle.runtime.dispatch import Dispatcher
from jaxmle.specification import Pytree
from jaxmle.specification.bounds import find_nearest_bound
from jaxmle.specification.link import apply_inverse_link
from jaxmle.status import STATUS_DTYPE, Status

#: The random starts of "auto". The first has the given values, and the second shows whether the maximum is unique.
AUTO_START_COUNT = 2
#: The random starts have indices that are multiples of this. Those are uniform in a box, and otherwise of unit scale.
START_INDEX_STRIDE = 8
#: A group with no finite result gets up to this many more starts, of every kind, until it has one.
MAX_FEASIBILITY_STARTS = 16
#: A run that stopped is confirmed by this many steps of L-BFGS, with a new matrix, which must not improve its value.
CONFIRMATION_STEPS = 20
#: At a maximum, a relative change in a parameter changes the log-likelihood by less than this fraction of that change
#: times the log-likelihood (Dennis and Schnabel, 1996, section 7.2). It does not hold at a nonsmooth point.
MAX_RELATIVE_GRADIENT = 1e-5
#: In log-likelihood units. Parameters diverge if halving them costs this much, and doubling them costs nothing.
MIN_DIVERGENCE_CHANGE = 1e-7


def run_local_search(
    problem: Problem,
    start_spec: StartSpec,
    warm_start_sets: list[WarmStarts],
    settings: SearchSettings,
    dispatcher: Dispatcher,
) -> EstimationResult:
    """Search every valid group of `problem`. A warm start replaces "auto" even if it has not converged."""
    group_ids, group_count, size = problem.valid_groups, len(problem.groups), problem.layout.coordinate_count
    best, start_counts = Candidates.create_empty(group_count, 1, size), np.zeros(group_count, int)

    def run_round(active_ids: np.ndarray, points: np.ndarray, start_indices: np.ndarray) -> None:
        """Run `points`, with shape (all groups, starts, coordinates). The random `start_indices` replace each NaN."""
        start_count = len(start_indices)
        for shard_ids, candidates in dispatcher.map_shards(
            optimize_shard,
            active_ids,
            lambda ids: (best.get_rows(ids), points[ids], start_indices, settings.criteria),
            start_count,
            start_count,
        ):
            best.set_rows(shard_ids, candidates)
        start_counts[active_ids] += start_count

    def run_random_round(active_ids: np.ndarray, start_indices: np.ndarray) -> None:
        run_round(active_ids, np.broadcast_to(np.nan, (group_count, len(start_indices), 1)), start_indices)

    for warm_starts in warm_start_sets:
        warm_ids, first_indices = np.unique(warm_starts.group_ids, return_index=True)
        points = np.full((group_count, 1, size), np.nan)
        points[warm_ids, 0] = warm_starts.points[first_indices]
        run_round(np.intersect1d(group_ids, warm_ids), points, np.zeros(1, int))
    is_auto = start_spec.is_auto | (start_spec.is_adaptive & np.isinf(best.value[:, 0]))
    for points in start_spec.explicit_starts:
        start_indices = START_INDEX_STRIDE * np.arange(points.shape[-2])
        run_round(group_ids, np.broadcast_to(points, (group_count, *points.shape[-2:])), start_indices)
    auto_count = 0 if not is_auto.any() else 1 if prove_concavity(problem) else AUTO_START_COUNT
    random_counts = start_spec.random_count + auto_count * is_auto[group_ids]
    for count in np.setdiff1d(random_counts, 0):
        run_random_round(group_ids[random_counts == count], START_INDEX_STRIDE * np.arange(count))
    for start_index in range(1, 1 + MAX_FEASIBILITY_STARTS * start_spec.is_adaptive):
        if (infeasible_ids := group_ids[np.isinf(best.value[group_ids, 0])]).size:
            run_random_round(infeasible_ids, np.array([start_index]))

    problem = problem.exclude_groups(
        {
            group_id: diagnose_infeasible_group(problem, group_id, start_counts[group_id], False)
            for group_id in group_ids[np.isinf(best.value[group_ids, 0])].tolist()
        }
    )
    estimates, group_ids = Estimates.create_empty(problem.layout), problem.valid_groups
    estimates = allocate_estimates(estimates, len(group_ids))
    for shard_ids, shard_estimates in dispatcher.map_shards(
        classify_shard,
        group_ids,
        lambda ids: (best.get_rows(ids), settings.is_step_limit_strict),
        1 if problem.layout.is_large else size,
    ):
        set_rows(estimates, np.searchsorted(group_ids, shard_ids), shard_estimates)
    return EstimationResult(problem, estimates, start_counts, dispatcher.get_backend())


def optimize_shard(
    engine: Engine,
    start_sampler: StartSampler,
    best: Candidates,
    points: np.ndarray,
    start_indices: np.ndarray,
    criteria: StoppingCriteria,
) -> Candidates:
    """Return each group's best point, of `best` and the ends of runs from `points`, with the hits of all that tie."""
    group_ids, shape = np.arange(len(points)), points.shape[:2]
    if np.isnan(points).any():
        points = np.where(np.isnan(points), _sample_starts(start_sampler, group_ids, start_indices), points)
    starts = start_sampler.move_inside_bounds(group_ids, points)
    results = engine.run_search(group_ids.repeat(shape[1]), starts.reshape(-1, starts.shape[2]), criteria)
    values = np.where(np.isfinite(results.value), results.value, np.inf).reshape(shape)
    ends = best.concatenate_slots(
        Candidates(
            results.x.reshape(starts.shape), values, np.ones(shape, int), results.reached_max_steps.reshape(shape)
        )
    )
    best = Candidates(*(array[group_ids, ends.value.argmin(1), None] for array in ends))
    hit_counts = ends.hit_counts.sum(1, keepdims=True, where=ends.value < best.value + LOGLIK_TOLERANCE)
    return best._replace(hit_counts=hit_counts)


def _sample_starts(start_sampler: StartSampler, group_ids: np.ndarray, start_indices: np.ndarray) -> np.ndarray:
    """Return random starts, except that a scalar beside a pytree is first at zero on its link scale.

    A random scale can be far too small, and a first-order optimizer would spend its steps recovering from that.
    """
    layout, starts = start_sampler.layout, start_sampler.sample_random_starts(group_ids, start_indices)
    if not any(isinstance(spec, Pytree) for spec in layout.params.values()):
        return starts
    is_centered = layout.make_coordinate_vector(lambda param: param.start is None and not param.dims)
    centers = apply_inverse_link(0.0, *start_sampler.get_bounds(group_ids))
    return np.where(is_centered & (start_indices == 0)[:, None], centers, starts)


def classify_shard(
    engine: Engine, start_sampler: StartSampler, best: Candidates, is_step_limit_strict: bool
) -> Estimates:
    """Return the estimates at the points `best`. Unless the model is large, those that stopped are refined first."""
    layout, group_ids = engine.layout, np.arange(len(best.x))
    lower, upper = start_sampler.lower, start_sampler.upper
    x, is_halted = best.x[:, 0], best.reached_max_steps[:, 0]
    bound, distance, _ = find_nearest_bound(x, lower, upper)
    is_at_bound = (distance < BOUND_DISTANCE_TOLERANCE * np.minimum(upper - lower, 1)) & (lower < upper)
    is_element_at_bound = layout.find_elements_on_bound(np.where(is_at_bound, bound, x), is_at_bound)
    shape, matrix_size = is_element_at_bound.shape, 0 if layout.is_large else layout.element_count
    matrices = np.zeros((len(x), matrix_size, matrix_size))
    uncertainty = Uncertainty(matrices, np.full(shape, np.nan), is_element_at_bound, np.zeros(shape, bool))
    status = np.full(len(x), Status.MAX_STEPS, STATUS_DTYPE)
    estimates = Estimates(Candidates(*map(np.copy, best)), status, uncertainty, best.hit_counts[:, 0].copy())

    if not layout.is_limited_memory:
        return Refiner(engine, lower, upper, is_step_limit_strict).refine_candidates(group_ids, best)
    if (ids := group_ids[~is_halted]).size:
        results = engine.run_lbfgs(ids, x[ids], LBFGS_CRITERIA._replace(max_steps=CONFIRMATION_STEPS))
        status[ids] = _classify_points(engine, ids, results, best.value[ids, 0], lower[ids], upper[ids])
    if not layout.is_large and (ids := group_ids[status == Status.CONVERGED]).size:
        set_rows(estimates, ids, Refiner(engine, lower, upper, False).refine_candidates(ids, get_rows(best, ids)))
    return estimates


def _classify_points(
    engine: Engine, ids: np.ndarray, results: RunResult, values: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> np.ndarray:
    """Return the status of runs that stopped at `values`, given the `results` of a few more steps from there."""
    x, gradient = results.x, results.gradient
    reach = np.minimum(np.abs(x), np.where(gradient > 0, x - lower, upper - x))
    is_stationary = np.abs(gradient * reach).max(1) <= LOGLIK_TOLERANCE + MAX_RELATIVE_GRADIENT * np.abs(values)
    is_converged = is_stationary & (results.value > values - LOGLIK_TOLERANCE)
    is_unbounded = np.isinf(lower) & np.isinf(upper)
    halved, doubled = (engine.evaluate_points(ids, np.where(is_unbounded, factor * x, x)).value for factor in (0.5, 2))
    is_diverging = (doubled <= results.value) & (halved > results.value + MIN_DIVERGENCE_CHANGE)
    return np.select([is_diverging, is_converged], [Status.UNBOUNDED, Status.CONVERGED], Status.STALLED)
