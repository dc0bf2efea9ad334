"""The columns of a data frame or a dict behind one interface, each converted when it is first read."""

from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxmle.data.array_batch import ArrayBatch
from jaxmle.data.frames import (
    ColumnArray,
    convert_sequence,
    convert_series,
    has_numpy_dtype,
    require_eager_frame,
    unwrap_pandas_column,
    wrap_series,
)
from jaxmle.data.integers import MIN_LONG_INTEGER, fill_masked_entries, restore_long_integers
from jaxmle.data.rows import Selection, collapse_broadcast_axes

Rows = np.ndarray | slice


class SourceColumn:
    """A column that is stored as a NumPy array or a pandas extension array.

    Attributes:
        shape: Rows first, then the axes of each entry if they are known without conversion. It is empty for a scalar
            that applies to every row.
    """

    def __init__(self, source: Any) -> None:
        self._source = source
        self.shape: tuple[int, ...] = source.shape

    @cached_property
    def is_numeric(self) -> bool:
        """Whether the column is stored as dense numbers that convert to float64 without error.

        Schema inference may convert any such column, including one that the model does not read.
        """
        kind = getattr(self._source.dtype, "kind", "O")
        if kind not in "iu":
            return kind in "bf"
        integers = self._source if isinstance(self._source, np.ndarray) else np.asarray(self._source.dropna())
        return not integers.size or _is_exact_range(integers.min(), integers.max())

    @property
    def can_be_missing(self) -> bool:
        """Whether the storage type has a missing value, as NumPy's integers and booleans do not."""
        return not (isinstance(self._source, np.ndarray) and self._source.dtype.kind in "biu")

    def read_rows(self, rows: Rows) -> np.ndarray:
        """Return the entries at `rows` as a NumPy array. A scalar is returned as an array with no axes."""
        array = self._array
        if isinstance(array, np.ndarray):
            return array[rows] if self.shape else array
        # Select first: nullable integers stay integers only if no selected row is missing.
        selected = array[rows]
        return restore_long_integers(np.asarray(selected), selected)

    def encode_labels(self, rows: Rows) -> tuple[np.ndarray, np.ndarray] | None:
        """For a pandas array of text or categories, return a code for each of `rows`, or -1, and each code's value.

        That spares a Python object for each row.
        """
        if not isinstance(self._array.dtype, pd.StringDtype | pd.CategoricalDtype):
            return None
        codes, labels = self._array[rows].factorize()
        return codes, np.asarray(labels)

    @property
    def categories(self) -> list[Any] | None:
        """The categories in their declared order, if the column has a categorical type."""
        dtype = self._source.dtype
        return np.asarray(dtype.categories).tolist() if isinstance(dtype, pd.CategoricalDtype) else None

    @cached_property
    def _array(self) -> ColumnArray:
        return self._source


class NarwhalsColumn(SourceColumn):
    """A column that is stored as a Narwhals series."""

    @cached_property
    def is_numeric(self) -> bool:
        series, dtype = self._source, self._source.dtype
        return has_numpy_dtype(dtype) and (
            not dtype.is_integer() or _is_exact_range(series.min() or 0, series.max() or 0)
        )

    @property
    def categories(self) -> list[Any] | None:
        categories = getattr(self._source.dtype, "categories", None)  # only an Enum declares an order
        return None if categories is None else list(categories)

    @cached_property
    def _array(self) -> ColumnArray:
        return convert_series(self._source)


class SparseColumn(SourceColumn):
    """A column that is stored as a SciPy sparse array or matrix."""

    is_numeric = False

    def read_rows(self, rows: Rows) -> np.ndarray:
        indexable = self._source.tocsr() if len(self.shape) <= 2 else self._source
        return np.asarray(indexable[rows].toarray())


class BatchColumn(SourceColumn):
    """An array or a key of an `ArrayBatch`, as a column with the rows of the groups `group_ids`."""

    def __init__(self, batch: ArrayBatch, name: Hashable, group_ids: Selection) -> None:
        self.batch, self._name, self._group_ids = batch, name, group_ids
        self._source = batch.sources.get(name, np.zeros((), np.int8))  # a key is never a long integer
        self.shape = (len(group_ids) * batch.row_count, *batch.get_entry_shape(name))

    @cached_property
    def is_numeric(self) -> bool:
        dtype = self._source.dtype
        if dtype.kind in "iu" and dtype.itemsize == np.dtype(np.int64).itemsize:
            return SourceColumn(collapse_broadcast_axes(self.grid)).is_numeric
        return dtype.kind in "biuf" or np.can_cast(dtype, np.float32)

    @property
    def can_be_missing(self) -> bool:
        return self.grid.dtype.kind not in "biu"

    @cached_property
    def grid(self) -> np.ndarray:
        """The values in their stored dtype, with shape (groups, rows, ...) and broadcast axes."""
        return self.batch.read_array(self._name, self._group_ids)

    @cached_property
    def _array(self) -> ColumnArray:
        return self.grid.reshape(self.shape)


class DuplicateColumn(SourceColumn):
    """The columns of a pandas frame that share a name, which is an error only if they are read."""


def wrap_columns(data: Any) -> tuple[dict[Hashable, SourceColumn], pd.Index | None]:
    """Return the columns of a data frame or a dict by name, and the row index if `data` is a pandas frame."""
    if isinstance(data, ArrayBatch):
        return {name: BatchColumn(data, name, range(data.group_count)) for name in (*data.key_names, *data)}, None
    if isinstance(data, Mapping):
        return {name: wrap_column(values) for name, values in data.items()}, None
    frame = require_eager_frame(data)
    if not isinstance(frame, pd.DataFrame):
        return {series.name: NarwhalsColumn(series) for series in frame.iter_columns()}, None
    selections = {name: frame[name] for name in frame.columns}
    return {
        name: DuplicateColumn(selection) if isinstance(selection, pd.DataFrame) else wrap_column(selection)
        for name, selection in selections.items()
    }, frame.index


def wrap_column(values: Any) -> SourceColumn:
    """Return `values`, a scalar or an array-like with rows on the first axis, as a column."""
    if isinstance(values, pd.Series | pd.Index):
        return SourceColumn(unwrap_pandas_column(values))
    if isinstance(values, list | tuple):
        return SourceColumn(convert_sequence(values))
    if isinstance(values, np.ma.MaskedArray):
        return SourceColumn(fill_masked_entries(values))
    if isinstance(values, pd.DataFrame):  # a matrix, with one row in each entry
        return SourceColumn(restore_long_integers(np.asarray(values), values))
    if isinstance(values, pd.api.extensions.ExtensionArray):
        return SourceColumn(values)
    if sparse.issparse(values):
        return SparseColumn(values)
    if (series := wrap_series(values)) is not None:
        return NarwhalsColumn(series)
    return SourceColumn(convert_to_array(values))


def convert_to_array(values: Any) -> np.ndarray:
    """Return `values` as a NumPy array, or if NumPy rejects them, as one object, which is an error only if read."""
    try:
        return np.asarray(values)
    except TypeError, ValueError:
        return np.fromiter([values], object).reshape(())


def _is_exact_range(minimum: int, maximum: int) -> bool:
    """Return whether float64 represents every integer from `minimum` to `maximum`."""
    return int(minimum) >= -MIN_LONG_INTEGER and int(maximum) <= MIN_LONG_INTEGER
