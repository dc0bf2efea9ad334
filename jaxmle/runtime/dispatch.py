"""Partition groups into shards, and run a task on each: in this process, on an executor, or from a checkpoint."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from typing import Any, Self, get_type_hints

import numpy as np
import optax
from tqdm import tqdm

from jaxmle.backends import SelectedBackend
from jaxmle.backends.worker_pool import POLL_INTERVAL, WorkerPool
from jaxmle.problem import Problem
from jaxmle.problem.start_sampling import StartSampler
from jaxmle.runtime.batch import estimate_problem_seconds, make_batches
from jaxmle.runtime.checkpoint import Checkpoint
from jaxmle.runtime.engine import Engine, select_backend, select_batch_devices
from jaxmle.runtime.shards import Shard, TraceSpec, run_packed_shard, slice_batches

#: The maximum of jobs times parameters in one shard, which bounds the memory of a search. An accelerator needs more to
#: be fully occupied.
MAX_CPU_SHARD_SIZE, MAX_ACCELERATOR_SHARD_SIZE = 2**17, 2**22
#: Several threads prepare shards for an accelerator and store their results, so that transfers overlap with kernels.
SHARDS_PER_ACCELERATOR = 6
#: A shard for an executor or a checkpoint is about this many seconds of work, so that a failure loses little.
TARGET_SHARD_SECONDS = 2
#: Such a shard has at least this many jobs, to fill the lanes.
MIN_SHARD_JOB_COUNT = 512
#: The maximum number of array elements in such a shard's data and candidates. Dask warns of tasks over 10 MB.
MAX_PAYLOAD_SIZE = 2**19
#: The number of candidates that each group is assumed to add to that payload.
PAYLOAD_CANDIDATE_COUNT = 10
#: The maximum number of shards that an executor holds at once, which bounds the memory of their payloads.
MAX_PENDING_SHARDS = 1024


class Dispatcher:
    """Runs tasks for a problem's groups. Use it in a `with` block, so that leaving it stops the work.

    A task's result for one group never depends on the others in its shard, so shards can be of any size.

    Args:
        problem: The model and its groups.
        start_count: About how many jobs each group will have at once.
        optimizer: An Optax optimizer to search with in place of projected BFGS.
        progress_bar: Counts finished runs.
        executor: Runs the shards in place of this process's own threads.
        checkpoint: Stores the result of each shard.
        is_job_wide: Whether the same tasks run on all the groups of the input, of which `problem` may have a chunk.
            The devices are then chosen for all of them.
    """

    def __init__(
        self,
        problem: Problem,
        start_count: int,
        optimizer: optax.GradientTransformation | None,
        progress_bar: tqdm,
        executor: Executor | None = None,
        checkpoint: Checkpoint | None = None,
        is_job_wide: bool = False,
    ) -> None:
        self.problem, self.start_count, self.optimizer = problem, start_count, optimizer
        self.progress_bar, self.executor, self.checkpoint = progress_bar, executor, checkpoint
        self.batches = make_batches(problem, np.arange(len(problem.groups)))
        self.trace_spec = None if executor is None else TraceSpec.from_problem(problem, self.batches, optimizer)
        scale = len(problem.groups.root) / len(problem.groups) if is_job_wide else 1
        self.pool = WorkerPool(select_batch_devices(self.batches, scale * start_count), bar=progress_bar)
        self._max_running_count = self.pool.thread_count * (1 if self.pool.is_cpu else SHARDS_PER_ACCELERATOR)
        self._host_threads = ThreadPoolExecutor(self._max_running_count + 1, thread_name_prefix="jaxmle-shard")
        self._pending_shards: dict[Future[Any], tuple[str, np.ndarray]] = {}  # each one's name and groups
        self.get_backend()  # so that a back end that does not apply is rejected before any work

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for future in self._pending_shards:
            future.cancel()
        self.pool.__exit__()
        self._host_threads.shutdown(wait=False)

    def get_backend(self) -> SelectedBackend:
        """Return "native" if it runs the search of every batch, and otherwise "xla"."""
        backends = {select_backend(batch, self.pool.devices[0], self.optimizer) for batch in self.batches}
        return "native" if backends == {"native"} else "xla"

    def map_shards[Result](
        self,
        task: Callable[..., Result],
        group_ids: np.ndarray,
        get_task_args: Callable[[np.ndarray], tuple[Any, ...]],
        cost_per_group: int,
        starts_per_group: int = 0,
    ) -> Iterator[tuple[np.ndarray, Result]]:
        """Run `task` on each shard of `group_ids`, and yield the shard's group ids and its result as it finishes.

        Args:
            task: Called as `task(engine, start_sampler, *args)`. Its return annotation must be a named tuple of arrays,
                which is the type that a checkpoint restores.
            group_ids: The groups to process, in ascending order.
            get_task_args: Returns `args`, given the group ids of a shard.
            cost_per_group: The time and memory that one group takes, as an equivalent number of jobs.
            starts_per_group: How much one group adds to the progress bar.
        """
        task_number = self.checkpoint.begin_task() if self.checkpoint else 0
        self.progress_bar.total = (self.progress_bar.total or 0) + starts_per_group * len(group_ids)
        shards = self._split_groups(group_ids, cost_per_group)
        # For a single local shard, a thread would only add latency.
        runs_inline = len(shards) == 1 and self.executor is None and self.checkpoint is None
        max_pending_count = self._max_running_count if self.executor is None else MAX_PENDING_SHARDS
        for shard_index, shard_group_ids in enumerate(shards):
            shard_name = f"{task_number}-{shard_index}"
            if self.checkpoint and (result := self.checkpoint.load_result(shard_name, get_type_hints(task)["return"])):
                self.pool.count_jobs(starts_per_group * len(shard_group_ids))
                yield shard_group_ids, result
                continue
            shard, args = self._make_shard(shard_group_ids), get_task_args(shard_group_ids)
            if runs_inline:
                yield shard_group_ids, shard.run_task(self.pool, task, *args)
                continue
            self._pending_shards[self._submit_shard(shard, task, *args)] = shard_name, shard_group_ids
            yield from self._collect_results(starts_per_group, must_wait=len(self._pending_shards) > max_pending_count)
        while self._pending_shards:
            yield from self._collect_results(starts_per_group, must_wait=True)

    def run_shards[Result](
        self,
        task: Callable[..., Result],
        group_ids: np.ndarray,
        get_task_args: Callable[[np.ndarray], tuple[Any, ...]],
        store_result: Callable[[np.ndarray, Result], None],
        cost_per_group: int,
        starts_per_group: int,
    ) -> None:
        """Call `store_result` with each pair that `map_shards` would yield, on the shard's own thread if it has one.

        `task` must not count its runs in the progress bar.
        """

        def run_and_store(engine: Engine, start_sampler: StartSampler, shard_ids: np.ndarray, *args: Any) -> None:
            store_result(shard_ids, task(engine, start_sampler, *args))

        is_local = self.executor is None and self.checkpoint is None
        self.progress_bar.total = (self.progress_bar.total or 0) + starts_per_group * len(group_ids)
        for shard_ids, result in (
            self.map_shards(run_and_store, group_ids, lambda ids: (ids, *get_task_args(ids)), cost_per_group)
            if is_local
            else self.map_shards(task, group_ids, get_task_args, cost_per_group)
        ):
            if result is not None:
                store_result(shard_ids, result)
            self.pool.count_jobs(starts_per_group * len(shard_ids))

    def _split_groups(self, group_ids: np.ndarray, cost_per_group: int) -> list[np.ndarray]:
        """Return the groups of each shard. For an accelerator their number is a power of two, but in the last."""
        max_count = self._compute_groups_per_shard(cost_per_group)
        if self.pool.is_cpu:
            return np.array_split(group_ids, -(-len(group_ids) // max_count)) if group_ids.size else []
        count = 1 << max_count.bit_length() - 1
        return [group_ids[start : start + count] for start in range(0, len(group_ids), count)]

    def _compute_groups_per_shard(self, cost_per_group: int) -> int:
        """Return the maximum number of groups in a shard.

        A checkpoint identifies a shard by its index, so with one the result must not depend on the cores or executor.
        """
        problem, parameter_count = self.problem, self.problem.layout.coordinate_count
        max_shard_size = MAX_CPU_SHARD_SIZE if self.pool.is_cpu else MAX_ACCELERATOR_SHARD_SIZE
        max_group_count = max_shard_size // parameter_count // cost_per_group
        if self.pool.is_cpu and (self.executor or self.checkpoint):
            job_count = max(
                int(TARGET_SHARD_SECONDS * len(problem.groups) / estimate_problem_seconds(problem)), MIN_SHARD_JOB_COUNT
            )
            # The batches and the start sampler can each hold the data. A candidate is a point and three scalars.
            data_size = 2 * max(batch.elements_per_group for batch in self.batches)
            payload_per_group = data_size + PAYLOAD_CANDIDATE_COUNT * (parameter_count + 3)
            max_group_count = min(max_group_count, job_count // cost_per_group, MAX_PAYLOAD_SIZE // payload_per_group)
        return max(max_group_count, 1)

    def _make_shard(self, group_ids: np.ndarray) -> Shard:
        start_sampler = self.problem.start_sampler.select_groups(group_ids)
        return Shard(slice_batches(self.batches, group_ids), start_sampler, self.start_count, self.optimizer)

    def _submit_shard(self, shard: Shard, task: Callable[..., Any], *args: Any) -> Future[Any]:
        if self.executor is None or self.trace_spec is None:
            return self._host_threads.submit(shard.run_task, self.pool, task, *args)
        return self.executor.submit(run_packed_shard, self.trace_spec, self.trace_spec.pack_shard(shard), task, *args)

    def _collect_results(self, starts_per_group: int, must_wait: bool) -> Iterator[tuple[np.ndarray, Any]]:
        """Checkpoint and yield each finished shard's group ids and result. With `must_wait`, wait for at least one."""
        # `wait` never returns a future that an executor cancelled as it shut down, so the futures are polled.
        while not (finished := [future for future in self._pending_shards if future.done()]) and must_wait:
            wait(self._pending_shards, POLL_INTERVAL, FIRST_COMPLETED)
        # Failures come last, so that every successful result is saved before one raises.
        for future in sorted(finished, key=lambda future: future.cancelled() or future.exception() is not None):
            (shard_name, group_ids), result = self._pending_shards.pop(future), future.result()
            if self.checkpoint:
                self.checkpoint.save_result(shard_name, result)
            if self.executor is not None:
                self.pool.count_jobs(starts_per_group * len(group_ids))
            yield group_ids, result
