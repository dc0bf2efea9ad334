"""Estimates, standard errors and intervals against fits by R and SciPy, with default settings."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import REAL
from jax.scipy.stats import norm, poisson
from pytest import approx

import jaxmle as mle

REFERENCE_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "reference"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not REFERENCE_DIRECTORY.exists(), reason="the reference fits are not beside the checkout"),
]
HOUSING_COVARIATES = ["infl_medium", "infl_high", "type_apartment", "type_atrium", "type_terrace", "cont_high"]


def make_retention_model(compute_decay):
    def compute_loglik(p, d):
        recall_probability = p["w1"] * compute_decay(d["t"], p["w2"])
        return d["k"] * jnp.log(recall_probability) + (d["n"] - d["k"]) * jnp.log(1 - recall_probability)

    return mle.Model(compute_loglik, {"w1": (0, np.inf), "w2": (0, np.inf)})


def compute_weibull_loglik(p, d):
    z = (jnp.log(d["time"]) - p["intercept"] - p["age"] * d["age"] - p["female"] * d["female"]) / jnp.exp(
        p["log_sigma"]
    )
    return d["event"] * (z - p["log_sigma"] - jnp.log(d["time"])) - jnp.exp(z)


def compute_ordered_probit_loglik(p, d):
    linear_predictor = sum(p[name] * d[name] for name in HOUSING_COVARIATES)
    cumulative_probabilities = norm.cdf(p["cut"] - linear_predictor[:, None])
    probabilities = jnp.diff(cumulative_probabilities, axis=1, prepend=0.0, append=1.0)
    return d["freq"] * jnp.log(probabilities[jnp.arange(len(linear_predictor)), d["sat"]])


def make_mixture_model(column):
    def compute_loglik(p, d):
        log_components = norm.logpdf(d[column][:, None], p["mu"], p["sigma"]) + jnp.log(
            jnp.array([p["weight1"], 1 - p["weight1"]])
        )
        return jax.nn.logsumexp(log_components, axis=1)

    return mle.Model(compute_loglik, {"weight1": (0, 1), "mu": mle.Ordered(2), "sigma": mle.Param(0.1, shape=2)})


def make_hmm_model(state_count):
    def compute_loglik(p, d):
        def run_forward_step(state_probabilities, emission_probabilities):
            joint = state_probabilities * emission_probabilities
            return joint / joint.sum() @ p["gamma"], jnp.log(joint.sum())

        stationary = jnp.linalg.solve((jnp.eye(state_count) - p["gamma"] + 1).T, jnp.ones(state_count))
        return jax.lax.scan(run_forward_step, stationary, poisson.pmf(d["count"][:, None], p["lambda"]))[1]

    return mle.Model(
        compute_loglik, {"lambda": mle.Ordered(state_count, 0), "gamma": mle.Simplex(state_count, rows=state_count)}
    )


CASES = {
    ("myung2003", "power"): make_retention_model(lambda t, rate: t**-rate),
    ("myung2003", "exponential"): make_retention_model(lambda t, rate: jnp.exp(-rate * t)),
    ("lung_weibull", "weibull"): mle.Model(
        compute_weibull_loglik, dict.fromkeys(["intercept", "age", "female", "log_sigma"], REAL)
    ),
    ("housing_ordered_probit", "ordered_probit"): mle.Model(
        compute_ordered_probit_loglik, dict.fromkeys(HOUSING_COVARIATES, REAL) | {"cut": mle.Ordered(2)}
    ),
    ("faithful_mixture", "waiting"): make_mixture_model("waiting"),
    ("faithful_mixture", "eruptions"): make_mixture_model("eruptions"),
    ("earthquakes_hmm", "two_state"): make_hmm_model(2),
    ("earthquakes_hmm", "three_state"): make_hmm_model(3),
}


def translate_param_name(name, model):
    """Convert a 1-based reference `name`, such as `gamma12`, to its name in `model`, such as `gamma[0,1]`."""
    stem = name.rstrip("123")
    return name if name in model.params else f"{stem}[{','.join(str(int(k) - 1) for k in name[len(stem) :])}]"


@pytest.mark.parametrize(("dataset", "name"), CASES)
def test_fit_matches_reference(dataset, name):
    model, data = CASES[dataset, name], pd.read_csv(REFERENCE_DIRECTORY / dataset / "data.csv")
    expected = json.loads((REFERENCE_DIRECTORY / dataset / "expected.json").read_text())["models"][name]
    fit = mle.fit(model, data)
    row = fit.table.iloc[0]
    assert (row.status, row.identified) == ("converged", True)
    assert row.at_bound == ("gamma[2,0]" if name == "three_state" else "")
    assert fit.loglik == approx(expected["loglik"], abs=1e-6)
    for param, se in expected["se"].items():
        assert row[translate_param_name(param, model)] == approx(expected["estimates"][param], abs=1e-4 * se)
        assert row[f"{translate_param_name(param, model)}_se"] == approx(se, rel=1e-4)
    if "profile_ci_95" in expected:
        intervals = mle.confint(fit).set_index("param")
        for param, endpoints in expected["profile_ci_95"].items():
            assert list(intervals.loc[translate_param_name(param, model), ["lower", "upper"]]) == approx(
                endpoints, abs=1e-3 * expected["se"][param]
            )
    if "sandwich_se" in expected and "freq" not in data:
        intervals = mle.confint(fit, method="sandwich").set_index("param")
        for param, se in expected["sandwich_se"].items():
            assert (intervals.upper - intervals.lower)[translate_param_name(param, model)] == approx(
                2 * 1.959964 * se, rel=1e-4
            )


@pytest.mark.filterwarnings("ignore:The fit did not converge")
def test_nist_problems_reach_their_certified_values():
    """From an official start alone, 52 of the 54 runs reach six digits. With "auto", all reach the minimum."""
    data = pd.read_csv(REFERENCE_DIRECTORY / "nist_strd" / "data.csv")
    problems = json.loads((REFERENCE_DIRECTORY / "nist_strd" / "expected.json").read_text())["problems"]
    functions = {name: getattr(jnp, name) for name in ("exp", "log", "sin", "cos", "arctan", "pi")}
    inexact_runs = []
    for name, problem in problems.items():

        def compute_loglik(p, d, problem=problem):
            scope = {
                **functions,
                **p,
                **{key: d[key] for key in ("x", "y", "x2") if key != "x2" or key in problem["formula"]},
            }
            residuals = eval(problem["response"], scope) - eval(problem["formula"], scope)
            return -jnp.log(jnp.sum(residuals**2)) * problem["n_obs"] / 2

        model, rows = mle.Model(compute_loglik, dict.fromkeys(problem["parameters"], REAL)), data[data.problem == name]
        sort_terms = np.sort if name.startswith("Lanczos") else np.asarray
        for start_name in ("start1", "start2"):
            start = {key: [value] for key, value in zip(problem["parameters"], problem[start_name], strict=True)}
            estimates = list(mle.fit(model, rows, starts=start).params.values())
            if not np.allclose(sort_terms(estimates), sort_terms(problem["estimates"]), rtol=1e-6, atol=0):
                inexact_runs.append((name, start_name))
            loglik = mle.fit(model, rows, starts=[start, "auto"]).loglik
            assert np.exp(-2 * loglik / problem["n_obs"]) < problem["rss"] * (1 + 1e-6), name
    assert len(inexact_runs) <= 2, inexact_runs
