"""Evaluate a bound or `n_obs`: a function of one group's columns that may need them as NumPy arrays."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmle.data import Groups
from jaxmle.errors import DataError, ModelError
from jaxmle.problem.group_programs import (
    FunctionKey,
    GroupProgram,
    build_group_program,
    flatten_result,
    iterate_lengths,
)
from jaxmle.problem.tracing import ColumnSpec, Schema
from jaxmle.specification import Model

#: The fewest groups of one length for which a function is traced. Calling it for fewer takes less time than a trace.
MIN_TRACED_GROUP_COUNT = 32
#: The relative difference that rounding can cause between a function's result and that of its program.
TRACE_TOLERANCE = 1e-9


def map_groups(
    model: Model, function: Callable[[Any], Any], groups: Groups, dims: tuple[int, ...], purpose: str
) -> np.ndarray:
    """Return `function`, which belongs to `model`, of each group's columns, broadcast to `dims` and flattened.

    It is vectorized if JAX can trace it, and otherwise called for each group. `purpose` names it in an error message.
    """

    def call_for_each(group_ids: np.ndarray) -> np.ndarray:
        group_data = map(groups.get_group_data, group_ids.tolist())
        return np.array(
            [np.broadcast_to(np.asarray(d.apply_function(function), float), dims).ravel() for d in group_data]
        )

    root_lengths, root_counts = groups.root.length_counts
    values = np.empty((len(groups), int(np.prod(dims))))
    try:
        for length, group_ids in iterate_lengths(groups):
            if root_counts[np.searchsorted(root_lengths, length)] >= MIN_TRACED_GROUP_COUNT and (
                program := _try_tracing(model, function, groups, group_ids[0], dims)
            ):
                with contextlib.suppress(DataError):  # a column is a mask in the first group only
                    values[group_ids] = program.evaluate_groups(groups, group_ids)
                    # The same code can mean something else for a tracer: `sort` does not work in place, for example.
                    test_ids = group_ids[[0, len(group_ids) // 2, -1]]
                    if np.allclose(values[test_ids], call_for_each(test_ids), TRACE_TOLERANCE, 0, equal_nan=True):
                        continue
            values[group_ids] = call_for_each(group_ids)
    except DataError:
        raise
    except Exception as error:
        raise ModelError(f"The function for {purpose} must return numbers of shape {dims}: {error!r}") from error
    return values


def _try_tracing(
    model: Model, function: Callable[[Any], Any], groups: Groups, group_id: int, dims: tuple[int, ...]
) -> GroupProgram | None:
    """Return the program of `function` for the length of one group and the columns that it reads there, if any."""
    table, group_data, row_count = groups.table, groups.get_group_data(group_id), int(groups.lengths[group_id])
    group_data.apply_function(function)
    if any(map(table.has_missing_number, group_data.mask_names)):
        return None
    schema = Schema(
        tuple(
            ColumnSpec(name, np.bool_ if name in group_data.mask_names else np.float64, table.get_entry_shape(name))
            for name in group_data.accessed_names
            if name in table
        )
    )

    def build_program() -> GroupProgram | None:
        try:
            return build_group_program(lambda d: flatten_result(function(d), dims), schema, row_count)
        except Exception:  # whatever the user's function raises for a tracer
            return None

    return model.get_trace((FunctionKey(function), dims, frozenset(schema.columns), row_count), build_program)
