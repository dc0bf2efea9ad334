"""Validation, parameter handling and equations that the ready models share."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxmle.errors import ModelError, require_count, suggest_alternatives
from jaxmle.specification import Task

#: Parameters or columns, by name.
Arrays = Mapping[str, jax.Array]
#: For some of a model's parameters, a `(lower, upper)` or a `Param` to replace the default.
Bounds = Mapping[str, Any] | None


def override_bounds(default_params: Mapping[str, Any], bounds: Bounds) -> dict[str, Any]:
    """Return `default_params` with the entries that `bounds` names replaced."""
    if bounds is not None and not isinstance(bounds, Mapping):
        raise ModelError(
            f"`bounds` must be a dict of each parameter's name to (lower, upper) or a Param, not {bounds!r}."
        )
    for name in bounds or {}:
        if name not in default_params:
            raise ModelError(
                f"`bounds` names {name!r}, which the model lacks. {suggest_alternatives(name, default_params)}"
            )
    return {**default_params, **(bounds or {})}


def get_task_columns(
    task: Task, example_call: str, response_roles: Sequence[str], outcome_roles: Sequence[str]
) -> tuple[str, ...]:
    """Return the names of the response columns of `task`, followed by those of its outcome columns.

    Args:
        task: The task to validate. Its columns are matched to the roles by position.
        example_call: A call that creates a compatible task, for error messages.
        response_roles: The responses that the model reads, such as `["choice", "rt"]`.
        outcome_roles: The outcomes that the model reads.
    """
    if not isinstance(task, Task):
        raise ModelError(f"The model takes a Task, such as `{example_call}`, but got task={task!r}.")
    if (len(task.responses), len(task.outcomes)) != (len(response_roles), len(outcome_roles)):
        raise ModelError(
            f"The model needs a task with responses for {list(response_roles)} and outcomes for "
            f"{list(outcome_roles)}, such as `{example_call}`. `task` has responses {list(task.responses)} and "
            f"outcomes {list(task.outcomes)}."
        )
    return (*task.responses, *task.outcomes)


def count_options(task: Task, choice_column: str) -> int:
    """Return the number of labels of the response `choice_column`, which must be categorical."""
    labels = task.responses[choice_column]
    if labels is None:
        raise ModelError(f"The model needs a list of labels for the response {choice_column!r}, not None.")
    return len(labels)


def require_option_count(task: Task, choice_column: str, expected_count: int) -> None:
    """Raise `ModelError` unless the response `choice_column` has `expected_count` labels."""
    labels = task.responses[choice_column]
    if labels is None or len(labels) != expected_count:
        raise ModelError(f"The model needs {expected_count} labels for the response {choice_column!r}, not {labels}.")


def make_constant_state(shapes: Sequence[int | tuple[int, ...]], fill_value: float, p: Arrays) -> tuple[jax.Array, ...]:
    """Return an array of `fill_value` for each of `shapes`. Bind those two arguments to get a model's `init(p)`."""
    return tuple(jnp.full(shape, fill_value, float) for shape in shapes)


def make_binary_logits(log_odds: jax.Array) -> jax.Array:
    """Return the logits of two options, of shape (2,), given the scalar log odds of the second."""
    return jnp.stack([jnp.zeros_like(log_odds), log_odds])


def compute_inverse_temperature(p: Arrays) -> jax.Array:
    """Return `beta`, or `3^c - 1` for a model that has `c`."""
    return p["beta"] if "beta" in p else jnp.exp(np.log(3) * p["c"]) - 1


def compute_prospect_utility(amount: jax.Array, exponent: jax.Array, loss_aversion: jax.Array) -> jax.Array:
    """Return `amount^exponent` for a gain and `-loss_aversion |amount|^exponent` for a loss.

    An amount of 0 has utility 0 and a finite gradient.
    """
    magnitude = jnp.exp(exponent * jnp.log(jnp.where(amount == 0, 1.0, jnp.abs(amount))))
    return jnp.where(amount < 0, -loss_aversion, jnp.sign(amount)) * magnitude


def design(subjects: int, trials: int) -> pd.DataFrame:
    """Create the design of a task that needs only the columns `subject` and `trial`, both numbered from 1."""
    row_count = require_count(subjects, "subjects") * require_count(trials, "trials")
    subject_indices, trial_indices = np.divmod(np.arange(row_count), trials)
    return pd.DataFrame({"subject": subject_indices + 1, "trial": trial_indices + 1})
