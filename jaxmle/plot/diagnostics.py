"""Residual diagnostics."""

import contextlib
from collections.abc import Hashable
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
from scipy.special import betaincinv, ndtri

from jaxmle import inference
from jaxmle.data.array_groups import group_rows
from jaxmle.data.weights import describe_expansion_error, read_weights
from jaxmle.errors import DataError, ModelError
from jaxmle.plot.axes import (
    BLUE,
    GRAY,
    MAX_RESOLVED_POINTS,
    ORANGE,
    Axes,
    label_axes,
    make_scatter_style,
    prepare_axes,
    set_category_ticks,
)
from jaxmle.plot.behaviour import restrict_to_groups
from jaxmle.plot.labels import format_group_title
from jaxmle.plot.selection import find_fitted_groups, find_groups_by_key, subsample_evenly
from jaxmle.results import Fit
from jaxmle.results.fit import require_fit

#: The most markers in a scatter plot. Its quantile lines still use every row.
MAX_SCATTER_POINTS = 5000
#: The most bins along the x axis, and the number of rows that each needs for stable quantiles.
MAX_BIN_COUNT, MIN_BIN_SIZE = 12, 40
#: The quantiles that are drawn for each bin, and the coverage of the pointwise band of a Q-Q plot.
BIN_QUANTILES, BAND_LEVEL = np.array([0.1, 0.5, 0.9]), 0.95
#: The half-width of the horizontal jitter within a category, as a fraction of the distance between two.
CATEGORY_JITTER = 0.2


