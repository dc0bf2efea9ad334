"""Exponentials, logarithms and trigonometry as arithmetic, which vectorizes and needs no math library.

Each function reduces its argument to a short interval and evaluates a polynomial there (Muller, Elementary Functions,
2016). The polynomials are Taylor series, shortened by Chebyshev economization.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from jaxmle.compiler.formats import FLOAT32, FLOAT64, FloatFormat
from jaxmle.compiler.graph import (
    FLOAT,
    Loop,
    Node,
    Operand,
    apply_op,
    cast_bits,
    get_float_format,
    make_carry,
    make_constant,
    make_final,
    select_value,
)

#: log(2) and pi / 2, to more digits than three float64 numbers hold.
LOG_TWO = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472")

#: `expm1` rounds to -1 at this argument and below.
MIN_EXPM1_ARGUMENT = -50
#: `expm1(x)` rounds to `x` below this magnitude.
EXPM1_LINEAR_THRESHOLD = 2.0**-60
#: From this magnitude on, `sinh` squares `exp(|x| / 2)`, because `exp(|x|)` overflows before `sinh(x)` does.
SINH_SQUARING_THRESHOLD = {FLOAT64: 700, FLOAT32: 80}
#: `tanh` rounds to 1 at this argument and above.
MAX_TANH_ARGUMENT = 25
#: Above this magnitude, `asinh` and `acosh` are `log(2 |x|)`, which avoids the overflow of `x**2`.
INVERSE_HYPERBOLIC_THRESHOLD = 1e17


class FormatConstants:
    """The constants of argument reduction in one format."""

    def __init__(self, float_format: FloatFormat) -> None:
        #: Adding this rounds a number to an integer, which is then in the low bits of the sum.
        self.rounding_shift = 1.5 * 2**float_format.mantissa_bits
        self.log_two, self.half_pi = float_format.split_number(LOG_TWO, 2), float_format.split_number(HALF_PI, 3)
        #: `sin` and `cos` are NaN beyond this, where adjacent numbers are a quarter of a radian apart.
        self.max_angle = 2.0 ** (float_format.mantissa_bits - 2)
        #: Scaling by 2 to this power makes every subnormal number normal.
        self.subnormal_shift = float_format.bit_count
        #: `exp` underflows to 0 and overflows within this range of arguments, so clamping to it changes no result.
        self.min_exp_argument = math.floor(math.log(float_format.min_subnormal) - math.log(2))
        self.max_exp_argument = math.ceil(math.log(float_format.max_finite))


_CONSTANTS = {float_format: FormatConstants(float_format) for float_format in (FLOAT64, FLOAT32)}


def _get_constants() -> FormatConstants:
    return _CONSTANTS[get_float_format()]


class SeriesRange(NamedTuple):
    """The interval of a polynomial's variable, and the coefficient count that gives each format's accuracy on it."""

    low: float
    high: float
    term_counts: Mapping[FloatFormat, int]


#: The reduced argument of `exp` is at most log(2) / 2 in magnitude.
EXP_SERIES_RANGE = SeriesRange(-0.3466, 0.3466, {FLOAT64: 10, FLOAT32: 5})
#: The variable for `log` is at most ((sqrt(2) - 1) / (sqrt(2) + 1))**2.
LOG_SERIES_RANGE = SeriesRange(0, 0.02944, {FLOAT64: 7, FLOAT32: 3})
#: The variable for `sin` and `cos` is at most (pi / 4)**2, plus a margin for the rounding of a large angle's quadrant.
TRIGONOMETRIC_SERIES_RANGE = SeriesRange(0, 0.85, {FLOAT64: 7, FLOAT32: 4})
#: The variable for `atan2` is at most (sqrt(2) - 1)**2.
ARCTANGENT_SERIES_RANGE = SeriesRange(0, 0.1716, {FLOAT64: 11, FLOAT32: 5})


def multiply_add(a: Operand, b: Operand, c: Operand) -> Node:
    """Return `a * b + c` with a single rounding."""
    return apply_op("fma", a, b, c)


def evaluate_polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """Evaluate `coefficients`, lowest degree first, by Estrin's scheme, whose depth is logarithmic in the degree."""
    terms: Sequence[Any] = list(map(make_constant, coefficients))
    while len(terms) > 1:
        pairs = [terms[k : k + 2] for k in range(0, len(terms), 2)]
        terms, x = [multiply_add(pair[1], x, pair[0]) if pair[1:] else pair[0] for pair in pairs], x * x
    return terms[0]


