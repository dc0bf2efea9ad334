"""Data frames of any library that Narwhals supports, converted to NumPy and pandas without PyArrow."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray
lazy import narwhals as nw

from jaxmle.data.integers import exceeds_exact_float_range, restore_long_integers
from jaxmle.errors import DataError

#: A column in a type that pandas stores without loss.
ColumnArray = np.ndarray | ExtensionArray


def is_dataframe(value: object) -> bool:
    """Return whether `value` is a data frame. A lazy frame counts, so that `convert_to_pandas` can reject it."""
    if isinstance(value, pd.DataFrame):
        return True
    # The first test spares dicts and arrays the import of Narwhals.
    return hasattr(type(value), "columns") and isinstance(_wrap_frame(value), nw.DataFrame | nw.LazyFrame)


def convert_to_pandas(frame: Any) -> pd.DataFrame:
    """Return `frame` as a pandas frame, with its time zones, categories and nullable types.

    A pandas frame is returned as it is. An array column becomes a column with one array in each row.

    Raises:
        DataError: If `frame` is lazy or is not a data frame.
    """
    frame = require_eager_frame(frame)
    if isinstance(frame, pd.DataFrame):
        return frame
    arrays = {series.name: convert_series(series) for series in frame.iter_columns()}
    return pd.DataFrame({name: array if array.ndim == 1 else list(array) for name, array in arrays.items()})


def get_index_level(index: pd.Index, position: int) -> pd.Index:
    """Return the values of level number `position` of `index`.

    `Index.get_level_values(position)` returns another level if that level's name is the integer `position`.
    """
    return index.set_names(range(index.nlevels)).get_level_values(position).rename(index.names[position])


def require_eager_frame(frame: Any) -> pd.DataFrame | nw.DataFrame[Any]:
    """Return a pandas frame as it is and any other eager frame wrapped by Narwhals, or raise `DataError`."""
    if isinstance(frame, pd.DataFrame):
        return frame
    wrapped, type_name = _wrap_frame(frame), type(frame).__name__
    if isinstance(wrapped, nw.LazyFrame):
        raise DataError(
            f"The table is a lazy frame ({type(frame).__module__.partition('.')[0]}.{type_name}). Evaluate it first, "
            "with `.collect()` in Polars or `.compute()` in Dask."
        )
    if not isinstance(wrapped, nw.DataFrame):
        raise DataError(f"The data must be a pandas, Polars or PyArrow table, or a dict of columns, not a {type_name}.")
    return wrapped.to_native() if wrapped.implementation.is_pandas() else wrapped


def wrap_series(values: Any) -> nw.Series[Any] | None:
    """Return a Polars series or a PyArrow array wrapped by Narwhals, and None for any other `values`."""
    if (pyarrow := sys.modules.get("pyarrow")) and isinstance(values, pyarrow.Array):
        values = pyarrow.chunked_array([values])
    if not hasattr(values, "__arrow_c_stream__"):  # spares other arrays the import of Narwhals
        return None
    wrapped = nw.from_native(values, allow_series=True, pass_through=True)
    return wrapped if isinstance(wrapped, nw.Series) else None


def has_numpy_dtype(dtype: Any) -> bool:
    """Return whether the Narwhals `dtype` is a boolean, integer or floating-point type that NumPy also has."""
    return bool(dtype.is_boolean() or dtype.is_float() or (dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128)))


def convert_sequence(values: Sequence[Any]) -> ColumnArray:
    """Return `values` as a column of the type that pandas infers. NumPy would turn a NaN among text into "nan"."""
    try:
        array = unwrap_pandas_column(pd.Series(values))
    except OverflowError:  # an integer beyond the range of float64
        return np.fromiter(values, object, len(values))
    return restore_long_integers(array, values) if isinstance(array, np.ndarray) else array


def unwrap_pandas_column(column: pd.Index | pd.Series) -> ColumnArray:
    """Return the array that holds the values of `column`."""
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def convert_series(series: nw.Series[Any]) -> ColumnArray:
    """Return the values of `series`, of any type, with rows on the first axis. Integers are never rounded."""
    dtype = series.dtype
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:  # `to_numpy` returns naive timestamps in UTC
        return pd.DatetimeIndex(series.to_numpy(), tz="UTC").tz_convert(dtype.time_zone).array
    if isinstance(dtype, nw.Categorical | nw.Enum):
        categories = _get_ordered_categories(series)
        # `to_numpy` replaces the nulls of a PyArrow dictionary with arbitrary categories.
        return pd.Categorical(series.to_list(), categories, ordered=categories is not None)
    if has_numpy_dtype(dtype) and not dtype.is_float() and series.null_count():
        masked_array_type = pd.arrays.BooleanArray if dtype.is_boolean() else pd.arrays.IntegerArray
        filled_values = series.fill_null(False if dtype.is_boolean() else 0).to_numpy()
        return masked_array_type(filled_values, series.is_null().to_numpy())
    if has_numpy_dtype(dtype) or isinstance(dtype, nw.String | nw.Datetime | nw.Date | nw.Duration):
        return series.to_numpy()
    if isinstance(dtype, nw.Array) and series.implementation.is_polars() and has_numpy_dtype(dtype.inner):
        matrix = series.to_numpy()
        if not (dtype.inner.is_integer() and matrix.dtype == np.float64 and exceeds_exact_float_range(matrix).any()):
            return matrix
    return convert_sequence(series.to_list())


def _get_ordered_categories(series: nw.Series[Any]) -> list[Any] | None:
    """Return the categories of a Polars enum or of an ordered PyArrow dictionary, and None for another `series`."""
    if isinstance(dtype := series.dtype, nw.Enum):
        return list(dtype.categories)
    if series.implementation.is_pyarrow() and nw.is_ordered_categorical(series):
        return list(series.to_native().combine_chunks().dictionary.drop_null().unique().to_pylist())
    return None


def _wrap_frame(value: Any) -> Any:
    """Return `value` wrapped by Narwhals if that supports its type, and otherwise unchanged."""
    if (pyarrow := sys.modules.get("pyarrow")) and isinstance(value, pyarrow.RecordBatch):
        value = pyarrow.Table.from_batches([value])
    try:
        return nw.from_native(value, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise DataError(f"The table has duplicate column names. Rename or drop the duplicates. {error}") from None
