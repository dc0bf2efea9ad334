"""Matplotlib helpers that all figures share: axes, colors, legends, ticks and plain-text labels."""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxmle.errors import ModelError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

__all__ = ["Axes"]

#: The Okabe-Ito palette, whose colors stay distinct under each kind of color blindness.
COLORS = BLUE, ORANGE, GREEN, RED, PINK, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
GRAY = "#808080"
#: The number of category labels that fit along an axis. An axis with more categories has numeric ticks.
MAX_TICK_LABELS = 30
#: The number of points above which marks overlap, and so are drawn translucent.
MAX_OPAQUE_POINTS = 100
#: The number of marks that an axis can resolve, at about one for each pixel. More would only slow the rendering.
MAX_RESOLVED_POINTS = 1500
#: Lengths in characters of a title or axis label, a name in a legend or beside an axis, and an x-axis tick label. A
#: longer text is truncated, so that it leaves room for the axes.
MAX_TITLE_LENGTH, MAX_NAME_LENGTH, MAX_TICK_LENGTH = 70, 28, 15
#: A range below this fraction of its values' magnitude is rounding error, which an axis must not magnify.
MIN_RELATIVE_RANGE = 1e-9


def import_pyplot() -> Any:
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError('Figures need matplotlib: pip install "jaxmle[plot]".') from error
    return plt


def prepare_axes(ax: Axes | None, figure_height: float = 3.8) -> Axes:
    """Style and return `ax`, or if it is None the axes of a new figure that is `figure_height` inches high."""
    plt = import_pyplot()
    if ax is None:
        ax = plt.subplots(figsize=(6, figure_height), layout="constrained")[1]
    elif not isinstance(ax, plt.Axes):
        raise ModelError(f"`ax` must be one matplotlib Axes, not a {type(ax).__name__}.")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def format_plain_text(value: object, max_length: int = MAX_TITLE_LENGTH) -> str:
    """Return `value` as text that matplotlib draws literally, truncated in the middle to `max_length` characters.

    Unescaped, `$a$` would be parsed as mathtext, and `_a` would be omitted from a legend.
    """
    text = ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)
    if len(text) > max_length:
        text = f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"
    return "\N{ZERO WIDTH SPACE}" * text.startswith("_") + text.replace("$", r"\$")


def label_axes(ax: Axes, x_label: object, y_label: object, title: object = "", legend_below: bool = False) -> Axes:
    """Set the labels and title of `ax` as plain text, add a legend if any artist has a label, and return `ax`."""
    ax.set(xlabel=format_plain_text(x_label), ylabel=format_plain_text(y_label))
    ax.set_title(format_plain_text(title), fontsize="medium")
    if not (labels := ax.get_legend_handles_labels()[1]):
        return ax
    options = _compute_lower_legend_options(ax, labels) if legend_below else {"loc": "best", "edgecolor": "none"}
    handle: Any
    for handle in ax.legend(fontsize="small", columnspacing=1.2, handlelength=1.6, **options).legend_handles:
        if hasattr(handle, "set_sizes"):  # one marker of a dense scatter plot is too small and faint for a legend
            handle.set(sizes=np.maximum(handle.get_sizes(), 30), alpha=1)
    return ax


def make_scatter_style(point_count: int, **options: Any) -> dict[str, Any]:
    """Return keywords for `Axes.scatter` with which `point_count` markers can be told apart, and `options`."""
    return {
        "s": float(np.clip(260 / max(point_count, 1) ** 0.5, 5, 36)),
        "alpha": 1 if point_count <= MAX_OPAQUE_POINTS else 0.6,
        "linewidths": 0,
        "zorder": 3,
        **options,
    }


def set_category_ticks(ax: Axes, categories: Collection[object]) -> None:
    """Fit the x axis to the positions 1, 2, ..., and label them with `categories` if those are few enough."""
    margin = max(0.5 + 0.01 * len(categories), (5 - len(categories)) / 2)
    ax.set_xlim(1 - margin, len(categories) + margin)
    if len(categories) <= MAX_TICK_LABELS:
        labels = [format_plain_text(category, MAX_TICK_LENGTH) for category in categories]
        is_vertical = len(labels) * (max(map(len, labels)) + 1) > 60
        ax.set_xticks(range(1, len(labels) + 1), labels, rotation=90 * is_vertical, fontsize="small")


def compute_axis_limits(values: ArrayLike) -> tuple[float, float]:
    """Return axis limits that contain the finite entries of `values`, with a margin."""
    numbers = np.asarray(values, float)
    finite_values = numbers[np.isfinite(numbers)]
    low, high = finite_values.min(), finite_values.max()
    margin = 0.05 * (high - low if high - low > MIN_RELATIVE_RANGE * abs(high) else abs(high) or 1)
    return low - margin, high + margin


def _compute_lower_legend_options(ax: Axes, labels: Sequence[str]) -> dict[str, Any]:
    """Return keywords for `Axes.legend` that wrap `labels` to the width of `ax`, below its tick labels."""
    characters_per_row = 16 * ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi
    row_count = math.ceil(sum(len(label) + 6 for label in labels) / max(int(characters_per_row), 1))
    vertical_tick_lengths = [len(tick.get_text()) for tick in ax.get_xticklabels() if tick.get_rotation()]
    return {
        "loc": "upper center",
        "bbox_to_anchor": (0.5, 0),
        "frameon": False,
        "ncols": math.ceil(len(labels) / row_count),
        "borderaxespad": 4.4 + 0.55 * max(vertical_tick_lengths, default=0),
    }
