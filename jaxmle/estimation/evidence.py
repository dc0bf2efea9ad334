"""The log evidence (marginal likelihood) by Laplace's method (Tierney and Kadane, 1986).

The approximation is made on the link scale, where the posterior mode is never on a bound (MacKay, 1998).
"""

import numpy as np

from jaxmle.estimation.candidates import Candidates, find_segment_argmin
from jaxmle.estimation.optimality import OptimalityCheck
from jaxmle.estimation.prior_normalization import BoundedPrior, compute_log_normalizer
from jaxmle.estimation.refinement import LONG_REFINEMENT_STEPS, make_long_bfgs_criteria
from jaxmle.estimation.start_spec import compute_default_start_count
from jaxmle.problem import Problem
from jaxmle.runtime import Engine, make_batches
from jaxmle.specification.bounds import move_inside
from jaxmle.specification.link import compute_log_link_jacobian

#: The search for the mode starts from this many of a group's local maxima, as the link's Jacobian can reorder them.
TRIED_OPTIMUM_COUNT = 4
#: In log-density units. BFGS only has to rank the modes, as Newton's method follows.
MODE_MIN_CHANGE = 1e-7
#: The density on the link scale is zero at a bound, so a start there is moved inside by this fraction of one, or of the
#: box's width if that is less.
START_MARGIN = 0.01
#: A start counts as on a bound within this fraction of that margin.
ON_BOUND_FRACTION = 1e-4


def compute_log_evidence(problem: Problem, maxima: Candidates) -> np.ndarray:
    """Return the log evidence of each valid group of `problem`, whose local maxima are the rows of `maxima`.

    It is NaN under an improper prior, where the posterior has no regular mode, and for a network or a large model.
    """
    valid_groups = problem.valid_groups
    if problem.layout.is_limited_memory:
        return np.full(len(valid_groups), np.nan)
    chunks = [
        _apply_laplace_method(problem, group_ids, maxima.get_rows(np.searchsorted(valid_groups, group_ids)))
        for group_ids in problem.split_valid_groups(TRIED_OPTIMUM_COUNT)
        if group_ids.size
    ]
    return np.concatenate([np.zeros(0), *chunks])


def _apply_laplace_method(problem: Problem, group_ids: np.ndarray, maxima: Candidates) -> np.ndarray:
    """Return the log evidence of the groups `group_ids`, each of which has a row in `maxima`."""
    check = _find_link_scale_modes(problem, group_ids, maxima)
    mode, lower, upper = check.result, check.lower, check.upper
    is_regular = check.has_finite_derivatives & ~check.is_flat.any(1) & ~check.is_singular & ~check.is_at_bound.any(1)

    log_widths = np.log(2 * np.pi * check.unit_step**2 / np.where(is_regular[:, None], check.eigenvalues, 1)) / 2
    fixed_log_volume = np.sum(np.log(2 * np.pi * check.unit_step**2) / 2, axis=1, where=lower == upper)
    log_volume = log_widths.sum(1) - fixed_log_volume
    # The Hessian is on the user's scale. At a mode, converting its determinant cancels the Jacobian in the density.
    log_jacobian = compute_log_link_jacobian(mode.x, lower, upper).sum(1)

    log_normalizers = np.full(len(group_ids), np.nan)
    log_normalizers[is_regular] = _compute_log_normalizers(
        problem, lower[is_regular], upper[is_regular], mode.x[is_regular]
    )
    return -mode.value - log_jacobian + log_volume - log_normalizers


def _find_link_scale_modes(problem: Problem, group_ids: np.ndarray, maxima: Candidates) -> OptimalityCheck:
    """Return each group's mode of the posterior density on the link scale, as a point on the user's scale."""
    lower, upper = problem.lower[group_ids], problem.upper[group_ids]
    rows, slots = np.nonzero(np.isfinite(maxima.value[:, :TRIED_OPTIMUM_COUNT]))
    margin = START_MARGIN * np.minimum(upper - lower, 1)[rows]
    tolerance = ON_BOUND_FRACTION * margin
    starts = move_inside(maxima.x[rows, slots], lower[rows] + tolerance, upper[rows] - tolerance, (margin, margin))
    instance_ids = np.arange(len(group_ids))
    with Engine(
        make_batches(problem, group_ids, is_on_link_scale=True), compute_default_start_count(problem)
    ) as engine:
        results = engine.run_bfgs(rows, starts, make_long_bfgs_criteria(starts.shape[1], MODE_MIN_CHANGE))
        modes = engine.run_newton(
            instance_ids, results.x[find_segment_argmin(rows, results.value)], LONG_REFINEMENT_STEPS
        )
        return OptimalityCheck(modes, lower, upper, engine.has_exact_hessian(instance_ids))


def _compute_log_normalizers(problem: Problem, lower: np.ndarray, upper: np.ndarray, modes: np.ndarray) -> np.ndarray:
    """Return the prior's log integral within each row of `lower` and `upper`. Equal rows are integrated once."""
    assert problem.prior is not None
    _, first_rows, box_ids = np.unique(np.hstack([lower, upper]), axis=0, return_index=True, return_inverse=True)
    log_normalizers = [
        compute_log_normalizer(BoundedPrior(problem.prior, problem.layout, lower[row], upper[row]), modes[row])
        for row in first_rows
    ]
    return np.array(log_normalizers)[box_ids]
