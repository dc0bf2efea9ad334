"""The sections on the bandit study, on small jobs and on large jobs. Each cold timing runs in a new process."""

import cases
import jax
import numpy as np
import pandas as pd
import studies
from harness import (
    CORE_IDS,
    MISS_TOLERANCE,
    call_in_subprocess,
    format_duration,
    format_gigabytes,
    format_number,
    get_peak_memory,
    print_header,
    print_row,
    select_cases,
    time_call,
)
from jax.scipy.stats import binom
from studies import BANDIT_GROUP_COUNT, BANDIT_KEYS, HYBRID_BOUNDS, HYBRID_MODEL

import jaxmle as mle

#: Of shape (parameters, 2).
HYBRID_BOUNDS_ARRAY = np.array(list(HYBRID_BOUNDS.values()))
NORMAL_MODEL = cases.CASES["cheap"].make_model()
#: Each function returns a model and two data sets of the same shape.
SMALL_JOBS = {
    "binomial": lambda: (
        mle.Model(lambda p, d: binom.logpmf(d["y"], d["n"], p["w"]), {"w": (0, 1)}),
        [{"y": [y], "n": [10]} for y in (7, 3)],
    ),
    "normal": lambda: (NORMAL_MODEL, [cases.simulate_normal(1, 100, seed) for seed in range(2)]),
    "bandit": lambda: (HYBRID_MODEL, [rows for _, rows in studies.load_bandit_trials().groupby(BANDIT_KEYS)][:2]),
}
#: Each function returns a model, its data and the options of `fit`.
LARGE_JOBS = {
    "200 parameters": lambda: (
        mle.Model(cases.compute_logistic_loglik, {"b": mle.Param(shape=200)}),
        cases.simulate_regression(5000, 200),
        {},
    ),
    "a million rows": lambda: (NORMAL_MODEL, cases.simulate_normal(1, 10**6), {}),
    "100,000 groups": lambda: (NORMAL_MODEL, cases.simulate_normal(10**5), {"by": "subject"}),
    "300,000 starts": lambda: (NORMAL_MODEL, cases.simulate_normal(1), {"starts": 300_000}),
    "3,000,000 starts": lambda: (NORMAL_MODEL, cases.simulate_normal(1), {"starts": 3_000_000}),
}


def time_fit(model, data, **options):
    """Return the `Fit` and the elapsed seconds."""
    return time_call(mle.fit, model, data, progress=False, **options)


def time_cold_and_warm_fits(model, data, **options):
    """Fit twice with different seeds. Return the seconds of each fit, and the second `Fit`."""
    (_, cold_seconds), (fit, warm_seconds) = (time_fit(model, data, seed=seed, **options) for seed in (1, 0))
    return cold_seconds, warm_seconds, fit


def time_bandit_study():
    """Return the cold and warm seconds of the hybrid model's fit to all bandit data sets."""
    return time_cold_and_warm_fits(HYBRID_MODEL, studies.load_bandit_trials(), by=BANDIT_KEYS)[:2]


def load_peer_study():
    """Return the trials to time, other trials to compile on, and the peer's uniform starts, of shape (100, 3)."""
    trials = studies.load_bandit_trials()
    starts = np.random.default_rng(1).uniform(*HYBRID_BOUNDS_ARRAY.T, (100, 3))
    return trials[trials.subject <= 100], trials[trials.subject > 401], starts


def time_scipy():
    """Return each data set's best log-likelihood from multi-start L-BFGS-B, and the warm seconds."""
    from losses import compute_hybrid_loss_and_gradient
    from peers import minimize_with_scipy

    def run_multistart(trials, starts):
        best_losses = [
            min(
                minimize_with_scipy(
                    compute_hybrid_loss_and_gradient, start, columns, HYBRID_BOUNDS_ARRAY, has_gradient=True
                )
                for start in starts
            )
            for columns in studies.split_bandit_arrays(trials)
        ]
        return -np.array(best_losses)

    timed_trials, warmup_trials, starts = load_peer_study()
    run_multistart(warmup_trials, starts[:1])
    return time_call(run_multistart, timed_trials, starts)


def report_jaxmle_against_scipy(label, scipy_logliks, scipy_seconds, backend):
    """Print one row. The `label` "the same starts" selects SciPy's starts, and any other the default search."""
    timed_trials, warmup_trials, scipy_starts = load_peer_study()
    starts = dict(zip(HYBRID_BOUNDS, scipy_starts.T, strict=True)) if label == "the same starts" else "auto"
    _, cold_seconds = time_fit(HYBRID_MODEL, warmup_trials, by=BANDIT_KEYS, starts=starts, backend=backend)
    fit, warm_seconds = time_fit(HYBRID_MODEL, timed_trials, by=BANDIT_KEYS, starts=starts, backend=backend)
    lower_count = (fit.loglik < scipy_logliks - MISS_TOLERANCE).sum()
    higher_count = (fit.loglik > scipy_logliks + MISS_TOLERANCE).sum()
    speedups = format_speedup(warm_seconds, scipy_seconds), format_speedup(cold_seconds, scipy_seconds)
    print_row(f"jaxmle, {label}", len(scipy_logliks), *speedups, lower_count, higher_count)


