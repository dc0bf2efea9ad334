"""Narrow a box to the region in which the likelihood can be computed accurately.

A run that follows an asymptote ends in rounding error. Within the narrowed box it ends on a bound instead, as near the
limit as the arithmetic allows.
"""

import numpy as np

from jaxmle.estimation.candidates import LOGLIK_TOLERANCE
from jaxmle.estimation.roundoff import estimate_penalty
from jaxmle.runtime import Engine
from jaxmle.specification.bounds import move_inside
from jaxmle.specification.link import apply_inverse_link, apply_link

#: In log-likelihood units. A point with a larger penalty is inaccurate, if that is also this multiple of the penalty of
#: a known accurate point. The multiple keeps a likelihood that is noisy everywhere from losing its whole box.
MAX_ACCURATE_PENALTY, MAX_PENALTY_RATIO = 1e-4, 10
#: The points from an accurate point to an inaccurate one, as fractions on a logarithmic scale. A step is at most about
#: two decades.
PATH_FRACTIONS = np.linspace(0, 1, 33)
#: If no parameter causes the error alone, those that moved this far on that scale, about tenfold, do so together.
MIN_JOINT_DISTANCE = 2.0


def narrow_bounds(
    engine: Engine,
    instance_ids: np.ndarray,
    accurate_x: np.ndarray,
    inaccurate_x: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return `lower` and `upper`, narrowed in the parameters that cause the rounding error at `inaccurate_x`.

    Every array but `instance_ids` has the shape `(point_count, parameter_count)`. The result contains `accurate_x`.
    """
    point_count, parameter_count = accurate_x.shape
    first, last = (_map_to_log_scale(x, lower, upper) for x in (accurate_x, inaccurate_x))
    steps = _interpolate_points(first, last, lower, upper)
    steps[:, 0] = accurate_x

    # One path moves each parameter alone, and the last moves all of them.
    is_moved = np.vstack([np.eye(parameter_count, dtype=bool), np.ones(parameter_count, bool)])
    points = np.where(is_moved[:, None], steps[:, None], accurate_x[:, None, None])
    penalties = estimate_penalty(engine, *_flatten_paths(instance_ids, points)).reshape(points.shape[:3])
    is_inaccurate = penalties > np.maximum(MAX_ACCURATE_PENALTY, MAX_PENALTY_RATIO * penalties[..., :1])
    has_error, last_accurate = is_inaccurate.any(2), is_inaccurate.argmax(2) - 1

    is_alone = has_error[:, :-1].any(1, keepdims=True)
    is_narrowed = np.where(is_alone, has_error[:, :-1], has_error[:, -1:] & (np.abs(last - first) > MIN_JOINT_DISTANCE))
    step_indices = np.where(is_alone, last_accurate[:, :-1], last_accurate[:, -1:])
    limits = steps[np.arange(point_count)[:, None], step_indices, np.arange(parameter_count)]
    return (
        np.where(is_narrowed & (last < first), np.minimum(limits, accurate_x), lower),
        np.where(is_narrowed & (last > first), np.maximum(limits, accurate_x), upper),
    )


def narrow_flat_bounds(
    engine: Engine, instance_ids: np.ndarray, x: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `lower` and `upper`, narrowed in each parameter that can alone remove the rounding error at `x`.

    That is a parameter so far along an asymptote that a less extreme value has the same likelihood. No accurate point
    need be known, and the result excludes `x`. The shapes are those of `narrow_bounds`.
    """
    point_count, parameter_count = x.shape
    first = _map_to_log_scale(x, lower, upper)
    steps = _interpolate_points(first, np.zeros_like(first), lower, upper)
    steps[:, 0] = x
    points = np.where(np.eye(parameter_count, dtype=bool)[:, None], steps[:, None], x[:, None, None])
    penalties = estimate_penalty(engine, *_flatten_paths(instance_ids, points)).reshape(points.shape[:3])

    # The limit is the first accurate step, if the next one confirms that the likelihood is level there.
    is_accurate = penalties < MAX_ACCURATE_PENALTY
    step_indices = (is_accurate[..., :-1] & is_accurate[..., 1:]).argmax(2)
    pairs = np.take_along_axis(points, (step_indices[..., None] + np.arange(2))[..., None], 2)
    values = engine.evaluate_points(*_flatten_paths(instance_ids, pairs)).value.reshape(pairs.shape[:3])
    with np.errstate(invalid="ignore"):
        is_narrowed = (
            (step_indices > 0) & (lower < upper) & (np.abs(values[..., 1] - values[..., 0]) < LOGLIK_TOLERANCE)
        )
    limits = steps[np.arange(point_count)[:, None], step_indices, np.arange(parameter_count)]
    return np.where(is_narrowed & (limits > x), limits, lower), np.where(is_narrowed & (limits < x), limits, upper)


def confine_bounds(
    engine: Engine,
    instance_ids: np.ndarray,
    starts: np.ndarray,
    inaccurate_x: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    is_axis: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds that keep runs from `starts` from ending at `inaccurate_x`, with the shapes of `narrow_bounds`.

    A profile's parameter, which `is_axis` marks, is narrowed only if no other can remove the rounding error.
    """
    flat_lower, flat_upper = narrow_flat_bounds(engine, instance_ids, inaccurate_x, lower, upper)
    flat_lower, flat_upper = np.where(is_axis, lower, flat_lower), np.where(is_axis, upper, flat_upper)
    if (rows := np.flatnonzero(((flat_lower == lower) & (flat_upper == upper)).all(1))).size:
        flat_lower[rows], flat_upper[rows] = narrow_bounds(
            engine, instance_ids[rows], starts[rows], inaccurate_x[rows], lower[rows], upper[rows]
        )
    return flat_lower, flat_upper


def _flatten_paths(instance_ids: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the instance and the row for each of `points`, whose axes are instances, paths, steps and parameters."""
    return np.repeat(instance_ids, points.shape[1] * points.shape[2]), points.reshape(-1, points.shape[3])


def _map_to_log_scale(x: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return `x` on a scale that is logarithmic towards each bound and towards infinity."""
    return np.arcsinh(apply_link(move_inside(x, lower, upper), lower, upper))


def _interpolate_points(first: np.ndarray, last: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return the points at `PATH_FRACTIONS` between two results of `_map_to_log_scale`, along axis 1."""
    with np.errstate(over="ignore"):
        link_values = np.sinh(first[:, None] + PATH_FRACTIONS[:, None] * (last - first)[:, None])
    return np.where(
        (lower < upper)[:, None], apply_inverse_link(link_values, lower[:, None], upper[:, None]), lower[:, None]
    )
