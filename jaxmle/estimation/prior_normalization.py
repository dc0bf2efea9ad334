"""The normalizing constant of a model's prior within its bounds, which the evidence is divided by.

A density that is separable (a product over its coordinates) is integrated along each axis on the link scale, by the
trapezoid rule after a sinh substitution. Any other is taken to be normalized, unless it is found to be improper.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.problem.prior import Prior
from jaxmle.specification import Layout, Ordered
from jaxmle.specification.link import apply_inverse_link, apply_link, compute_log_link_jacobian

#: The quadrature nodes are offset from the center by `MIN_RELATIVE_WIDTH` times the sinh of these. They are evenly
#: spaced in log distance over 34 decades on each side, so they resolve a prior of any width.
SINH_GRID, SINH_GRID_STEP = np.linspace(-80, 80, 16001, retstep=True)
#: The offset below which the nodes are evenly spaced, as a fraction of the coordinate's scale.
MIN_RELATIVE_WIDTH = 1e-9
#: Where the nodes of a coordinate with a bound end, on the link scale. Floating point resolves the distance from a
#: single bound of zero, and any large distance, much further than that from any other bound.
SHORT_LINK_LIMIT, LONG_LINK_LIMIT = 25, 100
#: In log units. An unbounded coordinate's integral converges if the density at its last nodes, times their offset, is
#: this far below the integral. That leaves out about 0.1% of it.
MIN_TRUNCATION_GAP = 7
#: In log units. A tail that begins this far below the integral is within its rounding error.
NEGLIGIBLE_TAIL_GAP = 40
#: In log units for each unit of the link scale. A tail that decays more slowly is taken to be constant, and diverges.
MIN_DECAY_RATE = 1e-4

#: Separability is tested at this many random points, whose standard deviation is this fraction of each scale.
SEPARABILITY_POINT_COUNT, SEPARABILITY_SPREAD = 3, 0.1
#: Relative and absolute tolerances of log-densities that should be equal but for rounding error: if the density is
#: separable, and if it is exchangeable.
SEPARABILITY_TOLERANCE, EXCHANGEABILITY_TOLERANCE = 1e-9, 1e-10
#: The step of the second differences that look for a flat direction, as a fraction of each coordinate's scale.
DIFFERENCE_STEP = 0.01
#: With the second differences scaled to a unit diagonal, an eigenvalue of less magnitude is a flat direction.
FLAT_EIGENVALUE_THRESHOLD = 1e-6

#: From points, of shape `(point_count, coordinate_count)`, to their log-densities.
type LogDensity = Callable[[np.ndarray], np.ndarray]


class BoundedPrior(NamedTuple):
    """A prior within one group's bounds."""

    prior: Prior
    layout: Layout
    lower: np.ndarray
    upper: np.ndarray


def compute_log_normalizer(bounded_prior: BoundedPrior, center: np.ndarray) -> float:
    """Return the log integral of the prior within its bounds, or NaN if it is improper.

    Args:
        bounded_prior: The prior and the bounds.
        center: A point, of shape `(parameter_count,)`, at which the prior's density is positive.
    """
    names, joint_names = list(bounded_prior.layout.coordinate_slices), bounded_prior.prior.joint_names
    with use_standard_settings(), np.errstate(all="ignore"):
        independent = sum(
            _integrate_factor(bounded_prior, center, [name], includes_joint=False)
            for name in names
            if name not in joint_names
        )
        coupled_names = [name for name in names if name in joint_names]
        return independent + _integrate_factor(bounded_prior, center, coupled_names, includes_joint=True)


def _integrate_factor(bounded_prior: BoundedPrior, center: np.ndarray, names: list[str], includes_joint: bool) -> float:
    """Return the log integral, over the parameters `names`, of their own priors and optionally of the joint prior."""
    prior, layout = bounded_prior.prior, bounded_prior.layout
    lower, upper = bounded_prior.lower, bounded_prior.upper
    is_included = {
        name: name in names and (lower < upper)[layout.coordinate_slices[name]].any() for name in prior.individual_names
    }
    is_integrated = np.zeros(layout.coordinate_count, bool)
    for name in names:
        is_integrated[layout.coordinate_slices[name]] = True
    is_integrated &= lower < upper

    def evaluate_params(params: dict[str, np.ndarray], point_count: int) -> np.ndarray:
        flags = {name: np.full(point_count, flag) for name, flag in is_included.items()}
        return prior.compute_host_densities(params, layout.fixed_values, flags, includes_joint)

    def evaluate_coordinates(points: np.ndarray) -> np.ndarray:
        x = np.tile(center[:, None], len(points))
        x[is_integrated] = points.T
        log_volumes = [
            layout.structures[name].compute_log_jacobian(x[layout.coordinate_slices[name]])
            for name in layout.structures
            if name in names
        ]
        return evaluate_params(layout.unpack_params(x), len(points)) + sum(log_volumes)

    def evaluate_ordered_elements(points: np.ndarray) -> np.ndarray:
        params = layout.unpack_params(np.tile(center[:, None], len(points))) | {names[0]: points.T}
        return evaluate_params(params, len(points))

    spec = layout.params[names[0]] if len(names) == 1 else None
    if isinstance(spec, Ordered):  # independent, identically distributed elements have equal mass in each of k! orders
        elements = spec.compute_value(center[is_integrated])
        original, permuted = evaluate_ordered_elements(np.array([elements, np.roll(elements, 1)]))
        if np.allclose(original, permuted, rtol=EXCHANGEABILITY_TOLERANCE, atol=EXCHANGEABILITY_TOLERANCE):
            log_integral, is_separable = _integrate_box(evaluate_ordered_elements, elements, *spec.limits)
            if is_separable:
                return log_integral - math.lgamma(spec.k + 1)
    log_integral, is_separable = _integrate_box(
        evaluate_coordinates, center[is_integrated], lower[is_integrated], upper[is_integrated]
    )
    if is_separable or np.isnan(log_integral):
        return log_integral
    # The density is taken to be normalized, which cannot hold if some of its parameters are fixed.
    return np.nan if includes_joint and set(prior.joint_names) & set(layout.fixed_values) else 0.0


