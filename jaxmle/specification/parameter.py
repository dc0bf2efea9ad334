"""The specification of one parameter, and its validation."""

import contextlib
import copy
import math
import reprlib
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxmle.errors import ModelError
from jaxmle.specification.bounds import get_namespace
from jaxmle.specification.scipy_priors import convert_scipy_prior, is_scipy_distribution
from jaxmle.specification.structures import Ordered, Simplex, Structure

Bound = ArrayLike | Callable[[Any], ArrayLike]


@dataclass(frozen=True, eq=False)
class PartlyFixedBound:
    """A bound or a start that `function` computes from one group's columns, except where `fixed_values` is not NaN."""

    function: Callable[[Any], ArrayLike]
    fixed_values: np.ndarray

    def __call__(self, d: Any) -> Any:
        bound = self.function(d)
        return get_namespace(bound).where(np.isnan(self.fixed_values), bound, self.fixed_values)


@dataclass(frozen=True, eq=False)
class Param:
    """A parameter in the closed interval from `lower` to `upper`.

    Args:
        lower: A number, an array that broadcasts to `shape`, a function of one group's columns, or None for no bound.
        upper: As for `lower`. Equal bounds fix the parameter.
        start: A value to try first, or a JAX function of one group's columns that returns one, or a tuple
            `(low, high)` from which all random starts are drawn uniformly.
        shape: The parameter's array shape.
        log: Whether to search on a log scale. The parameter must then be nonnegative, and `lower` defaults to 0.
        prior: A function that returns the log-density of a value, an object with `log_prob`, or a frozen SciPy
            distribution whose density `jax.scipy.stats` has.
    """

    lower: Bound | None = -math.inf
    upper: Bound | None = math.inf
    _: KW_ONLY
    start: Bound | tuple[ArrayLike, ArrayLike] | None = None
    shape: int | tuple[int, ...] = ()
    log: bool = False
    prior: Any = None

    def __post_init__(self) -> None:
        for name, default in (("lower", -math.inf), ("upper", math.inf)):
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)

    @cached_property
    def dims(self) -> tuple[int, ...]:
        """`shape`, always as a tuple."""
        return tuple(np.atleast_1d(self.shape).tolist())

    @cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The bounds that are known without data, with shape `dims`. A function of the data counts as unbounded."""

        def get_limit(bound: Bound | None, default: float) -> np.ndarray:
            if isinstance(bound, PartlyFixedBound):
                return np.where(np.isnan(bound.fixed_values), default, bound.fixed_values)
            return _broadcast_floats(default if callable(bound) else bound, self.dims)

        return get_limit(self.lower, 0.0 if self.log else -math.inf), get_limit(self.upper, math.inf)

    @cached_property
    def is_fixed(self) -> bool:
        return np.array_equal(*self.limits)


@dataclass(frozen=True, eq=False, kw_only=True)
class Coefficient(Param):
    """A coefficient of a formula, which is unbounded. The two attributes guide its random starts.

    Attributes:
        link_limits: The bounds of the parameter that has the formula.
        scale: A value that changes the linear predictor by a fraction of one unit in every row. It is zero for a
            constant term, whose random starts are the link of the parameter's, so that a range in `start` is on the
            parameter's scale.
    """

    link_limits: tuple[float, float] = (-math.inf, math.inf)
    scale: float = 0.0


ParameterSpec = Param | Structure


def find_fixed_elements(spec: ParameterSpec) -> np.ndarray:
    """Return a mask, with shape `spec.dims`, of the elements whose bounds are equal in every group."""
    return np.equal(*spec.limits)


def restore_fixed_elements(spec: ParameterSpec, values: np.ndarray) -> np.ndarray:
    """Return `values`, whose shape ends in `spec.dims`, with each fixed element at its fixed value."""
    is_fixed = find_fixed_elements(spec)
    return np.where(is_fixed, spec.limits[0], values) if is_fixed.any() else values


def convert_to_floats(value: Any, description: str) -> np.ndarray:
    """Return the user's `value` as an array, or raise a `ModelError` that starts with `description`."""
    if value is not None:  # which NumPy would convert to NaN
        with contextlib.suppress(TypeError, ValueError):
            return np.asarray(value, float)
    raise ModelError(f"{description} must be a number or an array of numbers, not {reprlib.repr(value)}.")


def make_coordinate_param(spec: ParameterSpec) -> Param:
    """Return the `Param` that describes the search coordinates of `spec`. A `Param` describes its own."""
    if isinstance(spec, Param):
        return spec
    lower, upper = spec.compute_coordinate_bounds()
    start = None if spec.start is None else spec.compute_coordinates(np.asarray(spec.start, float))
    return Param(lower, upper, start=start, shape=len(lower))


def describe_invalid_value(spec: ParameterSpec, value: np.ndarray) -> str:
    """Return the reason that `value`, of shape `spec.dims`, is invalid for `spec`, or "" if it is valid."""
    lower, upper = spec.limits
    if not _is_within_bounds(value, lower, upper):
        return f"it is outside its bounds ({lower}, {upper})"
    return spec.describe_violation(value) if isinstance(spec, Structure) else ""


