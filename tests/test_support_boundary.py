"""Maxima on the boundary of a likelihood's support, where constraints that the box does not describe are active."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import POSITIVE, REAL
from jax.scipy import stats
from pytest import approx
from scipy import optimize

import jaxmle as mle

UNIFORM_MODEL = mle.Model(
    lambda p, d: stats.uniform.logpdf(d["y"], p["loc"], p["width"]), {"loc": REAL, "width": POSITIVE}
)


def fit_groups(model, y, **options):
    """Fit each entry of the first axis of `y` as a group."""
    data = {"group": np.repeat(np.arange(len(y)), y.shape[1]), "y": np.concatenate(y)}
    return mle.fit(model, data, by="group", **options)


def make_constrained_mean_model(is_feasible, mean):
    def compute_loglik(p, d):
        return jnp.where(is_feasible(p["mean"]), -jnp.sum((d["y"] - p["mean"]) ** 2, axis=1) / 2, jnp.nan)

    return mle.Model(compute_loglik, {"mean": mean})


@pytest.mark.parametrize("unit", [1e-8, 1, 1e3])
def test_uniform_reaches_the_vertex_in_any_unit(unit):
    y = unit * np.random.default_rng(0).uniform(-1, 4, (30, 15))
    fit = fit_groups(UNIFORM_MODEL, y)
    assert (fit.status == "converged").all()
    assert fit.loglik == approx(-15 * np.log(np.ptp(y, axis=1)), abs=1e-6)
    assert np.isnan(fit.se["loc"]).all() and np.isnan(fit.se["width"]).all()


def test_boundary_maximum_does_not_depend_on_other_groups():
    y = np.random.default_rng(1).uniform(-1, 4, (6, 15))
    starts = [{"loc": -3.0, "width": 9.0}]
    together, alone = fit_groups(UNIFORM_MODEL, y, starts=starts), fit_groups(UNIFORM_MODEL, y[:1], starts=starts)
    assert together.params["loc"][0] == alone.params["loc"][0]


@pytest.mark.parametrize(
    ("outside_value", "backend"),
    [(-np.inf, "native"), (-1e10, "native"), pytest.param(np.nan, "xla", marks=pytest.mark.slow)],
)
def test_threshold_has_no_standard_error_and_the_scale_has_the_usual_one(outside_value, backend):
    def compute_loglik(p, d):
        excess = d["y"] - p["threshold"]
        return jnp.where(excess >= 0, -excess / p["scale"] - jnp.log(p["scale"]), outside_value)

    y = 7 + np.random.default_rng(2).exponential(3, 40)
    fit = mle.fit(mle.Model(compute_loglik, {"threshold": REAL, "scale": POSITIVE}), {"y": y}, backend=backend)
    scale = y.mean() - y.min()
    assert fit.status == "converged"
    assert fit.params == approx({"threshold": y.min(), "scale": scale}, rel=1e-6)
    assert fit.se == approx({"threshold": np.nan, "scale": scale / 40**0.5}, rel=1e-5, nan_ok=True)


def test_frontier_regression_matches_linear_program():
    rng = np.random.default_rng(3)
    design = np.column_stack([np.ones(50), rng.uniform(2000, 2020, 50), rng.normal(0, 1e-4, 50)])
    y = design @ [-990, 0.5, 1e4] - rng.exponential(1, 50)
    model = mle.Model(
        lambda p, d: stats.expon.logpdf(d["design"] @ p["b"] - d["y"], 0, p["scale"]),
        {"b": mle.Param(shape=3), "scale": POSITIVE},
    )
    fit = mle.fit(model, {"design": design, "y": y})
    scale = (optimize.linprog(design.sum(0), -design, -y, bounds=(None, None)).fun - y.sum()) / 50
    assert fit.status == "converged"
    assert fit.loglik == approx(-50 * np.log(scale) - 50, abs=1e-6)


@pytest.mark.parametrize(
    ("is_feasible", "lower", "true_mean"),
    [
        pytest.param(lambda mean: mean @ mean <= 1, -np.inf, [2, -1, 1], id="convex"),
        pytest.param(lambda mean: mean @ mean <= 1, 0, [2, -1, 1], id="convex_and_bound"),
        pytest.param(lambda mean: mean @ mean >= 1, -np.inf, [0.2, -0.1, 0.1], id="concave"),
    ],
)
def test_mean_is_projected_onto_a_sphere(is_feasible, lower, true_mean):
    y = np.random.default_rng(4).normal(true_mean, 0.3, (20, 3))
    fit = mle.fit(make_constrained_mean_model(is_feasible, mle.Param(lower, shape=3)), {"y": y})
    direction = np.maximum(y.mean(0), lower)
    assert fit.status == "converged"
    assert fit.loglik == approx(-np.sum((y - direction / np.linalg.norm(direction)) ** 2) / 2, abs=1e-6)


def test_garch_reaches_the_stationarity_constraint():
    def compute_loglik(p, d):
        def update_variance(variance, y):
            return p["omega"] + p["a"] * y**2 + p["b"] * variance, variance

        terms = stats.norm.logpdf(d["y"], 0, jnp.sqrt(jax.lax.scan(update_variance, 1.0, d["y"])[1]))
        return jnp.where(p["a"] + p["b"] < d["limit"], terms, -jnp.inf)

    def compute_integrated_loglik(p, d):
        return compute_loglik(p | {"b": 1 - p["a"]}, {"y": d["y"], "limit": 2})

    y = np.random.default_rng(5).normal(size=200) * np.exp(np.linspace(0, 4, 200))
    bounds = {"omega": POSITIVE, "a": (0, 1)}
    fit = mle.fit(mle.Model(compute_loglik, bounds | {"b": (0, 1)}), {"y": y, "limit": np.ones(200)})
    assert fit.status == "converged"
    assert fit.loglik == approx(mle.fit(mle.Model(compute_integrated_loglik, bounds), {"y": y}).loglik, abs=1e-6)
    assert np.isnan([fit.se["a"], fit.se["b"]]).all() and fit.se["omega"] > 0


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_likelihood_that_diverges_at_the_boundary_is_not_converged():
    def compute_loglik(p, d):
        z = (d["y"] - p["threshold"]) / p["scale"]
        return jnp.log(p["shape"] / p["scale"]) + (p["shape"] - 1) * jnp.log(z) - z ** p["shape"]

    y = np.random.default_rng(6).weibull(0.7, (8, 30))
    model = mle.Model(compute_loglik, {"threshold": REAL, "scale": POSITIVE, "shape": (0.5, 0.99)})
    fit = fit_groups(model, y + 3)
    assert (fit.status != "converged").all()
