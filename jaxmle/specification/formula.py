"""Turn a formula and a table into a design matrix, with formulaic, which is imported when it is first needed."""

import ast
import builtins
import functools
import itertools
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmle.data import Groups, Table
from jaxmle.data.labels import MISSING_CODE, canonicalize_label, encode_labels, factorize_labels, list_spellings
from jaxmle.errors import DataError, ModelError, format_list

#: The maximum number of levels of one column. Each is a parameter of the search, and a column with more is probably
#: continuous or an identifier.
MAX_LEVEL_COUNT = 500
#: A text column with this many distinct numbers, and fewer other labels, is a numeric one that was read incorrectly.
MIN_NUMERIC_LABEL_COUNT = 10
#: The number of parsed formulas that are kept. Parsing one takes about a millisecond.
FORMULA_CACHE_SIZE = 256

#: A number as text, with any decimal mark and thousands separators.
NUMBER_PATTERN = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")

UNKNOWN_LEVEL_MESSAGE = "This model's levels are those of the table that it was first fitted to."


class Encoding(NamedTuple):
    """What a formula has learned from a table. It holds only values that a saved fit can store.

    Attributes:
        column_types: For each column that the formula reads, "number", "boolean" or the tuple of its levels.
        transform_state: The state of each transform, such as the mean for `center(x)` or the knots for `bs(x)`.
        factor_levels: The levels of each categorical factor, such as `site` or `C(dose)`.
    """

    column_types: dict[str, Any]
    transform_state: dict[str, Any]
    factor_levels: dict[str, tuple[Any, ...]]


class Design(NamedTuple):
    """A design matrix for the rows of a table in which the formula's columns have no missing value."""

    matrix: np.ndarray  # with shape (complete rows, terms), and contiguous columns
    terms: tuple[str, ...]  # the name of each column of `matrix`
    magnitudes: np.ndarray  # the largest absolute value in each column
    term_slices: list[slice]  # the columns of each term of the formula, of which a factor has several
    missing_masks: dict[str, np.ndarray]  # for each column of the table that has missing values, its rows that do
    encoding: Encoding


def parse_formula(name: str, formula: Any) -> Any:
    """Return `formula`, that of parameter `name`, as formulaic's list of terms, or raise `ModelError`."""
    if not isinstance(formula, str):
        raise ModelError(f'The formula of {name!r} must be a string such as "x * site", not {formula!r}.')
    return _parse_text(name, formula)


@functools.lru_cache(FORMULA_CACHE_SIZE)
def _parse_text(name: str, formula: str) -> Any:
    import formulaic
    from formulaic.parser.algos.tokenize import tokenize

    try:
        terms = formulaic.Formula(formula)
    except Exception as error:  # its parser also raises Python's own exceptions
        reason = _summarize_error(error)
        if reason.startswith("Missing operator"):
            reason += " Put a column name that has spaces between backticks, as in `two words`."
        raise ModelError(f"Cannot parse the formula {formula!r} of {name!r}: {reason}") from None
    if hasattr(terms, "lhs"):
        raise ModelError(
            f"The formula {formula!r} of {name!r} has a left side, but the log-likelihood reads the response. Give "
            f"only the right side: {name}={formula.partition('~')[2].strip()!r}."
        )
    if not isinstance(terms, formulaic.SimpleFormula):
        raise ModelError(
            f"The formula {formula!r} of {name!r} must be one sum of terms, without `|`. For random effects, use "
            "`fit_hierarchical`."
        )
    if not formula.strip() or not len(terms):
        raise ModelError(f'The formula {formula!r} of {name!r} has no terms. For an intercept alone, write "1".')
    for operand, operator in itertools.pairwise(token.token for token in tokenize(formula)):
        if operator in ("**", "^") and operand not in (")", "]"):
            raise ModelError(
                f"In the formula {formula!r} of {name!r}, `{operator}` expands interactions, so it has no effect on "
                f"{operand!r}. For a power, write I(x**2) or poly(x, 2)."
            )
    return terms


