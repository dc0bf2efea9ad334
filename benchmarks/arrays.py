"""Many small data sets as arrays: speed against a bare optimizer, memory, and the host's share of a job on a GPU."""

import re
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import Future
from pathlib import Path
from unittest import mock

import cases
import jax
import jax.numpy as jnp
import numpy as np
import scale
from harness import (
    MISS_TOLERANCE,
    format_duration,
    format_gigabytes,
    format_number,
    get_peak_memory,
    print_header,
    print_row,
    reset_peak_memory,
    time_call,
)

import jaxmle as mle
from jaxmle.backends.native import cpu, cuda, launch
from jaxmle.data.rows import collapse_broadcast_axes
from jaxmle.estimation import large_job, shard_tasks
from jaxmle.runtime import dispatch

#: The peer is fastest with about this many groups in a call, which fit the cache.
PEER_BATCH_SIZE = 50
#: The peer's start is at least this fraction of the box from each bound, so that its logit is finite.
PEER_START_MARGIN = 1e-3
PIXEL_ROWS, PIXEL_COLUMNS = np.indices((5, 5), float).reshape(2, 1, 25)
#: A file of spots repeats this many distinct ones.
DISTINCT_SPOT_COUNT = 250_000


def compute_photon_rate(p, d, exp=jnp.exp):
    squared_radius = ((d["row"] - p["y"]) ** 2 + (d["column"] - p["x"]) ** 2) / p["width"] ** 2
    return p["background"] + p["height"] * exp(-squared_radius / 2)


def compute_spot_loglik(p, d):
    rate = compute_photon_rate(p, d)
    return d["photons"] * jnp.log(rate) - rate


def simulate_spots(spot_count, seed=0):
    """Simulate Gaussian spots near the center of 5 x 5 pixels, with Poisson noise."""
    rng, data = np.random.default_rng(seed), {"row": PIXEL_ROWS, "column": PIXEL_COLUMNS}
    ranges = {"x": (1.5, 2.5), "y": (1.5, 2.5), "width": (0.8, 1.2), "height": (300, 700), "background": (5, 20)}
    truth = {name: rng.uniform(*limits, (spot_count, 1)) for name, limits in ranges.items()}
    return data | {"photons": rng.poisson(compute_photon_rate(truth, data, np.exp)).astype(float)}


def simulate_curves(curve_count, seed):
    return {"x": scale.DOSES[None], "y": scale.simulate_curves(curve_count, seed).y.to_numpy().reshape(curve_count, -1)}


SPOT_MODEL = mle.Model(
    compute_spot_loglik,
    {
        "height": mle.Param(10, 1000, start=lambda d: jnp.ptp(d["photons"])),
        "x": mle.Param(0, 4, start=lambda d: jnp.average(d["column"], weights=d["photons"])),
        "y": mle.Param(0, 4, start=lambda d: jnp.average(d["row"], weights=d["photons"])),
        "width": mle.Param(0.3, 3, start=1),
        "background": mle.Param(0.01, 100, start=lambda d: d["photons"].min() + 1),
    },
)
#: For each workload, its model, its simulator and its number of groups.
WORKLOADS = {
    "Normal, 20 rows": (
        mle.Model(
            cases.compute_normal_loglik,
            {"mu": mle.Param(-20, 20, start=lambda d: d["y"][0]), "sd": mle.Param(0.01, 20, start=1)},
        ),
        lambda count, seed: {"y": np.random.default_rng(seed).normal(3, 2, (count, 20))},
        100_000,
    ),
    "Dose-response, 24 rows": (
        mle.Model(
            scale.compute_loglik,
            {
                name: mle.Param(*bounds, start=start)
                for (name, bounds), start in zip(scale.BOUNDS.items(), (0, 100, -6.5, 1), strict=True)
            },
        ),
        simulate_curves,
        50_000,
    ),
    "Gaussian spots, 5 x 5": (SPOT_MODEL, simulate_spots, 50_000),
}


def fit_batch(model, data, **options):
    return mle.fit(model, data, batch_ndim=1, progress=False, **options)


def make_peer(model):
    """Return a function from arrays to each group's log-likelihood after Optimistix's BFGS from the model's start."""
    import peers

    bounds = np.array([(param.lower, param.upper) for param in model.params.values()], float)

    def maximize_loglik(d):
        def compute_loss(z):
            return -model.loglik(dict(zip(model.params, peers.constrain_parameters(z, bounds), strict=True)), d).sum()

        start = jnp.array([p.start(d) if callable(p.start) else p.start for p in model.params.values()], float)
        fraction = jnp.clip((start - bounds[:, 0]) / np.ptp(bounds, axis=1), PEER_START_MARGIN, 1 - PEER_START_MARGIN)
        return -compute_loss(peers.minimize_with_optimistix(compute_loss, jax.scipy.special.logit(fraction)))

    @jax.jit
    def maximize_logliks(data):
        shared = {name: array[0] for name, array in data.items() if len(array) == 1}
        batched = {name: array for name, array in data.items() if name not in shared}
        return jax.lax.map(lambda d: maximize_loglik(d | shared), batched, batch_size=PEER_BATCH_SIZE)

    def run_peer(data):
        with jax.enable_x64(True):
            return np.asarray(maximize_logliks(data))

    return run_peer


