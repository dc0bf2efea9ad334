"""Parameters whose elements constrain each other. Each is reparameterized as coordinates in a box.

Coordinates `u` have shape (coordinate_count, ...) and values have shape (*dims, ...), where the trailing axes are
lanes or points. The maps from coordinates work on NumPy and JAX arrays.

A *pivot*, one integer for each point, selects among equivalent parameterizations so that any one element can itself be
a coordinate. A profile then fixes that element by making its bounds equal, and compiles no new program. `None` means a
pivot of zero.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

#: The relative error with which a user's value may meet its constraint, for example after rounding for print.
CONSTRAINT_TOLERANCE = 1e-6
#: The coordinate for a fraction of a zero remainder. Any fraction gives the same value, and this one is off the bounds.
UNDETERMINED_FRACTION = 0.5
#: In multiples of one random start. The steps of an unbounded `Ordered` are scaled to sum to about this at most, so
#: that the range of a start does not grow with `k`.
MAX_ORDERED_START_RANGE = 3
#: The fraction of the random starts of a `Covariance` that take the drawn scale as a variance. The others take it as a
#: standard deviation, because a variance has the squared units of the data.
VARIANCE_START_FRACTION = 0.5


@dataclass(frozen=True, eq=False)
class Structure(ABC):
    """A constrained parameter, with the maps between its value and its coordinates."""

    k: int
    _: KW_ONLY
    start: ArrayLike | None = None
    prior: Any = None

    is_fixed = False

    @property
    @abstractmethod
    def dims(self) -> tuple[int, ...]:
        """The shape of the value that the likelihood receives."""

    @property
    @abstractmethod
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and the upper bound of each element, with shape `dims`."""

    @abstractmethod
    def compute_coordinate_bounds(self, pivot: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and the upper bounds of the coordinates, with shape (coordinate_count,)."""

    @abstractmethod
    def compute_value(self, u: Any, pivot: Any = None) -> Any:
        """Return the value for the coordinates `u`."""

    @abstractmethod
    def compute_coordinates(self, value: np.ndarray, pivot: Any = None) -> np.ndarray:
        """Return the coordinates for `value`. This inverts `compute_value`."""

    @abstractmethod
    def find_pivot(self, element_index: int) -> tuple[int, int]:
        """Return the pivot at which the element with a flat index is a coordinate, and that coordinate's index."""

    @abstractmethod
    def describe_violation(self, value: np.ndarray) -> str:
        """Return a clause that says how `value`, of shape `dims`, violates the constraint, or "" if it does not."""

    @abstractmethod
    def adjust_starts(self, u: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Return starts whose values are well spread over the constrained set.

        Args:
            u: Starts that were drawn independently for each coordinate.
            uniform: Further random numbers from 0 to 1, in the shape of `u`.
        """

    @abstractmethod
    def find_elements_on_bound(self, u: np.ndarray) -> np.ndarray:
        """Return a mask, with shape (*dims, ...), of the elements that are on the boundary of the constrained set."""

    @abstractmethod
    def compute_log_jacobian(self, u: Any) -> Any:
        """Return the log Jacobian determinant of the map from `u` to the independent elements, which a prior is on."""


@dataclass(frozen=True, eq=False)
class Simplex(Structure):
    """`k` probabilities that sum to one. Any of them can be exactly zero. It counts as `k - 1` parameters.

    Args:
        k: The number of probabilities.
        rows: Make a matrix with this many rows, each a simplex, as for the transitions of a Markov chain.
        start: A value to try first.
        prior: A log-density of the whole array, or an object with `log_prob`.
    """

    rows: int | None = None

    # A stick-breaking parameterization: each coordinate is its element's fraction of the probability that remains
    # after the earlier elements. The pivot rotates the order of the elements.

    @property
    def dims(self) -> tuple[int, ...]:
        return (self.k,) if self.rows is None else (self.rows, self.k)

    @property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(self.dims), np.ones(self.dims)

    def compute_coordinate_bounds(self, pivot: int = 0) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(self._coordinate_count), np.ones(self._coordinate_count)

    def compute_value(self, u: Any, pivot: Any = None) -> Any:
        xp, fractions = u.__array_namespace__(), self._split_rows(u)
        one = xp.ones_like(fractions[:, :1])
        all_fractions = xp.concatenate([fractions, one], axis=1)
        remainders = xp.concatenate([one, xp.cumprod(1 - fractions, axis=1)], axis=1)
        return _roll_by_pivot(all_fractions * remainders, pivot, 1).reshape(*self.dims, *u.shape[1:])

    def compute_coordinates(self, value: np.ndarray, pivot: Any = None) -> np.ndarray:
        batch_shape = value.shape[len(self.dims) :]
        probabilities = _roll_by_pivot(value.reshape(self.rows or 1, self.k, *batch_shape), _negate_pivot(pivot), 1)
        remainders = np.cumsum(probabilities[:, ::-1], axis=1)[:, ::-1]
        fractions = _divide_safely(probabilities, remainders, UNDETERMINED_FRACTION)
        return fractions[:, :-1].reshape(self._coordinate_count, *batch_shape)

    def find_pivot(self, element_index: int) -> tuple[int, int]:
        row, column = divmod(element_index, self.k)
        return column, row * (self.k - 1)

    def describe_violation(self, value: np.ndarray) -> str:
        return "" if (np.abs(value.sum(-1) - 1) <= CONSTRAINT_TOLERANCE).all() else "it does not sum to one"

    def adjust_starts(self, u: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        # The quantile function of Beta(1, number of later elements) makes uniform coordinates uniform on the simplex.
        return (1 - (1 - self._split_rows(u)) ** (1 / self._count_later_elements(u))).reshape(u.shape)

    def find_elements_on_bound(self, u: np.ndarray) -> np.ndarray:
        return np.isin(self.compute_value(u), (0, 1))

    def compute_log_jacobian(self, u: Any) -> Any:
        xp = u.__array_namespace__()
        return ((self._count_later_elements(u)[:-1] - 1) * xp.log1p(-self._split_rows(u)[:, :-1])).sum((0, 1))

    @property
    def _coordinate_count(self) -> int:
        return (self.rows or 1) * (self.k - 1)

    def _split_rows(self, u: Any) -> Any:
        return u.reshape(self.rows or 1, self.k - 1, *u.shape[1:])

    def _count_later_elements(self, u: Any) -> np.ndarray:
        """Return the number of elements after that of each coordinate of a row, with shape (k - 1, 1, ...)."""
        return self.k - 1 - _make_leading_indices(self.k - 1, u.ndim)


@dataclass(frozen=True, eq=False)
class Ordered(Structure):
    """`k` numbers in increasing order, such as cut points or the means of a mixture. Adjacent ones can be equal.

    Args:
        k: The number of elements.
        lower: The lower bound of every element.
        upper: The upper bound of every element.
        start: A value to try first.
        prior: A log-density of the whole array, or an object with `log_prob`.
    """

    lower: float = -math.inf
    upper: float = math.inf

    # The pivot's coordinate is its value. Each other coordinate is a step away from the pivot: the distance from the
    # previous element on an unbounded side, and the fraction of the remaining distance to the bound on a bounded side.

    @property
    def dims(self) -> tuple[int, ...]:
        return (self.k,)

    @property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        return np.full(self.k, self.lower, float), np.full(self.k, self.upper, float)

    def compute_coordinate_bounds(self, pivot: int = 0) -> tuple[np.ndarray, np.ndarray]:
        offsets = self._compute_pivot_offsets(pivot, ndim=1)
        max_steps = np.where(np.isfinite(np.where(offsets < 0, self.lower, self.upper)), 1, np.inf)
        return np.where(offsets, 0.0, self.lower), np.where(offsets, max_steps, self.upper)

    def compute_value(self, u: Any, pivot: Any = None) -> Any:
        xp, offsets = u.__array_namespace__(), self._compute_pivot_offsets(pivot, u.ndim)
        pivot_value = xp.where(offsets == 0, u, 0).sum(0)

        def accumulate_steps(steps: Any, bound: float) -> Any:
            """Return the displacement from the pivot's value after each of `steps` toward `bound`."""
            if math.isinf(bound):
                return math.copysign(1, bound) * xp.cumsum(steps, axis=0)
            return (bound - pivot_value) * (1 - xp.cumprod(1 - steps, axis=0))

        value = pivot_value + accumulate_steps(xp.where(offsets > 0, u, 0), self.upper)
        if pivot is None:
            return value
        return value + accumulate_steps(xp.where(offsets < 0, u, 0)[::-1], self.lower)[::-1]

    def compute_coordinates(self, value: np.ndarray, pivot: Any = None) -> np.ndarray:
        def compute_steps(previous: np.ndarray, bound: float) -> np.ndarray:
            if math.isinf(bound):
                return np.abs(value - previous)
            return np.clip(_divide_safely(value - previous, bound - previous, UNDETERMINED_FRACTION), 0, 1)

        downward_steps = compute_steps(np.roll(value, -1, 0), self.lower)
        upward_steps = compute_steps(np.roll(value, 1, 0), self.upper)
        offsets = self._compute_pivot_offsets(pivot, value.ndim)
        return np.where(offsets < 0, downward_steps, np.where(offsets > 0, upward_steps, value))

    def find_pivot(self, element_index: int) -> tuple[int, int]:
        return element_index, element_index

    def describe_violation(self, value: np.ndarray) -> str:
        return "" if (np.diff(value) >= 0).all() else "it is not in increasing order"

    def adjust_starts(self, u: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        xp, indices = u.__array_namespace__(), _make_leading_indices(self.k, u.ndim)
        if math.isfinite(self.upper):  # uniform steps become those between uniform order statistics
            steps = 1 - (1 - xp.where(indices, u, 0)) ** (1 / (self.k - indices))
        else:
            steps = u * min(1, MAX_ORDERED_START_RANGE / self.k)
        return xp.where(indices, steps, u)

    def find_elements_on_bound(self, u: np.ndarray) -> np.ndarray:
        is_tied = np.diff(self.compute_value(u), axis=0, prepend=self.lower, append=self.upper) == 0
        is_max_step = u == self.compute_coordinate_bounds()[1][_make_leading_indices(self.k, u.ndim)]
        return is_tied[:-1] | is_tied[1:] | np.logical_or.accumulate(is_max_step)

    def compute_log_jacobian(self, u: Any) -> Any:
        xp = u.__array_namespace__()
        return 0 * u[0] if math.isinf(self.upper) else xp.log(self.upper - self.compute_value(u)[:-1]).sum(0)

    def _compute_pivot_offsets(self, pivot: Any, ndim: int) -> Any:
        """Return each element's index minus the pivot's, along the first of `ndim` axes."""
        return _make_leading_indices(self.k, ndim) - (0 if pivot is None else pivot % self.k)


@dataclass(frozen=True, eq=False)
class Covariance(Structure):
    """A symmetric positive definite matrix of `k` rows. It counts as `k * (k + 1) / 2` parameters.

    Args:
        k: The number of rows.
        start: A value to try first.
        prior: A log-density of the matrix, or an object with `log_prob`.
    """

    # The coordinates are the lower triangle of `L @ D` in the decomposition `L @ D @ L.T`. Column by column, those are
    # a variable's variance and its covariances with the later variables, all conditional on the earlier variables.
    # The pivot rotates the order of the variables.

    @property
    def dims(self) -> tuple[int, ...]:
        return (self.k, self.k)

    @property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        return np.where(np.eye(self.k), 0, -np.inf), np.full(self.dims, np.inf)

    def compute_coordinate_bounds(self, pivot: int = 0) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = self.limits
        return lower[self._triangle_indices], upper[self._triangle_indices]

    def compute_value(self, u: Any, pivot: Any = None) -> Any:
        xp = u.__array_namespace__()
        coordinate_indices = np.full(self.dims, len(u))  # the upper triangle reads an appended zero
        coordinate_indices[self._triangle_indices] = np.arange(len(u))
        factor, variances = xp.concatenate([u, 0 * u[:1]])[coordinate_indices], u[np.diag(coordinate_indices)]
        matrix = (factor[:, None] * factor[None] / xp.where(variances == 0, 1, variances)).sum(2)
        return _roll_matrix_by_pivot(matrix, pivot)

    def compute_coordinates(self, value: np.ndarray, pivot: Any = None) -> np.ndarray:
        schur_complement, blocks = _roll_matrix_by_pivot(value, _negate_pivot(pivot)), []
        for _ in range(self.k):
            blocks += [np.maximum(schur_complement[:1, 0], 0), schur_complement[1:, 0]]
            outer_product = schur_complement[1:, :1] * schur_complement[:1, 1:]
            schur_complement = schur_complement[1:, 1:] - _divide_safely(outer_product, schur_complement[0, 0], 0)
        return np.concatenate(blocks)

    def find_pivot(self, element_index: int) -> tuple[int, int]:
        row, column = divmod(element_index, self.k)
        return min(row, column), abs(row - column)

    def describe_violation(self, value: np.ndarray) -> str:
        is_symmetric = np.allclose(value, value.T, rtol=CONSTRAINT_TOLERANCE, atol=0)
        return "" if is_symmetric and np.linalg.eigvalsh(value)[0] > 0 else "it is not symmetric and positive definite"

    def adjust_starts(self, u: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        xp, (rows, columns) = u.__array_namespace__(), self._triangle_indices
        is_diagonal = rows == columns
        deviations = xp.sqrt(u[is_diagonal]) ** xp.where(uniform[0] < VARIANCE_START_FRACTION, 1, 2)
        correlations = xp.where(is_diagonal, 1, (2 * uniform.T - 1) / self.k**0.5).T
        return correlations * deviations[rows] * deviations[columns]

    def find_elements_on_bound(self, u: np.ndarray) -> np.ndarray:
        rows, columns = self._triangle_indices
        has_zero_variance = u[rows == columns] == 0
        return has_zero_variance[:, None] | has_zero_variance[None]

    def compute_log_jacobian(self, u: Any) -> Any:
        return 0 * u[0]  # the Jacobian is unit triangular

    @property
    def _triangle_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and column indices of the lower triangle, in column-major order."""
        columns, rows = np.triu_indices(self.k)
        return rows, columns


def _make_leading_indices(count: int, ndim: int) -> np.ndarray:
    """Return `arange(count)` along the first of `ndim` axes, for broadcasting."""
    return np.arange(count).reshape(-1, *[1] * (ndim - 1))


def _roll_by_pivot(array: Any, pivot: Any, axis: int) -> Any:
    """Roll `array` along `axis` by each point's `pivot`."""
    if pivot is None:
        return array
    xp, size = array.__array_namespace__(), array.shape[axis]
    indices = (_make_leading_indices(size, array.ndim - axis) - pivot) % size
    return xp.take_along_axis(array, xp.broadcast_to(indices, array.shape), axis=axis)


def _roll_matrix_by_pivot(matrix: Any, pivot: Any) -> Any:
    return _roll_by_pivot(_roll_by_pivot(matrix, pivot, 0), pivot, 1)


def _negate_pivot(pivot: Any) -> Any:
    return None if pivot is None else -pivot


def _divide_safely(numerator: np.ndarray, denominator: np.ndarray, default: float) -> np.ndarray:
    """Return `numerator / denominator`, with `default` where `denominator` is zero."""
    return np.divide(numerator, denominator, out=np.full(numerator.shape, float(default)), where=denominator != 0)
