"""The rows of a table or a batch, each matched to its group's estimate, on which to evaluate a model's methods."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmle.data import Groups
from jaxmle.data.array_groups import BatchGroups, group_rows
from jaxmle.errors import DataError, ModelError, format_list, suggest_alternatives
from jaxmle.inference.batches import match_fit_data
from jaxmle.inference.fit_access import get_estimates, rebuild_problem
from jaxmle.problem.binding import bind_table
from jaxmle.problem.chunks import iterate_padded_chunks
from jaxmle.problem.row_evaluation import evaluate_rows, trace_longest_group
from jaxmle.problem.row_programs import RowMethod, RowProgram
from jaxmle.results import Fit
from jaxmle.results.fit import require_fit
from jaxmle.results.wording import format_group_count
from jaxmle.specification import TrialModel
from jaxmle.specification.layout import make_element_labels

#: The rows in a chunk of groups, each of which also counts the entries of its covariance matrix.
GROUP_CHUNK_SIZE = 2**16
#: The most parameter points in one call. With a full chunk, its output takes 32 MB.
POINT_CHUNK_SIZE = 64
#: A row of a large model counts as this many, to leave room for intermediate values such as a network's activations.
NETWORK_ROW_SIZE = 16
#: The first draw index. It is beyond those of `simulate`, so that no replicate repeats simulated data.
DRAW_INDEX_OFFSET = 2**30


class RowOutput(NamedTuple):
    """The output `name` of a model's `method`, whose traced `program` gives each row an array of `entry_shape`."""

    method: RowMethod
    program: RowProgram
    name: Hashable
    entry_shape: tuple[int, ...]


