"""The values that a kernel reads from a group's data, which are computed once so that no evaluation repeats them.

A group's *data table* is an array of 64-bit words. First come the length and the offset of each outermost loop, then
the values that are outside those loops, and then each loop's values, iteration by iteration. Lengths and offsets are
read at run time, so the code does not depend on the row count.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.compiler.graph import (
    COMPARISONS,
    DATA,
    DTYPES,
    FLOAT,
    INT,
    NUMPY_FUNCTIONS,
    Loop,
    Node,
    UnsupportedError,
    get_argument,
    make_node,
    read_buffer,
    sort_nodes,
    split_offset,
)
from jaxmle.compiler.jax_functions import JAX_FUNCTIONS

#: On floats and booleans, these cost a kernel no more than reading a stored result would.
CHEAP_OPS = frozenset({"add", "sub", "mul", "neg", "abs", "select", "and", "or", "not", *COMPARISONS})
#: The maximum number of words for one iteration of an outermost loop, which bounds the memory of a table.
MAX_WORDS_PER_ROW = 2**12
#: The maximum element count of one of NumPy's temporary arrays, unless a single group needs more.
EVALUATION_CHUNK_SIZE = 2**16


class CapturedArray:
    """The key of an input array that is the same for every group."""

    def __init__(self, values: Any) -> None:
        self.values = values


class _TableEntry(NamedTuple):
    """A stored node, with the outermost loop and the inner loops that it depends on."""

    node: Node
    outer: Loop | None
    inner: list[Loop]
    offset: int  # within one iteration of `outer`


def is_tabulated(node: Node) -> bool:
    """Return whether a kernel reads `node` from the data table instead of computing it."""
    if node.op == "load" and node.origin != DATA:
        raise UnsupportedError("an index that depends on a parameter, into a long array of data")
    if node.origin != DATA or node.op in ("load", "reduce"):
        return node.origin == DATA
    return node.scope.bit_count() <= 1 and (node.kind == INT or node.op not in CHEAP_OPS)


class DataTable:
    """The layout of the data table for one function.

    Args:
        nodes: The nodes to store.
        loops: The function's outermost counted loops.
        trimmed_loop: One of those that may end at a group's last unmasked term.

    Attributes:
        reads: For each stored node, the node that reads it in the kernel.
        lengths: For each of `loops`, the node that gives its iteration count.
        entries: The stored nodes, in the order of their words.
        strides: The word count of one iteration of each of `loops`. For None, that of the words before all loops.
        keys: The keys of the input arrays that `compute_words` needs.
        word_count: The length of one group's table.
    """

    def __init__(self, nodes: Sequence[Node], loops: Sequence[Loop], trimmed_loop: Loop | None) -> None:
        self._loops, self._trimmed_loop = loops, trimmed_loop
        self._order = sort_nodes(nodes, lambda node: node.args)
        self.keys = list(dict.fromkeys(node.detail[0] for node in self._order if node.op == "load"))
        enclosing: dict[Node, set[Loop]] = {}
        for node in self._order:
            enclosing[node] = {node.detail[0]} if node.op == "index" else set().union(*map(enclosing.get, node.args))  # type: ignore[arg-type]
            enclosing[node] -= {node.detail[0]} if node.op == "reduce" else set()
        depths = [node.detail[0].depth for node in self._order if node.op in ("index", "reduce")]
        self._rank = 1 + max(depths, default=0)
        self._max_array_size = max(map(_count_iterations, enclosing.values()), default=1)

        self.strides: dict[Loop | None, int] = {None: 2 * len(loops), **dict.fromkeys(loops, 0)}
        self.entries = []
        for node in nodes:
            inner = sorted(enclosing[node], key=lambda loop: loop.depth)
            outer = inner.pop(0) if inner and inner[0].depth == 1 else None
            self.entries.append(_TableEntry(node, outer, inner, self.strides[outer]))
            self.strides[outer] += _count_iterations(inner)
        if any(self.strides[loop] > MAX_WORDS_PER_ROW for loop in loops):
            raise UnsupportedError(f"more than {MAX_WORDS_PER_ROW:,} data values for each row")
        sizes = [self.strides[None], *(_count_iterations([loop]) * self.strides[loop] for loop in loops)]
        self._offsets = dict(zip(self.strides, np.cumsum([0, *sizes]).tolist(), strict=False))
        self.word_count = sum(sizes)

        table = get_argument("table")
        header = [make_node("lane_max", (read_buffer(table, k, INT),), INT) for k in range(2 * len(loops))]
        self.lengths, starts = (dict(zip(loops, header[k::2], strict=True)) for k in (0, 1))
        self.reads = {}
        for node, outer, inner, offset in self.entries:
            index: Any = 0 if outer is None else starts[outer] + outer.index * self.strides[outer]
            index += sum(loop.index * _count_iterations(inner[k + 1 :]) for k, loop in enumerate(inner))
            self.reads[node] = read_buffer(table, index + offset, node.kind)

    @cached_property
    def signature(self) -> Hashable:
        """A key that is equal for equal tables, as those for a gradient, a Hessian and rounding errors often are."""

        def describe_detail(detail: Any) -> Hashable:
            if isinstance(detail, tuple):
                return tuple(map(describe_detail, detail))
            if isinstance(detail, Loop):
                position = self._loops.index(detail) if detail in self._loops else None
                return detail.length, detail.depth, position, detail is self._trimmed_loop
            return repr(detail) if isinstance(detail, np.generic) else detail

        indices = {node: index for index, node in enumerate(self._order)}
        nodes = [(node.op, node.kind, describe_detail(node.detail), *map(indices.get, node.args)) for node in indices]
        return *nodes, *(indices[entry.node] for entry in self.entries), describe_detail(tuple(self._loops))

    def compute_words(self, sources: Mapping[Any, np.ndarray], group_count: int, mask: np.ndarray | None) -> np.ndarray:
        """Return the data tables, of shape `(group_count, word_count)`.

        Args:
            sources: The input array for each key. Its first axis is the groups, or has length 1.
            group_count: How many groups there are.
            mask: Which terms count, by the same first axis, if some are masked.
        """
        words = np.empty((group_count, self.word_count), np.int64)
        words[:, : 2 * len(self._loops)] = self.compute_header(np, mask)
        for chunk, entries in self.iterate_chunks(sources, group_count):
            for (_, outer, _, offset), value in entries:
                length, stride = value.shape[1], self.strides[outer]
                region = words[chunk, self._offsets[outer] :][:, : length * stride].reshape(-1, length, stride)
                region[:, :, offset : offset + value.shape[2]] = value
        return words

    def iterate_chunks(
        self, sources: Mapping[Any, np.ndarray], group_count: int
    ) -> Iterator[tuple[slice, list[tuple[_TableEntry, np.ndarray]]]]:
        """Yield each chunk of the groups, with their entries as `_evaluate_entries` returns them."""
        chunk_size = max(EVALUATION_CHUNK_SIZE // self._max_array_size, 1)
        for start in range(0, group_count, chunk_size):
            chunk = slice(start, min(start + chunk_size, group_count))
            chunk_sources = {
                key: source[chunk] if len(source) > 1 and source.strides[0] else source[:1]
                for key, source in sources.items()
            }
            with np.errstate(all="ignore"):
                entries = self._evaluate_entries(np, NUMPY_FUNCTIONS, chunk_sources)
            yield chunk, entries

    def trace_words(self, sources: Mapping[Any, jax.Array], group_count: int, mask: jax.Array | None) -> jax.Array:
        """Return the result of `compute_words` as a JAX computation, which an accelerator can run."""

        def concatenate_words(arrays: Sequence[Any]) -> jax.Array:
            return jnp.concatenate([jnp.broadcast_to(x, (group_count, *x.shape[1:])) for x in arrays], -1, jnp.int64)

        entries, regions = self._evaluate_entries(jnp, JAX_FUNCTIONS, sources), [self.compute_header(jnp, mask)]
        for loop in self.strides:
            if values := [value for entry, value in entries if entry.outer is loop]:
                regions.append(concatenate_words(values).reshape(group_count, -1))
        return concatenate_words(regions)

    def compute_header(self, xp: Any, mask: Any) -> Any:
        """Return the length and the offset of each loop, in one row for each group of `mask`, or one for all."""
        header = np.array([[(_count_iterations([loop]), self._offsets[loop]) for loop in self._loops]], np.int64)
        header = header.reshape(1, -1)
        if mask is None or self._trimmed_loop not in self._loops:
            return header
        is_counted = mask.reshape(len(mask), _count_iterations([self._trimmed_loop]), -1).any(2)
        is_trimmed = np.arange(header.size) == 2 * self._loops.index(self._trimmed_loop)
        return header - is_trimmed * xp.argmax(is_counted[:, ::-1], axis=1)[:, None]

    def _evaluate_entries(
        self, xp: Any, functions: Mapping[str, Callable[..., Any]], sources: Mapping[Any, Any]
    ) -> list[tuple[_TableEntry, Any]]:
        """Return each entry with its words, by groups (or one row for all), outer iterations and inner iterations.

        `xp` is the array library of `sources` and of `functions`.
        """
        values: dict[Node, Any] = {}  # with the groups on the first axis, and then an axis for each loop depth
        for node in self._order:
            args = [values[arg] for arg in node.args]
            if node.op == "constant":
                values[node] = node.detail
            elif node.op == "index":
                values[node] = self._reshape_to_axis(np.arange(node.detail[0].length), node.detail[0].depth)
            elif node.op == "load":
                key = node.detail[0]
                source = xp.asarray(key.values)[None] if isinstance(key, CapturedArray) else sources[key]
                values[node] = self._load_elements(xp, source, node, args).astype(DTYPES[node.kind], copy=False)
            elif node.op == "reduce":
                loop, op = node.detail
                terms = xp.broadcast_arrays(args[0], self._reshape_to_axis(np.empty(loop.length), loop.depth))[0]
                values[node] = functions[op].reduce(terms, loop.depth, keepdims=True)  # type: ignore[attr-defined]
            else:
                values[node] = functions[node.op](*args, *node.detail)

        def convert_to_words(entry: _TableEntry) -> Any:
            value = values[entry.node].view(np.int64) if entry.node.kind == FLOAT else values[entry.node]
            return value.reshape(len(value), _count_iterations([entry.outer] if entry.outer else []), -1)

        return [(entry, convert_to_words(entry)) for entry in self.entries]

    def _load_elements(self, xp: Any, source: Any, node: Node, indices: Sequence[Any]) -> Any:
        """Return each group's elements of `source` at `indices`, the values of `node.args`, clamped to its axes."""
        if node.args and all(arg.op == "constant" for arg in node.args[1:]):
            base, start = split_offset(node.args[0])
            if base.op == "index" and 0 <= start <= source.shape[1] - (loop := base.detail[0]).length:
                column = [min(max(i, 0), size - 1) for i, size in zip(indices[1:], source.shape[2:], strict=True)]
                shape = [loop.length if axis == loop.depth else 1 for axis in range(1, self._rank)]
                return source[:, start : start + loop.length, *column].reshape(len(source), *shape)  # with no copy
        position = np.zeros((1,) * self._rank, np.int64)
        for index, size in zip(indices, source.shape[1:], strict=True):
            position = position * size + index.clip(0, size - 1)
        rows = source.reshape(len(source), -1)
        if len(position) > 1:  # it depends on the group's data
            return xp.take_along_axis(rows, position.reshape(len(position), -1), axis=1).reshape(position.shape)
        is_identity = isinstance(position, np.ndarray) and np.array_equal(position.ravel(), np.arange(rows.shape[1]))
        return (rows if is_identity else rows.take(position.ravel(), axis=1)).reshape(len(rows), *position.shape[1:])

    def _reshape_to_axis(self, vector: np.ndarray, axis: int) -> np.ndarray:
        return vector.reshape([-1 if k == axis else 1 for k in range(self._rank)])


def _count_iterations(loops: Any) -> int:
    return math.prod(loop.length for loop in loops)
