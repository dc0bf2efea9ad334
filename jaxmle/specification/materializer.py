"""Evaluate a parsed formula on a frame. This module imports formulaic, which takes 0.1 s, so import it on demand."""

import copy
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from formulaic.materializers import PandasMaterializer
from formulaic.parser.types import Factor
from formulaic.transforms import C


class MaterializedTerms(NamedTuple):
    matrix: np.ndarray  # with shape (rows, terms), and contiguous columns
    spec: ModelSpec
    factor_values: dict[str, Any]  # before any encoding of levels


def materialize_terms(
    terms: Any, frame: pd.DataFrame, transform_state: dict[str, Any], factor_levels: Mapping[str, Sequence[Any]]
) -> MaterializedTerms:
    """Return the design matrix of `terms`. The last two arguments are those of an `Encoding`, or empty to learn one."""
    spec = ModelSpec(
        terms,
        na_action="ignore",
        output="numpy",
        transform_state=copy.deepcopy(transform_state),
        encoder_state={
            factor: (Factor.Kind.CATEGORICAL, {"categories": list(levels)}) for factor, levels in factor_levels.items()
        },
    )
    materializer = _InPlaceMaterializer(frame, context={"C": _mark_categorical})
    with warnings.catch_warnings(action="ignore"):  # for unknown levels and non-finite values, which the caller rejects
        matrix: Any = materializer.get_model_matrix(spec)
    factor_values = {name: factor.values.__wrapped__ for name, factor in materializer.factor_cache.items()}
    return MaterializedTerms(matrix.__wrapped__, matrix.model_spec, factor_values)


class _InPlaceMaterializer(PandasMaterializer):
    """Multiplies the factors of each column in the final matrix. The base class makes about four copies of each."""

    INTERFACE_EXPLICIT_OVERRIDES = False  # formulaic still checks the signatures

    def _encode_constant(self, value: Any, metadata: Any, encoder_state: Any, spec: Any, drop_rows: Any) -> Any:
        return value

    def _get_columns_for_term(self, factors: list[dict[str, Any]], spec: Any, scale: float = 1) -> dict[str, Any]:
        """Return the factors of each column by its name. The first factor's level changes fastest."""
        products = (product[::-1] for product in itertools.product(*(factor.items() for factor in factors[::-1])))
        return {
            ":".join(name for name, _ in product): [*(values for _, values in product), *[scale] * (scale != 1)]
            for product in products
        }

    def _combine_columns(self, cols: Sequence[tuple[str, Any]], spec: Any, drop_rows: Sequence[int]) -> Any:
        columns = np.empty((len(cols), self.nrows))
        for column, (_, factors) in zip(columns, cols, strict=True):
            first_factor, *other_factors = map(_unwrap_values, factors if isinstance(factors, list) else [factors])
            column[:] = first_factor
            for factor in other_factors:
                column *= factor
        return columns.T


def _unwrap_values(values: Any) -> np.ndarray:
    return np.asarray(getattr(values, "__wrapped__", values))


def _mark_categorical(values: Any, *args: Any, **options: Any) -> Any:
    """Formulaic's `C`, except that a level's name does not depend on whether whole numbers are stored as floats."""
    values = pd.Series(getattr(values, "__wrapped__", values))
    if values.dtype.kind == "f":
        if not np.isfinite(values).all():
            raise ValueError("The argument of `C` is not finite in every row.")
        if (values % 1 == 0).all() and (values.abs() < np.iinfo(np.int64).max).all():
            values = values.astype(np.int64)
    return C(values, *args, **options)
