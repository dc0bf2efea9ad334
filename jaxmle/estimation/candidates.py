"""Each group's few best distinct end points, which are all that is kept of any number of runs."""

from typing import Any, NamedTuple

import numpy as np

from jaxmle.data.rows import get_rows, set_rows
from jaxmle.results.fit_arrays import HIT_TOLERANCE
from jaxmle.specification.bounds import get_namespace, is_boxed

#: In log-likelihood units. Values closer than this count as equal, which allows for a run's loose stopping criteria.
LOGLIK_TOLERANCE = HIT_TOLERANCE
#: In log-likelihood units. Values count as separate optima only beyond this wider gap, so that the scatter of the runs
#: that approach one maximum is not counted.
SEPARATE_OPTIMUM_GAP = 10 * LOGLIK_TOLERANCE
#: In log-likelihood units. Secondary optima this close to the best suggest that a better one may remain.
SECONDARY_OPTIMUM_GAP = 2.0
#: End points with equal values are duplicates within this fraction of a parameter's range, or of its magnitude if it
#: has no box. It is loose because the runs have not been refined yet.
MERGE_TOLERANCE = 0.02
#: Two points are duplicates even if they differ in one coordinate in this many, since a large model usually has a few
#: parameters that are poorly determined.
COORDINATES_PER_MISMATCH = 16


class Candidates(NamedTuple):
    """Candidate maxima, in arrays whose first two axes are (group_count, slot_count), best first in each group.

    Attributes:
        x: The points, with parameters as a third axis.
        value: The negative log-likelihood. It is infinite in an empty slot.
        hit_counts: The number of runs from random or user-supplied starts that ended at the point.
        reached_max_steps: Whether `max_steps` ended the run that reached the point.
    """

    x: np.ndarray
    value: np.ndarray
    hit_counts: np.ndarray
    reached_max_steps: np.ndarray

    @classmethod
    def create_empty(cls, group_count: int, slot_count: int, parameter_count: int) -> Candidates:
        shape = (group_count, slot_count)
        x = np.full((*shape, parameter_count), np.nan)
        return cls(x, np.full(shape, np.inf), np.zeros(shape, int), np.zeros(shape, bool))

    @property
    def slot_count(self) -> int:
        return self.value.shape[1]

    @property
    def best_hit_counts(self) -> np.ndarray:
        """For each group, the number of hits on all the candidates that tie for the best value."""
        return np.sum(self.hit_counts, axis=1, where=self.value <= self.value[:, :1] + LOGLIK_TOLERANCE)

    def get_rows(self, indices: np.ndarray) -> Candidates:
        return get_rows(self, indices)

    def set_rows(self, indices: np.ndarray, new_rows: Candidates) -> None:
        set_rows(self, indices, new_rows)

    def concatenate_slots(self, other: Candidates) -> Candidates:
        """Return each group's slots followed by its slots in `other`. The result is not sorted."""
        return Candidates(*(np.concatenate(pair, axis=1) for pair in zip(self, other, strict=True)))

    def count_optima(self, max_gap: float) -> np.ndarray:
        """Return each group's number of separate values within `max_gap` of its best, including the best."""
        is_separate = self.value[:, 1:] > self.value[:, :-1] + SEPARATE_OPTIMUM_GAP
        is_near_best = self.value[:, 1:] < self.value[:, :1] + max_gap
        return 1 + (is_separate & is_near_best).sum(1)


def compute_merge_tolerance(x: Any, lower: Any, upper: Any) -> Any:
    """Return the distance within which a point is a duplicate of each of `x`. It takes NumPy or JAX arrays."""
    return MERGE_TOLERANCE * get_namespace(x, lower).where(is_boxed(lower, upper), upper - lower, abs(x))


