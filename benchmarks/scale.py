"""Fit many dose-response curves, for the manual's measurements at scale. Requires an otherwise idle Linux machine.

Usage: python benchmarks/scale.py starts | peer | memory [curves] [starts] | dask [curves]
"""

import multiprocessing
import os
import sys
import time
import warnings
from functools import partial

import jax.numpy as jnp
import numpy as np
import pandas as pd
from harness import CORE_IDS, MISS_TOLERANCE, get_peak_memory
from scipy.optimize import curve_fit

import jaxmle as mle

BOUNDS = {"bottom": (-50, 50), "top": (50, 150), "ec50": (-10, -3), "hill": (0.2, 5)}
LOWER_BOUNDS, UPPER_BOUNDS = np.array(list(BOUNDS.values()), float).T
#: Twelve doses in duplicate, as base-10 logarithms.
DOSES = np.repeat(np.linspace(-9, -4, 12), 2)
#: In response units, where a typical curve spans 0 to 100.
NOISE_SD = 8.0
CORE_COUNT = len(CORE_IDS)
#: Chunks of curves for each `curve_fit` process, so that processes that finish early take more of the work.
CHUNKS_PER_CORE = 8


def compute_response(x, bottom, top, ec50, hill, exp=np.exp):
    """Evaluate the four-parameter logistic curve at the log doses `x`."""
    return bottom + (top - bottom) / (1 + exp(np.log(10) * hill * (ec50 - x)))


def compute_loglik(p, d):
    return -0.5 * ((d["y"] - compute_response(d["x"], **p, exp=jnp.exp)) / NOISE_SD) ** 2


MODEL = mle.Model(compute_loglik, BOUNDS)


def simulate_curves(curve_count, seed=0):
    """Simulate a table with the columns `curve`, `x` and `y`, and one row for each curve and entry of `DOSES`."""
    rng = np.random.default_rng(seed)
    true_params = (
        rng.normal(0, 5, curve_count),
        rng.normal(100, 10, curve_count),
        rng.uniform(-8, -5, curve_count),
        rng.lognormal(0, 0.35, curve_count),
    )
    y = rng.normal(0, NOISE_SD, (curve_count, len(DOSES)))
    for dose_index, dose in enumerate(DOSES):
        y[:, dose_index] += compute_response(dose, *true_params)
    columns = {"curve": np.repeat(np.arange(curve_count), len(DOSES)), "x": np.tile(DOSES, curve_count), "y": y.ravel()}
    return pd.DataFrame(columns, copy=False)


def read_clocks():
    """Return the wall-clock time and this process's CPU time, in seconds."""
    return np.array([time.perf_counter(), time.process_time()])


def time_jaxmle(table, starts, **options):
    """Return each curve's log-likelihood, and the wall-clock and CPU seconds."""
    start_times = read_clocks()
    with warnings.catch_warnings(action="ignore"):
        fit = mle.fit(MODEL, table, by="curve", starts=starts, progress=False, **options)
    return fit.loglik, read_clocks() - start_times


def run_curve_fit(responses, start_count, is_bounded):
    """Return the best log-likelihood for each row of `responses`, of shape (curves, doses), and the CPU seconds.

    The first start is estimated from the data, as a practitioner would do. The others are uniform within the bounds.
    """
    rng, best_logliks, start_time = np.random.default_rng(0), np.full(len(responses), -np.inf), time.process_time()
    options = {"bounds": (LOWER_BOUNDS, UPPER_BOUNDS)} if is_bounded else {}
    with warnings.catch_warnings(action="ignore"):
        for curve_index, y in enumerate(responses):
            bottom, top = y[:4].mean(), y[-4:].mean()
            ec50 = DOSES[np.abs(y - (bottom + top) / 2).argmin()]
            initial_guess = np.clip([bottom, top, ec50, 1], LOWER_BOUNDS, UPPER_BOUNDS)
            for start_index in range(start_count):
                start = rng.uniform(LOWER_BOUNDS, UPPER_BOUNDS) if start_index else initial_guess
                try:
                    estimate, _ = curve_fit(compute_response, DOSES, y, start, **options)
                except RuntimeError:
                    continue
                loglik = -0.5 * np.sum(((y - compute_response(DOSES, *estimate)) / NOISE_SD) ** 2)
                best_logliks[curve_index] = np.fmax(best_logliks[curve_index], loglik)
    return best_logliks, time.process_time() - start_time


def time_curve_fit(table, start_count, is_bounded):
    """Run `curve_fit` in one process for each core, timed after all have started. Return as `time_jaxmle` does."""
    chunks = np.array_split(table.y.to_numpy().reshape(-1, len(DOSES)), CHUNKS_PER_CORE * CORE_COUNT)
    with multiprocessing.get_context("spawn").Pool(CORE_COUNT) as pool:
        pool.map(time.sleep, [1] * CORE_COUNT, 1)
        pool.map(partial(run_curve_fit, start_count=1, is_bounded=is_bounded), [chunk[:50] for chunk in chunks], 1)
        start_time = time.perf_counter()
        results = pool.map(partial(run_curve_fit, start_count=start_count, is_bounded=is_bounded), chunks, 1)
        logliks, cpu_seconds = zip(*results, strict=True)
        return np.concatenate(logliks), np.array([time.perf_counter() - start_time, sum(cpu_seconds)])


