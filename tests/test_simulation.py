"""`simulate` and `latents`."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import NORMAL
from pytest import approx

import jaxmle as mle

TRUE_PARAMS = {"alpha": 0.4, "beta": 3.0}
#: The rewarded arm switches whenever it is chosen.
TASK = mle.Task(
    {"choice": ["left", "right"]},
    outcomes={"reward": lambda key, t: t["stake"] * (t["choice"] == t.env)},
    env=(
        lambda key: jnp.array(0),
        lambda key, rewarded_arm, t: jnp.where(t["reward"] > 0, 1 - rewarded_arm, rewarded_arm),
    ),
)


def run_delta_trial(p, q, t):
    t.record(q=q)
    choice = t.choice("choice", p["beta"] * q)
    prediction_error = t.outcome("reward") - q[choice]
    t.record(error=prediction_error)
    return q.at[choice].add(p["alpha"] * prediction_error)


MODEL = mle.TrialModel(run_delta_trial, {"alpha": (0, 1), "beta": (0, 20)}, task=TASK, init=lambda p: jnp.zeros(2))
DESIGN = pd.DataFrame({"id": ["a", "b", "a"] * 20, "stake": [1, 2] * 30, "note": "x"}, index=range(100, 160))


@pytest.fixture(scope="module")
def fit():
    table = mle.simulate(MODEL, DESIGN, params=TRUE_PARAMS, by="id").assign(rt=np.arange(60.0) ** 2)
    table.loc[102, ["choice", "reward"]] = np.nan
    table.loc[999] = np.nan
    return mle.fit(MODEL, table, by="id")


def test_outcomes_depend_on_simulated_choices_and_environment_state():
    table = mle.simulate(MODEL, DESIGN, params=TRUE_PARAMS, by="id")
    pd.testing.assert_frame_equal(table[list(DESIGN)], DESIGN)
    for _, rows in table.groupby("id"):
        rewarded_arm = (rows.reward > 0).cumsum().shift(fill_value=0) % 2
        assert (rows.reward == rows.stake * ((rows.choice == "right") == rewarded_arm)).all()


def test_draw_depends_only_on_seed_group_key_and_draw_index():
    two_groups = mle.simulate(MODEL, DESIGN, params={"alpha": [0.9, 0.4], "beta": 3}, by="id", draws=3)
    one_group = mle.simulate(MODEL, DESIGN[DESIGN.id == "b"], params=TRUE_PARAMS, by="id", draws=2)
    assert two_groups.draw.tolist() == np.repeat([0, 1, 2], 60).tolist()
    assert two_groups[two_groups.id == "b"].choice.tolist()[:40] == one_group.choice.tolist()
    assert one_group.choice.tolist()[:20] != one_group.choice.tolist()[20:]
    reseeded = mle.simulate(MODEL, DESIGN[DESIGN.id == "b"], params=TRUE_PARAMS, by="id", draws=2, seed=1)
    assert reseeded.choice.tolist() != one_group.choice.tolist()


@pytest.mark.slow
def test_simulation_from_fit_preserves_missed_trials_and_drops_stale_columns(fit):
    table = mle.simulate(fit)
    assert list(table) == ["id", "stake", "note", "choice", "reward"]
    assert table.index[table.choice.isna()].tolist() == table.index[table.reward.isna()].tolist() == [102]
    assert mle.fit(MODEL, table, by="id").table.n_obs.tolist() == [39, 20]
    assert mle.bootstrap(fit, 3).groupby("id").loglik.nunique().tolist() == [3, 3]


def test_latents_align_with_data_index_and_match_reference(fit):
    for at, alpha in (
        ("estimate", fit.params["alpha"][1]),
        ("median", np.median(fit.params["alpha"])),
        (TRUE_PARAMS, 0.4),
    ):
        latents = mle.latents(fit, at)
        assert list(latents) == ["q[0]", "q[1]", "error"] and latents.index.equals(fit.data.index)
        assert latents.index[latents.error.isna()].tolist() == [102, 999]
        q = {"left": 0.0, "right": 0.0}
        for row in fit.data[fit.data.id == "b"].itertuples():
            assert latents.loc[row.Index].tolist() == approx([*q.values(), row.reward - q[row.choice]])
            q[row.choice] += alpha * (row.reward - q[row.choice])


def test_simulate_supports_plain_model_with_varied_parameter():
    def simulate_response(key, p, d):
        return {"y": p["mu"] + p["sd"] * d["scale"] * jax.random.normal(key, d["scale"].shape)}

    model = mle.Model(NORMAL.loglik, NORMAL.params, simulate=simulate_response).vary("mu", by="cue")
    design = pd.DataFrame({"cue": list("ab") * 500, "scale": 1, "y": 0.0, "squared": np.arange(1000) ** 2})
    table = mle.simulate(model, design, params={"mu[a]": -5, "mu[b]": 5, "sd": 2})
    assert list(table) == ["cue", "scale", "y"]
    assert table.groupby("cue").y.agg(["mean", "std"]).to_numpy() == approx(np.array([[-5, 2], [5, 2]]), abs=0.25)


def test_simulate_rejects_invalid_model_params_or_design():
    model_without_sampler = mle.TrialModel(
        run_delta_trial, MODEL.params, task=replace(TASK, outcomes={"reward": None}), init=MODEL.init
    )
    with pytest.raises(mle.ModelError, match="cannot draw the outcome 'reward'"):
        mle.simulate(model_without_sampler, DESIGN, params=TRUE_PARAMS)
    with pytest.raises(mle.ModelError, match="cannot simulate"):
        mle.simulate(NORMAL, DESIGN, params={"mu": 0, "sd": 1})
    with pytest.raises(mle.ModelError, match="finite"):
        mle.simulate(MODEL, DESIGN, params={"alpha": np.nan, "beta": 1})
    with pytest.raises(mle.DataError, match="no column 'stake'"):
        mle.simulate(MODEL, DESIGN[["id"]], params=TRUE_PARAMS)
    with pytest.raises(mle.DataError, match="missing value of 'stake'"):
        mle.simulate(MODEL, DESIGN.assign(stake=[1, 2, np.nan] * 20), params=TRUE_PARAMS)


def test_params_join_by_key_and_do_not_override_fixed_parameter():
    noiseless_model = mle.Model(
        lambda p, d: d["y"], {"a": (0, 9), "b": (0, 9)}, simulate=lambda key, p, d: {"y": p["a"] + p["b"] * d["x"]}
    )
    design = pd.DataFrame({"s": ["S1", "S2", "S10"], "x": 1.0}).set_index("s")
    params = {"a": pd.Series({"S1": 1, "S2": 2, "S10": 3}), "b": 5}
    assert mle.simulate(noiseless_model.fix(b=0), design, params=params, by="s").y.tolist() == [1, 2, 3]


def test_varying_by_outcome_of_same_trial_raises():
    with pytest.raises(mle.ModelError, match="'reward' before it has happened"):
        mle.fit(mle.models.delta().vary("alpha", by="reward"), {"choice": [1, 2], "reward": [0, 1]})


def test_keep_retains_unused_column():
    data = pd.DataFrame({"choice": [1, 2, 1], "reward": [0, 1, 1], "cue": list("aba"), "rt": [0.3, 0.5, 0.4]})
    simulated = mle.simulate(mle.models.delta(), data, params={"alpha": 0.3, "beta": 1}, keep="cue")
    assert list(simulated) == ["choice", "reward", "cue"]
