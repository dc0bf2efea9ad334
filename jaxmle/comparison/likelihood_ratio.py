"""The likelihood ratio test."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy  # which loads `stats` when it is first used

from jaxmle.comparison.joint_fit import fit_jointly
from jaxmle.comparison.nesting import FIXED_BY_NULL, analyze_nesting
from jaxmle.comparison.tangent_cone import LimitDistributions, simulate_limit_distributions
from jaxmle.data.weights import expand_weights
from jaxmle.errors import ModelError, require_count, require_seed
from jaxmle.estimation.full_search import make_progress_bar
from jaxmle.inference.fit_access import get_estimates, rebuild_problem
from jaxmle.inference.replicates import REPLICATE_KEY, Replicates
from jaxmle.results import Fit
from jaxmle.results.fit_arrays import widen_counts
from jaxmle.results.shared import reject_shared_fit

METHODS = ("auto", "asymptotic", "bootstrap")
#: In units of the test statistic. Closer statistics are tied, as they differ only by the optimizer's error.
STATISTIC_TOLERANCE = 1e-6
#: In standard errors. A pooled test allows for a nearer inactive bound, as omitting it loses power in every group.
MAX_BOUND_DISTANCE = 3.0
#: Relative. Groups' values of a parameter are equal within this, which allows for mapping them to another model.
SHARED_VALUE_TOLERANCE = 1e-9


def run_likelihood_ratio_test(
    null_fit: Fit,
    full_fit: Fit,
    is_pooled: bool,
    at: Mapping[str, Any] | None,
    method: str,
    replicate_count: int,
    seed: int,
    search_options: Mapping[str, Any],
) -> pd.DataFrame:
    """Test `null_fit` against `full_fit`. `Comparison.lr_test` documents the other arguments and the result."""
    if method not in METHODS:
        raise ModelError(f"`method` must be one of {METHODS}, not {method!r}.")
    null_arrays, full_arrays = null_fit.arrays, full_fit.arrays
    if null_arrays.logpost is not None or full_arrays.logpost is not None:
        raise ModelError(
            "A likelihood ratio test needs maximum likelihood fits, but a model has a prior. Compare `log_evidence`, "
            "or fit without priors."
        )
    if null_arrays.shared or full_arrays.shared:
        return _test_shared_fits(null_fit, full_fit, at, method)
    group_ids = np.flatnonzero(~null_arrays.is_failed & ~full_arrays.is_failed)
    df = widen_counts(full_arrays.n_params) - null_arrays.n_params
    if not (df[group_ids] > 0).any():
        raise ModelError("The model `big` must have more parameters than `small`, which is nested in it.")
    hypothesis = analyze_nesting(null_fit, full_fit, group_ids, at)
    has_active_bound = null_arrays.is_at_bound.any(1)
    is_regular = ~has_active_bound & null_arrays.is_identified & null_arrays.is_converged & full_arrays.is_converged

    def pool_groups(values: np.ndarray) -> np.ndarray:
        return values.sum(0, keepdims=True) if is_pooled else values

    statistics, seed = _compute_statistics(null_fit, full_fit)[group_ids], require_seed(seed)
    statistics[statistics <= hypothesis.statistic_errors] = 0
    columns: dict[str, Any] = {"statistic": pool_groups(statistics), "df": pool_groups(df[group_ids])}
    is_sum, has_several_bounds = is_pooled and len(group_ids) > 1, hypothesis.boundary_counts > 1
    is_bootstrap_consistent = null_fit.model.can_simulate and not has_active_bound[group_ids].any()
    prefers_bootstrap = hypothesis.irregularity or (has_several_bounds.any() and is_bootstrap_consistent)
    if method == "bootstrap" or (method == "auto" and prefers_bootstrap):
        if not null_fit.model.can_simulate:
            reason = f"No chi-square applies, as {hypothesis.irregularity}. " if method == "auto" else ""
            raise ModelError(f"{reason}The parametric bootstrap needs the smaller model to have `simulate`.")
        null_statistics = _simulate_statistics(
            null_fit, full_fit, group_ids, require_count(replicate_count, "n"), seed, search_options
        )
        if is_sum:
            null_statistics = pool_groups(_resample_discarded(null_statistics, statistics, seed))
        exceedance_counts = (null_statistics >= columns["statistic"][:, None] - STATISTIC_TOLERANCE).sum(1)
        columns["p_value"] = (1 + exceedance_counts) / (1 + np.isfinite(null_statistics).sum(1))
        columns["method"] = "bootstrap"
    else:
        is_selected = has_active_bound[group_ids] | has_several_bounds
        compute_p_values, max_distance = _compute_group_p_values, 0.0
        if is_sum:
            compute_p_values, max_distance = _compute_pooled_p_value, MAX_BOUND_DISTANCE
            is_selected |= is_selected.any()
        distributions = simulate_limit_distributions(hypothesis, group_ids, is_selected, max_distance, seed)
        p_values, is_simulated = compute_p_values(statistics, df[group_ids], hypothesis.boundary_counts, distributions)
        columns["p_value"] = np.where(columns["statistic"] < STATISTIC_TOLERANCE, 1, p_values)
        is_mixture = pool_groups(hypothesis.boundary_counts) > 0
        columns["method"] = np.select([is_simulated, is_mixture], ["conditional", "mixture"], "chi-square")
    if is_pooled:
        return pd.DataFrame(columns | {"n_groups": len(group_ids), "n_regular": is_regular.sum()})
    return pd.DataFrame(columns, null_fit.index[group_ids]).reindex(null_fit.index).assign(df=df, regular=is_regular)


def _test_shared_fits(null_fit: Fit, full_fit: Fit, at: Mapping[str, Any] | None, method: str) -> pd.DataFrame:
    """Return the pooled, asymptotic test. Shared parameters tie the groups together, so none has a test of its own."""
    for fit in (null_fit, full_fit) if method == "bootstrap" else ():
        reject_shared_fit(fit, 'method="bootstrap"')
    null, full = null_fit.arrays, full_fit.arrays
    if (null.is_failed != full.is_failed).any():
        raise ModelError("Fits with `shared` can be tested only if the same groups failed in both. Drop those groups.")
    group_ids = np.flatnonzero(~null.is_failed)
    if (df := round(float(np.sum((widen_counts(full.n_params) - null.n_params)[group_ids])))) <= 0:
        raise ModelError("The fit `big` must have more parameters than `small`, which is nested in it.")
    problem, x, null_element_ids, *_, irregularity = analyze_nesting(null_fit, full_fit, group_ids, at)
    is_shared = np.zeros(x.shape[1], bool)
    for name in full.shared.names if full.shared else ():
        is_shared[problem.layout.coordinate_slices[name]] = True
    if not np.allclose(x[:, is_shared], x[:1, is_shared], rtol=SHARED_VALUE_TOLERANCE, atol=0):
        raise ModelError("The fits are not nested: a parameter that `big` shares differs between groups in `small`.")
    if irregularity and method == "auto":
        raise ModelError(f'No chi-square applies, as {irregularity}. To use one anyway, pass method="asymptotic".')
    lower, upper = problem.lower[group_ids], problem.upper[group_ids]
    is_on_bound = (null_element_ids == FIXED_BY_NULL) & (lower < upper) & ((x <= lower) | (x >= upper))
    boundary_count = np.array([min(is_on_bound[:, ~is_shared].sum() + is_on_bound[0, is_shared].sum(), df)])
    statistic = np.maximum(2 * np.sum((full.loglik - null.loglik)[~null.is_failed], keepdims=True), 0)
    is_regular = ~null.is_at_bound.any(1) & null.is_identified & null.is_converged & full.is_converged
    p_value = np.where(
        statistic < STATISTIC_TOLERANCE, 1, _compute_mixture_p_values(statistic, np.array([df]), boundary_count)
    )
    columns = {
        "statistic": statistic,
        "df": df,
        "p_value": p_value,
        "method": "mixture" if boundary_count[0] else "chi-square",
    }
    return pd.DataFrame(columns | {"n_groups": (~null.is_failed).sum(), "n_regular": is_regular.sum()})


def _compute_statistics(null_fit: Fit, full_fit: Fit) -> np.ndarray:
    """Return twice each group's log-likelihood ratio, clipped at zero."""
    return np.maximum(2 * (full_fit.arrays.loglik - null_fit.arrays.loglik), 0)


def _compute_group_p_values(
    statistics: np.ndarray, df: np.ndarray, boundary_counts: np.ndarray, distributions: LimitDistributions
) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's asymptotic p-value, and whether `distributions` has the group. Shapes are (groups,)."""
    p_values, is_simulated = _compute_mixture_p_values(statistics, df, boundary_counts), np.zeros(len(df), bool)
    for indices, *extremes in distributions:
        # One group's information is too imprecise to justify a p-value below the one that ignores the active bounds.
        minimum = np.where(boundary_counts[indices] > 1, 0, p_values[indices])
        p_values[indices] = np.max([minimum, *(extreme.compute_tail(statistics[indices]) for extreme in extremes)], 0)
        is_simulated[indices] = True
    return p_values, is_simulated


def _compute_pooled_p_value(
    statistics: np.ndarray, df: np.ndarray, boundary_counts: np.ndarray, distributions: LimitDistributions
) -> tuple[np.ndarray, np.ndarray]:
    """Return the asymptotic p-value of the sum, and whether `distributions` has any group, both with shape (1,).

    Each such group contributes the extreme with the larger mean. The positive part of the sum is then approximated by
    the gamma distribution with its mean and variance (Satterthwaite's method).
    """
    # The moments of the binomial mixtures, as in `LimitSample.compute_moments`.
    mixture_means, zero_probabilities = df - boundary_counts / 2, (df == boundary_counts) * 0.5**boundary_counts
    moments = np.column_stack([mixture_means, 2 * mixture_means + boundary_counts / 4, zero_probabilities])
    is_simulated = np.array([False])
    for indices, *extremes in distributions:
        on_bound, inside = (extreme.compute_moments() for extreme in extremes)
        moments[indices], is_simulated[0] = np.where(on_bound[:, :1] > inside[:, :1], on_bound, inside), True
    if not is_simulated[0]:
        sums = (values.sum(keepdims=True) for values in (statistics, df, boundary_counts))
        return _compute_mixture_p_values(*sums), is_simulated
    (mean, variance), positive_probability = moments[:, :2].sum(0), 1 - moments[:, 2].prod()
    if not positive_probability:  # the information leaves no room for any positive statistic, so it cannot be trusted
        return np.ones(1), is_simulated
    positive_mean = mean / positive_probability
    scale = (variance + mean**2) / mean - positive_mean
    tail = scipy.special.gammaincc(positive_mean / scale, statistics.sum(keepdims=True) / scale)
    return positive_probability * tail, is_simulated


