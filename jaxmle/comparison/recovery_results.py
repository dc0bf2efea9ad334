"""The results of parameter recovery and model recovery."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from jaxmle.comparison.refits import format_status_counts
from jaxmle.errors import format_list
from jaxmle.results.html import Summary, SummaryTable
from jaxmle.specification import Layout

#: A lower correlation between true and fitted values gets a warning: they share less than about half their variance.
RECOVERY_CORRELATION_THRESHOLD = 0.7
#: A higher absolute rank correlation between two parameters' errors gets a warning: they share about half or more.
TRADEOFF_CORRELATION_THRESHOLD = 0.7
#: A model that is selected for a smaller fraction of its own data sets gets a warning: the selection is usually wrong.
MIN_CORRECT_SELECTION_RATE = 0.5
#: Relative to the true value, or absolute below 1. An endpoint on a bound covers a true value there despite rounding.
COVERAGE_TOLERANCE = 1e-9
#: In log-likelihood units. Closer log evidences are tied, as they differ only by the optimizer's error.
EVIDENCE_TOLERANCE = 1e-6


def make_recovery_table(
    layout: Layout,
    subject_ids: np.ndarray,
    true_params: Mapping[str, np.ndarray],
    estimates: np.ndarray,
    endpoints: np.ndarray,
    statuses: np.ndarray,
) -> pd.DataFrame:
    """Return `Recovery.table`, which has a row for each simulated subject and each of `layout.free_labels`.

    Args:
        layout: The layout of the model's parameters.
        subject_ids: The values of the column `draw`, with shape (subjects,).
        true_params: Each parameter's true values, with shape (subjects, *dims).
        estimates: Shape (subjects, elements).
        endpoints: The intervals' lower and upper endpoints, with shape (subjects, elements, 2).
        statuses: Shape (subjects,).
    """
    element_count = len(layout.element_labels)
    columns = {
        "draw": subject_ids.repeat(element_count),
        "param": np.tile(layout.element_labels, len(subject_ids)),
        "true": layout.stack_elements(true_params).ravel(),
        "estimate": estimates.ravel(),
        "lower": endpoints[..., 0].ravel(),
        "upper": endpoints[..., 1].ravel(),
        "status": statuses.repeat(element_count),
    }
    return pd.DataFrame(columns)[np.tile(layout.is_free_element, len(subject_ids))].reset_index(drop=True)


@dataclass(frozen=True, eq=False, repr=False)
class Recovery:
    """Parameter recovery: the true and the fitted parameters of one model. Print it for a summary.

    Attributes:
        table: A row for each simulated subject and parameter: `draw`, `param`, `true`, `estimate`, the interval's
            `lower` and `upper`, and the fit's `status`.
        level: The intervals' nominal coverage.
    """

    table: pd.DataFrame
    level: float

    @cached_property
    def summary(self) -> pd.DataFrame:
        """Each parameter's `correlation`, `rank_correlation`, `bias`, `rmse` and `coverage`.

        They are over the `n` subjects with an estimate. An interval with missing endpoints counts as not covering.
        """
        statistics = {}
        for name, rows in self.table.dropna(subset="estimate").groupby("param", sort=False):
            true_values, errors = rows["true"], rows["estimate"] - rows["true"]
            tolerance = COVERAGE_TOLERANCE * np.maximum(true_values.abs(), 1)
            is_covered = (rows["lower"] - tolerance <= true_values) & (true_values <= rows["upper"] + tolerance)
            statistics[name] = {
                "correlation": rows[["true", "estimate"]].corr().iloc[0, 1],
                "rank_correlation": rows[["true", "estimate"]].corr("spearman").iloc[0, 1],
                "bias": errors.mean(),
                "rmse": np.sqrt((errors**2).mean()),
                "coverage": is_covered.mean() if rows["lower"].notna().any() else np.nan,
                "n": len(rows),
            }
        empty_columns = None if statistics else ["correlation", "rank_correlation", "bias", "rmse", "coverage", "n"]
        return pd.DataFrame.from_dict(statistics, orient="index", columns=empty_columns).rename_axis("param")

    @cached_property
    def tradeoffs(self) -> pd.DataFrame:
        """Rank correlations between the parameters' estimation errors. A strong one means that the two trade off."""
        errors = self.table.assign(error=self.table["estimate"] - self.table["true"])
        return errors.pivot(index="draw", columns="param", values="error")[self.summary.index].corr("spearman")

    @property
    def notes(self) -> list[str]:
        """Warnings about fits that did not converge, poorly recovered parameters and correlated errors."""
        notes = format_status_counts(self.table.drop_duplicates("draw")["status"])
        if poor_names := list(self.summary.index[self.summary["correlation"] < RECOVERY_CORRELATION_THRESHOLD]):
            notes.append(
                f"Poorly recovered, with a correlation under {RECOVERY_CORRELATION_THRESHOLD}: "
                f"{format_list(poor_names)}."
            )
        names = self.tradeoffs.index
        index_pairs = np.argwhere(np.triu(self.tradeoffs.abs() > TRADEOFF_CORRELATION_THRESHOLD, 1)).tolist()
        if pairs := [f"{names[row]} with {names[column]}" for row, column in index_pairs]:
            notes.append(f"These parameters trade off, with strongly correlated errors: {format_list(pairs)}.")
        return notes

    @property
    def title(self) -> str:
        if self.table.empty:
            return "Parameter recovery: the model has no free parameters"
        subject_count = self.table["draw"].nunique()
        return (
            f"Parameter recovery on {subject_count:,} simulated subjects; "
            f"coverage is of {100 * self.level:g}% intervals"
        )

    def __repr__(self) -> str:
        return self._make_summary().render_text()

    def _repr_html_(self) -> str:
        return self._make_summary().render_html()

    def _make_summary(self) -> Summary:
        return Summary(self.title, self.notes, [SummaryTable(self.summary, "{:.3g}")] if len(self.summary) else [])


