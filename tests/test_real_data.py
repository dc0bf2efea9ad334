"""Default fits reach the best known maxima on real data from a four-option bandit task."""

from pathlib import Path

import jax
import jax.numpy as jnp
import pandas as pd
import pytest
from pytest import approx

import jaxmle as mle

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data" / "worthy_abcd_hu"
KEY_COLUMNS = ["subject", "condition"]


def compute_hybrid_loglik(p, d):
    """Return per-trial log-likelihoods for a weighted mean of delta-rule values and decaying reward sums."""

    def run_trial(state, t):
        (delta, decay), chosen = state, t["choice"] - 1
        unchosen = t["option1"] + t["option2"] - t["choice"] - 1
        value = p["w"] * delta + (1 - p["w"]) * decay
        updated_state = (
            delta.at[chosen].add(p["alpha"] * (t["reward"] - value[chosen])),
            (decay * (1 - p["alpha"])).at[chosen].add(t["reward"]),
        )
        state = jax.tree.map(lambda new, old: jnp.where(t["train"] == 1, new, old), updated_state, state)
        return state, jax.nn.log_sigmoid((3.0 ** p["c"] - 1) * (value[chosen] - value[unchosen]))

    initial_values = jnp.full(4, d["reward"][0])
    return jax.lax.scan(run_trial, (initial_values, initial_values), {name: column[1:] for name, column in d.items()})[
        1
    ]


@pytest.mark.slow
@pytest.mark.skipif(not DATA_DIRECTORY.is_dir(), reason="the bandit data are not in ../shared/data/worthy_abcd_hu")
def test_hybrid_fit_reaches_best_known_maxima():
    trials = pd.read_csv(DATA_DIRECTORY / "trials.csv.gz")
    trials = trials[trials.subject.isin(trials.subject.unique()[:20])]
    model = mle.Model(compute_hybrid_loglik, {"c": (1e-4, 4.9999), "alpha": (1e-4, 0.9999), "w": (0, 1)})
    fit = mle.fit(model, trials, by=KEY_COLUMNS)
    assert fit.backend == "native"
    best_known = (
        pd.read_csv(DATA_DIRECTORY / "best_known.csv")
        .query("model == 'hybrid'")
        .set_index(KEY_COLUMNS)
        .loc[fit.table.index]
    )
    assert mle.evaluate(model, best_known[["c", "alpha", "w"]], trials, by=KEY_COLUMNS) == approx(
        best_known.loglik.to_numpy(), abs=1e-6
    )
    assert fit.loglik == approx(best_known.loglik.to_numpy(), abs=1e-4)
