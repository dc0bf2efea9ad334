"""Resolve the arguments with which public functions say what the groups of their data are."""

from collections.abc import Mapping
from typing import Any

from jaxmle.data.array_batch import ArrayBatch
from jaxmle.data.groups import KeyNames
from jaxmle.errors import ModelError


def resolve_grouping(data: Any, by: KeyNames, batch_ndim: int | None) -> tuple[Any, KeyNames]:
    """Return `data` and `by` for `make_problem`. With `batch_ndim`, they are an `ArrayBatch` and its key names."""
    if batch_ndim is not None:
        if by is not None:
            raise ModelError("Pass either `by`, for a table, or `batch_ndim`, for arrays, but not both.")
        data = ArrayBatch(data, batch_ndim)
    return data, list(data.key_names) if isinstance(data, ArrayBatch) and by is None else by


def wrap_arrays(data: Any, key_names: tuple[Any, ...]) -> Any:
    """Return `data` for a fit of a batch with `key_names`: an `ArrayBatch`, unless it is a table with those keys."""
    is_arrays = isinstance(data, Mapping) and not any(name in data for name in key_names)
    return ArrayBatch(data, len(key_names)) if is_arrays else data
