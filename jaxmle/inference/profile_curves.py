"""Profile likelihoods: the objective maximized over the nuisance parameters, on a grid of one or two elements."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmle.errors import ModelError, format_list, suggest_alternatives
from jaxmle.estimation.accurate_region import confine_bounds
from jaxmle.estimation.candidates import LOGLIK_TOLERANCE, find_segment_argmin
from jaxmle.estimation.refinement import LONG_REFINEMENT_STEPS
from jaxmle.estimation.report import make_point_columns
from jaxmle.estimation.roundoff import estimate_penalty
from jaxmle.inference.fit_access import compute_critical_value, make_keyed_frame
from jaxmle.inference.profile_endpoints import MAX_ENDPOINT_ROUNDOFF, find_endpoints
from jaxmle.inference.profiler import ProfilePaths, Profiler
from jaxmle.inference.shared_profiles import compute_shared_profile
from jaxmle.optimizers.newton import estimate_roundoff
from jaxmle.optimizers.protocol import RunResult, StoppingCriteria
from jaxmle.results import Fit
from jaxmle.results.fit import require_fit
from jaxmle.runtime import Engine
from jaxmle.specification.bounds import move_inside
from jaxmle.specification.layout import make_element_labels
from jaxmle.specification.parameter import convert_to_floats

#: A default grid has at least its two endpoints and the estimate.
MIN_GRID_SIZE = 3
#: An infinite side of a default grid is this many times as long as the finite side, so that the asymmetry shows.
UNBOUNDED_EXTENT_FACTOR = 3
#: In log-likelihood units. A restart must improve a point by this much, or neighbors would exchange rounding errors.
MIN_RESTART_IMPROVEMENT = LOGLIK_TOLERANCE / 10
#: The most random starts per point that "auto" takes for two parameters, whose many points also restart each other.
MAX_GRID_AUTO_RESTARTS = 4


def profile(
    fit: Fit,
    name: str | Sequence[str],
    values: ArrayLike | Sequence[ArrayLike | None] | None = None,
    *,
    points: int = 41,
    level: float = 0.999,
    starts: int | Literal["auto"] = "auto",
    seed: int = 0,
) -> pd.DataFrame:
    """Compute the profile likelihood: fix one or two parameters on a grid of values, and maximize over the others.

    Args:
        fit: The result of `fit`.
        name: The parameter, or one element of it, such as "b[2]". A list of two gives a grid of every pair of values.
        values: The values at which to fix it, in every group. By default each group gets a grid that includes its
            estimate. For two parameters it is a pair, with the values of each or None.
        points: The size of that grid along each parameter.
        level: The confidence level of the profile likelihood interval, or of the joint region, that the grid spans.
        starts: The number of random starts for the other parameters at each value. "auto" spends a few seconds on them.
        seed: The seed of the random starts.

    Returns:
        A frame with the group keys, every parameter, `loglik`, with a prior `logpost`, and `drop`, the difference
        from the maximum. It has no rows for a group that failed, or for a value outside a group's bounds.

    Warns:
        UserWarning: If it finds a higher maximum than the fit did. `drop` is then relative to that maximum.
    """
    element_ids, drop = find_element_indices(require_fit(fit), name), compute_critical_value(level) ** 2 / 2
    if not isinstance(points, Integral) or points < MIN_GRID_SIZE:
        raise ModelError(f"`points` must be an integer of at least {MIN_GRID_SIZE}, not {points!r}.")
    if "drop" in fit.model.params:
        raise ModelError("Rename the parameter 'drop': the result of `profile` has a column of that name.")
    axis_values = _parse_axis_values(values, len(element_ids))
    if fit.arrays.shared:
        return compute_shared_profile(fit, element_ids, axis_values[0], points, math.sqrt(2 * drop), starts, seed)
    profiler = Profiler(fit, starts, seed)
    if len(element_ids) == 2:
        drop = compute_joint_drop(level)
        if starts == "auto":
            profiler.random_start_count = min(profiler.random_start_count, MAX_GRID_AUTO_RESTARTS)
    if not (chunks := compute_profiles(profiler, dict(zip(element_ids, axis_values, strict=True)), points, drop)):
        raise ModelError(f"No entry of `values` is within the bounds of {name!r}: {values}.")
    profiler.warn_about_improvements()
    return pd.concat(
        [make_keyed_frame(fit.index, group_ids, columns | {"drop": drops}) for group_ids, columns, drops in chunks],
        ignore_index=True,
    )


def compute_joint_drop(level: float) -> float:
    """Return the drop that bounds a confidence region of two parameters: half the chi-square quantile with 2 df."""
    return -math.log1p(-level)


def compute_profiles(
    profiler: Profiler, axis_values: Mapping[int, np.ndarray | None], point_count: int, drop: float
) -> list[tuple[np.ndarray, dict[str, np.ndarray], np.ndarray]]:
    """Return, for each chunk of groups, each point's group, its columns, and its difference from the maximum.

    The points are the product, in C order, of the sorted `axis_values`, whose keys are element indices. For None, each
    group has `point_count` values that span the interval in which that element's profile is within `drop` of the
    maximum.
    """
    chunks, shape = [], [point_count if values is None else len(values) for values in axis_values.values()]
    for group_ids in profiler.problem.split_valid_groups(math.prod(shape) + 1):
        positions, *axis_indices = np.indices((len(group_ids), *shape))
        is_included, fixed_values = np.ones(positions.shape, bool), {}
        for (element_id, values), indices in zip(axis_values.items(), axis_indices, strict=True):
            if values is None:
                grids = _make_grids(profiler, group_ids, element_id, point_count, drop)
            else:
                grids = np.tile(values, (len(group_ids), 1))
            lower, upper = profiler.make_paths(group_ids, np.full(len(group_ids), element_id)).axis_bounds
            is_valid = (lower[:, None] <= grids) & (grids <= upper[:, None]) & np.isfinite(grids)
            is_valid[:, 1:] &= grids[:, 1:] != grids[:, :-1]
            is_included &= is_valid[positions, indices]
            fixed_values[element_id] = grids[positions, indices]
        if is_included.any():
            fixed_values = {element_id: values[is_included] for element_id, values in fixed_values.items()}
            paths = profiler.make_fixed_paths(group_ids[positions[is_included]], fixed_values)
            best = _optimize_nuisance_parameters(profiler, paths, _list_neighbors(is_included))
            profiler.update_estimates(paths, best)
            columns = make_point_columns(profiler.problem, paths.group_ids, best.x, best.value, paths.pivot)
            drops = best.value - profiler.optima.get_best_values(paths.group_ids)
            chunks.append((paths.group_ids, columns, drops))
    return chunks


def find_element_indices(fit: Fit, names: Any) -> list[int]:
    """Return the index of each element in `names`, one name or a pair, or raise `ModelError` if it has no profile."""
    if isinstance(names, str):
        return [_find_element_index(fit, names)]
    if not isinstance(names, list | tuple) or len(names) != 2 or not all(isinstance(name, str) for name in names):
        raise ModelError(f"`name` must be the name of one parameter or element, or a list of two, not {names!r}.")
    if names[0] == names[1]:
        raise ModelError(f"A profile of two parameters needs two different names, but both are {names[0]!r}.")
    element_ids, layout = [_find_element_index(fit, name) for name in names], fit.model.layout
    structure_ids = [range(len(layout.element_labels))[layout.element_slices[name]] for name in layout.structures]
    if all(any(element_id in ids for ids in structure_ids) for element_id in element_ids):
        raise ModelError(f"At most one of {names} can be an element of a Simplex, Ordered or Covariance.")
    return element_ids


def _parse_axis_values(values: Any, axis_count: int) -> list[np.ndarray | None]:
    """Return the argument `values` of `profile` as a sorted array, or None, for each axis."""
    if values is None or axis_count == 1:
        values = [values] * axis_count
    elif not isinstance(values, list | tuple | np.ndarray) or len(values) != axis_count:
        raise ModelError("For two parameters, `values` must be a pair: the values of each, or None for its default.")
    return [None if entry is None else np.unique(convert_to_floats(entry, "`values`")) for entry in values]


def _find_element_index(fit: Fit, name: str) -> int:
    element_labels, free_labels = fit.model.layout.element_labels, fit.model.layout.free_labels
    param = fit.model.params.get(name)
    if (param is not None and param.is_fixed) or (name in element_labels and name not in free_labels):
        raise ModelError(f"Parameter {name!r} is fixed, so it has no profile.")
    if param is not None and param.dims:
        raise ModelError(
            f"`name` must be one element of the array {name!r}: {format_list(make_element_labels(name, param.dims))}."
        )
    if name not in element_labels:
        raise ModelError(f"The model has no free parameter {name!r}. {suggest_alternatives(name, free_labels)}")
    return element_labels.index(name)


def _make_grids(
    profiler: Profiler, group_ids: np.ndarray, element_id: int, point_count: int, drop: float
) -> np.ndarray:
    """Return an evenly spaced grid across each group's profile interval, with shape (groups, point_count).

    The interior point that is nearest to the estimate is moved onto it.
    """
    paths = profiler.make_paths(np.repeat(group_ids, 2), np.full(2 * len(group_ids), element_id))
    endpoints = find_endpoints(profiler, paths, np.tile([-1, 1], len(group_ids)), drop).reshape(-1, 2)
    centers, is_finite = profiler.estimates[group_ids, element_id, None], np.isfinite(endpoints)
    finite_extent = np.where(is_finite, np.abs(endpoints - centers), 0).max(1, keepdims=True)
    extent = UNBOUNDED_EXTENT_FACTOR * np.where(finite_extent > 0, finite_extent, np.abs(centers) + 1)
    lower, upper = np.where(is_finite, endpoints, centers + [-1, 1] * extent).T
    grids = np.linspace(lower, upper, point_count, axis=1)
    rows = np.flatnonzero((lower < centers[:, 0]) & (centers[:, 0] < upper))
    grids[rows, 1 + np.abs(grids - centers)[rows, 1:-1].argmin(1)] = centers[rows, 0]
    return grids


def _optimize_nuisance_parameters(profiler: Profiler, paths: ProfilePaths, neighbors: np.ndarray) -> RunResult:
    """Return the best point of each of `paths`, whose axes are fixed. `neighbors` are from `_list_neighbors`.

    BFGS runs from the estimate, from restarts, and then from the best points of the neighbors on the grid until none
    improves. Newton refinement follows.
    """
    all_ids = np.arange(len(paths.group_ids))
    starts = paths.move_inside(profiler.get_estimate_coordinates(paths))
    with profiler.make_path_engine(paths) as engine:
        best, best_penalties = _run_confined(engine, paths, all_ids, starts, profiler.criteria)
        best.value[np.isnan(best.value)] = np.inf
        path_ids, starts = profiler.make_restarts(paths, 0)
        for iteration in range(len(all_ids)):  # enough for an improvement to cross the whole grid
            result, penalties = _run_confined(engine, paths, path_ids, starts, profiler.criteria)
            values, thresholds = result.value + penalties, best.value + best_penalties - MIN_RESTART_IMPROVEMENT
            job_ids = find_segment_argmin(path_ids, values)
            job_ids = job_ids[values[job_ids] < thresholds[path_ids[job_ids]]]
            best.set_rows(path_ids[job_ids], result.get_rows(job_ids))
            best_penalties[path_ids[job_ids]] = penalties[job_ids]
            path_ids, source_ids = _find_neighbors(neighbors, path_ids[job_ids] if iteration else all_ids)
            if not path_ids.size:
                break
            starts = paths.get_rows(path_ids).move_inside(best.x[source_ids])
        refined = engine.run_newton(all_ids, best.x, LONG_REFINEMENT_STEPS)._replace(hessian=None, optimality=None)
        extra_penalties = np.maximum(estimate_penalty(engine, all_ids, refined.x) - best_penalties, 0)
    is_accepted = refined.value + extra_penalties <= best.value + estimate_roundoff(best.value)
    best.set_rows(is_accepted, refined.get_rows(is_accepted))
    return best


@np.errstate(all="ignore")  # a profile can reach extreme values
def _run_confined(
    engine: Engine, paths: ProfilePaths, path_ids: np.ndarray, starts: np.ndarray, criteria: StoppingCriteria
) -> tuple[RunResult, np.ndarray]:
    """Return BFGS runs from `starts` and their rounding penalties. One that ends in rounding error is confined."""
    result = engine.run_bfgs(path_ids, starts, criteria)
    penalties = estimate_penalty(engine, path_ids, result.x)
    if (rows := np.flatnonzero(penalties > MAX_ENDPOINT_ROUNDOFF)).size:
        path_ids, starts, paths = path_ids[rows], starts[rows], paths.get_rows(path_ids[rows])
        bounds = confine_bounds(engine, path_ids, starts, result.x[rows], paths.lower, paths.upper, paths.axis_mask)
        confined = engine.derive_engine(path_ids, *bounds)
        result.set_rows(rows, confined.run_bfgs(np.arange(len(rows)), move_inside(starts, *bounds), criteria))
        penalties[rows] = estimate_penalty(engine, path_ids, result.x[rows])
    return result, penalties


def _list_neighbors(is_included: np.ndarray) -> np.ndarray:
    """Return each grid point's neighbors on both sides along each axis, with shape (points, sides), or -1 for none.

    `is_included` has the axes (groups, *grid_shape). The points are its true entries, in C order.
    """
    point_ids = np.full(is_included.shape, -1)
    point_ids[is_included] = np.arange(is_included.sum())
    point_ids = np.pad(point_ids, 1, constant_values=-1)
    shifted_ids = [np.roll(point_ids, shift, axis) for axis in range(1, point_ids.ndim) for shift in (1, -1)]
    return np.stack([ids[point_ids >= 0] for ids in shifted_ids], axis=1)


def _find_neighbors(neighbors: np.ndarray, source_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted indices of the `neighbors` of `source_ids`, and the source of each."""
    neighbor_ids, source_ids = neighbors[source_ids].ravel(), source_ids.repeat(neighbors.shape[1])
    order = np.argsort(neighbor_ids, kind="stable")
    order = order[neighbor_ids[order] >= 0]
    return neighbor_ids[order], source_ids[order]
