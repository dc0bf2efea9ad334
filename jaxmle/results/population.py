"""The result of a hierarchical fit."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from jaxmle.errors import format_list, require_seed
from jaxmle.results.html import Summary, SummaryTable
from jaxmle.results.wording import format_group_count
from jaxmle.specification import Model
from jaxmle.specification.link import Link
from jaxmle.status import Status

STATUS_MESSAGES: dict[str, str] = {
    Status.MAX_STEPS.label: "the marginal likelihood was still improving. Share or fix parameters that the data "
    "determine poorly.",
    Status.STALLED.label: "no step improves the marginal likelihood, but the point is not a maximum. Look for "
    "discontinuities in the likelihood, or use the default `quadrature`.",
}
#: For each value of `population["note"]` that needs a warning, a template for the parameters' names.
NOTE_MESSAGES = {
    "not identified": "Not identified, or diverging toward a bound, so with no standard error: {}.",
    "on a bound": "On a bound, with no standard error: {}.",
    "variance not identified": "The between-subject variance is not identified for {}.",
    "no variance": "Subjects differ no more than sampling error explains, so the variance is zero, for {}.",
}
#: The summary warns if `log_marginal_check` differs from `log_marginal` by more than both of these. The first is in
#: log-likelihood units, and a smaller difference hardly affects a comparison of models. The second is in standard
#: errors of the check, and a smaller difference can be Monte Carlo error.
MAX_CHECK_DIFFERENCE, MAX_CHECK_STANDARD_ERRORS = 1, 4
#: A correlation matrix with a smaller eigenvalue is reported as singular. For two parameters that is |r| > 0.999.
SINGULAR_EIGENVALUE_THRESHOLD = 1e-3


class Distribution(NamedTuple):
    """A subject's coordinates are `link.apply_inverse(mean + factor @ z)`, for a standard normal `z`."""

    mean: np.ndarray  # subjects by coordinates
    factor: np.ndarray  # a square root of the covariance, with a row for each coordinate
    link: Link


