"""Lowering rules for the primitives that rearrange, read and update the elements of arrays."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from jaxmle.compiler import elementwise
from jaxmle.compiler.arrays import (
    MAX_UNROLLED_SIZE,
    Array,
    Context,
    Getter,
    Index,
    Rule,
    flatten_index,
    list_indices,
    make_index_node,
    merge_index,
    replace_entry,
)
from jaxmle.compiler.graph import (
    BOOL,
    Node,
    UnsupportedError,
    apply_op,
    fold_nodes,
    make_constant,
    select_value,
)
from jaxmle.compiler.indexed_access import IndexedAccess, decode_indexed_access
from jaxmle.compiler.jax_compat import JaxprEqn, get_aval


def _make_remapping_rule(map_index: Callable[[JaxprEqn, Index, Index], Sequence[Any]]) -> Rule:
    """Return the rule that reads its input at `map_index(eqn, input shape, index)`."""
    return lambda context, eqn, arrays: (
        lambda index: arrays[0].get_element(tuple(map_index(eqn, arrays[0].shape, index)))
    )


def _broadcast_index(eqn: JaxprEqn, shape: Index, index: Index) -> list[Any]:
    return [
        0 if size == 1 else index[axis] for size, axis in zip(shape, eqn.params["broadcast_dimensions"], strict=True)
    ]


def _reshape_index(eqn: JaxprEqn, shape: Index, index: Index) -> list[Any]:
    """Return the index into the input, of `shape`, for `index` into the result of a `reshape` or `squeeze`.

    Axes are merged and split only within the smallest groups of equal size, so the others keep their index.
    """
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        raise UnsupportedError("`reshape` with `dimensions`")
    output_entries = [
        (entry, size) for entry, size in zip(index, get_aval(eqn.outvars[0]).shape, strict=True) if size > 1
    ]
    input_axes, result = [axis for axis, size in enumerate(shape) if size > 1], [0] * len(shape)
    while input_axes:
        axes, group = [input_axes.pop(0)], [output_entries.pop(0)]
        while excess := math.prod(shape[axis] for axis in axes) - math.prod(size for _, size in group):
            group.append(output_entries.pop(0)) if excess > 0 else axes.append(input_axes.pop(0))
        flat_index = flatten_index(*zip(*group, strict=True))
        for axis in axes[:0:-1]:
            flat_index, result[axis] = _divide_index(flat_index, shape[axis])
        result[axes[0]] = flat_index
    return result


def _divide_index(index: Any, size: int) -> tuple[Any, Any]:
    if isinstance(index, Node):
        return apply_op("quotient", index, size), apply_op("rem", index, size)
    return divmod(index, size)


def _slice_index(eqn: JaxprEqn, shape: Index, index: Index) -> list[Any]:
    starts, strides = eqn.params["start_indices"], eqn.params["strides"] or [1] * len(shape)
    return [entry * int(stride) + int(start) for entry, start, stride in zip(index, starts, strides, strict=True)]


def _select_lazily(condition: Any, if_true: Callable[[], Node], if_false: Callable[[], Node]) -> Node:
    """Select between two branches, and build only the one that is taken if `condition` is constant."""
    if isinstance(condition, Node) and condition.op != "constant":
        return select_value(condition, if_true(), if_false())
    return if_true() if (condition.detail if isinstance(condition, Node) else condition) else if_false()


def _lower_concatenate(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> Getter:
    axis = eqn.params["dimension"]

    def compute_element(index: Index, first: int = 0) -> Node:
        size = arrays[first].shape[axis]
        if first == len(arrays) - 1:
            return arrays[first].get_element(index)
        entry, remaining_index = (0 if size == 1 else index[axis]), replace_entry(index, axis, index[axis] - size)
        return _select_lazily(
            index[axis] < size,
            lambda: arrays[first].get_element(replace_entry(index, axis, entry)),
            lambda: compute_element(remaining_index, first + 1),
        )

    arrays = [array for array in arrays if array.shape[axis]]
    return compute_element


def _lower_stack(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> Getter:
    axis, shape = eqn.params["axis"], get_aval(eqn.outvars[0]).shape
    stacked = Array(shape, arrays[0].kind, lambda index: arrays[index[axis]].get_element(replace_entry(index, axis)))
    return lambda index: (
        stacked.select_along_axis(axis, index) if isinstance(index[axis], Node) else stacked.get_element(index)
    )


def _lower_unstack(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> list[Getter]:
    axis = eqn.params["axis"]
    return [
        functools.partial(lambda k, i: arrays[0].get_element((*i[:axis], k, *i[axis:])), k)
        for k in range(len(eqn.outvars))
    ]


def _lower_split(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> list[Getter]:
    axis, sizes = eqn.params["axis"], eqn.params["sizes"]

    def compute_element(offset: int, index: Index) -> Node:
        return arrays[0].get_element(replace_entry(index, axis, index[axis] + offset))

    return [functools.partial(compute_element, int(sum(sizes[:k]))) for k in range(len(sizes))]


def _read_or_default(array: Array, index: Sequence[Any], get_default: Callable[[], Node]) -> Node:
    """Return the element of `array` at `index`, or `get_default()` if that is out of bounds."""
    bounds_checks = [
        (make_index_node(entry) >= 0) & (make_index_node(entry) < size)
        for entry, size in zip(index, array.shape, strict=True)
    ]
    return _select_lazily(
        fold_nodes("and", [make_constant(True, BOOL), *bounds_checks]), lambda: array.take_element(index), get_default
    )


def _lower_pad(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> Getter:
    if any(interior for *_, interior in eqn.params["padding_config"]):
        raise UnsupportedError("`pad` with interior padding")
    low_paddings = [int(low) for low, *_ in eqn.params["padding_config"]]
    return lambda index: _read_or_default(
        arrays[0],
        [entry - low for entry, low in zip(index, low_paddings, strict=True)],
        lambda: arrays[1].get_element(()),
    )


def _clamp_start(start: Node, max_start: int) -> Any:
    return apply_op("min", apply_op("max", start, 0), max_start) if max_start > 0 else 0


def _clamp_read_start(array: Array, access: IndexedAccess, axis: int, start: Node) -> Any:
    """Return `start` clamped so that its window is in bounds along `axis`, unless `Array.take_element` clamps it."""
    is_short_axis = access.window_shape[axis] == 1 < array.shape[axis] <= MAX_UNROLLED_SIZE
    if is_short_axis and start.origin and not array.is_data:
        return start
    return _clamp_start(start, access.max_starts[axis])


def _lower_dynamic_slice(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> Getter:
    operand, access = arrays[0], decode_indexed_access(eqn)
    indices = arrays[access.first_index_input :]
    starts = [_clamp_read_start(operand, access, axis, start.get_element(())) for axis, start in enumerate(indices)]
    return lambda index: operand.take_element([start + entry for start, entry in zip(starts, index, strict=True)])


def _lower_dynamic_update_slice(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> Getter:
    operand, updates, *indices = arrays
    max_starts = decode_indexed_access(eqn).max_starts
    starts = list(map(_clamp_start, (start.get_element(()) for start in indices), max_starts, strict=True))
    return lambda index: _read_or_default(
        updates, [entry - start for entry, start in zip(index, starts, strict=True)], lambda: operand.get_element(index)
    )


def _lower_gather(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> Getter:
    (operand, indices), access = arrays, decode_indexed_access(eqn)
    result_window_axes = set(access.window_axes.values())

    def compute_element(index: Index) -> Node:
        batch_index = tuple(entry for axis, entry in enumerate(index) if axis not in result_window_axes)
        operand_index: list[Any] = [0] * len(operand.shape)
        for axis, result_axis in access.window_axes.items():
            operand_index[axis] = index[result_axis]
        for indices_axis, axis in access.batch_axes.items():
            operand_index[axis] = batch_index[indices_axis]
        is_in_bounds = make_constant(True, BOOL)
        for k, axis in enumerate(access.indexed_axes):
            start = indices.get_element((*batch_index, k))
            is_in_bounds &= (start >= 0) & (start <= access.max_starts[axis])
            operand_index[axis] += _clamp_read_start(operand, access, axis, start)
        element = operand.take_element(operand_index)
        if not access.drops_out_of_bounds:
            return element
        return select_value(is_in_bounds, element, make_constant(access.fill_value, operand.kind))

    return compute_element


def _lower_scatter(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> Getter:
    """Compute an element by applying each update in order, selected on whether its window covers that element."""
    (operand, indices, updates), access, name = arrays, decode_indexed_access(eqn), eqn.primitive.name
    batch_axes, window_axes = access.batch_axes, access.window_axes
    counts = tuple(1 if axis in batch_axes else size for axis, size in enumerate(indices.shape[:-1]))
    if math.prod(counts) > MAX_UNROLLED_SIZE:
        raise UnsupportedError(f"`{name}` at {math.prod(counts):,} indices, above {MAX_UNROLLED_SIZE}")
    if name == "scatter" and eqn.params["update_jaxpr"] is not None:
        raise UnsupportedError("`scatter` that applies a function")

    def compute_element(index: Index) -> Node:
        value = operand.get_element(index)
        for position in list_indices(counts):
            batch_index = tuple(index[batch_axes[axis]] if axis in batch_axes else k for axis, k in enumerate(position))
            offsets, is_covered = {axis: index[axis] for axis in window_axes}, make_constant(True, BOOL)
            for k, axis in enumerate(access.indexed_axes):
                start = indices.get_element((*batch_index, k))
                if access.clips_out_of_bounds:
                    start = make_index_node(_clamp_start(start, access.max_starts[axis]))
                if axis in window_axes:
                    offsets[axis] = index[axis] - start
                    is_covered &= (start >= 0) & (start <= access.max_starts[axis])
                else:
                    is_covered &= start.equals(index[axis])
            update_index = list(batch_index)
            for axis, update_axis in window_axes.items():
                update_index.insert(update_axis, offsets[axis])
                is_covered &= (make_index_node(offsets[axis]) >= 0) & (
                    make_index_node(offsets[axis]) < access.window_shape[axis]
                )
            if not is_covered.is_constant(False):
                update = updates.take_element(update_index)
                update = update if name == "scatter" else elementwise.FUNCTIONS[name.partition("-")[2]](value, update)
                value = select_value(is_covered, update, value)
        return value

    return compute_element


READ_RULES: dict[str, Rule] = {
    **dict.fromkeys(["reshape", "squeeze"], _make_remapping_rule(_reshape_index)),
    "broadcast_in_dim": _make_remapping_rule(_broadcast_index),
    "slice": _make_remapping_rule(_slice_index),
    "transpose": _make_remapping_rule(lambda eqn, shape, index: merge_index(eqn.params["permutation"], index, ())),
    "rev": _make_remapping_rule(
        lambda eqn, shape, index: [
            shape[axis] - 1 - entry if axis in eqn.params["dimensions"] else entry for axis, entry in enumerate(index)
        ]
    ),
    "tile": _make_remapping_rule(
        lambda eqn, shape, index: [_divide_index(*pair)[1] for pair in zip(index, shape, strict=True)]
    ),
    "concatenate": _lower_concatenate,
    "stack": _lower_stack,
    "unstack": _lower_unstack,
    "split": _lower_split,
    "pad": _lower_pad,
    "dynamic_slice": _lower_dynamic_slice,
    "dynamic_update_slice": _lower_dynamic_update_slice,
    "gather": _lower_gather,
}
SCATTER_RULES: dict[str, Rule] = {
    f"scatter{suffix}": _lower_scatter for suffix in ("", "-add", "-sub", "-mul", "-min", "-max")
}
