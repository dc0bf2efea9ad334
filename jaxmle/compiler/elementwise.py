"""JAX's elementwise primitives as operations on nodes, with JAX's results at special values."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmle.compiler.arrays import select_entry
from jaxmle.compiler.formats import FLOAT64
from jaxmle.compiler.graph import (
    BOOL,
    DATA,
    FLOAT,
    INT,
    VARYING,
    Node,
    Operand,
    UnsupportedError,
    apply_op,
    cast_bits,
    convert_kind,
    get_float_format,
    intern_value,
    make_constant,
    select_value,
)

#: A power with a constant integer exponent of at most this magnitude is computed by repeated squaring, which is
#: cheaper than `exp` and `log`.
MAX_MULTIPLIED_EXPONENT = 16
_KINDS: dict[Any, str] = {
    np.dtype(code): kind for codes, kind in (("fd", FLOAT), ("bhiqBHI", INT), ("?", BOOL)) for code in codes
}


def define_derivatives(value: Node, get_partials: Callable[[], list[tuple[Node, Node]]], *inputs: Node) -> Node:
    """Return `value` with the partial derivatives that `get_partials` gives. It is called only if they are needed."""
    node = Node("custom", (value, *inputs), value.kind, (functools.cache(get_partials),))
    return node if node.origin & VARYING else value


def compute_integer_power(x: Node, exponent: int) -> Node:
    if exponent < 0:
        return 1 / compute_integer_power(x, -exponent)
    if exponent < 2:
        return x if exponent else make_constant(1, x.kind)
    half = compute_integer_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def compute_log(x: Node) -> Node:
    if not _is_data_ratio(x):
        return apply_op("log", x)
    data, invariant = x.args if x.args[0].scope else x.args[::-1]
    return _compute_log_magnitude(x) + select_value(data * _compute_sign(invariant) < 0, math.nan, 0)


def _is_data_ratio(x: Node) -> bool:
    """Return whether `x` is a ratio of a row's data and a function of the parameters alone, in either order."""
    return x.op == "div" and any(
        data.origin == DATA and data.scope.bit_count() == 1 and invariant.origin & VARYING and not invariant.scope
        for data, invariant in (x.args, x.args[::-1])
    )


def _compute_log_magnitude(x: Node) -> Node:
    """Return `log|x|`. For a data ratio it is a difference of logarithms, neither of which the row loop computes."""
    if not _is_data_ratio(x):
        return apply_op("log", x if x.op == "abs" else abs(x))
    (numerator, numerator_error), (denominator, denominator_error) = map(_split_log, x.args)
    return (numerator - denominator) + (numerator_error - denominator_error)


def _split_log(x: Node) -> tuple[Node, Node]:
    """Return `log|x|` and its rounding error, with which a difference of logarithms loses no digits."""
    logarithm = apply_op("log", abs(x))
    ratio = abs(x) * apply_op("exp", -logarithm)
    ratio = select_value(abs(ratio - 1) < 1, ratio, 1)
    # For data, `log` equals `ratio - 1` too, and makes it one entry of the data table.
    return logarithm, apply_op("stop_gradient", ratio - 1) if x.origin & VARYING else apply_op("log", ratio)


def compute_power(x: Node, y: Node) -> Node:
    """Return `x**y` as `exp(y log(x))`, whose relative error is about `1 + |y log(x)|` units in the last place."""
    y = convert_kind(y, FLOAT)
    if y.op == "constant" and y.detail.is_integer() and abs(y.detail) <= MAX_MULTIPLIED_EXPONENT:
        return compute_integer_power(x, int(y.detail))

    def build_power() -> Node:
        magnitude = x if x.op == "abs" else abs(x)
        log_magnitude = _compute_log_magnitude(x)
        value = apply_op("exp", y * log_magnitude)
        if magnitude.op != "constant" or not 0 < magnitude.detail < math.inf or magnitude.detail == 1:
            value = select_value(y.equals(0) | magnitude.equals(1), 1, value)
        if magnitude is not x:
            is_integer, is_even = (apply_op("floor", part).equals(part) for part in (y, y * 0.5))
            fractional = select_value(magnitude < math.inf, math.nan, value)
            value = select_value(
                x < 0, select_value(is_even, value, select_value(is_integer, -value, fractional)), value
            )

        def get_partials() -> list[tuple[Node, Node]]:
            if x.origin & VARYING:
                log_base = select_value(x > 0, log_magnitude, select_value(x.equals(0), 0, math.nan))
            else:  # one entry of the data table
                log_base = apply_op("log", select_value(x.equals(0), 1, x))
            return [(x, y * compute_power(x, y - 1)), (y, log_base * result)]

        result = define_derivatives(value, get_partials, x, y)
        return result

    return intern_value((compute_power, x, y), build_power)


