"""The native back end's elementary and special functions, in units in the last place (ULPs), against mpmath."""

import mpmath as mp
import numpy as np
import pytest
from jax import lax
from native_helpers import evaluate_natively, evaluate_with_jax
from scipy import special

RNG = np.random.default_rng(0)
SAMPLE_SIZE = 300
SPECIAL_VALUES = np.array(
    [0.0, -0.0, 1, -1, 2, -2, 5e-324, 1e-310, 2.3e-308, 1.7e308, -1.7e308, np.inf, -np.inf, np.nan]
)


def draw_uniform(low, high):
    return RNG.uniform(low, high, SAMPLE_SIZE)


def draw_magnitudes(low, high, signs=(1, -1)):
    return 10 ** draw_uniform(low, high) * RNG.choice(signs, SAMPLE_SIZE)


NEAR_ZERO, FULL_RANGE, POSITIVE = draw_magnitudes(-320, 0), draw_magnitudes(-320, 308), draw_magnitudes(-323, 308, [1])
UNIT_RANGE, MODERATE, ANGLES = (
    draw_uniform(-1, 1),
    draw_uniform(-6, 6),
    np.r_[draw_magnitudes(0, 15), np.pi / 2 * np.arange(99)],
)
GAMMA_ARGUMENTS = draw_magnitudes(-100, 100, [1]), draw_uniform(0, 30), draw_uniform(-30, 0)

