"""The `solve` function."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmle.backends import Backend, require_backend
from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.errors import ModelError, require_count
from jaxmle.estimation.implicit_solve import find_maximum
from jaxmle.estimation.solve_inputs import bind_traced_data, compute_traced_bounds, make_traced_starts
from jaxmle.estimation.traced_objective import trace_objective
from jaxmle.problem.tracing import TracedData
from jaxmle.specification import Model
from jaxmle.specification.layout import MAX_DENSE_COORDINATES
from jaxmle.specification.pytree import build_trees

#: Replaces a coordinate that is not finite in a failed solution, once clipped to its bounds. It is valid both as a
#: probability and as a scale.
FAILED_FILL_VALUE = 0.5


class Solution(NamedTuple):
    """The result of `solve`, as JAX arrays in the caller's precision.

    Attributes:
        params: Each parameter's estimate.
        loglik: The log-likelihood at the estimate, without any prior.
        converged: Whether the estimate is an isolated maximum. If not, the other fields are finite and have a gradient
            of zero, but are not meaningful.
    """

    params: dict[str, Array]
    loglik: Array
    converged: Array


def solve(
    model: Model,
    data: Any,
    starts: int | Mapping[str, ArrayLike] = 16,
    *,
    max_steps: int = 300,
    backend: Backend = "auto",
) -> Solution:
    """Compute one group's estimate, as a pure function that works under `jit`, `vmap` and `grad`.

    Derivatives follow from the implicit function theorem, applied to the parameters whose bounds are not active. They
    are taken with respect to the data, and to any values that the likelihood or the prior closes over. Call it under
    `jit`, or each call compiles.

    Args:
        model: The log-likelihood and its parameters.
        data: A dict of one group's columns. They keep their dtypes, and their values are not validated.
        starts: The number of random starts, or a dict of each parameter's starts. An omitted parameter is drawn at
            random.
        max_steps: The maximum number of steps in one local optimization.
        backend: As in `fit`. Here the native back end runs on a CPU only, and computes in float64.
    """
    max_steps = require_count(max_steps, "max_steps")
    with use_standard_settings(jax.enable_x64.value):
        return _compute_solution(*bind_traced_data(model, data), starts, max_steps, require_backend(backend))


def _compute_solution(model: Model, data: TracedData, starts: Any, max_steps: int, backend: Backend) -> Solution:
    if model.layout.is_large:
        raise ModelError(
            f"`solve` uses dense Hessians, so it takes at most {MAX_DENSE_COORDINATES} parameters, not "
            f"{model.layout.coordinate_count:,}. Use `fit`."
        )
    (objective, consts), layout = trace_objective(model, data, backend), model.layout
    lower, upper = compute_traced_bounds(layout, data)
    maximum = find_maximum(objective, max_steps, consts, lower, upper, make_traced_starts(model, starts, data))

    is_at_lower, is_at_upper = maximum.is_converged & maximum.is_at_lower, maximum.is_converged & maximum.is_at_upper
    x = jnp.where(is_at_lower, lower, jnp.where(is_at_upper, upper, maximum.x))
    x = _replace_nonfinite(x, jnp.clip(FAILED_FILL_VALUE, *layout.limits))
    params = layout.unpack_params(x) | {name: jnp.asarray(value) for name, value in layout.fixed_values.items()}
    params = {name: _replace_nonfinite(params[name], 0) for name in model.params}
    return Solution(build_trees(model.params, params), _replace_nonfinite(maximum.loglik, 0), maximum.is_converged)


def _replace_nonfinite(values: Array, fill_value: ArrayLike) -> Array:
    return jnp.where(jnp.isfinite(values), values, fill_value)
