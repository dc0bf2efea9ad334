"""Locate a null model within a larger one, and check the regularity conditions of the likelihood ratio test."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxmle.comparison.boundary_limits import estimate_loglik_limits
from jaxmle.comparison.coefficient_mapping import make_coefficient_maps
from jaxmle.comparison.parameter_mapping import convert_to_coordinates, get_parameter_names, match_parameters
from jaxmle.errors import ModelError, format_list, suggest_alternatives
from jaxmle.estimation.roundoff import estimate_penalty
from jaxmle.inference.fit_access import get_estimates, make_engine
from jaxmle.inference.shared_profiles import rebuild_joint_problem
from jaxmle.problem import Problem
from jaxmle.results import Fit
from jaxmle.specification import Model
from jaxmle.specification.bounds import find_nearest_bound, is_extremely_near_bound

#: Groups that are tested for a parameter with no effect. Each costs one evaluation per coordinate.
IDENTIFIABILITY_SAMPLE_SIZE = 32
#: The indices of two random starts that are not concentrated near the bounds, and so are generic parameter values.
GENERIC_START_INDICES = np.array([8, 12])
#: In coordinate units. The null point may exceed a bound by this much, which allows for rounding error.
BOUND_TOLERANCE = 1e-9
#: Relative, and in log-likelihood units. Two implementations of one likelihood differ by rounding error.
LOGLIK_RTOL, LOGLIK_ATOL = 1e-8, 1e-6
#: In log-likelihood units. A value with a larger estimated error cannot confirm that the models are nested.
MAX_LOGLIK_ERROR = 0.1
#: In log-likelihood units. A smaller change is rounding error, and not an effect of the coordinate that was moved.
MIN_COORDINATE_EFFECT = 1e-10
#: In place of the index of an element of the null model, for a coordinate that equals none of its free elements.
FIXED_BY_NULL = -1


class NullHypothesis(NamedTuple):
    """The properties of a null hypothesis that determine the distribution of the test statistic."""

    problem: Problem  # of the larger model
    x: np.ndarray  # as in `NullPoint`
    null_element_ids: np.ndarray  # as in `NullPoint`
    boundary_counts: np.ndarray  # for each tested group, the number of tested coordinates that are on a bound
    statistic_errors: np.ndarray  # for each tested group, the rounding error of its statistic if the null is a limit
    irregularity: str  # the reason that the statistic is not asymptotically a projection onto a cone, or "" if it is


class NullPoint(NamedTuple):
    """The null model's estimates as a point of the larger model. Arrays have shape (tested groups, coordinates)."""

    x: np.ndarray
    is_tested: np.ndarray  # whether the null model fixes the coordinate
    null_element_ids: np.ndarray  # the null model's element that the coordinate equals, or `FIXED_BY_NULL`
    differently_bounded_names: list[str]  # the parameters that are free in both models, with different bounds


class NullEvaluation(NamedTuple):
    """The larger model's log-likelihood at the null point. Arrays have the tested groups as their first axis."""

    x: np.ndarray  # as in `NullPoint`, but with each coordinate whose limit was taken exactly on its bound
    loglik: np.ndarray
    errors: np.ndarray  # the estimated absolute error of a limit, and zero for a direct evaluation
    is_limit: np.ndarray  # whether `loglik` is a limit
    is_matched: np.ndarray  # whether `loglik` equals the null model's


