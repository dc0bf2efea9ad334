"""Lowering rules for JAX's array primitives, each of which computes one element of the result.

A rule takes the context, the equation and its input arrays, and returns a function from an index to a node, or a list
of those for a primitive with several results.
"""

import functools

from jaxmle.compiler import elementwise, indexing, linear_algebra
from jaxmle.compiler.arrays import (
    MAX_UNROLLED_SIZE,
    Array,
    Context,
    Getter,
    Index,
    Rule,
    get_scope,
    make_index_node,
    merge_index,
    replace_entry,
)
from jaxmle.compiler.expansion import get_reduction_identity
from jaxmle.compiler.graph import (
    BOOL,
    FLOAT,
    INT,
    Node,
    UnsupportedError,
    apply_op,
    convert_kind,
    get_integer_range,
    make_carry,
    select_value,
)
from jaxmle.compiler.jax_compat import JaxprEqn, get_aval, get_high_level_primitive

#: The maximum length of a sorted axis. The count of swaps in the sorting network is quadratic in it.
MAX_SORT_SIZE = 16

_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or"}
#: JAX computes indices in int32, and these results cannot leave its range unless the data hold such numbers.
_INDEX_ARITHMETIC_PRIMITIVES = ("add", "sub", "select_n", "max", "min", "clamp", "neg", "abs", "div", "rem")


def get_broadcast_element(array: Array, index: Index) -> Node:
    """Return the element of `array` at `index` in a result that it is broadcast to."""
    if 1 in array.shape:
        index = tuple(0 if size == 1 else entry for size, entry in zip(array.shape, index, strict=True))
    return array.get_element(index if array.shape else ())