def list_formula_columns(name: str, formula: str, table: Table | None = None) -> list[str]:
    """Return the columns that `formula` reads. A name such as `scale` or `np` counts only if `table` has it."""
    from formulaic.transforms import TRANSFORMS
    from formulaic.utils.code import sanitize_variable_names

    names: list[str] = []
    for factor in (factor for term in parse_formula(name, formula) for factor in term.factors):
        if factor.eval_method.value == "lookup":
            names.append(factor.expr)
        elif factor.eval_method.value == "python":
            aliases: dict[str, str] = {}
            nodes = list(ast.walk(ast.parse(sanitize_variable_names(factor.expr, {}, aliases), mode="eval")))
            calls = [node for node in nodes if isinstance(node, ast.Call)]
            variables = [node for node in nodes if isinstance(node, ast.Name)]
            local_names = {node.id for node in variables if isinstance(node.ctx, ast.Store)}
            names += [
                aliases.get(node.id, node.id)
                for node in variables
                if node.id not in local_names
                and all(node is not call.func for call in calls)
                and (not (node.id in TRANSFORMS or hasattr(builtins, node.id)) or (table and node.id in table))
            ]
            quotes = [call.args[0] for call in calls if getattr(call.func, "id", "") == "Q" and call.args]
            names += [str(quote.value) for quote in quotes if isinstance(quote, ast.Constant)]
    return list(dict.fromkeys(names))


def build_design(name: str, formula: str, groups: Groups, encoding: Encoding | None = None) -> Design:
    """Evaluate `formula`, that of parameter `name`, on `groups.table`. Without an `encoding`, learn one from it.

    Raises:
        DataError: If a column is absent, a level is not in `encoding`, or a term is not finite.
        ModelError: If an expression in the formula raises an exception.
    """
    from jaxmle.specification.materializer import materialize_terms

    table, context = groups.table, f"the formula {formula!r} of {name!r}"
    try:
        column_types, columns = {}, {}
        for each in encoding.column_types if encoding else list_formula_columns(name, formula, table):
            column_types[each], codes = (encoding.column_types[each], None) if encoding else _infer_type(table, each)
            columns[each] = _read_column(groups, each, column_types[each], codes)
    except DataError as error:
        raise DataError(f"{error} It is read by {context}.") from None
    if encoding is None:
        factors = {factor.expr for term in parse_formula(name, formula) for factor in term.factors}
        _reject_numeric_text(groups, {each: column_types[each] for each in columns if each in factors}, context)
    frame = pd.DataFrame(columns, pd.RangeIndex(table.row_count), copy=False)
    missing_masks = {each: mask for each, values in columns.items() if (mask := np.asarray(pd.isna(values))).any()}
    row_indices: Any = range(table.row_count)
    if missing_masks:
        row_indices = np.flatnonzero(~np.any(list(missing_masks.values()), axis=0))
        if not row_indices.size:
            raise DataError(f"Every row has a missing value in {format_list(list(map(repr, missing_masks)))}.")
        frame = frame.iloc[row_indices].reset_index(drop=True)
    if boolean_names := [each for each, column_type in column_types.items() if column_type == "boolean"]:
        frame = frame.astype(dict.fromkeys(boolean_names, bool))

    state = (encoding.transform_state, encoding.factor_levels) if encoding else ({}, {})
    try:
        matrix, spec, factor_values = materialize_terms(parse_formula(name, formula), frame, *state)
    except Exception as error:
        if encoding is None:
            _reject_numeric_text(groups, column_types, context)
        error_type = ModelError if encoding is None else DataError
        raise error_type(f"Cannot evaluate {context}: {_summarize_error(error)}") from error
    factor_levels = {
        factor: tuple(level if isinstance(level, int | float | np.generic) else str(level) for level in levels)
        for factor, (_, state) in spec.encoder_state.items()
        if (levels := state.get("categories")) is not None
    }
    for factor, levels in factor_levels.items():
        if len(levels) > MAX_LEVEL_COUNT:
            raise DataError(f"In {context}, {factor!r} has {len(levels):,} levels. The maximum is {MAX_LEVEL_COUNT}.")
        if factor in columns:  # `_read_column` has checked its levels
            continue
        values = pd.Series(factor_values[factor])
        if (indices := np.flatnonzero(~values.isin(levels))).size:
            raise DataError(
                f"In {context}, {factor!r} is {values.iloc[indices[:1]].tolist()[0]!r} in "
                f"{groups.describe_row(row_indices[indices[0]])} (rows affected: {indices.size:,}), which is not one "
                f"of {format_list(list(map(repr, levels)))}. {UNKNOWN_LEVEL_MESSAGE if encoding else ''}".strip()
            )
    terms = tuple(spec.column_names)
    magnitudes = np.maximum(matrix.max(0), -matrix.min(0))
    if not np.isfinite(magnitudes).all():
        column_index = np.isfinite(magnitudes).argmin()
        indices = np.flatnonzero(~np.isfinite(matrix[:, column_index]))
        raise DataError(
            f"In {context}, the term {terms[column_index]!r} is {matrix[indices[0], column_index]} in "
            f"{groups.describe_row(row_indices[indices[0]])} (rows affected: {indices.size:,})."
        )
    encoding = encoding or Encoding(column_types, _replace_lists(spec.transform_state), factor_levels)
    return Design(matrix, terms, magnitudes, list(spec.term_slices.values()), missing_masks, encoding)


