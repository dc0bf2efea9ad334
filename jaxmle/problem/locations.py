"""Find, in a likelihood's jaxpr, the parameters that are the locations and the scales of several components."""

import math
from typing import NamedTuple

import numpy as np

from jaxmle.compiler.jax_compat import JaxprEqn
from jaxmle.compiler.tracing.jaxprs import Dependencies, propagate_dependencies
from jaxmle.problem.likelihood import Likelihood
from jaxmle.specification import Layout
from jaxmle.specification.structures import Covariance, Ordered, Simplex


class Components(NamedTuple):
    """The components of a mixture or the states of a hidden Markov model. A *feature* is one entry of a column's row.

    Attributes:
        column_indices: The likelihood's columns whose features, in this order, the locations are compared with.
        location_indices: The index of each location among the layout's elements, with shape (components, features).
        scale_features: For each scale parameter, the indices of the features that it applies to.
    """

    column_indices: list[int]
    location_indices: np.ndarray
    scale_features: dict[str, np.ndarray]


def find_components(likelihood: Likelihood, layout: Layout) -> Components | None:
    """Return the components of the model, or None unless at least two locations are compared with the same feature."""
    if not (column_locations := (roles := _find_roles(likelihood, layout))[0]):
        return None
    indices = {}
    for column_index, names in column_locations.items():
        elements = np.r_[*(layout.element_slices[name] for name in names)]
        entry_count = math.prod(likelihood.columns[column_index].entry_shape)
        if len(elements) % entry_count == 0 and len(elements) > entry_count:
            indices[column_index] = elements.reshape(-1, entry_count)
    if not indices:
        return None
    component_count = max(map(len, indices.values()))
    # Components are sorted by their first feature, so that must be the one of an `Ordered`.
    column_indices = sorted(
        (index for index in indices if len(indices[index]) == component_count),
        key=lambda index: not isinstance(layout.params[column_locations[index][0]], Ordered),
    )
    feature_columns = np.repeat(column_indices, [indices[index].shape[1] for index in column_indices])
    scale_features = {
        name: features
        for name, dependencies in roles[1].items()
        if (features := np.flatnonzero([index in dependencies for index in feature_columns])).size
    }
    return Components(column_indices, np.hstack([indices[index] for index in column_indices]), scale_features)


def _find_roles(likelihood: Likelihood, layout: Layout) -> tuple[dict[int, list[str]], dict[str, Dependencies]]:
    """Return the location parameters of each column, and what each scale parameter's residuals depend on.

    A location is subtracted from a column, as a normal mean is. In a model with none, it is a vector that multiplies or
    divides a column, as in a Poisson density. A scale divides a function of a column and a parameter. A dependency is
    a parameter's name or a column's index.
    """
    names = [name for name in layout.element_slices if not isinstance(layout.params[name], Simplex)]
    columns = frozenset(range(len(likelihood.columns)))
    subtracted: dict[str, int] = {}
    multiplied: dict[str, int] = {}
    scales: dict[str, Dependencies] = {name: columns for name in names if isinstance(layout.params[name], Covariance)}

    def record_roles(eqn: JaxprEqn, inputs: list[Dependencies]) -> None:
        if (primitive := eqn.primitive.name) not in ("sub", "mul", "div"):
            return
        for data, params in (inputs, inputs[::-1]):
            if params & columns or not data & columns:
                continue
            for name in filter(params.__contains__, names):
                is_vector = bool(layout.params[name].dims)
                if data - columns:
                    if primitive == "div" and params is inputs[1]:
                        scales.setdefault(name, data)
                elif len(data) == 1 and (len(params) == 1 if is_vector else primitive == "sub"):
                    (subtracted if primitive == "sub" else multiplied).setdefault(name, min(columns & data))

    params = [frozenset({name} - set(layout.fixed_values)) for name in likelihood.param_names]
    propagate_dependencies(
        likelihood.program.jaxpr, [*params, *(frozenset({index}) for index in sorted(columns))], record_roles
    )
    locations: dict[int, list[str]] = {}
    for name in names:
        if name not in scales and (column_index := (subtracted or multiplied).get(name)) is not None:
            locations.setdefault(column_index, []).append(name)
    return locations, scales
