"""The JAX options under which jaxmle traces and runs its programs, regardless of the user's global configuration."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def use_standard_settings(enable_x64: bool = True) -> Iterator[None]:
    """Set JAX's default promotion rules, enable `jit`, and select float64 unless `enable_x64` is False.

    The checks for NaN and infinity are disabled, because the search evaluates points where the likelihood has those.
    """
    with (
        jax.enable_x64(enable_x64),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield
