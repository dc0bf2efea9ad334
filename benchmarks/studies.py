"""The data and models that the benchmarks fit. Real data are read from a directory outside the repository."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import pandas as pd

import jaxmle as mle
from jaxmle.__main__ import simulate_study

DATA_DIRECTORY = Path(os.environ.get("JAXMLE_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
BANDIT_DIRECTORY = DATA_DIRECTORY / "worthy_abcd_hu"
GAMBLING_DIRECTORY = DATA_DIRECTORY / "igt_manylabs"
#: The size of the real bandit study, which the simulated one matches.
BANDIT_GROUP_COUNT = 1002
BANDIT_TRIAL_COUNT = 200
BANDIT_KEYS = ["subject", "condition"]
#: In the order of the Numba losses' arguments.
BANDIT_COLUMNS = ["chosen", "other", "reward", "train"]
HYBRID_BOUNDS = {"c": (1e-4, 4.9999), "alpha": (1e-4, 0.9999), "w": (0.0, 1.0)}


def compute_hybrid_loglik(p, d):
    """Compute the hybrid bandit model's log-likelihood terms with a plain `lax.scan`.

    The first trial is not scored: its reward is the initial value of every option.
    """

    def step_trial(values, trial):
        (average, total), chosen = values, trial["chosen"]
        value = p["w"] * average + (1 - p["w"]) * total
        term = jax.nn.log_sigmoid((3.0 ** p["c"] - 1) * (value[chosen] - value[trial["other"]]))
        average = average.at[chosen].add(p["alpha"] * (trial["reward"] - value[chosen]))
        updated_values = average, (total * (1 - p["alpha"])).at[chosen].add(trial["reward"])
        return jax.tree.map(lambda new, old: jnp.where(trial["train"] == 1, new, old), updated_values, values), term

    initial_values = jnp.full(4, d["reward"][0])
    scored_trials = {name: column[1:] for name, column in d.items()}
    return jax.lax.scan(step_trial, (initial_values, initial_values), scored_trials)[1]


HYBRID_MODEL = mle.Model(compute_hybrid_loglik, HYBRID_BOUNDS, name="hybrid")
BANDIT_MODELS = {"delta": HYBRID_MODEL.fix(w=1), "decay": HYBRID_MODEL.fix(w=0), "hybrid": HYBRID_MODEL}


def load_bandit_trials():
    """Return 1,002 data sets of 200 trials: the real study if `BANDIT_DIRECTORY` exists, or else a simulated one."""
    if BANDIT_DIRECTORY.exists():
        trials = pd.read_csv(BANDIT_DIRECTORY / "trials.csv.gz")
    else:
        trials = simulate_study(BANDIT_GROUP_COUNT)
        trials = trials.assign(subject=(trials.subject + 1) // 2, condition=trials.subject % 2)
    return encode_choices(trials[[*BANDIT_KEYS, "train", "reward", "choice", "option1", "option2"]])


def encode_choices(trials):
    """Add the columns `chosen` and `other`, the zero-based indices of the chosen and the unchosen option."""
    unchosen = trials.option1.where(trials.choice != trials.option1, trials.option2)
    return trials.assign(chosen=trials.choice - 1, other=unchosen - 1)


def split_bandit_arrays(trials):
    """Return a tuple of arrays for each bandit data set, as the Numba losses take them."""
    return [tuple(rows[name].to_numpy().copy() for name in BANDIT_COLUMNS) for _, rows in trials.groupby(BANDIT_KEYS)]


def load_best_known_loglik(study_directory, model_name, keys):
    """Return each group's best known log-likelihood under `model_name`, indexed and sorted by `keys`."""
    table = pd.read_csv(study_directory / "best_known.csv")
    return table[table.model == model_name].set_index(keys).loglik.sort_index()


def compute_vpp_loglik(p, d):
    """Compute the log-likelihood terms of the value-plus-perseverance (VPP) model of the Iowa Gambling Task."""
    net_outcomes = (d["gain"] + d["loss"]) / 100

    def step_trial(state, trial):
        (expectancy, perseverance), (deck, outcome) = state, trial
        logits = (3 ** p["c"] - 1) * (p["w"] * expectancy + (1 - p["w"]) * perseverance)
        utility = jnp.abs(outcome) ** p["A"] * jnp.where(outcome < 0, -p["lam"], jnp.sign(outcome))
        expectancy = expectancy.at[deck].add(p["a"] * (utility - expectancy[deck]))
        perseverance = (perseverance * p["K"]).at[deck].add(jnp.where(outcome < 0, p["epN"], p["epP"]))
        return (expectancy, perseverance), jax.nn.log_softmax(logits)[deck]

    return jax.lax.scan(step_trial, (jnp.zeros(4),) * 2, (d["deck"] - 1, net_outcomes))[1]


VPP_BOUNDS = (
    dict.fromkeys(["A", "a", "K", "w"], (0, 1))
    | dict.fromkeys(["lam", "c"], (0, 5))
    | dict.fromkeys(["epP", "epN"], (-1, 1))
)
VPP_MODEL = mle.Model(compute_vpp_loglik, VPP_BOUNDS)
