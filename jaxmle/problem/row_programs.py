"""Trace the methods of a model that return a value for each row: its draws, predictions, latent states and audit."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.compiler.jax_compat import Program, get_aval
from jaxmle.compiler.tracing.jaxprs import Dependencies, evaluate_program
from jaxmle.errors import ModelError
from jaxmle.problem.tracing import (
    ColumnSpec,
    Schema,
    TracedData,
    apply_logical_masks,
    drop_unused_columns,
    find_nan_aware_columns,
    trace_function,
)
from jaxmle.specification import Model

#: A method of a model, of `(key, p, d)`, that returns a dict of arrays whose first axis is the row.
type RowMethod = Callable[[Any, Any, Any], Mapping[Any, Any]]


@dataclass(frozen=True, eq=False)
class RowProgram:
    """A traced `RowMethod`.

    Attributes:
        program: The program from a group's random key data, a draw index, the parameters and `columns` to the outputs.
        columns: The columns that the outputs depend on.
        output_names: The name of each output.
    """

    program: Program
    columns: tuple[ColumnSpec, ...]
    output_names: tuple[Hashable, ...]

    def get_entry_shape(self, name: Hashable) -> tuple[int, ...]:
        """Return the shape of one row of the output `name`."""
        return get_aval(self.program.jaxpr.outvars[self.output_names.index(name)]).shape[1:]

    @cached_property
    def batched_function(self) -> Callable[..., list[Array]]:
        """The compiled program, for inputs and outputs that have a leading axis of data sets."""
        return jax.jit(jax.vmap(lambda *arrays: evaluate_program(self.program, *arrays)))

    @cached_property
    def replicated_function(self) -> Callable[..., list[Array]]:
        """The same, for draw indices and parameters with a second axis of points. In outputs it follows the rows.

        Parameters may have one point for all draws, and what depends only on those is then computed once.
        """

        def evaluate_points(key_data: Array, draw_indices: Array, *arrays: Array) -> list[Array]:
            params, columns = arrays[: len(arrays) - len(self.columns)], arrays[len(arrays) - len(self.columns) :]
            is_shared = all(len(values) == 1 for values in params)
            return jax.vmap(
                lambda draw_index, point: evaluate_program(self.program, key_data, draw_index, *point, *columns),
                (0, None if is_shared else 0),
                1,
            )(draw_indices, [values[0] if is_shared else values for values in params])

        return jax.jit(jax.vmap(evaluate_points))

    @cached_property
    def nan_aware_columns(self) -> Dependencies:
        """The columns that the program itself tests for NaN."""
        return find_nan_aware_columns(self.program, self.columns)


def trace_row_program(model: Model, method: RowMethod, schema: Schema, row_count: int) -> RowProgram:
    """Return the cached program of `method`, which belongs to `model`, for `row_count` rows."""
    key = method.__name__, schema, row_count
    return model.get_trace(key, lambda: _build_row_program(model, method, schema, row_count))


def _build_row_program(model: Model, method: RowMethod, schema: Schema, row_count: int) -> RowProgram:
    output_names: list[Hashable] = []

    def call_method(p: dict[str, Array], d: TracedData, key_data: Array, draw_index: Array) -> list[Array]:
        key = jax.random.fold_in(jax.random.wrap_key_data(key_data, impl="threefry2x32"), draw_index)
        outputs = method(key, p, d)
        if not isinstance(outputs, Mapping):
            raise ModelError(
                f"`simulate` must return a dict of the columns that it draws, not {type(outputs).__name__}."
            )
        for name, values in outputs.items():
            if (shape := jnp.shape(values))[:1] != (row_count,):
                raise ModelError(f"`simulate` must draw {row_count} rows of {name!r}, but returned shape {shape}.")
        output_names[:] = outputs
        return list(outputs.values())

    extra_specs = jax.ShapeDtypeStruct((2,), np.uint32), jax.ShapeDtypeStruct((), np.int64)
    program = trace_function(model, call_method, schema, row_count, *extra_specs)
    program, columns = drop_unused_columns(*apply_logical_masks(program, schema))
    return RowProgram(program, columns, tuple(output_names))
