"""Posterior modes, and the Laplace approximation of the evidence."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import REAL
from jax.scipy.stats import beta, binom, gamma, multivariate_normal, norm, poisson
from pytest import approx
from scipy import stats
from scipy.special import betaln, gammaln

import jaxmle as mle

Y = np.array([0.5, 2.0, 1.1])


def compute_binomial_loglik(p, d):
    return binom.logpmf(d["y"], d["n"], p["w"])


def compute_linear_loglik(p, d):
    return norm.logpdf(d["y"], p["a"] + p["b"] * jnp.arange(3))


def test_mode_is_on_the_natural_scale_and_evidence_on_the_link_scale():
    prior = SimpleNamespace(log_prob=lambda w: beta.logpdf(w, 1, 3))
    y, n = np.array([0, 7, 300]), np.array([10, 10, 1000])
    fit = mle.fit(
        mle.Model(compute_binomial_loglik, {"w": mle.Param(0, 1, prior=prior)}),
        {"y": y, "n": n, "id": [1, 2, 3]},
        by="id",
    )
    w = y / (n + 2)
    assert fit.params["w"] == approx(w)
    assert fit.loglik == approx(stats.binom.logpmf(y, n, w), abs=1e-9)
    assert fit.table.logpost.to_numpy() == approx(fit.loglik + stats.beta.logpdf(w, 1, 3))
    link_mode = (y + 1) / (n + 4)
    log_joint = (
        stats.binom.logpmf(y, n, link_mode) + stats.beta.logpdf(link_mode, 1, 3) + np.log(link_mode * (1 - link_mode))
    )
    laplace_evidence = log_joint + np.log(2 * np.pi / ((n + 4) * link_mode * (1 - link_mode))) / 2
    assert fit.table.log_evidence.to_numpy() == approx(laplace_evidence, abs=1e-6)
    assert laplace_evidence == approx(stats.betabinom.logpmf(y, n, 1, 3), abs=0.1)
    assert "log evidence" in repr(fit)


@pytest.mark.slow
def test_joint_gaussian_prior_has_exact_evidence():
    cov, x = np.array([[4, 1], [1, 2.0]]), np.c_[np.ones(3), np.arange(3)]
    log_prior = lambda p: multivariate_normal.logpdf(jnp.array([p["a"], p["b"]]), jnp.zeros(2), cov)  # noqa: E731
    model = mle.Model(compute_linear_loglik, {"a": REAL, "b": REAL}, log_prior=log_prior)
    fit = mle.fit(model, {"y": Y})
    assert fit.table.log_evidence.item() == approx(stats.multivariate_normal.logpdf(Y, None, np.eye(3) + x @ cov @ x.T))
    assert mle.covariance(fit).to_numpy() == approx(np.linalg.inv(x.T @ x + np.linalg.inv(cov)))
    assert mle.evaluate(model, fit.params, {"y": Y}) == approx(fit.loglik)


@pytest.mark.slow
def test_priors_are_normalized_default_to_uniform_and_are_dropped_when_fixed():
    model = mle.Model(compute_linear_loglik, {"a": mle.Param(prior=lambda a: 7 - a**2 / 2), "b": (-500, 500)})
    nested_evidence = stats.multivariate_normal.logpdf(Y, None, np.eye(3) + 1)
    assert mle.fit(model.fix(b=0), {"y": Y}).table.log_evidence.item() == approx(nested_evidence)
    x = np.c_[np.ones(3), np.arange(3)]
    diffuse_evidence = stats.multivariate_normal.logpdf(Y, None, np.eye(3) + x @ np.diag([1, 1e8]) @ x.T)
    expected = diffuse_evidence - stats.norm.logpdf(0, 0, 1e4) - np.log(1000)
    assert mle.fit(model, {"y": Y}).table.log_evidence.item() == approx(expected, abs=1e-4)
    assert "logpost" not in mle.fit(model.fix(a=0), {"y": Y}).table


@pytest.mark.slow
@pytest.mark.parametrize("b", [REAL, mle.Param(0.01, prior=lambda b: -jnp.log(b))], ids=["flat", "one over b"])
def test_improper_prior_gives_nan_evidence(b):
    fit = mle.fit(mle.Model(compute_linear_loglik, {"a": mle.Param(prior=norm.logpdf), "b": b}), {"y": 5 * Y})
    assert np.isfinite(fit.table.logpost.item())
    assert np.isnan(fit.table.log_evidence.item())


@pytest.mark.slow
def test_dirichlet_prior_matches_closed_form_mode_and_evidence():
    counts, simplex = np.array([300, 500, 200]), mle.Simplex(3, prior=lambda weights: jnp.log(weights))
    fit = mle.fit(mle.Model(lambda p, d: d["n"] * jnp.log(p["share"]), {"share": simplex}), {"n": counts})
    assert fit.params["share"] == approx((counts + 1) / 1003)
    expected = gammaln(counts + 2).sum() - gammaln(1006) - betaln(2, 2) - betaln(4, 2)
    assert fit.table.log_evidence.item() == approx(expected, abs=0.002)


def test_prior_that_is_not_a_jax_density_is_rejected():
    with pytest.raises(mle.ModelError, match="log_prob"):
        mle.Model(compute_binomial_loglik, {"w": mle.Param(0, 1, prior="beta")})
    with pytest.raises(mle.ModelError, match="cannot trace the prior of 'w'"):
        mle.fit(
            mle.Model(compute_binomial_loglik, {"w": mle.Param(0, 1, prior=stats.beta(2, 2).logpdf)}),
            {"y": [1], "n": [2]},
        )


@pytest.mark.slow
def test_each_prior_is_normalized_independently():
    def compute_loglik(p, d):
        return norm.logpdf(d["y"], jnp.append(p["m"], p["s"]))

    y, s = np.array([-20.0, 20.0, 12.0]), mle.Param(0, prior=lambda s: norm.logpdf(s, 0, 5))
    # The ordering of `m` and the truncation of `s` at zero each double the prior density.
    expected = stats.norm.logpdf(y, 0, np.sqrt(26)).sum() + 2 * np.log(2)
    fit = mle.fit(mle.Model(compute_loglik, {"m": mle.Ordered(2, prior=lambda m: -(m**2) / 50), "s": s}), {"y": y})
    assert fit.table.log_evidence.item() == approx(expected, abs=0.02)


@pytest.mark.slow
def test_diffuse_gamma_prior_is_proper_and_prior_on_a_difference_is_improper():
    rate = mle.Param(0, prior=lambda rate: gamma.logpdf(rate, 0.001, scale=1000))
    fit = mle.fit(mle.Model(lambda p, d: poisson.logpmf(d["y"], p["rate"]), {"rate": rate}), {"y": [400]})
    assert fit.table.log_evidence.item() == approx(stats.nbinom.logpmf(400, 0.001, 1 / 1001), abs=0.002)
    model = mle.Model(compute_linear_loglik, {"a": REAL, "b": REAL}, log_prior=lambda p: norm.logpdf(p["a"] - p["b"]))
    assert np.isnan(mle.fit(model, {"y": Y}).table.log_evidence.item())
