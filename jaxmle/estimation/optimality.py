"""Second-order optimality tests on the host, by the eigenvalues of the scaled Hessian.

They classify the points that the kernel's `check_optimality` does not confirm as strict. The solvers minimize, so a
maximum of the likelihood has a positive semidefinite Hessian here.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxmle.optimizers.newton import estimate_roundoff
from jaxmle.optimizers.optimality import (
    EXACT_EIGENVALUE_THRESHOLD,
    INEXACT_EIGENVALUE_THRESHOLD,
    MAX_NEWTON_DECREASE,
    MAX_RELATIVE_UNIT_STEP,
    Optimality,
)
from jaxmle.optimizers.protocol import RunResult
from jaxmle.specification.bounds import MAX_MAGNITUDE, find_nearest_bound

# Eigenvalues are of the scaled Hessian, whose diagonal entries are about one, so they have no units.
#: Smaller eigenvalues count as this in the predicted decrease, so that it is finite along a flat direction.
EIGENVALUE_FLOOR = 1e-6
#: An eigenvalue below this shows a saddle point. A negative one above it is taken for error in the Hessian.
SADDLE_EIGENVALUE_THRESHOLD = -1e-5
#: At a point that is not strict, an eigenvalue up to this may come from the remaining gradient, not from curvature.
UNINFORMATIVE_EIGENVALUE_THRESHOLD = 1e-8
#: A parameter is part of some directions if they hold more than this fraction of its squared unit step. Less is taken
#: for rounding error in the eigenvectors.
MIN_SQUARED_COMPONENT = 1e-8


@dataclass(frozen=True)
class OptimalityCheck:
    """The end points of Newton's method, with the tests of their optimality. Each array's first axis is the points.

    Attributes:
        result: The end points, with their Hessians.
        lower: The lower bounds, of shape `(point_count, parameter_count)`.
        upper: The upper bounds, of the same shape.
        has_exact_hessian: For each point, true if its Hessian is exact, and false if it is from finite differences.
    """

    result: RunResult
    lower: np.ndarray
    upper: np.ndarray
    has_exact_hessian: np.ndarray

    def get_rows(self, rows: np.ndarray) -> OptimalityCheck:
        return OptimalityCheck(
            self.result.get_rows(rows), self.lower[rows], self.upper[rows], self.has_exact_hessian[rows]
        )

    def fix_parameters(self, is_fixed: np.ndarray) -> OptimalityCheck:
        """Return the check of the same points, in which the parameters that `is_fixed` marks are not free."""
        optimality = self._optimality._replace(is_free=self.is_free & ~is_fixed)
        return replace(self, result=self.result._replace(optimality=optimality))

    # The results of the kernel's check, which `Optimality` describes.

    @property
    def _optimality(self) -> Optimality:
        return self.result.optimality

    @property
    def typical_size(self) -> np.ndarray:
        return self._optimality.typical_size

    @property
    def hessian_scale(self) -> np.ndarray:
        return self._optimality.hessian_scale

    @property
    def is_at_bound(self) -> np.ndarray:
        return self._optimality.is_at_bound

    @property
    def is_free(self) -> np.ndarray:
        return self._optimality.is_free

    @property
    def is_singular(self) -> np.ndarray:
        return self._optimality.is_singular

    @property
    def is_strict(self) -> np.ndarray:
        return self._optimality.is_strict

    @property
    def inverse_hessian(self) -> np.ndarray:
        return self._optimality.inverse_hessian

    # The quantities that are computed on the host.

    @cached_property
    def has_finite_derivatives(self) -> np.ndarray:
        return np.isfinite(self.result.hessian).all((1, 2)) & np.isfinite(self.result.gradient).all(1)

    @cached_property
    def gradient(self) -> np.ndarray:
        """The gradient, with zero for each entry that is not finite."""
        return np.where(np.isfinite(self.result.gradient), self.result.gradient, 0)

    @cached_property
    def nearest_bound(self) -> np.ndarray:
        return find_nearest_bound(self.result.x, self.lower, self.upper).value

    @cached_property
    def unit_step(self) -> np.ndarray:
        """The step in each parameter that changes the value by about one, or without curvature its typical size."""
        return np.divide(1, self.hessian_scale, out=self.typical_size.copy(), where=self.hessian_scale > 0)

    @cached_property
    def _eigendecomposition(self) -> tuple[np.ndarray, np.ndarray]:
        is_used = self.is_free[:, :, None] & self.is_free[:, None] & self.has_finite_derivatives[:, None, None]
        scaled = np.where(is_used, self.result.hessian, 0) * self.unit_step[:, :, None] * self.unit_step[:, None]
        # The other parameters get an eigenvalue above all of a definite matrix's, so that no eigenvector mixes the two.
        size = self.is_free.shape[1]
        eigenvalues, eigenvectors = np.linalg.eigh(scaled + ~self.is_free[:, None] * (size + 1) * np.eye(size))
        return np.where(np.vecmat(self.is_free, eigenvectors**2) > 0.5, eigenvalues, 1), eigenvectors

    @property
    def eigenvalues(self) -> np.ndarray:
        """Of the free parameters' Hessian in unit steps, in ascending order, and then a one for each other one."""
        return self._eigendecomposition[0]

    @property
    def eigenvectors(self) -> np.ndarray:
        """For each point, a matrix with a column for each of `eigenvalues`."""
        return self._eigendecomposition[1]

    @cached_property
    def is_flat(self) -> np.ndarray:
        """For each eigenvalue, whether it is not clearly positive."""
        threshold = np.where(self.has_exact_hessian, EXACT_EIGENVALUE_THRESHOLD, INEXACT_EIGENVALUE_THRESHOLD)
        return self.eigenvalues <= threshold[:, None]

    @cached_property
    def is_uninformative(self) -> np.ndarray:
        """For each eigenvalue, whether it is too small to give a standard error."""
        return self.is_flat | (~self.is_strict[:, None] & (self.eigenvalues <= UNINFORMATIVE_EIGENVALUE_THRESHOLD))

    @cached_property
    def predicted_decrease(self) -> np.ndarray:
        """For each point, how much a Newton step would decrease the value."""
        scaled_gradient = np.where(self.is_free, self.gradient * self.unit_step, 0)
        components = np.einsum("nij,ni->nj", self.eigenvectors, scaled_gradient)
        with np.errstate(over="ignore"):
            return np.sum(components**2 / np.maximum(self.eigenvalues, EIGENVALUE_FLOOR), axis=1) / 2

    @cached_property
    def local_step(self) -> np.ndarray:
        """The step in each parameter over which the gradient or the curvature changes the value by about one."""
        free_gradient = np.where(self.is_free, np.abs(self.gradient), 0)
        change_rate = np.maximum(free_gradient, 1 / np.maximum(self.unit_step, 1 / MAX_MAGNITUDE))
        return np.minimum(1 / change_rate, self.typical_size)

    @cached_property
    def is_stationary(self) -> np.ndarray:
        """For each point, whether it meets the second-order necessary conditions: zero gradient, and no saddle.

        That holds at a strict maximum of the likelihood, and at one with any number of flat directions.
        """
        if self.is_strict.any():  # these need no eigendecomposition
            is_stationary = self.is_strict.copy()
            if not is_stationary.all():
                is_stationary[~self.is_strict] = self.get_rows(~self.is_strict).is_stationary
            return is_stationary
        has_zero_gradient = self.predicted_decrease < MAX_NEWTON_DECREASE + estimate_roundoff(self.result.value)
        return self.has_finite_derivatives & has_zero_gradient & (self.eigenvalues[:, 0] > SADDLE_EIGENVALUE_THRESHOLD)

    @property
    def is_unidentified(self) -> np.ndarray:
        """For each parameter, whether it is free, and either part of a flat direction or almost without curvature."""
        squared_component = np.einsum("nij,nj->ni", self.eigenvectors**2, self.is_uninformative)
        lacks_curvature = (self.hessian_scale == 0) | (self.unit_step > MAX_RELATIVE_UNIT_STEP * self.typical_size)
        return self.is_free & ((squared_component > MIN_SQUARED_COMPONENT) | lacks_curvature)
