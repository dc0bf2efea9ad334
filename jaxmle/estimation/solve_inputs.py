"""Convert the data, bounds and starts of `solve`, any of which may hold tracers, to JAX arrays."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.compiler.jax_compat import is_tracer
from jaxmle.compiler.tracing.jaxprs import evaluate_program, trace_program
from jaxmle.data.columns import convert_to_array, wrap_columns
from jaxmle.data.frames import is_dataframe
from jaxmle.errors import DataError, ModelError
from jaxmle.estimation.start_spec import is_start_count
from jaxmle.problem.binding import bind_table, require_model
from jaxmle.problem.start_functions import compute_start_vector
from jaxmle.problem.start_sampling import GroupExtents, StartSampler
from jaxmle.problem.tracing import ColumnSpec, Schema, TracedData, apply_logical_masks
from jaxmle.problem.user_parameters import make_start_matrix
from jaxmle.specification import Layout, Model, Param


def bind_traced_data(model: Model, data: Any) -> tuple[Model, TracedData]:
    """Return `model` with the levels in `data`, and the numeric and derived columns of `data` as JAX arrays."""
    require_model(model)
    if not isinstance(data, Mapping):
        if not is_dataframe(data):
            raise DataError(f"`data` must be a dict of one group's columns or a frame, not a {type(data).__name__}.")
        data = {name: column.read_rows(slice(None)) for name, column in wrap_columns(data)[0].items()}
    columns: dict[Hashable, Any] = {name: jnp.asarray(values) for name, values in data.items() if _has_tracer(values)}
    concrete_columns = {name: values for name, values in data.items() if name not in columns}
    concrete_arrays = {name: convert_to_array(values) for name, values in concrete_columns.items()}
    with np.errstate(over="ignore"):  # in float32, a value may become infinite
        columns |= {name: jnp.asarray(array) for name, array in concrete_arrays.items() if np.can_cast(array, float)}
    row_count = next((len(array) for array in (*columns.values(), *concrete_arrays.values()) if array.ndim), 1)
    if model.varied or model.is_causal:
        encoded_names = [*model.design_columns, *(model.task.drawn_columns if hasattr(model, "task") else ())]
        if traced_names := [name for name in encoded_names if name in data and name not in concrete_columns]:
            raise DataError(
                f"Column {traced_names[0]!r} is validated and encoded before the optimization, so it cannot be traced. "
                "Close over it instead of passing it through jit or vmap."
            )
        model, groups = bind_table(model, concrete_columns | {"#row": np.arange(row_count)}, None)
        columns |= {name: jnp.asarray(groups.table.get_values(name)) for name in groups.table.derived_dtypes}
    return model, TracedData.from_schema(_make_schema(columns), list(columns.values()), row_count)


def compute_traced_loglik(model: Model, params: Mapping[str, Array], data: TracedData) -> Array:
    """Return the log-likelihood, with logical operators on integer columns. It is NaN if such a mask is not 0 or 1."""
    if not any(jnp.issubdtype(array.dtype, jnp.integer) for array in data.values()):
        return jnp.sum(model.compute_terms(params, data))
    schema = _make_schema(data)

    def sum_terms(*columns: Array) -> Array:
        return jnp.sum(model.compute_terms(params, TracedData.from_schema(schema, columns, data.row_count)))

    program, masked_schema = apply_logical_masks(trace_program(sum_terms, *data.values()), schema)
    loglik = evaluate_program(program, *data.values())[0]
    for mask in (data[column.name] for column in masked_schema.columns if column.is_mask):
        loglik *= jnp.where(((mask == 0) | (mask == 1)).all(), 1, jnp.nan)
    return loglik


def _make_schema(columns: Mapping[Hashable, Any]) -> Schema:
    return Schema(tuple(ColumnSpec(name, array.dtype, array.shape[1:]) for name, array in columns.items()))


def compute_traced_bounds(layout: Layout, data: TracedData) -> tuple[Array, Array]:
    """Return the lower and upper bounds, each with shape (parameter_count,). A callable bound is applied to `data`."""

    def compute_bound_vector(side_index: int) -> Array:
        def evaluate_bound(box: Param) -> Array:
            bound: Any = (box.lower, box.upper)[side_index]
            return jnp.broadcast_to(bound(data) if callable(bound) else box.limits[side_index], box.dims)

        return jnp.concatenate([evaluate_bound(box).ravel() for box in layout.coordinate_params.values()], dtype=float)

    lower = compute_bound_vector(0)
    return jnp.where(layout.is_log_scale, jnp.maximum(lower, 0), lower), compute_bound_vector(1)


def make_traced_starts(model: Model, starts: Any, data: TracedData) -> Array:
    """Return the `starts` of `solve` as an array with shape (start_count, parameter_count).

    A parameter that `starts` omits has its `start` first. Its other starts are random, and independent of `data`.
    """
    layout, traced_starts = model.layout, {}
    if is_start_count(starts):
        points = np.full((int(starts), layout.coordinate_count), np.nan)
    elif isinstance(starts, Mapping) and starts:
        traced_starts = {name: jnp.asarray(values) for name, values in starts.items() if _has_tracer(values)}
        if structured_names := [name for name in traced_starts if name in layout.structures]:
            raise ModelError(f"The starts of the structured parameter {structured_names[0]!r} cannot be traced.")
        fill_values = {name: _make_fill_values(model, name, values.shape) for name, values in traced_starts.items()}
        points = make_start_matrix({**starts, **fill_values}, model)
    else:
        raise ModelError(f"`starts` must be a positive count or a dict of each parameter's starts, not {starts!r}.")
    lower, upper = (side[None] for side in layout.limits)
    start_sampler = StartSampler(layout, lower, upper, GroupExtents(np.zeros(1, np.uint64), np.ones(1, int)), (), 0)
    x = jnp.asarray(start_sampler.complete_starts(np.zeros(1, int), np.arange(len(points)), points)[0])
    if layout.start_functions:
        start = jax.lax.stop_gradient(compute_start_vector(layout, data))
        x = x.at[0].set(jnp.where(np.isnan(points[0]) & jnp.isfinite(start), start, x[0]))
    for name, values in traced_starts.items():
        for coordinates in (
            layout.coordinate_slices[member]
            for member in model.expand_param_name(name)
            if member in layout.coordinate_slices
        ):
            x = x.at[:, coordinates].set(values.reshape(-1, coordinates.stop - coordinates.start).astype(x.dtype))
    return x


def _make_fill_values(model: Model, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Return values within the bounds of parameter `name`, which replace traced starts while `shape` is validated."""
    value = np.clip(0, *model.get_param_spec(model.expand_param_name(name)[0]).limits)
    return np.broadcast_to(value, shape) if shape[len(shape) - value.ndim :] == value.shape else np.zeros(shape)


def _has_tracer(tree: Any) -> bool:
    return any(map(is_tracer, jax.tree.leaves(tree)))
