"""The gamma, error and Bessel functions, in terms of `elementary`. Formula numbers are those of the NIST DLMF."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
from numpy.polynomial import Polynomial
from numpy.polynomial.chebyshev import cheb2poly
from scipy import special

from jaxmle.compiler.elementary import (
    SeriesRange,
    compute_if,
    copy_sign,
    economize_series,
    evaluate_polynomial,
    exp,
    log,
    multiply_add,
)
from jaxmle.compiler.formats import FLOAT32, FLOAT64, FloatFormat
from jaxmle.compiler.graph import Node, apply_op, fold_nodes, get_float_format, select_value

#: The gamma functions use their asymptotic series from here on, and a recurrence of this many steps below.
ASYMPTOTIC_START = {FLOAT64: 10, FLOAT32: 4}
#: The Bernoulli numbers B_2, B_4, ..., B_18.
BERNOULLI = [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798]
#: The numbers of terms of Stirling's series and of its derivatives. At `ASYMPTOTIC_START`, the next one is below the
#: rounding error.
STIRLING_TERM_COUNT, POLYGAMMA_TERM_COUNT = {FLOAT64: 7, FLOAT32: 3}, {FLOAT64: 9, FLOAT32: 6}

#: `erf` uses its Taylor series for magnitudes below 1, where `1 - erfc(x)` would cancel.
ERF_SERIES_RANGE = SeriesRange(0, 1, {FLOAT64: 13, FLOAT32: 8})
#: `erfc` underflows to 0 before this argument.
MAX_ERFC_ARGUMENT = 28
#: The argument that the map `(x - midpoint) / (x + midpoint)` from the positive reals onto (-1, 1) takes to 0.
HALF_LINE_MIDPOINT = 4
#: The numbers of Chebyshev coefficients that give each format's accuracy under that map.
ERFC_TERM_COUNT, BESSEL_TERM_COUNT = {FLOAT64: 24, FLOAT32: 11}, {FLOAT64: 64, FLOAT32: 26}
#: The number of Chebyshev nodes in a fit. It is far above the term counts, so that aliasing is negligible.
CHEBYSHEV_NODE_COUNT = 1024
#: Above this magnitude, `x / (1 + |x|)` rounds to the sign of `x`, which unlike that quotient is defined at infinity.
SIGN_RATIO_THRESHOLD = 1e17


def _reflect_argument(x: Node) -> Node:
    """Return the argument of the reflection formulas. All the gamma functions use it, and so share its logarithm."""
    return select_value(x < 0, 1 - x, x)


def _sum_reciprocals(numbers: Sequence[Node]) -> Node:
    """Return the sum of the reciprocals of `numbers`, of which there are at least two, with one division."""
    numerator, denominator = numbers[0] + numbers[1], numbers[0] * numbers[1]
    for number in numbers[2:]:
        numerator, denominator = multiply_add(numerator, number, denominator), denominator * number
    return numerator / denominator


def _shift_argument(x: Node) -> tuple[Node, Node, list[Node]]:
    """Return whether `x` is small, a point in the asymptotic range, and factors of `x (x + 1) ... (x + m)`.

    Here `m + 1` is `ASYMPTOTIC_START`. Factor `k` is `(x + k) (x + m - k)`, so all have the derivative `2 x + m`.
    """
    start = ASYMPTOTIC_START[get_float_format()]
    is_small, last = x < start, start - 1
    factors = [x * (x + last) + k * (last - k) if k else x * (x + last) for k in range(start // 2)]
    return is_small, select_value(is_small, x + start, x), factors


def _reduce_pi_multiple(x: Node) -> Node:
    """Return `pi x`, less the nearest multiple of pi."""
    return math.pi * (x - apply_op("rint", x))


def lgamma(x: Node) -> Node:
    """Return `log|gamma(x)|` by Stirling's series (5.11.1), with the reflection formula (5.5.3) for negative `x`."""
    is_small, z, factors = _shift_argument(_reflect_argument(x))
    inverse, log_z = 1 / z, log(z)
    bernoulli = BERNOULLI[: STIRLING_TERM_COUNT[get_float_format()]]
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(bernoulli, 1)]
    correction = multiply_add(inverse, evaluate_polynomial(inverse * inverse, terms), math.log(2 * math.pi) / 2 - 0.5)
    value = multiply_add(z - 0.5, log_z - 1, correction)
    value = compute_if(is_small, lambda product: value - log(product), fold_nodes("mul", factors), value)

    def apply_reflection(x: Node) -> Node:
        sine = abs(apply_op("sin", _reduce_pi_multiple(x)))
        return select_value(x > -math.inf, -log(sine / math.pi) - value, math.inf)

    return compute_if(x < 0, apply_reflection, x, value)


