"""The traceable multi-start search of `solve`, with derivatives by the implicit function theorem."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jaxmle.estimation.settings import BFGS_MIN_CHANGE
from jaxmle.estimation.traced_objective import TracedObjective
from jaxmle.optimizers.optimality import Optimality
from jaxmle.optimizers.protocol import Instance, RunResult, StoppingCriteria
from jaxmle.optimizers.quadratic import solve_free_subsystem
from jaxmle.optimizers.solvers import BFGSSolver, NewtonSolver
from jaxmle.specification.bounds import compute_interior, find_nearest_bound

#: The number of end points that are refined. It exceeds one because BFGS ranks them only to a loose tolerance.
REFINED_COUNT = 4
#: The maximum number of Newton steps for each, which bounds the time spent on a point that is not a regular maximum.
MAX_NEWTON_STEPS = 30


class ImplicitSolution(NamedTuple):
    """The best maximum. `loglik` and `is_converged` are scalars, and the rest have shape (parameter_count,)."""

    x: Array  # a parameter whose bound is active is just inside it
    loglik: Array
    is_at_lower: Array
    is_at_upper: Array
    is_converged: Array  # whether `x` is a strict local maximum


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def find_maximum(
    objective: TracedObjective, max_steps: int, consts: list[Any], lower: Array, upper: Array, starts: Array
) -> ImplicitSolution:
    """Run BFGS from each start, refine the best few end points by Newton's method, and return the best of those.

    Args:
        objective: The traced model.
        max_steps: The maximum number of steps in one BFGS run.
        consts: The values of the objective's constants.
        lower: The lower bounds, with shape (parameter_count,).
        upper: The upper bounds, with the same shape.
        starts: The starts, with shape (start_count, parameter_count).
    """
    instance, interior = Instance(lower, upper, {}), compute_interior(lower, upper)
    bfgs_solver = BFGSSolver(tuple(objective.layout.is_log_scale.tolist()))
    bfgs_results = objective.run_solver(
        bfgs_solver, jnp.clip(starts, *interior), instance, consts, StoppingCriteria(max_steps, BFGS_MIN_CHANGE)
    )
    _, best_indices = lax.top_k(-_get_sort_keys(bfgs_results), min(REFINED_COUNT, len(starts)))
    newton_starts = jnp.clip(bfgs_results.x[best_indices], *interior)
    newton_results = objective.run_solver(
        NewtonSolver(), newton_starts, instance, consts, StoppingCriteria(MAX_NEWTON_STEPS)
    )
    best = newton_results.get_rows(_get_sort_keys(newton_results).argmin())

    optimality: Optimality = best.optimality
    x, is_active = jnp.clip(best.x, *interior), ~optimality.is_free
    is_at_lower = is_active & find_nearest_bound(x, lower, upper).is_lower
    is_converged = optimality.is_strict & (lower <= upper).all()
    return ImplicitSolution(x, objective.compute_loglik(consts, x), is_at_lower, is_active & ~is_at_lower, is_converged)


@find_maximum.defjvp
def _differentiate_maximum(
    objective: TracedObjective, max_steps: int, primals: Any, tangents: Any
) -> tuple[ImplicitSolution, ImplicitSolution]:
    """Return the maximum and its tangent, by the implicit function theorem.

    A parameter on an active bound moves with that bound. The gradient of the free parameters stays zero, so their
    tangent solves `hessian @ x_tangent = -gradient_tangent`.
    """
    (consts, lower, upper, _), solution = primals, find_maximum(objective, max_steps, *primals)
    is_free, instance = ~(solution.is_at_lower | solution.is_at_upper), Instance(lower, upper, {})

    def mask_unconverged(tangent: Any) -> Any:
        """Zero the tangent of a failed fit. Reverse mode runs from outputs to inputs, so both need the mask."""
        return jnp.where(solution.is_converged, tangent, 0) if jnp.issubdtype(tangent.dtype, jnp.inexact) else tangent

    def compute_gradient(consts: list[Any], x: Array) -> Array:
        return objective.make_evaluator(1, instance, consts)(x)[1]

    const_tangents, lower_tangent, upper_tangent, _ = jax.tree.map(mask_unconverged, tangents)
    bound_tangent = jnp.where(solution.is_at_lower, lower_tangent, jnp.where(solution.is_at_upper, upper_tangent, 0))
    _, gradient_tangent = jax.jvp(compute_gradient, (consts, solution.x), (const_tangents, bound_tangent))

    # The Hessian is scaled to a unit diagonal, so that its conditioning does not depend on the parameters' units.
    hessian = objective.make_evaluator(2, instance, consts)(solution.x)[2]
    scale = lax.rsqrt(jnp.where(is_free, jnp.diagonal(hessian), 1))
    identity = jnp.eye(len(is_free), dtype=scale.dtype)
    scaled_inverse = solve_free_subsystem(hessian * scale[:, None] * scale[None], identity, is_free)
    free_tangent = -scale * (scaled_inverse * (scale * jnp.where(is_free, gradient_tangent, 0))[None]).sum(1)
    x_tangent = jnp.where(is_free, free_tangent, bound_tangent)

    _, loglik_tangent = jax.jvp(objective.compute_loglik, (consts, solution.x), (const_tangents, x_tangent))
    zero_tangents = jax.tree.map(zero_from_primal, solution)
    return solution, zero_tangents._replace(x=mask_unconverged(x_tangent), loglik=mask_unconverged(loglik_tangent))


def _get_sort_keys(results: RunResult) -> Array:
    """Return each run's objective value, with infinity for one that is not finite, so that it sorts last."""
    return jnp.where(jnp.isfinite(results.value), results.value, jnp.inf)
