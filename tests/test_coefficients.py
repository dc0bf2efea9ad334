"""The coefficient table, and its rendering in the summary of a single fit."""

import numpy as np
from helpers import NORMAL, POSITIVE, REAL, Y, make_ragged_table
from jax.scipy.stats import norm
from pytest import approx
from scipy import stats

import jaxmle as mle

WALD_COLUMNS = ["z", "p_value", "lower", "upper"]


def test_each_group_has_wald_tests_except_for_its_scale():
    fit = mle.fit(NORMAL, make_ragged_table(), by="subject")
    actual = fit.coefficients
    assert list(actual) == ["subject", "param", "estimate", "se", *WALD_COLUMNS]
    assert actual[actual.param == "mu"].p_value.to_numpy() == approx(2 * stats.norm.sf(fit.params["mu"] / fit.se["mu"]))
    assert actual.loc[actual.param == "sd", ["z", "p_value"]].isna().all(axis=None)
    np.testing.assert_allclose(actual[["lower", "upper"]], mle.confint(fit, method="wald")[["lower", "upper"]])


def test_estimate_on_a_bound_has_no_test_and_fixed_parameter_no_row():
    fit = mle.fit(mle.Model(NORMAL.loglik, {"mu": (-1, 1), "sd": (2, 2)}), {"y": Y})
    assert fit.coefficients.param.tolist() == ["mu"] and fit.coefficients[WALD_COLUMNS].isna().all(axis=None)
    assert "p_value" not in str(fit) and "nan" not in str(fit)


def test_summary_resolves_a_narrow_interval_and_escapes_names():
    name = "<b>mu</b>"
    model = mle.Model(lambda p, d: norm.logpdf(d["y"], p[name], p["sd"]), {name: REAL, "sd": POSITIVE})
    html = mle.fit(model, {"y": Y + 1e6})._repr_html_()
    assert "<b>" not in html and "&lt;b&gt;mu" in html and "&lt;1e-16" in html
    assert f">{1e6 + Y.mean() + stats.norm.ppf(0.975) * Y.std() / 3:.2f}<" in html