@dataclass(frozen=True, eq=False, repr=False)
class HierarchicalFit:
    """A fitted population. Print it for a summary.

    Attributes:
        population: One row for each parameter. On the natural scale, `estimate` is the median subject at the average
            of the covariates, with its `se`, `lower` and `upper`, and `mean` and `sd` are over such subjects.
            `link_mean`, `link_se`, `link_sd` and `link_sd_se` are on the scale that `link` names.
        effects: One row for each parameter and covariate, on the link scale, with a 95% interval and a `p_value`.
        correlation: The correlations of the random effects, on the link scale.
        subjects: One row for each subject: each parameter's posterior mean, its sd as `<name>_se`, `log_marginal`,
            `n_obs`, and the number of posterior modes as `n_peaks`.
        log_marginal: The log-likelihood with subjects' parameters integrated out.
        log_marginal_check: The same by importance sampling, with nodes that are independent of the fit.
        log_marginal_check_se: Its Monte Carlo standard error.
        n_params: The number of fitted means, effects, variances and covariances.
        n_obs: The number of observations.
        aic: From `log_marginal` and `n_params`.
        bic: The integrated BIC, `n_params * log(n_obs) - 2 * log_marginal`.
        status: "converged", "stalled" or "max_steps".
        n_nodes: The number of quadrature nodes around each posterior mode.
        failures: For each subject that was excluded, the error message.
        distribution: The population distribution that `draw_subjects` samples.
        model: The model that was fitted. It and the remaining attributes are the arguments of `fit_hierarchical`.
    """

    population: pd.DataFrame
    effects: pd.DataFrame
    correlation: pd.DataFrame
    subjects: pd.DataFrame
    log_marginal: float
    log_marginal_check: float
    log_marginal_check_se: float
    n_params: int
    n_obs: float
    aic: float
    bic: float
    status: str
    n_nodes: int
    failures: pd.Series
    distribution: Distribution
    model: Model
    data: Any
    by: tuple[Hashable, ...]
    shared: tuple[str, ...]
    covariates: dict[str, list[Hashable]]
    covariance: Literal["diagonal", "full"]
    quadrature: int | Literal["auto"]

    def draw_subjects(self, seed: int = 0) -> pd.DataFrame:
        """Draw parameters from the population, for a new subject with each real one's key, covariates and bounds."""
        distribution, layout = self.distribution, self.model.layout
        mean, factor = distribution.mean, distribution.factor
        z = np.random.default_rng(require_seed(seed)).standard_normal((len(mean), factor.shape[1]))
        columns = layout.make_columns(
            layout.unstack_elements(layout.compute_elements(distribution.link.apply_inverse(mean + z @ factor.T)))
        )
        return pd.DataFrame(columns, self.subjects.index).where(self.subjects[list(columns)].notna())

    def list_status_warnings(self) -> list[str]:
        """Return the messages about convergence and failed subjects, for which `fit_hierarchical` warns."""
        lines = []
        if self.status in STATUS_MESSAGES:
            lines.append(f"The fit did not converge: {STATUS_MESSAGES[self.status]}")
        if failure_count := len(self.failures):
            total = format_group_count(self.by, len(self.subjects))
            lines.append(f"{failure_count:,} of {total} are excluded. {self.failures.iloc[0]}")
        return lines

    def __repr__(self) -> str:
        return self._make_summary().render_text()

    def _repr_html_(self) -> str:
        return self._make_summary().render_html()

    def _make_summary(self) -> Summary:
        title = f"Hierarchical fit of {self.model.name}" if self.model.name else "Hierarchical fit"
        title += f": {format_group_count(self.by, len(self.subjects) - len(self.failures))}; {self.status}"
        method = "Laplace's approximation" if self.quadrature == 1 else f"{self.n_nodes:,} nodes"
        totals = (
            f"Log marginal likelihood {self.log_marginal:,.3f} by {method}; importance sampling gives "
            f"{self.log_marginal_check:,.3f} (se {self.log_marginal_check_se:.2g})\n"
            f"Integrated BIC {self.bic:,.3f}, AIC {self.aic:,.3f}, parameters {self.n_params:,}, "
            f"observations {self.n_obs:,}"
        )
        return Summary(
            title, self.list_status_warnings() + self._list_estimate_warnings(), [*self._tabulate_estimates(), totals]
        )

    def _tabulate_estimates(self) -> list[SummaryTable]:
        population = self.population[["estimate", "se", "sd", "link", "link_mean", "link_sd", "note"]].rename_axis(None)
        if not population["note"].any():
            population = population.drop(columns="note")
        tables = [SummaryTable(population.map(lambda value: "" if pd.isna(value) else value))]
        if self.covariance == "full":
            tables.append(SummaryTable(self.correlation, "{:.2f}", "Correlations on the link scale"))
        if len(self.effects):
            effects = self.effects.drop(columns="df").set_axis(_list_effect_labels(self.effects))
            tables.append(SummaryTable(effects, caption="Effects on the link scale"))
        return tables

    def _list_estimate_warnings(self) -> list[str]:
        lines, difference = [], abs(self.log_marginal - self.log_marginal_check)
        if not difference <= max(MAX_CHECK_DIFFERENCE, MAX_CHECK_STANDARD_ERRORS * self.log_marginal_check_se):
            remedy = "Compare models with care" if self.quadrature == "auto" else 'Use quadrature="auto"'
            lines.append(
                f"The log marginal likelihood differs from its importance sampling estimate by {difference:.1f}. "
                f"{remedy}."
            )
        for note, template in NOTE_MESSAGES.items():
            if names := self.population.index[self.population["note"] == note].tolist():
                lines.append(template.format(format_list(names)))
        if unidentified_effects := _list_effect_labels(self.effects[self.effects["se"].isna()]):
            lines.append(f"The data do not determine the effect of {format_list(unidentified_effects)}.")
        correlation = self.correlation.dropna(how="all").dropna(axis=1, how="all").to_numpy()
        if correlation.size and np.linalg.eigvalsh(correlation)[0] < SINGULAR_EIGENVALUE_THRESHOLD:
            lines.append(
                "The correlation matrix is singular: subjects vary in fewer dimensions than there are parameters."
            )
        return lines


def _list_effect_labels(effects: pd.DataFrame) -> list[str]:
    """Return a label such as "age on alpha" for each row of `effects`."""
    return [f"{term} on {name}" for name, term in effects.index]
