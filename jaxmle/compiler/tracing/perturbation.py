"""Inject simulated rounding errors into a program, so that its derivative in their size estimates its own error.

This is stochastic arithmetic (Vignes, Mathematics and Computers in Simulation 35, 1993), taken to first order. Unlike
a finite perturbation it changes no branch, and unlike a running error bound it lets correlated errors cancel, so it
does not grow exponentially in a stable recurrence such as a learning rule.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.compiler.jax_compat import JaxprEqn, Program
from jaxmle.compiler.tracing.interpreter import Interpreter, get_arrays
from jaxmle.compiler.tracing.jaxprs import NO_DEPENDENCIES, TrackedArray

#: These move or select values, and so round nothing. Every other primitive is taken to round its result once.
EXACT_PRIMITIVES = frozenset(
    "abs broadcast_in_dim ceil clamp concatenate cond copy cummax cummin dynamic_slice dynamic_update_slice floor "  # noqa: SIM905
    "gather max min neg pad reduce_max reduce_min reshape rev round scatter select_n sign slice sort split squeeze "
    "stack stop_gradient tile transpose unstack".split()
)
#: An odd 64-bit multiplier for hashing: 2**64 over the golden ratio, as a signed integer.
HASH_MULTIPLIER = np.int64(0x9E3779B97F4A7C15 - 2**64)
#: The same for 32 bits. In AVX2, a product of 32-bit integers is one instruction, and one of 64-bit integers is eight.
ROUND_MULTIPLIER = 0x9E3779B1
#: Rounds of folding and multiplying. With fewer, the draws for values a few floats apart are correlated.
HASH_ROUND_COUNT = 3
#: The bits of the float 2**52, whose last bits count units.
UNIT_FLOAT_BITS = np.float64(2**52).view(np.int64)

_PARAMETER = frozenset({"parameter"})


def evaluate_with_rounding_errors(
    program: Program, params: Sequence[Array], data: Sequence[Array], size: Array, seed: Array
) -> list[Any]:
    """Return the outputs of `program` for `params` and `data`, with a random error in each rounded result.

    An error is uniform, and at most `size` times the result's machine epsilon. The integer `seed` selects the draw.
    Results that depend on no parameter get none, as a search cannot exploit their error.
    """
    args = [TrackedArray(array, _PARAMETER) for array in params] + [
        TrackedArray(array, NO_DEPENDENCIES) for array in data
    ]
    return get_arrays(_PerturbationPass(size, seed).run_program(program, args))


class _PerturbationPass(Interpreter):
    def __init__(self, size: Array, seed: Array) -> None:
        self._size, self._seed, self._equation_numbers = size, seed, itertools.count(1)

    def run_equation(self, eqn: JaxprEqn, inputs: list[TrackedArray]) -> list[TrackedArray]:
        outputs = super().run_equation(eqn, inputs)
        is_widening = eqn.primitive.name == "convert_element_type" and eqn.params["new_dtype"] == np.float64
        if eqn.primitive.name in EXACT_PRIMITIVES or is_widening:
            return outputs
        return [
            output._replace(array=_perturb(output.array, self._size, self._seed, next(self._equation_numbers)))
            if output.dependencies and jnp.issubdtype(output.array.dtype, jnp.floating)
            else output
            for output in outputs
        ]


@jax.jit
def _perturb(value: Array, size: Array, seed: Array, equation_number: Array) -> Array:
    """As with real rounding, the error is a function of the value, so it is independent between rows that differ."""
    constant = lax.stop_gradient(value).astype(jnp.float64)
    salt = (equation_number * HASH_MULTIPLIER + seed) * HASH_MULTIPLIER
    hashed = _fold_halves(lax.bitcast_convert_type(constant, jnp.int64) + salt)
    for _ in range(HASH_ROUND_COUNT):
        hashed = _fold_halves(hashed * ROUND_MULTIPLIER)
    draw = lax.bitcast_convert_type(hashed | UNIT_FLOAT_BITS, jnp.float64) - (2.0**52 + 2.0**31)  # within 2**31 of 0
    error = constant * (draw * (2.0**-31 * float(jnp.finfo(value.dtype).eps)))
    return value + (size * jnp.where(jnp.isfinite(error), error, 0)).astype(value.dtype)


def _fold_halves(bits: Array) -> Array:
    """Return the exclusive or of the upper and the lower 32 bits of an int64."""
    return (bits ^ lax.shift_right_logical(bits, np.int64(32))) & 2**32 - 1
