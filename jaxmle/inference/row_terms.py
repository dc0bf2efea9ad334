"""Check the assumptions of the sandwich estimator and of resampling about the log-likelihood's terms."""

from typing import Any

import numpy as np

from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.data import Groups
from jaxmle.data.weights import read_weights
from jaxmle.errors import DataError, ModelError
from jaxmle.problem import Problem
from jaxmle.problem.blocks import Block
from jaxmle.specification.arguments import is_name

#: The number of groups per block whose rows are permuted. Dependence is a property of the model, so a sample shows it.
PERMUTATION_SAMPLE_SIZE = 256
#: The relative change in a term that a permutation may cause, as it changes the rounding of sums over rows.
PERMUTATION_RELATIVE_TOLERANCE = 1e-8
#: The rounding error in a sum of weights that were normalized to 1, and so count as one observation.
WEIGHT_SUM_TOLERANCE = 1e-9


def find_clusters(problem: Problem, column: Any, method_label: str) -> tuple[Groups | None, np.ndarray]:
    """Return the clusters by `column` within each group, and whether each group has more than one.

    If `column` is None there are no clusters, and each observation counts as one.

    Raises:
        DataError: If no group has more than one. `method_label` begins the message.
    """
    groups, clusters = problem.groups, None
    if column is None:
        counts: np.ndarray = np.bincount(groups.row_group_ids, read_weights(groups, problem.model.weights))
    else:
        if not is_name(column):
            raise ModelError(
                f"`cluster` must be the name of one column, not {column!r}. To cross two, join them into one."
            )
        clusters = Groups(groups.table, [*groups.by, column])
        counts = np.bincount(groups.row_group_ids[clusters.row_order[clusters.offsets]])
    if not (has_several := counts > 1 + WEIGHT_SUM_TOLERANCE).any():
        units = f"clusters by {column!r}" if clusters else "rows" if problem.model.weights is None else "observations"
        raise DataError(f"{method_label} needs several {units} in a group, but no group has more than one.")
    return clusters, has_several


def require_one_term_per_row(problem: Problem, method_label: str) -> None:
    """Raise `ModelError` unless the log-likelihood has a term for each row. `method_label` begins the message."""
    for block in problem.blocks:
        likelihood = block.likelihood
        if likelihood.returns_scalar or likelihood.term_shape[0] != likelihood.row_count:
            actual = (
                "one scalar"
                if likelihood.returns_scalar
                else f"{likelihood.term_shape[0]} terms for {likelihood.row_count} rows"
            )
            raise ModelError(
                f"{method_label} needs one term per row, but the log-likelihood returns {actual}. Return the terms "
                "without summing them, with zero for a row that is not scored, or give the model `simulate` and use "
                "the parametric bootstrap."
            )


def require_independent_rows(problem: Problem) -> None:
    """Raise `ModelError` unless a permutation of each group's rows permutes their terms in the same way."""
    block_builder, rng = problem.block_builder, np.random.default_rng(0)
    for block in problem.blocks:
        sample = block.take_groups(np.arange(min(len(block.group_ids), PERMUTATION_SAMPLE_SIZE)))
        likelihood, row_count = sample.likelihood, sample.likelihood.row_count
        is_padding = np.arange(row_count) >= problem.groups.lengths[sample.group_ids, None]
        order = np.argsort(np.where(is_padding, np.inf, rng.random(is_padding.shape)), axis=1, kind="stable")
        permuted_data = block_builder.gather_columns(
            likelihood, problem.groups.get_row_indices(sample.group_ids, order)
        )
        with use_standard_settings():
            terms = block_builder.probe_terms(sample)
            permuted_terms = block_builder.probe_terms(
                Block(likelihood, sample.group_ids, permuted_data, sample.term_counts)
            )
        shape = (*terms.shape[:2], row_count, -1)  # groups, points, rows, terms of a row
        expected = np.take_along_axis(terms.reshape(shape), order[:, None, :, None], 2)
        if not np.allclose(
            expected, permuted_terms.reshape(shape), rtol=PERMUTATION_RELATIVE_TOLERANCE, equal_nan=True
        ):
            raise ModelError(
                "A row's term depends on other rows, as in a sequential model, so rows cannot be resampled. "
                "Give the model `simulate` and use the parametric bootstrap."
            )
