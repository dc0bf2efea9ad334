"""What profile curves and intervals share: instances with one element fixed, their restarts, and the best maxima."""

import warnings
from collections.abc import Mapping
from numbers import Integral
from typing import Literal, NamedTuple

import numpy as np

from jaxmle.errors import ModelError, format_list, require_seed
from jaxmle.estimation.candidates import Candidates, find_segment_argmin
from jaxmle.estimation.refinement import Refiner
from jaxmle.estimation.roundoff import estimate_penalty
from jaxmle.estimation.start_spec import estimate_starts_per_second
from jaxmle.inference.deferred_errors import require_errors
from jaxmle.inference.fit_access import StackedMaxima, get_estimates, make_engine, rebuild_problem
from jaxmle.optimizers.continuation import IMPROVEMENT_TOLERANCE
from jaxmle.optimizers.protocol import RunResult, StoppingCriteria
from jaxmle.problem import Problem
from jaxmle.results import Fit
from jaxmle.runtime import Engine
from jaxmle.specification.bounds import move_inside
from jaxmle.status import Status

#: The step limit of a run is the first plus the second for each parameter. It is higher than a fit's, because Newton
#: refinement does not follow every run.
PROFILE_BASE_STEPS, PROFILE_STEPS_PER_PARAMETER = 1000, 100
#: In log-likelihood units. It is lower than a fit's, for the same reason.
PROFILE_MIN_CHANGE = 1e-6
#: A predicted start keeps this fraction of the previous point's distance from a bound, as a prediction can overshoot.
PREDICTION_BOUNDARY_FRACTION = 0.1

#: Even without random starts, a point on a profile restarts from this many of its group's best local maxima.
RESTART_OPTIMUM_COUNT = 3
#: In log-likelihood units. Those restarts skip a maximum this far below the best, as it is unlikely to overtake it.
MAX_RESTART_OPTIMUM_GAP = 5.0
#: The most random starts per point that "auto" takes in a small job.
MAX_AUTO_RESTARTS = 64
#: "auto" divides a second's worth of runs by this number per parameter: two endpoints, each checked about twice.
CHECKS_PER_PARAMETER = 4
#: The first start number of the random restarts. It is beyond a fit's own, so that they are new points.
RESTART_INDEX_OFFSET = 2**30
#: In ranks. A transferred start comes from this near the closest estimate, so that groups and rounds use different
#: sources.
SOURCE_RANK_RADIUS = 4

#: Replaces an infinite endpoint when it serves as a start. It is finite, and within `MAX_MAGNITUDE`.
INFINITE_START_FILL_VALUE = 1e30
#: The number of groups that the warning about higher maxima names, so that it stays readable.
MAX_LISTED_GROUPS = 3


class ProfilePaths(NamedTuple):
    """Profiles, each of one element in one group. Every array has the paths as its first axis.

    A path has coordinates of which its element is one, the *axis*. `pivot` selects them for a `Structure`.
    """

    group_ids: np.ndarray
    element_ids: np.ndarray
    pivot: np.ndarray
    axis_mask: np.ndarray  # paths by coordinates
    lower: np.ndarray  # paths by coordinates
    upper: np.ndarray

    @property
    def axis_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return self.lower[self.axis_mask], self.upper[self.axis_mask]

    def get_rows(self, path_ids: np.ndarray) -> ProfilePaths:
        return ProfilePaths(*(array[path_ids] for array in self))

    def fix_axis(self, values: np.ndarray) -> ProfilePaths:
        """Return the paths with both bounds of each axis equal to its entry of `values`."""
        lower, upper = (np.where(self.axis_mask, values[:, None], bound) for bound in (self.lower, self.upper))
        return self._replace(lower=lower, upper=upper)

    def move_inside(self, x: np.ndarray, previous_x: np.ndarray | None = None) -> np.ndarray:
        """Return the points `x`, with shape (paths, coordinates), moved just inside the bounds.

        Given `previous_x`, the step from there also obeys the fraction-to-the-boundary rule.
        """
        x = move_inside(x, self.lower, self.upper)
        if previous_x is None:
            return x
        with np.errstate(invalid="ignore"):  # NaN for an infinite bound, which `fmax` and `fmin` ignore
            step_lower = self.lower + PREDICTION_BOUNDARY_FRACTION * np.abs(previous_x - self.lower)
            step_upper = self.upper - PREDICTION_BOUNDARY_FRACTION * np.abs(previous_x - self.upper)
        return np.where(self.lower < self.upper, np.fmin(np.fmax(x, step_lower), step_upper), x)


