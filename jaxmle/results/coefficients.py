"""Wald tests and intervals, as the coefficient table and the summary of a fit show them."""

from typing import TYPE_CHECKING

import numpy as np
from scipy.special import ndtr, ndtri

if TYPE_CHECKING:
    from jaxmle.results.fit import Fit

#: The confidence level of the intervals. `confint` takes any other.
COEFFICIENT_LEVEL = 0.95


def compute_coefficients(fit: Fit) -> dict[str, np.ndarray]:
    """Return the numeric columns of `Fit.coefficients`, each with shape (groups, free elements).

    The Wald statistic is normal only if its null value is in the interior of the parameter space, so an element whose
    bounds do not have zero strictly between them gets no test.
    """
    arrays, layout = fit.arrays, fit.model.layout
    estimates, se, lower, upper = (
        values[:, layout.is_free_element]
        for values in (layout.stack_elements(arrays.params), arrays.standard_errors, arrays.lower, arrays.upper)
    )
    z = np.where((lower < 0) & (upper > 0), estimates, np.nan) / se
    margin = ndtri((1 + COEFFICIENT_LEVEL) / 2) * se
    return {
        "estimate": estimates,
        "se": se,
        "z": z,
        "p_value": 2 * ndtr(-np.abs(z)),
        "lower": np.maximum(estimates - margin, lower),
        "upper": np.minimum(estimates + margin, upper),
    }
