"""Evaluate a program of summary statistics on many groups with NumPy, which compiles nothing.

Every array has an extra last axis of groups, of length 1 if they share the value. So the axes in the parameters of an
equation need no shift, and a scalar broadcasts as it does for one group.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxmle.compiler.jax_compat import CALL_PRIMITIVES, CUSTOM_CALL_PRIMITIVES, Literal, Program, get_aval, get_body


def evaluate_with_numpy(program: Program, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the outputs of `program` for `arrays`, or raise `NotImplementedError` if it has an unknown operation."""
    # NumPy reduces many groups in each SIMD instruction if they are adjacent. A few rows are not worth that copy.
    whole_inputs = {id(atom) for eqn in program.jaxpr.eqns if eqn.primitive.name != "slice" for atom in eqn.invars}
    arrays = [
        np.ascontiguousarray(array) if id(var) in whole_inputs else array
        for var, array in zip(program.jaxpr.invars, arrays, strict=True)
    ]
    with np.errstate(all="ignore"):
        return _evaluate_program(program, arrays, {})


def _evaluate_program(program: Program, arrays: Sequence[np.ndarray], reductions: dict[Any, Any]) -> list[np.ndarray]:
    """`reductions` has the inputs and the result of each reduction so far, since several functions often share one."""
    jaxpr = program.jaxpr
    environment = dict(zip(jaxpr.invars, arrays, strict=True))
    constants = dict(zip(jaxpr.constvars, program.consts, strict=True))

    def read_atom(atom: Any) -> np.ndarray:
        if isinstance(atom, Literal) or atom in constants:
            return np.asarray(atom.val if isinstance(atom, Literal) else constants[atom], atom.aval.dtype)[..., None]
        return environment[atom]

    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if name in CALL_PRIMITIVES | CUSTOM_CALL_PRIMITIVES:
            outputs = _evaluate_program(get_body(eqn), list(map(read_atom, eqn.invars)), reductions)
        elif name in _REDUCTIONS:
            x, axes = read_atom(eqn.invars[0]), tuple(eqn.params["axes"])
            if (key := (name, axes, id(x))) not in reductions:
                reductions[key] = x, _reduce_in_order(_REDUCTIONS[name], x, axes)
            outputs = [reductions[key][1]]
        elif name in _ELEMENTWISE_RULES:
            outputs = [_ELEMENTWISE_RULES[name](*map(read_atom, eqn.invars))]
        elif name in _RULES and len(eqn.outvars) == 1:
            outputs = [_RULES[name](eqn.params, get_aval(eqn.outvars[0]).shape, *map(read_atom, eqn.invars))]
        else:
            raise NotImplementedError(name)
        for var, output in zip(eqn.outvars, outputs, strict=True):
            environment[var] = output.astype(get_aval(var).dtype, copy=False)
    return list(map(read_atom, jaxpr.outvars))


def _reduce_in_order(function: np.ufunc, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Reduce `x` row by row. NumPy would sum a single group pairwise, and so round it unlike one among several."""
    if x.shape[-1] == 1:
        return function.reduce(x.repeat(2, -1), axes)[..., :1]
    return function.reduce(np.ascontiguousarray(x), axes)


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


def _broadcast_in_dim(params: Any, shape: tuple[int, ...], x: np.ndarray) -> np.ndarray:
    sizes = dict(zip(params["broadcast_dimensions"], x.shape, strict=False))
    x = x.reshape(*(sizes.get(axis, 1) for axis in range(len(shape))), x.shape[-1])
    return x if x.shape[:-1] == shape else np.broadcast_to(x, (*shape, x.shape[-1]))


def _broadcast_groups(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    group_count = max(x.shape[-1] for x in arrays)
    return [x if x.shape[-1] == group_count else x.repeat(group_count, -1) for x in arrays]


def _reshape(params: Any, shape: tuple[int, ...], x: np.ndarray) -> np.ndarray:
    if params.get("dimensions") and "new_sizes" in params:
        x = x.transpose(*params["dimensions"], -1)
    return x.reshape(*shape, x.shape[-1])


def _slice_dynamically(_: Any, shape: tuple[int, ...], x: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    for axis, (start, size) in enumerate(zip(starts, shape, strict=True)):
        indices = start.clip(0, x.shape[axis] - size) + np.arange(size)[:, None]
        x = np.take_along_axis(x, np.expand_dims(indices, tuple(set(range(len(shape))) - {axis})), axis)
    return x


def _gather_entries(params: Any, shape: tuple[int, ...], x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Gather single entries of a vector, as a quantile does."""
    is_simple = x.ndim == 2 and indices.shape[:-1] == (*shape, 1) and not params["dimension_numbers"].offset_dims
    if not is_simple or params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
        raise NotImplementedError("gather")
    entries = np.take_along_axis(x, indices.reshape(-1, indices.shape[-1]).clip(0, len(x) - 1), 0)
    return entries.reshape(*shape, entries.shape[-1])


def _multiply_vectors(_: Any, shape: tuple[int, ...], x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if shape or x.ndim != 2:
        raise NotImplementedError("dot_general")
    return _reduce_in_order(np.add, x * y, (0,))


_REDUCTIONS: dict[str, np.ufunc] = {
    **{"reduce_sum": np.add, "reduce_prod": np.multiply, "reduce_max": np.maximum, "reduce_min": np.minimum},
    **{"reduce_and": np.bitwise_and, "reduce_or": np.bitwise_or},
}
_ELEMENTWISE_RULES: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in ("add", "abs", "sign", "floor", "ceil", "square", "sqrt", "pow", "atan2")},
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh")},
    **{"sub": np.subtract, "mul": np.multiply, "div": _divide, "neg": np.negative, "is_finite": np.isfinite},
    **{"max": np.maximum, "min": np.minimum, "clamp": lambda low, x, high: np.clip(x, low, high)},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **dict.fromkeys(("convert_element_type", "copy", "stop_gradient"), np.asarray),
    "select_n": lambda index, *cases: (
        np.where(index, cases[1], cases[0]) if len(cases) == 2 else np.choose(index, cases, mode="clip")
    ),
}
#: Each takes the parameters of an equation, the shape of its output for one group, and its inputs.
_RULES: dict[str, Callable[..., np.ndarray]] = {
    "argmax": lambda params, _, x: x.argmax(*params["axes"]),
    "argmin": lambda params, _, x: x.argmin(*params["axes"]),
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda params, _, *arrays: np.concatenate(_broadcast_groups(arrays), params["dimension"]),
    "dot_general": _multiply_vectors,
    "dynamic_slice": _slice_dynamically,
    "gather": _gather_entries,
    "integer_pow": lambda params, _, x: x ** params["y"],
    "iota": lambda params, shape: np.indices(shape)[params["dimension"], ..., None],
    "reshape": _reshape,
    "slice": lambda params, shape, x: x[
        *map(
            slice, params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(shape), strict=True
        )
    ],
    "sort": lambda params, _, x: np.sort(x, params["dimension"]),
    "squeeze": _reshape,
    "stack": lambda params, _, *arrays: np.stack(_broadcast_groups(arrays), params["axis"]),
}
