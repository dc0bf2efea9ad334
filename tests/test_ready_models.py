"""Ready models and tasks: each simulator agrees with its likelihood, and each task with its specification."""

import pickle

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import jaxmle as mle
from jaxmle import models
from jaxmle.backends.devices import select_devices
from jaxmle.problem import make_problem
from jaxmle.runtime import make_batches
from jaxmle.runtime.engine import select_backend

SUBJECT_COUNT = 300
BASE_DESIGN = models.design(SUBJECT_COUNT, 40)
MYUNG_RETENTION_DATA = pd.DataFrame({"t": [1, 3, 6, 9, 12, 18], "k": [94, 77, 40, 26, 24, 16], "n": 100})


def make_random_design(**levels):
    rng = np.random.default_rng(0)
    return BASE_DESIGN.assign(**{name: rng.choice(values, len(BASE_DESIGN)) for name, values in levels.items()})


DISCOUNTING_DESIGN = make_random_design(amount_now=[20, 80, 150], amount_later=[180, 220], delay=[7, 180, 730])
GAMBLE_DESIGN = make_random_design(gain=[2, 9, 12], loss=[0, -3, -8], certain=[0, 2], odds=[0.3, 0.8])
BINOMIAL_DESIGN = make_random_design(t=[1, 3, 9], n=[5, 100])
CURVE_PARAMS = {"w1": 0.9, "w2": 0.3}
DIFFUSION_PARAMS = {"a": 1.4, "z": 0.4, "t0": 0.25}
PVL_PARAMS = {"A": 0.5, "lam": 1.5, "a": 0.3, "c": 1.0}
#: Name: (model, design, true parameters).
MODEL_CASES = {
    "delta": (models.delta(models.bandit_task(labels="LR", choice="key")), BASE_DESIGN, {"alpha": 0.3, "beta": 3}),
    "decay": (
        models.decay(models.bandit_task([0, 1, 0.5], sd=1), temperature="c"),
        BASE_DESIGN,
        {"alpha": 0.3, "c": 0.5},
    ),
    "hybrid": (models.abcd_models()["hybrid"], models.abcd_design(SUBJECT_COUNT), {"alpha": 0.2, "w": 0.7, "c": 1}),
    "gain_loss": (
        models.gain_loss(models.reversal_task()),
        models.reversal_design(SUBJECT_COUNT, 40, [15, 30]),
        {"alpha_gain": 0.5, "alpha_loss": 0.2, "beta": 2},
    ),
    "perseveration": (models.perseveration(), BASE_DESIGN, {"alpha": 0.3, "beta": 2, "stick": 0.7}),
    "pvl_delta": (models.pvl_delta(), BASE_DESIGN, PVL_PARAMS),
    "vpp": (models.vpp(), BASE_DESIGN, PVL_PARAMS | {"epP": 0.4, "epN": -0.5, "K": 0.6, "w": 0.6}),
    "two_step": (
        models.two_step(stick=True, resp_stick=True, priors=True),
        models.two_step_design(SUBJECT_COUNT, 40),
        {"beta": 4, "alpha": 0.5, "lam": 0.6, "w": 0.5, "stick": 0.2, "resp_stick": -0.1},
    ),
    "wiener": (models.wiener(labels=["dark", "light"]), BASE_DESIGN, DIFFUSION_PARAMS | {"v": 0.8}),
    "wiener with lapses": (models.wiener(lapse_within=1.5), BASE_DESIGN, DIFFUSION_PARAMS | {"v": -0.8, "lapse": 0.1}),
    "delta_diffusion": (models.delta_diffusion(), BASE_DESIGN, DIFFUSION_PARAMS | {"alpha": 0.3, "scale": 2}),
    "hyperbolic_discounting": (models.hyperbolic_discounting(), DISCOUNTING_DESIGN, {"k": 0.005, "beta": 0.03}),
    "exponential_discounting": (models.exponential_discounting(), DISCOUNTING_DESIGN, {"k": 0.002, "beta": 0.03}),
    "prospect_theory": (models.prospect_theory(chance="odds"), GAMBLE_DESIGN, {"rho": 0.8, "lam": 1.7, "tau": 0.9}),
    "binomial": (models.binomial(), BINOMIAL_DESIGN, {"w": 0.3}),
    "power_retention": (models.power_retention(), BINOMIAL_DESIGN, CURVE_PARAMS),
    "exponential_retention": (models.exponential_retention(successes="recalled"), BINOMIAL_DESIGN, CURVE_PARAMS),
    "least_squares": (
        models.least_squares(models.power_curve, dict.fromkeys(CURVE_PARAMS, (0, 2))),
        BINOMIAL_DESIGN,
        CURVE_PARAMS | {"sigma": 2},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_CASES)
def test_score_function_has_zero_mean_at_true_params(name):
    model, design, true_params = MODEL_CASES[name]
    data = mle.simulate(model, design, params=true_params, by="subject", seed=0)
    factors = 1 + 1e-6 * np.vstack([np.eye(len(true_params)), -np.eye(len(true_params))])
    perturbed_params = dict(
        zip(true_params, np.repeat(factors * list(true_params.values()), SUBJECT_COUNT, axis=0).T, strict=True)
    )
    copies = pd.concat([data.assign(copy=copy_index) for copy_index in range(len(factors))], ignore_index=True)
    loglik_plus, loglik_minus = mle.evaluate(model, perturbed_params, copies, by=["copy", "subject"]).reshape(
        2, len(true_params), SUBJECT_COUNT
    )
    assert abs(stats.ttest_1samp(loglik_plus - loglik_minus, 0, axis=1).statistic).max() < 3.5


def test_every_model_has_a_test_case_and_is_picklable():
    return_types = {name: getattr(models, name).__annotations__["return"] for name in models.__all__}
    assert {name for name, return_type in return_types.items() if return_type in (mle.Model, mle.TrialModel)} <= set(
        MODEL_CASES
    )
    for model, _, true_params in MODEL_CASES.values():
        assert set(pickle.loads(pickle.dumps(model)).params) == set(true_params)


def test_gain_loss_with_perseveration_matches_closed_form():
    data = {"choice": [1, 1, -9, 1, 2], "reward": [1, 0, 0, 1, 0]}
    model = models.gain_loss(models.bandit_task(missing=[-9]), stick=True, initial=0.5)
    loglik = mle.evaluate(model, {"alpha_gain": 0.5, "alpha_loss": 0.2, "beta": 2, "stick": 0.3}, data)
    logit_differences = np.array([0, 2 * 0.25 + 0.3, 2 * 0.1 + 0.3, -(2 * 0.3 + 0.3)])
    assert loglik == approx(-np.log1p(np.exp(-logit_differences)).sum())


def test_missing_reward_skips_update_if_feedback_is_optional():
    data = {"choice": [1, 1, 1, 1], "reward": [1, np.nan, 5, 0], "train": [1, 1, 0, 1]}
    loglik = mle.evaluate(models.decay(learn="train"), {"alpha": 0.5, "beta": 1}, data)
    assert loglik == approx(-np.log(2) - 3 * np.log1p(np.exp(-1)))


def test_response_before_t0_has_lapse_density():
    model, params = MODEL_CASES["wiener with lapses"][::2]
    assert mle.evaluate(model, params, {"response": [1], "rt": [0.1]}) == approx(np.log(0.1 / 2 / 1.5))


def test_retention_models_match_published_logliks():
    log_binomial_coefficients = 286.639099
    loglik = mle.evaluate(models.power_retention(), {"w1": 0.953122991, "w2": 0.497932755}, MYUNG_RETENTION_DATA)
    assert loglik - log_binomial_coefficients == approx(-313.365199, abs=1e-5)
    fit = mle.fit(models.exponential_retention(), MYUNG_RETENTION_DATA)
    assert dict(fit.params) == approx({"w1": 1.07011192, "w2": 0.130825795})
    assert fit.loglik - log_binomial_coefficients == approx(-305.305567, abs=1e-5)


def test_reversal_task_rewards_better_option():
    model, design, true_params = MODEL_CASES["gain_loss"]
    data = mle.simulate(model, design, params=true_params, by="subject")
    assert data.groupby(data.choice == data.better).reward.mean().tolist() == approx([-0.6, 0.6], abs=0.04)
    assert design.better[:40].tolist() == [1] * 14 + [2] * 15 + [1] * 11


def test_two_step_task_has_common_transitions_and_autocorrelated_rewards():
    model, design, true_params = MODEL_CASES["two_step"]
    data = mle.simulate(model, design, params=true_params, by="subject")
    assert (data.choice1 == data.state2).mean() == approx(0.7, abs=0.02)
    assert 0.03 < data.reward.corr(data.groupby(["subject", "state2", "choice2"]).reward.shift()) < 0.15


def test_abcd_design_matches_published_pair_counts():
    design = models.abcd_design(2)
    counts = design[design.subject == 2].groupby(["train", "pair", "option1", "option2"]).size()
    test_phase_counts = {(0, "CA", 3, 1): 20, (0, "CB", 3, 2): 20, (0, "AD", 1, 4): 20, (0, "BD", 2, 4): 20}
    assert counts.to_dict() == test_phase_counts | {(1, "AB", 1, 2): 80, (1, "CD", 3, 4): 40}
    assert design.pair[:200].tolist() != design.pair[200:].tolist()


def test_bounds_argument_overrides_default_bounds():
    assert models.delta(bounds={"beta": (0, 50)}).params["beta"].upper == 50


@pytest.mark.parametrize(
    ("call_factory", "message"),
    [
        (lambda: models.delta(bounds={"alfa": (0, 1), "betta": (0, 1)}), "'alfa', which the model lacks"),
        (lambda: models.delta(models.gambling_task()), r"such as `bandit_task\(\)`"),
        (lambda: models.vpp(models.gambling_task), "takes a Task"),
        (lambda: models.delta(initial="last"), "a number or 'first'"),
        (lambda: models.delta(temperature="tau"), "'beta' or 'c'"),
        (lambda: models.bandit_task([0.2, 0.8], labels="ABC"), "3 labels but 2 means"),
        (lambda: models.bandit_task([10, 20]), "Without `sd`"),
        (lambda: models.abcd_design(1, "equal"), "baseline"),
        (lambda: models.wiener(labels=[1, 2, 3]), "needs 2 labels"),
        (lambda: models.wiener(lapse_within=True), "in seconds"),
    ],
)
def test_invalid_argument_raises(call_factory, message):
    with pytest.raises(mle.ModelError, match=message):
        call_factory()


@pytest.mark.parametrize("name", MODEL_CASES)
def test_ready_model_uses_native_backend(name):
    model, design, true_params = MODEL_CASES[name]
    data = mle.simulate(model, design[design.subject <= 2], params=true_params, by="subject")
    (batch,) = make_batches(make_problem(model, data, "subject", is_validated=True, backend="native"), np.arange(2))
    assert [select_backend(batch, select_devices()[0], order=order) for order in (1, 2)] == ["native"] * 2
