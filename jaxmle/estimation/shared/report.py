"""Combine the estimate of the shared parameters with the groups' results at that estimate."""

import numpy as np

from jaxmle.data.rows import collapse_broadcast_axes
from jaxmle.estimation.optimality import MIN_SQUARED_COMPONENT, UNINFORMATIVE_EIGENVALUE_THRESHOLD
from jaxmle.estimation.refinement import MIN_TIE_SE_FRACTION, TIE_TOLERANCE, Estimates
from jaxmle.estimation.shared.objective import JointObjective, JointPoint
from jaxmle.optimizers.newton import estimate_resolution
from jaxmle.results.fit_arrays import FitArrays, SharedReport
from jaxmle.status import Status


def make_joint_arrays(
    objective: JointObjective,
    arrays: FitArrays,
    point: JointPoint,
    estimates: Estimates,
    secondary_points: list[JointPoint],
    proposal_count: int,
) -> FitArrays:
    """Return the results of a simultaneous fit.

    By block inversion, a group's covariance is its own at fixed shared values plus `J @ shared_covariance @ J.T`.

    Args:
        objective: The joint objective.
        arrays: The groups' results with the shared parameters fixed at `point`.
        point: The estimate.
        estimates: The result of refining its shared coordinates.
        secondary_points: The other strict maxima, best first.
        proposal_count: The number of starts of the shared coordinates.
    """
    shared, layout, group_ids = objective.shared, objective.problem.layout, objective.problem.valid_groups
    is_shared, is_fitted, status = shared.is_shared_element, ~arrays.is_failed, estimates.status[0]
    covariance, shared_errors, is_at_bound, is_unidentified = (array[0] for array in estimates.uncertainty)
    jacobian = np.zeros((*arrays.standard_errors.shape, len(shared.indices)))
    jacobian[group_ids] = layout.apply_jacobian(point.x, np.nan_to_num(point.jacobian))
    loadings = jacobian @ _factor_covariance(covariance)
    inverse_information = arrays.inverse_information + loadings @ loadings.mT
    standard_errors = np.sqrt(np.diagonal(inverse_information, axis1=1, axis2=2))

    elements = layout.stack_elements(arrays.params)
    magnitudes = np.abs(elements) + np.nan_to_num(arrays.standard_errors)

    def find_moved_elements(directions: np.ndarray) -> np.ndarray:
        """Return the elements that change along the columns of `directions`, beyond rounding error."""
        directions = directions / np.abs(directions / np.abs(point.shared_x).clip(1)[:, None]).max(0, initial=0)
        thresholds = np.maximum(np.abs(jacobian) @ np.abs(directions), np.where(is_shared, 0, magnitudes)[:, :, None])
        return ((jacobian @ directions) ** 2 > MIN_SQUARED_COMPONENT * thresholds**2).any(2)

    is_flat = find_moved_elements(_find_flat_directions(point.hessian, is_unidentified))
    lacks_error = np.isnan(shared_errors) & ~is_at_bound & ~is_unidentified & (shared.lower < shared.upper)
    is_invalid = is_flat | find_moved_elements(np.eye(len(lacks_error))[:, lacks_error])
    is_active = shared.insert_coordinates(np.zeros((1, layout.coordinate_count), bool), is_at_bound)
    is_element_at_bound = np.where(is_shared, layout.find_elements_on_bound(point.x[:1], is_active), arrays.is_at_bound)
    is_invalid |= is_element_at_bound | (np.isnan(arrays.standard_errors) & ~is_shared) | (standard_errors == 0)
    standard_errors = np.where(is_invalid | (status in (Status.STALLED, Status.MAX_STEPS)), np.nan, standard_errors)

    best_value = estimates.maxima.value[0, 0]
    secondary_points = [
        other for other in secondary_points if status == Status.CONVERGED and _is_distinct(other, point)
    ]
    gaps = np.array([other.value - best_value for other in secondary_points])
    is_tied = np.zeros(elements.shape, bool)
    for other, gap in zip(secondary_points, gaps, strict=True):
        if gap < TIE_TOLERANCE + estimate_resolution(best_value):
            differences = np.abs(layout.compute_elements(other.x) - elements[group_ids])
            is_tied[group_ids] |= differences > MIN_TIE_SE_FRACTION * standard_errors[group_ids]

    def insert_common_bounds(bounds: np.ndarray, common_bounds: np.ndarray, side: int) -> np.ndarray:
        row = layout.compute_element_bounds(shared.insert_coordinates(point.x[:1], common_bounds), side)
        return np.broadcast_to(np.where(is_shared, row, collapse_broadcast_axes(bounds)), bounds.shape)

    # What belongs to all groups is divided among them, so that the sums count it once.
    fitted_count, parameter_count = int(is_fitted.sum()), int((shared.lower < shared.upper).sum())
    surplus_log_prior = float(shared.evaluate_log_prior(point.shared_x)[0]) * (1 - 1 / fitted_count)
    maxima = arrays.secondary_maxima
    if arrays.logpost is not None and maxima.logpost is not None:
        arrays = arrays._replace(
            logpost=arrays.logpost - surplus_log_prior,
            log_evidence=np.full(len(is_fitted), np.nan),
            secondary_maxima=maxima._replace(logpost=maxima.logpost - surplus_log_prior),
        )
    secondary_x = np.array([other.shared_x for other in secondary_points]).reshape(len(gaps), len(shared.indices))
    return arrays._replace(
        standard_errors=standard_errors,
        inverse_information=inverse_information,
        is_at_bound=is_element_at_bound & is_fitted[:, None],
        is_unidentified=((arrays.is_unidentified & ~is_shared) | is_flat | is_tied) & is_fitted[:, None],
        lower=insert_common_bounds(arrays.lower, shared.lower, 0),
        upper=insert_common_bounds(arrays.upper, shared.upper, 1),
        status=np.where(arrays.is_converged, status, arrays.status),
        n_params=arrays.n_params + is_fitted * parameter_count / fitted_count,
        shared=SharedReport(
            shared.names,
            is_shared,
            parameter_count,
            int(status),
            loadings,
            surplus_log_prior,
            proposal_count,
            secondary_x,
            gaps,
            group_ids[objective.is_excluded],
        ),
    )


