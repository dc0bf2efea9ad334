"""Run jobs on long groups with rows in the lanes, so that even one job uses every lane and thread of a CPU.

The solver's kernel is the usual one. Its objective function is that of `block_loop`.
"""

import functools
from typing import Any

import jax
import numpy as np

from jaxmle.backends.jobs import Jobs, Objective
from jaxmle.backends.native import cpu
from jaxmle.backends.native.block_loop import (
    SLOT_FIELDS,
    SLOT_SIZE,
    TABLE_PREFIX_SIZE,
    SlotAddresses,
    SlotSizes,
    compile_block_loop,
)
from jaxmle.backends.native.block_tables import GatherSources, allocate_vectors, count_header_words, get_table_store
from jaxmle.backends.native.kernel import KernelArguments, SolverKernel, drop_unused_instances, pack_instances
from jaxmle.backends.worker_pool import WorkerPool
from jaxmle.compiler import FLOAT64, CompiledObjective
from jaxmle.compiler.row_sums import RowSums, split_row_sums
from jaxmle.optimizers.protocol import RunResult

#: Groups of at least this many rows use this layout. There, the cheapest likelihoods are about as fast in both.
MIN_ROW_COUNT = 4096
#: The maximum number of data words outside the loops over the rows, since each block has a copy of them.
MAX_HEADER_SIZE = 512
#: A launch of fewer jobs runs on the CPU in this layout, as each would have only one of a GPU's slow threads.
MIN_GPU_JOB_COUNT = 1024
#: In vector instructions. A thread is added for each 20 us of an evaluation, and for each 200 us of a launch.
MIN_EVALUATION_COST_PER_THREAD, MIN_LAUNCH_COST_PER_THREAD = 2**17, 2**20

_RUNNING_INDEX = SLOT_FIELDS.index("is_running")


def split_objective(objective: Objective, compiled: CompiledObjective) -> RowSums | None:
    """Return the parts of `compiled` if it uses this layout, which depends only on the program and its shapes."""
    lengths = [loop.length or 0 for loop in compiled.function.table.lengths]
    row_lengths = [length for length in lengths if length >= MIN_ROW_COUNT and length in objective.row_lengths]
    if not row_lengths or compiled.function.float_format is not FLOAT64:
        return None
    split = objective.cache.get_or_build((RowSums, compiled), lambda: split_row_sums(compiled, row_lengths))
    return split if split and count_header_words(split) <= MAX_HEADER_SIZE else None


def prefers_cpu(objective: Objective, compiled: CompiledObjective, jobs: Jobs) -> bool:
    """Return whether `jobs` are faster in this layout than on a GPU."""
    is_small_launch = len(jobs.starts) < MIN_GPU_JOB_COUNT and not jobs.is_on_device
    return is_small_launch and split_objective(objective, compiled) is not None


def run_jobs(
    kernel: SolverKernel,
    split: RowSums,
    jobs: Jobs,
    gather_sources: GatherSources,
    pool: WorkerPool,
    shows_progress: bool,
) -> RunResult:
    """Return each job's result. A thread runs jobs while any are unclaimed, and then sums blocks for the others."""
    with cpu.LLVM_LOCK:
        solver_code, block_loop = cpu.compile_solver(kernel), compile_block_loop()
        functions = [cpu.compile_function(function) for function in (split.sum_function, split.output_function)]
    cpu_pool = pool if pool.is_cpu else _create_cpu_pool(pool)
    group_ids = np.unique(jobs.group_ids[jobs.instance_ids])
    store = get_table_store(pool, jobs.data, group_ids)
    tables, table_rows = store.get_tables(split, gather_sources, cpu_pool), np.searchsorted(store.group_ids, group_ids)
    jobs, job_count = drop_unused_instances(jobs)[0], len(jobs.starts)
    starts, instance_ids = np.ascontiguousarray(jobs.starts, float), np.ascontiguousarray(jobs.instance_ids, np.int64)
    instances = np.ascontiguousarray(pack_instances(jobs))
    results, counter = np.empty((job_count, kernel.counts.result), np.int64), np.zeros(1, np.int64)

    block_count, block_table_size = tables.block_tables.shape[1:3]
    evaluation_cost = split.sum_function.cost / cpu.WIDTH
    launch_cost = job_count * (jobs.criteria.max_steps + 1) * (evaluation_cost + cpu.STEP_COST * kernel.counts.start)
    useful_thread_count = _count_useful_threads(job_count, block_count, evaluation_cost, launch_cost)
    thread_count = int(min(useful_thread_count, cpu_pool.thread_count))
    sizes = SlotSizes(
        block_count=block_count,
        block_table_size=block_table_size,
        point_size=kernel.counts.start + split.returns_hessian_row,
        input_size=kernel.counts.instance + kernel.counts.start,
        sum_count=len(split.sum_function.outputs),
    )
    slots = np.zeros((thread_count, SLOT_SIZE), np.int64)
    partial_sums = allocate_vectors(thread_count, block_count, sizes.sum_count)

    def run_thread(index: int, _: Any) -> None:
        slot = slots[index]
        arrays = tables.block_tables, tables.lane_counts, pool.stop_flag, partial_sums[index]
        addresses = SlotAddresses(*(code.address for code in functions), *(array.ctypes.data for array in arrays))
        data_tables = np.empty((len(table_rows), TABLE_PREFIX_SIZE + tables.output_tables.shape[1]), np.int64)
        data_tables[:, 0], data_tables[:, 1] = slot.ctypes.data, table_rows
        data_tables[:, TABLE_PREFIX_SIZE:] = tables.output_tables[table_rows]
        arguments = KernelArguments(starts, instance_ids, instances, data_tables)
        slot[_RUNNING_INDEX : len(SLOT_FIELDS)] = True, *sizes, *addresses
        try:
            cpu.call_kernel(solver_code, block_loop.code.address, arguments, results, counter, pool.stop_flag)
        finally:
            slot[_RUNNING_INDEX] = False
        block_loop.assist_threads(slots.ctypes.data, thread_count)

    tasks = [functools.partial(run_thread, index) for index in range(thread_count)]
    is_inline = thread_count == 1 and launch_cost <= cpu.MAX_INLINE_COST
    cpu.run_threads(tasks, is_inline, cpu_pool, counter, job_count * shows_progress)
    return kernel.unpack_results(results)


def _count_useful_threads(job_count: int, block_count: int, evaluation_cost: float, launch_cost: float) -> float:
    """Return how many threads a launch keeps busy, by its jobs or by their blocks. No result depends on it."""
    threads_per_job = max(1 / cpu.WIDTH, min(evaluation_cost / MIN_EVALUATION_COST_PER_THREAD, block_count))
    return max(min(job_count * threads_per_job, launch_cost / MIN_LAUNCH_COST_PER_THREAD), 1)


def _create_cpu_pool(accelerator_pool: WorkerPool) -> WorkerPool:
    """Return a thread for each core, with the stop flag of `accelerator_pool`. They end when the result is released."""
    pool = WorkerPool(jax.local_devices(backend="cpu"), bar=accelerator_pool.bar)
    pool.stop_flag = accelerator_pool.stop_flag
    return pool
