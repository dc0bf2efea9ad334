"""The Iowa Gambling Task and two models of it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import pandas as pd

from jaxmle.models.argument_types import check_argument_types
from jaxmle.models.common import (
    Arrays,
    Bounds,
    compute_inverse_temperature,
    compute_prospect_utility,
    count_options,
    design,
    get_task_columns,
    make_constant_state,
    override_bounds,
    require_option_count,
)
from jaxmle.specification import Task, Trial, TrialModel

#: The number of cards in each deck of the traditional payoff schedule.
_DECK_SIZE = 40
#: The gain on every card of decks A to D.
_DECK_GAINS = (100, 100, 50, 50)
#: The loss on each card of decks A to D, ten cards to a line.
_CARD_LOSSES = (
    (0, 0, 150, 0, 300, 0, 200, 0, 250, 350,
     0, 350, 0, 250, 200, 0, 300, 150, 0, 0,
     0, 300, 0, 350, 0, 200, 250, 150, 0, 0,
     350, 200, 250, 0, 0, 0, 150, 300, 0, 0),
    tuple(1250 * (card in (9, 14, 21, 32)) for card in range(1, _DECK_SIZE + 1)),
    (0, 0, 50, 0, 50, 0, 50, 0, 50, 50,
     0, 25, 75, 0, 0, 0, 25, 75, 0, 50,
     0, 0, 0, 50, 25, 50, 0, 0, 75, 50,
     0, 0, 0, 25, 25, 0, 75, 0, 50, 75),
    tuple(250 * (card in (10, 20, 29, 35)) for card in range(1, _DECK_SIZE + 1)),
)  # fmt: skip
_DECK_COUNT = len(_DECK_GAINS)
#: The default bounds of the utility exponent, the loss aversion, the learning rate and the choice consistency.
_PVL_PARAMS = {"A": (0, 1), "lam": (0, 5), "a": (0, 1), "c": (0, 5)}


@check_argument_types
def pvl_delta(task: Task | None = None, *, unit: float = 100, bounds: Bounds = None) -> TrialModel:
    """Create the prospect valence learning model with the delta rule (PVL-Delta).

        x = (gain - |loss|) / unit,    u = x^A for a gain, and -lam |x|^A for a loss
        P(deck) = softmax((3^c - 1) E),    E[deck] += a (u - E[deck])

    `E` starts at 0. `A` and `a` are in [0, 1], and `lam` and `c` in [0, 5]. It records `values`, the chosen deck's
    `value`, the `utility` and the prediction `error`. Ahn, Busemeyer, Wagenmakers and Stout (2008), Cognitive Science,
    32(8), 1376-1402.

    Args:
        task: A choice of deck, its gain and its loss, which may have either sign. The default is `gambling_task()`.
        unit: The amount by which net outcomes are divided.
        bounds: Overrides of the default bounds, by parameter name.
    """
    params = override_bounds(_PVL_PARAMS, bounds)
    return _make_gambling_model("PVL-Delta", _run_pvl_delta_trial, params, task, unit, state_array_count=1)


def _run_pvl_delta_trial(
    columns: tuple[str, ...], unit: float, p: Arrays, state: tuple[jax.Array], t: Trial
) -> tuple[jax.Array]:
    (expectancies,) = state
    _, _, expectancies = _choose_deck_and_update(columns, unit, p, expectancies, expectancies, t)
    return (expectancies,)


@check_argument_types
def vpp(task: Task | None = None, *, unit: float = 100, bounds: Bounds = None) -> TrialModel:
    """Create the value-plus-perseverance model: `pvl_delta` combined with a decaying tendency to stay or to switch.

        P(deck) = softmax((3^c - 1) (w E + (1 - w) S)),    S *= K for every deck,    S[deck] += epP if x >= 0 else epN

    `S` starts at 0. `epP` and `epN` are in [-1, 1], and `K` and `w` in [0, 1]. It takes the arguments of `pvl_delta`,
    and also records `perseverance`. Worthy et al. (2013).
    """
    params = override_bounds(_PVL_PARAMS | {"epP": (-1, 1), "epN": (-1, 1), "K": (0, 1), "w": (0, 1)}, bounds)
    return _make_gambling_model("VPP", _run_vpp_trial, params, task, unit, state_array_count=2)


def _run_vpp_trial(
    columns: tuple[str, ...], unit: float, p: Arrays, state: tuple[jax.Array, jax.Array], t: Trial
) -> tuple[jax.Array, jax.Array]:
    expectancies, perseverance = state
    decision_values = p["w"] * expectancies + (1 - p["w"]) * perseverance
    deck, net_outcome, expectancies = _choose_deck_and_update(columns, unit, p, expectancies, decision_values, t)
    t.record(perseverance=perseverance)
    return expectancies, (p["K"] * perseverance).at[deck].add(jnp.where(net_outcome < 0, p["epN"], p["epP"]))


def _choose_deck_and_update(
    columns: tuple[str, ...], unit: float, p: Arrays, expectancies: jax.Array, decision_values: jax.Array, t: Trial
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Choose a deck by a softmax of `decision_values`, and apply the delta rule to `expectancies`.

    Both arrays have shape (decks,). `columns` names the deck, gain and loss columns.

    Returns:
        The deck's index, its net outcome divided by `unit`, and the updated expectancies.
    """
    deck_column, gain_column, loss_column = columns
    deck = t.choice(deck_column, compute_inverse_temperature(p) * decision_values)
    net_outcome = (t.outcome(gain_column) - jnp.abs(t.outcome(loss_column))) / unit
    utility = compute_prospect_utility(net_outcome, p["A"], p["lam"])
    prediction_error = utility - expectancies[deck]
    t.record(values=expectancies, value=expectancies[deck], utility=utility, error=prediction_error)
    return deck, net_outcome, expectancies.at[deck].add(p["a"] * prediction_error)


