"""Fix a parameter, or one element of it, as `Model.fix` does. A fixed element has equal bounds."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from jaxmle.errors import ModelError
from jaxmle.specification.parameter import (
    Param,
    ParameterSpec,
    PartlyFixedBound,
    convert_to_floats,
    describe_invalid_value,
    parse_parameter_spec,
)
from jaxmle.specification.pytree import Pytree, flatten_value

_ELEMENT_PATTERN = re.compile(r"(.+)\[ *(-?[0-9]+(?: *, *-?[0-9]+)*) *\]")


def split_element_label(label: str) -> tuple[str, tuple[int, ...]]:
    """Return the name and the index in `label`: `("b", (0, 1))` for "b[0,1]". Without an index, that is `()`."""
    match = _ELEMENT_PATTERN.fullmatch(label)
    return (match[1], tuple(map(int, match[2].split(",")))) if match else (label, ())


def fix_parameter(name: str, spec: ParameterSpec, value: Any) -> ParameterSpec:
    """Return the specification of parameter `name` with every element fixed at `value`, which must satisfy `spec`."""
    value = convert_to_floats(flatten_value(name, spec, value), f"The fixed value of {name!r}")
    if not np.isfinite(value).all():
        raise ModelError(f"Cannot fix {name!r} at {value}: it is not finite.")
    fixed_spec = parse_parameter_spec(name, Param(value, value, shape=spec.dims))
    if reason := describe_invalid_value(spec, fixed_spec.limits[0]):
        raise ModelError(f"Cannot fix {name!r} at {value}: {reason}.")
    return spec.fix_values(fixed_spec.limits[0]) if isinstance(spec, Pytree) else fixed_spec


def fix_element(name: str, spec: ParameterSpec, index: tuple[int, ...], value: Any) -> Param:
    """Return `spec`, the specification of parameter `name`, with the element at `index` fixed at `value`."""
    label = f"{name}[{','.join(map(str, index))}]"
    if isinstance(spec, Pytree):
        raise ModelError(f"Cannot fix {label!r}: a Pytree can be fixed only as a whole. Make it two parameters.")
    if not isinstance(spec, Param):
        raise ModelError(
            f"Cannot fix {label!r}: the elements of a {type(spec).__name__} constrain each other. Fix all of "
            f"{name!r}, or build it in the likelihood from plain parameters."
        )
    if len(index) != len(spec.dims) or not all(0 <= i < size for i, size in zip(index, spec.dims, strict=True)):
        raise ModelError(
            f"Cannot fix {label!r}: parameter {name!r} has shape {spec.dims}. Expected a 0-based index for each axis."
        )
    fixed_values = np.full(spec.dims, np.nan)
    fixed_values[index] = fix_parameter(label, Param(*(side[index] for side in spec.limits)), value).limits[0]

    def replace_element(original: Any) -> Any:
        if isinstance(original, PartlyFixedBound):
            return PartlyFixedBound(original.function, replace_element(original.fixed_values))
        if callable(original):
            return PartlyFixedBound(original, fixed_values)
        return None if original is None else np.where(np.isnan(fixed_values), original, fixed_values)

    start = tuple(map(replace_element, spec.start)) if isinstance(spec.start, tuple) else replace_element(spec.start)
    return replace(spec, lower=replace_element(spec.lower), upper=replace_element(spec.upper), start=start)
