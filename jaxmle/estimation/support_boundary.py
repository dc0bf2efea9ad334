"""Maximize a likelihood on the boundary of its support, where constraints that the box does not describe are active.

The method is sequential quadratic programming with supporting hyperplanes (Veinott, 1967). Each trial minimizes a
damped quadratic model subject to the box and the *cuts* so far. A trial outside the support adds a cut: the tangent
plane where the segment from an interior point to the trial crosses the boundary. Values are negative log-likelihoods.
"""

import numpy as np

from jaxmle.data.rows import get_rows
from jaxmle.estimation.accurate_region import MAX_ACCURATE_PENALTY
from jaxmle.estimation.optimality import OptimalityCheck
from jaxmle.estimation.quadratic_programs import solve_quadratic_programs
from jaxmle.estimation.roundoff import estimate_penalty
from jaxmle.estimation.support_geometry import (
    Frame,
    Support,
    evaluate_in_support,
    find_crossings,
    find_frame,
    find_tangent_planes,
)
from jaxmle.optimizers.newton import GROWTH_RATIO, SHRINK_RATIO, estimate_resolution, estimate_roundoff
from jaxmle.optimizers.protocol import RunResult
from jaxmle.runtime import Engine
from jaxmle.specification.bounds import RELATIVE_MARGIN, move_inside

#: In log-likelihood units. A point that is worse by this counts as outside the support, as with a constant penalty.
MIN_BOUNDARY_JUMP = 10.0
#: In steps that change the value by about one. A run that a boundary stopped is nearer to it than the first along some
#: axis. One that reached its step limit may still be approaching, and gets the second.
STALLED_DETECTION_DISTANCE, UNFINISHED_DETECTION_DISTANCE = 1e-3, 1.0

#: Each pass has its own frame and cuts. A few suffice, as a pass can improve the value by any amount.
MAX_PASS_COUNT = 8
#: In log-likelihood units. After improving by more than the first, the frame no longer fits the point. A pass then ends
#: once it predicts a decrease below the second, and another follows.
MAX_PASS_IMPROVEMENT, COARSE_TOLERANCE = 10.0, 1e-3
#: A pass takes at most the first plus the second for each parameter. A curved face needs the most.
BASE_ITERATIONS, ITERATIONS_PER_PARAMETER = 40, 15
#: A vertex needs one cut for each parameter, and a curved face a few.
CUTS_PER_PARAMETER = 6
#: In scales. A frame with a coarser resolution cannot measure a normal.
MAX_RESOLUTION = 1e-2
#: In units of the gauge. A trial stays this far inside each cut, plus the resolution, to allow for the cut's error.
CUT_MARGIN = 1e-9

#: Relative to the curvature that changes the value by one over a scale. A pass fails at the maximum.
MIN_DAMPING, INITIAL_DAMPING, MAX_DAMPING = 1e-12, 1e-2, 1e12
#: In the same units. After a wrong cut is deleted, this keeps the next trial, and so the next cut, near the point.
RESTART_DAMPING = 100.0
#: The damping changes by this factor after a step that the model predicted well or badly.
DAMPING_FACTOR = 10

#: In log-likelihood units. The KKT conditions hold if the undamped model predicts a smaller decrease than this.
KKT_TOLERANCE = 2e-8
#: Rounding of the parameters adds this multiple of the resolution to that tolerance.
RESOLUTION_FACTOR = 4
#: In log-likelihood units. If the margins of the cuts cost more than this, the gradient diverges at the boundary.
MAX_MARGIN_COST = 1e-4
#: Fractions of the distance to the center, over which rounding error shows as a change that no gradient explains.
CONSISTENCY_FRACTIONS = np.array([1e-7, 1e-6, 1e-5])


