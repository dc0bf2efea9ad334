"""Predictions for the fitted rows or for new ones."""

import warnings
from collections.abc import Hashable
from typing import Any, Literal

import numpy as np

from jaxmle.errors import ModelError, format_list, require_count, require_seed
from jaxmle.inference.deferred_errors import add_errors_if_possible, require_errors
from jaxmle.inference.fit_access import compute_critical_value
from jaxmle.inference.fitted_rows import POINT_CHUNK_SIZE, FittedRows, RowChunk, RowOutput
from jaxmle.inference.prediction_intervals import compute_confidence_interval, compute_prediction_interval
from jaxmle.results import Fit
from jaxmle.results.summary import list_flagged_labels
from jaxmle.specification.link import apply_inverse_link

INTERVAL_COLUMNS = ("se", "lower", "upper")


def predict(
    fit: Fit,
    data: Any = None,
    interval: Literal["confidence", "prediction"] | None = None,
    level: float = 0.95,
    *,
    param: str | None = None,
    response: Hashable | None = None,
    draws: int = 4000,
    seed: int = 0,
) -> Any:
    """Compute each row's expected response at its group's estimate, optionally with an interval.

    A `Model` needs `predict`. A `TrialModel` predicts each trial from the observed ones before it: the probability of
    each label, or of the second of two, or else the value that the trial records under the response's name.

    Args:
        fit: The result of `fit`.
        data: A table with the fit's key columns, or for a batch a dict of arrays. It needs only the columns that the
            predictions depend on. The default is the fitted data.
        interval: "confidence" is for the expected response, by the delta method. "prediction" is for a new observation,
            by simulation at parameters drawn from the estimates' normal approximation, so the model must simulate.
        level: The coverage of each row's interval.
        param: A parameter that has a formula or varies, to predict in place of the response.
        response: The response, if a task has several, or for "prediction" if the model simulates several columns.
        draws: For "prediction", the number of simulated observations for each row.
        seed: The seed of that simulation.

    Returns:
        A frame on the data's index, with `prediction` and for an interval `se`, `lower` and `upper`. For "prediction",
        `se` is the standard deviation of a new observation. A vector has the columns `prediction[0]`, ... For a batch
        it is a dict of arrays, with the batch axes and then the rows. A row is NaN if its group failed, or if it
        depends on a missing value or on a level that its group lacked.

    Warns:
        UserWarning: If an interval depends on a parameter that has no standard error. A confidence interval is then
            NaN, and a prediction interval treats the parameter as known.
    """
    if interval is not None and (not isinstance(interval, str) or interval not in ("confidence", "prediction")):
        raise ModelError(f'`interval` must be None, "confidence" or "prediction", not {interval!r}.')
    critical_value, draws, seed = compute_critical_value(level), require_count(draws, "draws"), require_seed(seed)
    if param is not None and interval == "prediction":
        raise ModelError(f'Parameter {param!r} is not observed, so it has only interval="confidence".')
    if interval is not None:
        fit = require_errors(fit) if interval == "confidence" else add_errors_if_possible(fit)
    rows = FittedRows(fit, data, response)
    output = rows.trace_predictions() if param is None else rows.trace_param(param)
    draw_output = _trace_matching_draws(rows, output) if interval == "prediction" else None
    columns = {name: rows.allocate_rows(output) for name in ("prediction", *INTERVAL_COLUMNS * bool(interval))}
    arrays, has_no_se = fit.arrays, np.zeros(fit.model.layout.element_count, bool)
    is_arbitrary = np.zeros_like(has_no_se)
    for chunk in rows.iterate_chunks(has_matrices=bool(interval)):
        columns["prediction"][chunk.row_indices] = predictions = compute_predictions(rows, output, chunk)
        if interval is None:
            if data is not None:
                is_arbitrary |= _find_unidentified_coefficients(rows, output, chunk, predictions)
            continue
        ids, is_invalid = chunk.fitted_ids, np.isnan(predictions)
        lacks_se = np.isnan(arrays.standard_errors[ids]) & (arrays.lower[ids] < arrays.upper[ids])
        if draw_output is None:
            is_dependent = find_dependent_rows(rows, output, chunk, lacks_se) & ~is_invalid
            has_no_se |= lacks_se[np.repeat(np.arange(len(ids)), chunk.groups.lengths)[is_dependent.any(1)]].any(0)
            is_invalid |= is_dependent
            results = compute_confidence_interval(rows, output, chunk, predictions, critical_value)
        else:
            has_no_se |= lacks_se.any(0)
            is_invalid |= find_dependent_rows(
                rows, draw_output, chunk, find_absent_elements(fit, chunk), POINT_CHUNK_SIZE
            )
            results = compute_prediction_interval(rows, draw_output, chunk, level, draws, seed)
        for name, values in zip(INTERVAL_COLUMNS, results, strict=True):
            columns[name][chunk.row_indices] = np.where(is_invalid, np.nan, values)
    if is_arbitrary.any():
        warnings.warn(
            "Some predictions depend on coefficients that are not identified: "
            f"{format_list(list_flagged_labels(fit, is_arbitrary))}. They are arbitrary for a combination of terms "
            "that the group's fitted rows lacked, such as the reference level.",
            stacklevel=2,
        )
    if has_no_se.any() and not arrays.has_errors:
        warnings.warn(
            "The prediction intervals omit the uncertainty of the parameters, as this large model has no covariance "
            "matrix. Check their coverage on held-out rows.",
            stacklevel=2,
        )
    elif has_no_se.any():
        effect = "are NaN where they depend on" if draw_output is None else "omit the uncertainty of"
        warnings.warn(
            f"The {interval} intervals {effect} parameters that have no standard error: "
            f"{format_list(list_flagged_labels(fit, has_no_se))}. The summary of the fit gives the reason.",
            stacklevel=2,
        )
    return rows.export_columns(output, columns)


