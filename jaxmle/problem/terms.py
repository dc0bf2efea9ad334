"""Evaluate the terms of a likelihood without derivatives, for validation and for `evaluate`."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jaxmle.backends.devices import select_devices
from jaxmle.problem.chunks import iterate_padded_chunks
from jaxmle.problem.likelihood import UNCHANGED_INDEX, Likelihood

#: The target number of entries in the largest array of one call, which limits memory use.
ENTRY_CHUNK_SIZE = 2**17
#: The most groups in one call. Every call is padded to the chunk size, so this limits the waste on a few groups.
MAX_GROUP_CHUNK_SIZE = 256
#: From this many groups, fewer and larger calls repay a second compilation.
LARGE_GROUP_COUNT = 2**14
#: The relative difference that rounding can cause between two evaluations of a term by the same program.
TERM_TOLERANCE = 1e-12


def evaluate_terms(
    likelihood: Likelihood,
    params: Mapping[str, np.ndarray],
    data: Sequence[np.ndarray],
    replacements: np.ndarray | None = None,
) -> np.ndarray:
    """Return the terms of `likelihood`, with shape (groups, points, terms).

    Args:
        likelihood: The program to evaluate.
        params: The value of each parameter, with the leading axes (groups, points).
        data: An array for each of `likelihood.columns`, with the leading axes (groups, rows).
        replacements: As for `Likelihood.compute_flat_terms`. By default, no index is replaced.
    """
    device = select_devices()[0]
    compute_terms = likelihood.cache.get_or_build(
        evaluate_terms,
        lambda: jax.jit(jax.vmap(jax.vmap(likelihood.compute_flat_terms, (0, None, None)), (0, 0, None))),
    )
    if replacements is None:
        replacements = np.full(len(likelihood.index_sites), UNCHANGED_INDEX)
    group_count, point_count = next(iter(params.values())).shape[:2]
    entries_per_group = max(point_count * likelihood.max_array_size, *(column[0].size for column in data), 1)
    max_chunk_size = LARGE_GROUP_COUNT if group_count >= LARGE_GROUP_COUNT else MAX_GROUP_CHUNK_SIZE
    chunk_size = max(1, min(max_chunk_size, ENTRY_CHUNK_SIZE // entries_per_group)) if group_count > 1 else 1
    terms = np.empty((group_count, point_count, likelihood.term_count))
    for padded_indices in iterate_padded_chunks(group_count, chunk_size):
        first, last = padded_indices[[0, -1]]
        indices = slice(first, last + 1) if last + 1 - first == chunk_size else padded_indices
        chunk_params = {name: value[indices] for name, value in params.items()}
        with jax.default_device(device):
            terms[indices] = compute_terms(chunk_params, [column[indices] for column in data], replacements)
    return terms


def flag_changed_groups(terms: np.ndarray, other_terms: np.ndarray) -> np.ndarray:
    """Return, for each group, whether two results of `evaluate_terms` differ by more than rounding error."""
    return ~np.isclose(terms, other_terms, rtol=TERM_TOLERANCE, atol=0, equal_nan=True).all((1, 2))
