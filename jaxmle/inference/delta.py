"""The covariance matrix of the estimates, and the delta method for functions of them."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxmle.compiler.tracing.constants import trace_with_copied_constants
from jaxmle.compiler.tracing.jaxprs import evaluate_program
from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.errors import DataError, ModelError
from jaxmle.inference.deferred_errors import require_errors
from jaxmle.inference.fit_access import compute_critical_value, get_estimates, make_long_frame
from jaxmle.inference.whitening import compute_element_jacobian, compute_whitened_variances
from jaxmle.results import Fit
from jaxmle.specification import Layout
from jaxmle.specification.layout import make_element_labels
from jaxmle.specification.pytree import build_trees

#: Relative to a variance. If its rounding error may be larger, it is computed again from the likelihood.
MAX_VARIANCE_ERROR = 1e-4
#: Relative to the sum of its terms' magnitudes. A smaller derivative is zero, as that of the sum of a `Simplex` is.
MIN_RELATIVE_DERIVATIVE = 1e-13
#: The entries of covariance matrices and Jacobians that `derive` processes at once: 8 MB.
MATRIX_CHUNK_SIZE = 2**20
#: The most rows of a joint covariance matrix: 800 MB.
MAX_JOINT_SIZE = 10_000


def covariance(fit: Fit, *, joint: bool = False) -> pd.DataFrame:
    """Return the covariance matrix of the estimates: the inverse observed information, on the parameters' own scale.

    With `by`, the groups' matrices are stacked, and `.loc[key]` selects one. A parameter that has no standard error has
    NaN in its row and column, and a fixed one is omitted. For a model with more than 500 parameters it is computed
    when it is first requested, and with more than 3,000 that is a `ModelError`.

    Args:
        fit: The result of `fit`.
        joint: Whether to return one square matrix for all groups, with the keys in its columns too. Its blocks between
            groups are zero unless the fit has shared parameters.
    """
    fit = require_errors(fit)
    layout, has_se = fit.model.layout, np.isfinite(fit.arrays.standard_errors)
    matrices = np.where(has_se[:, :, None] & has_se[:, None], fit.arrays.inverse_information, np.nan)
    if not layout.is_free_element.all():
        matrices = matrices[:, layout.is_free_element][:, :, layout.is_free_element]
    row_keys = make_long_frame(fit.index, "param", layout.free_labels, {})
    index = row_keys.set_index(list(row_keys)).index
    if joint:
        return pd.DataFrame(_join_covariances(fit, matrices), index, index, copy=False)
    return pd.DataFrame(matrices.reshape(len(index), len(layout.free_labels)), index, layout.free_labels, copy=False)


def _join_covariances(fit: Fit, matrices: np.ndarray) -> np.ndarray:
    """Return the covariance of all groups' free elements, whose diagonal blocks are `matrices`."""
    (group_count, element_count, _), report = matrices.shape, fit.arrays.shared
    if (size := group_count * element_count) > MAX_JOINT_SIZE:
        raise ModelError(f"joint=True would give a matrix of {size:,} rows, and the limit is {MAX_JOINT_SIZE:,}.")
    loadings = (
        np.zeros((group_count, element_count, 1))
        if report is None
        else report.loadings[:, fit.model.layout.is_free_element]
    )
    loadings = np.where(np.isnan(np.diagonal(matrices, axis1=1, axis2=2))[:, :, None], np.nan, loadings)
    joint = np.tensordot(loadings, loadings, (2, 2))
    joint[np.arange(group_count), :, np.arange(group_count)] = matrices
    return joint.reshape(size, size)


