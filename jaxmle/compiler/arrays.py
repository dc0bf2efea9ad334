"""Arrays as functions from an index to a node, so that one rule serves an unrolled axis and a loop over it."""

import functools
import itertools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxmle.compiler.expansion import get_reduction_identity
from jaxmle.compiler.graph import (
    DATA,
    INT,
    POINTER,
    VARYING,
    Node,
    UnsupportedError,
    close_loop,
    fold_nodes,
    get_loop,
    make_constant,
    make_node,
    read_buffer,
    select_value,
)
from jaxmle.compiler.jax_compat import JaxprEqn

#: The maximum length of an unrolled axis, and the maximum element count of an array that is held as separate values.
#: The size of the code is proportional to both.
MAX_UNROLLED_SIZE = 64
#: In a solver, a matrix with more elements than this is held in a buffer, and a loop runs over its rows, so
#: that the code does not grow with the cube of the parameter count.
MAX_REGISTER_MATRIX_SIZE = 30

type Index = tuple[Any, ...]  # of Python integers and integer nodes
type Shape = tuple[int, ...]
type Getter = Callable[[Index], Node]
type Rule = Callable[[Context, JaxprEqn, list[Array]], Getter | list[Getter]]


class Array:
    """A lazily computed array.

    Attributes:
        is_data: Whether it depends only on the data.
        precomputation: For such an array outside loops, a JAX function that computes it. Its argument is a dict of the
            data by position, which also memoizes intermediate results.
        buffer: The buffer that holds it in row-major order, if there is one.
    """

    def __init__(self, shape: Shape, kind: str, compute_element: Getter, is_data: bool = False) -> None:
        self.shape, self.kind, self.is_data = shape, kind, is_data
        self.precomputation: Callable[[dict[Any, Any]], Any] | None = None
        self.buffer: Node | None = None
        self._compute_element = compute_element
        self._elements: dict[Index, Node] = {}

    def get_element(self, index: Index) -> Node:
        if index not in self._elements:
            self._elements[index] = self._compute_element(index)
        return self._elements[index]

    def take_element(self, index: Sequence[Any]) -> Node:
        """Return the element at `index`, whose entries may be any integer nodes. They are clamped on a short axis."""
        index = tuple(int(i.detail) if isinstance(i, Node) and i.op == "constant" else i for i in index)
        for axis, entry in enumerate(index):
            if not isinstance(entry, Node):
                index = (*index[:axis], min(max(entry, 0), self.shape[axis] - 1), *index[axis + 1 :])
            elif self.shape[axis] <= MAX_UNROLLED_SIZE and entry.origin & (VARYING if self.is_data else DATA | VARYING):
                return self.select_along_axis(axis, index)
        return self.get_element(index)

    def select_along_axis(self, axis: int, index: Index) -> Node:
        """Return the element at `index` as a choice among all the entries of `axis`."""
        if self.shape[axis] > MAX_UNROLLED_SIZE:
            raise UnsupportedError(
                f"a computed index into an axis of length {self.shape[axis]:,}, above {MAX_UNROLLED_SIZE}"
            )
        entries = [self.take_element((*index[:axis], k, *index[axis + 1 :])) for k in range(self.shape[axis])]
        return select_entry(index[axis], entries)

    def get_elements(self) -> list[Node]:
        return [self.get_element(index) for index in list_indices(self.shape)]


def list_indices(shape: Shape) -> list[Index]:
    return list(itertools.product(*map(range, shape)))


def replace_entry(index: Index, axis: int, *entries: Any) -> Index:
    """Return `index` with `entries` in place of the entry at `axis`. With no `entries`, that axis is removed."""
    return (*index[:axis], *entries, *index[axis + 1 :])


def merge_index(axes: Sequence[int], entries: Index, others: Index) -> Index:
    """Return the index that has `entries` at `axes`, and `others` in order elsewhere."""
    merged = list(others)
    for axis, entry in sorted(zip(axes, entries, strict=True), key=lambda pair: pair[0]):
        merged.insert(axis, entry)
    return tuple(merged)


def make_index_node(index: Any) -> Node:
    return index if isinstance(index, Node) else make_constant(index, INT)


def get_scope(index: Index) -> int:
    """Return the bit mask of the loops that any entry of `index` depends on."""
    return functools.reduce(int.__or__, (entry.scope for entry in index if isinstance(entry, Node)), 0)


def flatten_index(index: Index, shape: Shape) -> Any:
    """Return the row-major offset of `index` in an array of `shape`, as an integer or a node."""
    return sum(entry * math.prod(shape[axis + 1 :]) for axis, entry in enumerate(index) if shape[axis] > 1)


def select_entry(index: Node, entries: Sequence[Node]) -> Node:
    """Return `entries[index]`, with `index` clamped to their range."""
    selected = entries[0]
    for position, entry in enumerate(entries[1:], 1):
        selected = select_value(index > position - 1 if index.kind == INT else index, entry, selected)
    return selected


