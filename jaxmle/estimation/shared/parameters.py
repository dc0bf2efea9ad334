"""Which parameters are shared, their common bounds, and their prior."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.data import Groups
from jaxmle.data.rows import collapse_broadcast_axes
from jaxmle.errors import DataError, ModelError, format_list
from jaxmle.problem import Problem
from jaxmle.problem.prior import Prior
from jaxmle.specification import Layout, Model
from jaxmle.specification.arguments import list_names


def parse_shared_names(shared: Any, model: Model, groups: Groups) -> tuple[str, ...]:
    """Return the parameters of the bound `model` that the argument `shared` names, without the fixed ones."""
    names = list_names(shared, "`shared`")
    if names and not groups.by:
        raise ModelError("`shared` names parameters that groups have in common, so it needs `by` or `batch_ndim`.")
    specs = {member: model.get_param_spec(member) for name in names for member in model.expand_param_name(name)}
    return tuple(name for name in model.params if name in specs and not specs[name].is_fixed)


@dataclass(frozen=True, eq=False)
class SharedParameters:
    """The shared part of a problem's coordinates.

    Attributes:
        names: The shared parameters, in the model's order.
        layout: The layout of all the parameters.
        indices: The index in that layout of each shared coordinate.
        lower: The largest lower bound in any valid group, with shape (shared coordinates,).
        upper: The smallest upper bound, likewise.
        prior: The model's prior, if it has a part that reads the shared parameters.
    """

    names: tuple[str, ...]
    layout: Layout
    indices: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    prior: Prior | None

    @classmethod
    def from_problem(cls, problem: Problem, names: tuple[str, ...]) -> SharedParameters:
        layout, prior, lower, upper = problem.layout, problem.prior, [], []
        indices: list[int] = []
        for name in names:
            part, group_ids = layout.coordinate_slices[name], problem.valid_groups
            if name in problem.absent_levels and not problem.absent_levels[name][group_ids].all():
                group_ids = group_ids[~problem.absent_levels[name][group_ids]]
            indices += range(part.start, part.stop)
            lower.append(problem.lower[group_ids, part].max(0))
            upper.append(problem.upper[group_ids, part].min(0))
            if (lower[-1] > upper[-1]).any():
                raise DataError(
                    f"No value of the shared parameter {name!r} is within the bounds of every group: the largest lower "
                    f"bound is {lower[-1].squeeze()}, and the smallest upper bound is {upper[-1].squeeze()}."
                )
        joint_names = {name for name in prior.joint_names if name in layout.coordinate_slices} if prior else set()
        if joint_names & set(names) and (own_names := sorted(joint_names - set(names))):
            raise ModelError(
                f"`log_prior` reads both parameters in `shared` and {format_list(own_names)}, so it can be counted "
                "neither once nor for each group. Give one of the two kinds their priors with Param(prior=)."
            )
        prior = prior if prior and set(prior.used_names) & set(names) else None
        return cls(names, layout, np.array(indices), np.concatenate(lower), np.concatenate(upper), prior)

    @cached_property
    def coordinate_layout(self) -> Layout:
        """The layout whose elements are the shared coordinates."""
        return Layout({name: self.layout.coordinate_params[name] for name in self.names})

    @cached_property
    def is_shared_element(self) -> np.ndarray:
        is_shared = np.zeros(len(self.layout.element_labels), bool)
        for name in self.names:
            is_shared[self.layout.element_slices[name]] = True
        return is_shared

    def insert_coordinates(self, x: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return a copy of the points `x`, whose last axis is all coordinates, with `values` as the shared ones."""
        x = np.array(x, order="C")
        x[..., self.indices] = values
        return x

    def restrict_problem(self, problem: Problem, values: np.ndarray | None = None) -> Problem:
        """Return `problem` with the common bounds in every group, or with the shared coordinates fixed at `values`."""
        sides = (self.lower, self.upper) if values is None else (values, values)
        shape = problem.lower.shape
        lower, upper = (
            np.broadcast_to(self.insert_coordinates(np.broadcast_to(rows, (len(rows), shape[1])), side), shape)
            for rows, side in zip(map(collapse_broadcast_axes, (problem.lower, problem.upper)), sides, strict=True)
        )
        return replace(
            problem,
            lower=lower,
            upper=upper,
            absent_levels={name: mask for name, mask in problem.absent_levels.items() if name not in self.names},
            start_sampler=replace(problem.start_sampler, lower=lower, upper=upper),
        )

    def evaluate_log_prior(self, values: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the log prior of the shared coordinates `values`, with its gradient and its Hessian."""
        if self.prior is None:
            return np.zeros(()), np.zeros(len(values)), np.zeros((len(values),) * 2)
        with use_standard_settings():
            return jax.device_get(self._compiled_log_prior(values))

    @cached_property
    def _compiled_log_prior(self) -> Callable[[np.ndarray], Any]:
        prior, layout, names, indices = self.prior, self.layout, self.names, self.indices
        assert prior is not None

        def compute_density(values: jax.Array) -> jax.Array:
            params = layout.unpack_params(jnp.zeros(layout.coordinate_count).at[indices].set(values))
            params = {name: value if name in names else jax.lax.stop_gradient(value) for name, value in params.items()}
            flags = {name: name in names for name in prior.individual_names}
            return prior.compute_density(params | layout.fixed_values, flags, bool(set(prior.joint_names) & set(names)))

        def compute_derivatives(values: jax.Array) -> Any:
            return *jax.value_and_grad(compute_density)(values), jax.hessian(compute_density)(values)

        return jax.jit(compute_derivatives)
