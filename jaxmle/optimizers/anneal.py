"""Simulated annealing (Kirkpatrick, Gelatt and Vecchi, 1983), which takes one value per step and no gradient.

Proposals are accepted by the Metropolis rule, at a temperature that decreases geometrically.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxmle.specification.bounds import compute_step_box, is_boxed

#: The fractions of the steps that measure the initial temperature, and that only descend, from the best point.
WARM_UP_FRACTION, GREEDY_FRACTION = 0.05, 0.15
#: The initial temperature as a multiple of the warm-up's geometric mean change, so that most moves are accepted then.
INITIAL_TEMPERATURE_FACTOR = 10
#: In units of the objective. Cooling ends here, far below a difference in log-likelihood that matters.
MIN_TEMPERATURE = 0.01
#: The final temperature is at most this fraction of the initial one, for an objective whose changes are all small.
MAX_TEMPERATURE_RATIO = 1e-2
#: Step lengths are log-uniform below a variable's scale, over the first number of decades at the start. The second is
#: added by the end, to locate the minimum more precisely.
INITIAL_DECADE_COUNT, ADDED_DECADE_COUNT = 2, 3
#: Each variable moves with a probability that is uniform over two units from minus this. So at least 35% of proposals
#: move only one variable and 15% move all, which suits separable and coupled variables alike.
MOVE_PROBABILITY_OFFSET = 0.7


class Schedule(NamedTuple):
    """The arguments of `annealing`."""

    steps: int
    temperature: float | None
    seed: int


class AnnealingState(NamedTuple):
    x: Array  # the best point so far
    value: Array
    current: Array  # the point that moves are made from
    current_value: Array
    trial: Array  # the point to evaluate next
    scale: Array  # each unbounded variable's magnitude at the start
    log_change_sum: Array  # the sum of the logs of the warm-up's changes in value
    change_count: Array
    key: Array
    evaluation_count: Array
    done: Array


def draw_uniform(key: Array, counter: Array, count: int) -> Array:
    """Return `count` numbers in [0, 1). Unlike `jax.random`, it uses only what the native back end compiles."""
    stream = _hash_bits(key ^ _hash_bits(counter.astype(jnp.uint32)))
    return (_hash_bits(stream ^ _hash_bits(~jnp.arange(count, dtype=jnp.uint32))) >> 8).astype(float) * 2.0**-24


def _hash_bits(bits: Array) -> Array:
    """Return the 32-bit finalizer of MurmurHash3, a bijection in which each bit of the result depends on all `bits`."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def init(x: Array, schedule: Schedule) -> AnnealingState:
    """Return the state at the start `x`. The run's random numbers depend only on `schedule.seed` and `x`."""
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
    key = _hash_bits(_hash_bits(jnp.uint32(schedule.seed % 2**32)) + bits.sum(dtype=jnp.uint32))
    zero, count = jnp.zeros((), x.dtype), jnp.zeros((), int)
    scale = jnp.where(x == 0, 1, jnp.abs(x))
    return AnnealingState(x, zero + jnp.inf, x, zero + jnp.inf, x, scale, zero, count, key, count, count > 0)


def step(state: AnnealingState, value: Array, lower: Array, upper: Array, schedule: Schedule) -> AnnealingState:
    """Accept or reject `state.trial`, whose objective is `value`, and choose the next trial."""
    size, progress = len(state.x), state.evaluation_count / schedule.steps
    draws = draw_uniform(state.key, state.evaluation_count, 2 * size + 3).astype(state.x.dtype)
    scalar_draws, variable_draws, direction = draws[:3], draws[3 : 3 + size], 2 * draws[3 + size :] - 1
    acceptance_draw, length_draw, probability_draw = scalar_draws

    value = jnp.where(jnp.isfinite(value), value, jnp.inf)
    increase = value - state.current_value
    is_measured = (progress < WARM_UP_FRACTION) & jnp.isfinite(increase) & (increase != 0)
    log_change_sum = state.log_change_sum + jnp.where(is_measured, jnp.log(jnp.abs(increase)), 0)
    change_count = state.change_count + is_measured
    initial_temperature = schedule.temperature or (
        INITIAL_TEMPERATURE_FACTOR * jnp.exp(log_change_sum / jnp.maximum(change_count, 1))
    )
    cooling_progress = progress / (1 - GREEDY_FRACTION)
    temperature_ratio = jnp.minimum(MIN_TEMPERATURE / initial_temperature, MAX_TEMPERATURE_RATIO)
    temperature = initial_temperature * temperature_ratio**cooling_progress
    is_accepted = (increase <= -temperature * jnp.log(acceptance_draw)) | jnp.isinf(state.current_value)
    x, best_value = optax.tree.where(value <= state.value, (state.trial, value), (state.x, state.value))
    chain = optax.tree.where(is_accepted, (state.trial, value), (state.current, state.current_value))
    current, current_value = optax.tree.where(progress >= 1 - GREEDY_FRACTION, (x, best_value), chain)

    # Moves are of every length at every temperature, and of one variable or of many.
    scale = jnp.where(is_boxed(lower, upper), upper - lower, jnp.maximum(state.scale, jnp.abs(x)))
    is_moving = variable_draws == variable_draws.min()
    is_moving |= variable_draws < 2 * probability_draw - MOVE_PROBABILITY_OFFSET
    change = direction * scale * 10 ** (-length_draw * (INITIAL_DECADE_COUNT + ADDED_DECADE_COUNT * progress**2))
    trial = jnp.clip(current + jnp.where(is_moving, change, 0), *compute_step_box(current, lower, upper))
    done = state.evaluation_count + 1 >= schedule.steps
    return state._replace(
        x=x,
        value=best_value,
        current=current,
        current_value=current_value,
        trial=jnp.where(done, x, trial),
        log_change_sum=log_change_sum,
        change_count=change_count,
        evaluation_count=state.evaluation_count + 1,
        done=done,
    )
