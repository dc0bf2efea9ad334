"""The objective of a minibatch: an unbiased estimate of the whole one, from a sample of the rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jax import Array

from jaxmle.backends import Objective
from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.errors import ModelError
from jaxmle.optimizers.large_solvers import select_rows
from jaxmle.optimizers.protocol import Instance
from jaxmle.problem import Problem
from jaxmle.problem.blocks import Block
from jaxmle.problem.terms import evaluate_terms
from jaxmle.problem.tracing import summarize_exception
from jaxmle.runtime.batch import Batch
from jaxmle.runtime.objective import make_objective
from jaxmle.specification import Pytree

#: The standard deviation of the noise on a pytree's weights in the test of separability, so that none is zero.
WEIGHT_NOISE = 0.1
#: How far rounding can move a term between the programs for two row counts, relative to the term and in its own units.
TERM_TOLERANCE = 1e-8


def get_minibatch_objective(batch: Batch, batch_size: int) -> Objective:
    """Return an objective with the data of `batch.objective`. An instance's `target` is the seed and the step index."""
    likelihood, shared_count = batch.likelihood, batch.objective.shared_count
    if batch_size >= (row_count := likelihood.row_count):
        return batch.objective

    def build_objective() -> Objective:
        sample_likelihood = replace(likelihood.retrace(batch_size), factor=likelihood.factor * row_count / batch_size)
        objective = make_objective(sample_likelihood, batch.prior, batch.layout, batch.term_mask is not None)

        def compute_value(x: Array, instance: Instance, data: Sequence[Array]) -> Array:
            seed, step_index = instance.target
            rows = select_rows(seed, step_index, row_count, batch_size)
            sample = [array.at[rows].get(mode="promise_in_bounds") for array in data[shared_count:]]
            return objective.function(x, instance, [*data[:shared_count], *sample])

        return replace(objective, function=compute_value)

    return batch.objective.cache.get_or_build((get_minibatch_objective, batch_size), build_objective)


def require_separable_rows(problem: Problem, batch_size: int) -> None:
    """Raise `ModelError` unless the likelihood gives a row the same terms among `batch_size` rows as among others."""
    for block in problem.blocks:
        if block.likelihood.row_count > batch_size and (reason := _find_row_dependence(problem, block, batch_size)):
            raise ModelError(
                f"`batch_size` needs a log-likelihood with independent rows, but {reason}. Return one term for each "
                "row, which reads no other row, no statistic of a column and no state, or omit `batch_size`."
            )


def _find_row_dependence(problem: Problem, block: Block, batch_size: int) -> str:
    """Return how the terms of a shuffled sample of rows differ from those of a larger sample, or "" if they do not."""
    likelihood, rng = block.likelihood, np.random.default_rng(0)
    if likelihood.term_shape[:1] != (likelihood.row_count,):
        return f"its terms have shape {likelihood.term_shape} for {likelihood.row_count:,} rows"
    row_count = min(2 * batch_size + 1, likelihood.row_count)
    try:
        large_likelihood, small_likelihood = map(likelihood.retrace, (row_count, batch_size))
    except Exception as error:  # whatever the user's function raises for another length
        return f"for {batch_size:,} rows it raises {summarize_exception(error)}"
    block = block.take_groups(problem.groups.lengths[block.group_ids].argmax(keepdims=True))
    rows = np.sort(rng.choice(likelihood.row_count, row_count, replace=False))
    positions = rng.permutation(np.arange(1, row_count))[:batch_size]
    params = {
        name: values + WEIGHT_NOISE * rng.normal(size=values.shape) * isinstance(problem.layout.params[name], Pytree)
        for name, values in problem.block_builder.sample_probe_points(block).items()
    }
    with use_standard_settings():
        expected, actual = (
            evaluate_terms(sample, params, [column[:, indices] for column in block.data]) / sample.factor
            for sample, indices in ((large_likelihood, rows), (small_likelihood, rows[positions]))
        )
    expected = expected.reshape(*expected.shape[:2], row_count, -1)[:, :, positions].reshape(*expected.shape[:2], -1)
    is_same = actual.shape == expected.shape and np.allclose(
        actual, expected, rtol=TERM_TOLERANCE, atol=TERM_TOLERANCE, equal_nan=True
    )
    return "" if is_same else "a row's term changes with the other rows"
