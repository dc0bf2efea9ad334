"""The nonparametric and the parametric bootstrap."""

import warnings
from collections.abc import Hashable
from typing import Any, Literal

import numpy as np
import pandas as pd

from jaxmle.data import Groups
from jaxmle.data.weights import describe_expansion_error, expand_weights
from jaxmle.errors import DataError, ModelError, require_count, require_seed
from jaxmle.estimation.candidates import LOGLIK_TOLERANCE, Candidates, find_segment_argmin
from jaxmle.estimation.fit import run_estimation
from jaxmle.estimation.full_search import make_progress_bar
from jaxmle.estimation.report import make_point_columns
from jaxmle.estimation.settings import SearchSettings
from jaxmle.estimation.start_spec import RANDOM_START_COUNT, StartSpec
from jaxmle.inference.fit_access import StackedMaxima, get_estimates, make_keyed_frame, rebuild_problem
from jaxmle.inference.replicates import REPLICATE_KEY, Replicates
from jaxmle.inference.row_terms import find_clusters, require_independent_rows, require_one_term_per_row
from jaxmle.problem import Problem, make_problem
from jaxmle.results import Fit
from jaxmle.results.fit import require_fit
from jaxmle.results.fit_arrays import is_below_singularity
from jaxmle.status import Status, decode_statuses

#: A replicate starts from this many of its group's local maxima, as new data may change their order.
REFIT_OPTIMUM_COUNT = 4
#: A replicate gets enough random starts to miss its maximum with this probability.
MISS_PROBABILITY = 0.01
#: That assumes the hit rate at this quantile of the fit's groups, so that it holds for the harder ones.
HIT_RATE_QUANTILE = 0.25
#: The hit rate is clipped to this range, since a rate of 0 or 1 gives no finite, positive count.
MIN_HIT_RATE, MAX_HIT_RATE = 0.01, 0.99
#: The fewest random starts of a replicate, which may have maxima that the original data lack.
MIN_REFIT_RANDOM_STARTS = 4
#: In log-likelihood units. Refined maxima that differ by less are tied, as they are under a symmetry of the model.
TIED_MAXIMA_TOLERANCE = LOGLIK_TOLERANCE / 100


def bootstrap(
    fit: Fit,
    n: int = 1000,
    *,
    parametric: bool | None = None,
    cluster: Hashable | None = None,
    seed: int = 0,
    progress: bool | Literal["auto"] = "auto",
) -> pd.DataFrame:
    """Refit each group to `n` bootstrap replicates of its data (Efron, 1979).

    Args:
        fit: The result of `fit`.
        n: The number of replicates.
        parametric: Whether to draw them with the model's `simulate` at the estimate, instead of resampling the rows.
            The default is to simulate if the model can, there is no `cluster`, and any weights can be expanded to rows.
        cluster: A column whose values identify clusters of rows that may be correlated. Whole clusters are then
            resampled within each group. The replicates of a group with only one have the status "failed".
        seed: The seed of the replicates.
        progress: Whether to show a progress bar. "auto" shows one after a few seconds.

    Returns:
        A frame with the group keys, `draw`, every parameter, `loglik` and `status`. It has no rows for a group
        that failed.

    Warns:
        UserWarning: Once, if any replicate did not converge.
    """
    n = require_count(n, "n")
    if "draw" in require_fit(fit).model.params:
        raise ModelError("Rename the parameter 'draw': the result of `bootstrap` has a column of that name.")
    if names := fit.model.layout.packed_names:
        raise ModelError(f"`bootstrap` has a column for each parameter, and the Pytree {names[0]!r} has too many.")
    problem = rebuild_problem(fit, require_seed(seed))
    groups, weights = problem.groups, problem.model.weights
    if parametric is None:
        parametric = fit.model.can_simulate and cluster is None and not describe_expansion_error(groups, weights)
    if parametric and cluster is not None:
        raise ModelError("`cluster` applies only to resampling, not to parametric=True.")
    if parametric and not fit.model.can_simulate:
        raise ModelError("The parametric bootstrap needs a model with `simulate`: use Model(..., simulate=).")
    clusters, is_resampled = None, np.ones(len(groups), bool)
    if parametric:
        groups = expand_weights(groups, weights)
    else:
        require_one_term_per_row(problem, "Resampling")
        require_independent_rows(problem)
        if cluster is not None or weights is not None:
            clusters, is_resampled = find_clusters(problem, cluster, "Resampling")
        elif groups.lengths.max() == 1:
            raise DataError(
                "Resampling needs more than one row in a group. Give the model `simulate` and use the parametric "
                "bootstrap."
            )

    fitter, frames = _ReplicateFitter(fit, problem, parametric, clusters, seed), []
    with make_progress_bar(progress, " refits", n * len(problem.valid_groups)) as bar:
        for chunk in Replicates.make_chunks(groups, problem.valid_groups, n, problem.layout.coordinate_count):
            columns = fitter.fit_replicates(chunk, is_resampled[chunk.group_ids])
            frames.append(make_keyed_frame(fit.index, chunk.group_ids, {"draw": chunk.draw_indices} | columns))
            bar.update(len(chunk.group_ids))
    result = pd.concat(frames, ignore_index=True)
    if len(counts := result["status"][result["status"] != Status.CONVERGED.label].value_counts()):
        details = ", ".join(f"{count:,} {status}" for status, count in counts.items())
        warnings.warn(f"{counts.sum():,} of {len(result):,} replicates did not converge: {details}.", stacklevel=2)
    return result


