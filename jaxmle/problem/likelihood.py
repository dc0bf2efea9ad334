"""A model's log-likelihood, traced once for each schema and row count."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.cache import Cache
from jaxmle.compiler.jax_compat import JaxprEqn, Program, get_aval, get_callback_function, get_specs
from jaxmle.compiler.tracing.constants import list_constants
from jaxmle.compiler.tracing.index_ranges import find_index_ranges
from jaxmle.compiler.tracing.index_rewrite import (
    PARAMETER_DEPENDENCY,
    depends_only_on_data,
    evaluate_with_replaced_indices,
    find_index_inputs,
    find_index_sites,
)
from jaxmle.compiler.tracing.jaxprs import (
    NO_DEPENDENCIES,
    Dependencies,
    TrackedArray,
    evaluate_program,
    iterate_equations,
    propagate_dependencies,
    trace_program,
)
from jaxmle.compiler.tracing.mask_analysis import extract_summands, find_masking_columns
from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.compiler.tracing.sum_expansion import expand_sum
from jaxmle.data.rows import collapse_broadcast_axes
from jaxmle.errors import ModelError
from jaxmle.problem.precision import describe_precision_loss
from jaxmle.problem.row_independence import has_independent_rows
from jaxmle.problem.tracing import (
    ColumnSpec,
    Schema,
    TracedData,
    apply_logical_masks,
    drop_unused_columns,
    find_nan_aware_columns,
    list_input_dependencies,
    prepare_trace,
    trace_function,
)
from jaxmle.specification import Model

#: The replacement that leaves the out-of-bounds indices of an index site as they are.
UNCHANGED_INDEX = -1


@dataclass(frozen=True, eq=False)
class Likelihood:
    """A traced log-likelihood, as an array of terms. If the user's function ends in a sum, that sum is left out.

    Attributes:
        program: The program from the parameters and then the columns to the terms.
        param_names: The parameters, in the order of the program's inputs.
        columns: The columns that the terms depend on, in the order of the program's inputs.
        row_count: The number of rows in each column.
        term_shape: The shape of the terms, before they are flattened.
        factor: The constant by which the user's function multiplies the sum of the terms.
        returns_scalar: Whether the user's function returns one number.
        retrace: Returns the same likelihood for another row count.
        unweighted: If the terms are multiplied by weights, the likelihood without them. Its columns come first here.
        cache: The compiled programs that are built on this one.
    """

    program: Program
    param_names: tuple[str, ...]
    columns: tuple[ColumnSpec, ...]
    row_count: int
    term_shape: tuple[int, ...]
    factor: float
    returns_scalar: bool
    retrace: Callable[[int], Likelihood] = field(repr=False)
    unweighted: Likelihood | None = None
    cache: Cache = field(default_factory=Cache, repr=False)

    @property
    def term_count(self) -> int:
        return math.prod(self.term_shape)

    def compute_flat_terms(self, params: Mapping[str, Any], data: Sequence[Any], replacements: Any) -> Array:
        """Return the terms for one point, flattened and multiplied by `factor`.

        Args:
            params: The value of each parameter.
            data: An array for each of `columns`.
            replacements: For each of `index_sites`, the index to use in place of one that is out of bounds, or
                `UNCHANGED_INDEX`.
        """
        arrays = [*(params[name] for name in self.param_names), *data]
        args = list(map(TrackedArray, arrays, self._input_dependencies, strict=True))
        site_replacements = dict(zip(self.index_sites, replacements, strict=True))
        return self.factor * jnp.ravel(evaluate_with_replaced_indices(self.program, args, site_replacements)[0])

    def compute_terms(self, params: Mapping[str, Array], data: Sequence[Array]) -> Array:
        """Return the terms for one point, with shape `term_shape` and without the `factor`."""
        return evaluate_program(self.program, *(params[name] for name in self.param_names), *data)[0]

    @cached_property
    def index_sites(self) -> dict[Dependencies, int]:
        """Each set of columns from which an index is computed, with the size of the shortest axis that it indexes."""
        return find_index_sites(self.program, self._input_dependencies)

    @cached_property
    def index_ranges(self) -> list[tuple[Hashable, float, float]] | None:
        """The `(column, minimum, maximum)` that keep every index in bounds, or None if they cannot be derived."""
        return find_index_ranges(self.program, self._input_dependencies)

    @cached_property
    def nan_aware_columns(self) -> Dependencies:
        """The columns that the likelihood itself tests for NaN."""
        return find_nan_aware_columns(self.program, self.columns)

    @cached_property
    def row_index_sites(self) -> list[Dependencies]:
        """The index sites that select among the rows of an array that is computed from the data."""
        sites = []

        def record_sites(eqn: JaxprEqn, dependencies: list[Dependencies]) -> None:
            for position, bounds in find_index_inputs(eqn).items():
                indexes_rows = (
                    position
                    and dependencies[0] - PARAMETER_DEPENDENCY
                    and bounds.axis_sizes.ravel().tolist() == [self.row_count]
                )
                is_column = get_aval(eqn.invars[position]).shape[:1] == (self.row_count,)
                if indexes_rows and is_column and depends_only_on_data(dependencies[position]):
                    sites.append(dependencies[position])

        if "gather" in self.primitive_names:
            propagate_dependencies(self.program.jaxpr, self._input_dependencies, record_sites)
        return sites

    @cached_property
    def reads_row_order(self) -> bool:
        """Whether the program scans, accumulates or shifts the rows of the data, as for a time series."""
        flags = []

        def record_row_access(eqn: JaxprEqn, input_dependencies: list[Dependencies]) -> None:
            name = eqn.primitive.name
            for atom, dependencies in zip(eqn.invars, input_dependencies, strict=True):
                if dependencies - PARAMETER_DEPENDENCY and get_aval(atom).shape[:1] == (self.row_count,):
                    is_shift = name.endswith("slice") and get_aval(eqn.outvars[0]).shape[0] != self.row_count
                    flags.append(is_shift or name == "scan" or (name.startswith("cum") and not eqn.params["axis"]))

        propagate_dependencies(self.program.jaxpr, self._input_dependencies, record_row_access)
        return any(flags)

    @cached_property
    def has_independent_rows(self) -> bool:
        """Whether each row's terms provably depend on no other row."""
        is_by_row = self.term_shape[:1] == (self.row_count,)
        if self.unweighted is not None:
            return self.unweighted.has_independent_rows
        return is_by_row and has_independent_rows(self.program, self._input_dependencies, self.row_count)

    @cached_property
    def operations(self) -> list[Any]:
        """The primitives and constants of the program. They differ between row counts if it computes with those."""
        names = [(eqn.primitive.name, eqn.params.get("y")) for eqn in iterate_equations(self.program.jaxpr)]
        constants = [np.asarray(constant).tobytes() for constant in list_constants(self.program)]
        return [self.columns, self.factor, names, constants]

    @cached_property
    def summand_likelihood(self) -> Likelihood | None:
        """If there is one term, which is a function of sums over the rows, the result of `extract_summands`."""
        program = None if self.term_shape else extract_summands(self.program, self._input_dependencies, self.row_count)
        return program and replace(self, program=program, term_shape=(self.row_count,), cache=Cache())

    def get_masking_columns(self, data: Sequence[np.ndarray]) -> Dependencies:
        """Return the columns that may mask a term, given `data` with an array for each of `columns`."""

        def analyze_program(nonzero_columns: Dependencies) -> Dependencies:
            return self.cache.get_or_build(
                (find_masking_columns, nonzero_columns),
                lambda: find_masking_columns(self.program, self._input_dependencies, nonzero_columns),
            )

        arrays = {
            column.name: collapse_broadcast_axes(values) for column, values in zip(self.columns, data, strict=True)
        }
        if names := analyze_program(NO_DEPENDENCIES):
            names = analyze_program(frozenset(name for name in names if arrays[name].all()))
        return names | {name for name in self.nan_aware_columns & arrays.keys() if np.isnan(arrays[name]).any()}

    @cached_property
    def precision_warning(self) -> str | None:
        """A message if the program has captured a float32 array whose rounding can change the fit."""
        return next(filter(None, map(describe_precision_loss, list_constants(self.program))), None)

    @cached_property
    def has_loops(self) -> bool:
        return not self.primitive_names.isdisjoint({"scan", "while"})

    @cached_property
    def primitive_names(self) -> frozenset[str]:
        return frozenset(eqn.primitive.name for eqn in iterate_equations(self.program.jaxpr))

    @cached_property
    def computes_in_callback(self) -> bool:
        """Whether a `pure_callback` supplies values. Those of Equinox, as in Diffrax, only raise errors."""
        return any(
            not str(getattr(get_callback_function(eqn), "__module__", "")).startswith("equinox")
            for eqn in iterate_equations(self.program.jaxpr)
            if eqn.primitive.name == "pure_callback"
        )

    @cached_property
    def max_array_size(self) -> int:
        """The number of entries in the largest array that depends on a parameter."""
        sizes = [self.term_count]

        def record_sizes(eqn: JaxprEqn, input_dependencies: list[Dependencies]) -> None:
            if any(dependencies & PARAMETER_DEPENDENCY for dependencies in input_dependencies):
                sizes.extend(getattr(get_aval(var), "size", 1) for var in eqn.outvars)

        propagate_dependencies(self.program.jaxpr, self._input_dependencies, record_sizes)
        return max(sizes)

    @property
    def _input_dependencies(self) -> list[Dependencies]:
        return list_input_dependencies(self.program, self.columns)


