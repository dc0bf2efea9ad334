"""The ready models reproduce published log-likelihoods from real data without preprocessing."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import special, stats

import jaxmle as mle
from jaxmle import models

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not DATA_DIRECTORY.is_dir(), reason="the real data are not in ../shared/data"),
]


@cache
def read_study(study, file_name="trials.csv.gz"):
    return pd.read_csv(DATA_DIRECTORY / study / file_name)


def evaluate_at_estimates(model, fits, trials, keys):
    """Return the log-likelihood of `trials` at the estimates in each row of `fits`, which must be sorted by `keys`."""
    return mle.evaluate(model, {name: fits[name] for name in model.params}, trials.merge(fits[keys]), by=keys)


@pytest.mark.parametrize("name", ["delta", "decay", "hybrid"])
def test_bandit_logliks_match_published(name):
    keys = ["subject", "condition"]
    fits = (
        read_study("worthy_abcd_hu", "published_fits.csv").query("model == @name and reproduced == 1").sort_values(keys)
    )
    loglik = evaluate_at_estimates(models.abcd_models()[name], fits, read_study("worthy_abcd_hu"), keys)
    assert loglik == approx(-fits.nll.to_numpy(), abs=1e-5, rel=0)


@pytest.mark.parametrize("name", ["pvl_delta", "vpp"])
def test_gambling_logliks_match_best_known(name):
    fits = read_study("igt_manylabs", "best_known.csv").query("model == @name").sort_values("subject")
    loglik = evaluate_at_estimates(getattr(models, name)(), fits, read_study("igt_manylabs"), ["subject"])
    assert loglik == approx(fits.loglik.to_numpy(), abs=1e-5, rel=0)


@pytest.mark.parametrize("has_stickiness", [True, False])
def test_two_step_logliks_and_log_posteriors_match_published(has_stickiness):
    fits = read_study("twostep_kool2016_daw", "published_fits.csv").sort_values(["model", "subject"])
    fits = fits[fits.model.str.contains("_") == has_stickiness]
    model = models.two_step(stick=has_stickiness, resp_stick=has_stickiness, priors=True)
    filled_fits = fits.fillna({"w": 1.0 * fits.model.str.startswith("mb"), "stick": 0, "resp_stick": 0})
    loglik = evaluate_at_estimates(model, filled_fits, read_study("twostep_kool2016_daw"), ["model", "subject"])
    assert loglik == approx(fits.loglik.to_numpy(), abs=1e-5, rel=0)
    log_priors = [spec.prior(fits[name].to_numpy()) for name, spec in model.params.items() if spec.prior]
    assert loglik + np.nansum(log_priors, axis=0) == approx(fits.logpost.to_numpy(), abs=1e-4, rel=0)  # float32


def test_diffusion_logliks_match_published():
    keys = ["subject", "instruction"]
    fits = read_study("rt_rr98", "published_fits.csv").sort_values(keys)
    fits = fits.rename(columns={f"v{level}": f"v[{level}]" for level in range(1, 6)})
    params = {name: fits[name] for name in fits.columns.drop([*keys, "n_trials", "loglik"])}
    model = models.wiener().vary("v", by="strength_bin")
    loglik = mle.evaluate(model, params, read_study("rt_rr98").query("outlier == 0"), by=keys)
    assert loglik == approx(fits.loglik.to_numpy(), abs=1e-5, rel=0)


def test_simulated_decks_contain_the_observed_payoff_schedule():
    def collect_cards(trials):
        numbered_trials = trials.assign(card=trials.groupby(["subject", "deck"]).cumcount())
        return set(numbered_trials[["deck", "card", "gain", "loss"]].itertuples(index=False, name=None))

    random_choice_params = {"A": 0.5, "lam": 1, "a": 0.5, "c": 0}
    simulated = mle.simulate(
        models.pvl_delta(), models.gambling_design(1, 600), params=random_choice_params, by="subject"
    )
    assert collect_cards(read_study("igt_manylabs").query("study in ['Fridberg', 'Maia']")) <= collect_cards(simulated)


def test_missing_reversal_trials_are_skipped():
    trials, model = read_study("reversal_reiter2017"), models.delta(models.reversal_task())
    loglik = mle.evaluate(model, {"alpha": 0.4, "beta": 2}, trials, by="subject")
    expected = np.zeros(22)
    for subject, rows in trials.dropna().groupby("subject"):
        q = np.zeros(2)
        for choice, reward in zip(rows.choice.astype(int) - 1, rows.reward, strict=True):
            expected[subject - 1] += 2 * q[choice] - np.logaddexp(*(2 * q))
            q[choice] += 0.4 * (reward - q[choice])
    assert loglik == approx(expected)


def test_model_handles_mixed_two_and_four_option_trials():
    loglik = mle.evaluate(
        models.abcd_models()["decay"], {"alpha": 0.1, "c": 0}, read_study("worthy_abcd_don2019"), "subject"
    )
    assert loglik == approx(-249 * np.log(2) - 50 * np.log(4) * (np.arange(1, 134) > 33))


@pytest.mark.parametrize(
    ("make_model", "compute_discount"),
    [(models.hyperbolic_discounting, lambda x: 1 / (1 + x)), (models.exponential_discounting, lambda x: np.exp(-x))],
)
def test_discounting_logliks_match_scipy(make_model, compute_discount):
    trials = read_study("discounting_kinley")
    probability = special.expit(
        0.05 * (trials.amount_now - trials.amount_later * compute_discount(0.002 * trials.delay))
    )
    expected = stats.bernoulli.logpmf(trials.chose_now, probability).reshape(421, 70).sum(axis=1)
    assert mle.evaluate(make_model(), {"k": 0.002, "beta": 0.05}, trials, by="subject") == approx(expected)


def test_prospect_theory_fits_gambles_with_zero_amounts():
    trials = read_study("risky_sokolhessner2009").query("subject <= 3")
    fit = mle.fit(models.prospect_theory(), trials, by="subject")
    rho, lam, tau = (fit.params[name][trials.subject - 1] for name in ["rho", "lam", "tau"])
    gamble_logit = tau * (trials.gain**rho / 2 - lam * trials.loss.abs() ** rho / 2 - trials.certain**rho)
    assert fit.loglik == approx(
        special.log_expit(gamble_logit * (2 * trials.gamble - 1)).groupby(trials.subject).sum().to_numpy()
    )
    assert np.isfinite(fit.se["rho"]).all()
