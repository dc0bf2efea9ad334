import ctypes

import jax
import numpy as np
import pytest
from hypothesis import settings

from jaxmle.backends.native import cpu, cuda, launch

settings.register_profile("jaxmle", derandomize=True, deadline=None, max_examples=20)
settings.load_profile("jaxmle")


def launch_on_cpu(text, arguments, results, job_count, pool, progress):
    """Run a GPU's kernel on the CPU, and overwrite the buffer of the JAX array `results` as the driver would."""
    words = np.zeros((job_count, results.shape[1]), np.int64)
    with cpu.LLVM_LOCK:
        code = cpu.compile_module(text, "run")
    cpu.call_kernel(code, 0, jax.tree.map(np.ascontiguousarray, arguments), words, progress, pool.stop_flag)
    ctypes.memmove(results.block_until_ready().unsafe_buffer_pointer(), words.ctypes.data, words.nbytes)


@pytest.fixture
def fake_gpu(monkeypatch):
    """Route jobs to the GPU code path, with XLA's CPU device as the GPU. Return the arguments of each launch."""
    launches = []

    def launch_and_record(text, arguments, *args):
        launches.append(arguments)
        launch_on_cpu(text, arguments, *args)

    monkeypatch.setattr(launch, "uses_gpu", lambda device: True)
    monkeypatch.setattr(launch, "_find_device_fallback_reason", lambda device: None)
    monkeypatch.setattr(cuda, "compile_to_ptx", lambda kernel, objective: kernel.write_thread_module(objective, ""))
    monkeypatch.setattr(cuda, "launch_kernel", launch_and_record)
    return launches
