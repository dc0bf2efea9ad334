"""Compile kernels for this machine's processor, and run them on threads that do not hold the GIL."""

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from jaxmle.backends.native.job_loop import INTEGER_PARAMETERS, POINTER_PARAMETERS, format_parameters
from jaxmle.backends.native.kernel import SOLVER_CACHE_SIZE, KernelArguments, SolverKernel
from jaxmle.backends.worker_pool import WorkerPool
from jaxmle.compiler import Function

#: Jobs of at most this many vector instructions, about 50 ms, run on the calling thread.
MAX_INLINE_COST = 2e8
#: About how many instructions a solver's step takes for each parameter.
STEP_COST = 500
#: How many compiled modules a process keeps. It bounds the memory for the code of models that no longer exist.
MODULE_CACHE_SIZE = 256

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
_FEATURES = llvm.get_host_cpu_features()
#: The number of lanes, which is one vector register of float64 on x86.
WIDTH = 8 if _FEATURES.get("avx512f") else 4
#: The number of lanes for each word size, in bytes.
WIDTHS = {8: WIDTH, 4: 2 * WIDTH}

#: The bit FTZ of x86's register MXCSR.
_FLUSH_TO_ZERO_FLAG = 0x8000
_KERNEL_TYPE = ctypes.CFUNCTYPE(
    None, *[ctypes.c_void_p] * len(POINTER_PARAMETERS), *[ctypes.c_int64] * len(INTEGER_PARAMETERS)
)
#: LLVM's global context is not thread-safe.
LLVM_LOCK = threading.RLock()


class MachineCode:
    """The function `name` of an LLVM module. Its `address` is valid for as long as this object lives."""

    def __init__(self, text: str, name: str) -> None:
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(llvm.get_host_cpu_name(), _FEATURES.flatten(), opt=2, jit=True)
        module = llvm.parse_assembly(text)
        module.verify()
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self.address = self.get_address(name)

    def get_address(self, name: str) -> int:
        return self._engine.get_function_address(name)


#: The cache is by content, so equal programs of different models, or for different row counts, compile once.
compile_module = functools.lru_cache(maxsize=MODULE_CACHE_SIZE)(MachineCode)
#: A model keeps its code for as long as it lives, even if it has more programs than that cache holds.
_objective_code: weakref.WeakKeyDictionary[Function, MachineCode] = weakref.WeakKeyDictionary()


@functools.lru_cache(maxsize=SOLVER_CACHE_SIZE)
def compile_solver(kernel: SolverKernel) -> MachineCode:
    text = kernel.write_module(WIDTHS[kernel.counts.state_word_size])
    if kernel.counts.state_word_size < 8 and _FEATURES.get("sse2"):
        return compile_module(text + _write_flushing_wrapper(), "run_flushed")
    return compile_module(text, "run")


def _write_flushing_wrapper() -> str:
    """Return a function that calls `run` with subnormal results flushed to zero, as XLA does on a CPU.

    They are common in float32, and on x86 they can double the time of a likelihood.
    """
    parameters = format_parameters()
    return f"""define void @run_flushed({parameters}) nounwind {{
%saved = alloca i32
%flushing = alloca i32
call void @llvm.x86.sse.stmxcsr(ptr %saved)
%old_flags = load i32, ptr %saved
%new_flags = or i32 %old_flags, {_FLUSH_TO_ZERO_FLAG}
store i32 %new_flags, ptr %flushing
call void @llvm.x86.sse.ldmxcsr(ptr %flushing)
call void @run({parameters})
call void @llvm.x86.sse.ldmxcsr(ptr %saved)
ret void
}}"""


def compile_function(objective: Function) -> MachineCode:
    if objective not in _objective_code:
        text = objective.write_definition("objective", WIDTHS[objective.float_format.size])
        _objective_code[objective] = compile_module(text, "objective")
    return _objective_code[objective]


def launch_kernel(
    kernel: SolverKernel,
    objective: Function,
    arguments: KernelArguments,
    max_steps: int,
    pool: WorkerPool,
    shows_progress: bool,
) -> np.ndarray:
    """Return the words of each job's result."""
    with LLVM_LOCK:
        solver_code, objective_code = compile_solver(kernel), compile_function(objective)
    job_count = len(arguments.starts)
    results, counter = np.empty((job_count, kernel.counts.result), np.int64), np.zeros(1, np.int64)

    def run_thread(_: Any) -> None:
        call_kernel(solver_code, objective_code.address, arguments, results, counter, pool.stop_flag)

    batch_count = -(-job_count // WIDTHS[objective.float_format.size])
    is_inline = batch_count * (max_steps + 1) * (objective.cost + STEP_COST * kernel.counts.start) <= MAX_INLINE_COST
    tasks = [run_thread] * min(pool.thread_count, batch_count)
    run_threads(tasks, is_inline, pool, counter, job_count * shows_progress)
    return results


def run_threads(
    tasks: Sequence[Callable[[Any], None]], is_inline: bool, pool: WorkerPool, counter: np.ndarray, shown_count: int
) -> None:
    """Run `tasks`, which claim jobs from `counter`, on `pool`. If `is_inline`, the first alone runs on this thread.

    The progress bar advances by `shown_count` in all.
    """
    if is_inline:
        tasks[0](None)
        pool.raise_if_stopped()
        pool.count_jobs(shown_count)
    else:
        pool.run_tasks(tasks, (lambda: min(int(counter[0]), shown_count)) if shown_count else None)


def call_kernel(
    code: MachineCode,
    objective_address: int,
    arguments: KernelArguments,
    results: np.ndarray,
    counter: np.ndarray,
    stop_flag: np.ndarray,
) -> None:
    """Run jobs on this thread until `counter` reaches their number."""
    table_size = arguments.data_tables.shape[1]
    scratch = np.empty((table_size + 1) * max(WIDTHS.values()), np.int64)
    addresses = [array.ctypes.data for array in (*arguments, results, counter, stop_flag, scratch)]
    addresses[-1] += -addresses[-1] % (8 * WIDTH)  # so that no vector straddles two cache lines
    _KERNEL_TYPE(code.address)(*addresses, objective_address, len(results), table_size)
