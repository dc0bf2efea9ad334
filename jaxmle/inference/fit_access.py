"""Read the estimates and the problem of a `Fit`."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from jaxmle.backends import Backend
from jaxmle.errors import DataError, ModelError
from jaxmle.estimation.start_spec import compute_default_start_count
from jaxmle.problem import Problem, make_problem
from jaxmle.results import Fit
from jaxmle.results.frames import make_keyed_frame as make_keyed_frame
from jaxmle.results.frames import make_long_frame as make_long_frame
from jaxmle.results.shared import reject_shared_fit
from jaxmle.runtime import Engine, make_batches

#: A table counts as unchanged if it reproduces each maximum within these tolerances: a relative one, and one in
#: log-likelihood units. They allow for the rounding error of another kernel or device.
UNCHANGED_RELATIVE_TOLERANCE, UNCHANGED_ABSOLUTE_TOLERANCE = 1e-9, 1e-4
#: That check evaluates one Hessian per group. Its chunks have room for this many, as evaluation makes copies.
CHECK_HESSIANS_PER_GROUP = 4


class StackedMaxima(NamedTuple):
    """The local maxima of all groups, in order of group, with each group's estimate first."""

    group_ids: np.ndarray
    elements: np.ndarray  # maxima by elements
    value: np.ndarray  # the negative log-likelihood, with any prior

    @classmethod
    def from_fit(cls, fit: Fit) -> StackedMaxima:
        maxima = fit.arrays.maxima
        return cls(maxima.group_ids, _stack_elements(fit, maxima.group_ids, maxima.params), -maxima.objective)

    def find_best_indices(self, group_ids: np.ndarray) -> np.ndarray:
        """Return the index of the estimate of each of `group_ids`. The group's other maxima follow it."""
        return np.searchsorted(self.group_ids, group_ids)

    def get_best_values(self, group_ids: np.ndarray) -> np.ndarray:
        return self.value[self.find_best_indices(group_ids)]

    def count_per_group(self, group_ids: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.group_ids, group_ids, side="right") - self.find_best_indices(group_ids)


def get_estimates(fit: Fit) -> np.ndarray:
    """Return a new array of the estimates, with shape (groups, elements). It omits fixed parameters."""
    return _stack_elements(fit, slice(None), fit.arrays.params)


def _stack_elements(fit: Fit, group_ids: np.ndarray | slice, params: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return `params`, which have one point for each of `group_ids`, with shape (points, elements).

    A level that a group lacks is NaN in the results. It gets the value at which the fit fixed it.
    """
    lower, upper = fit.arrays.lower[group_ids], fit.arrays.upper[group_ids]
    return np.where(lower == upper, lower, fit.model.layout.stack_elements(params))


def rebuild_problem(
    fit: Fit,
    seed: int = 0,
    group_ids: np.ndarray | None = None,
    convert_problem: Callable[[Problem], Problem] | None = None,
) -> Problem:
    """Rebuild the problem that `fit` solved, restricted to the groups that did not fail. `seed` is for new starts.

    Given `group_ids`, it is restricted to those, and no others are evaluated. `convert_problem` is applied before
    the problem is checked against the fit.

    Raises:
        DataError: If the table has changed since it was fitted. A fit holds a reference to it, not a copy.
        ModelError: If the fit has shared parameters.
    """
    reject_shared_fit(fit, "This function", "Use `confint`, `profile` or `derive`.")
    backend: Backend = "xla" if fit.backend == "xla" else "auto"
    problem = make_problem(
        fit.model.restore_snapshot(), fit.data, list(fit.by), seed, is_validated=True, backend=backend
    )
    is_fitted = ~fit.arrays.is_failed
    has_same_groups = problem.groups.index.equals(fit.index) and not is_fitted[list(problem.group_errors)].any()
    problem = problem.select_groups(np.flatnonzero(is_fitted) if group_ids is None else group_ids[is_fitted[group_ids]])
    problem = convert_problem(problem) if convert_problem and has_same_groups else problem
    if not has_same_groups or not _reproduces_maxima(problem, fit):
        raise DataError(
            "The table `fit.data` has changed since it was fitted. Fit it again, or pass `fit` a copy of the table."
        )
    return problem


def _reproduces_maxima(problem: Problem, fit: Fit) -> bool:
    """Return whether `problem` has the objective values of `fit` at the estimates that converged."""
    is_converged, points = fit.arrays.is_converged, problem.layout.compute_coordinates(get_estimates(fit))
    has_hessian = not problem.layout.is_limited_memory
    for chunk in problem.split_valid_groups(CHECK_HESSIANS_PER_GROUP):
        if not (group_ids := chunk[is_converged[chunk]]).size:
            continue
        with make_engine(problem, group_ids) as engine:  # the Hessian's kernel is compiled already
            actual = -engine.evaluate_points(np.arange(len(group_ids)), points[group_ids], has_hessian).value
        expected = fit.arrays.objective[group_ids]
        if not np.allclose(actual, expected, rtol=UNCHANGED_RELATIVE_TOLERANCE, atol=UNCHANGED_ABSOLUTE_TOLERANCE):
            return False
    return True


def make_engine(
    problem: Problem,
    group_ids: np.ndarray,
    lower: np.ndarray | None = None,
    upper: np.ndarray | None = None,
    pivot: np.ndarray | None = None,
) -> Engine:
    """Return an engine that reuses the kernels of a default fit. The arguments are those of `make_batches`."""
    return Engine(make_batches(problem, group_ids, lower, upper, pivot=pivot), compute_default_start_count(problem))


def compute_critical_value(level: Any) -> float:
    """Return the two-sided standard normal critical value for the confidence `level`: 1.96 for 0.95."""
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ModelError(f"`level` must be between 0 and 1, such as 0.95, not {level!r}.")
    return float(ndtri((1 + float(level)) / 2))
