"""Compare the GPU with one CPU core on large jobs. Where the core runs part of a job, its time is extrapolated."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import arrays
import jax
import numpy as np
from cases import CASES
from harness import (
    CORE_IDS,
    call_in_subprocess,
    format_duration,
    format_number,
    print_header,
    print_row,
    select_cases,
    time_call,
)
from measurements import time_cold_and_warm_fits


class Job(NamedTuple):
    title: str
    case_name: str
    starts: int | str
    #: The sizes of the data on each device, in the case's `size_unit`.
    gpu_size: int
    cpu_size: int


SPOT_COUNT = 10_000_000
JOBS = {
    "million": Job("Hybrid bandit, 1,000 starts each", "bandit", starts=1000, gpu_size=1000, cpu_size=50),
    "bandit": Job("Hybrid bandit", "bandit", starts="auto", gpu_size=1002, cpu_size=1002),
    "gambling": Job("Gambling task (VPP)", "gambling", starts="auto", gpu_size=60, cpu_size=60),
    "regression": Job(CASES["regression"].title, "regression", starts="auto", gpu_size=100_000, cpu_size=100_000),
}


def get_accelerator_name():
    return None if jax.default_backend() == "cpu" else jax.devices()[0].device_kind


def simulate_case(case_name, size):
    return CASES[case_name].simulate_data(size)


def measure_case(case_name, data, starts):
    """Return the cold seconds, the warm seconds and the total number of starts, on JAX's first device."""
    case = CASES[case_name]
    with jax.default_device(jax.devices()[0]):  # Otherwise a job of a few seconds would stay on the CPU.
        cold_seconds, warm_seconds, fit = time_cold_and_warm_fits(case.make_model(), data, by=case.by, starts=starts)
    return cold_seconds, warm_seconds, int(fit.table.n_starts.sum())


def scale_size(size, factor):
    return max(round(size * factor), 2)


def measure_in_subprocess(job, size, core_ids):
    """Call `measure_case` on `core_ids`, or on the GPU if that is None.

    Another process simulates the data on the CPU, so that both devices fit the same table.
    """
    data = call_in_subprocess("device.simulate_case", job.case_name, size, core_ids=core_ids or CORE_IDS[:1])
    return call_in_subprocess("device.measure_case", job.case_name, data, job.starts, core_ids=core_ids)


def time_spots(spot_count):
    """Return the warm seconds for `spot_count` spots from one start, from host arrays to results."""
    data = arrays.simulate_spots(arrays.DISTINCT_SPOT_COUNT)
    data["photons"] = np.resize(data["photons"], (spot_count, data["photons"].shape[1]))
    return [time_call(arrays.fit_batch, arrays.SPOT_MODEL, data, starts=1)[1] for _ in range(2)][1]


def run_section(options):
    if not (accelerator_name := call_in_subprocess("device.get_accelerator_name")):
        print("Skipped: JAX has no GPU.")
        return
    spot_count = scale_size(SPOT_COUNT, options.scale)
    spot_rate = spot_count / call_in_subprocess("device.time_spots", spot_count)
    print(f"{accelerator_name}: {spot_rate / 1e6:.2f} million spots a second, from one start.")
    print_header("Job", "Size", "Starts", f"{accelerator_name}: cold", "Warm", "One core, warm", "Ratio")
    jobs, has_core_per_job = [JOBS[name] for name in select_cases(JOBS, options)], len(CORE_IDS) > len(JOBS)
    with ThreadPoolExecutor(len(JOBS) + 1 if has_core_per_job else 1) as pool:
        cpu_futures = []
        for job_index, job in enumerate(jobs):
            core_ids = [CORE_IDS[-1 - job_index if has_core_per_job else -1]]
            cpu_futures.append(
                pool.submit(measure_in_subprocess, job, scale_size(job.cpu_size, options.scale), core_ids)
            )
        for job, cpu_future in zip(jobs, cpu_futures, strict=True):
            size = scale_size(job.gpu_size, options.scale)
            cold_seconds, warm_seconds, start_count = pool.submit(measure_in_subprocess, job, size, None).result()
            cpu_seconds = cpu_future.result()[1] * job.gpu_size / job.cpu_size
            note = f", extrapolated from {job.cpu_size / job.gpu_size:.0%} of the job" * (job.cpu_size < job.gpu_size)
            print_row(
                job.title,
                f"{size:,} {CASES[job.case_name].size_unit}",
                start_count,
                format_duration(cold_seconds),
                format_duration(warm_seconds),
                format_duration(cpu_seconds) + note,
                format_number(cpu_seconds / warm_seconds),
            )