@dataclass(frozen=True, eq=False, repr=False)
class ModelRecovery:
    """Model recovery: which model is selected for data simulated from each model. Print it for a summary.

    Attributes:
        evidence: Each fitted model's log evidence, indexed by the `simulated` model and the subject's `draw`.
        criterion: The criterion that estimated the log evidence.
        parameters: Each model's `Recovery` on its own data.
    """

    evidence: pd.DataFrame
    criterion: str
    parameters: dict[str, Recovery]

    @cached_property
    def confusion(self) -> pd.DataFrame:
        """The confusion matrix, P(`chosen` | `simulated`). Rows sum to one, and tied models count equally."""
        log_evidence = self.evidence.dropna()
        is_best = log_evidence.ge(log_evidence.max(axis=1) - EVIDENCE_TOLERANCE, axis=0)
        selection_rates = is_best.div(is_best.sum(axis=1), axis=0).groupby("simulated", sort=False).mean()
        return selection_rates.reindex(list(self.parameters)).rename_axis(columns="chosen")

    @cached_property
    def inversion(self) -> pd.DataFrame:
        """The inversion matrix, P(`simulated` | `chosen`), under a uniform prior on models. Columns sum to one."""
        return self.confusion / self.confusion.sum()

    @property
    def notes(self) -> list[str]:
        """Warnings about excluded subjects and poorly recovered models, and those of each model's `Recovery`."""
        notes = []
        if unscored_count := self.evidence.isna().any(axis=1).sum():
            notes.append(f"{unscored_count:,} subjects are excluded because some model has no score for them.")
        if poor_names := list(self.confusion.index[np.diag(self.confusion) < MIN_CORRECT_SELECTION_RATE]):
            notes.append(
                f"Selected for under {MIN_CORRECT_SELECTION_RATE:.0%} of their own data sets: "
                f"{format_list(poor_names)}."
            )
        for name, recovery in self.parameters.items():
            notes += [f"Model {name!r}: {note}" for note in recovery.notes]
        return notes

    @property
    def title(self) -> str:
        subject_count = len(self.evidence) // len(self.parameters)
        return f"Model recovery by {self.criterion}, on {subject_count:,} subjects from each model"

    def __repr__(self) -> str:
        return self._make_summary().render_text()

    def _repr_html_(self) -> str:
        return self._make_summary().render_html()

    def _make_summary(self) -> Summary:
        tables = {"P(chosen | simulated)": self.confusion, "P(simulated | chosen)": self.inversion}
        return Summary(
            self.title, self.notes, [SummaryTable(table, "{:.2f}", caption) for caption, table in tables.items()]
        )
