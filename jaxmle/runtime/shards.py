"""Shards: subsets of a problem's groups that hold only their own data, and can be sent to another process."""

import functools
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import optax

from jaxmle.backends import WorkerPool
from jaxmle.compiler.tracing.digest import compute_digest
from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.data.rows import compress_indices, get_rows
from jaxmle.errors import ModelError
from jaxmle.problem import Problem
from jaxmle.problem.likelihood import trace_likelihood
from jaxmle.problem.prior import trace_prior
from jaxmle.problem.start_sampling import StartSampler
from jaxmle.problem.tracing import Schema
from jaxmle.runtime.batch import Batch
from jaxmle.runtime.engine import Engine, select_batch_devices
from jaxmle.specification import Model
from jaxmle.specification.snapshot import TraceCache

#: The number of models whose programs a worker process keeps, which bounds the memory of a long-lived worker.
MAX_WORKER_CACHES = 16


@dataclass(frozen=True, eq=False)
class BatchSlice(Batch):
    """A subset of a batch's instances. Kernels are sized for the parent batch, so that all its slices share them."""

    parent_group_count: int = field(kw_only=True)

    @property
    def group_count(self) -> int:
        return self.parent_group_count


@dataclass(frozen=True, eq=False)
class Shard:
    """A subset of a problem's groups, renumbered from zero, with the other arguments of an `Engine` for them."""

    batches: list[BatchSlice]
    start_sampler: StartSampler
    start_count: int
    optimizer: optax.GradientTransformation | None

    @np.errstate(all="ignore")  # a search reaches extreme values by design
    def run_task[Result](self, pool: WorkerPool, task: Callable[..., Result], *args: Any) -> Result:
        """Return `task(engine, start_sampler, *args)`, with an engine that runs on `pool`."""
        return task(Engine(self.batches, self.start_count, self.optimizer, pool), self.start_sampler, *args)


def slice_batches(batches: list[Batch], instance_ids: np.ndarray) -> list[BatchSlice]:
    """Return the slices of `batches` that hold the ascending `instance_ids`, renumbered from zero in that order.

    Each instance must be a group. The arrays for consecutive ones are views.
    """
    slices = []
    for batch in batches:
        new_ids, indices = _intersect_ids(instance_ids, batch.instance_ids)
        if new_ids.size:
            data, term_mask = get_rows((batch.data, batch.term_mask), compress_indices(batch.data_indices[indices]))
            slices.append(
                BatchSlice(
                    likelihood=batch.likelihood,
                    prior=batch.prior,
                    layout=batch.layout,
                    data=data,
                    term_mask=term_mask,
                    instance_ids=new_ids,
                    data_indices=np.arange(len(new_ids)),
                    lower=get_rows(batch.lower, indices),
                    upper=get_rows(batch.upper, indices),
                    args=get_rows(batch.args, indices),
                    backend=batch.backend,
                    parent_group_count=batch.group_count,
                )
            )
    return slices


def _intersect_ids(ids: np.ndarray, all_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray | slice]:
    """Return the indices in `ids` and in `all_ids` of their common entries. Both are distinct and ascending."""
    first, last = np.searchsorted(all_ids, ids[[0, -1]])
    if np.array_equal(all_ids[first : last + 1], ids):
        return np.arange(len(ids)), slice(first, last + 1)
    nearest_indices = np.minimum(np.searchsorted(all_ids, ids), len(all_ids) - 1)
    indices = np.flatnonzero(all_ids[nearest_indices] == ids)
    return indices, nearest_indices[indices]


class TraceSpec(NamedTuple):
    """What a worker needs to trace a model's programs again, once, since programs cannot be pickled.

    Attributes:
        model: The model to trace.
        schema: The dtypes and shapes of its columns.
        digests: For each row count, the hash of the programs in the calling process.
        cache_key: Identifies the model's cache across processes.
        optimizer_key: Identifies the optimizer in that cache, since unpickled copies of it are never equal.
    """

    model: Model
    schema: Schema
    digests: dict[int, str]
    cache_key: str
    optimizer_key: str

    @classmethod
    def from_problem(cls, problem: Problem, batches: list[Batch], optimizer: Any) -> TraceSpec:
        model = problem.model
        digests = {batch.likelihood.row_count: compute_digest(batch.programs) for batch in batches}
        return cls(
            model, problem.block_builder.schema, digests, _get_unique_key(model), _get_unique_key(model, optimizer)
        )

    def pack_shard(self, shard: Shard) -> Shard:
        """Return a picklable `shard`, in which each batch has its row count as its `likelihood`, and no `prior`.

        A column that all groups share has one row.
        """

        def pack_batch(batch: BatchSlice) -> BatchSlice:
            row_count: Any = batch.likelihood.row_count
            data = tuple(column if column.strides[0] else column[:1] for column in batch.data)
            return replace(batch, likelihood=row_count, prior=None, data=data)

        batches = [pack_batch(batch) for batch in shard.batches]
        return replace(shard, batches=batches, start_sampler=shard.start_sampler.compute_arrays())

    def unpack_shard(self, shard: Shard) -> Shard:
        """Reverse `pack_shard`, by tracing the model unless this process has its programs already."""
        has_original_cache = _get_unique_key(self.model) == self.cache_key
        with use_standard_settings():
            model = self.model if has_original_cache else self.model.replace_cache(_get_worker_cache(self.cache_key))
            batches = [self._unpack_batch(model, batch) for batch in shard.batches]
            optimizer = model.cache.get_or_build(self.optimizer_key, lambda: shard.optimizer)
            return replace(shard, batches=batches, optimizer=optimizer)

    def _unpack_batch(self, model: Model, packed_batch: BatchSlice) -> BatchSlice:
        """Return the batch with its programs, or raise `ModelError` if they differ from the calling process's."""
        row_count: Any = packed_batch.likelihood
        likelihood, group_count = trace_likelihood(model, self.schema, row_count), len(packed_batch.instance_ids)
        data = tuple(np.broadcast_to(column, (group_count, *column.shape[1:])) for column in packed_batch.data)
        batch = replace(packed_batch, likelihood=likelihood, prior=trace_prior(model), data=data)
        digest_key = compute_digest, *map(id, batch.programs)
        if model.cache.get_or_build(digest_key, lambda: compute_digest(batch.programs)) != self.digests[row_count]:
            raise ModelError(
                "The model traces to a different program on a worker of `executor`. Give every worker the same code, "
                "the same version of JAX, and the same value of each global that the model's functions read."
            )
        return batch


def run_packed_shard(trace_spec: TraceSpec, packed_shard: Shard, task: Callable[..., Any], *args: Any) -> Any:
    """Run `task` on an executor's worker. It uses one thread, as the executor decides how many tasks run at once."""
    shard = trace_spec.unpack_shard(packed_shard)
    with WorkerPool(select_batch_devices(shard.batches, shard.start_count), thread_count=1) as pool:
        return shard.run_task(pool, task, *args)


def _get_unique_key(model: Model, *members: Any) -> str:
    """Return a key for the model's cache, or for `members` within it, that is the same throughout this process."""
    return model.cache.get_or_build((_get_unique_key, *members), lambda: uuid.uuid4().hex)


@functools.lru_cache(maxsize=MAX_WORKER_CACHES)
def _get_worker_cache(cache_key: str) -> TraceCache:
    """Return the cache that all unpickled copies of one model share in this process."""
    return TraceCache()
