"""Evaluate a log-likelihood as a limit, on a bound where its formula is undefined or dominated by rounding error.

The negative binomial with dispersion zero is the Poisson distribution, but `gammaln(y + 1 / alpha)` is infinite there.
Toward the bound the truncation error falls and the rounding error grows, so the best distance minimizes their sum.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxmle.estimation.roundoff import estimate_penalty
from jaxmle.inference.fit_access import make_engine
from jaxmle.problem import Problem

#: The distances from a bound, as fractions of one, or of the box's width if that is less. There are two per decade.
DISTANCES = np.logspace(-1, -15, 29)
#: A point's truncation error is estimated by the range of the log-likelihood over this many consecutive distances, of
#: which it has the smallest. Two values can be equal by chance, on opposite sides of a maximum.
WINDOW_SIZE = 3


def estimate_loglik_limits(problem: Problem, group_ids: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the limit of the log-likelihood at each row of `x`, and an estimate of its absolute error.

    Args:
        problem: The problem, which has no prior.
        group_ids: The group of each row of `x`, in ascending order.
        x: The points, with shape (points, coordinates). Each coordinate that is on a bound, which may be infinite,
            approaches it from the interior.

    Returns:
        Two arrays with shape (points,). The error is infinite if the log-likelihood is not finite near the point.
    """
    lower, upper = problem.lower[group_ids], problem.upper[group_ids]
    is_on_bound = (x <= lower) | (x >= upper)
    inward = np.where(x <= lower, 1, -1)[:, None]
    finite_points = x[:, None] + inward * np.minimum(upper - lower, 1)[:, None] * DISTANCES[:, None]
    points = np.where(np.isinf(x)[:, None], -inward / DISTANCES[:, None], finite_points)
    points = np.where(is_on_bound[:, None], np.clip(points, lower[:, None], upper[:, None]), x[:, None])

    unique_ids, instance_ids = np.unique(group_ids, return_inverse=True)
    instance_ids, points = instance_ids.repeat(len(DISTANCES)), points.reshape(-1, x.shape[1])
    with make_engine(problem, unique_ids) as engine:
        loglik = -engine.evaluate_points(instance_ids, points).value.reshape(len(x), -1)
        penalties = estimate_penalty(engine, instance_ids, points).reshape(loglik.shape)
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.ptp(sliding_window_view(loglik, WINDOW_SIZE, axis=1), axis=2) + penalties[:, WINDOW_SIZE - 1 :]
    errors[np.isnan(errors)] = np.inf
    return loglik[np.arange(len(x)), WINDOW_SIZE - 1 + errors.argmin(1)], errors.min(1)
