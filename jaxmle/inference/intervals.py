"""Confidence intervals: profile likelihood, Wald, sandwich and bootstrap percentile."""

import warnings
from collections.abc import Hashable
from typing import Literal, get_args

import numpy as np
import pandas as pd

from jaxmle.errors import ModelError
from jaxmle.inference.deferred_errors import require_errors
from jaxmle.inference.fit_access import compute_critical_value, get_estimates, make_long_frame, rebuild_problem
from jaxmle.inference.profile_endpoints import find_endpoints
from jaxmle.inference.profiler import Profiler
from jaxmle.inference.resampling import bootstrap
from jaxmle.inference.sandwich import compute_sandwich_errors
from jaxmle.inference.shared_profiles import find_shared_fit_intervals
from jaxmle.results import Fit
from jaxmle.results.shared import reject_shared_fit

IntervalMethod = Literal["profile", "wald", "sandwich", "bootstrap"]

#: A bootstrap endpoint this near a bound is on it, as an estimate stops just short of a bound at which the formula is
#: NaN. The unit is one, or the width of the box if that is smaller.
BOOTSTRAP_BOUND_TOLERANCE = 1e-9
#: Replaces an infinite bootstrap estimate, because a quantile that interpolates with infinity is NaN.
INFINITY_FILL_VALUE = 1e300
#: A quantile of greater magnitude involves that fill value, so it is infinite. No finite estimate is this large.
MAX_FINITE_QUANTILE = 1e200
#: Chunks of groups have room for this many Hessians per group, since several of a group's paths are refined at once.
PROFILE_HESSIANS_PER_GROUP = 16


def confint(
    fit: Fit,
    level: float = 0.95,
    method: IntervalMethod | None = None,
    *,
    starts: int | Literal["auto"] = "auto",
    cluster: Hashable | None = None,
    n: int = 1000,
    parametric: bool | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Compute a confidence interval for every parameter of every group.

    Args:
        fit: The result of `fit`.
        level: The confidence level.
        method: "profile" spans the values that a likelihood ratio test would not reject. "wald" is the estimate plus
            or minus a multiple of `se`. "sandwich" is the same with standard errors that are robust to a misspecified
            model (Huber, 1967; White, 1982). "bootstrap" is the percentile interval of refitted replicates.
            The default is "profile", or "wald" for a network or a model with more than 500 parameters.
        starts: For "profile", the number of random starts that check each endpoint. "auto" spends about a second on
            them.
        cluster: For "sandwich" and "bootstrap", a column whose values identify clusters of rows that may be correlated.
        n: For "bootstrap", the number of replicates.
        parametric: For "bootstrap", as in `bootstrap`.
        seed: The seed of the random starts or the replicates.

    Returns:
        A frame with the group keys, `param`, `estimate`, `lower` and `upper`. An interval that reaches a bound ends
        there, and `lower_at_bound` or `upper_at_bound` is true. Fixed parameters and elements are omitted.

    Warns:
        UserWarning: If a profile finds a higher maximum than the fit did. `estimate` is then that maximum.
    """
    critical_value, fit = compute_critical_value(level), require_errors(fit)
    layout, arrays = fit.model.layout, fit.arrays
    if method is None:
        method = "wald" if layout.is_limited_memory else "profile"
    if cluster is not None and method not in ("sandwich", "bootstrap"):
        raise ModelError(f'`cluster` applies only to method="sandwich" or "bootstrap", not to method={method!r}.')
    if method in ("sandwich", "bootstrap"):
        reject_shared_fit(fit, f"method={method!r}", 'Use "profile" or "wald".')
    point_estimates = get_estimates(fit)
    if method not in get_args(IntervalMethod):
        raise ModelError(f'`method` must be "profile", "wald", "sandwich" or "bootstrap", not {method!r}.')
    if not layout.free_labels:
        endpoints = np.full((*point_estimates.shape, 2), np.nan)
    elif method == "profile" and arrays.shared:
        endpoints = find_shared_fit_intervals(fit, critical_value, starts, seed, find_profile_intervals)
    elif method == "profile":
        profiler = Profiler(fit, starts, seed)
        endpoints, point_estimates = find_profile_intervals(profiler, critical_value), profiler.estimates
        profiler.warn_about_improvements()
    elif method in ("wald", "sandwich"):
        se = arrays.standard_errors if method == "wald" else compute_sandwich_errors(fit, rebuild_problem(fit), cluster)
        endpoints = np.moveaxis(np.multiply.outer([-critical_value, critical_value], se), 0, -1)
        endpoints += point_estimates[..., None]
    else:
        refits = bootstrap(fit, n, parametric=parametric, cluster=cluster, seed=seed)
        endpoints = _compute_percentile_intervals(fit, refits, level)

    is_missing = np.isnan(layout.stack_elements(arrays.params))
    endpoints[is_missing] = np.nan
    tolerance = BOOTSTRAP_BOUND_TOLERANCE * np.minimum(arrays.upper - arrays.lower, 1) if method == "bootstrap" else 0
    is_at_lower = endpoints[..., 0] <= arrays.lower + tolerance
    is_at_upper = endpoints[..., 1] >= arrays.upper - tolerance
    columns = {
        "estimate": np.where(is_missing, np.nan, point_estimates),
        "lower": np.where(is_at_lower, arrays.lower, endpoints[..., 0]),
        "upper": np.where(is_at_upper, arrays.upper, endpoints[..., 1]),
        "lower_at_bound": is_at_lower,
        "upper_at_bound": is_at_upper,
    }
    del endpoints, point_estimates  # for millions of groups, they are as large as the result
    if not layout.is_free_element.all():
        columns = {name: values[:, layout.is_free_element] for name, values in columns.items()}
    return make_long_frame(fit.index, "param", layout.free_labels, columns)


def find_profile_intervals(profiler: Profiler, critical_value: float) -> np.ndarray:
    """Return the endpoints at which the signed root of the likelihood ratio statistic is +/- `critical_value`.

    The result has shape (groups, elements, 2). It is NaN for the groups that `profiler` does not cover.
    """
    endpoints = np.full((*profiler.estimates.shape, 2), np.nan)
    for chunk in profiler.problem.split_valid_groups(PROFILE_HESSIANS_PER_GROUP):
        positions, element_ids, sides = np.indices((len(chunk), *endpoints.shape[1:])).reshape(3, -1)
        paths = profiler.make_paths(chunk[positions], element_ids)
        endpoints[paths.group_ids, element_ids, sides] = find_endpoints(
            profiler, paths, 2 * sides - 1, critical_value**2 / 2
        )
    return endpoints


def _compute_percentile_intervals(fit: Fit, refits: pd.DataFrame, level: float) -> np.ndarray:
    """Return endpoints with shape (groups, elements, 2), from `refits`, the result of `bootstrap`."""
    element_labels, is_fitted = fit.model.layout.element_labels, ~fit.arrays.is_failed
    draws = refits[element_labels].to_numpy().reshape(is_fitted.sum(), -1, len(element_labels))
    draws = draws.clip(-INFINITY_FILL_VALUE, INFINITY_FILL_VALUE)
    endpoints = np.full((len(is_fitted), len(element_labels), 2), np.nan)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # for a group whose replicates all failed
        endpoints[is_fitted] = np.moveaxis(np.nanquantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=1), 0, -1)
    return np.where(np.abs(endpoints) > MAX_FINITE_QUANTILE, np.copysign(np.inf, endpoints), endpoints)