#: Each function, its reference, NumPy's or SciPy's version for special values, its arguments and its ULP limit.
FUNCTIONS = {
    "exp": (lax.exp, mp.exp, np.exp, [NEAR_ZERO, MODERATE, draw_uniform(-746, 709.78)], 1),
    "exp of a negative": (
        lambda x: lax.exp(-abs(x)),
        lambda x: mp.exp(-abs(x)),
        lambda x: np.exp(-abs(x)),
        [MODERATE, draw_uniform(0, 746)],
        1,
    ),
    "expm1": (lax.expm1, mp.expm1, np.expm1, [NEAR_ZERO, UNIT_RANGE, draw_uniform(-60, 709.78)], 2),
    "log": (lax.log, mp.log, np.log, [POSITIVE, 1 + UNIT_RANGE, 1 + draw_magnitudes(-16, -1)], 1.5),
    "log1p": (lax.log1p, mp.log1p, np.log1p, [POSITIVE, UNIT_RANGE, NEAR_ZERO], 2),
    "logistic": (lax.logistic, mp.sigmoid, special.expit, [MODERATE, draw_uniform(-745, 50)], 3),
    "sin": (lax.sin, mp.sin, None, [NEAR_ZERO, MODERATE, ANGLES], 2),
    "cos": (lax.cos, mp.cos, None, [NEAR_ZERO, MODERATE, ANGLES], 2),
    "tan": (lax.tan, mp.tan, None, [NEAR_ZERO, MODERATE, ANGLES], 4),
    "asin": (lax.asin, mp.asin, np.asin, [NEAR_ZERO, UNIT_RANGE], 4),
    "acos": (lax.acos, mp.acos, np.acos, [NEAR_ZERO, UNIT_RANGE], 4),
    "atan": (lax.atan, mp.atan, np.atan, [FULL_RANGE, MODERATE], 3),
    "atan2": (
        lambda x: lax.atan2(-0.7, x),
        lambda x: mp.atan2(-0.7, x),
        lambda x: np.atan2(-0.7, x),
        [FULL_RANGE, MODERATE],
        3,
    ),
    "sinh": (lax.sinh, mp.sinh, np.sinh, [NEAR_ZERO, MODERATE, draw_uniform(690, 710.4)], 3),
    "cosh": (lax.cosh, mp.cosh, np.cosh, [NEAR_ZERO, MODERATE, draw_uniform(690, 710.4)], 3),
    "tanh": (lax.tanh, mp.tanh, np.tanh, [FULL_RANGE, UNIT_RANGE, 4 * MODERATE], 3),
    "asinh": (lax.asinh, mp.asinh, np.asinh, [FULL_RANGE, MODERATE], 3),
    "acosh": (lax.acosh, mp.acosh, np.acosh, [1 + POSITIVE, 2 + UNIT_RANGE], 3),
    "atanh": (lax.atanh, mp.atanh, np.atanh, [NEAR_ZERO, UNIT_RANGE], 3),
    "cbrt": (lax.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x)), np.cbrt, [FULL_RANGE, MODERATE], 1),
    "remainder": (lambda x: lax.rem(x, 0.3), lambda x: np.fmod(float(x), 0.3), None, [ANGLES, MODERATE], 0),
    "power": (lambda x: x**0.37, lambda x: x ** mp.mpf(0.37), lambda x: np.power(x, 0.37), [abs(MODERATE)], 4),
    "erf": (lax.erf, mp.erf, special.erf, [NEAR_ZERO, UNIT_RANGE, MODERATE], 3),
    "erfc": (lax.erfc, mp.erfc, special.erfc, [NEAR_ZERO, MODERATE, draw_uniform(0, 27.5)], 12),
    "i0e": (
        lax.bessel_i0e,
        lambda x: mp.besseli(0, x) * mp.exp(-abs(x)),
        special.i0e,
        [MODERATE, draw_magnitudes(-9, 9)],
        40,
    ),
    "i1e": (
        lax.bessel_i1e,
        lambda x: mp.besseli(1, x) * mp.exp(-abs(x)),
        special.i1e,
        [MODERATE, draw_magnitudes(-9, 9)],
        40,
    ),
    "trigamma": (lambda x: lax.polygamma(1.0, x), lambda x: mp.psi(1, x), None, GAMMA_ARGUMENTS, 8),
    "tetragamma": (lambda x: lax.polygamma(2.0, x), lambda x: mp.psi(2, x), None, GAMMA_ARGUMENTS[:2], 8),
    "lgamma": (lax.lgamma, lambda x: mp.loggamma(x).real, None, GAMMA_ARGUMENTS, 4),
    "digamma": (lax.digamma, mp.digamma, None, GAMMA_ARGUMENTS, 6),
}
#: Lower limit on the magnitude that defines one ULP, for functions whose zeros argument reduction does not preserve.
MIN_MAGNITUDES = {"lgamma": 16, "digamma": 2}
#: The arguments that replace float64's in float32, where a function overflows or loses its argument reduction sooner.
SINGLE_MAGNITUDES, SINGLE_ANGLES = draw_magnitudes(-37, 38), np.r_[draw_magnitudes(-37, 5), np.pi / 2 * np.arange(99)]
SINGLE_ARGUMENTS = {
    **{name: [MODERATE, draw_uniform(-104, 88.72), draw_magnitudes(-37, 0)] for name in ("exp", "expm1", "logistic")},
    **{name: [MODERATE, draw_uniform(70, 89.41), draw_magnitudes(-37, 0)] for name in ("sinh", "cosh")},
    **{name: [MODERATE, SINGLE_ANGLES] for name in ("sin", "cos", "tan")},
    **{name: [MODERATE, SINGLE_MAGNITUDES] for name in ("atan", "atan2", "tanh", "asinh", "cbrt")},
    "log1p": [UNIT_RANGE, abs(SINGLE_MAGNITUDES)],
    "acosh": [1 + abs(SINGLE_MAGNITUDES), 2 + UNIT_RANGE],
    "trigamma": [draw_magnitudes(-19, 37, [1]), *GAMMA_ARGUMENTS[1:]],
    "tetragamma": [draw_magnitudes(-12, 18, [1]), GAMMA_ARGUMENTS[1]],
    "lgamma": [draw_magnitudes(-37, 36, [1]), *GAMMA_ARGUMENTS[1:]],
    "log": [1 + UNIT_RANGE, abs(SINGLE_MAGNITUDES), 1 + draw_magnitudes(-7, -1)],
    "exp of a negative": [MODERATE, draw_uniform(0, 104)],
    "erfc": [MODERATE, draw_uniform(0, 11)],
}


