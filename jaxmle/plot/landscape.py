"""The profile log-likelihood over one or two parameters, with local maxima and optimizer paths."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxmle.errors import ModelError, require_count
from jaxmle.inference import landscape
from jaxmle.inference.profiler import Profiler
from jaxmle.plot.axes import BLUE, ORANGE, RED, Axes, compute_axis_limits, import_pyplot, label_axes, prepare_axes
from jaxmle.plot.labels import get_objective_label
from jaxmle.plot.selection import find_free_element, find_name_index, select_single_group
from jaxmle.problem.user_parameters import make_start_matrix
from jaxmle.results import Fit
from jaxmle.results.fit import require_fit
from jaxmle.specification.arguments import list_names
from jaxmle.specification.bounds import is_boxed
from jaxmle.specification.parameter import convert_to_floats
from jaxmle.specification.variation import get_base_name

AxisRange = tuple[float, float] | None
Starts = int | Mapping[str, ArrayLike]

#: Random restarts of the other parameters at each grid point. A surface has many more points than a curve.
CURVE_RESTART_COUNT, SURFACE_RESTART_COUNT = 8, 2
#: The number of grid points that can show an interior maximum.
MIN_GRID_POINTS = 3
#: How many local maxima get a grid point of their own. Each adds a row and a column to a surface.
MAX_GRID_MAXIMA = 8

#: In log-likelihood units. An unbounded axis covers the local maxima that are within this of the best.
MAX_SHOWN_MAXIMUM_GAP = 50.0
#: The margin of an unbounded axis, in standard errors, so that it reaches well beyond the confidence interval.
MARGIN_STANDARD_ERRORS = 5
#: Its minimum, as a fraction of the range of the maxima and starts, so that none of them is at the edge.
MIN_MARGIN_FRACTION = 0.15
#: The ratio of the limits of a logarithmic axis whose default range would include zero: three decades.
LOG_AXIS_RATIO = 1e3

#: In log-likelihood units. A curve's y axis reaches at least this far below the maximum, past a 95% interval.
MIN_SHOWN_DROP = 3
#: The fraction of grid points, the lowest, that the y axis or the color scale omits, as they would compress the rest.
CLIPPED_FRACTION = 0.1
#: Contour levels, in log-likelihood units below the maximum. The contour at 3 encloses a joint 95% region.
CONTOUR_LEVELS = np.array([0, 0.5, 1, 3, 6, 10, 20, 50, 100, 300, 1e3, 1e4, 1e5, 1e6])
#: The number of levels up to and including that contour.
MIN_CONTOUR_COUNT = 4


def likelihood(
    fit: Fit,
    name: str,
    *,
    group: Any = None,
    starts: Starts = 0,
    xlim: AxisRange = None,
    log: bool = False,
    points: int = 201,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Plot one group's log-likelihood along one parameter, maximized over the others.

    Local maxima and optimizer paths are drawn at their own log-likelihoods, so with several parameters they can lie
    below the curve.

    Args:
        fit: The result of `fit`.
        name: The parameter, or one element of it.
        group: A group's key. The default is the converged group with the lowest hit rate, `n_hits / n_starts`.
        starts: The number of optimizer paths to draw, or a dict of each parameter's starts. The paths are those of the
            default optimizer.
        xlim: The range. The default is the bounds, or for an unbounded parameter the neighborhood of the maxima.
        log: Whether the parameter's axis is logarithmic.
        points: The number of grid points.
        seed: The seed of the random starts.
        ax: The axes to draw on.
    """
    log_names = [name] if log else []
    grid = _ProfileGrid(fit, [name], [xlim], log_names, group, starts, points, CURVE_RESTART_COUNT, seed)
    (element,), (axis_values,), best_objective = grid.elements, grid.axis_values, grid.maxima_objectives[0]
    ax = prepare_axes(ax)
    curve = grid.compute_profile([axis_values])
    objective_label = get_objective_label(fit)
    ax.plot(axis_values, curve, color=BLUE, label=f"profile {objective_label}" if grid.has_nuisance else None)
    visible_values = [
        *grid.maxima_objectives,
        best_objective - MIN_SHOWN_DROP,
        np.nanquantile([*curve, best_objective], CLIPPED_FRACTION),
        np.fmax.reduce(curve),
    ]
    if (paths := grid.compute_trajectories()) is not None:
        _draw_trajectories(ax, paths.elements[..., element], paths.objective)
        visible_values += [*paths.objective[-1], *np.fmax(paths.objective[0], np.fmin.reduce(curve))]
    _draw_maxima(ax, grid.maxima[:, element], grid.maxima_objectives)
    ax.set(xscale="log" if log else "linear", ylim=compute_axis_limits(visible_values))
    ax.set(xlim=_compute_grid_limits(axis_values, log))
    return label_axes(ax, name, objective_label, grid.title, legend_below=True)


