"""Columns that describe subjects, as one number for each subject and term."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from jaxmle.data import Groups
from jaxmle.data.labels import canonicalize_label, encode_labels, fill_missing_codes, find_levels, format_label
from jaxmle.errors import DataError, format_list


def terms_of(groups: Groups, data: object, name: Hashable) -> dict[str, np.ndarray]:
    """A column of numbers as it is, and one of labels as an indicator of each level but the first."""
    table, levels = groups.table, find_levels(groups.table, name)
    codes = fill_missing_codes(groups, name, encode_labels(groups, name, levels, ""), False)
    own = codes[groups.row_order[groups.offsets]]
    if (differs := np.flatnonzero(codes != own[groups.row_group_ids])).size:
        row = differs[0]
        raise DataError(
            f"Covariate {name!r} varies within a subject: it is {levels[codes[row]]} in "
            f"{groups.describe_row(row)}, but "
            f"{levels[own[groups.row_group_ids[row]]]} in that subject's first row. For a condition that changes "
            "within "
            "subjects, use `model.vary`."
        )
    if table.is_boolean(name):
        return {str(name): own.astype(float)}
    kind = data[name].dtype if isinstance(data, pd.DataFrame) and name in data else None
    numeric = [not isinstance(canonicalize_label(level), str) for level in levels]
    if isinstance(kind, pd.CategoricalDtype):
        order = [levels.index(level) for level in map(format_label, kind.categories) if level in levels]
    elif all(numeric):
        values = np.array(levels, float)[own]
        if not np.isfinite(values).all():
            raise DataError(
                f"Covariate {name!r} is infinite for {groups.describe_group(int(np.isfinite(values).argmin()))}."
            )
        return {str(name): values}
    elif sum(numeric) > 2:
        raise DataError(
            f"Covariate {name!r} holds numbers but also {format_list(list(map(repr, levels[sum(numeric) :])))}. "
            "Give every "
            "subject a number, or make the column categorical."
        )
    else:
        order = list(range(len(levels)))
    return {f"{name}[{levels[k]}]": (own == k).astype(float) for k in order[1:] or order}


def centred(terms: dict[str, np.ndarray], present: np.ndarray, label: str) -> np.ndarray:
    """Subjects by terms, about the mean of the subjects that have the parameter. Each term must add something."""
    if present.sum() < len(terms) + 2:
        raise DataError(
            f"The population of {label!r} has a mean, a spread and {len(terms)} effects, which {present.sum():,} "
            "subjects cannot determine."
        )
    matrix = np.column_stack([np.ones(len(present)), *terms.values()])
    for k, term in enumerate(terms, 1):
        if not np.ptp(matrix[present, k]):
            raise DataError(f"Covariate {term!r} is the same for every subject that has {label!r}.")
        matrix[:, k] -= matrix[present, k].mean()
        some = matrix[present, : k + 1]
        if np.linalg.matrix_rank(some / np.linalg.norm(some, axis=0), tol=1e-8) <= k:
            raise DataError(
                f"Covariate {term!r} of {label!r} follows from {format_list(list(map(repr, terms))[: k - 1])}, so "
                "their "
                "effects cannot be told apart. Leave one out."
            )
    return matrix[:, 1:]
