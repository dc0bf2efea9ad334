"""Rounding error at extreme parameter values, singularities and divergence must not be reported as a maximum."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from jax.scipy.stats import nbinom, norm, poisson
from pytest import approx
from scipy import optimize, stats

import jaxmle as mle


@pytest.mark.slow
def test_cancellation_error_near_a_bound_is_not_reported_as_the_maximum():
    def compute_ex_gaussian_loglik(p, d):
        z = (d["rt"] - p["mu"]) / p["sd"]
        ratio = p["sd"] / p["tau"]
        return -jnp.log(p["tau"]) + ratio**2 / 2 - z * ratio + norm.logcdf(z - ratio)

    rng = np.random.default_rng(0)
    rt = rng.normal(0.4, 0.05, 200) + rng.exponential(0.15, 200)
    fit = mle.fit(mle.Model(compute_ex_gaussian_loglik, {"mu": (0, 2), "sd": (0, 1), "tau": (0, 1)}), {"rt": rt})
    assert fit.loglik == approx(stats.exponnorm.logpdf(rt, *stats.exponnorm.fit(rt)).sum(), abs=1e-4)


@pytest.mark.slow
def test_cancellation_error_at_a_large_value_is_not_reported_as_the_maximum():
    def compute_negative_binomial_loglik(p, d):
        y, r, m = d["y"], p["r"], p["m"]
        return gammaln(y + r) - gammaln(r) - gammaln(y + 1) + r * jnp.log(r / (r + m)) + y * jnp.log(m / (r + m))

    def estimate_size(y):
        def compute_loss(r):
            return -stats.nbinom.logpmf(y, r, r / (r + y.mean())).sum()

        return optimize.minimize_scalar(compute_loss, bounds=(0.1, 100)).x

    counts = np.random.default_rng(0).negative_binomial(5, 0.4, (10, 100))
    model = mle.Model(compute_negative_binomial_loglik, dict.fromkeys("rm", mle.Param(log=True)))
    fit = mle.fit(model, {"y": counts.ravel(), "group": np.arange(1000) // 100}, by="group")
    assert fit.params["r"] == approx([estimate_size(y) for y in counts], rel=1e-4)


@pytest.mark.slow
def test_mixture_returns_its_regular_maximum_and_warns_of_singularity():
    def compute_mixture_loglik(p, d):
        component_logpdfs = norm.logpdf(d["y"][:, None], p["mu"], p["sd"])
        return jnp.logaddexp(jnp.log(p["w"]) + component_logpdfs[:, 0], jnp.log1p(-p["w"]) + component_logpdfs[:, 1])

    rng = np.random.default_rng(0)
    y = np.round(np.r_[rng.normal(55, 6, 40), rng.normal(80, 6, 60)])
    model = mle.Model(compute_mixture_loglik, {"w": (0, 1), "mu": mle.Param(shape=2), "sd": mle.Param(0, shape=2)})
    with pytest.warns(UserWarning, match="no finite maximum"):
        fit = mle.fit(model, {"y": y})
    assert sorted(fit.params["mu"]) == approx([55, 80], abs=2)
    assert fit.params["sd"] == approx([6, 6], abs=2)
    assert np.isfinite(fit.se["mu"]).all()


@pytest.mark.slow
def test_negative_binomial_at_poisson_limit_is_unbounded_with_poisson_intervals():
    def compute_loglik(p, d):
        k, m, y = p["k"], p["m"], d["y"]
        return gammaln(y + k) - gammaln(k) + k * jnp.log(k / (k + m)) + y * jnp.log(m / (k + m))

    y = np.random.default_rng(0).binomial(12, 0.3, (40, 30))
    y = y[y.var(1) < 0.9 * y.mean(1)]
    model = mle.Model(compute_loglik, {"m": (0, np.inf), "k": (0, np.inf)})
    with pytest.warns(UserWarning, match="unbounded"):
        fit = mle.fit(model, {"y": y.ravel(), "id": np.arange(y.size) // 30}, by="id")
    assert set(fit.status) == {"unbounded"}
    assert "Diverging, or not determined, where there is no maximum: k." in repr(fit)
    intervals = mle.confint(fit).set_index("param")
    assert np.isinf(intervals.upper["k"]).all()
    for endpoint in (intervals.lower["m"].to_numpy(), intervals.upper["m"].to_numpy()):
        assert y.sum(1) * np.log(y.mean(1) / endpoint) + 30 * endpoint - y.sum(1) == pytest.approx(1.9207, abs=0.02)


@pytest.mark.slow
def test_michaelis_menten_without_saturation_is_unbounded_with_one_sided_interval():
    data = {"x": np.tile([0.5, 1, 2, 4, 8, 16], 2), "y": [1.2, 0.1, 1.4, 2.2, 2.7, 11.7, 2.3, -2.3, 3.3, 3, 1.9, 6.9]}
    positive_bounds = dict.fromkeys("VKs", (0, np.inf))
    model = mle.Model(lambda p, d: norm.logpdf(d["y"], p["V"] * d["x"] / (p["K"] + d["x"]), p["s"]), positive_bounds)
    for seed in range(3):
        with pytest.warns(UserWarning, match="unbounded"):
            fit = mle.fit(model, data, seed=seed)
        assert list(mle.confint(fit).iloc[1][["lower", "upper"]]) == pytest.approx([11.338, np.inf], abs=0.01)


def compute_size_loglik(size, mean, y):
    """The textbook negative binomial, whose first two terms cancel for a large `size`."""
    constant = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
    return constant + size * jnp.log(size / (size + mean)) + y * jnp.log(mean / (size + mean))


UNDERDISPERSED_COUNTS = np.random.default_rng(4).binomial(60, 0.6, (12, 20))
UNDERDISPERSED_TABLE = {"gene": np.arange(240) // 20, "y": UNDERDISPERSED_COUNTS.ravel()}


@pytest.mark.filterwarnings("ignore:.*unbounded")
@pytest.mark.parametrize(
    ("get_size", "bounds", "backend", "status"),
    [
        (lambda a: 1 / a, (0, None), "native", "converged"),
        (lambda a: 1 / a, (1e-14, 10), "native", "converged"),
        (jnp.exp, (None, None), "native", "unbounded"),
        pytest.param(lambda a: a, (0, None), "xla", "unbounded", marks=pytest.mark.slow),
    ],
    ids=["dispersion", "dispersion_floor", "log_size", "size_on_xla"],
)
def test_poisson_limit_gives_poisson_inference_in_any_parameterization(get_size, bounds, backend, status):
    model = mle.Model(
        lambda p, d: compute_size_loglik(get_size(p["a"]), jnp.exp(p["b"]), d["y"]), {"b": (None, None), "a": bounds}
    )
    fit = mle.fit(model, UNDERDISPERSED_TABLE, by="gene", backend=backend)
    means, totals = UNDERDISPERSED_COUNTS.mean(1), UNDERDISPERSED_COUNTS.sum(1)
    assert set(fit.status) == {status}
    assert fit.loglik == approx(stats.poisson.logpmf(UNDERDISPERSED_COUNTS, means[:, None]).sum(1), abs=1e-3)
    assert fit.se["b"] == approx(totals**-0.5, rel=1e-3)
    assert np.isnan(fit.se["a"]).all()
    intervals = mle.confint(fit).query("param == 'b'")
    assert (intervals.upper - intervals.lower).to_numpy() == approx(3.92 * totals**-0.5, rel=0.02)


def test_cancellation_in_a_truncation_constant_is_not_transferred_between_groups():
    def compute_loglik(p, d):
        return norm.logpdf(d["y"], p["mu"], p["sd"]) - jnp.log(
            norm.cdf(2, p["mu"], p["sd"]) - norm.cdf(-2, p["mu"], p["sd"])
        )

    y = stats.truncnorm.rvs(-2.5, 2.5, 0, 0.8, (12, 60), random_state=1)
    model = mle.Model(compute_loglik, {"mu": (None, None), "sd": (0, None)})
    fit = mle.fit(model, {"y": y.ravel(), "id": np.arange(y.size) // 60}, by="id")
    mu, sd = fit.params["mu"][:, None], fit.params["sd"][:, None]
    assert np.abs(mu).max() < 0.5
    assert fit.loglik == approx(stats.truncnorm.logpdf(y, (-2 - mu) / sd, (2 - mu) / sd, mu, sd).sum(1))


@pytest.mark.parametrize("is_reference_separated", [False, True])
def test_separated_category_leaves_the_other_standard_errors(is_reference_separated):
    rng = np.random.default_rng(0)
    x, is_separated = rng.normal(size=60), np.arange(60) < 8
    y = (rng.logistic(x) > 0) | is_separated
    model = mle.Model(
        lambda p, d: -jnp.logaddexp(0, (1 - 2 * d["y"]) * (p["a"] + p["b"] * d["x"] + p["c"] * d["z"])),
        dict.fromkeys("abc", (None, None)),
    )
    with pytest.warns(UserWarning, match="unbounded"):
        fit = mle.fit(model, {"x": x, "y": y, "z": is_separated ^ is_reference_separated})
    expected = mle.fit(model.fix(c=0), {"x": x[8:], "y": y[8:], "z": np.zeros(52)})
    assert fit.unidentified.item() == ("a,c" if is_reference_separated else "c")
    assert fit.se["b"] == approx(expected.se["b"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*did not converge")
def test_truncated_normal_on_uniform_data_never_exceeds_the_exact_loglik():
    def compute_loglik(p, d):
        mass = norm.cdf(5, p["mu"], p["sd"]) - norm.cdf(1, p["mu"], p["sd"])
        return norm.logpdf(d["y"], p["mu"], p["sd"]) - jnp.log(mass)

    y = np.random.default_rng(2).uniform(1, 5, (24, 30))
    model = mle.Model(compute_loglik, {"mu": (None, None), "sd": (0, None)})
    fit = mle.fit(model, {"y": y.ravel(), "id": np.arange(y.size) // 30}, by="id")
    mu, sd = fit.params["mu"][:, None], fit.params["sd"][:, None]
    assert fit.loglik == approx(stats.truncnorm.logpdf(y, (1 - mu) / sd, (5 - mu) / sd, mu, sd).sum(1), abs=0.01)


@pytest.mark.filterwarnings("error")
def test_profile_at_the_poisson_limit_stays_below_the_maximum():
    model = mle.Model(
        lambda p, d: compute_size_loglik(1 / p["a"], jnp.exp(p["b"]), d["y"]), {"b": (None, None), "a": (0, None)}
    )
    fit = mle.fit(model, UNDERDISPERSED_TABLE, by="gene")
    curves = mle.profile(fit, "b", points=5, starts=4)
    assert curves.groupby("gene").loglik.max().to_numpy() == approx(fit.loglik, abs=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*unbounded")
def test_profile_leaves_a_diverged_nuisance_parameter():
    y = np.random.default_rng(1).binomial(12, 0.5, 20)
    bounds = dict.fromkeys("km", (0, None))
    fit = mle.fit(mle.Model(lambda p, d: nbinom.logpmf(d["y"], p["k"], p["k"] / (p["k"] + p["m"])), bounds), {"y": y})
    endpoints = mle.confint(fit).set_index("param").loc["m", ["lower", "upper"]].to_numpy(float)
    assert fit.loglik - stats.poisson.logpmf(y[:, None], endpoints).sum(0) == approx(1.9207, abs=0.01)
    best = optimize.minimize_scalar(lambda k: -stats.nbinom.logpmf(y, k, k / (k + 20)).sum(), bounds=(0.1, 100))
    assert mle.profile(fit, "m", values=[20]).loglik.item() == approx(-best.fun, abs=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*unbounded")
def test_separated_category_leaves_the_standard_error_of_a_slope_on_timestamps():
    elapsed, is_separated = 10.0 * np.arange(30), np.arange(30) % 3 == 0
    y = np.where(is_separated, 0, np.random.default_rng(0).poisson(np.exp(1 + elapsed / 300)))
    model = mle.Model(
        lambda p, d: poisson.logpmf(d["y"], jnp.exp(p["a"] + p["b"] * d["t"] + p["c"] * d["z"])),
        dict.fromkeys("abc", (None, None)),
    )
    expected, fit = (mle.fit(model, {"t": origin + elapsed, "y": y, "z": is_separated}) for origin in (0, 1.7e9))
    assert fit.se["b"] == approx(expected.se["b"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*did not converge")
def test_no_gene_exceeds_the_poisson_limit_on_a_log_scale():
    y = np.random.default_rng(0).poisson(np.geomspace(1, 2000, 1500)[:, None], (1500, 24))
    y = y[y.var(1) < y.mean(1)]
    model = mle.Model(
        lambda p, d: compute_size_loglik(jnp.exp(-p["a"]), jnp.exp(p["b"]), d["y"]), dict.fromkeys("ab", (None, None))
    )
    fit = mle.fit(model, {"y": y.ravel(), "gene": np.arange(y.size) // 24}, by="gene")
    assert fit.loglik == approx(stats.poisson.logpmf(y, y.mean(1)[:, None]).sum(1), abs=0.01)
