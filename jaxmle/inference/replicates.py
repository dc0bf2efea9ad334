"""Replicates of a table's groups, laid out as one new table in which each replicate is a group."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from jaxmle.data import Groups
from jaxmle.data.weights import MAX_ENUMERATED_COUNT
from jaxmle.inference.simulation import draw_rows
from jaxmle.specification import Model

#: The number of replicate rows in memory at once: 8 MB for each column.
REPLICATE_CHUNK_SIZE = 2**20
#: One entry of a replicate's Hessian counts as this many rows, as refinement holds several Hessians per replicate.
ROWS_PER_HESSIAN_ENTRY = 8
#: The name of the new table's key column.
REPLICATE_KEY = "jaxmle replicate"

Columns = dict[Hashable, np.ndarray]


@dataclass(frozen=True, eq=False)
class Replicates:
    """A sequence of replicates, each with the design of one of `groups`.

    Attributes:
        groups: The groups of the source table.
        group_ids: The source group of each replicate.
        draw_indices: The index of each replicate among those of its source group.
    """

    groups: Groups
    group_ids: np.ndarray
    draw_indices: np.ndarray

    @classmethod
    def make_chunks(
        cls, groups: Groups, group_ids: np.ndarray, draw_count: int, parameter_count: int
    ) -> Iterator[Replicates]:
        """Yield `draw_count` replicates of each of `group_ids`, in chunks that fit in memory."""
        draw_indices = np.tile(np.arange(draw_count), len(group_ids))
        return cls(groups, np.repeat(group_ids, draw_count), draw_indices).split_into_chunks(parameter_count)

    def split_into_chunks(self, parameter_count: int) -> Iterator[Replicates]:
        """Yield the replicates in order, in chunks whose rows and Hessians fit in memory."""
        total_size = (self.lengths + ROWS_PER_HESSIAN_ENTRY * parameter_count**2).sum()
        chunk_count = min(1 + total_size // REPLICATE_CHUNK_SIZE, len(self.group_ids))
        for indices in np.array_split(np.arange(len(self.group_ids)), chunk_count):
            yield Replicates(self.groups, self.group_ids[indices], self.draw_indices[indices])

    @cached_property
    def lengths(self) -> np.ndarray:
        """The number of rows in each replicate."""
        return self.groups.lengths[self.group_ids]

    @cached_property
    def keys(self) -> np.ndarray:
        """Each replicate's key, from its group's key and draw index, so that its starts ignore the order of groups."""
        return pd.util.hash_array(self.groups.hashes[self.group_ids]) + self.draw_indices.astype(np.uint64)

    @cached_property
    def new_group_ids(self) -> np.ndarray:
        """Each replicate's index among the groups of the new table, which are sorted by key."""
        return np.argsort(np.argsort(self.keys))

    @cached_property
    def source_rows(self) -> np.ndarray:
        """For each row of the new table, the index of the source table's row."""
        offsets = np.cumsum(self.lengths) - self.lengths
        return self._get_source_rows(np.arange(self.lengths.sum()) - np.repeat(offsets, self.lengths))

    def make_table(self, row_indices: np.ndarray, lengths: Sequence[int] | None = None) -> Columns:
        """Return the new table, with the source table's rows `row_indices` and the key column.

        `lengths` are the replicates' row counts, if they differ from those of their source groups.
        """
        source_table = self.groups.table
        columns = {name: source_table.get_values(name)[row_indices] for name in source_table.readable_names}
        return columns | {REPLICATE_KEY: np.repeat(self.keys, self.lengths if lengths is None else lengths)}

    def resample_table(self, seed: int) -> Columns:
        """Return the new table, with each replicate's rows sampled with replacement from its source group."""
        positions = [rng.integers(len(rows), size=len(rows)) for rng, rows in self._iterate_samplers(seed)]
        return self.make_table(self._get_source_rows(np.concatenate(positions)))

    def resample_weights(self, seed: int, name: Hashable) -> Columns:
        """Return the new table, in which the weights in column `name` count observations sampled with replacement."""
        weights = self.groups.table.get_numbers(name)
        new_weights = [_sample_weights(rng, weights[rows]) for rng, rows in self._iterate_samplers(seed)]
        return self.make_table(self.source_rows) | {name: np.concatenate(new_weights)}

    def resample_clusters(self, seed: int, clusters: Groups) -> Columns:
        """Return the new table, with whole `clusters` of each replicate's source group sampled with replacement."""
        samples = []
        for rng, rows in self._iterate_samplers(seed):
            cluster_ids = np.unique(clusters.row_group_ids[rows])
            samples.append(clusters.list_rows(rng.choice(cluster_ids, len(cluster_ids))))
        return self.make_table(np.concatenate(samples), list(map(len, samples)))

    def simulate_table(self, model: Model, params: Mapping[str, np.ndarray], seed: int) -> Columns:
        """Return the new table, with responses drawn from `model`. `params` have a leading axis of replicates."""
        return (
            self.make_table(self.source_rows)
            | draw_rows(model, self.groups, self.group_ids, params, self.draw_indices, seed).columns
        )

    def _iterate_samplers(self, seed: int) -> Iterator[tuple[np.random.Generator, np.ndarray]]:
        """Yield each replicate's random number generator, and the row indices of its source group."""
        groups = self.groups
        for group_id, draw_index, length in zip(self.group_ids, self.draw_indices, self.lengths, strict=True):
            rows = groups.row_order[groups.offsets[group_id] :][:length]
            yield np.random.default_rng([seed, groups.hashes[group_id], draw_index]), rows

    def _get_source_rows(self, positions: np.ndarray) -> np.ndarray:
        """Return row indices in the source table, from each new row's position within its source group."""
        return self.groups.row_order[np.repeat(self.groups.offsets[self.group_ids], self.lengths) + positions]


def _sample_weights(rng: np.random.Generator, weights: np.ndarray) -> np.ndarray:
    """Return how often each row occurs among `weights.sum()` draws with probabilities proportional to `weights`.

    If that sum is not an integer, it is rounded, and the counts are scaled to keep it.
    """
    total = weights.sum()
    draw_count = max(round(total), 1)
    if total > MAX_ENUMERATED_COUNT or (weights % 1).any():
        return rng.multinomial(draw_count, weights / total) * (total / draw_count)
    rows = np.searchsorted(np.cumsum(weights), rng.integers(draw_count, size=draw_count), side="right")
    return np.bincount(rows, minlength=len(weights)).astype(float)
