"""Parse arguments that name columns or parameters."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from jaxmle.errors import ModelError


def is_name(value: Any) -> bool:
    """Return whether `value` can be the name of one column."""
    return value is not None and pd.api.types.is_hashable(value)


def list_names(names: Any, description: str) -> list[Any]:
    """Return `names`, which is None, one name or a collection of them, as a list. `description` starts an error."""
    if names is None:
        return []
    name_list = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if isinstance(names, Mapping | bool) or not all(map(is_name, name_list)):
        raise ModelError(f"{description} must be a name or a list of names, not {names!r}.")
    return name_list
