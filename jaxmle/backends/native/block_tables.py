"""The data tables of the row-parallel layout, in which consecutive rows are in the lanes of a vector.

A group's rows are packed once. Each block of them has a small data table of its own, whose loop lengths and offsets
select its rows from that array.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxmle.backends.native.block_loop import compile_block_loop
from jaxmle.backends.native.cpu import WIDTH
from jaxmle.backends.worker_pool import WorkerPool
from jaxmle.cache import Cache
from jaxmle.compiler.graph import Loop
from jaxmle.compiler.row_sums import RowSums

#: A block has at most this many words, or 256 kB, so that it stays in the L2 cache from one point to the next.
MAX_BLOCK_SIZE = 2**15
#: A block takes at most this many vector instructions, about 10 us, which is 50 times the cost of claiming it.
MAX_BLOCK_COST = 2**16
#: Despite those, a block has this many iterations, which amortize the values that are computed before its loop.
MIN_BLOCK_LENGTH = 64
#: Despite those, a loop has at most this many blocks, which bounds the memory of the partial sums.
MAX_BLOCK_COUNT = 512
#: A thread transposes this many words at once, which takes a few milliseconds.
PACKING_CHUNK_SIZE = 2**21
#: A pool keeps the tables of its latest data, and of earlier data up to this many bytes in all.
MAX_CACHED_BYTES = 2**28
#: An array of up to this many bytes, such as a fixed parameter, is identified by its content and not by its address.
MAX_COMPARED_BYTES = 2**10

#: From group ids and their count to the `sources` and the `mask` of `DataTable.compute_words`.
type GatherSources = Callable[[np.ndarray | slice, int], tuple[Mapping[Any, np.ndarray], np.ndarray | None]]


class PackedRows(NamedTuple):
    """The content of a data table, for each group.

    Attributes:
        header: The words outside the loops over the rows, with shape (groups, words). Those loops have length zero.
        rows: For each of those loops, its words with shape (groups, iterations, words, lanes).
        row_counts: For each of those loops, its length in each group.
    """

    header: np.ndarray
    rows: list[np.ndarray]
    row_counts: list[np.ndarray]


class BlockTables(NamedTuple):
    """The arrays that `block_loop` reads.

    Attributes:
        block_tables: The table of the sum function for each block, with shape (groups, blocks, words, lanes).
        lane_counts: How many lanes of each block hold rows, with shape (groups, blocks).
        output_tables: The table of the output function, with shape (groups, words).
        packed_rows: The arrays that the offsets in `block_tables` point into, which must outlive them.
    """

    block_tables: np.ndarray
    lane_counts: np.ndarray
    output_tables: np.ndarray
    packed_rows: PackedRows


class TableStore:
    """The tables of the groups `group_ids` of some data arrays, for any number of objective functions."""

    def __init__(self, data: tuple[Any, ...], group_ids: np.ndarray) -> None:
        self.group_ids, self.byte_count = group_ids, 0
        self._data = data  # so that no other array gets an address by which this store is found
        self._cache = Cache()

    def get_tables(self, split: RowSums, gather_sources: GatherSources, pool: WorkerPool) -> BlockTables:
        return self._cache.get_or_build(split, lambda: self._build_tables(split, gather_sources, pool))

    def _build_tables(self, split: RowSums, gather_sources: GatherSources, pool: WorkerPool) -> BlockTables:
        first, last = self.group_ids[[0, -1]]
        is_contiguous = last - first < len(self.group_ids)
        sources, mask = gather_sources(slice(first, last + 1) if is_contiguous else self.group_ids, len(self.group_ids))

        def pack_rows() -> PackedRows:
            packed = _pack_rows(split, sources, len(self.group_ids), mask, pool)
            self.byte_count += sum(array.nbytes for array in packed.rows)
            return packed

        table = split.sum_function.table
        packed = self._cache.get_or_build(
            (table.signature, *(loop in split.loops for loop in table.lengths)), pack_rows
        )
        output_tables = split.output_function.table.compute_words(sources, len(self.group_ids), mask)
        return BlockTables(*_partition_rows(split, packed), output_tables, packed)


_STORE_LOCK = threading.Lock()
#: For each pool, the stores by the identity of their data, from the least recently used. A pool lasts for one call of
#: a public function, during which no data array changes.
_stores: weakref.WeakKeyDictionary[WorkerPool, dict[Hashable, TableStore]] = weakref.WeakKeyDictionary()


def get_table_store(pool: WorkerPool, data: tuple[Any, ...], group_ids: np.ndarray) -> TableStore:
    """Return a store for at least the ascending `group_ids` of `data`, which earlier launches may have filled."""
    key = tuple(map(_identify_array, data))
    with _STORE_LOCK:
        stores = _stores.setdefault(pool, {})
        store = stores.pop(key, None)
        if store is None or not np.isin(group_ids, store.group_ids).all():
            store = TableStore(data, group_ids)
        while sum(other.byte_count for other in stores.values()) > MAX_CACHED_BYTES:
            del stores[next(iter(stores))]
        stores[key] = store
        return store


def allocate_vectors(*shape: int) -> np.ndarray:
    """Return uninitialized words with the shape `(*shape, WIDTH)`, aligned to the size of a vector."""
    words = np.empty((math.prod(shape) + 1) * WIDTH, np.int64)
    return words[-words.ctypes.data // 8 % WIDTH :][: len(words) - WIDTH].reshape(*shape, WIDTH)


def count_header_words(split: RowSums) -> int:
    """Return how many words of the sum function's table are outside the loops over the rows."""
    table = split.sum_function.table
    return table.word_count - sum(_get_length(loop) * table.strides[loop] for loop in split.loops)


