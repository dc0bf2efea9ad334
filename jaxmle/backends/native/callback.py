"""Native kernels as a JAX function, for use under `jit` and `vmap` on a CPU."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxmle.backends.jobs import Jobs, Objective
from jaxmle.backends.native.launch import Launcher
from jaxmle.backends.worker_pool import WorkerPool
from jaxmle.compiler import CompiledObjective
from jaxmle.compiler.jax_compat import buffer_callback
from jaxmle.optimizers.protocol import Instance, RunResult, Solver, StoppingCriteria


def run_traced(
    solver: Solver,
    objective: Objective,
    compiled: CompiledObjective,
    starts: Array,
    instance: Instance,
    data: Sequence[Array],
    criteria: StoppingCriteria,
) -> RunResult:
    """Return the result of a run from each of `starts`. Under `vmap`, one launch runs the whole batch.

    The kernel computes in float64, and the results have the caller's precision.
    """
    keys = [key for key in compiled.function.table.keys if isinstance(key, int)]
    sources = {key: data[key] for key in keys} | dict(
        zip(compiled.precomputations, compiled.precompute_arrays(data), strict=True)
    )
    inputs = starts, instance.lower, instance.upper, *sources.values()
    shapes, devices = [np.shape(array) for array in inputs], jax.local_devices(backend="cpu")
    source_keys, start_count = list(sources), len(starts)

    def make_jobs(starts: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> Jobs:
        group_ids = np.arange(len(lower))
        bounds = Instance(np.array(lower, float), np.array(upper, float), {})
        return Jobs(
            starts.reshape(-1, starts.shape[-1]), group_ids.repeat(start_count), bounds, group_ids, (), criteria
        )

    def launch_kernel(_: Any, outputs: RunResult, *buffers: Any) -> None:
        arrays = list(map(np.asarray, buffers))
        batch_shape = np.asarray(outputs.value).shape[:-1]
        if not math.prod(batch_shape):
            return
        starts, lower, upper, *columns = (
            np.broadcast_to(array, batch_shape + shape).reshape(math.prod(batch_shape), *shape)
            for array, shape in zip(arrays, shapes, strict=True)
        )
        with WorkerPool(devices) as pool:
            host_sources = dict(zip(source_keys, columns, strict=True))
            results = launcher.run_on_cpu(make_jobs(starts, lower, upper), pool, sources=host_sources)
        with np.errstate(over="ignore"):
            for buffer, values in zip(jax.tree.leaves(outputs), jax.tree.leaves(results), strict=True):
                np.asarray(buffer)[...] = values.reshape(buffer.shape)

    launcher = Launcher(solver, objective, compiled, make_jobs(*np.zeros((3, 1, starts.shape[1]))))
    specs = jax.tree.map(
        lambda spec: jax.ShapeDtypeStruct((start_count, *spec.shape), jax.dtypes.canonicalize_dtype(spec.dtype)),
        launcher.kernel.result_specs,
    )
    return buffer_callback(launch_kernel, specs, vmap_method="expand_dims")(*inputs)
