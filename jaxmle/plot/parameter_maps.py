"""Parameter maps: the results of a batch of arrays, drawn at their groups' positions."""

import math
from collections.abc import Hashable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from jaxmle.errors import DataError, ModelError
from jaxmle.plot.axes import (
    BLUE,
    GRAY,
    GREEN,
    MAX_NAME_LENGTH,
    MAX_OPAQUE_POINTS,
    MAX_RESOLVED_POINTS,
    MIN_RELATIVE_RANGE,
    PINK,
    RED,
    Axes,
    compute_axis_limits,
    format_plain_text,
    import_pyplot,
    label_axes,
    prepare_axes,
)
from jaxmle.plot.selection import find_name_index
from jaxmle.results import Fit
from jaxmle.results.fit import require_fit
from jaxmle.specification.arguments import list_names
from jaxmle.specification.parameter import convert_to_floats
from jaxmle.status import STATUS_LABELS, Status

#: The default limits exclude this fraction of the values at each end, so that outliers do not compress the rest.
CLIPPED_FRACTION = 0.01
#: The most panels in a figure, and in one of its rows. More would be too small to read.
MAX_PANELS, MAX_PANELS_PER_ROW = 24, 4
#: The width and the height of a panel, in inches, with its color bar and its legend.
IMAGE_PANEL_SIZE, LINE_PANEL_SIZE = (3.8, 3.5), (4.6, 3.2)
#: Pixels are square unless one side of the image is this many times longer, which would leave only a strip.
MAX_ASPECT_RATIO = 4
#: The color of each status code. The common one is pale, so that the others stand out.
STATUS_COLORS = ("#E0E0E0", BLUE, GREEN, PINK, RED)


class Section(NamedTuple):
    """The part of a batch that is drawn, which has one or two axes."""

    group_ids: np.ndarray  # with the shape of the section
    positions: dict[Hashable, range]  # by the name of each remaining axis
    title: str  # the positions on the other axes


def maps(
    fit: Fit,
    names: str | Sequence[str] | None = None,
    *,
    section: Any = (),
    limits: tuple[float, float] | None = None,
    ax: Any = None,
) -> Any:
    """Plot a map of each parameter of a fit with `batch_ndim`: an image for two batch axes, or a line for one.

    Failed groups are red, and other groups that have no value, such as the standard error on a bound, are gray.

    Args:
        fit: The result of `fit` with `batch_ndim`.
        names: Numeric columns of `fit.table`, such as "tau", "tau_se" or "loglik", or "status". The default is every
            free parameter.
        section: Integers and slices that select from the batch axes, such as `np.s_[3, :100]`. They must leave one or
            two axes.
        limits: The range of the colors, or of a line's y axis. The default is from the 1st to the 99th percentile of
            the groups that converged.
        ax: The axes to draw on, one for each name.

    Returns:
        The axes if `names` is one string, and otherwise a flat array of axes.
    """
    selection = _select_section(require_fit(fit), section)
    labels = fit.model.layout.free_labels if names is None else list_names(names, "`names`")
    if not 0 < len(labels) <= MAX_PANELS:
        raise ModelError(f"`names` must select 1 to {MAX_PANELS} maps, not {len(labels):,}.")
    if limits is not None:
        ends = convert_to_floats(limits, "`limits`")
        if not (ends.shape == (2,) and np.isfinite(ends).all() and ends[0] < ends[1]):
            raise ModelError(f"`limits` must be (low, high) with finite low < high, not {limits!r}.")
    columns = [_read_column(fit, label)[selection.group_ids] for label in labels]
    status, is_image = fit.arrays.status[selection.group_ids], selection.group_ids.ndim == 2
    panels = _prepare_panels(ax, len(labels), IMAGE_PANEL_SIZE if is_image else LINE_PANEL_SIZE)
    for panel, label, values in zip(panels, labels, columns, strict=True):
        *row_names, column_name = selection.positions
        if label == "status":
            _draw_statuses(panel, selection, status)
        else:
            value_limits = _compute_value_limits(values, status) if limits is None else limits
            (_draw_image if is_image else _draw_line)(panel, selection, values, value_limits)
            _mark_missing_values(panel, selection, values, status)
        title = ", ".join(filter(None, [format_plain_text(label, MAX_NAME_LENGTH) * is_image, selection.title]))
        label_axes(panel, column_name, row_names[0] if is_image else label, legend_below=True)
        panel.set_title(title, fontsize="medium")
        panel.locator_params(axis="both" if is_image else "x", integer=True, min_n_ticks=1)
    return panels[0] if isinstance(names, str) else panels


def _select_section(fit: Fit, section: Any) -> Section:
    """Return the groups that the argument `section` of `maps` selects."""
    if not fit.group_keys.is_positional:
        raise DataError("A map needs a fit with `batch_ndim`. For the groups of a table, use `plot.estimates`.")
    shape, entries = fit.batch_shape, section if isinstance(section, tuple) else (section,)
    message = f"`section` must be integers and slices that select one or two axes of the batch shape {shape}"
    if len(entries) > len(shape) or not all(isinstance(entry, Integral | slice) for entry in entries):
        raise ModelError(f"{message}, not {section!r}.")
    entries += (slice(None),) * (len(shape) - len(entries))
    try:
        selected = {name: range(length)[entry] for name, length, entry in zip(fit.by, shape, entries, strict=True)}
    except (IndexError, TypeError, ValueError) as error:
        raise ModelError(f"{message}, not {section!r}: {error}.") from None
    positions = {name: entry for name, entry in selected.items() if isinstance(entry, range)}
    if len(positions) not in (1, 2) or not all(positions.values()):
        raise ModelError(f"{message}, but {section!r} leaves the shape {tuple(map(len, positions.values()))}.")
    title = ", ".join(f"{name} {entry}" for name, entry in selected.items() if name not in positions)
    return Section(np.arange(fit.group_keys.group_count).reshape(shape)[entries], positions, title)


