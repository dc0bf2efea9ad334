"""The devices that jobs run on, and arrays in their memory."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.compiler.tracing.settings import use_standard_settings

#: Fewer seconds of one core's work than this stay on the CPU, as they would not repay an accelerator's compilation.
MIN_ACCELERATOR_SECONDS = 10
#: Arrays on a device are padded to at least this many rows. Fewer would save no time, and each length compiles.
MIN_PADDED_LENGTH = 2**14


def select_devices(seconds: float = 0) -> list[Any]:
    """Return the JAX devices for about `seconds` of one core's work.

    If `jax.default_device` is set, only that device is used, even if it is an accelerator and the work is small.
    """
    if (default_device := jax.default_device.value) is not None:
        return jax.local_devices(backend=default_device)[:1] if isinstance(default_device, str) else [default_device]
    stays_on_cpu = seconds <= MIN_ACCELERATOR_SECONDS and "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    return jax.local_devices(backend="cpu" if stays_on_cpu else None)


def compute_padded_length(length: int, min_length: int = MIN_PADDED_LENGTH) -> int:
    """Return the power of two to which `length` rows are padded on a device, so that few shapes compile."""
    return 1 << (max(length, min_length) - 1).bit_length()


def upload_rows[Tree](tree: Tree, device: Any, length: int) -> Tree:
    """Return the arrays of `tree` on `device`, each with copies of its last row up to `length` rows.

    An array that is broadcast along its first axis is sent as one row.
    """

    def upload_array(array: np.ndarray) -> jax.Array:
        if not array.strides[0]:
            return jnp.broadcast_to(jax.device_put(array[:1], device), (length, *array.shape[1:]))
        return jax.device_put(array if len(array) == length else array.take(np.arange(length), 0, mode="clip"), device)

    with use_standard_settings():
        return jax.tree.map(upload_array, tree)


def jit_on_device[**Args, Result](*static_names: str) -> Callable[[Callable[Args, Result]], Callable[Args, Result]]:
    """Decorate a function of NumPy or JAX arrays, so that it is compiled if any argument holds a JAX array."""

    def decorate(function: Callable[Args, Result]) -> Callable[Args, Result]:
        compiled = jax.jit(function, static_argnames=static_names)

        @functools.wraps(function)
        def call_function(*args: Args.args, **kwargs: Args.kwargs) -> Result:
            if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((args, kwargs))):
                return function(*args, **kwargs)
            with use_standard_settings():
                return compiled(*args, **kwargs)

        return call_function

    return decorate
