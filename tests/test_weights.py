"""Frequency weights give the results of repeated rows."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import NORMAL, POSITIVE, REAL, Y, compute_normal_loglik
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy.stats import norm
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxmle as mle

COLUMNS = ["mu", "mu_se", "sd", "sd_se", "loglik", "n_obs", "aic", "bic"]
SIMULATING_NORMAL = mle.Model(
    compute_normal_loglik,
    NORMAL.params,
    simulate=lambda key, p, d: {"y": p["mu"] + p["sd"] * jax.random.normal(key, d["y"].shape)},
)
#: The counts of two groups, in every table. Rows are permuted and values change, but no length, to spare compilations.
COUNTS = [3, 1, 0, 2, 4, 1, 1], [2, 0, 5, 1, 0, 2, 2]


def make_table(seed=0):
    """Return two groups with interleaved rows. `y` is NaN or infinite where `count` is zero."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"g": np.repeat(["a", "b"], 7), "count": np.ravel(COUNTS), "site": np.arange(14) % 3})
    table["y"] = np.where(table["count"], rng.normal(3, 2, 14), rng.choice([np.nan, np.inf], 14))
    return table.iloc[rng.permutation(14)]


def repeat_rows(table):
    return table.loc[table.index.repeat(table["count"])].reset_index(drop=True)


def fit_both(model, table, **options):
    return mle.fit(model, table, weights="count", **options), mle.fit(model, repeat_rows(table), **options)


def assert_frames_close(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-5, atol=1e-7)


@settings(max_examples=4)
@given(st.integers(0, 2**32))
def test_estimates_intervals_and_scores_equal_repeated_rows(seed):
    table = make_table(seed)
    weighted, repeated = fit_both(NORMAL, table, by="g")
    assert_frames_close(weighted.table[COLUMNS], repeated.table[COLUMNS])
    for options in [{}, {"method": "wald"}, {"method": "sandwich"}, {"method": "sandwich", "cluster": "site"}]:
        assert_frames_close(mle.confint(weighted, **options), mle.confint(repeated, **options))
    assert_allclose(mle.evaluate(NORMAL, weighted.params, table, "g", weights="count"), repeated.loglik)
    table["is_new"] = table.site > 0
    for where in (None, "is_new"):
        expected = mle.score(repeated, repeat_rows(table), where)
        assert_frames_close(mle.score(weighted, table, where), expected)
        assert_frames_close(mle.score(repeated, table, where, weights="count"), expected)
        assert_frames_close(mle.score(weighted, repeat_rows(table).drop(columns="count"), where), expected)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"parametric": False}, {"cluster": "site"}, {}])
@pytest.mark.filterwarnings("ignore:.*replicates did not converge")
def test_bootstrap_equals_repeated_rows(options):
    actual, expected = (mle.bootstrap(fit, 6, **options) for fit in fit_both(SIMULATING_NORMAL, make_table(), by="g"))
    is_regular = expected.status == "converged"
    assert is_regular.sum() > 8
    assert_frames_close(actual[is_regular], expected[is_regular])


@pytest.mark.slow
@pytest.mark.parametrize("folds", [3, "site", "forward"])
@pytest.mark.filterwarnings("ignore:.*fits have status")
def test_cross_validation_equals_repeated_rows(folds):
    table, model, options = make_table(), NORMAL.fix(sd=2), {"by": "g", "folds": folds, "steps": 2}
    actual = mle.cross_validate(model, table, weights="count", **options)
    assert_frames_close(actual, mle.cross_validate(model, repeat_rows(table), **options))


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1.37, 1e9])
def test_fractional_and_large_weights_are_resampled_without_expansion(scale):
    table = make_table().query("g == 'a'").assign(count=lambda d: 30 * scale * d["count"])
    fit = mle.fit(SIMULATING_NORMAL, table, weights="count")
    assert fit.table.n_obs.item() == pytest.approx(360 * scale)
    assert mle.bootstrap(fit, 200).mu.std() == pytest.approx(fit.se["mu"], rel=0.2)
    scores = mle.cross_validate(SIMULATING_NORMAL, table, weights="count")
    assert_allclose(scores.n_obs, 72 * scale, rtol=0.03)
    assert scores.n_obs.sum() == pytest.approx(360 * scale)
    assert -10 < scores.loglik.sum() - fit.loglik < 0
    with pytest.raises(mle.DataError, match=r"not an integer|exceeds the limit"):
        mle.bootstrap(fit, parametric=True)


