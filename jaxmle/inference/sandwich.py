"""The sandwich estimator of standard errors (Huber, 1967; White, 1982), and its cluster-robust form."""

from collections.abc import Hashable

import numpy as np

from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.data.weights import read_weights
from jaxmle.inference.fit_access import get_estimates
from jaxmle.inference.row_terms import find_clusters, require_one_term_per_row
from jaxmle.problem import Problem
from jaxmle.problem.blocks import Block
from jaxmle.problem.terms import evaluate_terms
from jaxmle.results import Fit

#: The first difference step, in standard errors of a log-likelihood that is scaled to terms of magnitude one.
INITIAL_STEP = 1e-3
#: The minimum of that step, as a fraction of the estimate, so that rounding the point leaves about six digits.
MIN_RELATIVE_STEP = 1e-10
#: The step is divided by this factor, at most this many times, which spans ten orders of magnitude.
STEP_DIVISOR, MAX_STEP_REDUCTIONS = 10, 10
#: The relative discrepancy between the central differences of a step and of its double at which the step is accepted.
#: The error of their extrapolation is about its square.
DISCREPANCY_TOLERANCE = 1e-4
#: Below this discrepancy, the truncation error falls with the step, so an increase is due to rounding error.
MAX_ASYMPTOTIC_DISCREPANCY = 1e-2
#: The multiples of a step at which the terms are evaluated.
STEP_MULTIPLES = np.array([1, -1, 2, -2])


def compute_sandwich_errors(fit: Fit, problem: Problem, cluster_column: Hashable | None) -> np.ndarray:
    """Return standard errors that are robust to a misspecified model, with shape (groups, elements).

    Args:
        fit: The fit.
        problem: Its rebuilt problem.
        cluster_column: The column whose values identify independent clusters of rows. With None, each observation
            is one. A group with only one cluster gets NaN.
    """
    require_one_term_per_row(problem, "The sandwich estimator")
    groups, elements, se = problem.groups, get_estimates(fit), fit.arrays.standard_errors
    clusters, has_several_clusters = find_clusters(problem, cluster_column, "The sandwich estimator")
    row_cluster_ids = np.arange(groups.table.row_count) if clusters is None else clusters.row_group_ids
    cluster_group_ids = np.zeros(row_cluster_ids.max() + 1, int)
    cluster_group_ids[row_cluster_ids] = groups.row_group_ids
    # The copies of a weighted row are independent, unless they share a cluster.
    weights = read_weights(groups, problem.model.weights)
    influence_factors = np.sqrt(weights) if clusters is None else weights

    # A row's influence on an estimate is its term's derivative along that estimate's column of the covariance.
    variance_ratios, term_scales = np.full(se.shape, np.nan), _compute_term_scales(problem, elements)
    for element_id in range(se.shape[1]):
        influences = np.zeros(len(row_cluster_ids))
        for full_block in problem.blocks:
            block = full_block.take_groups(np.isfinite(se[full_block.group_ids, element_id]))
            if (group_ids := block.group_ids).size:
                directions = fit.arrays.inverse_information[group_ids, element_id] / se[group_ids, element_id, None]
                min_steps = MIN_RELATIVE_STEP * np.abs(elements[group_ids, element_id]) / se[group_ids, element_id]
                steps = np.maximum(INITIAL_STEP * term_scales[group_ids], min_steps)
                scores = _compute_directional_scores(problem, block, elements[group_ids], directions, steps)
                positions = np.arange(block.likelihood.row_count)
                is_data = positions < groups.lengths[group_ids, None]
                rows = groups.get_row_indices(group_ids, positions)
                scores -= np.average(scores, 1, weights[rows] * is_data, keepdims=True)  # nonzero with a prior
                influences[rows[is_data]] = (scores * influence_factors[rows])[is_data]
        variance_ratios[:, element_id] = np.bincount(cluster_group_ids, np.bincount(row_cluster_ids, influences) ** 2)
    return np.where(has_several_clusters[:, None], se * np.sqrt(variance_ratios), np.nan)


def _compute_term_scales(problem: Problem, elements: np.ndarray) -> np.ndarray:
    """Return the square root of each group's mean absolute term at the estimates `elements`, or one if that is zero.

    Its product with a standard error does not depend on a constant factor of the log-likelihood.
    """
    magnitudes = np.zeros(len(elements))
    for block in problem.blocks:
        points = elements[block.group_ids, None].repeat(len(STEP_MULTIPLES), 1)  # the shape that is compiled anyway
        terms = _evaluate_row_terms(problem, block, points)[:, 0]
        magnitudes[block.group_ids] = np.abs(terms).sum(1) / problem.groups.lengths[block.group_ids]
    return np.sqrt(np.where(magnitudes > 0, magnitudes, 1))


@np.errstate(all="ignore")
def _compute_directional_scores(
    problem: Problem, block: Block, elements: np.ndarray, directions: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Return the directional derivative of each row's term, with shape (groups, rows).

    It is the Richardson extrapolation of two central differences, and a group's step is reduced until those agree
    (Ridders, 1982). That needs no mode of differentiation, never moves a parameter that is on a bound, and runs the
    program that already evaluates the terms.

    Args:
        problem: The problem that `block` belongs to.
        block: The groups' data.
        elements: The estimates, with shape (groups, elements).
        directions: Vectors of the same shape, each one standard error long.
        steps: The first step, as a multiple of the direction, with shape (groups,).
    """
    scores, min_discrepancies = np.full((len(steps), block.likelihood.row_count), np.nan), np.full(len(steps), np.inf)
    indices = np.arange(len(steps))
    for reduction_count in range(MAX_STEP_REDUCTIONS + 1):
        step = steps[indices, None] / STEP_DIVISOR**reduction_count
        points = elements[indices, None] + (step * STEP_MULTIPLES)[..., None] * directions[indices, None]
        terms = _evaluate_row_terms(problem, block.take_groups(indices), points)
        near, far = (terms[:, 0] - terms[:, 1]) / (2 * step), (terms[:, 2] - terms[:, 3]) / (4 * step)
        difference = np.abs(near - far).sum(1)
        # If no term changes, the scores are zero, unless the step has been reduced to below the rounding error.
        discrepancies = np.where((difference == 0) & (reduction_count == 0), 0, difference / np.abs(near).sum(1))
        is_better = discrepancies < min_discrepancies[indices]
        scores[indices[is_better]] = ((4 * near - far) / 3)[is_better]
        min_discrepancies[indices[is_better]] = discrepancies[is_better]
        tolerances = np.where(is_better, DISCREPANCY_TOLERANCE, MAX_ASYMPTOTIC_DISCREPANCY)
        if not (indices := indices[min_discrepancies[indices] > tolerances]).size:
            break
    return scores


def _evaluate_row_terms(problem: Problem, block: Block, points: np.ndarray) -> np.ndarray:
    """Return the terms at `points`, of shape (groups, points, elements), by group, point and row.

    They are not weighted, and padding is zero.
    """
    block = block.remove_weights()
    params = {
        name: values.reshape(*points.shape[:2], *values.shape[1:])
        for name, values in problem.layout.unstack_elements(points.reshape(-1, points.shape[2])).items()
    }
    row_count = block.likelihood.row_count
    with use_standard_settings(), np.errstate(invalid="ignore"):
        terms = evaluate_terms(block.likelihood, params, block.data).reshape(*points.shape[:2], row_count, -1).sum(3)
    return np.where(np.arange(row_count) < problem.groups.lengths[block.group_ids, None, None], terms, 0)
