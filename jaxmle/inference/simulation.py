"""Run a model forward at given parameters: simulate data, or record its latent variables."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.data import ArrayBatch, Groups
from jaxmle.data.array_groups import BatchGroups
from jaxmle.data.grouping import resolve_grouping
from jaxmle.data.groups import KeyNames
from jaxmle.errors import DataError, ModelError, format_list, require_count, require_seed, suggest_alternatives
from jaxmle.inference.batches import SHAPE_ARRAY_NAME, flatten_batch_params, match_fit_data
from jaxmle.inference.draw_checks import report_draw_errors, split_draw_flags, warn_about_invalid_draws
from jaxmle.problem.binding import bind_table, find_absent_levels
from jaxmle.problem.likelihood import trace_likelihood
from jaxmle.problem.row_evaluation import RowOutputs, evaluate_rows
from jaxmle.problem.schema import infer_schema
from jaxmle.problem.start_functions import StartFunctions
from jaxmle.problem.user_parameters import broadcast_params
from jaxmle.results import Fit
from jaxmle.results.population import HierarchicalFit
from jaxmle.results.wording import format_group_count
from jaxmle.specification import Model, TrialModel
from jaxmle.specification.arguments import list_names
from jaxmle.specification.layout import make_element_labels

#: The rows of a batch that are simulated at once. Their indices take 16 MB for each array.
BATCH_CHUNK_SIZE = 2**21


def simulate(
    source: Fit | HierarchicalFit | Model,
    design: Any = None,
    *,
    params: Any = None,
    by: KeyNames = None,
    batch_ndim: int | None = None,
    draws: int | None = None,
    keep: Sequence[Hashable] = (),
    seed: int = 0,
) -> Any:
    """Simulate a table or arrays from a model, with the data's own labels and ready for `fit`.

    Args:
        source: A fit, to simulate at its estimates, or a model. A hierarchical fit simulates at its subjects'
            estimates, or new subjects with `params=fit.draw_subjects(seed)`.
        design: A table of the columns that the model reads but does not draw. For a fit the default is its own
            table, in which missed trials stay missed.
        params: Each parameter's value, for all groups or with leading axes of groups, or a frame like `Fit.table`.
        by: The key column, or a list of the key columns, whose values identify the groups. For a fit the default is
            its own.
        batch_ndim: In place of `by`, the number of leading axes that index the groups in `design`, a dict of arrays.
            They broadcast with those of `params`. For a fit the default is its own.
        draws: The number of replicates of the study. They are numbered from 0 in a column called `draw`, or
            for arrays are a new first axis.
        keep: More columns to keep, which must not depend on the responses, such as a condition that only another
            candidate model reads.
        seed: The seed of the simulation.

    Returns:
        The design with the simulated columns. If it already had those, any column that may depend on them, such as a
        response time or a running score, is omitted. With `batch_ndim` it is a dict, whose simulated arrays have the
        batch axes and then the rows.
    """
    if not isinstance(source, Fit | HierarchicalFit | Model):
        raise ModelError(f"Expected a Model or the result of `fit`, not a {type(source).__name__}.")
    draw_count, has_responses = 1 if draws is None else require_count(draws, "draws"), design is None
    if isinstance(source, Model):
        if design is None:
            raise ModelError("To simulate from a model, give `design` and `params`.")
        model = source.refresh_cache()
    else:
        model = source.model.restore_snapshot()
        is_grouping_given = by is not None or batch_ndim is not None
        design = source.data if design is None else design if is_grouping_given else match_fit_data(source, design)
        by = by if is_grouping_given else list(source.by)
    if not model.can_simulate:
        raise ModelError("The model cannot simulate. Use Model(..., simulate=), or write it as a TrialModel.")
    design, by = resolve_grouping(design, by, batch_ndim)
    params, design = flatten_batch_params(model, params, design)
    model, groups = bind_table(model, design, by, has_responses)
    if params is None:
        params = {} if isinstance(source, Model) else get_estimates_for_groups(source, groups)
    group_params, valid_group_ids = _resolve_group_params(model, groups, params)
    kept_names, seed = list_names(keep, "`keep`"), require_seed(seed)
    if isinstance(groups, BatchGroups):
        drawn_arrays, design_names = _draw_arrays(model, groups, valid_group_ids, group_params, draw_count, seed)
        return _combine_arrays(design, [*design_names, *kept_names], drawn_arrays, draws is not None)

    group_ids = np.tile(valid_group_ids, draw_count)
    draw_indices = np.repeat(np.arange(draw_count), len(valid_group_ids))
    replicate_params = {name: values[group_ids] for name, values in group_params.items()}
    rows = draw_rows(model, groups, group_ids, replicate_params, draw_indices, seed)

    table, row_draw_indices = groups.table, np.repeat(draw_indices, groups.lengths[group_ids])
    order = np.argsort(row_draw_indices * table.row_count + rows.row_indices, kind="stable")
    row_indices = rows.row_indices[order]
    design_names = [*_select_design_columns(model, groups, rows), *kept_names]
    index_names = table.index_level_names if draws is None else []
    columns = {name: table.get_values(name)[row_indices] for name in design_names if name not in index_names}
    columns |= {name: values[order] for name, values in rows.columns.items()}
    columns = {name: columns[name] for name in [*table.readable_names, *columns] if name in columns}
    if draws is not None:
        if "draw" in columns:
            raise DataError("Rename the column 'draw': with `draws`, the result has a column of that name.")
        columns = {"draw": row_draw_indices[order]} | columns
    frame_columns = {name: values if values.ndim == 1 else list(values) for name, values in columns.items()}
    return pd.DataFrame(frame_columns, table.row_labels[row_indices] if draws is None else None)


def latents(
    fit: Fit | HierarchicalFit, at: Literal["estimate", "median"] | Mapping[str, Any] = "estimate"
) -> pd.DataFrame:
    """Compute the latent variables that a `TrialModel` passes to `t.record`, for each row of the fitted table.

    Args:
        fit: The result of `fit` or `fit_hierarchical`.
        at: Each group's own "estimate", the "median" of all groups' estimates, or given parameters. Regressors for
            imaging are more stable at the median.

    Returns:
        A frame on the table's index, with a column for each recorded scalar. An entry is NaN if it depends on a missing
        value, or if its group has no estimate. For arrays, the index has the batch axes and `row`.
    """
    if not isinstance(fit, Fit | HierarchicalFit) or not isinstance(model := fit.model.restore_snapshot(), TrialModel):
        raise ModelError("`latents` needs the fit of a TrialModel. If it was saved, give `load` the model and data.")
    if isinstance(at, str) and at not in ("estimate", "median"):
        raise ModelError(f'`at` must be "estimate", "median" or a dict of parameters, not {at!r}.')
    params, data = flatten_batch_params(model, at, fit.data)
    _, groups = bind_table(model, data, list(fit.by))
    if isinstance(at, str):
        params = get_estimates_for_groups(fit, groups) if at == "estimate" else _compute_median_params(fit)
    group_params, group_ids = _resolve_group_params(model, groups, params)
    valid_params = {name: values[group_ids] for name, values in group_params.items()}
    rows = evaluate_rows(model, model.compute_latents, groups, group_ids, valid_params)
    if not rows.columns:
        raise ModelError("The trial function records nothing. Call t.record(name=value) in it.")
    columns: dict[str, np.ndarray] = {}
    for name, values in rows.columns.items():
        element_columns = values.reshape(len(values), -1).T
        if rows.depends_on_missing:
            element_columns = np.where(rows.depends_on_missing[name], np.nan, element_columns)
        columns |= dict(zip(make_element_labels(str(name), values.shape[1:]), element_columns, strict=True))
    frame = groups.table.align_to_input(pd.DataFrame(columns, rows.row_indices))
    if isinstance(groups, BatchGroups):
        lengths = *data.batch_shape, data.row_count
        frame.index = pd.MultiIndex.from_product(list(map(range, lengths)), names=[*groups.by, "row"])
    return frame


def draw_rows(
    model: Model,
    groups: Groups,
    group_ids: np.ndarray,
    params: Mapping[str, np.ndarray],
    draw_indices: np.ndarray,
    seed: int,
) -> RowOutputs:
    """Simulate replicates of groups, and return the drawn columns with the data's own labels.

    Args:
        model: The model, bound to the table of `groups`.
        groups: The groups of the design.
        group_ids: The group of each replicate.
        params: Each parameter's values, with a leading axis of replicates.
        draw_indices: The index of each replicate among those of its group.
        seed: With a replicate's group key and draw index, it determines the random numbers.

    Raises:
        ModelError: If the logits of a choice define no distribution.

    Warns:
        UserWarning: If another draw is invalid, as for a NaN parameter of its distribution.
    """
    rows = evaluate_rows(model, model.draw_columns, groups, group_ids, params, draw_indices, seed)
    rows, draw_flags = split_draw_flags(rows)
    if conflicting_names := [name for name in model.design_columns if name in rows.columns]:
        raise ModelError(f"The model cannot draw {conflicting_names[0]!r}, as a parameter varies by that column.")
    for name, depends_on_missing in rows.depends_on_missing.items():
        if depends_on_missing.any():
            incomplete_names = [
                repr(column) for column in rows.input_names if np.isnan(groups.table.get_numbers(column)).any()
            ]
            raise DataError(
                f"The draw of {name!r} in {groups.describe_row(rows.row_indices[depends_on_missing.argmax()])} "
                f"depends on a missing value of {format_list(incomplete_names)}."
            )
    if isinstance(model, TrialModel):
        report_draw_errors(groups, rows, draw_flags)
    else:
        warn_about_invalid_draws(model, groups, group_ids, params, rows)
    return rows._replace(columns={name: model.decode_column(name, values) for name, values in rows.columns.items()})


def get_estimates_for_groups(fit: Fit | HierarchicalFit, groups: Groups) -> Mapping[str, np.ndarray] | pd.DataFrame:
    """Return the estimates as arrays if `groups` are the fit's own, and otherwise as a frame to join on the keys."""
    if isinstance(fit, HierarchicalFit):
        return fit.subjects
    if groups.by == list(fit.by) and groups.index.equals(fit.index):
        return fit.arrays.params
    return pd.DataFrame(fit.model.layout.make_packed_columns(fit.arrays.params), fit.index)


