"""The short search of a large job: a few runs for each group, and a regular maximum or no result at all.

Every function takes NumPy arrays or JAX arrays. So on an accelerator, a shard's data go up once, only its results come
back, and the host decides nothing but which groups get more runs.
"""

from enum import Enum, auto
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.backends.devices import jit_on_device
from jaxmle.data.rows import set_rows
from jaxmle.estimation.candidates import LOGLIK_TOLERANCE, SECONDARY_OPTIMUM_GAP, compute_merge_tolerance
from jaxmle.estimation.refinement import MERGE_FRACTION, REFINEMENT_STEPS
from jaxmle.optimizers.protocol import StoppingCriteria
from jaxmle.optimizers.solvers import BFGSSolver, Evaluator, RegularNewtonSolver, RegularPoint
from jaxmle.problem.start_sampling import StartSampler
from jaxmle.runtime import Engine
from jaxmle.runtime.resident_shard import ResidentShard
from jaxmle.specification.bounds import get_namespace

#: The limit on Newton steps from a start. Runs that need more are faster with BFGS.
MAX_NEWTON_STEPS = 40
#: A group with too few hits gets up to this many more rounds, each with half as many starts as the first.
MAX_EXTRA_ROUNDS = 4


class Method(Enum):
    """How a short search optimizes from its starts."""

    NEWTON = auto()
    SINGLE_PRECISION_BFGS = auto()
    BFGS = auto()


class FeatureRange(NamedTuple):
    """The limits of each of `compute_features` among the groups that a short search is known to suit."""

    low: np.ndarray
    high: np.ndarray

    def contains(self, features: Any) -> Any:
        """Return whether each row of `features` is within the limits. NaN is."""
        return ~((features < self.low) | (features > self.high)).any(1)


class ShortSearch(NamedTuple):
    """The settings of a short search. Without a `feature_range` it has one start."""

    method: Method
    criteria: StoppingCriteria  # for BFGS
    required_hit_count: int = 1
    feature_range: FeatureRange | None = None
    requires_concavity: bool = False  # whether it may finish only groups whose objective is proved concave


class ShortResult(NamedTuple):
    """Each group's best point. It is the group's estimate if its `is_regular` is true, and otherwise of no use."""

    point: RegularPoint
    start_counts: np.ndarray
    hit_counts: np.ndarray

    @classmethod
    def create_empty(cls, group_count: int, size: int) -> ShortResult:
        """Return results that are not regular, for points of `size` coordinates."""
        shape = group_count, size
        point = RegularPoint(
            np.zeros(shape),
            np.zeros(group_count),
            np.zeros((*shape, size)),
            np.zeros(shape),
            np.zeros(shape, bool),
            np.zeros(group_count, bool),
        )
        return cls(point, *np.zeros((2, group_count), int))


class _BestRuns(NamedTuple):
    """Each group's best end point and the best that is distinct from it, by groups and then by these two."""

    x: Any
    value: Any
    hit_counts: Any  # of the first
    start_counts: Any


def search_from_one_start(
    engine: Engine, start_sampler: StartSampler, search: ShortSearch, points: np.ndarray | None
) -> ShortResult:
    """Run each group from its row of `points`, or without those from the sampler's first start.

    BFGS follows where `Method.NEWTON` fails. A NaN in a start is replaced by a random value, except for that
    method without a proof of concavity.
    """
    is_completed = search.method is not Method.NEWTON or search.requires_concavity
    shard = ResidentShard(engine, start_sampler, is_sampled=is_completed)
    rows = shard.upload_indices(np.arange(shard.group_count))
    points = None if points is None else shard.upload_rows(points)
    starts = _make_first_starts(shard.start_sampler, rows, points, is_completed=is_completed)
    point = _run_starts(shard, search, rows, starts)
    if search.method is not Method.NEWTON:
        point = _refine_points(shard, rows, point.x)
    elif (is_pending := ~shard.download_rows(point.is_regular)).any():
        rows, positions = _upload_selection(shard, is_pending)
        ends = _run_starts(
            shard, search._replace(method=Method.BFGS), rows, _select_starts(shard.start_sampler, starts, rows)
        )
        point = _replace_rows(point, positions, _refine_points(shard, rows, ends.x))
    counts = np.broadcast_to(np.int32(1), shard.group_count)
    return ShortResult(shard.download_rows(point), counts, counts)


