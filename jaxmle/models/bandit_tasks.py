"""Bandit tasks and their designs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxmle.errors import ModelError, require_count, require_seed
from jaxmle.models.argument_types import check_argument_types
from jaxmle.models.common import design
from jaxmle.specification import Task, Trial

#: The win probabilities of a two-armed bandit for which `means` is not given.
_DEFAULT_WIN_PROBABILITIES = (0.8, 0.2)
#: The mean rewards of options A to D in the published ABCD task.
_ABCD_MEANS = (0.65, 0.35, 0.75, 0.25)
#: The number of training trials that offer each pair, by condition, in the published design.
_ABCD_TRAINING_COUNTS = {"baseline": {"AB": 60, "CD": 60}, "frequency": {"AB": 80, "CD": 40}}
#: The number of test trials that offer each pair, in either condition.
_ABCD_TEST_COUNTS = dict.fromkeys(["CA", "CB", "AD", "BD"], 20)


@check_argument_types
def bandit_task(
    means: Sequence[float] | None = None,
    *,
    sd: float | None = None,
    payoffs: tuple[float, float] = (0, 1),
    labels: Sequence[Any] | None = None,
    choice: str = "choice",
    reward: str = "reward",
    rt: str | None = None,
    offered: Sequence[str] = (),
    missing: Sequence[Any] = (),
    score_first: bool = True,
) -> Task:
    """Create a stationary multi-armed bandit task. Its design is `design(subjects, trials)`.

    Only `simulate` uses `means`, `sd` and `payoffs`.

    Args:
        means: Each option's win probability, or with `sd` its mean reward. Two options default to 0.8 and 0.2.
        sd: The standard deviation of normal rewards. Without it, a reward is one of `payoffs`.
        payoffs: The reward for a loss, then that for a win.
        labels: The codes of the options in `choice`. The default is 1, 2, ...
        choice: The column of choices.
        reward: The column of rewards.
        rt: A column of response times to score as well, for `delta_diffusion`.
        offered: Columns that name the available options. By default all are available.
        missing: The codes in `choice` for a missed trial. A missing value always marks one.
        score_first: Whether the first completed trial contributes to the likelihood.
    """
    if means is None and (labels is None or len(labels) == 2):
        means = _DEFAULT_WIN_PROBABILITIES
    if means is not None:
        labels = range(1, len(means) + 1) if labels is None else labels
        if len(labels) != len(means):
            raise ModelError(
                f"The task has {len(labels)} labels but {len(means)} means. `labels` and `means` must each have one "
                "entry per option."
            )
        if sd is None and not all(0 <= mean <= 1 for mean in means):
            raise ModelError(f"Without `sd`, `means` are win probabilities and must be in [0, 1], not {means}.")
    assert labels is not None
    sample_reward = None if means is None else partial(_sample_stationary_reward, choice, tuple(means), sd, payoffs)
    return Task(
        responses={choice: list(labels)} | ({rt: None} if rt else {}),
        offered={choice: list(offered)} if len(offered) else {},
        outcomes={reward: sample_reward},
        missing=missing,
        scored=None if score_first else _is_after_first_trial,
    )


def _sample_stationary_reward(
    choice_column: str,
    means: tuple[float, ...],
    sd: float | None,
    payoffs: tuple[float, float],
    key: jax.Array,
    t: Trial,
) -> jax.Array:
    mean = jnp.array(means, float)[t[choice_column]]
    return _sample_payoff(key, mean, payoffs) if sd is None else mean + sd * jax.random.normal(key)


def _sample_payoff(key: jax.Array, win_probability: jax.Array, payoffs: tuple[float, float]) -> jax.Array:
    loss_payoff, win_payoff = payoffs
    return jnp.where(jax.random.bernoulli(key, win_probability), float(win_payoff), float(loss_payoff))


def _is_after_first_trial(t: Trial) -> jax.Array:
    return jnp.logical_not(t.first)


@check_argument_types
def reversal_task(
    chance: float = 0.8, *, better: str = "better", payoffs: tuple[float, float] = (-1, 1), **settings: Any
) -> Task:
    """Create a probabilistic reversal learning task with two options.

    Reiter, Heinze, Schlagenhauf and Deserno (2017), Neuropsychopharmacology, 42(3), 628-637.

    Args:
        chance: The win probability of the better option. That of the other is `1 - chance`.
        better: The column that names the better option on each trial. Only `simulate` reads it.
        payoffs: The reward for a loss, then that for a win.
        settings: Other keywords of `bandit_task`.
    """
    task = bandit_task((chance, 1 - chance), **settings)
    choice_column, labels = next(iter(task.responses.items()))
    (reward_column,) = task.outcomes
    sample_reward = partial(_sample_reversal_reward, choice_column, better, chance, payoffs)
    return replace(task, outcomes={reward_column: sample_reward}, labels={better: labels or ()})


def _sample_reversal_reward(
    choice_column: str,
    better_column: str,
    better_win_probability: float,
    payoffs: tuple[float, float],
    key: jax.Array,
    t: Trial,
) -> jax.Array:
    chose_better = t[choice_column] == t[better_column]
    return _sample_payoff(key, jnp.where(chose_better, better_win_probability, 1 - better_win_probability), payoffs)


@check_argument_types
def reversal_design(
    subjects: int, trials: int = 160, reversals: Sequence[int] = (56, 71, 91, 106, 126)
) -> pd.DataFrame:
    """Create the design of `reversal_task`, with the columns `subject`, `trial` and `better`.

    `better` starts at 1, and switches between 1 and 2 on each trial in `reversals`.
    """
    table = design(subjects, trials)
    return table.assign(better=1 + np.searchsorted(np.sort(reversals), table["trial"], side="right") % 2)


def abcd_task(*, sd: float | None = 0.43, offered: Sequence[str] = ("option1", "option2"), **settings: Any) -> Task:
    """Create the ABCD task, which offers pairs of four options with mean rewards of 0.65, 0.35, 0.75 and 0.25.

    Don, Otto, Cornwall, Davis and Worthy (2019), Cognition, 193, 104042.

    Args:
        sd: The standard deviation of the rewards. None gives rewards of 0 or 1.
        offered: The columns that name the available options. A code of 0 means all four, unless 0 is a label.
        settings: Other keywords of `bandit_task`.
    """
    task = bandit_task(_ABCD_MEANS, sd=sd, offered=offered, **settings)
    return task if 0 in next(iter(task.column_labels.values())) else replace(task, all_offered=[0])


@check_argument_types
def abcd_design(subjects: int, condition: str = "frequency", *, seed: int = 0) -> pd.DataFrame:
    """Create the design of `abcd_task`: 200 trials per subject, shuffled within each phase.

    The columns are `subject`, `trial`, `train`, `pair`, `option1` and `option2`. The 120 training trials offer AB and
    CD 80 and 40 times under `"frequency"`, and 60 times each under `"baseline"`. The 80 test trials offer CA, CB, AD
    and BD 20 times each.
    """
    if condition not in _ABCD_TRAINING_COUNTS:
        raise ModelError(f"`condition` must be one of {list(_ABCD_TRAINING_COUNTS)}, not {condition!r}.")
    pair_counts = _ABCD_TRAINING_COUNTS[condition] | _ABCD_TEST_COUNTS
    training_trial_count = sum(_ABCD_TRAINING_COUNTS[condition].values())

    rng = np.random.default_rng(require_seed(seed))
    sorted_pair_indices = np.repeat(np.arange(len(pair_counts)), list(pair_counts.values()))
    phases = np.split(
        np.tile(sorted_pair_indices, (require_count(subjects, "subjects"), 1)), [training_trial_count], axis=1
    )
    pair_indices = np.hstack([rng.permuted(phase, axis=1) for phase in phases]).ravel()

    pair_options = np.array([["ABCD".index(letter) + 1 for letter in pair] for pair in pair_counts])
    table = design(subjects, len(sorted_pair_indices))
    return table.assign(
        train=(table["trial"] <= training_trial_count).astype(int),
        pair=np.array(list(pair_counts))[pair_indices],
        option1=pair_options[pair_indices, 0],
        option2=pair_options[pair_indices, 1],
    )
