"""Predictions, their intervals and residuals match statsmodels and closed forms."""

import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import NORMAL, POSITIVE, REAL, Y
from jax.scipy.stats import bernoulli, norm, poisson
from pytest import approx
from scipy import stats
from scipy.special import softmax

import jaxmle as mle
from jaxmle.inference import fitted_rows

CRITICAL_VALUE = stats.norm.ppf(0.975)


def predict_line(p, d):
    return p["base"] + p["slope"] * d["x"]


LINE = mle.Model(
    lambda p, d: norm.logpdf(d["y"], predict_line(p, d), p["sd"]),
    {"base": REAL, "slope": REAL, "sd": POSITIVE},
    predict=predict_line,
    simulate=lambda key, p, d: {"y": predict_line(p, d) + p["sd"] * jax.random.normal(key, d["y"].shape)},
)
POISSON = mle.Model(
    lambda p, d: poisson.logpmf(d["y"], p["rate"]),
    {"rate": POSITIVE},
    predict=lambda p, d: p["rate"],
    simulate=lambda key, p, d: {"y": jax.random.poisson(key, p["rate"], d["y"].shape)},
)
BERNOULLI = mle.Model(lambda p, d: bernoulli.logpmf(d["y"], p["w"]), {"w": (0, 1)}, predict=lambda p, d: p["w"])
NEW_ROWS = pd.DataFrame({"x": [-3.0, 0.0, 6.0]}, index=["a", "b", "c"])


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(5)
    x, unit = rng.normal(size=60), rng.permutation(np.arange(60) % 3)
    return pd.DataFrame({"unit": unit, "x": x, "y": rng.normal(unit + 2 * x)}, index=rng.permutation(60) + 100)


@pytest.fixture(scope="module")
def grouped_fit(table):
    return mle.fit(LINE, table, by="unit")


def compute_line_prediction(table, x):
    """Return the fitted line at `x`, and its standard error with the maximum likelihood variance."""
    result = smf.ols("y ~ x", table).fit()
    frame = result.get_prediction(pd.DataFrame({"x": x})).summary_frame()
    return frame["mean"].to_numpy(), frame["mean_se"].to_numpy() * np.sqrt(result.df_resid / result.nobs)


def test_confidence_interval_of_each_group_is_on_the_index_in_any_chunking(table, grouped_fit, monkeypatch):
    actual = mle.predict(grouped_fit, interval="confidence")
    assert actual.index.equals(table.index) and list(actual) == ["prediction", "se", "lower", "upper"]
    for _, rows in table.groupby("unit"):
        mean, se = compute_line_prediction(rows, rows.x)
        expected = np.column_stack([mean, se, mean - CRITICAL_VALUE * se, mean + CRITICAL_VALUE * se])
        np.testing.assert_allclose(actual.loc[rows.index], expected, atol=1e-6)
    monkeypatch.setattr(fitted_rows, "GROUP_CHUNK_SIZE", 20)
    np.testing.assert_allclose(mle.predict(grouped_fit, interval="confidence"), actual, atol=1e-9)


def test_prediction_interval_for_new_rows_includes_parameter_uncertainty(table, grouped_fit):
    actual = mle.predict(grouped_fit, NEW_ROWS.assign(unit=2), "prediction", 0.9)
    mean, se = compute_line_prediction(table[table.unit == 2], NEW_ROWS.x)
    sd = np.sqrt(se**2 + grouped_fit.params["sd"][2] ** 2 + grouped_fit.se["sd"][2] ** 2)
    assert actual.index.equals(NEW_ROWS.index) and actual.prediction.to_numpy() == approx(mean)
    assert actual.se.to_numpy() == approx(sd, rel=0.04)
    np.testing.assert_allclose((actual[["lower", "upper"]].T - mean) / sd, [[-1.645] * 3, [1.645] * 3], atol=0.1)


@pytest.mark.parametrize(
    ("model", "name", "fit_reference"), [(POISSON, "rate", smf.poisson), (BERNOULLI, "w", smf.logit)]
)
def test_confidence_interval_is_symmetric_on_the_link_scale(model, name, fit_reference):
    x = np.linspace(-1, 1, 12)
    table = pd.DataFrame({"x": x, "y": [0, 0, 1, 0, 0, 1, 0, 1, 1, 0, 1, 1]})  # the logit is 0 at x = 0
    fit, expected = mle.fit(model.regress(**{name: "x"}), table), fit_reference("y ~ x", table).fit(disp=0)
    actual = mle.predict(fit, NEW_ROWS, "confidence")
    np.testing.assert_allclose(actual, expected.get_prediction(NEW_ROWS).summary_frame(), rtol=3e-4)
    pd.testing.assert_frame_equal(mle.predict(fit, NEW_ROWS, "confidence", param=name), actual)


