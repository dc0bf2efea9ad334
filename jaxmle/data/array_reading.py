"""Read some groups of an array that may be in memory, in a file or on a device, and none of the rest."""

import contextlib
import math
import mmap
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jaxmle.data.integers import fill_masked_entries, restore_long_integers
from jaxmle.data.rows import Selection, collapse_broadcast_axes, convert_to_indexer, expand_selection
from jaxmle.errors import DataError

#: A slice of an on-disk array may hold this many entries that are not needed, which take about as long as a request.
MAX_UNUSED_ENTRIES = 2**16
#: The bytes of a memory-mapped file that one read may touch before its pages are released.
MAX_RESIDENT_BYTES = 2**26


def convert_to_indexable(name: Hashable, values: Any) -> Any:
    """Return `values` as a NumPy array if that is a view or they have no NumPy dtype, and else as they are."""
    if isinstance(values, np.ma.MaskedArray):
        return values
    if sparse.issparse(values):
        return values.tocsr() if values.ndim <= 2 else values
    is_in_host_memory = isinstance(values, np.ndarray | np.generic) or (
        isinstance(values, jax.Array) and [device.platform for device in values.devices()] == ["cpu"]
    )
    has_numpy_dtype = isinstance(getattr(values, "dtype", None), np.dtype)
    if has_numpy_dtype and not is_in_host_memory and not hasattr(values, "iloc") and len(getattr(values, "shape", ())):
        return values
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"Array {name!r} must be rectangular: {error} For groups of different lengths, pass a table and `by`."
        ) from None
    return restore_long_integers(array, values) if isinstance(values, list | tuple) else array


def read_groups(source: Any, batch_shape: tuple[int, ...], group_ids: Selection) -> np.ndarray:
    """Return the groups of `source` at the flat indices `group_ids`, with shape (groups or 1, rows or 1, ...).

    The result is a view where that is possible. A masked entry is a missing value.
    """
    if mapping := _find_large_mapping(source):
        _release_pages(mapping)
        if not isinstance(group_ids, range):  # scattered groups touch far more pages than they fill
            region_ids = group_ids // max(math.prod(batch_shape) * MAX_RESIDENT_BYTES // len(mapping), 1)
            if len(parts := np.split(group_ids, np.flatnonzero(np.diff(region_ids)) + 1)) > 1:
                arrays = [read_groups(source, batch_shape, part) for part in parts]
                return np.concatenate(
                    [
                        np.broadcast_to(array, (len(part), *array.shape[1:]))
                        for part, array in zip(parts, arrays, strict=True)
                    ]
                )
    if type(source) is np.ndarray:
        source = collapse_broadcast_axes(source)
    if not source.shape:
        return fill_masked_entries(source.reshape(1, 1))
    sizes, group_shape = tuple(source.shape[: len(batch_shape)]), tuple(source.shape[len(batch_shape) :])
    if math.prod(sizes) == 1:
        values = _convert_to_numpy(source[:]).reshape(1, *group_shape)
    elif (flat_source := _flatten_batch_axes(source, batch_shape)) is not None:
        values = flat_source[convert_to_indexer(group_ids)]
    else:
        coordinates = np.unravel_index(expand_selection(group_ids), batch_shape)
        values = _gather_groups(source, [index * (size > 1) for index, size in zip(coordinates, sizes, strict=True)])
    values = fill_masked_entries(values if group_shape else values[:, None])
    return values.astype(np.float32) if values.dtype.kind == "V" and np.can_cast(values.dtype, np.float32) else values


def _find_large_mapping(source: Any) -> mmap.mmap | None:
    """Return the map of the file that `source` views, if it is large and the file has every change to it."""
    while isinstance(source, np.ndarray):
        if isinstance(source, np.memmap) and isinstance(source.base, mmap.mmap):
            return source.base if source.mode != "c" and len(source.base) > MAX_RESIDENT_BYTES else None
        source = source.base
    return None


def _release_pages(mapping: mmap.mmap) -> None:
    """Remove the pages that were read from the memory of this process. The system's file cache still has them."""
    with contextlib.suppress(AttributeError, OSError):  # Windows has no `madvise`
        mapping.madvise(mmap.MADV_DONTNEED)


def _flatten_batch_axes(source: Any, batch_shape: tuple[int, ...]) -> np.ndarray | None:
    """Return a view of `source` with one axis of all the groups, if there is such a view."""
    if type(source) is np.ndarray and source.shape[: len(batch_shape)] == batch_shape:
        with contextlib.suppress(ValueError):
            return source.reshape((math.prod(batch_shape), *source.shape[len(batch_shape) :]), copy=False)
    return None


def _gather_groups(source: Any, coordinates: Sequence[np.ndarray]) -> np.ndarray:
    """Return `source[*coordinates]`. Of an array of an unknown type, request only slices that hold few other groups."""
    if isinstance(source, np.ndarray):
        return _convert_to_numpy(source[*coordinates])
    if isinstance(source, jax.Array):
        with jax.enable_x64(True):
            sharding = jax.typeof(source).sharding  # it names mesh axes only if they are explicit
            replicated = jax.NamedSharding(source.sharding.mesh, jax.P()) if any(sharding.spec) else None  # type: ignore[attr-defined]
            return np.asarray(source.at[*coordinates].get(out_sharding=replicated))
    box = tuple(slice(int(index.min()), int(index.max()) + 1) for index in coordinates)
    count, group_size = len(coordinates[0]), math.prod(source.shape[len(box) :])
    unused_count = math.prod(side.stop - side.start for side in box) - count
    if unused_count <= count or unused_count * group_size <= MAX_UNUSED_ENTRIES:
        values = _convert_to_numpy(source[box])
        return values[*(index - side.start for index, side in zip(coordinates, box, strict=True))]
    halves = slice(count // 2), slice(count // 2, None)
    return np.concatenate(
        [fill_masked_entries(_gather_groups(source, [index[half] for index in coordinates])) for half in halves]
    )


def _convert_to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, np.ma.MaskedArray):
        return values
    return np.asarray(values.toarray() if sparse.issparse(values) else values)
