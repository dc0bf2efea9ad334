"""Map the estimates of a source model to points of a target model, by parameter name."""

import itertools
import math
from collections.abc import Mapping

import numpy as np

from jaxmle.comparison.coefficient_mapping import make_coefficient_maps
from jaxmle.data.labels import MISSING_CODE, encode_labels
from jaxmle.problem import Problem
from jaxmle.specification import Model
from jaxmle.specification.derived_columns import Role, make_derived_name
from jaxmle.specification.variation import Variation, get_base_name

#: Combinations of values of the unmatched parameters per mapped point. All of them would be exponentially many.
MAX_COMBINATIONS = 96
#: Unmatched source parameters whose values are tried for an unmatched target parameter. Each adds combinations.
MAX_SUBSTITUTE_PARAMETERS = 2
#: The coordinate, before clipping to the bounds, where the source has no value, as for a level that a group lacks.
FILL_VALUE = 0.5


def get_parameter_names(*models: Model) -> set[str]:
    """Return the names of the parameters of `models`. A varied parameter has its base name and one for each level."""
    return {name for model in models for name in (*model.params, *model.varied)}


def match_parameters(target: Problem, source: Model) -> dict[str, str]:
    """Return, for each parameter of `target` that has one, the parameter of `source` that supplies its value.

    That is the parameter with the same name and shape. For a level of a varied parameter, it can also be the unvaried
    parameter, or the level of another factor that contains this level. `coefficient_mapping` handles formulas.
    """
    model = target.model
    source_names = {name: name for name in model.params}
    for base_name, variation in model.varied.items():
        if not isinstance(variation, Variation) or base_name in source.regressions:
            source_names |= dict.fromkeys(model.expand_param_name(base_name), "")
        elif base_name not in source.varied:
            source_names |= dict.fromkeys(model.expand_param_name(base_name), base_name)
        elif source.varied[base_name].column_names != variation.column_names:
            parent_levels, source_members = (
                _find_parent_levels(target, source, base_name),
                source.expand_param_name(base_name),
            )
            for level, member in enumerate(model.expand_param_name(base_name)):
                source_names[member] = source_members[parent_levels[level]] if level in parent_levels else ""
    return {
        name: source_name
        for name, source_name in source_names.items()
        if source_name in source.params and source.params[source_name].dims == model.params[name].dims
    }


def _find_parent_levels(target: Problem, source: Model, base_name: str) -> dict[int, int]:
    """Map each level index of the parameter `base_name` in `target` to that in `source`, if its rows have only one."""
    variation = source.varied[base_name]
    assert isinstance(variation, Variation)
    target_levels = target.groups.table.get_values(make_derived_name(base_name, Role.LEVEL))
    source_levels = encode_labels(target.groups, variation.by, variation.levels or (), "")
    pairs = np.unique(np.column_stack([target_levels, source_levels])[source_levels != MISSING_CODE], axis=0)
    return dict(pairs[np.bincount(pairs[:, 0])[pairs[:, 0]] == 1].tolist())


