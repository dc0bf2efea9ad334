"""Groups of rows as rectangular arrays, in the dtypes that the likelihood needs."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxmle.data import Groups, Table
from jaxmle.data.rows import collapse_broadcast_axes, get_rows, map_stored_entries
from jaxmle.problem.likelihood import Likelihood, trace_likelihood
from jaxmle.problem.start_sampling import StartSampler
from jaxmle.problem.terms import evaluate_terms
from jaxmle.problem.tracing import Schema
from jaxmle.problem.typed_columns import TypedColumns
from jaxmle.specification import Model
from jaxmle.specification.derived_columns import Role, make_derived_name

#: The indices of the random starts at which validation compares terms. These are uniform in a box, and so avoid its
#: bounds, and each guesses the scale of an unbounded parameter in another way.
PROBE_START_INDICES = np.array([8, 12, 20])


@dataclass(frozen=True)
class Block:
    """Groups that are padded to one row count, and so share a program.

    Attributes:
        likelihood: The program for that row count.
        group_ids: The groups, in ascending order.
        data: An array for each of `likelihood.columns`, with the leading axes (groups, rows). Either may be
            broadcast.
        term_counts: The number of each group's terms that are not padding. It may be broadcast.
        inclusion_mask: If some terms are held out, false for those, with shape (groups, terms).
    """

    likelihood: Likelihood
    group_ids: np.ndarray
    data: tuple[np.ndarray, ...]
    term_counts: np.ndarray
    inclusion_mask: np.ndarray | None = None

    @property
    def term_mask(self) -> np.ndarray | None:
        """Whether each term is neither padding nor held out, with shape (groups, terms). None if that is all terms."""
        if (collapse_broadcast_axes(self.term_counts) >= self.likelihood.term_count).all():
            return self.inclusion_mask
        is_observed = np.arange(self.likelihood.term_count) < self.term_counts[:, None]
        return is_observed if self.inclusion_mask is None else is_observed & self.inclusion_mask

    def exclude_groups(self, group_ids: Sequence[int]) -> Block:
        if not group_ids:
            return self
        is_excluded = np.isin(self.group_ids, group_ids)
        return self.take_groups(~is_excluded) if is_excluded.any() else self

    def remove_weights(self) -> Block:
        """Return the block of the likelihood without its weights, if it has any."""
        if (likelihood := self.likelihood.unweighted) is None:
            return self
        return replace(self, likelihood=likelihood, data=self.data[: len(likelihood.columns)])

    def take_groups(self, indices: np.ndarray | slice) -> Block:
        """Return the block of the groups at `indices` within this one. `indices` may be a boolean mask."""
        arrays = self.group_ids, self.data, self.term_counts, self.inclusion_mask
        return Block(self.likelihood, *get_rows(arrays, indices))


class FloatColumns(Sequence[np.ndarray]):
    """The float64 values of the columns `names` of `table`, each converted when it is first read."""

    def __init__(self, table: Table, names: Sequence[Hashable]) -> None:
        self._table, self._names = table, names

    def bind_table(self, table: Table) -> FloatColumns:
        return FloatColumns(table, self._names)

    def __getitem__(self, index: Any) -> Any:
        return self._table.get_numbers(self._names[index])

    def __len__(self) -> int:
        return len(self._names)


class BlockBuilder:
    """Builds blocks, and *probes* them: evaluates their terms at a few fixed points, for validation to compare.

    Attributes:
        longest_likelihood: The likelihood for the row count of the longest group of `groups.root`.
        float_columns: The float64 values of each column that it reads, except the design matrices.
        typed_columns: The table's columns in the dtypes of `schema`.
    """

    def __init__(self, model: Model, schema: Schema, groups: Groups, lower: np.ndarray, upper: np.ndarray) -> None:
        self.model, self.schema, self.groups = model, schema, groups
        self.longest_likelihood = trace_likelihood(model, schema, groups.root.max_length)
        read_columns = (self.longest_likelihood.unweighted or self.longest_likelihood).columns
        design_names = {make_derived_name(name, Role.DESIGN) for name in model.varied}
        column_names = [column.name for column in read_columns if column.name not in design_names]
        self.float_columns = FloatColumns(groups.table, column_names)
        self.typed_columns = TypedColumns(groups.table)
        self._probe_sampler = StartSampler(model.layout, lower, upper, groups, self.float_columns, seed=0)

    def build_block(self, group_ids: np.ndarray, row_count: int) -> Block:
        """Return the block of `group_ids`, each padded to `row_count` rows with copies of its last row."""
        likelihood = trace_likelihood(self.model, self.schema, row_count)
        terms_per_row = int(np.prod(likelihood.term_shape[1:]))
        term_counts = map_stored_entries(
            lambda lengths: likelihood.term_count - (row_count - lengths) * terms_per_row,
            get_rows(self.groups.lengths, group_ids),
        )
        data = self.groups.gather_groups(self._get_grids(likelihood), group_ids, row_count)
        return Block(likelihood, group_ids, tuple(data), term_counts)

    def gather_columns(self, likelihood: Likelihood, row_indices: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the columns that `likelihood` reads, at `row_indices` of shape (groups, rows)."""
        return tuple(self.groups.table.gather_rows(grid, row_indices) for grid in self._get_grids(likelihood))

    def _get_grids(self, likelihood: Likelihood) -> list[np.ndarray]:
        return [self.typed_columns.get_values(column, likelihood.nan_aware_columns) for column in likelihood.columns]

    def sample_probe_points(self, block: Block) -> dict[str, np.ndarray]:
        """Return the value of each parameter at the probe points of `block`, with the leading axes (groups, points)."""
        x, layout = self._probe_sampler.sample_random_starts(block.group_ids, PROBE_START_INDICES), self.model.layout
        params = layout.unstack_elements(layout.compute_elements(x.reshape(-1, x.shape[-1])))
        return {name: value.reshape(*x.shape[:2], *value.shape[1:]) for name, value in params.items()}

    def probe_terms(self, block: Block, applies_mask: bool = True) -> np.ndarray:
        """Return the terms of `block` at its probe points, with shape (groups, points, terms).

        With `applies_mask`, the terms that are padding or held out are zero.
        """
        return self.probe_index_replacements(block, [None], applies_mask)[0]

    def probe_index_replacements(
        self, block: Block, replacement_sets: Sequence[np.ndarray | None], applies_mask: bool = True
    ) -> list[np.ndarray]:
        """Return the result of `probe_terms` for each of `replacement_sets`, which are as for `evaluate_terms`."""
        params, mask = self.sample_probe_points(block), block.term_mask if applies_mask else None
        results = [
            evaluate_terms(block.likelihood, params, block.data, replacements) for replacements in replacement_sets
        ]
        return results if mask is None else [np.where(mask[:, None], terms, 0) for terms in results]
