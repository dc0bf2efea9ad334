"""Compile kernels to PTX, and launch them through the CUDA driver on JAX's buffers, with one thread for each lane."""

import ctypes
import functools
import time
from typing import Any

import jax
import llvmlite.binding as llvm
import numpy as np

from jaxmle.backends.native.cpu import LLVM_LOCK
from jaxmle.backends.native.job_loop import INTEGER_PARAMETERS, POINTER_PARAMETERS
from jaxmle.backends.native.kernel import KernelArguments, SolverKernel
from jaxmle.backends.worker_pool import POLL_INTERVAL, WorkerPool
from jaxmle.compiler import Function
from jaxmle.compiler.tracing.settings import use_standard_settings

#: The driver compiles PTX for this architecture for any later one.
ARCHITECTURE = "sm_70"
#: Two warps. Blocks are small, as each thread uses many registers.
THREADS_PER_BLOCK = 64
#: How many PTX modules a process keeps. It bounds their memory.
PTX_CACHE_SIZE = 64
#: While a kernel runs, the host sleeps for this fraction of the time so far, which bounds the delay that polling adds.
SLEEP_FRACTION = 0.02

#: The driver's flag `CU_STREAM_NON_BLOCKING`.
_STREAM_NON_BLOCKING = 1
_PARAMETER_TYPES = (ctypes.c_void_p,) * len(POINTER_PARAMETERS) + (ctypes.c_int64,) * len(INTEGER_PARAMETERS)


class LaunchError(Exception):
    """The CUDA driver reported an error, or a kernel's results differ from the CPU's."""


def compile_to_ptx(kernel: SolverKernel, objective: Function) -> str:
    with LLVM_LOCK:
        return _translate_module(kernel.write_thread_module(objective, "ptx_kernel"))


@functools.lru_cache(maxsize=PTX_CACHE_SIZE)
def _translate_module(text: str) -> str:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(ARCHITECTURE, opt=2)
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)
    return machine.emit_assembly(module)


def call_driver(name: str, *args: Any) -> Any:
    """Return the result of a function of the CUDA driver API, or raise its error."""
    from cuda.bindings import driver

    status, *results = getattr(driver, name)(*args)
    if status.name not in ("CUDA_SUCCESS", "CUDA_ERROR_NOT_READY"):
        raise LaunchError(f"{name} failed with {status.name}")
    return results[0] if results else status.name == "CUDA_SUCCESS"


@functools.cache
def _open_device(ordinal: int) -> tuple[Any, Any]:
    """Return the context that JAX uses, and a stream for reading the progress of kernels."""
    call_driver("cuInit", 0)
    context = call_driver("cuDevicePrimaryCtxRetain", call_driver("cuDeviceGet", ordinal))
    call_driver("cuCtxSetCurrent", context)
    return context, call_driver("cuStreamCreate", _STREAM_NON_BLOCKING)


@functools.cache
def _load_function(ptx: str, ordinal: int) -> Any:
    return call_driver("cuModuleGetFunction", call_driver("cuModuleLoadData", ptx.encode() + b"\0"), b"run")


def run_kernel(
    ptx: str, result_word_count: int, arguments: KernelArguments, pool: WorkerPool, progress: np.ndarray, device: Any
) -> np.ndarray:
    """Return the words of each job's result, on the host. The other arguments are as for `launch_kernel`."""
    with use_standard_settings():
        results = jax.device_put(
            np.zeros((len(arguments.starts), result_word_count), np.int64), device, may_alias=False
        )
    launch_kernel(ptx, arguments, results, len(results), pool, progress)
    return np.array(results)


def launch_kernel(
    ptx: str, arguments: KernelArguments, results: jax.Array, job_count: int, pool: WorkerPool, progress: np.ndarray
) -> None:
    """Overwrite `results`, on its device, with the words of the first `job_count` jobs.

    `progress[0]` follows the number of claimed jobs.
    """
    (device,) = results.devices()
    context, progress_stream = _open_device(device.local_hardware_id)
    call_driver("cuCtxSetCurrent", context)
    function = _load_function(ptx, device.local_hardware_id)
    blocks_per_core = call_driver("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, THREADS_PER_BLOCK, 0)
    block_count = min(blocks_per_core * device.core_count, -(-job_count // THREADS_PER_BLOCK))
    with use_standard_settings():
        flags = jax.device_put(list(np.zeros((2, 1), np.int64)), device, may_alias=False)
        buffers = jax.block_until_ready([*jax.device_put(arguments, device), results, *flags])
    *_, counter, stop_flag = addresses = [buffer.unsafe_buffer_pointer() for buffer in buffers]
    parameters = (*addresses, 0, 0, job_count, arguments.data_tables.shape[1]), _PARAMETER_TYPES

    def exchange_flags(stop_value: np.ndarray) -> None:
        call_driver("cuMemcpyHtoDAsync", stop_flag, stop_value.ctypes.data, 8, progress_stream)
        call_driver("cuMemcpyDtoHAsync", progress.ctypes.data, counter, 8, progress_stream)
        call_driver("cuStreamSynchronize", progress_stream)

    stream = call_driver("cuStreamCreate", _STREAM_NON_BLOCKING)  # so that it waits for no other thread's kernel
    try:
        call_driver("cuLaunchKernel", function, block_count, 1, 1, THREADS_PER_BLOCK, 1, 1, 0, stream, parameters, 0)
        start_time = polled_time = time.perf_counter()
        while not call_driver("cuStreamQuery", stream):
            time.sleep(min(SLEEP_FRACTION * (time.perf_counter() - start_time), POLL_INTERVAL))
            if time.perf_counter() > polled_time + POLL_INTERVAL:
                exchange_flags(pool.stop_flag)
                polled_time = time.perf_counter()
    except BaseException:  # the kernel must return before its buffers are freed
        exchange_flags(np.ones(1, np.int64))
        call_driver("cuStreamSynchronize", stream)
        raise
    finally:
        call_driver("cuStreamDestroy", stream)
    pool.raise_if_stopped()
    progress[0] = job_count
