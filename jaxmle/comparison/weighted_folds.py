"""Divide weighted rows among folds. A row stands for several observations, which may fall in different folds."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from jaxmle.data import Groups
from jaxmle.data.weights import MAX_ENUMERATED_COUNT, RepeatedGroups, read_weights


def hash_positions(hashes: np.ndarray, seed: int, group_ids: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
    """Return a random sort key for each of the uint64 `positions` in its entry of `group_ids`, which have `hashes`."""
    return pd.util.hash_array(pd.util.hash_array(hashes + np.uint64(seed))[group_ids] + positions)


def split_weighted_rows(
    groups: Groups, name: Hashable, is_scored: np.ndarray, fold_count: int, is_consecutive: bool, seed: int
) -> tuple[Groups, np.ndarray, np.ndarray]:
    """Split each row into one for each fold that gets part of its weight in column `name`.

    A weight `w` counts as `ceil(w)` observations of equal weight. The other arguments are as for unweighted folds.

    Returns:
        The groups of the new rows, and each new row's source row and fold index.
    """
    weights = read_weights(groups, name)
    unit_counts, fold_counts = np.ceil(weights).astype(int), np.zeros((len(weights), fold_count), int)
    for group_id, rows in enumerate(np.split(groups.row_order, groups.offsets[1:])):
        fold_counts[rows] = _count_fold_units(
            unit_counts[rows], is_scored[rows], fold_count, is_consecutive, groups.hashes[[group_id]], seed
        )
    indices, fold_ids = np.nonzero(fold_counts[groups.row_order])
    rows = groups.row_order[indices]
    new_weights = fold_counts[rows, fold_ids] * (weights[rows] / unit_counts[rows])
    return RepeatedGroups(groups, rows, {name: new_weights}), rows, fold_ids


def _count_fold_units(
    counts: np.ndarray, is_scored: np.ndarray, fold_count: int, is_consecutive: bool, hashes: np.ndarray, seed: int
) -> np.ndarray:
    """Divide one group's `counts`, of shape (rows,), among folds. The result has shape (rows, folds)."""
    scored_counts, result = counts * is_scored, np.zeros((len(counts), fold_count), int)
    total = max(int(scored_counts.sum()), 1)
    used_count = min(fold_count, total)
    if is_consecutive:
        edges, stops = -(-np.arange(used_count + 1) * total // used_count), np.cumsum(scored_counts)[:, None]
        result[:, :used_count] = np.diff(np.clip(edges, stops - scored_counts[:, None], stops))
    elif counts.sum() <= MAX_ENUMERATED_COUNT:
        rows = np.repeat(np.arange(len(counts)), counts)
        positions = np.flatnonzero(is_scored[rows])
        order = np.argsort(hash_positions(hashes, seed, 0, positions.astype(np.uint64)), kind="stable")
        np.add.at(result, (rows[positions[order]], np.arange(len(order)) * used_count // total), 1)
    else:  # so many observations give folds of nearly equal size
        probabilities = np.full(fold_count, 1 / fold_count)
        result = np.random.default_rng([seed, hashes[0]]).multinomial(scored_counts, probabilities)
    result[:, used_count - 1] += counts - scored_counts
    return result
