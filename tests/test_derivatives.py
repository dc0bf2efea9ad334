"""Likelihoods with restricted support for automatic differentiation, or with many parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import REAL, Y
from jax.scipy.special import gammainc
from jax.scipy.stats import norm
from pytest import approx
from scipy import optimize, special

import jaxmle as mle


@jax.custom_vjp
def double_in_reverse_only(x):
    return 2 * x


double_in_reverse_only.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (2 * cotangent,))


def double_in_forward_only(x):
    return jax.lax.while_loop(lambda s: s[0] < 4, lambda s: (s[0] + 1, s[1] + x / 2), (0, jnp.zeros_like(x)))[1]


# Forward mode is tried first for one parameter and reverse mode for five, so each has to fall back.
@pytest.mark.parametrize(
    ("double", "param_count"),
    [(double_in_reverse_only, 1), (double_in_forward_only, 5)],
    ids=["custom_vjp", "while_loop"],
)
def test_fit_falls_back_to_the_supported_differentiation_mode(double, param_count):
    y = Y[:, None] + np.arange(param_count)
    model = mle.Model(lambda p, d: norm.logpdf(d["y"], double(p["m"])), {"m": mle.Param(-9, 9, shape=param_count)})
    fit = mle.fit(model, {"y": y}, starts=8)
    assert fit.params["m"] == approx(y.mean(0) / 2, abs=1e-7)
    assert fit.se["m"] == approx(np.full(param_count, 1 / 6), rel=1e-5)


@pytest.mark.slow
def test_fit_converges_if_autodiff_gradient_is_nan_everywhere():
    x = np.arange(4.0)
    model = mle.Model(lambda p, d: norm.logpdf(d["y"], jnp.sqrt(p["gain"] * d["x"])), {"gain": (0.1, 9)})
    fit = mle.fit(model, {"x": x, "y": np.sqrt(3 * x)}, starts=8)
    assert fit.status == "converged"
    assert fit.params["gain"] == approx(3, abs=1e-5)
    assert fit.se["gain"] == approx(np.sqrt(4 * 3 / x.sum()), rel=1e-3)


@pytest.mark.slow
def test_standard_error_is_correct_without_second_derivative_of_gammainc():
    def compute_reference(shape):
        shape = np.asarray(shape)[..., None]
        return np.log(special.gammainc(shape, Y + 1) - special.gammainc(shape, Y)).sum(-1)

    model = mle.Model(
        lambda p, d: jnp.log(gammainc(p["shape"], d["y"] + 1) - gammainc(p["shape"], d["y"])), {"shape": (1, 9)}
    )
    fit = mle.fit(model, {"y": Y}, starts=8)
    mle_shape = optimize.minimize_scalar(
        lambda shape: -compute_reference(shape), bounds=(1, 9), options={"xatol": 1e-9}
    ).x
    curvature = (
        compute_reference(mle_shape + 1e-3) - 2 * compute_reference(mle_shape) + compute_reference(mle_shape - 1e-3)
    ) / 1e-6
    assert fit.params["shape"] == approx(mle_shape, rel=1e-6)
    assert fit.se["shape"] == approx((-curvature) ** -0.5, rel=1e-4)


@pytest.mark.slow
def test_regression_with_thirty_coefficients_matches_least_squares():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 29))
    y = x @ rng.normal(size=29) + rng.normal(size=80)
    model = mle.Model(lambda p, d: norm.logpdf(d["y"], p["a"] + d["x"] @ p["b"]), {"a": REAL, "b": mle.Param(shape=29)})
    fit = mle.fit(model, {"x": x, "y": y})
    design_matrix = np.column_stack([np.ones(80), x])
    assert fit.status == "converged"
    assert np.append(fit.params["a"], fit.params["b"]) == approx(np.linalg.lstsq(design_matrix, y)[0], abs=1e-8)
    assert np.append(fit.se["a"], fit.se["b"]) == approx(
        np.sqrt(np.diag(np.linalg.inv(design_matrix.T @ design_matrix)))
    )
    assert "and 10 more in .table" in str(fit)
