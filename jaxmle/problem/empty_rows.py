"""Decide which empty rows of a table are missing observations, and which only separate or follow the data."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.data import Groups, Table
from jaxmle.data.table import is_missing_row
from jaxmle.problem.likelihood import trace_likelihood
from jaxmle.problem.schema import infer_schema
from jaxmle.specification import Model, TrialModel


def find_missing_observations(model: Model, data: Any, groups: Groups, allows_covariates: bool) -> np.ndarray:
    """Return those of `groups.table.dropped_rows` that `model` must be given, as rows of missing values.

    Args:
        model: The model, bound to the table.
        data: The input of `groups.table`.
        groups: The groups of the table, with no empty rows.
        allows_covariates: Whether the model may also read columns in which it does not handle missing values.
    """
    table, rows = groups.table, groups.table.dropped_rows
    full_table = Table(data, dropped_rows=rows[:0])
    for name in groups.by:  # an empty row has a key only if that is in the index, or is a scalar
        rows = rows[~is_missing_row(full_table.get_values(name)[rows])]
    if not rows.size or (model.varied and not isinstance(model, TrialModel)):
        return rows[:0]

    with use_standard_settings():
        row_count = groups.max_length
        likelihood = trace_likelihood(model, infer_schema(model, table, row_count), row_count)
    read_names = {column.name for column in likelihood.columns} - table.derived_dtypes.keys()
    handled_names: set[Hashable] = read_names & likelihood.nan_aware_columns
    if isinstance(model, TrialModel) and model.on_miss is not None:  # otherwise a missed trial changes nothing
        handled_names |= {name for name in model.task.drawn_columns if name in table}
    missing_masks = {
        name: is_missing_row(table.get_values(name)) for name in table.readable_names if name in table.column_names
    }
    is_trailing = rows > table.source_row_indices[-1]

    if not handled_names:
        # Joining the parts of a lone series would give a wrong fit. With the rows kept, validation rejects it.
        is_lone_series = sum(not mask.all() for name, mask in missing_masks.items() if name not in groups.by) == 1
        is_interior = ~is_trailing & (rows > table.source_row_indices[0])
        return rows[is_interior] if is_lone_series and not model.is_causal and likelihood.reads_row_order else rows[:0]
    if read_names - handled_names and not allows_covariates:
        return rows[:0]
    if all(mask.any() for name, mask in missing_masks.items() if name not in {*handled_names, *groups.by}):
        return rows
    # Another column, such as a trial number, has a value in every other row. If it has one beside a missing
    # observation too, that is how the table records those.
    return rows[:0] if np.all([missing_masks[name] for name in handled_names], axis=0).any() else rows[~is_trailing]
