"""The usual profile likelihood intervals in Python: iminuit's MINOS, applied to the Numba loss of the hybrid model."""

import numpy as np
from iminuit import Minuit
from losses import compute_hybrid_loss
from studies import HYBRID_BOUNDS


def run_migrad(group_arrays, estimates):
    """Return a `Minuit` for each group after a MIGRAD run from its known maximum, which MINOS requires.

    Args:
        group_arrays: Each group's columns, from `studies.split_bandit_arrays`.
        estimates: The maximum likelihood estimates, of shape (groups, parameters).
    """
    minuits = []
    for columns, start in zip(group_arrays, estimates, strict=True):
        minuit = Minuit(lambda x, columns=columns: compute_hybrid_loss(x, *columns), start, name=list(HYBRID_BOUNDS))
        minuit.errordef, minuit.limits = Minuit.LIKELIHOOD, list(HYBRID_BOUNDS.values())
        minuits.append(minuit.migrad())
    return minuits


def compute_intervals(minuits):
    """Return the 95% intervals, of shape (groups, parameters, 2). An endpoint that MINOS reports as invalid is NaN."""
    endpoints = np.full((len(minuits), len(HYBRID_BOUNDS), 2), np.nan)
    for group_index, minuit in enumerate(minuits):
        for parameter_index, name in enumerate(HYBRID_BOUNDS):
            if minuit.valid:
                merror = minuit.minos(name, cl=0.95).merrors[name]
                offsets = np.where([merror.lower_valid, merror.upper_valid], [merror.lower, merror.upper], np.nan)
                endpoints[group_index, parameter_index] = merror.min + offsets
    return endpoints