def require_valid_prior(prior: Any, description: str) -> None:
    """Raise a `ModelError` that starts with `description` unless `prior` is None, is callable or has `log_prob`."""
    if is_scipy_distribution(prior):
        raise ModelError(f"{description} cannot be a SciPy distribution. Give it to one parameter: Param(prior=...).")
    if prior is not None and not callable(getattr(prior, "log_prob", prior)):
        raise ModelError(
            f"{description} must be a JAX function that returns a log-density, or have `log_prob`, not {prior!r}."
        )


def parse_parameter_spec(name: str, spec: Any) -> ParameterSpec:
    """Return `spec`, the entry `name` of a model's `params`, as a `Param` or a `Structure`, or raise `ModelError`."""
    prior, description = getattr(spec, "prior", None), f"The prior of {name!r}"
    if is_scipy_distribution(prior):
        spec = parse_parameter_spec(name, copy.replace(spec, prior=None))
        return copy.replace(spec, prior=convert_scipy_prior(prior, spec.dims, description))
    require_valid_prior(prior, description)
    if isinstance(spec, Structure):
        _require_valid_structure(name, spec)
        return spec
    return _parse_param(name, spec)


def _require_valid_structure(name: str, structure: Structure) -> None:
    min_size = 2 if isinstance(structure, Simplex) else 1
    if not all(isinstance(size, Integral) and size > 0 for size in structure.dims) or structure.k < min_size:
        raise ModelError(
            f"The size of parameter {name!r} must be an integer, at least {min_size}, not {structure.dims}."
        )
    if isinstance(structure, Ordered):
        lower, upper = structure.lower, structure.upper
        if not (isinstance(lower, Real) and isinstance(upper, Real) and lower < upper):
            raise ModelError(
                f"Parameter {name!r} has invalid bounds: lower={lower}, upper={upper}. "
                "Expected two numbers with lower < upper."
            )
    if structure.start is not None:
        start = convert_to_floats(structure.start, f"The start of {name!r}")
        reason = (
            describe_invalid_value(structure, start)
            if start.shape == structure.dims
            else f"its shape is not {structure.dims}"
        )
        if reason:
            raise ModelError(f"Parameter {name!r} cannot start at {start}: {reason}.")


def _parse_param(name: str, spec: Any) -> Param:
    """Return `spec`, a `Param` or a pair `(lower, upper)` in which None means unbounded, as a validated `Param`."""
    if (isinstance(spec, tuple | list) or (isinstance(spec, np.ndarray) and spec.ndim > 0)) and len(spec) == 2:
        spec = Param(*spec)
    if not isinstance(spec, Param):
        raise ModelError(
            f"Parameter {name!r} must be (lower, upper), a Param, Simplex, Ordered, Covariance or Pytree, "
            f"not {reprlib.repr(spec)}."
        )
    if not all(isinstance(size, int) and size > 0 for size in spec.dims):
        raise ModelError(f"The shape of parameter {name!r} must hold positive integers, not {spec.shape!r}.")
    if np.ndim(spec.log):
        raise ModelError(f"`log` of parameter {name!r} must be True or False, not {spec.log!r}.")
    try:
        lower, upper = spec.limits
        has_constant_start = spec.start is not None and not callable(spec.start)
        starts = spec.start if isinstance(spec.start, tuple) else (spec.start,) if has_constant_start else ()
        starts = tuple(_broadcast_floats(start, spec.dims) for start in starts)
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"The bounds and start of parameter {name!r} must be numbers that broadcast to its shape {spec.dims}: "
            f"{error}"
        ) from None

    if spec.log and not callable(spec.lower):
        lower = np.where(np.isneginf(lower), 0.0, lower)
        spec = replace(spec, lower=lower)
    if not ((lower <= upper) & (lower < math.inf) & (upper > -math.inf)).all():
        raise ModelError(
            f"Parameter {name!r} has invalid bounds: lower={lower}, upper={upper}. "
            "Expected lower <= upper with a finite value between them; use -inf or inf for an unbounded side."
        )
    if spec.log and (lower < 0).any():
        raise ModelError(f"Parameter {name!r} is on a log scale, so its lower bound cannot be {lower}.")
    if isinstance(spec.start, tuple) and (len(starts) != 2 or (starts[0] > starts[1]).any()):
        raise ModelError(f"A tuple as the start of {name!r} is a range (low, high). Give values as a list or array.")
    if not all(_is_within_bounds(start, lower, upper) for start in starts):
        raise ModelError(f"The start {spec.start} of parameter {name!r} is not within its bounds ({lower}, {upper}).")
    return spec


def _is_within_bounds(value: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> bool:
    """Return whether every element of `value` is finite and in the closed interval from `lower` to `upper`."""
    return bool((np.isfinite(value) & (lower <= value) & (value <= upper)).all())


def _broadcast_floats(value: Any, dims: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(np.asarray(value, float), dims)