def test_confidence_interval_of_a_bounded_parameter_is_its_wald_interval():
    fit = mle.fit(POISSON, {"y": [0, 0, 0, 1]})
    actual, expected = mle.predict(fit, interval="confidence").iloc[0], fit.coefficients.iloc[0]
    assert (actual.lower, actual.upper) == approx((0, expected.upper), abs=1e-9)


def test_interval_that_depends_on_a_parameter_on_a_bound_is_nan(table):
    fit = mle.fit(mle.Model(LINE.loglik, {**LINE.params, "slope": (0, 1)}, predict=predict_line), table)
    with pytest.warns(UserWarning, match="no standard error.*: slope"):
        actual = mle.predict(fit, NEW_ROWS, "confidence")
    assert actual.prediction.notna().all() and actual.lower.isna().tolist() == [True, False, True]


def test_standard_error_is_accurate_for_timestamps(table):
    shifted = table.assign(x=table.x * 100 + 1.7e9)
    actual = mle.predict(mle.fit(LINE, shifted), interval="confidence")
    np.testing.assert_allclose(actual.se, compute_line_prediction(table, table.x)[1], rtol=5e-3)


def test_rows_without_an_estimate_or_with_a_missing_value_are_nan(table):
    table = table.assign(cue=np.where((table.unit == 0) | (table.x > 0), "a", "b"))
    table.loc[table.index[table.unit == 1][0], "y"] = np.nan
    with pytest.warns(UserWarning, match="1 of 3"):
        fit = mle.fit(LINE.vary("base", by="cue"), table, by="unit")
    new_rows = {"unit": [0, 0, 1, 2, 2], "cue": list("ababb"), "x": [1, 1, 1, 1, np.nan]}
    actual = mle.predict(fit, new_rows, "confidence")
    assert actual.isna().eq([False, True, True, False, True], axis=0).all(axis=None)


def test_array_batch_gives_batch_shaped_results(table, grouped_fit):
    ordered = table.sort_values("unit", kind="stable")
    fit = mle.fit(LINE, {name: ordered[name].to_numpy().reshape(3, 1, 20) for name in "xy"}, batch_ndim=2)
    expected = mle.residuals(grouped_fit)[ordered.index].to_numpy()
    np.testing.assert_allclose(mle.residuals(fit), expected.reshape(3, 1, 20), atol=1e-6)
    actual = mle.predict(fit, {"x": NEW_ROWS.x.to_numpy().reshape(1, 1, 3)}, "confidence")
    expected = mle.predict(grouped_fit, pd.DataFrame({"unit": range(3)}).merge(NEW_ROWS, how="cross"), "confidence")
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name].to_numpy().reshape(3, 1, 3), atol=1e-6)
    with pytest.raises(mle.DataError, match=r"batch shape \(2, 1\)"):
        mle.predict(fit, {"x": np.zeros((2, 1, 3))})


def test_vector_prediction_of_a_simplex_has_a_column_for_each_entry():
    model = mle.Model(
        lambda p, d: d["y"] @ jnp.log(p["share"]),
        {"share": mle.Simplex(3)},
        predict=lambda p, d: jnp.ones_like(d["y"]) * p["share"],
    )
    y, shares = np.eye(3)[np.repeat([0, 1, 2], [20, 12, 8])], np.array([0.5, 0.3, 0.2])
    fit = mle.fit(model, {"y": y})
    actual = mle.predict(fit, {"id": [1]}, "confidence").iloc[0]
    assert actual.filter(like="prediction[").to_numpy() == approx(shares)
    assert actual.filter(like="se[").to_numpy() == approx(np.sqrt(shares * (1 - shares) / 40), rel=1e-5)
    np.testing.assert_allclose(mle.residuals(fit), y - shares, atol=1e-7)


def test_quantile_residuals_of_a_normal_model_are_its_standardized_residuals(table, grouped_fit):
    expected = mle.residuals(grouped_fit) / grouped_fit.params["sd"][table.unit]
    actual = mle.residuals(grouped_fit, "quantile", draws=4000)
    assert actual.index.equals(table.index) and np.abs(stats.norm.cdf(actual) - stats.norm.cdf(expected)).max() < 0.03


