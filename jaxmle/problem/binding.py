"""Bind a model to a table."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmle.backends import Backend, require_backend
from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.data import ArrayBatch, Groups, Table
from jaxmle.data.array_groups import group_rows
from jaxmle.data.groups import KeyNames
from jaxmle.data.rows import broadcast_if_constant, collapse_broadcast_axes
from jaxmle.data.weights import cast_counts, remove_zero_weights
from jaxmle.errors import DataError, ModelError
from jaxmle.problem.blocks import Block, BlockBuilder
from jaxmle.problem.collinearity import require_independent_terms
from jaxmle.problem.empty_rows import find_missing_observations
from jaxmle.problem.group_functions import map_groups
from jaxmle.problem.masked_terms import count_block_observations
from jaxmle.problem.padding import build_blocks
from jaxmle.problem.prior import trace_prior
from jaxmle.problem.problem import ABSENT_LEVEL_VALUE, GroupErrors, Problem
from jaxmle.problem.row_evaluation import evaluate_rows
from jaxmle.problem.schema import infer_schema
from jaxmle.problem.start_functions import StartFunctions
from jaxmle.problem.start_sampling import StartSampler
from jaxmle.problem.validation import (
    find_missing_value_errors,
    reject_boolean_selection,
    validate_external_inputs,
    validate_indices,
    validate_varied_params,
    warn_about_precision_loss,
    warn_about_similar_levels,
)
from jaxmle.problem.weighting import count_weighted_observations, find_weightless_groups, require_repeatable_rows
from jaxmle.specification import Model, TrialModel


def bind_table(model: Model, data: Any, by: KeyNames, has_responses: bool = True) -> tuple[Model, Groups]:
    """Return `model` with the levels of the table `data`, and the table's groups with the columns that it derives.

    Unless `has_responses`, only the design columns are read. The returned model has no weights. Rows of weight zero are
    kept, unless one cannot be encoded, as for a level that occurs in no other row.
    """
    try:
        model, groups = _bind_rows(model.bind_weights(None), data, by, has_responses)
    except DataError:
        if model.weights is None or isinstance(data, ArrayBatch) or model.weights not in Table(data):
            raise
        model, groups = _bind_rows(model, data, by, has_responses)
        return model.bind_weights(None), groups
    groups.warn_about_similar_keys()
    return model, _restore_missing_observations(
        model, data, groups, allows_covariates=False
    ) if has_responses else groups


def _bind_rows(
    model: Model, data: Any, by: KeyNames, has_responses: bool = True, dropped_rows: np.ndarray | None = None
) -> tuple[Model, Groups]:
    groups = group_rows(data, by, dropped_rows)
    if model.weights is not None:
        groups = remove_zero_weights(data, groups, model.weights)
    model = model.bind_levels(groups.table)
    model.derive_columns(groups, has_responses)
    return model, groups


def _restore_missing_observations(model: Model, data: Any, groups: Groups, allows_covariates: bool) -> Groups:
    """Return `groups` with the empty rows that `find_missing_observations` selects, or `groups` itself if none."""
    empty_rows = groups.table.dropped_rows
    if model.weights is not None:  # rows are independent, so a missing one changes no other term
        return groups
    if empty_rows.size and (rows := find_missing_observations(model, data, groups, allows_covariates)).size:
        return _bind_rows(model, data, groups.by, dropped_rows=np.setdiff1d(empty_rows, rows))[1]
    return groups


def require_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise ModelError(f"Expected a Model, not a {type(model).__name__}: use Model(loglik, params).")
    return model


def make_problem(
    model: Model,
    data: Any,
    by: KeyNames,
    seed: int = 0,
    is_validated: bool = False,
    backend: Backend = "auto",
    reports_keys: bool = True,
) -> Problem:
    """Bind `model` to the table `data`, and validate the two together: `bind_groups` and then `build_problem`."""
    backend = require_backend(backend)
    return build_problem(*bind_groups(model, data, by, is_validated, reports_keys), seed, is_validated, backend)


def bind_groups(
    model: Model, data: Any, by: KeyNames, is_validated: bool = False, reports_keys: bool = True
) -> tuple[Model, Groups]:
    """Return `model` with the levels of `data`, a table or an `ArrayBatch`, and the groups to fit it to.

    It warns about similar keys, if `reports_keys` and not `is_validated`.
    """
    has_new_terms = not all(regression.is_bound for regression in require_model(model).regressions.values())
    model, compact_groups = _bind_rows(model.refresh_cache(), data, by)
    if has_new_terms:
        require_independent_terms(model, compact_groups)
    if reports_keys and not is_validated:
        compact_groups.warn_about_similar_keys()
        if has_new_terms:
            warn_about_similar_levels(model, compact_groups)
    groups = _restore_missing_observations(model, data, compact_groups, allows_covariates=True)
    if groups is not compact_groups:  # the model may need a covariate that the restored rows lack
        safe_groups = _restore_missing_observations(model, data, compact_groups, allows_covariates=False)
        if safe_groups is compact_groups and _assemble_problem(model, groups, 0, is_validated, "auto").group_errors:
            return model, safe_groups
    return model, groups


def build_problem(
    model: Model, groups: Groups, seed: int = 0, is_validated: bool = False, backend: Backend = "auto"
) -> Problem:
    """Return the problem for a `model` and `groups` from `bind_groups`, or for a subset from `groups.take`.

    An error that affects the whole table is raised. One that affects only some groups is recorded, and those groups
    are left out of the blocks. With `is_validated`, an earlier problem has passed the checks of the indices, of the
    responses and of the varied parameters, so those are skipped, as are the warnings. Several threads may build
    subsets at once: they share their traces, and each warning is issued once.
    """
    problem = _assemble_problem(model, groups, seed, is_validated, require_backend(backend))
    if not is_validated:
        warn_about_precision_loss(problem.block_builder)
    return problem


def _assemble_problem(model: Model, groups: Groups, seed: int, is_validated: bool, backend: Backend) -> Problem:
    absent_masks = find_absent_levels(model, groups)
    errors: dict[int, DataError | ModelError] = {}
    if model.weights is not None:
        errors |= find_weightless_groups(groups, model.weights)
    with use_standard_settings():
        schema = infer_schema(model, groups.table, groups.root.max_length)
        prior, response_counts = trace_prior(model), None
        if isinstance(model, TrialModel) and not is_validated:
            response_counts = _count_responses(model, groups)
            errors |= _find_unscored_groups(groups, response_counts)
        lower, upper = _compute_bounds(model, groups, absent_masks)
        errors |= _find_invalid_bounds(model, groups, lower, upper)
        builder = BlockBuilder(model, schema, groups, lower, upper)
        validate_external_inputs(builder, backend)
        reject_boolean_selection(builder)
        if model.weights is not None and not is_validated:
            require_repeatable_rows(builder, _list_valid_groups(groups, errors))
        blocks, length_errors = build_blocks(builder, _list_valid_groups(groups, errors))
        errors |= length_errors
        for block in blocks:
            errors |= find_missing_value_errors(builder, block)
            if not is_validated:
                validate_indices(builder, block)
        if blocks and not is_validated:
            validate_varied_params(builder, blocks[0].remove_weights())
        blocks = [valid_block for block in blocks if (valid_block := block.exclude_groups(list(errors))).group_ids.size]
        start_functions = StartFunctions(model, groups)
        return Problem(
            model=model,
            groups=groups,
            backend=backend,
            prior=prior,
            lower=lower,
            upper=upper,
            absent_levels=absent_masks,
            response_counts=response_counts,
            n_obs=_count_observations(builder, blocks, response_counts),
            block_builder=builder,
            start_functions=start_functions,
            start_sampler=StartSampler(
                model.layout, lower, upper, groups, builder.float_columns, seed, start_functions or None
            ),
            blocks=tuple(blocks),
            valid_groups=_list_valid_groups(groups, errors),
            group_errors=errors,
        )


def find_absent_levels(model: Model, groups: Groups) -> dict[str, np.ndarray]:
    """Return, for each level or term of a varied parameter that some of `groups` lack, a mask of those groups."""
    masks: dict[str, np.ndarray] = {}
    for name, variation in model.varied.items():
        is_absent = variation.find_absent_members(name, groups)
        masks |= {
            member: mask for member, mask in zip(model.expand_param_name(name), is_absent, strict=True) if mask.any()
        }
    return masks


def _list_valid_groups(groups: Groups, errors: GroupErrors) -> np.ndarray:
    group_ids = np.arange(len(groups))
    return np.delete(group_ids, np.fromiter(errors, int)) if errors else group_ids


def _compute_bounds(
    model: Model, groups: Groups, absent_masks: Mapping[str, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and the upper bounds, with shape (groups, coordinates). They fix each absent level."""
    params = model.layout.coordinate_params.values()
    is_shared = not absent_masks and not any(callable(param.lower) or callable(param.upper) for param in params)
    lower, upper = (np.tile(side, (1 if is_shared else len(groups), 1)) for side in model.layout.limits)
    for name, part in model.layout.coordinate_slices.items():
        param = model.layout.coordinate_params[name]
        for bounds, bound in ((lower, param.lower), (upper, param.upper)):
            if callable(bound):
                bounds[:, part] = map_groups(model, bound, groups, param.dims, f"a bound of parameter {name!r}")
        if param.log:
            lower[:, part] = np.maximum(lower[:, part], 0)
        if name in absent_masks:
            entries = absent_masks[name], part
            lower[entries] = upper[entries] = np.clip(ABSENT_LEVEL_VALUE, lower[entries], upper[entries])
    shape = len(groups), model.layout.coordinate_count
    return np.broadcast_to(lower, shape), np.broadcast_to(upper, shape)


