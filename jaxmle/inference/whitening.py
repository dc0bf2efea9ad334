"""Variances of linear combinations of the estimates, where the covariance matrix is too ill-conditioned to give them.

The intercept and the slope of a line over Unix timestamps have a correlation within 1e-15 of -1, so the variance of a
prediction is lost to cancellation in `J @ covariance @ J.T`. The matrix still gives a basis in which the Hessian is
well-conditioned, and the likelihood is differentiated again in that basis.
"""

import warnings

import numpy as np

from jaxmle.data.groups import PACKAGE_DIRECTORY
from jaxmle.errors import DataError, ModelError
from jaxmle.estimation.conditioning import ORIGIN
from jaxmle.inference.fit_access import CHECK_HESSIANS_PER_GROUP, get_estimates, make_engine, rebuild_problem
from jaxmle.problem import Problem
from jaxmle.results import Fit
from jaxmle.runtime.objective import PopulationArgs
from jaxmle.specification import Layout
from jaxmle.specification.link import Link

#: A smaller eigenvalue of the correlation matrix may be rounding error, and counts as this.
MIN_CORRELATION_EIGENVALUE = 1e-14
#: With a smaller one, rounding error may change a variance by more than 1e-4 of its value.
MIN_ACCURATE_EIGENVALUE = 1e-12
#: The whitened Hessian has eigenvalues of about one or more. One below this is a direction that the covariance omits.
MIN_WHITENED_EIGENVALUE = 1e-4
#: Relative. The new Hessian is rejected unless it reproduces the standard errors of the fit within this.
STANDARD_ERROR_TOLERANCE = 0.02


