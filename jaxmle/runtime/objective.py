"""The objective function: the negative log-likelihood of one point, with any prior or population density."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmle.backends import Mode, Objective
from jaxmle.compiler import get_row_lengths
from jaxmle.compiler.tracing.perturbation import evaluate_with_rounding_errors
from jaxmle.optimizers.protocol import Instance
from jaxmle.problem.likelihood import Likelihood
from jaxmle.problem.prior import Prior
from jaxmle.specification import Layout
from jaxmle.specification.bounds import compute_interior
from jaxmle.specification.link import Link, compute_log_link_jacobian

FORWARD_FIRST: tuple[Mode, ...] = ("forward", "reverse", "differences")
REVERSE_FIRST: tuple[Mode, ...] = ("reverse", "forward", "differences")

#: The maximum parameter count for which forward mode comes first, without and with a loop in the likelihood. Forward
#: mode costs a tangent for each parameter. Reverse mode costs one backward pass, but stores every iteration of a loop.
MAX_FORWARD_PARAMETERS, MAX_FORWARD_PARAMETERS_WITH_LOOPS = 2, 4
#: The array elements that a loop is assumed to store for each row, which the shapes in its program do not show.
LOOP_FOOTPRINT_PER_ROW = 8


class PriorArgs(NamedTuple):
    """The arguments of the prior that can differ between instances."""

    is_on_link_scale: Any  # whether the density is over the link scale, and so includes the Jacobian
    flags: dict[str, Any]  # for some parameters, whether their own prior counts


class PopulationArgs(NamedTuple):
    """The non-centered parameterization that makes an instance a subject of a population.

    The solver's point `v` gives the subject's parameters as `link.apply_inverse(offset + factor @ (v - origin))`.
    """

    link: Link
    offset: Any
    factor: Any
    origin: Any
    is_normal: Any  # which entries of `v - origin` have a standard normal density, so a variance can be exactly zero


class PerturbationArgs(NamedTuple):
    """Makes the solver's one variable the size of simulated rounding errors in the likelihood at a fixed point."""

    x: Any
    seed: Any


class ObjectiveArgs(NamedTuple):
    """The optional parts of an objective, beyond the likelihood. On the host, instances are each array's first axis."""

    pivot: Any = None  # for structured parameters
    prior: PriorArgs | None = None
    population: PopulationArgs | None = None
    perturbation: PerturbationArgs | None = None


def rank_differentiation_modes(parameter_count: int, has_loops: bool) -> tuple[Mode, ...]:
    """Return the xla back end's modes of differentiation for `parameter_count` parameters, fastest first.

    A rule, unlike a timing, compiles one program and gives the same digits on every run.
    """
    max_forward_count = MAX_FORWARD_PARAMETERS_WITH_LOOPS if has_loops else MAX_FORWARD_PARAMETERS
    return FORWARD_FIRST if parameter_count <= max_forward_count else REVERSE_FIRST


def get_objective(
    likelihood: Likelihood, prior: Prior | None, layout: Layout, is_masked: bool, args: ObjectiveArgs
) -> Objective:
    """Return the objective whose data are the fixed parameters, the likelihood's columns, and any mask of its terms.

    Only the structure of `args` matters here: which of its parts the instances have.
    """
    key = Objective, prior, tuple(layout.coordinate_slices), is_masked, jax.tree.structure(args)
    return likelihood.cache.get_or_build(key, lambda: make_objective(likelihood, prior, layout, is_masked))


def make_objective(likelihood: Likelihood, prior: Prior | None, layout: Layout, is_masked: bool) -> Objective:
    function = functools.partial(_compute_objective, likelihood, prior, layout, is_masked)
    term_count = likelihood.term_shape[0] if likelihood.term_shape else 1
    row_lengths = get_row_lengths(likelihood.row_count, term_count)
    footprint = max(likelihood.max_array_size, LOOP_FOOTPRINT_PER_ROW * likelihood.row_count * likelihood.has_loops)
    return Objective(function, row_lengths, footprint, len(layout.fixed_values), term_count if is_masked else None)


def _compute_objective(
    likelihood: Likelihood,
    prior: Prior | None,
    layout: Layout,
    is_masked: bool,
    x: Array,
    instance: Instance,
    data: Sequence[Array],
) -> Array:
    """Return the negative log-density at `x`, with shape (parameter_count,). `data` is as in `get_objective`."""
    args, fixed_params = instance.args, dict(zip(layout.fixed_values, data, strict=False))
    error_size, x = x[0], x if args.perturbation is None else args.perturbation.x
    x, population_penalty = (x, 0) if args.population is None else _apply_population(x, args.population)
    params = layout.unpack_params(x, args.pivot) | fixed_params
    columns = data[len(fixed_params) :][: len(likelihood.columns)]
    if args.perturbation is None:
        terms = likelihood.compute_terms(params, columns)
    else:
        values = [params[name] for name in likelihood.param_names]
        (terms,) = evaluate_with_rounding_errors(
            likelihood.program, values, columns, error_size, args.perturbation.seed
        )
    log_density = likelihood.factor * (jnp.where(data[-1], terms, 0) if is_masked else terms).sum()
    if prior is not None and args.perturbation is None:
        is_on_link_scale, flags = args.prior
        # An unused Jacobian is evaluated at the center, because a masked infinity would still reach the gradient.
        center = sum(compute_interior(instance.lower, instance.upper)) / 2
        jacobian_point = jnp.where(is_on_link_scale, x, center)
        log_jacobian = compute_log_jacobian(layout, jacobian_point, instance.lower, instance.upper)
        log_density += prior.compute_density(params, flags) + jnp.where(is_on_link_scale, log_jacobian, 0)
    return population_penalty - log_density


def compute_log_jacobian(layout: Layout, x: Any, lower: Any, upper: Any) -> Array:
    """Return the log-Jacobian at `x` that converts a log-density on the user's scale to the unbounded link scale."""
    log_volumes = [
        structure.compute_log_jacobian(x[layout.coordinate_slices[name]])
        for name, structure in layout.structures.items()
    ]
    return compute_log_link_jacobian(x, lower, upper).sum(0) + sum(log_volumes)


def _apply_population(v: Array, population: PopulationArgs) -> tuple[Array, Array]:
    """Return a subject's coordinates, and the negative log-density of its distance from the population's mean."""
    link, deviation = population.link, v - population.origin
    link_values = population.offset + (population.factor * deviation[None]).sum(1)
    bounded_values = jnp.clip(link.apply_inverse(link_values), *compute_interior(link.lower, link.upper))
    x = jnp.where(link.is_linked, bounded_values, link_values)
    return x, jnp.where(population.is_normal, deviation**2, 0).sum() / 2
