"""Time and memory of a simultaneous fit, by the number of groups. Requires an otherwise idle Linux machine."""

import jax.numpy as jnp
import numpy as np
from harness import (
    format_duration,
    format_gigabytes,
    get_peak_memory,
    print_header,
    print_row,
    reset_peak_memory,
    time_call,
)
from jax.scipy.stats import norm

import jaxmle as mle

GROUP_COUNTS = (1_000, 10_000, 100_000)
TIME, TRUE_RATE, NOISE_SD = np.linspace(0, 4, 15), 0.7, 0.1
MODEL = mle.Model(
    lambda p, d: norm.logpdf(d["y"], p["amplitude"] * jnp.exp(-p["rate"] * d["time"]), NOISE_SD),
    {"rate": (0, np.inf), "amplitude": (-np.inf, np.inf)},
)


def fit_decays(group_count, shared):
    """Return the fit of simulated decay curves, and its seconds."""
    rng = np.random.default_rng(0)
    y = rng.normal(rng.uniform(1, 5, (group_count, 1)) * np.exp(-TRUE_RATE * TIME), NOISE_SD)
    return time_call(mle.fit, MODEL, {"y": y, "time": TIME[None]}, batch_ndim=1, shared=shared, progress=False)


def report_group_scaling():
    """Print the warm time and the process's peak memory with a shared rate, beside the time of separate fits."""
    for shared in ("rate", None):  # compiles the kernels of a small and of a large job
        fit_decays(3_000, shared)
    print_header("Groups", "Shared rate", "Peak memory", "Error of the rate, in se", "Separate fits")
    for group_count in GROUP_COUNTS:
        reset_peak_memory()
        fit, seconds = fit_decays(group_count, "rate")
        memory, (estimate, se, _) = format_gigabytes(get_peak_memory()), fit.shared.loc["rate"]
        separate_time = format_duration(fit_decays(group_count, None)[1])
        print_row(group_count, format_duration(seconds), memory, f"{(estimate - TRUE_RATE) / se:.1f}", separate_time)
