"""Joint confidence regions of two parameters."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmle.errors import ModelError, require_count
from jaxmle.inference.fit_access import compute_critical_value
from jaxmle.inference.profile_curves import (
    MAX_GRID_AUTO_RESTARTS,
    MIN_GRID_SIZE,
    compute_joint_drop,
    compute_profiles,
    find_element_indices,
)
from jaxmle.inference.profiler import Profiler
from jaxmle.plot.axes import BLUE, RED, Axes, import_pyplot, label_axes, prepare_axes
from jaxmle.plot.selection import select_single_group
from jaxmle.results import Fit
from jaxmle.results.fit import require_fit

#: The grid spans the region whose drop is this multiple of the largest that is drawn, which leaves a margin.
GRID_DROP_FACTOR = 1.4


def contour(
    fit: Fit,
    x: str | Sequence[str],
    y: str | None = None,
    *,
    group: Any = None,
    level: float | Sequence[float] = (0.68, 0.95, 0.99),
    points: int = 41,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Plot one group's joint confidence regions for two parameters, from their profile likelihood.

    A region holds the pairs of values that a likelihood ratio test with two degrees of freedom would not reject.

    Args:
        fit: The result of `fit`.
        x: The parameter or element on the x axis, or as in `profile` a list of both.
        y: The one on the y axis.
        group: A group's key. The default is as for `likelihood`.
        level: The confidence level of each region.
        points: The number of grid points along each axis.
        seed: The seed of the random starts.
        ax: The axes to draw on.
    """
    names: Any = x if y is None else [x, y]
    if len(element_ids := find_element_indices(require_fit(fit), names)) != 2:
        raise ModelError(f"`contour` takes two parameters, but got only {x!r}. For one, use `plot.profile`.")
    levels = list(level) if isinstance(level, list | tuple | np.ndarray) and len(level) else [level]
    for entry in levels:
        compute_critical_value(entry)  # validates it
    if require_count(points, "points") < MIN_GRID_SIZE:
        raise ModelError(f"`points` must be at least {MIN_GRID_SIZE}, not {points}.")
    sorted_levels = np.unique(np.array(levels, float))
    thresholds = np.array(list(map(compute_joint_drop, sorted_levels)))
    group_id, title = select_single_group(fit, group, names)
    profiler = Profiler(fit, MAX_GRID_AUTO_RESTARTS, seed, np.array([group_id]))
    ax = prepare_axes(ax, 4.6)
    max_drop = GRID_DROP_FACTOR * thresholds[-1]
    ((_, columns, drops),) = compute_profiles(profiler, dict.fromkeys(element_ids), points, max_drop)
    profiler.warn_about_improvements()
    # Duplicate values are omitted, so a row can have fewer than `points`. It ends where `y` decreases.
    x_values, y_values = (columns[name] for name in names)
    column_count = int(np.argmax(np.diff(y_values, append=-np.inf) < 0)) + 1
    x_grid, y_grid, drop_grid = (values.reshape(-1, column_count) for values in (x_values, y_values, drops))

    # The root of the drop is nearly linear along a ray from the estimate, so it interpolates well.
    roots = np.sqrt(np.fmin(drop_grid, 10 * max_drop).clip(0))
    colors = import_pyplot().get_cmap("Blues")(np.linspace(0.55, 0.15, len(thresholds)))
    ax.contourf(x_grid, y_grid, roots, [-1, *np.sqrt(thresholds)], colors=colors)
    ax.contour(x_grid, y_grid, roots, np.sqrt(thresholds), colors=BLUE, linewidths=1)
    for entry, color in zip(sorted_levels, colors, strict=True):
        ax.fill([], [], facecolor=color, edgecolor=BLUE, label=f"{100 * entry:g}% region")
    x_estimate, y_estimate = profiler.estimates[group_id, element_ids]
    ax.scatter(
        x_estimate, y_estimate, 190, RED, marker="*", edgecolors="white", zorder=6, label="estimate", clip_on=False
    )
    return label_axes(ax, names[0], names[1], title, legend_below=True)
