"""Parameter and model recovery."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import REAL
from jax.scipy.stats import beta, norm
from pytest import approx
from scipy import stats

import jaxmle as mle
from jaxmle.comparison.true_parameters import sample_from_priors

LINEAR_MODEL = mle.Model(
    lambda p, d: norm.logpdf(d["y"], p["a"] + p["b"] * d["x"]),
    {"a": REAL, "b": REAL},
    simulate=lambda key, p, d: {"y": p["a"] + p["b"] * d["x"] + jax.random.normal(key, d["x"].shape)},
)
DESIGN = pd.DataFrame({"x": [1.0, 2, 3, 4]})


def test_linear_parameter_recovery_matches_theory():
    recovery = mle.recover(LINEAR_MODEL, DESIGN, n=2000, params={"a": (-1, 1), "b": (-5, 5)}, intervals="wald")
    assert recovery.summary.rmse.tolist() == approx(np.sqrt([1.5, 0.2]), rel=0.05)
    assert recovery.summary.coverage.tolist() == approx([0.95, 0.95], abs=0.015)
    assert recovery.summary.bias.tolist() == approx([0, 0], abs=0.07)
    assert recovery.summary.correlation["a"] == approx(np.sqrt(1 / (1 + 4.5)), abs=0.05)
    assert "under 0.7: a." in repr(recovery)
    assert "a with b" in repr(recovery)


@pytest.mark.slow
def test_confusion_matrix_matches_chi_squared_theory():
    data = pd.concat([DESIGN.assign(id=k, y=2 * DESIGN.x + k) for k in range(5)])
    comparison = mle.compare({"flat": LINEAR_MODEL.fix(b=0), "line": LINEAR_MODEL}, data, by="id")
    recovery = mle.recover(comparison, n=1000, criterion="aic")
    assert recovery.confusion.loc["flat", "line"] == approx(stats.chi2.sf(2, 1), abs=0.03)
    assert recovery.confusion.loc["line", "line"] > 0.99
    assert recovery.inversion.loc["line", "line"] == approx(1 / (1 + stats.chi2.sf(2, 1)), abs=0.03)
    true_intercepts = recovery.parameters["line"].table.query("param == 'a'")["true"].round(5)
    assert true_intercepts.value_counts().to_dict() == dict.fromkeys(range(5), 200)
    assert recovery.parameters["line"].summary.coverage.tolist() == approx([0.95, 0.95], abs=0.025)
    assert "P(simulated | chosen)" in repr(recovery)


def test_true_parameters_follow_priors_at_any_scale():
    params = {
        "w": mle.Param(0, 1, prior=lambda w: beta.logpdf(w, 0.5, 2)),
        "far": mle.Param(prior=lambda x: norm.logpdf(x, 5000, 30)),
        "flat": (2, 4),
        "shares": mle.Simplex(3),
    }
    drawn = sample_from_priors(mle.Model(LINEAR_MODEL.loglik, params), 500, 0)
    distributions = {"w": stats.beta(0.5, 2), "far": stats.norm(5000, 30), "flat": stats.uniform(2, 2)}
    assert (
        min(stats.kstest(drawn[name], distribution.cdf).pvalue for name, distribution in distributions.items()) > 0.001
    )
    assert stats.kstest(drawn["shares"][:, 2], stats.beta(1, 2).cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ("priors", "give a, b a prior or finite bounds"),
        ({"a": (0, 1)}, "give a range for b"),
        ({"a": (1, 0), "b": 0}, "low <= high"),
        ({"aa": 0}, "No model has a parameter 'aa'"),
    ],
)
def test_invalid_sampling_spec_raises(params, message):
    with pytest.raises(mle.ModelError, match=message):
        mle.recover(LINEAR_MODEL, DESIGN, params=params)


@pytest.mark.slow
def test_hierarchical_recovery_samples_and_refits_population():
    rng, design = np.random.default_rng(0), pd.concat([DESIGN.assign(id=k, old=k % 2) for k in range(60)])
    true_params = {"a": rng.normal(np.arange(60) % 2, 1), "b": 2}
    data = mle.simulate(LINEAR_MODEL, design, params=true_params, by="id")
    hierarchical_fit = mle.fit_hierarchical(LINEAR_MODEL, data, by="id", shared=["b"], covariates={"a": ["old"]})
    recovery = mle.recover(hierarchical_fit, n=600)
    assert recovery.table.query("param == 'a'")["true"].nunique() == 600
    assert recovery.summary.coverage["a"] == approx(0.95, abs=0.03)
    assert recovery.population.sd["a"] == approx(recovery.population.true_sd["a"], rel=0.12)
    assert recovery.effects.estimate.item() == approx(recovery.effects.true.item(), abs=0.3)
