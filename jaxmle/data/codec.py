"""Encode NumPy, pandas and Python values as JSON that refers to arrays. docs/storage.md specifies the format."""

import datetime
import decimal
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmle.data.frames import unwrap_pandas_column
from jaxmle.errors import DataError


class TextCodec(NamedTuple):
    """The conversion of one type to and from a string."""

    value_type: type
    format_value: Callable[[Any], str]
    parse_text: Callable[[str], Any]


#: The types that are saved as text, by tag. A `datetime` is also a `date`, so it comes first.
TEXT_CODECS = {
    "float": TextCodec(float, repr, float),
    "bytes": TextCodec(bytes, bytes.hex, bytes.fromhex),
    "decimal": TextCodec(decimal.Decimal, str, decimal.Decimal),
    "uuid": TextCodec(uuid.UUID, str, uuid.UUID),
    "datetime": TextCodec(datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": TextCodec(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": TextCodec(datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
}

#: For each other tag, the function that constructs a value from its decoded parts.
DECODERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "scalar": lambda array: array[()],
    "texts": lambda codes, *strings: np.array(strings, object)[codes],
    "objects": lambda *items: np.fromiter(items, object, len(items)),
    "typed": lambda dtype, items: pd.array(items, dtype),
    "timestamp": lambda utc_time, zone: pd.DatetimeIndex([utc_time], tz="UTC").tz_convert(zone)[0],
    "timedelta": pd.Timedelta,
    "period": lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
    "interval": pd.Interval,
    "range": lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "index": lambda values, name: pd.Index(values, dtype=values.dtype, name=name, tupleize_cols=False),
    "levels": lambda levels, codes: pd.MultiIndex(levels, codes, names=[level.name for level in levels]),
    "series": lambda values, index, name: pd.Series(values, index, values.dtype, name),
    "frame": lambda index, names, *columns: (
        pd.DataFrame({position: pd.Series(values, dtype=values.dtype) for position, values in enumerate(columns)})
        .set_axis(index)
        .set_axis(names, axis=1)
    ),
}


def encode_value(value: Any, arrays: list[np.ndarray]) -> Any:
    """Return `value` as a JSON node, and append each array in it whose dtype is not object to `arrays`."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        arrays.append(value)
        return ["array", len(arrays) - 1]
    if decomposition := _decompose_value(value):
        tag, *parts = decomposition
        return [tag, *(encode_value(part, arrays) for part in parts)]
    for tag, codec in TEXT_CODECS.items():
        if isinstance(value, codec.value_type):
            return [tag, codec.format_value(value)]
    raise DataError(
        f"Cannot save {value!r}, of type {type(value).__name__}. Use text, numbers or dates as keys and column names."
    )


def decode_value(node: Any, read_array: Callable[[int], np.ndarray]) -> Any:
    """Return the value that `encode_value` encoded as `node`. `read_array` returns an array by its index."""
    if not isinstance(node, list):
        return node
    tag, *parts = node
    if tag == "array":
        return read_array(*parts)
    if tag in TEXT_CODECS:
        return TEXT_CODECS[tag].parse_text(*parts)
    return DECODERS[tag](*(decode_value(part, read_array) for part in parts))


def _decompose_value(value: Any) -> Sequence[Any]:
    """Return a tag of `DECODERS` followed by the arguments that reconstruct `value`, or () if no tag applies."""
    match value:
        case tuple():
            return "tuple", *value
        case dict():
            return "dict", tuple(value), tuple(value.values())
        case np.generic():
            return "scalar", np.asarray(value)
        case np.ndarray() if set(map(type, value)) == {str}:
            string_codes: dict[str, int] = {}
            codes = np.array([string_codes.setdefault(string, len(string_codes)) for string in value], np.int64)
            return "texts", codes, *string_codes
        case np.ndarray():
            return "objects", *value
        case pd.Timestamp():
            return "timestamp", value.to_datetime64(), _get_time_zone_name(value)
        case pd.Timedelta():
            return "timedelta", value.to_timedelta64()
        case pd.Period():
            return "period", value.ordinal, value.freqstr
        case pd.Interval():
            return "interval", value.left, value.right, value.closed
        case pd.api.extensions.ExtensionArray():
            return "typed", str(value.dtype), np.asarray(value, object)
        case pd.RangeIndex():
            return "range", value.start, value.stop, value.step, value.name
        case pd.MultiIndex():
            return "levels", tuple(value.levels), tuple(value.codes)
        case pd.Index():
            return "index", unwrap_pandas_column(value), value.name
        case pd.Series():
            return "series", unwrap_pandas_column(value), value.index, value.name
        case pd.DataFrame():
            return "frame", value.index, value.columns, *(unwrap_pandas_column(column) for _, column in value.items())
    return ()


def _get_time_zone_name(timestamp: pd.Timestamp) -> str | None:
    """Return the name of the time zone of `timestamp`, or raise `DataError` if pandas cannot parse that name."""
    if timestamp.tz is None:
        return None
    zone_name = str(timestamp.tz)
    try:
        timestamp.tz_convert(zone_name)
    except KeyError, ValueError:
        raise DataError(f"Cannot save the time zone {zone_name}. Use a named one, such as 'Europe/Paris'.") from None
    return zone_name
