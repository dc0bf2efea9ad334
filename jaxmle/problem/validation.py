"""Detect errors that JAX would compute with silently, such as missing values and out-of-bounds indices.

Either is harmless where the likelihood masks it. So each check replaces the suspect values, and tests whether any term
changes.
"""

import bisect
import itertools
import operator
from dataclasses import replace

import jax
import numpy as np

from jaxmle.backends import Backend
from jaxmle.data import Groups
from jaxmle.data.groups import find_similar_keys
from jaxmle.data.rows import collapse_broadcast_axes
from jaxmle.errors import DataError, ModelError, format_list
from jaxmle.problem.blocks import Block, BlockBuilder
from jaxmle.problem.likelihood import UNCHANGED_INDEX, Likelihood, trace_likelihood
from jaxmle.problem.schema import format_vary_hint
from jaxmle.problem.terms import evaluate_terms, flag_changed_groups
from jaxmle.problem.typed_columns import MAX_CODE_COUNT
from jaxmle.specification import Model
from jaxmle.specification.variation import get_base_name

#: The numbers of groups and of evenly spaced rows that are tested for a model with `vary`. Mixing rows is a property
#: of the model and not of the data, so a sample shows it. Each row costs an evaluation of the likelihood.
VARY_GROUP_SAMPLE_SIZE = 16
VARY_ROW_SAMPLE_SIZE = 8
#: The relative difference that rounding can cause between a term of such a model and that of the model without `vary`.
VARY_TOLERANCE = 1e-8
#: The indices to try in place of an out-of-bounds one. There are two, because JAX may itself have used either entry.
REPLACEMENT_INDICES = (0, 1)


def find_missing_value_errors(builder: BlockBuilder, block: Block) -> dict[int, DataError]:
    """Return an error for each group of `block` whose likelihood depends on a missing value."""
    errors, likelihood, typed_columns = {}, block.likelihood, builder.typed_columns
    for column_index, column in enumerate(likelihood.columns):
        keeps_nan = column.dtype is np.float64 and column.name in likelihood.nan_aware_columns
        if keeps_nan or not typed_columns.has_missing(column):
            continue
        grids = [typed_columns.compute_missing_mask(column)]
        (is_missing,) = builder.groups.gather_groups(grids, block.group_ids, likelihood.row_count)
        indices = np.flatnonzero(is_missing.any(1))
        indices = indices[_flag_fill_dependent_groups(builder, block.take_groups(indices), column_index)]
        for group_id, position in zip(
            block.group_ids[indices].tolist(), is_missing[indices].argmax(1).tolist(), strict=True
        ):
            location = builder.groups.describe_position(group_id, position)
            errors[group_id] = DataError(
                f"Column {column.name!r} has a missing value in {location}. Drop or fill such rows, or mask them in "
                "the likelihood with jnp.isnan."
            )
    return errors


def _flag_fill_dependent_groups(builder: BlockBuilder, block: Block, column_index: int) -> np.ndarray:
    """Return whether each group's terms depend on the value that fills the missing ones in column `column_index`."""
    column, groups = block.likelihood.columns[column_index], builder.groups
    is_affected = np.zeros(len(block.group_ids), bool)
    if not is_affected.size:
        return is_affected
    terms = builder.probe_terms(block)
    for fill_value in builder.typed_columns.select_fill_values(column)[1:]:  # the block has the first
        if (indices := np.flatnonzero(~is_affected)).size:
            subblock, grid = block.take_groups(indices), builder.typed_columns.fill_and_cast(column, fill_value)
            data = list(subblock.data)
            (data[column_index],) = groups.gather_groups([grid], subblock.group_ids, block.likelihood.row_count)
            refilled_terms = builder.probe_terms(replace(subblock, data=tuple(data)))
            is_affected[indices] = flag_changed_groups(terms[indices], refilled_terms)
    return is_affected


def validate_external_inputs(builder: BlockBuilder, backend: Backend) -> None:
    """Raise `ModelError` if the likelihood takes its data from a closure, or from a callback that cannot run."""
    likelihood, groups = builder.longest_likelihood, builder.groups.root
    shapes = [np.shape(const) for const in likelihood.program.consts]
    captures_column = any(groups.table.row_count in itertools.accumulate(shape, operator.mul) for shape in shapes)
    if captures_column and len(groups) > 1 and not (likelihood.unweighted or likelihood).columns:
        raise ModelError("The log-likelihood reads no column of `d`, so every group would get the same estimate.")
    if likelihood.computes_in_callback and backend == "native":
        raise ModelError('backend="native" cannot compile the primitive `pure_callback`. Use backend="auto" or "xla".')
    if likelihood.computes_in_callback and not jax.enable_x64.get_global():
        raise ModelError(
            "JAX runs a `pure_callback` on its own threads, where it would compute in single precision. "
            'Call jax.config.update("jax_enable_x64", True) before fitting this model.'
        )


