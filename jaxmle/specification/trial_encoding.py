"""Encode a task's columns as the derived columns that a `Trial` reads, and decode simulated columns to labels."""

from collections.abc import Hashable, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmle.data import Groups
from jaxmle.data.integers import MIN_LONG_INTEGER
from jaxmle.data.labels import MISSING_CODE, encode_labels, fill_missing_codes, find_levels
from jaxmle.errors import DataError
from jaxmle.specification.derived_columns import Role, make_derived_name
from jaxmle.specification.task import Task

UNKNOWN_LABEL_MESSAGE = "Correct it, add it to the task's labels, or list it in `missing` if it marks a missed trial."
UNKNOWN_OPTION_MESSAGE = (
    "Correct it, or list it in the task's `all_offered` if it stands for every option, or `missing` for none."
)


class _ParsedColumn(NamedTuple):
    """A column as numbers or label indices, before unobserved entries are filled. The masks are as in `Role`."""

    values: np.ndarray
    is_observed: np.ndarray
    is_missing: np.ndarray


def encode_task_columns(
    task: Task, groups: Groups, has_responses: bool
) -> tuple[dict[Hashable, np.ndarray], np.ndarray]:
    """Return the derived columns of `task`, and a mask of the rows that have no response.

    Unless `has_responses`, only the design columns are read, and every response counts as observed.
    """
    parsed_columns = {
        name: _parse_column(task, groups, name) for name in _list_source_columns(task, groups, has_responses)
    }
    observed_responses = {
        name: parsed_columns[name].is_observed if has_responses else np.ones(groups.table.row_count, bool)
        for name in task.responses
    }
    is_completed = np.all(list(observed_responses.values()), axis=0)

    derived_columns: dict[Hashable, np.ndarray] = {
        make_derived_name(name, Role.IS_MISSING): column.is_missing
        for name, column in parsed_columns.items()
        if name in task.outcomes and column.is_missing.any()
    }
    for name, (values, is_observed, _) in parsed_columns.items():
        needs_fill_column = name in task.responses and name not in task.column_labels and not is_completed.all()
        if needs_fill_column or not is_observed.all():
            fill_values = _find_fill_values(groups, values, is_observed, is_completed)
            values = np.where(is_observed, values.T, fill_values.T).T
            if needs_fill_column:
                derived_columns[make_derived_name(name, Role.FILL_VALUE)] = fill_values
        derived_columns[make_derived_name(name, Role.ENCODED_VALUE)] = values
        if not is_observed.all():
            derived_columns[make_derived_name(name, Role.IS_OBSERVED)] = is_observed

    for name, option_columns in task.offered.items():
        if callable(option_columns):
            continue
        offered_mask = _encode_offered_mask(task, groups, name, option_columns, observed_responses[name])
        derived_columns[make_derived_name(name, Role.OFFERED_MASK)] = offered_mask
        if has_responses and (offered_mask[observed_responses[name]].sum(1) == 2).all():
            is_unchosen = np.arange(offered_mask.shape[1]) != parsed_columns[name].values[:, None]
            derived_columns[make_derived_name(name, Role.UNCHOSEN_INDEX)] = (offered_mask & is_unchosen).argmax(1)
    return derived_columns, ~np.any(list(observed_responses.values()), axis=0)


def find_reset_rows(groups: Groups, name: Hashable, is_optional: np.ndarray) -> np.ndarray:
    """Return a mask of the rows in which column `name` differs from the previous row of the same group.

    The column may be missing only where `is_optional`, a mask of rows, is true.
    """
    codes = encode_labels(groups, name, find_levels(groups.table, name), "")
    sorted_codes = fill_missing_codes(groups, name, codes, is_optional)[groups.row_order]
    is_reset = np.zeros(len(codes), bool)
    is_reset[groups.row_order[1:]] = sorted_codes[1:] != sorted_codes[:-1]
    is_reset[groups.row_order[groups.offsets]] = False
    return is_reset


def decode_task_column(task: Task, name: Hashable, values: np.ndarray) -> np.ndarray:
    """Return `values`, the simulated column `name`, with labels in place of indices. NaN stays a missing value."""
    labels = task.column_labels.get(str(name))
    if labels is None:
        return values
    if not np.isin(values[~np.isnan(values)], np.arange(len(labels))).all():
        raise DataError(f"The task must draw {name!r} as an index from 0 to {len(labels) - 1} among its labels.")
    has_long_integer = any(isinstance(label, Integral) and abs(int(label)) >= MIN_LONG_INTEGER for label in labels)
    dtype = object if has_long_integer and np.isnan(values).any() else None  # float64 would round the labels
    return pd.Series(labels, dtype=dtype).reindex(np.nan_to_num(values, nan=MISSING_CODE).astype(int)).to_numpy()


def _list_source_columns(task: Task, groups: Groups, has_responses: bool) -> list[str]:
    """Return the columns to encode. Only responses are required: another column raises if the model reads it."""
    if not has_responses:
        return [name for name in task.labels if name in groups.table and name not in task.drawn_columns]
    names = dict.fromkeys([*task.drawn_columns, *task.labels])
    return [name for name in names if name in task.responses or name in groups.table]


def _parse_column(task: Task, groups: Groups, name: str) -> _ParsedColumn:
    if labels := task.column_labels.get(name):
        codes = encode_labels(groups, name, [*labels, *task.missing], UNKNOWN_LABEL_MESSAGE)
        is_missing = codes == MISSING_CODE
        return _ParsedColumn(codes, ~is_missing & (codes < len(labels)), is_missing)
    values = groups.table.get_numbers(name, missing_markers=task.missing)
    is_missing = np.isnan(values).any(tuple(range(1, values.ndim)))
    return _ParsedColumn(values, ~is_missing, is_missing)


def _find_fill_values(
    groups: Groups, values: np.ndarray, is_observed: np.ndarray, is_completed: np.ndarray
) -> np.ndarray:
    """Return an observed entry of `values` for each row, or zeros if there is none.

    The entry is from the row's own group, and from a completed trial, where those have one.
    """
    if not is_observed.any():
        return np.zeros_like(values)
    source_rows = np.lexsort((~is_completed, ~is_observed, groups.row_group_ids))[groups.offsets]
    return values[np.where(is_observed[source_rows], source_rows, is_observed.argmax())[groups.row_group_ids]]


def _encode_offered_mask(
    task: Task, groups: Groups, name: str, option_columns: Sequence[str], is_observed: np.ndarray
) -> np.ndarray:
    """Return the mask, with shape (row_count, label_count), of the options that `option_columns` name.

    A row that names no option raises `DataError` if response `name` is observed there, and otherwise offers them all.
    """
    labels = task.column_labels[name]
    mask = np.zeros((groups.table.row_count, len(labels)), bool)
    for column_name in option_columns:
        codes = encode_labels(groups, column_name, [*labels, *task.all_offered, *task.missing], UNKNOWN_OPTION_MESSAGE)
        is_all_offered = (codes >= len(labels)) & (codes < len(labels) + len(task.all_offered))
        mask |= (codes[:, None] == np.arange(len(labels))) | is_all_offered[:, None]
    is_empty = ~mask.any(1)
    if (invalid_rows := np.flatnonzero(is_empty & is_observed)).size:
        raise DataError(
            f"Columns {list(option_columns)} offer no option for {name!r} in {groups.describe_row(invalid_rows[0])}."
        )
    return mask | is_empty[:, None]