class Profiler:
    """The state that the profiles of one fit share. A higher maximum that they find replaces its group's estimate.

    Args:
        fit: The fit, which is not modified.
        starts: As in `profile`.
        seed: As in `profile`.
        group_ids: The groups to profile. The default is all that did not fail.
        problem: The problem to profile, in place of the one that is rebuilt from `fit`.

    Attributes:
        estimates: The current estimates, with shape (groups, elements).
        standard_errors: Their standard errors.
        is_regular: Whether each group has a finite maximum. Otherwise, higher points are to be expected.
        has_finite_limit: Whether a group has undetermined parameters, and a regular maximum in the others.
        is_diverging: For each group and element, whether it diverges, or is undetermined as another does.
        improvements: For each group whose estimate was replaced, the increase in the objective.
        element_pivots: For each element, the pivot at which it is a coordinate.
        element_axes: For each element, the index of that coordinate.
    """

    def __init__(
        self,
        fit: Fit,
        starts: int | Literal["auto"],
        seed: int,
        group_ids: np.ndarray | None = None,
        problem: Problem | None = None,
    ) -> None:
        if not (starts == "auto" if isinstance(starts, str) else isinstance(starts, Integral) and int(starts) >= 0):
            raise ModelError(f'`starts` must be "auto" or a non-negative integer, not {starts!r}.')
        fit = require_errors(fit)
        self.problem = problem or rebuild_problem(fit, require_seed(seed), group_ids)
        self.layout = self.problem.layout
        self.optima = StackedMaxima.from_fit(fit)
        self.estimates = get_estimates(fit)
        self.standard_errors = fit.arrays.standard_errors.copy()
        self.inverse_information = fit.arrays.inverse_information
        self.is_regular = ~fit.arrays.is_unbounded
        self.has_finite_limit = fit.arrays.is_unidentified.any(1) & np.isfinite(self.standard_errors).any(1)
        self.is_diverging = fit.arrays.is_unidentified & fit.arrays.is_unbounded[:, None]
        self.improvements: dict[int, float] = {}
        self.element_pivots, self.element_axes = np.array(list(self.layout.iterate_pivots())).T
        max_steps = PROFILE_BASE_STEPS + PROFILE_STEPS_PER_PARAMETER * self.layout.coordinate_count
        self.criteria = StoppingCriteria(max_steps, PROFILE_MIN_CHANGE)
        auto_count = min(
            estimate_starts_per_second(self.problem) // (CHECKS_PER_PARAMETER * self.layout.coordinate_count),
            MAX_AUTO_RESTARTS,
        )
        self.random_start_count = auto_count if starts == "auto" else int(starts)

    def make_paths(self, group_ids: np.ndarray, element_ids: np.ndarray) -> ProfilePaths:
        """Return a path for each pair of entries of `group_ids` and `element_ids`."""
        pivot, axes = self.element_pivots[element_ids], self.element_axes[element_ids]
        lower, upper = self.problem.lower[group_ids], self.problem.upper[group_ids]
        for name, structure in self.layout.structures.items():
            boxes = np.array([structure.compute_coordinate_bounds(index) for index in range(pivot.max(initial=0) + 1)])[
                pivot
            ]
            lower[:, self.layout.coordinate_slices[name]], upper[:, self.layout.coordinate_slices[name]] = (
                boxes[:, 0],
                boxes[:, 1],
            )
        return ProfilePaths(
            group_ids, element_ids, pivot, axes[:, None] == np.arange(self.layout.coordinate_count), lower, upper
        )

    def make_fixed_paths(self, group_ids: np.ndarray, fixed_values: Mapping[int, np.ndarray]) -> ProfilePaths:
        """Return a path for each of `group_ids`, with each element of `fixed_values` fixed at its entry there.

        The elements must be coordinates at one pivot. The axis is one that has the largest.
        """
        axis_element_id = max(fixed_values, key=self.element_pivots.__getitem__)
        paths = self.make_paths(group_ids, np.full(len(group_ids), axis_element_id))
        for element_id, values in fixed_values.items():
            paths.lower[:, self.element_axes[element_id]] = paths.upper[:, self.element_axes[element_id]] = values
        return paths

    def make_path_engine(self, paths: ProfilePaths) -> Engine:
        """Return an engine with an instance for each of `paths`."""
        pivot = paths.pivot if self.layout.structures else None
        return make_engine(self.problem, paths.group_ids, paths.lower, paths.upper, pivot)

    def get_estimate_coordinates(self, paths: ProfilePaths) -> np.ndarray:
        """Return each path's estimate in that path's coordinates."""
        return self.layout.compute_coordinates(self.estimates[paths.group_ids], paths.pivot)

    def is_improvement(self, group_ids: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return whether each of the negative log-likelihoods `values` is better than its group's regular maximum."""
        return self.is_regular[group_ids] & (values < self.optima.get_best_values(group_ids) - IMPROVEMENT_TOLERANCE)

    def update_estimates(self, paths: ProfilePaths, points: RunResult) -> np.ndarray:
        """Optimize from the `points` on `paths` that improve on their group's estimate, and adopt the new maxima.

        Returns:
            The groups that had such a point.
        """
        path_ids = np.flatnonzero(self.is_improvement(paths.group_ids, points.value))
        if not path_ids.size:
            return path_ids
        path_ids = path_ids[find_segment_argmin(paths.group_ids[path_ids], points.value[path_ids])]
        group_ids, layout, problem = paths.group_ids[path_ids], self.layout, self.problem
        x = np.nan_to_num(points.x[path_ids], posinf=INFINITE_START_FILL_VALUE, neginf=-INFINITE_START_FILL_VALUE)
        x = layout.compute_coordinates(layout.compute_elements(x, paths.pivot[path_ids]))
        starts = problem.start_sampler.move_inside_bounds(group_ids, x[:, None])[:, 0]
        with make_engine(problem, np.arange(len(problem.groups))) as engine:
            result = engine.run_bfgs(group_ids, starts, self.criteria)
            candidates = Candidates.create_empty(len(group_ids), 1, layout.coordinate_count)
            candidates.x[:, 0], candidates.value[:, 0] = result.x, np.fmin(result.value, points.value[path_ids])
            refined = Refiner(engine, problem.lower, problem.upper, False).refine_candidates(group_ids, candidates)
            penalties = estimate_penalty(engine, group_ids, refined.maxima.x[:, 0])

        new_optima = StackedMaxima(
            group_ids, layout.compute_elements(refined.maxima.x[:, 0]), refined.maxima.value[:, 0]
        )
        improvements = self.optima.get_best_values(group_ids) - new_optima.value
        is_adopted = np.isin(refined.status, [Status.CONVERGED, Status.MAX_STEPS])
        is_adopted &= improvements > IMPROVEMENT_TOLERANCE + penalties
        self.is_regular[group_ids[~is_adopted]] = False  # a singularity or rounding error, which a profile must ignore
        adopted_ids = group_ids[is_adopted]
        self.estimates[adopted_ids] = new_optima.elements[is_adopted]
        self.standard_errors[adopted_ids] = refined.uncertainty.standard_errors[is_adopted]
        for group_id, improvement in zip(adopted_ids.tolist(), improvements[is_adopted], strict=True):
            self.improvements[group_id] = self.improvements.get(group_id, 0) + improvement
        indices = self.optima.find_best_indices(adopted_ids)
        self.optima = StackedMaxima(
            *(np.insert(old, indices, new[is_adopted], 0) for old, new in zip(self.optima, new_optima, strict=True))
        )
        return group_ids

    def warn_about_improvements(self) -> None:
        """Issue one warning for all groups whose estimate was replaced, attributed to the public function's caller."""
        if self.improvements:
            descriptions = [
                f"{self.problem.groups.describe_group(group_id)} (by {improvement:.3g})"
                for group_id, improvement in self.improvements.items()
            ]
            warnings.warn(
                "Profiling found a higher maximum than the fit did, and uses it, for "
                f"{format_list(descriptions, MAX_LISTED_GROUPS)}. Fit again with more `starts`.",
                stacklevel=3,
            )

    def make_restarts(self, paths: ProfilePaths, round_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return starts from which the nuisance parameters of `paths`, whose axes are fixed, may reach a better value.

        They are the group's local maxima, another group's estimate and random starts. The last two vary with
        `round_index`. A group with a singularity gets none.

        Returns:
            Each start's path index, in ascending order, and the starts with shape (starts, coordinates).
        """
        layout, group_ids, random_count = self.layout, paths.group_ids, self.random_start_count
        optimum_path_ids, optimum_starts = self._select_optimum_starts(group_ids)
        transferred_starts = self._select_transferred_starts(paths, round_index)
        start_indices = np.arange(random_count) + RESTART_INDEX_OFFSET + round_index * random_count
        random_starts = layout.compute_elements(
            self.problem.start_sampler.sample_random_starts(group_ids, start_indices).reshape(
                -1, layout.coordinate_count
            )
        )

        path_ids = np.concatenate(
            [optimum_path_ids, np.arange(len(transferred_starts)), np.arange(len(group_ids)).repeat(random_count)]
        )
        order = np.argsort(path_ids, kind="stable")
        order = order[(self.is_regular | self.has_finite_limit)[group_ids[path_ids[order]]]]
        path_ids, elements = path_ids[order], np.concatenate([optimum_starts, transferred_starts, random_starts])[order]
        return path_ids, paths.get_rows(path_ids).move_inside(
            layout.compute_coordinates(elements, paths.pivot[path_ids])
        )

    def _select_optimum_starts(self, group_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return indices into `group_ids`, and for each the elements of a local maximum of that group."""
        optima = self.optima
        path_ids, optimum_ids = find_matching_pairs(group_ids, optima.group_ids)
        pair_group_ids = group_ids[path_ids]
        ranks = optimum_ids - optima.find_best_indices(pair_group_ids)
        gaps = optima.value[optimum_ids] - optima.get_best_values(pair_group_ids)
        is_multimodal = optima.count_per_group(pair_group_ids) > 1
        is_competitive = (ranks < RESTART_OPTIMUM_COUNT) & (gaps < MAX_RESTART_OPTIMUM_GAP) & is_multimodal
        is_selected = (ranks < self.random_start_count) | is_competitive
        return path_ids[is_selected], optima.elements[optimum_ids[is_selected]]

    def _select_transferred_starts(self, paths: ProfilePaths, round_index: int) -> np.ndarray:
        """Return, for each path, the estimate of a group whose value of the path's element is near the fixed one.

        The result has shape (paths, elements), or no rows if there is only one source group.
        """
        source_estimates = self.estimates[self.problem.start_sampler.select_source_groups(self.problem.valid_groups)]
        if len(source_estimates) <= 1:
            return source_estimates[:0]
        window_size = 2 * SOURCE_RANK_RADIUS + 1
        phases = (self.problem.groups.hashes[paths.group_ids] % window_size).astype(int)
        rank_offsets = (phases + SOURCE_RANK_RADIUS * round_index) % window_size - SOURCE_RANK_RADIUS
        source_ids, (fixed_values, _) = np.zeros(len(paths.group_ids), int), paths.axis_bounds
        for element_id in np.unique(paths.element_ids):
            has_element = paths.element_ids == element_id
            order = np.argsort(source_estimates[:, element_id], kind="stable")
            ranks = np.searchsorted(source_estimates[order, element_id], fixed_values[has_element])
            source_ids[has_element] = order[np.clip(ranks + rank_offsets[has_element], 0, len(order) - 1)]
        return source_estimates[source_ids]


def find_matching_pairs(keys: np.ndarray, sorted_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices `i` and `j` of all pairs with `keys[i] == sorted_keys[j]`, sorted by `i`: an inner join."""
    first_matches = np.searchsorted(sorted_keys, keys)
    match_counts = np.searchsorted(sorted_keys, keys, side="right") - first_matches
    key_indices = np.repeat(np.arange(len(keys)), match_counts)
    shifts = first_matches - np.cumsum(match_counts) + match_counts
    return key_indices, np.arange(len(key_indices)) + shifts[key_indices]
