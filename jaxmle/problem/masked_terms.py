"""Find the terms of a likelihood that the data mask, which are not observations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxmle.data.rows import get_rows
from jaxmle.problem.blocks import Block, BlockBuilder
from jaxmle.problem.terms import evaluate_terms

#: Terms per row. A likelihood with fewer is taken to aggregate rows, and not to skip the first ones.
MIN_TERMS_PER_ROW = 0.5
#: In log-likelihood units, the rounding error in the logarithm of probabilities that sum to 1. That is the term of a
#: hidden Markov model for a row with no observation.
ZERO_TOLERANCE = 1e-13


def count_block_observations(builder: BlockBuilder, block: Block) -> np.ndarray:
    """Return each group's count of unmasked terms, or if the likelihood returns a scalar, of unmasked rows."""
    block = _expose_terms(block)
    likelihood, is_masked = block.likelihood, _find_masked_terms(builder, block)
    if not likelihood.returns_scalar:
        return block.term_counts if is_masked is None else block.term_counts - is_masked.sum(1)
    lengths = get_rows(builder.groups.lengths, block.group_ids)
    if is_masked is None or not _has_row_terms(block):
        return lengths
    return lengths - is_masked.reshape(len(lengths), likelihood.term_shape[0], -1).all(2).sum(1)


def count_table_row_observations(builder: BlockBuilder, blocks: Sequence[Block]) -> np.ndarray:
    """Return the number of observations in each row of the table, ignoring weights. It is 1 outside `blocks`."""
    groups, counts = builder.groups, np.ones(builder.groups.table.row_count, int)
    for block in blocks:
        block_counts = _count_block_row_observations(builder, block.remove_weights())
        positions = np.arange(block.likelihood.row_count)
        is_data_row = positions < groups.lengths[block.group_ids, None]  # as opposed to padding
        counts[groups.get_row_indices(block.group_ids, positions)[is_data_row]] = block_counts[is_data_row]
    return counts


def _count_block_row_observations(builder: BlockBuilder, block: Block) -> np.ndarray:
    """Return the number of observations in each row of `block`, with shape (groups, rows).

    A likelihood with fewer terms than rows is assumed to skip the first rows of each group. If terms cannot be
    assigned to rows, each row counts once.
    """
    block = _expose_terms(block)
    likelihood, group_count = block.likelihood, len(block.group_ids)
    if not _has_row_terms(block):
        return np.ones((group_count, likelihood.row_count), int)
    is_masked = _find_masked_terms(builder, block)
    is_scored = np.ones((group_count, likelihood.term_count), bool) if is_masked is None else ~is_masked
    counts = is_scored.reshape(group_count, likelihood.term_shape[0], -1).sum(2)
    skipped_count = likelihood.row_count - likelihood.term_shape[0]
    return np.pad(counts > 0 if likelihood.returns_scalar else counts, ((0, 0), (skipped_count, 0)))


def _has_row_terms(block: Block) -> bool:
    term_shape, row_count = block.likelihood.term_shape, block.likelihood.row_count
    return bool(term_shape) and MIN_TERMS_PER_ROW * row_count <= term_shape[0] <= row_count


def _expose_terms(block: Block) -> Block:
    """Return `block` with a term for each row, if its only term is a function of sums over the rows."""
    if (likelihood := block.likelihood.summand_likelihood) is None:
        return block
    return replace(block, likelihood=likelihood, term_counts=np.full_like(block.term_counts, likelihood.row_count))


def _find_masked_terms(builder: BlockBuilder, block: Block) -> np.ndarray | None:
    """Return whether the data mask each term of `block`, with shape (groups, terms), or None if they cannot.

    A term can also be zero because its prediction is certain or exact, and two tests tell the cases apart. A term
    that `where` masks stays zero when the parameters are NaN. A term that is multiplied by a mask becomes nonzero
    through at most one column, which is one that can mask it.
    """
    likelihood = block.likelihood
    if not (masking_names := likelihood.get_masking_columns(block.data)):
        return None
    params = builder.sample_probe_points(block)

    def find_zero_terms(params: Mapping[str, np.ndarray], data: Sequence[np.ndarray]) -> np.ndarray:
        terms = evaluate_terms(likelihood, params, data)
        return np.asarray((np.abs(terms, out=terms) <= ZERO_TOLERANCE).all(1))

    is_zero = find_zero_terms(params, block.data) & (np.arange(likelihood.term_count) < block.term_counts[:, None])
    is_masked = np.zeros_like(is_zero)
    if is_zero.any() and "while" not in likelihood.primitive_names:  # a loop may never end on NaN
        is_masked = is_zero & find_zero_terms({name: np.nan * value for name, value in params.items()}, block.data)
    if (is_masked == is_zero).all():
        return is_masked
    # For each term, the number of columns whose minimum or maximum, put in every row, makes it nonzero.
    unmasking_counts = np.zeros(is_zero.shape, int)
    for index, column in enumerate(block.data):
        stays_zero = [
            find_zero_terms(
                params, (*block.data[:index], np.broadcast_to(extreme, column.shape), *block.data[index + 1 :])
            )
            for extreme in (np.fmin.reduce(column, None), np.fmax.reduce(column, None))
        ]
        unmasking_counts += ~np.all(stays_zero, axis=0)
        if likelihood.columns[index].name not in masking_names:
            is_zero &= np.all(stays_zero, axis=0)
    return is_masked | (is_zero & (unmasking_counts <= 1))
