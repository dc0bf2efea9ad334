"""Infer which columns a likelihood reads, and the dtype that it needs for each.

The dtype follows from the model, never from how the table was saved: one empty row turns a column of integers into
floats, and rewards of 0 and 1 are integers only by coincidence. A column is float64 unless the likelihood cannot be
traced that way, as when it is an index or a mask. Such a column is *discrete*: int64, or bool if that fails too.
"""

import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import islice, product
from typing import Any

import jax
import numpy as np

from jaxmle.data import Table
from jaxmle.errors import DataError, ModelError, format_list, suggest_alternatives
from jaxmle.problem.likelihood import trace_likelihood
from jaxmle.problem.tracing import ColumnSpec, Schema, UnknownColumnError, summarize_exception
from jaxmle.specification import Model, TrialModel

LOGLIK_METHOD_NAME = Model.compute_terms.__name__
START_METHOD_NAME = "start"
#: By the name of a model's method, how a message refers to the user's function that it calls.
METHOD_LABELS = {
    LOGLIK_METHOD_NAME: "the log-likelihood",
    START_METHOD_NAME: "the start function",
    Model.draw_columns.__name__: "the simulator",
    Model.compute_predictions.__name__: "`predict`",
    Model.compute_row_params.__name__: "the formula",
    TrialModel.compute_latents.__name__: "the trial",
    TrialModel.draw_responses.__name__: "the trial",
    TrialModel.audit_trials.__name__: "the trial",
}
#: The dtypes of a column, in order of preference.
DTYPES = (np.float64, np.int64, np.bool_)
#: The number of candidate schemas to try before a function is reported as untraceable. Each costs a trace.
MAX_SCHEMA_ATTEMPTS = 120

#: A function that traces a model's method for a schema and a row count. Its result has the `columns` that are read.
type Tracer = Callable[[Schema, int], Any]
#: For each column that is not derived, the index of its dtype in `DTYPES`.
type Candidate = tuple[int, ...]


def infer_schema(
    model: Model,
    table: Table,
    row_count: int,
    method_name: str = LOGLIK_METHOD_NAME,
    tracer: Tracer | None = None,
    tracer_key: Hashable = None,
) -> Schema:
    """Return a schema of `table` with which a method of `model` can be traced for `row_count` rows.

    By default that method is the log-likelihood. For another, pass its `method_name` and a `tracer`, and a
    `tracer_key` if models that share a cache can differ in it.

    Raises:
        DataError: If the method reads a column that is absent or does not hold numbers.
        ModelError: If the method cannot be traced with any candidate schema.
    """
    entry_shapes = {name: table.get_entry_shape(name) for name in table.column_names if table.is_numeric(name)}
    key = (method_name, tracer_key, tuple(table.column_names), tuple(entry_shapes.items()))
    while True:
        try:
            search = _SchemaSearch(tracer or partial(trace_likelihood, model), table, entry_shapes, row_count)
            schema = model.cache.get_or_build(key, partial(search.find_schema, model, method_name))
            if all(table.get_entry_shape(column.name) == column.entry_shape for column in schema.columns):
                return schema
            model.cache.discard(key)
        except UnknownColumnError as lookup_error:
            name = lookup_error.args[0]
            if name in entry_shapes:
                raise ModelError(f"The log-likelihood reads column {name!r} after removing it from `d`.") from None
            try:  # The column may hold numbers that are stored as text. If not, the table's error gives the cause.
                entry_shapes[name] = table.get_numbers(name).shape[1:]
            except DataError as error:
                raise error from None


def convert_trace_error(model: Model, error: Exception, method_name: str = LOGLIK_METHOD_NAME) -> ModelError:
    """Return a `ModelError`, with a remedy if one is known, for an `error` from tracing a method of `model`."""
    if isinstance(error, ModelError):
        return error
    hint = ""
    reads_params = method_name != START_METHOD_NAME
    if reads_params and model.varied and not model.is_causal and isinstance(error, TypeError | ValueError):
        hint = f" {format_vary_hint(model)}"
    elif reads_params and isinstance(error, KeyError) and error.args:
        name = error.args[0]
        hint = f" If it reads p[{name!r}], the model has no such parameter. {suggest_alternatives(name, model.params)}"
    elif isinstance(error, jax.errors.TracerArrayConversionError):
        hint = (
            " Use jax.numpy and jax.scipy in place of NumPy and SciPy, and convert an array with jnp.asarray before "
            "indexing it."
        )
    elif isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        hint = " Use jnp.where in place of `if` and of a boolean index, and jax.lax.scan in place of a loop over rows."
    elif "float32" in str(error):
        hint = " jaxmle fits in float64: create arrays inside the function, or with NumPy."
    return ModelError(f"JAX cannot trace {METHOD_LABELS[method_name]}.{hint} It raised {summarize_exception(error)}")