def maximize_on_boundary(
    engine: Engine, instance_ids: np.ndarray, check: OptimalityCheck
) -> tuple[RunResult, np.ndarray]:
    """Continue from each point of `check` at which the boundary of the support stopped the optimization.

    Returns:
        The points, of which the others are unchanged, and a mask of shape `(point_count, parameter_count)`. It marks
        the parameters of the active constraints at each point that meets the Karush-Kuhn-Tucker (KKT) conditions.
    """
    results = check.result.get_rows(np.arange(len(instance_ids)))
    is_constrained = np.zeros(results.x.shape, bool)
    is_finite = np.isfinite(results.value) & check.has_finite_derivatives
    rows = np.flatnonzero(is_finite & ~check.is_stationary & ~check.is_singular)
    if not rows.size:
        return results, is_constrained

    def get_support(rows: np.ndarray) -> Support:
        return Support(
            instance_ids[rows], check.lower[rows], check.upper[rows], results.value[rows] + MIN_BOUNDARY_JUMP
        )

    local_step = _estimate_local_steps(results, check.lower < check.upper)
    inward = check.gradient * local_step**2 * check.is_free  # the descent direction leaves the support
    distances = np.where(results.reached_max_steps, UNFINISHED_DETECTION_DISTANCE, STALLED_DETECTION_DISTANCE)
    steps = (distances[:, None] * local_step)[rows, None] * np.eye(local_step.shape[1])
    x, lower, upper = results.x[rows, None], check.lower[rows, None], check.upper[rows, None]
    probes = np.clip(np.concatenate([x + steps, x - steps], axis=1), (x + lower) / 2, (x + upper) / 2)
    rows = rows[np.isinf(evaluate_in_support(engine, get_support(rows), probes)).any(1)]
    # Where cancellation gives `log(0)`, the boundary is one of the arithmetic, and not of the support.
    rows = rows[estimate_penalty(engine, instance_ids[rows], results.x[rows]) <= MAX_ACCURATE_PENALTY]

    for _ in range(MAX_PASS_COUNT):
        if not rows.size:
            break
        starts = results.get_rows(rows)
        local_step = _estimate_local_steps(starts, (check.lower < check.upper)[rows])
        frame = find_frame(
            engine, get_support(rows), starts.x, inward[rows], local_step, starts.optimality.typical_size
        )
        has_interior = frame.resolution < MAX_RESOLUTION
        rows, frame = rows[has_interior], get_rows(frame, has_interior)
        if not rows.size:
            break
        solver = _CuttingPlaneSolver(engine, get_support(rows), frame, results.get_rows(rows))
        solver.run_iterations()
        is_accurate = estimate_penalty(engine, instance_ids[rows], solver.best.x) <= MAX_ACCURATE_PENALTY
        is_accepted = solver.check_consistency() & is_accurate
        improvement = np.where(is_accepted, results.value[rows] - solver.best.value, 0)
        results.set_rows(rows[is_accepted], solver.best.get_rows(is_accepted))
        is_constrained[rows] = solver.is_constrained & is_accepted[:, None]
        inward[rows] = frame.center - solver.best.x
        rows = rows[(improvement > solver.tolerance) & ~solver.is_constrained.any(1)]
    return results, is_constrained


def _estimate_local_steps(results: RunResult, is_searched: np.ndarray) -> np.ndarray:
    """Return the step in each parameter that changes the value by about one, or else its typical size."""
    change_rate = np.fmax(np.abs(results.gradient), results.optimality.hessian_scale)
    return is_searched / np.maximum(change_rate, 1 / results.optimality.typical_size)


