"""Reproducibility, compilation, interruption, and isolation from the user's JAX configuration."""

import os
import signal
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import NORMAL, apply_per_subject, compute_normal_loglik, make_ragged_table
from pytest import approx

import jaxmle as mle
from jaxmle.backends.native import cpu


def assert_identical_fits(first, second):
    pd.testing.assert_frame_equal(first.table, second.table, check_exact=True)
    pd.testing.assert_frame_equal(first.optima, second.optima, check_exact=True)


def test_fit_is_exactly_invariant_to_group_order():
    reordered = make_ragged_table().sort_values("subject", ascending=False, kind="stable")
    assert_identical_fits(mle.fit(NORMAL, make_ragged_table(), by="subject"), mle.fit(NORMAL, reordered, by="subject"))


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_fit_is_exactly_invariant_to_core_count(monkeypatch, backend):
    fits = []
    monkeypatch.setattr(cpu, "MAX_INLINE_COST", 0)
    for core_count in (1, 2):
        monkeypatch.setattr(os, "process_cpu_count", lambda core_count=core_count: core_count)
        fits.append(mle.fit(NORMAL, make_ragged_table(), by="subject", backend=backend))
    assert_identical_fits(*fits)


@pytest.fixture
def compile_events():
    """Yield a list that records each JAX compilation, on any thread."""
    events = []

    def record_event(event, *_, **__):
        if "backend_compile" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


def test_same_shaped_data_is_not_retraced_or_recompiled(compile_events):
    traces = []

    def compute_loglik(p, d):
        traces.append(None)
        return compute_normal_loglik(p, d)

    model, table = mle.Model(compute_loglik, NORMAL.params), make_ragged_table()
    mle.fit(model, table, by="subject")
    initial_counts, table = (len(traces), len(compile_events)), table.assign(y=3 - 2 * table.y)
    module_count = cpu.compile_module.cache_info().misses
    fit = mle.fit(model, table, by="subject", seed=7)
    assert cpu.compile_module.cache_info().misses == module_count
    assert min(initial_counts) > 0
    assert (len(traces), len(compile_events)) == initial_counts
    assert fit.params["mu"] == approx(apply_per_subject(table, np.mean))


def test_captured_array_is_not_shared_with_float32_programs():
    offsets = np.array([0.1, 0.2, 0.3]) + 1e4

    def compute_loglik(p, d):
        return -((d["y"] + offsets - p["m"]) ** 2)

    inputs = {"m": 1e4}, {"y": jnp.zeros(3)}
    jitted_loglik = jax.jit(compute_loglik)
    expected = jitted_loglik(*inputs)
    fit = mle.fit(mle.Model(compute_loglik, {"m": (9e3, 11e3)}), {"y": np.zeros(3)}, starts=4)
    assert fit.params["m"] == approx(offsets.mean(), abs=1e-9)
    for program in (jitted_loglik, jax.jit(lambda p, d: compute_loglik(p, d))):
        actual = program(*inputs)
        assert actual.dtype == jnp.float32
        assert actual.tolist() == approx(expected.tolist())


LONG_FIT_SCRIPT = """
    import signal

    import jax.numpy as jnp
    import numpy as np
    import jaxmle as mle

    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs of a shell inherit SIG_IGN
    model = mle.Model(lambda p, d: jnp.cos(d["y"] * p["m"]), {"m": (0, 9)})
    data = {"y": np.arange(500.0)}
    mle.fit(model, data, starts=512)
    print(jnp.zeros(1).dtype, flush=True)
    try:
        mle.fit(model, data, starts=10**10, progress=True)
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.fixture(scope="module")
def interrupted_process():
    """Return the exit status and stdout tokens of a subprocess that receives SIGINT during its second fit."""
    if sys.platform == "win32":
        pytest.skip("needs POSIX signals")
    command = [sys.executable, "-c", textwrap.dedent(LONG_FIT_SCRIPT)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            progress_output = b""
            # A second render of the progress bar shows that the optimization is running.
            while progress_output.count(b"jaxmle:") < 2 and (chunk := process.stderr.read1()):
                progress_output += chunk
            process.send_signal(signal.SIGINT)
            stdout, _ = process.communicate(timeout=60)
        finally:
            process.kill()
    return process.returncode, stdout.decode().split()


@pytest.mark.slow
def test_sigint_stops_fit_and_its_workers(interrupted_process):
    exit_status, stdout_tokens = interrupted_process
    assert (exit_status, stdout_tokens[-1:]) == (0, ["interrupted"])


def test_importing_and_fitting_leave_jax_in_float32(interrupted_process):
    assert interrupted_process[1][:1] == ["float32"]
