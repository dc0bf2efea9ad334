"""The endpoints of profile likelihood intervals, by continuation along each profile, with restarts.

The *confidence region* is the set of points whose log-likelihood is within `drop` of the maximum. An endpoint is the
extreme value of one element in it. As in the solvers, values are negative log-likelihoods.
"""

import numpy as np

from jaxmle.estimation.accurate_region import confine_bounds
from jaxmle.estimation.candidates import LOGLIK_TOLERANCE, find_segment_argmin
from jaxmle.estimation.refinement import REFINEMENT_STEPS
from jaxmle.estimation.roundoff import estimate_penalty
from jaxmle.inference.profiler import PROFILE_MIN_CHANGE, ProfilePaths, Profiler, find_matching_pairs
from jaxmle.optimizers.continuation import ProfileTarget
from jaxmle.optimizers.protocol import RunResult, StoppingCriteria
from jaxmle.specification.bounds import is_boxed

#: A group's search begins again after it finds a higher maximum. This many searches ensure termination.
MAX_SEARCH_COUNT = 5
#: The most rounds of continuation in one search. An endpoint that is unfinished after them is NaN.
MAX_CONTINUATION_ROUNDS = 16
#: The first round's step limit is the first plus the second for each parameter. Most continuations are short, and
#: stopping the long ones lets them resume together, with no lanes idle.
ROUND_BASE_STEPS, ROUND_STEPS_PER_PARAMETER = 12, 6
#: The step limit doubles in each round, up to this many times, so that a long continuation needs few rounds.
MAX_STEP_LIMIT_DOUBLINGS = 6

#: Without a standard error, this fraction of the box's width, or else of the estimate's magnitude, substitutes for it.
FALLBACK_SE_FRACTION = 0.05
#: An estimate of smaller magnitude is zero in effect, and gives no scale.
MIN_SCALE = 1e-30
#: A path resumes with a step of its distance from the estimate plus its first stride, divided by these numbers. The
#: step is short because the endpoint may be near, and the second term keeps it from being zero.
RESUME_DISTANCE_DIVISOR, RESUME_STRIDE_DIVISOR = 8, 1e3
#: The error in an endpoint, relative to its distance from the estimate. A smaller advance needs no new restarts.
ENDPOINT_RELATIVE_TOLERANCE = 1e-3
#: An unbounded side that is still in the region at this multiple of the estimate's scale has an infinite endpoint.
INFINITE_ENDPOINT_RATIO = 1e10

#: A correlation matrix with a smaller eigenvalue is so ill-conditioned that BFGS may stop early.
ILL_CONDITIONED_EIGENVALUE_THRESHOLD = 1e-3
#: A smaller eigenvalue is zero but for rounding. It comes from an element that has no variance in the matrix.
ZERO_EIGENVALUE_THRESHOLD = 1e-13

#: In log-likelihood units. A point with more rounding error than this cannot be compared with the threshold.
MAX_ENDPOINT_ROUNDOFF = 1e-3


@np.errstate(all="ignore")  # a profile can reach extreme values
def find_endpoints(profiler: Profiler, paths: ProfilePaths, directions: np.ndarray, drop: float) -> np.ndarray:
    """Return the farthest value of each path's element at which the profile is within `drop` of the maximum.

    Args:
        profiler: The profiler of the fit. It adopts any higher maximum that the search finds.
        paths: The profiles to follow.
        directions: For each path, -1 for the lower endpoint or 1 for the upper.
        drop: In log-likelihood units.

    Returns:
        An array with shape (paths,). An entry is NaN if its search reached the step limit.
    """
    endpoints, pending_ids = np.empty(len(directions)), np.arange(len(directions))
    for _ in range(MAX_SEARCH_COUNT):
        pending_paths = paths.get_rows(pending_ids)
        result = _EndpointSearch(profiler, pending_paths, directions[pending_ids], drop).run()
        endpoints[pending_ids] = np.where(result.reached_max_steps, np.nan, result.x[pending_paths.axis_mask])
        improved_group_ids = profiler.update_estimates(pending_paths, result)
        pending_ids = pending_ids[np.isin(pending_paths.group_ids, improved_group_ids)]
        if not pending_ids.size:
            break
    return endpoints


