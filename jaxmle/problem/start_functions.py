"""Evaluate the functions that give each group's first start, as in `Param(start=function)`."""

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.data import Groups
from jaxmle.errors import ModelError
from jaxmle.problem.group_programs import (
    FunctionKey,
    GroupProgram,
    build_group_program,
    flatten_result,
    iterate_lengths,
)
from jaxmle.problem.schema import START_METHOD_NAME, infer_schema
from jaxmle.problem.tracing import Schema
from jaxmle.specification import Layout, Model


class StartFunctions:
    """The start functions of `model` for `groups`. It is false if there are none. Nothing runs until it is needed."""

    def __init__(self, model: Model, groups: Groups) -> None:
        self._model, self._groups = model, groups
        self._traced_name = ""  # the parameter whose function was called last, for an error message

    def __bool__(self) -> bool:
        return bool(self._model.layout.start_functions)

    def __getitem__(self, index: Any) -> np.ndarray:
        """Index the result of `compute_values`, which is computed once."""
        return self._values[index]

    def bind_groups(self, groups: Groups) -> StartFunctions:
        return StartFunctions(self._model, groups)

    def compute_values(self) -> np.ndarray:
        """Return each group's start, with shape (groups, coordinates). It may lie outside the bounds.

        A coordinate is NaN if it has no function, or if that gives no finite value or rejects the group's length.
        """
        groups = self._groups
        shape = len(groups), self._model.layout.coordinate_count
        if not self:
            return np.broadcast_to(np.nan, shape)
        values, schema = np.empty(shape), self._schema
        with use_standard_settings():
            for length, group_ids in iterate_lengths(groups):
                try:
                    program = self._trace_schema(schema, length)
                except Exception:  # the longest group has been traced
                    values[group_ids] = np.nan
                    continue
                if len(group_ids) == len(groups):
                    values = program.evaluate_groups(groups, group_ids)
                else:
                    values[group_ids] = program.evaluate_groups(groups, group_ids)
        values[np.isinf(values)] = np.nan
        return values

    def trace_program(self, row_count: int) -> GroupProgram:
        """Return the program that gives the start of a group of exactly `row_count` rows, with shape (coordinates,).

        A coordinate with no function is NaN. Subsets of one set of groups get the same object.
        """
        with use_standard_settings():
            return self._trace_schema(self._schema, row_count)

    @cached_property
    def _values(self) -> np.ndarray:
        return self.compute_values()

    @cached_property
    def _key(self) -> Hashable:
        """What tells these functions from those of another model with the same cache, such as a nested one."""
        params = self._model.layout.coordinate_params.values()
        return tuple((FunctionKey(param.start if callable(param.start) else None), param.dims) for param in params)

    @cached_property
    def _schema(self) -> Schema:
        table, row_count = self._groups.table, self._groups.root.max_length
        try:
            with use_standard_settings():
                schema = infer_schema(self._model, table, row_count, START_METHOD_NAME, self._trace_schema, self._key)
        except ModelError as error:
            raise ModelError(f"Parameter {self._traced_name!r} has an invalid `start`. {error}") from error
        return schema

    def _trace_schema(self, schema: Schema, row_count: int) -> GroupProgram:
        def compute_start(d: Mapping[Hashable, Any]) -> Array:
            return compute_start_vector(self._model.layout, d, lambda name: setattr(self, "_traced_name", name))

        key = StartFunctions, self._key, schema, row_count
        return self._model.get_trace(key, lambda: build_group_program(compute_start, schema, row_count))


def compute_start_vector(
    layout: Layout, d: Mapping[Hashable, Any], report_name: Callable[[str], None] = lambda _: None
) -> Array:
    """Return the start functions of the columns `d`, with shape (coordinates,) and NaN for a coordinate with none.

    `report_name` is called with the name of each parameter before its function is.
    """
    parts = []
    for name, param in layout.coordinate_params.items():
        report_name(name)
        result = param.start(d) if callable(param.start) else np.nan
        try:
            parts.append(flatten_result(result, param.dims))
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"The start function of {name!r} must return numbers that broadcast to its shape {param.dims}: {error}"
            ) from None
    return jnp.concatenate(parts)
