"""Newton refinement of the end points of the multi-start search, and the convergence status of each estimate.

Values are negative log-likelihoods, so lower is better.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.data.rows import set_rows
from jaxmle.estimation.accurate_region import MAX_ACCURATE_PENALTY, MAX_PENALTY_RATIO, narrow_bounds
from jaxmle.estimation.candidates import LOGLIK_TOLERANCE, Candidates, find_segment_argmin, merge_duplicates
from jaxmle.estimation.conditioning import refine_ill_conditioned
from jaxmle.estimation.divergence import Divergence
from jaxmle.estimation.limits import find_bound_limits, maximize_others
from jaxmle.estimation.optimality import OptimalityCheck
from jaxmle.estimation.probing import ProbeResult, has_gradient_jump, probe_points
from jaxmle.estimation.roundoff import estimate_penalty
from jaxmle.estimation.singularities import has_singular_bound, is_near_singularity
from jaxmle.estimation.standard_errors import Uncertainty, compute_uncertainty
from jaxmle.estimation.support_boundary import maximize_on_boundary
from jaxmle.optimizers.newton import estimate_resolution, estimate_roundoff
from jaxmle.optimizers.optimality import MAGNITUDE_LIMIT_FACTOR
from jaxmle.optimizers.protocol import RunResult, StoppingCriteria
from jaxmle.runtime import Engine
from jaxmle.specification import Layout
from jaxmle.specification.bounds import MAX_MAGNITUDE, is_extremely_near_bound
from jaxmle.status import STATUS_DTYPE, Status

#: The limit on Newton steps for every candidate. Convergence is quadratic near a regular maximum, so few are needed.
REFINEMENT_STEPS = 10
#: The limit for a best point that needs more, as in a narrow curved valley or on the way to a singularity.
LONG_REFINEMENT_STEPS = 300
#: A long BFGS run takes at most the first plus the second for each parameter. It must converge, unlike a search run.
LONG_BFGS_BASE_STEPS, LONG_BFGS_STEPS_PER_PARAMETER = 500, 20
#: In log-likelihood units. At a nonsmooth maximum Newton's method makes no progress, so BFGS must reach full precision.
RESTART_MIN_CHANGE = 1e-12
#: How many times the optimization restarts from a better point that probing found. A diverging one always has another.
MAX_RESTART_COUNT = 8
#: In log-likelihood units. A point moves onto a bound if its value increases by at most this plus its rounding error.
SNAP_TOLERANCE = 1e-8
#: Two strict maxima are the same within this fraction of each parameter's unit step, or of its typical size if less.
MERGE_FRACTION = 0.01
#: In log-likelihood units. A point farther below the best is outside any usual interval, and is not worth probing.
MAX_NONSMOOTH_GAP = 20
#: A penalty may grow by this factor at no cost, as two estimates of the same rounding error differ by about that.
PENALTY_SCATTER = 2
#: In log-likelihood units. Refined maxima this close are exactly tied, as by a symmetry of the model.
TIE_TOLERANCE = 1e-7
#: An element differs between two tied maxima if it does by more than the first fraction of its standard error, or
#: without one by more than the second fraction of its magnitude.
MIN_TIE_SE_FRACTION, MIN_TIE_RELATIVE_DIFFERENCE = 1e-2, 1e-3


class Estimates(NamedTuple):
    """The result of refinement. Each array's first axis is the groups."""

    maxima: Candidates  # the estimate, and then the other confirmed local maxima
    status: np.ndarray
    uncertainty: Uncertainty
    n_hits: np.ndarray

    @classmethod
    def create_empty(cls, layout: Layout) -> Estimates:
        """Return the estimates of no groups."""
        size, matrix_size = layout.element_count, 0 if layout.is_large else layout.element_count
        uncertainty = Uncertainty(
            np.zeros((0, matrix_size, matrix_size)), np.zeros((0, size)), *np.zeros((2, 0, size), bool)
        )
        maxima = Candidates.create_empty(0, 1, layout.coordinate_count)
        return cls(maxima, np.zeros(0, STATUS_DTYPE), uncertainty, np.zeros(0, int))


