"""Hierarchical fits, against marginal likelihoods that are known in closed form or by grid integration."""

import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import POSITIVE, REAL
from jax.scipy.stats import binom, norm
from pytest import approx
from scipy import stats
from scipy.special import expit, logsumexp

import jaxmle as mle
from jaxmle import models

CBPP_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "reference" / "cbpp_glmm"
X = np.linspace(-1, 1, 6)


def compute_linear_loglik(p, d):
    return norm.logpdf(d["y"], p["b"][0] + p["b"][1] * d["x"], p["noise"])


def compute_narrow_log_prior(b):
    return -1e3 * b**2


#: `fit_hierarchical` must ignore the prior on `b`, which would otherwise bias every estimate in this module.
LINEAR_MODEL = mle.Model(
    compute_linear_loglik,
    {"b": mle.Param(shape=2, prior=compute_narrow_log_prior), "noise": mle.Param(log=True)},
    name="line",
)


def make_regression_table(slope_sd=1.0):
    rng, subject = np.random.default_rng(1), np.repeat(np.arange(24), len(X))
    b, noise = rng.normal([5, 2], [2, slope_sd], (24, 2)), rng.normal(0, 0.5, (24, len(X)))
    if not slope_sd:
        noise -= np.outer(noise @ X / (X @ X), X)
    y = b[:, :1] + b[:, 1:] * X + noise
    table = pd.DataFrame({"subject": subject, "x": np.tile(X, 24), "y": y.ravel()})
    return table.assign(group=np.where(subject < 10, "patient", "control"), age=rng.uniform(20, 70, 24)[subject])


def fit_linear_model(table, **options):
    return mle.fit_hierarchical(LINEAR_MODEL, table, "subject", **{"shared": "noise"} | options)


@pytest.fixture(scope="module")
def correlated_fit():
    return fit_linear_model(make_regression_table(), covariance="full")


def test_linear_mixed_model_matches_closed_form(correlated_fit):
    y, design = make_regression_table().y.to_numpy().reshape(24, -1), np.column_stack([np.ones(len(X)), X])
    ols_estimates, residual_sums = np.linalg.lstsq(design, y.T)[:2]
    variance = residual_sums.sum() / (24 * (len(X) - 2))
    sampling_cov, total_cov = variance * np.linalg.inv(design.T @ design), np.cov(ols_estimates, ddof=0)
    between_cov, table = total_cov - sampling_cov, correlated_fit.population
    assert table.estimate.tolist() == approx([*ols_estimates.mean(1), variance**0.5], rel=1e-5)
    assert table.sd.tolist() == approx([*np.sqrt(np.diag(between_cov)), 0], rel=1e-4)
    assert table.se[:2].tolist() == approx(np.sqrt(np.diag(total_cov) / 24), rel=1e-3)
    assert correlated_fit.correlation.iloc[0, 1] == approx(
        between_cov[0, 1] / np.sqrt(np.diag(between_cov).prod()), abs=1e-4
    )

    marginal = stats.multivariate_normal(
        design @ ols_estimates.mean(1), design @ between_cov @ design.T + variance * np.eye(len(X))
    )
    assert [correlated_fit.log_marginal, correlated_fit.log_marginal_check] == approx(
        [marginal.logpdf(y).sum()] * 2, abs=1e-4
    )
    assert correlated_fit.bic == approx(6 * np.log(y.size) - 2 * correlated_fit.log_marginal)
    shrinkage_matrix = between_cov @ np.linalg.inv(total_cov)
    posterior_means = ols_estimates.mean(1) + (ols_estimates.T - ols_estimates.mean(1)) @ shrinkage_matrix.T
    assert correlated_fit.subjects[["b[0]", "b[1]"]].to_numpy() == approx(posterior_means, abs=1e-3)
    assert correlated_fit.subjects["b[1]_se"].to_numpy() == approx(
        (shrinkage_matrix @ sampling_cov)[1, 1] ** 0.5, rel=1e-3
    )