def _draw_arrays(
    model: Model,
    groups: BatchGroups,
    group_ids: np.ndarray,
    params: Mapping[str, np.ndarray],
    draw_count: int,
    seed: int,
) -> tuple[dict[Hashable, np.ndarray], list[Hashable]]:
    """Simulate the groups `group_ids` of a batch, in chunks. `params` have a leading axis of all its groups.

    Returns:
        The drawn arrays, with shape (draws, *batch_shape, rows, ...) and missing values in the other groups, and the
        names of the design's arrays that remain valid beside them.
    """
    batch, chunk_arrays, design_names = groups.table.batch, defaultdict(list), None
    chunk_size = max(BATCH_CHUNK_SIZE // (draw_count * batch.row_count), 1)
    for start in range(0, len(group_ids), chunk_size):
        chunk_ids = group_ids[start : start + chunk_size]
        chunk_groups = groups.take(chunk_ids)
        draw_indices, indices = np.indices((draw_count, len(chunk_ids))).reshape(2, -1)
        chunk_params = {name: values[chunk_ids[indices]] for name, values in params.items()}
        rows = draw_rows(model, chunk_groups, indices, chunk_params, draw_indices, seed)
        names = _select_design_columns(model, chunk_groups, rows)
        design_names = [name for name in names if design_names is None or name in design_names]
        for name, values in rows.columns.items():
            chunk_arrays[name].append(values.reshape(draw_count, len(chunk_ids), batch.row_count, *values.shape[1:]))
    arrays = {}
    for name in list(chunk_arrays):
        values = np.concatenate(chunk_arrays.pop(name), axis=1)
        if len(group_ids) < len(groups):
            valid_values, is_numeric = values, values.dtype.kind in "biuf"
            values = np.full((draw_count, len(groups), *values.shape[2:]), np.nan, float if is_numeric else object)
            values[:, group_ids] = valid_values
        arrays[name] = values.reshape(draw_count, *batch.batch_shape, *values.shape[2:])
    return arrays, design_names or []


def _combine_arrays(
    design: ArrayBatch, names: list[Hashable], drawn_arrays: Mapping[Hashable, np.ndarray], has_draw_axis: bool
) -> dict[Hashable, Any]:
    """Return the arrays `names` of `design`, and `drawn_arrays`. All have a first axis of draws, or none does."""
    if unknown_names := [name for name in names if name not in design and name not in design.key_names]:
        raise DataError(
            f"The design has no array {unknown_names[0]!r}. {suggest_alternatives(unknown_names[0], design)}"
        )
    arrays = {name: values for name, values in design.items() if name in names and name != SHAPE_ARRAY_NAME}
    if has_draw_axis:
        return {
            name: np.asanyarray(values)[None] if np.ndim(values) else values for name, values in arrays.items()
        } | dict(drawn_arrays)
    return arrays | {name: values[0] for name, values in drawn_arrays.items()}


def _compute_median_params(fit: Fit | HierarchicalFit) -> dict[str, np.ndarray]:
    """Return the median of the groups' estimates, skipping NaN. It is taken in coordinates, to keep constraints."""
    layout = fit.model.layout
    if not layout.free_labels:
        return {}
    if isinstance(fit, Fit):
        elements = layout.stack_elements(fit.arrays.params)
    else:
        elements = fit.subjects[layout.element_labels].to_numpy()
    median = pd.DataFrame(layout.compute_coordinates(elements)).median().to_numpy()
    return {name: values[0] for name, values in layout.unstack_elements(layout.compute_elements(median[None])).items()}


def _resolve_group_params(model: Model, groups: Groups, params: Any) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the user's `params` with a leading axis of groups, and the groups whose parameters are all finite.

    A warning counts the other groups. A level that a group lacks is set to zero.
    """
    group_params = broadcast_params(model, params, groups)
    for name, is_absent in find_absent_levels(model, groups).items():
        group_params[name] = np.where(is_absent, 0, group_params[name].T).T
    is_valid = np.all([np.isfinite(values).reshape(len(groups), -1).all(1) for values in group_params.values()], axis=0)
    if not is_valid.any():
        raise ModelError("The parameters must be finite, but every group has a NaN or infinite value.")
    if not is_valid.all():
        warnings.warn(
            f"{'Filled with NaN' if isinstance(groups, BatchGroups) else 'Omitted'} {(~is_valid).sum():,} of "
            f"{format_group_count(groups.by, len(groups))} whose parameters are not all finite, "
            f"first {groups.describe_group(int(is_valid.argmin()))}.",
            stacklevel=3,
        )
    return group_params, np.flatnonzero(is_valid)


def _select_design_columns(model: Model, groups: Groups, rows: RowOutputs) -> list[Hashable]:
    """Return the names of the table's columns that remain valid beside the simulated `rows`.

    If the table has earlier responses, those are only the columns that the model reads or that cannot depend on them.
    """
    table = groups.table
    names = [name for name in table.readable_names if name not in rows.columns]
    response_names = model.task.drawn_columns if isinstance(model, TrialModel) else list(rows.columns)
    if not any(name in table for name in response_names):
        return names
    input_names = {*groups.by, *rows.input_names, *model.design_columns, *_find_likelihood_columns(model, groups, rows)}
    return [
        name
        for name in names
        if name not in response_names and (name in input_names or _is_constant_or_counter(groups, name))
    ]


def _is_constant_or_counter(groups: Groups, name: Hashable) -> bool:
    """Return whether column `name` is constant within each group, or increases by one in each of a group's rows."""
    values = groups.table.get_values(name)[groups.row_order]
    if values.ndim > 1:
        return False
    is_same_group = np.diff(groups.row_group_ids[groups.row_order]) == 0
    is_counter = values.dtype.kind in "iuf" and (np.diff(values)[is_same_group] == 1).all()
    try:
        is_constant = not np.diff(pd.factorize(values)[0])[is_same_group].any()
    except TypeError:  # unhashable values, such as lists
        return False
    return bool(is_same_group.any() and (is_counter or is_constant))


def _find_likelihood_columns(model: Model, groups: Groups, rows: RowOutputs) -> set[Hashable]:
    """Return the columns that the likelihood, bounds, starts and `n_obs` read, in the first group of `rows`."""
    row_count = groups.lengths[groups.row_group_ids[rows.row_indices[0]]]
    sample = {name: groups.table.get_values(name)[rows.row_indices[:row_count]] for name in groups.table.readable_names}
    sample |= {name: values[:row_count] for name, values in rows.columns.items()}
    _, sample_groups = bind_table(model, sample, None)
    table = sample_groups.table
    with use_standard_settings():
        likelihood = trace_likelihood(model, infer_schema(model, table, table.row_count), table.row_count)
    group_data = sample_groups.get_group_data(0)
    bounds = [bound for box in model.layout.coordinate_params.values() for bound in (box.lower, box.upper)]
    for function in filter(callable, [*bounds, model.n_obs]):
        group_data.apply_function(function)
    start_functions = StartFunctions(model, sample_groups)
    start_columns = start_functions.trace_program(table.row_count).columns if start_functions else ()
    return {column.name for column in (*likelihood.columns, *start_columns)} | group_data.accessed_names
