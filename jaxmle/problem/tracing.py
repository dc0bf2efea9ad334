"""Trace a function of a model's parameters and one group's columns."""

from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax

from jaxmle.compiler.jax_compat import CALL_PRIMITIVES, JaxprEqn, Program, prune_program
from jaxmle.compiler.tracing.constants import trace_with_copied_constants
from jaxmle.compiler.tracing.index_rewrite import PARAMETER_DEPENDENCY
from jaxmle.compiler.tracing.jaxprs import NO_DEPENDENCIES, Dependencies, propagate_dependencies
from jaxmle.compiler.tracing.logical_ops import rewrite_logical_ops
from jaxmle.specification import Model
from jaxmle.specification.pytree import build_trees


class ColumnSpec(NamedTuple):
    """The name and the type of a column that is passed to a traced function. `entry_shape` is the shape of one row.

    With `is_mask`, the function applies logical operators to the column, which is an integer that must be 0 or 1.
    """

    name: Hashable
    dtype: type
    entry_shape: tuple[int, ...]
    is_mask: bool = False


class Schema(NamedTuple):
    """The columns that a traced function is given, and the names of those that are left out because they hold text."""

    columns: tuple[ColumnSpec, ...]
    text_column_names: frozenset[Hashable] = frozenset()


class UnknownColumnError(KeyError):
    """A traced function has accessed a column that is not in its schema. The argument is the column's name."""


@jax.tree_util.register_pytree_node_class
class TracedData(dict[Hashable, Any]):
    """The `d` of `loglik(p, d)`: one group's columns, as a pytree.

    It raises `UnknownColumnError` for a text column even from `in` and `get`, where a dict would report it as absent.
    """

    text_column_names: frozenset[Hashable] = frozenset()
    row_count = 0

    @classmethod
    def from_schema(cls, schema: Schema, columns: Sequence[Any], row_count: Any) -> TracedData:
        """Return the data with an array from `columns` for each of `schema.columns`. `row_count` may be symbolic."""
        names = [column.name for column in schema.columns]
        return cls.tree_unflatten((names, schema.text_column_names, row_count), columns)

    def __missing__(self, name: Hashable) -> Any:
        raise UnknownColumnError(name)

    def __contains__(self, name: object) -> bool:
        if name in self.text_column_names:
            raise UnknownColumnError(name)
        return super().__contains__(name)

    def get(self, name: Hashable, default: Any = None) -> Any:
        return self[name] if name in self else default

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return list(self.values()), (tuple(self), self.text_column_names, self.row_count)

    @classmethod
    def tree_unflatten(cls, metadata: Any, arrays: Sequence[Any]) -> TracedData:
        data = cls(zip(metadata[0], arrays, strict=True))
        data.text_column_names, data.row_count = metadata[1:]
        return data


def prepare_trace(
    model: Model, function: Callable[..., Any], schema: Schema, row_count: Any, *extra_specs: Any
) -> tuple[Any, ...]:
    """Return `function(p, d, *extra)` as a function of lists of arrays, followed by the shapes and dtypes of those.

    The lists are the extra arguments, the parameters in the order of `model`, and the columns in the order of `schema`.
    """

    def call_function(extra: Sequence[Any], params: Sequence[Any], columns: Sequence[Any]) -> Any:
        p = build_trees(model.params, dict(zip(model.params, params, strict=True)))
        return function(p, TracedData.from_schema(schema, columns, row_count), *extra)

    return (
        call_function,
        extra_specs,
        [jax.ShapeDtypeStruct(spec.dims, float) for spec in model.params.values()],
        [jax.ShapeDtypeStruct((row_count, *column.entry_shape), column.dtype) for column in schema.columns],
    )


def trace_function(
    model: Model, function: Callable[..., Any], schema: Schema, row_count: int, *extra_specs: Any
) -> Program:
    """Return the program of `function(p, d, *extra)`, whose inputs are as in `prepare_trace`."""
    return trace_with_copied_constants(*prepare_trace(model, function, schema, row_count, *extra_specs))


def apply_logical_masks(program: Program, schema: Schema) -> tuple[Program, Schema]:
    """Return `program`, whose last inputs are `schema.columns`, after `rewrite_logical_ops`, and `is_mask` set."""
    dependencies = [each - PARAMETER_DEPENDENCY for each in list_input_dependencies(program, schema.columns)]
    program, mask_names = rewrite_logical_ops(program, dependencies)
    columns = tuple(column._replace(is_mask=column.name in mask_names) for column in schema.columns)
    return program, schema._replace(columns=columns)


def drop_unused_columns(program: Program, schema: Schema) -> tuple[Program, tuple[ColumnSpec, ...]]:
    """Return a `program` from `trace_function` without the columns that no output depends on, and those that remain."""
    first_column_index = len(program.jaxpr.invars) - len(schema.columns)
    is_required = [True] * first_column_index + [False] * len(schema.columns)
    pruned_program, is_used = prune_program(program, required_inputs=is_required)
    return pruned_program, tuple(compress(schema.columns, is_used[first_column_index:]))


def list_input_dependencies(program: Program, columns: Sequence[ColumnSpec]) -> list[Dependencies]:
    """Label each input of `program`. The last ones are `columns`, and all the others count as parameters."""
    parameter_count = len(program.jaxpr.invars) - len(columns)
    return [PARAMETER_DEPENDENCY] * parameter_count + [frozenset({column.name}) for column in columns]


def find_nan_aware_columns(program: Program, columns: Sequence[ColumnSpec]) -> Dependencies:
    """Return the labels of the inputs that `program` tests for NaN, which include the names of those `columns`."""
    tested_inputs = NO_DEPENDENCIES

    def record_nan_test(eqn: JaxprEqn, dependencies: list[Dependencies]) -> None:
        nonlocal tested_inputs
        name = eqn.primitive.name
        is_self_comparison = name in ("eq", "ne") and eqn.invars[0] is eqn.invars[1]
        if is_self_comparison or (name == "is_finite" and not dependencies[0] & PARAMETER_DEPENDENCY):
            tested_inputs |= dependencies[0]

    # Calls with a custom derivative rule are not entered, because JAX's own test for NaN too.
    input_dependencies = list_input_dependencies(program, columns)
    propagate_dependencies(program.jaxpr, input_dependencies, record_nan_test, enter=CALL_PRIMITIVES)
    return tested_inputs


def summarize_exception(error: Exception) -> str:
    """Return the type of `error` and the first line of its message, which from JAX is often long."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
