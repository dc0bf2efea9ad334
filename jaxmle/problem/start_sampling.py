"""Sample the starting points of a multi-start search.

A group's starts are a function of the seed, the group's key, its own data and the start's index.

A coordinate is *unbounded* here if `is_boxed` is false for it: its bounds, even if finite, do not indicate its scale.
"""

import math
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.data.rows import compress_indices, get_rows
from jaxmle.problem.random_streams import Stream, sample_uniform
from jaxmle.specification import Layout
from jaxmle.specification.bounds import get_namespace, is_boxed, move_inside
from jaxmle.specification.link import apply_link


class _GuessKind(IntEnum):
    """The ways to guess an unbounded coordinate. Except for `MIXED`, a value is an index into the list of guesses."""

    MIXED = -1  # one of `MIXED_GUESS_KINDS`, drawn for each coordinate
    UNIT = 0  # of magnitude near 1
    LOCATION = 1  # near a value of a column, or like a column's spread if the bounds fix the sign
    SPREAD = 2  # like a column's spread, or near a value of a column if the bounds fix the sign
    RECIPROCAL = 3  # like the reciprocal of a value of a column, as a rate is
    RATIO = 4  # like the ratio of two columns' spreads, as a regression coefficient is
    ANY_MAGNITUDE = 5  # of a magnitude from `ANY_MAGNITUDE_DECADES`, which is the same for all coordinates of a start


#: Log-spaced positions come within `0.5 * 10**-BOUND_DISTANCE_DECADES` box widths of a bound, where many maxima lie.
BOUND_DISTANCE_DECADES = 4
#: The factor on the logit of a uniform position. It gives a U-shaped distribution that resembles Beta(0.3, 0.3).
U_SHAPE_LOGIT_SCALE = 2.5
#: The half-width of the range around a parameter's `start` value, relative to that value. Below 1, it keeps the sign.
START_VALUE_SPREAD = 0.9

#: The probability that a coordinate with wide but finite bounds takes a guess. The other starts cover its whole box.
GUESS_PROBABILITY = 0.75
#: The kind of guess for each start, cycling by its index, so that a short range of indices tries every kind.
GUESS_KIND_CYCLE = np.array(
    [
        *(_GuessKind.UNIT, _GuessKind.LOCATION, _GuessKind.MIXED, _GuessKind.MIXED),
        *(_GuessKind.LOCATION, _GuessKind.MIXED, _GuessKind.MIXED, _GuessKind.ANY_MAGNITUDE),
        *(_GuessKind.UNIT, _GuessKind.UNIT, _GuessKind.MIXED, _GuessKind.MIXED),
        *(_GuessKind.RECIPROCAL, _GuessKind.MIXED, _GuessKind.UNIT, _GuessKind.RATIO),
    ]
)
#: The equally likely kinds for a coordinate of a mixed start. The commonest kinds of parameter are repeated.
MIXED_GUESS_KINDS = np.array(
    [
        *(_GuessKind.UNIT, _GuessKind.LOCATION, _GuessKind.LOCATION, _GuessKind.SPREAD),
        *(_GuessKind.RECIPROCAL, _GuessKind.RATIO, _GuessKind.UNIT, _GuessKind.LOCATION),
    ]
)
#: At most this many coordinates of a mixed start draw a kind, on average. The others take `UNIT`, because a start with
#: many guesses from the data is likely to have one of a wrong scale.
MAX_MIXED_COORDINATES = 8
#: With more coordinates than this, `UNIT` guesses shrink in proportion, so that a sum of many is still near 1.
MAX_UNSCALED_COORDINATES = 8
#: The scale of the noise on a guessed location, relative to the column's spread. It avoids starting on a data value.
LOCATION_JITTER = 0.05
#: The range of log10 of a guessed spread over the difference of two rows. It is mostly below 0, because that
#: difference includes the variation that the model explains.
SPREAD_DECADES = (-1.5, 0.5)
#: The range of log10 of an `ANY_MAGNITUDE` guess. It covers units that the data do not reveal.
ANY_MAGNITUDE_DECADES = (-12, 12)

#: The number of groups whose best points are transferred to the others. It limits what is sent with each shard.
MAX_SOURCE_GROUPS = 256