def derive(fit: Fit, fn: Callable[[Any], Any], level: float = 0.95) -> pd.DataFrame:
    """Estimate a function of the parameters, with its standard error and Wald interval by the delta method.

    Args:
        fit: The result of `fit`.
        fn: A pure JAX function of the parameter dict `p`. It returns a scalar, an array, or a dict of these.
        level: The confidence level.

    Returns:
        A frame with the group keys, `quantity`, `estimate`, `se`, `lower` and `upper`. `se` is NaN if the quantity
        depends on a parameter that has no standard error. It is also NaN, with a warning, if the estimates are so
        highly correlated that it needs the model and the data, and the fit was loaded without them.
    """
    critical_value, fit = compute_critical_value(level), require_errors(fit)
    layout, arrays = fit.model.layout, fit.arrays
    quantity_labels, differentiate = _trace_quantities(fn, layout)
    group_count, element_count = arrays.standard_errors.shape
    values, variances = np.empty((2, group_count, len(quantity_labels)))
    is_inaccurate, inaccurate_jacobians = np.empty(values.shape, bool), []
    chunk_count = math.ceil(group_count * element_count * (element_count + len(quantity_labels)) / MATRIX_CHUNK_SIZE)
    chunk_size = math.ceil(group_count / chunk_count)
    for start in range(0, group_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        points = layout.stack_elements({name: estimates[chunk] for name, estimates in arrays.params.items()})
        values[chunk], jacobian = differentiate(points, chunk_size)
        lacks_se = np.isnan(arrays.standard_errors[chunk]) & (arrays.lower[chunk] != arrays.upper[chunk])
        has_se = ~((jacobian != 0) & lacks_se[:, None]).any(2) & np.isfinite(values[chunk])
        jacobian = np.where(has_se[:, :, None], jacobian, np.nan)
        variances[chunk], is_inaccurate[chunk] = _compute_variances(arrays.inverse_information[chunk], jacobian)
        inaccurate_jacobians.append(jacobian[is_inaccurate[chunk].any(1)])
    if is_inaccurate.any():
        _recompute_variances(fit, variances, is_inaccurate, np.concatenate(inaccurate_jacobians))
    se = np.sqrt(variances, out=variances)
    margin = critical_value * se
    columns = {"estimate": values, "se": se, "lower": values - margin, "upper": values + margin}
    return make_long_frame(fit.index, "quantity", quantity_labels, columns)


def _compute_variances(matrices: np.ndarray, jacobian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the delta method's variances, and which of them may be mostly rounding error.

    `matrices` are the groups' covariances, and `jacobian` has shape (groups, quantities, elements).
    """
    with np.errstate(invalid="ignore"):
        variances = np.sum(jacobian @ matrices * jacobian, axis=2)
        errors = np.finfo(float).eps * np.sum(np.abs(jacobian) @ np.abs(matrices) * np.abs(jacobian), axis=2)
    return variances, errors > MAX_VARIANCE_ERROR * variances


def _recompute_variances(fit: Fit, variances: np.ndarray, is_inaccurate: np.ndarray, jacobian: np.ndarray) -> None:
    """Overwrite the `variances` that are inaccurate. `jacobian` has a matrix for each group that has any."""
    group_ids = np.flatnonzero(is_inaccurate.any(1))
    variances[is_inaccurate] = 0
    is_inaccurate[group_ids] &= ~_find_constant_quantities(fit, group_ids, jacobian)
    if not (is_pending := is_inaccurate[group_ids].any(1)).any():
        return

    group_ids, recomputed, remedy = group_ids[is_pending], np.full(variances.shape, np.nan), ""
    try:
        recomputed[group_ids] = compute_whitened_variances(fit, group_ids, jacobian[is_pending])
    except (DataError, ModelError) as error:
        remedy = f" Computing it from the likelihood failed: {error}"
    if lost_count := np.isnan(recomputed[is_inaccurate]).sum():
        warnings.warn(
            f"`se` is NaN in {lost_count:,} of {variances.size:,} rows: the estimates are so highly correlated that "
            f"the variance is lost to rounding error in their covariance matrix. Center the predictors.{remedy}",
            stacklevel=3,
        )
    variances[is_inaccurate] = recomputed[is_inaccurate]


def _find_constant_quantities(fit: Fit, group_ids: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
    """Return which quantities do not change along any coordinate. `jacobian` has a matrix for each of `group_ids`."""
    layout = fit.model.layout
    element_jacobian = compute_element_jacobian(layout, layout.compute_coordinates(get_estimates(fit)[group_ids]))
    magnitudes = np.abs(jacobian) @ np.abs(element_jacobian)
    return (np.abs(jacobian @ element_jacobian) <= MIN_RELATIVE_DERIVATIVE * magnitudes).all(2)


def _trace_quantities(
    fn: Callable[[Any], Any], layout: Layout
) -> tuple[list[str], Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]]:
    """Trace the `fn` of `derive`.

    Returns:
        A label for each scalar quantity, and a function of points with shape (groups, elements) and of the number of
        groups to pad them to, so that it compiles once. It returns the values with shape (groups, quantities), and
        the Jacobians with shape (groups, quantities, elements).
    """
    quantity_labels: list[str] = []  # known only after tracing

    def compute_quantities(elements: jax.Array) -> jax.Array:
        params = {
            name: elements[part].reshape(layout.params[name].dims) for name, part in layout.element_slices.items()
        }
        all_params = {name: jnp.asarray((layout.fixed_values | params)[name]) for name in layout.params}
        result = fn(build_trees(layout.params, all_params))
        named_results = result if isinstance(result, Mapping) else {"derived": result}
        arrays = {str(name): jnp.asarray(value, float) for name, value in named_results.items()}
        quantity_labels[:] = [
            label for name, array in arrays.items() for label in make_element_labels(name, array.shape)
        ]
        return jnp.concatenate([array.ravel() for array in arrays.values()])

    def compute_value_and_jacobian(elements: jax.Array) -> tuple[jax.Array, jax.Array]:
        try:
            return compute_quantities(elements), jax.jacrev(compute_quantities)(elements)
        except ValueError:  # a while loop has only forward mode
            return compute_quantities(elements), jax.jacfwd(compute_quantities)(elements)

    with use_standard_settings():
        try:
            spec = jax.ShapeDtypeStruct((len(layout.element_labels),), float)
            program = trace_with_copied_constants(compute_value_and_jacobian, spec)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise ModelError(f"JAX cannot differentiate `fn`. It raised {type(error).__name__}: {reason}") from error
    evaluate_points = jax.jit(jax.vmap(lambda elements: evaluate_program(program, elements)))

    def differentiate(points: np.ndarray, padded_count: int) -> tuple[np.ndarray, np.ndarray]:
        with use_standard_settings():
            values, jacobian = evaluate_points(np.pad(points, ((0, padded_count - len(points)), (0, 0)), "edge"))
        return np.asarray(values)[: len(points)], np.asarray(jacobian)[: len(points)]

    return quantity_labels, differentiate
