"""Arguments of the wrong type, lists of reset columns, and other edge cases of the interface."""

import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import pandas as pd
import pytest

import jaxmle as mle
from jaxmle import models

MODEL = mle.Model(lambda p, d: -((d["y"] - p["drop"]) ** 2), {"drop": (0, 9)})
DATA = {"y": [3.0, 4.0, 6.0], "site": [1, 1, 2]}


@pytest.fixture(scope="module")
def fit():
    return mle.fit(MODEL, DATA, starts=2)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda fit: models.design(2.5, 10), "subjects"),
        (lambda fit: models.two_step_design(2, seed=0.5), "seed"),
        (lambda fit: models.bandit_task(0.8), "means"),
        (lambda fit: models.bandit_task(offered="option"), "offered"),
        (lambda fit: models.wiener(rt=["rt"]), "rt"),
        (lambda fit: models.wiener(lapse_within=(0, 3)), "lapse_within"),
        (lambda fit: models.delta(bounds=["alpha"]), "bounds"),
        (lambda fit: models.delta(reset=[["block"]]), "reset"),
        (lambda fit: mle.Model(MODEL.loglik, {}, n_obs=3), "n_obs"),
        (lambda fit: MODEL.vary(None, by="site"), "vary"),
        (lambda fit: mle.evaluate(MODEL, {"drop": "one"}, DATA), "params"),
        (lambda fit: mle.confint(fit, method="sandwich", cluster=["site"]), "cluster"),
        (lambda fit: mle.profile(fit, ["drop"]), "name"),
        (lambda fit: mle.save(fit, None), "path"),
    ],
)
def test_wrong_argument_is_named(call, name, fit):
    with pytest.raises(mle.ModelError, match=f"`{name}`"):
        call(fit)


def test_reset_by_several_columns_equals_reset_by_their_combination():
    rng, params = np.random.default_rng(0), {"alpha": 0.5, "beta": 3.0}
    data = pd.DataFrame({"session": np.repeat([1, 2, 2], 5), "block": np.repeat([1, 1, 2], 5)})
    data = data.assign(choice=rng.integers(1, 3, 15), reward=1, run=np.arange(15) // 5)
    expected = mle.evaluate(models.delta(reset="run"), params, data)
    assert mle.evaluate(models.delta(reset=["session", "block"]), params, data) == pytest.approx(expected)


def test_profile_plot_of_parameter_named_drop(fit):
    curve = mle.plot.profile(fit, "drop", ax=matplotlib.figure.Figure().subplots()).lines[0]
    np.testing.assert_allclose(curve.get_ydata(), -3 * (np.asarray(curve.get_xdata()) - 13 / 3) ** 2, atol=1e-6)


def test_task_that_reads_a_changed_class_attribute_raises():
    class Settings:
        reward = 1.0

    def run_trial(p, state, t):
        t.choice("choice", jnp.array([0, p["bias"]]))

    task = mle.Task({"choice": [0, 1]}, outcomes={"reward": lambda key, t: Settings.reward})
    fit = mle.fit(mle.TrialModel(run_trial, {"bias": (-3, 3)}, task=task), {"choice": [0, 1, 1]}, starts=2)
    Settings.reward = 2.0
    with pytest.raises(mle.ModelError, match="changed since this fit"):
        mle.simulate(fit)
