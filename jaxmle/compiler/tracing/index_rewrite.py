"""Detect whether a likelihood depends on an out-of-bounds index that is computed from the data.

JAX silently clamps such a read, drops such an update and wraps a negative index. A correct model may compute with a
code such as -1 and then mask the result, so an out-of-bounds index is not an error in itself. The test is to replace
every such index with a valid one, and check whether the likelihood changes.

An *index site* is a set of columns from which an index is computed.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxmle.compiler.indexed_access import DYNAMIC_SLICE_PRIMITIVES, decode_indexed_access, is_indexed_access
from jaxmle.compiler.jax_compat import (
    CALL_PRIMITIVES,
    CUSTOM_CALL_PRIMITIVES,
    JaxprEqn,
    Literal,
    Program,
    get_aval,
    is_one_hot,
)
from jaxmle.compiler.tracing.interpreter import ControlFlowInterpreter, get_arrays
from jaxmle.compiler.tracing.jaxprs import Dependencies, TrackedArray, propagate_dependencies

#: The dependency of every value that is computed from a parameter. Every other label is the name of a column.
PARAMETER_DEPENDENCY: Dependencies = frozenset({object()})
#: A gather's fill value of a smaller magnitude was set by the model. JAX's defaults for floats, int32 and int64 are NaN
#: and the dtype's minimum.
MIN_DEFAULT_FILL_MAGNITUDE = 2**31


class IndexBounds(NamedTuple):
    """The size of each axis that an index input refers to, and its last valid index. Both broadcast to that input."""

    axis_sizes: np.ndarray
    max_indices: np.ndarray


def depends_only_on_data(dependencies: Dependencies) -> bool:
    """Return whether `dependencies` has at least one column and no parameter."""
    return bool(dependencies) and not dependencies & PARAMETER_DEPENDENCY


def find_index_sites(program: Program, input_dependencies: Sequence[Dependencies]) -> dict[Dependencies, int]:
    """Return each index site of `program`, with the size of the shortest axis that it indexes."""
    min_sizes: dict[Dependencies, int] = {}

    def record_sites(eqn: JaxprEqn, dependencies: list[Dependencies]) -> None:
        for position, bounds in find_index_inputs(eqn).items():
            if depends_only_on_data(site := dependencies[position]):
                size = int(bounds.axis_sizes.min())
                min_sizes[site] = min(min_sizes.get(site, size), size)

    propagate_dependencies(program.jaxpr, input_dependencies, record_sites)
    return min_sizes


def evaluate_with_replaced_indices(
    program: Program, args: Sequence[TrackedArray], replacements: dict[Dependencies, Any]
) -> list[Any]:
    """Return the outputs of `program` at `args`, with its out-of-bounds indices replaced.

    `replacements` has an integer scalar for each index site, which is clamped to the last valid index. A negative one
    leaves the indices of that site unchanged.
    """
    return get_arrays(IndexRewritePass(replacements).run_program(program, args))


def find_index_inputs(eqn: JaxprEqn) -> dict[int, IndexBounds]:
    """Return the bounds of each input of `eqn` that is an index, by its position among the inputs.

    An index is left out if the model defines its out-of-bounds behavior, with `mode="clip"` or a `fill_value`.
    """
    if is_one_hot(eqn):
        class_count = np.array(get_aval(eqn.outvars[0]).size // max(math.prod(get_aval(eqn.invars[0]).shape), 1))
        return {0: IndexBounds(class_count, class_count - 1)}
    if eqn.primitive.name == "clamp":  # `lax.switch` clamps its branch index
        low, _, high = (np.asarray(atom.val if isinstance(atom, Literal) else np.nan) for atom in eqn.invars)
        return {1: IndexBounds(high + 1, high)} if high.dtype.kind == "i" and low == 0 else {}
    if not is_indexed_access(eqn):
        return {}
    access = decode_indexed_access(eqn)
    has_fill_value = isinstance(access.fill_value, int | float) and abs(access.fill_value) < MIN_DEFAULT_FILL_MAGNITUDE
    if access.clips_out_of_bounds or has_fill_value or not access.indexed_axes:
        return {}
    sizes, max_starts = np.array(get_aval(eqn.invars[0]).shape, int), np.array(access.max_starts, int)
    if eqn.primitive.name in DYNAMIC_SLICE_PRIMITIVES:
        return dict(enumerate(map(IndexBounds, sizes, max_starts, strict=True), access.first_index_input))
    return {
        access.first_index_input: IndexBounds(sizes.take(access.indexed_axes), max_starts.take(access.indexed_axes))
    }


class IndexRewritePass(ControlFlowInterpreter):
    """Evaluates a program with the out-of-bounds indices of each index site set to its entry in `replacements`."""

    inlined_primitives = CALL_PRIMITIVES | CUSTOM_CALL_PRIMITIVES

    def __init__(self, replacements: dict[Dependencies, Any]) -> None:
        self.replacements = replacements
        #: For each variable so far, the equation that defines it.
        self.producers: dict[Any, JaxprEqn] = {}

    def rewrite_inputs(self, eqn: JaxprEqn, inputs: list[TrackedArray]) -> list[TrackedArray]:
        self.producers.update(dict.fromkeys(eqn.outvars, eqn))
        if (
            eqn.primitive.name == "select_n"
            and inputs[1].dependencies in self.replacements
            and self._is_wraparound(eqn)
        ):
            is_unchanged = self.replacements[inputs[1].dependencies] < 0  # otherwise a negative index stays negative
            inputs[0] = TrackedArray(inputs[0].array & is_unchanged, inputs[0].dependencies)
        for position, bounds in find_index_inputs(eqn).items():
            index, site = inputs[position]
            if site in self.replacements:
                replacement, max_index = self.replacements[site], np.broadcast_to(bounds.max_indices, jnp.shape(index))
                # A negative index is the usual way to get a row of zeros from `one_hot`.
                is_out_of_bounds = ((index < 0) & (not is_one_hot(eqn))) | (index > max_index)
                new_index = jnp.where(is_out_of_bounds & (replacement >= 0), jnp.minimum(replacement, max_index), index)
                inputs[position] = TrackedArray(new_index.astype(index.dtype), site)
        return inputs

    def _is_wraparound(self, eqn: JaxprEqn) -> bool:
        """Return whether a `select_n` is `i + n if i < 0 else i`, with which `jax.numpy` wraps a negative index."""
        if len(eqn.invars) != 3 or any(isinstance(atom, Literal) for atom in eqn.invars):
            return False
        is_negative, index, shifted_index = eqn.invars
        producers = [self.producers.get(is_negative), self.producers.get(shifted_index)]
        operations = [producer and (producer.primitive.name, producer.invars[0]) for producer in producers]
        return operations == [("lt", index), ("add", index)]
