"""Determine which observations a model scores."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.data import Table
from jaxmle.errors import ModelError
from jaxmle.problem import Problem
from jaxmle.problem.masked_terms import count_table_row_observations
from jaxmle.results import Fit
from jaxmle.specification import TrialModel

#: The relative difference that rounding can cause between two sums of the same fractional weights.
COUNT_TOLERANCE = 1e-12


def require_same_observations(problems: Mapping[str, Problem]) -> None:
    """Raise `ModelError` if `problems` differ in their task's responses, observation counts or scored rows."""
    row_counts = {name: count_row_observations(problem) for name, problem in problems.items()}
    group_counts = {
        name: np.bincount(problem.groups.row_group_ids, row_counts[name])
        if problem.model.n_obs is None and problem.model.weights is None
        else problem.n_obs
        for name, problem in problems.items()
    }
    for first_name, second_name in pairwise(problems):
        first, second = problems[first_name], problems[second_name]
        groups = first.groups
        prefix = f"Models {first_name!r} and {second_name!r} must score the same observations, but"
        if isinstance(first.model, TrialModel) and isinstance(second.model, TrialModel):
            first_responses, second_responses = sorted(first.model.task.responses), sorted(second.model.task.responses)
            if first_responses != second_responses:
                raise ModelError(
                    f"{prefix} one scores {first_responses} and the other {second_responses}. Give them the same task."
                )

        valid_groups = np.intersect1d(first.valid_groups, second.valid_groups)
        first_counts, second_counts = group_counts[first_name], group_counts[second_name]
        if (differing_groups := valid_groups[_flag_different_counts(first_counts, second_counts)[valid_groups]]).size:
            group_id = differing_groups[0]
            raise ModelError(
                f"{prefix} for {groups.describe_group(group_id)} one scores {first_counts[group_id]:g} and the other "
                f"{second_counts[group_id]:g}. Exclude the same observations from both. If a count is wrong, give "
                "that model `n_obs`."
            )

        if all(problem.model.n_obs is None and has_term_per_row(problem) for problem in (first, second)):
            aligned_counts = _align_counts(row_counts[second_name], second.groups.table, groups.table)
            is_different = (row_counts[first_name] != aligned_counts) & np.isin(groups.row_group_ids, valid_groups)
            if (differing_rows := np.flatnonzero(is_different)).size:
                raise ModelError(
                    f"{prefix} they differ in {groups.describe_row(differing_rows[0])}. Exclude the same "
                    "observations from both."
                )


def require_comparable_fits(fits: Mapping[str, Any]) -> None:
    """Raise `ModelError` unless all of `fits` are a `Fit`, with the same groups and observation counts."""
    for name, fit in fits.items():
        if not isinstance(fit, Fit):
            raise ModelError(f"Expected only models or only fits, but {name!r} is a {type(fit).__name__} among fits.")
    for (first_name, first), (second_name, second) in pairwise(fits.items()):
        prefix = f"Fits {first_name!r} and {second_name!r} must score the same observations, but"
        if first.by != second.by or not first.index.equals(second.index):
            raise ModelError(f"{prefix} their groups differ.")
        first_counts, second_counts = first.arrays.n_obs, second.arrays.n_obs
        is_different = (
            _flag_different_counts(first_counts, second_counts) & ~first.arrays.is_failed & ~second.arrays.is_failed
        )
        if is_different[group_id := is_different.argmax()]:
            group = f" for group {first.index[[group_id]].tolist()[0]!r}" * bool(first.by)
            raise ModelError(
                f"{prefix}{group} one scores {first_counts[group_id]:g} and the other {second_counts[group_id]:g}."
            )


def has_term_per_row(problem: Problem) -> bool:
    """Return whether the first axis of the likelihood's terms has one entry for each row."""
    return all(block.likelihood.term_shape[:1] == (block.likelihood.row_count,) for block in problem.blocks)


def count_row_observations(problem: Problem) -> np.ndarray:
    """Return the number of scored observations in each row of the table, with shape (rows,). It ignores weights."""
    if problem.response_counts is not None:
        return problem.response_counts
    with use_standard_settings():
        return count_table_row_observations(problem.block_builder, problem.blocks)


def _flag_different_counts(counts: np.ndarray, other_counts: np.ndarray) -> np.ndarray:
    return ~np.isclose(counts, other_counts, rtol=COUNT_TOLERANCE, atol=0)


def _align_counts(row_counts: np.ndarray, table: Table, other_table: Table) -> np.ndarray:
    """Reindex the `row_counts` of `table` to `other_table`, which may keep other empty rows of the same input."""
    counts = np.zeros(table.row_count + table.dropped_rows.size, row_counts.dtype)
    counts[table.source_row_indices] = row_counts
    return counts[other_table.source_row_indices]
