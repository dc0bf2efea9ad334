"""A model that is specified by the generative process of one trial."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.data import Groups
from jaxmle.errors import DataError, ModelError
from jaxmle.specification.arguments import list_names
from jaxmle.specification.derived_columns import Role, make_derived_name
from jaxmle.specification.model import Model
from jaxmle.specification.task import Task
from jaxmle.specification.trial import RowError, Trial
from jaxmle.specification.trial_encoding import decode_task_column, encode_task_columns, find_reset_rows
from jaxmle.specification.trial_prediction import PredictingTrial, SamplingTrial, add_key_column
from jaxmle.specification.variation import encode_varied_columns, select_row_params

RESET_COLUMN = make_derived_name("", Role.IS_RESET)
#: The key of the response counts in an audit. It is a pair like the keys of `Trial.error_flags`, as JAX sorts them.
RESPONSE_COUNT_KEY = ("count", "")

ROW_ERROR_MESSAGES = {
    RowError.NOT_OFFERED: (
        "Column {name!r} holds {value!r} in {row}, which was not offered (rows affected: {row_count:,})."
    ),
    RowError.MISSING_OUTCOME: (
        "Column {name!r} has a missing value in {row}, after a response (rows affected: {row_count:,}). If there "
        "was no "
        "feedback, give the model a value to use: t.outcome({name!r}, default=...)."
    ),
}


class TrialModel(Model):
    """A `Model` that is defined by one trial, which also gives its simulator and its latent states.

    Args:
        trial: A pure JAX function of `(p, state, t)` that returns the next state. `t` is the `Trial`.
        params: As for `Model`.
        task: The experiment.
        init: A function of `p` that returns the initial state. Without it the state is None.
        reset: A column, or a list of columns. The state is initialized again whenever a value in one of them changes.
        on_miss: A function of `(p, state, t)` that returns the state after a missed trial. By default the state is
            unchanged.
        name: The model's name in summaries.
        log_prior: As for `Model`.
    """

    task: Task
    init: Callable[[Any], Any] | None
    reset: tuple[Hashable, ...]
    on_miss: Callable[[Any, Any, Trial], Any] | None
    is_causal = True

    def __init__(
        self,
        trial: Callable[[Any, Any, Trial], Any],
        params: Mapping[str, Any],
        *,
        task: Task,
        init: Callable[[Any], Any] | None = None,
        reset: Hashable | Sequence[Hashable] | None = None,
        on_miss: Callable[[Any, Any, Trial], Any] | None = None,
        name: str | None = None,
        log_prior: Any = None,
    ) -> None:
        if not isinstance(task, Task):
            raise ModelError(f"`task` must be a Task, not {task!r}.")
        if not callable(trial) or not all(function is None or callable(function) for function in (init, on_miss)):
            raise ModelError("`trial` and `on_miss` must be functions of (p, state, t), and `init` a function of p.")
        super().__init__(trial, params, name=name, log_prior=log_prior)  # `loglik` holds the trial function
        vars(self).update(task=task, init=init, reset=tuple(list_names(reset, "`reset`")), on_miss=on_miss)

    def __repr__(self) -> str:
        return f"TrialModel({self.name or self.loglik!r}, params={list(self.params)})"

    @property
    def can_simulate(self) -> bool:
        return True

    @property
    def design_columns(self) -> list[Hashable]:
        option_columns = [name for names in self.task.offered.values() if not callable(names) for name in names]
        labelled_columns = [name for name in self.task.labels if name not in self.task.drawn_columns]
        return [*super().design_columns, *option_columns, *labelled_columns, *self.reset]

    def derive_columns(self, groups: Groups, has_responses: bool = True) -> None:
        if leaked_names := [name for name in self.design_columns if name in self.task.drawn_columns]:
            raise ModelError(
                f"`vary`, `regress`, `reset` and `offered` would read {leaked_names[0]!r} before it has happened. Give "
                "the model a parameter for each case, and choose in the trial, as in "
                "jnp.where(reward > 0, p['gain'], p['loss'])."
            )
        columns, has_no_response = encode_task_columns(self.task, groups, has_responses)
        if self.reset:
            reset_masks = [find_reset_rows(groups, name, is_optional=has_no_response) for name in self.reset]
            columns[RESET_COLUMN] = np.any(reset_masks, axis=0)
        groups.table.add_derived_columns(
            columns | encode_varied_columns(self.varied, groups, is_optional=has_no_response)
        )

    def decode_column(self, name: Hashable, values: np.ndarray) -> np.ndarray:
        return decode_task_column(self.task, name, values)

    def compute_terms(self, p: Mapping[str, Array], d: Any) -> Array:
        if self.init is not None:
            return self._scan_trials(p, d, None, lambda trial: trial.loglik)

        def score_stateless_trial(row: Any, is_first: Array) -> Array:
            trial = Trial(self.task, row, is_first)
            _check_state_shapes(None, self.loglik(select_row_params(self.varied, p, row), None, trial), "trial")
            trial.finish_scoring()
            return trial.loglik

        # Without a state the trials can be vectorized, which is several times faster than a scan over many of them.
        return jax.vmap(score_stateless_trial)(d, self._scan_trials(p, d, None, lambda trial: trial.first))

    def draw_columns(self, key: Any, p: Mapping[str, Array], d: Any) -> Mapping[Any, Any]:
        """Return the simulated columns, and a column for each of `Trial.draw_flags`."""
        columns, flags = self._scan_trials(p, d, key, lambda trial: (trial.drawn_values, trial.draw_flags))
        return {name: columns[name] for name in self.task.drawn_columns if name in columns} | flags

    def compute_predictions(self, key: Any, p: Mapping[str, Array], d: Any) -> Mapping[Any, Any]:
        """Return a column for each response that has a prediction, given the observed history."""
        return self._scan_trials(p, d, None, PredictingTrial.get_predictions, PredictingTrial)

    def draw_responses(self, key: Any, p: Mapping[str, Array], d: Any) -> Mapping[Any, Any]:
        """Return a column of samples for each response, given the observed history."""
        return self._scan_trials(p, add_key_column(d, key), None, lambda trial: trial.samples, SamplingTrial)

    def compute_latents(self, key: Any, p: Mapping[str, Array], d: Any) -> Mapping[Any, Any]:
        """Return a column for each name that the trial passes to `Trial.record`, in the order of recording."""
        names: list[str] = []

        def list_recorded_values(trial: Trial) -> list[Any]:
            names[:] = trial.recorded_values  # a scan would sort the keys of a dict
            return list(trial.recorded_values.values())

        columns = self._scan_trials(p, d, None, list_recorded_values)
        return dict(zip(names, columns, strict=True))

    def audit_trials(self, key: Any, p: Mapping[str, Array], d: Any) -> Mapping[Any, Any]:
        """Return a column of each row's number of scored responses, and a column for each of `Trial.error_flags`."""

        def get_audit_entries(trial: Trial) -> Mapping[Any, Any]:
            return {RESPONSE_COUNT_KEY: jnp.asarray(trial.scored_response_count, int)} | trial.error_flags

        return self._scan_trials(p, d, None, get_audit_entries)

    def count_scored_responses(self, groups: Groups, audit: Mapping[Any, np.ndarray]) -> np.ndarray:
        """Return each row's number of scored responses, or raise `DataError` if a row has a `RowError`.

        Args:
            groups: The grouped table.
            audit: The columns from `audit_trials`, in the order of the table's rows.
        """
        for (error, name), flags in audit.items():
            if error in ROW_ERROR_MESSAGES and (rows := np.flatnonzero(flags)).size:
                value, row = groups.table.get_values(name)[rows[:1]].tolist()[0], groups.describe_row(rows[0])
                raise DataError(ROW_ERROR_MESSAGES[error].format(name=name, value=value, row=row, row_count=len(rows)))
        return audit[RESPONSE_COUNT_KEY]

    def _scan_trials(
        self,
        p: Mapping[str, Array],
        d: Any,
        key: Any,
        get_output: Callable[[Any], Any],
        trial_type: type[Trial] = Trial,
    ) -> Any:
        """Run the trials of one group in order, and return their outputs, stacked along a leading axis of rows.

        Args:
            p: The parameters, with an entry for each level.
            d: The group's columns.
            key: A random key to simulate with, or None to read the responses and outcomes from `d`.
            get_output: Returns a pytree of arrays from a finished trial.
            trial_type: The class of the trials.
        """
        init_env, step_env = self.task.env if self.task.env and key is not None else (None, None)

        def make_initial_state(row: Any) -> Any:
            if self.init is None:
                return None
            return jax.tree.map(jnp.asarray, self.init(select_row_params(self.varied, p, row)))

        def run_trial(carry: tuple[Any, Any, Any], inputs: tuple[Any, Any]) -> tuple[Any, Any]:
            (state, is_first, env), (row, row_index) = carry, inputs
            if RESET_COLUMN in row:
                state = _select_tree(row[RESET_COLUMN], make_initial_state(row), state)
                is_first = is_first | row[RESET_COLUMN]
            subkeys = (None, None) if key is None else jax.random.split(jax.random.fold_in(key, row_index + 1))
            row_params, trial = (
                select_row_params(self.varied, p, row),
                trial_type(self.task, row, is_first, subkeys[0], env),
            )
            next_state = _check_state_shapes(state, self.loglik(row_params, state, trial), "trial")
            trial.finish_scoring()
            is_completed, output = trial.going, get_output(trial)
            if is_completed is not True:
                state_after_miss = state
                if self.on_miss is not None:
                    state_after_miss = _check_state_shapes(state, self.on_miss(row_params, state, trial), "on_miss")
                next_state = _select_tree(is_completed, next_state, state_after_miss)
            if step_env is not None:
                env = step_env(subkeys[1], env, trial)
            return (next_state, is_first & jnp.logical_not(is_completed), env), output

        initial_env = None if init_env is None else init_env(jax.random.fold_in(key, 0))
        first_row = jax.tree.map(lambda column: column[0], d)
        initial_carry = make_initial_state(first_row), jnp.asarray(True), initial_env
        row_indices = None if key is None else jnp.arange(d.row_count)
        return jax.lax.scan(run_trial, initial_carry, (d, row_indices), d.row_count)[1]


def _select_tree(condition: Any, true_tree: Any, false_tree: Any) -> Any:
    return jax.tree.map(lambda on_true, on_false: jnp.where(condition, on_true, on_false), true_tree, false_tree)


def _check_state_shapes(state: Any, next_state: Any, function_name: str) -> Any:
    """Return `next_state`, or raise `ModelError` if its structure or shapes differ from those of `state`."""
    expected_shapes, actual_shapes = (
        jax.tree.map(lambda leaf: f"array{jnp.shape(leaf)}", tree) for tree in (state, next_state)
    )
    if expected_shapes != actual_shapes:
        raise ModelError(
            f"`{function_name}` must return a state like the one that `init` returns, {expected_shapes}, but returns "
            f"{actual_shapes}."
        )
    return next_state
