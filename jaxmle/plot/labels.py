"""The text by which figures name their groups and their objective. `index` holds a result's group keys."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from jaxmle.data import get_index_level
from jaxmle.results import Fit
from jaxmle.results.wording import format_group_count


def has_keys(index: pd.Index) -> bool:
    """Return whether `index` is that of a result with `by`."""
    return index.names != [None]


def format_group_title(index: pd.Index, group_ids: np.ndarray) -> str:
    """Return a title for the groups at the positions `group_ids` of `index`: "subject 3", or "5 of 6 subjects"."""
    if not has_keys(index):
        return ""
    if len(group_ids) == 1:
        return ", ".join(
            f"{name} {get_index_level(index, position)[group_ids[0]]}" for position, name in enumerate(index.names)
        )
    total = format_group_count(index.names, len(index))
    return f"{len(group_ids):,} of {total}" if len(group_ids) < len(index) else total


def list_group_labels(index: pd.Index) -> Collection[object]:
    """Return a tick label for each group in `index`."""
    return index if has_keys(index) else ["all rows"]


def format_rank_label(index: pd.Index, quantity: str) -> str:
    """Return the label of an axis along which the groups in `index` are sorted by `quantity`."""
    return f"{', '.join(map(str, index.names))}, by rank of the {quantity}" if has_keys(index) else "data"


def get_objective_label(fit: Fit) -> str:
    """Return the name of the function that `fit` maximized."""
    return "log-likelihood" if fit.arrays.logpost is None else "log posterior"
