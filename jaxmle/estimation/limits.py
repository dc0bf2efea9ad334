"""Maxima at which some parameters are at a limit that the arithmetic cannot reach.

A dispersion that tends to zero stops where rounding error takes over, and degrees of freedom that tend to infinity stop
anywhere. The derivatives in such a parameter are noise. With it fixed where it stopped, the other parameters have a
regular maximum, which is that of the limiting model.
"""

import numpy as np

from jaxmle.estimation.candidates import LOGLIK_TOLERANCE
from jaxmle.estimation.optimality import OptimalityCheck
from jaxmle.estimation.roundoff import estimate_penalty
from jaxmle.estimation.singularities import has_singular_bound
from jaxmle.optimizers.optimality import find_unresolved
from jaxmle.optimizers.protocol import RunResult
from jaxmle.runtime import Engine
from jaxmle.specification.bounds import find_nearest_bound, is_extremely_near_bound

#: A parameter can count as on a bound within this fraction of one, or of its box's width if that is less.
MAX_BOUND_DISTANCE = 1e-3
#: Within this many floating-point spacings of a bound, a step is too coarse to reach a stationary point.
MAX_COARSE_SPACINGS = 1e4
#: The limit on Newton steps in the other parameters, which start near their maximum.
MAX_NEWTON_STEPS = 30


def find_bound_limits(engine: Engine, instance_ids: np.ndarray, check: OptimalityCheck) -> np.ndarray:
    """Return, for each point of `check`, the parameters that only floating point keeps from reaching a bound."""
    x, (_, distance, is_lower) = check.result.x, find_nearest_bound(check.result.x, check.lower, check.upper)
    is_near = (distance < MAX_BOUND_DISTANCE * np.minimum(check.upper - check.lower, 1)) & ~check.is_singular[:, None]
    is_near &= check.is_free | ~check.is_stationary[:, None]
    is_limit = np.zeros(x.shape, bool)

    # Rounding error stopped the parameter, and the rest of its distance is worth nothing.
    rows = np.flatnonzero(is_near.any(1))
    penalties = np.zeros(len(x))
    penalties[rows] = estimate_penalty(engine, instance_ids[rows], x[rows])
    rows, columns = np.nonzero(is_near & ((penalties > 0) | ~check.is_stationary)[:, None])
    points = x[rows]
    points[np.arange(len(rows)), columns] += np.where(is_lower, distance, -distance)[rows, columns]
    change = engine.evaluate_points(instance_ids[rows], points).value - check.result.value[rows]
    is_limit[rows, columns] = np.abs(change) < LOGLIK_TOLERANCE + penalties[rows]

    # The spacing of floats at the bound stopped it, but the likelihood has a finite limit there.
    is_coarse = (
        (distance > 0) & (distance < MAX_COARSE_SPACINGS * np.spacing(np.abs(x))) & ~check.is_stationary[:, None]
    )
    is_unresolved = (find_unresolved(x, check.hessian_scale) | is_coarse) & (check.lower < check.upper)
    is_extreme = is_extremely_near_bound(x, check.lower, check.upper) | (distance == 0)
    rows = np.flatnonzero(is_unresolved.any(1) & (is_extreme | ~is_unresolved).all(1))
    rows = rows[~has_singular_bound(engine, instance_ids[rows], check.get_rows(rows), is_unresolved[rows])]
    is_limit[rows] |= is_unresolved[rows]
    return is_limit


def maximize_others(
    engine: Engine, instance_ids: np.ndarray, check: OptimalityCheck, is_fixed: np.ndarray
) -> RunResult:
    """Return the result of Newton's method from each point of `check`, with the parameters `is_fixed` kept constant.

    A point counts as strict also if its Hessian is definite and rounding error hides the remaining improvement.
    """
    x, new_ids = check.result.x, np.arange(len(instance_ids))
    lower, upper = np.where(is_fixed, x, check.lower), np.where(is_fixed, x, check.upper)
    restricted = engine.derive_engine(instance_ids, lower, upper)
    results = restricted.run_newton(new_ids, x, MAX_NEWTON_STEPS)

    new_check = OptimalityCheck(results, lower, upper, restricted.has_exact_hessian(new_ids))
    is_definite = new_check.has_finite_derivatives & ~new_check.is_uninformative.any(1) & ~new_check.is_singular
    rows = np.flatnonzero(is_definite & ~new_check.is_stationary & (new_check.predicted_decrease < LOGLIK_TOLERANCE))
    penalties = estimate_penalty(engine, instance_ids[rows], results.x[rows])
    results.optimality.is_strict[rows] = new_check.predicted_decrease[rows] < penalties
    return results
