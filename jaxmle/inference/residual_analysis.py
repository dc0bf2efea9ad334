"""Response residuals, and randomized quantile residuals by simulation."""

from collections.abc import Hashable
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.special import ndtri

from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.errors import ModelError, format_list, require_count, require_seed
from jaxmle.inference.fitted_rows import POINT_CHUNK_SIZE, FittedRows, RowChunk, RowOutput
from jaxmle.inference.prediction import compute_predictions, find_absent_elements, find_dependent_rows
from jaxmle.inference.prediction_intervals import RANDOM_STREAM_ID
from jaxmle.problem.likelihood import trace_likelihood
from jaxmle.problem.schema import infer_schema
from jaxmle.results import Fit
from jaxmle.specification import TrialModel
from jaxmle.specification.derived_columns import Role, make_derived_name


def residuals(
    fit: Fit,
    kind: Literal["response", "quantile"] = "response",
    *,
    data: Any = None,
    response: Hashable | None = None,
    draws: int = 1000,
    seed: int = 0,
) -> Any:
    """Compute each row's residual at its group's estimate.

    Args:
        fit: The result of `fit`.
        kind: "response" is the observation minus its prediction, so it needs what `predict` needs. "quantile" is the
            observation's rank among simulated ones, with ties broken at random, on the normal scale (Dunn and Smyth,
            1996). It is standard normal under a correct model, and needs a model that can simulate. A `TrialModel`
            conditions both on the observed earlier trials.
        data: Other rows, such as held-out ones, as for `predict`. The default is the fitted data.
        response: The column of observations. The default is the only one that the model simulates, or for a model that
            cannot simulate the only one that the log-likelihood reads and `predict` does not.
        draws: For "quantile", the number of simulated observations for each row.
        seed: The seed of that simulation.

    Returns:
        A series on the data's index, or a frame if a row's response is a vector. For a batch it is an array, with the
        batch axes and then the rows. A row is NaN if its response is missing, and wherever `predict` gives NaN.
    """
    if not isinstance(kind, str) or kind not in ("response", "quantile"):
        raise ModelError(f'`kind` must be "response" or "quantile", not {kind!r}.')
    draws, seed = require_count(draws, "draws"), require_seed(seed)
    rows = FittedRows(fit, data, response, needs_responses=True)
    if kind == "quantile":
        output = rows.trace_draws("Quantile residuals need")
        observed = _read_response(rows, output, output.name)
    else:
        output = rows.trace_predictions()
        observed = _read_response(rows, output, _infer_response(rows, output) if response is None else response)
    values, rng = rows.allocate_rows(output), np.random.default_rng([RANDOM_STREAM_ID, seed])
    for chunk in rows.iterate_chunks():
        if kind == "quantile":
            chunk_values = _compute_quantile_residuals(
                rows, output, chunk, observed[chunk.row_indices], draws, seed, rng
            )
        else:
            chunk_values = observed[chunk.row_indices] - compute_predictions(rows, output, chunk)
        values[chunk.row_indices] = chunk_values
    result = rows.export_columns(output, {"residual": values})
    return result if isinstance(result, pd.DataFrame) and output.entry_shape else result["residual"]


def _compute_quantile_residuals(
    rows: FittedRows,
    output: RowOutput,
    chunk: RowChunk,
    observed: np.ndarray,
    draw_count: int,
    seed: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the residuals of `observed`, with shape (rows, entries). A row that has a NaN draw is NaN.

    An observation from the simulated distribution has a uniform rank among the draws, for any `draw_count`.
    """
    lower_counts, tie_counts = np.zeros((2, *observed.shape))
    is_absent = find_absent_elements(rows.fit, chunk)
    is_invalid = np.isnan(observed) | find_dependent_rows(rows, output, chunk, is_absent, POINT_CHUNK_SIZE)
    for draws in rows.evaluate_repeatedly(output, chunk, chunk.estimates, draw_count, seed):
        lower_counts += (draws < observed[:, None]).sum(1)
        tie_counts += (draws == observed[:, None]).sum(1)
        is_invalid |= np.isnan(draws).any(1)
    quantiles = (lower_counts + rng.random(observed.shape) * (tie_counts + 1)) / (draw_count + 1)
    return np.where(is_invalid, np.nan, ndtri(quantiles))


def _infer_response(rows: FittedRows, output: RowOutput) -> Hashable:
    """Return the name of the column that the predictions `output` are for, or raise `ModelError` if it is ambiguous."""
    model, table = rows.model, rows.groups.table
    if isinstance(model, TrialModel):
        return output.name
    if model.can_simulate:
        return rows.trace_draws("").name
    with use_standard_settings():
        row_count = rows.groups.max_length
        likelihood = trace_likelihood(model, infer_schema(model, table, row_count), row_count)
    excluded_names = {*table.derived_dtypes, *(column.name for column in output.program.columns)}
    if len(names := [column.name for column in likelihood.columns if column.name not in excluded_names]) != 1:
        hint = f" It may be one of {format_list(list(map(repr, names)))}." if names else ""
        raise ModelError(f"Pass the name of the column that the model predicts as `response`.{hint}")
    return names[0]


def _read_response(rows: FittedRows, output: RowOutput, name: Hashable) -> np.ndarray:
    """Return the observed column `name` in the encoding of `output`, with shape (rows, entries)."""
    table = rows.groups.table
    if isinstance(rows.model, TrialModel):
        values = table.get_numbers(make_derived_name(str(name), Role.ENCODED_VALUE))
        if rows.get_labels(output) and output.entry_shape:  # an indicator for each label's probability
            values = values[:, None] == np.arange(output.entry_shape[0])
        if (mask_name := make_derived_name(str(name), Role.IS_OBSERVED)) in table:
            values = np.where(table.get_values(mask_name), values.T, np.nan).T
    else:
        values = table.get_numbers(name)
    if values.shape[1:] != output.entry_shape:
        raise ModelError(
            f"A row of column {name!r} has shape {values.shape[1:]}, but the model gives shape {output.entry_shape}."
        )
    return values.reshape(len(values), -1)
