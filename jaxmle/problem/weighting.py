"""Check that weighting a row's term equals repeating the row, and count the observations of weighted rows."""

from collections.abc import Hashable, Sequence

import numpy as np

from jaxmle.data import Groups, Table
from jaxmle.data.weights import cast_counts, read_weights
from jaxmle.errors import DataError, ModelError
from jaxmle.problem.blocks import Block, BlockBuilder
from jaxmle.problem.group_functions import map_groups
from jaxmle.problem.likelihood import trace_likelihood
from jaxmle.problem.masked_terms import count_table_row_observations
from jaxmle.problem.terms import evaluate_terms
from jaxmle.specification import Model, TrialModel

#: The number of groups whose rows are resampled. Dependence is a property of the model, so a sample shows it.
GROUP_SAMPLE_SIZE = 16
#: The row count of that resample, or one more if the groups have the same.
RESAMPLE_ROW_COUNT = 61
#: How far rounding can move a term between the programs for two row counts, relative to the term and in its own units.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-8, 1e-11
#: The key column of a table in which each row is a group.
ROW_KEY = "jaxmle row"

DEPENDENT_ROWS_MESSAGE = (
    "`weights` needs each row's term to depend on that row alone, since only then does a weight equal repeated rows. "
    "This log-likelihood reads other rows or the row count, as a sequential model or a column's mean does. Compute "
    "such values in the table, or multiply the terms by the weights in the likelihood and give the model `n_obs`."
)


def find_weightless_groups(groups: Groups, name: Hashable) -> dict[int, DataError]:
    """Validate the weights in column `name`, and return an error for each group in which all are zero."""
    totals = np.bincount(groups.row_group_ids, read_weights(groups, name))
    return {
        group_id: DataError(f"The weights in column {name!r} are all zero for {groups.describe_group(group_id)}.")
        for group_id in np.flatnonzero(totals == 0).tolist()
    }


def require_repeatable_rows(builder: BlockBuilder, group_ids: np.ndarray) -> None:
    """Raise `ModelError` unless rows keep their terms in a resample, of another length, from some of `group_ids`."""
    model, groups = builder.model.bind_weights(None), builder.groups
    if isinstance(model, TrialModel) and model.init is not None:
        raise ModelError(DEPENDENT_ROWS_MESSAGE)
    if not (lengths := groups.lengths[group_ids]).size:
        return
    row_count = int(lengths.max())
    resample_count = RESAMPLE_ROW_COUNT + (row_count == RESAMPLE_ROW_COUNT)
    try:
        original, resampled = (trace_likelihood(model, builder.schema, count) for count in (row_count, resample_count))
    except Exception as error:  # whatever the user's function raises for another length
        raise ModelError(DEPENDENT_ROWS_MESSAGE) from error
    if resampled.term_shape != (resample_count, *original.term_shape[1:]):
        raise ModelError(DEPENDENT_ROWS_MESSAGE)
    if resampled.has_independent_rows and original.operations == resampled.operations:
        return  # which spares two compilations

    block = builder.build_block(group_ids[lengths == row_count][:GROUP_SAMPLE_SIZE], row_count).remove_weights()
    positions, params = (
        np.random.default_rng(0).integers(row_count, size=resample_count),
        builder.sample_probe_points(block),
    )
    data = builder.gather_columns(resampled, groups.get_row_indices(block.group_ids, positions))
    terms, actual = evaluate_terms(original, params, block.data), evaluate_terms(resampled, params, data)
    expected = terms.reshape(*terms.shape[:2], row_count, -1)[:, :, positions].reshape(actual.shape)
    if not np.allclose(actual, expected, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE, equal_nan=True):
        raise ModelError(DEPENDENT_ROWS_MESSAGE)


def count_weighted_observations(
    builder: BlockBuilder, blocks: Sequence[Block], response_counts: np.ndarray | None
) -> np.ndarray:
    """Return each group's sum over its rows of the weight times the observation count, with shape (groups,)."""
    model, groups, row_counts = builder.model, builder.groups, response_counts
    if row_counts is None:
        row_counts = (
            _apply_n_obs_to_rows(model, groups) if model.n_obs else count_table_row_observations(builder, blocks)
        )
    return cast_counts(np.bincount(groups.row_group_ids, row_counts * read_weights(groups, model.weights)))


def _apply_n_obs_to_rows(model: Model, groups: Groups) -> np.ndarray:
    """Return `model.n_obs` of each row alone, or raise `ModelError` if those do not add up to that of the group."""
    assert model.n_obs is not None
    table = groups.table
    columns = {name: table.get_values(name) for name in table.readable_names} | {ROW_KEY: np.arange(table.row_count)}
    row_counts, group_counts = (
        map_groups(model, model.n_obs, units, (), "n_obs")[:, 0] for units in (Groups(Table(columns), ROW_KEY), groups)
    )
    if not np.allclose(np.bincount(groups.row_group_ids, row_counts), group_counts, equal_nan=True):
        raise ModelError(
            "With `weights`, the model's `n_obs` must be a sum over the rows, so that each can be weighted."
        )
    return row_counts
