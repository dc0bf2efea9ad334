"""The keys of a fit's groups, from which its index is built when it is first read."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmle.data import Groups, get_index_level
from jaxmle.data.array_groups import BatchGroups


class GroupKeys(NamedTuple):
    """The groups of a table, which have key columns, or those of an array batch, whose keys are their positions."""

    names: tuple[Hashable, ...]
    batch_shape: tuple[int, ...]  # for a table, (group_count,), or () if it has no keys
    columns: tuple[pd.Index, ...] = ()  # for a table, each key column's value in each group

    @classmethod
    def from_groups(cls, groups: Groups) -> GroupKeys:
        if isinstance(groups, BatchGroups):
            return cls(tuple(groups.by), groups.table.batch.batch_shape)
        return cls(tuple(groups.by), (len(groups),) if groups.by else (), tuple(groups.keys))

    @classmethod
    def from_index(cls, index: pd.Index, names: tuple[Hashable, ...]) -> GroupKeys:
        columns = tuple(get_index_level(index, position) for position in range(len(names)))
        return cls(names, (len(index),) if names else (), columns)

    @property
    def group_count(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def is_positional(self) -> bool:
        """Whether the groups are those of an array batch."""
        return bool(self.names) and not self.columns

    def make_index(self, group_ids: np.ndarray | None = None) -> pd.Index:
        """Return the keys of `group_ids`, or by default of all groups, as the index of a frame."""
        if self.columns:
            columns = [column if group_ids is None else column[group_ids] for column in self.columns]
            if len(columns) > 1:
                return pd.MultiIndex.from_arrays(columns, names=self.names)
            return columns[0].rename(self.names[0])
        if len(self.names) > 1:
            levels: Any = [pd.RangeIndex(length) for length in self.batch_shape]
            if group_ids is None:
                return pd.MultiIndex.from_product(levels, names=self.names)
            codes: Any = np.unravel_index(group_ids, self.batch_shape)
            return pd.MultiIndex(levels, codes, names=self.names)
        index = pd.RangeIndex(self.group_count, name=next(iter(self.names), None))
        return index if group_ids is None else index[group_ids]