def polygamma(x: Node, order: int) -> Node:
    """Sum the series 5.11.2 and 5.15.8, with the reflection formula 5.15.6 for negative `x`. Order 0 is digamma."""
    positive = _reflect_argument(x)
    is_small, z, factors = _shift_argument(positive)
    inverse, scale = 1 / z, math.factorial(order)
    start, bernoulli = ASYMPTOTIC_START[get_float_format()], BERNOULLI[: POLYGAMMA_TERM_COUNT[get_float_format()]]
    terms = [b * math.factorial(2 * k + order - 1) / math.factorial(2 * k) for k, b in enumerate(bernoulli, 1)]
    series = inverse * multiply_add(inverse, evaluate_polynomial(inverse * inverse, terms), scale / 2)
    series = (series + math.factorial(order - 1)) * fold_nodes("mul", [inverse] * order) if order else series - log(z)
    factor_derivative = 2 * positive + (start - 1)
    if order == 0:
        steps = factor_derivative * _sum_reciprocals(factors)
    elif order == 1:
        steps = factor_derivative * factor_derivative * _sum_reciprocals(
            [factor * factor for factor in factors]
        ) - 2 * _sum_reciprocals(factors)
    else:
        steps = scale * fold_nodes("add", (fold_nodes("mul", [1 / (positive + k)] * (order + 1)) for k in range(start)))
    value = (series + select_value(is_small, steps, 0)) * (-1) ** (order + 1)

    def apply_reflection(x: Node) -> Node:
        derivative = Polynomial([0, math.pi])  # of pi cot(pi x), as a polynomial in the cotangent
        for _ in range(order):
            derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
        angle = _reduce_pi_multiple(x)
        reflected = value * (-1) ** order - evaluate_polynomial(
            apply_op("cos", angle) / apply_op("sin", angle), list(derivative.coef)
        )
        return select_value(angle.equals(0), math.inf if order % 2 else math.nan, reflected)

    return compute_if(x < 0, apply_reflection, x, value)


@functools.cache
def _fit_chebyshev_coefficients(function: Callable[[np.ndarray], np.ndarray], term_count: int) -> list[float]:
    """Return Chebyshev coefficients of `function` on the positive reals, under the map of `HALF_LINE_MIDPOINT`."""
    angles = np.pi * (np.arange(CHEBYSHEV_NODE_COUNT) + 0.5) / CHEBYSHEV_NODE_COUNT
    values = function(HALF_LINE_MIDPOINT / np.tan(angles / 2) ** 2)
    mean = values.mean()
    return [mean, *(2 * np.mean((values - mean) * np.cos(k * angles)) for k in range(1, term_count))]


def _scale_erfc(x: np.ndarray) -> np.ndarray:
    return (1 + 2 * x) * special.erfcx(x)


def erfc(x: Node) -> Node:
    """Evaluate the expansion of Shepherd and Laframboise (1981), Mathematics of Computation 36, 249-253."""
    magnitude = apply_op("min", abs(x), MAX_ERFC_ARGUMENT)
    series = list(map(float, cheb2poly(_fit_chebyshev_coefficients(_scale_erfc, ERFC_TERM_COUNT[get_float_format()]))))
    t = (magnitude - HALF_LINE_MIDPOINT) / (magnitude + HALF_LINE_MIDPOINT)
    scaled = evaluate_polynomial(t, series) / (1 + 2 * magnitude)
    square = magnitude * magnitude
    tail = multiply_add(-multiply_add(magnitude, magnitude, -square), scaled, scaled) * exp(-abs(square))
    return select_value(x < 0, 2 - tail, tail)


@functools.cache
def _get_erf_series(float_format: FloatFormat) -> list[float]:
    """Return the coefficients of erf(x) / x, in x**2 (7.6.1)."""
    series = economize_series(
        lambda k: Fraction((-1) ** k, math.factorial(k) * (2 * k + 1)), ERF_SERIES_RANGE, float_format
    )
    return [2 / math.sqrt(math.pi) * term for term in series]


def erf(x: Node) -> Node:
    return select_value(
        abs(x) < 1,
        x * evaluate_polynomial(x * x, _get_erf_series(get_float_format())),
        copy_sign(1 - erfc(x * select_value(x < 0, -1, 1)), x),
    )


def _scale_i0e(x: np.ndarray) -> np.ndarray:
    return special.i0e(x) * np.sqrt(1 + 4 * x)


def _scale_i1e(x: np.ndarray) -> np.ndarray:
    return special.i1e(x) * np.sqrt(1 + 4 * x) * (1 + x) / x


def _compute_bessel(x: Node, scaled_function: Callable[[np.ndarray], np.ndarray]) -> Node:
    """Return `scaled_function(|x|) / sqrt(1 + 4 |x|)`, by Clenshaw's recurrence on its Chebyshev series."""
    constant_term, *coefficients = _fit_chebyshev_coefficients(scaled_function, BESSEL_TERM_COUNT[get_float_format()])
    t = 1 - 2 * HALF_LINE_MIDPOINT / (abs(x) + HALF_LINE_MIDPOINT)
    previous = current = 0 * t
    for coefficient in reversed(coefficients):
        previous, current = current, multiply_add(2 * t, current, coefficient - previous)
    return multiply_add(t, current, constant_term - previous) / (2 * apply_op("sqrt", 0.25 + abs(x)))


EXPANSIONS: dict[str, Callable[..., Node]] = {
    **{function.__name__: function for function in (lgamma, polygamma, erf, erfc)},
    "i0e": lambda x: _compute_bessel(x, _scale_i0e),
    "i1e": lambda x: (
        _compute_bessel(x, _scale_i1e) * select_value(abs(x) > SIGN_RATIO_THRESHOLD, copy_sign(1, x), x / (1 + abs(x)))
    ),
}
