"""Maxima that are tied, nonsmooth, ill-conditioned, or at the resolution of floating point."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import POSITIVE, REAL, Y
from jax.scipy.stats import norm
from pytest import approx

import jaxmle as mle

LINE = mle.Model(
    lambda p, d: norm.logpdf(d["y"], p["a"] + p["b"] * d["t"], p["sd"]), {"a": REAL, "b": REAL, "sd": POSITIVE}
)


def compute_symmetric_loglik(p, d):
    return norm.logpdf(d["y"], p["root"] ** 2, p["sd"])


SYMMETRIC = mle.Model(compute_symmetric_loglik, {"root": (-9, 9), "sd": POSITIVE})


@pytest.mark.parametrize(("origin", "spacing"), [(1.8e9, 2), (1.8e12, 5e3)], ids=["seconds", "milliseconds"])
def test_line_on_timestamps_matches_the_centered_fit(origin, spacing):
    t, y = spacing * np.arange(40.0), np.random.default_rng(2).normal(0.05 * np.arange(40), 0.4)
    fit, expected = mle.fit(LINE, {"t": origin + t, "y": y}), mle.fit(LINE, {"t": t, "y": y})
    assert (fit.status, fit.table.identified.item()) == ("converged", True)
    assert fit.loglik == approx(expected.loglik, abs=1e-5)
    assert [fit.params["b"], fit.se["b"]] == approx([expected.params["b"], expected.se["b"]], rel=1e-3)


@pytest.mark.parametrize("combine", [jnp.add, jnp.multiply])
def test_truly_flat_direction_stays_unidentified(combine):
    model = mle.Model(lambda p, d: norm.logpdf(d["y"], combine(p["a"], p["b"])), {"a": REAL, "b": REAL})
    fit = mle.fit(model, {"y": Y})
    assert fit.unidentified.item() == "a,b"
    assert np.isnan(fit.se["a"])


def test_tied_maxima_are_unidentified_and_keep_their_standard_errors():
    fit = mle.fit(SYMMETRIC, {"y": Y})
    assert (fit.unidentified.item(), fit.table.identified.item()) == ("root", False)
    assert np.isfinite(fit.se["root"])
    assert "Separate maxima tie" in str(fit)


@pytest.mark.parametrize("sign", [-1, 1])
def test_tie_goes_to_the_maximum_that_the_users_start_reached(sign):
    expected = sign * np.sqrt(Y.mean())
    with_start = mle.Model(SYMMETRIC.loglik, {"root": mle.Param(-9, 9, start=2.0 * sign), "sd": POSITIVE})
    assert mle.fit(with_start, {"y": Y}).params["root"] == approx(expected)
    for seed in range(3):
        fit = mle.fit(SYMMETRIC, {"y": Y}, starts=[{"root": 2.0 * sign, "sd": 1.0}, "auto"], seed=seed)
        assert fit.params["root"] == approx(expected)


def test_nonsmooth_secondary_maximum_is_listed_and_widens_the_interval():
    model = mle.Model(lambda p, d: jnp.logaddexp(-jnp.abs(d["y"] - p["m"]), -8.0), {"m": (-30, 30)})
    fit = mle.fit(model, {"y": [-10.0, -9.9, -9.7, 12.0, 12.3, 12.5]})
    assert fit.optima.m.to_numpy()[:2] == approx([-9.9, 12.3], abs=1e-4)
    assert mle.confint(fit).upper.item() > 12.3


def test_steep_but_finite_limit_at_a_bound_is_not_unbounded():
    def compute_loglik(p, d):
        return norm.logpdf(d["y"], p["m"]) - 0.1 * jnp.log(1 - p["w"] + 1e-30) - 1e-15 / (1 - p["w"] + 1e-17)

    fit = mle.fit(mle.Model(compute_loglik, {"m": (-9, 9), "w": (0, 1)}), {"y": Y})
    assert fit.status == "converged"
    assert fit.se["m"] == approx(len(Y) ** -0.5)


@pytest.mark.parametrize("origin", [0, 1e3, 1e5])
def test_tied_maxima_are_unidentified_at_any_origin(origin):
    model = mle.Model(lambda p, d: -jnp.log1p((d["y"] - p["m"]) ** 2), {"m": REAL})
    fit = mle.fit(model, {"y": origin + np.array([0.0, 10])})
    assert np.sort(fit.optima.m) - origin == approx([5 - 24**0.5, 5 + 24**0.5], abs=1e-5)
    assert not fit.table.identified.item()