def make_long_bfgs_criteria(parameter_count: int, min_change: float) -> StoppingCriteria:
    return StoppingCriteria(LONG_BFGS_BASE_STEPS + LONG_BFGS_STEPS_PER_PARAMETER * parameter_count, min_change)


class Refiner:
    """Refines candidates to full precision, and classifies the best of each instance.

    In each method, `instance_ids` has the instance of each row of the other arguments.

    Args:
        engine: Runs the solvers.
        lower: The lower bounds of all of the engine's instances, of shape `(instance_count, parameter_count)`.
        upper: The upper bounds, of the same shape.
        is_step_limit_strict: Whether the user set `max_steps`. A run that reached it is then *halted*: it is not
            refined, and is classified where it stopped.
    """

    def __init__(self, engine: Engine, lower: np.ndarray, upper: np.ndarray, is_step_limit_strict: bool) -> None:
        self.engine, self.lower, self.upper, self.is_step_limit_strict = engine, lower, upper, is_step_limit_strict

    @np.errstate(all="ignore")  # candidates and probes reach extreme values by design
    def refine_candidates(self, instance_ids: np.ndarray, candidates: Candidates) -> Estimates:
        """Return the estimate for each of `instance_ids`, whose row of `candidates` must have at least one point.

        Of tied maxima, the one that the first slot leads to is the estimate.
        """
        rows, slots = np.nonzero(np.isfinite(candidates.value))
        point_instance_ids = instance_ids[rows]
        is_halted = candidates.reached_max_steps[rows, slots] & self.is_step_limit_strict
        results, penalties = self._refine_points(point_instance_ids, candidates.x[rows, slots], is_halted)

        penalized_values = results.value + penalties
        is_nonsmooth_maximum = self._confirm_nonsmooth_points(
            point_instance_ids, rows, results, penalized_values, is_halted
        )
        is_strict = self._check_optimality(point_instance_ids, results).is_strict
        best_indices = _select_best_points(rows, slots, results.value, penalties, penalized_values)
        best_strict_indices = find_segment_argmin(rows, np.where(is_strict, penalized_values, np.inf))
        best, is_best_halted = results.get_rows(best_indices), is_halted[best_indices]
        status, is_nonsmooth, divergence = self._confirm_maxima(instance_ids, best, is_best_halted)
        is_settled = self._settle_irregular_points(instance_ids, best, status, is_nonsmooth, divergence, is_best_halted)
        # These are other points of the same valley, or on the way to the same limit.
        penalized_values[is_settled[rows] & ~is_strict & (penalized_values > best.value[rows] + LOGLIK_TOLERANCE)] = (
            np.inf
        )

        # A singularity is no maximum, so a strict maximum below it is the better estimate. The status still reports it.
        check = self._check_optimality(instance_ids, best)
        is_singularity = is_near_singularity(best, results.x[best_strict_indices], check.lower, check.upper)
        is_singularity &= (status != Status.CONVERGED) & ~is_best_halted & ~is_settled
        if (steep := np.flatnonzero(is_singularity & is_strict[best_strict_indices])).size:
            is_tested = np.ones((len(steep), best.x.shape[1]), bool)
            is_singularity[steep] = has_singular_bound(
                self.engine, instance_ids[steep], check.get_rows(steep), is_tested
            )
        if (is_replaced := (check.is_singular | is_singularity) & is_strict[best_strict_indices]).any():
            status[is_replaced], divergence.is_diverging[is_replaced] = Status.UNBOUNDED, False
            penalized_values[is_replaced[rows] & ~is_strict] = np.inf
            best_indices[is_replaced] = best_strict_indices[is_replaced]
            best.set_rows(is_replaced, results.get_rows(best_indices[is_replaced]))
            check = self._check_optimality(instance_ids, best)
        is_maximum = (status == Status.CONVERGED) | is_replaced | divergence.is_diverging.any(1)
        is_nonsmooth &= (is_maximum & ~check.is_stationary)[:, None]
        estimate_uncertainty = compute_uncertainty(
            self.engine.layout, check, is_maximum, is_nonsmooth, divergence.is_diverging
        )

        is_inaccurate = penalties > np.maximum(MAX_ACCURATE_PENALTY, MAX_PENALTY_RATIO * penalties[best_indices][rows])
        penalized_values[is_inaccurate & (penalized_values > best.value[rows] + LOGLIK_TOLERANCE)] = np.inf
        results.set_rows(best_indices, best)
        penalized_values[best_indices] = best.value
        refined = Candidates(*(array.copy() for array in candidates))
        refined.x[rows, slots] = results.x
        refined.value[rows, slots] = np.where(np.isnan(penalized_values), np.inf, penalized_values)
        hit_counts = np.sum(refined.hit_counts, axis=1, where=refined.value <= best.value[:, None] + LOGLIK_TOLERANCE)
        refined_check = self._check_optimality(point_instance_ids, results)
        maxima = _select_local_maxima(refined, rows, slots, refined_check, is_nonsmooth_maximum, best_indices)
        is_converged = status == Status.CONVERGED
        is_tied = _find_tied_elements(self.engine.layout, maxima, estimate_uncertainty.standard_errors)
        estimate_uncertainty.is_unidentified[is_converged] |= is_tied[is_converged]
        return Estimates(maxima, status, estimate_uncertainty, hit_counts)

    def _refine_points(
        self, instance_ids: np.ndarray, starts: np.ndarray, is_halted: np.ndarray
    ) -> tuple[RunResult, np.ndarray]:
        """Return the result of a short Newton run from each of `starts`, and its rounding penalty.

        A point stays at its start if it is halted, or if rounding error explains all of its improvement.
        """
        results = self.engine.run_newton(instance_ids, starts, 0 if is_halted.all() else REFINEMENT_STEPS)
        penalties = self._compute_penalty(instance_ids, results)
        if (rows := np.flatnonzero(is_halted | (penalties > 0))).size:
            unmoved = self.engine.run_newton(instance_ids[rows], starts[rows], 0)._replace(
                reached_max_steps=is_halted[rows]
            )
            start_penalties = self._compute_penalty(instance_ids[rows], unmoved)
            is_reverted = is_halted[rows] | ~_is_no_worse(
                results.value[rows], penalties[rows], unmoved.value, start_penalties
            )
            results.set_rows(rows[is_reverted], unmoved.get_rows(is_reverted))
            penalties[rows[is_reverted]] = start_penalties[is_reverted]
        self._snap_to_bounds(instance_ids, results)
        return results, penalties

    def _confirm_nonsmooth_points(
        self,
        instance_ids: np.ndarray,
        rows: np.ndarray,
        results: RunResult,
        penalized_values: np.ndarray,
        is_halted: np.ndarray,
    ) -> np.ndarray:
        """Return which of `results`, other than the best in its entry of `rows`, are nonsmooth maxima.

        The points that need a restart to tell are updated in place, in `results` and `penalized_values`.
        """
        gaps = penalized_values - penalized_values[find_segment_argmin(rows, penalized_values)][rows]
        is_examined = (
            (gaps > LOGLIK_TOLERANCE) & (gaps < MAX_NONSMOOTH_GAP) & ~results.optimality.is_strict & ~is_halted
        )
        is_examined &= penalized_values <= results.value + MAX_ACCURATE_PENALTY  # rounding error looks nonsmooth
        is_confirmed, indices = np.zeros(len(rows), bool), np.flatnonzero(is_examined)
        if indices.size:
            check = self._check_optimality(instance_ids[indices], results.get_rows(indices))
            is_sloping = ~check.is_stationary & ~check.is_singular
            indices, check = indices[is_sloping], check.get_rows(is_sloping)
            indices = indices[has_gradient_jump(self.engine, instance_ids[indices], check)]
        if indices.size:
            points = results.get_rows(indices)
            status, is_nonsmooth, _ = self._confirm_maxima(instance_ids[indices], points, is_halted[indices])
            is_confirmed[indices] = (status == Status.CONVERGED) & is_nonsmooth.any(1)
            results.set_rows(indices, points)
            penalized_values[indices] = points.value + self._compute_penalty(instance_ids[indices], points)
        return is_confirmed

    def _settle_irregular_points(
        self,
        instance_ids: np.ndarray,
        best: RunResult,
        status: np.ndarray,
        is_nonsmooth: np.ndarray,
        divergence: Divergence,
        is_halted: np.ndarray,
    ) -> np.ndarray:
        """Find the regular maximum behind each point that only a limit or ill-conditioning makes irregular.

        `best`, `status` and `is_nonsmooth`, which are from `_confirm_maxima`, are updated in place.

        Returns:
            Whether each point was replaced.
        """
        is_settled = np.zeros(len(status), bool)
        check = self._check_optimality(instance_ids, best)
        is_near_bound = is_extremely_near_bound(best.x, check.lower, check.upper) & check.is_free
        if not (rows := np.flatnonzero((~check.is_strict | is_near_bound.any(1)) & ~is_halted)).size:
            return is_settled

        is_limit = np.zeros(best.x.shape, bool)
        is_limit[rows] = find_bound_limits(self.engine, instance_ids[rows], check.get_rows(rows))
        is_fixed = is_limit | divergence.is_diverging_alone
        if (limit_rows := np.flatnonzero((is_fixed.any(1) | (status == Status.STALLED)) & ~is_halted)).size:
            results = maximize_others(
                self.engine, instance_ids[limit_rows], check.get_rows(limit_rows), is_fixed[limit_rows]
            )
            # A parameter that leads these steps into rounding error, with no bound in its way, is on an asymptote.
            is_noisy = ~self._is_accurate(instance_ids[limit_rows], results, best.get_rows(limit_rows))
            if (noisy := limit_rows[is_noisy]).size:
                ids, lower, upper = instance_ids[noisy], check.lower[noisy], check.upper[noisy]
                bounds = narrow_bounds(self.engine, ids, best.x[noisy], results.x[is_noisy], lower, upper)
                is_asymptotic = (np.isinf(lower) & (bounds[0] > lower)) | (np.isinf(upper) & (bounds[1] < upper))
                is_fixed[noisy] |= is_asymptotic
                divergence.is_diverging[noisy] |= is_asymptotic
                status[noisy[is_asymptotic.any(1)]] = Status.UNBOUNDED
                results.set_rows(is_noisy, maximize_others(self.engine, ids, check.get_rows(noisy), is_fixed[noisy]))
            results.optimality.is_at_bound[:] |= is_limit[limit_rows]
            new_check = self._check_optimality(instance_ids[limit_rows], results)
            flat = np.flatnonzero(is_fixed[limit_rows].any(1) & ~new_check.is_strict & ~new_check.is_singular)
            curved, maxima = refine_ill_conditioned(
                self.engine, instance_ids[limit_rows[flat]], new_check.get_rows(flat)
            )
            results.set_rows(flat[curved], maxima)
            new_check = self._check_optimality(instance_ids[limit_rows], results)
            is_accepted = new_check.is_strict | (
                is_fixed[limit_rows].any(1) & new_check.is_stationary & ~new_check.is_singular
            )
            is_accepted &= self._is_accurate(instance_ids[limit_rows], results, best.get_rows(limit_rows))
            best.set_rows(limit_rows[is_accepted], results.get_rows(is_accepted))
            is_settled[limit_rows[is_accepted]] = True

        rows = rows[~is_settled[rows] & ~check.is_singular[rows] & ~check.is_strict[rows]]
        curved_rows, results = refine_ill_conditioned(self.engine, instance_ids[rows], check.get_rows(rows))
        rows = rows[curved_rows]
        is_accurate = self._is_accurate(instance_ids[rows], results, best.get_rows(rows))
        rows = rows[is_accurate]
        best.set_rows(rows, results.get_rows(is_accurate))
        is_settled[rows], divergence.is_diverging[rows] = True, False
        status[is_settled & ~divergence.is_diverging.any(1)], is_nonsmooth[is_settled] = Status.CONVERGED, False
        return is_settled

    def _confirm_maxima(
        self, instance_ids: np.ndarray, best: RunResult, is_halted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Divergence]:
        """Probe and restart each of the points `best`, in place, until it is confirmed or no probe improves on it.

        Returns:
            Each point's status, the parameters in which it is nonsmooth, and those that diverge.
        """
        status, is_nonsmooth = np.full(len(instance_ids), Status.CONVERGED, STATUS_DTYPE), np.zeros(best.x.shape, bool)
        divergence = Divergence(*np.zeros((2, *best.x.shape), bool))
        self._continue_newton(instance_ids, best, np.flatnonzero(best.reached_max_steps & ~is_halted))
        check = self._check_optimality(instance_ids, best)
        status[is_halted & ~check.is_strict] = Status.MAX_STEPS
        pending_rows = np.flatnonzero(~check.is_strict & ~is_halted)
        if not pending_rows.size:
            return status, is_nonsmooth, divergence
        unconverged_rows = pending_rows[~check.is_stationary[pending_rows]]
        self._restart_runs(instance_ids, best, unconverged_rows, best.x[unconverged_rows])
        for restart_count in range(MAX_RESTART_COUNT + 1):
            pending_ids = instance_ids[pending_rows]
            check = self._check_optimality(pending_ids, best.get_rows(pending_rows))
            results, is_nonsmooth[pending_rows] = maximize_on_boundary(self.engine, pending_ids, check)
            self._snap_to_bounds(pending_ids, results)
            best.set_rows(pending_rows, results)
            check = self._check_optimality(pending_ids, results)
            status[pending_rows] = np.where(check.is_singular, Status.UNBOUNDED, Status.CONVERGED)
            # A parameter that has reached the largest magnitude on level ground diverges, and is no singularity.
            is_huge = (np.abs(check.result.x) > MAX_MAGNITUDE / MAGNITUDE_LIMIT_FACTOR) & (check.lower < check.upper)
            is_huge &= np.abs(check.gradient) < LOGLIK_TOLERANCE / MAX_MAGNITUDE
            set_rows(divergence, pending_rows, Divergence(is_huge, is_huge))
            is_undecided = ~check.is_strict & ~check.is_singular & ~is_nonsmooth[pending_rows].any(1)
            if not is_undecided.any():
                break
            pending_rows, check = pending_rows[is_undecided], check.get_rows(is_undecided)
            probed = probe_points(self.engine, instance_ids[pending_rows], check)
            status[pending_rows], is_nonsmooth[pending_rows] = _classify_points(check, probed), probed.is_nonsmooth
            set_rows(divergence, pending_rows, probed.divergence)
            pending_rows = pending_rows[probed.has_improved]
            if restart_count < MAX_RESTART_COUNT:
                self._restart_runs(instance_ids, best, pending_rows, probed.best_x[probed.has_improved])
        return status, is_nonsmooth, divergence

    def _continue_newton(self, instance_ids: np.ndarray, best: RunResult, rows: np.ndarray) -> None:
        """Continue the unfinished Newton runs in `rows` of `best`, and store those that reach a strict maximum.

        This precedes a restart, whose longer steps can leave the basin of a start that the user chose.
        """
        if not (rows := rows[~best.optimality.is_strict[rows]]).size:
            return
        instance_ids = instance_ids[rows]
        results = self.engine.run_newton(instance_ids, best.x[rows], LONG_REFINEMENT_STEPS)
        self._snap_to_bounds(instance_ids, results)
        is_accepted = results.optimality.is_strict & (self._compute_penalty(instance_ids, results) == 0)
        best.set_rows(rows[is_accepted], results.get_rows(is_accepted))

    def _restart_runs(self, instance_ids: np.ndarray, best: RunResult, rows: np.ndarray, starts: np.ndarray) -> None:
        """Optimize from `starts`, and store each result in its entry of `rows` of `best` unless it is worse.

        BFGS runs first, as it makes progress at nonsmooth points. Newton's method then follows any narrow valley. A
        run that ends in rounding error is repeated within bounds that keep it out of that.
        """
        if not rows.size:
            return
        instance_ids, previous = instance_ids[rows], best.get_rows(rows)
        criteria = make_long_bfgs_criteria(starts.shape[1], RESTART_MIN_CHANGE)
        results = self.engine.run_newton(
            instance_ids, self.engine.run_bfgs(instance_ids, starts, criteria).x, LONG_REFINEMENT_STEPS
        )
        if (noisy := np.flatnonzero(self._compute_penalty(instance_ids, results) > MAX_ACCURATE_PENALTY)).size:
            noisy_ids, starts = instance_ids[noisy], starts[noisy]
            bounds = narrow_bounds(
                self.engine, noisy_ids, starts, results.x[noisy], self.lower[noisy_ids], self.upper[noisy_ids]
            )
            if (
                narrowed := np.flatnonzero(((bounds[0] > results.x[noisy]) | (bounds[1] < results.x[noisy])).any(1))
            ).size:
                engine = self.engine.derive_engine(noisy_ids, *bounds)
                x = engine.run_bfgs(narrowed, starts[narrowed], criteria).x
                results.set_rows(noisy[narrowed], self.engine.run_newton(noisy_ids[narrowed], x, 0))
        self._snap_to_bounds(instance_ids, results)
        penalties, old_penalties = (self._compute_penalty(instance_ids, points) for points in (results, previous))
        is_accepted = _is_no_worse(results.value, penalties, previous.value, old_penalties)
        best.set_rows(rows[is_accepted], results.get_rows(is_accepted))

    def _snap_to_bounds(self, instance_ids: np.ndarray, results: RunResult) -> None:
        """Move the parameters of `results` that stopped just inside a bound onto it, if the value is no worse there.

        Where the derivatives on the bound are not finite, those from just inside it are kept.
        """
        check = self._check_optimality(instance_ids, results)
        is_snapped = check.is_at_bound & (results.x != check.nearest_bound)

        def evaluate_on_bounds(rows: np.ndarray, is_moved: np.ndarray, hessian: bool) -> tuple[RunResult, np.ndarray]:
            """Return `rows` evaluated with the parameters `is_moved` on their bounds, and whether each is no worse."""
            points = np.where(is_moved, check.nearest_bound[rows], results.x[rows])
            evaluated = self.engine.evaluate_points(instance_ids[rows], points, hessian)
            max_value = results.value[rows] + SNAP_TOLERANCE + estimate_roundoff(results.value[rows])
            return evaluated, np.isfinite(evaluated.value) & (evaluated.value <= max_value)

        rows = np.flatnonzero(is_snapped.any(1))
        for _ in range(2):  # the second attempt moves only the parameters that are accepted one at a time
            if not rows.size:
                break
            evaluated, is_accepted = evaluate_on_bounds(rows, is_snapped[rows], hessian=True)
            results.x[rows[is_accepted]] = evaluated.x[is_accepted]
            results.value[rows[is_accepted]] = evaluated.value[is_accepted]
            is_smooth = np.isfinite(evaluated.hessian).all((1, 2)) & np.isfinite(evaluated.gradient).all(1)
            evaluated = evaluated._replace(reached_max_steps=results.reached_max_steps[rows])
            results.set_rows(rows[is_accepted & is_smooth], evaluated.get_rows(is_accepted & is_smooth))

            rows = rows[~is_accepted & (is_snapped[rows].sum(1) > 1)]
            row_indices, columns = np.nonzero(is_snapped[rows])
            is_moved = np.eye(is_snapped.shape[1], dtype=bool)[columns]
            _, is_snapped[rows[row_indices], columns] = evaluate_on_bounds(rows[row_indices], is_moved, hessian=False)

    def _is_accurate(self, instance_ids: np.ndarray, results: RunResult, previous: RunResult) -> np.ndarray:
        """Return whether each of `results` has a small rounding penalty, or one like that of the `previous` point."""
        max_penalties = MAX_PENALTY_RATIO * self._compute_penalty(instance_ids, previous)
        return self._compute_penalty(instance_ids, results) <= np.maximum(LOGLIK_TOLERANCE, max_penalties)

    def _compute_penalty(self, instance_ids: np.ndarray, results: RunResult) -> np.ndarray:
        return estimate_penalty(self.engine, instance_ids, results.x)

    def _check_optimality(self, instance_ids: np.ndarray, results: RunResult) -> OptimalityCheck:
        lower, upper = self.lower[instance_ids], self.upper[instance_ids]
        return OptimalityCheck(results, lower, upper, self.engine.has_exact_hessian(instance_ids))


