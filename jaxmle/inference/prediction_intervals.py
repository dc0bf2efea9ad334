"""Confidence and prediction intervals for a model's rows. Each result has shape (rows, entries).

Parameter points are given in *whitened* coordinates, in which the estimates have a standard normal distribution.
"""

import math
from collections.abc import Iterator

import numpy as np

from jaxmle.compiler.jax_compat import is_callback
from jaxmle.compiler.tracing.jaxprs import iterate_equations
from jaxmle.errors import ModelError
from jaxmle.inference.fitted_rows import FittedRows, RowChunk, RowOutput
from jaxmle.inference.whitening import compute_covariance_factor
from jaxmle.specification.bounds import move_inside

#: In standard errors, the step of a central difference. Its relative error is of the order of the square.
DIFFERENCE_STEP = 1e-3
#: A step changes some coordinate by at least this fraction, so that it is not lost to rounding in a near-exact fit.
MIN_RELATIVE_STEP = 1e-9
#: In standard errors, the standard deviations of the pairs of opposite points that find a prediction's range. The near
#: ones surround any confidence region, and the far ones saturate an inverse link.
NEAR_RANGE_SCALES, FAR_RANGE_SCALES = np.geomspace(2, 30, 24), np.geomspace(1e3, 1e12, 8)
#: The number of points at which two linearizations are compared, and their standard deviation in standard errors.
LINEARITY_POINT_COUNT, LINEARITY_SCALE = 8, 0.25
#: Combined with the seed, so that no stream of random numbers repeats one from which a user has generated data.
RANDOM_STREAM_ID = 0x70726564


class _WhitenedEvaluator:
    """Evaluates `output` for `chunk` at points in whitened coordinates."""

    def __init__(self, rows: FittedRows, output: RowOutput, chunk: RowChunk) -> None:
        self.rows, self.output, self.chunk, self.layout = rows, output, chunk, rows.model.layout
        self.center = self.layout.compute_coordinates(chunk.estimates)
        self.factor = compute_covariance_factor(rows.fit, chunk.fitted_ids, self.center)
        self.bounds = [np.tile(limit, (len(self.center), 1)) for limit in self.layout.limits]
        for bounds, limit in zip(self.bounds, (rows.fit.arrays.lower, rows.fit.arrays.upper), strict=True):
            for name, part in self.layout.coordinate_slices.items():
                if name not in self.layout.structures:
                    bounds[:, part] = limit[chunk.fitted_ids, self.layout.element_slices[name]]

    def evaluate_points(self, points: np.ndarray, is_clipped: bool, seed: int = 0) -> Iterator[np.ndarray]:
        """Yield batches with shape (rows, points, entries), for `points` with shape (groups or 1, points, coordinates).

        If `is_clipped`, a point is moved inside the bounds.
        """

        @np.errstate(all="ignore")
        def make_elements(indices: np.ndarray) -> np.ndarray:
            x = self.center[:, None] + points[:, indices] @ self.factor.mT
            if is_clipped:
                x = move_inside(x, self.bounds[0][:, None], self.bounds[1][:, None])
            return self.layout.compute_elements(x.reshape(-1, x.shape[2])).reshape(*x.shape[:2], -1)

        return self.rows.evaluate_points(self.output, self.chunk, make_elements, points.shape[1], seed)


