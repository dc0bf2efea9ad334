"""Batches of instances that one compiled program can run, and a model of their running time."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxmle.backends import Backend, Jobs, Objective
from jaxmle.compiler.tracing.jaxprs import Program
from jaxmle.data.rows import get_rows
from jaxmle.optimizers.protocol import Instance
from jaxmle.problem import Problem
from jaxmle.problem.likelihood import Likelihood
from jaxmle.problem.prior import Prior
from jaxmle.runtime.objective import ObjectiveArgs, PopulationArgs, PriorArgs, get_objective
from jaxmle.specification import Layout

#: The assumed speed of one core, where a run costs `row_count * (parameter_count + 1) ** 2` units. It is a constant and
#: not a timing, because start counts and shard sizes follow from it and must be the same on every machine.
COST_UNITS_PER_SECOND = 40_000_000
#: The solver's own cost, in equivalent rows for each parameter. It dominates in a group with few rows.
SOLVER_ROWS_PER_PARAMETER = 10


@dataclass(frozen=True, eq=False)
class Batch:
    """Instances whose data have one shape. Several can share a group's data, with other bounds or arguments.

    Attributes:
        data: One array for each of the likelihood's columns, with groups as the first axis.
        term_mask: Which terms count, with shape (group_count, term_count), or None if all do.
        instance_ids: Each instance's number among all batches, in ascending order.
        data_indices: Each instance's index along the first axis of `data` and `term_mask`.
        lower: The lower bounds, with shape (instance_count, parameter_count).
        upper: The upper bounds, with the same shape.
        args: The objective's other arguments, with instances as the first axis.
    """

    likelihood: Likelihood
    prior: Prior | None
    layout: Layout
    data: tuple[np.ndarray, ...]
    term_mask: np.ndarray | None
    instance_ids: np.ndarray
    data_indices: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    args: ObjectiveArgs
    backend: Backend

    @property
    def programs(self) -> list[Program]:
        return [density.program for density in (self.likelihood, self.prior) if density is not None]

    @property
    def group_count(self) -> int:
        return len(self.data[0]) if self.data else 1

    @property
    def elements_per_group(self) -> int:
        """The number of array elements in one group's data and mask."""
        mask_size = 0 if self.term_mask is None else self.term_mask.shape[1]
        return sum(column[0].size for column in self.data) + mask_size

    @cached_property
    def objective(self) -> Objective:
        return get_objective(self.likelihood, self.prior, self.layout, self.term_mask is not None, self.args)

    def make_jobs(
        self, starts: Any = None, instance_indices: Any = None, criteria: Any = None, target: Any = None
    ) -> Jobs:
        """Return jobs for a back end. With no arguments, they only give the shapes of the inputs.

        Args:
            starts: Each job's start, with shape (job_count, parameter_count).
            instance_indices: The index of each job's instance in this batch.
            criteria: The `StoppingCriteria` of all the jobs.
            target: The solver's own arguments, with this batch's instances as the first axis.
        """
        fixed_values = [np.asarray(value, float)[None] for value in self.layout.fixed_values.values()]
        masks = [] if self.term_mask is None else [self.term_mask.reshape(-1, *self.likelihood.term_shape)]
        instances = Instance(self.lower, self.upper, self.args, target)
        data = (*fixed_values, *self.data, *masks)
        return Jobs(starts, instance_indices, instances, self.data_indices, data, criteria)


def make_batches(
    problem: Problem,
    group_ids: np.ndarray,
    lower: np.ndarray | None = None,
    upper: np.ndarray | None = None,
    *,
    pivot: np.ndarray | None = None,
    is_on_link_scale: bool = False,
    population: PopulationArgs | None = None,
) -> list[Batch]:
    """Return batches that hold one instance for each entry of `group_ids`, numbered in that order.

    Args:
        problem: The model and its data.
        group_ids: Each instance's group. A group may occur several times.
        lower: The lower bounds, with shape (instance_count, parameter_count). By default, those of each group.
        upper: The upper bounds, likewise.
        pivot: As in `ObjectiveArgs`.
        is_on_link_scale: As in `PriorArgs`, for all the instances.
        population: As in `ObjectiveArgs`.
    """
    lower = get_rows(problem.lower, group_ids) if lower is None else lower
    upper = get_rows(problem.upper, group_ids) if upper is None else upper
    prior_args = None
    if problem.prior:
        prior_args = PriorArgs(np.full(len(group_ids), is_on_link_scale), problem.get_prior_flags(group_ids))
    args = ObjectiveArgs(pivot, prior_args, population)
    return [
        Batch(
            likelihood=block.likelihood,
            prior=problem.prior,
            layout=problem.layout,
            data=block.data,
            term_mask=block.term_mask,
            instance_ids=instance_ids,
            data_indices=data_indices,
            lower=get_rows(lower, instance_ids),
            upper=get_rows(upper, instance_ids),
            args=get_rows(args, instance_ids),
            backend=problem.backend,
        )
        for block in problem.blocks
        for instance_ids, data_indices in [_find_block_instances(block.group_ids, group_ids)]
        if instance_ids.size
    ]


def _find_block_instances(block_ids: np.ndarray, group_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of those `group_ids` that are in the ascending `block_ids`, and their indices there."""
    if np.array_equal(block_ids, group_ids):
        return (np.arange(len(group_ids)),) * 2
    instance_ids = np.flatnonzero(np.isin(group_ids, block_ids))
    return instance_ids, np.searchsorted(block_ids, group_ids[instance_ids])


def estimate_run_seconds(likelihood: Likelihood, layout: Layout, run_count: int) -> float:
    """Return about how long one core takes for `run_count` runs on `likelihood`."""
    equivalent_row_count = likelihood.row_count + SOLVER_ROWS_PER_PARAMETER * layout.coordinate_count
    return run_count * equivalent_row_count * (layout.coordinate_count + 1) ** 2 / COST_UNITS_PER_SECOND


def estimate_problem_seconds(problem: Problem) -> float:
    """Return about how long one core takes for one start in every group."""
    return sum(estimate_run_seconds(block.likelihood, problem.layout, len(block.group_ids)) for block in problem.blocks)


def estimate_job_seconds(problem: Problem) -> float:
    """Return the same for all the groups of the input, if `problem` has a subset of them."""
    return estimate_problem_seconds(problem) * len(problem.groups.root) / len(problem.groups)
