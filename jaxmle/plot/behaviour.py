"""Figures of a fitted model's behavior: predictive checks and latent states."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmle.data import Groups, Table
from jaxmle.data.array_groups import BatchGroups, group_rows
from jaxmle.data.weights import expand_weights
from jaxmle.errors import SEED_BIT_COUNT, DataError, ModelError, require_count, require_seed, suggest_alternatives
from jaxmle.inference import simulation
from jaxmle.inference.fit_access import compute_critical_value
from jaxmle.plot.axes import (
    COLORS,
    GRAY,
    MAX_NAME_LENGTH,
    Axes,
    format_plain_text,
    label_axes,
    prepare_axes,
    set_category_ticks,
)
from jaxmle.plot.labels import format_group_title
from jaxmle.plot.selection import find_groups_by_key, find_name_index
from jaxmle.results import Fit
from jaxmle.results.population import HierarchicalFit
from jaxmle.specification.arguments import list_names

#: A column's name, or a function that takes a table and returns a value for each row.
Column = Hashable | Callable[[pd.DataFrame], ArrayLike]

#: Rows that are simulated in one call, so that memory does not grow with the number of replicates.
SIMULATION_CHUNK_SIZE = 2**20
#: The number of latent states up to which interquartile bands are drawn. More bands would hide each other.
MAX_BANDED_STATES = 2
#: A marker for each of `COLORS`.
MARKERS = "osD^vP"


def predictive(
    fit: Fit | HierarchicalFit,
    response: Column,
    x: Hashable,
    *,
    split: Hashable | None = None,
    group: Any = None,
    bins: int = 20,
    draws: int = 100,
    level: float = 0.95,
    label: str | None = None,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Plot the observed mean of a response along a column, over a band of its means in simulated replicates.

    This is the plug-in version of a posterior predictive check: the replicates are simulated at the point estimates,
    so the band excludes parameter uncertainty.

    Args:
        fit: The result of `fit` or `fit_hierarchical`, for a model that can simulate.
        response: A simulated column, or a function of a table, such as `lambda d: d["choice"] == d["better"]`. It is
            called on the observed table and on each one from `simulate`. Rows for which it returns NaN are excluded.
        x: The column on the x axis. If the model simulates it, each replicate has its own values.
        split: A column with at most six distinct values, each of which gets a color.
        group: A group's key, or a list of keys. The default is all groups.
        bins: If `x` has more distinct numbers than this, the number of quantile bins in which its rows are pooled.
        draws: The number of replicates.
        level: The fraction of the replicates that the band contains.
        label: The label of the y axis.
        seed: The seed of the replicates.
        ax: The axes to draw on.
    """
    compute_critical_value(level)  # validates `level`
    bins, draws, seed = require_count(bins, "bins"), require_count(draws, "draws"), require_seed(seed)
    fit, title = restrict_to_groups(fit, group)
    x_bins, split_bins = _ColumnBins(fit.data, x, bins), _ColumnBins(fit.data, split)
    level_count = len(split_bins.values)
    if level_count > len(COLORS):
        raise DataError(f"`split` can have at most {len(COLORS)} distinct values, but {split!r} has {level_count:,}.")
    if not len(x_bins.values):
        raise DataError(f"Column {x!r} has only missing values.")

    def compute_means(table: pd.DataFrame, is_simulated: bool) -> np.ndarray:
        """Return the mean response in `table`, with shape (split levels, x bins) and NaN for an empty bin."""
        level_ids, bin_ids = split_bins.find_bin_ids(table), x_bins.find_bin_ids(table)
        values, shape = _evaluate_response(table, response, is_simulated), (level_count, len(x_bins.values))
        is_valid = (level_ids >= 0) & (bin_ids >= 0) & ~np.isnan(values)
        flat_ids = np.ravel_multi_index((level_ids[is_valid], bin_ids[is_valid]), shape)
        sums, counts = (np.bincount(flat_ids, weights, shape[0] * shape[1]) for weights in (values[is_valid], None))
        return (sums / np.where(counts > 0, counts, np.nan)).reshape(shape)

    observed_means = compute_means(fit.data, is_simulated=False)
    simulated_means = pd.DataFrame(
        [compute_means(replicate, is_simulated=True).ravel() for replicate in _simulate_replicates(fit, draws, seed)]
    )
    quantiles = simulated_means.quantile([(1 - level) / 2, 0.5, (1 + level) / 2]).to_numpy()
    quantiles = quantiles.reshape(len(quantiles), *observed_means.shape)

    ax = prepare_axes(ax, 4.2)
    positions = x_bins.values.to_numpy() if x_bins.is_numeric else np.arange(1, len(x_bins.values) + 1)
    is_continuous = x_bins.is_numeric and len(positions) > 2
    for level_id, (split_value, color, marker) in enumerate(zip(split_bins.values, COLORS, MARKERS, strict=False)):
        if is_continuous:
            level_positions = positions
            _draw_quantile_band(ax, positions, quantiles[:, level_id], color)
        else:
            slot_width = 0.6 * (np.diff(positions).min() if len(positions) > 1 else 1) / level_count
            level_positions = positions + slot_width * (level_id - (level_count - 1) / 2)
            _draw_quantile_bars(ax, level_positions, quantiles[:, level_id], 0.9 * slot_width, color)
        legend_label = "observed" if split is None else format_plain_text(f"{split} {split_value}", MAX_NAME_LENGTH)
        ax.plot(level_positions, observed_means[level_id], marker, color=color, markersize=4.5, label=legend_label)
    legend_color = COLORS[0] if split is None else GRAY
    ax.fill_between([], [], color=legend_color, alpha=0.25, linewidth=0, label=f"{100 * level:g}% of replicates")
    ax.use_sticky_edges = False
    if not x_bins.is_numeric:
        set_category_ticks(ax, list(x_bins.values))
    elif not is_continuous:
        ax.set_xticks(positions)
    if split is not None:
        title = "; ".join(filter(None, [title, "points are observed"]))
    y_label = label or f"mean {'response' if callable(response) else response}"
    return label_axes(ax, x, y_label, title, legend_below=True)


