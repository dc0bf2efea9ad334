"""Figures of one parameter: its profile likelihood, its estimates, their shrinkage and their recovery."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from jaxmle import inference
from jaxmle.comparison import Recovery
from jaxmle.errors import DataError, ModelError
from jaxmle.inference.fit_access import compute_critical_value
from jaxmle.inference.intervals import find_profile_intervals
from jaxmle.inference.profile_curves import compute_profiles
from jaxmle.inference.profiler import Profiler
from jaxmle.plot.axes import (
    BLUE,
    COLORS,
    GRAY,
    MAX_NAME_LENGTH,
    MAX_OPAQUE_POINTS,
    MAX_RESOLVED_POINTS,
    ORANGE,
    RED,
    Axes,
    compute_axis_limits,
    format_plain_text,
    label_axes,
    make_scatter_style,
    prepare_axes,
    set_category_ticks,
)
from jaxmle.plot.labels import format_group_title, format_rank_label, get_objective_label, list_group_labels
from jaxmle.plot.selection import (
    find_free_element,
    find_groups_by_key,
    find_name_index,
    get_element_estimates,
    require_result_type,
    subsample_evenly,
)
from jaxmle.results import Fit
from jaxmle.results.population import HierarchicalFit
from jaxmle.status import Status

#: Random restarts of the other parameters at each point of a profile, in case another local maximum is higher there.
PROFILE_RESTART_COUNT = 16
#: Grid points in a profile curve, enough for it to look smooth.
PROFILE_POINT_COUNT = 61
#: A curve spans the interval whose tail probability is this many times smaller than `1 - level`, so that it extends
#: well past the threshold: 99.9% for a level of 95%.
PROFILE_TAIL_RATIO = 50
#: In log-likelihood units, far outside the axes. A larger or non-finite drop is clipped, so that its line is drawn.
MAX_DRAWN_DROP = 1e3


def profile(
    fit: Fit, name: str, *, group: Any = None, level: float = 0.95, seed: int = 0, ax: Axes | None = None
) -> Axes:
    """Plot profile likelihoods of one parameter, with their confidence intervals as bars beneath.

    Args:
        fit: The result of `fit`.
        name: The parameter, or one element of it.
        group: A group's key, or a list of up to six. The default is six that converged, evenly spaced by rank.
        level: The confidence level of the intervals.
        seed: The seed of the random starts.
        ax: The axes to draw on.
    """
    critical_value = compute_critical_value(level)
    threshold = critical_value**2 / 2
    element = find_free_element(fit, name)
    group_ids = _select_profiled_groups(fit, name, group)
    profiler = Profiler(fit, PROFILE_RESTART_COUNT, seed, group_ids)
    ax = prepare_axes(ax, 3.8 if len(group_ids) == 1 else 4.4)
    intervals = find_profile_intervals(profiler, critical_value)[:, element]
    max_drop = compute_critical_value(1 - (1 - level) / PROFILE_TAIL_RATIO) ** 2 / 2
    chunks = compute_profiles(profiler, {element: None}, PROFILE_POINT_COUNT, max_drop)
    profiler.warn_about_improvements()
    curves = pd.concat(
        pd.DataFrame({"value": columns[name], "drop": drops}, point_group_ids)
        for point_group_ids, columns, drops in chunks
    )
    x_min, x_max = curves["value"].min(), curves["value"].max()

    # The curves are masked below `curve_bottom`, where each group has a row for its interval.
    curve_bottom, row_height = -2.2 * threshold, 0.13 * threshold
    for row, (group_id, color) in enumerate(zip(group_ids, COLORS, strict=False), start=1):
        curve, interval, estimate = curves.loc[[group_id]], intervals[group_id], profiler.estimates[group_id, element]
        if len(group_ids) > 1:
            label = format_plain_text(fit.index[group_id], MAX_NAME_LENGTH)
        else:
            label = f"{estimate:.4g} ({interval[0]:.4g} to {interval[1]:.4g})"
        ax.plot(curve["value"], -np.fmin(curve["drop"], MAX_DRAWN_DROP), color=color, label=label)
        _draw_interval_bar(ax, interval, estimate, (x_min, x_max), curve_bottom - row_height * row, color)
    axes_bottom = curve_bottom - row_height * (len(group_ids) + 1)
    ax.axhspan(axes_bottom, curve_bottom, color=ax.get_facecolor(), zorder=2.2)
    ax.axhline(-threshold, color=GRAY, linestyle="--", linewidth=1, label=f"{100 * level:g}% threshold")
    ax.set(xlim=compute_axis_limits(curves["value"]), ylim=(axes_bottom, 0.15 * threshold))
    ax.set_yticks([tick for tick in ax.get_yticks() if curve_bottom <= tick <= 0])
    bounds = np.unique(_get_element_bounds(fit, group_ids, element))
    if (visible_bounds := bounds[(x_min <= bounds) & (bounds <= x_max)]).size:
        ax.vlines(visible_bounds, *ax.get_ylim(), color=GRAY, linestyle=":", linewidth=1, zorder=3, label="bound")
    y_label = f"relative profile {get_objective_label(fit)}"
    return label_axes(ax, name, y_label, format_group_title(fit.index, group_ids), legend_below=True)


def estimates(fit: Fit, name: str, *, intervals: pd.DataFrame | None = None, ax: Axes | None = None) -> Axes:
    """Plot every group's estimate of one parameter in ascending order, with its interval and any nearby bounds.

    Args:
        fit: The result of `fit`.
        name: The parameter, or one element of it.
        intervals: A frame from `confint`. By default the bars are 95% Wald intervals, where there is a standard error.
        ax: The axes to draw on.
    """
    element = find_free_element(fit, name)
    group_ids = _sort_groups_by_estimate(fit, name)
    interval_label = "95% Wald interval" if intervals is None else "interval"
    intervals = inference.confint(fit, method="wald") if intervals is None else intervals
    endpoints = _get_interval_endpoints(fit, intervals, name, group_ids)
    values, bounds = get_element_estimates(fit, name)[group_ids], _get_element_bounds(fit, group_ids, element)
    is_unreliable = ~fit.arrays.is_converged[group_ids] | fit.arrays.is_unidentified[group_ids, element]
    is_at_bound = fit.arrays.is_at_bound[group_ids, element] & ~is_unreliable
    ranks = np.arange(1, len(group_ids) + 1)
    bar_indices = subsample_evenly(ranks - 1, MAX_RESOLVED_POINTS)

    ax = prepare_axes(ax)
    low, high = _compute_robust_limits(values, is_unreliable, endpoints, bounds)
    visible_bounds = bounds[((low < bounds) & (bounds < high)).any(1)]
    for bound, label in zip(visible_bounds, ["bound", None], strict=False):
        edges = np.append(0, ranks[bar_indices]) + 0.5
        ax.stairs(bound[bar_indices], edges, baseline=None, color=GRAY, linestyle="--", label=label)
    if np.isfinite(endpoints).any():
        width, alpha = (1.5, 0.6) if len(ranks) <= MAX_OPAQUE_POINTS else (0.8, 0.25)
        bar_ends = endpoints[bar_indices].clip(low, high).T
        ax.vlines(ranks[bar_indices], *bar_ends, color=BLUE, label=interval_label, linewidth=width, alpha=alpha)
    categories = [
        (~is_at_bound & ~is_unreliable, None, BLUE, "o"),
        (is_at_bound, f"on a bound ({is_at_bound.sum():,})", ORANGE, "s"),
        (is_unreliable, f"unidentified or not converged ({is_unreliable.sum():,})", RED, "X"),
    ]
    style = make_scatter_style(len(ranks), clip_on=False)
    for mask, label, color, marker in categories:
        if mask.any():
            ax.scatter(ranks[mask], values[mask].clip(low, high), c=color, marker=marker, label=label, **style)
    ax.set_ylim(low, high)
    set_category_ticks(ax, list_group_labels(fit.index[group_ids]))
    title = format_group_title(fit.index, group_ids)
    return label_axes(ax, format_rank_label(fit.index, "estimate"), name, title, legend_below=True)


def shrinkage(population: HierarchicalFit, fit: Fit, name: str, *, ax: Axes | None = None) -> Axes:
    """Plot each subject's empirical Bayes estimate against its separate estimate.

    Shrinkage moves a point from the diagonal toward the horizontal line at the population median.

    Args:
        population: The result of `fit_hierarchical`.
        fit: The result of `fit` for the same subjects. Those that did not converge are omitted.
        name: The parameter, or one element of it.
        ax: The axes to draw on.
    """
    subjects = require_result_type(population, HierarchicalFit, "the result of `fit_hierarchical` first").subjects
    find_name_index(name, list(population.population.index))
    find_free_element(fit, name)
    if fit.by != population.by:
        raise DataError(f"`population` and `fit` must have the same `by`, but have {population.by} and {fit.by}.")
    converged_values = pd.Series(get_element_estimates(fit, name), fit.index).where(fit.arrays.is_converged)
    separate_values, shrunk_values = converged_values.reindex(subjects.index).to_numpy(), subjects[name].to_numpy()
    if not (has_both := ~np.isnan(separate_values) & ~np.isnan(shrunk_values)).any():
        raise DataError(f"No subject has an estimate of {name!r} in both fits.")
    ax = prepare_axes(ax)
    _draw_scatter_with_diagonal(ax, separate_values[has_both], shrunk_values[has_both], "no shrinkage")
    ax.axhline(population.population["estimate"][name], color=ORANGE, label="population median")
    title = format_group_title(subjects.index, np.flatnonzero(has_both))
    return label_axes(ax, f"{name}, fitted separately", f"{name}, fitted hierarchically", title)


def recovery(found: Recovery, name: str, *, ax: Axes | None = None) -> Axes:
    """Plot the fitted against the true values of one parameter.

    Args:
        found: The result of `recover` for one model. For one of several, pass `.parameters[model]`.
        name: The parameter, or one element of it.
        ax: The axes to draw on.
    """
    summary = require_result_type(found, Recovery, "one model's recovery, such as `recovered.parameters[name]`").summary
    statistics = summary.iloc[find_name_index(name, list(summary.index))]
    table = found.table[found.table["param"] == name].dropna(subset="estimate")
    is_converged = (table["status"] == Status.CONVERGED.label).to_numpy()
    true_values, fitted_values = table["true"].to_numpy(), table["estimate"].to_numpy()
    ax = prepare_axes(ax)
    _draw_scatter_with_diagonal(
        ax, true_values[is_converged], fitted_values[is_converged], "perfect recovery", true_values
    )
    if not is_converged.all():
        style = make_scatter_style(len(table), c=RED, marker="X", clip_on=False)
        label = f"not converged ({np.sum(~is_converged):,})"
        ax.scatter(true_values[~is_converged], fitted_values[~is_converged].clip(*ax.get_ylim()), label=label, **style)
    templates = {"correlation": "r = {:.2f}", "coverage": "coverage {:.0%}", "n": "n = {:,.0f}"}
    title = ", ".join(
        template.format(statistics[column]) for column, template in templates.items() if pd.notna(statistics[column])
    )
    return label_axes(ax, f"true {name}", f"fitted {name}", title)


def _sort_groups_by_estimate(fit: Fit, name: str) -> np.ndarray:
    """Return the ids of the groups that have an estimate of the element `name`, in ascending order of it."""
    values = get_element_estimates(fit, name)
    if np.isnan(values).all():
        raise DataError(f"No group has an estimate of {name!r}.")
    return np.argsort(values, kind="stable")[: np.sum(~np.isnan(values))]


def _select_profiled_groups(fit: Fit, name: str, keys: Any) -> np.ndarray:
    """Return the ids of the groups with `keys`, or if that is None of a few that span the estimates of `name`."""
    sorted_ids = _sort_groups_by_estimate(fit, name)
    if keys is None:
        converged_ids = sorted_ids[fit.arrays.is_converged[sorted_ids]]  # a divergent profile would compress the rest
        return subsample_evenly(converged_ids if converged_ids.size else sorted_ids, len(COLORS))
    group_ids = find_groups_by_key(fit.index, sorted_ids, keys)
    if len(group_ids) > len(COLORS):
        raise ModelError(
            f"`group` can have at most {len(COLORS)} keys, but has {len(group_ids):,}. For more, use `plot.estimates`."
        )
    return group_ids


def _get_element_bounds(fit: Fit, group_ids: np.ndarray, element: int) -> np.ndarray:
    """Return the lower and upper bounds of `element`, with shape (2, groups)."""
    return np.array([fit.arrays.lower[group_ids, element], fit.arrays.upper[group_ids, element]])


def _get_interval_endpoints(fit: Fit, intervals: Any, name: str, group_ids: np.ndarray) -> np.ndarray:
    """Return the endpoints for `name` in the `confint` frame `intervals`, with shape (groups, 2) and NaN if absent."""
    if not isinstance(intervals, pd.DataFrame) or not {*fit.by, "param", "lower", "upper"} <= set(intervals):
        raise DataError("`intervals` must be the frame that `confint` returns for this fit.")
    rows = intervals[intervals["param"] == name]
    row_group_ids = fit.index.get_indexer(rows.set_index(list(fit.by)).index) if fit.by else np.zeros(len(rows), int)
    return rows[["lower", "upper"]].set_axis(row_group_ids).drop(-1, errors="ignore").reindex(group_ids).to_numpy()


def _compute_robust_limits(
    values: np.ndarray, is_unreliable: np.ndarray, endpoints: np.ndarray, bounds: np.ndarray
) -> tuple[float, float]:
    """Return axis limits that contain the reliable `values`, and the other values, endpoints and bounds near them.

    One divergent estimate, or one unbounded interval, must not compress the rest.

    Args:
        values: The estimates, with shape (groups,).
        is_unreliable: A mask of the estimates that may be far out of range.
        endpoints: The intervals, with shape (groups, 2).
        bounds: The parameter's bounds, with shape (2, groups).
    """
    reliable_values = values if is_unreliable.all() else values[~is_unreliable]
    widths = np.ptp(endpoints[np.isfinite(endpoints).all(1)], axis=1)
    margin = max(np.ptp(reliable_values) / 2, np.median(widths) if widths.size else 0)
    candidates = np.concatenate([values, endpoints.ravel(), bounds.ravel()])
    is_near = (reliable_values.min() - margin <= candidates) & (candidates <= reliable_values.max() + margin)
    return compute_axis_limits(candidates[is_near])


def _draw_interval_bar(
    ax: Axes, interval: np.ndarray, estimate: float, x_range: tuple[float, float], y: float, color: str
) -> None:
    """Draw `interval` as a horizontal bar, clipped to `x_range`, with an arrowhead at an infinite endpoint."""
    bar_ends = np.clip(interval, *x_range)
    ax.plot(bar_ends, [y, y], color=color, linewidth=2.5, solid_capstyle="butt", zorder=4)
    ax.plot(estimate, y, "o", color=color, markersize=5, zorder=4)
    for endpoint, x, marker in zip(interval, bar_ends, "<>", strict=True):
        if np.isinf(endpoint):
            ax.plot(x, y, marker, color=color, zorder=4)


def _draw_scatter_with_diagonal(
    ax: Axes, x: np.ndarray, y: np.ndarray, diagonal_label: str, extra_values: Iterable[float] = ()
) -> None:
    """Draw `y` against `x` and the line y = x, within equal limits that also contain `extra_values`."""
    limits = compute_axis_limits([*x, *y, *extra_values])
    ax.plot(limits, limits, "--", color=GRAY, linewidth=1, label=diagonal_label)
    ax.scatter(x, y, c=BLUE, **make_scatter_style(len(x)))
    ax.set(xlim=limits, ylim=limits)