def format_times(wall_and_cpu_seconds):
    return "{:.1f} s ({:.1f} s of CPU)".format(*wall_and_cpu_seconds)


def report_misses_by_start_count(curve_count=10_000):
    """Count each method's misses against the best fit within the bounds. A higher fit outside them is not a miss."""
    table = simulate_curves(int(curve_count), seed=1)
    logliks_by_method = {f"jaxmle, starts={starts}": time_jaxmle(table, starts)[0] for starts in (1, 2, "auto")}
    logliks_by_method["curve_fit with bounds, 1 start"] = time_curve_fit(table, 1, is_bounded=True)[0]
    best_logliks = np.fmax.reduce(list(logliks_by_method.values()))
    for start_count in (1, 2):
        logliks, _ = time_curve_fit(table, start_count, is_bounded=False)
        logliks_by_method[f"curve_fit without bounds, {start_count} starts"] = logliks
    for method, logliks in logliks_by_method.items():
        print(f"{method}: missed {np.sum(~(logliks > best_logliks - MISS_TOLERANCE))} of {len(best_logliks):,}")


def compare_with_curve_fit(curve_count=100_000, sample_size=5000):
    """Compare times from one start. That of `curve_fit` with bounds is extrapolated from `sample_size` curves."""
    table, sample_size = simulate_curves(int(curve_count)), int(sample_size)
    (_, cold_seconds), (jaxmle_logliks, warm_seconds) = time_jaxmle(table, 1), time_jaxmle(table, 1)
    print(
        f"jaxmle, 1 start, {len(jaxmle_logliks):,} curves on {CORE_COUNT} cores: {format_times(warm_seconds)},"
        f" cold {format_times(cold_seconds)}"
    )
    for label, subset, is_bounded in ("with", table[: sample_size * len(DOSES)], True), ("without", table, False):
        logliks, seconds = time_curve_fit(subset, 1, is_bounded)
        seconds, differences = seconds * len(table) / len(subset), logliks - jaxmle_logliks[: len(logliks)]
        print(
            f"curve_fit {label} bounds, 1 start: {format_times(seconds)};"
            f" ratios {np.round(seconds / warm_seconds, 1)}, cold {np.round(seconds / cold_seconds, 1)};"
            f" of {len(differences):,}, lower on {np.sum(differences < -MISS_TOLERANCE)}"
            f" and higher on {np.sum(differences > MISS_TOLERANCE)}"
        )


def report_peak_memory(curve_count=1_000_000, starts="1"):
    table, starts = simulate_curves(int(curve_count)), int(starts) if starts.isdigit() else starts
    time_jaxmle(table[: 1000 * len(DOSES)], starts)
    _, seconds = time_jaxmle(table, starts)
    peak_bytes, data_bytes = get_peak_memory(), table.memory_usage().sum()
    print(
        f"{int(curve_count):,} curves, starts={starts}: {format_times(seconds)};"
        f" peak memory {peak_bytes / 1e9:.2f} GB, which is {(peak_bytes - data_bytes) / 1e9:.2f} GB more than the data"
    )


def compare_dask_with_threads(curve_count=30_000):
    """Time the default search on local threads and on Dask workers, each after a small fit that compiles."""
    from distributed import Client, LocalCluster

    table, warmup_table = simulate_curves(int(curve_count)), simulate_curves(6000, seed=1)
    time_jaxmle(warmup_table, 32)
    thread_logliks, (thread_seconds, _) = time_jaxmle(table, "auto")
    cluster = LocalCluster(n_workers=CORE_COUNT, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        executor = client.get_executor()
        time_jaxmle(warmup_table, 32, executor=executor)
        dask_logliks, (dask_seconds, _) = time_jaxmle(table, "auto", executor=executor)
    print(
        f"{len(thread_logliks):,} curves: {CORE_COUNT} threads {thread_seconds:.1f} s,"
        f" {CORE_COUNT} Dask workers {dask_seconds:.1f} s, which is {thread_seconds / dask_seconds:.0%} of the speed;"
        f" identical log-likelihoods: {np.array_equal(thread_logliks, dask_logliks)}"
    )


COMMANDS = {
    "starts": report_misses_by_start_count,
    "peer": compare_with_curve_fit,
    "memory": report_peak_memory,
    "dask": compare_dask_with_threads,
}

if __name__ == "__main__":
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Inherited by the worker processes.
    COMMANDS[sys.argv[1]](*sys.argv[2:])
