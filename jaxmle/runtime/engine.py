"""Run jobs on a back end, with the fastest mode of differentiation that works for each instance.

Each instance has a *fallback level*, which starts at zero and increases when a mode fails to compile or gives a NaN
derivative. For a first-order solver, the level is an index into the modes. For Newton's method, each mode but the last
has two levels: one with the exact Hessian, and one with finite differences of the gradient.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import optax

from jaxmle.backends import Jobs, SelectedBackend, WorkerPool, logger, native, report_fallback, xla
from jaxmle.backends.devices import select_devices
from jaxmle.cache import Cache
from jaxmle.data.rows import get_rows
from jaxmle.errors import MISSING_DERIVATIVE_ERRORS, ModelError
from jaxmle.optimizers import Annealing
from jaxmle.optimizers.continuation import ProfileSolver, ProfileTarget
from jaxmle.optimizers.large_solvers import LBFGSSolver, Minibatches, MinibatchSolver
from jaxmle.optimizers.optax_solver import OptaxSolver
from jaxmle.optimizers.optimality import Optimality
from jaxmle.optimizers.protocol import RunResult, Solver, StoppingCriteria
from jaxmle.optimizers.solvers import (
    AnnealingSolver,
    BFGSSolver,
    Evaluator,
    NewtonSolver,
    RegularNewtonSolver,
    RegularPoint,
)
from jaxmle.runtime.batch import Batch, estimate_run_seconds
from jaxmle.runtime.minibatches import get_minibatch_objective
from jaxmle.runtime.objective import FORWARD_FIRST, rank_differentiation_modes
from jaxmle.runtime.row_blocks import get_blocked_objective

#: The last fallback level of a solver, by the order of its derivatives.
MAX_LEVELS = {1: 2, 2: 4}
#: In log-likelihood units. A point with a NaN derivative causes a fallback only if it is better by this much than every
#: point with finite derivatives, so that rounding error does not cause one.
FALLBACK_TOLERANCE = 1e-6
#: The most parameters for which a Hessian is ever built. It then takes 72 MB, and its analysis some 20 times that.
MAX_HESSIAN_COORDINATES = 3000


def require_dense_size(parameter_count: int) -> None:
    """Raise `ModelError` if a matrix with `parameter_count` rows and columns is too large to work with."""
    if parameter_count > MAX_HESSIAN_COORDINATES:
        raise ModelError(
            f"This needs a dense covariance matrix or Hessian, but the model has {parameter_count:,} parameters, and "
            f"the limit is {MAX_HESSIAN_COORDINATES:,}. Fix some with `model.fix` and fit the others, or assess the "
            "model on held-out rows with `score`."
        )


def select_batch_devices(batches: Sequence[Batch], start_count: float) -> list[Any]:
    """Return the devices for `start_count` starts in each instance."""
    seconds_per_start = sum(
        estimate_run_seconds(batch.likelihood, batch.layout, max(batch.group_count, len(batch.instance_ids)))
        for batch in batches
    )
    return select_devices(start_count * seconds_per_start)


def select_backend(batch: Batch, device: Any, optimizer: Any = None, order: int = 1) -> SelectedBackend:
    """Return "native" or "xla". The reason for a fallback is logged once, or raised if "native" was required."""
    if batch.backend == "xla":
        return "xla"
    fallback_reason = (
        "an Optax `optimizer`"
        if not isinstance(optimizer, Annealing | None)
        else "a network or a large model"
        if batch.layout.is_limited_memory or batch.layout.packed_names
        else native.find_fallback_reason(batch.objective, order, batch.make_jobs(), device)
    )
    if fallback_reason:
        report_fallback(batch.objective, batch.backend, fallback_reason)
    return "xla" if fallback_reason else "native"


def supports_single_precision(batch: Batch) -> bool:
    """Return whether the native back end can compile the gradient of `batch` in float32."""
    return not native.find_fallback_reason(batch.objective, 1, batch.make_jobs(), select_devices()[0], is_single=True)


class FallbackState(NamedTuple):
    """Each instance's fallback level for one order of derivatives. Another engine can continue from it."""

    level: np.ndarray
    best_value: np.ndarray  # the lowest objective value so far at which the derivatives were finite

    @classmethod
    def create_initial(cls, instance_count: int) -> FallbackState:
        return cls(np.zeros(instance_count, int), np.full(instance_count, np.inf))


