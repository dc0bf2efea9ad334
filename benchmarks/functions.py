"""Time every public function that computes, on a simulated bandit study with the ready-made models.

Each family of calls runs in a new process, so a cold call follows only the earlier calls of its family and the fit that
it needs. A warm call repeats the cold one. Memory is the process's peak over both.

Each `measure_*_calls` function takes `measure_call(label, function, *args, **options)`, which records one row of the
table and returns the function's result.
"""

import io
import tempfile
from pathlib import Path

import cases
import jax
import jax.numpy as jnp
import studies
from harness import (
    call_in_subprocess,
    format_duration,
    format_gigabytes,
    get_peak_memory,
    print_header,
    print_row,
    reset_peak_memory,
    select_cases,
    time_call,
)

import jaxmle as mle
from jaxmle import models, plot

#: The size of the smaller study, before `--scale`. The larger one has ten times as many subjects.
SUBJECT_COUNT = 10
BOOTSTRAP_REPLICATE_COUNT = 20
CANDIDATE_MODELS = models.abcd_models()
HYBRID_MODEL, DELTA_MODEL = CANDIDATE_MODELS["hybrid"], CANDIDATE_MODELS["delta"]
FIT_OPTIONS = {"by": "subject", "progress": False}


def render_plot(plot_function, *args, **options):
    """Draw a plot and rasterize it, so that its time includes the rendering."""
    from matplotlib.figure import Figure

    plot_function(*args, ax=(figure := Figure()).subplots(), **options)
    figure.savefig(io.BytesIO())


def render_summary(result):
    return repr(result), result._repr_html_()


def measure_fit_calls(measure_call, trials):
    fit = measure_call("fit", mle.fit, HYBRID_MODEL, trials, **FIT_OPTIONS)
    measure_call("Fit: text and HTML", render_summary, fit)
    measure_call("evaluate", mle.evaluate, HYBRID_MODEL, fit.params, trials, by="subject")
    measure_call("score", mle.score, fit, trials)
    measure_call("simulate", mle.simulate, fit)
    measure_call("latents", mle.latents, fit)
    measure_call("covariance", mle.covariance, fit)
    measure_call("derive", mle.derive, fit, lambda p: 3 ** p["c"] - 1)
    for method in ("wald", "sandwich"):
        measure_call(f"confint, {method}", mle.confint, fit, method=method)
    with tempfile.TemporaryDirectory() as output_directory:
        measure_call("save", mle.save, fit, path := Path(output_directory, "fit"))
        measure_call("load", mle.load, path, HYBRID_MODEL, trials)
    measure_call("confint, profile", mle.confint, fit)
    measure_call("profile", mle.profile, fit, "alpha")


def measure_bootstrap_calls(measure_call, trials):
    fit, n = mle.fit(HYBRID_MODEL, trials, **FIT_OPTIONS), BOOTSTRAP_REPLICATE_COUNT
    measure_call(f"bootstrap, n={n}", mle.bootstrap, fit, n, progress=False)
    measure_call(f"confint, bootstrap, n={n}", mle.confint, fit, method="bootstrap", n=n)


def measure_comparison_calls(measure_call, trials):
    comparison = measure_call("compare, three models", mle.compare, CANDIDATE_MODELS, trials, **FIT_OPTIONS)
    measure_call(
        "Comparison: table, totals, evidence", lambda: (comparison.table, comparison.totals, comparison.evidence())
    )
    measure_call("bms", mle.bms, comparison.evidence())
    measure_call("Comparison.bms", comparison.bms)
    measure_call("Comparison: text and HTML", render_summary, comparison)
    measure_call("lr_test", comparison.lr_test, "delta", "hybrid", at={"w": 1})
    measure_call(
        "lr_test, bootstrap, n=19", comparison.lr_test, "delta", "hybrid", at={"w": 1}, method="bootstrap", n=19
    )
    measure_call("plot.comparison", render_plot, plot.comparison, comparison)
    measure_call("plot.differences", render_plot, plot.differences, comparison, "delta", "hybrid")
    recovery = measure_call(
        "recover, three models", mle.recover, comparison, n=trials.subject.nunique(), progress=False
    )
    measure_call("ModelRecovery: text and HTML", render_summary, recovery)
    measure_call("Recovery: text and HTML", render_summary, recovery.parameters["hybrid"])
    measure_call("plot.confusion", render_plot, plot.confusion, recovery)
    measure_call("plot.recovery", render_plot, plot.recovery, recovery.parameters["hybrid"], "alpha")


def measure_cross_validation_calls(measure_call, trials):
    measure_call("cross_validate", mle.cross_validate, HYBRID_MODEL, trials, **FIT_OPTIONS)


