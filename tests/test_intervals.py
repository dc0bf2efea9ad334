"""Profile, Wald and sandwich intervals, profile curves, covariances and derived quantities."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import NORMAL, POSITIVE, REAL
from jax.scipy.stats import cauchy, laplace, norm
from pytest import approx
from scipy.optimize import brentq

import jaxmle as mle

Z = 1.959963984540054
CRITICAL_DROP = Z**2 / 2
Y = np.random.default_rng(0).normal(3, 2, 20)
BERNOULLI = mle.Model(lambda p, d: d["y"] * jnp.log(p["w"]) + (1 - d["y"]) * jnp.log(1 - p["w"]), {"w": (0, 1)})
LINEAR_MODEL = mle.Model(lambda p, d: norm.logpdf(d["y"], p["a"] + p["b"] * d["x"]), {"a": REAL, "b": REAL})


def get_endpoints(intervals):
    return intervals[["lower", "upper"]].to_numpy()


def compute_normal_intervals(y):
    n, mean, sd = len(y), y.mean(), y.std()
    half_width = sd * np.sqrt(np.expm1(2 * CRITICAL_DROP / n))
    ratios = [
        brentq(lambda r: n * (np.log(r) + 0.5 / r**2 - 0.5) - CRITICAL_DROP, *bracket)
        for bracket in ((0.01, 1), (1, 100))
    ]
    return np.array([[mean - half_width, mean + half_width], sd * np.array(ratios)])


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_profile_intervals_are_scale_equivariant(scale):
    intervals = mle.confint(mle.fit(NORMAL, {"y": Y * scale}))
    assert get_endpoints(intervals) / scale == approx(compute_normal_intervals(Y), rel=1e-4)
    assert list(intervals) == ["param", "estimate", "lower", "upper", "lower_at_bound", "upper_at_bound"]


def test_profile_intervals_are_exact_for_every_group_and_have_nominal_coverage():
    y = np.random.default_rng(1).normal(3, 2, (2000, 50))
    intervals = mle.confint(mle.fit(NORMAL, {"y": y.ravel(), "id": np.arange(y.size) // 50}, by="id"))
    assert get_endpoints(intervals).reshape(-1, 2, 2) == approx(
        np.array([compute_normal_intervals(row) for row in y]), abs=5e-4
    )
    true_values = intervals.param.map({"mu": 3, "sd": 2})
    assert (
        ((intervals.lower <= true_values) & (true_values <= intervals.upper))
        .groupby(intervals.param)
        .mean()
        .between(0.93, 0.97)
        .all()
    )


@pytest.mark.slow
def test_interval_is_clipped_at_a_bound_and_nan_for_failed_group():
    data = pd.DataFrame({"who": list("aaaabbbbcccc"), "y": [0] * 4 + [0, 1, 1, 1] + [np.nan] * 4})
    with pytest.warns(UserWarning, match="failed"):
        fit = mle.fit(BERNOULLI, data, by="who")
    intervals = mle.confint(fit).set_index("who")
    assert get_endpoints(intervals)[0] == approx([0, 1 - np.exp(-CRITICAL_DROP / 4)], abs=1e-5)
    assert intervals.lower_at_bound.tolist() == [True, False, False]
    assert not intervals.upper_at_bound.any()
    assert np.isnan(get_endpoints(intervals)[2]).all()
    wald = mle.confint(fit, method="wald").set_index("who")
    assert get_endpoints(wald)[1] == approx([0.75 - Z * np.sqrt(0.75 * 0.25 / 4), 1])
    assert wald.upper_at_bound.tolist() == [False, True, False]


@pytest.mark.slow
def test_intervals_match_wald_if_ill_conditioned_and_are_infinite_if_unidentified():
    x = 1e4 + np.arange(20.0)
    fit = mle.fit(LINEAR_MODEL, {"x": x, "y": Y})
    expected = np.linalg.inv(np.array([[20, x.sum()], [x.sum(), x @ x]]))
    assert mle.covariance(fit).to_numpy() == approx(expected, rel=1e-6)
    assert get_endpoints(mle.confint(fit)) == approx(get_endpoints(mle.confint(fit, method="wald")), rel=1e-4)

    fit = mle.fit(LINEAR_MODEL, {"x": np.ones(20), "y": Y})
    assert "a, b fit as well. They trade off" in repr(fit)
    assert mle.covariance(fit).isna().all(axis=None)
    assert (get_endpoints(mle.confint(fit)) == [-np.inf, np.inf]).all()


@pytest.mark.slow
def test_complete_separation_gives_one_finite_endpoint():
    model = mle.Model(lambda p, d: jax.nn.log_sigmoid(p["b"] * d["x"]), {"b": REAL})
    with pytest.warns(UserWarning, match="unbounded"):
        fit = mle.fit(model, {"x": [1.0] * 4})
    assert get_endpoints(mle.confint(fit))[0] == approx([-np.log(np.expm1(CRITICAL_DROP / 4)), np.inf], rel=1e-4)


@pytest.mark.slow
def test_interval_ends_at_the_boundary_of_the_support():
    model = mle.Model(lambda p, d: jnp.where(d["y"] <= p["top"], -jnp.log(p["top"]), -jnp.inf), {"top": (0, 100)})
    fit = mle.fit(model, {"y": [1.0, 2.0, 5.0]})
    assert get_endpoints(mle.confint(fit))[0] == approx([5, 5 * np.exp(CRITICAL_DROP / 3)], rel=1e-4)


@pytest.mark.slow
def test_interval_spans_local_maxima_within_the_level_and_recenters_on_a_higher_maximum():
    model = mle.Model(lambda p, d: cauchy.logpdf(d["y"], p["x"]), {"x": (-50, 50)})
    lower, upper = get_endpoints(mle.confint(mle.fit(model, {"y": [-20.0, 20.0, 1e6]})))[0]
    assert lower < -20 and upper > 20

    data = {"y": [-3.0, 3.0, 3.0]}
    suboptimal_fit = mle.fit(model, data, starts={"x": [-2.65]})
    assert suboptimal_fit.params["x"] < 0
    with pytest.warns(UserWarning, match="higher maximum"):
        intervals = mle.confint(suboptimal_fit)
    pd.testing.assert_frame_equal(intervals, mle.confint(mle.fit(model, data)), atol=1e-4)


@pytest.mark.slow
def test_standard_error_is_nan_only_for_the_nonsmooth_parameter():
    model = mle.Model(lambda p, d: laplace.logpdf(d["y"], p["mu"], p["b"]), {"mu": REAL, "b": POSITIVE})
    fit = mle.fit(model, {"y": Y[:19]})
    assert (fit.status, fit.params["mu"]) == ("converged", approx(np.median(Y[:19])))
    assert np.isnan(fit.se["mu"])
    assert fit.se["b"] == approx(fit.params["b"] / np.sqrt(19), rel=1e-4)


def test_profile_curve_matches_closed_form():
    fit = mle.fit(NORMAL, {"y": Y})
    curve = mle.profile(fit, "mu")
    assert list(curve) == ["mu", "sd", "loglik", "drop"]
    assert curve.sd.to_numpy() == approx(np.sqrt(Y.var() + (curve.mu - Y.mean()) ** 2))
    assert curve["drop"].to_numpy() == approx(20 * np.log(curve.sd / Y.std()), abs=1e-8)
    assert (len(curve), curve.loglik.max()) == (41, approx(fit.loglik))
    assert mle.profile(fit, "sd", [3, -1, 1]).sd.tolist() == [1, 3]


@pytest.mark.slow
def test_sandwich_intervals_match_closed_form_with_and_without_clusters():
    data = pd.DataFrame({"y": Y, "school": list("abcde") * 4})
    fit, residual = mle.fit(NORMAL, data), data.y - Y.mean()
    for cluster, residual_sums in ((None, residual), ("school", residual.groupby(data.school).sum())):
        intervals = mle.confint(fit, method="sandwich", cluster=cluster)
        assert np.diff(get_endpoints(intervals)[0]) == approx(2 * Z * np.linalg.norm(residual_sums) / 20, rel=1e-7)


@pytest.mark.slow
def test_derived_quantities_have_delta_method_errors_for_each_group():
    fit = mle.fit(NORMAL, {"y": np.r_[Y, 2 * Y + 1], "id": np.repeat(["a", "b"], 20)}, by="id")
    assert np.diag(mle.covariance(fit).loc["b"]) == approx([fit.se["mu"][1] ** 2, fit.se["sd"][1] ** 2])
    derived = mle.derive(fit, lambda p: {"d": p["mu"] / p["sd"], "both": jnp.array([p["mu"], p["sd"]])})
    assert derived.quantity.tolist() == ["d", "both[0]", "both[1]"] * 2
    effect = derived[derived.quantity == "d"]
    assert effect.id.tolist() == ["a", "b"]
    assert effect.se.to_numpy() == approx(np.sqrt((1 + effect.estimate**2 / 2) / 20))


def test_derived_standard_error_is_nan_only_if_it_depends_on_a_parameter_at_a_bound():
    fit = mle.fit(mle.Model(NORMAL.loglik, {"mu": (5, 9), "sd": POSITIVE}), {"y": Y})
    derived = mle.derive(fit, lambda p: jnp.array([p["mu"] + p["sd"], 2 * p["sd"]]))
    assert derived.se.tolist() == approx([np.nan, 2 * fit.se["sd"]], nan_ok=True)


def compute_trend_loglik(p, d):
    return norm.logpdf(d["y"], p["a"] + p["b"] * d["t"], p["sd"])


def make_trend_table(offset, spacing):
    rng = np.random.default_rng(0)
    return pd.DataFrame({"t": offset + spacing * np.arange(30.0), "y": rng.normal(1 + np.arange(30) / 10, 0.3)})


def test_derived_standard_error_is_accurate_for_highly_correlated_estimates():
    model = mle.Model(compute_trend_loglik, {"a": REAL, "b": REAL, "sd": POSITIVE})
    table = pd.concat([make_trend_table(1.7e9, spacing).assign(id=spacing) for spacing in (1, 10, 1e3, 1e8)])
    fit = mle.fit(model, table, by="id")
    derived = mle.derive(fit, lambda p: p["a"] + p["b"] * (1.7e9 + 20))
    times = table.t.to_numpy().reshape(4, 30) - 1.7e9
    expected = fit.params["sd"] * np.sqrt((1 + (20 - times.mean(1)) ** 2 / times.var(1)) / 30)
    assert derived.se.to_numpy() == approx(expected, rel=1e-4)


def test_derived_standard_error_is_nan_if_it_cancels_and_the_data_is_not_loaded(tmp_path):
    model = mle.Model(compute_trend_loglik, {"a": REAL, "b": REAL, "sd": POSITIVE})
    fit = mle.fit(model, make_trend_table(1.7e9, 1))
    mle.save(fit, tmp_path / "fit.mle")
    for loaded in (mle.load(tmp_path / "fit.mle"), mle.load(tmp_path / "fit.mle", model)):
        with pytest.warns(UserWarning, match="lost to rounding error"):
            derived = mle.derive(loaded, lambda p: jnp.array([p["a"] + p["b"] * 1.7e9, p["b"]]))
        assert derived.se.tolist() == approx([np.nan, fit.se["b"]], nan_ok=True)


def test_derived_standard_errors_of_highly_correlated_estimates_with_a_simplex_and_an_active_bound(tmp_path):
    def compute_loglik(p, d):
        return compute_trend_loglik(p, d) + jnp.log(p["w"][d["k"]]) + norm.logpdf(-1.0, p["c"])

    model = mle.Model(compute_loglik, {"w": mle.Simplex(3), "a": REAL, "b": REAL, "c": POSITIVE, "sd": POSITIVE})
    fit = mle.fit(model, make_trend_table(1.7e9, 10).assign(k=np.arange(30) % 3))
    derived = mle.derive(fit, lambda p: p["a"] + p["b"] * (1.7e9 + 145) + p["w"][0])
    assert derived.se.item() == approx(np.sqrt((fit.params["sd"] ** 2 + 2 / 9) / 30), rel=1e-4)
    mle.save(fit, tmp_path / "fit.mle")
    assert mle.derive(mle.load(tmp_path / "fit.mle"), lambda p: p["w"].sum()).se.item() == 0


def test_data_modified_after_the_fit_is_rejected():
    data = pd.DataFrame({"y": Y})
    fit = mle.fit(NORMAL, data)
    data["y"] += 1
    with pytest.raises(mle.DataError, match="changed"):
        mle.confint(fit)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: mle.confint(fit, 95), "between 0 and 1"),
        (lambda fit: mle.confint(fit, method="minos"), "`method` must be"),
        (lambda fit: mle.confint(fit, cluster="y"), "only to"),
        (lambda fit: mle.confint(fit, starts=-1), "`starts` must be"),
        (lambda fit: mle.confint(fit.table), "result of `fit`"),
        (lambda fit: mle.profile(fit, "mew"), "no free parameter 'mew'"),
        (lambda fit: mle.profile(fit, "sd", [-1]), "within the bounds"),
        (lambda fit: mle.derive(fit, lambda p: np.exp(p["mu"])), "cannot differentiate"),
    ],
)
def test_invalid_argument_is_rejected(call, message):
    with pytest.raises(mle.ModelError, match=message):
        call(mle.fit(NORMAL, {"y": Y}))