def _make_gambling_model(
    name: str,
    run_trial: Callable[..., Any],
    params: dict[str, Any],
    task: Task | None,
    unit: float,
    *,
    state_array_count: int,
) -> TrialModel:
    """Create a model whose state is `state_array_count` arrays of shape (decks,), all initially zero."""
    task = gambling_task() if task is None else task
    columns = get_task_columns(task, "gambling_task()", ["deck"], ["gain", "loss"])
    init = partial(make_constant_state, [count_options(task, columns[0])] * state_array_count, 0.0)
    return TrialModel(partial(run_trial, columns, unit), params, task=task, init=init, name=name)


@check_argument_types
def gambling_task(
    *,
    deck: str = "deck",
    gain: str = "gain",
    loss: str = "loss",
    labels: Sequence[Any] = (1, 2, 3, 4),
    missing: Sequence[Any] = (),
) -> Task:
    """Create the Iowa Gambling Task. `simulate` cycles through the traditional four decks of 40 cards in order.

    A and B pay 100 a card and lose 1,250 in every ten. C and D pay 50 and lose 250. Losses are negative. This is the
    schedule of the Fridberg and Maia studies in Steingroever et al. (2015), Journal of Open Psychology Data, 3(1), e5.

    Args:
        deck: The column of choices.
        gain: The column of amounts won.
        loss: The column of amounts lost.
        labels: The codes of decks A to D in `deck`.
        missing: The codes in `deck` for a missed trial.
    """
    task = Task(
        responses={deck: list(labels)},
        outcomes={gain: partial(_get_card_gain, deck), loss: partial(_get_card_loss, deck)},
        missing=missing,
        env=(_init_draw_counts, partial(_increment_draw_count, deck)),
    )
    require_option_count(task, deck, _DECK_COUNT)
    return task


def gambling_design(subjects: int, trials: int = 100) -> pd.DataFrame:
    """Create the design of `gambling_task`, with the columns `subject` and `trial`. The usual length is the default."""
    return design(subjects, trials)


def _init_draw_counts(key: jax.Array) -> jax.Array:
    """Return the initial environment state: the number of cards drawn from each deck."""
    return jnp.zeros(_DECK_COUNT, int)


def _increment_draw_count(deck_column: str, key: jax.Array, draw_counts: jax.Array, t: Trial) -> jax.Array:
    """Advance the chosen deck by one card, unless the trial was missed."""
    return draw_counts.at[t[deck_column]].add(jnp.asarray(t.going, int))


def _get_card_gain(deck_column: str, key: jax.Array, t: Trial) -> jax.Array:
    return jnp.array(_DECK_GAINS)[t[deck_column]]


def _get_card_loss(deck_column: str, key: jax.Array, t: Trial) -> jax.Array:
    return -jnp.array(_CARD_LOSSES)[t[deck_column], t.env[t[deck_column]] % _DECK_SIZE]
