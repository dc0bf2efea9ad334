"""The first-passage time distribution of a Wiener process between two absorbing boundaries."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

#: The normalized time `t / a^2` at which the large-time series replaces the small-time series. The truncation error of
#: either is below 2e-15 there.
_SERIES_CROSSOVER_TIME = 1 / 3
#: The iteration limit of the rejection sampler. Its acceptance rate is at least 1/2, so only invalid parameters reach
#: the limit.
_MAX_PROPOSAL_COUNT = 100


def wiener_logpdf(t: ArrayLike, upper: ArrayLike, v: ArrayLike, a: ArrayLike, z: ArrayLike) -> jax.Array:
    """Return the joint log-density of a decision time and a boundary. For `t <= 0` it is -inf, with zero gradient.

    A diffusion with drift `v` and unit variance starts at `z a`, between boundaries at 0 and `a`. With `u = t / a^2`,
    the density at the lower boundary is `exp(-v a z - v^2 t / 2) g(u, z) / a^2`, where

        g(u, z) = (2 pi u^3)^(-1/2) * sum over all k of (z + 2k) exp(-(z + 2k)^2 / (2u))      for small times
                = pi * sum over k >= 1 of k exp(-k^2 pi^2 u / 2) sin(k pi z)                  for large times

    At the upper boundary, `-v` replaces `v` and `1 - z` replaces `z`. The leading exponential is kept in log space to
    avoid underflow. The arguments broadcast. Navarro and Fuss (2009), Journal of Mathematical Psychology, 53, 222-230.

    Args:
        t: The decision time, excluding any non-decision time.
        upper: True or 1 for the upper boundary.
        v: The drift.
        a: The boundary separation.
        z: The starting point as a fraction of `a`, strictly between 0 and 1.
    """
    t, upper, v, a, z = map(jnp.asarray, (t, upper, v, a, z))
    is_in_support = ~(t <= 0)  # True for NaN, which then propagates
    t = jnp.where(is_in_support, t, 1.0)
    # Reflect the process so that the absorbing boundary is the lower one.
    w, reflected_drift = jnp.where(upper, 1 - z, z), jnp.where(upper, -v, v)
    u, inverse_u = t * a**-2.0, a**2 / t
    is_small_time = u < _SERIES_CROSSOVER_TIME

    # Each series is divided by its leading exponential, which leaves polynomials in these two exponentials. The
    # small-time series has the terms k = -2 to 2. The large-time series has k = 1 to 4, and uses only `q1`.
    q1 = jnp.exp(jnp.where(is_small_time, -2 * (1 - w) * inverse_u, -(math.pi**2) / 2 * u))
    q2 = jnp.exp(-2 * (1 + w) * inverse_u)
    small_time_sum = w + q1 * (w - 2 + (w - 4) * q1**2 * q2) + q2 * (w + 2 + (w + 4) * q2**2 * q1)
    sine, cosine = jnp.sin(math.pi * z), jnp.cos(math.pi * z)
    even_terms = 4 * cosine * q1**3 + 16 * cosine * (2 * cosine**2 - 1) * q1**15
    large_time_sum = 1 + 3 * (4 * cosine**2 - 1) * q1**8 + jnp.where(upper, -even_terms, even_terms)

    leading_exponent = jnp.where(is_small_time, -(w**2) / 2 * inverse_u, -(math.pi**2) / 2 * u)
    series_factor = jnp.where(
        is_small_time,
        small_time_sum * inverse_u * jnp.sqrt(inverse_u / (2 * math.pi)),
        math.pi * sine * large_time_sum,
    )
    log_density = leading_exponent + jnp.log(series_factor * a**-2.0) - reflected_drift * a * w - v**2 / 2 * t
    return jnp.where(is_in_support, log_density, -jnp.inf)


class _SamplerState(NamedTuple):
    """The rejection sampler's loop state. All but `proposal_count` have the parameters' broadcast shape."""

    proposal_count: jax.Array
    is_pending: jax.Array
    time: jax.Array
    is_upper: jax.Array


def wiener_sample(key: jax.Array, v: ArrayLike, a: ArrayLike, z: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Draw exact samples of `(t, upper)` from `wiener_logpdf`, in the broadcast shape of `v`, `a` and `z`.

    The method is rejection sampling. A proposal is the first passage to one boundary in the absence of the other,
    whose time is inverse Gaussian. It is accepted with the probability that such a path has not reached the other
    boundary first.
    """
    v, a, z = jnp.broadcast_arrays(*(jnp.asarray(value, float) for value in (v, a, z)))
    # The probability of ever reaching each boundary in the absence of the other.
    lower_weight, upper_weight = (jnp.exp(2 * a * jnp.minimum(drift, 0)) for drift in (-v * z, v * (1 - z)))

    def should_continue(state: _SamplerState) -> jax.Array:
        return state.is_pending.any() & (state.proposal_count < _MAX_PROPOSAL_COUNT)

    def draw_proposal(state: _SamplerState) -> _SamplerState:
        uniform_key, normal_key = jax.random.split(jax.random.fold_in(key, state.proposal_count))
        boundary_uniform, root_uniform, acceptance_uniform = jax.random.uniform(uniform_key, (3, *v.shape))
        is_upper = boundary_uniform * (lower_weight + upper_weight) < upper_weight
        distance = a * jnp.where(is_upper, 1 - z, z)
        time = _compute_passage_time(distance, jnp.abs(v), jax.random.normal(normal_key, v.shape) ** 2, root_uniform)
        proposal_log_density = (
            jnp.log(distance / jnp.sqrt(2 * math.pi * time**3))
            - (distance - jnp.where(is_upper, v, -v) * time) ** 2 / 2 / time
        )
        is_rejected = jnp.log(acceptance_uniform) > wiener_logpdf(time, is_upper, v, a, z) - proposal_log_density
        return _SamplerState(
            state.proposal_count + 1,
            state.is_pending & is_rejected,
            jnp.where(state.is_pending, time, state.time),
            jnp.where(state.is_pending, is_upper, state.is_upper),
        )

    initial_state = _SamplerState(jnp.array(0), jnp.ones(v.shape, bool), jnp.zeros(v.shape), jnp.zeros(v.shape, bool))
    final_state = jax.lax.while_loop(should_continue, draw_proposal, initial_state)
    return final_state.time, final_state.is_upper


def _compute_passage_time(distance: jax.Array, speed: jax.Array, chi2: jax.Array, uniform: jax.Array) -> jax.Array:
    """Transform a chi-square(1) variate and a uniform one into an inverse Gaussian first-passage time.

    `uniform` selects one of the two roots of `(distance - speed t)^2 / t = chi2`. `speed`, the absolute drift, may be
    0. Michael, Schucany and Haas (1976), The American Statistician, 30(2), 88-90.
    """
    smaller_root = 2 * distance**2 / (2 * distance * speed + chi2 + jnp.sqrt(chi2 * (chi2 + 4 * distance * speed)))
    selects_smaller_root = uniform * (distance + speed * smaller_root) <= distance
    return jnp.where(selects_smaller_root, smaller_root, (distance / speed) ** 2 / smaller_root)
