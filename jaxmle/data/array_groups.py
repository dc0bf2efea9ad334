"""The groups of an `ArrayBatch`. Nothing is read or allocated for a group until its data are requested."""

import copy
import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.data.array_batch import ArrayBatch
from jaxmle.data.columns import BatchColumn, SourceColumn
from jaxmle.data.groups import Groups, KeyNames, list_key_names
from jaxmle.data.rows import (
    Selection,
    collapse_broadcast_axes,
    convert_to_indexer,
    map_stored_entries,
    narrow_selection,
)
from jaxmle.data.table import Table


class BatchTable(Table):
    """The long table of some groups of an `ArrayBatch`. Its grids have the axes (groups, rows), which may broadcast.

    Attributes:
        weight_name: If not None, a column of weights. In every other column, a row of weight zero reads as its group's
            first row of nonzero weight, because a masked NaN would still reach the gradient.
    """

    weight_name: Hashable | None = None

    def __init__(self, batch: ArrayBatch) -> None:
        super().__init__(batch)
        self.batch = batch
        self._group_ids: Selection = range(batch.group_count)
        self._grids: dict[Hashable, np.ndarray] = {}

    @property
    def grid_shape(self) -> tuple[int, ...]:
        return len(self._group_ids), self.batch.row_count

    def take_groups(self, indices: Selection) -> BatchTable:
        """Return the table of the groups at `indices` within this one."""
        table = copy.copy(self)
        table._group_ids, table._grids = narrow_selection(self._group_ids, indices), {}
        table.row_count = table._source_row_count = len(indices) * self.batch.row_count
        table._source_index, table._source_rows = pd.RangeIndex(table.row_count), range(table.row_count)

        def take_rows(values: np.ndarray) -> np.ndarray:
            grid = values.reshape(*self.grid_shape, *values.shape[1:])
            return grid[convert_to_indexer(indices)].reshape(table.row_count, *values.shape[1:])

        table._numbers = {name: take_rows(values) for name, values in self._marked_numbers.items()}
        table._columns = {
            name: BatchColumn(column.batch, name, table._group_ids)
            if isinstance(column, BatchColumn)
            else SourceColumn(take_rows(self.get_values(name)))
            for name, column in self._columns.items()
        }
        return table

    def take_shared_rows(self, names: Sequence[Hashable]) -> Table | None:
        def is_shared(name: Hashable) -> bool:
            is_array = name in self.batch.sources and name not in self.batch.key_names
            return is_array and len(collapse_broadcast_axes(self.batch.read_array(name, self._group_ids))) == 1

        return self.take_groups(range(1)) if self.weight_name is None and all(map(is_shared, names)) else None

    def add_derived_columns(self, columns: Mapping[Hashable, np.ndarray]) -> None:
        shared_columns = {name: values for name, values in columns.items() if len(values) != self.row_count}
        placeholders = {
            name: np.broadcast_to(values[0], (self.row_count, *values.shape[1:]))
            for name, values in shared_columns.items()
        }
        super().add_derived_columns({**columns, **placeholders})
        for name, values in shared_columns.items():
            batch_shape = self.batch.batch_shape
            batch = ArrayBatch({name: np.broadcast_to(values, (*batch_shape, *values.shape))}, len(batch_shape))
            self._columns[name] = BatchColumn(batch, name, self._group_ids)

    def get_stored_rows(self, name: Hashable) -> np.ndarray:
        column = self._columns[name]
        return column.grid[0] if isinstance(column, BatchColumn) else self.get_values(name)

    def get_values(self, name: Hashable) -> np.ndarray:
        values = super().get_values(name)
        if self.weight_name is None or self.row_count != math.prod(self.grid_shape):  # `take_rows` leaves no grid
            return values
        return self._substitute_rows(name, values.reshape(*self.grid_shape, *values.shape[1:])).reshape(values.shape)

    def get_number_grid(self, name: Hashable) -> np.ndarray:
        if name not in self._grids:
            column = self._columns.get(name)
            if isinstance(column, BatchColumn) and column.is_numeric:
                grid = map_stored_entries(lambda values: values.astype(float, copy=False), column.grid)
                self._grids[name] = self._substitute_rows(name, grid)
            else:
                numbers = self.get_numbers(name)
                self._grids[name] = numbers.reshape(*self.grid_shape, *numbers.shape[1:])
        return self._grids[name]

    def gather_rows(self, grid: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        return grid[np.divmod(row_indices, self.batch.row_count)]

    def describe_row(self, row_index: int | np.integer) -> str:
        index, position = divmod(int(row_index), self.batch.row_count)
        group = f" ({self.batch.describe_group(self._group_ids[index])})" if self.batch.key_names else ""
        return f"row {position}{group}"

    def _substitute_rows(self, name: Hashable, grid: np.ndarray) -> np.ndarray:
        """Return `grid`, of column `name`, with the rows of weight zero replaced. Its axes may be broadcast."""
        if self.weight_name is None or name == self.weight_name or not grid.strides[1]:
            return grid
        is_zero = collapse_broadcast_axes(self.get_number_grid(self.weight_name)) == 0
        if is_zero.ndim != 2 or not is_zero.any():
            return grid
        positions = np.where(is_zero, is_zero.argmin(1, keepdims=True), np.arange(self.batch.row_count))
        positions = positions.reshape(positions.shape + (1,) * (grid.ndim - 2))
        return np.broadcast_to(np.take_along_axis(collapse_broadcast_axes(grid), positions, 1), grid.shape)


class BatchGroups(Groups):
    """All the groups of an `ArrayBatch`, whose keys are their indices along the batch axes."""

    table: BatchTable

    def __init__(self, batch: ArrayBatch) -> None:
        self.table, self.by, self._batch = BatchTable(batch), list(batch.key_names), batch
        self.lengths = np.broadcast_to(batch.row_count, batch.group_count)

    @cached_property
    def index(self) -> pd.Index:
        if len(self.by) > 1:
            return pd.MultiIndex.from_product([pd.RangeIndex(size) for size in self._batch.batch_shape], names=self.by)
        return pd.RangeIndex(len(self), name=next(iter(self.by), None))

    @cached_property
    def hashes(self) -> np.ndarray:
        return self.compute_hashes(slice(None))

    def compute_hashes(self, group_ids: Selection | slice) -> np.ndarray:
        selection = narrow_selection(range(len(self)), group_ids)
        keys = self._batch.compute_keys(selection) or [np.zeros(len(selection), np.int64)]
        if len(keys) == 1:
            return pd.util.hash_array(keys[0])
        return pd.util.hash_pandas_object(pd.DataFrame(dict(enumerate(keys)), copy=False), index=False).to_numpy()

    def describe_group(self, group_id: int | np.integer) -> str:
        return self._batch.describe_group(group_id)

    def describe_position(self, group_id: int | np.integer, position: int | np.integer) -> str:
        return self.describe_row(int(group_id) * self._batch.row_count + int(position))

    def describe_row(self, row_index: int | np.integer) -> str:
        return self.table.describe_row(row_index)

    def _get_keys(self, group_ids: Selection) -> list[pd.Index]:
        if len(self.by) == 1:
            return [pd.Index(group_ids)]
        return [pd.Index(key, copy=False) for key in self._batch.compute_keys(group_ids)]

    def _take_table(self, group_ids: Selection) -> Table:
        return self.table.take_groups(group_ids)


def group_rows(data: Any, by: KeyNames, dropped_rows: np.ndarray | None = None) -> Groups:
    """Return the groups of `data`, a table or an `ArrayBatch`. `dropped_rows` are as for `Table`."""
    if isinstance(data, ArrayBatch) and list_key_names(by) == list(data.key_names):
        return BatchGroups(data)
    return Groups(Table(data, dropped_rows), by)
