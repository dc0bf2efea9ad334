"""Parameter recovery for a hierarchical fit: refit a new sample from the fitted population with the same settings."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.comparison.recovery_results import Recovery, make_recovery_table
from jaxmle.comparison.true_parameters import TrueParams
from jaxmle.hierarchical import fit_hierarchical
from jaxmle.inference.fit_access import compute_critical_value
from jaxmle.inference.replicates import REPLICATE_KEY, Replicates
from jaxmle.results.html import Summary, SummaryTable
from jaxmle.results.population import HierarchicalFit
from jaxmle.status import Status


@dataclass(frozen=True, eq=False, repr=False)
class PopulationRecovery(Recovery):
    """A `Recovery` whose estimates are the subjects' posterior means, with normal-approximation intervals.

    Attributes:
        population: Each parameter's `true` and refitted `estimate` with its `se`, and its `true_sd` and `sd`.
        effects: Each covariate's `true` and refitted effect.
    """

    population: pd.DataFrame
    effects: pd.DataFrame

    def _make_summary(self) -> Summary:
        summary = super()._make_summary()
        return summary._replace(parts=[*summary.parts, SummaryTable(self.population, caption="Population")])


def recover_population(
    source: HierarchicalFit, subjects: Replicates, true_params: TrueParams, level: float, seed: int, **fit_options: Any
) -> PopulationRecovery:
    """Simulate `subjects` at `true_params`, and fit them with the settings of `source`, overridden by `fit_options`."""
    source_options = {name: getattr(source, name) for name in ("shared", "covariates", "covariance", "quadrature")}
    data, layout = subjects.simulate_table(source.model, true_params, seed), source.model.layout
    refit = fit_hierarchical(source.model, data, [REPLICATE_KEY], seed=seed, **source_options | fit_options)

    posteriors = refit.subjects.iloc[subjects.new_group_ids]
    means = posteriors[layout.element_labels].to_numpy()
    margins = compute_critical_value(level) * posteriors[[f"{label}_se" for label in layout.element_labels]].to_numpy()
    endpoints = means[..., None] + [-1, 1] * margins[..., None]
    statuses = np.where(posteriors["log_marginal"].isna(), Status.FAILED.label, refit.status)
    population = refit.population.assign(true=source.population["estimate"], true_sd=source.population["sd"])
    return PopulationRecovery(
        make_recovery_table(layout, np.arange(len(posteriors)), true_params, means, endpoints, statuses),
        level,
        population[["true", "estimate", "se", "true_sd", "sd"]],
        refit.effects.assign(true=source.effects["estimate"]),
    )