def _lower_elementwise(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> Getter:
    name, dtype = eqn.primitive.name, get_aval(eqn.outvars[0]).dtype
    function = elementwise.FUNCTIONS[name]
    parameter_name = elementwise.PARAMETER_NAMES.get(name)
    options = [(eqn.params | {"dtype": dtype})[parameter_name]] if parameter_name else []
    is_narrow = dtype.itemsize < 8 and dtype.kind != "b" and (dtype.kind != "f" or context.narrows_floats)
    is_narrow &= not (dtype.name == "int32" and name in _INDEX_ARITHMETIC_PRIMITIVES)
    if name == "bitcast_convert_type" and dtype.itemsize != get_aval(eqn.invars[0]).dtype.itemsize:
        raise UnsupportedError("`bitcast_convert_type` to another size")
    if eqn.params.get("out_dtype") is not None:
        raise UnsupportedError(f"`{name}` with `out_dtype`")

    def compute_element(index: Index) -> Node:
        node = function(*[get_broadcast_element(array, index) for array in arrays], *options)
        if is_narrow and not (dtype.name == "int32" and max(map(abs, get_integer_range(node))) < 2**31):
            return apply_op("narrow", node, detail=(dtype,))
        return node

    return compute_element


def _get_reduction_op(name: str, kind: str) -> str:
    return {"max": "or", "min": "and"}.get(name, name) if kind == BOOL else _REDUCTIONS[name]


def _lower_reduce(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> Getter:
    (array,), axes = arrays, sorted(eqn.params["axes"])
    op = _get_reduction_op(eqn.primitive.name.removeprefix("reduce_"), array.kind)
    return lambda index: context.reduce_axes(
        op, array.kind, array.shape, axes, index, lambda entries: array.get_element(merge_index(axes, entries, index))
    )


def _lower_arg_extremum(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> Getter:
    """Lower `argmax` or `argmin`: the first index at which the value is NaN, or else equals the extremum."""
    (array,), axes, op = arrays, eqn.params["axes"], eqn.primitive.name.removeprefix("arg")

    def compute_element(index: Index) -> Node:
        def get_value(entries: Index) -> Node:
            return convert_kind(array.get_element(merge_index(axes, entries, index)), FLOAT)

        def get_candidate(entries: Index) -> Node:
            value = get_value(entries)
            is_extremum = value.equals(extremum) | apply_op("ne", value, value)
            return select_value(is_extremum, make_index_node(entries[0]), array.shape[axes[0]])

        extremum = context.reduce_axes(op, FLOAT, array.shape, axes, index, get_value)
        return context.reduce_axes("min", INT, array.shape, axes, index, get_candidate)

    return compute_element


def _lower_dot(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> Getter:
    contracted, batch = eqn.params["dimension_numbers"]
    kind, shape = elementwise.get_kind(get_aval(eqn.outvars[0]).dtype), arrays[0].shape
    batch_count, left_rank = len(batch[0]), len(shape) - len(contracted[0])

    def compute_element(index: Index) -> Node:
        free_indices = index[batch_count:left_rank], index[left_rank:]

        def get_product(entries: Index) -> Node:
            left, right = (
                array.get_element(merge_index((*batch[k], *contracted[k]), index[:batch_count] + entries, free_index))
                for k, (array, free_index) in enumerate(zip(arrays, free_indices, strict=True))
            )
            return elementwise.FUNCTIONS["mul"](convert_kind(left, kind), convert_kind(right, kind))

        return context.reduce_axes("or" if kind == BOOL else "add", kind, shape, contracted[0], index, get_product)

    return compute_element


def _lower_cumulative(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> Getter:
    (array,), axis, name = arrays, eqn.params["axis"], eqn.primitive.name.removeprefix("cum")
    combine_values = elementwise.compute_logaddexp if name == "logsumexp" else elementwise.FUNCTIONS[_REDUCTIONS[name]]
    first, step = (array.shape[axis] - 1, -1) if eqn.params["reverse"] else (0, 1)

    def compute_element(index: Index) -> Node:
        entry = index[axis]
        if not isinstance(entry, Node) and abs(entry - first) < MAX_UNROLLED_SIZE:
            if entry == first:
                return array.get_element(index)
            previous = result.get_element(replace_entry(index, axis, entry - step))
            return combine_values(previous, array.get_element(index))
        if isinstance(entry, Node) and entry.op == "index" and step == 1:
            scope = context.scope | get_scope(replace_entry(index, axis))
            if scope < entry.scope:
                identity = get_reduction_identity(_REDUCTIONS.get(name, "max"), array.kind)
                carry = make_carry(entry.detail[0], identity, scope)
                carry.args = [*carry.args, combine_values(carry, array.get_element(index))]
                return carry.args[1]
        return result.select_along_axis(axis, index)

    result = Array(array.shape, array.kind, compute_element)
    return result.get_element


def _lower_sort(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> list[Getter]:
    """Lower `sort` to the sorting network of insertion sort, which is stable and puts NaN last."""
    axis, size = eqn.params["dimension"], arrays[0].shape[eqn.params["dimension"]]
    if size > MAX_SORT_SIZE or eqn.params["num_keys"] > 1 or arrays[0].kind == BOOL:
        raise UnsupportedError(f"`sort` of more than {MAX_SORT_SIZE} elements, or by several keys or a boolean key")

    def compute_element(operand: int, index: Index) -> Node:
        entries = [[array.get_element(replace_entry(index, axis, k)) for array in arrays] for k in range(size)]
        for k in (k for end in range(size) for k in range(end, 0, -1)):
            left, right = entries[k - 1], entries[k]
            is_swapped = ~(left[0] <= right[0]) & right[0].equals(right[0])
            entries[k - 1] = [select_value(is_swapped, b, a) for a, b in zip(left, right, strict=True)]
            entries[k] = [select_value(is_swapped, a, b) for a, b in zip(left, right, strict=True)]
        sorted_array = context.wrap_elements([entry[operand] for entry in entries], (size,), arrays[operand].kind)
        return sorted_array.take_element(index[axis : axis + 1])

    return [functools.partial(compute_element, operand) for operand in range(len(arrays))]


def _lower_searchsorted(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> Getter:
    """Lower `searchsorted` by counting the entries before each query. NaN is the largest value."""
    (entries, queries), is_right = arrays, get_high_level_primitive(eqn).side == "right"
    if len(entries.shape) != 1:
        raise UnsupportedError("`searchsorted` in a batch of arrays")

    def compute_element(index: Index) -> Node:
        def count_entry(position: Index) -> Node:
            entry, query = entries.get_element(position), queries.get_element(index)
            low, high = (query, entry) if is_right else (entry, query)
            is_less = ~(high <= low) & low.equals(low)
            return convert_kind(~is_less if is_right else is_less, INT)

        return context.reduce_axes("add", INT, entries.shape, [0], index, count_entry)

    return compute_element


def _lower_iota(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> Getter:
    return lambda index: convert_kind(
        make_index_node(index[eqn.params["dimension"]]), elementwise.get_kind(eqn.params["dtype"])
    )


#: These take a fixed amount of work for each element, and NumPy can evaluate them on data.
DATA_RULES: dict[str, Rule] = {
    **dict.fromkeys(elementwise.FUNCTIONS, _lower_elementwise),
    **{f"reduce_{name}": _lower_reduce for name in _REDUCTIONS},
    **indexing.READ_RULES,
    "platform_index": lambda context, eqn, arrays: lambda _: make_index_node(len(eqn.params["platforms"]) - 1),
    "iota": _lower_iota,
    "dot_general": _lower_dot,
}
RULES: dict[str, Rule] = {
    **DATA_RULES,
    **indexing.SCATTER_RULES,
    **{f"cum{name}": _lower_cumulative for name in ("sum", "prod", "max", "min", "logsumexp")},
    **dict.fromkeys(["argmax", "argmin"], _lower_arg_extremum),
    "sort": _lower_sort,
    "SearchSorted": _lower_searchsorted,
    **linear_algebra.RULES,
}
