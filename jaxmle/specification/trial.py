"""The interface of one trial. The same calls read the data when fitting, and sample them when simulating."""

from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum, auto
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmle.errors import ModelError, suggest_alternatives
from jaxmle.specification.derived_columns import Role, make_derived_name
from jaxmle.specification.task import Task


class RowError(StrEnum):
    """An error in a row of the data that only running the trial can detect."""

    MISSING_OUTCOME = auto()
    NOT_OFFERED = auto()


class DrawError(StrEnum):
    """An error in a simulated response."""

    #: The logits of the available options define no distribution.
    INVALID_LOGITS = auto()
    #: The sample is not finite, or its own `log_prob` rejects it.
    INVALID_SAMPLE = auto()


class Trial:
    """The `t` of `trial(p, state, t)`. `t["column"]` is this trial's value, as a 0-based index if it has labels.

    Attributes:
        first: True until a trial has been completed, since the start or the last reset.
        going: False from the trial's first missing value on, so that an environment can detect a missed trial.
        env: When simulating, the state of the task's environment.
    """

    def __init__(self, task: Task, row: Mapping[Any, Any], first: Any, key: Any = None, env: Any = None) -> None:
        """Start the trial in `row`, which includes the derived columns. With a random `key`, it is simulated."""
        self.first, self.env = first, env
        #: It stays Python's True if the table has no missing values, so that no masks are traced.
        self.going: Any = True
        self.loglik: Any = 0.0
        self.scored_response_count: Any = 0
        self.recorded_values: dict[str, Any] = {}
        self.drawn_values: dict[str, Any] = {}
        #: Whether the row has each error, by the error and its column.
        self.error_flags: dict[tuple[RowError, str], Any] = {}
        self.draw_flags: dict[tuple[DrawError, str], Any] = {}
        self._task, self._row, self._key = task, row, key
        #: The responses and outcomes that the trial has read or sampled so far.
        self._known_values: dict[str, Any] = {}
        self._is_finished = False

    def __getitem__(self, name: str) -> Any:
        if name in self._known_values:
            return self._known_values[name]
        if name in self._task.drawn_columns and not self._is_finished:
            method_name = "t.outcome" if name in self._task.outcomes else "t.choice or t.response"
            raise ModelError(f"The trial reads t[{name!r}] before it has happened. Get it from {method_name} first.")
        if name in self._task.drawn_columns:
            return self._read_encoded_value(name)
        if name in self._task.labels:
            self.going = _combine_masks(self.going, self._is_observed(name))
            return self._read_encoded_value(name)
        return self._row[name]

    def choice(self, name: str, logits: Any) -> Array:
        """Return the chosen option's 0-based index among the labels, under a softmax over the available options.

        Args:
            name: A response that has labels.
            logits: One logit for each label, whether or not it is available.
        """
        labels, logits = self._get_declaration(name, self._task.responses, "responses"), jnp.asarray(logits, float)
        if labels is None:
            raise ModelError(f"Response {name!r} has no labels, so it takes t.response and not t.choice.")
        if logits.shape != (len(labels),):
            raise ModelError(
                f"{name!r} needs one logit for each of its {len(labels)} labels, not shape {logits.shape}."
            )
        offered_mask = self._compute_offered_mask(name)
        masked_logits = logits if offered_mask is None else jnp.where(offered_mask, logits, -jnp.inf)

        def compute_log_prob(chosen_index: Array) -> Array:
            if (unchosen_index := self._get_derived_value(name, Role.UNCHOSEN_INDEX)) is not None:
                return _compute_log_sigmoid(_get_logit(logits, chosen_index) - _get_logit(logits, unchosen_index))
            if offered_mask is None and len(labels) == 2:
                return _compute_log_sigmoid(jnp.where(chosen_index == 0, 1, -1) * (logits[0] - logits[1]))
            shifted_logits = masked_logits - jax.lax.stop_gradient(masked_logits.max())
            return shifted_logits[chosen_index] - jnp.log(jnp.exp(shifted_logits).sum())

        def sample_choice(key: Any) -> tuple[Array]:
            # `jnp.isnan` would mark the columns that the logits read as ones whose missing values the model handles.
            is_invalid = ~((masked_logits < jnp.inf).all() & (masked_logits > -jnp.inf).any())
            self.draw_flags[DrawError.INVALID_LOGITS, name] = _combine_masks(self.going, is_invalid)
            return (jax.random.categorical(key, masked_logits),)

        (chosen_index,) = self._score_or_sample((name,), compute_log_prob, sample_choice, offered_mask)
        return chosen_index

    def response(self, name: str | tuple[str, ...], log_prob: Callable[..., Any], sample: Callable[[Any], Any]) -> Any:
        """Return a response of any other distribution, with log-density `log_prob(value)` and sampler `sample(key)`.

        A tuple of names is one joint response: `log_prob` takes a value for each, and `sample` and this method return
        a tuple.
        """
        names = (name,) if isinstance(name, str) else tuple(name)
        for response_name in names:
            self._get_declaration(response_name, self._task.responses, "responses")
            if response_name in self._task.offered:
                raise ModelError(f"Only t.choice can limit {response_name!r} to the options in `offered`.")

        def sample_checked_values(key: Any) -> Sequence[Any]:
            samples = (sample(key),) if isinstance(name, str) else sample(key)
            if (len(samples) if isinstance(samples, Sequence) else jnp.size(samples)) != len(names):
                raise ModelError(f"`sample` must return a tuple with a value for each of {names}.")
            is_invalid = _is_invalid_sample(samples, log_prob(*map(self._cast_response, names, samples, strict=True)))
            self.draw_flags[DrawError.INVALID_SAMPLE, names[0]] = _combine_masks(self.going, is_invalid)
            self.going = _combine_masks(self.going, ~is_invalid)
            return samples

        values = self._score_or_sample(names, log_prob, sample_checked_values)
        return values[0] if isinstance(name, str) else values

    def outcome(self, name: str, default: Any = None) -> Array:
        """Return an outcome of the task, such as a reward.

        Args:
            name: One of the task's outcomes.
            default: The value to use where the outcome is missing after a response. Without it, that is an error.
        """
        sampler = self._get_declaration(name, self._task.outcomes, "outcomes")
        if self._key is None:
            value = self._read_encoded_value(name)
        elif sampler is None:
            raise ModelError(
                f"The task cannot draw the outcome {name!r}. Give it a function of (key, t): recorded outcomes "
                "belong to other choices, and replaying them would give flat learning curves."
            )
        else:
            value = jnp.asarray(sampler(self._split_key(), self), int if name in self._task.labels else float)
        is_available, is_missing = self._is_observed(name), self._get_derived_value(name, Role.IS_MISSING)
        self.drawn_values[name] = _mask_with_nan(value, _combine_masks(self.going, is_available))
        if is_missing is not None and default is None:
            self.error_flags[RowError.MISSING_OUTCOME, name] = _combine_masks(self.going, is_missing)
        elif is_missing is not None:
            value, is_available = jnp.where(is_missing, default, value), is_available | is_missing
        self.going, self._known_values[name] = _combine_masks(self.going, is_available), value
        return value

    def record(self, **values: Any) -> None:
        """Record latent states for `latents`. Those that are recorded after a missing value in the trial are NaN."""
        self.recorded_values |= {name: _mask_with_nan(jnp.asarray(value), self.going) for name, value in values.items()}

    def finish_scoring(self) -> None:
        """Sample the outcomes that the model did not request, and zero the score if the task excludes the trial."""
        if skipped_names := [name for name in self._task.responses if name not in self._known_values]:
            raise ModelError(f"The trial must score every response of its task, but never takes {skipped_names[0]!r}.")
        is_completed = self.going
        is_scored = True if self._task.partial else is_completed
        for name, sampler in self._task.outcomes.items():
            if self._key is not None and sampler is not None and name not in self._known_values:
                self.outcome(name, default=0)
        self._is_finished = True
        if self._task.scored is not None:
            is_scored = _combine_masks(is_scored, jnp.asarray(self._task.scored(self), bool))
        self.going = is_completed  # a missing value that only the task reads does not make this a missed trial
        if is_scored is not True:
            self.loglik = jnp.where(is_scored, self.loglik, 0)
            self.scored_response_count = jnp.where(is_scored, self.scored_response_count, 0)

    def _score_or_sample(
        self,
        names: tuple[str, ...],
        log_prob: Callable[..., Any],
        sample: Callable[[Any], Any],
        offered_mask: Any = None,
    ) -> tuple[Any, ...]:
        """Return the values of the joint response `names`: read and scored when fitting, and otherwise sampled."""
        for name in names:
            self.going = _combine_masks(self.going, self._is_observed(name))
        if self._key is None:
            values = tuple(map(self._read_encoded_value, names))
            term = jnp.sum(log_prob(*values))
            self.loglik += term if self.going is True else jnp.where(self.going, term, 0)
            is_free_choice = offered_mask is None or offered_mask.sum() > 1
            self.scored_response_count += _combine_masks(self.going, is_free_choice)
            if offered_mask is not None:
                self.error_flags[RowError.NOT_OFFERED, names[0]] = _combine_masks(self.going, ~offered_mask[values[0]])
        else:
            values = tuple(map(self._cast_response, names, sample(self._split_key()), strict=True))
            for name, value in zip(names, values, strict=True):
                self.drawn_values[name] = _mask_with_nan(value, self.going)
        self._known_values.update(zip(names, values, strict=True))
        return values

    def _cast_response(self, name: str, value: Any) -> Array:
        return jnp.asarray(value, int if self._task.responses[name] else float)

    def _get_declaration(self, name: str, declarations: Mapping[str, Any], field_name: str) -> Any:
        """Return the entry `name` of `declarations`, the task's field `field_name`. A trial may take each once."""
        if name not in declarations:
            raise ModelError(
                f"The task has no {name!r} among its {field_name}. {suggest_alternatives(name, declarations)}"
            )
        if name in self._known_values:
            raise ModelError(f"The trial takes {name!r} twice. After the first time, read it as t[{name!r}].")
        return declarations[name]

    def _compute_offered_mask(self, name: str) -> Any:
        """Return the mask of the available options of response `name`, or None if the task does not limit them."""
        offered = self._task.offered.get(name)
        if not callable(offered):
            return self._get_derived_value(name, Role.OFFERED_MASK)
        mask = jnp.asarray(offered(self), bool)
        if mask.shape != (len(self._task.column_labels[name]),):
            raise ModelError(f"`offered` must return a mask over the labels of {name!r}, not shape {mask.shape}.")
        return mask

    def _read_encoded_value(self, name: str) -> Any:
        """Return this row's encoded value in column `name`, or its fill value if it has one and `going` is false."""
        if (value := self._get_derived_value(name, Role.ENCODED_VALUE)) is None:
            value = self._row[name]  # if the table lacks the column, the error names it and not the derived one
        fill_value = self._get_derived_value(name, Role.FILL_VALUE)
        return value if fill_value is None else jnp.where(self.going, value, fill_value)

    def _is_observed(self, name: str) -> Any:
        return self._get_derived_value(name, Role.IS_OBSERVED, default=True)

    def _get_derived_value(self, name: str, role: Role, default: Any = None) -> Any:
        return self._row.get(make_derived_name(name, role), default)

    def _split_key(self) -> Any:
        self._key, subkey = jax.random.split(self._key)
        return subkey


