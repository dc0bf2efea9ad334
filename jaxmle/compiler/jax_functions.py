"""The operations of the scalar IR on JAX arrays, with the meaning that `NUMPY_FUNCTIONS` gives them."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

from jaxmle.compiler.graph import NUMPY_FUNCTIONS

#: Those that call only methods of their arguments need no counterpart, and NumPy's universal functions have one.
JAX_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **NUMPY_FUNCTIONS,
    **{
        op: getattr(jnp, function.__name__, None) or getattr(special, function.__name__)
        for op, function in NUMPY_FUNCTIONS.items()
        if isinstance(function, np.ufunc)
    },
    "select": jnp.where,
    "lgamma": special.gammaln,
    "quotient": lambda a, b: lax.div(*jnp.broadcast_arrays(a, b)),
    "polygamma": lambda x, order: special.polygamma(order, x),
    "convert": lambda x, kind: x.astype(np.dtype(f"{kind}8")),  # XLA saturates, and converts NaN to 0
}
