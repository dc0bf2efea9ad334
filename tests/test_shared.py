"""Simultaneous fits, against dense joint fits and closed forms."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import NORMAL, POSITIVE, REAL, make_ragged_table
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy.special import gammaln
from jax.scipy.stats import norm
from scipy import optimize, stats

import jaxmle as mle

TIME, NOISE_SD = np.linspace(0, 4, 15), 0.1


def predict_decay(p, d):
    return p["amplitude"] * jnp.exp(-p["rate"] * d["time"]) + p["baseline"]


DECAY = mle.Model(
    lambda p, d: norm.logpdf(d["y"], predict_decay(p, d), NOISE_SD),
    {"rate": POSITIVE, "amplitude": REAL, "baseline": REAL},
    simulate=lambda key, p, d: {"y": predict_decay(p, d) + NOISE_SD * jax.random.normal(key, d["time"].shape)},
)
WAVE = mle.Model(
    lambda p, d: norm.logpdf(d["y"], p["amplitude"] * jnp.sin(p["frequency"] * d["time"] + p["phase"]), 1),
    {"frequency": (0.1, 20), "amplitude": (0, 10), "phase": (-7, 7)},
)


def simulate_decays(group_count, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.normal(rng.uniform(2, 5, (group_count, 1)) * np.exp(-0.7 * TIME) + 0.3, NOISE_SD)
    return pd.DataFrame(
        {"curve": np.repeat(np.arange(group_count), len(TIME)), "time": np.tile(TIME, group_count), "y": y.ravel()}
    )


def simulate_waves(amplitudes, row_count, seed=0):
    rng = np.random.default_rng(seed)
    time = rng.uniform(0, 6, (len(amplitudes), row_count))
    phases = rng.uniform(-3, 3, (len(amplitudes), 1))
    return {"time": time, "y": rng.normal(np.asarray(amplitudes)[:, None] * np.sin(13.1 * time + phases))}


def fit_decays_densely(table, shared):
    """Return the log-likelihood, and the estimates and their covariance for every group and parameter."""
    group_count, y = table.curve.nunique(), table.y.to_numpy().reshape(-1, len(TIME))
    sizes = [1 if name in shared else group_count for name in DECAY.params]
    indices = np.column_stack([np.arange(group_count) % size + sum(sizes[:k]) for k, size in enumerate(sizes)])

    def compute_residuals(x):
        rate, amplitude, baseline = x[indices].T[:, :, None]
        return ((y - amplitude * np.exp(-rate * TIME) - baseline) / NOISE_SD).ravel()

    def compute_gradient(x):
        return np.array([np.sum(compute_residuals(x + 1e-30j * axis) ** 2).imag / 2e-30 for axis in np.eye(len(x))])

    x = optimize.least_squares(compute_residuals, np.repeat([0.7, 3, 0.3], sizes), xtol=1e-14, ftol=1e-14).x
    hessian = np.array([compute_gradient(x + step) - compute_gradient(x - step) for step in 1e-5 * np.eye(len(x))])
    covariance = np.linalg.inv(hessian / 2e-5)[np.ix_(indices.ravel(), indices.ravel())]
    return np.sum(stats.norm.logpdf(compute_residuals(x)) - np.log(NOISE_SD)), x[indices], covariance


@pytest.fixture(scope="module")
def decay_fit():
    return mle.fit(DECAY, simulate_decays(5), by="curve", shared=["rate"])


@pytest.mark.slow
@settings(max_examples=6)
@given(st.integers(1, 5), st.sets(st.sampled_from(list(DECAY.params)), min_size=1), st.integers(0, 999))
def test_estimates_and_covariance_match_a_dense_joint_fit(group_count, shared, seed):
    table = simulate_decays(group_count, seed)
    loglik, estimates, covariance = fit_decays_densely(table, shared)
    fit = mle.fit(DECAY, table, by="curve", shared=shared)
    assert fit.loglik.sum() == pytest.approx(loglik, abs=1e-7)
    np.testing.assert_allclose(fit.table[list(DECAY.params)], estimates, atol=1e-5)
    np.testing.assert_allclose(mle.covariance(fit, joint=True), covariance, rtol=1e-3, atol=1e-8)
    np.testing.assert_allclose(np.column_stack([*fit.se.values()]).ravel() ** 2, np.diag(covariance), rtol=1e-3)


def test_totals_count_a_shared_parameter_once(decay_fit):
    totals, deviance = decay_fit.table[["n_params", "aic", "bic"]].sum(), -2 * decay_fit.loglik.sum()
    np.testing.assert_allclose(totals, [11, deviance + 22, deviance + 10 * np.log(15) + np.log(75)])
    assert decay_fit.shared.loc["rate"].tolist() == [decay_fit.params["rate"][0], decay_fit.se["rate"][0], False]
    assert f"{decay_fit.params['rate'][0]:.7g}" in repr(decay_fit) and "Shared by" in decay_fit._repr_html_()


def test_profile_intervals_allow_for_the_shared_parameter(decay_fit):
    intervals, table = mle.confint(decay_fit).set_index(["param", "curve"]), decay_fit.data
    for rate in intervals.loc[("rate", 0), ["lower", "upper"]]:
        loglik = mle.fit(DECAY.fix(rate=rate), table, by="curve", shared="rate").loglik.sum()
        assert 2 * (decay_fit.loglik.sum() - loglik) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-5)
    curve = mle.profile(decay_fit, "rate", points=5, level=0.95).groupby("rate")
    np.testing.assert_allclose(curve["drop"].first(), decay_fit.loglik.sum() - curve.loglik.sum(), atol=1e-9)
    np.testing.assert_allclose(list(curve.groups)[::4], intervals.loc[("rate", 0), ["lower", "upper"]].tolist())
    wald = mle.confint(decay_fit, method="wald").set_index(["param", "curve"])
    np.testing.assert_allclose(intervals.upper - intervals.lower, wald.upper - wald.lower, rtol=2e-3)


@pytest.mark.slow
def test_profile_of_one_shared_parameter_optimizes_the_others():
    table = simulate_decays(3)
    fit = mle.fit(DECAY, table, by="curve", shared=["rate", "baseline"])
    upper = mle.confint(fit).query("param == 'baseline'").upper.iloc[0]
    loglik = mle.fit(DECAY.fix(baseline=upper), table, by="curve", shared="rate").loglik.sum()
    assert 2 * (fit.loglik.sum() - loglik) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-5)


def test_functions_of_the_estimates_use_the_joint_fit(decay_fit, tmp_path):
    table, blocks = decay_fit.data, fit_decays_densely(decay_fit.data, ["rate"])[2].reshape(5, 3, 5, 3)
    derived = mle.derive(decay_fit, lambda p: p["rate"] + p["amplitude"])
    np.testing.assert_allclose(derived.se**2, np.einsum("gigj->g", blocks[:, :2, :, :2]), rtol=1e-4)
    np.testing.assert_allclose(mle.evaluate(DECAY, decay_fit.params, table, "curve"), decay_fit.loglik)
    np.testing.assert_allclose(mle.score(decay_fit, table).loglik, decay_fit.loglik)
    assert np.std(mle.simulate(decay_fit).y - table.y) == pytest.approx(2**0.5 * NOISE_SD, rel=0.3)
    mle.save(decay_fit, tmp_path / "fit.mle")
    loaded = mle.load(tmp_path / "fit.mle")
    assert repr(loaded) == repr(decay_fit) and loaded.table.equals(decay_fit.table)
    assert mle.covariance(loaded, joint=True).equals(mle.covariance(decay_fit, joint=True))


def test_likelihood_ratio_tests_are_pooled(decay_fit):
    models = {"separate": DECAY, "fixed": DECAY.fix(rate=0.7), "no_baseline": DECAY.fix(baseline=0)}
    fits = {name: mle.fit(model, decay_fit.data, by="curve") for name, model in models.items()}
    comparison = mle.compare(fits | {"shared": decay_fit})
    assert comparison.totals.n_params.tolist() == [15, 10, 10, 11] and "shared" in repr(comparison)
    for small, big, df in [("shared", "separate", 4), ("fixed", "shared", 1)]:
        statistic = 2 * (comparison.totals.loglik[big] - comparison.totals.loglik[small])
        actual = comparison.lr_test(small, big).loc[0, ["statistic", "df", "p_value"]]
        assert actual.tolist() == pytest.approx([statistic, df, stats.chi2.sf(statistic, df)])
    with pytest.raises(mle.ModelError, match="not nested"):
        comparison.lr_test("no_baseline", "shared", at={"baseline": 0})


@pytest.mark.parametrize(
    "call",
    [
        lambda fit: mle.bootstrap(fit),
        lambda fit: mle.profile(fit, "amplitude"),
        lambda fit: mle.confint(fit, method="sandwich"),
        lambda fit: mle.recover(fit),
        lambda fit: mle.compare({"a": fit, "b": fit}).bms(),
        lambda fit: mle.compare({"a": DECAY, "b": DECAY}, fit.data, "curve", shared="rate"),
        lambda fit: mle.cross_validate(DECAY, fit.data, by="curve", shared="rate"),
        lambda fit: mle.fit(DECAY, fit.data, shared="rate"),
        lambda fit: mle.fit(DECAY, fit.data, by="curve", shared="rate", optimizer=optax.adam(0.1), batch_size=5),
    ],
)
def test_functions_that_need_separate_fits_reject_shared_parameters(decay_fit, call):
    with pytest.raises(mle.ModelError, match="shared"):
        call(decay_fit)


@pytest.mark.parametrize("starts", [1, {"rate": 1.0}, [2, {"rate": [1, 2], "amplitude": 1}]])
def test_supplied_starts_reach_the_same_estimate(decay_fit, starts):
    fit = mle.fit(DECAY, decay_fit.data, by="curve", shared="rate", starts=starts)
    np.testing.assert_allclose(fit.table[list(DECAY.params)], decay_fit.table[list(DECAY.params)], rtol=1e-7)


def test_unknown_name_gets_a_suggestion(decay_fit):
    with pytest.raises(mle.ModelError, match=r"no parameter 'rat'.*'rate'"):
        mle.fit(DECAY, decay_fit.data, by="curve", shared=["rat"])


def test_failed_group_is_left_out():
    table = simulate_decays(6)
    expected = mle.fit(DECAY, table[table.curve > 0], by="curve", shared="rate").table
    table.loc[3, "y"] = np.nan
    with pytest.warns(UserWarning, match="1 of 6 curves"):
        fit = mle.fit(DECAY, table, by="curve", shared="rate")
    assert fit.status[0] == "failed" and np.isnan(fit.params["rate"][0]) and fit.shared.estimate["rate"] > 0
    columns = ["rate", "amplitude_se", "n_params", "bic"]
    np.testing.assert_allclose(fit.table.loc[1:, columns], expected[columns], rtol=1e-7)


@pytest.mark.slow
def test_checkpoint_and_executor_give_the_same_result(decay_fit, tmp_path):
    with ThreadPoolExecutor(2) as executor:
        for options in ({"executor": executor, "checkpoint": tmp_path}, {"checkpoint": tmp_path}):
            assert mle.fit(DECAY, decay_fit.data, by="curve", shared="rate", **options).table.equals(decay_fit.table)
    with pytest.raises(ValueError, match="checkpoint"):
        mle.fit(DECAY, decay_fit.data, by="curve", shared="baseline", checkpoint=tmp_path)


@pytest.mark.slow
def test_pooled_variance_includes_a_group_of_one_row():
    table = pd.concat([make_ragged_table(), pd.DataFrame({"subject": ["gus"], "y": [3.0]})], ignore_index=True)
    fit, groups = mle.fit(NORMAL, table, by="subject", shared="sd"), table.groupby("subject").y
    sd = np.sqrt(np.mean((table.y - groups.transform("mean")) ** 2))
    np.testing.assert_allclose(
        fit.shared.loc["sd", ["estimate", "se"]].astype(float), [sd, sd / (2 * len(table)) ** 0.5]
    )
    np.testing.assert_allclose(fit.se["mu"], sd / np.sqrt(groups.size()))


@pytest.mark.slow
@pytest.mark.parametrize("is_joint", [False, True])
def test_prior_of_a_shared_parameter_counts_once(is_joint):
    def compute_log_prior(mean):
        return norm.logpdf(mean, 0, 0.5)

    model = mle.Model(
        lambda p, d: norm.logpdf(d["y"], p["mean"] + p["offset"], 1),
        {
            "mean": mle.Param(*REAL, prior=None if is_joint else compute_log_prior),
            "offset": mle.Param(*REAL, prior=norm.logpdf),
        },
        log_prior=(lambda p: compute_log_prior(p["mean"])) if is_joint else None,
    )
    y = np.random.default_rng(0).normal(2, 1, (6, 4))
    fit, precision = mle.fit(model, {"y": y}, batch_ndim=1, shared="mean"), 6 / 1.25 + 4
    mean = y.mean(1).sum() / 1.25 / precision
    np.testing.assert_allclose([fit.params["mean"][0], fit.se["mean"][0]], [mean, precision**-0.5])
    log_prior = stats.norm.logpdf(mean, 0, 0.5) + stats.norm.logpdf(fit.params["offset"]).sum()
    assert fit.table.logpost.sum() == pytest.approx(fit.loglik.sum() + log_prior)
    pd.testing.assert_frame_equal(mle.confint(fit), mle.confint(fit, method="wald"), rtol=1e-3)


@pytest.mark.slow
def test_bounds_from_the_data_are_intersected():
    model = mle.Model(
        lambda p, d: jnp.log(p["rate"]) - p["rate"] * (d["y"] - p["onset"]),
        {"onset": (0, lambda d: d["y"].min()), "rate": POSITIVE},
    )
    y = 1 + np.random.default_rng(0).exponential(size=(4, 9))
    fit = mle.fit(model, {"y": y}, batch_ndim=1, shared="onset")
    assert (fit.params["onset"] == y.min()).all() and (fit.table.at_bound == "onset").all()
    np.testing.assert_allclose(fit.se["rate"], 1 / (y.mean(1) - y.min()) / 3)
    assert np.isnan(fit.se["onset"]).all() and mle.confint(fit).query("param == 'onset'").upper_at_bound.all()


@pytest.mark.slow
def test_flat_shared_direction_is_unidentified_with_the_parameters_that_absorb_it():
    model = mle.Model(
        lambda p, d: norm.logpdf(d["y"], p["gain"] * p["mu"], p["sd"]), {"gain": (0.5, 2), "mu": REAL, "sd": POSITIVE}
    )
    y = np.random.default_rng(0).normal(3, 1, (4, 9))
    fit = mle.fit(model, {"y": y}, batch_ndim=1, shared="gain")
    assert (fit.unidentified == "gain,mu").all() and np.isnan([fit.se["gain"], fit.se["mu"]]).all()
    np.testing.assert_allclose(fit.se["sd"], y.std(1) / 18**0.5)


@pytest.mark.slow
def test_diverging_shared_parameter_gives_every_group_its_status():
    model = mle.Model(
        lambda p, d: -jnp.logaddexp(0, -d["sign"] * (p["intercept"] + p["slope"] * d["x"])),
        {"intercept": (-1, 1), "slope": REAL},
    )
    x = np.random.default_rng(0).normal(size=(3, 8))
    with pytest.warns(UserWarning, match=r"shared parameters \(slope\) have status 'unbounded'"):
        fit = mle.fit(model, {"x": x, "sign": np.sign(x)}, batch_ndim=1, shared="slope")
    assert (fit.status == "unbounded").all() and np.isnan(fit.se["slope"]).all()


@pytest.mark.slow
def test_group_with_an_unbounded_likelihood_is_left_out_of_the_shared_estimate():
    model = mle.Model(
        lambda p, d: norm.logpdf(d["y"], p["mu"] + p["slope"] * d["x"], p["sd"]), {**NORMAL.params, "slope": REAL}
    )
    x, y = np.random.default_rng(0).normal(size=(2, 19))
    table = pd.DataFrame({"site": np.arange(19) // 9, "x": x, "y": y})
    with pytest.warns(UserWarning, match="leaves out 1 of the groups"):
        fit = mle.fit(model, table, by="site", shared="slope")
    pd.testing.assert_frame_equal(fit.shared, mle.fit(model, table[:18], by="site", shared="slope").shared)


@pytest.mark.slow
def test_shared_dispersion_does_not_diverge_into_rounding_error():
    def compute_loglik(p, d):
        k, y, total = p["k"], d["y"], p["k"] + p["mu"]
        return gammaln(y + k) - gammaln(k) - gammaln(y + 1) + k * jnp.log(k / total) + y * jnp.log(p["mu"] / total)

    y = np.random.default_rng(0).binomial(8, 0.5, (30, 10)).astype(float)
    with pytest.warns(UserWarning, match="unbounded"):
        fit = mle.fit(mle.Model(compute_loglik, {"mu": POSITIVE, "k": POSITIVE}), {"y": y}, batch_ndim=1, shared="k")
    assert fit.loglik.sum() == pytest.approx(stats.poisson.logpmf(y, y.mean(1, keepdims=True)).sum(), abs=0.01)


def compute_wave_profile(data, frequencies):
    """Return the joint log-likelihood at each of `frequencies`, by linear least squares in each group."""
    angles = frequencies[:, None, None] * data["time"]
    basis = np.linalg.qr(np.stack([np.sin(angles), np.cos(angles)], axis=-1)).Q
    explained = np.sum(np.vecmat(data["y"], basis) ** 2, axis=(1, 2))
    return stats.norm.logpdf(data["y"]).sum() + explained / 2


@pytest.mark.parametrize("seed", range(2))
def test_global_maximum_is_found_where_no_group_reveals_it(seed):
    data = simulate_waves(np.full(40, 0.6), 15, seed)
    fit = mle.fit(WAVE, data, batch_ndim=1, shared="frequency")
    assert fit.loglik.sum() >= compute_wave_profile(data, np.linspace(0.5, 20, 400)).max() - 1e-6


@pytest.mark.slow
def test_few_informative_groups_among_many_are_found():
    data = simulate_waves(np.where(np.arange(2500) % 900 == 7, 9, 0), 15)
    fit = mle.fit(WAVE, data, batch_ndim=1, shared="frequency")
    assert fit.shared.estimate["frequency"] == pytest.approx(13.1, abs=0.1)
    assert fit.loglik.sum() == pytest.approx(compute_wave_profile(data, fit.params["frequency"][:1])[0], abs=1e-3)


@pytest.mark.slow
def test_large_batch_matches_variable_projection():
    y = simulate_decays(2400).y.to_numpy().reshape(40, 60, -1)

    def compute_squared_error(rate):
        return np.linalg.lstsq(np.column_stack([np.exp(-rate * TIME), TIME**0]), y.reshape(2400, -1).T)[1].sum()

    fit = mle.fit(DECAY, {"y": y, "time": TIME[None, None]}, batch_ndim=2, shared="rate")
    assert fit.params["rate"].shape == (40, 60) and fit.arrays.pilot
    np.testing.assert_allclose(fit.params["rate"], optimize.minimize_scalar(compute_squared_error, (0.6, 0.8)).x, 1e-7)


@pytest.mark.slow
def test_weights_equal_repeated_rows():
    table = make_ragged_table().assign(count=np.resize([1, 3, 0, 2], 47))
    weighted = mle.fit(NORMAL, table, by="subject", shared="mu", weights="count")
    repeated = mle.fit(NORMAL, table.loc[table.index.repeat(table["count"])], by="subject", shared="mu")
    columns = ["mu", "sd", "mu_se", "sd_se", "loglik", "bic"]
    np.testing.assert_allclose(weighted.table[columns], repeated.table[columns], rtol=1e-6)
    pd.testing.assert_frame_equal(mle.confint(weighted), mle.confint(repeated), rtol=1e-4)


@pytest.mark.slow
def test_shared_coefficients_give_the_fixed_effects_regression():
    rng, model = np.random.default_rng(0), mle.Model(NORMAL.loglik, NORMAL.params, predict=lambda p, d: p["mu"])
    table = make_ragged_table().assign(x=rng.normal(size=47), arm=rng.choice(["a", "b"], 47))
    table.loc[table.subject == "bo", "arm"] = "a"
    fit = mle.fit(model.regress(mu="x + arm"), table, by="subject", shared=["mu[x]", "mu[arm[T.b]]", "sd"])
    design = np.column_stack([table.x, table.arm == "b", pd.get_dummies(table.subject)]).astype(float)
    coefficients, (squared_error,), *_ = np.linalg.lstsq(design, table.y)
    covariance = squared_error / len(table) * np.linalg.inv(design.T @ design)
    np.testing.assert_allclose(fit.shared.estimate[:2], coefficients[:2])
    np.testing.assert_allclose(fit.se["mu[Intercept]"], np.sqrt(np.diag(covariance))[2:])
    expected = np.column_stack([design @ coefficients, np.sqrt(np.vecdot(design @ covariance, design))])
    np.testing.assert_allclose(mle.predict(fit, interval="confidence")[["prediction", "se"]], expected, rtol=1e-5)
    null = mle.fit(model, table, by="subject", shared="sd")
    assert mle.compare({"null": null, "full": fit}).lr_test("null", "full").df.item() == 2
    smaller = mle.fit(model.regress(mu="x"), table, by="subject", shared=["mu[x]", "sd"])
    assert mle.compare({"null": smaller, "full": fit}).lr_test("null", "full").df.item() == 1


@pytest.mark.slow
def test_shared_coefficient_of_a_predictor_that_is_constant_in_each_group():
    table = make_ragged_table().assign(dose=lambda table: table.subject.str.len() * 1.5)
    fit = mle.fit(NORMAL.regress(mu="dose"), table, by="subject", shared=["mu", "sd"])
    np.testing.assert_allclose(fit.shared.estimate[:2], np.polyfit(table.dose, table.y, 1)[::-1])


@pytest.mark.slow
def test_large_job_keeps_own_maxima_that_its_one_start_misses(tmp_path):
    model = mle.Model(
        lambda p, d: norm.logpdf(d["y"], 4 * jnp.exp(-0.5 * ((d["x"] - p["center"]) / p["width"]) ** 2)),
        {"center": (0, 40), "width": (0.5, 10)},
    )
    rng, x = np.random.default_rng(0), np.arange(40.0)
    y = rng.normal(4 * np.exp(-0.5 * ((x - rng.uniform(5, 35, (2010, 1))) / 2) ** 2))
    y[3, 0] = np.nan
    with pytest.warns(UserWarning, match="1 of 2,010"):
        fit = mle.fit(model, {"x": x[None], "y": y}, batch_ndim=1, shared="width", starts=1)
    assert list(fit.failures.index) == [3] and fit.shared.estimate["width"] == pytest.approx(2, abs=0.03)
    curves = 4 * np.exp(-0.5 * ((x - np.linspace(0, 40, 81)[:, None]) / fit.params["width"][0]) ** 2)
    expected = stats.norm.logpdf(y[:, None], curves).sum(2).max(1)
    assert np.mean(fit.loglik < expected - 1e-6) < 0.01
    mle.save(fit, tmp_path / "fit.mle")
    assert mle.load(tmp_path / "fit.mle").optima.equals(fit.optima)
