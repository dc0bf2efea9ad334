"""The arrays of a large fit, which are allocated once and filled by subsets of its groups."""

from typing import Any

import jax
import numpy as np

from jaxmle.data.rows import collapse_broadcast_axes, compress_indices, get_rows, set_rows
from jaxmle.estimation.candidates import Candidates
from jaxmle.estimation.evidence import compute_log_evidence
from jaxmle.estimation.report import describe_groups
from jaxmle.estimation.short_search import ShortResult
from jaxmle.estimation.standard_errors import compute_regular_uncertainty
from jaxmle.problem import Problem
from jaxmle.results.fit_arrays import FitArrays, LocalMaxima, PilotReport
from jaxmle.specification import Layout
from jaxmle.status import STATUS_DTYPE

#: The fields of `FitArrays` that each group's search gives.
_SEARCH_FIELDS = (
    *("params", "standard_errors", "inverse_information", "is_at_bound", "is_unidentified", "status"),
    *("loglik", "logpost", "log_evidence", "n_starts", "n_hits"),
)


class ResultBuffer:
    """Results for `group_count` groups. Threads may store short searches of different groups at once.

    Every `group_ids` is ascending, and holds the id here of each group of the subset that is stored.

    Attributes:
        is_finished: Whether each group has an estimate from a short search.
    """

    def __init__(self, layout: Layout, group_count: int, has_prior: bool) -> None:
        shape = group_count, layout.element_count
        matrix_size = 0 if layout.is_large else layout.element_count
        self._elements, self.is_finished = np.empty(shape), np.zeros(group_count, bool)
        self._arrays: dict[str, Any] = {
            "params": layout.unstack_elements(self._elements),  # views
            "standard_errors": np.empty(shape),
            "inverse_information": np.empty((group_count, matrix_size, matrix_size)),
            "status": np.zeros(group_count, STATUS_DTYPE),
            "loglik": np.empty(group_count),
            **{name: np.zeros(shape, bool) for name in ("is_at_bound", "is_unidentified")},
            **{name: np.empty(group_count) if has_prior else None for name in ("logpost", "log_evidence")},
            **{name: np.empty(group_count, np.int32) for name in ("n_starts", "n_hits")},
        }
        self._secondary_maxima: list[LocalMaxima] = []
        self._error_messages: dict[int, str] = {}
        self._empty_maxima = LocalMaxima(
            np.zeros(0, int),
            get_rows(self._arrays["params"], slice(0)),
            np.zeros(0),
            np.zeros(0) if has_prior else None,
            np.zeros(0, int),
        )

    def store_problem(self, group_ids: np.ndarray | range, problem: Problem) -> None:
        """Store the bounds and counts of `problem`. An array stays broadcast while all groups have the same row."""
        for name, values in describe_groups(problem).items():
            rows, shape = collapse_broadcast_axes(values), (len(self.is_finished), *values.shape[1:])
            if values.shape == shape:
                self._arrays[name] = values
                continue
            stored = self._arrays.setdefault(name, np.broadcast_to(values[:1].copy(), shape))
            if stored.strides[0] or not (rows == stored[:1]).all():
                dtype = np.result_type(stored, values)
                self._arrays[name] = stored = stored.astype(dtype, "C", copy=not stored.flags.writeable)
                stored[compress_indices(group_ids)] = values

    def store_short_search(self, offset: int, problem: Problem, shard_ids: np.ndarray, result: ShortResult) -> None:
        """Store `result` for the groups `shard_ids` of `problem`, whose first group has the id `offset` here."""
        rows, arrays, point = compress_indices(shard_ids, offset), self._arrays, result.point
        self.is_finished[rows] = point.is_regular
        if problem.layout.structures or problem.absent_levels:
            set_rows(arrays["params"], rows, problem.compute_params(shard_ids, point.x))
        else:
            self._elements[rows] = point.x
        uncertainty = compute_regular_uncertainty(problem.layout, point)
        for name, values in zip(("inverse_information", "standard_errors", "is_at_bound"), uncertainty, strict=False):
            arrays[name][rows] = values
        arrays["loglik"][rows] = -point.value
        arrays["n_starts"][rows], arrays["n_hits"][rows] = result.start_counts, result.hit_counts
        if problem.prior is not None and point.is_regular.any():
            point, regular_ids = get_rows(point, point.is_regular), shard_ids[point.is_regular]
            rows, counts = offset + regular_ids, np.ones((len(regular_ids), 1), int)
            arrays["logpost"][rows] = -point.value
            arrays["loglik"][rows] -= problem.compute_log_prior(regular_ids, point.x)
            maxima = Candidates(point.x[:, None], point.value[:, None], counts, counts == 0)
            arrays["log_evidence"][rows] = compute_log_evidence(problem.select_groups(regular_ids), maxima)

    def store_full_search(self, group_ids: np.ndarray, arrays: FitArrays) -> None:
        """Store the results of `group_ids`, in place of any short search. `arrays` has these groups, or all."""
        is_subset = len(arrays.status) == len(group_ids)
        rows, all_ids = (slice(None), group_ids) if is_subset else (group_ids, np.arange(len(arrays.status)))
        for name in _SEARCH_FIELDS:
            set_rows(self._arrays[name], group_ids, get_rows(getattr(arrays, name), rows))
        maxima = arrays.secondary_maxima
        self._secondary_maxima.append(maxima._replace(group_ids=all_ids[maxima.group_ids]))
        self._error_messages |= {int(all_ids[index]): message for index, message in arrays.error_messages.items()}

    def build_arrays(self, pilot: PilotReport | None) -> FitArrays:
        maxima = jax.tree.map(lambda *parts: np.concatenate(parts), self._empty_maxima, *self._secondary_maxima)
        return FitArrays(
            **self._arrays,
            secondary_maxima=maxima.take_rows(np.argsort(maxima.group_ids, kind="stable")),
            error_messages=dict(sorted(self._error_messages.items())),
            pilot=pilot,
        )


def replace_groups(arrays: FitArrays, group_ids: np.ndarray, new_arrays: FitArrays) -> FitArrays:
    """Return `arrays`, from `build_arrays`, with the rows `group_ids`, ascending, overwritten by `new_arrays`."""
    for name in _SEARCH_FIELDS:
        set_rows(getattr(arrays, name), group_ids, getattr(new_arrays, name))
    old_maxima, new_maxima = arrays.secondary_maxima, new_arrays.secondary_maxima
    maxima = jax.tree.map(
        lambda *parts: np.concatenate(parts),
        old_maxima.take_rows(~np.isin(old_maxima.group_ids, group_ids)),
        new_maxima._replace(group_ids=group_ids[new_maxima.group_ids]),
    )
    messages = arrays.error_messages | {
        int(group_ids[index]): text for index, text in new_arrays.error_messages.items()
    }
    return arrays._replace(
        secondary_maxima=maxima.take_rows(np.argsort(maxima.group_ids, kind="stable")),
        error_messages={group_id: messages[group_id] for group_id in np.flatnonzero(arrays.is_failed).tolist()},
    )
