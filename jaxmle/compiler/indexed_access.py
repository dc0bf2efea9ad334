"""Decode gathers, scatters and dynamic slices into one description, for lowering and for the checks of indices."""

from typing import Any, NamedTuple

from jax import lax

from jaxmle.compiler.jax_compat import JaxprEqn, get_aval

DYNAMIC_SLICE_PRIMITIVES = frozenset({"dynamic_slice", "dynamic_update_slice"})


class IndexedAccess(NamedTuple):
    """A read or an update of windows of an equation's first input, the operand, at computed start indices.

    Attributes:
        first_index_input: The position of the start indices among the inputs. A dynamic slice has one scalar input
            for each axis from there on. A gather or a scatter has one array, whose last axis holds an index vector.
        indexed_axes: The operand axis for each entry of an index vector.
        window_shape: The size of a window along each operand axis.
        max_starts: For each operand axis, the last start index at which a window is in bounds. The first is 0.
        window_axes: Maps each operand axis that a window keeps to its axis in the result of a read, or in the updates.
        batch_axes: Maps each axis of the start indices that is batched with the operand to that axis of the operand.
        mode: How a gather or a scatter treats a window that is out of bounds. None for a dynamic slice, which clamps.
        fill_value: What a gather returns for such a window, if it `drops_out_of_bounds`.
    """

    first_index_input: int
    indexed_axes: tuple[int, ...]
    window_shape: tuple[int, ...]
    max_starts: tuple[int, ...]
    window_axes: dict[int, int]
    batch_axes: dict[int, int]
    mode: lax.GatherScatterMode | None
    fill_value: Any

    @property
    def clips_out_of_bounds(self) -> bool:
        return self.mode == lax.GatherScatterMode.CLIP

    @property
    def drops_out_of_bounds(self) -> bool:
        return self.mode == lax.GatherScatterMode.FILL_OR_DROP


def is_indexed_access(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return name == "gather" or name in DYNAMIC_SLICE_PRIMITIVES or name.startswith("scatter")


def decode_indexed_access(eqn: JaxprEqn) -> IndexedAccess:
    """Return the description of an equation for which `is_indexed_access` holds."""
    name, params, operand_shape = eqn.primitive.name, eqn.params, get_aval(eqn.invars[0]).shape
    axes = tuple(range(len(operand_shape)))

    def map_window_axes(dropped_axes: tuple[int, ...], target_axes: tuple[int, ...]) -> dict[int, int]:
        return dict(zip((axis for axis in axes if axis not in dropped_axes), target_axes, strict=True))

    if name in DYNAMIC_SLICE_PRIMITIVES:
        indexed_axes, window_axes, batch_axes = axes, map_window_axes((), axes), {}
        window_shape = params["slice_sizes"] if name == "dynamic_slice" else get_aval(eqn.invars[1]).shape
    elif name == "gather":
        dims = params["dimension_numbers"]
        indexed_axes, window_shape = dims.start_index_map, params["slice_sizes"]
        window_axes = map_window_axes((*dims.collapsed_slice_dims, *dims.operand_batching_dims), dims.offset_dims)
        batch_axes = dict(zip(dims.start_indices_batching_dims, dims.operand_batching_dims, strict=True))
    else:
        dims, updates_shape = params["dimension_numbers"], get_aval(eqn.invars[2]).shape
        indexed_axes = dims.scatter_dims_to_operand_dims
        window_axes = map_window_axes(
            (*dims.inserted_window_dims, *dims.operand_batching_dims), dims.update_window_dims
        )
        window_shape = tuple(updates_shape[window_axes[axis]] if axis in window_axes else 1 for axis in axes)
        batch_axes = dict(zip(dims.scatter_indices_batching_dims, dims.operand_batching_dims, strict=True))
    return IndexedAccess(
        first_index_input=2 if name == "dynamic_update_slice" else 1,
        indexed_axes=indexed_axes,
        window_shape=window_shape,
        max_starts=tuple(size - window_size for size, window_size in zip(operand_shape, window_shape, strict=True)),
        window_axes=window_axes,
        batch_axes=batch_axes,
        mode=params.get("mode"),
        fill_value=params.get("fill_value"),
    )