def format_speedup(seconds, baseline_seconds):
    return f"{format_duration(seconds)} ({format_number(baseline_seconds / seconds)} times as fast)"


def compare_with_scipy(options):
    print_header("On one core", "Data sets", "Warm", "Cold", "Maxima lower than the peer's", "Higher")
    one_core = CORE_IDS[:1]
    scipy_logliks, scipy_seconds = call_in_subprocess("measurements.time_scipy", core_ids=one_core)
    print_row("SciPy with Numba, 100 starts", len(scipy_logliks), format_duration(scipy_seconds), "", "", "")
    for label, backend in (("the same starts", "auto"), ("default", "auto"), ('`backend="xla"`', "xla")):
        call_in_subprocess(
            "measurements.report_jaxmle_against_scipy", label, scipy_logliks, scipy_seconds, backend, core_ids=one_core
        )
    scipy_seconds *= BANDIT_GROUP_COUNT / len(scipy_logliks)
    print_row("SciPy with Numba, extrapolated from 200", BANDIT_GROUP_COUNT, format_duration(scipy_seconds), "", "", "")
    cold_seconds, warm_seconds = call_in_subprocess("measurements.time_bandit_study", core_ids=one_core)
    speedups = format_speedup(warm_seconds, scipy_seconds), format_speedup(cold_seconds, scipy_seconds)
    print_row("jaxmle, default", BANDIT_GROUP_COUNT, *speedups, "", "")


def time_small_job(job_name):
    """Return the seconds of the first fit, which compiles, and of a second fit to other data."""
    model, tables = SMALL_JOBS[job_name]()
    return [time_fit(model, table)[1] for table in tables]


def report_small_jobs(options):
    print_header("Model", "First fit", "Second fit, of other data")
    for job_name in select_cases(SMALL_JOBS, options):
        print_row(job_name, *map(format_duration, call_in_subprocess("measurements.time_small_job", job_name)))


def report_core_scaling(options):
    print_header("1,002 hybrid fits", "Warm", "Cold")
    cold_seconds, one_core_seconds = call_in_subprocess("measurements.time_bandit_study", core_ids=CORE_IDS[:1])
    print_row("One core", format_duration(one_core_seconds), format_duration(cold_seconds))
    for core_count in sorted({min(2, len(CORE_IDS)), len(CORE_IDS)} - {1}):
        cold_seconds, warm_seconds = call_in_subprocess(
            "measurements.time_bandit_study", core_ids=CORE_IDS[:core_count]
        )
        print_row(f"{core_count} cores", format_speedup(warm_seconds, one_core_seconds), format_duration(cold_seconds))


def report_missed_maxima(options):
    """Count, for each seed, the real data sets on which the default search misses the best known maximum."""
    if not (studies.BANDIT_DIRECTORY.exists() and studies.GAMBLING_DIRECTORY.exists()):
        print(f"Skipped: the real data are not in {studies.DATA_DIRECTORY}. Set JAXMLE_DATA to their directory.")
        return
    gambling_trials = pd.read_csv(studies.GAMBLING_DIRECTORY / "trials.csv.gz")
    best_logliks = studies.load_best_known_loglik(studies.GAMBLING_DIRECTORY, "vpp", "subject")
    gambling_trials = gambling_trials[gambling_trials.subject.isin(best_logliks.index)]
    jobs = {"vpp": (studies.VPP_MODEL, gambling_trials, "subject", best_logliks)}
    for name, model in studies.BANDIT_MODELS.items():
        best_logliks = studies.load_best_known_loglik(studies.BANDIT_DIRECTORY, name, BANDIT_KEYS)
        jobs[name] = (model, studies.load_bandit_trials(), BANDIT_KEYS, best_logliks)
    print_header("Model", "Data sets", "Missed, by seed", "Mean starts", "Time, last seed")
    for name in select_cases(jobs, options):
        model, trials, by, best_logliks = jobs[name]
        fits, seconds = zip(*(time_fit(model, trials, by=by, seed=seed) for seed in range(options.seeds)), strict=True)
        miss_counts = ", ".join(str((~(fit.loglik >= best_logliks.to_numpy() - MISS_TOLERANCE)).sum()) for fit in fits)
        mean_start_count = np.mean([fit.table.n_starts.mean() for fit in fits])
        print_row(name, len(best_logliks), miss_counts, round(mean_start_count), format_duration(seconds[-1]))


def report_large_job(job_name):
    model, data, fit_options = LARGE_JOBS[job_name]()
    cold_seconds, warm_seconds, fit = time_cold_and_warm_fits(model, data, **fit_options)
    print_row(
        job_name,
        format_duration(cold_seconds),
        format_duration(warm_seconds),
        format_gigabytes(get_peak_memory()),
        f"{(fit.table.status == 'converged').mean():.0%}",
    )


def report_large_jobs(options):
    print_header("Job", "Cold", "Warm", "Memory", "Converged")
    for job_name in select_cases(LARGE_JOBS, options):
        call_in_subprocess("measurements.report_large_job", job_name)


def print_environment():
    source = "real" if studies.BANDIT_DIRECTORY.exists() else "simulated"
    device = jax.devices()[0].device_kind
    print(f"jax {jax.__version__} on {device}; CPU cores: {len(CORE_IDS)}; the 1,002 bandit data sets are {source}.")
