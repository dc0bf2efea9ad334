"""The multi-start search: when it may stop early, when it continues, and which maxima it keeps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from jax.scipy.special import gammaln, logsumexp

import jaxmle as mle
from jaxmle.estimation import multistart
from jaxmle.estimation.concavity_proof import prove_concavity
from jaxmle.problem import make_problem

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

POSITIVE = (0, None)


def make_regression_problem(compute_terms, prior=None):
    rng = np.random.default_rng(0)
    trials = rng.integers(1, 9, 20)
    data = {"x": rng.normal(size=(20, 2)), "y": rng.integers(0, 2, 20), "n": trials, "k": rng.binomial(trials, 0.5)}
    data["signed"] = rng.normal(size=20)
    model = mle.Model(lambda p, d: compute_terms(d["x"] @ p["b"], d), {"b": mle.Param(shape=2, prior=prior)})
    return make_problem(model, data, None, 0)


def make_two_logits(eta):
    return jnp.stack([0 * eta, eta], axis=1)


CONCAVE_TERMS = {
    "logit": lambda eta, d: stats.bernoulli.logpmf(d["y"], jax.nn.sigmoid(eta)),
    "log_sigmoid": lambda eta, d: jax.nn.log_sigmoid(d["signed"] * eta).sum(),
    "softplus": lambda eta, d: d["y"] * eta - jnp.log1p(jnp.exp(eta)),
    "explicit_logit": lambda eta, d: jnp.log(jnp.where(d["y"] == 1, p := 1 / (1 + jnp.exp(-eta)), 1 - p)),
    "binomial": lambda eta, d: stats.binom.logpmf(d["k"], d["n"], jax.nn.sigmoid(eta)),
    "probit": lambda eta, d: stats.norm.logcdf(d["signed"] * eta),
    "probit_cdf": lambda eta, d: stats.bernoulli.logpmf(d["y"], stats.norm.cdf(eta)),
    "poisson": lambda eta, d: stats.poisson.logpmf(d["k"], d["n"] * jnp.exp(eta)),
    "normal": lambda eta, d: stats.norm.logpdf(d["signed"], eta, d["n"]),
    "least_squares": lambda eta, d: -0.5 * jnp.sum((d["signed"] - eta) ** 2),
    "laplace": lambda eta, d: -jnp.abs(d["signed"] - eta),
    "exponential": lambda eta, d: -eta - d["n"] / jnp.exp(eta),
    "softmax": lambda eta, d: jax.nn.log_softmax(make_two_logits(eta))[jnp.arange(len(eta)), d["y"]],
    "logsumexp": lambda eta, d: d["y"] * eta - logsumexp(make_two_logits(eta), axis=1),
    "scan": lambda eta, d: jax.lax.scan(lambda _, t: (None, -jnp.exp(t)), None, eta)[1],
}
NONCONCAVE_TERMS = {
    "signed_weights": lambda eta, d: d["signed"] * jax.nn.log_sigmoid(eta),
    "negative_failure_count": lambda eta, d: (d["k"] - d["n"]) * jax.nn.log_sigmoid(eta),
    "lapse": lambda eta, d: stats.bernoulli.logpmf(d["y"], 0.05 + 0.9 * jax.nn.sigmoid(eta)),
    "cauchy": lambda eta, d: stats.cauchy.logpdf(d["signed"], eta),
    "mixture": lambda eta, d: jnp.logaddexp(-(eta**2), -((eta - 3) ** 2)),
    "clipped": lambda eta, d: jnp.maximum(-(eta**2), -4),
    "branch": lambda eta, d: jnp.where(eta > 1, -((eta - 3) ** 2), -(eta**2)),
    "equality_branch": lambda eta, d: jnp.where(jnp.maximum(eta, 1) == eta, -((eta - 3) ** 2), -(eta**2)),
    "nan_replacement": lambda eta, d: jnp.where(jnp.isnan(t := jnp.log(eta) - eta), -9, t),
    "nonlinear_mean": lambda eta, d: -((d["n"] - jnp.exp(eta)) ** 2),
    "product": lambda eta, d: -((1 - eta * eta[::-1]) ** 2),
    "reciprocal": lambda eta, d: -1 / eta,
    "rounded": lambda eta, d: -((eta - eta.astype(int)) ** 2),
    "recursion": lambda eta, d: jax.lax.scan(lambda state, t: (state * t, -(state**2)), 1.0, eta)[1],
    "weighted_logsumexp": lambda eta, d: -logsumexp(make_two_logits(eta), axis=1, b=jnp.array([9.0, -1e-9])),
}


@pytest.mark.parametrize("name", CONCAVE_TERMS | NONCONCAVE_TERMS)
def test_concavity_is_proved_only_where_it_holds(name):
    assert prove_concavity(make_regression_problem((CONCAVE_TERMS | NONCONCAVE_TERMS)[name])) == (name in CONCAVE_TERMS)


def test_concavity_proof_includes_the_prior():
    assert prove_concavity(make_regression_problem(CONCAVE_TERMS["logit"], stats.norm.logpdf))
    assert not prove_concavity(make_regression_problem(CONCAVE_TERMS["logit"], stats.cauchy.logpdf))


@pytest.fixture
def large_job(monkeypatch):
    """Make every job count as a large one, which has the fewest starts and slots."""
    for module in ("multistart", "start_spec"):
        monkeypatch.setattr(f"jaxmle.estimation.{module}.estimate_starts_per_second", lambda _: 0)


@pytest.mark.usefixtures("large_job")
def test_only_proved_or_few_groups_stop_after_four_starts():
    def count_starts(model, group_count):
        data = {"g": np.arange(10 * group_count) // 10, "y": np.random.default_rng(0).normal(size=10 * group_count)}
        return set(mle.fit(model, data, by="g").table.n_starts)

    unproved = mle.Model(lambda p, d: -jnp.cosh(d["y"] - p["m"]), {"m": (-5, 5)})
    assert count_starts(mle.Model(lambda p, d: -((d["y"] - p["m"]) ** 2), {"m": (-5, 5)}), 30) == {4}
    assert count_starts(unproved, 3) == {4}
    assert min(count_starts(unproved, 30)) > 32


@pytest.mark.usefixtures("large_job")
def test_second_maximum_in_one_group_gives_all_groups_the_full_search():
    model = mle.Model(
        lambda p, d: -(p["m"] ** 2) + d["height"] * jnp.exp(-(((p["m"] - 3) / 1e-3) ** 2)), {"m": (-5, 5)}
    )
    fit = mle.fit(model, {"g": [0, 1, 2], "height": [0.0, 0.0, 5.0]}, by="g", starts=["auto", {"m": 3.0}])
    assert (fit.table.n_starts > 32).all()


@pytest.mark.usefixtures("large_job")
@pytest.mark.parametrize(
    ("flat_count", "compute_flat_loglik"),
    [
        (4, lambda distance, b: -distance),
        (10, lambda distance, b: 0),
        (2, lambda distance, b: -distance - 1 / jnp.log(3 + b**2)),
    ],
    ids=["flat_directions", "plateaus", "asymptotes"],
)
def test_flat_directions_do_not_displace_regular_maxima(flat_count, compute_flat_loglik):
    """Each unit interval of `a` has one maximum. The best are flat, and the last three are regular."""

    def compute_loglik(p, d):
        level = jnp.floor(p["a"])
        distance = (p["a"] - level - 0.5) ** 2
        regular_loglik = -distance - p["b"] ** 2
        return d["y"] - level + jnp.where(level < flat_count, compute_flat_loglik(distance, p["b"]), regular_loglik)

    model = mle.Model(compute_loglik, {"a": (0, flat_count + 2.99), "b": (None, None)})
    starts = {"a": np.linspace(0.1, flat_count + 2.9, 120), "b": np.random.default_rng(0).uniform(-1, 1, 120)}
    optima = mle.fit(model, {"y": [0.0]}, starts=starts).optima
    assert set(range(flat_count, flat_count + 3)) <= set(-optima.loglik.round(6))


@pytest.mark.usefixtures("large_job")
def test_search_continues_within_a_budget_until_the_best_value_is_repeated(monkeypatch):
    model = mle.Model(
        lambda p, d: (jnp.cos(40 * p["x"]) - (p["x"] - d["y"][0]) ** 2).sum(keepdims=True),
        {"x": mle.Param(-5, 5, shape=6)},
    )
    extended = mle.fit(model, {"y": [0.3]}).table
    monkeypatch.setattr(multistart, "MAX_EXTENDED_ROUNDS", 0)
    limited = mle.fit(model, {"y": [0.3]}).table
    assert limited.n_hits.item() < 2
    assert limited.n_starts.item() < extended.n_starts.item() < 2.5 * limited.n_starts.item()


def compute_normal_mixture(p, d):
    return logsumexp(jnp.log(p["w"]) + stats.norm.logpdf(d["y"][:, None], p["mean"], p["sd"]), axis=1)


def compute_poisson_mixture(p, d):
    y = d["y"][:, None]
    return logsumexp(jnp.log(p["w"]) + y * jnp.log(p["mean"]) - p["mean"] - gammaln(y + 1), axis=1)


@pytest.mark.slow
@pytest.mark.usefixtures("large_job")
@pytest.mark.parametrize(
    "mean", [mle.Ordered(9), mle.Param(0, 900, shape=9), None], ids=["ordered", "boxed", "poisson"]
)
def test_mixture_has_a_component_in_every_cluster(mean):
    rng = np.random.default_rng(1)
    counts = rng.integers(4, 25, 9)
    truth = {"mean": 10.0 * np.arange(1, 10) ** 2, "w": counts / counts.sum()}
    if mean is None:
        model = mle.Model(compute_poisson_mixture, {"mean": mle.Param(0, shape=9), "w": mle.Simplex(9)})
        data = {"y": rng.poisson(np.repeat(truth["mean"], counts))}
    else:
        model = mle.Model(compute_normal_mixture, {"mean": mean, "sd": POSITIVE, "w": mle.Simplex(9)})
        data, truth["sd"] = {"y": rng.normal(np.repeat(truth["mean"], counts))}, 1.0
    fit = mle.fit(model, data)
    assert fit.loglik >= mle.fit(model, data, starts={name: [value] for name, value in truth.items()}).loglik - 1e-3
    assert fit.table.n_hits.item() > 1