def warn_about_precision_loss(builder: BlockBuilder) -> None:
    if message := builder.longest_likelihood.precision_warning:
        builder.groups.warn_once(warn_about_precision_loss, message)


def reject_boolean_selection(builder: BlockBuilder) -> None:
    """Raise `ModelError` for `terms[mask]`, which with an integer `mask` would read only the first two rows."""
    likelihood, table = builder.longest_likelihood, builder.groups.table
    columns = {column.name: column for column in likelihood.columns}
    for site in likelihood.row_index_sites if likelihood.row_count > 2 else ():
        names = sorted(site, key=str)
        # In a short group, integers that are all 0 or 1 may still be row numbers.
        is_mask = likelihood.row_count > MAX_CODE_COUNT or any(columns[n].is_mask or table.is_boolean(n) for n in names)
        if is_mask and all(np.isin(np.nan_to_num(table.get_number_grid(name)), (0, 1)).all() for name in names):
            raise ModelError(
                f"The log-likelihood selects rows with the mask {names[0]!r}, but JAX needs arrays of a fixed shape. "
                "Use jnp.where(mask, terms, 0) in place of a boolean index."
            )


def validate_varied_params(builder: BlockBuilder, block: Block) -> None:
    """Raise `ModelError` unless each row's term is that of the model without `vary` at that row's levels."""
    model = builder.model
    if not model.varied or model.is_causal or block.likelihood.has_independent_rows:
        return
    unvaried_model = model.cache.get_or_build(_make_unvaried_model, lambda: _make_unvaried_model(model))
    try:
        unvaried_likelihood = trace_likelihood(unvaried_model, builder.schema, block.likelihood.row_count)
    except Exception:
        return  # the user's function requires a value for each row
    sample = block.take_groups(np.arange(min(len(block.group_ids), VARY_GROUP_SAMPLE_SIZE)))
    if not _matches_unvaried_terms(builder, sample, unvaried_likelihood):
        raise ModelError(f"The log-likelihood mixes the parameter values of different rows. {format_vary_hint(model)}")


def _make_unvaried_model(model: Model) -> Model:
    """Return `model` with one parameter in place of the levels of each varied one."""
    params = {name: spec for name, spec in model.params.items() if get_base_name(name) not in model.varied}
    return Model(model.loglik, params | {name: model.params[model.expand_param_name(name)[0]] for name in model.varied})


def _matches_unvaried_terms(builder: BlockBuilder, block: Block, unvaried_likelihood: Likelihood) -> bool:
    """Return whether a sample of the rows of `block` have the terms that `unvaried_likelihood` gives them."""
    model, likelihood = builder.model, block.likelihood
    if unvaried_likelihood.term_shape != likelihood.term_shape:
        return False
    row_indices, params = (
        builder.groups.get_row_indices(block.group_ids, np.arange(likelihood.row_count)),
        builder.sample_probe_points(block),
    )
    members = {name: model.expand_param_name(name) for name in model.varied}
    table, unvaried_data = builder.groups.table, builder.gather_columns(unvaried_likelihood, row_indices)

    def compute_row_values(name: str, group_index: int, position: int) -> np.ndarray:
        row = {column: table.get_values(column)[row_indices[group_index, position]] for column in table.derived_dtypes}
        member_values = [params[member][group_index] for member in members[name]]
        return np.asarray(model.varied[name].compute_row_values(name, member_values, row))

    for position in np.unique(np.linspace(0, likelihood.row_count - 1, VARY_ROW_SAMPLE_SIZE).astype(int)):
        row_params = {
            name: np.stack([compute_row_values(name, index, position) for index in range(len(row_indices))])
            for name in members
        }
        unvaried_params = {name: (params | row_params)[name] for name in unvaried_likelihood.param_names}
        expected = evaluate_terms(unvaried_likelihood, unvaried_params, unvaried_data)
        if likelihood.term_shape[:1] == (likelihood.row_count,):
            is_row_term = np.arange(likelihood.term_count) * likelihood.row_count // likelihood.term_count == position
            expected, actual = (
                expected[..., is_row_term],
                evaluate_terms(likelihood, params, block.data)[..., is_row_term],
            )
        else:  # with no term for each row, all that can be checked is that equal levels change nothing
            if not all(regression.constant_terms for regression in model.regressions.values()):
                return True
            equal_levels = model.expand_param_values(row_params)
            actual = evaluate_terms(likelihood, params | equal_levels, block.data)
        if not np.allclose(actual, expected, rtol=VARY_TOLERANCE, equal_nan=True):
            return False
    return True


