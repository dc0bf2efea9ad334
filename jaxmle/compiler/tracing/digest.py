"""A hash of arrays and traced programs that is the same in every process."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np

from jaxmle.compiler.jax_compat import Literal, Program, is_wrapped_function, make_program


def compute_digest(*values: Any) -> str:
    """Return the hexadecimal SHA-256 hash of `values`, which may be arrays, programs, scalars or containers of those.

    A program's hash depends on its operations and constants, and not on any name or source location.
    """
    hasher = hashlib.sha256()
    for token in _serialize_value(values):
        hasher.update(f"{token};".encode() if isinstance(token, str) else token)
    return hasher.hexdigest()


def _serialize_value(value: Any) -> Iterator[Any]:
    """Yield the strings and byte arrays that identify `value`. An opaque function, such as a callback, has none."""
    if isinstance(value, Program) or hasattr(value, "eqns"):
        yield from _serialize_value(
            _canonicalize_program(*(value if isinstance(value, Program) else make_program(value)))
        )
    elif isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        yield from _serialize_value(jax.random.key_data(value))
    elif hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        yield f"{array.dtype}{array.shape}"
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    elif isinstance(value, Mapping):
        yield from _serialize_value(list(value.items()))
    elif isinstance(value, Set):
        yield from _serialize_value(sorted(map(repr, value)))
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}"
        for item in value:
            yield from _serialize_value(item)
    elif not callable(value) and not is_wrapped_function(value):
        yield re.sub("0x[0-9a-f]+", "", repr(value))  # memory addresses differ between processes


def _canonicalize_program(jaxpr: Any, consts: Sequence[Any]) -> list[Any]:
    """Return the constants, inputs, equations and outputs as nested lists, with variables numbered by first use."""
    variable_ids: dict[Any, int] = {}

    def encode_atoms(atoms: Sequence[Any]) -> list[Any]:
        return [
            (
                str(atom.aval),
                atom.val if isinstance(atom, Literal) else variable_ids.setdefault(atom, len(variable_ids)),
            )
            for atom in atoms
        ]

    entries: list[Any] = [list(consts), encode_atoms(jaxpr.constvars), encode_atoms(jaxpr.invars)]
    for eqn in jaxpr.eqns:
        params = sorted((key, value) for key, value in eqn.params.items() if key != "name")
        entries.append((eqn.primitive.name, encode_atoms(eqn.invars), params, encode_atoms(eqn.outvars)))
    return [*entries, encode_atoms(jaxpr.outvars)]