def compute_logaddexp(a: Node, b: Node) -> Node:
    """Return `log(exp(a) + exp(b))`. The value and every derivative share one `exp`, where JAX's rule takes three."""
    difference = a if b.is_constant(0) else select_value(a.equals(b) & abs(a).equals(math.inf), 0, a - b)
    ratio = apply_op("exp", -abs(difference))

    def get_partials() -> list[tuple[Node, Node]]:
        weight = 1 / (ratio + 1)
        return [
            (a, select_value(difference >= 0, 1, ratio) * weight),
            (b, select_value(difference >= 0, ratio, 1) * weight),
        ]

    return define_derivatives(apply_op("max", a, b) + apply_op("log1p", ratio), get_partials, a, b)


def compute_xlog_exp(x: Node, exponent: Node) -> Node:
    """Return `xlogy(x, exp(exponent))` for data `x`, as a log link gives, with no logarithm and no division."""
    return select_value(x.equals(0) & (exponent <= math.inf), 0, x * exponent)  # a NaN exponent propagates


def compute_logistic(x: Node) -> Node:
    ratio = apply_op("exp", -abs(x))
    weight = 1 / (ratio + 1)
    return define_derivatives(select_value(x >= 0, 1, ratio) * weight, lambda: [(x, ratio * weight * weight)], x)


def _compute_division(op: str, a: Node, b: Node) -> Node:
    """Return the quotient of `a` and `b` if `op` is "div", and the remainder if it is "rem".

    An integer division by zero would trap on a CPU. As in XLA, its quotient is -1 and its remainder is `a`.
    """
    if a.kind == FLOAT:
        return apply_op(op, a, b)
    divisor = select_value(b.equals(0) | b.equals(-1), 1, b)
    if op == "rem":
        return select_value(b.equals(0), a, apply_op("rem", a, divisor))
    return select_value(b.equals(0), -1, select_value(b.equals(-1), -a, apply_op("quotient", a, divisor)))


def _round_to_integer(x: Node, rounding_method: int) -> Node:
    """Round `x`, with ties away from zero if `rounding_method` is 0, and to even if it is 1."""
    if rounding_method:
        return apply_op("rint", x)
    integer_part = apply_op("trunc", x)
    return select_value(abs(x - integer_part) >= 0.5, integer_part + _compute_sign(x), integer_part)


def _compute_sign(x: Node) -> Node:
    sign = select_value(x > 0, make_constant(1, x.kind), select_value(x < 0, -1, x))
    return apply_op("stop_gradient", sign) if sign.origin & VARYING else sign


def _compute_sinpi(x: Node, phase: float) -> Node:
    """Return `sin(pi * (x + phase))`."""
    nearest = apply_op("rint", x + phase)
    sine = apply_op("sin", math.pi * (x - nearest + phase))
    return select_value(apply_op("rint", nearest * 0.5).equals(nearest * 0.5), sine, -sine)


def _compute_sqrt_one_minus_square(x: Node) -> Node:
    return apply_op("sqrt", (1 - x) * (1 + x))


def _compute_polygamma(order: Node, x: Node) -> Node:
    if order.op != "constant":
        raise UnsupportedError("`polygamma` of a variable order")
    return apply_op("polygamma", x, detail=(int(order.detail),))


