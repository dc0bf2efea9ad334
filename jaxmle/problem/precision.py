"""Detect a captured float32 array whose rounding can change a fit.

Outside jaxmle, `jnp.array` rounds to float32. The original values are lost, so the loss can only be reported.
"""

from typing import Any

import numpy as np

#: The largest harmless float32 spacing, relative to the standard deviation of the values. Rounding then moves a
#: regression slope by about a tenth as much at most.
MAX_SPACING_PER_DEVIATION = 5e-4
#: The same, relative to the mean difference of consecutive values, which a model of time intervals computes.
MAX_SPACING_PER_STEP = 0.05
#: Below this magnitude float32 has fractions, so values that are all integers were most likely integers before.
MAX_FRACTIONAL_MAGNITUDE = 2**23
#: A larger magnitude is taken to stand for infinity. Timestamps in nanoseconds are smaller.
MAX_DATA_MAGNITUDE = 2.0**63


def describe_precision_loss(constant: Any) -> str | None:
    """Return a warning if `constant` is a float32 array in which some column is too coarse for its variation."""
    if getattr(constant, "dtype", None) != np.float32 or not np.size(constant):
        return None
    values = np.atleast_1d(np.asarray(constant, float))
    values = np.where(np.abs(values) < MAX_DATA_MAGNITUDE, values, 0).reshape(len(values), -1)
    magnitudes, deviations = np.abs(values).max(0), values.std(0)
    spacings = np.spacing(magnitudes.astype(np.float32))
    steps = np.abs(np.diff(values, axis=0)).sum(0) / max(len(values) - 1, 1)
    is_coarse = (spacings > MAX_SPACING_PER_DEVIATION * deviations) | (spacings > MAX_SPACING_PER_STEP * steps)
    is_harmless = (magnitudes < MAX_FRACTIONAL_MAGNITUDE) & ((values % 1 == 0).all(0) | (steps == 0))
    for index in np.flatnonzero(is_coarse & ~is_harmless):
        is_round_constant = not steps[index] and np.float32(f"{magnitudes[index]:.0e}") == magnitudes[index]
        if not is_round_constant:  # such as a penalty of -1e10
            return (
                f"The log-likelihood captures a float32 array of shape {np.shape(constant)} whose values near "
                f"{magnitudes[index]:.7g} are rounded to multiples of {spacings[index]:.3g}, which can change the "
                "estimates. `jnp.array` outside the function gives float32: use a float64 NumPy array, or a column."
            )
    return None
