"""Ten different fitting problems on seeded, simulated data, with likelihoods written as users write them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import studies
from jax.scipy.stats import norm

import jaxmle as mle
from jaxmle import models

#: The logistic regression's number of parameters.
COEFFICIENT_COUNT = 100
#: The number of distinct group lengths in the Weibull cases. A likelihood that cannot be padded compiles for each.
DISTINCT_LENGTH_COUNT = 300
#: Observations in each series of the hidden Markov model.
SERIES_LENGTH = 200
UNBOUNDED, POSITIVE = (-np.inf, np.inf), (0, np.inf)


@dataclass(frozen=True)
class Case:
    """A benchmark problem: a likelihood, its bounds and a generator of its data."""

    title: str
    loglik: Callable
    #: Each parameter's bounds. A bound can be a function of one group's columns.
    bounds: dict
    #: Maps a size to a table, with the groups in key order and the columns in the order of the Numba loss's arguments.
    simulate_data: Callable
    #: The function in `losses.py` that the Numba peers minimize. With None, only jaxmle is timed.
    loss_name: str | None
    #: The default size of the data, in `size_unit`.
    size: int
    size_unit: str = "subjects"
    by: str | None = "subject"
    parameter_shape: tuple = ()
    #: The peers' first start, on the unconstrained scale, where 0 is the midpoint between two finite bounds.
    first_start: tuple | float = 0.0

    @property
    def is_logistic_regression(self):
        return self.loglik is compute_logistic_loglik

    def make_model(self):
        params = {name: mle.Param(*bounds, shape=self.parameter_shape) for name, bounds in self.bounds.items()}
        return mle.Model(self.loglik, params)


def simulate_subjects(model, design, **parameter_ranges):
    """Simulate the trials of `design`, with each subject's parameters drawn uniformly from `parameter_ranges`."""
    rng = np.random.default_rng(0)
    true_params = {name: rng.uniform(*bounds, design.subject.nunique()) for name, bounds in parameter_ranges.items()}
    return mle.simulate(model, design, params=true_params, by="subject")


def simulate_bandit(subject_count):
    return studies.encode_choices(studies.simulate_study(subject_count))[["subject", *studies.BANDIT_COLUMNS]]


