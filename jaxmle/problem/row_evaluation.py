"""Evaluate a model's `RowMethod` on many data sets, each a group of the table with its own parameters."""

import math
from collections.abc import Hashable, Mapping
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxmle.backends.devices import select_devices
from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.data import Groups
from jaxmle.problem.chunks import iterate_padded_chunks
from jaxmle.problem.row_programs import RowMethod, RowProgram, trace_row_program
from jaxmle.problem.schema import infer_schema
from jaxmle.problem.tracing import Schema
from jaxmle.problem.typed_columns import TypedColumns
from jaxmle.specification import Model

#: The target number of rows in one call, which limits memory use.
ROW_CHUNK_SIZE = 2**17


class RowOutputs(NamedTuple):
    """The outputs for all data sets, concatenated.

    Attributes:
        row_indices: The index in the table of each output row.
        columns: The outputs, by name.
        input_names: The columns of the table that the outputs depend on.
        depends_on_missing: For each output, a mask of the rows that depend on a missing value. It is an empty dict if
            no input has a missing value.
    """

    row_indices: np.ndarray
    columns: dict[Hashable, np.ndarray]
    input_names: list[Hashable]
    depends_on_missing: dict[Hashable, np.ndarray]


def evaluate_rows(
    model: Model,
    method: RowMethod,
    groups: Groups,
    group_ids: np.ndarray,
    params: Mapping[str, np.ndarray],
    draw_indices: np.ndarray | None = None,
    seed: int = 0,
) -> RowOutputs:
    """Return the outputs of `method` for a data set for each entry of `group_ids`.

    Args:
        model: The model, bound to the table.
        method: The method of `model` to evaluate.
        groups: The groups of the table.
        group_ids: The group whose rows each data set has, with shape (data sets,).
        params: The value of each parameter, with a leading axis of data sets.
        draw_indices: The index of each data set among the draws for its group. By default, all are zero. With
            shape (data sets, points), `params` have those leading axes too, and each output has the axes (rows, points,
            ...). A data set's points share one copy of its columns, and of `params` if their axis has length 1.
        seed: With its group's key and its draw index, this determines a data set's random numbers.
    """
    lengths, max_length = groups.lengths[group_ids], groups.root.max_length
    offsets = np.cumsum(lengths) - lengths
    row_indices = groups.list_rows(group_ids)
    padded_lengths = _round_up_lengths(lengths, max_length) if model.is_causal else lengths
    hashes = groups.hashes[group_ids] ^ np.random.SeedSequence(seed).generate_state(1, np.uint64)
    draw_indices = np.zeros_like(group_ids) if draw_indices is None else draw_indices
    inputs = [hashes.view(np.uint32).reshape(-1, 2), draw_indices, *(params[name] for name in model.params)]
    typed_columns = TypedColumns(groups.table)

    def compute_outputs(fill_index: int) -> dict[Hashable, np.ndarray]:
        outputs: dict[Hashable, np.ndarray] = {}
        for row_count in np.unique(padded_lengths).tolist():
            program, positions = trace_row_program(model, method, schema, row_count), np.arange(row_count)
            data = [
                typed_columns.get_values(column, program.nan_aware_columns, fill_index) for column in program.columns
            ]
            member_indices = np.flatnonzero(padded_lengths == row_count)
            function = program.batched_function if draw_indices.ndim == 1 else program.replicated_function
            chunk_size = _choose_chunk_size(len(member_indices), row_count * math.prod(draw_indices.shape[1:]))
            for chunk in iterate_padded_chunks(len(member_indices), chunk_size):
                indices = member_indices[chunk]
                chunk_rows, is_observed = (
                    groups.get_row_indices(group_ids[indices], positions),
                    positions < lengths[indices, None],
                )
                chunk_outputs = function(
                    *(array[indices] for array in inputs),
                    *(groups.table.gather_rows(grid, chunk_rows) for grid in data),
                )
                for name, values in zip(program.output_names, map(np.asarray, chunk_outputs), strict=True):
                    if name not in outputs:
                        outputs[name] = np.empty((len(row_indices), *values.shape[2:]), values.dtype)
                    outputs[name][(offsets[indices, None] + positions)[is_observed]] = values[is_observed]
        return outputs

    with use_standard_settings():
        schema, longest_program = trace_longest_group(model, method, groups)
        input_columns = longest_program.columns
        with jax.default_device(select_devices()[0]):
            outputs, depends_on_missing = compute_outputs(fill_index=0), {}
            if any(map(typed_columns.has_missing, input_columns)):
                for name, refilled_output in compute_outputs(fill_index=-1).items():
                    is_unchanged = np.isclose(refilled_output, outputs[name], equal_nan=True)
                    depends_on_missing[name] = ~is_unchanged.reshape(len(row_indices), -1).all(1)
    return RowOutputs(row_indices, outputs, [column.name for column in input_columns], depends_on_missing)


def trace_longest_group(model: Model, method: RowMethod, groups: Groups) -> tuple[Schema, RowProgram]:
    """Return the schema with which `method` reads the table of `groups`, and its program for the longest group."""
    tracer, max_length = partial(trace_row_program, model, method), groups.root.max_length
    with use_standard_settings():
        schema = infer_schema(model, groups.table, max_length, method.__name__, tracer)
        return schema, tracer(schema, max_length)


def _round_up_lengths(lengths: np.ndarray, max_length: int) -> np.ndarray:
    """Round each of `lengths` up to `max_length` over a power of two, so that few row counts are compiled."""
    return np.ceil(max_length / 2 ** np.floor(np.log2(max_length / lengths))).astype(int)


def _choose_chunk_size(data_set_count: int, row_count: int) -> int:
    """Return the number of data sets in one call, rounded up to a power of two so that few sizes are compiled."""
    return 1 << min(data_set_count - 1, max(ROW_CHUNK_SIZE // row_count - 1, 0)).bit_length()
