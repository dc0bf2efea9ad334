"""Learning rules for bandit tasks. Each is a value update that plugs into one shared trial function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypedDict, Unpack

import jax
import jax.numpy as jnp

from jaxmle.errors import ModelError
from jaxmle.models.bandit_tasks import abcd_task, bandit_task
from jaxmle.models.common import (
    Arrays,
    Bounds,
    compute_inverse_temperature,
    count_options,
    get_task_columns,
    make_constant_state,
    override_bounds,
)
from jaxmle.specification import Task, Trial, TrialModel

#: The default bounds under each parameterization of the inverse temperature. They suit rewards near 1.
_INVERSE_TEMPERATURE_BOUNDS = {"beta": (0, 20), "c": (0, 5)}
#: The default bounds of the perseveration bonus, in logits.
_STICK_BOUNDS = (-5, 5)
#: The bounds of the published fits of the ABCD task.
_ABCD_BOUNDS = {"c": (1e-4, 4.9999), "alpha": (1e-4, 0.9999)}

#: Arrays of shape (options,): `(Q,)` for the delta rule, `(V,)` for the decay rule and `(Q, V)` for their hybrid.
ValueArrays = tuple[jax.Array, ...]
#: The value arrays and the one-hot previous choice, which is None in a model without `stick`.
BanditState = tuple[ValueArrays, jax.Array | None]
#: A function of `(p, value_arrays, choice, reward, prediction_error)` that returns the updated value arrays.
UpdateRule = Callable[[Arrays, ValueArrays, jax.Array, jax.Array, jax.Array], ValueArrays]


class Settings(TypedDict, total=False):
    """The keywords that every bandit model takes.

    Attributes:
        initial: The initial value of every option, 0 by default. With `"first"` it is the first reward, which causes
            no further update. The first choice is then uninformed, and `bandit_task(score_first=False)` excludes it.
        learn: A column that is 0 on trials without a value update, such as test trials without feedback. If it is
            given, a reward may be missing, and then causes no update.
        temperature: `"beta"`, the default, fits the inverse temperature in [0, 20]. `"c"` fits `c` in [0, 5], with
            `beta = 3^c - 1`.
        stick: Whether to add `stick`, in [-5, 5], to the logit of the previously chosen option.
        reset: A column, or a list of columns, whose every change resets the state.
        bounds: Overrides of the default bounds, by parameter name.
    """

    initial: float | Literal["first"]
    learn: str | None
    temperature: Literal["beta", "c"]
    stick: bool
    reset: str | Sequence[str] | None
    bounds: Bounds


def delta(task: Task | None = None, **settings: Unpack[Settings]) -> TrialModel:
    """Create the delta-rule model, with learning rate `alpha` in [0, 1].

        P(choice) = softmax(beta Q) over the options offered,    Q[choice] += alpha (reward - Q[choice])

    Like every bandit model, it takes a task with one choice and one reward (`bandit_task()` by default) and the
    keywords of `Settings`. It records `values`, the chosen option's `value`, and the prediction `error`.
    """
    return _make_bandit_model("delta rule", _apply_delta_rule, {"alpha": (0, 1)}, task, **settings)


def _apply_delta_rule(
    p: Arrays, value_arrays: ValueArrays, choice: jax.Array, reward: jax.Array, prediction_error: jax.Array
) -> ValueArrays:
    return (value_arrays[0].at[choice].add(p["alpha"] * prediction_error),)


def decay(task: Task | None = None, **settings: Unpack[Settings]) -> TrialModel:
    """Create the decay-rule model, which sums rewards where `delta` averages them. `alpha` is in [0, 1].

        P(choice) = softmax(beta V),    V *= 1 - alpha for every option,    V[choice] += reward

    Don, Otto, Cornwall, Davis and Worthy (2019), Cognition, 193, 104042.
    """
    return _make_bandit_model("decay rule", _apply_decay_rule, {"alpha": (0, 1)}, task, **settings)


def _apply_decay_rule(
    p: Arrays, value_arrays: ValueArrays, choice: jax.Array, reward: jax.Array, prediction_error: jax.Array
) -> ValueArrays:
    return ((value_arrays[-1] * (1 - p["alpha"])).at[choice].add(reward),)


def hybrid(task: Task | None = None, **settings: Unpack[Settings]) -> TrialModel:
    """Create the hybrid of `delta` and `decay`, with a shared `alpha`. `w`, in [0, 1], weights the delta rule.

        E = w Q + (1 - w) V,    P(choice) = softmax(beta E),    Q[choice] += alpha (reward - E[choice])

    `V` is updated as in `decay`. These equations reproduce the `delta_decay` fits of github.com/MianzhiHu/GainLoss.
    """
    params = {"alpha": (0, 1), "w": (0, 1)}
    return _make_bandit_model("delta-decay hybrid", _apply_hybrid_rule, params, task, **settings)


def _apply_hybrid_rule(
    p: Arrays, value_arrays: ValueArrays, choice: jax.Array, reward: jax.Array, prediction_error: jax.Array
) -> ValueArrays:
    arguments = p, value_arrays, choice, reward, prediction_error
    return (*_apply_delta_rule(*arguments), *_apply_decay_rule(*arguments))


def gain_loss(task: Task | None = None, **settings: Unpack[Settings]) -> TrialModel:
    """Create the delta-rule model with asymmetric learning rates, each in [0, 1].

    The rate is `alpha_gain` if `reward > Q[choice]`, and `alpha_loss` otherwise.
    """
    params = {"alpha_gain": (0, 1), "alpha_loss": (0, 1)}
    return _make_bandit_model("gain and loss rates", _apply_gain_loss_rule, params, task, **settings)


def _apply_gain_loss_rule(
    p: Arrays, value_arrays: ValueArrays, choice: jax.Array, reward: jax.Array, prediction_error: jax.Array
) -> ValueArrays:
    learning_rate = jnp.where(prediction_error > 0, p["alpha_gain"], p["alpha_loss"])
    return (value_arrays[0].at[choice].add(learning_rate * prediction_error),)


def perseveration(task: Task | None = None, **settings: Unpack[Settings]) -> TrialModel:
    """Create the delta-rule model with choice perseveration: `P(choice) = softmax(beta Q + stick M)`.

    `stick` is in [-5, 5]. `M` is 1 for the option chosen on the last completed trial, and 0 for the others.
    """
    settings["stick"] = True
    return delta(task, **settings)


def abcd_models(task: Task | None = None) -> dict[str, TrialModel]:
    """Create `"delta"`, `"decay"` and `"hybrid"` as github.com/MianzhiHu/GainLoss fits them, on one shared task.

    The first reward initializes every value, only trials with a nonzero `train` update the values, and
    `beta = 3^c - 1`. The default task is `abcd_task(score_first=False)`. `c` and `alpha` have the published bounds,
    [0.0001, 4.9999] and [0.0001, 0.9999].
    """
    task = abcd_task(score_first=False) if task is None else task
    return {
        make_model.__name__: make_model(task, initial="first", learn="train", temperature="c", bounds=_ABCD_BOUNDS)
        for make_model in (delta, decay, hybrid)
    }


@dataclass(frozen=True)
class _BanditTrial:
    """The trial function of every bandit model: a softmax choice followed by a value update."""

    update_values: UpdateRule
    choice_column: str
    reward_column: str
    learn_column: str | None
    initializes_from_first_reward: bool

    def __call__(self, p: Arrays, state: BanditState, t: Trial) -> BanditState:
        value_arrays, previous_choice = state
        values = p["w"] * value_arrays[0] + (1 - p["w"]) * value_arrays[1] if "w" in p else value_arrays[0]
        logits = compute_inverse_temperature(p) * values
        if previous_choice is not None:
            logits = logits + p["stick"] * previous_choice
        choice = t.choice(self.choice_column, logits)

        reward = t.outcome(self.reward_column, default=None if self.learn_column is None else jnp.nan)
        t.record(values=values, value=values[choice], error=reward - values[choice])
        if self.learn_column is not None:
            has_feedback = (t[self.learn_column] != 0) & ~jnp.isnan(reward)
            reward = jnp.where(jnp.isnan(reward), 0.0, reward)
        next_arrays = self.update_values(p, value_arrays, choice, reward, reward - values[choice])
        if self.learn_column is not None:
            next_arrays = tuple(
                jnp.where(has_feedback, updated, current)
                for updated, current in zip(next_arrays, value_arrays, strict=True)
            )
        if self.initializes_from_first_reward:
            next_arrays = tuple(jnp.where(t.first, reward, updated) for updated in next_arrays)
        return next_arrays, None if previous_choice is None else jax.nn.one_hot(choice, len(previous_choice))


def _make_initial_state(array_count: int, option_count: int, initial_value: float, p: Arrays) -> BanditState:
    value_arrays = make_constant_state([option_count] * array_count, initial_value, p)
    return value_arrays, jnp.zeros(option_count) if "stick" in p else None


def _make_bandit_model(
    name: str,
    update_values: UpdateRule,
    rule_params: dict[str, Any],
    task: Task | None,
    *,
    initial: float | str = 0.0,
    learn: str | None = None,
    temperature: str = "beta",
    stick: bool = False,
    reset: str | Sequence[str] | None = None,
    bounds: Bounds = None,
) -> TrialModel:
    """Create a model from an update rule, the bounds of that rule's parameters, and the keywords of `Settings`."""
    if temperature not in ("beta", "c"):
        raise ModelError(f"`temperature` must be 'beta' or 'c', not {temperature!r}.")
    if isinstance(initial, str) and initial != "first":
        raise ModelError(f"`initial` must be a number or 'first', not {initial!r}.")
    task = bandit_task() if task is None else task
    choice_column, reward_column = get_task_columns(task, "bandit_task()", ["choice"], ["reward"])
    params = rule_params | {temperature: _INVERSE_TEMPERATURE_BOUNDS[temperature]}
    if stick:
        params["stick"] = _STICK_BOUNDS
    array_count = 2 if "w" in rule_params else 1
    initial_value = 0.0 if isinstance(initial, str) else initial
    return TrialModel(
        _BanditTrial(
            update_values, choice_column, reward_column, learn, initializes_from_first_reward=isinstance(initial, str)
        ),
        override_bounds(params, bounds),
        task=task,
        init=partial(_make_initial_state, array_count, count_options(task, choice_column), initial_value),
        reset=reset,
        name=f"{name} with perseveration" if stick else name,
    )