def _is_distinct(other: JointPoint, point: JointPoint) -> bool:
    """Return whether the shared coordinates of `other` differ from those of `point`, relative to their errors."""
    step = other.shared_x - point.shared_x
    return bool(step @ other.hessian @ step > MIN_TIE_SE_FRACTION**2)


def _factor_covariance(covariance: np.ndarray) -> np.ndarray:
    """Return `factor` such that `factor @ factor.T` is the semidefinite `covariance`, whatever its units."""
    covariance = np.nan_to_num(covariance)
    deviations = np.sqrt(np.diagonal(covariance).clip(0))
    scale = np.where(deviations > 0, deviations, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(scale, scale))
    return deviations[:, None] * eigenvectors * np.sqrt(eigenvalues.clip(0))


def _find_flat_directions(hessian: np.ndarray, is_unidentified: np.ndarray) -> np.ndarray:
    """Return columns that span the flat directions among the coordinates `is_unidentified`, or else their axes."""
    axes, block = np.eye(len(hessian))[:, is_unidentified], hessian[np.ix_(is_unidentified, is_unidentified)]
    if not block.size or not np.isfinite(block).all():
        return axes
    scale = np.sqrt(np.abs(np.diagonal(block)))
    scale[scale == 0] = 1
    eigenvalues, eigenvectors = np.linalg.eigh(block / np.outer(scale, scale))
    flat_vectors = eigenvectors[:, eigenvalues <= UNINFORMATIVE_EIGENVALUE_THRESHOLD]
    is_covered = (np.sum(flat_vectors**2, axis=1) > MIN_SQUARED_COMPONENT).all()
    return axes @ (flat_vectors / scale[:, None]) if is_covered else axes