@pytest.mark.slow
def test_comparison_and_recovery_equal_repeated_rows():
    table, models = make_table(), {"null": SIMULATING_NORMAL.fix(mu=2), "full": SIMULATING_NORMAL}
    actual, expected = mle.compare(models, table, "g", weights="count"), mle.compare(models, repeat_rows(table), "g")
    assert_frames_close(actual.table, expected.table)
    for method in ("asymptotic", "bootstrap"):
        assert_frames_close(*(each.lr_test("null", "full", method=method, n=19) for each in (actual, expected)))
    assert_frames_close(*(mle.recover(each.fits["full"], n=6, intervals="wald").table for each in (actual, expected)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        mle.Model(compute_normal_loglik, NORMAL.params, log_prior=lambda p: norm.logpdf(p["mu"]) - p["sd"]),
        mle.Model(lambda p, d: compute_normal_loglik(p, d).sum(), NORMAL.params),
        mle.Model(lambda p, d: jax.vmap(lambda y: norm.logpdf(y, p["mu"], p["sd"]))(d["y"]), NORMAL.params),
        mle.Model(lambda p, d: jax.lax.map(lambda y: norm.logpdf(y, p["mu"], p["sd"]), d["y"]), NORMAL.params),
        mle.Model(lambda p, d: jnp.where(d["site"] > 0, compute_normal_loglik(p, d), 0), NORMAL.params),
        mle.Model(lambda p, d: norm.logpdf(d["y"][:, None] * np.ones(2), p["mu"], p["sd"]).sum(1), NORMAL.params),
        mle.Model(compute_normal_loglik, NORMAL.params, n_obs=lambda d: d["site"].sum()),
        mle.Model(compute_normal_loglik, {"mu": (lambda d: d["y"].min(), np.inf), "sd": POSITIVE}),
        NORMAL.vary("mu", by="site"),
        mle.Model(lambda p, d: norm.logpdf(d["y"], p["mu"] + jnp.asarray(Y)[d["site"]], p["sd"]), NORMAL.params),
    ],
)
def test_model_features_equal_repeated_rows(model):
    actual, expected = (fit.table.drop(columns=["n_starts", "n_hits"]) for fit in fit_both(model, make_table(), by="g"))
    assert_frames_close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("group_count", "backend"), [(5, "native"), (5, "xla"), (2100, "auto")])