def _compute_mixture_p_values(statistics: np.ndarray, df: np.ndarray, boundary_counts: np.ndarray) -> np.ndarray:
    """Return the upper tail of a binomial mixture of chi-squares (chi-bar-square). All arrays have shape (tests,).

    Each of the `boundary_counts` independent parameters that the null puts on a bound has its estimate there with
    probability 1/2, and then removes one of the `df` degrees of freedom. See Self and Liang (1987), Journal of the
    American Statistical Association, 82, 605-610.
    """
    active_counts = np.arange(boundary_counts.max() + 1)[:, None]
    tails = np.where(df > active_counts, scipy.stats.chi2.sf(statistics, np.maximum(df - active_counts, 1)), 0)
    weights = scipy.stats.binom.pmf(active_counts, boundary_counts, 0.5)
    return (weights * tails).sum(0)


def _simulate_statistics(
    null_fit: Fit,
    full_fit: Fit,
    group_ids: np.ndarray,
    replicate_count: int,
    seed: int,
    search_options: Mapping[str, Any],
) -> np.ndarray:
    """Return the statistics of data simulated from `null_fit`, with shape (len(group_ids), replicate_count).

    Each replicate gets the search of the observed data, from `search_options`. The bootstrap is inconsistent near a
    bound, so it is conditional on the null estimate's active set: a replicate with another is NaN, as is a failed one.
    """
    problem, models = rebuild_problem(null_fit), {"small": null_fit.model, "big": full_fit.model}
    groups, chunk_statistics = expand_weights(problem.groups, problem.model.weights), []
    with make_progress_bar("auto", " refits", len(group_ids) * replicate_count) as bar:
        for replicates in Replicates.make_chunks(groups, group_ids, replicate_count, problem.layout.coordinate_count):
            params = problem.layout.unstack_elements(get_estimates(null_fit)[replicates.group_ids])
            table = replicates.simulate_table(problem.model, params, seed)
            fits = fit_jointly(models, table, [REPLICATE_KEY], seed=seed, **search_options)
            statistics = _compute_statistics(fits["small"], fits["big"])[replicates.new_group_ids]
            is_at_bound = fits["small"].arrays.is_at_bound[replicates.new_group_ids]
            has_same_active_set = (is_at_bound == null_fit.arrays.is_at_bound[replicates.group_ids]).all(1)
            chunk_statistics.append(np.where(has_same_active_set, statistics, np.nan))
            bar.update(len(replicates.group_ids))
    return np.concatenate(chunk_statistics).reshape(len(group_ids), replicate_count)


def _resample_discarded(null_statistics: np.ndarray, statistics: np.ndarray, seed: int) -> np.ndarray:
    """Replace each NaN in `null_statistics`, of shape (groups, replicates), by a random other entry of its row.

    A row that has no other gets its observed value in `statistics`, and so has no effect on the pooled test.
    """
    kept_counts = np.isfinite(null_statistics).sum(1, keepdims=True)
    ranks = np.random.default_rng(seed).integers(np.maximum(kept_counts, 1), size=null_statistics.shape)
    draws = np.where(kept_counts, np.take_along_axis(np.sort(null_statistics), ranks, 1), statistics[:, None])
    return np.where(np.isfinite(null_statistics), null_statistics, draws)
