"""Run a round of random starts on an accelerator, and reduce each group's end points to its best few there."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.backends.devices import MIN_PADDED_LENGTH, jit_on_device
from jaxmle.estimation.candidates import LOGLIK_TOLERANCE, compute_merge_tolerance
from jaxmle.estimation.short_search import sample_jobs
from jaxmle.optimizers.protocol import RunResult, StoppingCriteria
from jaxmle.optimizers.solvers import BFGSSolver
from jaxmle.problem.start_sampling import StartSampler
from jaxmle.runtime import Engine
from jaxmle.runtime.resident_shard import ResidentShard, can_stay_on_device

#: A round with fewer jobs takes the host less time than the compilation of a reduction.
MIN_JOB_COUNT = 2**16
#: The end points that a group keeps for each of its candidates, as the host merges some more of them.
POINTS_PER_SLOT = 2


class EndPoints(NamedTuple):
    """The end points of a round, in which every group has equally many. A group's first is from its first start."""

    results: RunResult  # by group and then by point, on one axis
    run_counts: Any  # the number of runs that ended at each point, by groups and points
    feasible_counts: Any  # by group, the number of runs with a finite value
    has_infinite_loglik: Any  # by group

    @classmethod
    def from_results(cls, results: RunResult, group_count: int) -> EndPoints:
        """Return all of `results`, with no reduction."""
        values = results.value.reshape(group_count, -1)
        return cls(results, np.ones(values.shape, int), np.isfinite(values).sum(1), np.isneginf(values).any(1))


def run_reduced_round(
    engine: Engine, start_sampler: StartSampler, start_indices: range, criteria: StoppingCriteria, slot_count: int
) -> EndPoints | None:
    """Return enough end points to choose `slot_count` candidates from, or None if the host must run the round."""
    group_count, start_count, point_count = len(start_sampler.lower), len(start_indices), POINTS_PER_SLOT * slot_count
    is_worthwhile = start_count > point_count and group_count * start_count >= MIN_JOB_COUNT
    if not (is_worthwhile and can_stay_on_device(engine)) or engine.fallback_state.level.any():
        return None
    shard = ResidentShard(engine, start_sampler, min_length=MIN_PADDED_LENGTH // start_count)
    rows = shard.upload_rows(np.arange(group_count))
    jobs = sample_jobs(shard.start_sampler, rows, np.array(start_indices))
    solver = BFGSSolver(tuple(start_sampler.layout.is_log_scale.tolist()))
    results = shard.run_jobs(solver, *jobs, criteria, group_count * start_count)
    results, *counts = shard.download_rows(_reduce_groups(results, shard.start_sampler, point_count=point_count))
    if not np.isfinite(results.gradient[np.isfinite(results.value)]).all():
        return None  # the host tries other modes of differentiation
    engine.pool.count_jobs(group_count * start_count)
    return EndPoints(jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]).copy(), results), *counts)


@jit_on_device("point_count")
def _reduce_groups(results: RunResult, start_sampler: StartSampler, point_count: int) -> EndPoints:
    results = jax.tree.map(lambda array: array.reshape(len(start_sampler.lower), -1, *array.shape[1:]), results)
    reduce_group = functools.partial(_reduce_runs, point_count=point_count)
    return jax.vmap(reduce_group)(results, start_sampler.lower, start_sampler.upper)


def _reduce_runs(results: RunResult, lower: Array, upper: Array, point_count: int) -> EndPoints:
    """Return one group's first end point, which counts no run, and then `point_count` that stand for all of them.

    The values are divided into bins of `LOGLIK_TOLERANCE`. A bin's best point stands for those near it, and its best
    other point for the rest. The best point comes first, then those that several runs reached, and then the others.
    """
    is_feasible = jnp.isfinite(results.value)
    order = jnp.argsort(jnp.where(is_feasible, results.value, jnp.inf))
    x, value, is_counted, indices = results.x[order], results.value[order], is_feasible[order], jnp.arange(len(order))
    bins = jnp.floor((value - value[0]) / LOGLIK_TOLERANCE)
    bin_starts = jax.lax.cummax(jnp.where(bins != jnp.roll(bins, 1), indices, 0))
    is_far = (jnp.abs(x - x[bin_starts]) > compute_merge_tolerance(x, lower, upper)).any(1)
    first_far = jnp.full_like(indices, len(order)).at[bin_starts].min(jnp.where(is_far, indices, len(order)))
    run_counts = jnp.zeros_like(indices).at[jnp.where(is_far, first_far[bin_starts], bin_starts)].add(is_counted)
    ranks = jnp.where(run_counts == 0, 2, (run_counts == 1) & (bins > 0))
    kept = jnp.argsort(ranks, stable=True)[:point_count]
    results = jax.tree.map(lambda array: array[jnp.append(0, order[kept])], results)
    results = results._replace(value=jnp.where(jnp.append(True, run_counts[kept] > 0), results.value, jnp.inf))
    return EndPoints(results, jnp.append(0, run_counts[kept]), is_feasible.sum(), jnp.isneginf(value).any())
