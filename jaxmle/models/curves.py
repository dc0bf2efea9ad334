"""Curve fitting: binomial counts, retention curves and least squares."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jax.scipy.stats import norm

from jaxmle.models.argument_types import check_argument_types
from jaxmle.models.common import Arrays, Bounds, override_bounds
from jaxmle.specification import Model, Param

#: A function of `(p, d)` that returns the expected value of each row.
Curve = Callable[[Arrays, Arrays], jax.Array]

#: The scale `w1` and the decay rate `w2` of either retention curve.
_RETENTION_PARAMS = {"w1": Param(0, start=(0, 1)), "w2": Param(0)}


@check_argument_types
def binomial(*, successes: str = "k", trials: str = "n", bounds: Bounds = None) -> Model:
    """Create the model `successes ~ Binomial(trials, w)`, with `w` in [0, 1].

    The likelihood includes the binomial coefficient.
    """
    params = override_bounds({"w": (0, 1)}, bounds)
    return _make_binomial_model(_get_constant_probability, params, successes, trials, "binomial")


@check_argument_types
def power_retention(*, time: str = "t", successes: str = "k", trials: str = "n", bounds: Bounds = None) -> Model:
    """Create the model `successes ~ Binomial(trials, w1 time^-w2)`, with `w1, w2 >= 0`. The curve is clipped at 1.

    Myung (2003), Tutorial on maximum likelihood estimation, Journal of Mathematical Psychology, 47, 90-100. The
    likelihood includes the binomial coefficients, which that paper omits.
    """
    curve, params = partial(power_curve, time=time), override_bounds(_RETENTION_PARAMS, bounds)
    return _make_binomial_model(curve, params, successes, trials, "power retention")


@check_argument_types
def exponential_retention(*, time: str = "t", successes: str = "k", trials: str = "n", bounds: Bounds = None) -> Model:
    """Create the model `successes ~ Binomial(trials, w1 exp(-w2 time))`, otherwise the same as `power_retention`."""
    curve, params = partial(exponential_curve, time=time), override_bounds(_RETENTION_PARAMS, bounds)
    return _make_binomial_model(curve, params, successes, trials, "exponential retention")


@check_argument_types
def least_squares(curve: Curve, params: Mapping[str, Any], *, response: str = "y", name: str | None = None) -> Model:
    """Create the model `response ~ Normal(curve(p, d), sigma)`, whose maximum is the least-squares fit of `curve`.

    The estimate of `sigma` is the root mean squared error. An entry for `sigma` in `params` overrides its default.
    """
    return Model(
        partial(_compute_normal_loglik, curve, response),
        {**params, "sigma": params.get("sigma", Param(log=True))},
        simulate=partial(_sample_normal, curve, response),
        predict=curve,
        name=name or "least squares",
    )


def power_curve(p: Arrays, d: Arrays, time: str = "t") -> jax.Array:
    """Return `w1 time^-w2` for each row of `d`."""
    return p["w1"] * jnp.exp(-p["w2"] * jnp.log(d[time]))


def exponential_curve(p: Arrays, d: Arrays, time: str = "t") -> jax.Array:
    """Return `w1 exp(-w2 time)` for each row of `d`."""
    return p["w1"] * jnp.exp(-p["w2"] * d[time])


def _get_constant_probability(p: Arrays, d: Arrays) -> jax.Array:
    return p["w"]


def _make_binomial_model(
    curve: Curve, params: Mapping[str, Any], successes_column: str, trials_column: str, name: str
) -> Model:
    """Create a binomial model whose success probability is `curve(p, d)`, clipped at 1."""
    return Model(
        partial(_compute_binomial_loglik, curve, successes_column, trials_column),
        params,
        simulate=partial(_sample_binomial, curve, successes_column, trials_column),
        predict=partial(_compute_binomial_mean, curve, trials_column),
        name=name,
    )


def _compute_binomial_mean(curve: Curve, trials_column: str, p: Arrays, d: Arrays) -> jax.Array:
    return d[trials_column] * jnp.minimum(curve(p, d), 1)


def _compute_binomial_loglik(
    curve: Curve, successes_column: str, trials_column: str, p: Arrays, d: Arrays
) -> jax.Array:
    probability = curve(p, d)
    success_count, trial_count = d[successes_column], d[trials_column]
    failure_count = trial_count - success_count
    probability = jnp.where(probability > 1, 1.0, probability)
    log_coefficient = gammaln(trial_count + 1.0) - gammaln(success_count + 1.0) - gammaln(failure_count + 1.0)
    # Mask the logarithm's argument where its count is 0, so that the gradient is finite at a probability of 0 or 1.
    log_success = jnp.log(jnp.where(success_count > 0, probability, 1.0))
    log_failure = jnp.log1p(-jnp.where(failure_count > 0, probability, 0.0))
    return log_coefficient + success_count * log_success + failure_count * log_failure


def _sample_binomial(
    curve: Curve, successes_column: str, trials_column: str, key: jax.Array, p: Arrays, d: Arrays
) -> Arrays:
    return {successes_column: jax.random.binomial(key, d[trials_column], jnp.minimum(curve(p, d), 1)).astype(int)}


def _compute_normal_loglik(curve: Curve, response_column: str, p: Arrays, d: Arrays) -> jax.Array:
    return norm.logpdf(d[response_column], curve(p, d), p["sigma"])


def _sample_normal(curve: Curve, response_column: str, key: jax.Array, p: Arrays, d: Arrays) -> Arrays:
    row_count = len(next(iter(d.values())))
    return {response_column: curve(p, d) + p["sigma"] * jax.random.normal(key, (row_count,))}