@pytest.mark.slow
def test_quantile_residuals_of_counts_are_normal_and_within_their_cell():
    y = np.random.default_rng(0).poisson(0.7, 400)
    actual = stats.norm.cdf(mle.residuals(mle.fit(POISSON, {"y": y}), "quantile"))
    assert stats.kstest(actual, "uniform").pvalue > 0.01
    assert (actual > stats.poisson.cdf(y - 1, y.mean()) - 0.06).all()
    assert (actual < stats.poisson.cdf(y, y.mean()) + 0.06).all()


def run_learning_trial(p, values, t):
    choice = t.choice("choice", p["beta"] * values)
    mean = values[choice]
    t.record(rating=mean)
    t.response("rating", lambda rating: norm.logpdf(rating, mean, 0.5), lambda key: mean + 0.5 * jax.random.normal(key))
    mean = mean + p["alpha"] * (t.outcome("reward") - mean)  # rebinds the variable that the sampler reads
    return values.at[choice].set(mean)


@pytest.mark.slow
def test_trial_model_predicts_from_the_observed_history():
    task = mle.Task(
        {"choice": list("ABC"), "rating": None},
        outcomes={"reward": lambda key, t: jax.random.normal(key) + t["choice"]},
    )
    model = mle.TrialModel(
        run_learning_trial, {"alpha": (0, 1), "beta": (0, 9)}, task=task, init=lambda p: jnp.zeros(3)
    )
    table = mle.simulate(model, {"trial": np.arange(200)}, params={"alpha": 0.5, "beta": 1.0})
    table.loc[7, ["choice", "rating"]] = np.nan
    fit = mle.fit(model, table)
    values, probabilities, means = np.zeros(3), [], np.full(200, np.nan)
    for row in table.itertuples():
        probabilities.append(softmax(fit.params["beta"] * values))
        if row.Index != 7:
            means[row.Index] = values[index := "ABC".index(row.choice)]
            values[index] += fit.params["alpha"] * (row.reward - values[index])

    actual = mle.predict(fit, interval="confidence", response="choice")
    np.testing.assert_allclose(actual[[f"prediction[{label}]" for label in "ABC"]], probabilities, atol=1e-12)
    assert (actual.filter(like="lower") >= 0).all(axis=None) and (actual.filter(like="upper") <= 1).all(axis=None)
    expected = np.where(table.choice.isna(), np.nan, (table.choice == "B") - actual["prediction[B]"])
    np.testing.assert_allclose(mle.residuals(fit, response="choice")["residual[B]"], expected, atol=1e-12)
    np.testing.assert_allclose(mle.residuals(fit, response="rating"), table.rating - means, atol=1e-12)
    quantiles = stats.norm.cdf(mle.residuals(fit, "quantile", response="rating"))
    np.testing.assert_allclose(quantiles, stats.norm.cdf(table.rating, means, 0.5), atol=0.06)
    with pytest.raises(mle.ModelError, match="'choice', 'rating'"):
        mle.predict(fit)
    with pytest.raises(mle.ModelError, match="categorical"):
        mle.predict(fit, interval="prediction", response="choice")
    with pytest.raises(mle.DataError, match="'choice'"):
        mle.predict(fit, {"trial": [0, 1]}, response="choice")