@np.errstate(all="ignore")
def compute_confidence_interval(
    rows: FittedRows, output: RowOutput, chunk: RowChunk, predictions: np.ndarray, critical_value: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the delta method's standard errors of `predictions`, and the lower and upper endpoints.

    An interval is symmetric on the scale on which the prediction is closer to linear in the parameters: its own, or the
    log or logit that its range implies. So it is the usual one for a linear model, and for a log or logit link.
    """
    evaluator, rng = _WhitenedEvaluator(rows, output, chunk), np.random.default_rng(RANDOM_STREAM_ID)
    coordinate_count = evaluator.center.shape[1]
    relative_changes = np.abs(evaluator.factor / evaluator.center[:, :, None])
    steps = np.fmax(DIFFERENCE_STEP, np.nan_to_num(MIN_RELATIVE_STEP / np.fmax.reduce(relative_changes, 1), posinf=0))
    axis_points = steps[:, :, None] * np.eye(coordinate_count)
    test_points = rng.normal(0, LINEARITY_SCALE, (LINEARITY_POINT_COUNT, coordinate_count))
    points = np.concatenate([axis_points, -axis_points, np.tile(test_points, (len(steps), 1, 1))], axis=1)
    values = np.concatenate(list(evaluator.evaluate_points(points, is_clipped=False)), axis=1)
    forward, backward, test_values = np.split(values, [coordinate_count, 2 * coordinate_count], axis=1)
    gradients = (forward - backward) / (2 * chunk.repeat_for_rows(steps)[:, :, None])
    se = np.linalg.norm(gradients, axis=1)

    minimum, maximum = _find_range(evaluator, predictions, rng)
    below, above = predictions - minimum, maximum - predictions
    changes, linear_changes = test_values - predictions[:, None], test_points @ gradients
    link_changes = _apply_link_step(linear_changes, below[:, None], above[:, None])
    linear_error, link_error = (np.nansum((changes - each) ** 2, axis=1) for each in (linear_changes, link_changes))
    uses_link = (link_error < linear_error) & np.isfinite(link_changes).all(1)
    lower, upper = (
        np.clip(predictions + np.where(uses_link, _apply_link_step(step, below, above), step), minimum, maximum)
        for step in (-critical_value * se, critical_value * se)
    )
    return se, lower, upper


def _find_range(
    evaluator: _WhitenedEvaluator, predictions: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the least and the greatest of `predictions` and those at widely spread points within the bounds."""
    equations = iterate_equations(evaluator.output.program.program.jaxpr)
    may_not_return = any(eqn.primitive.name == "while" or is_callback(eqn) for eqn in equations)  # as an ODE solver
    scales = NEAR_RANGE_SCALES if may_not_return else np.concatenate([NEAR_RANGE_SCALES, FAR_RANGE_SCALES])
    points = scales[:, None] * rng.normal(size=(len(scales), evaluator.center.shape[1]))
    minimum = maximum = predictions
    for values in evaluator.evaluate_points(np.concatenate([points, -points])[None], is_clipped=True):
        minimum, maximum = np.fmin(minimum, np.fmin.reduce(values, 1)), np.fmax(maximum, np.fmax.reduce(values, 1))
    return minimum, maximum


def _apply_link_step(step: np.ndarray, below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """Return the change in a value for a step on the logit scale of its range, which is `step` to first order.

    `below` and `above` are its distances from the ends of the range. If one is infinite, the scale is logarithmic.
    """
    behind, ahead = np.where(step > 0, below, above), np.where(step > 0, above, below)
    link_step = np.abs(step) * (1 / below + 1 / above)
    return -np.sign(step) * np.expm1(-link_step) / (np.exp(-link_step) / behind + 1 / ahead)


@np.errstate(invalid="ignore")
def compute_prediction_interval(
    rows: FittedRows, output: RowOutput, chunk: RowChunk, level: float, draw_count: int, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the standard deviation of the simulated responses, and the order statistics that enclose `level` of them.

    Each draw has its own parameters. Only the draws in the tails are kept. A row that has a NaN draw is NaN.
    """
    tail_count = math.floor(round((draw_count + 1) * (1 - level) / 2, 9))
    if not tail_count:
        raise ModelError(
            f"`draws` must be at least {math.ceil(2 / (1 - level)):,} for level={level}, not {draw_count}."
        )
    if np.isnan(rows.fit.arrays.standard_errors[chunk.fitted_ids]).all():
        batches = rows.evaluate_repeatedly(output, chunk, chunk.estimates, draw_count, seed)
    else:
        evaluator, rng = _WhitenedEvaluator(rows, output, chunk), np.random.default_rng([RANDOM_STREAM_ID, seed])
        batches = evaluator.evaluate_points(rng.normal(size=(1, draw_count, evaluator.center.shape[1])), True, seed)
    origin, total, squared_total, tails = None, 0.0, 0.0, None
    for values in batches:
        origin = values[:, :1] if origin is None else origin  # so that the sums do not cancel
        total, squared_total = total + (values - origin).sum(1), squared_total + ((values - origin) ** 2).sum(1)
        tails = np.sort(values.mT if tails is None else np.concatenate([tails, values.mT], axis=2))
        if tails.shape[2] > 2 * tail_count:
            tails = np.concatenate([tails[..., :tail_count], tails[..., -tail_count:]], axis=2)
    assert tails is not None
    sd = np.sqrt((squared_total - total**2 / draw_count) / (draw_count - 1))
    lower, upper = (np.where(np.isnan(tails[..., -1]), np.nan, tails[..., i]) for i in (tail_count - 1, -tail_count))
    return sd, lower, upper
