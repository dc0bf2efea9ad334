"""Long integers: those of magnitude 2**53 or more, which float64 may round."""

import re
from decimal import Decimal
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

#: The smallest magnitude at which two integers round to the same float64.
MIN_LONG_INTEGER = 2**53
#: The rounding error, as a fraction of a column's range, below which long integers are accepted as float64.
#: Nanosecond timestamps of this century are rounded by up to 256, so they pass if they span 0.3 seconds.
MAX_RELATIVE_ROUNDING_ERROR = 1e-6

#: Text with an exponent, such as "6.022e23", does not match: it denotes a floating-point number.
INTEGER_PATTERN = re.compile(r"\s*([+-]?\d+)(?:\.0*)?\s*")


def exceeds_exact_float_range(numbers: np.ndarray) -> np.ndarray:
    """Return a mask of the finite entries of `numbers` (int64, uint64 or float64) of magnitude 2**53 or more."""
    return ((numbers >= MIN_LONG_INTEGER) | (numbers <= -MIN_LONG_INTEGER)) & np.isfinite(numbers)


def parse_integer(value: object) -> int | None:
    """Return the exact value of an integer, or of a `Decimal` or text that denotes one, and otherwise None."""
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Decimal):
        value = f"{value:f}"
    match = INTEGER_PATTERN.fullmatch(value) if isinstance(value, str) else None
    return int(match[1]) if match else None


def restore_long_integers(converted: np.ndarray, source: Any) -> np.ndarray:
    """Return `converted`, or the values of `source` as objects if the conversion cast a long integer to float64.

    NumPy, pandas and Polars cast integers to float64 when a column also holds a missing value or a float.

    Args:
        converted: The result of converting `source` to an array.
        source: A list or a tuple of scalars, or an array or a pandas object of the same shape as `converted`.
    """
    if converted.dtype != np.float64 or not (long_mask := exceeds_exact_float_range(converted)).any():
        return converted
    objects = np.array(source, object) if isinstance(source, list | tuple) else np.asarray(source.astype(object))
    if not any(isinstance(value, Integral) for value in objects[long_mask]):
        return converted
    return np.where(pd.isna(converted), np.nan, objects)


def fill_masked_entries(values: np.ndarray) -> np.ndarray:
    """Return a NumPy masked array as a plain one, with a missing value for each masked entry and no integer rounded."""
    if not isinstance(values, np.ma.MaskedArray):
        return values
    if values.dtype.kind not in "biuf":
        return np.where(np.ma.getmaskarray(values), np.array(None), values.data.astype(object))
    return restore_long_integers(np.where(np.ma.getmaskarray(values), np.nan, values.data), values)


def find_lossy_integer_index(values: np.ndarray, numbers: np.ndarray) -> int | None:
    """Return the flat index of the first integer in `values` whose rounding in `numbers` matters, if there is one.

    Rounding is harmless if it merges no distinct values and is below `MAX_RELATIVE_ROUNDING_ERROR` of the range.

    Args:
        values: A column of integers or of objects, of any shape.
        numbers: The nearest float64 to each of `values`, with NaN for a missing value.
    """
    long_indices = np.flatnonzero(exceeds_exact_float_range(numbers))
    if not long_indices.size:
        return None
    exact, rounded = values.ravel()[long_indices], numbers.ravel()[long_indices]
    if exact.dtype.kind in "iu":
        low_bits = exact % 2**32  # both halves are exact in float64, and so is each difference
        errors = np.abs(rounded - (exact - low_bits).astype(float) - low_bits)
    else:
        pairs = list(zip(exact, map(int, rounded), strict=True))
        exact = np.array([parse_integer(value) or number for value, number in pairs], object)
        errors = np.abs(exact - np.array([number for _, number in pairs], object)).astype(float)
    if not errors.any():
        return None
    sorted_rounded = np.sort(pd.unique(exact)).astype(float)
    is_merged = np.isin(rounded, sorted_rounded[1:][sorted_rounded[1:] == sorted_rounded[:-1]])
    finite = numbers[np.isfinite(numbers)]
    tolerance = MAX_RELATIVE_ROUNDING_ERROR * (float(finite.max()) - float(finite.min()))
    is_harmful = (errors > 0) & (is_merged | (errors >= tolerance))
    return int(long_indices[is_harmful.argmax()]) if is_harmful.any() else None
