"""Group the rows of a table by key, and index them as arrays with one group per row."""

import os
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmle.data.integers import exceeds_exact_float_range, restore_long_integers
from jaxmle.data.rows import (
    Selection,
    broadcast_if_constant,
    collapse_broadcast_axes,
    convert_to_indexer,
    get_rows,
    narrow_selection,
)
from jaxmle.data.table import Table, is_missing_row
from jaxmle.errors import DataError, format_list

#: The type of the argument `by`: the name of one key column, the names of several, or None for a single group.
KeyNames = Hashable | Sequence[Hashable] | None

#: Warnings are attributed to the first caller outside this directory.
PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"


class FactorizedKey(NamedTuple):
    """A key column as integer codes."""

    codes: np.ndarray  # each row's index in `levels`
    levels: pd.Index  # the sorted distinct values
    similar_levels: list[list[object]]  # sets of levels that are probably spellings of one key


class Groups:
    """The groups of a table, in sorted key order. Rows keep their order within a group.

    Attributes:
        table: The grouped table.
        by: The names of the key columns.
        lengths: The number of rows in each group. It is broadcast if they are all equal.
        is_sorted: Whether the table has the rows in the order of the groups.
    """

    is_sorted = True
    _similar_levels: Sequence[list[list[object]]] = ()

    def __init__(self, table: Table, by: KeyNames) -> None:
        self.table, self.by = table, list_key_names(by)
        if runs := _find_sorted_runs(table, self.by):
            offsets, self._keys = runs
            self.lengths = broadcast_if_constant(np.diff(offsets, append=table.row_count))
            return
        factorized_keys = [_factorize_key(table, name) for name in self.by]
        group_ids = factorized_keys[0].codes
        for key in factorized_keys[1:]:
            group_ids = pd.factorize(group_ids * len(key.levels) + key.codes, sort=True)[0]
        self.lengths = broadcast_if_constant(np.bincount(group_ids))
        self.is_sorted = bool((group_ids[1:] >= group_ids[:-1]).all())
        if not self.is_sorted:
            self.row_order = _argsort_codes(group_ids)
        first_rows = self.get_row_indices(np.arange(len(self)), np.zeros(1, int))[:, 0]
        self._keys = [key.levels[key.codes[first_rows]] for key in factorized_keys]
        self._similar_levels = [key.similar_levels for key in factorized_keys]

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def root(self) -> Groups:
        """All the groups of the input, of which these may be a subset."""
        return self

    @cached_property
    def keys(self) -> list[pd.Index]:
        """For each key column, its value in each group."""
        return self._get_keys(range(len(self)))

    @cached_property
    def row_order(self) -> np.ndarray:
        """The row indices sorted by group, with shape (row_count,)."""
        return np.arange(self.table.row_count)

    @cached_property
    def offsets(self) -> np.ndarray:
        """The index in `row_order` of each group's first row."""
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def length_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct `lengths` in ascending order, and the number of groups that have each."""
        if len(lengths := collapse_broadcast_axes(self.lengths)) == 1:
            return lengths, np.array([len(self)])
        return np.unique(lengths, return_counts=True)

    @property
    def max_length(self) -> int:
        return int(self.length_counts[0][-1])

    @cached_property
    def row_group_ids(self) -> np.ndarray:
        """The group of each row, with shape (row_count,)."""
        sorted_ids = np.repeat(np.arange(len(self)), self.lengths)
        if self.is_sorted:
            return sorted_ids
        group_ids = np.empty_like(self.row_order)
        group_ids[self.row_order] = sorted_ids
        return group_ids

    @cached_property
    def index(self) -> pd.Index:
        """The keys as the index of a frame with one row per group."""
        if len(self.keys) > 1:
            return pd.MultiIndex.from_arrays(self.keys, names=self.by)
        return self.keys[0].rename(self.by[0]) if self.keys else pd.RangeIndex(1)

    @cached_property
    def hashes(self) -> np.ndarray:
        """A uint64 for each group that depends on its key alone, in any time resolution or Unicode normal form."""
        keys = [_canonicalize_key(key) for key in self.keys]
        if len(keys) == 1 and isinstance(keys[0].dtype, np.dtype) and keys[0].dtype.kind in "iu":
            return pd.util.hash_array(keys[0].to_numpy())  # the same, without the cost of a series
        if all(key is original for key, original in zip(keys, self.keys, strict=True)):
            index = self.index
        else:
            index = pd.MultiIndex.from_arrays(keys) if len(keys) > 1 else keys[0]
        return pd.util.hash_pandas_object(index, index=False).to_numpy()

    def compute_hashes(self, group_ids: Selection | slice) -> np.ndarray:
        """Return `hashes[group_ids]`. For the groups of arrays, the others are not computed."""
        return self.hashes[convert_to_indexer(group_ids)]

    def take(self, group_ids: Selection | slice) -> Groups:
        """Return the groups at the ascending `group_ids`, renumbered from zero, with a table of only their rows.

        Their keys, hashes and descriptions are unchanged. No other group's data are read.
        """
        return GroupSubset(self, narrow_selection(range(len(self)), group_ids))

    def get_row_indices(self, group_ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return the row indices at `positions` within each group. Beyond its end, a group repeats its last row.

        Args:
            group_ids: Shape (groups,).
            positions: Shape (positions,), or (groups, positions), which is also the shape of the result.
        """
        indices = self.offsets[group_ids, None] + np.minimum(positions, self.lengths[group_ids, None] - 1)
        return indices if self.is_sorted else self.row_order[indices]

    def list_rows(self, group_ids: np.ndarray) -> np.ndarray:
        """Return the row indices of each of `group_ids`, concatenated."""
        lengths = self.lengths[group_ids]
        indices = np.repeat(self.offsets[group_ids] - (np.cumsum(lengths) - lengths), lengths) + np.arange(
            lengths.sum()
        )
        return indices if self.is_sorted else self.row_order[indices]

    def gather_groups(self, grids: Sequence[np.ndarray], group_ids: np.ndarray, row_count: int) -> list[np.ndarray]:
        """Return each of the table's `grids` for the ascending `group_ids`, with the leading axes (groups, rows).

        A shorter group repeats its last row. If all groups are in order and have `row_count` rows, broadcast axes stay
        broadcast, and the result for all of them is a view.
        """
        if not self.is_sorted or self.length_counts[0].tolist() != [row_count]:
            row_indices = self.get_row_indices(group_ids, np.arange(row_count))
            return [self.table.gather_rows(grid, row_indices) for grid in grids]
        arrays = [grid.reshape(len(self), row_count, *grid.shape[len(self.table.grid_shape) :]) for grid in grids]
        return arrays if len(group_ids) == len(self) else get_rows(arrays, group_ids)

    def get_group_data(self, group_id: int) -> GroupData:
        """Return the data of one group, for functions that run on the host."""
        rows = slice(self.offsets[group_id], self.offsets[group_id] + self.lengths[group_id])
        return GroupData(self.table, np.arange(rows.start, rows.stop) if self.is_sorted else self.row_order[rows])

    def warn_once(self, topic: Hashable, message: str) -> None:
        """Issue the warning `message`, unless any subset of `root` has had one about `topic`."""
        token = object()
        if vars(self.root).setdefault("_warning_tokens", {}).setdefault(topic, token) is token:  # atomic
            warnings.warn(message, skip_file_prefixes=(PACKAGE_DIRECTORY,))

    def warn_about_similar_keys(self) -> None:
        """Issue one warning for the similar keys in all key columns."""
        descriptions = [
            f"{' and '.join(map(repr, similar_keys))} in column {name!r}"
            for name, similar_levels in zip(self.by, self._similar_levels, strict=False)
            for similar_keys in similar_levels
        ]
        if descriptions:
            warnings.warn(
                "Keys that differ only in case, character width, spacing or a final period are separate groups: "
                f"{format_list(descriptions)}. To merge them, use one spelling.",
                skip_file_prefixes=(PACKAGE_DIRECTORY,),
            )

    def describe_group(self, group_id: int | np.integer) -> str:
        """Name a group for a message, by its keys."""
        return (
            ", ".join(f"{name} {key[int(group_id)]}" for name, key in zip(self.by, self.keys, strict=True))
            or "the data"
        )

    def describe_position(self, group_id: int | np.integer, position: int | np.integer) -> str:
        """Name the row at `position` within a group, for a message."""
        index = self.offsets[group_id] + position
        return self._describe_group_row(group_id, index if self.is_sorted else self.row_order[index])

    def describe_row(self, row_index: int | np.integer) -> str:
        """Name a row of the table and its group, for a message."""
        return self._describe_group_row(self.row_group_ids[row_index], row_index)

    def _describe_group_row(self, group_id: int | np.integer, row_index: int | np.integer) -> str:
        description = self.table.describe_row(row_index)
        return f"{description} ({self.describe_group(group_id)})" if self.by else description

    def _get_keys(self, group_ids: Selection) -> list[pd.Index]:
        return [key[convert_to_indexer(group_ids)] for key in self._keys]

    def _take_table(self, group_ids: Selection) -> Table:
        """Return the table with the rows of `group_ids`, in the order of the groups."""
        offsets, lengths = (array[convert_to_indexer(group_ids)] for array in (self.offsets, self.lengths))
        indices: Selection = range(offsets[0], offsets[-1] + lengths[-1])
        if not isinstance(group_ids, range):
            indices = np.repeat(offsets - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
        return self.table.take_rows(indices if self.is_sorted else self.row_order[convert_to_indexer(indices)])


class GroupSubset(Groups):
    """The groups `root_ids` of `root`, as `Groups.take` returns them."""

    def __init__(self, root: Groups, root_ids: Selection) -> None:
        self._root, self._root_ids = root, root_ids
        self.table, self.by = root._take_table(root_ids), root.by
        self.lengths = broadcast_if_constant(get_rows(root.lengths, convert_to_indexer(root_ids)))

    @property
    def root(self) -> Groups:
        return self._root

    @cached_property
    def keys(self) -> list[pd.Index]:
        return self._root._get_keys(self._root_ids)

    @cached_property
    def hashes(self) -> np.ndarray:
        return self._root.compute_hashes(self._root_ids)

    def take(self, group_ids: Selection | slice) -> Groups:
        return GroupSubset(self._root, narrow_selection(self._root_ids, group_ids))

    def describe_group(self, group_id: int | np.integer) -> str:
        return self._root.describe_group(self._root_ids[group_id])

    def describe_position(self, group_id: int | np.integer, position: int | np.integer) -> str:
        return self._root.describe_position(self._root_ids[group_id], position)

    def describe_row(self, row_index: int | np.integer) -> str:
        group_id = self.row_group_ids[row_index]
        return self.describe_position(group_id, row_index - self.offsets[group_id])


class GroupData(Mapping[Hashable, np.ndarray]):
    """The float64 columns of a table at `row_indices`. It records which are read, and which as masks."""

    def __init__(self, table: Table, row_indices: np.ndarray) -> None:
        self._table, self._row_indices = table, row_indices
        self.accessed_names: set[Hashable] = set()
        self._access_order: list[Hashable] = []
        self.mask_names: set[Hashable] = set()

    def __getitem__(self, name: Hashable) -> np.ndarray:
        self.accessed_names.add(name)
        self._access_order.append(name)
        values = self._table.gather_rows(self._table.get_number_grid(name), self._row_indices)
        return values.astype(bool) if name in self.mask_names else values

    def apply_function(self, function: Callable[[GroupData], Any]) -> Any:
        """Return `function(self)`. While that fails on a type, retry with the last 0/1 column it read as booleans."""
        try:
            return function(self)
        except TypeError, IndexError:
            for name in reversed(self._access_order):
                if name not in self.mask_names and np.isin(self[name], (0, 1)).all():
                    self.mask_names.add(name)
                    return self.apply_function(function)
            raise

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._table.column_names)

    def __len__(self) -> int:
        return len(self._table.column_names)


