"""Cast a table's columns to the dtypes that a program needs, and fill their missing values."""

from collections.abc import Hashable

import numpy as np

from jaxmle.compiler.tracing.jaxprs import Dependencies
from jaxmle.data import Table
from jaxmle.data.rows import collapse_broadcast_axes, map_stored_entries
from jaxmle.errors import DataError
from jaxmle.problem.tracing import ColumnSpec

#: A column with at most this many distinct values is taken to hold codes. A model may treat any one code specially, so
#: a check that needs a representative of the column tries them all.
MAX_CODE_COUNT = 12
#: The number of fill values for any other column, evenly spaced by rank. Each costs an evaluation of the likelihood.
FILL_VALUE_COUNT = 4


class TypedColumns:
    """A cache of the columns of `table` as grids, cast to the dtypes that a program needs."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._values: dict[tuple[Hashable, int], np.ndarray] = {}
        self._has_missing: dict[Hashable, bool] = {}
        self._fill_values: dict[Hashable, np.ndarray] = {}

    def get_values(self, column: ColumnSpec, nan_aware_columns: Dependencies, fill_index: int = 0) -> np.ndarray:
        """Return the values of `column` in its dtype.

        A missing value stays NaN in a float column that is in `nan_aware_columns`. Otherwise it is replaced by the
        entry of `select_fill_values` at `fill_index`.
        """
        if (column.name, fill_index) not in self._values:
            keeps_nan = column.dtype is np.float64 and column.name in nan_aware_columns
            fill_value = np.nan if keeps_nan else self.select_fill_values(column)[fill_index]
            self._values[column.name, fill_index] = self.fill_and_cast(column, fill_value)
        return self._values[column.name, fill_index]

    def has_missing(self, column: ColumnSpec) -> bool:
        """Return whether any row of the table has a missing value in `column`."""
        if column.name not in self._has_missing:
            self._has_missing[column.name] = self.table.has_missing_number(column.name)
        return self._has_missing[column.name]

    def compute_missing_mask(self, column: ColumnSpec) -> np.ndarray:
        """Return the grid of whether each row has a missing value in `column`."""
        is_missing = map_stored_entries(np.isnan, self.table.get_number_grid(column.name))
        return is_missing.any(tuple(range(-len(column.entry_shape), 0))) if column.entry_shape else is_missing

    def select_fill_values(self, column: ColumnSpec) -> np.ndarray:
        """Return the values to try in place of a missing one, largest first: all codes of `column`, or a few values."""
        if not self.has_missing(column):
            return np.zeros(1)
        if column.name not in self._fill_values:
            numbers = collapse_broadcast_axes(self.table.get_number_grid(column.name))
            values = np.unique(numbers[np.isfinite(numbers)])
            values = values if len(values) > 1 else np.union1d(values, [0, 1])
            count = len(values) if len(values) <= MAX_CODE_COUNT else FILL_VALUE_COUNT
            self._fill_values[column.name] = values[np.linspace(len(values) - 1, 0, count).round().astype(int)]
        return self._fill_values[column.name]

    def fill_and_cast(self, column: ColumnSpec, fill_value: float) -> np.ndarray:
        """Return `column` in its dtype, with `fill_value` for each missing value. Raise if the cast changes a value."""

        def convert_entries(numbers: np.ndarray) -> np.ndarray:
            if not np.isnan(fill_value) and self.has_missing(column):
                numbers = np.where(np.isnan(numbers), fill_value, numbers)
            with np.errstate(invalid="ignore"):
                values: np.ndarray = numbers.astype(column.dtype, copy=False)
            if values is numbers:
                return values
            if (is_invalid := (numbers != 0) & (numbers != 1) if column.is_mask else values != numbers).any():
                index, grid_shape = np.unravel_index(is_invalid.argmax(), numbers.shape), self.table.grid_shape
                row = self.table.describe_row(np.ravel_multi_index(index[: len(grid_shape)], grid_shape))
                is_boolean = column.is_mask or column.dtype is np.bool_
                raise DataError(
                    f"Column {column.name!r} holds {numbers[index]} in {row}, "
                    f"but the likelihood requires {'a boolean (0 or 1)' if is_boolean else 'an integer'}."
                )
            return values

        return map_stored_entries(convert_entries, self.table.get_number_grid(column.name))
