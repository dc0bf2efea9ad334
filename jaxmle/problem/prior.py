"""A model's priors, traced as one program.

A parameter's *individual* prior is its `Param.prior`. The *joint* prior is the model's `log_prior`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.compiler.jax_compat import Program, prune_program
from jaxmle.compiler.tracing.jaxprs import evaluate_program
from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.errors import ModelError, format_list
from jaxmle.problem.chunks import iterate_padded_chunks
from jaxmle.problem.tracing import Schema, TracedData, summarize_exception, trace_function
from jaxmle.specification import Model
from jaxmle.specification.parameter import find_fixed_elements
from jaxmle.specification.pytree import flatten_value

#: The number of points in each call from the host. It is constant, so that the prior is compiled once.
POINT_CHUNK_SIZE = 1024
#: A model with many parameters has fewer, so that a call has at most this many elements: 1 MB.
MAX_CHUNK_ELEMENTS = 2**17

#: By parameter name, whether its individual prior is included. That of a parameter with no entry is included.
type PriorFlags = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Prior:
    """The sum of a model's log priors.

    Attributes:
        program: The program from a flag for each individual prior, a flag for the joint prior and the parameters, to
            the total log-density and that of the joint prior.
        param_names: All parameters, in the order of the program's inputs.
        used_names: The parameters that any prior reads.
        individual_names: The parameters that have an individual prior, in the order of their flags.
        joint_names: The parameters that the joint prior reads.
    """

    program: Program
    param_names: tuple[str, ...]
    used_names: tuple[str, ...]
    individual_names: tuple[str, ...]
    joint_names: tuple[str, ...]

    def compute_density(
        self, params: Mapping[str, Any], flags: PriorFlags | None = None, includes_joint: Any = True
    ) -> Array:
        """Return the log-density at one point. `flags` can switch off individual priors."""
        all_flags = [*((flags or {}).get(name, True) for name in self.individual_names), includes_joint]
        values = [params[name] for name in self.param_names]
        return evaluate_program(self.program, *map(jnp.asarray, all_flags), *values)[0]

    def compute_densities(
        self,
        free_params: Mapping[str, Any],
        fixed_params: Mapping[str, Any],
        flags: PriorFlags | None = None,
        includes_joint: Any = True,
    ) -> Array:
        """Return the log-density at many points, which are the last axis of `free_params` and `flags`."""

        def compute_point_density(point: Mapping[str, Any], point_flags: PriorFlags | None) -> Array:
            return self.compute_density({**fixed_params, **point}, point_flags, includes_joint)

        return jax.vmap(compute_point_density, -1)(free_params, flags)

    def compute_host_densities(
        self,
        free_params: Mapping[str, np.ndarray],
        fixed_params: Mapping[str, np.ndarray],
        flags: PriorFlags,
        includes_joint: bool = True,
    ) -> np.ndarray:
        """Return `compute_densities` as a NumPy array, from one compiled program for any number of points."""
        point_count = next(iter(free_params.values())).shape[-1]
        element_count = sum(math.prod(values.shape[:-1]) for values in free_params.values())
        densities, chunk_size = np.empty(point_count), min(POINT_CHUNK_SIZE, MAX_CHUNK_ELEMENTS // element_count or 1)
        with use_standard_settings():
            for indices in iterate_padded_chunks(point_count, chunk_size):
                chunk_params, chunk_flags = jax.tree.map(itemgetter((..., indices)), (free_params, flags))
                densities[indices] = self._compiled_densities(chunk_params, fixed_params, chunk_flags, includes_joint)
        return densities

    @cached_property
    def _compiled_densities(self) -> Callable[..., Array]:
        return jax.jit(self.compute_densities)


def has_prior(model: Model) -> bool:
    return model.log_prior is not None or bool(_list_individual_names(model))


def trace_prior(model: Model) -> Prior | None:
    """Return the cached sum of the log priors of `model`, or None if it has no prior."""
    if not has_prior(model):
        return None
    individual_names = _list_individual_names(model)
    fixed_masks = (find_fixed_elements(model.params[name]).tobytes() for name in individual_names)
    return model.get_trace(("prior", *individual_names, *fixed_masks), lambda: _build_prior(model, individual_names))


def compute_log_priors(model: Model, p: Mapping[str, Array]) -> list[Array]:
    """Return the log-density at `p` of each individual prior, and then of the joint prior, or zero if there is none."""
    densities = [
        _call_prior(
            model.params[name].prior,
            flatten_value(name, model.params[name], p[name]),
            f"the prior of {name!r}",
            find_fixed_elements(model.params[name]),
        )
        for name in _list_individual_names(model)
    ]
    if model.log_prior is None:
        return [*densities, jnp.zeros(())]
    stacked_levels = {
        name: jnp.stack([p[member] for member in model.expand_param_name(name)])
        for name in model.varied
        if name not in model.regressions  # a prior of the parameter does not apply to its coefficients
    }
    return [*densities, _call_prior(model.log_prior, {**p, **stacked_levels}, "`log_prior`")]


def _list_individual_names(model: Model) -> list[str]:
    """Return the parameters that have an individual prior. That of a fixed parameter is ignored."""
    return [name for name, spec in model.params.items() if spec.prior is not None and not spec.is_fixed]


def _build_prior(model: Model, individual_names: list[str]) -> Prior:
    def compute_total_and_joint(p: dict[str, Array], _: TracedData, *flags: Array) -> tuple[Array, Array]:
        densities = compute_log_priors(model, p)
        total = sum(jnp.where(flag, density, 0) for flag, density in zip(flags, densities, strict=True))
        return jnp.asarray(total), densities[-1]

    flag_specs, param_names = [jax.ShapeDtypeStruct((), bool)] * (len(individual_names) + 1), tuple(model.params)
    program = trace_function(model, compute_total_and_joint, Schema(()), 0, *flag_specs)
    used_names, joint_names = (
        tuple(compress(param_names, prune_program(program, used_outputs)[1][len(flag_specs) :]))
        for used_outputs in ([True, False], [False, True])
    )
    return Prior(program, param_names, used_names, tuple(individual_names), joint_names)


def _call_prior(prior: Any, value: Any, description: str, is_fixed: Any = False) -> Array:
    """Return the summed log-density at `value` of a function or a distribution. `description` names it in an error.

    If it has a term for each element, those of the elements in the mask `is_fixed` are omitted.
    """
    has_fixed_elements = np.any(is_fixed)
    if has_fixed_elements:  # a masked infinity would still reach the gradient
        value = jnp.where(is_fixed, jax.lax.stop_gradient(value), value)
    try:
        terms = jnp.asarray(getattr(prior, "log_prob", prior)(value), float)
        return jnp.sum(jnp.where(is_fixed, 0, terms) if has_fixed_elements and terms.shape == value.shape else terms)
    except Exception as error:
        if isinstance(error, KeyError) and error.args and isinstance(value, dict):
            names = format_list(list(map(repr, value)))
            raise ModelError(f"{description} reads p[{error.args[0]!r}], but the parameters are {names}.") from error
        raise ModelError(
            f"JAX cannot trace {description}, which must return a log-density and use jax.numpy and jax.scipy in "
            f"place of NumPy and SciPy. It raised {summarize_exception(error)}"
        ) from error