class _CuttingPlaneSolver:
    """One pass from the points `best`, in the coordinates of `frame`. Each method handles only the instances `rows`.

    Attributes:
        best: The best point of each instance so far, with its Hessian.
        cuts: Of shape `(instance_count, cut_count, parameter_count)`: normals from `find_tangent_planes`, or zero.
        is_constrained: The mask that `maximize_on_boundary` returns.
    """

    def __init__(self, engine: Engine, support: Support, frame: Frame, best: RunResult) -> None:
        self.engine, self.support, self.frame, self.best = engine, support, frame, best
        instance_count, parameter_count = best.x.shape
        self.cuts = np.zeros((instance_count, CUTS_PER_PARAMETER * parameter_count, parameter_count))
        self.is_constrained = np.zeros(best.x.shape, bool)
        self.damping = np.full(instance_count, INITIAL_DAMPING)
        self.margin = CUT_MARGIN + frame.resolution
        self.tolerance = KKT_TOLERANCE + estimate_roundoff(best.value) + RESOLUTION_FACTOR * frame.resolution

    def run_iterations(self) -> None:
        rows, stale_values = np.arange(len(self.damping)), self.best.value - MAX_PASS_IMPROVEMENT
        for _ in range(BASE_ITERATIONS + ITERATIONS_PER_PARAMETER * self.best.x.shape[1]):
            if not rows.size:
                break
            steps, decrease, multipliers = self._compute_steps(rows)
            self._try_steps(rows, steps, decrease)
            is_stale = self.best.value[rows] < stale_values[rows]
            if (is_done := (decrease < self.tolerance[rows]) & ~is_stale).any():
                is_done[is_done] = self._confirm_cuts(rows[is_done], multipliers[is_done])
            is_done |= is_stale & (decrease < COARSE_TOLERANCE)
            rows = rows[~is_done & (self.damping[rows] < MAX_DAMPING)]

    def check_consistency(self) -> np.ndarray:
        """Return whether the change in value toward the center is between the predictions at its two ends."""
        best = self.best
        points = best.x[:, None] + CONSISTENCY_FRACTIONS[:, None] * (self.frame.center - best.x)[:, None]
        instance_ids = np.repeat(self.support.instance_ids, points.shape[1])
        evaluated = self.engine.evaluate_points(instance_ids, points.reshape(len(instance_ids), -1))
        with np.errstate(invalid="ignore", over="ignore"):
            change = evaluated.value.reshape(points.shape[:2]) - best.value[:, None]
            gradients = np.broadcast_arrays(best.gradient[:, None], evaluated.gradient.reshape(points.shape))
            errors = np.sum(np.stack(gradients) * (points - best.x[:, None]), axis=3) - change
            tolerance = (self.tolerance + estimate_resolution(best.value))[:, None]
            return ((errors.min(0) <= tolerance) & (errors.max(0) >= -tolerance)).all(1)

    def _compute_slacks(self, rows: np.ndarray) -> np.ndarray:
        return 1 - np.matvec(self.cuts[rows], get_rows(self.frame, rows).scale_points(self.best.x[rows]))

    def _compute_steps(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the steps, the decreases that the model predicts, and the multipliers of the cuts.

        The damping is reduced until a decrease exceeds the tolerance, so a smaller one shows a KKT point.
        """
        x, scale = self.best.x[rows], self.frame.scale[rows]
        gradient = self.best.gradient[rows] * scale
        hessian = self.best.hessian[rows] * scale[:, None] * scale[:, :, None]
        axes = np.eye(x.shape[1]) * (scale > 0)[:, None]
        normals = np.concatenate([self.cuts[rows], axes, -axes], axis=1)
        gaps = np.stack([self.support.upper[rows] - x, x - self.support.lower[rows]]) / np.where(scale > 0, scale, 1)
        slacks = np.maximum(np.concatenate([self._compute_slacks(rows) - self.margin[rows, None], *gaps], axis=1), 0)

        steps, decrease, multipliers = np.zeros_like(x), np.zeros(len(x)), np.zeros_like(slacks)
        pending = np.arange(len(rows))
        while pending.size:
            damping = self.damping[rows[pending]]
            steps[pending], decrease[pending], multipliers[pending] = solve_quadratic_programs(
                hessian[pending], gradient[pending], damping, normals[pending], slacks[pending]
            )
            pending = pending[(decrease[pending] < self.tolerance[rows[pending]]) & (damping > MIN_DAMPING)]
            self.damping[rows[pending]] = np.maximum(self.damping[rows[pending]] / DAMPING_FACTOR**3, MIN_DAMPING)
        return steps * scale, decrease, multipliers[:, : self.cuts.shape[1]]

    def _try_steps(self, rows: np.ndarray, steps: np.ndarray, decrease: np.ndarray) -> None:
        """Move to each trial or to its crossing if that is better, and update the cuts and the damping."""
        engine, support, frame = self.engine, get_rows(self.support, rows), get_rows(self.frame, rows)
        margin = RELATIVE_MARGIN * frame.scale
        trials = move_inside(self.best.x[rows] + steps, support.lower, support.upper, (margin, margin))
        is_outside = np.isinf(evaluate_in_support(engine, support, trials[:, None])[:, 0])
        is_cut = is_outside & (decrease >= self.tolerance[rows])
        if (indices := np.flatnonzero(is_cut)).size:
            trials[indices], is_cut[indices] = self._add_cuts(rows[indices], trials[indices])

        evaluated = engine.evaluate_points(support.instance_ids, trials, hessian=True)
        is_finite = np.isfinite(evaluated.value) & np.isfinite(evaluated.gradient).all(1)
        is_finite &= np.isfinite(evaluated.hessian).all((1, 2))
        improvement = np.where(is_finite, self.best.value[rows] - evaluated.value, -np.inf)
        self.best.set_rows(rows[improvement > 0], evaluated.get_rows(improvement > 0))
        self.cuts[rows] *= (self._compute_slacks(rows) >= -self.tolerance[rows, None])[..., None]
        is_poor = ~is_cut & ~(improvement > SHRINK_RATIO * decrease)
        factors = np.select([is_poor, improvement > GROWTH_RATIO * decrease], [DAMPING_FACTOR, 1 / DAMPING_FACTOR], 1)
        self.damping[rows] = np.maximum(self.damping[rows] * factors, MIN_DAMPING)

    def _add_cuts(self, rows: np.ndarray, trials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a point just inside the crossing toward each of `trials`, and whether the cut there was valid."""
        engine, support, frame = self.engine, get_rows(self.support, rows), get_rows(self.frame, rows)
        crossings = find_crossings(engine, support, frame, trials)
        # A smooth increase to `max_value` is no boundary. It shows that the step was too long.
        values = evaluate_in_support(engine, support, crossings[:, None])[:, 0]
        is_valid, normals = values < support.max_value - MIN_BOUNDARY_JUMP / 2, np.zeros_like(trials)
        normals[is_valid] = find_tangent_planes(engine, *get_rows((support, frame, crossings), is_valid))
        # A tangent plane of a concave face can exclude the best point. It is then measured on that point's own ray.
        x = self.best.x[rows]
        if (is_concave := np.vecdot(normals, frame.scale_points(x)) > 1 + self.tolerance[rows]).any():
            arguments = engine, *get_rows((support, frame), is_concave)
            near_crossings = find_crossings(*arguments, (2 * x - frame.center)[is_concave])
            normals[is_concave] = find_tangent_planes(*arguments, near_crossings)
        # A new cut replaces an empty one, or else the one that is farthest from the trial.
        gauges = np.where(self.cuts[rows].any(2), np.matvec(self.cuts[rows], frame.scale_points(trials)), -np.inf)
        self.cuts[rows, gauges.argmin(1)] = normals
        return crossings + self.margin[rows, None] * (frame.center - crossings), normals.any(1) & ~is_concave

    def _confirm_cuts(self, rows: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
        """Return whether every cut with a positive multiplier matches the boundary at the point, and delete the others.

        A cut that was measured elsewhere is wrong here if the support is not convex. The support then has a point that
        is just beyond that cut, and inside the other active constraints.
        """
        support, scale, tolerance = get_rows(self.support, rows), self.frame.scale[rows], self.tolerance[rows, None]
        is_active, slacks, x = multipliers > 0, self._compute_slacks(rows), self.best.x[rows]
        cuts = self.cuts[rows] * is_active[..., None]
        is_movable = np.minimum(x - support.lower, support.upper - x) > tolerance * scale
        directions = np.linalg.pinv(cuts * is_movable[:, None]).mT
        offsets = directions * (slacks + 2 * tolerance)[..., None] - directions.sum(1)[:, None] * tolerance[..., None]
        points = np.where(is_active[..., None], x[:, None] + offsets * scale[:, None], np.nan)
        is_wrong = np.isfinite(evaluate_in_support(self.engine, support, points))
        is_confirmed = ~is_wrong.any(1) & (cuts.any(2) == is_active).all(1)  # the last step can delete a cut

        distances = np.clip(slacks, 0, self.margin[rows, None]) + self.frame.resolution[rows, None]
        margin_cost = np.vecdot(multipliers, distances)
        is_bounded = margin_cost < MAX_MARGIN_COST + RESOLUTION_FACTOR * tolerance[:, 0]
        self.is_constrained[rows] = cuts.any(1) & (is_confirmed & is_bounded)[:, None]
        self.cuts[rows] *= ~is_wrong[..., None]
        self.damping[rows] = RESTART_DAMPING
        return is_confirmed
