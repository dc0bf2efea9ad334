"""The link function that a parameter's bounds imply, for NumPy and JAX arrays. It is increasing in every case.

| Bounds | Link |
|---|---|
| none | `x` |
| lower | `log(x - lower)` |
| upper | `-log(upper - x)` |
| both | `log(x - lower) - log(upper - x)`, the logit |
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import expit

from jaxmle.specification.bounds import get_namespace


@np.errstate(divide="ignore", invalid="ignore")
def apply_link(x: Any, lower: Any, upper: Any) -> Any:
    """Map `x`, which is strictly inside the bounds, to the real line. The result is zero between equal bounds."""
    xp = get_namespace(x, lower, upper)
    log_above_lower, log_below_upper = _compute_log_distances(x, lower, upper)
    return xp.where(xp.isinf(lower) & xp.isinf(upper), x, log_above_lower - log_below_upper)


@np.errstate(over="ignore", invalid="ignore")
def apply_inverse_link(u: Any, lower: Any, upper: Any) -> Any:
    """Map `u` from the real line into the bounds."""
    xp = get_namespace(u, lower, upper)
    has_lower, has_upper = xp.isfinite(lower), xp.isfinite(upper)
    lower, upper = xp.where(has_lower, lower, 0), xp.where(has_upper, upper, 0)  # a masked infinity reaches gradients
    distance = xp.exp(xp.where(has_lower ^ has_upper, xp.where(has_lower, u, -u), 0))
    boxed_x = lower + (upper - lower) * (expit(u) if xp is np else jax.nn.sigmoid(u))
    return xp.where(has_lower, xp.where(has_upper, boxed_x, lower + distance), xp.where(has_upper, upper - distance, u))


@np.errstate(over="ignore")
def apply_constant_inverse_link(u: Any, lower: float, upper: float) -> Any:
    """Return `apply_inverse_link` for bounds that are Python numbers, with no operation that they make redundant."""
    xp = get_namespace(u)
    if lower == -np.inf:
        return u if upper == np.inf else upper - xp.exp(-u)
    distance = xp.exp(u) if upper == np.inf else expit(u) if xp is np else jax.nn.sigmoid(u)
    if upper - lower not in (1, np.inf):
        distance = (upper - lower) * distance
    return lower + distance if lower else distance


@np.errstate(divide="ignore", invalid="ignore")
def compute_log_link_jacobian(x: Any, lower: Any, upper: Any) -> Any:
    """Return the log derivative of `apply_inverse_link` where its result is `x`. It is zero between equal bounds."""
    xp = get_namespace(x, lower, upper)
    width = xp.where(xp.isfinite(upper - lower) & (lower < upper), upper - lower, 1)
    return sum(_compute_log_distances(x, lower, upper)) - xp.log(width)


def _compute_log_distances(x: Any, lower: Any, upper: Any) -> tuple[Any, Any]:
    """Return the log distance from each bound, or zero for an infinite bound and between equal bounds."""
    xp, is_free = get_namespace(x, lower, upper), lower < upper
    return (
        xp.log(xp.where(xp.isfinite(lower) & is_free, x - lower, 1)),
        xp.log(xp.where(xp.isfinite(upper) & is_free, upper - x, 1)),
    )


class Link(NamedTuple):
    """The link function for the coordinates in the mask `is_linked`, and the identity for the others."""

    lower: Any
    upper: Any
    is_linked: Any

    def get_rows(self, rows: np.ndarray) -> Link:
        return Link(*(array[rows] for array in self))

    @property
    def names(self) -> np.ndarray:
        """The name of each coordinate's link function."""
        return np.choose(np.isfinite(self._link_bounds).sum(0), ["identity", "log", "logit"])

    def apply(self, x: Any) -> Any:
        return apply_link(x, *self._link_bounds)

    def apply_inverse(self, u: Any) -> Any:
        return apply_inverse_link(u, *self._link_bounds)

    def differentiate_inverse(self, u: np.ndarray) -> np.ndarray:
        """Return the derivative of `apply_inverse` at `u`. It is zero between equal bounds."""
        lower, upper = self._link_bounds
        return np.where(lower < upper, np.exp(compute_log_link_jacobian(self.apply_inverse(u), lower, upper)), 0)

    @property
    def _link_bounds(self) -> tuple[Any, Any]:
        xp = get_namespace(*self)
        return xp.where(self.is_linked, self.lower, -np.inf), xp.where(self.is_linked, self.upper, np.inf)