def _select_best_points(
    rows: np.ndarray, slots: np.ndarray, values: np.ndarray, penalties: np.ndarray, penalized_values: np.ndarray
) -> np.ndarray:
    """Return the index of the best point for each entry of `rows`, or of the one in the first slot if that ties."""
    best_indices = find_segment_argmin(rows, penalized_values)
    tolerance = TIE_TOLERANCE + estimate_resolution(values[best_indices]) + PENALTY_SCATTER * penalties[best_indices]
    is_tied = (slots == 0) & (penalized_values <= (penalized_values[best_indices] + tolerance)[rows])
    best_indices[rows[is_tied]] = np.flatnonzero(is_tied)
    return best_indices


def _is_no_worse(value: np.ndarray, penalty: np.ndarray, old_value: np.ndarray, old_penalty: np.ndarray) -> np.ndarray:
    """Return whether a new point is as good as an old one, once any growth of the rounding error is allowed for."""
    extra_penalty = np.minimum(penalty - old_penalty, np.maximum(penalty - PENALTY_SCATTER * old_penalty, 0))
    return np.isfinite(value) & (value + extra_penalty <= old_value + estimate_resolution(old_value))


def _find_tied_elements(layout: Layout, maxima: Candidates, standard_errors: np.ndarray) -> np.ndarray:
    """Return, for each group, the elements that differ between its estimate and another maximum of the same value."""
    is_tied = np.zeros((len(maxima.value), len(layout.element_labels)), bool)
    best_values = maxima.value[:, :1]
    rows, slots = np.nonzero(maxima.value[:, 1:] <= best_values + TIE_TOLERANCE + estimate_resolution(best_values))
    if rows.size:
        estimate, other = layout.compute_elements(maxima.x[rows, 0]), layout.compute_elements(maxima.x[rows, slots + 1])
        se = standard_errors[rows]
        tolerance = np.where(se > 0, MIN_TIE_SE_FRACTION * se, MIN_TIE_RELATIVE_DIFFERENCE * np.abs(other))
        np.logical_or.at(is_tied, rows, np.abs(estimate - other) > tolerance)
    return is_tied


