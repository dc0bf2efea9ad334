"""Encode columns of labels as integer codes. Labels match by value, not by storage: 1, 1.0 and " 1" are one label."""

import math
import unicodedata
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from jaxmle.data.groups import Groups
from jaxmle.data.integers import MIN_LONG_INTEGER, parse_integer
from jaxmle.data.table import Table
from jaxmle.errors import DataError, format_list

#: The code of a missing label.
MISSING_CODE = -1


def canonicalize_label(label: object) -> float | int | str:
    """Return the value by which `label` is compared.

    That is a float for a number, an int for an integer that float64 would round, the empty string for a missing
    value, and otherwise the label's text, stripped and in Unicode NFC.
    """
    if isinstance(label, str) and "_" in label:  # `float` would read both "1_12" and "11_2" as 112
        return _normalize_label_text(label)
    try:
        number = float(label)  # type: ignore[arg-type]
    except TypeError, ValueError:
        return "" if pd.isna(np.array([label], object))[0] else _normalize_label_text(label)
    except OverflowError:
        number = math.inf
    if abs(number) >= MIN_LONG_INTEGER and (integer := parse_integer(label)) is not None and integer != number:
        return integer
    return "" if math.isnan(number) else number


def format_label(label: object) -> str:
    """Return `label` as it appears in a parameter's name."""
    value = canonicalize_label(label)
    if isinstance(label, bool | np.bool_) or isinstance(value, str):
        return _normalize_label_text(label)
    return str(int(value)) if value.is_integer() else str(value)


def find_levels(table: Table, name: Hashable) -> tuple[str, ...]:
    """Return the distinct labels of column `name`, formatted and sorted, with numbers before text."""
    levels = {canonicalize_label(label): format_label(label) for label in factorize_labels(table, name)[1]}
    levels.pop("", None)
    return tuple(levels[value] for value in sorted(levels, key=lambda value: (isinstance(value, str), value)))


def list_spellings(labels: Sequence[object]) -> list[object]:
    """Return one spelling of each distinct label that is not missing: the first in sort order, after stripping."""
    labels = [_normalize_label_text(label) if isinstance(label, str) else label for label in labels]
    spellings = {canonicalize_label(label): label for label in sorted(labels, key=str, reverse=True)}
    return [label for value, label in spellings.items() if value != ""]


def encode_labels(groups: Groups, name: Hashable, labels: Sequence[object], remedy: str) -> np.ndarray:
    """Return the index in `labels` of each row's value in column `name`, or `MISSING_CODE` for a missing value.

    Raises:
        DataError: If a value is not in `labels`. The message ends with `remedy`.
    """
    label_indices = {
        value: index
        for index, label in reversed(list(enumerate(labels)))
        for value in (canonicalize_label(label), format_label(label))
    }
    codes, distinct_labels = factorize_labels(groups.table, name)
    indices = [
        label_indices.get(canonicalize_label(label), label_indices.get(format_label(label)))
        if canonicalize_label(label) != ""
        else MISSING_CODE
        for label in distinct_labels
    ]
    if None in indices:
        invalid_code = indices.index(None)
        rows = np.flatnonzero(codes == invalid_code)
        raise DataError(
            f"Column {name!r} holds {distinct_labels[invalid_code]!r} in {groups.describe_row(rows[0])} "
            f"({len(rows):,} such "
            f"rows), which is not one of {format_list(list(map(repr, labels)))}. {remedy}"
        )
    return np.array([*indices, MISSING_CODE])[codes]


def fill_missing_codes(groups: Groups, name: Hashable, codes: np.ndarray, is_optional: np.ndarray | bool) -> np.ndarray:
    """Replace each missing code with the previous one in its group, or else the next one, or else 0.

    Args:
        groups: The grouped table.
        name: The encoded column, for the error message.
        codes: The result of `encode_labels`, with shape (row_count,).
        is_optional: Whether the label may be missing, for each row or for all. Elsewhere that raises `DataError`.
    """
    is_missing = codes == MISSING_CODE
    if (invalid_rows := np.flatnonzero(is_missing & ~np.asarray(is_optional))).size:
        raise DataError(
            f"Column {name!r} has a missing value in {groups.describe_row(invalid_rows[0])} (rows affected: "
            f"{len(invalid_rows):,})."
        )
    if not is_missing.any():
        return codes
    forward_filled = pd.Series(np.where(is_missing, np.nan, codes)).groupby(groups.row_group_ids).ffill()
    return forward_filled.groupby(groups.row_group_ids).bfill().fillna(0).to_numpy(int)


def _normalize_label_text(label: object) -> str:
    return unicodedata.normalize("NFC", str(label).strip())


def factorize_labels(table: Table, name: Hashable) -> tuple[np.ndarray, list[object]]:
    """Return each row's index among the distinct labels of column `name`, and those labels, with dates as text."""
    codes, labels = table.factorize_column(name)
    return codes, labels.tolist() if labels.dtype.kind != "M" else list(map(str, labels))
