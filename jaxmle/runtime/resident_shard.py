"""A shard whose arrays stay in the memory of the device that runs it, from one launch to the next."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmle.backends.devices import MIN_PADDED_LENGTH, compute_padded_length, upload_rows
from jaxmle.backends.native import launch, row_parallel
from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.optimizers.protocol import Solver, StoppingCriteria
from jaxmle.problem.start_functions import StartFunctions
from jaxmle.problem.start_sampling import GroupExtents, StartSampler
from jaxmle.runtime.engine import Engine, select_backend

#: The minimum length of a shard adds at most about this many array elements to its data: 16 MB of float64.
MAX_PADDING_SIZE = 2**21


def can_stay_on_device(engine: Engine) -> bool:
    """Return whether `engine` has one batch of short groups, which it searches with BFGS in native kernels on a GPU."""
    batch, device = engine.batches[0], engine.pool.devices[0]
    is_eligible = launch.uses_gpu(device) and len(engine.batches) == 1 and engine.optimizer is None
    is_long = batch.likelihood.row_count >= row_parallel.MIN_ROW_COUNT  # those may run on the CPU
    return is_eligible and not is_long and select_backend(batch, device) == "native"


class ResidentShard:
    """The one batch of `engine` and its `start_sampler`, which have an instance for each group.

    For native kernels on a GPU they hold JAX arrays, padded with copies of the last group to at least
    `min_length`. Otherwise they are unchanged. Unless `is_sampled`, the sampler need not be able to draw random starts.
    """

    def __init__(
        self, engine: Engine, start_sampler: StartSampler, is_sampled: bool = True, min_length: int = MIN_PADDED_LENGTH
    ) -> None:
        (batch,) = engine.batches
        self._engine, self._batch, self.start_sampler = engine, batch, start_sampler
        self.group_count, self._device = len(batch.instance_ids), None
        if can_stay_on_device(engine):
            self._device = engine.pool.get_next_device()
            self._min_length = min(min_length, MAX_PADDING_SIZE // max(batch.elements_per_group, 1))
            self._length = compute_padded_length(self.group_count, self._min_length)
            names = "data", "term_mask", "lower", "upper", "args"
            arrays = self.upload_rows({name: getattr(batch, name) for name in names})
            self._batch = replace(batch, data_indices=self.upload_rows(np.arange(self._length)), **arrays)
            self.start_sampler = self._upload_sampler(start_sampler, is_sampled)

    def run_jobs(
        self, solver: Solver, rows: Any, starts: Any, criteria: StoppingCriteria, job_count: int | None = None
    ) -> Any:
        """Return the result of a run from each of `starts`, in the group that is its entry of `rows`.

        Any jobs after the first `job_count` are padding, and need not run.
        """
        jobs = self._batch.make_jobs(starts, rows, criteria)
        table_cache = self._engine.table_caches[0] if self._device is None else None
        jobs = jobs._replace(table_cache=table_cache, unpadded_count=job_count)
        return self._engine.launch_jobs(solver, self._batch, jobs)[0]

    def upload_rows(self, tree: Any) -> Any:
        """Return `tree`, whose arrays have a row for each group, on the device."""
        return tree if self._device is None else upload_rows(tree, self._device, self._length)

    def upload_indices(self, rows: np.ndarray) -> Any:
        """Return the groups `rows` on the device, where the last may be repeated."""
        if self._device is None:
            return rows
        return upload_rows(rows, self._device, compute_padded_length(len(rows), self._min_length))

    def download_rows[Tree](self, tree: Tree) -> Tree:
        """Return `tree`, whose arrays have a row for each group, as NumPy arrays without the padding."""
        return jax.tree.map(lambda array: array[: self.group_count], jax.device_get(tree))

    def _upload_sampler(self, sampler: StartSampler, is_sampled: bool) -> StartSampler:
        start_values, extents, columns = self._upload_start_values(sampler.start_values), None, None
        if is_sampled:
            if not isinstance(sampler.groups, GroupExtents):
                sampler = replace(sampler, start_values=None).compute_arrays()
            extents = self.upload_rows(sampler.groups)
            if sampler.columns is not None:
                length = compute_padded_length(int(sampler.groups.lengths.sum()))
                columns = upload_rows(sampler.columns, self._device, length)
        lower, upper = self._batch.lower, self._batch.upper
        return StartSampler(sampler.layout, lower, upper, extents, columns, sampler.seed, start_values)

    def _upload_start_values(self, start_values: Any) -> Any:
        """Return the results of any start functions, which run on the device if it has the columns that they read."""
        batch = self._batch
        if isinstance(start_values, StartFunctions) and batch.term_mask is None:
            program = start_values.trace_program(batch.likelihood.row_count)
            columns = dict(zip(batch.likelihood.columns, batch.data, strict=True))
            if all(column in columns for column in program.columns):
                with use_standard_settings():
                    return program.batched_function(batch.lower, [columns[column] for column in program.columns])
        return None if start_values is None else self.upload_rows(start_values[:])