def _classify_points(check: OptimalityCheck, probed: ProbeResult) -> np.ndarray:
    """Return the convergence status of each point of `check`, which is neither strict nor singular."""
    is_nonsmooth_maximum = probed.has_zero_subgradient & (probed.is_nonsmooth.any(1) | ~check.has_finite_derivatives)
    is_confirmed = (check.is_stationary | is_nonsmooth_maximum) & ~probed.has_improved
    unconfirmed_status = np.where(
        check.result.reached_max_steps & probed.has_improved, Status.MAX_STEPS, Status.STALLED
    )
    diverges = probed.divergence.is_diverging.any(1)
    return np.where(diverges, Status.UNBOUNDED, np.where(is_confirmed, Status.CONVERGED, unconfirmed_status))


def _select_local_maxima(
    refined: Candidates,
    rows: np.ndarray,
    slots: np.ndarray,
    check: OptimalityCheck,
    is_nonsmooth_maximum: np.ndarray,
    best_indices: np.ndarray,
) -> Candidates:
    """Return each estimate, and then the other distinct confirmed maxima. Points along a flat direction count once.

    Args:
        refined: The refined candidates. Their values are overwritten.
        rows: For each point of `check`, its row in `refined`.
        slots: For each point of `check`, its slot in that row.
        check: The optimality of the points.
        is_nonsmooth_maximum: For each point, whether probing has confirmed it although it is not stationary.
        best_indices: For each row of `refined`, the index of its estimate in `check`.
    """
    best_entries = rows[best_indices], slots[best_indices]
    best_values, values = refined.value[best_entries], refined.value[rows, slots]
    has_curvature = (check.is_free & (check.hessian_scale > 0)).any(1)
    has_active_bound = (check.is_at_bound & ~check.is_free).any(1)
    is_maximum = is_nonsmooth_maximum | (check.is_stationary & (has_curvature | has_active_bound))
    refined.value[rows, slots] = np.where(is_maximum | (values <= best_values[rows] + LOGLIK_TOLERANCE), values, np.inf)
    # The estimate must come first in any tie.
    refined.value[best_entries] = np.minimum(best_values, np.nextafter(refined.value.min(1), -np.inf))

    tolerance = np.zeros_like(refined.x)
    strict_tolerance = MERGE_FRACTION * np.minimum(check.unit_step, check.typical_size)
    tolerance[rows, slots] = np.where(check.is_strict[:, None], strict_tolerance, np.inf)
    slot_count = refined.value.shape[1]
    maxima = merge_duplicates(refined, slot_count, tolerance, slot_count)
    maxima.value[:, 0] = best_values
    return maxima
