"""Choices between described options: delay discounting and prospect theory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxmle.models.argument_types import check_argument_types
from jaxmle.models.common import (
    Arrays,
    Bounds,
    compute_prospect_utility,
    make_binary_logits,
    override_bounds,
    require_option_count,
)
from jaxmle.specification import Param, Task, Trial, TrialModel

#: The default bounds of the discount rate, per unit of delay, and of the inverse temperature, per unit of money.
_DISCOUNTING_PARAMS = {"k": Param(1e-6, 10, log=True), "beta": (0, 10)}


@check_argument_types
def hyperbolic_discounting(
    *,
    choice: str = "chose_now",
    now: str = "amount_now",
    later: str = "amount_later",
    delay: str = "delay",
    labels: Sequence[Any] = (0, 1),
    missing: Sequence[Any] = (),
    bounds: Bounds = None,
) -> TrialModel:
    """Create the hyperbolic discounting model of a choice between an immediate and a delayed amount.

        value = later / (1 + k delay),    P(now) = sigmoid(beta (now - value))

    `k` is in [1e-6, 10] per unit of delay, and `beta` in [0, 10] per unit of money. It records `value`. Mazur (1987).

    Args:
        choice: The column of choices.
        now: The column of immediate amounts.
        later: The column of delayed amounts.
        delay: The column of delays.
        labels: The code in `choice` of the delayed amount, then that of the immediate one.
        missing: The codes in `choice` for a missed trial.
        bounds: Overrides of the default bounds, by parameter name.
    """
    run_trial = partial(_run_discounting_trial, _compute_hyperbolic_discount, choice, now, later, delay)
    params = override_bounds(_DISCOUNTING_PARAMS, bounds)
    return _make_binary_choice_model(run_trial, params, choice, labels, missing, "hyperbolic discounting")


@check_argument_types
def exponential_discounting(
    *,
    choice: str = "chose_now",
    now: str = "amount_now",
    later: str = "amount_later",
    delay: str = "delay",
    labels: Sequence[Any] = (0, 1),
    missing: Sequence[Any] = (),
    bounds: Bounds = None,
) -> TrialModel:
    """Create the exponential discounting model: `hyperbolic_discounting` with `value = later exp(-k delay)`.

    Samuelson (1937), The Review of Economic Studies, 4(2), 155.
    """
    run_trial = partial(_run_discounting_trial, _compute_exponential_discount, choice, now, later, delay)
    params = override_bounds(_DISCOUNTING_PARAMS, bounds)
    return _make_binary_choice_model(run_trial, params, choice, labels, missing, "exponential discounting")


def _compute_hyperbolic_discount(scaled_delay: jax.Array) -> jax.Array:
    return 1 / (1 + scaled_delay)


def _compute_exponential_discount(scaled_delay: jax.Array) -> jax.Array:
    return jnp.exp(-scaled_delay)


def _run_discounting_trial(
    compute_discount: Callable[[jax.Array], jax.Array],
    choice_column: str,
    now_column: str,
    later_column: str,
    delay_column: str,
    p: Arrays,
    state: None,
    t: Trial,
) -> None:
    discounted_value = t[later_column] * compute_discount(p["k"] * t[delay_column])
    t.choice(choice_column, make_binary_logits(p["beta"] * (t[now_column] - discounted_value)))
    t.record(value=discounted_value)


@check_argument_types
def prospect_theory(
    *,
    choice: str = "gamble",
    gain: str = "gain",
    loss: str = "loss",
    certain: str = "certain",
    chance: float | str = 0.5,
    labels: Sequence[Any] = (0, 1),
    missing: Sequence[Any] = (),
    bounds: Bounds = None,
) -> TrialModel:
    """Create the prospect theory model of a choice between a gamble and a sure amount, without probability weighting.

        u(x) = x^rho for a gain, and -lam |x|^rho for a loss
        P(gamble) = sigmoid(tau (chance u(gain) + (1 - chance) u(-|loss|) - u(certain)))

    `rho` is in [0, 2], `lam` in [0, 5] and `tau` in [0, 30]. It records `gamble_value` and `certain_value`.
    Sokol-Hessner, Hsu, Curley, Delgado, Camerer and Phelps (2009), PNAS, 106(13), 5035-5040.

    Args:
        choice: The column of choices.
        gain: The column of the gamble's gains.
        loss: The column of the gamble's losses, with either sign.
        certain: The column of sure amounts.
        chance: The probability of the gain, or the name of a column of probabilities.
        labels: The code in `choice` of the sure amount, then that of the gamble.
        missing: The codes in `choice` for a missed trial.
        bounds: Overrides of the default bounds, by parameter name.
    """
    params = override_bounds({"rho": (0, 2), "lam": (0, 5), "tau": (0, 30)}, bounds)
    run_trial = partial(_run_prospect_trial, choice, gain, loss, certain, chance)
    return _make_binary_choice_model(run_trial, params, choice, labels, missing, "prospect theory")


def _run_prospect_trial(
    choice_column: str,
    gain_column: str,
    loss_column: str,
    certain_column: str,
    probability_or_column: float | str,
    p: Arrays,
    state: None,
    t: Trial,
) -> None:
    gain_utility, loss_utility, certain_utility = (
        compute_prospect_utility(amount, p["rho"], p["lam"])
        for amount in (t[gain_column], -jnp.abs(t[loss_column]), t[certain_column])
    )
    gain_probability = t[probability_or_column] if isinstance(probability_or_column, str) else probability_or_column
    gamble_utility = gain_probability * gain_utility + (1 - gain_probability) * loss_utility
    t.choice(choice_column, make_binary_logits(p["tau"] * (gamble_utility - certain_utility)))
    t.record(gamble_value=gamble_utility, certain_value=certain_utility)


def _make_binary_choice_model(
    run_trial: Callable[..., None],
    params: dict[str, Any],
    choice_column: str,
    labels: Sequence[Any],
    missing: Sequence[Any],
    name: str,
) -> TrialModel:
    """Create a stateless model of one choice between two options."""
    task = Task(responses={choice_column: list(labels)}, missing=missing)
    require_option_count(task, choice_column, 2)
    return TrialModel(run_trial, params, task=task, name=name)
