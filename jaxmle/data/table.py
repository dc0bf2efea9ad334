"""An input table, whose columns are validated and parsed one at a time and only when they are read."""

import copy
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.data.array_batch import ArrayBatch
from jaxmle.data.columns import DuplicateColumn, SourceColumn, wrap_column, wrap_columns
from jaxmle.data.frames import get_index_level
from jaxmle.data.integers import exceeds_exact_float_range, find_lossy_integer_index
from jaxmle.data.rows import Selection, collapse_broadcast_axes, convert_to_indexer, expand_selection, narrow_selection
from jaxmle.errors import DataError, suggest_alternatives

#: The number for each spelling of a boolean, in lower case.
BOOLEAN_TEXTS = {"false": 0.0, "true": 1.0}


class Table:
    """A data frame or a dict of columns, without `dropped_rows`: by default those in which every value is missing.

    Row indices in the interface count the remaining rows. Names that start with `_source` refer to all input rows.
    A *grid* is an array whose leading axes, of shape `grid_shape`, hold the rows in C order.

    Attributes:
        column_names: The input columns, followed by the derived ones.
        index_level_names: The named levels of a pandas index. They can be read like columns, for example as keys.
        derived_dtypes: The type of each column that a model has derived.
        dropped_rows: The positions in the input of the rows that are left out.
        row_count: The number of remaining rows.
    """

    def __init__(self, data: Any, dropped_rows: np.ndarray | None = None) -> None:
        self._columns, index = wrap_columns(data)
        self._numbers: dict[Hashable, np.ndarray] = {}
        self._marked_numbers: dict[Hashable, np.ndarray] = {}  # those that were parsed with missing markers
        lengths = Counter(column.shape[0] for column in self._columns.values() if column.shape)
        self._source_row_count = lengths.most_common(1)[0][0] if lengths else min(len(self._columns), 1)
        self._source_index = pd.RangeIndex(self._source_row_count) if index is None else index
        self.column_names = list(self._columns)
        self.derived_dtypes: dict[Hashable, type] = {}

        if dropped_rows is None:
            dropped_rows = np.zeros(0, int) if isinstance(data, ArrayBatch) else self._find_empty_rows()
        self.dropped_rows = rows = dropped_rows
        self._source_rows: Selection = range(self._source_row_count)
        if rows.size:
            self._source_rows = np.delete(np.arange(self._source_row_count), rows)
        self.row_count = self._source_row_count - rows.size
        if not self.row_count:
            raise DataError("The table has no rows of data.")

        self.index_level_names: list[Hashable] = []
        for position, name in enumerate(self._source_index.names):
            if name is not None and name not in self._columns:
                self.index_level_names.append(name)
                self._columns[name] = wrap_column(get_index_level(self._source_index, position))

    def __contains__(self, name: Hashable) -> bool:
        return name in self._columns

    @property
    def readable_names(self) -> list[Hashable]:
        """The names of the input columns and index levels that have one entry per row, or one for all rows."""
        return [
            name
            for name in [*self.index_level_names, *self.column_names]
            if name not in self.derived_dtypes and (self._has_entry_per_row(name) or not self._columns[name].shape)
        ]

    @property
    def row_labels(self) -> pd.Index:
        """The index label of each row."""
        return self._source_index[convert_to_indexer(self._source_rows)]

    @property
    def source_row_indices(self) -> np.ndarray:
        """The position of each row in the input."""
        return expand_selection(self._source_rows)

    @property
    def grid_shape(self) -> tuple[int, ...]:
        return (self.row_count,)

    def take_rows(self, row_indices: Selection) -> Table:
        """Return the table of the rows `row_indices`, in any order. It reads them from the same input, on request."""
        table = copy.copy(self)
        table._source_rows, table.row_count = narrow_selection(self._source_rows, row_indices), len(row_indices)
        table._numbers = {
            name: values[convert_to_indexer(row_indices)] for name, values in self._marked_numbers.items()
        }
        return table

    def align_to_input(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Reindex `frame`, whose index holds row indices, to all input rows and their labels. Other rows are NaN."""
        return (
            frame.set_axis(self.source_row_indices[frame.index])
            .reindex(range(self._source_row_count))
            .set_axis(self._source_index)
        )

    def add_derived_columns(self, columns: Mapping[Hashable, np.ndarray]) -> None:
        """Add `columns` that a model has derived, each of shape (row_count, ...). Their types are final."""
        for name, values in columns.items():
            if name in self._columns:
                raise DataError(f"Rename the column {name!r}: the model derives one of that name.")
            padded_values = values
            if not isinstance(self._source_rows, range) or self._source_rows != range(self._source_row_count):
                padded_values = np.zeros((self._source_row_count, *values.shape[1:]), values.dtype)
                padded_values[convert_to_indexer(self._source_rows)] = values
            self._columns[name], self.derived_dtypes[name] = SourceColumn(padded_values), values.dtype.type
        self.column_names += columns

    def take_shared_rows(self, names: Sequence[Hashable]) -> Table | None:
        """Return the table of one group, if the columns `names` are arrays that are broadcast to every group.

        `add_derived_columns` then accepts columns with only that group's rows, and broadcasts them too.
        """
        return None

    def get_stored_rows(self, name: Hashable) -> np.ndarray:
        """Return the derived column `name`, with only one group's rows if it is broadcast to every group."""
        return self.get_values(name)

    def is_numeric(self, name: Hashable) -> bool:
        """Return whether `get_numbers(name)` is a cast that cannot fail.

        Other columns, such as text, lists, sparse arrays and long integers, may still be valid numbers.
        """
        return self._has_entry_per_row(name) and self._columns[name].is_numeric

    def is_boolean(self, name: Hashable) -> bool:
        return pd.api.types.infer_dtype(self.get_values(name).ravel(), skipna=True) == "boolean"

    def get_categories(self, name: Hashable) -> list[Any] | None:
        """Return the categories of column `name` in their declared order, or None if its type has none."""
        return self._columns[name].categories if self._has_entry_per_row(name) else None

    def get_entry_shape(self, name: Hashable) -> tuple[int, ...]:
        """Return the shape of one row's entry in column `name`."""
        return (self._columns[name] if self.is_numeric(name) else self.get_numbers(name)).shape[1:]

    def get_values(self, name: Hashable) -> np.ndarray:
        """Return the unparsed values of column `name`, with shape (row_count, ...)."""
        if name not in self._columns:
            raise DataError(f"The table has no column {name!r}. {self._suggest_column_fix(name)}")
        column = self._columns[name]
        if isinstance(column, DuplicateColumn):
            raise DataError(f"The table has {column.shape[1]} columns called {name!r}. Rename or drop the duplicates.")
        if column.shape and column.shape[0] != self._source_row_count:
            other_name = next(filter(self._has_entry_per_row, self.column_names))
            raise DataError(
                f"Column {name!r} has {column.shape[0]} rows, but column {other_name!r} has {self._source_row_count}."
            )
        try:
            values = column.read_rows(convert_to_indexer(self._source_rows))
        except MemoryError as error:
            raise DataError(f"Column {name!r} of shape {column.shape} is too large for a dense array.") from error
        return values if column.shape else np.full(self.row_count, values)

    def get_numbers(self, name: Hashable, missing_markers: Sequence[object] = ()) -> np.ndarray:
        """Return column `name` as float64, with shape (row_count, ...) and NaN for a missing value.

        Args:
            name: The column.
            missing_markers: Strings that denote a missing value. The result is cached, so only the first call's apply.

        Raises:
            DataError: If a value is not a number, or is an integer that float64 would round by a harmful amount.
        """
        if name not in self._numbers:
            values = self.get_values(name)
            if self.is_numeric(name) and values.dtype.kind != "O":
                self._numbers[name] = values.astype(float, copy=False)
            else:
                self._numbers[name] = self._parse_numbers(name, values, missing_markers)
                if missing_markers:
                    self._marked_numbers[name] = self._numbers[name]
        return self._numbers[name]

    def get_number_grid(self, name: Hashable) -> np.ndarray:
        """Return the result of `get_numbers` as a grid."""
        return self.get_numbers(name)

    def gather_rows(self, grid: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        """Return the entries of `grid` at `row_indices`, whose axes come first."""
        return grid[row_indices]

    def has_missing_number(self, name: Hashable) -> bool:
        """Return whether the result of `get_numbers` has a NaN."""
        numbers = collapse_broadcast_axes(self.get_number_grid(name))
        return self._columns[name].can_be_missing and bool(np.isnan(numbers.max(initial=0)))

    def factorize_column(self, name: Hashable, sort: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's index among the distinct values of column `name`, or -1 if missing, and those values."""
        is_readable = name in self._columns and self._has_entry_per_row(name)
        encoded = self._columns[name].encode_labels(convert_to_indexer(self._source_rows)) if is_readable else None
        values = self.get_values(name) if encoded is None else encoded[1]
        message = f"Column {name!r} must hold one label in each row"
        if values.ndim != 1:
            raise DataError(f"{message}, but has shape {values.shape}.")
        try:
            codes, distinct_values = _factorize_values(values, sort)
        except TypeError as error:
            raise DataError(f"{message}, such as a string, a number or a date: {error}.") from None
        return codes if encoded is None else np.append(codes, -1)[encoded[0]], distinct_values

    def describe_row(self, row_index: int | np.integer) -> str:
        """Name a row for a message: by its index label, or by its position in the input if labels repeat."""
        position = int(self._source_rows[row_index])
        return f"row {self._source_index[position] if self._source_index.is_unique else position}"

    def _find_empty_rows(self) -> np.ndarray:
        """Return the indices of the input rows in which every value is missing."""
        columns = [self._columns[name] for name in self.column_names if self._has_entry_per_row(name)]
        if not all(column.can_be_missing for column in columns):
            return np.zeros(0, int)
        rows: Selection = range(self._source_row_count)
        # Numbers are fastest to test, and a vector is faster than a matrix.
        for column in sorted(columns, key=lambda column: (not column.is_numeric, len(column.shape))):
            if len(rows):
                rows = narrow_selection(
                    rows, np.flatnonzero(is_missing_row(column.read_rows(convert_to_indexer(rows))))
                )
        return expand_selection(rows)

    def _has_entry_per_row(self, name: Hashable) -> bool:
        column = self._columns[name]
        return column.shape[:1] == (self._source_row_count,) and not isinstance(column, DuplicateColumn)

    def _parse_numbers(self, name: Hashable, values: np.ndarray, missing_markers: Sequence[object]) -> np.ndarray:
        """Convert `values`, the contents of column `name`, to float64, or raise `DataError`."""
        if values.dtype.kind not in "biufOUT":
            raise DataError(f"Column {name!r} holds {values.dtype} values. Convert it to plain numbers.")
        try:
            if values.dtype.kind in "biuf":
                numbers = values.astype(float, copy=False)
            elif isinstance(next(filter(_is_present, values.flat), None), list | tuple | np.ndarray):
                values, numbers = _stack_entries(name, values)
            else:
                numbers = self._parse_scalars(name, values, missing_markers)
        except OverflowError:
            raise DataError(f"Column {name!r} holds an integer beyond the range of float64. Rescale it.") from None
        if values.dtype.kind not in "bf" and (flat_index := find_lossy_integer_index(values, numbers)) is not None:
            raise DataError(
                f"Column {name!r} holds {values.flat[flat_index]} in {self._describe_entry(values, flat_index)}, which "
                f"float64 would round to {numbers.flat[flat_index]:.0f}. Subtract an offset from the column, or "
                "replace identifiers with small integer codes, for example with `pandas.factorize`."
            )
        return numbers

    def _parse_scalars(self, name: Hashable, values: np.ndarray, missing_markers: Sequence[object]) -> np.ndarray:
        """Convert `values`, an array of text or of scalar objects, to float64 of the same shape."""
        objects = values.ravel().astype(object)
        text_markers = [marker for marker in missing_markers if isinstance(marker, str)]
        is_missing = is_missing_row(objects) | pd.Series(objects, dtype=object).isin(text_markers).to_numpy()
        scalars = np.where(is_missing, np.nan, objects)
        try:
            numbers = pd.to_numeric(scalars, errors="coerce")
        except TypeError:  # an entry is a container
            numbers = pd.to_numeric(np.where(list(map(np.isscalar, scalars)), scalars, np.nan), errors="coerce")
        if np.iscomplexobj(numbers):
            raise DataError(f"Column {name!r} holds complex values. Convert it to real numbers.")
        numbers = np.array(numbers, float)
        is_unparsed = np.isnan(numbers) & ~is_missing
        numbers[is_unparsed] = [BOOLEAN_TEXTS.get(str(text).strip().lower(), np.nan) for text in objects[is_unparsed]]
        if (invalid_indices := np.flatnonzero(np.isnan(numbers) & ~is_missing)).size:
            first_index = invalid_indices[0]
            raise DataError(
                f"Column {name!r} holds {objects[first_index]!r} in {self._describe_entry(values, first_index)}, "
                f"which is not a number (values affected: {invalid_indices.size:,}). Encode labels as numbers, or "
                "read the "
                "file with the right `decimal`, `thousands` or `na_values`."
            )
        long_mask = exceeds_exact_float_range(numbers)
        numbers[long_mask] = objects[long_mask].astype(float)  # `to_numeric` does not round long text correctly
        return numbers.reshape(values.shape)

    def _describe_entry(self, values: np.ndarray, flat_index: int) -> str:
        """Name the row that holds `values.flat[flat_index]`."""
        return self.describe_row(flat_index * len(values) // values.size)

    def _suggest_column_fix(self, name: Hashable) -> str:
        """Return the likely remedy for a request for column `name`, which the table lacks."""
        input_names = [column_name for column_name in self.column_names if column_name not in self.derived_dtypes]
        headers = list(map(str, input_names))
        if len(headers) == 1 and headers[0] != (split_header := headers[0].translate(str.maketrans(";\t|", ",,,"))):
            return f"Its only column is {headers[0]!r}: read the file with the right `sep` to get {split_header}."
        if sum(header.startswith("Unnamed:") for header in headers) * 2 >= len(headers):
            return (
                f"{suggest_alternatives(name, self.column_names)} If there are lines above the header, "
                "read with `skiprows`."
            )
        return suggest_alternatives(name, input_names)


def is_missing_row(values: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of `values`, of shape (rows, ...), that hold only nulls and whitespace."""
    is_missing = pd.isna(values)
    if values.dtype.kind in "OUT":
        is_whitespace = (isinstance(value, str) and not value.strip() for value in values.flat)
        is_missing = is_missing | np.fromiter(is_whitespace, bool, values.size).reshape(values.shape)
    return np.asarray(is_missing.all(axis=tuple(range(1, values.ndim))))


def _factorize_values(values: np.ndarray, sort: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return `pd.factorize(values, sort)`. Integers in a narrow range are counted, which is faster than hashing."""
    if not (sort and values.dtype.kind == "i" and values.size) or int(values.max()) - int(values.min()) > values.size:
        return pd.factorize(values, sort=sort)
    offsets = np.subtract(values, minimum := values.min(), dtype=np.int64)
    is_present = np.bincount(offsets) > 0
    return (np.cumsum(is_present) - 1)[offsets], (np.flatnonzero(is_present) + minimum).astype(values.dtype)


def _is_present(entry: Any) -> bool:
    """Return whether `entry` is anything other than a null scalar."""
    return pd.isna(entry) is not True


def _stack_entries(name: Hashable, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Stack `entries`, the sequences in column `name`. A missing entry becomes NaN throughout.

    Returns:
        The stacked values, as objects if any may be a long integer, and the same values as float64.
    """
    try:
        fill_value = np.full(np.shape(next(filter(_is_present, entries.flat))), np.nan)
        sequences = np.where(pd.isna(entries), np.fromiter([fill_value], object), entries).tolist()
        numbers = np.array(sequences, float)
    except TypeError, ValueError:
        raise DataError(f"Every row of column {name!r} must hold numbers in an array of the same shape.") from None
    return np.array(sequences, object) if exceeds_exact_float_range(numbers).any() else numbers, numbers