def wrap_buffer(buffer: Node, offset: int, shape: Shape, kind: str) -> Array:
    """Return the array that `buffer` holds in row-major order, from the element `offset` on."""
    array = Array(shape, kind, lambda index: read_buffer(buffer, offset + flatten_index(index, shape), kind))
    array.buffer = None if offset else buffer
    return array


@dataclass(frozen=True)
class Context:
    """The state of lowering at one position in the program.

    Attributes:
        row_lengths: The lengths of the axes that stand for rows of data. None in a solver, which may use buffers.
        narrows_floats: Whether float32 results are rounded to float32. If not, they keep float64's precision.
        scope: The enclosing loops.
        guard: The lanes whose results are used, if not all. A `while` loop might never end in the others.
    """

    row_lengths: Container[int] | None
    narrows_floats: bool = True
    scope: int = 0
    guard: Node | None = None

    def restrict_lanes(self, condition: Node) -> Context:
        """Return this context for the lanes in which `condition` holds too."""
        return replace(self, guard=condition & self.guard if self.guard else condition)

    def enter_scope(self, scope: int) -> Context:
        return replace(self, scope=self.scope | scope)

    def is_buffered(self, shape: Shape) -> bool:
        """Return whether an array of `shape` is a solver's large matrix, which is held in memory."""
        return self.row_lengths is None and len(shape) == 2 and math.prod(shape) > MAX_REGISTER_MATRIX_SIZE

    def is_looped(self, shape: Shape, axis: int, scope: int = 0) -> bool:
        """Return whether a loop runs over `axis` of an array of `shape`, at an index that is within `scope`."""
        if self.row_lengths is None:
            return axis == 0 and self.is_buffered(shape)
        return shape[axis] > MAX_UNROLLED_SIZE or (shape[axis] in self.row_lengths and not self.scope | scope)

    def is_lazy(self, shape: Shape) -> bool:
        """Return whether the elements of an array of `shape` are computed only when they are read."""
        has_rows = self.row_lengths is not None and any(size in self.row_lengths for size in shape)
        return has_rows or math.prod(shape) > MAX_UNROLLED_SIZE or self.is_buffered(shape)

    def wrap_elements(self, elements: Sequence[Node], shape: Shape, kind: str) -> Array:
        """Return the array of `elements`, which are in row-major order."""

        def compute_element(index: Index) -> Node:
            axis = next(axis for axis, entry in enumerate(index) if isinstance(entry, Node))
            if self.row_lengths is None and not any(make_index_node(entry).origin for entry in index):
                return read_buffer(pack_elements(elements), flatten_index(index, shape), kind)
            return array.select_along_axis(axis, index)

        array = Array(shape, kind, compute_element)
        array._elements.update(zip(list_indices(shape), elements, strict=True))
        return array

    def wrap_constant(self, values: np.ndarray, kind: str) -> Array:
        return self.wrap_elements([make_constant(value, kind) for value in values.ravel().tolist()], values.shape, kind)

    def evaluate_small_array(self, array: Array) -> Array:
        """Return `array` with its elements computed now if they are few, which bounds the depth of recursion."""
        if array.is_data or self.is_lazy(array.shape):
            return array
        return self.wrap_elements(array.get_elements(), array.shape, array.kind)

    def store_matrix(self, array: Array) -> Array:
        """Return `array` computed once into a buffer, if it is a solver's large matrix."""
        if array.buffer or not self.is_buffered(array.shape):
            return array
        loop = get_loop(array.shape[0], self.scope)
        row = [array.get_element((loop.index, column)) for column in range(array.shape[1])]
        return wrap_buffer(close_loop("rows", loop, row, POINTER, math.prod(array.shape)), 0, array.shape, array.kind)

    def reduce_axes(
        self, op: str, kind: str, shape: Shape, axes: Sequence[int], index: Index, get_term: Getter
    ) -> Node:
        """Fold `op` over `get_term(positions)`, for all positions along `axes` of an array of `shape`.

        `index` is the index of this element in the reduced array.
        """

        def fold_axes(positions: Index) -> Node:
            if len(positions) == len(axes):
                return get_term(positions)
            axis, scope = axes[len(positions)], get_scope(index + positions)
            if not self.is_looped(shape, axis, scope):
                terms = [fold_axes((*positions, k)) for k in range(shape[axis])]
                return fold_nodes(op, terms) if terms else get_reduction_identity(op, kind)
            loop = get_loop(shape[axis], self.scope | scope)
            loop.reductions.add(result := close_loop("reduce", loop, (fold_axes((*positions, loop.index)),), kind, op))
            return result

        return fold_axes(())


def pack_elements(elements: Sequence[Node]) -> Node:
    """Return a buffer that holds `elements`."""
    return make_node("pack", tuple(elements), POINTER, (len(elements),), VARYING)