def surface(
    fit: Fit,
    x: str,
    y: str,
    *,
    group: Any = None,
    starts: Starts = 0,
    xlim: AxisRange = None,
    ylim: AxisRange = None,
    log: str | Sequence[str] = (),
    points: int = 41,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Plot contours of one group's log-likelihood over the parameters `x` and `y`, maximized over the others.

    `log` names those of the two whose axes are logarithmic. The other arguments are as for `likelihood`.
    """
    log_names = list_names(log, "`log`")
    if x == y:
        raise ModelError(f"`x` and `y` must be two different parameters, but both are {x!r}.")
    if any(get_base_name(str(name)) in require_fit(fit).model.layout.structures for name in (x, y)):
        raise ModelError("`x` and `y` cannot be elements of a Simplex, Ordered or Covariance. Use `plot.likelihood`.")
    grid = _ProfileGrid(fit, [x, y], [xlim, ylim], log_names, group, starts, points, SURFACE_RESTART_COUNT, seed)
    ax = prepare_axes(ax, 4.6)
    mesh = np.meshgrid(*grid.axis_values)
    objectives = grid.compute_profile([values.ravel() for values in mesh])
    drops = np.fmax.reduce(objectives, initial=grid.maxima_objectives[0]) - objectives.reshape(mesh[0].shape)
    max_shown_drop = np.nanquantile([*drops.ravel(), 0], 1 - CLIPPED_FRACTION)
    levels = CONTOUR_LEVELS[: max(np.searchsorted(CONTOUR_LEVELS, max_shown_drop) + 1, MIN_CONTOUR_COUNT)]
    colors = import_pyplot().get_cmap("Blues")(np.linspace(0.85, 0.04, len(levels)))
    ax.set(xscale="log" if x in log_names else "linear", yscale="log" if y in log_names else "linear")
    contours = ax.contourf(*mesh, np.ma.masked_invalid(drops), levels, colors=colors, extend="max")
    label = f"{'profile ' if grid.has_nuisance else ''}{get_objective_label(fit)} below the maximum"
    ax.figure.colorbar(contours, ax=ax, ticks=levels, format="{x:,g}", label=label).ax.invert_yaxis()
    if (paths := grid.compute_trajectories()) is not None:
        _draw_trajectories(ax, *(paths.elements[..., element] for element in grid.elements))
    _draw_maxima(ax, *grid.maxima[:, grid.elements].T)
    ax.set(
        xlim=_compute_grid_limits(grid.axis_values[0], x in log_names),
        ylim=_compute_grid_limits(grid.axis_values[1], y in log_names),
    )
    return label_axes(ax, x, y, grid.title, legend_below=True)


class _ProfileGrid:
    """A grid over the plotted parameters of one group, with that group's local maxima and the starts of its paths.

    Args:
        names: The parameter element on each axis.
        ranges: The range of each axis, or None for the default.
        log_names: Those of `names` whose axes are logarithmic.
        key: The group's key, or None for the hardest group.
        point_count: The number of evenly spaced grid points along each axis.
        restart_count: The number of random starts of the other parameters at each grid point.

    Attributes:
        elements: The index of each of `names` in `Layout.element_labels`.
        axis_values: The sorted grid values of each axis.
        maxima: The local maxima, with shape (maxima, elements) and the estimate first.
        maxima_objectives: The log-likelihood of each, with any prior.
        has_nuisance: Whether the group has free parameters that are not on an axis, and so are profiled out.
    """

    def __init__(
        self,
        fit: Fit,
        names: list[str],
        ranges: list[AxisRange],
        log_names: list[str],
        key: Any,
        starts: Starts,
        point_count: int,
        restart_count: int,
        seed: int,
    ) -> None:
        layout = require_fit(fit).model.layout
        self.elements = [find_free_element(fit, name) for name in names]
        for name in log_names:
            find_name_index(name, names, "axis")
        if require_count(point_count, "points") < MIN_GRID_POINTS:
            raise ModelError(f"`points` must be at least {MIN_GRID_POINTS}, not {point_count}.")
        if not isinstance(starts, Mapping) and not (isinstance(starts, Integral) and int(starts) >= 0):
            raise ModelError(
                f"`starts` must be a non-negative integer, or a dict of each parameter's starts, not {starts!r}."
            )
        group_id, self.title = select_single_group(fit, key, names)
        self._group_id, self._layout = group_id, layout
        self._profiler = Profiler(fit, restart_count, seed, np.array([group_id]))
        self._lower, self._upper = fit.arrays.lower[group_id], fit.arrays.upper[group_id]
        self._standard_errors = fit.arrays.standard_errors[group_id]
        optima, problem = self._profiler.optima, self._profiler.problem
        in_group = optima.group_ids == group_id
        self.maxima, self.maxima_objectives = optima.elements[in_group], -optima.value[in_group]
        self.has_nuisance = int(np.sum(problem.lower[group_id] < problem.upper[group_id])) > len(names)

        # Explicit starts widen the default ranges, and random starts are drawn within the ranges.
        self._starts = (
            make_start_matrix(starts, fit.model)
            if isinstance(starts, Mapping)
            else np.zeros((0, layout.coordinate_count))
        )
        self.axis_values = [
            self._make_axis_values(element, axis_range, name in log_names, point_count)
            for name, element, axis_range in zip(names, self.elements, ranges, strict=True)
        ]
        if not isinstance(starts, Mapping) and starts:
            self._starts = self._sample_starts(starts, seed)

    def compute_profile(self, point_values: Sequence[np.ndarray]) -> np.ndarray:
        """Return the profile objective at some points. `point_values` has an array of shape (points,) for each axis."""
        return landscape.compute_profile_grid(
            self._profiler, self._group_id, dict(zip(self.elements, point_values, strict=True))
        )

    def compute_trajectories(self) -> landscape.Trajectories | None:
        """Return the optimizer path from each start, or None if there are no starts."""
        return (
            landscape.record_trajectories(self._profiler, self._group_id, self._starts) if len(self._starts) else None
        )

    def _sample_starts(self, start_count: int, seed: int) -> np.ndarray:
        """Return a Latin hypercube sample of the grid, with shape (starts, coordinates) and NaN off the axes."""
        rng, points = np.random.default_rng(seed), np.full((start_count, len(self._layout.element_labels)), np.nan)
        for element, values in zip(self.elements, self.axis_values, strict=True):
            points[:, element] = np.quantile(values, (rng.permutation(start_count) + 0.5) / start_count)
        return self._layout.compute_coordinates(points)

    def _make_axis_values(self, element: int, axis_range: AxisRange, is_log: bool, point_count: int) -> np.ndarray:
        """Return evenly spaced values of `element`, and its value at each local maximum, which may be narrow."""
        name, maxima = self._layout.element_labels[element], self.maxima[:, element]
        lower, upper = self._lower[element], self._upper[element]
        limits = np.zeros(2) if axis_range is None else convert_to_floats(axis_range, f"The range of {name!r}")
        if limits.shape != (2,) or not np.isfinite(limits).all():
            raise ModelError(f"The range of {name!r} must be two finite numbers, not {axis_range!r}.")
        low, high = self._compute_default_range(element) if axis_range is None else limits
        low, high = max(low, lower), min(high, upper)
        if is_log and axis_range is None and low <= 0 < high:
            low = min([high / LOG_AXIS_RATIO, *maxima[maxima > 0] / 2])
        if not low < high or (is_log and low <= 0):
            requirement = "non-empty and positive, for a logarithmic axis" if is_log else "non-empty"
            raise ModelError(
                f"The range of {name!r}, clipped to its bounds ({lower:g}, {upper:g}), is ({low:g}, {high:g}). "
                f"It must be {requirement}."
            )
        values = np.geomspace(low, high, point_count) if is_log else np.linspace(low, high, point_count)
        return np.union1d(values, maxima[(low < maxima) & (maxima < high)][:MAX_GRID_MAXIMA])

    def _compute_default_range(self, element: int) -> tuple[float, float]:
        """Return the bounds of `element`, or if it is unbounded a range around its best maxima and explicit starts."""
        if is_boxed(self._lower[element], self._upper[element]):
            return self._lower[element], self._upper[element]
        start_values = self._layout.compute_elements(self._starts)[:, element]
        is_near_best = self.maxima_objectives >= self.maxima_objectives[0] - MAX_SHOWN_MAXIMUM_GAP
        values = [*self.maxima[is_near_best, element], *start_values[np.isfinite(start_values)]]
        standard_error = self._standard_errors[element]
        margin = MARGIN_STANDARD_ERRORS * standard_error if standard_error > 0 else max(abs(values[0]), 1)
        margin = max(margin, MIN_MARGIN_FRACTION * np.ptp(values))
        return min(values) - margin, max(values) + margin


def _compute_grid_limits(values: np.ndarray, is_log: bool) -> tuple[float, ...]:
    return tuple(np.exp(compute_axis_limits(np.log(values)))) if is_log else compute_axis_limits(values)


def _draw_trajectories(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Draw optimizer paths and their end points. `x` and `y` have shape (steps, runs)."""
    ax.plot(x, y, ".-", color=ORANGE, linewidth=1.2, markersize=4, zorder=3)[0].set_label("optimizer path")
    ax.scatter(x[0], y[0], 32, "white", edgecolors=ORANGE, linewidths=1.5, zorder=4, label="start")
    ax.scatter(x[-1], y[-1], 32, ORANGE, zorder=4, label="end")


def _draw_maxima(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Mark the local maxima at `x` and `y`, of which the first is the estimate."""
    if len(x) > 1:
        ax.scatter(x[1:], y[1:], 55, "black", marker="^", edgecolors="white", zorder=5, label="local maximum")
    ax.scatter(x[0], y[0], 190, RED, marker="*", edgecolors="white", linewidths=0.8, zorder=6, label="estimate")