def _identify_array(array: Any) -> Hashable:
    if not isinstance(array, np.ndarray):
        return id(array)
    content = array.tobytes() if array.nbytes <= MAX_COMPARED_BYTES else (array.ctypes.data, array.strides)
    return content, array.shape, array.dtype


def _pack_rows(
    split: RowSums, sources: Mapping[Any, np.ndarray], group_count: int, mask: np.ndarray | None, pool: WorkerPool
) -> PackedRows:
    table = split.sum_function.table
    header = np.zeros((group_count, count_header_words(split)), np.int64)
    loop_lengths = dict(zip(table.lengths, table.compute_header(np, mask)[:, ::2].T, strict=True))
    rows = {
        loop: allocate_vectors(group_count, -(-_get_length(loop) // WIDTH), table.strides[loop]) for loop in split.loops
    }
    regions: dict[Loop | None, np.ndarray] = {None: header[:, None]}
    end = table.strides[None]
    for k, loop in enumerate(table.lengths):
        if loop not in rows:
            start, end = end, end + _get_length(loop) * table.strides[loop]
            header[:, 2 * k], header[:, 2 * k + 1] = loop_lengths[loop], start
            regions[loop] = header[:, start:end].reshape(group_count, _get_length(loop), -1)
    for chunk, columns in table.iterate_chunks(sources, group_count):
        for entry, words in columns:
            if entry.outer not in rows:
                regions[entry.outer][chunk, :, entry.offset : entry.offset + words.shape[2]] = words
        for loop, target in rows.items():
            _transpose_rows([words for entry, words in columns if entry.outer is loop], loop, target[chunk], pool)
    row_counts = [np.broadcast_to(loop_lengths[loop], group_count) for loop in rows]
    return PackedRows(header, list(rows.values()), row_counts)


def _transpose_rows(arrays: list[np.ndarray], loop: Loop, target: np.ndarray, pool: WorkerPool) -> None:
    """Store the concatenation of `arrays`, each of shape (groups or 1, rows, words), in `target`.

    NumPy would take twice as long, on one thread, as its inner loop would run over the lanes.
    """
    arrays = [np.broadcast_to(x.astype(np.int64, copy=False), (len(target), *x.shape[1:])) for x in arrays]
    columns = [column for array in arrays for column in np.moveaxis(array, 2, 0)]
    chunk_length = max(PACKING_CHUNK_SIZE // max(target[:, 0].size, 1), 1)

    def transpose_chunk(start: int, _: Any) -> None:
        descriptors = np.array([(column.ctypes.data, *column.strides) for column in columns], np.int64)
        counts = *target.shape[:3], _get_length(loop), start, min(start + chunk_length, target.shape[1])
        compile_block_loop().transpose_rows(target.ctypes.data, descriptors.ctypes.data, *counts)

    tasks = [functools.partial(transpose_chunk, start) for start in range(0, target.shape[1], chunk_length)]
    if len(tasks) == 1:
        tasks[0](None)
    else:
        pool.run_tasks(tasks, None)


def _partition_rows(split: RowSums, packed: PackedRows) -> tuple[np.ndarray, np.ndarray]:
    """Return the first two arrays of `BlockTables`. A loop's last block has the rows that do not fill a vector."""
    group_count, header_size = packed.header.shape
    block_lengths = [_compute_block_length(split, loop) for loop in split.loops]
    block_starts = [np.arange(0, rows.shape[1] + n, n) for rows, n in zip(packed.rows, block_lengths, strict=True)]
    tables = allocate_vectors(group_count, sum(map(len, block_starts)), header_size)
    tables[...] = packed.header[:, None, :, None]
    lane_counts, end = np.empty(tables.shape[:2], np.int64), 0
    table_indices = np.arange(lane_counts.size).reshape(lane_counts.shape)
    for k, loop in enumerate(split.loops):
        rows, blocks = packed.rows[k], slice(end, end := end + len(block_starts[k]))
        full_counts, remainders = np.divmod(packed.row_counts[k][:, None], WIDTH)
        starts = np.minimum(block_starts[k], full_counts)
        lengths = np.minimum(full_counts - starts, block_lengths[k])
        lane_counts[:, blocks] = WIDTH * (lengths > 0)
        lengths[:, -1:], lane_counts[:, end - 1 : end] = 1, remainders
        offsets = (np.arange(group_count)[:, None] * rows.shape[1] + starts) * rows.shape[2]
        offsets += (rows.ctypes.data - tables.ctypes.data) // (8 * WIDTH) - table_indices[:, blocks] * header_size
        word_index = 2 * list(split.sum_function.table.lengths).index(loop)
        tables[:, blocks, word_index], tables[:, blocks, word_index + 1] = lengths[..., None], offsets[..., None]
    return tables, lane_counts


def _compute_block_length(split: RowSums, loop: Loop) -> int:
    """Return the iteration count of a full block of `loop`, which follows from the program and its shapes alone."""
    function, row_count = split.sum_function, _get_length(loop)
    length_by_size = MAX_BLOCK_SIZE // (WIDTH * max(function.table.strides[loop], 1))
    length_by_cost = int(MAX_BLOCK_COST * row_count / function.cost)
    return max(min(length_by_size, length_by_cost), MIN_BLOCK_LENGTH, -(-row_count // (WIDTH * MAX_BLOCK_COUNT)))


def _get_length(loop: Loop) -> int:
    assert loop.length is not None
    return loop.length