def economize_series(
    get_term: Callable[[int], Fraction], series_range: SeriesRange, float_format: FloatFormat
) -> list[float]:
    """Return coefficients that are nearly minimax on `series_range`, for the Taylor coefficients `get_term(k)`."""
    low, high, term_count = series_range.low, series_range.high, series_range.term_counts[float_format]
    taylor = [float(get_term(k)) for k in range(2 * term_count + 4)]
    tail = Polynomial([0] * term_count + taylor[term_count:]).convert(kind=Chebyshev, domain=[low, high])
    correction = tail.truncate(term_count).convert(kind=Polynomial).coef
    return list(np.add(taylor[:term_count], correction))


def compute_if(condition: Node, function: Callable[[Node], Node], x: Node, otherwise: Node) -> Node:
    """Return `function(x)` where `condition` holds, and `otherwise` elsewhere.

    Unlike a select, this is a branch: `function` is skipped unless some lane needs it.
    """
    scope = condition.scope | x.scope | otherwise.scope
    loop = Loop(None, scope.bit_length() + 1)
    loop.condition, value = make_carry(loop, condition, scope), make_carry(loop, otherwise, scope)
    argument = make_carry(loop, x, scope)  # keeps the computation inside the loop
    next_value = select_value(loop.condition, function(argument), value)
    next_values = make_constant(False, condition.kind), next_value, argument
    for carry, update in zip((loop.condition, value, argument), next_values, strict=True):
        carry.args = [*carry.args, update]
    return make_final(value)


def copy_sign(magnitude: Operand, sign: Node) -> Node:
    return apply_op("copysign", magnitude, sign)


@functools.cache
def _get_exp_series(float_format: FloatFormat) -> list[float]:
    """Return the coefficients of (exp(r) - 1 - r) / r**2, in r."""
    return economize_series(lambda k: Fraction(1, math.factorial(k + 2)), EXP_SERIES_RANGE, float_format)


def _reduce_exponent(x: Node, bias: int) -> tuple[Node, Node]:
    """Return an integer with `n + bias` in its low bits, and `expm1(r)`, where `x = n log(2) + r`."""
    shift, log_two = _get_constants().rounding_shift + bias, _get_constants().log_two
    shifted = multiply_add(x, 1 / math.log(2), shift)
    n = shifted - shift
    r = multiply_add(n, -log_two[1], multiply_add(n, -log_two[0], x))
    return cast_bits(shifted), multiply_add(r * r, evaluate_polynomial(r, _get_exp_series(get_float_format())), r)


def _make_power_of_two(biased_exponent: Node) -> Node:
    return cast_bits(apply_op("shl", biased_exponent, get_float_format().mantissa_bits))


def exp(x: Node) -> Node:
    """Return `e**x`. The power of two is applied as two factors, so that the result can be subnormal or overflow."""
    constants, bias = _get_constants(), get_float_format().exponent_bias
    clamped = apply_op("max", x, constants.min_exp_argument)
    if x.op == "neg" and x.args[0].op == "abs":
        bits, fraction = _reduce_exponent(clamped, bias + constants.subnormal_shift)
        factor = 2.0**-constants.subnormal_shift
        return multiply_add(fraction, factor, factor) * _make_power_of_two(bits)
    bits, fraction = _reduce_exponent(apply_op("min", clamped, constants.max_exp_argument), 2 * bias)
    half = apply_op("lshr", bits, 1)
    scale = _make_power_of_two(half)
    return multiply_add(fraction, scale, scale) * _make_power_of_two(bits - half)


