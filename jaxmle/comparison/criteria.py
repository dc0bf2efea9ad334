"""Information criteria, with their differences and model weights."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from jaxmle.data import get_index_level
from jaxmle.errors import DataError, ModelError
from jaxmle.results import Fit
from jaxmle.results.fit_arrays import widen_counts
from jaxmle.status import Status, decode_statuses

#: For each criterion, the factor that converts it to an estimate of the log evidence.
EVIDENCE_FACTORS = {"aic": -0.5, "aicc": -0.5, "bic": -0.5, "log_evidence": 1.0}
#: The columns of a comparison's table, in order, before the differences and weights.
SCORE_NAMES = ("loglik", "n_params", "n_obs", "aic", "aicc", "bic", "logpost", "log_evidence", "status")

#: For each of `SCORE_NAMES` that some model has, an array of shape (groups, models).
type Scores = dict[str, np.ndarray]


def stack_scores(fits: Mapping[str, Fit]) -> Scores:
    """Return the scores of `fits`, with a column of NaN where a model lacks a score that another has.

    AICc is that of Hurvich and Tsai (1989), Biometrika, 76, 297-307. It is NaN unless `n_obs > n_params + 1`.
    """
    fit_arrays = [fit.arrays for fit in fits.values()]
    missing_column = np.full(len(fit_arrays[0].status), np.nan)
    scores = {}
    for name in SCORE_NAMES:
        columns = [getattr(arrays, name, None) for arrays in fit_arrays]
        if any(column is not None for column in columns):
            scores[name] = np.column_stack([missing_column if column is None else column for column in columns])
    param_counts = scores["n_params"] = widen_counts(scores["n_params"])
    scores["n_obs"] = widen_counts(scores["n_obs"])
    denominator = scores["n_obs"] - param_counts - 1
    correction = 2 * param_counts * (param_counts + 1) / np.where(denominator > 0, denominator, np.nan)
    scores["aicc"] = scores["aic"] + correction
    return {name: scores[name] for name in SCORE_NAMES if name in scores}


def estimate_log_evidence(scores: Scores, criterion: str | None) -> np.ndarray:
    """Return the log evidence according to `criterion`, or to the default one if None, with shape (groups, models)."""
    criterion = criterion or select_default_criterion(scores)
    if not isinstance(criterion, str) or criterion not in EVIDENCE_FACTORS:
        raise ModelError(f"The criterion must be one of {list(EVIDENCE_FACTORS)}, not {criterion!r}.")
    if criterion == "log_evidence" and select_default_criterion(scores) != criterion:
        raise ModelError('`log_evidence` needs a proper prior in every model. Give them priors, or use "bic".')
    return EVIDENCE_FACTORS[criterion] * scores[criterion]


def select_default_criterion(scores: Scores) -> str:
    """Return "log_evidence" (the Laplace approximation) if every model has it for some group, and otherwise "bic"."""
    return "log_evidence" if "log_evidence" in scores and np.isfinite(scores["log_evidence"]).any(0).all() else "bic"


def make_group_table(fits: Mapping[str, Fit]) -> pd.DataFrame:
    """Return the scores, differences and weights of `fits`, with a row for each group and model."""
    first_fit, model_names = next(iter(fits.values())), list(fits)
    if "model" in first_fit.by:
        raise DataError("Rename the key column 'model': a comparison's table has an index level of that name.")
    key_levels = [
        get_index_level(first_fit.index, position).repeat(len(model_names)) for position in range(len(first_fit.by))
    ]
    model_level = pd.Index(model_names * len(first_fit.index), name="model")
    index = pd.MultiIndex.from_arrays([*key_levels, model_level]) if key_levels else model_level
    scores = stack_scores(fits)
    return _make_score_table(scores | {"status": decode_statuses(scores["status"])}, index)


def make_totals_table(fits: Mapping[str, Fit]) -> pd.DataFrame:
    """Return a row for each model, with its scores summed over the groups that failed under no model."""
    scores = stack_scores(fits)
    is_included = (scores.pop("status") != Status.FAILED).all(1)
    totals = {name: values[is_included].sum(0, keepdims=True) for name, values in scores.items()}
    if totals["n_params"].dtype.kind == "f":  # the groups' fractions of the shared parameters
        totals["n_params"] = totals["n_params"].round(6)
    return _make_score_table(totals, pd.Index(list(fits), name="model")).assign(n_groups=is_included.sum())


def _make_score_table(scores: Scores, index: pd.Index) -> pd.DataFrame:
    """Return `scores` flattened to a frame, with each criterion's difference from the best model and its weights.

    If one model's score is NaN, so are all differences and weights of that group, so that no model is best by default.
    """
    columns = dict(scores)
    for name, factor in EVIDENCE_FACTORS.items():
        if name in scores:
            log_evidence = factor * scores[name]
            log_ratio = log_evidence - log_evidence.max(1, keepdims=True)
            columns[f"delta_{name}"] = log_ratio / factor + 0.0  # the addition turns -0.0 into 0.0
            columns[f"weight_{name}"] = np.exp(log_ratio) / np.exp(log_ratio).sum(1, keepdims=True)
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index)