def test_group_effect_in_balanced_design_matches_t_test():
    table = make_regression_table()
    effect = fit_linear_model(table, covariates={"b[0]": "group"}).effects.loc["b[0]", "group[patient]"]
    means = table.groupby(["group", "subject"]).y.mean()
    t_test = stats.ttest_ind(means["patient"], means["control"])
    assert effect[["p_value", "df"]].tolist() == approx([t_test.pvalue, 22], rel=1e-3)
    assert effect[["lower", "upper"]].tolist() == approx(list(t_test.confidence_interval()), abs=1e-3)


def test_category_order_sets_reference_level_and_shared_parameters_accept_covariates():
    table = make_regression_table().astype({"group": pd.CategoricalDtype(["patient", "unused", "control"])})
    result = fit_linear_model(table, covariates={"b": ["group", "age"], "noise": "group"})
    terms = [(name, term) for name in ("b[0]", "b[1]") for term in ("group[control]", "age")]
    assert result.effects.index.tolist() == [*terms, ("noise", "group[control]")]
    patient, control = result.subjects.noise[[0, 23]]
    assert result.effects.estimate.iloc[-1] == approx(np.log(control / patient))
    assert result.population.estimate["b[0]"] == approx(table.y.mean(), abs=0.01)  # at the average covariates


def test_zero_variance_converges_and_matches_shared_parameter_fit():
    table = make_regression_table(slope_sd=0)
    result, nested = fit_linear_model(table, quadrature=1), fit_linear_model(table, shared=["noise", "b[1]"])
    assert result.status == "converged" and result.population.sd["b[1]"] == 0
    assert result.log_marginal == approx(nested.log_marginal, abs=1e-4)
    assert result.population.se.to_numpy() == approx(nested.population.se.to_numpy(), rel=1e-2)
    assert "variance is zero, for b[1]" in repr(result).splitlines()[1]


def test_fit_is_scale_equivariant_and_invariant_to_row_order(correlated_fit):
    rescaled_fit = fit_linear_model(
        make_regression_table().assign(y=lambda table: 1e6 * table.y).iloc[::-1], covariance="full"
    )
    columns = ["estimate", "se", "sd"]
    assert rescaled_fit.population[columns].to_numpy() == approx(
        1e6 * correlated_fit.population[columns].to_numpy(), rel=1e-3
    )


def test_failed_subjects_are_excluded(correlated_fit):
    invalid_rows = make_regression_table().iloc[:12].assign(subject=np.repeat([-1, 30], 6))
    invalid_rows.loc[[2, 8], "y"] = np.nan, np.inf
    with pytest.warns(UserWarning, match="2 of 26 subjects are excluded.*row 2 "):
        result = fit_linear_model(
            pd.concat([invalid_rows, make_regression_table()], ignore_index=True), covariance="full"
        )
    assert result.log_marginal == approx(correlated_fit.log_marginal, abs=1e-5)
    assert result.failures.index.tolist() == [-1, 30]
    assert result.subjects.loc[[-1, 30]].isna().all(axis=None) and result.draw_subjects().loc[30].isna().all()