class RowChunk(NamedTuple):
    """Some groups that have an estimate. Their rows are in the order of the groups."""

    groups: Groups
    fitted_ids: np.ndarray  # each group's index in the fit
    estimates: np.ndarray  # groups by elements
    row_indices: np.ndarray  # each row's index in the whole table

    def repeat_for_rows(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, whose first axis is the group, with a first axis of rows."""
        return np.repeat(values, self.groups.lengths, axis=0)


class FittedRows:
    """The model of `fit`, bound to `data` or by default to the fit's own table.

    Args:
        fit: The fit.
        data: A table with the fit's key columns, or arrays that broadcast to its batch shape.
        response: The response that the user has chosen, if any.
        needs_responses: Whether `data` must have the responses.

    Raises:
        DataError: If a group of `data` is not in the fit, or the fit's own table has changed.
    """

    def __init__(self, fit: Fit, data: Any, response: Hashable | None = None, needs_responses: bool = False) -> None:
        model, by = require_fit(fit).model.restore_snapshot(), list(fit.by)
        if data is None and fit.arrays.shared is None:
            rebuild_problem(fit)  # raises if the table no longer reproduces the maxima
        self.fit, self._response = fit, response
        self._may_lack_responses = data is not None and not needs_responses
        data = fit.data if data is None else match_fit_data(fit, data)
        #: Columns that the table only seems to have, so that no output may depend on them.
        self._unavailable_names: list[Hashable] = []
        has_responses = not self._may_lack_responses
        if isinstance(model, TrialModel) and not has_responses:
            table = group_rows(data, by).table
            has_responses = all(name in table for name in model.task.responses)
            self._unavailable_names += [] if has_responses else model.task.drawn_columns
        self.model, self.groups = bind_table(model, data, by, has_responses)
        self._fitted_ids = find_fitted_ids(fit, self.groups)

    def trace_predictions(self) -> RowOutput:
        """Return the output that holds each row's prediction, or raise `ModelError` if the model has none."""
        model = self.model
        if not isinstance(model, TrialModel):
            if model.predict is None:
                raise ModelError(
                    "The model has no predictions. Use Model(..., predict=), with a function of (p, d) that returns "
                    "each row's expected response."
                )
            return self._make_output(model.compute_predictions, lambda names: names[0])

        def select_name(names: Sequence[Hashable]) -> Hashable:
            if (name := self._select_response(list(model.task.responses))) not in names:
                raise ModelError(
                    f"The trial gives no prediction of the continuous or joint response {name!r}. Record its expected "
                    f"value under that name, before the response is taken: t.record({name}=mean)."
                )
            return name

        return self._make_output(model.compute_predictions, select_name)

    def trace_param(self, name: str) -> RowOutput:
        """Return the output that holds each row's value of the parameter `name`, which varies or has a formula."""
        if not isinstance(name, str) or name not in self.model.varied:
            raise ModelError(
                f"`param` must name a parameter that has a formula or varies, not {name!r}. "
                f"{suggest_alternatives(name, self.model.varied) if self.model.varied else 'The model has none.'}"
            )
        return self._make_output(self.model.compute_row_params, lambda _: name)

    def trace_draws(self, purpose: str) -> RowOutput:
        """Return the output that holds a draw of each row's response. `purpose` begins the message of an error."""
        if not self.model.can_simulate:
            raise ModelError(f"{purpose} a model that can simulate. Use Model(..., simulate=), or a TrialModel.")
        method = self.model.draw_responses if isinstance(self.model, TrialModel) else self.model.draw_columns
        return self._make_output(method, self._select_response)

    def iterate_chunks(self, has_matrices: bool = False) -> Iterator[RowChunk]:
        """Yield the groups that did not fail. With `has_matrices`, a chunk also has room for their covariances."""
        groups, estimates = self.groups, get_estimates(self.fit)
        valid_ids = np.flatnonzero(~self.fit.arrays.is_failed[self._fitted_ids])
        sizes = groups.lengths[valid_ids] + has_matrices * estimates.shape[1] ** 2
        chunk_indices = (np.cumsum(sizes) - sizes) // GROUP_CHUNK_SIZE
        for group_ids in np.split(valid_ids, np.flatnonzero(np.diff(chunk_indices)) + 1) if valid_ids.size else ():
            fitted_ids, subset = self._fitted_ids[group_ids], len(group_ids) < len(groups)
            row_indices = groups.list_rows(group_ids)
            yield RowChunk(groups.take(group_ids) if subset else groups, fitted_ids, estimates[fitted_ids], row_indices)

    def evaluate_points(
        self,
        output: RowOutput,
        chunk: RowChunk,
        make_points: Callable[[np.ndarray], np.ndarray],
        point_count: int,
        seed: int = 0,
    ) -> Iterator[np.ndarray]:
        """Yield `output` for `chunk` at consecutive batches of parameter points, with shape (rows, points, entries).

        A row is NaN if it depends on a missing value. Each point has its own random numbers.

        Args:
            output: The output.
            chunk: The groups.
            make_points: From the indices of some points to their elements, with shape (groups, points, elements).
                The second axis has length 1 if all points are equal.
            point_count: The number of points.
            seed: The seed of the random numbers.
        """
        row_size = NETWORK_ROW_SIZE if self.model.layout.is_limited_memory else 1
        max_count = max(POINT_CHUNK_SIZE * GROUP_CHUNK_SIZE // (row_size * len(chunk.row_indices)), 1)
        batch_size = 1 if point_count == 1 else min(1 << (max_count.bit_length() - 1), POINT_CHUNK_SIZE)
        group_ids = np.arange(len(chunk.groups))
        for indices in iterate_padded_chunks(point_count, batch_size):
            points, shape = make_points(indices), (len(group_ids), batch_size)
            params = self.model.layout.unstack_elements(points.reshape(-1, points.shape[2]))
            params = {name: values.reshape(*points.shape[:2], *values.shape[1:]) for name, values in params.items()}
            draw_indices = np.broadcast_to(indices + DRAW_INDEX_OFFSET, shape)
            rows = evaluate_rows(self.model, output.method, chunk.groups, group_ids, params, draw_indices, seed)
            values = rows.columns[output.name].astype(float, copy=False).reshape(len(chunk.row_indices), batch_size, -1)
            if rows.depends_on_missing:
                values[rows.depends_on_missing[output.name]] = np.nan
            yield values[:, : point_count - indices[0]]

    def evaluate_repeatedly(
        self, output: RowOutput, chunk: RowChunk, elements: np.ndarray, draw_count: int, seed: int = 0
    ) -> Iterator[np.ndarray]:
        """Return `evaluate_points` for `draw_count` copies of `elements`, which have shape (groups, elements)."""
        return self.evaluate_points(output, chunk, lambda _: elements[:, None], draw_count, seed)

    def allocate_rows(self, output: RowOutput) -> np.ndarray:
        """Return NaN with shape (rows, entries), for the whole table."""
        return np.full((self.groups.table.row_count, int(np.prod(output.entry_shape))), np.nan)

    def export_columns(self, output: RowOutput, columns: Mapping[str, np.ndarray]) -> Any:
        """Return `columns` from `allocate_rows` as a frame on the input's index, or as batch-shaped arrays."""
        groups = self.groups
        if isinstance(groups, BatchGroups) and groups.by:
            shape = (*groups.table.batch.batch_shape, groups.table.batch.row_count, *output.entry_shape)
            return {name: values.reshape(shape) for name, values in columns.items()}
        labels = self.get_labels(output)
        frame_columns: dict[str, np.ndarray] = {}
        for name, values in columns.items():
            names = make_element_labels(name, output.entry_shape)
            if labels is not None and output.entry_shape == (len(labels),):
                names = [f"{name}[{label}]" for label in labels]
            frame_columns |= zip(names, values.T, strict=True)
        return groups.table.align_to_input(pd.DataFrame(frame_columns))

    def get_labels(self, output: RowOutput) -> Sequence[Any] | None:
        """Return the labels of a `TrialModel`'s response, or None."""
        return self.model.task.responses.get(str(output.name)) if isinstance(self.model, TrialModel) else None

    def _select_response(self, names: Sequence[Hashable]) -> Hashable:
        if self._response is None and len(names) == 1:
            return names[0]
        if self._response not in names:
            actual = "" if self._response is None else f", not {self._response!r}"
            raise ModelError(
                f"`response` must name one of the responses {format_list(list(map(repr, names)))}{actual}."
            )
        return self._response

    def _make_output(self, method: RowMethod, select_name: Callable[[Sequence[Hashable]], Hashable]) -> RowOutput:
        try:
            program = trace_longest_group(self.model, method, self.groups)[1]
        except DataError as error:
            if not self._may_lack_responses:
                raise
            try:
                self._add_placeholder_columns(method)
            except DataError:  # the fit was loaded without its table
                raise error from None
            program = trace_longest_group(self.model, method, self.groups)[1]
        if names := [column.name for column in program.columns if column.name in self._unavailable_names]:
            raise DataError(
                f"The result depends on the observed {names[0]!r}, so `data` needs that column and every response. To "
                "generate responses for a new design, use `simulate`."
            )
        name = select_name(program.output_names)
        return RowOutput(method, program, name, program.get_entry_shape(name))

    def _add_placeholder_columns(self, method: RowMethod) -> None:
        """Add zeros for the fit's columns that the table lacks and whose values `method` does not use.

        A simulator often reads the response only for its shape, as in `d["y"].shape`.
        """
        table, fitted_groups = self.groups.table, bind_table(self.model, self.fit.data, list(self.fit.by))[1]
        schema, program = trace_longest_group(self.model, method, fitted_groups)
        columns: dict[Hashable, np.ndarray] = {
            column.name: np.zeros((table.row_count, *column.entry_shape), column.dtype)
            for column in schema.columns
            if column.name not in table and column.name not in [used.name for used in program.columns]
        }
        table.add_derived_columns(columns)
        self._unavailable_names += columns


def find_fitted_ids(fit: Fit, groups: Groups, remedy: str = "") -> np.ndarray:
    """Return the index in `fit` of each of `groups`. An unknown one is a `DataError` that ends in `remedy`."""
    if isinstance(groups, BatchGroups) and fit.group_keys.is_positional:
        if (shape := groups.table.batch.batch_shape) != fit.batch_shape:
            raise DataError(f"The arrays have the batch shape {shape}, but the fit has {fit.batch_shape}.")
        return np.arange(len(groups))
    fitted_ids = fit.index.get_indexer(groups.index)
    if unseen_count := int((fitted_ids < 0).sum()):
        raise DataError(
            f"There is no estimate for {groups.describe_group(int(fitted_ids.argmin()))}, which was not in the "
            f"training data ({format_group_count(groups.by, unseen_count)} in all).{remedy}"
        )
    return fitted_ids
