"""The two exception types, argument checks, and helpers that format error messages."""

import difflib
from collections.abc import Iterable, Sequence
from numbers import Integral

#: The exceptions that JAX raises for a derivative that it does not implement.
MISSING_DERIVATIVE_ERRORS = (TypeError, ValueError, NotImplementedError)

#: The default number of items that a message lists, so that it stays readable for a large table.
MAX_LISTED_ITEMS = 8
#: The `difflib` similarity ratio, from 0 to 1, from which a name is suggested: one wrong letter in four passes.
MIN_NAME_SIMILARITY = 0.7
#: Bits in a seed. Start sampling appends a 4-bit stream number, and the result fits in a signed 64-bit integer.
SEED_BIT_COUNT = 59


class DataError(ValueError):
    """The table cannot be fitted as it is. The message names the column, group and row."""


class ModelError(ValueError):
    """The likelihood or its parameters cannot be fitted as written. The message names the invalid part."""


def format_list(items: Sequence[object], max_count: int = MAX_LISTED_ITEMS) -> str:
    """Join the first `max_count` of `items` with commas, and append the number of omitted items."""
    text = ", ".join(map(str, items[:max_count]))
    return text if len(items) <= max_count else f"{text} and {len(items) - max_count:,} more"


def suggest_alternatives(name: object, valid_names: Iterable[object]) -> str:
    """Return a sentence that suggests the closest of `valid_names` to `name`, or lists them if none is close."""
    candidates = {str(valid_name).strip().casefold(): valid_name for valid_name in valid_names}
    if matches := difflib.get_close_matches(str(name).strip().casefold(), candidates, n=1, cutoff=MIN_NAME_SIMILARITY):
        return f"Did you mean {candidates[matches[0]]!r}?"
    return f"It has {format_list([repr(valid_name) for valid_name in candidates.values()]) or 'none'}."


def require_seed(seed: object) -> int:
    """Return `seed` as an `int`, or raise `ModelError` if it is not an integer in the supported range."""
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**SEED_BIT_COUNT:
        raise ModelError(f"`seed` must be an integer from 0 to 2**{SEED_BIT_COUNT} - 1, not {seed!r}.")
    return int(seed)


def require_count(count: object, name: str) -> int:
    """Return `count` as an `int`, or raise `ModelError` for the argument `name` if it is not a positive integer."""
    if not isinstance(count, Integral) or int(count) < 1:
        raise ModelError(f"`{name}` must be a positive integer, not {count!r}.")
    return int(count)
