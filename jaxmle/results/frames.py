"""Frames that begin with the group keys of a fit."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.data import get_index_level
from jaxmle.errors import DataError


def get_group_keys(index: pd.Index, group_ids: np.ndarray) -> dict[Hashable, pd.Index]:
    """Return each key column's values for `group_ids`, by name. `index` is a fit's, which has no keys without `by`."""
    return {
        name: get_index_level(index, position)[group_ids]
        for position, name in enumerate(index.names)
        if name is not None
    }


def make_keyed_frame(index: pd.Index, group_ids: np.ndarray, columns: Mapping[str, Any]) -> pd.DataFrame:
    """Return a frame with a row for each of `group_ids`: the group's keys from a fit's `index`, and then `columns`.

    The frame shares the memory of `columns`.

    Raises:
        DataError: If a key column has the name of one of `columns`.
    """
    keys = get_group_keys(index, group_ids)
    if conflicting_names := [name for name in keys if name in columns]:
        raise DataError(f"Rename the key column {conflicting_names[0]!r}: the result has a column of that name.")
    return pd.DataFrame(keys | dict(columns), copy=False)


def make_long_frame(
    index: pd.Index, label_column: str, row_labels: Sequence[str], arrays: Mapping[str, np.ndarray]
) -> pd.DataFrame:
    """Return a frame in long format, with a row for each group and label.

    Args:
        index: A fit's index, which has the group keys.
        label_column: The name of the column that holds `row_labels`.
        row_labels: The labels of each group's rows.
        arrays: The other columns, each with shape (groups, labels).
    """
    labels = pd.array(row_labels, "str")[np.tile(np.arange(len(row_labels)), len(index))]
    columns = {label_column: labels} | {name: array.ravel() for name, array in arrays.items()}
    return make_keyed_frame(index, np.repeat(np.arange(len(index)), len(row_labels)), columns)