class _ReplicateFitter:
    """Draws and fits the bootstrap replicates of `fit`, whose rebuilt problem is `problem`, with any `clusters`."""

    def __init__(self, fit: Fit, problem: Problem, is_parametric: bool, clusters: Groups | None, seed: int) -> None:
        arrays = fit.arrays
        self.problem, self.is_parametric, self.clusters, self.seed = problem, is_parametric, clusters, seed
        self.optima, self.estimates = StackedMaxima.from_fit(fit), get_estimates(fit)
        self.lower, self.upper = arrays.lower, arrays.upper
        self.scales = np.where(arrays.standard_errors > 0, arrays.standard_errors, np.abs(self.estimates) + 1)
        self.has_singularity = is_below_singularity(arrays.status, arrays.standard_errors, arrays.is_unidentified)
        hit_rates = arrays.n_hits[problem.valid_groups] / arrays.n_starts[problem.valid_groups]
        hit_rate = np.clip(np.quantile(hit_rates, HIT_RATE_QUANTILE), MIN_HIT_RATE, MAX_HIT_RATE)
        required_count = np.log(MISS_PROBABILITY) / np.log1p(-hit_rate)
        self.random_start_count = int(np.clip(required_count, MIN_REFIT_RANDOM_STARTS, RANDOM_START_COUNT))

    def fit_replicates(self, replicates: Replicates, is_valid: np.ndarray) -> dict[str, Any]:
        """Return the parameter, `loglik` and `status` columns of `bootstrap`, with a row for each of `replicates`.

        Those for which `is_valid` is false are reported as failed.
        """
        layout = self.problem.layout
        order = np.argsort(replicates.new_group_ids)  # the replicate that each group of the new problem is
        plan = StartSpec(explicit_starts=[self._make_starts(replicates.group_ids[order])])
        estimation = run_estimation(self._make_replicate_problem(replicates), plan, SearchSettings.parse(layout))
        result, fitted_ids = estimation.estimates, order[estimation.problem.valid_groups]
        group_ids = replicates.group_ids[fitted_ids]

        x, values = np.full((len(order), layout.coordinate_count), np.nan), np.full(len(order), np.nan)
        status = np.full(len(order), Status.FAILED)
        x[fitted_ids], values[fitted_ids] = self._select_nearest_maxima(result.maxima, group_ids)
        status[fitted_ids] = result.status
        x[~is_valid], values[~is_valid], status[~is_valid] = np.nan, np.nan, Status.FAILED
        columns = make_point_columns(estimation.problem, replicates.new_group_ids, x, values)
        has_diverged = result.uncertainty.is_unidentified & (result.status == Status.UNBOUNDED)[:, None]
        for element_id in np.flatnonzero(layout.is_free_element):  # an element that diverges is reported as infinite
            label = layout.element_labels[element_id]
            elements = columns[label][fitted_ids]
            bounds = np.where(elements > 0, self.upper[group_ids, element_id], self.lower[group_ids, element_id])
            is_infinite = has_diverged[:, element_id] & is_valid[fitted_ids] & np.isinf(bounds) & (elements != 0)
            columns[label][fitted_ids] = np.where(is_infinite, bounds, elements)
        return columns | {"status": decode_statuses(status)}

    def _make_replicate_problem(self, replicates: Replicates) -> Problem:
        model = self.problem.model
        if self.is_parametric:
            model = model.bind_weights(None)  # the rows have been repeated
            table = replicates.simulate_table(
                model, self.problem.layout.unstack_elements(self.estimates[replicates.group_ids]), self.seed
            )
        elif self.clusters is not None:
            table = replicates.resample_clusters(self.seed, self.clusters)
        elif model.weights is not None:
            table = replicates.resample_weights(self.seed, model.weights)
        else:
            table = replicates.resample_table(self.seed)
        is_validated = (
            not self.is_parametric or model.is_causal
        )  # rows that were validated, or draws that a task encoded
        return make_problem(model, table, [REPLICATE_KEY], self.seed, is_validated, backend=self.problem.backend)

    def _make_starts(self, group_ids: np.ndarray) -> np.ndarray:
        """Return starts for replicates of `group_ids`, with shape (replicates, starts, coordinates). NaN is random."""
        layout, optima = self.problem.layout, self.optima
        optimum_counts = optima.count_per_group(group_ids)[:, None]
        ranks = np.arange(min(optimum_counts.max(), REFIT_OPTIMUM_COUNT)) % optimum_counts
        optimum_ids = optima.find_best_indices(group_ids)[:, None] + ranks
        starts = layout.compute_coordinates(optima.elements[optimum_ids.ravel()]).reshape(
            *optimum_ids.shape, layout.coordinate_count
        )
        random_starts = np.full((len(group_ids), self.random_start_count, layout.coordinate_count), np.nan)
        starts = np.concatenate([starts, random_starts], axis=1)
        # Where the estimate is a regular maximum below a singularity, other starts would only find more singularities.
        has_singularity = self.has_singularity[group_ids]
        starts[has_singularity] = starts[has_singularity, :1]
        return starts

    def _select_nearest_maxima(self, candidates: Candidates, group_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the point and the value of the best maximum in each row of `candidates`.

        Of tied maxima, it takes the nearest to the estimate of the row's entry of `group_ids`. That prevents label
        switching in a mixture.
        """
        rows, slots = np.nonzero(candidates.value <= candidates.value[:, :1] + TIED_MAXIMA_TOLERANCE)
        x, values = candidates.x[rows, slots], candidates.value[rows, slots]
        differences = self.problem.layout.compute_elements(x) - self.estimates[group_ids[rows]]
        nearest_ids = find_segment_argmin(rows, np.abs(differences / self.scales[group_ids[rows]]).sum(1))
        return x[nearest_ids], values[nearest_ids]
