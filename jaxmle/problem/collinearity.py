"""Find the terms of a formula that the data cannot tell apart."""

import numpy as np

from jaxmle.data import Groups
from jaxmle.errors import DataError, format_list
from jaxmle.specification import Model

#: A term is collinear if the earlier ones leave less than this fraction of its norm unexplained. That is R's tolerance
#: in `lm`. The Hessian has the square of it, and so is singular to within rounding error.
COLLINEARITY_TOLERANCE = 1e-7
#: The rows for each term in a sample that is tested first. Terms that are independent in it are so in the table.
SAMPLE_ROWS_PER_TERM = 20
#: A message omits a term whose weight in the linear combination is less, between terms of unit norm.
MIN_REPORTED_WEIGHT = 1e-6


def require_independent_terms(model: Model, groups: Groups) -> None:
    """Raise `DataError` if a free term of a formula is a linear combination of the earlier ones in the whole table.

    A joint prior can identify such terms, so a model that has one passes.
    """
    for name, regression in model.regressions.items() if model.log_prior is None else ():
        members = regression.list_members(name)
        indices = [index for index, member in enumerate(members) if not model.params[member].is_fixed]
        sample = regression.get_design_matrix(groups.table, SAMPLE_ROWS_PER_TERM * len(members))
        if _find_dependency(sample[:, indices]) is None:
            continue
        if (dependency := _find_dependency(regression.get_design_matrix(groups.table)[:, indices])) is None:
            continue
        term, *other_terms = (repr((regression.terms or ())[indices[index]]) for index in dependency)
        cause = f"is collinear with {format_list(other_terms)}" if other_terms else "is zero in every row"
        raise DataError(
            f"In the formula {regression.formula!r} of {name!r}, the term {term} {cause}, so the data cannot "
            f"determine its coefficient. Remove a term, or use model.fix(**{{{members[indices[dependency[0]]]!r}: 0}})."
        )


def _find_dependency(matrix: np.ndarray) -> list[int] | None:
    """Return the index of the first column that depends on the earlier ones, followed by theirs, or else None."""
    norms = np.linalg.norm(matrix, axis=0)
    triangle = np.linalg.qr(matrix / np.where(norms > 0, norms, 1), mode="r")
    residual_norms = np.pad(np.abs(triangle.diagonal()), (0, matrix.shape[1] - len(triangle)))
    if not (is_dependent := residual_norms < COLLINEARITY_TOLERANCE).any():
        return None
    index = int(is_dependent.argmax())
    weights = np.linalg.solve(triangle[:index, :index], triangle[:index, index])
    return [index, *np.flatnonzero(np.abs(weights) > MIN_REPORTED_WEIGHT).tolist()]
