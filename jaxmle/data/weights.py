"""Read a column of frequency weights, and remove or repeat rows according to it."""

from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.data.array_groups import BatchGroups
from jaxmle.data.groups import Groups
from jaxmle.data.rows import Selection
from jaxmle.data.table import Table
from jaxmle.errors import DataError

#: The most rows to which weights are expanded for simulation: 256 MB for each column.
MAX_EXPANDED_ROW_COUNT = 2**25
#: Up to this many observations in a group, random numbers are drawn for each, so that resamples and folds are those of
#: the repeated rows. Beyond it they are drawn for each row, so that the cost does not grow with the weights.
MAX_ENUMERATED_COUNT = 2**14


class RepeatedGroups(Groups):
    """The groups `source` with a new table of their rows `row_indices`, which may repeat and are sorted by group.

    `columns` replace those of the same name. A group may have no rows.
    """

    def __init__(
        self, source: Groups, row_indices: np.ndarray, columns: Mapping[Hashable, np.ndarray] | None = None
    ) -> None:
        self._source, self._row_indices, self.by, table = source, row_indices, source.by, source.table
        self.lengths = np.bincount(source.row_group_ids[row_indices], minlength=len(source))
        input_columns = {name: table.get_values(name)[row_indices] for name in table.readable_names}
        self.table = Table(input_columns | dict(columns or {}), dropped_rows=row_indices[:0])
        self.table.add_derived_columns({name: table.get_values(name)[row_indices] for name in table.derived_dtypes})

    @cached_property
    def index(self) -> pd.Index:
        return self._source.index

    @cached_property
    def hashes(self) -> np.ndarray:
        return self._source.hashes

    def describe_row(self, row_index: int | np.integer) -> str:
        return self._source.describe_row(self._row_indices[row_index])

    def _get_keys(self, group_ids: Selection) -> list[pd.Index]:
        return self._source._get_keys(group_ids)


def read_weights(groups: Groups, name: Hashable | None) -> np.ndarray:
    """Return the weights in column `name`, with shape (rows,), or ones if that is None.

    Raises:
        DataError: If a weight is negative, missing or infinite.
    """
    if name is None:
        return np.ones(groups.table.row_count)
    weights = _read_vector(groups.table, name)
    if (invalid_rows := np.flatnonzero(~((weights >= 0) & (weights < np.inf)))).size:
        weight = weights[invalid_rows[0]]
        raise DataError(
            f"The weight in column {name!r} is {'missing' if np.isnan(weight) else f'{weight:g}'} in "
            f"{groups.describe_row(invalid_rows[0])}. Expected a finite number >= 0; a weight of 0 excludes the row."
        )
    return weights


def remove_zero_weights(data: Any, groups: Groups, name: Hashable) -> Groups:
    """Return `groups`, of the input `data`, so that nothing reads a row whose weight in column `name` is zero.

    A table drops such rows, and a batch of arrays substitutes others. A group with no other row keeps them all.
    """
    table = groups.table
    if isinstance(groups, BatchGroups):
        groups.table.weight_name = name
        return groups
    if not (is_zero := _read_vector(table, name) == 0).any():
        return groups
    is_zero &= (np.bincount(groups.row_group_ids, ~is_zero) > 0)[groups.row_group_ids]
    return Groups(Table(data, np.union1d(table.dropped_rows, table.source_row_indices[is_zero])), groups.by)


def expand_weights(groups: Groups, name: Hashable | None) -> Groups:
    """Return `groups` with each row repeated as often as its weight in column `name`, if that is not None.

    Raises:
        DataError: If a weight is not an integer, or their sum exceeds `MAX_EXPANDED_ROW_COUNT`.
    """
    if name is None:
        return groups
    if reason := describe_expansion_error(groups, name):
        raise DataError(f"Simulation draws each row as often as its weight in column {name!r}, but {reason}.")
    counts = read_weights(groups, name).astype(int)
    return RepeatedGroups(groups, np.repeat(groups.row_order, counts[groups.row_order]))


def describe_expansion_error(groups: Groups, name: Hashable | None) -> str | None:
    """Return why `expand_weights` cannot repeat the rows, or None if it can."""
    if name is None:
        return None
    weights = read_weights(groups, name)
    if (fractional_rows := np.flatnonzero(weights % 1)).size:
        return f"{weights[fractional_rows[0]]:g} in {groups.describe_row(fractional_rows[0])} is not an integer"
    if weights.sum() > MAX_EXPANDED_ROW_COUNT:
        return f"the sum of {weights.sum():,.0f} exceeds the limit of {MAX_EXPANDED_ROW_COUNT:,} rows"
    return None


def cast_counts(counts: np.ndarray) -> np.ndarray:
    """Return `counts` as int64 if that changes none of them."""
    with np.errstate(invalid="ignore"):
        integers = counts.astype(np.int64)
    return integers if (integers == counts).all() else counts


def _read_vector(table: Table, name: Hashable) -> np.ndarray:
    if (weights := table.get_numbers(name)).ndim != 1:
        raise DataError(f"Column {name!r} must hold one weight in each row, but has shape {weights.shape}.")
    return weights
