"""Parameters that are a linear predictor on their link scale, as declared by `Model.regress`."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from jaxmle.data import Groups, Table
from jaxmle.data.labels import MISSING_CODE, fill_missing_codes
from jaxmle.errors import DataError, ModelError
from jaxmle.specification.bounds import get_namespace, move_inside
from jaxmle.specification.derived_columns import Role, make_derived_name
from jaxmle.specification.formula import Design, Encoding, build_design, list_formula_columns, parse_formula
from jaxmle.specification.link import apply_constant_inverse_link, apply_link
from jaxmle.specification.parameter import Coefficient, Param, ParameterSpec, convert_to_floats

INTERCEPT = "Intercept"
#: The distance by which a `start` on a bound is moved inside, as a fraction of the box or of one unit. Nearer to the
#: bound, the gradient on the link scale vanishes.
START_MARGIN = 1e-3

#: The designs that `Regression.bind_table` has built, until `Regression.encode_rows` takes them for the same table.
_pending_designs: WeakKeyDictionary[Table, dict[Regression, Design]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class LinkedStart:
    """The start function of a parameter with the given `limits`, on its link scale."""

    function: Callable[[Any], Any]
    limits: tuple[float, float]

    def __call__(self, d: Any) -> Any:
        return _link_start(self.function(d), *self.limits)


@dataclass(frozen=True, eq=False)
class Regression:
    """A parameter's formula. It has the methods of `Variation`, and its *members* are its coefficients.

    The last four attributes are set when the model is bound to a table.

    Attributes:
        name: The parameter.
        formula: The right side of a formula.
        limits: The parameter's bounds, which define the link.
        start: The parameter's `start` on the link scale, or its range of starts on its own.
        terms: The name of each column of the design matrix.
        constant_terms: The terms whose sum is one in every row: the intercept, or else the levels of a factor.
        magnitudes: The largest absolute value of each term in the table.
        encoding: What the formula has learned from the table.
    """

    name: str
    formula: str
    limits: tuple[float, float]
    start: Any = field(default=None, repr=False)
    terms: tuple[str, ...] | None = None
    constant_terms: tuple[str, ...] = ()
    magnitudes: tuple[float, ...] = field(default=(), repr=False)
    encoding: Encoding | None = field(default=None, repr=False)

    @classmethod
    def from_spec(cls, name: str, spec: ParameterSpec, formula: Any) -> Regression:
        """Return the regression of parameter `name` on `formula`, or raise `ModelError` if `spec` allows none."""
        prefix = f"Parameter {name!r} cannot have a formula, as"
        if not isinstance(spec, Param) or spec.dims:
            raise ModelError(f"{prefix} it is not a scalar. Declare a parameter for each element that needs one.")
        if spec.is_fixed:
            raise ModelError(f"{prefix} it is fixed.")
        if callable(spec.lower) or callable(spec.upper):
            raise ModelError(
                f"{prefix} a bound that is a function of the data would give each group another link. Give it constant "
                "bounds, such as (0, 1) for a fraction of that bound."
            )
        if spec.prior is not None:
            raise ModelError(
                f"{prefix} its prior does not apply to coefficients. Remove it, and give `log_prior` a function of "
                f"coefficients such as p['{name}[{INTERCEPT}]']."
            )
        parse_formula(name, formula)
        limits, start = (float(spec.limits[0]), float(spec.limits[1])), spec.start
        if callable(start):
            start = LinkedStart(start, limits)
        elif start is not None and not isinstance(start, tuple):
            start = float(_link_start(np.asarray(start, float), *limits))
        return cls(name, formula, limits, start)

    @property
    def is_bound(self) -> bool:
        return self.terms is not None

    @property
    def column_names(self) -> list[Hashable]:
        return [*(self.encoding.column_types if self.encoding else list_formula_columns(self.name, self.formula))]

    @property
    def trace_key(self) -> Hashable:
        return self.terms, self.limits

    def list_members(self, name: str) -> list[str]:
        return [name] if self.terms is None else [f"{name}[{term}]" for term in self.terms]

    def bind_table(self, table: Table) -> Regression:
        design = self._build_compact_design(Groups(table, None))
        if not design.terms:
            raise DataError(f"The formula {self.formula!r} of {self.name!r} has no terms for this table.")
        constant_terms = (design.terms[part] for part in design.term_slices if _sums_to_one(design.matrix[:, part]))
        regression = replace(
            self,
            terms=design.terms,
            constant_terms=(INTERCEPT,) if INTERCEPT in design.terms else next(constant_terms, ()),
            magnitudes=tuple(design.magnitudes.tolist()),
            encoding=design.encoding,
        )
        _pending_designs.setdefault(table, {})[regression] = design
        return regression

    def make_member_specs(self, name: str, spec: ParameterSpec) -> dict[str, ParameterSpec]:
        terms = self.terms or ()
        slope_start = None if self.start is None or isinstance(self.start, tuple) else 0.0
        return {
            member: Coefficient(start=self.start, link_limits=self.limits)
            if term in self.constant_terms
            else Coefficient(start=slope_start, link_limits=self.limits, scale=len(terms) ** -0.5 / (magnitude or 1))
            for member, term, magnitude in zip(self.list_members(name), terms, self.magnitudes, strict=True)
        }

    def expand_value(self, name: str, value: Any) -> dict[str, Any]:
        if not self.constant_terms:
            raise ModelError(
                f"The formula {self.formula!r} has no intercept, so {name!r} cannot have one value in every row. Give "
                f"a value for each coefficient, such as {self.list_members(name)[0]!r}."
            )
        value = convert_to_floats(value, f"The value of {name!r}")
        if (is_outside := (value < self.limits[0]) | (value > self.limits[1])).any():
            raise ModelError(f"The value {value[is_outside][0]} of {name!r} is outside its bounds {self.limits}.")
        members = zip(self.list_members(name), self.terms or (), strict=True)
        return {member: self.apply_link(value) * (term in self.constant_terms) for member, term in members}

    def apply_link(self, values: np.ndarray) -> np.ndarray:
        """Return the parameter's `values` on the link scale. One on a bound is moved inside by a negligible amount."""
        return np.asarray(apply_link(move_inside(values, *self.limits), *self.limits))

    def encode_rows(self, name: str, groups: Groups, is_optional: np.ndarray | bool) -> dict[Hashable, np.ndarray]:
        design = _pending_designs.get(groups.table, {}).pop(self, None)
        design = design or self._build_compact_design(groups)
        if design.terms != self.terms:
            raise DataError(
                f"The formula {self.formula!r} of {name!r} has the terms {design.terms} in this table, but had "
                f"{self.terms} in the one that it was first fitted to."
            )
        matrix = design.matrix[:, self._has_intercept :]
        if design.missing_masks:
            for column_name, is_missing in design.missing_masks.items():  # raises unless the rows are optional
                fill_missing_codes(groups, column_name, np.where(is_missing, MISSING_CODE, 0), is_optional)
            is_incomplete = np.any(list(design.missing_masks.values()), axis=0)
            row_indices = np.where(is_incomplete, MISSING_CODE, np.cumsum(~is_incomplete) - 1)
            matrix = matrix[fill_missing_codes(groups, name, row_indices, is_optional=True)]
        # A likelihood gets one value for each row from a column, so a lone intercept keeps its own.
        return {make_derived_name(name, Role.DESIGN): matrix if matrix.shape[1] else np.ones((len(matrix), 1))}

    def get_design_matrix(self, table: Table, max_row_count: int | None = None) -> np.ndarray:
        """Return the design matrix, with shape (rows, terms), of a `table` that has the model's derived columns.

        If all groups of an array batch share their rows of it, it has only those. With `max_row_count`, it is a
        sample of the rows.
        """
        matrix = table.get_stored_rows(make_derived_name(self.name, Role.DESIGN))
        if max_row_count and len(matrix) > max_row_count:  # evenly spaced rows could miss a level that recurs
            matrix = matrix[np.random.default_rng(0).integers(len(matrix), size=max_row_count)]
        return matrix if matrix.shape[1] == len(self.terms or ()) else np.column_stack([np.ones(len(matrix)), matrix])

    def build_matrix(self, groups: Groups) -> np.ndarray:
        """Return the design matrix of any table, with NaN in each row that has a missing value."""
        design = build_design(self.name, self.formula, groups, self.encoding)
        matrix = np.full((groups.table.row_count, len(design.terms)), np.nan)
        matrix[~np.any([np.zeros(len(matrix), bool), *design.missing_masks.values()], axis=0)] = design.matrix
        return matrix

    def compute_row_values(self, name: str, member_values: Sequence[Any], columns: Mapping[Any, Any]) -> Any:
        matrix = columns[make_derived_name(name, Role.DESIGN)]
        xp, slopes = get_namespace(matrix, *member_values), member_values[-matrix.shape[-1] :]
        predictor = matrix @ xp.stack(slopes)
        if len(slopes) < len(member_values):
            predictor = member_values[0] + predictor
        return apply_constant_inverse_link(predictor, *self.limits)

    def find_absent_members(self, name: str, groups: Groups) -> np.ndarray:
        is_nonzero = groups.table.get_stored_rows(make_derived_name(name, Role.DESIGN)) != 0
        offsets = groups.offsets if len(is_nonzero) == groups.table.row_count else [0]
        is_present = np.logical_or.reduceat(is_nonzero if groups.is_sorted else is_nonzero[groups.row_order], offsets)
        is_absent = np.zeros((len(self.terms or ()), len(groups)), bool)
        is_absent[-is_present.shape[1] :] = ~is_present.T
        return is_absent

    def _build_compact_design(self, groups: Groups) -> Design:
        """Return the design of `groups`, with only one group's rows if those are broadcast to all.

        A transform learns its state from all rows, as it would from the equivalent long table.
        """
        names = self.column_names if self.encoding else list_formula_columns(self.name, self.formula, groups.table)
        if (shared_table := groups.table.take_shared_rows(names)) is not None:
            design = build_design(self.name, self.formula, Groups(shared_table, None), self.encoding)
            if not design.missing_masks and (self.encoding or not any(design.encoding.transform_state.values())):
                return design
        return build_design(self.name, self.formula, groups, self.encoding)

    @property
    def _has_intercept(self) -> bool:
        """Whether the first term is the intercept, which the derived column omits."""
        return (self.terms or ())[:1] == (INTERCEPT,) and self.magnitudes[0] == 1


def _sums_to_one(matrix: np.ndarray) -> bool:
    """Return whether every row does. The first is tested alone, since it rules out almost every term."""
    tolerance = math.sqrt(np.finfo(float).eps)
    return all(np.abs(rows.sum(1) - 1).max() <= tolerance for rows in (matrix[:1], matrix))


def _link_start(start: Any, lower: float, upper: float) -> Any:
    margin = START_MARGIN * min(upper - lower, 1)
    return apply_link(move_inside(start, lower, upper, (margin, margin)), lower, upper)