def test_trial_model_without_a_state_needs_no_responses():
    def run_trial(p, state, t):
        t.choice("choice", jnp.array([0, p["slope"] * t["x"]]))

    model = mle.TrialModel(run_trial, {"slope": REAL}, task=mle.Task({"choice": ["no", "yes"]}))
    fit = mle.fit(model, {"x": [-2, -1, 1, 2, 3], "choice": ["no", "yes", "no", "yes", "yes"]})
    expected = stats.logistic.cdf(fit.params["slope"] * NEW_ROWS.x)
    assert mle.predict(fit, NEW_ROWS).prediction.to_numpy() == approx(expected)


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (lambda fit: mle.predict(fit, NEW_ROWS.assign(unit=7)), mle.DataError, "no estimate for unit 7"),
        (lambda fit: mle.predict(fit, {"unit": [1]}), mle.DataError, "no column 'x'"),
        (lambda fit: mle.predict(fit, interval="wald"), mle.ModelError, "`interval`"),
        (lambda fit: mle.predict(fit, interval="prediction", draws=20), mle.ModelError, "at least 40"),
        (lambda fit: mle.predict(fit, param="sd"), mle.ModelError, "has a formula"),
        (lambda fit: mle.residuals(fit, "pearson"), mle.ModelError, "`kind`"),
        (lambda fit: mle.residuals(fit, "quantile", response="x"), mle.ModelError, "responses 'y', not 'x'"),
        (lambda fit: mle.residuals(fit, data={"unit": [1], "x": [0]}), mle.DataError, "'y'"),
        (lambda fit: mle.residuals(fit, "quantile", data={"unit": [1], "x": [0]}), mle.DataError, "'y'"),
        (lambda fit: mle.predict(mle.fit(NORMAL, {"y": Y})), mle.ModelError, "predict="),
        (lambda fit: mle.residuals(mle.fit(NORMAL, {"y": Y}), "quantile"), mle.ModelError, "simulate="),
    ],
)
def test_invalid_request_names_its_cause(grouped_fit, call, error_type, message):
    with pytest.raises(error_type, match=message):
        call(grouped_fit)


def test_residual_figure_plots_the_residuals_of_the_selected_group(table, grouped_fit):
    scatter_ax, qq_ax = matplotlib.figure.Figure().subplots(2)
    is_selected = table.unit == 1
    mle.plot.residuals(grouped_fit, kind="response", group=1, ax=scatter_ax)
    expected = mle.predict(grouped_fit).assign(residual=mle.residuals(grouped_fit))[is_selected]
    np.testing.assert_allclose(scatter_ax.collections[0].get_offsets(), expected.sort_values("prediction"))
    mle.plot.residuals(grouped_fit, qq=True, group=1, ax=qq_ax)
    expected = np.sort(mle.residuals(grouped_fit, "quantile")[is_selected])
    np.testing.assert_allclose(qq_ax.collections[1].get_offsets()[:, 1], expected)
    assert (qq_ax.get_ylabel(), qq_ax.get_title()) == ("quantile residual", "unit 1")


def test_confidence_interval_allows_for_a_shared_parameter(table):
    fit = mle.fit(LINE, table, by="unit", shared=["slope", "sd"])
    reference = smf.ols("y ~ C(unit) + x", table).fit()
    expected = reference.get_prediction().se_mean * np.sqrt(reference.df_resid / reference.nobs)
    np.testing.assert_allclose(mle.predict(fit, interval="confidence").se, expected, rtol=1e-4)


def fit_means(count):
    """Return the fit of `count` means in a `Pytree`, each with one observation and a standard normal prior."""

    def predict_mean(p, d):
        return p["means"]["values"][d["index"]]

    model = mle.Model(
        lambda p, d: norm.logpdf(d["y"], predict_mean(p, d)),
        {"means": mle.Pytree({"values": np.zeros(count)}, prior=stats.norm())},
        predict=predict_mean,
        simulate=lambda key, p, d: {"y": predict_mean(p, d) + jax.random.normal(key, d["index"].shape)},
    )
    return mle.fit(model, {"index": np.arange(count), "y": np.full(count, 2.0)}, starts=1)


@pytest.mark.slow
def test_interval_computes_the_deferred_errors_of_a_large_model():
    actual = mle.predict(fit_means(501), {"index": [3]}, "confidence")
    assert actual[["prediction", "se"]].iloc[0].tolist() == approx([1, 0.5**0.5], rel=1e-4)


def test_model_that_is_too_large_for_a_covariance_has_only_a_prediction_interval():
    fit = fit_means(4000)
    with pytest.warns(UserWarning, match="omit the uncertainty"):
        actual = mle.predict(fit, {"index": [3]}, "prediction")
    assert actual.iloc[0].tolist() == approx([1, 1, 1 - CRITICAL_VALUE, 1 + CRITICAL_VALUE], abs=0.12)
    with pytest.raises(mle.ModelError, match="3,000"):
        mle.predict(fit, interval="confidence")


@pytest.mark.parametrize("function", [mle.predict, mle.residuals])
def test_modified_table_is_refused_but_an_added_column_is_not(table, function):
    table = table.copy()
    fit = mle.fit(LINE, table, by="unit")
    expected = function(fit)
    table["label"] = 1.0
    np.testing.assert_array_equal(function(fit), expected)
    table["x"] *= 2
    with pytest.raises(mle.DataError, match="has changed"):
        function(fit)
