"""Map a parameter between two models of which at least one gives it a formula.

On the link scale, a parameter is a design matrix times its members: one column of ones if it is constant, and an
indicator of each level under `vary`. The map projects the source's matrix on the target's. It is exact if the source
is nested in the target, also where their terms have different names, as `x` and `center(x) + z` do.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from jaxmle.data import Groups
from jaxmle.data.labels import encode_labels
from jaxmle.problem import Problem
from jaxmle.specification import Model
from jaxmle.specification.link import apply_constant_inverse_link
from jaxmle.specification.regression import Regression
from jaxmle.specification.variation import Variation

#: Between terms that are scaled to a largest magnitude of 1, a smaller weight is the rounding error of a zero.
MIN_WEIGHT = 1e-12

#: The weights for each pair of variations. They take a pass over the table, and every chunk of groups needs them.
_projections: WeakKeyDictionary[Groups, dict[Hashable, np.ndarray]] = WeakKeyDictionary()


@dataclass(frozen=True)
class CoefficientMap:
    """A map from the members of a source model's parameter to those of a target model's.

    Attributes:
        target_names: The target's members.
        source_names: The source's members.
        weights: The linear map on the link scale, with shape (target members, source members).
        target: The target's regression, or None if its members are on the parameter's own scale.
        source: The same for the source.
    """

    target_names: list[str]
    source_names: list[str]
    weights: np.ndarray
    target: Regression | None
    source: Regression | None

    def map_values(self, source_params: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the value of each target member, with shape (points,) as for each of `source_params`."""
        values = np.stack([source_params[name] for name in self.source_names])
        if self.target is not None and self.source is None:
            values = self.target.apply_link(values)
        values = self.weights @ np.nan_to_num(values)  # a member that a group lacks is NaN
        if self.source is not None and self.target is None:
            values = apply_constant_inverse_link(values, *self.source.limits)
        return dict(zip(self.target_names, values, strict=True))

    def match_members(self, source: Model) -> dict[str, str]:
        """Return, for each target member that represents a free member of `source`, the name of that member.

        It equals that member where one does, and otherwise depends on it most.
        """
        free_indices = [index for index, name in enumerate(self.source_names) if not source.params[name].is_fixed]
        weights, matches = self.weights[:, free_indices], {}
        for row in np.flatnonzero((np.count_nonzero(weights, axis=1) == 1) & np.isclose(weights.sum(1), 1)):
            matches[row] = np.abs(weights[row]).argmax()
        for column in sorted(set(range(len(free_indices))) - set(matches.values())):
            rows = [row for row in np.argsort(-np.abs(weights[:, column])) if row not in matches]
            matches |= dict.fromkeys(rows[:1], column)
        return {self.target_names[row]: self.source_names[free_indices[column]] for row, column in matches.items()}


def make_coefficient_maps(
    target: Problem, source: Model, source_names: Mapping[str, str] | None = None
) -> list[CoefficientMap]:
    """Return a map for each scalar parameter that both models have, and for which either has a formula.

    `source_names` gives the name in `source` of any parameter of `target` that has another name there.
    """
    model, maps = target.model, []
    for name in dict.fromkeys([*model.regressions, *source.regressions, *(source_names or ())]):
        source_name = (source_names or {}).get(name, name)
        regressions = model.regressions.get(name), source.regressions.get(source_name)
        members, source_members = model.expand_param_name(name), source.expand_param_name(source_name)
        specs = model.params.get(members[0]), source.params.get(source_members[0])
        if any(regressions) and all(spec is not None and not spec.dims for spec in specs):
            weights = _get_weights(target.groups, model.varied.get(name), source.varied.get(source_name))
            maps.append(CoefficientMap(members, source_members, weights, *regressions))
    return maps


def _get_weights(
    groups: Groups, target: Variation | Regression | None, source: Variation | Regression | None
) -> np.ndarray:
    """Return the least-squares weights of the terms of `target` for each term of `source`. None is a constant."""
    if isinstance(target, Regression) and target.constant_terms and source is None:
        return np.isin(target.terms or (), target.constant_terms)[:, None].astype(float)
    if isinstance(target, Regression) and isinstance(source, Regression):
        weights = np.equal.outer(target.terms or (), source.terms or ()).astype(float)
        if weights.any(0).all():
            return weights
    projections = _projections.setdefault(groups, {})
    if (target, source) not in projections:
        matrices = _build_matrix(groups, target), _build_matrix(groups, source)
        is_complete = ~np.isnan(matrices[0][:, 0] + matrices[1][:, 0])
        scales = [np.abs(matrix[is_complete]).max(0).clip(min=np.finfo(float).tiny) for matrix in matrices]
        weights = np.linalg.lstsq(matrices[0][is_complete] / scales[0], matrices[1][is_complete] / scales[1])[0]
        projections[target, source] = (
            np.where(np.abs(weights) < MIN_WEIGHT, 0, weights) * scales[1] / scales[0][:, None]
        )
    return projections[target, source]


def _build_matrix(groups: Groups, variation: Variation | Regression | None) -> np.ndarray:
    """Return the design matrix of `variation`, with shape (rows, members) and NaN in a row with a missing value."""
    if variation is None:
        return np.ones((groups.table.row_count, 1))
    if isinstance(variation, Regression):
        return variation.build_matrix(groups)
    level_indices = encode_labels(groups, variation.by, variation.levels or (), "")[:, None]
    return np.where(level_indices < 0, np.nan, level_indices == np.arange(len(variation.levels or ())))