def test_drawn_subjects_match_population_moments_after_pickling(correlated_fit):
    unpickled_fit = pickle.loads(pickle.dumps(correlated_fit))
    draws = pd.concat(unpickled_fit.draw_subjects(seed) for seed in range(100))
    assert draws.mean().to_numpy() == approx(correlated_fit.population["mean"].to_numpy(), abs=0.15)
    assert draws.std().to_numpy() == approx(correlated_fit.population.sd.to_numpy(), rel=0.06, abs=1e-9)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shared": "nois"}, mle.ModelError, "Did you mean 'noise'"),
        ({"shared": ["b", "noise"]}, mle.ModelError, "no population"),
        ({"covariance": "diag"}, mle.ModelError, "covariance"),
        ({"quadrature": 0}, mle.ModelError, "quadrature"),
        ({"quadrature": 99, "shared": ()}, mle.ModelError, "970,299 nodes"),
        ({"covariates": ["age"]}, mle.ModelError, "must be a dict"),
        ({"covariates": {"b": "agee"}}, mle.DataError, "Did you mean 'age'"),
        ({"covariates": {"b": "x"}}, mle.DataError, r"'x' varies within a subject.*row 1 \(subject 0\)"),
        ({"covariates": {"b": "holed"}}, mle.DataError, r"'holed' has a missing value in row 6 \(subject 1\)"),
        ({"covariates": {"b": "typed"}}, mle.DataError, "holds numbers but also 'n/a'"),
        ({"covariates": {"b": "site"}}, mle.DataError, "same for every subject"),
        ({"covariates": {"b": ["age", "months"]}}, mle.DataError, "'months' .* follows from 'age'"),
        ({"covariates": {"b": "name"}}, mle.DataError, "24 subjects cannot determine"),
    ],
)
def test_invalid_option_is_rejected(options, error, message):
    table = make_regression_table()
    table = table.assign(holed=table.age.where(table.subject != 1), site="A", months=12 * table.age)
    table = table.assign(
        typed=table.age.astype(object).where(table.subject != 1, "n/a"), name=table.subject.map("s{}".format)
    )
    with pytest.raises(error, match=message):
        fit_linear_model(table, **options)


def test_single_subject_is_rejected():
    with pytest.raises(mle.DataError, match="several subjects"):
        fit_linear_model(make_regression_table().query("subject == 0"))


@jax.custom_vjp
def square(a):
    """Return `a**2`, with a reverse-mode derivative only."""
    return a**2


square.defvjp(lambda a: (a**2, a), lambda a, cotangent: (2 * a * cotangent,))


