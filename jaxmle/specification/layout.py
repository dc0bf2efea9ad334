"""Conversions between named parameters and one flat vector."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import compress
from typing import Any

import numpy as np

from jaxmle.specification.bounds import get_namespace
from jaxmle.specification.parameter import Coefficient, Param, ParameterSpec, find_fixed_elements, make_coordinate_param
from jaxmle.specification.pytree import Pytree
from jaxmle.specification.structures import Structure

#: The imaginary step of a complex-step derivative, as a multiple of the direction. The truncation error is of the
#: order of its square, and there is no cancellation, so a tiny step is exact to rounding.
COMPLEX_STEP = 1e-150
#: The name of the fixed parameter that the layout of a model with no parameters has. Results omit it.
PLACEHOLDER_NAME = "#placeholder"
#: A model with more coordinates is *large*: a fit builds no matrix of them, as each would take over a second to use.
MAX_DENSE_COORDINATES = 500
#: With more weights in pytrees, a model is taken for a network. Its maxima are countless, so few starts are tried.
MAX_GLOBAL_SEARCH_WEIGHTS = 32
#: More named parameters are split from the vector at once, as the reverse derivative of each slice is a whole vector.
MAX_SLICED_PARAMETERS = 16


def format_element_label(name: str, index: Sequence[int]) -> str:
    return f"{name}[{','.join(map(str, index))}]" if index else name


def make_element_labels(name: str, dims: tuple[int, ...]) -> list[str]:
    """Return a column label for each element of parameter `name` of shape `dims`: `w`, or `b[0,0]`, `b[0,1]`, ..."""
    return [format_element_label(name, index) for index in np.ndindex(dims)]


class Layout:
    """The position of each free parameter in the flat vector. Fixed parameters are omitted, and cost no derivative.

    The vector holds *coordinates*, which lie in a box, and users see *elements*. The two differ only for a `Structure`.
    A `pivot`, where a method takes one, has shape (point_count,) and is described in `structures`.

    Attributes:
        params: The specification of every parameter, in the model's order, or else of the placeholder.
        fixed_values: The value of each parameter that is not in the vector.
        structures: The parameters that are a `Structure`.
        coordinate_params: For each parameter in the vector, the `Param` that describes its coordinates.
        coordinate_slices: For each parameter in the vector, its slice of the coordinates.
        element_slices: For each parameter in the vector, its slice of the elements.
        coordinate_count: The length of the vector.
        element_count: The number of elements.
        is_large: Whether there are more than `MAX_DENSE_COORDINATES`, so that a fit computes no standard errors.
        is_limited_memory: Whether the model is large or a network, and so gets a few starts of L-BFGS by default.
        packed_names: The pytrees of a large model, whose elements have no table columns.
        is_free_element: Whether each element is not fixed. A fixed one that is in the vector has equal bounds.
        is_log_scale: Whether each coordinate is searched on a log scale.
        limits: The lower and the upper bound of each coordinate, as far as they are known without data.
        start_hints: Each coordinate's start value, and the low and the high end of its start range. NaN means none.
        has_start_value: Whether each coordinate has a start value, or a function that gives one.
        start_functions: For each parameter in the vector whose start is a function of the data, that function.
        link_limits: For each coordinate, `Coefficient.link_limits`, or no bounds. It is None if none is a coefficient.
        slope_scales: For each coordinate, `Coefficient.scale`, or zero.
    """

    def __init__(self, params: Mapping[str, ParameterSpec]) -> None:
        self.params = params = dict(params) or {PLACEHOLDER_NAME: Param(0.0, 0.0)}
        # If every parameter is fixed, the first stays in the vector, so that no array is ever empty.
        free_names = [name for name, spec in params.items() if not spec.is_fixed] or list(params)[:1]
        self.fixed_values = {name: spec.limits[0] for name, spec in params.items() if name not in free_names}
        self.structures = {name: spec for name, spec in params.items() if isinstance(spec, Structure)}
        self.coordinate_params = {name: make_coordinate_param(params[name]) for name in free_names}
        self.coordinate_slices = _make_slices({name: param.dims for name, param in self.coordinate_params.items()})
        self.element_slices = _make_slices({name: params[name].dims for name in free_names})
        self.coordinate_count = self.coordinate_slices[free_names[-1]].stop
        self.element_count = self.element_slices[free_names[-1]].stop
        tree_names = [name for name, spec in params.items() if isinstance(spec, Pytree)]
        weight_count = sum(params[name].dims[0] for name in tree_names if name in free_names)
        self.is_large = self.coordinate_count > MAX_DENSE_COORDINATES
        self.is_limited_memory = self.is_large or weight_count > MAX_GLOBAL_SEARCH_WEIGHTS
        self.packed_names = [
            name for name in tree_names if self.is_large or params[name].dims[0] > MAX_DENSE_COORDINATES
        ]
        self.is_free_element = ~np.concatenate([find_fixed_elements(params[name]).ravel() for name in free_names])
        self.is_log_scale = self.make_coordinate_vector(lambda param: param.log)
        self.limits = (
            self.make_coordinate_vector(lambda param: param.limits[0]),
            self.make_coordinate_vector(lambda param: param.limits[1]),
        )
        self.start_functions = {
            name: param.start for name, param in self.coordinate_params.items() if callable(param.start)
        }
        self.has_start_value = self.make_coordinate_vector(
            lambda param: param.start is not None and not isinstance(param.start, tuple)
        )
        self.start_hints = [
            self.make_coordinate_vector(partial(_get_start_hint, hint_index=index)) for index in range(3)
        ]
        self.link_limits: list[np.ndarray] | None = None
        self.slope_scales = np.zeros(self.coordinate_count)
        if any(isinstance(param, Coefficient) for param in self.coordinate_params.values()):
            self.link_limits = [self.make_coordinate_vector(partial(_get_link_limit, side=side)) for side in range(2)]
            self.slope_scales = self.make_coordinate_vector(lambda param: getattr(param, "scale", 0.0))

    @cached_property
    def element_labels(self) -> list[str]:
        """The column label of each element."""
        return [label for name in self.element_slices for label in make_element_labels(name, self.params[name].dims)]

    @cached_property
    def free_labels(self) -> list[str]:
        """The labels of the elements that are not fixed."""
        return list(compress(self.element_labels, self.is_free_element))

    def select_labels(self, flags: np.ndarray) -> list[str]:
        """Return the labels of the elements for which `flags`, of shape (element_count,), is true."""
        return [
            format_element_label(name, index)
            for name, part in self.element_slices.items()
            for index in np.argwhere(flags[part].reshape(self.params[name].dims)).tolist()
        ]

    def find_bounded_indices(self) -> np.ndarray:
        """Return the indices of the coordinates that have a bound in any group."""
        has_function = self.make_coordinate_vector(lambda param: callable(param.lower) or callable(param.upper))
        return np.flatnonzero(np.isfinite(self.limits).any(0) | has_function)

    def make_coordinate_vector(self, get_property: Callable[[Param], Any]) -> np.ndarray:
        """Return `get_property` of each of `coordinate_params`, broadcast and concatenated to (coordinate_count,)."""
        return np.concatenate(
            [np.broadcast_to(get_property(param), param.dims).ravel() for param in self.coordinate_params.values()]
        )

    def unpack_params(self, x: Any, pivot: Any = None) -> dict[str, Any]:
        """Return the free parameters for `x`, of shape (coordinate_count, ...). Each has shape (*dims, ...)."""
        slices = list(self.coordinate_slices.values())
        if len(slices) > MAX_SLICED_PARAMETERS:
            parts = get_namespace(x).split(x, [part.start for part in slices[1:]])
        else:
            parts = [x[part] for part in slices]
        return {
            name: self.structures[name].compute_value(part, pivot)
            if name in self.structures
            else part.reshape(self.params[name].dims + x.shape[1:])
            for name, part in zip(self.coordinate_slices, parts, strict=True)
        }

    def compute_elements(self, points: np.ndarray, pivot: np.ndarray | None = None) -> np.ndarray:
        """Convert `points`, of shape (point_count, coordinate_count), to shape (point_count, element_count)."""
        return self._map_structures(points, lambda structure, u: structure.compute_value(u, pivot))

    def compute_coordinates(self, elements: np.ndarray, pivot: np.ndarray | None = None) -> np.ndarray:
        """Convert `elements`, of shape (point_count, element_count), to shape (point_count, coordinate_count)."""
        blocks = {name: elements[:, param_slice] for name, param_slice in self.element_slices.items()}
        for name, structure in self.structures.items():
            blocks[name] = structure.compute_coordinates(
                blocks[name].T.reshape(*structure.dims, len(elements)), pivot
            ).T
        return np.concatenate(list(blocks.values()), axis=1)

    def find_elements_on_bound(self, points: np.ndarray, is_active: np.ndarray) -> np.ndarray:
        """Return a mask of the elements that are on a bound, with shape (point_count, element_count).

        Args:
            points: Coordinates, with shape (point_count, coordinate_count).
            is_active: A mask of the same shape. The coordinates that it marks must be exactly on their bounds.
        """
        return self._map_structures(points, lambda structure, u: structure.find_elements_on_bound(u), is_active)

    def compute_element_bounds(self, bounds: np.ndarray, side: int) -> np.ndarray:
        """Return the elements' bounds on one side, with shape (point_count, element_count).

        Args:
            bounds: The coordinates' bounds on that side, with shape (point_count, coordinate_count).
            side: 0 for the lower bounds, or 1 for the upper.
        """
        return self._map_structures(bounds, lambda structure, _: np.repeat(structure.limits[side], len(bounds)))

    def apply_jacobian(self, points: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return the derivatives of the elements along `directions`: (point_count, element_count, direction_count).

        A structure is differentiated by the complex-step method (Squire and Trapp, 1998), which does not need JAX.

        Args:
            points: Coordinates, with shape (point_count, coordinate_count).
            directions: Tangent vectors, with shape (point_count, coordinate_count, direction_count).
        """
        blocks = {name: directions[:, param_slice] for name, param_slice in self.coordinate_slices.items()}
        for name, structure in self.structures.items():
            u = points[:, self.coordinate_slices[name]].T[:, :, None] + COMPLEX_STEP * 1j * blocks[name].swapaxes(0, 1)
            derivatives = (1 / COMPLEX_STEP) * structure.compute_value(u).imag
            blocks[name] = derivatives.reshape(math.prod(structure.dims), *u.shape[1:]).swapaxes(0, 1)
        return np.concatenate(list(blocks.values()), axis=1)

    def iterate_pivots(self) -> Iterator[tuple[int, int]]:
        """Yield, for each element, the pivot at which it is a coordinate, and that coordinate's index in the vector."""
        for name, param_slice in self.coordinate_slices.items():
            structure = self.structures.get(name)
            for element_index in range(math.prod(self.params[name].dims)):
                pivot, offset = (0, element_index) if structure is None else structure.find_pivot(element_index)
                yield pivot, param_slice.start + offset

    def unstack_elements(self, elements: np.ndarray, fixed: Mapping[str, Any] | None = None) -> dict[str, np.ndarray]:
        """Return every parameter, in the model's order, each with shape (point_count, *dims).

        Args:
            elements: The elements of the free parameters, with shape (point_count, element_count).
            fixed: The values of the other parameters. The default is `fixed_values`.
        """
        fixed = self.fixed_values if fixed is None else fixed
        return {
            name: elements[:, self.element_slices[name]].reshape(len(elements), *spec.dims)
            if name in self.coordinate_slices
            else np.full((len(elements), *spec.dims), fixed[name])
            for name, spec in self.params.items()
        }

    def stack_elements(self, params: Mapping[str, np.ndarray]) -> np.ndarray:
        """Invert `unstack_elements`: return the free elements of `params`, with shape (point_count, element_count)."""
        return np.concatenate(
            [params[name].reshape(-1, math.prod(self.params[name].dims)) for name in self.coordinate_slices], axis=1
        )

    def make_columns(self, params: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return a labelled table column for each element of `params`, whose shapes are (point_count, *dims).

        The parameters in `packed_names` are omitted.
        """
        return {
            label: values[:, *index]
            for name, values in params.items()
            if name != PLACEHOLDER_NAME and name not in self.packed_names
            for label, index in zip(
                make_element_labels(name, values.shape[1:]), np.ndindex(values.shape[1:]), strict=True
            )
        }

    def make_packed_columns(self, params: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Return `make_columns`, and for each of `packed_names` one column whose entries are flat vectors."""
        return self.make_columns(params) | {name: list(params[name]) for name in self.packed_names}

    def _map_structures(
        self,
        points: np.ndarray,
        convert_block: Callable[[Structure, np.ndarray], Any],
        plain_values: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return a value for each element, with shape (point_count, element_count).

        Args:
            points: Coordinates, with shape (point_count, coordinate_count).
            convert_block: Maps a structure and its coordinates to its elements' values, both with the points last.
            plain_values: The values for parameters with no structure, in the shape of `points`, which is the default.
        """
        plain_values = points if plain_values is None else plain_values
        blocks = {name: plain_values[:, param_slice] for name, param_slice in self.coordinate_slices.items()}
        for name, structure in self.structures.items():
            values = convert_block(structure, points[:, self.coordinate_slices[name]].T)
            blocks[name] = values.reshape(math.prod(structure.dims), len(points)).T
        return np.concatenate(list(blocks.values()), axis=1)


def _get_start_hint(param: Param, hint_index: int) -> Any:
    """Return the start value (`hint_index` 0), or the low (1) or high (2) end of the start range, or else NaN."""
    if isinstance(param, Pytree) and hint_index:
        return param.compute_start_range()[hint_index - 1]
    if isinstance(param.start, tuple):
        return (np.nan, *param.start)[hint_index]
    return np.nan if hint_index or param.start is None or callable(param.start) else param.start


def _get_link_limit(param: Param, side: int) -> float:
    return getattr(param, "link_limits", Coefficient.link_limits)[side]


def _make_slices(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, slice]:
    """Return the slice that each array of `shapes` occupies when they are flattened and concatenated."""
    stops = np.cumsum([math.prod(dims) for dims in shapes.values()]).tolist()
    return dict(zip(shapes, map(slice, [0, *stops], stops, strict=False), strict=False))