def trace_likelihood(model: Model, schema: Schema, row_count: int) -> Likelihood:
    """Return the cached likelihood of `model` for `row_count` rows. An exception of the user's function propagates."""
    if model.weights is not None:
        return model.get_trace((schema, row_count, model.weights), lambda: _build_weighted(model, schema, row_count))
    return model.get_trace((schema, row_count), lambda: _build_likelihood(model, schema, row_count))


def _retrace_likelihood(model: Model, schema: Schema, row_count: int) -> Likelihood:
    with use_standard_settings():
        return trace_likelihood(model.restore_snapshot(), schema, row_count)


def reads_row_count(model: Model, schema: Schema) -> bool:
    """Return whether the likelihood needs the row count as a Python number, so that its program may depend on that."""

    def trace_symbolically() -> bool:
        (row_count,) = jax.export.symbolic_shape("rows", constraints=["rows >= 2"])
        try:
            jax.eval_shape(*prepare_trace(model, model.compute_terms, schema, row_count))
        except Exception:  # whatever the user's function raises for a symbolic length
            return True
        return False

    return model.get_trace((reads_row_count, schema), trace_symbolically)


def _build_weighted(model: Model, schema: Schema, row_count: int) -> Likelihood:
    """Return the likelihood of `model`, with each row's terms multiplied by its entry in column `model.weights`."""
    unweighted = trace_likelihood(model.bind_weights(None), schema, row_count)
    if (shape := unweighted.term_shape)[:1] != (row_count,):
        actual = f"{shape[0]} terms for {row_count} rows" if shape else "one scalar"
        raise ModelError(
            f"`weights` needs one term per row, but the log-likelihood returns {actual}. Return the terms without "
            "summing them, with zero for a row that is not scored."
        )
    columns, specs = unweighted.columns, get_specs(unweighted.program.jaxpr.invars)
    input_count = len(specs)
    if all(column.name != model.weights for column in columns):
        columns += (ColumnSpec(model.weights, np.float64, ()),)
        specs = [*specs, jax.ShapeDtypeStruct((row_count,), float)]
    weight_index = len(model.params) + [column.name for column in columns].index(model.weights)

    def weight_terms(*arrays: Array) -> Array:
        (terms,) = evaluate_program(unweighted.program, *arrays[:input_count])
        weights = arrays[weight_index].astype(float).reshape(row_count, *[1] * (len(shape) - 1))
        return jnp.where(weights > 0, weights * terms, 0)

    program = trace_program(weight_terms, *specs)
    retrace = partial(_retrace_likelihood, model, schema)
    return replace(unweighted, program=program, columns=columns, retrace=retrace, unweighted=unweighted, cache=Cache())


