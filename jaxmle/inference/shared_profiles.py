"""Profiles and profile likelihood intervals of a simultaneous fit."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
from scipy.optimize import brentq

from jaxmle.backends import WorkerPool
from jaxmle.errors import ModelError, require_seed
from jaxmle.estimation.candidates import LOGLIK_TOLERANCE
from jaxmle.estimation.report import make_point_columns
from jaxmle.estimation.shared.engine import SharedEngine
from jaxmle.estimation.shared.objective import JointObjective, JointPoint
from jaxmle.estimation.shared.parameters import SharedParameters
from jaxmle.estimation.shared.search import MAX_OWN_START_COUNT, MAX_SHARED_STEPS, restart_own
from jaxmle.inference.fit_access import get_estimates, rebuild_problem
from jaxmle.inference.profiler import Profiler
from jaxmle.problem import Problem
from jaxmle.results import Fit
from jaxmle.results.frames import make_keyed_frame
from jaxmle.runtime import make_batches
from jaxmle.runtime.engine import select_batch_devices
from jaxmle.specification.bounds import move_inside

#: The search for a point beyond an endpoint multiplies its step by this, at most so many times. If the profile is still
#: above the threshold 1e12 first steps away, the interval is unbounded.
STEP_GROWTH_FACTOR, MAX_STEP_COUNT = 2, 40
#: Without a standard error or a slope, the first step is this fraction of the estimate's magnitude plus one.
DEFAULT_RELATIVE_STEP = 1e-3
#: The error allowed in an endpoint, relative to the step that brackets it.
ENDPOINT_TOLERANCE = 1e-7
#: The signed root of the likelihood ratio statistic at an infeasible point. The root finder needs a finite one.
MAX_SIGNED_ROOT = 1e3
#: On a side where the interval is unbounded, a grid extends this many standard errors, or magnitudes if there is none.
UNBOUNDED_GRID_FACTOR = 10
IMPROVEMENT_MESSAGE = "The profiles found a higher maximum than the fit did. Fit again with more `starts`."


def find_shared_fit_intervals(
    fit: Fit,
    critical_value: float,
    starts: int | Literal["auto"],
    seed: int,
    find_group_intervals: Callable[[Profiler, float], np.ndarray],
) -> np.ndarray:
    """Return the endpoints for every group and element, with shape (groups, elements, 2).

    A shared element gets the exact profile of the joint likelihood. That would cost a joint fit for each own element of
    each group. So an own element is profiled by `find_group_intervals` with the shared ones fixed, and their part of
    its error is added in quadrature (the MOVER method of Zou and Donner, 2008). A quadratic likelihood makes it exact.
    """
    arrays, layout, report, estimates = fit.arrays, fit.model.layout, fit.arrays.shared, get_estimates(fit)
    assert report is not None
    is_shared, signs = report.is_shared, np.array([-1, 1])
    if layout.structures.keys() & set(report.names):  # its elements are not coordinates, so none can be fixed alone
        return estimates[..., None] + critical_value * arrays.standard_errors[..., None] * signs

    problem, own_fit = rebuild_joint_problem(fit, seed), _fix_shared_parameters(fit)
    shared = SharedParameters.from_problem(problem, report.names)
    shared_x = estimates[problem.valid_groups[0], is_shared]
    profiler = Profiler(own_fit, starts, seed, problem=shared.restrict_problem(problem, shared_x))
    distances = find_group_intervals(profiler, critical_value) - estimates[..., None]
    shared_margins = critical_value * np.linalg.norm(report.loadings, axis=2, keepdims=True)
    endpoints = estimates[..., None] + signs * np.hypot(distances, shared_margins)
    # An element that a flat direction of the shared ones moves has a narrow profile only because they are fixed.
    is_flat = arrays.is_unidentified & np.isnan(arrays.standard_errors)
    endpoints[is_flat & is_flat[:, is_shared].any(1, keepdims=True)] = signs * np.inf

    with _open_profile(fit, problem, profiler.random_start_count, critical_value) as profile:
        for axis, element_id in enumerate(np.flatnonzero(is_shared)):
            endpoints[:, element_id] = profile.find_interval(axis)
    if profiler.improvements or profile.has_improved:
        warnings.warn(IMPROVEMENT_MESSAGE, stacklevel=3)
    return endpoints


def compute_shared_profile(
    fit: Fit,
    element_ids: Sequence[int],
    values: np.ndarray | None,
    point_count: int,
    critical_value: float,
    starts: int | Literal["auto"],
    seed: int,
) -> pd.DataFrame:
    """Return the result of `profile` for one shared element, at the sorted `values` or on a grid of `point_count`."""
    report, layout = fit.arrays.shared, fit.model.layout
    assert report is not None
    if len(element_ids) > 1 or not report.is_shared[element_ids[0]] or layout.structures.keys() & set(report.names):
        raise ModelError(
            f"In a fit with shared={list(report.names)}, `profile` takes one shared element, and no shared parameter "
            "may have a structure. Use `confint` for the others."
        )
    problem, axis = rebuild_joint_problem(fit, seed), int(report.is_shared[: element_ids[0]].sum())
    start_count = Profiler(_fix_shared_parameters(fit), starts, seed, problem=problem).random_start_count
    with _open_profile(fit, problem, start_count, critical_value) as profile:
        if not (
            points := profile.compute_points(axis, profile.make_grid(axis, point_count) if values is None else values)
        ):
            raise ModelError(f"No entry of `values` is within the bounds of {layout.element_labels[element_ids[0]]!r}.")
    if profile.has_improved:
        warnings.warn(IMPROVEMENT_MESSAGE, stacklevel=3)
    group_ids, totals = problem.valid_groups.repeat(len(points)), np.array([point.value for point in points])
    x = np.stack([point.x for point in points], axis=1).reshape(len(group_ids), -1)
    columns = make_point_columns(
        problem, group_ids, x, np.column_stack([point.group_values for point in points]).ravel()
    )
    if "logpost" in columns:
        log_priors = np.array([profile.shared.evaluate_log_prior(point.shared_x)[0] for point in points])
        columns["logpost"] -= np.resize(log_priors, len(x)) * (1 - len(points) / len(x))
    drops = np.resize(totals - min(totals.min(), profile.estimate.value), len(x))
    return make_keyed_frame(fit.index, group_ids, columns | {"drop": drops})


def rebuild_joint_problem(fit: Fit, seed: int = 0) -> Problem:
    """Like `rebuild_problem`, but any shared parameters of `fit` are allowed, and have their common bounds."""
    if (report := fit.arrays.shared) is None:
        return rebuild_problem(fit, seed)

    def share_parameters(problem: Problem) -> Problem:
        return SharedParameters.from_problem(problem, report.names).restrict_problem(problem)

    return rebuild_problem(_fix_shared_parameters(fit), require_seed(seed), convert_problem=share_parameters)


def _fix_shared_parameters(fit: Fit) -> Fit:
    """Return the separate fits that the groups have if the shared parameters are fixed at their estimate."""
    arrays, report, estimates = fit.arrays, fit.arrays.shared, get_estimates(fit)
    assert report is not None
    is_shared = report.is_shared
    shared_covariance = report.loadings @ report.loadings.mT
    own_covariance = np.where(is_shared | is_shared[:, None], 0, arrays.inverse_information - shared_covariance)
    own_errors = np.sqrt(np.diagonal(own_covariance, axis1=1, axis2=2).clip(0))
    own_arrays = arrays._replace(
        lower=np.where(is_shared, estimates, arrays.lower),
        upper=np.where(is_shared, estimates, arrays.upper),
        inverse_information=own_covariance,
        standard_errors=np.where((own_errors > 0) & np.isfinite(arrays.standard_errors), own_errors, np.nan),
        logpost=None if arrays.logpost is None else arrays.logpost + report.surplus_log_prior,
        shared=None,
    )
    return replace(fit, arrays=own_arrays)


@contextmanager
def _open_profile(fit: Fit, problem: Problem, start_count: int, critical_value: float) -> Iterator[_SharedProfile]:
    devices = select_batch_devices(make_batches(problem, problem.valid_groups), 1)
    with WorkerPool(devices) as pool, np.errstate(all="ignore"):
        yield _SharedProfile(fit, problem, pool, min(start_count, MAX_OWN_START_COUNT), critical_value)


class _SharedProfile:
    """Profiles of the shared coordinates of `fit`, whose problem is `problem`. An `axis` is an index among them.

    Each point is checked by `start_count` random starts of every group's own coordinates.

    Attributes:
        has_improved: Whether any point was better than `estimate`.
    """

    def __init__(self, fit: Fit, problem: Problem, pool: WorkerPool, start_count: int, critical_value: float) -> None:
        report, group_ids = fit.arrays.shared, problem.valid_groups
        assert report is not None
        x = problem.layout.compute_coordinates(get_estimates(fit)[group_ids])
        self.shared, self.has_improved = SharedParameters.from_problem(problem, report.names), False
        self._objective = objective = JointObjective(problem, self.shared, x, pool)
        objective.is_excluded = np.isin(group_ids, report.singular_group_ids)
        self.estimate = objective.solve_own(x[:1, self.shared.indices], x[:, None])[0]
        self._starts = objective.sample_starts(range(start_count)) if start_count else None
        self._critical_value = critical_value
        self._standard_errors = fit.arrays.standard_errors[group_ids[0], report.is_shared]
        self._secondary_x = report.secondary_x[report.secondary_gaps < critical_value**2 / 2]

    def find_interval(self, axis: int) -> np.ndarray:
        return np.array([self._find_endpoint(axis, sign) for sign in (-1, 1)])

    def make_grid(self, axis: int, point_count: int) -> np.ndarray:
        """Return values that span the interval and include the estimate. An unbounded side is cut short."""
        center, interval, se = self.estimate.shared_x[axis], self.find_interval(axis), self._standard_errors[axis]
        max_distance = UNBOUNDED_GRID_FACTOR * (se if se > 0 else abs(center) + 1)
        first, last = np.where(np.isinf(interval), center + np.sign(interval) * max_distance, interval)
        grid = np.linspace(first, last, point_count)
        grid[np.abs(grid - center).argmin()] = center
        return grid

    def compute_points(self, axis: int, values: np.ndarray) -> list[JointPoint]:
        """Return the point for each distinct entry of `values` within the bounds, moving outward from the estimate."""
        values = np.unique(
            values[np.isfinite(values) & (self.shared.lower[axis] <= values) & (values <= self.shared.upper[axis])]
        )
        is_below, points = values < self.estimate.shared_x[axis], {}
        for side_values in (values[is_below][::-1], values[~is_below]):
            origin = self.estimate
            for value in side_values:
                points[value] = point = self._move_axis(origin, axis, value)
                origin = point if np.isfinite(point.value) else origin
        return [points[value] for value in values]

    def _find_endpoint(self, axis: int, sign: int) -> float:
        """Return the endpoint on the side `sign`, beyond any secondary maxima that are within the interval."""
        shared, inner, se, secondary_x = self.shared, self.estimate, self._standard_errors[axis], self._secondary_x
        bound = (shared.upper if sign > 0 else shared.lower)[axis]
        if shared.lower[axis] == shared.upper[axis]:
            return bound
        for shared_x in secondary_x[np.argsort(sign * secondary_x[:, axis])]:
            if sign * (shared_x[axis] - inner.shared_x[axis]) > 0:
                point = self._optimize_point(inner, axis, shared_x)
                inner = point if self._compute_excess(point) < 0 else inner
        default_step = DEFAULT_RELATIVE_STEP * (abs(inner.shared_x[axis]) + 1)
        step = self._critical_value * se if se > 0 else min(default_step, 1 / abs(inner.gradient[axis]))
        for _ in range(MAX_STEP_COUNT):
            start = inner.shared_x[axis]
            value = float(move_inside(start + sign * step, shared.lower[axis], shared.upper[axis]))
            if sign * (value - start) <= 0:
                break
            point = self._move_axis(inner, axis, value)
            if (excess := self._compute_excess(point)) >= 0:
                known = {start: self._compute_excess(inner), value: excess}
                evaluate = partial(self._evaluate_excess, inner, axis, known)
                return brentq(evaluate, start, value, xtol=ENDPOINT_TOLERANCE * abs(value - start))
            inner, step = point, step * STEP_GROWTH_FACTOR
        return bound

    def _evaluate_excess(self, origin: JointPoint, axis: int, known: dict[float, float], value: float) -> float:
        return known[value] if value in known else self._compute_excess(self._move_axis(origin, axis, value))

    def _compute_excess(self, point: JointPoint) -> float:
        """Return the root of the likelihood ratio statistic less its critical value, which is nearly linear."""
        drop = point.value - self.estimate.value
        return min(np.sqrt(2 * max(drop, 0)), MAX_SIGNED_ROOT) - self._critical_value

    def _move_axis(self, origin: JointPoint, axis: int, value: float) -> JointPoint:
        return self._optimize_point(
            origin, axis, np.where(np.arange(len(origin.shared_x)) == axis, value, origin.shared_x)
        )

    def _optimize_point(self, origin: JointPoint, axis: int, shared_x: np.ndarray) -> JointPoint:
        """Return the optimum from `shared_x` with coordinate `axis` fixed, and the own ones starting from `origin`."""
        objective = self._objective
        point = objective.move_points([origin], shared_x[None])[0]
        if self._starts is not None:
            x, is_improved = restart_own(objective, [point], self._starts)
            point = objective.solve_own(shared_x[None], x)[0] if is_improved[0] else point
        if len(shared_x) > 1:
            is_fixed = np.arange(len(shared_x)) == axis
            lower, upper = (np.where(is_fixed, shared_x, side)[None] for side in (self.shared.lower, self.shared.upper))
            engine = SharedEngine(objective, [point], lower, upper)
            engine.run_newton(np.zeros(1, int), shared_x[None], MAX_SHARED_STEPS)
            point = engine.points[0]
        self.has_improved |= point.value < self.estimate.value - LOGLIK_TOLERANCE
        return point
