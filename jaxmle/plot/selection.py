"""Validate and look up the result, groups and parameter that a figure shows.

`index` is a result's index of group keys, and a group id is a position in it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.errors import DataError, ModelError, format_list, suggest_alternatives
from jaxmle.plot.labels import format_group_title, has_keys
from jaxmle.results import Fit
from jaxmle.results.fit import require_fit
from jaxmle.status import STATUS_LABELS

#: How many of a fit's keys an error message shows, as examples of their form.
EXAMPLE_KEY_COUNT = 3


def require_result_type[Result](result: Any, expected_type: type[Result], description: str) -> Result:
    """Return `result`, or raise `ModelError` with the `description` of `expected_type` if it has another type."""
    if not isinstance(result, expected_type):
        raise ModelError(f"This figure takes {description}, not a {type(result).__name__}.")
    return result


def find_name_index(name: Any, valid_names: Sequence[Any], noun: str = "free parameter") -> int:
    """Return the index of `name` in `valid_names`, or raise a `ModelError` that calls it a `noun`."""
    if not pd.api.types.is_hashable(name) or name not in valid_names:
        raise ModelError(f"There is no {noun} {name!r} to draw. {suggest_alternatives(name, valid_names)}")
    return valid_names.index(name)


def find_free_element(fit: Fit, name: Any) -> int:
    """Return the index of `name` among the elements of `fit`, or raise `ModelError` if it is unknown or fixed."""
    layout = require_fit(fit).model.layout
    find_name_index(name, layout.free_labels)
    return layout.element_labels.index(name)


def get_element_estimates(fit: Fit, name: str) -> np.ndarray:
    """Return each group's estimate of the element `name`. It is NaN if the group failed or lacks that level."""
    return fit.model.layout.make_columns(fit.arrays.params)[name]


def find_fitted_groups(fit: Fit) -> np.ndarray:
    """Return the ids of the groups that did not fail."""
    return np.flatnonzero(~fit.arrays.is_failed)


def find_groups_by_key(index: pd.Index, valid_ids: np.ndarray, keys: Any) -> np.ndarray:
    """Return the sorted group ids of `keys`, which is one key or a list of them.

    Raises:
        DataError: If a key is not in `index`, or its id is not in `valid_ids`.
    """
    if not has_keys(index):
        raise DataError("The fit has no groups, as it was made without `by`. Omit `group`.")
    keys = keys if isinstance(keys, list) and keys else [keys]
    id_by_key = {key: group_id for group_id, key in enumerate(index)}
    for key in keys:
        if not pd.api.types.is_hashable(key) or key not in id_by_key:
            examples = format_list(list(map(repr, index[:EXAMPLE_KEY_COUNT])))
            raise DataError(f"The fit has no group {key!r}. Its keys are {examples}, ...")
        if id_by_key[key] not in valid_ids:
            raise DataError(f"Group {key!r} has no estimate to draw. If its fit failed, `failures` has the reason.")
    return np.unique([id_by_key[key] for key in keys])


def select_single_group(fit: Fit, key: Any, names: Sequence[str] = ()) -> tuple[int, str]:
    """Return the id and title of the group with `key`, which must have an estimate of each element in `names`.

    If `key` is None, select the hardest such group: the one with the lowest hit rate, converged if any is.
    """
    if isinstance(key, list):
        raise DataError(f"This figure shows one group, so `group` must be one key or tuple, not the list {key}.")
    arrays, candidate_ids = fit.arrays, find_fitted_groups(fit)
    if key is not None:
        candidate_ids = find_groups_by_key(fit.index, candidate_ids, key)
    for name in names:
        candidate_ids = candidate_ids[~np.isnan(get_element_estimates(fit, name)[candidate_ids])]
    if not candidate_ids.size:
        prefix = "No group has" if key is None else f"Group {key!r} does not have"
        raise DataError(f"{prefix} rows at the level of {' and '.join(map(repr, names))}.")
    hit_rates = arrays.n_hits[candidate_ids] / arrays.n_starts[candidate_ids]
    group_id = int(candidate_ids[np.lexsort((hit_rates, ~arrays.is_converged[candidate_ids]))[0]])

    title = format_group_title(fit.index, np.array([group_id]))
    if len(candidate_ids) > 1:
        title += f" (hardest of {len(candidate_ids):,})"
    status_text = "" if arrays.is_converged[group_id] else f"status {STATUS_LABELS[arrays.status[group_id]]}"
    return group_id, "; ".join(filter(None, [title, status_text]))


def subsample_evenly(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` entries of `values`, at evenly spaced indices."""
    if len(values) <= max_count:
        return values
    return values[((np.arange(max_count) + 0.5) * len(values) / max_count).astype(int)]
