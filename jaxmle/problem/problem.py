"""A model bound to a table."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from jaxmle.backends import Backend
from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.data import Groups
from jaxmle.errors import DataError, ModelError
from jaxmle.problem.blocks import Block, BlockBuilder
from jaxmle.problem.prior import Prior
from jaxmle.problem.start_functions import StartFunctions
from jaxmle.problem.start_sampling import StartSampler
from jaxmle.problem.terms import evaluate_terms
from jaxmle.specification import Layout, Model

#: The most Hessian entries in memory at once: 16 MB, of which the analysis of irregular points makes a few copies.
HESSIAN_CHUNK_SIZE = 2**21

#: The coordinate at which a level is fixed in a group that lacks it, if the bounds allow. No row reads that level, so
#: it only has to keep formulas finite, as it does for a probability, a rate or a scale.
ABSENT_LEVEL_VALUE = 0.5

type GroupErrors = Mapping[int, DataError | ModelError]


@dataclass(frozen=True, eq=False)
class Problem:
    """Everything about a fit that precedes the first run. `make_problem` builds it, and nothing mutates it.

    Attributes:
        model: The model, with the table's levels.
        groups: The groups of the table.
        backend: The requested back end.
        prior: The sum of the model's log priors, if it has any.
        lower: The lower bounds, with shape (groups, coordinates). The first axis may be broadcast.
        upper: The upper bounds, with the same shape.
        absent_levels: For each level of a varied parameter that some groups lack, a mask of those groups.
        response_counts: For a trial model, the number of responses that each row of the table scores.
        n_obs: The number of observations in each group. It may be broadcast.
        block_builder: The builder of `blocks`, which can also evaluate their terms.
        start_functions: The model's start functions for these groups.
        start_sampler: The sampler of starting points.
        blocks: The data of the groups that passed validation.
        valid_groups: The ids of the groups to work on, in ascending order.
        group_errors: The error of each group that cannot be fitted, by its id.
    """

    model: Model
    groups: Groups
    backend: Backend
    prior: Prior | None
    lower: np.ndarray
    upper: np.ndarray
    absent_levels: Mapping[str, np.ndarray]
    response_counts: np.ndarray | None
    n_obs: np.ndarray
    block_builder: BlockBuilder
    start_functions: StartFunctions
    start_sampler: StartSampler
    blocks: tuple[Block, ...]
    valid_groups: np.ndarray
    group_errors: GroupErrors

    @property
    def layout(self) -> Layout:
        return self.model.layout

    def select_groups(self, group_ids: np.ndarray) -> Problem:
        """Return the problem with only the valid ones of `group_ids` to work on. It shares the compiled programs."""
        return replace(self, valid_groups=np.intersect1d(self.valid_groups, group_ids))

    def exclude_groups(self, errors: GroupErrors) -> Problem:
        """Return the problem in which the groups that are the keys of `errors` have failed."""
        if not errors:
            return self
        return replace(
            self,
            valid_groups=np.setdiff1d(self.valid_groups, list(errors)),
            group_errors={**self.group_errors, **errors},
        )

    def require_valid_group(self) -> None:
        """Raise the first group's error if every group has failed."""
        if not self.valid_groups.size:
            first_error = self.group_errors[0]
            raise type(first_error)(f"No group can be fitted. {first_error}" if self.groups.by else str(first_error))

    def restrict_to_rows(self, row_mask: np.ndarray) -> Problem:
        """Return the problem that includes only the terms of the rows where `row_mask`, of shape (rows,), is true.

        A likelihood that has terms for fewer rows than it is given is taken to skip each group's first rows.
        """
        blocks = []
        for block in self.blocks:
            likelihood = block.likelihood
            scored_positions = np.arange(likelihood.row_count)[-likelihood.term_shape[0] :]
            is_included = row_mask[self.groups.get_row_indices(block.group_ids, scored_positions)]
            terms_per_row = likelihood.term_count // len(scored_positions)
            blocks.append(replace(block, inclusion_mask=is_included.repeat(terms_per_row, 1)))
        return replace(self, blocks=tuple(blocks))

    def compute_loglik(self, group_ids: np.ndarray, params: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the log-likelihood of each entry of `group_ids`, or NaN for a group that failed validation.

        Each of `params` has a leading axis with one value for each entry of `group_ids`.
        """
        loglik = np.full(len(group_ids), np.nan)
        params = self._fill_absent_levels(group_ids, params, ABSENT_LEVEL_VALUE)  # NaN times a term of zero is NaN
        with use_standard_settings():
            for block in self.blocks:
                if (indices := np.flatnonzero(np.isin(group_ids, block.group_ids))).size:
                    subblock = block.take_groups(np.searchsorted(block.group_ids, group_ids[indices]))
                    subblock_params = {name: value[indices, None] for name, value in params.items()}
                    terms, mask = evaluate_terms(block.likelihood, subblock_params, subblock.data), subblock.term_mask
                    loglik[indices] = terms[:, 0].sum(1, where=True if mask is None else mask)
        return loglik

    def get_prior_flags(self, group_ids: np.ndarray) -> dict[str, np.ndarray]:
        """Return, for each of `absent_levels`, whether its individual prior applies to each entry of `group_ids`."""
        return {name: ~is_absent[group_ids] for name, is_absent in self.absent_levels.items()}

    def compute_log_prior(self, group_ids: np.ndarray, x: np.ndarray, pivot: np.ndarray | None = None) -> np.ndarray:
        """Return the log prior of each row of `x`, of shape (points, coordinates), for its entry of `group_ids`."""
        if self.prior is None:
            return np.zeros(len(x))
        return self.prior.compute_host_densities(
            self.layout.unpack_params(x.T, pivot), self.layout.fixed_values, self.get_prior_flags(group_ids)
        )

    def compute_params(
        self, group_ids: np.ndarray, x: np.ndarray, pivot: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Return every parameter's value for each row of `x`, of shape (points, coordinates).

        The value of a level is NaN in a row whose entry of `group_ids` lacks that level.
        """
        params = self.layout.unstack_elements(self.layout.compute_elements(x, pivot))
        return self._fill_absent_levels(group_ids, params, np.nan)

    def _fill_absent_levels(
        self, group_ids: np.ndarray, params: Mapping[str, np.ndarray], fill_value: float
    ) -> dict[str, np.ndarray]:
        return dict(params) | {
            name: np.where(is_absent[group_ids], fill_value, params[name].T).T
            for name, is_absent in self.absent_levels.items()
        }

    def split_valid_groups(self, points_per_group: int) -> list[np.ndarray]:
        """Split `valid_groups` into chunks whose Hessians, at `points_per_group` points each, fit in memory."""
        chunk_size = max(HESSIAN_CHUNK_SIZE // (points_per_group * self.layout.coordinate_count**2), 1)
        return np.split(self.valid_groups, range(chunk_size, len(self.valid_groups), chunk_size))