def residuals(
    fit: Fit,
    x: Hashable | None = None,
    *,
    kind: Literal["response", "quantile"] | None = None,
    qq: bool = False,
    response: Hashable | None = None,
    group: Any = None,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Plot residuals against the prediction or a column, with their quantiles in bins, or as a normal Q-Q plot.

    Args:
        fit: The result of `fit`.
        x: The column on the x axis. The default is the prediction, or the row's position if the model has none.
        kind: As in `jaxmle.residuals`. The default is "quantile" if the model can simulate, and otherwise "response".
        qq: Whether to plot the sorted residuals against normal quantiles, in place of `x`. Response residuals are
            divided by their standard deviation.
        response: As in `jaxmle.residuals`. The entries of a vector are pooled.
        group: A group's key, or a list of keys. The default is all groups.
        seed: The seed of the quantile residuals.
        ax: The axes to draw on.
    """
    if qq and x is not None:
        raise ModelError(f"A Q-Q plot has no column on its x axis, so pass either x={x!r} or qq=True.")
    group_ids = find_fitted_groups(require_fit(fit))
    group_ids = group_ids if group is None else find_groups_by_key(fit.index, group_ids, group)
    kind = kind or ("quantile" if fit.model.can_simulate else "response")
    groups, expanded_table = group_rows(fit.data, list(fit.by)), None
    if fit.model.weights is not None and not describe_expansion_error(groups, fit.model.weights):
        fit = cast(Fit, restrict_to_groups(fit, group)[0])
        groups, expanded_table = group_rows(fit.data, list(fit.by)), fit.data
    is_selected = groups.index.isin(fit.index[group_ids])[groups.row_group_ids]
    rows = np.flatnonzero(is_selected & (read_weights(groups, fit.model.weights) > 0))
    source_rows = groups.table.source_row_indices[rows]

    def select_rows(result: Any) -> np.ndarray:
        """Return a result of `predict` or `residuals` for `rows`, with shape (rows, entries)."""
        array = np.asarray(result["prediction"] if isinstance(result, dict) else result)
        return array.reshape(groups.table.row_count + len(groups.table.dropped_rows), -1)[source_rows]

    values = select_rows(inference.residuals(fit, kind, data=expanded_table, response=response, seed=seed))
    if not (is_valid := np.isfinite(values)).any():
        raise DataError("No row has a finite residual.")
    label, title = f"{kind} residual", format_group_title(fit.index, group_ids)
    if qq:
        is_scaled = kind == "response"
        ax = prepare_axes(ax)
        _draw_normal_quantiles(ax, values[is_valid] / ((values[is_valid].std() or 1) if is_scaled else 1))
        return label_axes(ax, "normal quantile", f"{'scaled ' * is_scaled}{label}", title, legend_below=True)

    positions, x_label, categories = source_rows[:, None], "row", None
    if x is None:
        with contextlib.suppress(ModelError):  # the model may only simulate
            predictions = select_rows(inference.predict(fit, expanded_table, response=response))
            if predictions.shape == values.shape:
                positions, x_label = predictions, "prediction"
    elif groups.table.get_values(x).ndim > 1:
        raise DataError(f"`x` must have one value in each row, but column {x!r} has several.")
    elif groups.table.is_numeric(x) and groups.table.get_categories(x) is None:
        positions, x_label = groups.table.get_numbers(x)[rows, None], str(x)
    else:
        labels = pd.Categorical(groups.table.get_values(x)[rows], groups.table.get_categories(x))
        codes, categories = labels.codes.astype(int), labels.categories
        positions, x_label = np.where(codes < 0, np.nan, codes + 1)[:, None], str(x)
    is_valid &= np.isfinite(positions)
    ax = prepare_axes(ax)
    _draw_scatter(ax, np.broadcast_to(positions, values.shape)[is_valid], values[is_valid], categories is not None)
    expected_values = ndtri(BIN_QUANTILES) if kind == "quantile" else [0]
    lines = [ax.axhline(value, color=GRAY, linestyle="--", linewidth=1) for value in expected_values]
    lines[0].set_label("expected")
    if categories is not None:
        set_category_ticks(ax, categories)
    return label_axes(ax, x_label, label, title, legend_below=True)


def _draw_scatter(ax: Axes, x: np.ndarray, y: np.ndarray, is_categorical: bool) -> None:
    """Draw the points, and the `BIN_QUANTILES` of `y` in each category or quantile bin of `x`."""
    shown = subsample_evenly(np.argsort(x, kind="stable"), MAX_SCATTER_POINTS)
    jitter = is_categorical * np.random.default_rng(0).uniform(-CATEGORY_JITTER, CATEGORY_JITTER, len(shown))
    ax.scatter(x[shown] + jitter, y[shown], **make_scatter_style(len(shown), color=BLUE))
    if not (bin_count := min(len(x) // MIN_BIN_SIZE, MAX_BIN_COUNT)):
        return
    has_few_values = is_categorical or len(np.unique(x)) <= bin_count
    bin_ids = x if has_few_values else np.searchsorted(np.quantile(x, np.arange(1, bin_count) / bin_count), x)
    centers = pd.Series(x).groupby(bin_ids).median()
    quantiles = pd.Series(y).groupby(bin_ids).quantile(BIN_QUANTILES).to_numpy().reshape(len(centers), -1)
    lines = ax.plot(centers, quantiles, "D" if is_categorical else "D-", color=ORANGE, markersize=4.5, zorder=4)
    lines[0].set_label(f"{', '.join(f'{quantile:.0%}' for quantile in BIN_QUANTILES)} quantiles")


def _draw_normal_quantiles(ax: Axes, values: np.ndarray) -> None:
    """Draw the order statistics of `values`, and their pointwise band for a standard normal sample."""
    count, tail = len(values), (1 - BAND_LEVEL) / 2
    ranks = np.arange(1, count + 1)
    if count > MAX_RESOLVED_POINTS:  # evenly spaced on the normal scale, so that the tails are complete
        scores = ndtri(ranks / (count + 1))
        ranks = ranks[np.unique(np.searchsorted(scores, np.linspace(scores[0], scores[-1], MAX_RESOLVED_POINTS)))]
    lower, median, upper = (ndtri(betaincinv(ranks, count + 1 - ranks, level)) for level in (tail, 0.5, 1 - tail))
    ax.fill_between(median, lower, upper, color=GRAY, alpha=0.25, linewidth=0, label=f"{BAND_LEVEL:.0%} pointwise band")
    ax.plot(median, median, color=GRAY, linestyle="--", linewidth=1)
    ax.scatter(median, np.sort(values)[ranks - 1], **make_scatter_style(len(ranks), color=BLUE))