def _read_column(fit: Fit, name: Any) -> np.ndarray:
    """Return the column `name` of `fit.table` as numbers. The table is built only for a less common column."""
    arrays, layout = fit.arrays, fit.model.layout
    columns = layout.make_columns(arrays.params) | {"loglik": arrays.loglik, "status": arrays.status}
    columns |= {f"{label}_se": se for label, se in zip(layout.element_labels, arrays.standard_errors.T, strict=True)}
    if name in columns:
        return columns[name]
    numeric_names = [label for label, dtype in fit.table.dtypes.items() if dtype.kind in "biuf"]
    find_name_index(name, [*numeric_names, "status"], "numeric column")
    return fit.table[name].to_numpy(float, na_value=np.nan)


def _prepare_panels(ax: Any, count: int, panel_size: tuple[float, float]) -> np.ndarray:
    """Return `count` axes as a flat array: those in `ax`, or if that is None those of a new figure."""
    if ax is None:
        row_count = math.ceil(count / MAX_PANELS_PER_ROW)
        column_count = math.ceil(count / row_count)
        figure = import_pyplot().figure(figsize=np.multiply(panel_size, (column_count, row_count)), layout="compressed")
        ax = [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]
    if np.size(ax) != count:
        raise ModelError(f"`ax` must have one matplotlib Axes for each of the {count} maps, but has {np.size(ax)}.")
    return np.array([prepare_axes(panel) for panel in np.ravel(ax)], object)


def _compute_value_limits(values: np.ndarray, status: np.ndarray) -> tuple[float, float]:
    """Return a range that holds nearly all finite `values` of the groups that converged, or of all if none did."""
    is_finite = np.isfinite(values) & (status != Status.FAILED)
    is_reliable = is_finite & (status == Status.CONVERGED)
    if not (samples := values[is_reliable if is_reliable.any() else is_finite]).size:
        return 0, 1
    clipped_count = int(CLIPPED_FRACTION * len(samples))
    ranks = [clipped_count, -1 - clipped_count]
    low, high = np.partition(samples, ranks)[ranks]
    return (low, high) if high - low > MIN_RELATIVE_RANGE * abs(high) else compute_axis_limits(samples)


def _show_image(ax: Axes, section: Section, values: np.ndarray, **options: Any) -> Any:
    """Call `Axes.imshow` with each pixel centered on its position in the batch."""
    (top, bottom), (left, right) = (
        (axis[0] - axis.step / 2, axis[-1] + axis.step / 2) for axis in section.positions.values()
    )
    is_strip = not 1 / MAX_ASPECT_RATIO <= abs((right - left) / (bottom - top)) <= MAX_ASPECT_RATIO
    extent = left, right, bottom, top
    return ax.imshow(values, extent=extent, origin="upper", aspect="auto" if is_strip else "equal", **options)


def _draw_image(ax: Axes, section: Section, values: np.ndarray, limits: tuple[float, float]) -> None:
    image = _show_image(ax, section, values, vmin=limits[0], vmax=limits[1], cmap="viridis")
    extension = [["neither", "max"], ["min", "both"]][int((values < limits[0]).any())][int((values > limits[1]).any())]
    ax.figure.colorbar(image, ax=ax, extend=extension)


def _draw_line(ax: Axes, section: Section, values: np.ndarray, limits: tuple[float, float]) -> None:
    (positions,) = section.positions.values()
    style: dict[str, Any] = {"marker": "o" if len(values) <= MAX_OPAQUE_POINTS else "", "markersize": 3, "linewidth": 1}
    if len(values) > MAX_RESOLVED_POINTS:  # a line through them would be a solid block
        style = {"marker": ",", "linestyle": "", "alpha": 0.5, "rasterized": True}
    ax.plot(np.array(positions), values, color=BLUE, **style)
    ax.set_ylim(compute_axis_limits(limits))


def _mark_missing_values(ax: Axes, section: Section, values: np.ndarray, status: np.ndarray) -> None:
    is_failed = status == Status.FAILED
    _mark_groups(ax, section, ~np.isfinite(values) & ~is_failed, "no value", GRAY)
    _mark_groups(ax, section, is_failed, Status.FAILED.label, RED)


def _draw_statuses(ax: Axes, section: Section, status: np.ndarray) -> None:
    for code, (label, color) in enumerate(zip(STATUS_LABELS, STATUS_COLORS, strict=True)):
        _mark_groups(ax, section, status == code, label, color)
    if status.ndim == 1:
        ax.set_yticks([])


def _mark_groups(ax: Axes, section: Section, mask: np.ndarray, label: str, color: str) -> None:
    """Color the pixels in `mask`, or for a line draw a vertical bar at each, and count them in the legend."""
    from matplotlib.colors import ListedColormap

    if not (count := np.count_nonzero(mask)):
        return
    if mask.ndim == 2:
        _show_image(ax, section, np.ma.array(np.zeros(mask.shape, np.uint8), mask=~mask), cmap=ListedColormap([color]))
    else:
        (positions,) = section.positions.values()
        indices = np.flatnonzero(mask)
        _, first_in_bin = np.unique(indices * MAX_RESOLVED_POINTS // len(mask), return_index=True)
        x = positions.start + positions.step * indices[first_in_bin]
        ax.vlines(x, 0, 1, color=color, transform=ax.get_xaxis_transform(), zorder=1)
    ax.plot([], [], "s", color=color, label=f"{label} ({count:,})")
