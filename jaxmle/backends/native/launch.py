"""Run jobs in native kernels, on the CPU or on CUDA devices."""

import functools
import importlib.util
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.backends.jobs import Jobs, Objective, get_element_specs
from jaxmle.backends.native import cpu, cuda, row_parallel
from jaxmle.backends.native.kernel import KernelArguments, drop_unused_instances, get_solver_kernel, pack_instances
from jaxmle.backends.worker_pool import WorkerPool
from jaxmle.compiler import FLOAT32, FLOAT64, CompiledObjective, ObjectiveProgram, UnsupportedError, compile_objective
from jaxmle.compiler.tracing.jaxprs import remove_dead_code, trace_program
from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.optimizers.protocol import Instance, RunResult, Solver, is_single_precision
from jaxmle.optimizers.quadratic import MAX_ELIMINATION_SIZE

#: A solver's vectors are unrolled, and it cannot call LAPACK.
MAX_PARAMETER_COUNT = MAX_ELIMINATION_SIZE
#: A kernel's first launch on a GPU is compared with the CPU's on this many jobs, of this many steps. Longer runs can
#: reach different maxima through rounding alone.
CHECKED_JOB_COUNT, CHECKED_STEP_COUNT = 8, 1
#: The relative and absolute tolerance of that comparison, which allows for the devices' different rounding.
CHECK_TOLERANCE = {FLOAT64: 1e-6, FLOAT32: 1e-2}


def compile_derivatives(
    objective: Objective,
    order: int,
    instance: Instance,
    data: Sequence[Any],
    narrows_floats: bool = True,
    is_single: bool = False,
) -> CompiledObjective | str:
    """Return the function for the derivatives up to `order`, or what the compiler does not cover in it.

    `instance` and `data` have the shapes and dtypes of one instance and of one group.
    """
    inputs = instance._replace(target=None)

    def trace_objective() -> ObjectiveProgram:
        program = remove_dead_code(trace_program(objective.function, inputs.lower, inputs, tuple(data)))
        return ObjectiveProgram(
            program, len(jax.tree.leaves(inputs)), objective.row_lengths, objective.masked_length, narrows_floats
        )

    def compile_function() -> CompiledObjective | str:
        if instance.lower.size > MAX_PARAMETER_COUNT:
            return f"{instance.lower.size} searched parameters, above the limit of {MAX_PARAMETER_COUNT}"
        try:
            return compile_objective(
                objective.cache.get_or_build("jaxpr", trace_objective), order, FLOAT32 if is_single else FLOAT64
            )
        except UnsupportedError as error:
            return str(error)

    return objective.cache.get_or_build(("native", order, is_single), compile_function)


def find_fallback_reason(
    objective: Objective, order: int, jobs: Jobs, device: Any, is_single: bool = False
) -> str | None:
    """Return what keeps these jobs from the native back end, in float32 if `is_single`, if anything does."""
    if uses_gpu(device):
        if fallback_reason := _find_device_fallback_reason(device):
            return fallback_reason
        if failures := _get_launch_failures(objective):
            return failures[0]
    compiled = compile_for_jobs(objective, order, jobs, is_single)
    return compiled if isinstance(compiled, str) else None


def run_jobs(
    solver: Solver, objective: Objective, jobs: Jobs, pool: WorkerPool, shows_progress: bool
) -> RunResult | None:
    """Return each job's result, or None after a failed launch on a GPU, which `find_fallback_reason` then reports."""
    compiled = compile_for_jobs(objective, solver.order, jobs, is_single_precision(solver))
    assert not isinstance(compiled, str)
    launcher = Launcher(solver, objective, compiled, jobs)
    if not uses_gpu(pool.devices[0]) or row_parallel.prefers_cpu(objective, compiled, jobs):
        return launcher.run_on_cpu(jobs, pool, shows_progress)
    try:
        ptx = objective.cache.get_or_build(launcher.kernel, lambda: launcher.compile_and_check(jobs, pool))
        return launcher.run_on_gpus(ptx, jobs, pool, shows_progress)
    except cuda.LaunchError as error:
        _get_launch_failures(objective).append(f"a failed launch on the GPU ({error})")
        warnings.warn(f"The native kernel failed on the GPU, so the xla back end is used: {error}.", stacklevel=1)
        return None