def validate_indices(builder: BlockBuilder, block: Block) -> None:
    """Raise `DataError` if the likelihood of `block` depends on an out-of-bounds index that comes from the data."""
    sites, ranges = block.likelihood.index_sites, block.likelihood.index_ranges
    columns = {
        column.name: collapse_broadcast_axes(values)
        for column, values in zip(block.likelihood.columns, block.data, strict=True)
    }
    if ranges is not None and all(
        minimum <= columns[name].min() and columns[name].max() <= maximum for name, minimum, maximum in ranges
    ):
        return
    is_affected = _flag_out_of_bounds_groups(builder, block, np.ones(len(sites), bool))
    if not is_affected.any():
        return

    # The message names the first affected group, its first affected index site, and a row.
    group_block, site_masks = block.take_groups(np.flatnonzero(is_affected)[:1]), np.eye(len(sites), dtype=bool)
    site_index = next(
        (index for index, mask in enumerate(site_masks) if _flag_out_of_bounds_groups(builder, group_block, mask)[0]), 0
    )
    site, axis_size = list(sites.items())[site_index]
    group_id, names = group_block.group_ids[0], sorted(site, key=str)
    group_data = builder.groups.get_group_data(group_id)
    position = _find_out_of_bounds_position(builder, group_block, site_masks[site_index], group_data[names[0]])
    values = format_list([f"{name!r} is {np.array2string(group_data[name][position]).rstrip('.')}" for name in names])
    location = builder.groups.describe_position(group_id, position)
    raise DataError(
        f"In {location}, column {values}, which gives an index that is out of bounds for an array of {axis_size} "
        f"entries. JAX would silently use another entry, or none. Valid indices are 0 to {axis_size - 1}: subtract 1 "
        "from codes that count from 1, and drop missed trials, or mask both their term and their update with "
        f"jnp.where. Groups affected: {is_affected.sum():,}."
    )


def _flag_out_of_bounds_groups(builder: BlockBuilder, block: Block, site_mask: np.ndarray) -> np.ndarray:
    """Return whether each group's terms depend on an out-of-bounds index at the index sites in `site_mask`."""
    replacement_sets = [np.where(site_mask, index, UNCHANGED_INDEX) for index in REPLACEMENT_INDICES]
    terms, *replaced_terms = builder.probe_index_replacements(block, [None, *replacement_sets])
    return np.any([flag_changed_groups(terms, other_terms) for other_terms in replaced_terms], axis=0)


def _find_out_of_bounds_position(builder: BlockBuilder, block: Block, site_mask: np.ndarray, codes: np.ndarray) -> int:
    """Return the position of the first row of a group whose out-of-bounds index changes a term.

    The search is a bisection on the length of a prefix of the group, which is followed by copies of a valid row.

    Args:
        builder: The builder of `block`.
        block: A block of that one group.
        site_mask: True for the index site to test.
        codes: The group's values in a column of that site. The valid row is sought among their first occurrences.
    """
    positions = np.arange(block.likelihood.row_count)

    def build_prefix_block(last_position: int, fill_position: int) -> Block:
        row_indices = builder.groups.get_row_indices(
            block.group_ids, np.where(positions <= last_position, positions, fill_position)
        )
        return replace(block, data=builder.gather_columns(block.likelihood, row_indices))

    def is_affected(test_block: Block) -> bool:
        return bool(_flag_out_of_bounds_groups(builder, test_block, site_mask)[0])

    def is_valid_row(position: int) -> bool:
        repeated_row = build_prefix_block(-1, position)
        return bool(builder.probe_terms(repeated_row).any()) and not is_affected(repeated_row)

    candidate_positions = np.unique(codes, axis=0, return_index=True)[1][:MAX_CODE_COUNT].tolist()
    valid_position = next(filter(is_valid_row, candidate_positions), 0)
    return bisect.bisect_left(
        range(len(codes) - 1), True, key=lambda position: is_affected(build_prefix_block(position, valid_position))
    )


def warn_about_similar_levels(model: Model, groups: Groups) -> None:
    """Issue one warning for the levels in the formulas of `model` that are probably spellings of one label."""
    descriptions = dict.fromkeys(
        f"{' and '.join(map(repr, similar_levels))} in column {name!r}"
        for regression in model.regressions.values()
        for name, levels in (regression.encoding.column_types.items() if regression.encoding else ())
        if isinstance(levels, tuple) and name not in groups.by
        for similar_levels in find_similar_keys(np.array(levels, object))
    )
    if descriptions:
        groups.warn_once(
            "similar levels",
            "Levels that differ only in case, character width, spacing or a final period have separate coefficients: "
            f"{format_list(list(descriptions))}. To merge them, use one spelling.",
        )