def _integrate_box(
    log_density: LogDensity, center: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> tuple[float, bool]:
    """Return the log integral of a density between `lower` and `upper`, and whether the density is separable.

    The integral is NaN if it diverges. Otherwise it is valid only for a separable density.
    """
    density = _LinkScaleDensity(log_density, center, lower, upper)
    log_integral = density.center_value
    for axis in range(len(center)):
        log_integral += density.integrate_axis(axis)
    if len(center) < 2 or density.is_separable():
        return log_integral, True
    return np.nan if density.has_flat_direction() else log_integral, False


class _LinkScaleDensity:
    """A log-density on the link scale, as a function of the offset from `center`, which is on the user's scale."""

    def __init__(self, log_density: LogDensity, center: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> None:
        self.log_density, self.lower, self.upper = log_density, lower, upper
        self.origin, self.axes = apply_link(center, lower, upper), np.eye(len(center))
        self.is_unbounded = np.isinf(lower) & np.isinf(upper)
        self.scale = np.where(self.is_unbounded & (self.origin != 0), np.abs(self.origin), 1)
        self.center_value = self.evaluate(np.zeros((1, len(center))))[0]

    def evaluate(self, offsets: np.ndarray) -> np.ndarray:
        """Return the log-density at each row of `offsets`, with -inf for any that is not finite."""
        x = apply_inverse_link(self.origin + offsets, self.lower, self.upper)
        values = self.log_density(x) + compute_log_link_jacobian(x, self.lower, self.upper).sum(1)
        return np.where(np.isfinite(values), values, -np.inf)

    def integrate_axis(self, axis: int) -> float:
        """Return the log integral along `axis` of the density divided by that at the center, or NaN if it diverges."""
        nodes = MIN_RELATIVE_WIDTH * self.scale[axis] * np.sinh(SINH_GRID)
        if not self.is_unbounded[axis]:
            nodes = np.clip(nodes, *self._get_link_limits(axis) - self.origin[axis])
        inner_nodes = nodes[[0, -1]] + [1, -1]  # one unit inside each end, to measure the tail's decay
        all_values = self.evaluate(np.outer(np.r_[nodes, inner_nodes], self.axes[axis])) - self.center_value
        values, inner_values = all_values[:-2], all_values[-2:]
        # A central difference of sinh exceeds its derivative by the factor sinh(step) / step.
        log_body = logsumexp(values, b=np.gradient(nodes) * SINH_GRID_STEP / np.sinh(SINH_GRID_STEP))
        end_values = values[[0, -1]]
        if self.is_unbounded[axis]:
            return log_body if end_values.max() + np.log(nodes[-1]) < log_body - MIN_TRUNCATION_GAP else np.nan
        # A power of the distance from a bound is an exponential tail on the link scale, with a closed-form integral.
        decay_rates = inner_values - end_values
        log_tails = end_values - np.log(np.where(decay_rates > MIN_DECAY_RATE, decay_rates, np.nan))
        log_tails = np.where(end_values < log_body - NEGLIGIBLE_TAIL_GAP, -np.inf, log_tails)
        return np.logaddexp(log_body, np.logaddexp(*log_tails))

    def is_separable(self) -> bool:
        """Return whether the log-density's change over a few random offsets is the sum of those along each axis."""
        shape = SEPARABILITY_POINT_COUNT, len(self.axes)
        offsets = np.random.default_rng(0).normal(0, SEPARABILITY_SPREAD, shape) * np.maximum(self.scale, 1)
        axis_changes = self.evaluate((offsets[:, None] * self.axes).reshape(-1, len(self.axes))) - self.center_value
        changes, summed_changes = self.evaluate(offsets) - self.center_value, axis_changes.reshape(shape).sum(1)
        return np.allclose(changes, summed_changes, rtol=SEPARABILITY_TOLERANCE, atol=SEPARABILITY_TOLERANCE)

    def has_flat_direction(self) -> bool:
        """Return whether the Hessian at the center is singular, as that of an improper prior on a difference is."""
        steps = DIFFERENCE_STEP * self.axes * np.maximum(self.scale, 1)
        single_values = self.evaluate(steps)
        pair_values = self.evaluate((steps[:, None] + steps).reshape(-1, len(steps))).reshape(steps.shape)
        differences = pair_values - single_values[:, None] - single_values + self.center_value
        scale = np.sqrt(np.abs(np.diag(differences)))
        if not ((scale > 0).all() and np.isfinite(differences).all()):
            return False
        eigenvalues = np.linalg.eigvalsh(differences / np.outer(scale, scale))
        return bool(np.abs(eigenvalues).min() < FLAT_EIGENVALUE_THRESHOLD)

    def _get_link_limits(self, axis: int) -> np.ndarray:
        """Return the first and the last node on the link scale, for an `axis` with one or two finite bounds."""
        lower, upper = self.lower[axis], self.upper[axis]
        bound = lower if np.isfinite(lower) else upper
        toward_bound = LONG_LINK_LIMIT if bound == 0 else SHORT_LINK_LIMIT
        away_from_bound = SHORT_LINK_LIMIT if np.isfinite(upper - lower) else LONG_LINK_LIMIT
        return np.array([-toward_bound, away_from_bound] if np.isfinite(lower) else [-away_from_bound, toward_bound])
