"""Convergence status and diagnostics of a fit: standard errors, identifiability, local maxima and the summary."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NORMAL, POSITIVE, REAL, Y, get_row_label, make_ragged_table
from jax.scipy.stats import norm
from pytest import approx
from scipy import optimize, stats

import jaxmle as mle

X = np.linspace(-2, 2, 9)

BERNOULLI_MODEL = mle.Model(lambda p, d: d["y"] * jnp.log(p["w"]) + (1 - d["y"]) * jnp.log(1 - p["w"]), {"w": (0, 1)})
LOGISTIC_MODEL = mle.Model(
    lambda p, d: jax.nn.log_sigmoid((2 * d["y"] - 1) * (p["a"] + p["b"] * d["x"])), {"a": REAL, "b": REAL}
)
ROSENBROCK_MODEL = mle.Model(
    lambda p, d: d["offset"] - 100 * (p["v"] - p["u"] ** 2) ** 2 - (1 - p["u"]) ** 2, {"u": REAL, "v": REAL}
)
CAUCHY_MODEL = mle.Model(lambda p, d: -jnp.log1p((d["y"] - p["x"]) ** 2), {"x": (-30, 30)})
BIMODAL_DATA = {"y": [-8.0, -8.0, 12.0, 12.0, 12.0]}


def test_normal_fit_matches_closed_form():
    fit = mle.fit(NORMAL, {"y": Y})
    assert fit.status == "converged"
    assert fit.params == approx({"mu": Y.mean(), "sd": Y.std()}, rel=1e-9)
    assert fit.se == approx({"mu": Y.std() / 3, "sd": Y.std() / 18**0.5}, rel=1e-7)
    assert fit.loglik == approx(stats.norm.logpdf(Y, Y.mean(), Y.std()).sum())
    assert fit.table.identified.item()
    assert np.ndim(fit.loglik) == np.ndim(fit.params["mu"]) == 0


def test_loglik_equals_evaluation_at_reported_estimate():
    fit = mle.fit(NORMAL, make_ragged_table(), by="subject")
    assert fit.loglik == approx(mle.evaluate(NORMAL, fit.params, make_ragged_table(), by="subject"), rel=1e-14)


def test_bernoulli_fit_matches_closed_form():
    fit = mle.fit(BERNOULLI_MODEL, {"y": [1, 0, 0, 1, 0]})
    assert [fit.params["w"], fit.se["w"]] == approx([0.4, np.sqrt(0.4 * 0.6 / 5)], rel=1e-8)


@pytest.mark.parametrize("bound", [0, 1])
def test_fit_converges_to_bound_where_loglik_is_nan(bound):
    fit = mle.fit(BERNOULLI_MODEL, {"y": [bound] * 5})
    assert fit.status == "converged"
    assert [fit.params["w"], fit.loglik] == approx([bound, 0], abs=1e-8)
    assert fit.table.at_bound.item() == "w"
    assert np.isnan(fit.se["w"])
    assert "! On a bound" in str(fit)


NARROW_SUPPORT_MODEL = mle.Model(lambda p, d: jnp.log(d["width"] ** 2 - (p["x"] - 0.83) ** 2), {"x": (0, 1)})


def test_fit_finds_narrow_feasible_region():
    assert mle.fit(NARROW_SUPPORT_MODEL, {"width": [0.005]}).params["x"] == approx(0.83, abs=1e-8)


def test_empty_feasible_region_raises():
    with pytest.raises(mle.ModelError, match=r"NaN or -inf at all .* starts.*'x'"):
        mle.fit(NARROW_SUPPORT_MODEL, {"width": [0.0]}, starts=16)


def test_flat_direction_is_converged_but_unidentified():
    model = mle.Model(
        lambda p, d: norm.logpdf(d["y"], p["a"] + p["b"], p["sd"]), {"a": (-9, 9), "b": (-9, 9), "sd": POSITIVE}
    )
    fit = mle.fit(model, {"y": Y})
    assert fit.status == "converged"
    assert fit.params["a"] + fit.params["b"] == approx(Y.mean())
    assert not fit.table.identified.item()
    assert np.isnan([fit.se["a"], fit.se["b"]]).all()
    assert fit.se["sd"] == approx(Y.std() / 18**0.5)
    assert len(fit.optima) == 1
    assert "Not identified" in str(fit)


def test_logistic_standard_errors_match_fisher_information():
    fit = mle.fit(LOGISTIC_MODEL, {"x": X, "y": [0, 0, 1, 0, 0, 1, 1, 0, 1]})
    probability, design = stats.logistic.cdf(fit.params["a"] + fit.params["b"] * X), np.vander(X, 2, increasing=True)
    information = design.T * probability * (1 - probability) @ design
    assert [fit.se["a"], fit.se["b"]] == approx(np.sqrt(np.diag(np.linalg.inv(information))), rel=1e-7)


@pytest.mark.parametrize(
    ("model", "data"),
    [(LOGISTIC_MODEL, {"x": X, "y": (X > 0.2).astype(int)}), (NORMAL, {"y": np.full(9, 2.5)})],
    ids=["separation", "zero variance"],
)
def test_status_is_unbounded_without_finite_maximum(model, data):
    with pytest.warns(UserWarning, match="no finite maximum"):
        fit = mle.fit(model, data)
    assert fit.status == "unbounded"
    assert not fit.table.identified.item()
    assert np.isnan(list(fit.se.values())).all()


def test_status_is_unbounded_at_a_singularity_at_zero_that_is_not_a_bound():
    def compute_weibull_loglik(p, d):
        z = (d["y"] - p["loc"]) / p["s"]
        return jnp.log(p["k"] / p["s"]) + (p["k"] - 1) * jnp.log(z) - z ** p["k"]

    y = np.random.default_rng(0).weibull(0.7, (6, 25))
    table = {"y": (y - y.min(1, keepdims=True)).ravel(), "id": np.arange(6).repeat(25)}
    model = mle.Model(compute_weibull_loglik, {"k": (0.5, 0.99), "loc": REAL, "s": POSITIVE})
    with pytest.warns(UserWarning, match="no finite maximum"):
        fit = mle.fit(model, table, by="id")
    assert (fit.table.status == "unbounded").all()


def test_laplace_location_converges_to_nonsmooth_maximum():
    fit = mle.fit(mle.Model(lambda p, d: -jnp.abs(d["y"] - p["m"]), {"m": REAL}), {"y": Y})
    assert fit.status == "converged"
    assert fit.params["m"] == approx(np.median(Y), abs=1e-6)
    assert np.isnan(fit.se["m"])


def test_l1_regression_matches_linear_program():
    model = mle.Model(lambda p, d: -jnp.abs(d["y"] - p["a"] - p["b"] * d["x"]), {"a": REAL, "b": REAL})
    fit = mle.fit(model, {"x": X, "y": Y})
    dual = optimize.linprog(-Y, A_eq=np.vander(X, 2).T, b_eq=[0, 0], bounds=(-1, 1))
    assert fit.status == "converged"
    assert fit.loglik == approx(dual.fun, abs=1e-6)


def test_exhausted_max_steps_sets_status_and_warns():
    with pytest.warns(UserWarning, match="Increase `max_steps`"):
        fit = mle.fit(ROSENBROCK_MODEL, {"offset": [0.0]}, starts={"u": -1.5, "v": 2.0}, max_steps=3)
    assert fit.status == "max_steps"
    assert fit.loglik < -1
    assert np.isnan(fit.se["u"])


@pytest.mark.parametrize("offset", [0.0, 1e4, -1e9])
def test_additive_constant_does_not_stop_optimization_early(offset):
    fit = mle.fit(ROSENBROCK_MODEL, {"offset": [offset]}, starts={"u": -1.5, "v": 2.0})
    assert fit.params == approx({"u": 1, "v": 1}, abs=2e-3)


def test_optima_lists_local_maxima_by_descending_loglik():
    def compute_gradient(x):
        residuals = np.array(BIMODAL_DATA["y"]) - x
        return np.sum(residuals / (1 + residuals**2))

    fit = mle.fit(CAUCHY_MODEL, BIMODAL_DATA, starts=40)
    assert fit.optima.x.tolist() == approx(
        [optimize.brentq(compute_gradient, 11, 13), optimize.brentq(compute_gradient, -9, -7)]
    )
    assert fit.optima.loglik.iloc[0] == fit.loglik > fit.optima.loglik.iloc[1]
    assert fit.optima.n_hits.sum() == 40
    assert fit.optima.n_hits.iloc[0] == fit.table.n_hits.item()
    assert "2 maxima" in str(fit)


def test_explicit_start_finds_local_maximum_unless_auto_starts_are_added():
    assert mle.fit(CAUCHY_MODEL, BIMODAL_DATA, starts={"x": [-8.1]}).params["x"] == approx(-8, abs=0.2)
    assert mle.fit(CAUCHY_MODEL, BIMODAL_DATA, starts=[{"x": [-8.1]}, "auto"]).params["x"] == approx(12, abs=0.2)


def test_param_start_is_used_first():
    model = mle.Model(CAUCHY_MODEL.loglik, {"x": mle.Param(-30, 30, start=-8.1)})
    assert mle.fit(model, BIMODAL_DATA, starts=1).params["x"] == approx(-8, abs=0.2)


def test_summary_of_converged_fit_matches_expected_text():
    loglik = stats.norm.logpdf(Y, Y.mean(), Y.std()).sum()
    z, (mu_lower, mu_upper) = 3 * Y.mean() / Y.std(), stats.norm.interval(0.95, Y.mean(), Y.std() / 3)
    sd_lower, sd_upper = stats.norm.interval(0.95, Y.std(), Y.std() / 18**0.5)
    lines = [" ".join(line.split()) for line in str(mle.fit(NORMAL, {"y": Y})).splitlines()]
    assert lines[:-1] == [
        "Fit of normal: converged",
        "",
        "estimate se z p_value 2.5% 97.5%",
        f"mu {Y.mean():.7g} {Y.std() / 3:.4g} {z:.2f} {2 * stats.norm.sf(z):.3g} {mu_lower:.4g} {mu_upper:.4g}",
        f"sd {Y.std():.7g} {Y.std() / 18**0.5:.4g} {sd_lower:.4g} {sd_upper:.4g}",
        "",
        f"Log-likelihood {loglik:.3f}, AIC {4 - 2 * loglik:.3f}, BIC {2 * np.log(9) - 2 * loglik:.3f}, observations 9",
    ]
    assert lines[-1].startswith("Starts ")


def test_summary_reports_failed_group_first():
    table = make_ragged_table()
    row = get_row_label(table, "ed", 1)
    table.loc[row, "y"] = np.nan
    with pytest.warns(UserWarning, match=r"\(ed\)"):
        title, note, *remaining_lines = str(mle.fit(NORMAL, table, by="subject")).splitlines()
    assert title == "Fit of normal: 6 subjects; 5 converged"
    assert note.startswith(
        f"! Status 'failed' in 1 subject (ed): Column 'y' has a missing value in row {row} (subject ed)."
    )
    assert any(line.startswith("Summed over 5 subjects") for line in remaining_lines)
    assert "nan" not in " ".join(remaining_lines)


@pytest.mark.parametrize("progress", [True, False])
def test_progress_argument_controls_progress_bar(capsys, progress):
    mle.fit(NORMAL, {"y": Y}, progress=progress)
    out, err = capsys.readouterr()
    assert ("starts" in err) == progress
    assert out == ""