def test_bimodal_posteriors_with_shared_simplex_match_grid_integration():
    def compute_loglik(p, d):
        return norm.logpdf(d["y"], square(p["a"]), p["noise"]) + jnp.log(p["odds"][d["kind"]])

    model = mle.Model(compute_loglik, {"a": REAL, "noise": POSITIVE, "odds": mle.Simplex(3)}).fix(noise=0.5)
    rng = np.random.default_rng(2)
    y, kind = rng.normal(1, 1.2, (20, 1)) ** 2 + rng.normal(0, 0.5, (20, 5)), np.arange(100) % 4 // 3
    data = {"subject": np.arange(100) // 5, "y": y.ravel(), "kind": kind}
    with pytest.raises(mle.ModelError, match=r"'odds' has a structure \(Simplex\)"):
        mle.fit_hierarchical(model, data, "subject")
    result = mle.fit_hierarchical(model, data, "subject", shared="odds")
    table, grid = result.population, np.linspace(-8, 8, 4001)
    log_integrands = stats.norm.logpdf(y[..., None], grid**2, 0.5).sum(1) + np.log(grid[1] - grid[0])

    def compute_log_marginal(mean, sd):
        return (
            logsumexp(log_integrands + stats.norm.logpdf(grid, mean, sd), axis=1).sum()
            + 75 * np.log(0.75)
            + 25 * np.log(0.25)
        )

    assert (result.subjects.n_peaks == 2).sum() > 5
    assert result.log_marginal == approx(compute_log_marginal(table.estimate["a"], table.sd["a"]), abs=0.05)
    assert (
        result.log_marginal
        > max(compute_log_marginal(m, sd) for m in np.arange(0, 2, 0.2) for sd in np.arange(0.6, 2, 0.2)) - 0.05
    )
    assert table.estimate[1:].tolist() == approx([0.5, 0.75, 0.25, 0], abs=2e-3)
    assert table.note.tolist() == ["", "fixed", "shared", "shared", "on a bound"]
    assert table.se["odds[0]"] == approx(np.sqrt(0.75 * 0.25 / 100), rel=0.02)
    laplace_fit = mle.fit_hierarchical(model, data, "subject", shared="odds", quadrature=1)
    assert "importance sampling estimate" in repr(laplace_fit).splitlines()[1]


def test_data_dependent_bounds_apply_to_subject_and_shared_parameters():
    shift_param = mle.Param(0, lambda d: d["y"].min())
    model = mle.Model(
        lambda p, d: jnp.log(p["rate"]) - p["rate"] * (d["y"] - p["t0"]), {"rate": POSITIVE, "t0": shift_param}
    )
    rng = np.random.default_rng(3)
    y = 0.3 + rng.exponential(np.exp(rng.normal(-1, 0.5, (12, 1))), (12, 10))
    data = {"subject": np.arange(120) // 10, "y": y.ravel()}
    subject_fit = mle.fit_hierarchical(model, data, "subject")
    assert (subject_fit.subjects.t0 <= y.min(1)).all() and (subject_fit.draw_subjects().t0 <= y.min(1)).all()
    assert (
        subject_fit.subjects.t0.to_numpy() == approx(y.min(1), rel=0.01) and "t0" in repr(subject_fit).splitlines()[1]
    )
    shared_row = mle.fit_hierarchical(model, data, "subject", shared="t0").population.loc["t0"]
    assert shared_row.estimate == y.min() and shared_row.note == "on a bound"


@pytest.mark.slow
def test_learning_model_is_recovered_if_some_subjects_lack_a_factor_level():
    model, rng = models.delta().vary("alpha", by="cue"), np.random.default_rng(4)
    design = models.design(24, 60).assign(cue=lambda t: np.where((t.trial % 2 == 0) & (t.subject > 2), "b", "a"))
    link_values = rng.normal([-0.8, 0, -1.6], [0.7, 0.7, 0.5], (24, 3))
    true_params = pd.DataFrame(expit(link_values) * [1, 1, 20], range(1, 25), ["alpha[a]", "alpha[b]", "beta"])
    trials = mle.simulate(model, design, params=true_params, by="subject")
    result = mle.fit_hierarchical(model, trials, "subject")
    table = result.population.loc[true_params.columns]
    assert (np.abs(table.link_mean - link_values.mean(0)) < 3 * table.link_se).all()
    assert result.log_marginal == approx(result.log_marginal_check, abs=0.2)
    assert result.subjects["alpha[b]"].isna().tolist() == [True] * 2 + [False] * 22
    assert (result.subjects.beta - true_params.beta).std() < 0.8 * true_params.beta.std()

    pd.testing.assert_frame_equal(
        mle.simulate(result), mle.simulate(model, trials, params=result.subjects, by="subject")
    )
    assert not mle.simulate(result, params=result.draw_subjects()).equals(mle.simulate(result))
    first_trial = trials[trials.subject == 1].iloc[0]
    value = mle.latents(result).loc[first_trial.name + 1, f"values[{first_trial.choice - 1}]"]
    assert value == approx(result.subjects.loc[1, "alpha[a]"] * first_trial.reward)


@pytest.mark.skipif(
    not CBPP_DIRECTORY.exists(), reason="reference results are missing from ../shared/reference/cbpp_glmm"
)
@pytest.mark.parametrize(("name", "quadrature"), [("laplace", 1), ("agq25", 25), ("agq25", "auto")])
def test_binomial_glmm_matches_lme4(name, quadrature):
    data, expected = (
        pd.read_csv(CBPP_DIRECTORY / "data.csv"),
        json.loads((CBPP_DIRECTORY / "expected.json").read_text())["models"][name],
    )
    result = mle.fit_hierarchical(CBPP_MODEL, data, "herd", shared=PERIODS, quadrature=quadrature)
    assert result.log_marginal == approx(expected["loglik"], abs=1e-4)
    assert result.population.sd["intercept"] == approx(expected["estimates"]["sd_herd"], rel=1e-3)
    assert result.population.se.to_dict() == approx({k: expected["se"][k] for k in CBPP_MODEL.params}, rel=1e-2)


def compute_cbpp_loglik(p, d):
    return binom.logpmf(d["incidence"], d["size"], jax.nn.sigmoid(p["intercept"] + sum(p[k] * d[k] for k in PERIODS)))


PERIODS = ["period2", "period3", "period4"]
CBPP_MODEL = mle.Model(compute_cbpp_loglik, dict.fromkeys(["intercept", *PERIODS], REAL))