def _cast_bits_to_dtype(x: Node, dtype: Any) -> Node:
    """Lower a bitcast. One that clears the low half of a mantissa, as in `log_ndtr`, does so in the graph's format."""
    if x.kind == get_kind(dtype):
        return x
    is_split = x.op == "and" and x.args[0].op == "bitcast" and x.args[1].is_constant(-(2**27))
    if is_split and dtype.itemsize == x.args[0].detail[0] == FLOAT64.size:
        return cast_bits(cast_bits(x.args[0].args[0]) & -(2 ** (get_float_format().mantissa_bits // 2 + 1)))
    return cast_bits(x, dtype.itemsize)


def _shift_bits(op: str, x: Node, count: Node, dtype: Any) -> Node:
    """Return `x` shifted by `count` bits. XLA defines a shift by the width of `dtype` or more, and LLVM does not."""
    bit_count = 8 * dtype.itemsize
    if x.op == "bitcast" and op != "shl" and count.is_constant(63) and x.detail == (8,):  # as in `signbit`
        return select_value(cast_bits(x.args[0]) < 0, make_constant(1 if op == "lshr" else -1, INT), 0)
    if get_float_format() is not FLOAT64:
        raise UnsupportedError("a bit shift, in single precision")
    if bit_count < 64 and op != "shl":
        x = apply_op("narrow", x, detail=(np.dtype(f"{'u' if op == 'lshr' else 'i'}{dtype.itemsize}"),))
    overflowed = apply_op("ashr", x, 63) if op == "ashr" else 0
    return select_value((count >= 0) & (count < bit_count), apply_op(op, x, count & 63), overflowed)


def _compare_values(op: str, a: Node, b: Node) -> Node:
    return apply_op(op, convert_kind(a, INT), convert_kind(b, INT)) if a.kind == BOOL else apply_op(op, a, b)


def _apply_arithmetic_or_logical(op: str, logical_op: str, a: Node, b: Operand) -> Node:
    return apply_op(logical_op if a.kind == BOOL else op, a, b)


#: The primitives that are an operation of the same name in the scalar IR.
_DIRECT_PRIMITIVES = (
    *("abs", "acosh", "and", "asinh", "atan2", "atanh", "cbrt", "ceil", "cos", "cosh", "erf", "erfc", "exp", "expm1"),
    *("floor", "lgamma", "log1p", "neg", "not", "or", "sin", "sinh", "sqrt", "sub", "tanh", "xor"),
)

#: For each primitive, a function of its operands and then of its parameter in `PARAMETER_NAMES`, if any.
FUNCTIONS: dict[str, Callable[..., Node]] = {
    **{name: functools.partial(apply_op, name) for name in _DIRECT_PRIMITIVES},
    **{name: functools.partial(_compare_values, name) for name in ("eq", "ne", "lt", "le")},
    **{name: functools.partial(_compute_division, name) for name in ("div", "rem")},
    **{
        name: functools.partial(_apply_arithmetic_or_logical, name.removesuffix("_any"), logical_op)
        for name, logical_op in {"add": "or", "add_any": "or", "max": "or", "mul": "and", "min": "and"}.items()
    },
    "gt": lambda a, b: _compare_values("lt", b, a),
    "ge": lambda a, b: _compare_values("le", b, a),
    "select_n": lambda index, *entries: select_entry(index, entries),
    "clamp": lambda low, x, high: select_value(x < low, low, select_value(x > high, high, x)),
    "stop_gradient": lambda x: apply_op("stop_gradient", x) if x.origin & VARYING else x,
    "convert_element_type": lambda x, dtype: convert_kind(x, get_kind(dtype)),
    "bitcast_convert_type": _cast_bits_to_dtype,
    "shift_left": functools.partial(_shift_bits, "shl"),
    "shift_right_logical": functools.partial(_shift_bits, "lshr"),
    "shift_right_arithmetic": functools.partial(_shift_bits, "ashr"),
    "is_finite": lambda x: abs(x) < math.inf,
    "sign": _compute_sign,
    "round": _round_to_integer,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "rsqrt": lambda x: 1 / apply_op("sqrt", x),
    "integer_pow": compute_integer_power,
    "log": compute_log,
    "pow": compute_power,
    "logistic": compute_logistic,
    "fmuladd": lambda a, b, c: a * b + c,
    "polynomial": lambda x, *coefficients: functools.reduce(lambda total, c: total * x + c, coefficients[::-1]),
    "exp2": lambda x: apply_op("exp", x * math.log(2)),
    "log2": lambda x: apply_op("log", x) / math.log(2),
    "tan": lambda x: apply_op("sin", x) / apply_op("cos", x),
    "sinpi": lambda x: _compute_sinpi(x, 0),
    "cospi": lambda x: _compute_sinpi(x, 0.5),
    "atan": lambda x: apply_op("atan2", x, 1),
    "asin": lambda x: apply_op("atan2", x, _compute_sqrt_one_minus_square(x)),
    "acos": lambda x: apply_op("atan2", _compute_sqrt_one_minus_square(x), x),
    "digamma": lambda x: apply_op("polygamma", x, detail=(0,)),
    "polygamma": _compute_polygamma,
    "bessel_i0e": lambda x: apply_op("i0e", x),
    "bessel_i1e": lambda x: apply_op("i1e", x),
}
#: The equation parameter that a function in `FUNCTIONS` takes after its operands. "dtype" is that of the result.
PARAMETER_NAMES = {"integer_pow": "y", "round": "rounding_method"}
PARAMETER_NAMES |= {name: "dtype" for name in FUNCTIONS if name.endswith("_type") or name.startswith("shift")}


def has_kind(aval: Any) -> bool:
    """Return whether a kind of node holds every value of the dtype of `aval`."""
    return aval.dtype in _KINDS


def get_kind(dtype: Any) -> str:
    if dtype not in _KINDS:
        raise UnsupportedError(f"an array of dtype {dtype}")
    return _KINDS[dtype]
