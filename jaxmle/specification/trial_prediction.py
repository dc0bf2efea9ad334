"""Trials that read the data, as in fitting, and also predict each response from the observed history before it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmle.specification.trial import Trial

#: The column that holds each row's random key, for a `SamplingTrial`.
KEY_COLUMN = "#key"


class PredictingTrial(Trial):
    """A trial that computes the probability of each label of a response."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._probabilities: dict[str, Array] = {}

    def choice(self, name: str, logits: Any) -> Array:
        is_valid, chosen_index = self.going, super().choice(name, logits)
        probabilities = jax.nn.softmax(jnp.asarray(logits, float), where=self._compute_offered_mask(name))
        self._probabilities[name] = jnp.where(is_valid, probabilities, jnp.nan)
        return chosen_index

    def response(self, name: str | tuple[str, ...], log_prob: Callable[..., Any], sample: Callable[[Any], Any]) -> Any:
        is_valid, value = self.going, super().response(name, log_prob, sample)
        if isinstance(name, str) and (labels := self._task.responses[name]):
            probabilities = jax.vmap(lambda index: jnp.exp(jnp.sum(log_prob(index))))(jnp.arange(len(labels)))
            self._probabilities[name] = jnp.where(is_valid, probabilities, jnp.nan)
        return value

    def get_predictions(self) -> dict[str, Array]:
        """Return each response's probabilities, or else any value that the trial has recorded under its name.

        Of two labels, only the second has its probability returned, as in a logistic regression.
        """
        recorded = {name: value for name, value in self.recorded_values.items() if name in self._task.responses}
        return recorded | {name: row[1] if len(row) == 2 else row for name, row in self._probabilities.items()}


class SamplingTrial(Trial):
    """A trial that also samples each response, into `samples`. The state still follows the observed response."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.samples: dict[str, Array] = {}

    def _score_or_sample(
        self,
        names: tuple[str, ...],
        log_prob: Callable[..., Any],
        sample: Callable[[Any], Any],
        offered_mask: Any = None,
    ) -> tuple[Any, ...]:
        was_going = self.going  # `sample` clears `going` for an invalid sample, which must not affect the history
        values = sample(jax.random.fold_in(self._row[KEY_COLUMN], len(self.samples)))
        self.samples |= {name: jnp.where(self.going, value, jnp.nan) for name, value in zip(names, values, strict=True)}
        self.going = was_going
        return super()._score_or_sample(names, log_prob, sample, offered_mask)


def add_key_column(d: Any, key: Array) -> Any:
    """Return a copy of one group's columns `d` with `KEY_COLUMN`."""
    d = jax.tree.map(lambda column: column, d)
    d[KEY_COLUMN] = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(d.row_count))
    return d