def analyze_nesting(
    null_fit: Fit, full_fit: Fit, group_ids: np.ndarray, at: Mapping[str, Any] | None
) -> NullHypothesis:
    """Verify that one model is nested in another, and describe the null hypothesis.

    Args:
        null_fit: The fit of the smaller model.
        full_fit: The fit of the larger model.
        group_ids: The groups to test.
        at: As for `Comparison.lr_test`.

    Raises:
        ModelError: If the larger model, at the null point, does not reproduce the smaller model's log-likelihood.
    """
    problem = rebuild_joint_problem(full_fit)
    lower, upper = problem.lower[group_ids], problem.upper[group_ids]
    generic_points = problem.start_sampler.sample_random_starts(group_ids, GENERIC_START_INDICES)
    null_point = _embed_null_estimates(problem, null_fit, full_fit.model, group_ids, at, generic_points[:, 0])
    is_feasible = ((lower - BOUND_TOLERANCE <= null_point.x) & (null_point.x <= upper + BOUND_TOLERANCE)).all(1)
    evaluation = _evaluate_null_point(problem, group_ids, null_point, null_fit.arrays.loglik[group_ids])
    x, is_nested = evaluation.x, is_feasible & evaluation.is_matched
    is_counterexample = ~is_nested & null_fit.arrays.is_converged[group_ids]
    if is_counterexample.any() or not is_nested.any():
        index = (is_counterexample if is_counterexample.any() else ~is_nested).argmax()
        location = "the values in `at`" if at else "the smaller model's estimate"
        raise ModelError(
            f"The models are not nested: for {problem.groups.describe_group(group_ids[index])}, the larger model at "
            f"{location} is out of bounds, or has a log-likelihood that is different or cannot be computed to within "
            f"{MAX_LOGLIK_ERROR}."
        )

    boundary_counts = (null_point.is_tested & (lower < upper) & ((x <= lower) | (x >= upper))).sum(1)
    sample = slice(IDENTIFIABILITY_SAMPLE_SIZE)
    unidentified_names = _find_parameters_without_effect(
        problem, group_ids[sample], NullEvaluation(*(array[sample] for array in evaluation)), generic_points[sample, 1]
    )
    has_flat_direction = (
        not null_fit.arrays.is_identified[group_ids].any() and full_fit.arrays.is_identified[group_ids].any()
    )
    if unidentified_names or has_flat_direction:
        irregularity = f"the null leaves {format_list(unidentified_names) or 'some parameters'} unidentified"
    elif null_point.differently_bounded_names:
        irregularity = f"the models give {format_list(null_point.differently_bounded_names)} different bounds"
    else:
        irregularity = ""
    statistic_errors = np.zeros(len(group_ids))
    if (limit_ids := group_ids[evaluation.is_limit]).size:
        estimates = problem.layout.compute_coordinates(get_estimates(full_fit)[limit_ids])
        with make_engine(problem, limit_ids) as engine:
            statistic_errors[evaluation.is_limit] = 2 * estimate_penalty(engine, np.arange(len(limit_ids)), estimates)
    return NullHypothesis(problem, x, null_point.null_element_ids, boundary_counts, statistic_errors, irregularity)


def _evaluate_null_point(
    problem: Problem, group_ids: np.ndarray, null_point: NullPoint, null_loglik: np.ndarray
) -> NullEvaluation:
    """Evaluate the larger model at `null_point`, directly or as a limit, and compare the result with `null_loglik`.

    A tested value that is extremely near a bound, such as 1e-8 for zero, is replaced by the bound if the limit there
    equals `null_loglik`, because the statistic then has the null distribution of a parameter on the boundary.
    """
    x, lower, upper = null_point.x.copy(), problem.lower[group_ids], problem.upper[group_ids]
    loglik, errors, is_limit = _compute_loglik(problem, group_ids, x), np.zeros(len(x)), np.zeros(len(x), bool)
    tolerances = LOGLIK_ATOL + LOGLIK_RTOL * np.abs(null_loglik)
    with np.errstate(invalid="ignore"):  # a value in `at` may be infinite
        is_matched = np.abs(loglik - null_loglik) <= tolerances
        is_near_bound = null_point.is_tested & is_extremely_near_bound(x, lower, upper)
        limit_x = np.where(is_near_bound, find_nearest_bound(x, lower, upper).value, x)
    if (rows := np.flatnonzero(~is_matched | is_near_bound.any(1))).size:
        limits, limit_errors = estimate_loglik_limits(problem, group_ids[rows], limit_x[rows])
        is_accepted = limit_errors < MAX_LOGLIK_ERROR
        is_accepted &= np.abs(limits - null_loglik[rows]) <= tolerances[rows] + limit_errors
        rows = rows[is_accepted]
        x[rows], loglik[rows], errors[rows] = limit_x[rows], limits[is_accepted], limit_errors[is_accepted]
        is_limit[rows] = True
    return NullEvaluation(x, loglik, errors, is_limit, is_matched | is_limit)


def _embed_null_estimates(
    problem: Problem,
    null_fit: Fit,
    full_model: Model,
    group_ids: np.ndarray,
    at: Mapping[str, Any] | None,
    default_x: np.ndarray,
) -> NullPoint:
    """Return the estimates of `null_fit` as coordinates of `problem`, which binds `full_model` to the data.

    A parameter that neither `at` nor the null model determines keeps its coordinates in `default_x`.
    """
    layout, null_layout = full_model.layout, null_fit.model.layout
    null_params = null_layout.unstack_elements(get_estimates(null_fit)[group_ids])
    constraints = _parse_constraints(at, null_fit.model, full_model, null_params, len(group_ids))
    matches: dict[str, tuple[str | None, np.ndarray]] = {
        name: (match, null_params[match]) for name, match in match_parameters(problem, null_fit.model).items()
    }
    null_names, mapped_names = {name: value for name, value in (at or {}).items() if isinstance(value, str)}, set()
    for mapping in make_coefficient_maps(problem, null_fit.model, null_names):
        members = mapping.match_members(null_fit.model)
        matches |= {name: (members.get(name), values) for name, values in mapping.map_values(null_params).items()}
        mapped_names.update(mapping.target_names)

    x, is_tested, differently_bounded_names = default_x.copy(), np.zeros(default_x.shape, bool), []
    null_element_ids = np.full(x.shape[1], FIXED_BY_NULL)
    for name, coordinate_slice in layout.coordinate_slices.items():
        if (constraint := constraints.get(name, matches.get(name))) is None:
            continue
        null_name, values = constraint
        lower, upper = problem.lower[group_ids, coordinate_slice], problem.upper[group_ids, coordinate_slice]
        x[:, coordinate_slice] = np.where(lower < upper, convert_to_coordinates(problem, name, values), lower)
        if null_name is None or null_name in null_layout.fixed_values:
            is_tested[:, coordinate_slice] = True
            continue
        element_slice = null_layout.element_slices[null_name]
        null_element_ids[coordinate_slice] = np.resize(np.r_[element_slice], lower.shape[1])
        if name not in layout.structures and name not in mapped_names:
            null_lower = null_fit.arrays.lower[group_ids, element_slice]
            null_upper = null_fit.arrays.upper[group_ids, element_slice]
            is_tested[:, coordinate_slice] = null_lower == null_upper
            is_free_in_both = (null_lower < null_upper) & (lower < upper)
            if (is_free_in_both & ((null_lower != lower) | (null_upper != upper))).any():
                differently_bounded_names.append(name)
    return NullPoint(x, is_tested, np.where(is_tested, FIXED_BY_NULL, null_element_ids), differently_bounded_names)


