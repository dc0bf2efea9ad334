"""Arrays whose leading axes index the groups, as `fit` takes them with `batch_ndim`."""

import math
from collections.abc import Hashable, Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from jaxmle.data.array_reading import convert_to_indexable, read_groups
from jaxmle.data.rows import Selection, expand_selection
from jaxmle.errors import DataError, ModelError


class ArrayBatch(Mapping[Hashable, Any]):
    """A read-only dict of the user's `arrays`, which reads as a long table with a key column for each batch axis.

    The first `batch_ndim` axes of an array index the groups, the next the rows, and any others the entries of a row.
    A batch axis or a row axis of length 1 broadcasts. An array with only the batch axes has one value for each group,
    and a scalar one for all. Groups are numbered in C order.

    Attributes:
        batch_shape: The broadcast shape of the batch axes.
        key_names: The name of each batch axis.
        group_count: The number of groups.
        row_count: The number of rows in each group.
        sources: For each name, the array in the form that `read_groups` takes.
    """

    def __init__(self, arrays: Any, batch_ndim: Any) -> None:
        if not isinstance(batch_ndim, Integral) or isinstance(batch_ndim, bool) or int(batch_ndim) < 0:
            raise ModelError(f"`batch_ndim` must be a nonnegative integer, not {batch_ndim!r}.")
        if not isinstance(arrays, Mapping):
            raise DataError(
                f'With `batch_ndim`, the data must be a dict of arrays, such as {{"y": y}}, not a '
                f"{type(arrays).__name__}. For a table, name its key columns in `by`."
            )
        self._arrays = dict(arrays)
        self.key_names = tuple(f"axis{axis}" for axis in range(batch_ndim))
        if conflicting_names := [name for name in self.key_names if name in self._arrays]:
            raise DataError(f"Rename the array {conflicting_names[0]!r}: a batch axis has that name.")
        self.sources = {name: convert_to_indexable(name, values) for name, values in self._arrays.items()}
        shapes = {name: tuple(map(int, source.shape)) for name, source in self.sources.items()}
        *batch_shape, self.row_count = _broadcast_leading_axes(shapes, int(batch_ndim))
        self.batch_shape = tuple(batch_shape)
        self.group_count = math.prod(batch_shape)

    def __getitem__(self, name: Hashable) -> Any:
        return self._arrays[name]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"ArrayBatch({list(self)}, batch_shape={self.batch_shape}, row_count={self.row_count})"

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayBatch, (self._arrays, len(self.batch_shape))

    def read_array(self, name: Hashable, group_ids: Selection) -> np.ndarray:
        """Return the array or key `name` for `group_ids`, with shape (groups, rows, ...) and broadcast axes."""
        if name in self.key_names:
            values = self.compute_keys(group_ids)[self.key_names.index(name)][:, None]
        else:
            values = read_groups(self.sources[name], self.batch_shape, group_ids)
        return np.broadcast_to(values, (len(group_ids), self.row_count, *self.get_entry_shape(name)))

    def get_entry_shape(self, name: Hashable) -> tuple[int, ...]:
        """Return the shape of one row's entry in the array or key `name`."""
        return () if name in self.key_names else tuple(self.sources[name].shape[len(self.batch_shape) + 1 :])

    def compute_keys(self, group_ids: Selection) -> tuple[np.ndarray, ...]:
        """Return the index of each of `group_ids` along each batch axis."""
        flat_indices = expand_selection(group_ids).astype(np.int64, copy=False)
        if len(self.batch_shape) > 1:
            return np.unravel_index(flat_indices, self.batch_shape)
        return (flat_indices,) * len(self.batch_shape)

    def describe_group(self, group_id: int | np.integer) -> str:
        """Name a group for a message, by its index along each batch axis."""
        indices = np.unravel_index(group_id, self.batch_shape) if self.batch_shape else ()
        return ", ".join(f"{name} {index}" for name, index in zip(self.key_names, indices, strict=True)) or "the data"


def _broadcast_leading_axes(shapes: Mapping[Hashable, tuple[int, ...]], batch_ndim: int) -> tuple[int, ...]:
    """Return the batch shape followed by the row count, or raise `DataError` with the arrays that do not broadcast."""
    if not shapes:
        raise DataError("The data have no arrays.")

    def describe_array(name: Hashable) -> str:
        return f"{name!r} has shape {shapes[name]}"

    new_axes = ", ".join(["None"] * batch_ndim)
    shared_rows_hint = f"For rows that all groups share, add batch axes of length 1: array[{new_axes}]."
    names = sorted(shapes, key=lambda name: -len(shapes[name]))
    if len(shapes[names[0]]) <= batch_ndim:
        raise DataError(
            f"With batch_ndim={batch_ndim}, an array needs an axis of rows after the batch axes, but "
            f"{describe_array(names[0])}. Lower `batch_ndim`, or for one row in each group pass array[..., None]."
        )
    sizes, owners = [1] * (batch_ndim + 1), [names[0]] * (batch_ndim + 1)
    for name in names:
        shape = shapes[name]
        if 0 < len(shape) < batch_ndim:
            raise DataError(
                f"Array {describe_array(name)}, which has fewer axes than batch_ndim={batch_ndim}. {shared_rows_hint}"
            )
        for axis, size in enumerate(shape[: batch_ndim + 1]):
            if not size:
                raise DataError(f"Array {describe_array(name)}, with no {'groups' if axis < batch_ndim else 'rows'}.")
            if sizes[axis] == 1:
                sizes[axis], owners[axis] = size, name
            elif size not in (1, sizes[axis]):
                remedy = f" {shared_rows_hint}" if len(shape) == batch_ndim else ""
                raise DataError(
                    f"Array {describe_array(name)} and {describe_array(owners[axis])}. With batch_ndim={batch_ndim}, "
                    f"axis {axis} indexes the {'groups' if axis < batch_ndim else 'rows'}, so its length must be "
                    f"equal in all arrays, or 1.{remedy}"
                )
    for name in names:  # NumPy would align such an array with the last axes, so it may be meant as rows
        if batch_ndim and shapes[name] == tuple(sizes[1:]) and sizes[-1] > 1:
            raise DataError(
                f"Array {describe_array(name)}, which matches both the groups and the rows. For one value in each "
                f"group, pass array[..., None]. {shared_rows_hint}"
            )
    return tuple(sizes)
