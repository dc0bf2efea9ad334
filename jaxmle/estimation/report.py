"""Assemble the estimates into a `Fit`, and diagnose the groups that have none."""

from typing import Any, NamedTuple

import numpy as np

from jaxmle.backends import SelectedBackend
from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.data.rows import collapse_broadcast_axes
from jaxmle.errors import DataError, ModelError, format_list
from jaxmle.estimation.evidence import compute_log_evidence
from jaxmle.estimation.refinement import Estimates
from jaxmle.problem import Problem
from jaxmle.results import Fit
from jaxmle.results.fit_arrays import FitArrays, LocalMaxima
from jaxmle.results.group_keys import GroupKeys
from jaxmle.status import Status


class EstimationResult(NamedTuple):
    """The result of the search and the refinement."""

    problem: Problem  # without the groups whose likelihood was not finite at any start
    estimates: Estimates  # of its valid groups
    start_counts: np.ndarray  # of every group
    backend: SelectedBackend


def diagnose_infeasible_group(
    problem: Problem, group_id: int, start_count: int, has_infinite_loglik: bool
) -> DataError | ModelError:
    """Return an error with the likeliest reason that a group's log-likelihood was not finite at any start.

    Args:
        problem: The model and its groups.
        group_id: The group that failed.
        start_count: The number of starts that were tried.
        has_infinite_loglik: Whether the log-likelihood was +inf at any of them, as opposed to NaN or -inf at all.
    """
    groups, group_data = problem.groups, problem.groups.get_group_data(group_id)
    for column in problem.block_builder.longest_likelihood.columns:
        values = group_data[column.name]
        if (nonfinite_indices := np.argwhere(~np.isfinite(values))).size:
            first_index = tuple(nonfinite_indices[0])
            description = "a missing value" if np.isnan(values[first_index]) else "an infinite value"
            return DataError(
                f"Column {column.name!r} has {description} in {groups.describe_position(group_id, first_index[0])}."
            )
    quantity = "log-likelihood" if problem.prior is None else "log-likelihood or the log prior"
    symptom = (
        f"The {quantity} of {groups.describe_group(group_id)} is {'+inf' if has_infinite_loglik else 'NaN or -inf'}"
    )
    block = next(
        block.take_groups(block.group_ids == group_id) for block in problem.blocks if group_id in block.group_ids
    )
    with use_standard_settings():
        is_term_infeasible = ~np.isfinite(problem.block_builder.probe_terms(block)[0]).any(0)
    if (
        0 < is_term_infeasible.sum() < block.term_counts[0]
        and block.likelihood.term_count == block.likelihood.row_count
    ):
        symptom = f"{symptom}, first in {groups.describe_position(group_id, int(is_term_infeasible.argmax()))},"
    names = [repr(name) for name in problem.layout.coordinate_slices if name in problem.model.params]
    advice = f" Check the bounds of {format_list(names)} too, and pass a feasible point in `starts` if few are."
    return ModelError(
        f"{symptom} at all {start_count:,} starts. Check that the data are possible under the model."
        + (advice if names else "")
    )


def build_fit(estimation: EstimationResult, data: Any, flat_log_evidence: np.ndarray | None = None) -> Fit:
    """Return the `Fit` to the table `data`. `flat_log_evidence` is by valid group, for a model with no prior."""
    problem, arrays = estimation.problem, make_fit_arrays(estimation, flat_log_evidence)
    return Fit(arrays, GroupKeys.from_groups(problem.groups), problem.model, data, estimation.backend)


def describe_groups(problem: Problem) -> dict[str, Any]:
    """Return the fields of `FitArrays` that need no search. Those that all groups share are broadcast."""
    group_count, layout = len(problem.groups), problem.layout
    lower, upper = np.broadcast_arrays(*map(collapse_broadcast_axes, (problem.lower, problem.upper)))
    arrays = {
        "lower": layout.compute_element_bounds(lower, 0),
        "upper": layout.compute_element_bounds(upper, 1),
        "n_obs": problem.n_obs,
        "n_params": (lower != upper).sum(1),
    }
    return {name: np.broadcast_to(array, (group_count, *array.shape[1:])) for name, array in arrays.items()}


def make_fit_arrays(estimation: EstimationResult, flat_log_evidence: np.ndarray | None = None) -> FitArrays:
    problem, estimates, start_counts, _ = estimation
    groups, valid_ids = problem.groups, problem.valid_groups

    def scatter_groups(values: np.ndarray, fill_value: Any = np.nan) -> np.ndarray:
        """Return an array for all groups, from one for the valid groups."""
        if len(values) == len(groups):
            return np.ascontiguousarray(values)
        result = np.full((len(groups), *values.shape[1:]), fill_value, values.dtype)
        result[valid_ids] = values
        return result

    candidates, errors, has_prior = estimates.maxima, estimates.uncertainty, problem.prior is not None
    rows, slots = np.nonzero(np.isfinite(candidates.value))
    group_ids, x, is_best = valid_ids[rows], candidates.x[rows, slots], slots == 0
    logpost = -candidates.value[rows, slots]
    loglik = logpost - problem.compute_log_prior(group_ids, x)
    maxima = LocalMaxima(
        group_ids,
        problem.compute_params(group_ids, x),
        loglik,
        logpost if has_prior else None,
        candidates.hit_counts[rows, slots],
    )
    evidence = compute_log_evidence(problem, candidates) if has_prior else flat_log_evidence
    return FitArrays(
        **describe_groups(problem),
        params={name: scatter_groups(values[is_best]) for name, values in maxima.params.items()},
        standard_errors=scatter_groups(errors.standard_errors),
        inverse_information=scatter_groups(errors.inverse_information),
        is_at_bound=scatter_groups(errors.is_at_bound, False),
        is_unidentified=scatter_groups(errors.is_unidentified, False),
        status=scatter_groups(estimates.status, Status.FAILED),
        loglik=scatter_groups(loglik[is_best]),
        logpost=scatter_groups(logpost[is_best]) if has_prior else None,
        log_evidence=None if evidence is None else scatter_groups(evidence),
        n_starts=start_counts,
        n_hits=scatter_groups(estimates.n_hits, 0),
        secondary_maxima=maxima.take_rows(~is_best),
        error_messages={
            int(group_id): str(problem.group_errors[group_id]) for group_id in sorted(problem.group_errors)
        },
    )


def make_point_columns(
    problem: Problem, group_ids: np.ndarray, x: np.ndarray, values: np.ndarray, pivot: np.ndarray | None = None
) -> dict[str, Any]:
    """Return table columns for the end points of runs: each parameter, `loglik`, and with a prior `logpost`.

    Args:
        problem: The model and its groups.
        group_ids: Each point's group.
        x: The points, with shape (point_count, parameter_count).
        values: The objective at each point, which is the negative log-likelihood including any prior.
        pivot: Each point's pivot, for structured parameters.
    """
    columns = problem.layout.make_columns(problem.compute_params(group_ids, x, pivot))
    with np.errstate(invalid="ignore"):
        columns["loglik"] = -values - problem.compute_log_prior(group_ids, x, pivot)
    return columns if problem.prior is None else columns | {"logpost": -values}
