"""Split a long group's objective into blocks of rows that fit the cache, for the xla back end on a CPU.

The gradient of a function of `x @ b` then reads `x` from memory once and not twice, and its Hessian makes no array of
the size of `x`.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from jaxmle.backends import Objective
from jaxmle.optimizers.protocol import Instance
from jaxmle.problem.likelihood import Likelihood
from jaxmle.runtime.batch import Batch
from jaxmle.runtime.objective import make_objective

#: The fewest data elements of a group that is split. Fewer, which is 8 MB, stay in the cache anyway.
MIN_SPLIT_SIZE = 2**20
#: The data elements of a block: 256 kB, so that a few arrays of its size fit a core's own cache.
BLOCK_SIZE = 2**15
#: The fewest rows of a block, so that its matrix products are efficient.
MIN_BLOCK_ROWS = 256


def get_blocked_objective(batch: Batch) -> Objective:
    """Return `batch.objective` as a sum over blocks, if reading its data is what takes the time, or else unchanged."""
    likelihood, data_size = batch.likelihood, batch.elements_per_group
    if data_size < MIN_SPLIT_SIZE or 2 * likelihood.max_array_size > data_size:
        return batch.objective
    return batch.objective.cache.get_or_build(get_blocked_objective, lambda: _split_objective(batch))


def _split_objective(batch: Batch) -> Objective:
    likelihood, shared_count, is_masked = batch.likelihood, batch.objective.shared_count, batch.term_mask is not None
    row_count = likelihood.row_count
    block_length = max(BLOCK_SIZE * row_count // batch.elements_per_group, MIN_BLOCK_ROWS)
    if 2 * block_length > row_count or (block_likelihood := _retrace_rows(likelihood, block_length)) is None:
        return batch.objective
    # Each block has the whole prior, so the objective is the mean of the blocks' own.
    block_count = -(-row_count // block_length)
    block_likelihood = replace(block_likelihood, factor=likelihood.factor * block_count)
    objective = make_objective(block_likelihood, batch.prior, batch.layout, is_masked=True)

    def slice_block(data: Sequence[Array], block_index: Array) -> list[Array]:
        """Return the data of one block. The last overlaps the one before it, and masks the rows that they share."""
        start = jnp.minimum(block_index * block_length, row_count - block_length)
        arrays = [lax.dynamic_slice_in_dim(array, start, block_length) for array in data[shared_count:]]
        is_new = start + jnp.arange(block_length) >= block_index * block_length
        is_new = jnp.expand_dims(is_new, tuple(range(1, len(likelihood.term_shape))))
        mask = is_new * arrays.pop() if is_masked else is_new
        return [*data[:shared_count], *arrays, mask]

    def compute_value(x: Array, instance: Instance, data: Sequence[Array]) -> Array:
        return objective.function(x, instance, data) / block_count

    return replace(objective, function=compute_value, block_count=block_count, slice_block=slice_block)


def _retrace_rows(likelihood: Likelihood, row_count: int) -> Likelihood | None:
    """Return `likelihood` for `row_count` rows, if that provably gives each row the same terms."""
    if not likelihood.has_independent_rows:
        return None
    try:
        other = likelihood.retrace(row_count)
    except Exception:  # whatever the user's function raises for another length
        return None
    return other if other.operations == likelihood.operations else None
