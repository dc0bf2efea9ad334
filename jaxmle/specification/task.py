"""The specification of an experiment, independent of any model of the subject."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from jaxmle.data.labels import canonicalize_label
from jaxmle.errors import ModelError


@dataclass(frozen=True, eq=False)
class Task:
    """The responses and outcomes of an experiment. Candidate models share one, so that all score the same observations.

    Its functions take `t`, the `Trial`, which has the design columns and every value that the trial has read or sampled
    so far.

    Args:
        responses: For each column of responses, its labels, or None if it is continuous.
        offered: For a response, the columns that name the available options, or a function of `t` that returns a mask.
        outcomes: For each column of outcomes, a function of `(key, t)` that samples one. None is enough for fitting.
        labels: The labels of other columns, whether outcomes or design. Models receive a label as its 0-based index.
        missing: Codes that mark a missed trial in a labelled column. A missing value always marks one.
        all_offered: Codes that mean, in a column that names an option, that every option was available.
        scored: A function of `t`, after the trial, that returns whether it contributes to the likelihood. The state is
            updated either way.
        partial: Whether the responses before a trial's first missing value are scored.
        env: For simulation, a pair of functions. `init(key)` returns the environment's initial state, which is `t.env`,
            and `step(key, state, t)` returns the next state, after each trial.
    """

    responses: Mapping[str, Sequence[Any] | None]
    _: KW_ONLY
    offered: Mapping[str, Sequence[str] | Callable[[Any], Any]] = field(default_factory=dict)
    outcomes: Mapping[str, Callable[[Any, Any], Any] | None] = field(default_factory=dict)
    labels: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    missing: Sequence[Any] = ()
    all_offered: Sequence[Any] = ()
    scored: Callable[[Any], Any] | None = None
    partial: bool = True
    env: tuple[Callable[[Any], Any], Callable[[Any, Any, Any], Any]] | None = None

    def __post_init__(self) -> None:
        self._normalize_fields()
        self._require_valid_columns()
        self._require_valid_functions()

    @property
    def column_labels(self) -> dict[str, Sequence[Any]]:
        """The labels of every column that has them, whether a response or not."""
        return {name: labels for name, labels in {**self.responses, **self.labels}.items() if labels is not None}

    @property
    def drawn_columns(self) -> list[str]:
        """The responses and outcomes, which depend on the subject's behaviour and which a simulation samples."""
        return [*self.responses, *self.outcomes]

    def replace_functions(self, function: Callable[..., Any]) -> Task:
        """Return a copy of the task with `function` in place of each of its functions. It is internal to jaxmle."""
        return replace(
            self,
            offered={name: function if callable(source) else source for name, source in self.offered.items()},
            outcomes={name: None if sampler is None else function for name, sampler in self.outcomes.items()},
            scored=None if self.scored is None else function,
            env=None if self.env is None else (function, function),
        )

    def _normalize_fields(self) -> None:
        """Copy each mapping to a dict, and each sequence or single value to a tuple."""
        for field_name in ("responses", "offered", "outcomes", "labels"):
            if not isinstance(getattr(self, field_name), Mapping):
                raise ModelError(f"A task's `{field_name}` must be a dict with a column's name as each key.")
        normalized_fields = {
            "responses": {
                name: None if labels is None else _convert_to_tuple(labels) for name, labels in self.responses.items()
            },
            "offered": {
                name: source if callable(source) else _convert_to_tuple(source) for name, source in self.offered.items()
            },
            "outcomes": dict(self.outcomes),
            "labels": {name: _convert_to_tuple(labels) for name, labels in self.labels.items()},
            "missing": _convert_to_tuple(self.missing),
            "all_offered": _convert_to_tuple(self.all_offered),
        }
        for field_name, value in normalized_fields.items():
            object.__setattr__(self, field_name, value)

    def _require_valid_columns(self) -> None:
        if not self.responses:
            raise ModelError("A task needs at least one response.")
        if conflicting_names := self.responses.keys() & (self.outcomes.keys() | self.labels.keys()):
            raise ModelError(
                f"Column {conflicting_names.pop()!r} is a response, so it cannot be in `outcomes` or `labels` too."
            )
        missing_codes = {canonicalize_label(code) for code in (None, *self.missing)}
        for name, labels in self.column_labels.items():
            if not labels or len(set(map(canonicalize_label, labels)) - missing_codes) < len(labels):
                raise ModelError(
                    f"The labels {labels} of {name!r} must be distinct, not missing values and not in `missing`."
                )
        for name in self.offered:
            if self.responses.get(name) is None:
                raise ModelError(f"`offered` names {name!r}, which is not a response with labels.")

    def _require_valid_functions(self) -> None:
        if self.env is not None and not (isinstance(self.env, Sequence) and len(self.env) == 2):
            raise ModelError("A task's `env` must be a pair of functions: init(key) and step(key, state, t).")
        for function in (*self.outcomes.values(), self.scored, *(self.env or ())):
            if function is not None and not callable(function):
                raise ModelError(f"A task's outcomes, `scored` and `env` must be functions, not {function!r}.")


def _convert_to_tuple(values: Any) -> tuple[Any, ...]:
    """Return the items of `values`, or `(values,)` for a string or another scalar."""
    return tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else (values,)