def measure_hierarchical_calls(measure_call, trials):
    hierarchical_fit = measure_call("fit_hierarchical, delta", mle.fit_hierarchical, DELTA_MODEL, trials, **FIT_OPTIONS)
    measure_call("HierarchicalFit: text and HTML", render_summary, hierarchical_fit)
    measure_call("draw_subjects", hierarchical_fit.draw_subjects)
    separate_fit = mle.fit(DELTA_MODEL, trials, starts=4, **FIT_OPTIONS)
    measure_call("plot.shrinkage", render_plot, plot.shrinkage, hierarchical_fit, separate_fit, "alpha")


def measure_solve_calls(measure_call, trials):
    """Use the plain `lax.scan` model, because a `TrialModel`'s responses cannot be traced."""
    encoded_trials = studies.encode_choices(trials)
    data = {
        name: jnp.asarray(encoded_trials[name].to_numpy().reshape(-1, studies.BANDIT_TRIAL_COUNT))
        for name in studies.BANDIT_COLUMNS
    }

    def estimate_learning_rate(columns):
        return mle.solve(studies.HYBRID_MODEL, columns).params["alpha"]

    def sum_learning_rates(reward):
        return jax.vmap(estimate_learning_rate)(data | {"reward": reward}).sum()

    first_subject = {name: column[0] for name, column in data.items()}
    for label, function, argument in [
        ("jit, one subject", estimate_learning_rate, first_subject),
        ("vmap", jax.vmap(estimate_learning_rate), data),
        ("grad of vmap", jax.grad(sum_learning_rates), data["reward"]),
    ]:
        measure_call(f"solve, {label}", lambda f, x: f(x).block_until_ready(), jax.jit(function), argument)


def measure_sklearn_calls(measure_call, trials):
    """Fit a normal model to the rewards, because `MLEstimator.predict` requires a model with `predict`."""
    from jaxmle.sklearn import MLEstimator

    bounds = cases.CASES["cheap"].bounds
    model = mle.Model(cases.compute_normal_loglik, bounds, predict=lambda p, d: p["mu"] + 0 * d["trial"])
    estimator, features = MLEstimator(model, by="subject"), trials[["subject", "trial"]]
    measure_call("MLEstimator.fit, normal", estimator.fit, features, trials.reward)
    measure_call("MLEstimator.score", estimator.score, features, trials.reward)
    measure_call("MLEstimator.predict", estimator.predict, features)
    measure_call("MLEstimator.transform", estimator.transform, features)


def measure_plot_calls(measure_call, trials):
    fit = mle.fit(HYBRID_MODEL, trials, **FIT_OPTIONS)
    args_by_plot = {
        "estimates": ["alpha"],
        "latents": ["error"],
        "predictive": ["reward", "trial"],
        "waterfall": [],
        "misses": [],
        "profile": ["alpha"],
        "likelihood": ["alpha"],
        "surface": ["alpha", "c"],
    }
    for name, args in args_by_plot.items():
        measure_call(f"plot.{name}", render_plot, getattr(plot, name), fit, *args)


FAMILIES = {
    "fit": measure_fit_calls,
    "bootstrap": measure_bootstrap_calls,
    "compare": measure_comparison_calls,
    "cross_validate": measure_cross_validation_calls,
    "hierarchical": measure_hierarchical_calls,
    "solve": measure_solve_calls,
    "sklearn": measure_sklearn_calls,
    "plot": measure_plot_calls,
}


def measure_family(family_name, trials):
    """Return the formatted cold time, warm time and peak memory of each call in a family, by label."""
    cells_by_label = {}

    def measure_call(label, function, *args, **options):
        reset_peak_memory()
        (_, cold_seconds), (result, warm_seconds) = (time_call(function, *args, **options) for _ in range(2))
        memory = format_gigabytes(get_peak_memory())
        cells_by_label[label] = format_duration(cold_seconds), format_duration(warm_seconds), memory
        return result

    FAMILIES[family_name](measure_call, trials)
    return cells_by_label


def run_section(options):
    base_size = max(round(SUBJECT_COUNT * options.scale), 6)
    tables = {size: studies.simulate_study(size) for size in (base_size, 10 * base_size)}
    print_header("Call", *(cell for size in tables for cell in (f"{size:,} subjects: cold", "Warm", "Memory")))
    for family_name in select_cases(FAMILIES, options):
        small_study_cells, large_study_cells = (
            call_in_subprocess("functions.measure_family", family_name, trials) for trials in tables.values()
        )
        for label in small_study_cells:
            print_row(label, *small_study_cells[label], *large_study_cells[label])
