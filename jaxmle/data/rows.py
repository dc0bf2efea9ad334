"""Row selection and assignment for arrays, and for pytrees of arrays that share their first axis.

An axis is *broadcast* if its stride is 0, as in the read-only result of `np.broadcast_to`: it stores one entry.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

#: Ascending indices. A range has step 1, and selects a view of an array.
type Selection = range | np.ndarray


def get_rows[Tree](tree: Tree, indices: np.ndarray | slice) -> Tree:
    """Return `tree` with `array[indices]` in place of each array. `indices` may also be a boolean mask.

    A broadcast axis stays broadcast, so the result for an array that has one is read-only.
    """
    return jax.tree.map(lambda array: _get_array_rows(array, indices), tree)


def set_rows[Tree](tree: Tree, indices: np.ndarray | slice, new_rows: Tree) -> None:
    """Assign each array of `new_rows` to `array[indices]` for the corresponding array of `tree`, in place."""
    for array, values in zip(jax.tree.leaves(tree), jax.tree.leaves(new_rows), strict=True):
        array[indices] = values


def collapse_broadcast_axes(array: np.ndarray) -> np.ndarray:
    """Return a view of `array` in which each broadcast axis has length 1, or `array` itself if it has none."""
    if 0 not in array.strides:
        return array
    view = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    return array if view.shape == array.shape else view


def map_stored_entries(function: Callable[[np.ndarray], np.ndarray], array: np.ndarray) -> np.ndarray:
    """Return the elementwise `function` of `array`, with the same broadcast axes."""
    entries = collapse_broadcast_axes(array)
    return function(array) if entries is array else np.broadcast_to(function(entries), array.shape)


def broadcast_if_constant(values: np.ndarray) -> np.ndarray:
    """Return the vector `values`, broadcast from its first entry if all are equal."""
    entries = collapse_broadcast_axes(values)
    return np.broadcast_to(entries[:1].copy(), values.shape) if (entries == entries[:1]).all() else values


def narrow_selection(selection: Selection, indices: Selection | slice) -> Selection:
    """Return the entries of `selection` at `indices`, without expanding a range."""
    indices = convert_to_indexer(indices)
    if not isinstance(selection, range):
        return selection[indices]
    if not isinstance(indices, slice):
        return np.asarray(indices) + selection.start
    selection = selection[indices]
    return selection if selection.step == 1 else expand_selection(selection)


def convert_to_indexer(selection: Selection | slice) -> np.ndarray | slice:
    """Return `selection` in the form that indexes an array fastest."""
    return slice(selection.start, selection.stop) if isinstance(selection, range) else selection


def compress_indices(indices: Selection, offset: int = 0) -> np.ndarray | slice:
    """Return the distinct, ascending `indices` plus `offset`, as a slice if they are consecutive."""
    if len(indices) and indices[-1] - indices[0] == len(indices) - 1:
        return slice(int(indices[0]) + offset, int(indices[-1]) + offset + 1)
    return np.asarray(indices, int) + offset


def expand_selection(selection: Selection) -> np.ndarray:
    return np.arange(selection.start, selection.stop, selection.step) if isinstance(selection, range) else selection


def _get_array_rows(array: Any, indices: Any) -> Any:
    if not isinstance(array, np.ndarray) or not isinstance(indices, np.ndarray):
        return array[indices]
    entries = collapse_broadcast_axes(array)
    if entries is array or indices.ndim != 1:
        return array[indices]
    row_count = int(np.count_nonzero(indices)) if indices.dtype == bool else len(indices)
    return np.broadcast_to(entries if len(entries) < len(array) else entries[indices], (row_count, *array.shape[1:]))