def compute_whitened_variances(fit: Fit, group_ids: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
    """Return the variances of linear combinations of the elements, with shape (groups, quantities).

    Args:
        fit: The fit.
        group_ids: Groups that did not fail, in ascending order.
        jacobian: The coefficients, with shape (groups, quantities, elements).

    Returns:
        The variances, which are NaN for a group whose whitened Hessian is inconsistent with its standard errors.

    Raises:
        DataError: If the fit's table is unavailable or has changed.
        ModelError: If the fit's model is unavailable.
    """
    x = fit.model.layout.compute_coordinates(get_estimates(fit)[group_ids])
    return np.sum((jacobian @ fit.model.layout.apply_jacobian(x, _recompute_factor(fit, group_ids))) ** 2, axis=2)


def compute_covariance_factor(fit: Fit, group_ids: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return a matrix `root` for each of `group_ids`, such that `root @ root.mT` is the covariance of its coordinates.

    `x` are their estimates, with shape (groups, coordinates). An ill-conditioned matrix is computed again from the
    likelihood. If that fails, it is NaN, with a warning.
    """
    layout, covariance = fit.model.layout, fit.arrays.inverse_information[group_ids]
    factor = _compute_whitening_basis(layout, x, covariance)
    se = fit.arrays.standard_errors[group_ids].copy()
    for name in layout.structures:  # their elements are dependent by construction
        se[:, layout.element_slices[name]] = np.nan
    correlations = (
        np.nan_to_num(covariance / se[:, :, None] / se[:, None]) + np.eye(se.shape[1]) * np.isnan(se)[:, None]
    )
    if (rows := np.flatnonzero(np.linalg.eigvalsh(correlations)[:, 0] < MIN_ACCURATE_EIGENVALUE)).size:
        rows, factor[rows], remedy = rows[np.argsort(group_ids[rows])], np.nan, ""
        try:
            factor[rows] = _recompute_factor(fit, group_ids[rows])
        except (DataError, ModelError) as error:
            remedy = f" Computing it from the likelihood failed: {error}"
        if np.isnan(factor[rows]).any():
            warnings.warn(
                "Some intervals are NaN: the estimates are so highly correlated that the variance is lost to rounding "
                f"error in their covariance matrix. Center the predictors.{remedy}",
                skip_file_prefixes=(PACKAGE_DIRECTORY,),
            )
    return factor


def _recompute_factor(fit: Fit, group_ids: np.ndarray) -> np.ndarray:
    """Return `compute_covariance_factor` from the likelihood, with NaN where it contradicts the standard errors."""
    problem, coordinate_count = rebuild_problem(fit, group_ids=group_ids), fit.model.layout.coordinate_count
    factors = np.full((len(group_ids), coordinate_count, coordinate_count), np.nan)
    estimates = get_estimates(fit)
    for chunk in problem.split_valid_groups(CHECK_HESSIANS_PER_GROUP):
        x, indices = problem.layout.compute_coordinates(estimates[chunk]), np.searchsorted(group_ids, chunk)
        basis = _compute_whitening_basis(problem.layout, x, fit.arrays.inverse_information[chunk])
        factor, se = basis @ _factor_whitened_covariance(problem, chunk, x, basis), fit.arrays.standard_errors[chunk]
        new_se = np.linalg.norm(problem.layout.apply_jacobian(x, factor), axis=2)
        is_close = np.isclose(new_se, se, rtol=STANDARD_ERROR_TOLERANCE, atol=0)
        is_consistent = (is_close | np.isnan(se)).all(1)
        factors[indices[is_consistent]] = factor[is_consistent]
    return factors


def compute_element_jacobian(layout: Layout, x: np.ndarray) -> np.ndarray:
    """Return the derivatives of the elements at the coordinates `x`, with shape (points, elements, coordinates)."""
    return layout.apply_jacobian(x, np.broadcast_to(np.eye(x.shape[1]), (*x.shape, x.shape[1])))


def _compute_whitening_basis(layout: Layout, x: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return, for each point of `x`, a matrix whose columns are the principal axes of its elements' `covariance`.

    The axes are in coordinates. Each is one standard error long, or longer if that is below the rounding error.
    """
    element_jacobian = compute_element_jacobian(layout, x)
    inverse = np.zeros(element_jacobian.mT.shape)
    for name, coordinate_slice in layout.coordinate_slices.items():  # so that rounding error cannot mix their scales
        block = element_jacobian[:, layout.element_slices[name], coordinate_slice]
        inverse[:, coordinate_slice, layout.element_slices[name]] = (
            np.linalg.pinv(block) if name in layout.structures else block
        )
    covariance = np.nan_to_num(inverse @ covariance @ inverse.mT, posinf=0, neginf=0)
    scale = np.sqrt(np.maximum(np.diagonal(covariance, axis1=1, axis2=2), 0))[:, :, None]
    divisor = np.where(scale > 0, scale, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / divisor / divisor.mT)
    return scale * eigenvectors * np.sqrt(np.maximum(eigenvalues, MIN_CORRELATION_EIGENVALUE))[:, None]


def _factor_whitened_covariance(
    problem: Problem, group_ids: np.ndarray, x: np.ndarray, basis: np.ndarray
) -> np.ndarray:
    """Return a matrix `root` for each group, such that `root @ root.mT` is the Hessian's pseudo-inverse in `basis`.

    It is zero for a Hessian that is not finite.
    """
    instance_ids, origin, never = np.arange(len(x)), np.full(x.shape, ORIGIN), np.zeros(x.shape, bool)
    link = Link(problem.lower[group_ids], problem.upper[group_ids], never)
    with make_engine(problem, group_ids) as engine:
        whitened = engine.derive_engine(
            instance_ids, origin - np.inf, origin + np.inf, population=PopulationArgs(link, x, basis, origin, never)
        )
        hessian = whitened.run_newton(instance_ids, origin, 0).hessian
    eigenvalues, eigenvectors = np.linalg.eigh(np.where(np.isfinite(hessian).all((1, 2), keepdims=True), hessian, 0))
    return eigenvectors / np.sqrt(np.where(eigenvalues > MIN_WHITENED_EIGENVALUE, eigenvalues, np.inf))[:, None]