def format_vary_hint(model: Model) -> str:
    """Return the part of a message that states what `vary` requires of the log-likelihood of `model`."""
    method_name, names = "regress" if model.regressions else "vary", format_list(list(map(repr, model.varied)))
    return (
        f"`{method_name}` gives {names} one value for each row, so each row's term must "
        "use only that row's value. A model that carries a state from row to row must be a TrialModel."
    )


class _SchemaSearch:
    """A search, by trial tracing, for the most preferred dtypes of the columns that are the keys of `entry_shapes`."""

    def __init__(
        self, tracer: Tracer, table: Table, entry_shapes: dict[Hashable, tuple[int, ...]], row_count: int
    ) -> None:
        self.tracer, self.table, self.entry_shapes, self.row_count = tracer, table, entry_shapes, row_count
        self.names = [name for name in entry_shapes if name not in table.derived_dtypes]
        #: The exception for each candidate that could not be traced.
        self.errors: dict[Candidate, Exception] = {}

    def find_schema(self, model: Model, method_name: str) -> Schema:
        """Find the first candidate that can be traced, and then give each column the first dtype that allows it."""
        untried_candidates = (candidate for candidate in self._iterate_candidates() if candidate not in self.errors)
        for candidate in islice(untried_candidates, MAX_SCHEMA_ATTEMPTS):
            if traced := self._try_tracing(candidate):
                break
        else:
            error = self.errors[self._make_stored_candidate()]
            raise convert_trace_error(model, error, method_name) from error
        for index in [self.names.index(column.name) for column in traced.columns if column.name in self.names]:
            alternatives = (_replace_entry(candidate, index, rank) for rank in range(candidate[index]))
            candidate = next(filter(self._try_tracing, alternatives), candidate)
        return self._make_schema(candidate)

    def _iterate_candidates(self) -> Iterator[Candidate]:
        """Yield candidates, likeliest first. Each must have failed before the next is requested."""
        yield (0,) * len(self.names)
        yield self._make_stored_candidate()
        ranks = tuple(_find_narrowest_rank(self.table.get_numbers(name)) for name in self.names)
        # With every column an integer, a fractional index is later reported as such, and not as a tracing error.
        queue = [tuple(min(rank, 1) for rank in ranks), ranks, (1,) * len(ranks)]
        yield from queue
        # Breadth-first search that changes one dtype at a time, and continues only from an error that is new.
        indices, error_keys = sorted(range(len(ranks)), key=lambda index: -ranks[index]), set()
        for candidate in queue:
            error = self.errors[candidate]
            error_key = str(error), *(line_number for _, line_number in traceback.walk_tb(error.__traceback__))
            if error_key not in error_keys:
                error_keys.add(error_key)
                for index, rank in product(indices, range(len(DTYPES))):
                    queue.append(_replace_entry(candidate, index, rank))
                    yield queue[-1]

    def _make_stored_candidate(self) -> Candidate:
        """Return the candidate with int64 for the columns that the table stores as integers or booleans."""
        return tuple(int(self.table.get_values(name).dtype.kind in "biu") for name in self.names)

    def _make_schema(self, candidate: Candidate) -> Schema:
        dtypes = {name: DTYPES[rank] for name, rank in zip(self.names, candidate, strict=True)}
        all_dtypes = dtypes | self.table.derived_dtypes
        columns = tuple(ColumnSpec(name, all_dtypes[name], shape) for name, shape in self.entry_shapes.items())
        return Schema(columns, frozenset(self.table.column_names).difference(self.entry_shapes))

    def _try_tracing(self, candidate: Candidate) -> Any:
        """Return the result of the tracer, or record its exception and return None."""
        if candidate in self.errors:
            return None
        try:
            with warnings.catch_warnings():  # for these two dtype mismatches, JAX only warns
                warnings.filterwarnings("error", "scatter inputs have incompatible types|.*should be integer-typed")
                return self.tracer(self._make_schema(candidate), self.row_count)
        except UnknownColumnError, ModelError:
            raise
        except Exception as error:
            self.errors[candidate] = error
            return None


def _find_narrowest_rank(numbers: np.ndarray) -> int:
    """Return the index of the last of `DTYPES` that can represent the finite entries of `numbers`."""
    numbers = numbers[np.isfinite(numbers)]
    return 0 if (numbers % 1).any() else 2 if np.isin(numbers, (0, 1)).all() else 1


def _replace_entry(candidate: Candidate, index: int, rank: int) -> Candidate:
    return (*candidate[:index], rank, *candidate[index + 1 :])
