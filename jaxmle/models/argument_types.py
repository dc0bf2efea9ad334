"""Check the arguments of the functions that create ready models, tasks and designs against their annotations."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import numpy as np
from pandas.api.types import is_list_like

from jaxmle.errors import ModelError
from jaxmle.specification.arguments import is_name


def check_argument_types[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Return `function`, made to raise a `ModelError` that names an argument whose type does not fit its annotation."""

    @functools.wraps(function)
    def call_with_checks(*args: P.args, **kwargs: P.kwargs) -> R:
        parameters = inspect.signature(function).parameters
        for name, value in [*zip(parameters, args, strict=False), *kwargs.items()]:
            # `Task` accepts a single code as `missing`.
            if name in parameters and name != "missing" and not _has_type(value, parameters[name].annotation):
                raise ModelError(f"`{name}` must be {_describe_type(parameters[name].annotation)}, not {value!r}.")
        return function(*args, **kwargs)

    return call_with_checks


def _has_type(value: Any, annotation: Any) -> bool:
    """Return whether `value` fits `annotation`. A `str` is any column name, and an unknown annotation fits all."""
    origin, item_types = get_origin(annotation) or annotation, get_args(annotation)
    if origin is UnionType:
        return any(_has_type(value, item_type) for item_type in item_types)
    if origin in (Sequence, tuple):
        if isinstance(value, str):
            return item_types == (Any,)  # labels of one character each
        is_sequence = is_list_like(value) and hasattr(value, "__len__") and not isinstance(value, Mapping)
        has_length = is_sequence and (origin is Sequence or len(value) == len(item_types))
        return has_length and all(_has_type(item, item_types[0]) for item in value)
    if origin is float:
        return not is_list_like(value) and np.asarray(value).dtype.kind in "biuf"
    if origin is str:
        return is_name(value)
    if origin is int:
        return isinstance(value, Integral)
    return origin not in (Mapping, NoneType) or isinstance(value, origin)


def _describe_type(annotation: Any) -> str:
    origin, item_types = get_origin(annotation) or annotation, get_args(annotation)
    if origin is UnionType:
        return " or ".join(map(_describe_type, item_types))
    if origin is Sequence:
        return "a list" if item_types == (Any,) else f"a list in which each item is {_describe_type(item_types[0])}"
    names = {str: "a name", int: "an integer", float: "a number", tuple: "a pair of numbers", Mapping: "a dict"}
    return names.get(origin, "None")
