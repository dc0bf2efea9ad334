"""Subprocess isolation, timing, peak memory and Markdown tables for the benchmarks."""

import importlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

#: In log-likelihood units. A fit is a miss if it is further than this below the best value of any method.
MISS_TOLERANCE = 1e-3
#: A call that takes fewer seconds than this is repeated, because noise dominates a single short timing.
SHORT_CALL_SECONDS = 0.1
#: Timings of a short call, of which the minimum is reported.
SHORT_CALL_TIMING_COUNT = 3
#: The CPU cores that this process may run on.
CORE_IDS = sorted(os.sched_getaffinity(0))


def call_in_subprocess(qualified_name, *args, core_ids=None):
    """Call a function in a new process with no compilation cache, and return its result.

    Args:
        qualified_name: "module.function", for a module in this directory.
        *args: The function's arguments. They and its result must be picklable.
        core_ids: The CPU cores to pin the process to. With None it runs on JAX's default device.
    """
    environment = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-u", __file__]
    if core_ids:
        command = ["taskset", "-c", ",".join(map(str, core_ids)), *command]
        environment |= {"JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as output_directory:
        result_path = Path(output_directory, "result")
        process = subprocess.run([*command, qualified_name, result_path], input=pickle.dumps(args), env=environment)
        if process.returncode:
            sys.exit(f"{qualified_name} failed with exit status {process.returncode}.")
        return pickle.loads(result_path.read_bytes()) if result_path.exists() else None


def time_call(function, *args, **options):
    """Return the result of `function(*args, **options)` and the elapsed seconds."""
    start_time = time.perf_counter()
    return function(*args, **options), time.perf_counter() - start_time


def time_call_with_repeats(function, *args, **options):
    """Time a call like `time_call`, but take the minimum of several timings if it is under `SHORT_CALL_SECONDS`."""
    result, seconds = time_call(function, *args, **options)
    repeat_count = SHORT_CALL_TIMING_COUNT - 1 if seconds < SHORT_CALL_SECONDS else 0
    return result, min([seconds, *(time_call(function, *args, **options)[1] for _ in range(repeat_count))])


def get_peak_memory():
    """Return the peak resident set size in bytes, since the process started or since `reset_peak_memory`."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def reset_peak_memory():
    Path("/proc/self/clear_refs").write_text("5")


def select_cases(names, options):
    """Return the `names` that `--cases` lists, or without that option, those that `--skip` does not."""
    return [name for name in names if (name in options.cases if options.cases else name not in options.skip)]


def format_number(number):
    """Format `number` with at least three significant digits."""
    return f"{number:,.0f}" if number >= 99.95 else f"{number:#.3g}"


def format_duration(seconds):
    return f"{format_number(seconds)} s" if seconds >= 0.9995 else f"{format_number(max(1000 * seconds, 0.001))} ms"


def format_gigabytes(byte_count):
    return f"{byte_count / 1e9:.2f} GB"


def print_row(*cells):
    print("| " + " | ".join(f"{cell:,}" if type(cell) is int else str(cell) for cell in cells) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells), flush=True)


if __name__ == "__main__":
    module_name, function_name = sys.argv[1].split(".")
    function = getattr(importlib.import_module(module_name), function_name)
    warnings.simplefilter("ignore", UserWarning)  # Unconverged fits warn, and the tables count them as misses.
    Path(sys.argv[2]).write_bytes(pickle.dumps(function(*pickle.load(sys.stdin.buffer))))
