"""Standard errors on the user's scale, from the observed information and the delta method."""

from typing import NamedTuple

import numpy as np

from jaxmle.estimation.optimality import MIN_SQUARED_COMPONENT, OptimalityCheck
from jaxmle.optimizers.solvers import RegularPoint
from jaxmle.specification import Layout


class Uncertainty(NamedTuple):
    """Each array has the shape `(point_count, element_count)`, and the matrix has a second axis of elements."""

    inverse_information: np.ndarray  # without the flat directions, and with the parameters on a bound fixed there
    standard_errors: np.ndarray  # NaN for an element that has no valid standard error
    is_at_bound: np.ndarray
    is_unidentified: np.ndarray


def compute_uncertainty(
    layout: Layout, check: OptimalityCheck, is_maximum: np.ndarray, is_nonsmooth: np.ndarray, is_diverging: np.ndarray
) -> Uncertainty:
    """Return the standard errors that the Hessian gives at some points.

    Args:
        layout: The parameters.
        check: The points.
        is_maximum: Whether each point is a confirmed maximum. The others get no standard errors.
        is_nonsmooth: For each point and coordinate, whether the gradient jumps along it. Such a coordinate gets no
            standard error. If the Hessian of the smooth side is not positive definite, the other standard errors are
            for these coordinates fixed.
        is_diverging: For each point and coordinate, whether it diverges. The others keep their standard errors.
    """
    x = np.where(check.is_at_bound, check.nearest_bound, check.result.x)
    inverse = _convert_to_elements(layout, x, np.where(check.is_strict[:, None, None], check.inverse_hessian, 0))
    is_at_bound = layout.find_elements_on_bound(x, check.is_at_bound)
    is_invalid, is_unidentified = np.zeros((2, *is_at_bound.shape), bool)
    if is_diverging.any():  # it may be fixed at its limit, with a strict maximum in the others
        axes = np.eye(layout.coordinate_count) * is_diverging[:, None]
        is_invalid[:] = is_unidentified[:] = layout.apply_jacobian(x, axes).any(2)
    if (rows := np.flatnonzero(~(check.is_strict & is_maximum) | (is_diverging & check.is_free).any(1))).size:
        inverse[rows], is_invalid[rows], is_unidentified[rows] = _analyze_irregular_points(
            layout, x[rows], check.get_rows(rows), is_maximum[rows], is_nonsmooth[rows], is_diverging[rows]
        )
    return _make_uncertainty(inverse, is_at_bound, is_invalid, is_unidentified)


def compute_regular_uncertainty(layout: Layout, point: RegularPoint) -> Uncertainty:
    """Return the standard errors of regular maxima. The solver has computed them, except for structured parameters."""
    is_false = np.broadcast_to(False, (len(point.x), len(layout.element_labels)))
    if not layout.structures:
        return Uncertainty(point.inverse_hessian, point.standard_errors, point.is_at_bound, is_false)
    inverse = _convert_to_elements(layout, point.x, point.inverse_hessian)
    return _make_uncertainty(inverse, layout.find_elements_on_bound(point.x, point.is_at_bound), is_false, is_false)


def _convert_to_elements(layout: Layout, x: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    """Return the elements' covariance at the points `x` by the delta method, given the coordinates' `inverse`."""
    return layout.apply_jacobian(x, layout.apply_jacobian(x, inverse).mT) if layout.structures else inverse


def _make_uncertainty(
    inverse: np.ndarray, is_at_bound: np.ndarray, is_invalid: np.ndarray, is_unidentified: np.ndarray
) -> Uncertainty:
    standard_errors = np.sqrt(np.maximum(np.diagonal(inverse, axis1=1, axis2=2), 0))
    standard_errors = np.where(is_invalid | is_at_bound | (standard_errors == 0), np.nan, standard_errors)
    return Uncertainty((inverse + inverse.mT) / 2, standard_errors, is_at_bound, is_unidentified)


def _analyze_irregular_points(
    layout: Layout,
    x: np.ndarray,
    check: OptimalityCheck,
    is_maximum: np.ndarray,
    is_nonsmooth: np.ndarray,
    is_diverging: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Analyze the points `x`, which are not strict maxima. The other arguments are those of `compute_uncertainty`.

    Returns:
        The pseudo-inverse of the information, which leaves out the flat directions. Then, for each element, whether
        its standard error is invalid, and whether it is unidentified.
    """
    smooth_check = inverted_check = check
    if is_nonsmooth.any():
        smooth_check = check.fix_parameters(is_nonsmooth)
        inverted_check = check.fix_parameters(is_nonsmooth & check.is_flat.any(1, keepdims=True))
    axis_steps = check.unit_step[:, None] * np.eye(layout.coordinate_count)
    directions = inverted_check.eigenvectors * (inverted_check.unit_step * inverted_check.is_free)[:, :, None]
    is_uninformative = inverted_check.is_uninformative

    def sum_squared_changes(steps: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
        """Return the sum of each element's squared changes over the selected columns of `steps`."""
        return np.sum(layout.apply_jacobian(x, steps * is_selected[:, None]) ** 2, axis=2)

    threshold = MIN_SQUARED_COMPONENT * sum_squared_changes(axis_steps, check.is_free)
    has_no_effect = inverted_check.is_free & (inverted_check.hessian_scale == 0)
    has_no_effect |= is_diverging | (check.is_unidentified & (~is_maximum | is_diverging.any(1))[:, None])
    flat_changes = sum_squared_changes(directions, is_uninformative) + sum_squared_changes(axis_steps, has_no_effect)
    is_undetermined = flat_changes > threshold
    is_nonsmooth_element = sum_squared_changes(axis_steps, is_nonsmooth) > threshold

    deviations = np.where(is_uninformative, 0, np.where(is_uninformative, 1, inverted_check.eigenvalues) ** -0.5)
    factor = layout.apply_jacobian(x, directions * deviations[:, None])
    is_invalid = is_undetermined | is_nonsmooth_element | ~(is_maximum & smooth_check.is_stationary)[:, None]
    return (
        factor @ factor.mT,
        is_invalid,
        is_undetermined & (smooth_check.is_stationary | ~is_maximum | is_diverging.any(1))[:, None],
    )
