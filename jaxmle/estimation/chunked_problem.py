"""A problem that is too large to build at once."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxmle.backends import Backend
from jaxmle.data import Groups
from jaxmle.data.rows import Selection
from jaxmle.estimation.pilot import PILOT_GROUP_COUNT
from jaxmle.problem import Problem, build_problem
from jaxmle.problem.random_streams import sample_group_uniform
from jaxmle.specification import Model

#: The fewest groups of a large job. With fewer, a pilot would be most of them.
MIN_GROUP_COUNT = 2 * PILOT_GROUP_COUNT
#: The maximum number of array elements in the data of one chunk, which bounds the memory of a fit: 512 MB of float64.
MAX_CHUNK_SIZE = 2**26
#: The maximum of groups times parameters in one chunk, for a short search and for the full one, which keeps candidates.
MAX_SHORT_COORDINATES, MAX_FULL_COORDINATES = 2**23, 2**19


@dataclass(frozen=True)
class ChunkedProblem:
    """A model and its groups, from which the `Problem` of any subset is built when it is needed."""

    model: Model
    groups: Groups
    seed: int
    backend: Backend

    @property
    def is_large(self) -> bool:
        """Whether there are enough groups for a pilot, or more data than one chunk holds."""
        group_count = len(self.groups)
        return group_count >= MIN_GROUP_COUNT or len(self.split_groups(range(group_count), MAX_SHORT_COORDINATES)) > 1

    def build_subset(self, group_ids: Selection) -> Problem:
        groups = self.groups if len(group_ids) == len(self.groups) else self.groups.take(group_ids)
        return build_problem(self.model, groups, self.seed, backend=self.backend)

    def split_groups(self, group_ids: Selection, max_coordinates: int) -> list[Selection]:
        """Split `group_ids` into chunks. Their length is a power of two, so that an accelerator pads only the last."""
        max_count = min(
            MAX_CHUNK_SIZE // self._elements_per_group, max_coordinates // self.model.layout.coordinate_count
        )
        count = 1 << max(max_count.bit_length() - 1, 0)
        return [group_ids[start : start + count] for start in range(0, len(group_ids), count)]

    def iterate_chunks(self) -> Iterator[tuple[Any, Problem]]:
        """Yield the range of ids and the problem of each chunk of all the groups."""
        for chunk in self.split_groups(range(len(self.groups)), MAX_SHORT_COORDINATES):
            yield chunk, self.build_subset(chunk)

    def sample_groups(self, start_fraction: float, stop_fraction: float) -> np.ndarray:
        """Return the groups whose key hash, as a fraction of its range, is between these two."""
        sampled_ids = []
        for chunk in self.split_groups(range(len(self.groups)), MAX_FULL_COORDINATES):
            uniform = sample_group_uniform(self.groups.compute_hashes(chunk), self.seed)
            sampled_ids.append(chunk[0] + np.flatnonzero((start_fraction <= uniform) & (uniform < stop_fraction)))
        return np.concatenate(sampled_ids)

    @functools.cached_property
    def _elements_per_group(self) -> int:
        """An estimate, which takes every column to be read and none to be broadcast."""
        table = self.groups.table
        row_size = sum(math.prod(table.get_entry_shape(name)) for name in table.column_names if table.is_numeric(name))
        return max(row_size * table.row_count // len(self.groups), 1)
