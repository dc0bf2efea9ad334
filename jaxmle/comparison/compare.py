"""The `compare` function and its result."""

import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from jaxmle.comparison import criteria
from jaxmle.comparison.joint_fit import fit_jointly
from jaxmle.comparison.likelihood_ratio import run_likelihood_ratio_test
from jaxmle.comparison.observations import require_comparable_fits
from jaxmle.comparison.refits import select_search_options
from jaxmle.comparison.selection import bms
from jaxmle.data import Groups, Table
from jaxmle.data.grouping import resolve_grouping
from jaxmle.data.groups import KeyNames
from jaxmle.errors import DataError, ModelError, format_list, suggest_alternatives
from jaxmle.results import Fit
from jaxmle.results.html import Summary, SummaryTable
from jaxmle.results.shared import reject_shared_fit
from jaxmle.results.summary import format_convergence_warning, list_flagged_labels
from jaxmle.results.wording import format_group_count
from jaxmle.specification import Model
from jaxmle.status import Status


def compare(
    models: Mapping[str, Model] | Mapping[str, Fit],
    data: Any = None,
    by: KeyNames = None,
    *,
    batch_ndim: int | None = None,
    **fit_options: Any,
) -> Comparison:
    """Fit several models to the same observations, so that none fits worse than a model nested in it.

    Each model is also restarted from the local maxima of the others, matched by parameter name.

    Args:
        models: The candidate models, by name. Or their finished fits, with no other argument, which are compared as
            they are, without restarts.
        data: The table or the arrays, as for `fit`.
        by: The key column, or a list of the key columns, whose values identify the groups.
        batch_ndim: In place of `by`, the number of leading axes that index the groups in a dict of arrays.
        fit_options: As for `fit`. They apply to every model.

    Raises:
        ModelError: If the models do not score the same observations.

    Warns:
        UserWarning: Once, if any fit did not converge.
    """
    if not isinstance(models, Mapping) or len(models) < 2:
        raise ModelError('`compare` takes a dict of two or more models by name, as in {"null": null, "full": full}.')
    candidates: dict[str, Any] = dict(models)
    if any(isinstance(candidate, Fit) for candidate in candidates.values()):
        if fit_options or any(argument is not None for argument in (data, by, batch_ndim)):
            raise ModelError("Finished fits take no other argument. To fit again, pass each one's `model`.")
        require_comparable_fits(candidates)
        return Comparison(candidates)
    if data is None:
        raise ModelError("`compare` needs `data` to fit models to.")
    fit_options.setdefault("progress", "auto")
    fits = fit_jointly(candidates, *resolve_grouping(data, by, batch_ndim), **fit_options)
    comparison = Comparison(fits, select_search_options(fit_options))
    if comparison.notes:
        warnings.warn(" ".join(comparison.notes), stacklevel=2)
    return comparison


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The fits of several models to one table. Print it for a summary.

    Attributes:
        fits: Each model's `Fit`, by name.
    """

    fits: dict[str, Fit]
    _search_options: Mapping[str, Any] = field(default_factory=dict)  # for the bootstrap of `lr_test`

    @cached_property
    def table(self) -> pd.DataFrame:
        """By group and model: the log-likelihood, and each criterion with its difference from the best and weight."""
        return criteria.make_group_table(self.fits)

    @cached_property
    def totals(self) -> pd.DataFrame:
        """The scores of `table` for each model, summed over the groups that every model fitted."""
        return criteria.make_totals_table(self.fits)

    @cached_property
    def excluded(self) -> pd.Index:
        """The keys of the groups that failed under some model. They are excluded from every sum and test."""
        return self._first_fit.group_keys.make_index(np.flatnonzero((self._scores["status"] == Status.FAILED).any(1)))

    @property
    def criterion(self) -> str:
        """The default criterion: "log_evidence" if every model has it, and otherwise "bic"."""
        return criteria.select_default_criterion(self._scores)

    @property
    def notes(self) -> list[str]:
        """Warnings about fits that did not converge and groups that are excluded."""
        notes = [
            f"Model {name!r}: {message}"
            for name, fit in self.fits.items()
            if (message := format_convergence_warning(fit))
        ]
        if len(self.excluded):
            notes.append(f"Excluded from every model's sum: {format_list(list(self.excluded))}.")
        return notes

    def evidence(self, criterion: str | None = None) -> pd.DataFrame:
        """Return the log evidence, with a row for each group and a column for each model.

        Args:
            criterion: The estimate to use: "log_evidence", "bic", "aic" or "aicc". The default is "log_evidence" if
                every model has it, and otherwise "bic".
        """
        log_evidence = criteria.estimate_log_evidence(self._scores, criterion)
        return pd.DataFrame(log_evidence, self._first_fit.index, pd.Index(list(self.fits), name="model"))

    def lr_test(
        self,
        small: str,
        big: str,
        *,
        pooled: bool = False,
        at: Mapping[str, Any] | None = None,
        method: Literal["auto", "asymptotic", "bootstrap"] = "auto",
        n: int = 199,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Run a likelihood ratio test of a model against a larger one in which it is nested.

        Args:
            small: The name of the null model.
            big: The name of the larger model.
            pooled: Whether to run one test, of the hypothesis that the null holds in every group. If a fit has
                shared parameters, the test is always pooled.
            at: For models that were written separately, the parameter values at which the larger reduces to the
                smaller. A value can be the name of one of the smaller model's parameters.
            method: "asymptotic" uses a chi-square distribution, a mixture of chi-squares if a tested parameter is on a
                bound, and a simulation of the limiting distribution if other parameters are on bounds too. "bootstrap"
                refits simulated data with the search options of `compare`. "auto" uses the bootstrap if the null leaves
                a parameter unidentified or has narrower bounds, or where it can if it puts several on bounds.
            n: The number of bootstrap replicates of each group.
            seed: The random seed of the replicates, or of the simulated limiting distribution.

        Returns:
            A frame with `statistic`, `df`, `p_value` and `method`, by group or in one pooled row. `regular` is false
            for a group whose null estimate is on a bound or unidentified, or whose fit did not converge.
        """
        for name in (small, big):
            if not isinstance(name, Hashable) or name not in self.fits:
                raise ModelError(f"The comparison has no model {name!r}. {suggest_alternatives(name, self.fits)}")
        if at is not None and not isinstance(at, Mapping):
            raise ModelError(f'`at` must be a dict of parameter values, such as {{"w": 1}}, not {at!r}.')
        return run_likelihood_ratio_test(
            self.fits[small], self.fits[big], pooled, at, method, n, seed, self._search_options
        )

    def bms(self, evidence: str | None = None, over: KeyNames = None) -> pd.DataFrame:
        """Run random-effects Bayesian model selection, as in `jaxmle.bms`.

        Args:
            evidence: A criterion, as for the method `evidence`.
            over: The column or columns that identify a subject. The log evidences of a subject's groups are summed.

        Warns:
            UserWarning: If groups are excluded because some model has no score for them.
        """
        for fit in self.fits.values():
            reject_shared_fit(fit, "`bms`", "Use `totals` or `lr_test`.")
        log_evidence = self.evidence(evidence)
        subject_ids = np.arange(len(log_evidence)) if over is None else self._find_subject_ids(over)
        is_scored = log_evidence.notna().all(axis=1).to_numpy()
        if not is_scored.all():
            unscored_keys = format_list(list(log_evidence.index[~is_scored]))
            warnings.warn(f"Excluded because some model has no score for them: {unscored_keys}.", stacklevel=2)
        return bms(log_evidence[is_scored].groupby(subject_ids[is_scored]).sum())

    def overview(self) -> pd.DataFrame:
        """Return the main totals, best model first, and as `best_in` the number of groups in which each is best."""
        criterion = self.criterion
        column_names = ["loglik", "n_params", "aic", "bic", criterion, f"delta_{criterion}", f"weight_{criterion}"]
        totals = self.totals[list(dict.fromkeys(column_names))]
        if self._first_fit.by and not any(fit.arrays.shared for fit in self.fits.values()):
            best_model_indices = self.evidence().dropna().to_numpy().argmax(1)
            totals = totals.assign(best_in=np.bincount(best_model_indices, minlength=len(self.fits)))
        return totals.sort_values(f"delta_{criterion}", key=np.abs)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the search options if they include an optimizer, since an Optax optimizer cannot be pickled."""
        return vars(self) | ({"_search_options": {}} if self._search_options.get("optimizer") else {})

    def __repr__(self) -> str:
        return self._make_summary().render_text()

    def _repr_html_(self) -> str:
        return self._make_summary().render_html()

    def _make_summary(self) -> Summary:
        title = f"Comparison of {len(self.fits)} models"
        if self._first_fit.by:
            title += f", summed over {format_group_count(self._first_fit.by, self.totals['n_groups'].iloc[0])}"
        unidentified_notes = [
            f"Model {name!r} is penalized for parameters that are unidentified in every fit: "
            f"{format_list(sorted(labels))}."
            for name, fit in self.fits.items()
            if (
                labels := list_flagged_labels(
                    fit,
                    (fit.arrays.is_unidentified & np.isnan(fit.arrays.standard_errors) & ~fit.arrays.is_at_bound).all(
                        0
                    ),
                )
            )
        ]
        return Summary(
            f"{title}; the best by {self.criterion} is first",
            self.notes + unidentified_notes,
            [SummaryTable(self.overview(), "{:,.3f}")],
        )

    @property
    def _first_fit(self) -> Fit:
        return next(iter(self.fits.values()))

    @cached_property
    def _scores(self) -> criteria.Scores:
        return criteria.stack_scores(self.fits)

    def _find_subject_ids(self, over: Hashable) -> np.ndarray:
        """Return the index of each group's subject, which the columns `over` identify, with shape (groups,)."""
        table = Table(self._first_fit.data)
        groups, subjects = Groups(table, list(self._first_fit.by)), Groups(table, over)
        subject_ids = subjects.row_group_ids[groups.row_order[groups.offsets]]
        if (conflicting_rows := np.flatnonzero(subjects.row_group_ids != subject_ids[groups.row_group_ids])).size:
            raise DataError(
                f"`over` must be constant within each group, but {over!r} changes in "
                f"{groups.describe_row(conflicting_rows[0])}."
            )
        return subject_ids
