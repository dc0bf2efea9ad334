"""Report simulated values that come from no valid distribution. A discrete sampler gives those for a NaN parameter."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.data import Groups
from jaxmle.errors import DataError, ModelError, format_list
from jaxmle.problem import make_problem
from jaxmle.problem.row_evaluation import RowOutputs
from jaxmle.problem.terms import evaluate_terms
from jaxmle.specification import Model
from jaxmle.specification.trial import DrawError

#: The key column of the table in which each simulated data set is a group.
DATA_SET_KEY = "jaxmle data set"
REMEDY_MESSAGE = "Check the model's formulas at these parameter values."


def split_draw_flags(rows: RowOutputs) -> tuple[RowOutputs, dict[Any, np.ndarray]]:
    """Return `rows` without the columns of `Trial.draw_flags`, and those columns."""
    flags = {
        key: mask for key, mask in rows.columns.items() if isinstance(key, tuple) and isinstance(key[0], DrawError)
    }
    columns, depends_on_missing = (
        {key: values for key, values in outputs.items() if key not in flags}
        for outputs in (rows.columns, rows.depends_on_missing)
    )
    return rows._replace(columns=columns, depends_on_missing=depends_on_missing), flags


def report_draw_errors(groups: Groups, rows: RowOutputs, flags: Mapping[Any, np.ndarray]) -> None:
    """Raise `ModelError` for invalid logits, and warn about invalid samples. `flags` are from `split_draw_flags`."""
    for (error, name), mask in flags.items():
        if not mask.any():
            continue
        location = _describe_rows(groups, rows, mask)
        if error == DrawError.INVALID_LOGITS:
            raise ModelError(
                f"Cannot draw {name!r} in {location}: a logit is NaN or +inf, or that of every available option is "
                f"-inf. {REMEDY_MESSAGE}"
            )
        warnings.warn(
            f"The draw of {name!r} is a missing value in {location}: the sample is not finite, or its `log_prob` is "
            f"NaN or -inf. {REMEDY_MESSAGE}",
            stacklevel=4,
        )


def warn_about_invalid_draws(
    model: Model, groups: Groups, group_ids: np.ndarray, params: Mapping[str, np.ndarray], rows: RowOutputs
) -> None:
    """Warn if the `simulate` of `model` drew NaN, or discrete values at which the log-likelihood is NaN or -inf.

    `rows` are the draws, and the other arguments are those of `draw_rows`.
    """
    discrete_names: list[Hashable] = []
    for name, values in rows.columns.items():
        is_missing = np.isnan(values).reshape(len(values), -1).any(1)
        if is_missing.any() and name in groups.table:  # `simulate` may keep the table's own missing values
            was_missing = np.isnan(groups.table.get_numbers(name))[rows.row_indices]
            is_missing &= ~was_missing.reshape(len(values), -1).any(1)
        if is_missing.any():
            location = _describe_rows(groups, rows, is_missing)
            warnings.warn(f"The draw of {name!r} is NaN in {location}. {REMEDY_MESSAGE}", stacklevel=4)
            return
        if values.dtype.kind != "f" or (values == np.round(values)).all():
            discrete_names.append(name)
    if discrete_names and (mask := _find_impossible_rows(model, groups, group_ids, params, rows)).any():
        warnings.warn(
            f"The draws of {format_list(list(map(repr, discrete_names)))} may be invalid in "
            f"{_describe_rows(groups, rows, mask)}, as their log-likelihood is NaN or -inf. {REMEDY_MESSAGE}",
            stacklevel=4,
        )


def _find_impossible_rows(
    model: Model, groups: Groups, group_ids: np.ndarray, params: Mapping[str, np.ndarray], rows: RowOutputs
) -> np.ndarray:
    """Return a mask of the simulated `rows` whose term is NaN or -inf. Without a term per row, all of a data set's."""
    table = {name: groups.table.get_values(name)[rows.row_indices] for name in groups.table.readable_names}
    table |= rows.columns | {DATA_SET_KEY: np.repeat(np.arange(len(group_ids)), groups.lengths[group_ids])}
    mask = np.zeros(len(rows.row_indices), bool)
    try:
        problem = make_problem(model, table, [DATA_SET_KEY], is_validated=True)
    except DataError, ModelError:  # a design need not have the columns that only the likelihood reads
        return mask
    is_impossible = ~(problem.compute_loglik(np.arange(len(group_ids)), params) > -np.inf)
    for full_block in problem.blocks:
        block = full_block.take_groups(is_impossible[full_block.group_ids])
        if not (data_set_ids := block.group_ids).size:
            continue
        positions = np.arange(block.likelihood.row_count)
        is_flagged = positions < problem.groups.lengths[data_set_ids, None]
        if block.likelihood.term_shape[:1] == positions.shape:
            with use_standard_settings():
                block_params = {name: values[data_set_ids, None] for name, values in params.items()}
                terms = evaluate_terms(block.likelihood, block_params, block.data)
            is_flagged &= ~(terms > -np.inf).reshape(*is_flagged.shape, -1).all(2)
        mask[problem.groups.get_row_indices(data_set_ids, positions)[is_flagged]] = True
    return mask


def _describe_rows(groups: Groups, rows: RowOutputs, mask: np.ndarray) -> str:
    """Return the location in the design of the first of the simulated `rows` in `mask`, and their count."""
    return f"{groups.describe_row(rows.row_indices[mask.argmax()])} (simulated rows affected: {mask.sum():,})"