def compare_with_optimistix():
    """Print the warm time and the misses of the peer, of `fit` from the same start, and of a default `fit`."""
    print_header("Workload", "Groups", "Optimistix", "Same start", "Speedup", "Default", "Speedup", "Default, cold")
    for title, (model, simulate_data, group_count) in WORKLOADS.items():
        methods = {
            "default": lambda data, model=model: fit_batch(model, data).loglik,
            "one": lambda data, model=model: fit_batch(model, data, starts=1).loglik,
            "peer": make_peer(model),
        }
        first_data, data = (simulate_data(group_count, seed) for seed in (0, 1))
        cold_seconds = {name: time_call(method, first_data)[1] for name, method in methods.items()}
        logliks, seconds = zip(*(time_call(method, data) for method in methods.values()), strict=True)
        miss_counts = (~(np.array(logliks) >= np.fmax.reduce(logliks) - MISS_TOLERANCE)).sum(1)
        default, one, peer = (f"{format_duration(x)} ({n:,})" for x, n in zip(seconds, miss_counts, strict=True))
        default_ratio, one_ratio = (format_number(seconds[2] / x) for x in seconds[:2])
        cold_time = format_duration(cold_seconds["default"])
        print_row(title, group_count, peer, one, one_ratio, default, default_ratio, cold_time)


def count_result_bytes(fit):
    arrays = [leaf for leaf in jax.tree.leaves(fit.arrays) if isinstance(leaf, np.ndarray)]
    return sum(collapse_broadcast_axes(array).nbytes for array in arrays)


def report_memory_map(spot_counts=(1_000_000, 10_000_000)):
    """Print the time and the peak memory of warm fits from one start to a file of 16-bit counts."""
    print_header("Spots", "Time", "Results", "Peak beyond the results")
    data = simulate_spots(DISTINCT_SPOT_COUNT)
    fit_batch(SPOT_MODEL, data, starts=1)
    with tempfile.TemporaryDirectory() as directory:
        path, photons = Path(directory, "spots"), data.pop("photons").astype(np.uint16).tobytes()
        with path.open("wb") as file:
            file.writelines([photons] * (max(spot_counts) // DISTINCT_SPOT_COUNT))
        for spot_count in spot_counts:
            reset_peak_memory()
            photons = np.memmap(path, np.uint16, "r", shape=(spot_count, 25))
            fit, seconds = time_call(fit_batch, SPOT_MODEL, data | {"photons": photons}, starts=1)
            sizes = count_result_bytes(fit), get_peak_memory() - count_result_bytes(fit)
            print_row(spot_count, format_duration(seconds), *map(format_gigabytes, sizes))
            del fit


def run_inline(dispatcher, shard, task, *args):
    future = Future()
    future.set_result(shard.run_task(dispatcher.pool, task, *args))
    return future


def time_host_work(function):
    """Return the seconds that a warm call of `function` spends outside the steps that a GPU runs, and its launchers.

    It takes the GPU's code path on one thread, with the CPU's kernels and XLA's CPU device in place of a GPU.
    """
    totals, launchers = Counter(), []

    def exclude_time(module, name):
        device_step = getattr(module, name)

        def call_step(*args):
            start_time, earlier_total = time.thread_time(), totals["device"]
            result = device_step(*args)
            totals["device"] = earlier_total + time.thread_time() - start_time
            return result

        return mock.patch.object(module, name, call_step)

    def run_on_cpu(launcher, _, jobs, pool, shows_progress=False):
        launchers.append(launcher)
        return jax.tree.map(np.ascontiguousarray, launcher.run_on_cpu(jax.device_get(jobs), pool))

    with (
        mock.patch.multiple(launch, uses_gpu=lambda _: True, _find_device_fallback_reason=lambda _: None),
        mock.patch.multiple(launch.Launcher, run_on_gpus=run_on_cpu, compile_and_check=lambda *_: ""),
        mock.patch.object(dispatch, "MAX_CPU_SHARD_SIZE", dispatch.MAX_ACCELERATOR_SHARD_SIZE),
        mock.patch.object(dispatch.Dispatcher, "_submit_shard", run_inline),
        mock.patch.object(cpu, "MAX_INLINE_COST", np.inf),
        exclude_time(large_job, "search_from_one_start"),
        exclude_time(shard_tasks, "run_reduced_round"),
        exclude_time(cpu, "call_kernel"),
    ):
        function()
        start_time, totals["device"] = time.thread_time(), 0
        function()
        return time.thread_time() - start_time - totals["device"], launchers


def assemble_kernel(launcher):
    """Return the registers and the bytes of spill stores that `ptxas` reports for an H100 or an H200."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "kernel.ptx").write_text(cuda.compile_to_ptx(launcher.kernel, launcher.compiled.function))
        command = ["ptxas", "-arch=sm_90", "-v", "kernel.ptx"]
        report = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stderr
    return [int(re.search(pattern, report)[1]) for pattern in (r"(\d+) registers", r"(\d+) bytes spill stores")]


def report_host_work():
    """Print the host's time for each run of two jobs on a GPU, and what `ptxas` reports for their main kernels."""
    spots, bandit = simulate_spots(2**21), cases.CASES["bandit"]
    table, bandit_model = bandit.simulate_data(1000), bandit.make_model()
    jobs = {
        "Spots, one start each": (2**21, "RegularNewtonSolver", lambda: fit_batch(SPOT_MODEL, spots, starts=1)),
        "Hybrid bandit, 1,000 subjects": (
            1_000_000,
            "BFGSSolver",
            lambda: mle.fit(bandit_model, table, by=bandit.by, starts=1000, progress=False),
        ),
    }
    print_header("Job", "Starts", "Host time", "For each start", "Registers", "Spill stores, bytes")
    for title, (start_count, solver_name, function) in jobs.items():
        seconds, launchers = time_host_work(function)
        launcher = next(launcher for launcher in launchers if type(launcher.solver).__name__ == solver_name)
        usage = assemble_kernel(launcher) if shutil.which("ptxas") else ["no ptxas"] * 2
        print_row(title, start_count, format_duration(seconds), f"{1e6 * seconds / start_count:.3f} us", *usage)
