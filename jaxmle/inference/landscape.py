"""The optimizer trajectories, end points and profile grids that figures show. A fit does not store them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxmle.estimation.candidates import find_segment_argmin
from jaxmle.inference.fit_access import make_engine
from jaxmle.inference.profiler import Profiler
from jaxmle.optimizers.protocol import RunResult, StoppingCriteria

#: A trajectory records each of this many first steps, in which a run moves farthest.
DENSE_STEP_COUNT = 50
#: After those, each record is later by this fraction of the steps so far, because each one repeats the run.
STEP_GROWTH_FRACTION = 0.25


class Trajectories(NamedTuple):
    """The recorded points of several runs. A run that has stopped repeats its last point."""

    elements: np.ndarray  # steps by runs by elements
    objective: np.ndarray  # steps by runs: the log-likelihood, with any prior


def record_trajectories(profiler: Profiler, group_id: int, starts: np.ndarray) -> Trajectories:
    """Record the BFGS runs of one group from `starts`, which have shape (runs, coordinates) and NaN for a random entry.

    Runs are deterministic, so the same jobs are repeated with an increasing `max_steps`.
    """
    problem, criteria, group_ids = profiler.problem, profiler.criteria, np.array([group_id])
    starts = problem.start_sampler.complete_starts(group_ids, np.arange(len(starts)), starts)[0]
    instance_ids, step_count = np.zeros(len(starts), int), 0
    results: list[RunResult] = []
    with make_engine(problem, group_ids) as engine:
        while step_count <= criteria.max_steps and (not results or results[-1].reached_max_steps.any()):
            results.append(engine.run_bfgs(instance_ids, starts, StoppingCriteria(step_count, criteria.min_change)))
            step_count += 1 if step_count < DENSE_STEP_COUNT else int(STEP_GROWTH_FRACTION * step_count)
    elements = np.array([problem.layout.compute_elements(result.x) for result in results])
    return Trajectories(elements, -np.array([result.value for result in results]))


def compute_optimality_gaps(profiler: Profiler, group_ids: np.ndarray, start_count: int) -> np.ndarray:
    """Return how far below the fit's maximum the runs from each group's first `start_count` random starts end.

    The result has shape (groups, start_count). It is infinite for a run that finds no finite log-likelihood.
    """
    problem = profiler.problem
    starts = problem.start_sampler.sample_random_starts(group_ids, np.arange(start_count)).reshape(
        -1, problem.layout.coordinate_count
    )
    with make_engine(problem, group_ids) as engine:
        values = engine.run_bfgs(np.arange(len(group_ids)).repeat(start_count), starts, profiler.criteria).value
    values = np.where(np.isfinite(values), values, np.inf).reshape(-1, start_count)
    return values - profiler.optima.get_best_values(group_ids)[:, None]


def compute_profile_grid(profiler: Profiler, group_id: int, fixed_values: Mapping[int, np.ndarray]) -> np.ndarray:
    """Return the profile log-likelihood of one group at each point of a grid, or NaN where it is not finite.

    Args:
        profiler: The profiler of the fit.
        group_id: The group.
        fixed_values: By element index, the element's value at each point, with shape (points,). The objective is
            maximized over the other elements.
    """
    point_count = len(next(iter(fixed_values.values())))
    grid_paths = profiler.make_fixed_paths(np.full(point_count, group_id), fixed_values)
    path_ids, starts = np.arange(point_count), grid_paths.move_inside(profiler.get_estimate_coordinates(grid_paths))
    if (grid_paths.lower < grid_paths.upper).any():
        restart_path_ids, restarts = profiler.make_restarts(grid_paths, 0)
        path_ids, starts = np.concatenate([path_ids, restart_path_ids]), np.concatenate([starts, restarts])
    order = np.argsort(path_ids, kind="stable")
    with profiler.make_path_engine(grid_paths) as engine:
        values = engine.run_bfgs(path_ids[order], starts[order], profiler.criteria).value
    best_values = values[find_segment_argmin(path_ids[order], values)]
    return np.where(np.isfinite(best_values), -best_values, np.nan)
