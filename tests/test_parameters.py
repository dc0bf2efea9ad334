"""Fits with each kind of parameter, start and option."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    NORMAL,
    POSITIVE,
    REAL,
    SUBJECT_ROW_COUNTS,
    Y,
    apply_per_subject,
    compute_normal_loglik,
    make_ragged_table,
)
from jax.scipy.stats import norm
from pytest import approx

import jaxmle as mle
from jaxmle import Param


def test_matrix_parameter_respects_elementwise_bounds():
    y = np.random.default_rng(0).normal(size=(9, 2, 2)) + 3
    upper = np.array([[9, 1], [9, 9]])
    model = mle.Model(lambda p, d: norm.logpdf(d["y"], p["m"]).sum((1, 2)), {"m": Param(-9, upper, shape=(2, 2))})
    fit = mle.fit(model, {"y": y})
    assert fit.params["m"] == approx(np.minimum(y.mean(0), upper), abs=1e-8)
    assert fit.se["m"] == approx(np.array([[1, np.nan], [1, 1]]) / 3, nan_ok=True)
    assert fit.table["m[1,0]"].item() == fit.params["m"][1, 0]
    assert fit.table.at_bound.item() == "m[0,1]"
    assert fit.table.n_params.item() == 4


LOG_SCALE_MODEL = mle.Model(lambda p, d: jnp.log(p["rate"]) - p["rate"] * d["y"], {"rate": Param(log=True)})


@pytest.mark.parametrize("scale", [1e-9, 1, 1e12])
def test_log_scale_parameter_is_reported_on_the_natural_scale(scale):
    fit = mle.fit(LOG_SCALE_MODEL, {"y": Y * scale})
    assert fit.params["rate"] * scale == approx(1 / Y.mean(), rel=1e-7)
    assert fit.se["rate"] / fit.params["rate"] == approx(1 / 3, rel=1e-6)


def make_normal_model(n_obs=None, **bounds):
    """Return the normal model with `bounds` and `n_obs` overridden, sharing the compilation cache of `NORMAL`."""
    model = mle.Model(compute_normal_loglik, {"mu": REAL, "sd": POSITIVE} | bounds, n_obs=n_obs)
    object.__setattr__(model, "cache", NORMAL.cache)
    return model


@pytest.mark.parametrize(
    ("bounds", "active_bound"),
    [((-np.inf, 0.3), 0.3), ((7.1, np.inf), 7.1), ((0.1, 0.7), 0.7)],
    ids=["upper", "lower", "box"],
)
def test_estimate_equals_the_active_bound_exactly(bounds, active_bound):
    fit = mle.fit(make_normal_model(mu=bounds), {"y": Y})
    assert fit.params["mu"] == active_bound
    assert fit.params["sd"] == approx(np.sqrt(np.mean((Y - active_bound) ** 2)))
    assert fit.table.at_bound.item() == "mu"
    assert np.isnan(fit.se["mu"])
    assert fit.se["sd"] == approx(fit.params["sd"] / np.sqrt(2 * len(Y)))


@pytest.mark.parametrize("scale", [1e-10, 1e6])
def test_very_wide_bounds_do_not_determine_parameter_scaling(scale):
    fit = mle.fit(make_normal_model(mu=(-1e9, 1e9), sd=(0, 1e9)), {"y": Y * scale})
    assert [fit.params["mu"] / scale, fit.params["sd"] / scale] == approx([Y.mean(), Y.std()])


def test_bound_function_is_evaluated_for_each_group():
    table = make_ragged_table()
    fit = mle.fit(make_normal_model(mu=Param(upper=lambda d: d["y"].min())), table, by="subject")
    assert fit.params["mu"].tolist() == apply_per_subject(table, np.min).tolist()
    assert set(fit.table.at_bound) == {"mu"}


def test_none_as_a_bound_of_param_means_unbounded():
    params = {
        "a": Param(None, 3),
        "b": Param(lambda d: d["y"].min(), None),
        "c": Param(None, None, log=True),
    }
    model = mle.Model(lambda p, d: sum(norm.logpdf(d["y"], value) for value in (p["a"], p["b"], p["c"])), params)
    fit = mle.fit(model, {"y": [4.0, 5.0, 6.0]})
    assert [fit.params[name] for name in params] == approx([3, 5, 5])
    assert fit.arrays.lower[0].tolist() == [-np.inf, 4, 0]
    assert fit.arrays.upper[0].tolist() == [3, np.inf, np.inf]


def test_inverted_bounds_fail_only_their_group():
    table = make_ragged_table()
    table.loc[table.subject == "cy", "y"] -= 100
    with pytest.warns(UserWarning, match="subject cy, the bounds of parameter 'mu'"):
        fit = mle.fit(make_normal_model(mu=Param(0, lambda d: d["y"].max())), table, by="subject")
    assert fit.table.index[fit.status != "converged"].tolist() == ["cy"]


def test_bound_function_of_the_wrong_shape_is_rejected():
    with pytest.raises(mle.ModelError, match="a bound of parameter 'mu'"):
        mle.fit(make_normal_model(mu=Param(upper=lambda d: d["y"])), {"y": Y})


def test_fixed_parameter_is_reported_but_not_counted():
    fit = mle.fit(NORMAL.fix(mu=1), {"y": Y})
    assert fit.params == approx({"mu": 1, "sd": np.sqrt(np.mean((Y - 1) ** 2))})
    assert np.isnan(fit.se["mu"])
    assert fit.table.n_params.item() == 1
    assert fit.table.aic.item() == approx(2 - 2 * fit.loglik)
    assert fit.table.at_bound.item() == ""


def test_model_without_free_parameters_is_evaluated():
    fit = mle.fit(NORMAL.fix(mu=1, sd=2), {"y": Y})
    assert fit.status == "converged"
    assert fit.loglik == approx(mle.evaluate(NORMAL, {"mu": 1, "sd": 2}, {"y": Y}), rel=1e-13)
    assert fit.table.n_params.item() == 0


def test_n_obs_overrides_the_observation_count_in_table_and_bic():
    model = make_normal_model(n_obs=lambda d: 10 * len(d["y"]))
    table = mle.fit(model, make_ragged_table(), by="subject").table
    assert table.n_obs.to_dict() == {name: 10 * row_count for name, row_count in SUBJECT_ROW_COUNTS.items()}
    assert table.bic.to_numpy() == approx((2 * np.log(table.n_obs) - 2 * table.loglik).to_numpy())


@pytest.mark.parametrize(
    ("starts", "expected_count"),
    [(5, 5), ({"mu": [0, 1, 9], "sd": 2}, 3), ({"sd": [1, 2]}, 2), ([4, {"mu": [0, 1], "sd": [1, 2]}, 3], 9)],
    ids=["count", "explicit", "partial", "list"],
)
def test_n_starts_matches_the_start_specification(starts, expected_count):
    fit = mle.fit(NORMAL, {"y": Y}, starts=starts)
    assert fit.table.n_starts.item() == expected_count
    assert fit.params == approx({"mu": Y.mean(), "sd": Y.std()})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"starts": 0}, "`starts` must be"),
        ({"starts": True}, "`starts` must be"),
        ({"starts": "many"}, "`starts` must be"),
        ({"starts": []}, "`starts` must be"),
        ({"starts": {"sd": [1, -1]}}, "-1.0 of 'sd' is outside"),
        ({"starts": {"sd": [[1, 2]]}}, "shape"),
        ({"starts": {"sigma": [1]}}, "no parameter 'sigma'"),
        ({"starts": {"mu": [1, 2], "sd": [1, 2, 3]}}, "same number"),
        ({"max_steps": 0}, "max_steps"),
        ({"min_change": -1}, "min_change"),
        ({"seed": -1}, "seed"),
        ({"optimizer": "adam"}, "Optax optimizer"),
        ({"optimizer": mle.optimizers.box_bfgs(0, 1)}, "bounds come from the model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(mle.ModelError, match=message):
        mle.fit(NORMAL, {"y": Y}, **options)
