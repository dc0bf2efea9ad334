"""The search of a costly problem that is proved concave: one start, and usually one Hessian.

A stationary point is then the global maximum. So it needs no second start, and no test for a maximum that is rounding
error, which only a comparison of values could select.
"""

from dataclasses import replace

import numpy as np

from jaxmle.backends.xla import align_array
from jaxmle.data.rows import set_rows
from jaxmle.estimation.candidates import Candidates
from jaxmle.estimation.multistart import allocate_estimates
from jaxmle.estimation.optimality import OptimalityCheck
from jaxmle.estimation.refinement import Estimates
from jaxmle.estimation.standard_errors import compute_uncertainty
from jaxmle.optimizers.protocol import StoppingCriteria
from jaxmle.problem.start_sampling import StartSampler
from jaxmle.runtime import Engine
from jaxmle.runtime.dispatch import Dispatcher
from jaxmle.specification.bounds import is_extremely_near_bound
from jaxmle.status import STATUS_DTYPE, Status

#: In log-likelihood units. L-BFGS then ends within about 1e-5 standard errors of the maximum.
MIN_CHANGE = 1e-10
#: Its step limit. An ill-conditioned problem needs more, and Newton's method is then faster.
MAX_LBFGS_STEPS = 60
#: The limit on those Newton steps, whose trust region may first have to grow.
MAX_NEWTON_STEPS = 20
#: In log-likelihood units. A Newton step that predicts less is within the rounding error of the value, and changes the
#: Hessian by about a millionth, so it is taken without evaluating either again.
MAX_UNEVALUATED_DECREASE = 1e-9


def run_concave_search(dispatcher: Dispatcher) -> Estimates | None:
    """Return the estimates of the problem's valid groups, or None unless each is a regular maximum."""
    problem = dispatcher.problem
    group_ids = problem.valid_groups
    estimates = allocate_estimates(Estimates.create_empty(problem.layout), len(group_ids))
    for shard_ids, shard_estimates in dispatcher.map_shards(
        maximize_shard, group_ids, lambda _: (), problem.layout.coordinate_count
    ):
        set_rows(estimates, np.searchsorted(group_ids, shard_ids), shard_estimates)
    return estimates if (estimates.status == Status.CONVERGED).all() else None


def maximize_shard(engine: Engine, start_sampler: StartSampler) -> Estimates:
    """Return each group's estimate from its first start. Its status is "stalled" unless it is a regular maximum."""
    ids, lower, upper = np.arange(len(start_sampler.lower)), start_sampler.lower, start_sampler.upper
    if engine.pool.is_cpu:  # so that the data are copied once, and not for each solver
        engine.batches = [
            replace(batch, data=tuple(align_array(array, engine.pool) for array in batch.data))
            for batch in engine.batches
        ]
    starts = start_sampler.sample_random_starts(ids, np.zeros(1, int))[:, 0]
    ends = engine.run_lbfgs(ids, starts, StoppingCriteria(MAX_LBFGS_STEPS, MIN_CHANGE))
    results = engine.run_newton(ids, ends.x, 0)
    step = -np.matvec(results.optimality.inverse_hessian, results.gradient)
    is_finished = results.optimality.is_strict & (-np.vecdot(step, results.gradient) / 2 < MAX_UNEVALUATED_DECREASE)
    results.x[is_finished] = np.clip(results.x + step, lower, upper)[is_finished]
    if (rows := ids[~is_finished]).size:
        results.set_rows(rows, engine.run_newton(rows, results.x[rows], MAX_NEWTON_STEPS))

    check = OptimalityCheck(results, lower, upper, engine.has_exact_hessian(ids))
    is_near_bound = check.is_at_bound | is_extremely_near_bound(results.x, lower, upper)
    is_regular, is_false = check.is_strict & ~is_near_bound.any(1), np.zeros(lower.shape, bool)
    hit_counts = np.ones((len(ids), 1), int)
    return Estimates(
        Candidates(results.x[:, None], results.value[:, None], hit_counts, hit_counts == 0),
        np.where(is_regular, Status.CONVERGED, Status.STALLED).astype(STATUS_DTYPE),
        compute_uncertainty(engine.layout, check, is_regular, is_false, is_false),
        hit_counts[:, 0],
    )