def search_until_agreement(engine: Engine, start_sampler: StartSampler, search: ShortSearch) -> ShortResult:
    """Run each group until `search.required_hit_count` starts have reached its best value, and apply the guards."""
    assert search.feature_range is not None
    shard, hit_count = ResidentShard(engine, start_sampler), search.required_hit_count
    all_rows = rows = shard.upload_indices(np.arange(shard.group_count))
    start_indices, best_runs = np.arange(hit_count), _create_empty_runs(shard.start_sampler)
    positions = all_rows
    for _ in range(1 + MAX_EXTRA_ROUNDS):
        results = _run_starts(shard, search, *sample_jobs(shard.start_sampler, rows, start_indices))
        best_runs = _add_runs(shard.start_sampler, best_runs, rows, positions, results.x, results.value)
        is_pending = shard.download_rows(best_runs.hit_counts) < hit_count
        if not is_pending.any():
            break
        rows, positions = _upload_selection(shard, is_pending)
        start_indices = start_indices[-1] + 1 + np.arange((hit_count + 1) // 2)
    best = _refine_points(shard, all_rows, _get_best_points(best_runs))
    other = _refine_points(shard, all_rows, _get_other_points(best_runs, best))
    best = _apply_guards(best, other, best_runs, shard.start_sampler.groups.lengths, hit_count, search.feature_range)
    return ShortResult(*shard.download_rows((best, best_runs.start_counts, best_runs.hit_counts)))


def compute_features(point: RegularPoint, lengths: Any) -> Any:
    """Return what tells one kind of group from another, with a row for each of the points.

    That is the value for each of the group's `lengths` rows, the estimate, its curvature and its active bounds.
    """
    xp = get_namespace(point.x)
    values_per_row = (point.value / lengths)[:, None]
    return xp.concatenate([values_per_row, point.x, xp.log(point.standard_errors), point.is_at_bound], axis=1)


def _upload_selection(shard: ResidentShard, is_selected: np.ndarray) -> tuple[Any, Any]:
    """Return the selected groups, and each group's index among them or else -1."""
    positions = np.where(is_selected, np.cumsum(is_selected) - 1, -1)
    return shard.upload_indices(np.flatnonzero(is_selected)), shard.upload_rows(positions)


def _run_starts(shard: ResidentShard, search: ShortSearch, rows: Any, starts: Any) -> Any:
    if search.method is Method.NEWTON:
        return shard.run_jobs(RegularNewtonSolver(), rows, starts, StoppingCriteria(MAX_NEWTON_STEPS))
    is_single_precision = search.method is Method.SINGLE_PRECISION_BFGS
    solver = BFGSSolver(tuple(shard.start_sampler.layout.is_log_scale.tolist()), is_single_precision)
    results = shard.run_jobs(solver, rows, starts, search.criteria)
    # The rounding error of a float32 value can exceed the tolerance of a hit.
    return shard.run_jobs(Evaluator(), rows, results.x, StoppingCriteria(0)) if is_single_precision else results


def _refine_points(shard: ResidentShard, rows: Any, x: Any) -> RegularPoint:
    return shard.run_jobs(RegularNewtonSolver(), rows, x, StoppingCriteria(REFINEMENT_STEPS))


@jit_on_device("is_completed")
def _make_first_starts(start_sampler: StartSampler, rows: Any, points: Any, is_completed: bool) -> Any:
    first_index = np.zeros(1, int)
    if not is_completed:
        return start_sampler.get_start_values(slice(None))[:, 0] if points is None else points
    if points is None:
        return start_sampler.sample_random_starts(rows, first_index)[:, 0]
    return start_sampler.complete_starts(rows, first_index, points[:, None])[:, 0]


@jit_on_device()
def sample_jobs(start_sampler: StartSampler, rows: Any, start_indices: Any) -> tuple[Any, Any]:
    """Return the group and the start of each job."""
    starts = start_sampler.sample_random_starts(rows, start_indices)
    return rows.repeat(len(start_indices)), starts.reshape(-1, starts.shape[2])


@jit_on_device()
def _create_empty_runs(start_sampler: StartSampler) -> _BestRuns:
    xp, (group_count, size) = get_namespace(start_sampler.lower), start_sampler.lower.shape
    counts = xp.zeros((2, group_count), np.int32)
    return _BestRuns(xp.zeros((group_count, 2, size)), xp.full((group_count, 2), np.inf, float), *counts)


@jit_on_device()
def _add_runs(start_sampler: StartSampler, runs: _BestRuns, rows: Any, positions: Any, x: Any, value: Any) -> _BestRuns:
    """Return `runs` with the end points `x` and their `value`, of which each of the groups `rows` has equally many.

    `positions` has each group's index in `rows`, or -1.
    """
    xp, old = get_namespace(runs.x), jax.tree.map(lambda array: array[rows], runs)
    value = xp.where(xp.isfinite(value), value, np.inf).reshape(len(rows), -1)
    x = xp.concatenate([old.x, x.reshape(*value.shape, -1)], axis=1)
    values, indices = xp.concatenate([old.value, value], axis=1), xp.arange(len(rows))
    best = values.argmin(1)
    best_x, is_hit = x[indices, best][:, None], values < values[indices, best][:, None] + LOGLIK_TOLERANCE
    bounds = start_sampler.get_bounds(rows)
    is_distinct = ~is_hit | (xp.abs(x - best_x) > compute_merge_tolerance(best_x, *bounds)).any(2)
    other_values = xp.where(is_distinct, values, np.inf)
    other = other_values.argmin(1)
    new = _BestRuns(
        xp.concatenate([best_x, x[indices, other][:, None]], axis=1),
        xp.stack([values[indices, best], other_values[indices, other]], axis=1),
        old.hit_counts * is_hit[:, 0] + is_hit[:, 2:].sum(1, dtype=np.int32),
        old.start_counts + value.shape[1],
    )
    return _replace_rows(runs, positions, new)


@jit_on_device()
def _replace_rows[Tree](tree: Tree, positions: Any, new_rows: Tree) -> Tree:
    """Return `tree` with the rows of `new_rows` at `positions`, where those are not -1. It may modify `tree`."""
    if isinstance(positions, np.ndarray):
        set_rows(tree, positions >= 0, new_rows)
        return tree
    return jax.tree.map(lambda new, old: jnp.where(positions >= 0, new[positions].T, old.T).T, new_rows, tree)


@jit_on_device()
def _select_starts(start_sampler: StartSampler, starts: Any, rows: Any) -> Any:
    return start_sampler.move_inside_bounds(rows, starts[rows, None])[:, 0]


@jit_on_device()
def _get_best_points(runs: _BestRuns) -> Any:
    return runs.x[:, 0]


@jit_on_device()
def _get_other_points(runs: _BestRuns, best: RegularPoint) -> Any:
    """Return each group's second end point, or if it has none its `best`, from which a run takes one evaluation."""
    xp = get_namespace(runs.x)
    return xp.where(xp.isfinite(runs.value[:, 1:]), runs.x[:, 1], best.x)


@jit_on_device()
def _apply_guards(
    best: RegularPoint, other: RegularPoint, runs: _BestRuns, lengths: Any, hit_count: int, limits: FeatureRange
) -> RegularPoint:
    """Return `best`, no longer regular where the group needs the full search. `other` is from its second end point."""
    xp = get_namespace(best.x)
    is_distinct = (xp.abs(other.x - best.x) > MERGE_FRACTION * xp.nan_to_num(best.standard_errors)).any(1)
    is_plausible = ~other.is_at_bound.any(1) | limits.contains(compute_features(other, lengths))
    is_competitive = (other.is_regular & is_plausible) | (other.value < best.value + SECONDARY_OPTIMUM_GAP)
    is_typical = limits.contains(compute_features(best, lengths))
    is_confirmed = (runs.hit_counts >= hit_count) & ~(is_distinct & is_competitive)
    return best._replace(is_regular=best.is_regular & is_typical & is_confirmed)
