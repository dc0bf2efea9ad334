"""Convert a SciPy distribution to a prior that JAX can trace."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import jax.scipy.stats
import numpy as np
from jax import Array

from jaxmle.errors import ModelError

#: The distributions whose parameters are attributes of the frozen object, and the names of those.
MULTIVARIATE_ATTRIBUTES = {"multivariate_normal": ("mean", "cov"), "dirichlet": ("alpha",)}


@dataclass(frozen=True, eq=False)
class ScipyPrior:
    """The density `name` of `jax.scipy.stats`. It holds only copies of numbers, so it can be pickled and hashed."""

    name: str
    arguments: tuple[np.ndarray, ...]  # those of `logpdf`; for a univariate density, they end in `loc` and `scale`

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        if self.name in MULTIVARIATE_ATTRIBUTES:
            return self.arguments[0].shape
        return np.broadcast_shapes(*(argument.shape for argument in self.arguments))

    def log_prob(self, value: Array) -> Array:
        compute_logpdf = getattr(jax.scipy.stats, self.name).logpdf
        if self.name in MULTIVARIATE_ATTRIBUTES:
            points = value.reshape(-1, *self.shape)
            return compute_logpdf(points.T if self.name == "dirichlet" else points, *self.arguments).sum()
        *shape_arguments, loc, scale = self.arguments  # some of JAX's densities take no `loc` or `scale`
        return compute_logpdf((value - loc) / scale, *shape_arguments) - jnp.log(scale)


def is_scipy_distribution(prior: Any) -> bool:
    """Return whether `prior` is an instance of a class from `scipy.stats`, without importing that slow module."""
    return any(base.__module__.startswith("scipy.stats") for base in type(prior).__mro__)


def convert_scipy_prior(distribution: Any, dims: tuple[int, ...], description: str) -> ScipyPrior:
    """Return `distribution` as the prior of a parameter of shape `dims`. `description` begins an error's message."""
    if callable(distribution):
        raise ModelError(f"{description} must be a frozen distribution: call it, as in scipy.stats.norm(0, 1).")
    name, arguments = _read_distribution(distribution)
    if arguments is None or name not in _list_density_names():
        raise ModelError(
            f"{description} is SciPy's {name!r}, for which JAX has no density. Write its log-density as a function "
            f"with jax.numpy, or use one of {', '.join(_list_density_names())}."
        )
    if name not in MULTIVARIATE_ATTRIBUTES and np.isnan(distribution.support()).any():
        raise ModelError(f"{description} is SciPy's {name!r} with invalid parameters, such as a scale that is not > 0.")
    prior = ScipyPrior(name, tuple(np.array(argument, float) for argument in arguments))
    if name in MULTIVARIATE_ATTRIBUTES:
        is_compatible = prior.shape == (dims[-1:] or (1,))
    else:
        lengths = zip(reversed(prior.shape), reversed(dims), strict=False)
        is_compatible = len(prior.shape) <= len(dims) and all(length in (1, expected) for length, expected in lengths)
    if not is_compatible:
        raise ModelError(f"{description} has shape {prior.shape}, but the parameter has shape {dims}.")
    return prior


def _list_density_names() -> list[str]:
    modules = vars(jax.scipy.stats).items()
    return sorted(name for name, module in modules if hasattr(module, "logpdf") and not callable(module))


def _read_distribution(distribution: Any) -> tuple[str, list[Any] | None]:
    """Return SciPy's name of `distribution`, and its `ScipyPrior.arguments` or None if its type is unknown."""
    from scipy import stats

    if isinstance(distribution, stats.Normal):
        return "norm", [distribution.mu, distribution.sigma]
    if isinstance(distribution, stats.Uniform):
        return "uniform", [distribution.a, distribution.b - distribution.a]
    if isinstance(distribution, stats.Logistic):
        return "logistic", [0, 1]
    if isinstance(getattr(distribution, "dist", None), stats.rv_continuous | stats.rv_discrete):
        family = distribution.dist
        if not isinstance(getattr(stats, family.name, None), type(family)):  # a subclass can take any name
            return type(family).__name__, None
        names = [*(family.shapes or "").replace(",", " ").split(), "loc", "scale"]
        values = {"loc": 0, "scale": 1} | dict(zip(names, distribution.args, strict=False)) | distribution.kwds
        return family.name, [values[name] for name in names]
    name = type(distribution).__name__.removesuffix("_frozen")
    attributes = MULTIVARIATE_ATTRIBUTES.get(name)
    return name, None if attributes is None else [getattr(distribution, attribute) for attribute in attributes]
