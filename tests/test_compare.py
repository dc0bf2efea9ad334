"""`compare`, its table, the likelihood ratio test and `bms`."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import NORMAL, REAL, make_ragged_table
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.scipy.stats import norm
from pytest import approx
from scipy import stats

import jaxmle as mle
from jaxmle.runtime import Engine

BMS_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "reference" / "bms"


def compute_linear_loglik(p, d):
    return norm.logpdf(d["y"], p["a"] + p["b"] * d["x"])


def simulate_linear(key, p, d):
    return {"y": p["a"] + p["b"] * d["x"] + jax.random.normal(key, d["x"].shape)}


def compute_multimodal_loglik(p, d):
    return jnp.cos(40 * p["a"] + d["y"]) + jnp.cos(40 * p["w"] * d["y"]) - (p["a"] - 0.5) ** 2


NONNEGATIVE_LINEAR = mle.Model(compute_linear_loglik, {"a": (0, np.inf), "b": (0, np.inf)}, simulate=simulate_linear)


def make_regression_table(group_count, intercept=3.0):
    x = np.tile([-1.0, -1, 1, 1], group_count)
    return pd.DataFrame(
        {"id": np.arange(len(x)) // 4, "x": x, "y": np.random.default_rng(1).normal(intercept, 1, len(x))}
    )


@pytest.mark.parametrize("is_nesting_declared", [True, False])
def test_full_model_loglik_is_at_least_nested_model_loglik_from_one_start(is_nesting_declared):
    full_model = mle.Model(compute_multimodal_loglik, {"a": (0, 1), "w": (0, 1)})
    nested_model = (
        full_model.fix(w=0)
        if is_nesting_declared
        else mle.Model(lambda p, d: compute_multimodal_loglik(p | {"w": 0}, d), {"a": (0, 1)})
    )
    data = {"id": np.arange(300), "y": np.random.default_rng(0).normal(size=300)}
    separate_logliks = [mle.fit(model, data, by="id", starts=1).loglik for model in (nested_model, full_model)]
    fits = mle.compare({"big": full_model, "small": nested_model}, data, by="id", starts=1).fits
    assert (separate_logliks[1] < separate_logliks[0] - 0.01).sum() > 10
    assert (fits["big"].loglik >= fits["small"].loglik - 1e-10).all()
    assert (fits["small"].loglik > separate_logliks[0] + 0.01).any()
    assert fits["big"].loglik == approx(mle.evaluate(full_model, fits["big"].params, data, by="id"), abs=1e-12)


@pytest.fixture(scope="module")
def normal_comparison():
    data = make_ragged_table().assign(person=lambda t: t.subject.isin(["ann", "bo"]))
    data.loc[data.subject == "cy", "y"] = data.y.where(data.y != data.y[data.subject == "cy"].iloc[0])
    with pytest.warns(UserWarning, match="Excluded from every model's sum: cy"):
        return data, mle.compare({"five": NORMAL.fix(mu=5), "free": NORMAL}, data, by="subject")


@pytest.mark.slow
def test_table_has_criteria_differences_and_weights(normal_comparison):
    data, comparison = normal_comparison
    y, rows = data.y[data.subject == "bo"], comparison.table.loc["bo"]
    loglik = np.array([stats.norm.logpdf(y, mu, np.sqrt(((y - mu) ** 2).mean())).sum() for mu in (5, y.mean())])
    param_counts = np.array([1, 2])
    aicc = 2 * param_counts * 11 / (10 - param_counts) - 2 * loglik
    assert rows.aicc.to_numpy() == approx(aicc)
    assert rows.delta_aicc.to_numpy() == approx(aicc - aicc.min())
    assert rows.weight_aicc.to_numpy() == approx(np.exp(-aicc / 2) / np.exp(-aicc / 2).sum())
    assert comparison.totals.bic.tolist() == approx([fit.table.bic.sum() for fit in comparison.fits.values()])
    assert list(comparison.excluded) == ["cy"]
    assert "summed over 5 subjects" in repr(comparison)


def test_bms_over_a_column_sums_scores_of_its_groups(normal_comparison):
    _, comparison = normal_comparison
    scores = -comparison.table.bic.unstack().drop("cy") / 2
    with pytest.warns(UserWarning, match="no score for them: cy"):
        actual = comparison.bms("bic", over="person")
    pd.testing.assert_frame_equal(actual, mle.bms(scores.groupby(scores.index.isin(["ann", "bo"])).sum()))
    with pytest.raises(mle.ModelError, match="proper prior"):
        comparison.bms("log_evidence")


def test_lr_test_of_interior_null_is_chi_square_and_nan_for_failed_group(normal_comparison):
    _, comparison = normal_comparison
    group_tests, pooled = (comparison.lr_test("five", "free", pooled=pooled) for pooled in (False, True))
    assert group_tests.p_value.to_numpy() == approx(stats.chi2.sf(group_tests.statistic, 1), nan_ok=True)
    assert group_tests.p_value.isna().tolist() == [False, False, True, False, False, False]
    assert pooled.p_value.item() == approx(stats.chi2.sf(group_tests.statistic.sum(), 5))
    with pytest.raises(mle.ModelError, match="more parameters"):
        comparison.lr_test("free", "five")


@pytest.mark.slow
def test_group_that_fails_under_one_model_is_excluded_from_all_totals():
    def compute_truncated_loglik(p, d):
        return jnp.where(d["y"] < 50, compute_linear_loglik(p, d), -jnp.inf)

    data = make_regression_table(6)
    data.loc[0, "y"] = 60
    with pytest.warns(UserWarning, match="'capped'.*failed"):
        comparison = mle.compare(
            {"capped": mle.Model(compute_truncated_loglik, NONNEGATIVE_LINEAR.params), "plain": NONNEGATIVE_LINEAR},
            data,
            by="id",
        )
    assert comparison.totals.loglik["plain"] == approx(comparison.totals.loglik["capped"])
    assert comparison.table.loc[0].weight_bic.isna().all()


def test_lr_test_of_boundary_null_has_nominal_type_one_error_rate():
    comparison = mle.compare(
        {"flat": NONNEGATIVE_LINEAR.fix(b=0), "rising": NONNEGATIVE_LINEAR},
        data := make_regression_table(4000),
        by="id",
    )
    group_tests = comparison.lr_test("flat", "rising")
    z = 2 * (data.x * data.y).groupby(data.id).mean().to_numpy()
    assert group_tests.p_value.to_numpy() == approx(np.where(z > 1e-3, stats.norm.sf(z), 1), abs=1e-5)
    assert 0.035 < (group_tests.p_value < 0.05).mean() < 0.065
    pooled_test = comparison.lr_test("flat", "rising", pooled=True).iloc[0]
    null_statistics = stats.chi2.rvs(stats.binom.rvs(4000, 0.5, size=10**5, random_state=0), random_state=1)
    assert pooled_test.p_value == approx((null_statistics > pooled_test.statistic).mean(), abs=0.01)


@pytest.mark.slow
def test_lr_test_bootstraps_null_with_two_parameters_on_bounds():
    comparison = mle.compare(
        {"zero": NONNEGATIVE_LINEAR.fix(a=0, b=0), "rising": NONNEGATIVE_LINEAR},
        make_regression_table(6, intercept=0.5),
        by="id",
    )
    group_tests = comparison.lr_test("zero", "rising", n=999)
    expected = stats.chi2.sf(group_tests.statistic, 1) / 2 + stats.chi2.sf(group_tests.statistic, 2) / 4
    assert set(group_tests.method) == {"bootstrap"}
    assert group_tests.p_value.to_numpy() == approx(np.where(group_tests.statistic > 0, expected, 1), abs=0.05)


@pytest.mark.slow
def test_lr_test_requires_simulate_if_null_leaves_a_parameter_unidentified():
    sinusoid_model = mle.Model(
        lambda p, d: norm.logpdf(d["y"], p["size"] * jnp.sin(p["f"] * d["x"])), {"size": REAL, "f": (1, 2)}
    )
    comparison = mle.compare(
        {"none": sinusoid_model.fix(size=0, f=1), "wave": sinusoid_model}, {"x": [1, 2, 3], "y": [1.0, 0.3, -1]}
    )
    with pytest.raises(mle.ModelError, match=r"leaves f unidentified.*`simulate`"):
        comparison.lr_test("none", "wave")


@pytest.mark.slow
def test_lr_test_of_separately_defined_models_requires_null_values_in_at():
    intercept_model = mle.Model(lambda p, d: norm.logpdf(d["y"], p["a"]), {"a": (0, np.inf)})
    comparison = mle.compare(
        {"level": intercept_model, "rising": NONNEGATIVE_LINEAR, "split": intercept_model.vary("a", by="x")},
        make_regression_table(6),
        by="id",
    )
    with pytest.raises(mle.ModelError, match="Cannot tell that the models are nested"):
        comparison.lr_test("level", "rising")
    with pytest.raises(mle.ModelError, match="not nested"):
        comparison.lr_test("level", "rising", at={"b": 1})
    assert set(comparison.lr_test("level", "rising", at={"b": 0}).method) == {"mixture"}
    assert set(comparison.lr_test("level", "split").method) == {"chi-square"}


@pytest.mark.parametrize(
    "loglik",
    [
        lambda p, d: compute_linear_loglik(p, d)[1:],
        lambda p, d: compute_linear_loglik(p, d)[1:].sum(),
        lambda p, d: jnp.where(d["x"] > 0, compute_linear_loglik(p, d), 0),
    ],
)
def test_models_that_score_different_observations_are_rejected(loglik):
    with pytest.raises(mle.ModelError, match="must score the same observations, but for id 0 one scores 4"):
        mle.compare(
            {"all": NONNEGATIVE_LINEAR, "fewer": mle.Model(loglik, NONNEGATIVE_LINEAR.params)},
            make_regression_table(6),
            by="id",
        )


@pytest.mark.skipif(not BMS_DIRECTORY.is_dir(), reason="reference results are missing from ../shared/reference/bms")
def test_bms_matches_reference():
    cases = json.loads((BMS_DIRECTORY / "expected.json").read_text())["cases"]
    for case, rows in pd.read_csv(BMS_DIRECTORY / "data.csv").groupby("case"):
        actual = mle.bms(rows.pivot(index="subject", columns="model", values="log_evidence"))
        assert actual.protected_exceedance.tolist() == approx(cases[str(case)]["protected_exceedance"], abs=1e-6)


@given(arrays(float, st.tuples(st.integers(1, 30), st.integers(2, 5)), elements=st.floats(-500, 0)))
def test_bms_probabilities_sum_to_one_and_are_invariant_to_subject_offsets(scores):
    result = mle.bms(scores)
    assert result.iloc[:, :3].sum().tolist() == approx([1, 1, 1])
    assert mle.bms(scores - 1e3 * np.arange(len(scores))[:, None]).to_numpy() == approx(result.to_numpy(), abs=1e-6)


def test_bms_error_names_the_missing_score():
    with pytest.raises(mle.DataError, match="'b' is nan for s2"):
        mle.bms(pd.DataFrame({"a": [-1, -2], "b": [-1, np.nan]}, ["s1", "s2"]))


@pytest.mark.slow
def test_multiplicative_and_where_masks_give_the_same_observation_count():
    data = make_regression_table(6).assign(ok=lambda t: t.index % 4 > 0)
    product_model = mle.Model(lambda p, d: d["ok"] * compute_linear_loglik(p, d), NONNEGATIVE_LINEAR.params)
    where_model = mle.Model(
        lambda p, d: jnp.where(d["ok"], compute_linear_loglik(p, d), 0),
        NONNEGATIVE_LINEAR.params,
        n_obs=lambda d: d["ok"].sum(),
    )
    with pytest.raises(mle.ModelError, match="one scores 4 and the other 3"):
        mle.compare({"all": NONNEGATIVE_LINEAR, "times": product_model}, data, by="id")
    assert mle.compare(
        {"where": where_model, "times": product_model}, data, by="id"
    ).totals.weight_bic.tolist() == approx([0.5, 0.5])


@pytest.mark.slow
def test_coarser_factor_is_nested_in_finer_factor():
    data = make_regression_table(6).assign(cell=lambda t: t.index % 4)
    intercept_model = mle.Model(lambda p, d: norm.logpdf(d["y"], p["a"]), {"a": REAL})
    comparison = mle.compare(
        {"x": intercept_model.vary("a", by="x"), "cell": intercept_model.vary("a", by="cell")}, data, by="id"
    )
    assert comparison.lr_test("x", "cell").df.tolist() == [2] * 6


@pytest.mark.slow
def test_prior_on_only_the_tested_parameter_gives_a_bayes_factor():
    model = mle.Model(compute_linear_loglik, {"a": (-50, 50), "b": mle.Param(prior=norm.logpdf)})
    data = make_regression_table(1)
    comparison = mle.compare({"null": model.fix(b=0), "full": model}, data, starts=["auto", {"b": 0.1}])
    slope = (data.x * data.y).mean()
    expected = stats.norm.logpdf(slope, 0, np.sqrt(1.25)) - stats.norm.logpdf(slope, 0, 0.5)
    assert comparison.totals.log_evidence.diff()["full"] == approx(expected, abs=1e-3)


def test_cross_model_restarts_obey_max_steps_and_min_change(monkeypatch):
    criteria, run_bfgs = [], Engine.run_bfgs
    monkeypatch.setattr(Engine, "run_bfgs", lambda *args: criteria.append(args[-1]) or run_bfgs(*args))
    candidates = {"null": NONNEGATIVE_LINEAR.fix(b=0), "full": NONNEGATIVE_LINEAR}
    table = make_regression_table(3)
    with pytest.warns(UserWarning, match="max_steps"):
        comparison = mle.compare(candidates, table, by=table.columns[0], starts=1, max_steps=1, min_change=1e-9)
    assert set(criteria) == {(1, 1e-9)}
    assert (comparison.fits["null"].status == "max_steps").any()