def compute_predictions(rows: FittedRows, output: RowOutput, chunk: RowChunk) -> np.ndarray:
    """Return `output` at the estimates, with shape (rows, entries), and NaN where it reads a level with no estimate."""
    is_undefined = find_dependent_rows(rows, output, chunk, find_absent_elements(rows.fit, chunk))
    return np.where(is_undefined, np.nan, next(rows.evaluate_repeatedly(output, chunk, chunk.estimates, 1))[:, 0])


def find_absent_elements(fit: Fit, chunk: RowChunk) -> np.ndarray:
    """Return a mask, with shape (groups, elements), of the levels that the groups of `chunk` lacked in the fit."""
    params = {name: values[chunk.fitted_ids] for name, values in fit.arrays.params.items()}
    return np.isnan(fit.model.layout.stack_elements(params))


def find_dependent_rows(
    rows: FittedRows, output: RowOutput, chunk: RowChunk, is_selected: np.ndarray, draw_count: int = 1
) -> np.ndarray:
    """Return where `output` changes if the elements in the mask `is_selected` take arbitrary other values.

    `is_selected` has shape (groups, elements), and the result broadcasts to (rows, entries). A random output needs
    a `draw_count` above one, since a discrete draw may not change.
    """
    if not is_selected.any():
        return np.zeros((len(chunk.row_indices), 1), bool)
    lower, upper = rows.fit.arrays.lower[chunk.fitted_ids], rows.fit.arrays.upper[chunk.fitted_ids]
    link_values = np.random.default_rng(0).normal(size=is_selected.shape[1])
    is_fixed = lower == upper  # an absent level, which is fixed within its declared bounds
    values = np.where(is_fixed, lower + np.exp(link_values), apply_inverse_link(link_values, lower, upper))
    original, changed = (
        rows.evaluate_repeatedly(output, chunk, elements, draw_count)
        for elements in (chunk.estimates, np.where(is_selected, values, chunk.estimates))
    )
    return np.any([(first != second).any(1) for first, second in zip(original, changed, strict=True)], axis=0)


def _find_unidentified_coefficients(
    rows: FittedRows, output: RowOutput, chunk: RowChunk, predictions: np.ndarray
) -> np.ndarray:
    """Return a mask, with shape (elements,), of the unidentified coefficients in groups whose rows depend on any."""
    model, arrays = rows.fit.model, rows.fit.arrays
    is_coefficient = np.zeros(model.layout.element_count, bool)
    for name, regression in model.regressions.items():
        for member in regression.list_members(name):
            is_coefficient[model.layout.element_slices[member]] = True
    is_unidentified = arrays.is_unidentified[chunk.fitted_ids] & is_coefficient & arrays.has_errors
    is_dependent = find_dependent_rows(rows, output, chunk, is_unidentified) & ~np.isnan(predictions)
    return is_unidentified[chunk.repeat_for_rows(np.arange(len(chunk.groups)))[is_dependent.any(1)]].any(0)


def _trace_matching_draws(rows: FittedRows, output: RowOutput) -> RowOutput:
    """Return the draws of the response that `output` predicts."""
    if rows.get_labels(output):
        raise ModelError(
            f'The response {output.name!r} is categorical, so it has no prediction interval. Use interval="confidence" '
            "for its probabilities."
        )
    draw_output = rows.trace_draws("A prediction interval needs")
    if draw_output.entry_shape != output.entry_shape:
        raise ModelError(
            f"A row's prediction has shape {output.entry_shape}, but its simulated {draw_output.name!r} has shape "
            f"{draw_output.entry_shape}. A prediction interval needs `predict` to return the expected response."
        )
    return draw_output