class Launcher:
    """A solver's kernel with its objective, for instances of the shapes in `jobs`."""

    def __init__(self, solver: Solver, objective: Objective, compiled: CompiledObjective, jobs: Jobs) -> None:
        self.solver, self.objective, self.compiled = solver, objective, compiled
        self.kernel = get_solver_kernel(solver, jobs, compiled.returns_hessian_row)

    def pack_arguments(self, jobs: Jobs, sources: Mapping[Any, np.ndarray] | None = None) -> KernelArguments:
        """Return the kernel's inputs for `jobs`. `sources` are the arrays for the data table's keys, if precomputed."""
        table, cache, all_count = self.compiled.function.table, jobs.table_cache, max(map(len, jobs.data), default=1)
        cache = cache if jobs.group_ids.max() < all_count else None  # a likelihood may read no column
        jobs, group_ids = drop_unused_instances(jobs)
        group_count = int(jobs.group_ids.max()) + 1

        def compute_tables(group_ids: np.ndarray | slice, group_count: int) -> np.ndarray:
            group_sources, mask = self._gather_sources(jobs, sources, group_ids, group_count)
            return table.compute_words(group_sources, group_count, mask)

        if cache is not None and (table.signature in cache or group_count == all_count):
            data_tables = cache.get_or_build(table.signature, lambda: compute_tables(slice(None), all_count))
            jobs = jobs if isinstance(group_ids, slice) else jobs._replace(group_ids=group_ids[jobs.group_ids])
        else:
            data_tables = compute_tables(group_ids, group_count)
        starts, instance_ids = (
            np.ascontiguousarray(jobs.starts, float),
            np.ascontiguousarray(jobs.instance_ids, np.int64),
        )
        return KernelArguments(starts, instance_ids, np.ascontiguousarray(pack_instances(jobs)), data_tables)

    def run_on_cpu(self, jobs: Jobs, pool: WorkerPool, shows_progress: bool = False, sources: Any = None) -> RunResult:
        if split := row_parallel.split_objective(self.objective, self.compiled):
            gather_sources = functools.partial(self._gather_sources, jobs, sources)
            return row_parallel.run_jobs(self.kernel, split, jobs, gather_sources, pool, shows_progress)
        arguments, max_steps = self.pack_arguments(jobs, sources), jobs.criteria.max_steps
        words = cpu.launch_kernel(self.kernel, self.compiled.function, arguments, max_steps, pool, shows_progress)
        return self.kernel.unpack_results(words)

    def run_on_gpus(self, ptx: str, jobs: Jobs, pool: WorkerPool, shows_progress: bool = False) -> RunResult:
        if jobs.is_on_device:
            return self._run_on_own_device(ptx, jobs, pool)
        job_count = len(jobs.starts)
        chunk_count = min(pool.thread_count, -(-job_count // cuda.THREADS_PER_BLOCK))
        chunks = [
            self.pack_arguments(jobs.get_rows(rows)) for rows in np.array_split(np.arange(job_count), chunk_count)
        ]
        progress = np.zeros((chunk_count, 1), np.int64)
        tasks = [
            functools.partial(cuda.run_kernel, ptx, self.kernel.counts.result, chunk, pool, progress[index])
            for index, chunk in enumerate(chunks)
        ]
        words = pool.run_tasks(tasks, (lambda: min(int(progress.sum()), job_count)) if shows_progress else None)
        return self.kernel.unpack_results(np.concatenate(words))

    def compile_and_check(self, jobs: Jobs, pool: WorkerPool) -> str:
        """Return the PTX, once it has given the CPU's values on a few of `jobs`."""
        ptx = cuda.compile_to_ptx(self.kernel, self.compiled.function)
        sample = jobs.get_rows(np.unique(np.linspace(0, len(jobs.starts) - 1, CHECKED_JOB_COUNT).astype(int)))
        sample = sample._replace(criteria=sample.criteria._replace(max_steps=CHECKED_STEP_COUNT))
        actual = np.asarray(self.run_on_gpus(ptx, sample, pool).value)
        expected = self.run_on_cpu(jax.device_get(sample), pool).value
        tolerance = CHECK_TOLERANCE[float_format := self.compiled.function.float_format]
        if float_format is FLOAT32:  # a CPU flushes subnormal numbers, and so has more values that are not finite
            actual = np.where(np.isfinite(expected), actual, expected)
        if not np.allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True):
            raise cuda.LaunchError(f"its objective values {actual} differ from the CPU's {expected}")
        return ptx

    def _run_on_own_device(self, ptx: str, jobs: Jobs, pool: WorkerPool) -> Any:
        """Run `jobs`, which have one instance for each group, on the device that holds them. The results stay there."""

        def pack_groups(jobs: Jobs) -> tuple[jax.Array, jax.Array]:
            group_count, compiled = len(jobs.group_ids), self.compiled
            data = [jnp.broadcast_to(array, (group_count, *array.shape[1:])) for array in jobs.data]
            arrays = jax.vmap(compiled.precompute_arrays, axis_size=group_count)(data)
            sources = dict(enumerate(jobs.data)) | dict(zip(compiled.precomputations, arrays, strict=True))
            table = compiled.function.table.trace_words(sources, group_count, self._get_mask(jobs, sources))
            return pack_instances(jobs), table

        cache, device = self.objective.cache, jobs.instances.lower.device
        pack = cache.get_or_build(("pack", self.compiled), lambda: jax.jit(pack_groups))
        unpack = cache.get_or_build(("unpack", self.kernel), lambda: jax.jit(self.kernel.unpack_results))
        with use_standard_settings():
            tables = pack(jobs._replace(starts=None, instance_ids=None, unpadded_count=None))
            arguments = KernelArguments(jobs.starts, jobs.instance_ids, *tables)
            words = jnp.zeros((len(jobs.starts), self.kernel.counts.result), np.int64, device=device)
            cuda.launch_kernel(ptx, arguments, words, jobs.unpadded_count or len(words), pool, np.zeros(1, np.int64))
            return unpack(words)

    def _gather_sources(self, jobs: Jobs, sources: Any, group_ids: Any, group_count: int) -> tuple[Any, Any]:
        """Return the arrays of `group_ids` for the data table's keys, unless `sources` has them, and the mask."""
        if sources is None:
            data = [array[group_ids] if len(array) > 1 and array.strides[0] else array[:1] for array in jobs.data]
            sources = dict(enumerate(data)) | self._precompute_arrays(data, group_count)
        return sources, self._get_mask(jobs, sources)

    def _get_mask(self, jobs: Jobs, sources: Mapping[Any, Any]) -> Any:
        return sources[len(jobs.data) - 1] if self.objective.masked_length else None

    def _precompute_arrays(self, data: Sequence[np.ndarray], group_count: int) -> dict[Any, np.ndarray]:
        """Return the array for each precomputation. `group_count` is rounded up to a power of two, so few compile."""
        compiled = self.compiled
        if not compiled.precomputations:
            return {}
        function = self.objective.cache.get_or_build(
            compiled, lambda: jax.jit(jax.vmap(lambda _, data: compiled.precompute_arrays(data)))
        )
        rows = np.arange(1 << (group_count - 1).bit_length())
        with use_standard_settings():
            arrays = function(rows, [array[rows % len(array)] for array in data])
        return dict(zip(compiled.precomputations, map(np.asarray, arrays), strict=True))


def uses_gpu(device: Any) -> bool:
    return device.platform != "cpu"


def _find_device_fallback_reason(device: Any) -> str | None:
    if "cuda" not in device.client.platform_version:
        return f"the device {device.device_kind}, which is not a CUDA device"
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        return 'a GPU without the `cuda` extra, which `pip install "jaxmle[cuda]"` adds'
    return None


def _get_launch_failures(objective: Objective) -> list[str]:
    return objective.cache.get_or_build("launch failures", list)


def compile_for_jobs(objective: Objective, order: int, jobs: Jobs, is_single: bool = False) -> CompiledObjective | str:
    """Return the result of `compile_derivatives` for the shapes in `jobs`."""

    def compile_function() -> CompiledObjective | str:
        with use_standard_settings():
            instance, data = get_element_specs((jobs.instances, jobs.data))
            return compile_derivatives(objective, order, instance, data, is_single=is_single)

    return objective.cache.get_or_build(("jobs", order, is_single), compile_function)