def latents(
    fit: Fit | HierarchicalFit, names: str | Sequence[str], *, group: Any = None, ax: Axes | None = None
) -> Axes:
    """Plot latent states over trials, for one group or as the median of several.

    The medians of one or two states get interquartile bands.

    Args:
        fit: The result of `fit` or `fit_hierarchical`, for a `TrialModel`.
        names: Names that were passed to `t.record`. An array's name selects all its elements, up to six lines in all.
        group: A group's key, or a list of keys. The default is all groups.
        ax: The axes to draw on.
    """
    fit, title = restrict_to_groups(fit, group, repeats_rows=False)
    states, columns = simulation.latents(fit), []
    for name in list_names(names, "`names`"):
        elements = [column for column in states if str(column).startswith(f"{name}[")]
        columns += elements or [states.columns[find_name_index(name, list(states), "recorded state")]]
    if not 0 < len(columns) <= len(COLORS):
        raise ModelError(
            f"`names` must select 1 to {len(COLORS)} states, not {len(columns)}. Name single elements, such as 'q[0]'."
        )
    groups = Groups(Table(fit.data), list(fit.by))
    trial_numbers = pd.Series(groups.row_group_ids).groupby(groups.row_group_ids).cumcount().to_numpy() + 1
    has_bands = len(groups) > 1 and len(columns) <= MAX_BANDED_STATES
    ax = prepare_axes(ax, 4.2)
    for column, color in zip(columns, COLORS, strict=False):
        quartiles = states[column].astype(float).groupby(trial_numbers).quantile(np.array([0.25, 0.5, 0.75])).unstack()
        label = format_plain_text(column, MAX_NAME_LENGTH) if len(columns) > 1 else None
        ax.plot(quartiles[0.5], color=color, linewidth=1.3, label=label)
        if has_bands:
            ax.fill_between(quartiles.index, quartiles[0.25], quartiles[0.75], color=color, alpha=0.18, linewidth=0)
    ax.locator_params(axis="x", integer=True)
    if len(groups) > 1:
        title += ": median and interquartile range" if has_bands else ": median"
    return label_axes(ax, "trial", ", ".join(names), title, legend_below=True)


class _ColumnBins:
    """Bins of a column of the observed table: one for each distinct value, or quantile bins of its numbers.

    Args:
        table: The observed table.
        name: The column, or None for one bin of all rows.
        max_count: The number of bins into which a numeric column with more distinct values is pooled.

    Attributes:
        values: The distinct value or the mean of each bin, in ascending order.
    """

    def __init__(self, table: pd.DataFrame, name: Hashable | None, max_count: int | None = None) -> None:
        if name is not None and (not pd.api.types.is_hashable(name) or name not in table):
            raise DataError(f"The table has no column {name!r}. {suggest_alternatives(name, table.columns)}")
        column = pd.Series(np.zeros(len(table))) if name is None else table[name]
        self._name, self._edges = name, None
        self.is_numeric = column.dtype.kind in "iuf"
        self.values = pd.Index(pd.factorize(column, sort=True)[1])
        if self.is_numeric and max_count is not None and len(self.values) > max_count:
            edges = np.unique(column.quantile(np.arange(1, max_count) / max_count, interpolation="lower"))
            self._edges = edges[edges < column.max()]
            self.values = pd.Index(column.groupby(self._digitize_column(column)).mean().drop(-1, errors="ignore"))
        self._observed_bin_ids = self._digitize_column(column)

    def find_bin_ids(self, table: pd.DataFrame) -> np.ndarray:
        """Return the bin of each row, or -1 if missing. A replicate that lacks the column has the observed bins."""
        return self._digitize_column(table[self._name]) if self._name in table else self._observed_bin_ids

    def _digitize_column(self, column: pd.Series) -> np.ndarray:
        if self._edges is None:
            return self.values.get_indexer(pd.Index(column))
        return np.where(column.isna(), -1, np.searchsorted(self._edges, column))