def compute_values(function, x, is_single=False):
    return evaluate_natively(lambda x: function(x[0]), x[:, None], order=1, is_single=is_single)[0]


def assert_within_ulp_limit(name, x, actual, dtype, min_ulp=0.0):
    _, reference, _, _, max_ulps = FUNCTIONS[name]
    with mp.workdps(40):
        expected = [reference(mp.mpf(value)) for value in x]
        magnitudes = np.maximum(np.abs(np.array(expected, float)), MIN_MAGNITUDES.get(name, 0))
        ulps = np.where(magnitudes < min_ulp, min_ulp, np.spacing(magnitudes.astype(dtype)).astype(float))
        errors = np.array(
            [abs(mp.mpf(a) - e) / mp.mpf(ulp) for a, e, ulp in zip(actual, expected, ulps, strict=True)], float
        )
    assert errors.max() <= max_ulps, f"{errors.max():.2f} ULPs at {x[errors.argmax()]!r}"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_is_within_its_ulp_limit(name):
    function, _, numpy_function, samples, _ = FUNCTIONS[name]
    x = np.concatenate(samples)
    actual, actual_special_values = np.split(compute_values(function, np.r_[x, SPECIAL_VALUES]), [len(x)])
    assert_within_ulp_limit(name, x, actual, np.float64)
    if numpy_function:
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(actual_special_values, numpy_function(SPECIAL_VALUES), rtol=1e-13, atol=1e-307)


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - {"remainder"}))
def test_single_precision_error_is_within_the_same_ulp_limit(name):
    """A subnormal result may be flushed to zero, so its ULP is the smallest normal number."""
    function, _, numpy_function, samples, _ = FUNCTIONS[name]
    special_values = np.float32([0.0, -0.0, 1, -1, 2, -2, 1.2e-38, 3.4e38, -3.4e38, np.inf, -np.inf, np.nan])
    min_normal = float(np.finfo(np.float32).tiny)
    with np.errstate(all="ignore"):
        x = np.concatenate(SINGLE_ARGUMENTS.get(name, samples)).astype(np.float32).astype(float)
        x = x[np.isfinite(x) & (abs(x) >= min_normal)]
        values = compute_values(function, np.r_[x, special_values], is_single=True)
        assert_within_ulp_limit(name, x, values[: len(x)], np.float32, min_normal)
        if numpy_function:
            expected = numpy_function(special_values.astype(float)).astype(np.float32)
            np.testing.assert_allclose(values[len(x) :], expected, rtol=5e-6, atol=min_normal)


@pytest.mark.parametrize("function", [lax.lgamma, lax.digamma, lax.sin, lax.cos])
def test_poles_and_infinities_match_jax(function):
    x = np.array([-1.0, -7, 1, 2, np.inf, np.nan] + [0.0] * (function is not lax.digamma))
    expected = evaluate_with_jax(lambda x: function(x[0]), x[:, None], order=0)[0]
    np.testing.assert_allclose(compute_values(function, x), expected, atol=1e-14)


def test_sine_is_nan_beyond_the_range_of_argument_reduction():
    assert np.isnan(compute_values(lax.sin, np.array([2.0**51, -1e300]))).all()


def test_power_matches_c_pow_at_special_values():
    values = [0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, np.inf, -np.inf, np.nan]
    points = np.array([(base, exponent) for base in values for exponent in values])
    with np.errstate(all="ignore"):
        expected = np.power(*points.T)
    np.testing.assert_allclose(evaluate_natively(lambda x: x[0] ** x[1], points, order=1)[0], expected, rtol=1e-14)