def _combine_masks(first_mask: Any, second_mask: Any) -> Any:
    """Return the conjunction of two masks. No operation is traced if either is Python's True."""
    return second_mask if first_mask is True else first_mask if second_mask is True else first_mask & second_mask


def _is_invalid_sample(samples: Sequence[Any], log_density: Any) -> Array:
    """Return whether one of `samples` is not finite, or one is discrete and their `log_density` is NaN or -inf.

    A NaN parameter propagates to a continuous sample, but not to a discrete one. The density of a continuous sample is
    not tested, as it is also NaN for a valid scale of zero.
    """
    values = jnp.concatenate([jnp.asarray(sample, float).ravel() for sample in samples])
    is_finite, is_discrete = (jnp.abs(values) < jnp.inf).all(), (values == jnp.round(values)).any()
    return ~is_finite | (is_discrete & ~(jnp.sum(log_density) > -jnp.inf))


def _mask_with_nan(value: Array, is_valid: Any) -> Array:
    return value if is_valid is True else jnp.where(is_valid, value, jnp.nan)


def _get_logit(logits: Array, label_index: Array) -> Array:
    """Return `logits[label_index]` without the test for a negative index, which a label never has."""
    return jax.lax.dynamic_index_in_dim(logits, label_index, keepdims=False, allow_negative_indices=False)


def _compute_log_sigmoid(x: Array) -> Array:
    """Use one `exp` and one `log` for the value and every derivative. `jax.nn.log_sigmoid` takes twice as long."""
    return jnp.where(x < 0, x, 0) - jnp.log(1 + jnp.exp(jnp.where(x < 0, x, -x)))