def _infer_type(table: Table, name: str) -> tuple[Any, np.ndarray | None]:
    """Return the entry of `Encoding.column_types` for column `name`, and for labels the index of each row's level.

    Text is categorical, as it is to formulaic.
    """
    first_values = table.take_rows(range(1)).get_values(name)  # it raises if there is no such column
    categories = table.get_categories(name)
    if categories is None and table.is_numeric(name):
        return "boolean" if table.is_boolean(name) else "number", None
    codes, labels = factorize_labels(table, name)
    levels = list_spellings(labels)
    if categories is None:
        inferred_type = pd.api.types.infer_dtype(levels)
        if inferred_type in ("boolean", "integer", "floating", "mixed-integer-float", "decimal", "empty"):
            return "boolean" if inferred_type == "boolean" else "number", None
        if first_values.dtype.kind in "mM":
            return "number", None  # which `get_numbers` rejects with a remedy
        levels.sort(key=str)
    else:
        positions = {str(category): position for position, category in enumerate(categories)}
        levels.sort(key=lambda level: positions.get(str(level), len(positions)))
    if len(levels) > MAX_LEVEL_COUNT:
        raise DataError(
            f"Column {name!r} holds labels such as {levels[-1]!r}, and has {len(levels):,} levels. The maximum is "
            f"{MAX_LEVEL_COUNT}. If it should hold numbers, convert it."
        )
    indices = {canonicalize_label(level): index for index, level in enumerate(levels)}
    level_indices = np.array(
        [*(indices.get(canonicalize_label(label), MISSING_CODE) for label in labels), MISSING_CODE]
    )
    return tuple(level if isinstance(level, int | float) else str(level) for level in levels), level_indices[codes]


def _reject_numeric_text(groups: Groups, column_types: dict[str, Any], context: str) -> None:
    """Raise `DataError` for a column of `column_types` that holds numbers as text, which could be values or labels."""
    for name, levels in column_types.items():
        if not isinstance(levels, tuple) or groups.table.get_categories(name) is not None:
            continue
        labels = [level for level in levels if not NUMBER_PATTERN.fullmatch(str(level))]
        if labels and len(levels) - len(labels) < max(MIN_NUMERIC_LABEL_COUNT, len(labels)):
            continue
        content = f"numbers as text, such as {levels[0]!r}"
        if labels:
            row_index = np.argmax(encode_labels(groups, name, levels, "") == levels.index(labels[0]))
            content = f"numbers as text, and {labels[0]!r} in {groups.describe_row(row_index)}"
        raise DataError(
            f"In {context}, column {name!r} holds {content}. For a numeric term, convert the column, or read the file "
            "with the right `decimal`, `thousands` or `na_values`. For a factor, write "
            f"C({name if name.isidentifier() else f'`{name}`'})."
        )


def _read_column(groups: Groups, name: str, column_type: Any, codes: np.ndarray | None) -> Any:
    """Return column `name` as a `pd.Categorical` of the levels `column_type`, or else as float64.

    `codes` are the indices of its levels, if they are known.
    """
    if isinstance(column_type, tuple):
        codes = encode_labels(groups, name, column_type, UNKNOWN_LEVEL_MESSAGE) if codes is None else codes
        return pd.Categorical.from_codes(codes, pd.Index(column_type))
    numbers = groups.table.get_numbers(name)
    if numbers.ndim != 1:
        raise DataError(f"Column {name!r} must hold one number in each row, but has shape {numbers.shape}.")
    if column_type == "boolean" and (rows := np.flatnonzero(~np.isin(np.nan_to_num(numbers), (0, 1)))).size:
        raise DataError(f"Column {name!r} holds {numbers[rows[0]]} in {groups.describe_row(rows[0])}, not a boolean.")
    return numbers


def _replace_lists(state: Any) -> Any:
    """Return the nested `state` with tuples in place of lists, which a saved fit cannot store."""
    if isinstance(state, dict):
        return {key: _replace_lists(value) for key, value in state.items()}
    return tuple(map(_replace_lists, state)) if isinstance(state, list | tuple) else state


def _summarize_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
