"""SciPy's distributions as priors."""

import pickle

import jax
import numpy as np
import pytest
from jax.scipy.stats import binom, norm
from pytest import approx
from scipy import stats

import jaxmle as mle


def compute_binomial_loglik(p, d):
    return binom.logpmf(d["y"], 10, p["w"])


def convert_prior(spec):
    return mle.Model(compute_binomial_loglik, {"w": spec}).params["w"].prior


@pytest.mark.parametrize(
    "distribution",
    [
        stats.beta(2, b=3, scale=2),
        stats.cauchy(1, 2),
        stats.chi2(3, -1),
        stats.expon(scale=3),
        stats.gamma(a=2, scale=0.5),
        stats.gennorm(3, 1, 2),
        stats.gumbel_l(1, 2),
        stats.gumbel_r(1, 2),
        stats.laplace(1, 2),
        stats.logistic(1, 2),
        stats.norm([0, 1], 2),
        stats.pareto(2, scale=0.1),
        stats.t(4, 1, 2),
        stats.truncnorm(-1, np.inf, 1, 2),
        stats.uniform(0.1, 2),
        stats.vonmises(2, 0.5),
        stats.wrapcauchy(0.3),
        stats.Normal(),
        stats.Normal(mu=1, sigma=2),
        stats.Uniform(a=0.1, b=2),
        stats.Logistic(),
        stats.multivariate_normal([0, 1], [[2, 1], [1, 3]]),
        stats.dirichlet([2, 3]),
    ],
    ids=lambda distribution: type(getattr(distribution, "dist", distribution)).__name__,
)
def test_density_matches_scipy(distribution):
    value, prior = np.array([0.3, 0.7]), convert_prior(mle.Param(shape=2, prior=distribution))
    with jax.enable_x64():
        assert np.asarray(jax.jit(prior.log_prob)(value)) == approx(distribution.logpdf(value))


def test_pickled_model_has_the_conjugate_mode_and_evidence():
    model = mle.Model(compute_binomial_loglik, {"w": mle.Param(0, 1, prior=stats.beta(2, 2))})
    fit = mle.fit(pickle.loads(pickle.dumps(model)), {"y": [7]})
    assert fit.params["w"] == approx(8 / 12)
    assert fit.table.log_evidence.item() == approx(stats.betabinom.logpmf(7, 10, 2, 2), abs=0.03)


def test_model_keeps_its_own_copy_of_the_arguments():
    means = np.array([2.0, 4.0])
    model = mle.Model(lambda p, d: norm.logpdf(d["y"], p["mu"]), {"mu": mle.Param(shape=2, prior=stats.norm(means))})
    means[:] = 0
    assert mle.fit(model, {"y": [0.0, 0.0]}).params["mu"] == approx([1, 2])


def test_dirichlet_applies_to_each_row_of_a_simplex():
    prior, value = (
        convert_prior(mle.Simplex(3, 2, prior=stats.dirichlet([2, 3, 4]))),
        [[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]],
    )
    with jax.enable_x64():
        assert float(prior.log_prob(np.array(value))) == approx(
            sum(stats.dirichlet.logpdf(x, [2, 3, 4]) for x in value)
        )


@pytest.mark.parametrize(
    ("distribution", "message"),
    [
        (stats.lognorm(1), "'w' is SciPy's 'lognorm', for which JAX has no density"),
        (stats.poisson(1), "'poisson', for which JAX has no density"),
        (stats.wishart(2, 1), "'wishart', for which JAX has no density"),
        (stats.norm, "must be a frozen distribution"),
        (stats.norm(0, -1), "invalid parameters"),
        (stats.norm([0, 1]), r"has shape \(2,\), but the parameter has shape \(\)"),
    ],
)
def test_unsupported_distribution_is_rejected_with_its_cause(distribution, message):
    with pytest.raises(mle.ModelError, match=message):
        convert_prior(mle.Param(prior=distribution))