#: Added to the indices of perturbed starts, so that they share no random numbers with the random starts.
PERTURBED_INDEX_OFFSET = 2**40
#: The probability that a perturbed start keeps a coordinate of the best point, and so stays partly in its basin.
KEEP_PROBABILITY = 0.4
#: The probability that it keeps or rescales an unbounded coordinate. The other coordinates are drawn again.
KEEP_OR_RESCALE_PROBABILITY = 0.75
#: The largest rescaling, in decades either way. The best point has already revealed the rough scale.
MAX_RESCALE_DECADES = 1.5
#: The odd power of a uniform variate on (-1, 1) that gives the fraction of that rescaling. It favors small changes.
RESCALE_POWER = 3
#: The probability that a rescaled coordinate also changes its sign, which no positive factor can do.
SIGN_FLIP_PROBABILITY = 0.15


class GroupExtents(NamedTuple):
    """The part of `Groups` that a `StartSampler` needs, for groups whose rows are contiguous and in group order."""

    hashes: Any
    lengths: Any

    def get_row_indices(self, group_ids: Any, positions: Any) -> Any:
        """Return the row indices at `positions` within each group, with shape (groups, positions)."""
        return (self.lengths.cumsum() - self.lengths)[group_ids, None] + positions


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StartSampler:
    """A sampler of starting points.

    Its methods take `group_ids` of shape (groups,) and `start_indices` of shape (starts,), and return starts of shape
    (groups, starts, coordinates) that are strictly inside their bounds. Random and completed starts can also be
    sampled under `jit`, by a sampler of JAX arrays.

    Attributes:
        layout: The model's coordinates.
        lower: The lower bounds, with shape (all groups, coordinates).
        upper: The upper bounds, with the same shape.
        groups: The hash and the rows of each group.
        columns: The columns that the likelihood reads, which suggest the scale of unbounded coordinates. It may
            be None if there are no such coordinates.
        seed: The seed of all streams.
        start_values: The results of the model's start functions, if it has any, with shape (all groups, coordinates).
    """

    layout: Layout = field(metadata={"static": True})
    lower: Any
    upper: Any
    groups: Any  # `Groups` or `GroupExtents`
    columns: Any  # `FloatColumns`, a list of arrays, or None
    seed: int
    start_values: Any = None  # `StartFunctions` or its results

    def select_groups(self, group_ids: np.ndarray) -> StartSampler:
        """Return a sampler of the same starts for the ascending `group_ids`, renumbered from zero.

        Their hashes, columns and start values are computed only if they are used.
        """
        if len(group_ids) == len(self.lower):
            return self
        indices = compress_indices(group_ids)
        groups, (lower, upper) = self.groups.take(indices), get_rows((self.lower, self.upper), indices)
        start_values = self.start_values and self.start_values.bind_groups(groups)
        return StartSampler(
            self.layout, lower, upper, groups, self.columns.bind_table(groups.table), self.seed, start_values
        )

    def compute_arrays(self) -> StartSampler:
        """Return an equivalent sampler that holds only arrays, which can be sent to another process or a device."""
        groups, columns = self.groups, None
        if not is_boxed(*self.get_bounds(slice(None))).all():
            columns = [column if groups.is_sorted else column[groups.row_order] for column in self.columns]
        start_values = None if self.start_values is None else self.start_values[:]
        extents = GroupExtents(groups.hashes, groups.lengths)
        return replace(self, groups=extents, columns=columns, start_values=start_values)

    def get_bounds(self, group_ids: Any) -> tuple[Any, Any]:
        """Return the lower and the upper bounds, each with shape (groups or 1, 1, coordinates)."""
        lower, upper = (
            side[:1] if isinstance(side, np.ndarray) and not side.strides[0] else side[group_ids]
            for side in (self.lower, self.upper)
        )
        return lower[:, None], upper[:, None]

    def get_start_values(self, group_ids: Any) -> Any:
        """Return each coordinate's `start` value or NaN, with shape (groups, 1, coordinates), even if out of bounds."""
        xp, values = self._namespace, self.layout.start_hints[0]
        if self.start_values is not None:
            results = self.start_values[group_ids, None]
            values = results if np.isnan(values).all() else xp.fmin(values, results)
        return xp.broadcast_to(values, get_rows(self.lower, group_ids)[:, None].shape)

    def complete_starts(self, group_ids: Any, start_indices: Any, points: Any) -> Any:
        """Return the starts at `start_indices` of `points`, with each NaN replaced by a random start's coordinate.

        `points` has shape (all starts, coordinates), or (all groups, all starts, coordinates).
        """
        xp = self._namespace
        starts = xp.broadcast_to(points, (len(self.lower), *points.shape[-2:]))[group_ids[:, None], start_indices]
        if _may_hold(xp.isnan(starts)):
            starts = xp.where(xp.isnan(starts), self.sample_random_starts(group_ids, start_indices), starts)
        return self.move_inside_bounds(group_ids, starts)

    def sample_random_starts(self, group_ids: Any, start_indices: Any) -> Any:
        """Return random starts, which depend on no earlier run. They favor the bounds, where many maxima lie.

        A parameter's `start` range is sampled uniformly. Its `start` value is used as start 0, and if the parameter is
        unbounded, every start with an odd index is near that value.
        """
        xp, (lower, upper), (_, range_lower, range_upper) = (
            self._namespace,
            self.get_bounds(group_ids),
            self.layout.start_hints,
        )
        floor, ceiling = lower, upper  # for a coefficient, the bounds of the parameter that has the formula
        if (link_limits := self.layout.link_limits) is not None:
            floor, ceiling = xp.maximum(lower, link_limits[0]), xp.minimum(upper, link_limits[1])
        low, high, has_range = xp.fmax(floor, range_lower), xp.fmin(ceiling, range_upper), np.isfinite(range_lower)
        is_log_scale = self.layout.is_log_scale & (low > 0) & xp.isfinite(high)
        is_unbounded = ~is_boxed(low, high) & ~has_range & ~is_log_scale
        has_unbounded = self.columns is not None and len(group_ids) > 0 and _may_hold(is_unbounded)
        uniform = self._sample_uniform(Stream.POSITION, group_ids, start_indices)
        position = _concentrate_near_bounds(uniform, start_indices)
        position = xp.where(has_range, uniform, position) if has_range.any() else position
        with np.errstate(all="ignore"):
            x = low + (high - low) * position
            if self.layout.is_log_scale.any():
                x = xp.where(is_log_scale, low * (high / low) ** position, x)
            if has_unbounded:
                guess = self._guess_unbounded(group_ids, start_indices, floor, ceiling)
                acceptance = self._sample_uniform(Stream.GUESS_ACCEPTANCE, group_ids, start_indices)
                is_accepted = (acceptance < GUESS_PROBABILITY) & (floor < guess) & (guess < ceiling)
                x = xp.where(is_unbounded & (is_accepted | ~xp.isfinite(x)), guess, x)
            if link_limits is not None:
                x = _convert_to_coefficients(x, uniform, link_limits, self.layout.slope_scales, start_indices)
        for name, structure in self.layout.structures.items():
            part = self.layout.coordinate_slices[name]
            structure_uniform = self._sample_uniform(Stream.STRUCTURE, group_ids, start_indices)
            adjusted = structure.adjust_starts(x[..., part].T, structure_uniform[..., part].T).T
            x = xp.concatenate([x[..., : part.start], adjusted, x[..., part.stop :]], axis=2)
        if self.layout.has_start_value.any() and (has_unbounded or _may_hold(start_indices == 0)):
            start_value = xp.clip(self.get_start_values(group_ids), lower, upper)
            has_value = xp.isfinite(start_value)
            if has_unbounded:
                scale = xp.where(start_value == 0, 1, start_value)
                jittered_value = start_value + scale * (2 * uniform - 1) * START_VALUE_SPREAD
                is_jittered = has_value & is_unbounded & (self.layout.slope_scales == 0)
                x = xp.where(is_jittered & (start_indices % 2 == 1)[:, None], jittered_value, x)
            x = xp.where(has_value & (start_indices == 0)[:, None], start_value, x)
        return self.move_inside_bounds(group_ids, x)

    def count_independent_starts(self, start_count: int) -> int:
        """Return how many of the first `start_count` random starts are neither at nor near a `start` value."""
        has_value = self.layout.has_start_value
        is_jittered = has_value & ~is_boxed(*self.get_bounds(slice(None)))
        return start_count - int(has_value.any()) - (start_count // 2 if is_jittered.any() else 0)

    def sample_transferred_starts(
        self, group_ids: np.ndarray, start_indices: np.ndarray, best: np.ndarray, source_ids: np.ndarray
    ) -> np.ndarray:
        """Return transferred starts: the best points of the source groups.

        `best` has one point in each row, and `source_ids` has the index in `best` of each source group. Each of
        `group_ids` cycles through the source groups from its own random offset.
        """
        uniform = self._sample_uniform(Stream.SOURCE_GROUP, group_ids, np.zeros(1, int))[:, :, 0]
        offsets = (uniform * len(source_ids)).astype(int)
        return self.move_inside_bounds(group_ids, best[source_ids[(offsets + start_indices) % len(source_ids)]])

    def select_source_groups(self, candidate_ids: np.ndarray) -> np.ndarray:
        """Return at most `MAX_SOURCE_GROUPS` of the groups `candidate_ids`, chosen by a hash of their keys."""
        priorities = self._sample_uniform(Stream.SOURCE_GROUP, candidate_ids, np.ones(1, int))[:, 0, 0]
        return candidate_ids[np.argsort(priorities, kind="stable")[:MAX_SOURCE_GROUPS]]

    def sample_perturbed_starts(self, group_ids: np.ndarray, start_indices: np.ndarray, best: np.ndarray) -> np.ndarray:
        """Return perturbed starts: each group's row of `best`, with some coordinates drawn again or rescaled.

        `best` has shape (all groups, coordinates). Only unbounded coordinates are rescaled, because the best point
        reveals their units.
        """
        center, lower, upper = best[group_ids, None], *self.get_bounds(group_ids)
        redraw_indices = start_indices + PERTURBED_INDEX_OFFSET
        decision_indices = redraw_indices + PERTURBED_INDEX_OFFSET  # the redraws use `Stream.STRATEGY` too
        rescale_fraction = (2 * self._sample_uniform(Stream.RESCALING, group_ids, redraw_indices) - 1) ** RESCALE_POWER
        sign = np.where(self._sample_uniform(Stream.SIGN, group_ids, decision_indices) < SIGN_FLIP_PROBABILITY, -1, 1)
        rescaled = center * sign * 10 ** (MAX_RESCALE_DECADES * rescale_fraction)
        strategy = self._sample_uniform(Stream.STRATEGY, group_ids, decision_indices)
        can_rescale = ~is_boxed(lower, upper) & (lower < rescaled) & (rescaled < upper)
        redrawn = self.sample_random_starts(group_ids, redraw_indices)
        perturbed = np.where(can_rescale & (strategy < KEEP_OR_RESCALE_PROBABILITY), rescaled, redrawn)
        return self.move_inside_bounds(group_ids, np.where(strategy < KEEP_PROBABILITY, center, perturbed))

    def sample_cluster_uniform(self, group_ids: np.ndarray, start_indices: np.ndarray, count: int) -> np.ndarray:
        """Return the uniform variates of cluster starts, with shape (groups, starts, count)."""
        return self._sample_uniform(Stream.CLUSTER, group_ids, start_indices, count)

    def move_inside_bounds(self, group_ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Return `starts` with each coordinate that is on or beyond a bound moved just inside it."""
        return move_inside(starts, *self.get_bounds(group_ids))

    @property
    def _namespace(self) -> Any:
        return get_namespace(self.lower)

    def _guess_unbounded(self, group_ids: Any, start_indices: Any, lower: Any, upper: Any) -> Any:
        """Return a guess of some `_GuessKind` for every coordinate. The bounds have shape (groups, 1, coordinates)."""

        def sample_stream(stream: Stream) -> Any:
            return self._sample_uniform(stream, group_ids, start_indices)

        xp, magnitude = self._namespace, sample_stream(Stream.MAGNITUDE)
        logistic = xp.log(1 / magnitude - 1)  # a standard logistic variate
        guess = logistic * min(1, MAX_UNSCALED_COORDINATES / self.layout.coordinate_count)
        start_kinds = xp.asarray(GUESS_KIND_CYCLE)[start_indices % len(GUESS_KIND_CYCLE), None]
        if _may_hold(start_kinds != _GuessKind.UNIT):
            strategy, row, second_row = map(sample_stream, (Stream.STRATEGY, Stream.ROW, Stream.SECOND_ROW))
            value, spread = self._sample_data(group_ids, sample_stream(Stream.COLUMN), row, second_row)
            second_value, second_spread = self._sample_data(
                group_ids, sample_stream(Stream.SECOND_COLUMN), second_row, row
            )
            location_guess = value + LOCATION_JITTER * spread * logistic
            spread_guess = spread * _convert_to_log_uniform(magnitude, SPREAD_DECADES)
            is_signed = (lower < 0) & (upper > 0)
            guesses = [  # in the order of `_GuessKind`
                guess,
                xp.where(is_signed, location_guess, spread_guess),
                xp.where(is_signed, spread_guess, location_guess),
                logistic / second_value,
                logistic * spread / second_spread,
                logistic * _convert_to_log_uniform(strategy[..., :1], ANY_MAGNITUDE_DECADES),
            ]
            kind_indices = (len(MIXED_GUESS_KINDS) * sample_stream(Stream.GUESS_KIND)).astype(int)
            is_mixed = strategy < MAX_MIXED_COORDINATES / self.layout.coordinate_count
            mixed_kinds = xp.where(is_mixed, xp.asarray(MIXED_GUESS_KINDS)[kind_indices], _GuessKind.UNIT)
            guess = xp.choose(xp.where(start_kinds == _GuessKind.MIXED, mixed_kinds, start_kinds), guesses, mode="clip")
        guess = xp.where(xp.isfinite(guess) & (guess != 0), guess, logistic)
        # A guess that is out of bounds serves as the distance from the bound that is nearer to zero.
        offset_guess = xp.where(xp.abs(lower) <= xp.abs(upper), lower + xp.abs(guess), upper - xp.abs(guess))
        return xp.where((lower < guess) & (guess < upper), guess, offset_guess)

    def _sample_data(
        self, group_ids: np.ndarray, column_uniform: np.ndarray, *row_uniforms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a value from a random row of a random column, and its difference from the value in a second row.

        Args:
            group_ids: The groups whose rows are sampled.
            column_uniform: The uniform variates that choose the column, and the entry if a row has several. Its shape,
                (groups, starts, coordinates), is that of each result.
            *row_uniforms: The uniform variates that choose the first row and the second, with the same shape.
        """
        xp, lengths, position = (
            self._namespace,
            self.groups.lengths[group_ids, None],
            column_uniform * len(self.columns),
        )
        values = [xp.full(position.shape, np.nan)] * 2
        flat_shape = len(group_ids), position.shape[1] * position.shape[2]  # -1 fails if there are no groups
        row_indices = [
            self.groups.get_row_indices(group_ids, (uniform.reshape(flat_shape) * lengths).astype(int))
            for uniform in row_uniforms
        ]
        for column_index, column in enumerate(self.columns):
            matrix, is_chosen = column.reshape(len(column), -1), position.astype(int) == column_index
            entry_indices = (position % 1 * matrix.shape[1]).astype(int) if matrix.shape[1] > 1 else 0
            values = [
                xp.where(is_chosen, matrix[indices.reshape(position.shape), entry_indices], value)
                for indices, value in zip(row_indices, values, strict=True)
            ]
        return values[0], values[0] - values[1]

    def _sample_uniform(self, stream: Stream, group_ids: Any, start_indices: Any, count: int | None = None) -> Any:
        """Return uniform variates strictly between 0 and 1, with shape (groups, starts, `count` or coordinates)."""
        count = count or self.layout.coordinate_count
        return sample_uniform(self.groups.hashes[group_ids], self.seed, stream, start_indices, count)


def _may_hold(mask: Any) -> bool:
    """Return whether any entry of `mask` is true, or may be, as under `jit`."""
    return isinstance(mask, jax.Array) or bool(mask.any())


def _concentrate_near_bounds(uniform: Any, start_indices: Any) -> Any:
    """Map `uniform` to positions in the unit box. By start index, they are uniform, log-spaced or U-shaped."""
    xp, phases = get_namespace(uniform), (start_indices % 4)[:, None]
    if _may_hold(is_log_spaced := phases % 2 == 1):
        bound_distance = 0.5 * xp.exp(-BOUND_DISTANCE_DECADES * math.log(10) * xp.abs(2 * uniform - 1))
        uniform = xp.where(is_log_spaced, xp.where(uniform < 0.5, bound_distance, 1 - bound_distance), uniform)
    if _may_hold(is_u_shaped := phases == 2):
        uniform = xp.where(is_u_shaped, 1 / (1 + (1 / uniform - 1) ** U_SHAPE_LOGIT_SCALE), uniform)
    return uniform


def _convert_to_coefficients(
    x: Any, uniform: Any, link_limits: Any, slope_scales: np.ndarray, start_indices: Any
) -> Any:
    """Return the starts `x` with each coefficient, which holds a value of its formula's parameter, on the link scale.

    A slope changes the linear predictor by about one unit, or for the identity link by about that value. So no start
    depends on the units of a term, or overflows the inverse link. Start 0 has no slopes.
    """
    xp, is_linked = get_namespace(x), np.isfinite(link_limits).any(0)
    linked_x = xp.where(is_linked, apply_link(move_inside(x, *link_limits), *link_limits), x)
    slopes = slope_scales * xp.where(is_linked, xp.log(1 / uniform - 1), x * (2 * uniform - 1))
    return xp.where(slope_scales > 0, xp.where(start_indices[:, None] == 0, 0, slopes), linked_x)


def _convert_to_log_uniform(uniform: np.ndarray, decades: tuple[float, float]) -> np.ndarray:
    """Map `uniform` to variates whose log10 is uniform on the range `decades`."""
    return 10 ** ((decades[1] - decades[0]) * uniform + decades[0])