class _EndpointSearch:
    """A search of the confidence region, in which each path keeps the farthest point that it has found.

    The region can be nonconvex or disconnected, and one continuation follows only one branch. So a path also resumes
    from any local maximum, or other path's endpoint, that lies farther out, and restarts check each endpoint.

    The arguments are those of `find_endpoints`. The search may narrow the bounds of `paths` in place.
    """

    def __init__(self, profiler: Profiler, paths: ProfilePaths, directions: np.ndarray, drop: float) -> None:
        self.profiler, self.layout, self.paths = profiler, profiler.layout, paths
        self.directions, self.drop = directions, drop
        self.best_values = profiler.optima.get_best_values(paths.group_ids)
        self.origins = profiler.get_estimate_coordinates(paths)
        self.farthest = RunResult(
            self.origins.copy(), self.best_values.copy(), 0 * self.origins, np.zeros(len(directions), bool)
        )
        lower, upper = paths.axis_bounds
        self.outer_bounds = np.where(directions > 0, upper, lower)
        self.standard_errors = profiler.standard_errors[paths.group_ids, paths.element_ids]
        magnitudes = np.abs(self.origins[paths.axis_mask])
        scales = np.where(is_boxed(lower, upper), upper - lower, np.where(magnitudes > MIN_SCALE, magnitudes, 1))
        se = np.where(self.standard_errors > 0, self.standard_errors, FALLBACK_SE_FRACTION * scales)
        self.strides = directions * np.sqrt(2 * drop) * se  # to the Wald endpoint
        horizons = INFINITE_ENDPOINT_RATIO * (magnitudes + np.abs(self.strides))
        self.horizons = np.where(np.isinf(self.outer_bounds), horizons, np.inf)

    def run(self) -> RunResult:
        """Return each path's farthest point. A group stops early at a point that improves on its estimate."""
        farthest, group_ids = self.farthest, self.paths.group_ids
        needs_continuation, needs_restarts = np.ones(len(group_ids), bool), np.ones(len(group_ids), bool)
        for round_index in range(MAX_CONTINUATION_ROUNDS):
            needs_continuation |= self._move_to_known_points() | farthest.reached_max_steps
            improved_group_ids = group_ids[self.profiler.is_improvement(group_ids, farthest.value)]
            is_pending = ~self._has_reached_bound()
            is_pending &= ~np.isin(group_ids, improved_group_ids)
            farthest.reached_max_steps[~is_pending] = False
            continued_ids = np.flatnonzero(is_pending & needs_continuation)
            can_restart = (
                is_pending & ~np.isin(group_ids, group_ids[continued_ids]) & (self.layout.coordinate_count > 1)
            )
            restarted_ids = np.flatnonzero(can_restart & needs_restarts)
            jobs = (
                (continued_ids, self._predict_next_points(continued_ids)),
                self._make_restarts(restarted_ids, round_index),
                self._refine_endpoints(restarted_ids),
            )
            path_ids, starts = map(np.concatenate, zip(*jobs, strict=True))
            if not path_ids.size:
                break
            max_steps = ROUND_BASE_STEPS + ROUND_STEPS_PER_PARAMETER * self.layout.coordinate_count
            criteria = StoppingCriteria(max_steps * 2 ** min(round_index, MAX_STEP_LIMIT_DOUBLINGS), PROFILE_MIN_CHANGE)
            order = np.argsort(path_ids, kind="stable")
            advanced_ids = self._continue_paths(path_ids[order], starts[order], criteria)
            needs_restarts[restarted_ids], needs_continuation[:] = False, False
            needs_restarts[advanced_ids], needs_restarts[continued_ids] = True, True
        # A profile that stays in the region for as long as it can be computed has its endpoint on the true bound.
        is_open = self._has_reached_bound() | self._has_ended_on_asymptote()
        farthest.x[:] = np.where(self.paths.axis_mask & is_open[:, None], self.outer_bounds[:, None], farthest.x)
        return farthest

    def _continue_paths(self, job_path_ids: np.ndarray, starts: np.ndarray, criteria: StoppingCriteria) -> np.ndarray:
        """Run a continuation from each of `starts`, beyond the farthest point of its entry of `job_path_ids`.

        Returns:
            The paths whose farthest point advanced by more than its error.
        """
        path_ids, instance_ids = np.unique(job_path_ids, return_inverse=True)
        paths, previous = self.paths.get_rows(path_ids), self.farthest.get_rows(path_ids)
        best_values = self.best_values[path_ids]
        target = ProfileTarget(
            axis=paths.axis_mask,
            origin=previous.x,
            origin_value=previous.value,
            initial_step=self.strides[path_ids],
            best_value=best_values,
            level=best_values + self.drop,
            horizon=self.horizons[path_ids],
            stops_on_improvement=self.profiler.is_regular[paths.group_ids],
        )
        with self.profiler.make_path_engine(paths) as engine:
            result = engine.run_continuation(instance_ids, starts, criteria, target)
        retry_ids = self._reject_roundoff_endpoints(job_path_ids, result)

        axis_mask, previous_endpoints = paths.axis_mask[instance_ids], previous.x[paths.axis_mask][instance_ids]
        advances = self.directions[job_path_ids] * (result.x[axis_mask] - previous_endpoints)
        advances[self.profiler.is_improvement(paths.group_ids[instance_ids], result.value)] = np.inf
        job_ids = find_segment_argmin(job_path_ids, -advances)
        self.farthest.reached_max_steps[path_ids] = (
            result.reached_max_steps & (starts[axis_mask] != previous_endpoints)
        )[job_ids]
        self.farthest.reached_max_steps[retry_ids] = True
        has_advanced = self._exceeds_tolerance(advances[job_ids], path_ids)
        job_ids = job_ids[advances[job_ids] > 0]
        self.farthest.set_rows(job_path_ids[job_ids], result.get_rows(job_ids))
        self.farthest.x[retry_ids] = np.clip(
            self.farthest.x[retry_ids], self.paths.lower[retry_ids], self.paths.upper[retry_ids]
        )
        return path_ids[has_advanced]

    def _reject_roundoff_endpoints(self, job_path_ids: np.ndarray, result: RunResult) -> np.ndarray:
        """Discard the points of `result` at which rounding error dominates, and narrow their paths' bounds.

        Returns:
            The paths with narrowed bounds, which must be continued again.
        """
        axis_mask = self.paths.axis_mask[job_path_ids]
        is_new = result.x[axis_mask] != self.farthest.x[job_path_ids][axis_mask]
        is_new |= self.profiler.is_improvement(self.paths.group_ids[job_path_ids], result.value)
        job_ids = np.flatnonzero(is_new & np.isfinite(result.x).all(1))
        if not job_ids.size:
            return job_ids
        paths = self.paths.get_rows(job_path_ids[job_ids])
        with self.profiler.make_path_engine(paths) as engine:
            penalties = estimate_penalty(engine, np.arange(len(job_ids)), result.x[job_ids])
            if not (rows := np.flatnonzero(penalties > MAX_ENDPOINT_ROUNDOFF)).size:
                return rows
            paths, job_ids = paths.get_rows(rows), job_ids[rows]
            previous = self.farthest.get_rows(job_path_ids[job_ids])
            lower, upper = confine_bounds(
                engine, rows, previous.x, result.x[job_ids], paths.lower, paths.upper, paths.axis_mask
            )
        is_narrowed = ((lower > paths.lower) | (upper < paths.upper)).any(1)
        is_discarded = is_narrowed | (penalties[rows] > self.drop)
        result.set_rows(
            job_ids[is_discarded], previous._replace(reached_max_steps=np.zeros(len(rows), bool)).get_rows(is_discarded)
        )
        job_ids = job_ids[is_narrowed]
        np.maximum.at(self.paths.lower, job_path_ids[job_ids], lower[is_narrowed])
        np.minimum.at(self.paths.upper, job_path_ids[job_ids], upper[is_narrowed])
        return np.unique(job_path_ids[job_ids])

    def _has_reached_bound(self) -> np.ndarray:
        """Return whether each path's farthest point is on or beyond the bound of its axis, which may be narrowed."""
        (lower, upper), endpoints = self.paths.axis_bounds, self.farthest.x[self.paths.axis_mask]
        return np.where(self.directions > 0, endpoints >= upper, endpoints <= lower)

    def _has_ended_on_asymptote(self) -> np.ndarray:
        """Return whether each path follows a diverging element outward, and has ended with no drop."""
        is_outward = np.isinf(self.outer_bounds) & (self.directions * self.origins[self.paths.axis_mask] > 1)
        is_level = np.abs(self.farthest.value - self.best_values) < LOGLIK_TOLERANCE
        return self.profiler.is_diverging[self.paths.group_ids, self.paths.element_ids] & is_outward & is_level

    def _move_to_known_points(self) -> np.ndarray:
        """Move each path to its group's farthest local maximum or endpoint in the region, and return which moved."""
        paths, optima, farthest = self.paths, self.profiler.optima, self.farthest
        is_in_region = optima.value < optima.get_best_values(optima.group_ids) + self.drop
        is_finite = np.isfinite(farthest.x).all(1)
        group_ids = np.concatenate([optima.group_ids[is_in_region], paths.group_ids[is_finite]])
        points = np.concatenate(
            [optima.elements[is_in_region], self.layout.compute_elements(farthest.x[is_finite], paths.pivot[is_finite])]
        )
        values = np.concatenate([optima.value[is_in_region], farthest.value[is_finite]])

        order = np.argsort(group_ids, kind="stable")
        path_ids, positions = find_matching_pairs(paths.group_ids, group_ids[order])
        point_ids = order[positions]
        signed_values = self.directions[path_ids] * points[point_ids, paths.element_ids[path_ids]]
        point_ids = point_ids[find_segment_argmin(path_ids, -signed_values)]
        advances = self.directions * (points[point_ids, paths.element_ids] - farthest.x[paths.axis_mask])
        has_moved = self._exceeds_tolerance(advances, np.arange(len(advances)))
        farthest.x[has_moved] = self.layout.compute_coordinates(points[point_ids[has_moved]], paths.pivot[has_moved])
        farthest.value[has_moved] = values[point_ids[has_moved]]
        return has_moved

    def _predict_next_points(self, path_ids: np.ndarray) -> np.ndarray:
        """Return a start one step beyond the farthest point of each of `path_ids`.

        On the step from the estimate, the nuisance parameters follow the quadratic approximation.
        """
        paths, x, origins = self.paths.get_rows(path_ids), self.farthest.x[path_ids], self.origins[path_ids]
        axis_values, is_at_origin, strides = x[paths.axis_mask], (x == origins).all(1), self.strides[path_ids]
        distances = axis_values - origins[paths.axis_mask]
        steps = np.where(is_at_origin, strides, distances / RESUME_DISTANCE_DIVISOR + strides / RESUME_STRIDE_DIVISOR)
        next_values, predictions = np.clip(axis_values + steps, *paths.axis_bounds), x.copy()
        if not self.layout.structures:
            se = self.standard_errors[path_ids]
            has_covariance = is_at_origin & (se > 0) & ~np.isin(paths.group_ids, list(self.profiler.improvements))
            covariances = self.profiler.inverse_information[
                paths.group_ids[has_covariance], paths.element_ids[has_covariance]
            ]
            tangents = covariances / se[has_covariance, None] ** 2
            predictions[has_covariance] += tangents * (next_values - axis_values)[has_covariance, None]
        return paths.fix_axis(next_values).move_inside(predictions, x)

    def _make_restarts(self, path_ids: np.ndarray, round_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the path index of each restart at the endpoints of `path_ids`, and the restarts."""
        positions, starts = self.profiler.make_restarts(self._fix_at_endpoints(path_ids), round_index)
        return path_ids[positions], starts

    def _refine_endpoints(self, path_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Apply Newton's method to the nuisance parameters of `path_ids`, where that is cheap or likely to matter.

        Returns:
            The paths that were refined, and their refined points.
        """
        has_known_scales = is_boxed(self.paths.lower[path_ids], self.paths.upper[path_ids]).all()  # for BFGS
        if has_known_scales and not self.profiler.random_start_count:
            group_ids, positions = np.unique(self.paths.group_ids[path_ids], return_inverse=True)
            path_ids = path_ids[_is_ill_conditioned(self.profiler.inverse_information[group_ids])[positions]]
        x = self.farthest.x[path_ids]
        if not path_ids.size:
            return path_ids, x
        paths = self._fix_at_endpoints(path_ids)
        with self.profiler.make_path_engine(paths) as engine:
            return path_ids, engine.run_newton(np.arange(len(path_ids)), paths.move_inside(x), REFINEMENT_STEPS).x

    def _fix_at_endpoints(self, path_ids: np.ndarray) -> ProfilePaths:
        paths = self.paths.get_rows(path_ids)
        return paths.fix_axis(self.farthest.x[path_ids][paths.axis_mask])

    def _exceeds_tolerance(self, advances: np.ndarray, path_ids: np.ndarray) -> np.ndarray:
        """Return whether each of `advances` along the axis is more than the error in its path's endpoint."""
        endpoints, origins = (x[path_ids][self.paths.axis_mask[path_ids]] for x in (self.farthest.x, self.origins))
        # An estimate with no standard error may have diverged, so the distance from it may overstate the scale.
        max_scales = np.where(self.standard_errors[path_ids] > 0, np.inf, np.abs(endpoints))
        return advances > ENDPOINT_RELATIVE_TOLERANCE * np.minimum(np.abs(endpoints - origins), max_scales)


def _is_ill_conditioned(covariances: np.ndarray) -> np.ndarray:
    """Return whether each of the matrices `covariances`, scaled to correlations, has a small positive eigenvalue."""
    se = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))
    se = np.where(se > 0, se, 1)
    eigenvalues = np.linalg.eigvalsh(covariances / se[:, :, None] / se[:, None])
    return ((eigenvalues > ZERO_EIGENVALUE_THRESHOLD) & (eigenvalues < ILL_CONDITIONED_EIGENVALUE_THRESHOLD)).any(1)