def map_points(
    target: Problem, group_ids: np.ndarray, source: Model, source_params: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Return points of `target` at which it may reproduce `source`.

    Args:
        target: The problem to map to.
        group_ids: The group of each source point, with shape (points,).
        source: The model to map from.
        source_params: Each parameter of `source`, with the points on the first axis.

    Returns:
        An array of shape (points, combinations, coordinates). Combinations differ in the unmatched parameters.
    """
    layout = target.layout
    source_names = match_parameters(target, source)
    coefficient_maps = make_coefficient_maps(target, source)
    mapped_values = {
        name: each for mapping in coefficient_maps for name, each in mapping.map_values(source_params).items()
    }
    matched_names = {*source_names.values(), *(name for mapping in coefficient_maps for name in mapping.source_names)}
    unmatched_names = [name for name in source.params if name not in matched_names]
    options_by_parameter = []
    for name, coordinate_slice in layout.coordinate_slices.items():
        lower, upper = target.lower[group_ids, coordinate_slice], target.upper[group_ids, coordinate_slice]
        if source_name := source_names.get(name):
            options = [convert_to_coordinates(target, name, source_params[source_name])]
        elif name in mapped_values:
            options = [mapped_values[name][:, None]]
        elif layout.slope_scales[coordinate_slice].any():
            options = [np.zeros(lower.shape)]
        elif name in layout.structures:
            options = [target.start_sampler.sample_random_starts(group_ids, np.array([0]))[:, 0, coordinate_slice]]
        else:
            substitutes = {
                other_name: convert_to_coordinates(target, name, source_params[other_name])
                for other_name in unmatched_names
                if source.params[other_name].dims == layout.params[name].dims
            }
            options = _propose_values(name, lower, upper, substitutes)
        fill_values = np.clip(FILL_VALUE, lower, upper)
        options = [np.where(np.isfinite(option), np.clip(option, lower, upper), fill_values) for option in options]
        options_by_parameter.append(np.stack(options or [fill_values], 1))
    combinations = _select_combinations([stacked.shape[1] for stacked in options_by_parameter])
    return np.concatenate(
        [stacked[:, indices] for stacked, indices in zip(options_by_parameter, combinations.T, strict=True)], axis=2
    )


def _propose_values(
    name: str, lower: np.ndarray, upper: np.ndarray, substitutes: Mapping[str, np.ndarray]
) -> list[np.ndarray]:
    """Return values of the unmatched target parameter `name` at which the target may reduce to the source.

    If the source varies the parameter, they are the mean of its levels and each level. Otherwise they are those of
    other source parameters, as when one learning rate is split in two, and then zero, the bounds, and one or the
    midpoint of the bounds.

    Args:
        name: The parameter's name.
        lower: Its lower bounds, with shape (points, parameter coordinates), as for every other array.
        upper: Its upper bounds.
        substitutes: The values of the unmatched source parameters that have its shape, by name.
    """
    base_name = get_base_name(name)
    if level_values := [values for key, values in substitutes.items() if get_base_name(key) == base_name]:
        return [np.ma.masked_invalid(level_values).mean(0).filled(np.nan), *level_values]
    constants = [np.full(lower.shape, value) for value in (0.0, 1.0) if ((lower < value) & (value < upper)).any()]
    finite_bounds = [bound for bound in (lower, upper) if np.isfinite(bound).all()]
    midpoints = [(lower + upper) / 2] if not constants and len(finite_bounds) == 2 else []
    substitute_values = list(substitutes.values())[:MAX_SUBSTITUTE_PARAMETERS]
    return [*substitute_values, *constants[:1], *finite_bounds, *constants[1:], *midpoints]


def convert_to_coordinates(problem: Problem, name: str, values: np.ndarray) -> np.ndarray:
    """Convert `values` of the parameter `name`, of shape (points, *dims), to shape (points, parameter coordinates)."""
    if (structure := problem.layout.structures.get(name)) is None:
        return values.reshape(len(values), -1)
    with np.errstate(all="ignore"):
        return structure.compute_coordinates(np.moveaxis(values, 0, -1)).T


def _select_combinations(option_counts: list[int]) -> np.ndarray:
    """Return option indices, with shape (combinations, parameters).

    They are the Cartesian product if it has at most `MAX_COMBINATIONS` rows. Otherwise they are its diagonal, where
    all parameters take the same option index, followed by a fixed random sample.
    """
    if math.prod(option_counts) <= MAX_COMBINATIONS:
        return np.array(list(itertools.product(*map(range, option_counts))))
    diagonal = np.minimum(np.arange(max(option_counts))[:, None], np.array(option_counts) - 1)
    sample = np.random.default_rng(0).integers(option_counts, size=(MAX_COMBINATIONS, len(option_counts)))
    return np.concatenate([diagonal, sample])[:MAX_COMBINATIONS]
