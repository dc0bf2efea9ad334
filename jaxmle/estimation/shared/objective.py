"""The joint objective as a function of the shared coordinates alone, with each group's own ones optimized.

Values are negative log-likelihoods, with any prior.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.backends import WorkerPool
from jaxmle.estimation.optimality import OptimalityCheck
from jaxmle.estimation.roundoff import penalize_leaders
from jaxmle.estimation.settings import SearchSettings
from jaxmle.estimation.shared.parameters import SharedParameters
from jaxmle.estimation.singularities import is_near_singularity
from jaxmle.estimation.start_spec import compute_default_start_count
from jaxmle.optimizers.optimality import (
    EXACT_EIGENVALUE_THRESHOLD,
    INEXACT_EIGENVALUE_THRESHOLD,
    MAGNITUDE_LIMIT_FACTOR,
)
from jaxmle.optimizers.protocol import StoppingCriteria
from jaxmle.problem import Problem
from jaxmle.problem.problem import HESSIAN_CHUNK_SIZE
from jaxmle.runtime import Engine, make_batches
from jaxmle.specification.bounds import MAX_MAGNITUDE, move_inside

#: The limit on Newton steps in a group's own coordinates. After a long step of the shared ones, the radius must grow.
MAX_OWN_STEPS = 60
#: In the unit steps of the shared coordinates with the own ones fixed. A smaller gradient along a flat direction is
#: rounding error.
MAX_FLAT_GRADIENT = 1e-7


class JointPoint(NamedTuple):
    """A value of the shared coordinates, with every group at a local optimum of its own."""

    shared_x: np.ndarray  # (shared coordinates,)
    value: float  # infinite if any group is infeasible
    gradient: np.ndarray
    hessian: np.ndarray  # the Schur complement of the own coordinates in the joint Hessian
    x: np.ndarray  # (groups, coordinates)
    group_values: np.ndarray  # (groups,), each with the whole prior
    jacobian: np.ndarray  # of `x` with respect to `shared_x`: (groups, coordinates, shared coordinates)


class JointObjective:
    """The objective of the valid groups of `problem`, which has the common bounds of `shared`.

    Args:
        problem: The groups.
        shared: The shared parameters.
        reference_x: A feasible point for each valid group, at which its mode of differentiation is chosen.
        pool: The threads to run on.

    Attributes:
        is_excluded: For each valid group, whether it is left out of the sum as its own likelihood is unbounded.
    """

    def __init__(self, problem: Problem, shared: SharedParameters, reference_x: np.ndarray, pool: WorkerPool) -> None:
        self.problem, self.shared, group_ids = problem, shared, problem.valid_groups
        self.lower, self.upper = problem.lower[group_ids], problem.upper[group_ids]
        self.engine = Engine(make_batches(problem, group_ids), compute_default_start_count(problem), pool=pool)
        self.group_count, self.is_excluded = len(group_ids), np.zeros(len(group_ids), bool)
        reference_x = move_inside(reference_x, self.lower, self.upper)
        self.engine.run_bfgs(np.arange(self.group_count), reference_x, StoppingCriteria(0))
        self.engine.run_newton(np.arange(self.group_count), reference_x, 0)

    def split_points(self, point_count: int, entries_per_group: int) -> list[slice]:
        """Split points into chunks that fit in memory, if each has this many array entries for each group."""
        chunk_size = max(HESSIAN_CHUNK_SIZE // (self.group_count * entries_per_group), 1)
        return [slice(start, start + chunk_size) for start in range(0, point_count, chunk_size)]

    def sample_starts(self, start_indices: range) -> np.ndarray:
        """Return random starts, with shape (groups, starts, coordinates)."""
        return self.problem.start_sampler.sample_random_starts(self.problem.valid_groups, np.array(start_indices, int))

    def search_own(self, shared_x: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Run BFGS from several starts of each group's own coordinates, for each row of `shared_x`.

        Args:
            shared_x: Points with shape (points, shared coordinates).
            starts: With shape (groups, points or 1, starts, coordinates).

        Returns:
            The best end points, with shape (groups, points, coordinates), and their values. A singularity is chosen
            only if no run ended elsewhere, and its value is NaN.
        """
        *_, start_count, size = starts.shape
        starts = np.broadcast_to(starts, (self.group_count, len(shared_x), start_count, size))
        best_x, best_values = np.empty((*starts.shape[:2], size)), np.empty(starts.shape[:2])
        criteria = SearchSettings.parse(self.problem.layout).bfgs_criteria
        for chunk in self.split_points(len(shared_x), start_count * size):
            engine, lower, upper = self._fix_shared(shared_x[chunk])
            instance_ids = np.arange(len(lower)).repeat(start_count)
            lower, upper = lower[instance_ids], upper[instance_ids]
            results = engine.run_bfgs(
                instance_ids, move_inside(starts[:, chunk].reshape(-1, size), lower, upper), criteria
            )
            is_singular = is_near_singularity(results, results.x, lower, upper) & (results.value < np.inf)
            results.value[is_singular] = np.inf
            values = penalize_leaders(engine, instance_ids, results, instance_ids, np.full(len(lower), np.inf))
            ranks = np.where(is_singular, np.finfo(float).max, values).reshape(self.group_count, -1, start_count)
            best_runs = ranks.argmin(2) + start_count * instance_ids[::start_count].reshape(ranks.shape[:2])
            best_x[:, chunk], best_values[:, chunk] = (
                results.x[best_runs],
                np.where(is_singular, np.nan, values)[best_runs],
            )
        return best_x, best_values

    def exclude_singular_groups(self, values: np.ndarray) -> None:
        """Exclude each group that has a singularity at most of some points. `values` are as from `search_own`."""
        self.is_excluded = self.is_excluded | (np.isnan(values).sum(1) > np.isfinite(values).sum(1))

    def sum_values(self, shared_x: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the joint objective at each row of `shared_x`, from `values` with shape (groups, points)."""
        log_priors = np.array([self.shared.evaluate_log_prior(point)[0] for point in shared_x])
        totals = self._sum_groups(values) + self._surplus_prior_count * log_priors
        return np.where(np.isfinite(totals), totals, np.inf)

    def solve_own(self, shared_x: np.ndarray, starts: np.ndarray, max_steps: int = MAX_OWN_STEPS) -> list[JointPoint]:
        """Return the point at each row of `shared_x`, by Newton steps from `starts`: (groups, points, coordinates)."""
        shared, (group_count, point_count, size) = self.shared, starts.shape
        engine, lower, upper = self._fix_shared(shared_x)
        instance_ids = np.arange(len(lower))
        results = engine.run_newton(instance_ids, move_inside(starts.reshape(-1, size), lower, upper), max_steps)
        is_exact = engine.has_exact_hessian(instance_ids)
        check = OptimalityCheck(results, lower, upper, is_exact)
        inverse = _invert_own_hessians(check)

        # The solver stops before its last step, whose error would hide a flat direction of the shared coordinates.
        last_steps = np.where(check.is_strict[:, None], np.matvec(inverse, check.gradient), 0)
        x = results.x - last_steps
        x = np.where(((lower < x) & (x < upper) | (last_steps == 0)).all(1, keepdims=True), x, results.x)
        # The derivatives in a fixed coordinate are zero, so the shared ones get their bounds back.
        group_ids = np.arange(group_count).repeat(point_count)
        lower[:, shared.indices], upper[:, shared.indices] = shared.lower, shared.upper
        joint = self.engine.derive_settled_engine(group_ids, lower, upper).evaluate_points(
            instance_ids, x, hessian=True
        )
        is_used = check.is_free.copy()
        is_used[:, shared.indices] = True
        gradient = np.where(is_used, joint.gradient, 0)
        hessian = np.where(is_used[:, :, None] & is_used[:, None], joint.hessian, 0)

        # The implicit function theorem gives the Jacobian. The quadratic form in it cancels its first-order error.
        jacobian = np.eye(size)[:, shared.indices] - inverse @ hessian[:, :, shared.indices]
        is_singular = check.is_singular & (np.abs(x) < MAX_MAGNITUDE / MAGNITUDE_LIMIT_FACTOR).all(1)
        values = np.where(np.isnan(joint.value), np.inf, np.where(is_singular, np.nan, joint.value))
        x, values, jacobian, *terms = (
            array.reshape(group_count, point_count, *array.shape[1:])
            for array in (
                *(x, values, jacobian, np.vecmat(gradient, jacobian), jacobian.mT @ hessian @ jacobian),
                np.abs(hessian[:, shared.indices, shared.indices]),
            )
        )
        threshold = EXACT_EIGENVALUE_THRESHOLD if is_exact.all() else INEXACT_EIGENVALUE_THRESHOLD
        totals, (gradients, hessians, curvatures), points = self._sum_groups(values), map(self._sum_groups, terms), []
        for index, point in enumerate(shared_x):
            sums = totals[index], gradients[index], hessians[index]
            value, reduced_gradient, reduced_hessian = (
                total + self._surplus_prior_count * prior_part
                for total, prior_part in zip(sums, shared.evaluate_log_prior(point), strict=True)
            )
            derivatives = _remove_cancellation_error(reduced_gradient, reduced_hessian, curvatures[index], threshold)
            group_arrays = (np.ascontiguousarray(array[:, index]) for array in (x, values, jacobian))
            points.append(JointPoint(point, value if np.isfinite(value) else np.inf, *derivatives, *group_arrays))
        return points

    def move_points(self, origins: list[JointPoint], shared_x: np.ndarray) -> list[JointPoint]:
        """Return the point for each row of `shared_x`, starting from the tangent at its entry of `origins`."""

        def predict_own(origin: JointPoint, point: np.ndarray) -> np.ndarray:
            x = origin.x + origin.jacobian @ (point - origin.shared_x)
            is_inside = (self.lower < x) & (x < self.upper) & (np.abs(x) < MAX_MAGNITUDE)
            return np.where(is_inside, x, origin.x)

        starts = np.stack([predict_own(*pair) for pair in zip(origins, shared_x, strict=True)], axis=1)
        return self.solve_own(shared_x, starts)

    @property
    def _surplus_prior_count(self) -> int:
        """Each group's objective has the prior of the shared parameters, but the joint one has it once."""
        return int(np.count_nonzero(~self.is_excluded)) - 1

    def _sum_groups(self, terms: np.ndarray) -> np.ndarray:
        """Sum over the first axis, without the excluded groups. NumPy sums pairwise only along a contiguous axis."""
        terms = terms[~self.is_excluded] if self.is_excluded.any() else terms
        return np.ascontiguousarray(np.moveaxis(terms, 0, -1)).sum(-1)

    def _fix_shared(self, shared_x: np.ndarray) -> tuple[Engine, np.ndarray, np.ndarray]:
        """Return an engine with an instance for each group and row of `shared_x`, in that order, and their bounds."""
        lower, upper = (
            self.shared.insert_coordinates(side[:, None].repeat(len(shared_x), 1), shared_x).reshape(-1, side.shape[1])
            for side in (self.lower, self.upper)
        )
        group_ids = np.arange(self.group_count).repeat(len(shared_x))
        return self.engine.derive_settled_engine(group_ids, lower, upper), lower, upper


def _invert_own_hessians(check: OptimalityCheck) -> np.ndarray:
    """Return each point's inverse Hessian in its free coordinates, without any flat directions."""
    inverse = check.inverse_hessian.copy()
    if (rows := np.flatnonzero(~check.is_strict)).size:
        check = check.get_rows(rows)
        has_curvature = check.is_free & (check.hessian_scale > 0)
        directions = check.eigenvectors * np.where(has_curvature, check.unit_step, 0)[:, :, None]
        inverse[rows] = (
            directions * np.where(check.is_uninformative, 0, 1 / check.eigenvalues)[:, None]
        ) @ directions.mT
    return inverse


def _remove_cancellation_error(
    gradient: np.ndarray, hessian: np.ndarray, curvature: np.ndarray, threshold: float
) -> list[np.ndarray]:
    """Return the reduced `gradient` and `hessian`, with exact zeros along the directions that own coordinates absorb.

    Those have an eigenvalue below `threshold`, relative to the `curvature` of each shared coordinate with the own ones
    fixed. What remains there is rounding error, which would pass for curvature on the reduced Hessian's own scale.
    """
    scale = np.where(curvature > 0, np.sqrt(curvature), 1)
    scaled_gradient, scaled_hessian = gradient / scale, hessian / np.outer(scale, scale)
    if not np.isfinite(scaled_hessian).all():
        return [gradient, hessian]
    eigenvalues, eigenvectors = np.linalg.eigh(scaled_hessian)
    is_flat = (np.abs(eigenvalues) < threshold) & (np.abs(scaled_gradient @ eigenvectors) < MAX_FLAT_GRADIENT)
    if not is_flat.any():
        return [gradient, hessian]
    basis = eigenvectors[:, ~is_flat] * (np.sum(eigenvectors[:, ~is_flat] ** 2, axis=1, keepdims=True) > threshold)
    scaled_basis = basis * scale[:, None]
    return [scaled_basis @ (scaled_gradient @ basis), (scaled_basis * eigenvalues[~is_flat]) @ scaled_basis.T]
