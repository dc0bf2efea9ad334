"""Figures of model comparison and model recovery."""

import numpy as np
import pandas as pd

from jaxmle.comparison import Comparison, ModelRecovery
from jaxmle.comparison.criteria import EVIDENCE_FACTORS
from jaxmle.errors import DataError
from jaxmle.plot.axes import (
    BLUE,
    GRAY,
    MAX_NAME_LENGTH,
    MAX_RESOLVED_POINTS,
    MAX_TICK_LABELS,
    ORANGE,
    Axes,
    format_plain_text,
    label_axes,
    prepare_axes,
    set_category_ticks,
)
from jaxmle.plot.labels import format_group_title, format_rank_label, list_group_labels
from jaxmle.plot.selection import find_name_index, require_result_type

CRITERION_LABELS = {"aic": "AIC", "aicc": "AICc", "bic": "BIC", "log_evidence": "log evidence"}


def comparison(compared: Comparison, criterion: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot each model's summed criterion as a difference from the best, with the number of groups in which it is best.

    Args:
        compared: The result of `compare`.
        criterion: "bic", "aic", "aicc" or "log_evidence". The default is `compared.criterion`.
        ax: The axes to draw on.
    """
    scores, criterion_label, title = _select_complete_scores(compared, criterion)
    group_count, model_count = scores.shape
    gaps = (scores.sum().max() - scores.sum()).to_numpy()
    best_counts = np.bincount(scores.to_numpy().argmax(1), minlength=model_count)
    order = np.argsort(gaps, kind="stable")
    bar_labels = [
        f"{gap:,.1f}  (best in {best_count:,} of {group_count:,})" if group_count > 1 else f"{gap:,.1f}"
        for gap, best_count in zip(gaps[order], best_counts[order], strict=True)
    ]
    ax = prepare_axes(ax, 1.4 + 0.45 * model_count)
    ax.bar_label(ax.barh(range(model_count), gaps[order], 0.6, color=BLUE), bar_labels, padding=4, fontsize="small")
    ax.set_yticks(range(model_count), [format_plain_text(name, MAX_NAME_LENGTH) for name in scores.columns[order]])
    ax.set(xlim=(0, (1.7 if group_count > 1 else 1.2) * max(gaps.max(), 1)), ylim=(model_count - 0.5, -0.5))
    ax.locator_params(axis="x", nbins=5)
    quantity = f"summed {criterion_label}" if group_count > 1 else criterion_label
    return label_axes(ax, f"{quantity}, difference from the best model", "model", title)


def differences(
    compared: Comparison, first: str, second: str, criterion: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot each group's difference in criterion between two models, which shows whether a few groups decide the sum.

    `first` and `second` name the models. The other arguments are as for `comparison`.
    """
    scores, criterion_label, title = _select_complete_scores(compared, criterion)
    first_scores, second_scores = (
        scores.iloc[:, find_name_index(name, list(scores.columns), "model")] for name in (first, second)
    )
    score_differences = (first_scores - second_scores).sort_values(kind="stable")
    ranks = np.arange(1, len(scores) + 1)
    ax = prepare_axes(ax)
    for sign, name, color in ((1, first, BLUE), (-1, second, ORANGE)):
        is_better = sign * score_differences.to_numpy() > 0
        bar_values = score_differences.where(is_better, 0)
        label = f"{format_plain_text(name, MAX_NAME_LENGTH)} is better ({is_better.sum():,})"
        if len(ranks) <= MAX_TICK_LABELS:
            ax.bar(ranks, bar_values, color=color, label=label)
        else:
            indices = np.linspace(0, len(ranks) - 1, min(len(ranks), MAX_RESOLVED_POINTS)).round().astype(int)
            ax.stairs(bar_values.iloc[indices], np.append(0, ranks[indices]) + 0.5, fill=True, color=color, label=label)
    ax.use_sticky_edges = False
    ax.axhline(0, color=GRAY, linewidth=0.8)
    set_category_ticks(ax, list_group_labels(score_differences.index))
    x_label = format_rank_label(scores.index, "difference")
    return label_axes(ax, x_label, f"{criterion_label} in favor of {first}", title, legend_below=True)


def confusion(found: ModelRecovery, *, inverse: bool = False, ax: Axes | None = None) -> Axes:
    """Plot the confusion matrix: the probability that each model is chosen, given the simulated one.

    Args:
        found: The result of `recover` for several models.
        inverse: Whether to plot the inversion matrix: the probability of each simulated model, given the chosen one.
        ax: The axes to draw on.
    """
    require_result_type(found, ModelRecovery, "the result of `recover` for a comparison or a dict of models")
    matrix = (found.inversion if inverse else found.confusion).to_numpy()
    names = [format_plain_text(name, 20) for name in found.confusion.index]
    ax = prepare_axes(ax, max(3.8, 1.5 + 0.35 * len(names)))
    ax.imshow(matrix, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    font_size = "medium" if len(names) <= 8 else "x-small"
    for (row, column), probability in np.ndenumerate(matrix):
        if not np.isnan(probability):
            color = "white" if probability > 0.6 else "black"
            ax.text(column, row, f"{probability:.2f}", ha="center", va="center", color=color, fontsize=font_size)
    tick_style = {"rotation": 35, "ha": "right"} if len(names) * max(map(len, names)) > 40 else {}
    ax.set_xticks(range(len(names)), names, **tick_style)  # type: ignore[arg-type]
    ax.set_yticks(range(len(names)), names)
    ax.spines[:].set_visible(False)
    title = "P(simulated | chosen)" if inverse else "P(chosen | simulated)"
    return label_axes(ax, f"model chosen by {CRITERION_LABELS[found.criterion]}", "simulated model", title)


def _select_complete_scores(compared: Comparison, criterion: str | None) -> tuple[pd.DataFrame, str, str]:
    """Select the groups that have a value of `criterion` for every model.

    Returns:
        Their scores, by groups and models, in the criterion's units and signed so that higher is better; the
        criterion's label; and a title for those groups.
    """
    require_result_type(compared, Comparison, "the result of `compare`")
    criterion = criterion or compared.criterion
    evidence = compared.evidence(criterion)
    if not (is_complete := evidence.notna().all(axis=1).to_numpy()).any():
        raise DataError(f"No group has a value of {criterion!r} for every model. Use another `criterion`.")
    title = format_group_title(evidence.index, np.flatnonzero(is_complete))
    return evidence[is_complete] / abs(EVIDENCE_FACTORS[criterion]), CRITERION_LABELS[criterion], title
