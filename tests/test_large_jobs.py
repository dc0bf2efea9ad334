"""Jobs with thousands of groups: short searches, the pilot and its audit, and chunks."""

from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import NORMAL, compute_normal_loglik
from jax.scipy.stats import norm
from pytest import approx

import jaxmle as mle
from jaxmle.estimation import chunked_problem, large_job, pilot, short_search

GROUP_COUNT = 3000
Y = np.random.default_rng(0).normal(3, 2, (GROUP_COUNT, 12))
STARTED_NORMAL = mle.Model(
    compute_normal_loglik,
    {"mu": mle.Param(start=lambda d: d["y"][0]), "sd": mle.Param(0, start=lambda d: jnp.ptp(d["y"]) / 2)},
)
CAUCHY = mle.Model(lambda p, d: -jnp.log1p((d["y"] - p["location"]) ** 2), {"location": (-30, 30)})


def fit_arrays(model, y, **options):
    return mle.fit(model, {"y": y}, batch_ndim=1, **options)


def fit_without_short_search(monkeypatch, *args, **options):
    with monkeypatch.context() as patch:
        patch.setattr(chunked_problem, "MIN_GROUP_COUNT", np.inf)
        return mle.fit(*args, **options)


def assert_same_estimates(actual, expected):
    columns = expected.table.columns.drop(["n_starts", "n_hits"])
    pd.testing.assert_frame_equal(actual.table[columns], expected.table[columns], rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(actual.inverse_information, expected.inverse_information, rtol=1e-4, atol=1e-7)


def find_cauchy_maxima(y):
    """Return each row's highest log-likelihood on a grid, which is at most 0.001 below the true one."""
    grid = np.linspace(-30, 30, 3001)[:, None]
    return np.array([-np.log1p((row - grid) ** 2).sum(1).min() for row in y])


@pytest.mark.parametrize("model", [NORMAL, STARTED_NORMAL], ids=["random", "function"])
@pytest.mark.parametrize("starts", ["auto", 1, {"mu": 0, "sd": 1}, {"sd": 1}], ids=str)
def test_short_search_gives_the_closed_form(model, starts):
    fit = fit_arrays(model, Y, starts=starts)
    assert fit.params["mu"] == approx(Y.mean(1), abs=1e-6)
    assert fit.params["sd"] == approx(Y.std(1), rel=1e-6)
    assert fit.se["mu"] == approx(Y.std(1) / np.sqrt(12), rel=1e-6)
    assert fit.loglik == approx(-6 * np.log(2 * np.pi * np.e * Y.var(1)), abs=1e-9)
    assert np.median(fit.table.n_starts) <= (5 if starts == "auto" else 1)
    assert (fit.status == "converged").all()


def test_summary_reports_the_pilot_and_the_audit():
    fit = fit_arrays(NORMAL, Y)
    report = fit.arrays.pilot
    assert 900 < report.pilot_group_count < 1100
    assert 10 < report.audit_group_count < 60
    assert report.full_search_group_count == (fit.table.n_starts >= 32).sum()
    assert f"{report.pilot_group_count:,}" in repr(fit)


@pytest.mark.parametrize("starts", ["auto", 1])
def test_estimates_on_a_bound_match_the_full_search(monkeypatch, starts):
    model = mle.Model(compute_normal_loglik, {"mu": mle.Param(3, 20, start=5), "sd": mle.Param(0.1, 20, start=2)})
    actual = fit_arrays(model, Y, starts=starts)
    assert_same_estimates(actual, fit_without_short_search(monkeypatch, model, {"y": Y}, batch_ndim=1, starts=starts))
    assert ((actual.params["mu"] == 3) == (Y.mean(1) < 3)).all()
    assert np.median(actual.table.n_starts[Y.mean(1) < 3]) < 8


def compute_mixed_loglik(p, d):
    return norm.logpdf(d["y"], p["mu"], p["sd"]) + jnp.log(p["weights"][d["kind"]])


def test_priors_structures_levels_and_ragged_groups_match_the_full_search(monkeypatch):
    rng = np.random.default_rng(1)
    group = np.repeat(np.arange(2200), rng.integers(12, 15, 2200))
    table = pd.DataFrame({"group": group, "y": rng.normal(size=len(group)), "kind": np.arange(len(group)) % 3})
    table["side"] = np.where((table.index % 2 == 0) | (group % 5 == 0), "left", "right")
    params = {"mu": mle.Param(-9, 9, prior=norm.logpdf), "sd": (0.1, 9), "weights": mle.Simplex(3)}
    model = mle.Model(compute_mixed_loglik, params).vary("mu", by="side")
    actual = mle.fit(model, table, by="group")
    assert np.median(actual.table.n_starts) < 8
    assert_same_estimates(actual, fit_without_short_search(monkeypatch, model, table, by="group", starts=4))


def test_multimodal_groups_get_their_highest_maxima():
    y = np.random.default_rng(2).standard_cauchy((4000, 12)).clip(-25, 25)
    fit = fit_arrays(CAUCHY, y)
    assert (fit.loglik[::4] >= find_cauchy_maxima(y[::4]) - 1e-6).all()


def test_groups_unlike_the_pilot_get_the_full_search():
    y = np.random.default_rng(3).normal(0, 0.3, (20_000, 12))
    hard_ids = np.arange(7, 20_000, 2500)
    y[hard_ids] += np.r_[np.full(7, -22), np.full(5, 0)]
    fit = fit_arrays(CAUCHY, y)
    assert fit.params["location"][hard_ids] == approx(-22, abs=1)
    assert fit.table.n_starts.median() == 3
    assert (fit.optima.groupby(level=0).size()[hard_ids] == 2).all()


def test_symmetric_maxima_rule_out_a_short_search():
    model = mle.Model(lambda p, d: -((d["y"] - p["root"] ** 2) ** 2), {"root": (-5, 5)})
    fit = fit_arrays(model, Y)
    assert fit.arrays.pilot.required_hit_count is None
    assert not fit.table.identified.any()


def test_miss_in_the_audit_raises_the_hit_count(monkeypatch):
    """Without a range or an estimate of the risk, three starts often miss the higher of two maxima."""
    monkeypatch.setattr(large_job, "AUDIT_FRACTION", 0.3)
    wide_range = short_search.FeatureRange(-np.inf, np.inf)
    monkeypatch.setattr(
        large_job,
        "plan_short_search",
        lambda _, __, criteria, ___: short_search.ShortSearch(short_search.Method.BFGS, criteria, 3, wide_range),
    )
    report = fit_arrays(CAUCHY, Y / 10 + np.r_[np.full(7, 10), np.full(5, -10)]).arrays.pilot
    assert report.audit_miss_count > 0
    assert report.required_hit_count is None or report.required_hit_count > pilot.MIN_HIT_COUNT


def test_single_precision_is_rejected_if_it_loses_the_maxima(monkeypatch):
    monkeypatch.setattr(large_job, "MIN_SINGLE_PRECISION_SECONDS", 0)
    monkeypatch.setattr(large_job, "MAX_VARIABLE_COUNT", 0)
    model = mle.Model(lambda p, d: -jnp.log1p(((d["y"] - p["shift"]) - d["base"]) ** 2), {"shift": (-9, 9)})
    for base, is_expected in ((0.0, True), (1e9, False)):
        fit = mle.fit(model, {"y": Y / 10 + base, "base": base}, batch_ndim=1)
        assert fit.arrays.pilot.is_single_precision == is_expected
        assert fit.loglik[:50] == approx(find_cauchy_maxima(Y[:50] / 10), abs=2e-3)


@pytest.mark.parametrize("starts", ["auto", 1, 3])
def test_failed_groups_are_reported_in_every_chunk(monkeypatch, starts):
    monkeypatch.setattr(chunked_problem, "MAX_CHUNK_SIZE", 12 * 512)
    y, is_failed = Y.copy(), np.zeros(GROUP_COUNT, bool)
    is_failed[500:1100] = is_failed[::97] = True  # a whole chunk, and some of each other
    y[is_failed, 3] = np.nan
    with pytest.warns(UserWarning, match=f"{is_failed.sum()} of 3,000"):
        fit = fit_arrays(NORMAL, y, starts=starts)
    assert ((fit.status == "failed") == is_failed).all()
    assert fit.params["mu"] == approx(y.mean(1), abs=1e-6, nan_ok=True)
    assert fit.failures.index.tolist() == np.flatnonzero(is_failed).tolist()
    assert "2910" in fit.failures[2910]


def test_job_with_no_valid_group_raises():
    with pytest.raises(mle.DataError, match="No group can be fitted"):
        fit_arrays(NORMAL, Y * np.nan)


def test_groups_without_a_usable_warm_start_get_the_full_search():
    starts = pd.DataFrame({"mu": 2.0, "sd": 3.0}, pd.RangeIndex(GROUP_COUNT, name="axis0")).drop(index=[5, 700])
    starts.loc[9, "sd"] = -1
    fit = fit_arrays(NORMAL, Y, starts=starts)
    assert fit.params["mu"] == approx(Y.mean(1), abs=1e-6)
    assert np.flatnonzero(fit.table.n_starts > 1).tolist() == [5, 9, 700]


@pytest.mark.parametrize("starts", ["auto", 1])
def test_executor_and_checkpoint_give_identical_results(monkeypatch, tmp_path, starts):
    monkeypatch.setattr(chunked_problem, "MAX_CHUNK_SIZE", 12 * 2048)
    expected = fit_arrays(STARTED_NORMAL, Y, starts=starts).table
    with ThreadPoolExecutor(2) as executor:
        actual = fit_arrays(STARTED_NORMAL, Y, starts=starts, executor=executor, checkpoint=tmp_path)
    pd.testing.assert_frame_equal(actual.table, expected, check_exact=True)
    monkeypatch.setattr(short_search, "ResidentShard", None)  # so that running a short search would raise
    pd.testing.assert_frame_equal(fit_arrays(STARTED_NORMAL, Y, starts=starts, checkpoint=tmp_path).table, expected)
    with pytest.raises(mle.DataError, match="other data"):
        fit_arrays(STARTED_NORMAL, np.vstack([Y[:-1], Y[:1]]), starts=starts, checkpoint=tmp_path)


@pytest.mark.slow
def test_xla_back_end_has_a_short_search():
    fit = fit_arrays(CAUCHY, Y / 10, backend="xla")
    assert (fit.backend, fit.table.n_starts.median()) == ("xla", 3)
    assert fit.loglik == approx(fit_arrays(CAUCHY, Y / 10).loglik, abs=1e-8)


def test_rare_groups_in_the_pilot_do_not_widen_its_range():
    features = np.random.default_rng(0).uniform(size=(1000, 2))
    features[:3, 0], features[:500, 1] = 7, np.nan
    limits = pilot._find_feature_range(features)
    assert limits.contains(np.array([[1.1, np.nan], [7, 0.5], [0.5, -1]])).tolist() == [True, False, False]


def test_parameter_in_tiny_units_gets_a_short_search():
    fit = fit_arrays(STARTED_NORMAL, 1e-9 * Y)
    assert fit.params["sd"] == approx(1e-9 * Y.std(1), rel=1e-6, abs=0)
    assert fit.table.n_starts.median() < 12


def test_small_job_from_one_start_matches_the_full_search(monkeypatch):
    y = Y[:40].copy()
    y[3, 0], y[[7, 30]] = np.nan, 2.0  # a failure and two singularities
    with pytest.warns(UserWarning, match="3 of 40"):
        actual = fit_arrays(NORMAL, y, starts=1)
    monkeypatch.setattr(large_job, "MIN_ONE_START_GROUPS", np.inf)
    with pytest.warns(UserWarning, match="3 of 40"):
        expected = fit_arrays(NORMAL, y, starts=1)
    assert_same_estimates(actual, expected)
    assert actual.failures.equals(expected.failures)