def _find_invalid_bounds(model: Model, groups: Groups, lower: np.ndarray, upper: np.ndarray) -> GroupErrors:
    """Return an error for each group that has a coordinate with no finite value between `lower` and `upper`."""
    errors = {}
    lower, upper = map(collapse_broadcast_axes, (lower, upper))  # constant bounds are valid
    for group_id, index in np.argwhere(~((lower <= upper) & (lower < np.inf) & (upper > -np.inf))).tolist():
        name = next(name for name, part in model.layout.coordinate_slices.items() if index < part.stop)
        errors[group_id] = DataError(
            f"For {groups.describe_group(group_id)}, the bounds of parameter {name!r} are invalid: "
            f"lower={lower[group_id, index]}, upper={upper[group_id, index]}. Check the columns that they read for "
            "missing values or outliers."
        )
    return errors


def _count_responses(model: TrialModel, groups: Groups) -> np.ndarray:
    """Validate the responses against the task, and return how many each row of the table scores."""
    params = {name: np.zeros((len(groups), *spec.dims)) for name, spec in model.params.items()}
    audit = evaluate_rows(model, model.audit_trials, groups, np.arange(len(groups)), params)
    table_order = np.argsort(audit.row_indices)
    return model.count_scored_responses(groups, {name: values[table_order] for name, values in audit.columns.items()})


def _find_unscored_groups(groups: Groups, response_counts: np.ndarray) -> GroupErrors:
    group_ids = np.flatnonzero(np.bincount(groups.row_group_ids, response_counts) == 0).tolist()
    return {
        group_id: DataError(f"There is no scored response for {groups.describe_group(group_id)}.")
        for group_id in group_ids
    }


def _count_observations(builder: BlockBuilder, blocks: list[Block], response_counts: np.ndarray | None) -> np.ndarray:
    """Return each group's count of responses, or else its `model.n_obs`, or else its unmasked terms or rows."""
    model, groups = builder.model, builder.groups
    if model.weights is not None:
        return count_weighted_observations(builder, blocks, response_counts)
    if response_counts is not None:
        return np.bincount(groups.row_group_ids, response_counts).astype(int)
    if model.n_obs is not None:
        return cast_counts(map_groups(model, model.n_obs, groups, (), "n_obs")[:, 0])
    if len(blocks) == 1 and len(blocks[0].group_ids) == len(groups):
        return broadcast_if_constant(count_block_observations(builder, blocks[0]))
    counts = groups.lengths.copy()
    for block in blocks:
        counts[block.group_ids] = count_block_observations(builder, block)
    return broadcast_if_constant(counts)
