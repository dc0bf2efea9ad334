"""The standard errors of a large model, which `fit` leaves out, computed when a function first needs them."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from jaxmle.data.rows import set_rows
from jaxmle.errors import ModelError
from jaxmle.estimation.optimality import OptimalityCheck
from jaxmle.estimation.standard_errors import Uncertainty, compute_uncertainty
from jaxmle.inference.fit_access import get_estimates, make_engine, rebuild_problem
from jaxmle.problem import Problem
from jaxmle.results import Fit
from jaxmle.results.fit import require_fit
from jaxmle.results.fit_arrays import FitArrays
from jaxmle.runtime.engine import MAX_HESSIAN_COORDINATES, require_dense_size

#: The most entries in the covariance matrices of all groups: 2 GB.
MAX_COVARIANCE_SIZE = 2**28
#: In log-likelihood units. An estimate this near a maximum, which is a seventh of a standard error, gets its errors.
MAX_REMAINING_IMPROVEMENT = 0.01
#: The limit on the Newton steps to that maximum.
MAX_NEWTON_STEPS = 3


def require_errors(fit: Any) -> Fit:
    """Return `fit` if it has standard errors, and otherwise a copy with them, whose arrays `fit` then caches.

    Raises:
        ModelError: At once, if the covariance matrices would be too large.
    """
    if require_fit(fit).arrays.has_errors:
        return fit
    group_count, element_count = fit.arrays.standard_errors.shape
    require_dense_size(fit.model.layout.coordinate_count)
    if group_count * element_count**2 > MAX_COVARIANCE_SIZE:
        raise ModelError(
            f"Dense covariance matrices of {element_count:,} parameters for {group_count:,} groups exceed the limit "
            f"of {MAX_COVARIANCE_SIZE:,} entries in all. Fit fewer groups at once."
        )
    if "_arrays_with_errors" not in vars(fit):
        vars(fit)["_arrays_with_errors"] = _compute_errors(fit)
    arrays = vars(fit)["_arrays_with_errors"]
    if (count := (~arrays.inverse_information.any((1, 2)) & ~arrays.is_failed).sum()) > 0:
        warnings.warn(
            f"The standard errors are NaN{f' in {count:,} of {group_count:,} groups' * bool(fit.by)}: the estimate is "
            "not at a maximum. Continue with fit(..., starts=fit) and the default optimizer. A network needs a prior.",
            stacklevel=3,
        )
    return replace(fit, arrays=arrays)


def add_errors_if_possible(fit: Fit) -> Fit:
    """Return `require_errors(fit)`, or `fit` itself if that would be refused or no group has converged."""
    group_count, element_count = require_fit(fit).arrays.standard_errors.shape
    is_small = element_count <= MAX_HESSIAN_COORDINATES and group_count * element_count**2 <= MAX_COVARIANCE_SIZE
    return require_errors(fit) if is_small and fit.arrays.is_converged.any() else fit


def _compute_errors(fit: Fit) -> FitArrays:
    problem, arrays = rebuild_problem(fit), fit.arrays
    shape, points = arrays.standard_errors.shape, problem.layout.compute_coordinates(get_estimates(fit))
    errors = Uncertainty(
        np.zeros((*shape, shape[1])), np.full(shape, np.nan), arrays.is_at_bound.copy(), np.zeros(shape, bool)
    )
    for group_ids in problem.split_valid_groups(1):
        check = _find_nearby_maxima(problem, group_ids, points[group_ids])
        improvements = -check.result.value - arrays.objective[group_ids]
        is_maximum = check.is_stationary & (improvements < MAX_REMAINING_IMPROVEMENT)
        if is_maximum.any():
            check, is_false = check.get_rows(is_maximum), np.zeros(check.lower.shape, bool)[is_maximum]
            uncertainty = compute_uncertainty(problem.layout, check, is_maximum[is_maximum], is_false, is_false)
            set_rows(errors, group_ids[is_maximum], uncertainty)
    return arrays._replace(**errors._asdict())


@np.errstate(all="ignore")
def _find_nearby_maxima(problem: Problem, group_ids: np.ndarray, points: np.ndarray) -> OptimalityCheck:
    """Return the check of `points`, after a few Newton steps from those that are near a maximum but not at it."""
    ids, bounds = np.arange(len(group_ids)), (problem.lower[group_ids], problem.upper[group_ids])
    with make_engine(problem, group_ids) as engine:
        results = engine.run_newton(ids, points, 0)
        check = OptimalityCheck(results, *bounds, engine.has_exact_hessian(ids))
        if not (rows := ids[~check.is_stationary & (check.predicted_decrease < MAX_REMAINING_IMPROVEMENT)]).size:
            return check
        results.set_rows(rows, engine.run_newton(rows, points[rows], MAX_NEWTON_STEPS))
        return OptimalityCheck(results, *bounds, engine.has_exact_hessian(ids))
