"""The two-step task, and the hybrid of model-based and model-free learning."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.stats import gamma, norm

from jaxmle.errors import ModelError, require_seed
from jaxmle.models.argument_types import check_argument_types
from jaxmle.models.common import (
    Arrays,
    Bounds,
    design,
    get_task_columns,
    make_binary_logits,
    make_constant_state,
    override_bounds,
    require_option_count,
)
from jaxmle.specification import Param, Task, Trial, TrialModel

#: The reflecting boundaries of the reward probabilities' random walk, from Daw et al. (2011).
_MIN_REWARD_PROBABILITY, _MAX_REWARD_PROBABILITY = 0.25, 0.75
#: The gamma prior on the inverse temperature, from Kool, Cushman and Gershman (2016).
_BETA_PRIOR_SHAPE, _BETA_PRIOR_SCALE = 4.82, 0.88
#: The normal prior on either stickiness parameter, from the same paper.
_STICKINESS_PRIOR_MEAN, _STICKINESS_PRIOR_SD = 0.15, 1.42


@check_argument_types
def two_step(
    task: Task | None = None,
    *,
    stick: bool = False,
    resp_stick: bool = False,
    priors: bool = False,
    common: float = 0.7,
    bounds: Bounds = None,
) -> TrialModel:
    """Create the hybrid model of the two-step task. `.fix(w=1)` is purely model-based, and `.fix(w=0)` model-free.

    On a trial with choices `a` and `b`, second-stage state `s` and reward `r`:

        MB[j] = sum over states s' of P(s' | j) max(Q2[s'])
        P(a) = softmax(beta (w MB + (1 - w) Q1 + stick M + resp_stick R)),    P(b) = softmax(beta Q2[s])
        d1 = Q2[s, b] - Q1[a],    d2 = r - Q2[s, b],    Q1[a] += alpha (d1 + lam d2),    Q2[s, b] += alpha d2

    The values start at 0. `P(s' | j)` is `common` for the mapping of options to states that has been observed more
    often, and 0.5 at a tie. `M` indicates the previous first-stage choice, and `R` the option that is shown on the
    previously chosen side. `beta` is in [0, 20]; `alpha`, `lam` and `w` in [0, 1]; `stick` and `resp_stick` in
    [-20, 20]. It records the chosen option's `model_based` and `model_free` values, and the prediction errors `error1`
    and `error2`. Kool, Cushman and Gershman (2016), PLoS Computational Biology, 12(8), e1005090.

    Args:
        task: The default is `two_step_task()`.
        stick: Whether to fit choice stickiness, the bonus for repeating an option.
        resp_stick: Whether to fit response stickiness, the bonus for repeating a side.
        priors: Whether to use that paper's priors: Gamma(shape 4.82, scale 0.88) on `beta`, and Normal(0.15, 1.42) on
            `stick` and `resp_stick`.
        common: The probability that the learner assigns to the common transition.
        bounds: Overrides of the default bounds, by parameter name. An override also replaces the parameter's prior.
    """
    task = two_step_task() if task is None else task
    columns = get_task_columns(task, "two_step_task()", ["choice1", "choice2"], ["state2", "reward"])
    choice1_column, choice2_column, state2_column, _ = columns
    require_option_count(task, choice1_column, 2)
    require_option_count(task, choice2_column, 2)
    if len(state_labels := task.labels.get(state2_column, ())) != 2:
        raise ModelError(
            f"`task.labels` must have 2 labels for the second-stage state {state2_column!r}, not {list(state_labels)}."
        )
    other_columns = [column for column in task.labels if column not in columns]
    if resp_stick and len(other_columns) != 1:
        raise ModelError(
            "With resp_stick=True, `task.labels` must name exactly one other column, which holds the option shown on "
            f"the left. Its other columns are {other_columns}."
        )

    beta = Param(0, 20, prior=_compute_beta_log_prior if priors else None)
    stickiness = Param(-20, 20, start=(-1, 1), prior=_compute_stickiness_log_prior if priors else None)
    params = {"beta": beta, "alpha": (0, 1), "lam": (0, 1), "w": (0, 1)}
    if stick:
        params["stick"] = stickiness
    if resp_stick:
        params["resp_stick"] = stickiness
    return TrialModel(
        partial(_run_two_step_trial, columns, other_columns[0] if resp_stick else None, common),
        override_bounds(params, bounds),
        task=task,
        init=partial(make_constant_state, [2, 4, (), (), ()], 0.0),
        name="two-step hybrid",
    )


def _run_two_step_trial(
    columns: tuple[str, ...],
    left_column: str | None,
    common_probability: float,
    p: Arrays,
    state: tuple[jax.Array, ...],
    t: Trial,
) -> tuple[jax.Array, ...]:
    """Run both stages of one trial, and return the next state. `a`, `s` and `b` are as in `two_step`.

    The state has five entries:

    - `q1`, of shape (2,): the model-free values of the first-stage options.
    - `q2`, of shape (4,): the values of the first state's two options, then of the second state's.
    - `transition_evidence`: the count of transitions from option i to state i, minus the count of the others.
    - `previous_option` and `previous_side`: the previous first-stage choice as -1 or 1, and initially 0.
    """
    choice1_column, choice2_column, state2_column, reward_column = columns
    q1, q2, transition_evidence, previous_option, previous_side = state
    state0_value, state1_value = jnp.maximum(q2[0], q2[1]), jnp.maximum(q2[2], q2[3])
    # Each difference is the second option's value minus the first's.
    model_based_difference = (
        (2 * common_probability - 1) * jnp.sign(transition_evidence) * (state1_value - state0_value)
    )
    value_difference = p["w"] * model_based_difference + (1 - p["w"]) * (q1[1] - q1[0])
    if "stick" in p:
        value_difference += p["stick"] * previous_option
    if left_column is not None:
        value_difference += p["resp_stick"] * previous_side * _encode_sign(t[left_column])
    a = t.choice(choice1_column, make_binary_logits(p["beta"] * value_difference))
    s = t.outcome(state2_column)
    b = t.choice(choice2_column, make_binary_logits(p["beta"] * jnp.where(s == 0, q2[1] - q2[0], q2[3] - q2[2])))

    stage2_value = q2[2 * s + b]
    error1, error2 = stage2_value - q1[a], t.outcome(reward_column) - stage2_value
    model_based_value = (state0_value + state1_value + _encode_sign(a) * model_based_difference) / 2
    t.record(model_based=model_based_value, model_free=q1[a], error1=error1, error2=error2)
    return (
        q1.at[a].add(p["alpha"] * (error1 + p["lam"] * error2)),
        q2.at[2 * s + b].add(p["alpha"] * error2),
        transition_evidence + _encode_sign(a) * _encode_sign(s),
        _encode_sign(a) if "stick" in p else previous_option,
        previous_side if left_column is None else _encode_sign(a) * _encode_sign(t[left_column]),
    )


def _encode_sign(index: jax.Array) -> jax.Array:
    """Map the indices 0 and 1 to -1.0 and 1.0."""
    return 2.0 * index - 1


def _compute_beta_log_prior(beta: jax.Array) -> jax.Array:
    return gamma.logpdf(beta, _BETA_PRIOR_SHAPE, scale=_BETA_PRIOR_SCALE)


def _compute_stickiness_log_prior(stickiness: jax.Array) -> jax.Array:
    return norm.logpdf(stickiness, _STICKINESS_PRIOR_MEAN, _STICKINESS_PRIOR_SD)


@check_argument_types
def two_step_task(
    *,
    common: float = 0.7,
    drift: float = 0.025,
    choice1: str = "choice1",
    state2: str = "state2",
    choice2: str = "choice2",
    reward: str = "reward",
    left: str = "stim_left",
    labels: Sequence[Any] = (1, 2),
    states: Sequence[Any] | None = None,
    missing: Sequence[Any] = (-1,),
    partial_trials: bool = False,
) -> Task:
    """Create the two-step task: two options lead to two states, each with two options that pay 0 or 1.

    The four reward probabilities start uniformly in [0.25, 0.75], and follow Gaussian random walks that reflect at
    those boundaries. Daw, Gershman, Seymour, Dayan and Dolan (2011), Neuron, 69(6), 1204-1215.

    Args:
        common: The probability that the first option leads to the first state, and the second to the second.
        drift: The standard deviation of a step of the random walk.
        choice1: The column of first-stage choices.
        state2: The column of second-stage states.
        choice2: The column of second-stage choices.
        reward: The column of rewards.
        left: The column that names the first-stage option shown on the left. Only `resp_stick` reads it.
        labels: The codes of the two options, at either stage.
        states: The codes of the two states, if they differ from `labels`.
        missing: The codes for a response timeout.
        partial_trials: Whether to score the first choice of a trial whose second was missed. The published fits do not.
    """
    return Task(
        responses={choice1: list(labels), choice2: list(labels)},
        outcomes={
            state2: partial(_sample_transition, choice1, common),
            reward: partial(_sample_reward, state2, choice2),
        },
        labels={state2: list(labels if states is None else states), left: list(labels)},
        missing=missing,
        partial=partial_trials,
        env=(_init_reward_probabilities, partial(_step_reward_probabilities, drift)),
    )


@check_argument_types
def two_step_design(subjects: int, trials: int = 125, *, seed: int = 0) -> pd.DataFrame:
    """Create the design of `two_step_task`: the columns `subject`, `trial` and `stim_left`, a random 1 or 2."""
    table = design(subjects, trials)
    return table.assign(stim_left=np.random.default_rng(require_seed(seed)).integers(1, 3, len(table)))


def _sample_transition(choice1_column: str, common_probability: float, key: jax.Array, t: Trial) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key, common_probability), t[choice1_column], 1 - t[choice1_column])


def _sample_reward(state2_column: str, choice2_column: str, key: jax.Array, t: Trial) -> jax.Array:
    return jax.random.bernoulli(key, t.env[t[state2_column], t[choice2_column]]).astype(int)


def _init_reward_probabilities(key: jax.Array) -> jax.Array:
    """Draw the initial environment state: reward probabilities of shape (states, options)."""
    return jax.random.uniform(key, (2, 2), minval=_MIN_REWARD_PROBABILITY, maxval=_MAX_REWARD_PROBABILITY)


def _step_reward_probabilities(step_sd: float, key: jax.Array, probabilities: jax.Array, t: Trial) -> jax.Array:
    """Advance the reflected Gaussian random walk of `probabilities` by one step."""
    width = _MAX_REWARD_PROBABILITY - _MIN_REWARD_PROBABILITY
    offsets = probabilities + step_sd * jax.random.normal(key, (2, 2)) - _MIN_REWARD_PROBABILITY
    return _MAX_REWARD_PROBABILITY - jnp.abs(offsets % (2 * width) - width)
