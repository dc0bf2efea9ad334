"""Trace a function of one group's columns, such as a start or a bound, and evaluate it for many groups at once.

Groups are never padded here, because a statistic such as a mean depends on every row. Each length has its own trace.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.backends.devices import select_devices
from jaxmle.compiler.jax_compat import Program, get_aval
from jaxmle.compiler.tracing.constants import trace_with_copied_constants
from jaxmle.compiler.tracing.jaxprs import evaluate_program
from jaxmle.data import Groups
from jaxmle.problem.chunks import iterate_padded_chunks
from jaxmle.problem.numpy_programs import evaluate_with_numpy
from jaxmle.problem.tracing import ColumnSpec, Schema, TracedData, apply_logical_masks, drop_unused_columns
from jaxmle.problem.typed_columns import TypedColumns

#: The number of entries of a column in one evaluation, so that temporary arrays stay in the processor's cache.
GROUP_CHUNK_ENTRIES = 2**17
#: The most groups in one call of a compiled program. Every call is padded to one size, so that one compilation serves.
MAX_COMPILED_GROUP_COUNT = 1024


@dataclass(frozen=True, eq=False)
class GroupProgram:
    """A traced function from one group's `columns`, each with `row_count` rows, to a vector."""

    program: Program
    columns: tuple[ColumnSpec, ...]
    row_count: int

    def compute_vector(self, data: Sequence[Any]) -> Array:
        """Return the vector for `data`, which has an array for each of `columns`. This is a pure JAX function."""
        return evaluate_program(self.program, *data)[0]

    def gather_data(self, groups: Groups, group_ids: np.ndarray) -> list[np.ndarray]:
        """Return `columns` for the ascending `group_ids`, with the leading axes (groups, rows). Floats keep NaN."""
        typed_columns, names = TypedColumns(groups.table), frozenset(column.name for column in self.columns)
        grids = [typed_columns.get_values(column, nan_aware_columns=names) for column in self.columns]
        return groups.gather_groups(grids, group_ids, self.row_count)

    def evaluate_groups(self, groups: Groups, group_ids: np.ndarray) -> np.ndarray:
        """Return the vector of each of the ascending `group_ids`, which must have `row_count` rows."""
        data, (size,) = self.gather_data(groups, group_ids), get_aval(self.program.jaxpr.outvars[0]).shape
        values = np.empty((len(group_ids), size))
        chunk_size = max(GROUP_CHUNK_ENTRIES // max([1, *(column[0].size for column in data)]), 1)
        try:
            for start in range(0, len(values), chunk_size):
                chunk = slice(start, start + chunk_size)
                arrays = [np.moveaxis(column[chunk if column.strides[0] else slice(1)], 0, -1) for column in data]
                values[chunk] = evaluate_with_numpy(self.program, arrays)[0].T
        except NotImplementedError:
            with jax.default_device(select_devices()[0]):
                for indices in iterate_padded_chunks(len(values), min(chunk_size, MAX_COMPILED_GROUP_COUNT)):
                    values[indices] = self.batched_function(indices, [column[indices] for column in data])
        return values

    @cached_property
    def batched_function(self) -> Callable[..., Array]:
        """`compute_vector`, compiled for many groups. Its first argument is any array with a row for each."""
        return jax.jit(jax.vmap(lambda _, data: self.compute_vector(data)))


def build_group_program(function: Callable[[TracedData], Array], schema: Schema, row_count: int) -> GroupProgram:
    """Trace `function`, which returns a vector, for the columns of `schema`. Its exceptions propagate."""
    specs = [jax.ShapeDtypeStruct((row_count, *column.entry_shape), column.dtype) for column in schema.columns]
    program = trace_with_copied_constants(
        lambda *data: function(TracedData.from_schema(schema, data, row_count)), *specs
    )
    return GroupProgram(*drop_unused_columns(*apply_logical_masks(program, schema)), row_count)


def flatten_result(result: Any, dims: tuple[int, ...]) -> Array:
    """Return the `result` of a user's function as floats, broadcast to `dims` and flattened."""
    return jnp.broadcast_to(jnp.asarray(result, float), dims).ravel()


def iterate_lengths(groups: Groups) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each distinct length of `groups`, with the ids of those that have it."""
    lengths = groups.length_counts[0].tolist()
    for length in lengths:
        yield length, np.flatnonzero(groups.lengths == length) if len(lengths) > 1 else np.arange(len(groups))


class FunctionKey:
    """A cache key that compares by the identity of `function`, which may not be hashable, and keeps it alive."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __hash__(self) -> int:
        return id(self.function)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FunctionKey) and other.function is self.function