def expm1(x: Node) -> Node:
    clamped = apply_op("min", apply_op("max", x, MIN_EXPM1_ARGUMENT), _get_constants().max_exp_argument)
    bits, fraction = _reduce_exponent(clamped, get_float_format().exponent_bias - 1)
    half_scale = _make_power_of_two(bits)
    return select_value(abs(x) < EXPM1_LINEAR_THRESHOLD, x, 2 * multiply_add(half_scale, fraction, half_scale - 0.5))


@functools.cache
def _get_log_series(float_format: FloatFormat) -> list[float]:
    """Return the coefficients of (2 atanh(s) - 2 s) / s**3, in s**2."""
    return economize_series(lambda k: Fraction(2, 2 * k + 3), LOG_SERIES_RANGE, float_format)


def log(x: Node) -> Node:
    """Write `x = 2**n (1 + f)` with `1 + f` in [sqrt(1/2), sqrt(2)), and use `log(1 + f) = 2 atanh(f / (2 + f))`."""
    float_format, shift, log_two = get_float_format(), _get_constants().subnormal_shift, _get_constants().log_two
    mantissa_bits, bias = float_format.mantissa_bits, float_format.exponent_bias
    is_subnormal, sqrt_half_bits = x < float_format.min_normal, float_format.get_bits(math.sqrt(0.5))
    normalized = select_value(is_subnormal, x * 2.0**shift, x)
    bits = cast_bits(normalized) + ((bias << mantissa_bits) - sqrt_half_bits)
    n = cast_bits(apply_op("lshr", bits, mantissa_bits) | float_format.get_bits(2.0**mantissa_bits))
    n -= select_value(is_subnormal, 2.0**mantissa_bits + bias + shift, 2.0**mantissa_bits + bias)
    f = cast_bits((bits & 2**mantissa_bits - 1) + sqrt_half_bits) - 1
    s = f / (f + 2)
    tail = multiply_add(
        s, multiply_add(s * s, evaluate_polynomial(s * s, _get_log_series(get_float_format())), -f), n * log_two[1]
    )
    result = multiply_add(n, log_two[0], f + tail)
    return select_value(x > 0, select_value(x < math.inf, result, x), select_value(x.equals(0), -math.inf, math.nan))


def log1p(x: Node) -> Node:
    total = x + 1
    correction = (x - (total - 1)) * (1 / total)  # the derivative needs that reciprocal too
    return select_value(total.equals(1), x, log(total) + select_value(correction.equals(correction), correction, 0))


@functools.cache
def _get_trigonometric_series(first_power: int, float_format: FloatFormat) -> list[float]:
    """Return the coefficients in r**2 of (sin(r) - r) / r**3 if `first_power` is 3, or (cos(r) - 1) / r**2 if 2."""
    return economize_series(
        lambda k: Fraction(-((-1) ** k), math.factorial(2 * k + first_power)), TRIGONOMETRIC_SERIES_RANGE, float_format
    )


def _compute_sine(x: Node, quadrant_offset: int) -> Node:
    """Return `sin(x + quadrant_offset * pi / 2)`, with Cody and Waite's reduction by multiples of pi / 2."""
    constants = _get_constants()
    shifted = multiply_add(x, 2 / math.pi, constants.rounding_shift)
    r = functools.reduce(
        lambda r, part: multiply_add(shifted - constants.rounding_shift, -part, r), constants.half_pi, x
    )
    square, quadrant = r * r, cast_bits(shifted) + quadrant_offset
    sine = multiply_add(r * square, evaluate_polynomial(square, _get_trigonometric_series(3, get_float_format())), r)
    cosine = multiply_add(square, evaluate_polynomial(square, _get_trigonometric_series(2, get_float_format())), 1)
    value = select_value((quadrant & 1).equals(0), sine, cosine)
    return select_value(abs(x) <= constants.max_angle, select_value((quadrant & 2).equals(0), value, -value), math.nan)