def test_batches_and_tables_ignore_rows_of_weight_zero(group_count, backend):
    rng = np.random.default_rng(0)
    weights = rng.uniform(0.5, 3, (group_count, 8)) * (
        rng.permuted(np.tile(np.arange(8), (group_count, 1)), axis=1) > 1
    )
    weights[3], weights[4, :] = 0, 1
    y = rng.normal(size=weights.shape)
    arrays = {"y": np.where(weights > 0, y, rng.choice([np.nan, -np.inf], y.shape)), "w": weights}
    table = {name: values.ravel() for name, values in arrays.items()} | {"g": np.arange(group_count).repeat(8)}
    is_valid = weights.any(1)
    for data, options in [(arrays, {"batch_ndim": 1}), (table, {"by": "g"})]:
        with pytest.warns(UserWarning, match="all zero for .*3"):
            fit = mle.fit(NORMAL, data, weights="w", backend=backend, **options)
        assert list(fit.failures.index) == [3]
        assert_allclose(fit.params["mu"][is_valid], np.average(y[is_valid], 1, weights[is_valid]), atol=1e-7)
        assert_allclose(fit.table.n_obs, weights.sum(1))
        upper = mle.confint(fit, method="sandwich").query("param == 'mu'").upper
        assert_allclose(upper, mle.confint(fit, method="wald").query("param == 'mu'").upper, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_batch_with_broadcast_weights_supports_resampling():
    y, counts = np.random.default_rng(0).normal(size=(2, 7)), np.array([COUNTS[0]])
    arrays, repeated = {"y": np.where(counts, y, np.nan), "w": counts}, {"y": y.repeat(counts[0], 1)}
    fits = (
        mle.fit(SIMULATING_NORMAL, arrays, batch_ndim=1, weights="w"),
        mle.fit(SIMULATING_NORMAL, repeated, batch_ndim=1),
    )
    for parametric in (False, True):
        assert_frames_close(*(mle.bootstrap(fit, 3, parametric=parametric) for fit in fits))
    assert_frames_close(mle.score(fits[0], arrays), mle.score(fits[1], repeated))
    actual = mle.cross_validate(NORMAL, arrays, batch_ndim=1, weights="w")
    assert_frames_close(actual, mle.cross_validate(NORMAL, repeated, batch_ndim=1))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The fit did not converge")
@pytest.mark.parametrize("has_minibatches", [False, True])
def test_pytree_and_minibatches_use_weights(has_minibatches):
    x = np.random.default_rng(0).normal(size=(400, 2))
    weights = np.tile([3.0, 1.0, 0.0, 0.5], 100)
    y = x @ [1, 2] + np.tile([0, 4, np.nan, 1], 100)
    model = mle.Model(
        lambda p, d: -((d["y"] - d["x"] @ p["net"]["slopes"] - p["net"]["bias"]) ** 2),
        {"net": mle.Pytree({"slopes": np.zeros(2), "bias": np.zeros(())})},
    )
    options = {"optimizer": optax.adam(optax.cosine_decay_schedule(0.05, 2000)), "batch_size": 64, "max_steps": 2000}
    fit = mle.fit(model, {"x": x, "y": y, "w": weights}, weights="w", **(options if has_minibatches else {}))
    roots = np.sqrt(weights)
    expected = np.linalg.lstsq(np.c_[x, np.ones(400)] * roots[:, None], np.nan_to_num(y) * roots)[0]
    actual = [*fit.params["net"]["slopes"], fit.params["net"]["bias"]]
    assert_allclose(actual, expected, atol=0.05 if has_minibatches else 1e-4)


def test_weights_survive_storage_and_executors(tmp_path):
    table = make_table()
    with ThreadPoolExecutor(1) as executor:
        fit = mle.fit(NORMAL, table, by="g", weights="count", executor=executor, checkpoint=tmp_path / "work")
    mle.save(fit, tmp_path / "fit.mle")
    assert "observations 24 (weighted by 'count')" in repr(mle.load(tmp_path / "fit.mle"))
    for restored in (mle.load(tmp_path / "fit.mle", NORMAL, table), pickle.loads(pickle.dumps(fit))):
        assert_frames_close(mle.score(restored, table), fit.table[["loglik", "n_obs"]])
    with pytest.raises(ValueError, match="data"):
        mle.fit(NORMAL, table.assign(count=table["count"] * 2), by="g", weights="count", checkpoint=tmp_path / "work")


def test_refit_of_fitted_model_has_no_weights():
    weighted, repeated = fit_both(NORMAL, make_table(), by="g")
    assert_frames_close(mle.fit(weighted.model, repeated.data, by="g").table[COLUMNS], repeated.table[COLUMNS])


@pytest.mark.parametrize(("weight", "text"), [(-1, "-1"), (np.nan, "missing"), (np.inf, "inf")])
def test_invalid_weight_names_its_row(weight, text):
    table = make_table().astype({"count": float})
    table.loc[8, "count"] = weight
    with pytest.raises(mle.DataError, match=rf"column 'count' is {text} in row 8 \(g b\)"):
        mle.fit(NORMAL, table, by="g", weights="count")


@pytest.mark.parametrize(
    ("weights", "message"),
    [("cuont", "no column 'cuont'"), (np.ones(3), "name of one column"), ("zero", "all zero"), ("pair", "one weight")],
)
def test_invalid_weights_argument_is_rejected(weights, message):
    with pytest.raises(ValueError, match=message):
        mle.fit(NORMAL, {"y": np.arange(3), "zero": np.zeros(3), "pair": np.ones((3, 2))}, weights=weights)


@pytest.mark.parametrize(
    ("loglik", "message"),
    [
        (lambda p, d: -jnp.log(((d["y"] - p["mu"]) ** 2).sum()), "returns one scalar"),
        (lambda p, d: -((d["y"][1:] - p["mu"] * d["y"][:-1]) ** 2), "3 terms for 4 rows"),
        (lambda p, d: -((d["y"] - p["mu"] * jnp.cumsum(d["y"])) ** 2), "other rows"),
        (lambda p, d: -((d["y"] - d["y"].mean() - p["mu"]) ** 2), "other rows"),
        (lambda p, d: -((d["y"] - p["mu"]) ** 2) - p["mu"] ** 2 / len(d["y"]), "row count"),
    ],
)
def test_likelihood_without_independent_row_terms_is_rejected(loglik, message):
    with pytest.raises(mle.ModelError, match=message):
        mle.fit(mle.Model(loglik, {"mu": REAL}), {"y": [1.0, 2.0, 4.0, 9.0], "w": [3, 1, 5, 2]}, weights="w")


@pytest.mark.slow
def test_trial_model_takes_weights_only_without_state():
    task, table = mle.Task({"choice": ["a", "b"]}), pd.DataFrame({"choice": ["a", "b", None], "count": [7, 3, 4]})

    def run_trial(p, state, t):
        t.choice("choice", jnp.array([p["bias"], 0.0]))
        return state

    fit = mle.fit(mle.TrialModel(run_trial, {"bias": REAL}, task=task), table, weights="count")
    assert (fit.params["bias"], fit.table.n_obs.item()) == pytest.approx((np.log(7 / 3), 10))
    with pytest.raises(mle.ModelError, match="sequential"):
        mle.fit(mle.TrialModel(run_trial, {"bias": REAL}, task=task, init=lambda p: 0.0), table, weights="count")


@pytest.mark.slow
def test_regression_and_predictions_equal_repeated_rows(tmp_path):
    table = make_table().assign(x=np.linspace(0, 1, 14), kind=list("uv") * 7)
    table.loc[table["count"] == 0, ["x", "kind"]] = np.nan, "unseen"
    model = replace(SIMULATING_NORMAL, predict=lambda p, d: p["mu"]).regress(mu="x + kind")
    weighted, repeated = fit_both(model, table)
    assert_frames_close(weighted.coefficients, repeated.coefficients)
    mle.save(weighted, tmp_path / "fit.mle")
    actual = mle.predict(mle.load(tmp_path / "fit.mle", model, table), interval="confidence")
    assert actual.prediction.isna().equals(table["count"] == 0)
    expected = mle.predict(repeated, interval="confidence")
    assert_frames_close(repeat_rows(actual.join(table["count"])).drop(columns="count"), expected)
    assert_frames_close(mle.bootstrap(weighted, 3), mle.bootstrap(repeated, 3))
    for draw_figure in (partial(mle.plot.residuals, qq=True), partial(mle.plot.predictive, response="y", x="kind")):
        actual, expected = (draw_figure(fit, ax=Figure().add_subplot()).dataLim.bounds for fit in (weighted, repeated))
        assert_allclose(actual, expected, rtol=1e-5)

    arrays = {name: table[name].to_numpy()[None] for name in ("x", "kind", "y", "count")}
    assert_allclose(mle.fit(model, arrays, batch_ndim=1, weights="count").loglik, repeated.loglik)


@pytest.mark.slow
def test_simultaneous_fit_equals_repeated_rows():
    weighted, repeated = fit_both(NORMAL, make_table(), by="g", shared=["sd"])
    assert_frames_close(weighted.table[COLUMNS], repeated.table[COLUMNS])
    assert_frames_close(mle.confint(weighted), mle.confint(repeated))
