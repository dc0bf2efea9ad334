"""A parameter that is a pytree of arrays. Inside jaxmle it is one flat vector, and the user's code gets the tree."""

import copy
import math
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.errors import ModelError
from jaxmle.specification.bounds import get_namespace
from jaxmle.specification.parameter import Param, ParameterSpec, convert_to_floats

#: In standard deviations. A uniform distribution of this half-width has unit variance.
UNIFORM_HALF_WIDTH = math.sqrt(3)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Pytree(Param):
    """An unbounded parameter that is any pytree of arrays, such as an Equinox or Flax module.

    The likelihood receives a tree of the same structure, and `Fit.params` holds one. Its floating-point arrays are
    estimated, in float64. Every other leaf, such as a function, a Python number or an integer array, is constant.

    Args:
        initial: The tree. Its values are the first start, and later starts are random at the scale of each array.
        prior: A function that returns the log-density of the flat vector of all its weights, or of each weight, or a
            distribution of each weight. A model's `log_prior` receives the tree instead.
    """

    treedef: Any = None
    #: For each leaf, its value if it is constant, and otherwise None.
    static_leaves: tuple[Any, ...] = ()
    #: The shape of each estimated leaf, by its path.
    leaf_shapes: Any = None

    def __init__(self, initial: Any, *, prior: Any = None) -> None:
        path_leaves, treedef = jax.tree.flatten_with_path(initial)
        arrays = {jax.tree_util.keystr(path): leaf for path, leaf in path_leaves if _is_inexact_array(leaf)}
        if not sum(array.size for array in arrays.values()):
            raise ModelError(
                "`initial` of a Pytree has no floating-point array. Python numbers and integer arrays are constants: "
                "convert those to estimate with np.array(value, float)."
            )
        for path, array in arrays.items():
            if np.iscomplexobj(array) or not np.isfinite(np.asarray(array, float)).all():
                raise ModelError(f"The leaf `initial{path}` of a Pytree must hold finite real numbers.")
        start = np.concatenate([np.asarray(array, float).ravel() for array in arrays.values()])
        super().__init__(start=start, shape=start.size, prior=prior)
        vars(self).update(
            treedef=treedef,
            static_leaves=tuple(None if _is_inexact_array(leaf) else leaf for _, leaf in path_leaves),
            leaf_shapes={path: tuple(array.shape) for path, array in arrays.items()},
        )

    def __repr__(self) -> str:
        return f"Pytree({self.shape:,} weights in {len(self.leaf_shapes):,} arrays)"

    def __replace__(self, /, **changes: Any) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self) | changes)
        return duplicate

    __copy__ = __replace__  # the default would use `__getstate__`

    def __getstate__(self) -> dict[str, Any]:
        # A tree is pickled in place of its definition, which in Equinox holds a sentinel that loses its identity.
        tree = self.treedef.unflatten(range(len(self.static_leaves)))
        return vars(self) | {"treedef": tree, "static_leaves": tuple(map(_make_picklable, self.static_leaves))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, treedef=jax.tree.structure(state["treedef"]))

    def fix_values(self, values: np.ndarray) -> Self:
        """Return a copy whose weights are fixed at the flat vector `values`."""
        fixed = copy.copy(self)
        vars(fixed).update(lower=values, upper=values, start=values, limits=(values, values), is_fixed=True)
        return fixed

    def build_tree(self, values: Any) -> Any:
        """Return the tree for `values`, of shape (..., weights). Each estimated leaf gets those leading axes."""
        parts = get_namespace(values).split(values, self._split_indices, axis=-1)
        arrays = (
            part.reshape(values.shape[:-1] + shape)
            for part, shape in zip(parts, self.leaf_shapes.values(), strict=True)
        )
        return self.treedef.unflatten([next(arrays) if leaf is None else leaf for leaf in self.static_leaves])

    def flatten_tree(self, tree: Any, description: str) -> Any:
        """Invert `build_tree`. An array of shape (..., weights) is returned as it is.

        Raises:
            ModelError: If the arrays of `tree` differ from those of `initial`. The message starts with `description`.
        """
        is_single_leaf = self.treedef.num_nodes == 1
        if _is_inexact_array(tree) and tree.shape[-1:] == self.dims and not is_single_leaf:
            return tree
        leaves = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
        parts: list[Any] = []
        for path, shape in self.leaf_shapes.items():
            if path not in leaves:
                raise ModelError(f"{description} must have the structure of its Pytree, but has no leaf {path!r}.")
            leaf = leaves[path]
            array = leaf if isinstance(leaf, jax.core.Tracer) else convert_to_floats(leaf, f"{description}, at {path},")
            leading_shape = array.shape[: max(array.ndim - len(shape), 0)]
            if array.shape != leading_shape + shape or (parts and leading_shape != parts[0].shape[:-1]):
                if is_single_leaf and array.shape[-1:] == self.dims:
                    return array
                raise ModelError(f"{description} has shape {array.shape} at {path!r}. Expected shape {shape}.")
            parts.append(array.reshape(*leading_shape, math.prod(shape)))
        return get_namespace(*parts).concatenate(parts, axis=-1)

    def compute_start_range(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the range of each weight's random starts, which have the mean and variance of its initial array.

        So an array of zeros or ones, such as a bias, keeps its value, unless every array is constant.
        """
        parts = [part for part in np.split(np.asarray(self.start), self._split_indices) if part.size]
        means, deviations = (
            np.repeat([statistic(part) for part in parts], [part.size for part in parts])
            for statistic in (np.mean, np.std)
        )
        is_constant = not any(map(np.ptp, parts))
        half_widths = len(means) ** -0.5 if is_constant else UNIFORM_HALF_WIDTH * deviations
        return means - half_widths, means + half_widths

    @property
    def _split_indices(self) -> np.ndarray:
        return np.cumsum(list(map(math.prod, self.leaf_shapes.values())))[:-1]


def build_trees(specs: Mapping[str, ParameterSpec], params: Mapping[str, Any]) -> dict[str, Any]:
    """Return `params` with the flat vector of each `Pytree` in `specs` converted to its tree."""
    return {
        name: spec.build_tree(value) if isinstance(spec := specs.get(name), Pytree) else value
        for name, value in params.items()
    }


def flatten_value(name: str, spec: ParameterSpec | None, value: Any) -> Any:
    """Return the user's `value` of parameter `name` as a flat array if `spec` is a `Pytree`, or else unchanged."""
    return spec.flatten_tree(value, f"The value of {name!r}") if isinstance(spec, Pytree) else value


@dataclass(frozen=True)
class _FunctionReference:
    """It unpickles as the function with the dotted `name`."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)


def _return_input(x: Any) -> Any:
    return x


def _make_picklable(leaf: Any) -> Any:
    """Return `leaf`, or a reference to it if it is an activation function of JAX, which `pickle` cannot find."""
    name, code = str(getattr(leaf, "__name__", "")), getattr(leaf, "__code__", None)
    if name == "<lambda>" and code and code.co_argcount == 1 and code.co_code == (lambda x: x).__code__.co_code:
        return _return_input  # the default final activation of Equinox
    references = (_FunctionReference(f"{m.__name__}.{name}") for m in (jax.nn, jnp) if vars(m).get(name, ()) is leaf)
    return next(references, leaf)


def _is_inexact_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic | jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)