@functools.cache
def _get_arctangent_series(float_format: FloatFormat) -> list[float]:
    """Return the coefficients of (atan(t) - t) / t**3, in t**2."""
    return economize_series(lambda k: Fraction(-((-1) ** k), 2 * k + 3), ARCTANGENT_SERIES_RANGE, float_format)


def atan2(y: Node, x: Node) -> Node:
    is_steep, half_pi = abs(y) > abs(x), _get_constants().half_pi
    ratio = select_value(is_steep, abs(x), abs(y)) / select_value(is_steep, abs(y), abs(x))
    ratio = select_value(abs(x).equals(abs(y)), select_value(x.equals(0), 0, 1), ratio)
    is_large = ratio > math.sqrt(2) - 1
    t = select_value(is_large, (ratio - 1) / (ratio + 1), ratio)
    angle = multiply_add(t * t * t, evaluate_polynomial(t * t, _get_arctangent_series(get_float_format())), t)
    angle = select_value(is_large, angle + half_pi[1] / 2 + half_pi[0] / 2, angle)
    angle = select_value(is_steep, half_pi[0] - (angle - half_pi[1]), angle)
    return copy_sign(select_value(cast_bits(x) < 0, 2 * half_pi[0] - (angle - 2 * half_pi[1]), angle), y)


def sinh(x: Node) -> Node:
    expm1_value, root = expm1(abs(x)), exp(abs(x) * 0.5)
    small_result = 0.5 * (expm1_value + expm1_value / (expm1_value + 1))
    return copy_sign(
        select_value(abs(x) < SINH_SQUARING_THRESHOLD[get_float_format()], small_result, 0.5 * root * root), x
    )


def cosh(x: Node) -> Node:
    root = exp(abs(x) * 0.5)
    return 0.5 * root * root + 0.5 / (root * root)


def tanh(x: Node) -> Node:
    expm1_value = expm1(2 * apply_op("min", abs(x), MAX_TANH_ARGUMENT))
    return copy_sign(expm1_value / (expm1_value + 2), x)


def asinh(x: Node) -> Node:
    is_large = abs(x) > INVERSE_HYPERBOLIC_THRESHOLD
    excess = select_value(is_large, abs(x), abs(x) + x * x / (1 + apply_op("sqrt", multiply_add(x, x, 1))))
    return copy_sign(log1p(excess) + select_value(is_large, math.log(2), 0), x)


def acosh(x: Node) -> Node:
    is_large = x > INVERSE_HYPERBOLIC_THRESHOLD
    excess = select_value(is_large, x, x - 1 + apply_op("sqrt", (x - 1) * (x + 1)))
    return select_value(x < 1, math.nan, log1p(excess) + select_value(is_large, math.log(2), 0))


def cbrt(x: Node) -> Node:
    """Return the cube root, by one Newton step from `exp(log(x) / 3)`."""
    guess = exp(log(abs(x)) / 3)
    root = guess + (abs(x) / guess / guess - guess) / 3
    return copy_sign(select_value(root.equals(root), root, guess), x)


def compute_remainder(x: Node, y: Node) -> Node:
    """Return C's `fmod(x, y)`, which is exact while `x / y` is below 2**53, or 2**24 in float32."""
    quotient = apply_op("floor", abs(x) / abs(y))
    quotient -= select_value(multiply_add(-quotient, abs(y), abs(x)) < 0, 1, 0)
    return select_value(abs(x) < abs(y), x, copy_sign(multiply_add(-quotient, abs(y), abs(x)), x))


EXPANSIONS: dict[str, Callable[..., Node]] = {
    **{
        function.__name__: function
        for function in (exp, expm1, log, log1p, atan2, sinh, cosh, tanh, asinh, acosh, cbrt)
    },
    "sin": lambda x: _compute_sine(x, 0),
    "cos": lambda x: _compute_sine(x, 1),
    "atanh": lambda x: copy_sign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x),
    "rem": lambda x, y: compute_remainder(x, y) if x.kind == FLOAT else x - apply_op("quotient", x, y) * y,
}