def simulate_bandit_subject(trial_count):
    """Simulate one subject for `trial_count` trials, by concatenating as many designs as that takes."""
    design_count = -(-trial_count // studies.BANDIT_TRIAL_COUNT)
    design = models.abcd_design(design_count).assign(subject=1, trial=lambda d: np.arange(len(d)) + 1)
    table = mle.simulate(models.abcd_models()["hybrid"], design, params={"c": 1.2, "alpha": 0.2, "w": 0.7})
    return studies.encode_choices(table)[studies.BANDIT_COLUMNS][:trial_count]


def simulate_gambling(subject_count):
    ranges = dict.fromkeys(["A", "a", "K", "w"], (0.1, 0.9)) | dict.fromkeys(["epP", "epN"], (-0.8, 0.8))
    design = models.gambling_design(subject_count)
    table = simulate_subjects(models.vpp(), design, lam=(0.2, 2.5), c=(0.5, 1.5), **ranges)
    return table[["subject", "deck", "gain", "loss"]]


def compute_two_step_loglik(p, d):
    """Compute the log-likelihood terms of the model-based and model-free hybrid on the two-step task."""

    def step_trial(state, trial):
        (q1, q2), (choice1, state2, choice2, reward) = state, trial
        model_based_q = jnp.array([[0.7, 0.3], [0.3, 0.7]]) @ q2.max(axis=1)
        stage1_term = jax.nn.log_softmax(p["beta"] * (p["w"] * model_based_q + (1 - p["w"]) * q1))[choice1]
        stage2_term = jax.nn.log_softmax(p["beta"] * q2[state2])[choice2]
        prediction_error = reward - q2[state2, choice2]
        q1 = q1.at[choice1].add(p["alpha"] * (q2[state2, choice2] - q1[choice1] + p["lam"] * prediction_error))
        return (q1, q2.at[state2, choice2].add(p["alpha"] * prediction_error)), stage1_term + stage2_term

    trials = d["choice1"] - 1, d["state2"] - 1, d["choice2"] - 1, d["reward"]
    return jax.lax.scan(step_trial, (jnp.zeros(2), jnp.zeros((2, 2))), trials)[1]


def simulate_two_step(subject_count):
    ranges = {"beta": (1, 8), "alpha": (0.1, 0.9), "lam": (0, 1), "w": (0, 1)}
    table = simulate_subjects(models.two_step(), models.two_step_design(subject_count), **ranges)
    return table[["subject", "choice1", "state2", "choice2", "reward"]]


def compute_wiener_loglik(p, d):
    return models.wiener_logpdf(d["rt"] - p["t0"], d["response"], p["v"], p["a"], p["z"])


def simulate_diffusion(subject_count):
    ranges = {"v": (-2, 2), "a": (0.8, 2.2), "z": (0.35, 0.65), "t0": (0.2, 0.4)}
    table = simulate_subjects(models.wiener(), models.design(subject_count, 200), **ranges)
    return table[["subject", "response", "rt"]]


def compute_markov_loglik(p, d):
    """Run the forward algorithm of a hidden Markov model with two states and normal emissions."""
    transition_matrix = jnp.array([[p["stay0"], 1 - p["stay0"]], [1 - p["stay1"], p["stay1"]]])

    def step_filter(state_probabilities, y):
        joint = state_probabilities * norm.pdf(y, jnp.array([p["mu0"], p["mu1"]]), jnp.array([p["sd0"], p["sd1"]]))
        return joint / joint.sum() @ transition_matrix, jnp.log(joint.sum())

    return jax.lax.scan(step_filter, jnp.full(2, 0.5), d["y"])[1]


def simulate_markov(series_count):
    rng = np.random.default_rng(0)
    is_switch = rng.random((series_count, SERIES_LENGTH)) < rng.uniform(0.03, 0.2, (series_count, 1))
    state = np.cumsum(is_switch, axis=1) % 2
    y = rng.normal((2 * state - 1) * rng.uniform(0.5, 1.5, (series_count, 1)), np.where(state, 1.2, 0.8))
    return pd.DataFrame({"subject": np.arange(y.size) // SERIES_LENGTH, "y": y.ravel()})


def compute_logistic_loglik(p, d):
    return jax.nn.log_sigmoid(d["sign"] * (d["x"] @ p["b"]))


def simulate_regression(row_count, coefficient_count=COEFFICIENT_COUNT):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, coefficient_count))
    return {"x": x, "sign": np.sign(x @ rng.normal(0, 0.2, coefficient_count) + rng.logistic(size=row_count))}


def compute_normal_loglik(p, d):
    return norm.logpdf(d["y"], p["mu"], p["sd"])


def simulate_normal(group_count, rows_per_group=20, seed=0):
    y = np.random.default_rng(seed).normal(3, 2, group_count * rows_per_group)
    return pd.DataFrame({"subject": np.arange(y.size) // rows_per_group, "y": y})


def compute_weibull_loglik(p, d):
    z = p["shape"] * jnp.log(d["t"] / p["scale"])
    return jnp.log(p["shape"] / d["t"]) + z - jnp.exp(z)


def compute_weibull_total_loglik(p, d):
    """Compute the sum of `compute_weibull_loglik` in a form that cannot be padded, as padding would change `len`."""
    z = p["shape"] * jnp.log(d["t"] / p["scale"])
    return len(z) * jnp.log(p["shape"]) + jnp.sum(z - jnp.exp(z) - jnp.log(d["t"]))


def simulate_lifetimes(group_count):
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(group_count), 20 + np.arange(group_count) % DISTINCT_LENGTH_COUNT)
    shape, scale = rng.uniform([0.7, 1], [3, 5], (group_count, 2))[subject].T
    return pd.DataFrame({"subject": subject, "t": scale * rng.weibull(shape)})


TWO_STEP_BOUNDS = {"beta": (0, 20)} | dict.fromkeys(["alpha", "lam", "w"], (0, 1))
WIENER_BOUNDS = {"v": (-5, 5), "a": (0.3, 4), "z": (0.05, 0.95), "t0": (0, lambda d: 0.999 * d["rt"].min())}
MARKOV_BOUNDS = {
    name + state: bounds
    for name, bounds in [("stay", (0.01, 0.99)), ("mu", (-3, 3)), ("sd", (0.3, 3))]
    for state in "01"
}
make_hybrid_case = partial(
    Case,
    loglik=studies.compute_hybrid_loglik,
    bounds=studies.HYBRID_BOUNDS,
    loss_name="compute_hybrid_loss_and_gradient",
)
make_weibull_case = partial(
    Case,
    bounds={"shape": (0.1, 10), "scale": (0.1, 20)},
    simulate_data=simulate_lifetimes,
    size=DISTINCT_LENGTH_COUNT,
    size_unit="groups",
)

CASES = {
    "bandit": make_hybrid_case("Hybrid bandit", simulate_data=simulate_bandit, size=100),
    "gambling": Case(
        "Gambling task (VPP)",
        studies.compute_vpp_loglik,
        studies.VPP_BOUNDS,
        simulate_gambling,
        "compute_vpp_loss",
        size=20,
    ),
    "two-step": Case(
        "Two-step task", compute_two_step_loglik, TWO_STEP_BOUNDS, simulate_two_step, "compute_two_step_loss", size=100
    ),
    "diffusion": Case(
        "Wiener diffusion", compute_wiener_loglik, WIENER_BOUNDS, simulate_diffusion, "compute_wiener_loss", size=30
    ),
    "markov": Case(
        "Hidden Markov model",
        compute_markov_loglik,
        MARKOV_BOUNDS,
        simulate_markov,
        "compute_markov_loss",
        size=40,
        size_unit="series",
        first_start=(1, 1, -0.5, 0.5, -1, -1),
    ),
    "regression": Case(
        f"Logistic regression, {COEFFICIENT_COUNT} parameters",
        compute_logistic_loglik,
        {"b": UNBOUNDED},
        simulate_regression,
        "compute_logistic_loss_and_gradient",
        size=10_000,
        size_unit="rows",
        by=None,
        parameter_shape=(COEFFICIENT_COUNT,),
    ),
    "one-subject": make_hybrid_case(
        "One bandit subject", simulate_data=simulate_bandit_subject, size=200, size_unit="trials", by=None
    ),
    "cheap": Case(
        "Normal, 20 rows",
        compute_normal_loglik,
        {"mu": UNBOUNDED, "sd": POSITIVE},
        simulate_normal,
        "compute_normal_loss_and_gradient",
        size=3000,
        size_unit="groups",
        first_start=(0, 1),
    ),
    "ragged": make_weibull_case(
        f"Weibull, up to {DISTINCT_LENGTH_COUNT} lengths",
        compute_weibull_loglik,
        loss_name="compute_weibull_loss_and_gradient",
        first_start=(-2, -2),
    ),
    "unpadded": make_weibull_case(
        f"Weibull, up to {DISTINCT_LENGTH_COUNT} lengths, a scalar that cannot be padded",
        compute_weibull_total_loglik,
        loss_name=None,
    ),
}