class Engine:
    """Runs solvers on the instances of some batches. Use it in a `with` block, so that leaving it stops the work.

    Every method that runs jobs takes `instance_ids`, with shape (job_count,) and in ascending order, and `starts`, with
    shape (job_count, parameter_count). It returns a `RunResult` with a row for each job.

    Args:
        batches: The instances.
        start_count: About how many jobs each instance will have at once.
        optimizer: An Optax optimizer to search with in place of projected BFGS.
        pool: Threads to share with other engines. By default, the engine creates a pool.

    Attributes:
        table_caches: For each batch, its data in the form that native kernels read, which is built once.
    """

    def __init__(
        self,
        batches: Sequence[Batch],
        start_count: int,
        optimizer: optax.GradientTransformation | None = None,
        pool: WorkerPool | None = None,
    ) -> None:
        self.batches, self.start_count, self.optimizer = batches, start_count, optimizer
        self.layout = batches[0].layout
        self.pool = pool or WorkerPool(select_batch_devices(batches, start_count))
        self.table_caches = [Cache() for _ in batches]
        self._instance_count = 1 + max(int(batch.instance_ids[-1]) for batch in batches)

    # An engine that only calls `launch_jobs` builds none of these arrays.

    @cached_property
    def fallback_state(self) -> FallbackState:
        """The fallback levels for first-order solvers."""
        return FallbackState.create_initial(self._instance_count)

    @cached_property
    def _newton_fallback_state(self) -> FallbackState:
        return FallbackState.create_initial(self._instance_count)

    @cached_property
    def _batch_indices(self) -> np.ndarray:
        return self._scatter_by_instance(range(len(self.batches)))

    @cached_property
    def _indices_in_batch(self) -> np.ndarray:
        return self._scatter_by_instance([np.arange(len(batch.instance_ids)) for batch in self.batches])

    def _scatter_by_instance(self, batch_values: Sequence[Any]) -> np.ndarray:
        values = np.zeros(self._instance_count, int)
        for batch, value in zip(self.batches, batch_values, strict=True):
            values[batch.instance_ids] = value
        return values

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.pool.__exit__()

    def run_search(self, instance_ids: np.ndarray, starts: np.ndarray, criteria: StoppingCriteria) -> RunResult:
        """Run the engine's `optimizer`, or BFGS if it has none, and count the jobs in the progress bar."""
        if isinstance(self.optimizer, Minibatches):
            return self._run_minibatches(self.optimizer, instance_ids, starts, criteria)
        solver: Solver
        if isinstance(self.optimizer, Annealing):
            solver = AnnealingSolver(self._get_log_scale_flags(), self.optimizer.schedule)
        elif self.layout.is_limited_memory:
            flags, indices = self._get_bounded_variables()
            solver = OptaxSolver(flags, self.optimizer, indices) if self.optimizer else LBFGSSolver(flags, indices)
        elif self.optimizer is not None:
            solver = OptaxSolver(self._get_log_scale_flags(), self.optimizer)
        else:
            solver = BFGSSolver(self._get_log_scale_flags())
        return self._run_with_retries(solver, instance_ids, starts, criteria, shows_progress=True)

    def _run_minibatches(
        self, minibatches: Minibatches, instance_ids: np.ndarray, starts: np.ndarray, criteria: StoppingCriteria
    ) -> RunResult:
        """Run an optimizer on minibatches, and return the value and the gradient of all the rows where it ends."""
        flags, indices = self._get_bounded_variables()
        solver = MinibatchSolver(flags, minibatches.optimizer, indices)
        seeds = np.full(self._instance_count, minibatches.seed, np.uint64)
        ends = self._run_with_retries(solver, instance_ids, starts, criteria, seeds, shows_progress=True)
        return self.evaluate_points(instance_ids, ends.x)._replace(reached_max_steps=ends.reached_max_steps)

    def run_lbfgs(self, instance_ids: np.ndarray, starts: np.ndarray, criteria: StoppingCriteria) -> RunResult:
        return self._run_with_retries(LBFGSSolver(*self._get_bounded_variables()), instance_ids, starts, criteria)

    def run_bfgs(self, instance_ids: np.ndarray, starts: np.ndarray, criteria: StoppingCriteria) -> RunResult:
        return self._run_with_retries(BFGSSolver(self._get_log_scale_flags()), instance_ids, starts, criteria)

    def run_newton(self, instance_ids: np.ndarray, starts: np.ndarray, max_steps: Any) -> RunResult:
        return self._run_with_retries(NewtonSolver(), instance_ids, starts, StoppingCriteria(max_steps))

    def run_continuation(
        self, instance_ids: np.ndarray, starts: np.ndarray, criteria: StoppingCriteria, target: ProfileTarget
    ) -> RunResult:
        """Trace profiles to their endpoints. The arrays of `target` have instances as their first axis."""
        return self._run_with_retries(
            ProfileSolver(self._get_log_scale_flags()), instance_ids, starts, criteria, target
        )

    def evaluate_points(self, instance_ids: np.ndarray, points: np.ndarray, hessian: bool = False) -> RunResult:
        """Return the value, the gradient and optionally the Hessian at `points`, even where they are not finite."""
        return self._run_jobs(NewtonSolver() if hessian else Evaluator(), instance_ids, points, StoppingCriteria(0))

    def run_regular_newton(self, instance_ids: np.ndarray, starts: np.ndarray, max_steps: int) -> RegularPoint:
        return self._run_jobs(RegularNewtonSolver(), instance_ids, starts, StoppingCriteria(max_steps))

    def derive_engine(self, instance_ids: np.ndarray, lower: np.ndarray, upper: np.ndarray, **args: Any) -> Engine:
        """Return an engine on the same threads, with a new instance for each of `instance_ids`, numbered in order.

        The new instances have the bounds `lower` and `upper`, and `args` replaces fields of their `ObjectiveArgs`.
        """
        batches, table_caches = [], []
        for batch_index, batch in enumerate(self.batches):
            if (new_ids := np.flatnonzero(self._batch_indices[instance_ids] == batch_index)).size:
                indices = self._indices_in_batch[instance_ids[new_ids]]
                is_native = select_backend(batch, self.pool.devices[0]) == "native"
                new_batch = replace(
                    batch,
                    instance_ids=new_ids,
                    data_indices=batch.data_indices[indices],
                    lower=lower[new_ids],
                    upper=upper[new_ids],
                    args=get_rows(batch.args, indices)._replace(**get_rows(args, new_ids)),
                    backend="auto" if is_native else "xla",
                )
                batches.append(new_batch)
                table_caches.append(self.table_caches[batch_index])
        engine = Engine(batches, self.start_count, pool=self.pool)
        engine.table_caches = table_caches
        engine.fallback_state.level[:] = self.fallback_state.level[instance_ids]
        return engine

    def derive_settled_engine(self, instance_ids: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> Engine:
        """Like `derive_engine`, but each instance keeps its fallback levels, even where a derivative is NaN."""
        engine = self.derive_engine(instance_ids, lower, upper)
        engine._newton_fallback_state.level[:] = self._newton_fallback_state.level[instance_ids]
        engine.fallback_state.best_value[:] = engine._newton_fallback_state.best_value[:] = -np.inf
        return engine

    def has_exact_hessian(self, instance_ids: np.ndarray) -> np.ndarray:
        """Return whether each instance's Hessian comes from automatic differentiation, and not finite differences."""
        return _is_exact_level(self._newton_fallback_state.level[instance_ids])

    def _get_log_scale_flags(self) -> tuple[bool, ...]:
        """Return whether each parameter is searched on a log scale. A population's subjects are on a link scale."""
        return tuple((self.layout.is_log_scale & (self.batches[0].args.population is None)).tolist())

    def _get_bounded_variables(self) -> tuple[tuple[bool, ...], tuple[int, ...]]:
        """Return whether each parameter that has a bound is searched on a log scale, and its index."""
        indices = self.layout.find_bounded_indices()
        return tuple(self.layout.is_log_scale[indices].tolist()), tuple(indices.tolist())

    def _get_fallback_state(self, solver: Solver) -> FallbackState:
        return self._newton_fallback_state if solver.order == 2 else self.fallback_state

    def _run_with_retries(
        self,
        solver: Solver,
        instance_ids: np.ndarray,
        starts: np.ndarray,
        criteria: StoppingCriteria,
        target: Any = None,
        shows_progress: bool = False,
    ) -> RunResult:
        """Run jobs, and run them again at the next level for instances whose best point has a NaN derivative."""
        results = self._run_jobs(solver, instance_ids, starts, criteria, target, shows_progress)
        levels, best_values = self._get_fallback_state(solver)
        while True:
            has_finite_derivatives = np.isfinite(results.gradient).all(1)
            if solver.order == 2:
                # At a singularity the Hessian overflows in every mode, so a fallback would only lose the gradient.
                has_finite_derivatives &= np.isfinite(results.hessian).all((1, 2)) | results.optimality.is_singular
            values = np.where(np.isfinite(results.value), results.value, np.inf)
            np.minimum.at(best_values, instance_ids[has_finite_derivatives], values[has_finite_derivatives])
            can_fall_back = levels[instance_ids] < MAX_LEVELS[solver.order]
            is_failed = (values < best_values[instance_ids] - FALLBACK_TOLERANCE) & can_fall_back
            if not is_failed.any():
                return results
            failed_ids = np.unique(instance_ids[is_failed])
            logger.info(
                "Trying another mode of differentiation for %d groups, because of a NaN derivative.", len(failed_ids)
            )
            levels[failed_ids] += 1
            is_retried = np.isin(instance_ids, failed_ids)
            retry_results = self._run_jobs(solver, instance_ids[is_retried], starts[is_retried], criteria, target)
            results.set_rows(is_retried, retry_results)

    def _run_jobs(
        self,
        solver: Solver,
        instance_ids: np.ndarray,
        starts: np.ndarray,
        criteria: StoppingCriteria,
        target: Any = None,
        shows_progress: bool = False,
    ) -> Any:
        """Partition the jobs by batch and fallback level, run each partition, and return the results in job order."""
        if not len(instance_ids):
            return make_empty_result(starts, solver.order)
        levels = self._get_fallback_state(solver).level
        # A mode that failed for the gradient would fail for the Hessian too.
        first_order_levels = self.fallback_state.level[instance_ids]
        levels[instance_ids] = np.maximum(levels[instance_ids], solver.order * first_order_levels)
        keys = self._batch_indices[instance_ids] * (MAX_LEVELS[2] + 1) + levels[instance_ids]
        if (keys == keys[0]).all():
            return self._run_partition(solver, instance_ids, starts, criteria, target, shows_progress)
        job_order = np.argsort(keys, kind="stable")
        results = [
            self._run_partition(
                solver, instance_ids[job_indices], starts[job_indices], criteria, target, shows_progress
            )
            for job_indices in np.split(job_order, np.flatnonzero(np.diff(keys[job_order])) + 1)
        ]
        return get_rows(jax.tree.map(lambda *arrays: np.concatenate(arrays), *results), np.argsort(job_order))

    def _run_partition(
        self,
        solver: Solver,
        instance_ids: np.ndarray,
        starts: np.ndarray,
        criteria: StoppingCriteria,
        target: Any,
        shows_progress: bool,
    ) -> Any:
        """Run jobs that share a batch and a fallback level."""
        batch_index, levels = self._batch_indices[instance_ids[0]], self._get_fallback_state(solver).level
        batch = self.batches[batch_index]
        jobs = batch.make_jobs(
            starts, self._indices_in_batch[instance_ids], criteria, get_rows(target, batch.instance_ids)
        )._replace(table_cache=self.table_caches[batch_index])
        first_level = levels[instance_ids[0]]
        results, level = self.launch_jobs(solver, batch, jobs, first_level, shows_progress)
        if level != first_level:
            levels[instance_ids] = level
        return results

    def launch_jobs(
        self, solver: Solver, batch: Batch, jobs: Jobs, first_level: int = 0, shows_progress: bool = False
    ) -> tuple[Any, int]:
        """Return the results of `jobs` at the first fallback level whose kernel compiles, and that level.

        If the arrays of `jobs` are on a GPU, the results of a native kernel stay there.
        """
        optimizer = solver.optimizer if isinstance(solver, OptaxSolver) else None
        if solver.order == 2 or isinstance(solver, BFGSSolver | ProfileSolver):
            require_dense_size(jobs.starts.shape[1])
        modes = rank_differentiation_modes(jobs.starts.shape[1], batch.likelihood.has_loops)
        if select_backend(batch, self.pool.devices[0], optimizer, solver.order) == "native":
            if first_level:
                modes = FORWARD_FIRST  # the native back end, which is level 0, uses forward mode
            elif results := native.run_jobs(solver, batch.objective, jobs, self.pool, shows_progress):
                return results, 0
        if isinstance(solver, MinibatchSolver) and isinstance(self.optimizer, Minibatches):
            objective = get_minibatch_objective(batch, self.optimizer.batch_size)
        else:
            objective = get_blocked_objective(batch) if self.pool.is_cpu else batch.objective
        jobs = jax.device_get(jobs) if jobs.is_on_device else jobs
        for level in range(first_level, MAX_LEVELS[solver.order] + 1):
            method = xla.Differentiation(modes[level // solver.order], solver.order == 1 or _is_exact_level(level))
            solver = replace(solver, is_exact=method.is_exact) if isinstance(solver, NewtonSolver) else solver
            try:
                kernel = xla.get_kernel(
                    solver, objective, method, jobs, batch.group_count, self.start_count, self.pool.is_cpu
                )
            except MISSING_DERIVATIVE_ERRORS as error:
                logger.info("Trying another mode of differentiation, because %s raised %r.", method, cause := error)
            else:
                return kernel.run_jobs(jobs, self.pool, shows_progress), level
        raise ModelError(f"The likelihood and the optimizer do not compile together: {cause}") from cause


def _is_exact_level(level: Any) -> Any:
    """Return whether Newton's method uses the exact Hessian at `level`, and not finite differences of the gradient."""
    return (level % 2 == 0) & (level < MAX_LEVELS[2])


def make_empty_result(starts: np.ndarray, order: int) -> RunResult:
    """Return the result of zero jobs, given `starts` with shape (0, parameter_count)."""
    values, flags, matrices = starts[:, 0], starts > 0, starts[:, :, None] * starts[:, None]
    optimality = Optimality(starts, starts, flags, flags, flags[:, 0], flags[:, 0], matrices)
    return RunResult(starts, values, starts, flags[:, 0], *((matrices, optimality) if order == 2 else ()))
