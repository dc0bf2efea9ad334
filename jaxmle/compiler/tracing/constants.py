"""Trace in double precision without sharing captured NumPy arrays with the user's single-precision traces.

JAX converts a captured array once, and reuses the result for as long as any trace holds it, regardless of the current
precision. So a trace by jaxmle could get float32 constants, and a later trace by the user could fail on float64 ones.
"""

import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmle.compiler.jax_compat import Literal, Program, get_nested_constants
from jaxmle.compiler.tracing.interpreter import Interpreter
from jaxmle.compiler.tracing.jaxprs import NO_DEPENDENCIES, TrackedArray, iterate_equations, trace_program


def trace_with_copied_constants(function: Callable[..., Any], *specs: Any) -> Program:
    """Return the program of `function` at `specs`, with its own full-precision copy of each captured array."""
    program = _trace_uncached(function, specs)
    if any(array.dtype == np.float32 for array in _find_captured_arrays(program)):
        del program
        jax.clear_caches()
        program = _trace_uncached(function, specs)
    if shared_arrays := [weakref.ref(array) for array in _find_captured_arrays(program)]:
        program = _ConstantCopyPass().retrace_program(program)
        if any(reference() is not None for reference in shared_arrays):
            jax.clear_caches()
    return program


def _trace_uncached(function: Callable[..., Any], specs: tuple[Any, ...]) -> Program:
    return trace_program(lambda *args: function(*args), *specs)  # JAX caches traces by the function's identity


def list_constants(program: Program) -> list[Any]:
    """Return the constants and the values of the literals of `program`, at any depth."""
    constants = list(program.consts)
    for eqn in iterate_equations(program.jaxpr):
        constants += [atom.val for atom in eqn.invars if isinstance(atom, Literal)]
        constants += get_nested_constants(eqn)
    return constants


def _find_captured_arrays(program: Program) -> list[np.ndarray]:
    return list(filter(_is_nonscalar_ndarray, list_constants(program)))


def _is_nonscalar_ndarray(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0


class _ConstantCopyPass(Interpreter):
    def wrap_constant(self, array: Any) -> TrackedArray:
        return TrackedArray(np.array(array) if _is_nonscalar_ndarray(array) else array, NO_DEPENDENCIES)
