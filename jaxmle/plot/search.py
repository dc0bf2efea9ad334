"""Multi-start diagnostics: the final values of runs, and the probability of missing the maximum."""

from typing import Any

import numpy as np

from jaxmle.errors import require_count
from jaxmle.estimation.candidates import LOGLIK_TOLERANCE
from jaxmle.inference.landscape import compute_optimality_gaps
from jaxmle.inference.profiler import Profiler
from jaxmle.plot.axes import (
    BLUE,
    GRAY,
    GREEN,
    MAX_NAME_LENGTH,
    ORANGE,
    RED,
    Axes,
    format_plain_text,
    label_axes,
    make_scatter_style,
    prepare_axes,
)
from jaxmle.plot.labels import format_group_title, get_objective_label
from jaxmle.plot.selection import find_fitted_groups, find_groups_by_key, select_single_group, subsample_evenly
from jaxmle.results import Fit
from jaxmle.results.fit import require_fit
from jaxmle.results.wording import get_group_noun

#: How many groups `misses` samples by default, so that its time does not grow with the size of the study.
MAX_SAMPLED_GROUPS = 100


def waterfall(fit: Fit, *, group: Any = None, starts: int = 100, seed: int = 0, ax: Axes | None = None) -> Axes:
    """Plot the final log-likelihood of each of one group's runs, best first.

    Each flat segment is a local maximum, a flat direction or a plateau.

    Args:
        fit: The result of `fit`.
        group: A group's key. The default is the converged group with the lowest hit rate, `n_hits / n_starts`.
        starts: The number of runs, each from a random start and with the default optimizer.
        seed: The seed of the starts. The fit's seed repeats its first starts, and another gives an independent check.
        ax: The axes to draw on.
    """
    start_count = require_count(starts, "starts")
    group_id, title = select_single_group(require_fit(fit), group)
    ax = prepare_axes(ax)
    gaps = np.sort(_compute_run_gaps(fit, np.array([group_id]), start_count, seed)[0])
    ranks, is_finite = np.arange(1, start_count + 1), np.isfinite(gaps)
    categories = [
        (gaps < -LOGLIK_TOLERANCE, "exceeded the maximum", RED, "^"),
        (np.abs(gaps) <= LOGLIK_TOLERANCE, "reached the maximum", BLUE, "o"),
        (is_finite & (gaps > LOGLIK_TOLERANCE), "ended lower", ORANGE, "s"),
    ]
    ax.axhline(0, color=GRAY, linewidth=0.8)
    for mask, description, color, marker in categories:
        if mask.any():
            label = f"{description} ({mask.sum():,})"
            ax.scatter(ranks[mask], gaps[mask], c=color, marker=marker, label=label, **make_scatter_style(start_count))
    if not is_finite.all():
        ax.plot([], [], " ", label=f"no finite value ({np.sum(~is_finite):,})")
    ax.set_yscale("symlog", linthresh=0.01, linscale=0.5)
    ax.yaxis.set_major_formatter("{x:,g}")
    ax.set_ylim(2 * gaps[is_finite].max(initial=1), 2 * gaps.min(initial=-0.002))
    ax.set_xlim(0.5 - 0.02 * start_count, 1.02 * start_count + 0.5)
    ax.locator_params(axis="x", integer=True)
    y_label = f"{get_objective_label(fit)} below the fit's maximum"
    return label_axes(ax, "run, from best to worst", y_label, title, legend_below=True)


def misses(fit: Fit, *, group: Any = None, starts: int = 200, seed: int = 0, ax: Axes | None = None) -> Axes:
    """Plot the probability that every run ends below the fit's maximum, against the number of random starts.

    The probability is hypergeometric: the fraction of the subsets of `starts` new runs that contain no hit. So it
    cannot resolve a hit rate below one in `starts`, or detect a maximum that the fit missed too. A default fit also
    uses transferred starts, and misses less often.

    Args:
        fit: The result of `fit`.
        group: A group's key, or a list of keys. The default is all groups, or 100 evenly spaced ones.
        starts: The number of runs for each group, each from a random start and with the default optimizer.
        seed: The seed of the starts.
        ax: The axes to draw on.
    """
    start_count, fitted_ids = require_count(starts, "starts"), find_fitted_groups(require_fit(fit))
    ax = prepare_axes(ax)
    if group is None:
        group_ids = subsample_evenly(fitted_ids, MAX_SAMPLED_GROUPS)
    else:
        group_ids = find_groups_by_key(fit.index, fitted_ids, group)
    miss_counts = np.sum(_compute_run_gaps(fit, group_ids, start_count, seed) > LOGLIK_TOLERANCE, axis=1, keepdims=True)
    earlier_counts = np.arange(start_count)
    probabilities = np.cumprod(np.maximum(miss_counts - earlier_counts, 0) / (start_count - earlier_counts), axis=1)

    subset_sizes, has_several_groups = earlier_counts + 1, len(group_ids) > 1
    ax.plot(subset_sizes, probabilities.mean(0), color=BLUE, zorder=3, label="mean" if has_several_groups else None)
    if has_several_groups:
        noun = format_plain_text(get_group_noun(fit.by, 1), MAX_NAME_LENGTH)
        ax.plot(subset_sizes, np.median(probabilities, axis=0), ":", color=GREEN, label=f"median {noun}")
        ax.plot(subset_sizes, probabilities.max(0), "--", color=ORANGE, label=f"hardest {noun}")
    ax.set_xscale("log")
    ax.set_yscale("symlog", linthresh=1e-3, linscale=0.5)
    ax.set_yticks([0, 0.001, 0.01, 0.1, 1], ["0", "0.1%", "1%", "10%", "100%"])
    ax.set_ylim(-2e-4, 1.4)
    ax.xaxis.set_major_formatter("{x:,g}")
    ax.grid(axis="y", color=GRAY, alpha=0.2)
    title = format_group_title(fit.index, group_ids)
    return label_axes(ax, "number of random starts", "probability of missing the maximum", title)


def _compute_run_gaps(fit: Fit, group_ids: np.ndarray, start_count: int, seed: int) -> np.ndarray:
    """Return the fit's maximum minus the final value of each run from a random start, with shape (groups, starts)."""
    return compute_optimality_gaps(Profiler(fit, 0, seed, group_ids), group_ids, start_count)