def list_key_names(by: KeyNames) -> list[Hashable]:
    """Return the argument `by` as a list, or raise `DataError`."""
    names: list[Hashable] = [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
    if not all(isinstance(name, Hashable) and not isinstance(name, pd.Series | pd.Index) for name in names):
        raise DataError("`by` must be the name of a column, or a list of names.")
    return names


def _find_sorted_runs(table: Table, by: Sequence[Hashable]) -> tuple[np.ndarray, list[pd.Index]] | None:
    """Return each group's first row and its keys, if the key columns `by` hold integers in ascending order."""
    if not all(name in table and table.is_numeric(name) for name in by):
        return None
    columns = [table.get_values(name) for name in by]
    if not all(column.ndim == 1 and column.dtype.kind in "iu" for column in columns):
        return None
    is_first = np.zeros(table.row_count, bool)
    is_first[0] = True
    for column in columns:
        is_first[1:] |= column[1:] != column[:-1]
    offsets = np.flatnonzero(is_first)
    keys, is_ascending = [column[offsets] for column in columns], np.zeros(len(offsets) - 1, bool)
    for key in reversed(keys):
        is_ascending = (key[1:] > key[:-1]) | ((key[1:] == key[:-1]) & is_ascending)
    return (offsets, [pd.Index(key, copy=False) for key in keys]) if is_ascending.all() else None


def _argsort_codes(codes: np.ndarray) -> np.ndarray:
    """Return `np.argsort(codes, kind="stable")` for `codes` below their count, by NumPy's much faster SIMD sort."""
    bit_count = len(codes).bit_length()
    if 2 * bit_count >= np.iinfo(np.int64).bits:
        return np.argsort(codes, kind="stable")
    pairs = (codes.astype(np.int64, copy=False) << bit_count) | np.arange(len(codes))
    pairs.sort()
    return pairs & ((1 << bit_count) - 1)


def _factorize_key(table: Table, name: Hashable) -> FactorizedKey:
    """Factorize the key column `name`, or raise `DataError` if a key is missing or ambiguous."""
    codes, values = table.factorize_column(name, sort=True)
    if (is_missing := is_missing_row(values)).any() or codes.min() < 0:
        missing_rows = np.flatnonzero(np.append(is_missing, True)[codes])
        raise DataError(
            f"The key column {name!r} has a missing value in {table.describe_row(missing_rows[0])} "
            f"({missing_rows.size:,} such "
            "rows). Fill in the key, or drop the row."
        )
    levels = pd.Index(values.astype(float) if values.dtype == np.float16 else values).infer_objects()
    similar_levels = find_similar_keys(values) if levels.dtype.kind == "O" else []
    if similar_levels:
        codes, values = _merge_normal_forms(codes, values)
        levels, similar_levels = pd.Index(values).infer_objects(), find_similar_keys(values)
        _require_distinct_text(table, name, codes, levels)
    if values.dtype.kind == "O" and levels.dtype.kind == "f":
        levels = pd.Index(restore_long_integers(levels.to_numpy(), values))
    if levels.dtype.kind == "f" and np.isfinite(levels).all() and (levels % 1 == 0).all():
        if exceeds_exact_float_range(levels.to_numpy(float)).any():
            raise DataError(
                f"The ids in key column {name!r} are too long to be stored as floats, which may have merged some. "
                "Read the column as text, or drop the table's empty rows first."
            )
        levels = levels.astype(np.int64)  # an empty row turns integer ids into floats
    return FactorizedKey(codes, levels, similar_levels)


def _normalize_text(value: object) -> object:
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def _merge_normal_forms(codes: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge the distinct `values` that have the same Unicode NFC form into that form, and update `codes`.

    A key that occurs in one form keeps it, so that results can be joined to the input table.
    """
    normalized_values = np.fromiter(map(_normalize_text, values), object, len(values))
    has_variant = pd.Series(normalized_values, dtype=object).duplicated(keep=False).to_numpy()
    merged_codes, merged_values = pd.factorize(np.where(has_variant, normalized_values, values), sort=True)
    return merged_codes[codes], merged_values


def _require_distinct_text(table: Table, name: Hashable, codes: np.ndarray, levels: pd.Index) -> None:
    """Raise `DataError` if two `levels` of the key column `name` differ only in type or in outer whitespace."""
    first_codes: dict[object, int] = {}
    for code, level in enumerate(levels.tolist()):
        if (first_code := first_codes.setdefault(_normalize_text(str(level).strip()), code)) != code:
            first_row, row = (table.describe_row(np.argmax(codes == each_code)) for each_code in (first_code, code))
            raise DataError(
                f"The key column {name!r} holds both {levels[first_code]!r} ({first_row}) and {level!r} ({row}). "
                "Use one spelling for each group."
            )


def _fold_text(text: str) -> str:
    """Return `text` without case, compatibility forms, invisible characters, extra whitespace or final periods."""
    if not (text.isascii() and text.isprintable()):
        text = "".join(char for char in unicodedata.normalize("NFKC", text) if char.isprintable() or char.isspace())
    return " ".join(text.casefold().split()).rstrip(".")


def find_similar_keys(keys: np.ndarray) -> list[list[object]]:
    """Return each set of two or more `keys` whose text is equal after `_fold_text`."""
    folded_texts = [_fold_text(str(key)) for key in keys]
    if len(set(folded_texts)) == len(keys):
        return []
    keys_by_text = defaultdict(list)
    for text, key in zip(folded_texts, keys.tolist(), strict=True):
        keys_by_text[text].append(key)
    return [similar_keys for similar_keys in keys_by_text.values() if len(similar_keys) > 1]


def _canonicalize_key(key: pd.Index) -> pd.Index:
    """Return the form of `key` to hash: NFC for text, and integers for times and durations. It may be `key` itself."""
    if isinstance(key, pd.DatetimeIndex | pd.TimedeltaIndex):
        # `hash_pandas_object` hashes the stored tick count, which depends on the unit. Count microseconds, the
        # default unit of pandas, except for a value that needs nanoseconds.
        times = key.to_numpy(f"{key.dtype.kind}8[{key.unit}]")  # in UTC, if there is a time zone
        microseconds = times.astype(f"{key.dtype.kind}8[us]")
        return pd.Index(np.where(microseconds == times, microseconds.view(np.int64), times.view(np.int64)))
    if key.dtype.kind == "O" and not all(map(str.isascii, map(str, values := key.to_numpy()))):
        return pd.Index(list(map(_normalize_text, values)), dtype=key.dtype, tupleize_cols=False)
    return key