def _parse_constraints(
    at: Mapping[str, Any] | None,
    null_model: Model,
    full_model: Model,
    null_params: Mapping[str, np.ndarray],
    group_count: int,
) -> dict[str, tuple[str | None, np.ndarray]]:
    """Parse the argument `at` of `Comparison.lr_test`, which may be None only if the models share a likelihood.

    Returns:
        For each parameter of `full_model` that `at` names, the name of the null model's parameter that it equals
        (None for a constant), and its values with shape (group_count, *dims).
    """
    if at is None:
        attributes = ("loglik", "reset", "on_miss")
        if any(getattr(null_model, name, None) != getattr(full_model, name, None) for name in attributes):
            raise ModelError(
                "Cannot tell that the models are nested, as neither was made from the other by `fix`, `vary` or "
                '`regress`. Give the values at which the larger reduces to the smaller: at={"w": 1}, or '
                'at={"alpha_loss": "alpha"}.'
            )
        return {}
    constraints: dict[str, tuple[str | None, np.ndarray]] = {}
    mapped_names = [  # `make_coefficient_maps` handles these
        name
        for name, value in at.items()
        if isinstance(value, str)
        and (
            value in null_model.regressions
            or (name in full_model.regressions and value in get_parameter_names(null_model))
        )
    ]
    for name, value in full_model.expand_param_values({key: at[key] for key in at if key not in mapped_names}).items():
        shape = (group_count, *full_model.get_param_spec(name).dims)
        if isinstance(value, str) and value not in null_params:
            raise ModelError(
                f"The smaller model has no parameter {value!r}. {suggest_alternatives(value, null_params)}"
            )
        null_name = value if isinstance(value, str) else None
        values = null_params[null_name] if null_name else np.asarray(value, float)
        constraints[name] = null_name, np.broadcast_to(values, shape)
    return constraints


def _find_parameters_without_effect(
    problem: Problem, group_ids: np.ndarray, evaluation: NullEvaluation, alternative_x: np.ndarray
) -> list[str]:
    """Return the names of the parameters with a free coordinate that changes the log-likelihood of no group.

    Args:
        problem: The larger model's problem.
        group_ids: The groups to evaluate, with shape (groups,).
        evaluation: The null point and its log-likelihood, for those groups.
        alternative_x: The value to which each coordinate is moved, one at a time, with shape (groups, coordinates).
    """
    x = evaluation.x
    coordinate_count, is_free = x.shape[1], problem.lower[group_ids] < problem.upper[group_ids]
    points = np.where(np.eye(coordinate_count, dtype=bool), alternative_x[:, None], x[:, None])
    point_ids, points = np.repeat(group_ids, coordinate_count), points.reshape(-1, coordinate_count)
    perturbed_loglik, errors = _compute_loglik(problem, point_ids, points), np.zeros(len(points))
    if (rows := np.flatnonzero(evaluation.is_limit.repeat(coordinate_count))).size:
        perturbed_loglik[rows], errors[rows] = estimate_loglik_limits(problem, point_ids[rows], points[rows])
    changes = perturbed_loglik.reshape(x.shape) - evaluation.loglik[:, None]
    errors = np.minimum(errors.reshape(x.shape), MAX_LOGLIK_ERROR) + evaluation.errors[:, None]
    has_no_effect = (np.abs(changes) < MIN_COORDINATE_EFFECT + errors).all(0) & is_free.any(0)
    return [
        name
        for name, coordinate_slice in problem.layout.coordinate_slices.items()
        if has_no_effect[coordinate_slice].any()
    ]


def _compute_loglik(problem: Problem, group_ids: np.ndarray, x: np.ndarray) -> np.ndarray:
    return problem.compute_loglik(group_ids, problem.layout.unstack_elements(problem.layout.compute_elements(x)))
