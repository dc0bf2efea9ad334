"""Parameters that have a value for each row, as declared by `Model.vary` and `Model.regress`.

Such a parameter is *varied*. Binding the model to a table replaces it with its *members*, which are its levels or its
coefficients, and derives a column from which the members give each row's value.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxmle.data import Groups, Table
from jaxmle.data.labels import encode_labels, fill_missing_codes, find_levels
from jaxmle.errors import DataError, ModelError, suggest_alternatives
from jaxmle.specification.bounds import get_namespace
from jaxmle.specification.derived_columns import Role, make_derived_name
from jaxmle.specification.fixing import fix_element, split_element_label
from jaxmle.specification.formula import MAX_LEVEL_COUNT, UNKNOWN_LEVEL_MESSAGE
from jaxmle.specification.parameter import ParameterSpec
from jaxmle.specification.regression import Regression

#: Up to this number of levels, a row's value is chosen by a chain of selects. The chain's cost grows with the number
#: of levels, so more use a gather.
MAX_SELECT_LEVEL_COUNT = 16


class Variation(NamedTuple):
    """The column that a parameter varies by, and its levels, which are None until the model is bound to a table.

    In the methods, `name` is the parameter's.
    """

    by: Hashable
    levels: tuple[str, ...] | None = None

    @property
    def is_bound(self) -> bool:
        return self.levels is not None

    @property
    def column_names(self) -> list[Hashable]:
        """The columns that `encode_rows` reads."""
        return [self.by]

    @property
    def trace_key(self) -> Hashable:
        """What the trace of `compute_row_values` depends on."""
        return self

    def list_members(self, name: str) -> list[str]:
        """Return the parameter name of each member, or `[name]` until they are known."""
        return [name] if self.levels is None else [f"{name}[{level}]" for level in self.levels]

    def bind_table(self, table: Table) -> Variation:
        """Return a copy that has the members in `table`."""
        if not 0 < len(levels := find_levels(table, self.by)) <= MAX_LEVEL_COUNT:
            raise DataError(f"Column {self.by!r} has {len(levels):,} levels. `vary` takes from 1 to {MAX_LEVEL_COUNT}.")
        return Variation(self.by, levels)

    def make_member_specs(self, name: str, spec: ParameterSpec) -> dict[str, ParameterSpec]:
        """Return the specification of each member, given `spec`, that of the parameter."""
        return dict.fromkeys(self.list_members(name), spec)

    def expand_value(self, name: str, value: Any) -> dict[str, Any]:
        """Return the value of each member at which the parameter is `value` in every row."""
        return dict.fromkeys(self.list_members(name), value)

    def encode_rows(self, name: str, groups: Groups, is_optional: np.ndarray | bool) -> dict[Hashable, np.ndarray]:
        """Return the derived column. A missing value raises `DataError`, except in the rows where `is_optional`."""
        level_indices = encode_labels(groups, self.by, self.levels or (), UNKNOWN_LEVEL_MESSAGE)
        return {make_derived_name(name, Role.LEVEL): fill_missing_codes(groups, self.by, level_indices, is_optional)}

    def compute_row_values(self, name: str, member_values: Sequence[Any], columns: Mapping[Any, Any]) -> Any:
        """Return the parameter's value in each row of `columns`, or in its only row if that has no axis of rows."""
        level_indices = columns[make_derived_name(name, Role.LEVEL)]
        xp = get_namespace(level_indices, *member_values)
        if len(member_values) > MAX_SELECT_LEVEL_COUNT:
            return xp.stack(member_values)[level_indices]
        selected_values = xp.broadcast_to(member_values[0], level_indices.shape + member_values[0].shape)
        for index, value in enumerate(member_values[1:], 1):
            is_level = level_indices.reshape(level_indices.shape + (1,) * value.ndim) == index
            selected_values = xp.where(is_level, value, selected_values)
        return selected_values

    def find_absent_members(self, name: str, groups: Groups) -> np.ndarray:
        """Return whether no row of a group depends on a member, with shape (members, groups)."""
        is_absent = np.ones((len(self.levels or ()), len(groups)), bool)
        is_absent[groups.table.get_values(make_derived_name(name, Role.LEVEL)), groups.row_group_ids] = False
        return is_absent


type Variations = Mapping[str, Variation | Regression]


def get_base_name(name: str) -> str:
    """Return `name` without its level or term: "alpha" for "alpha[a]"."""
    return name.partition("[")[0]


def expand_varied_params(params: Mapping[str, ParameterSpec], variations: Variations) -> dict[str, ParameterSpec]:
    """Return `params` with each parameter in `variations`, which must be bound, replaced by its members.

    A member keeps its specification if `params` already has it because it was fixed. A fixed "b[1]" that is not a
    level of the array `b` is an element of every level.
    """
    expanded_params: dict[str, ParameterSpec] = {}
    for name, spec in params.items():
        if name in variations:
            member_specs = variations[name].make_member_specs(name, spec)
            expanded_params |= {member: params.get(member, each) for member, each in member_specs.items()}
        elif get_base_name(name) not in variations:
            expanded_params[name] = spec
        elif name not in expanded_params:
            base_name, index = split_element_label(name)
            if base_name not in variations or not spec.dims or not spec.is_fixed or np.ptp(spec.limits[0]):
                noun = "term" if isinstance(variations[get_base_name(name)], Regression) else "level"
                raise ModelError(
                    f"The table has no {noun} for the fixed {name!r}. {suggest_alternatives(name, expanded_params)}"
                )
            for level_name in variations[base_name].list_members(base_name):
                level_spec, value = expanded_params[level_name], spec.limits[0].flat[0]
                expanded_params[level_name] = fix_element(level_name, level_spec, index, value)
    return expanded_params


def encode_varied_columns(
    variations: Variations, groups: Groups, is_optional: np.ndarray | bool
) -> dict[Hashable, np.ndarray]:
    """Return the derived column of each parameter in `variations`. The arguments are as for `encode_rows`."""
    columns: dict[Hashable, np.ndarray] = {}
    for name, variation in variations.items():
        columns |= variation.encode_rows(name, groups, is_optional)
    return columns


def select_row_params(
    variations: Variations, params: Mapping[str, Array], columns: Mapping[Any, Array]
) -> dict[str, Array]:
    """Return `params` as the user's functions receive them: a varied parameter has a value for each row.

    Args:
        variations: The varied parameters.
        params: The parameters, with a separate entry for each member.
        columns: One group's columns, which give a varied parameter a leading axis of rows, or a single row.
    """
    row_params = dict(params)
    for name, variation in variations.items():
        member_values = [row_params.pop(member) for member in variation.list_members(name)]
        row_params[name] = variation.compute_row_values(name, member_values, columns)
    return row_params
