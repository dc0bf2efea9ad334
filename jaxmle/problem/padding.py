"""Pad groups of different lengths to a few common row counts, but only where that changes no term.

Each row count costs a compilation. Padding would change the value of a likelihood that accumulates its own sum, or
reads a column's length or mean, so a padded block is tested before it is used.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jaxmle.compiler.jax_compat import Literal
from jaxmle.compiler.tracing.jaxprs import iterate_equations
from jaxmle.data.rows import collapse_broadcast_axes, get_rows
from jaxmle.errors import DataError
from jaxmle.problem.blocks import Block, BlockBuilder
from jaxmle.problem.likelihood import Likelihood, reads_row_count, trace_likelihood
from jaxmle.problem.schema import convert_trace_error
from jaxmle.problem.terms import flag_changed_groups

#: The padding that takes about as long to fit as a compilation, in rows times the square of the coordinate count.
MAX_PADDING_COST = 400_000
#: That cost counts at most this many coordinates, so that a large model does not get a block for every length.
MAX_COST_COORDINATES = 8
#: A group with at least this fraction of a block's rows is always padded: a block of its own could save only the rest.
ALWAYS_PADDED_FRACTION = 0.8
#: More unpadded lengths than this are slow enough to compile that a warning should give the cause.
LENGTH_COUNT_WARNING_THRESHOLD = 12
#: How far rounding can move a term between the programs for two row counts, relative to the term and in its own units.
PADDING_RELATIVE_TOLERANCE = 1e-10
PADDING_ABSOLUTE_TOLERANCE = 1e-13


def build_blocks(builder: BlockBuilder, group_ids: np.ndarray) -> tuple[list[Block], dict[int, DataError]]:
    """Return blocks that hold `group_ids`, and an error for each group whose length the likelihood rejects."""
    groups, blocks = builder.groups, []
    for min_length, row_count in _plan_padding(builder):
        lengths = groups.lengths[group_ids]
        is_member = (min_length <= lengths) & (lengths <= row_count)
        if (lengths[is_member] < row_count).any() and (block := _try_padding(builder, group_ids[is_member], row_count)):
            blocks.append(block)
            group_ids = group_ids[~is_member]

    lengths = get_rows(groups.lengths, group_ids)
    distinct_lengths = np.unique(collapse_broadcast_axes(lengths))
    if len(distinct_lengths) > LENGTH_COUNT_WARNING_THRESHOLD:
        groups.warn_once(
            build_blocks,
            f"The log-likelihood must be compiled for each of {len(distinct_lengths)} group lengths, which is slow. To "
            "let groups share a program, return one term per row, and read no column's length or summary statistic.",
        )
    errors: dict[int, DataError] = {}
    for length in distinct_lengths[::-1]:
        member_ids = group_ids[lengths == length] if len(distinct_lengths) > 1 else group_ids
        try:
            block = builder.build_block(member_ids, int(length))
            if not block.likelihood.term_count:
                raise ValueError("it returns no terms")
            blocks.append(block)
        except DataError:
            raise
        except Exception as error:
            reason = convert_trace_error(builder.model, error)
            for group_id in member_ids:
                errors[group_id] = DataError(f"{builder.groups.describe_group(group_id)} has {length} rows. {reason}")
    return blocks, errors


def _plan_padding(builder: BlockBuilder) -> Iterator[tuple[int, int]]:
    """Yield the shortest and the longest length of each set of lengths to pad to a common row count.

    Padding shorter ones would cost more than a compilation. The plan is that for all the groups of the input, so that
    every subset of them uses the same programs.
    """
    likelihood, (lengths, counts) = builder.longest_likelihood, builder.groups.root.length_counts
    # A likelihood with a term for all rows but k has none to mask, or no meaning, in a group of k rows or fewer.
    skipped_row_count = likelihood.row_count - likelihood.term_shape[0] if likelihood.term_shape else np.inf
    lengths, counts = get_rows((lengths, counts), lengths > skipped_row_count)
    cost_per_row = min(builder.model.layout.coordinate_count, MAX_COST_COORDINATES) ** 2
    while len(lengths) > 1:
        savings = np.cumsum(counts) * (lengths[-1] - lengths) * cost_per_row
        is_worth_splitting = (savings > MAX_PADDING_COST) & (lengths < ALWAYS_PADDED_FRACTION * lengths[-1])
        first_index = np.flatnonzero(is_worth_splitting)[-1] + 1 if is_worth_splitting.any() else 0
        yield int(lengths[first_index]), int(lengths[-1])
        lengths, counts = lengths[:first_index], counts[:first_index]


def _try_padding(builder: BlockBuilder, group_ids: np.ndarray, row_count: int) -> Block | None:
    """Return `group_ids` as one block of `row_count` rows, or None if padding would change their terms."""
    block = builder.build_block(group_ids, row_count)
    if block.likelihood.has_independent_rows:  # so only the row count can matter, and a few groups show whether it does
        lengths = builder.groups.lengths[group_ids]
        indices = np.unique(lengths, return_index=True)[1]
        sample = block.take_groups(np.sort(indices) if reads_row_count(builder.model, builder.schema) else indices[:1])
        if _matches_unpadded_terms(builder, sample, builder.probe_terms(sample)):
            return block
    return block if _is_padding_harmless(builder, block) else None


def _is_padding_harmless(builder: BlockBuilder, block: Block) -> bool:
    unmasked_terms = builder.probe_terms(block, applies_mask=False)
    terms = np.where(np.arange(block.likelihood.term_count) < block.term_counts[:, None, None], unmasked_terms, 0)
    if (np.isfinite(terms).all(2) & ~np.isfinite(unmasked_terms).all(2)).any():
        return False  # a masked NaN would still reach the gradient
    if builder.model.is_causal:
        return True
    return _ignores_padding_values(builder, block, terms) and _matches_unpadded_terms(builder, block, terms)


def _ignores_padding_values(builder: BlockBuilder, block: Block, terms: np.ndarray) -> bool:
    """Return whether the probed `terms` of `block` are the same when every group is padded with random rows."""
    groups, positions = builder.groups, np.arange(block.likelihood.row_count)
    row_indices = groups.get_row_indices(block.group_ids, positions)
    random_indices = np.random.default_rng(0).integers(groups.table.row_count, size=row_indices.shape)
    is_padding = positions >= groups.lengths[block.group_ids, None]
    data = builder.gather_columns(block.likelihood, np.where(is_padding, random_indices, row_indices))
    return not flag_changed_groups(terms, builder.probe_terms(replace(block, data=data))).any()


def _matches_unpadded_terms(builder: BlockBuilder, block: Block, terms: np.ndarray) -> bool:
    """Return whether the probed `terms` of `block` are the same when a few test groups have no padding at all."""
    lengths, row_count = builder.groups.lengths[block.group_ids], block.likelihood.row_count
    # A test group needs a finite, nonzero term, so that a change would show.
    candidates = np.flatnonzero((np.isfinite(terms) & (terms != 0)).any((1, 2)) & (lengths < row_count))
    if not candidates.size:
        return False
    candidates = candidates[np.argsort(np.abs(lengths[candidates] - row_count / 2), kind="stable")]
    try:
        for index in _select_test_groups(builder, lengths, candidates):
            unpadded_block = builder.build_block(block.group_ids[[index]], int(lengths[index]))
            if unpadded_block.likelihood.term_count != block.term_counts[index] or not np.allclose(
                builder.probe_terms(unpadded_block),
                terms[[index], :, : block.term_counts[index]],
                rtol=PADDING_RELATIVE_TOLERANCE,
                atol=PADDING_ABSOLUTE_TOLERANCE,
                equal_nan=True,
            ):
                return False
    except Exception:  # the user's function rejects this length, which `build_blocks` reports for its groups
        return False
    return True


def _select_test_groups(builder: BlockBuilder, lengths: np.ndarray, candidates: np.ndarray) -> Iterator[int]:
    """Yield the first of `candidates`, which index `lengths`, and then one for each other traced program."""
    yield candidates[0]
    model, schema = builder.model, builder.schema
    if not reads_row_count(model, schema):
        return
    signatures = {_compute_signature(trace_likelihood(model, schema, int(lengths[candidates[0]])))}
    for index in candidates[np.unique(lengths[candidates], return_index=True)[1]]:
        if (signature := _compute_signature(trace_likelihood(model, schema, int(lengths[index])))) not in signatures:
            signatures.add(signature)
            yield index


def _compute_signature(likelihood: Likelihood) -> tuple[Any, ...]:
    """Return the program's operations and scalars, with a symbol for the row count and for the last row index."""
    symbols = {likelihood.row_count: "rows", likelihood.row_count - 1: "rows - 1"}
    constants = [const.tolist() for const in likelihood.program.consts if np.size(const) not in symbols]
    signature: list[Any] = [likelihood.factor, constants]
    for eqn in iterate_equations(likelihood.program.jaxpr):
        scalars = [np.asarray(atom.val).tolist() for atom in eqn.invars if isinstance(atom, Literal)]
        scalars += [option for option in eqn.params.values() if isinstance(option, int)]
        signature += [eqn.primitive.name, *(symbols.get(x, x) if isinstance(x, int) else x for x in scalars)]
    return tuple(map(repr, signature))
