"""Simulation from distributions whose parameters are NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats

import jaxmle as mle

DESIGN = pd.DataFrame({"x": [1.0, 1.0, -1.0, 1.0, 1.0]})
TASK = mle.Task({"choice": ["L", "R", "C"]})
DISTRIBUTIONS = {
    "normal": (stats.norm.logpdf, lambda key, mean: mean + jax.random.normal(key, mean.shape)),
    "bernoulli": (stats.bernoulli.logpmf, jax.random.bernoulli),
    "poisson": (stats.poisson.logpmf, jax.random.poisson),
}


def make_choice_model(invalid_logits, task=TASK):
    def run_trial(p, state, t):
        t.choice("choice", jnp.where(t["x"] > 0, jnp.array([0, p["a"], -jnp.inf]), jnp.array(invalid_logits)))

    return mle.TrialModel(run_trial, {"a": (0, 1)}, task=task)


@pytest.mark.parametrize("logits", [[0, 1, np.nan], [0, np.inf, 0], [-np.inf] * 3])
def test_invalid_logits_raise(logits):
    with pytest.raises(mle.ModelError, match="'choice' in row 2"):
        mle.simulate(make_choice_model(logits), DESIGN, params={"a": 0.5})


def test_invalid_logits_raise_in_recovery():
    with pytest.raises(mle.ModelError, match="'choice' in row 2"):
        mle.recover(make_choice_model([np.nan] * 3), DESIGN, n=2, params={"a": (0, 1)})


def test_nan_logit_of_unavailable_option_is_ignored():
    task = mle.Task(TASK.responses, offered={"choice": lambda t: jnp.array([True, True, False])})
    data = mle.simulate(make_choice_model([0, 1, np.nan], task), DESIGN, params={"a": 0.5})
    assert data.choice.isin(["L", "R"]).all()


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_response_with_nan_parameter_is_missing(name):
    log_prob, sample = DISTRIBUTIONS[name]

    def run_trial(p, state, t):
        mean = p["a"] * jnp.sqrt(t["x"])
        t.response("y", lambda y: log_prob(y, mean), lambda key: sample(key, mean))

    model = mle.TrialModel(run_trial, {"a": (0, 1)}, task=mle.Task({"y": None}))
    with pytest.warns(UserWarning, match="'y' is a missing value in row 2"):
        data = mle.simulate(model, DESIGN, params={"a": 0.5})
    assert data.y.isna().tolist() == (DESIGN.x < 0).tolist()


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_simulator_with_nan_parameter_warns(name):
    log_prob, sample = DISTRIBUTIONS[name]
    model = mle.Model(
        lambda p, d: log_prob(d["y"], p["a"] * jnp.sqrt(d["x"])),
        {"a": (0, 1)},
        simulate=lambda key, p, d: {"y": sample(key, p["a"] * jnp.sqrt(d["x"]))},
    )
    with pytest.warns(UserWarning, match=r"'y' .* in row 2.*affected: 1\)"):
        mle.simulate(model, DESIGN, params={"a": 0.5})


def test_missing_draw_does_not_round_long_integer_labels():
    labels = [2**60 + 1, 2**60 + 2]

    def run_trial(p, state, t):
        t.choice("choice", jnp.array([0, p["a"]]))

    model = mle.TrialModel(run_trial, {"a": (-1, 1)}, task=mle.Task({"choice": labels}))
    fit = mle.fit(model, pd.DataFrame({"choice": pd.array([*labels, None, *labels], "Int64"), "trial": range(5)}))
    choices = mle.simulate(fit).choice
    assert choices.isna().sum() == 1 and set(choices.dropna()) <= set(labels)