def merge_duplicates(points: Candidates, slot_count: int, tolerance: np.ndarray, max_tied_count: int) -> Candidates:
    """Merge the points that are near each other and have equal values, and return each group's best `slot_count`.

    Each slot takes the best remaining point, with the hits of all its duplicates.

    Args:
        points: The points of each group, in any order.
        slot_count: The number of slots in the result.
        tolerance: The distance in each coordinate within which another point is a duplicate, shaped like `points.x`.
        max_tied_count: The maximum number of slots for points with equal values. The last takes the hits of all the
            rest. A flat direction would otherwise fill every slot.
    """
    group_count, _, parameter_count = points.x.shape
    merged = Candidates.create_empty(group_count, slot_count, parameter_count)
    remaining_values = points.value.copy()
    active_ids = np.arange(group_count)  # the groups that have points left
    for slot in range(slot_count):
        active_ids = active_ids[np.isfinite(remaining_values[active_ids]).any(1)]
        if not active_ids.size:
            break
        best_slots = remaining_values[active_ids].argmin(1)
        best_values, best_x = remaining_values[active_ids, best_slots], points.x[active_ids, best_slots]

        # The points that tie with their group's best, by index in `active_ids` and slot.
        tie_rows, tie_slots = np.nonzero(remaining_values[active_ids] <= best_values[:, None] + LOGLIK_TOLERANCE)
        tie_indices = active_ids[tie_rows], tie_slots
        max_distances = np.maximum(tolerance[active_ids, best_slots][tie_rows], tolerance[tie_indices])
        mismatch_counts = (np.abs(points.x[tie_indices] - best_x[tie_rows]) > max_distances).sum(1)
        is_near = mismatch_counts <= parameter_count // COORDINATES_PER_MISMATCH
        earlier_tie_counts = (merged.value[active_ids, :slot] >= best_values[:, None] - LOGLIK_TOLERANCE).sum(1)
        is_duplicate = is_near | (earlier_tie_counts + 1 >= max_tied_count)[tie_rows]

        duplicate_rows = tie_rows[is_duplicate]
        duplicate_indices = active_ids[duplicate_rows], tie_slots[is_duplicate]
        hit_counts = np.bincount(duplicate_rows, points.hit_counts[duplicate_indices], len(active_ids))
        best = Candidates(best_x, best_values, hit_counts, points.reached_max_steps[active_ids, best_slots])
        for array, values in zip(merged, best, strict=True):
            array[active_ids, slot] = values
        remaining_values[duplicate_indices] = np.inf
    return merged


def select_candidates(points: Candidates, is_on_plateau: np.ndarray, slot_count: int) -> Candidates:
    """Return `slot_count` of each group's distinct, sorted `points`, such that flat directions displace no maximum.

    The order of preference is the best two points and each separate optimum, then the points whose value is close to
    a better one's, as along a flat direction, and then those that `is_on_plateau`, shaped like `points.value`, marks.
    A point that is dropped passes its hits to the first that ties with it.
    """
    rows, slots = np.arange(len(points.value))[:, None], np.arange(points.slot_count)
    gaps = np.diff(np.where(np.isinf(points.value), np.nan, points.value), axis=1, prepend=-np.inf)
    is_first = gaps > LOGLIK_TOLERANCE  # among ties
    first_slots = np.maximum.accumulate(slots * is_first, axis=1)
    # Runs along a direction that is only asymptotically flat stop at scattered values, and seldom twice at one point.
    is_separate = (gaps > SEPARATE_OPTIMUM_GAP) | (is_first & (points.hit_counts > 1))
    ranks = np.select(
        [np.isinf(points.value), slots == 0, is_on_plateau, is_separate | (slots == 1)], [3, 0, 2, 0], default=1
    )
    order = np.argsort(ranks, axis=1, kind="stable")
    dropped, hit_counts = (rows, order[:, slot_count:]), points.hit_counts.copy()
    is_tied = points.value <= points.value[rows, first_slots] + LOGLIK_TOLERANCE
    np.add.at(hit_counts, (rows, first_slots[dropped]), (points.hit_counts * is_tied)[dropped])
    kept = rows, np.sort(order[:, :slot_count], axis=1)
    return Candidates(*(array[kept] for array in points._replace(hit_counts=hit_counts)))


def find_segment_argmin(segment_ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the index of the minimum of `values` for each distinct entry of `segment_ids`."""
    order = np.lexsort((values, segment_ids))
    return order[np.unique(segment_ids[order], return_index=True)[1]]