def _build_likelihood(model: Model, schema: Schema, row_count: int) -> Likelihood:
    returned_shape: list[int] = []
    retrace = partial(_retrace_likelihood, model, schema)

    def call_loglik(p: dict[str, Array], d: TracedData) -> Array:
        terms = model.compute_terms(p, d)
        if not isinstance(terms, Array | np.ndarray | float | int) or jnp.iscomplexobj(terms):
            raise ModelError(f"The log-likelihood must return an array of real numbers, not {type(terms).__name__}.")
        returned_shape[:] = jnp.shape(terms)
        return jnp.asarray(terms).astype(float)

    program, schema = apply_logical_masks(trace_function(model, call_loglik, schema, row_count), schema)
    program, factor = expand_sum(program)
    program, columns = drop_unused_columns(program, schema)
    term_shape, returns_scalar = get_aval(program.jaxpr.outvars[0]).shape, not returned_shape

    column_shapes = {(row_count, *column.entry_shape) for column in columns}
    is_unexpected_matrix = sum(size > 1 for size in term_shape) > 1 and term_shape not in column_shapes
    is_outer_broadcast = term_shape == (row_count, row_count) and (row_count, 1) in column_shapes
    if is_unexpected_matrix and (not returns_scalar or is_outer_broadcast):
        vary_hint = (
            " With `vary` or `regress`, a model that carries a state must be a TrialModel." if model.varied else ""
        )
        raise ModelError(
            f"Expected one term for each of {row_count} rows, but the terms of the log-likelihood have shape "
            f"{term_shape}. Check for a column of shape (n, 1) that is broadcast against one of shape (n,), or sum "
            f"over the other axes.{vary_hint}"
        )
    return Likelihood(program, tuple(model.params), columns, row_count, term_shape, factor, returns_scalar, retrace)