def restrict_to_groups(
    fit: Fit | HierarchicalFit, keys: Any, repeats_rows: bool = True
) -> tuple[Fit | HierarchicalFit, str]:
    """Return `fit` with a pandas frame of the rows of the groups with `keys` as its data, and a title for those groups.

    If `keys` is None, select all groups that did not fail. With `repeats_rows`, a row occurs as often as its weight.
    """
    if not isinstance(fit, Fit | HierarchicalFit):
        raise ModelError(f"Expected the result of `fit` or `fit_hierarchical`, not a {type(fit).__name__}.")
    if isinstance(fit, Fit):
        index, is_failed = fit.index, fit.arrays.is_failed
    else:
        index, is_failed = fit.subjects.index, fit.subjects.index.isin(fit.failures.index)
    fitted_ids, groups = np.flatnonzero(~is_failed), group_rows(fit.data, list(fit.by))
    group_ids = fitted_ids if keys is None else find_groups_by_key(index, fitted_ids, keys)
    if isinstance(groups, BatchGroups):  # so that the other groups are not read
        groups = groups.take(group_ids)
    groups = expand_weights(groups, fit.model.weights if repeats_rows else None)
    row_mask = groups.index.isin(index[group_ids])[groups.row_group_ids]
    columns = {name: groups.table.get_values(name)[row_mask] for name in groups.table.readable_names}
    frame = pd.DataFrame({name: values if values.ndim == 1 else list(values) for name, values in columns.items()})
    return replace(fit, data=frame), format_group_title(index, group_ids)


def _simulate_replicates(fit: Fit | HierarchicalFit, replicate_count: int, seed: int) -> Iterator[pd.DataFrame]:
    """Yield `replicate_count` simulated tables, each with the rows of `fit.data`."""
    row_count = len(fit.data)
    replicates_per_chunk = max(SIMULATION_CHUNK_SIZE // row_count, 1)
    for first_replicate in range(0, replicate_count, replicates_per_chunk):
        chunk_seed = int(np.random.default_rng([seed, first_replicate]).integers(2**SEED_BIT_COUNT))
        draw_count = min(replicates_per_chunk, replicate_count - first_replicate)
        chunk = simulation.simulate(fit, draws=draw_count, seed=chunk_seed)
        for first_row in range(0, len(chunk), row_count):
            yield chunk.iloc[first_row : first_row + row_count].reset_index(drop=True)


def _evaluate_response(table: pd.DataFrame, response: Any, is_simulated: bool) -> np.ndarray:
    """Return the values of `response`, a `Column` of `table`, as floats with NaN for a missing value."""
    try:
        values = response(table) if callable(response) else table[response]
    except KeyError as error:
        table_name = "simulated table" if is_simulated else "table"
        remedy = " Pass a function as `response` that computes it from the simulated columns." if is_simulated else ""
        raise DataError(
            f"The {table_name} has no column {error}. {suggest_alternatives(error.args[0], table.columns)}{remedy}"
        ) from None
    try:
        return pd.Series(values, table.index).to_numpy(float, na_value=np.nan)
    except TypeError, ValueError:
        raise DataError(
            "`response` must be one number for each row. For labels, pass a function such as "
            '`lambda d: d["choice"] == "A"`.'
        ) from None


def _draw_quantile_band(ax: Axes, x: np.ndarray, quantiles: np.ndarray, color: str) -> None:
    """Draw a band and a median line. `quantiles` has shape (3, len(x)): the lower edge, median and upper edge."""
    has_value = ~np.isnan(quantiles[1])
    low, median, high = quantiles[:, has_value]
    ax.fill_between(x[has_value], low, high, color=color, alpha=0.25, linewidth=0)
    ax.plot(x[has_value], median, color=color, linewidth=1)


def _draw_quantile_bars(ax: Axes, x: np.ndarray, quantiles: np.ndarray, width: float, color: str) -> None:
    """Draw a separate bar and median line at each of `x`. `quantiles` is as for `_draw_quantile_band`."""
    low, median, high = quantiles
    ax.bar(x, high - low, width, low, color=color, alpha=0.25)
    ax.hlines(median, x - width / 2, x + width / 2, color=color, linewidth=1)
