"""BFGS, Newton's method, annealing and plain evaluation as solvers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmle.optimizers import anneal, bfgs, modified_newton, newton
from jaxmle.optimizers.optimality import check_optimality
from jaxmle.optimizers.protocol import Evaluate, Instance, RunResult, StoppingCriteria
from jaxmle.optimizers.quadratic import get_diagonal
from jaxmle.specification.bounds import find_nearest_bound, get_max_magnitude, is_extremely_near_bound
from jaxmle.specification.transforms import compute_search_bounds, map_from_search_space, map_to_search_space


@dataclass(frozen=True)
class SearchSpaceSolver:
    """The base of the solvers that work in the coordinates of `map_to_search_space`."""

    log_scale: tuple[bool, ...]

    order = 1

    def get_transform_args(self, instance: Instance) -> tuple[Any, Any, Any]:
        return instance.lower, instance.upper, self.log_scale


@dataclass(frozen=True)
class BFGSSolver(SearchSpaceSolver):
    """With `is_single_precision`, the native back end computes in float32, and the xla back end is unaffected.

    The result's `x` is then still within the float64 bounds, and its value and gradient have float32's errors.
    """

    is_single_precision: bool = False

    def init(self, start: Array, instance: Instance) -> bfgs.BFGSState:
        if self._uses_float32(start):
            start = jnp.clip(start, -get_max_magnitude(start.dtype), get_max_magnitude(start.dtype))
        return bfgs.init(map_to_search_space(start, *self.get_transform_args(instance)))

    def step(
        self, state: bfgs.BFGSState, evaluate: Evaluate, instance: Instance, criteria: StoppingCriteria
    ) -> bfgs.BFGSState:
        x, jacobian = map_from_search_space(state.trial, *self.get_transform_args(instance))
        value, gradient = evaluate(x)
        lower, upper = compute_search_bounds(*self.get_transform_args(instance))
        step = bfgs.step_with_noisy_value if self._uses_float32(x) else bfgs.step
        return step(state, value, gradient * jacobian, lower, upper, criteria.min_change)

    def get_result(self, state: bfgs.BFGSState, instance: Instance) -> RunResult:
        x, jacobian = map_from_search_space(state.x, *self.get_transform_args(instance))
        if self._uses_float32(x):  # a selected bound is returned with all of its digits
            x = jnp.where(x <= instance.lower, instance.lower, jnp.where(x >= instance.upper, instance.upper, x))
        return RunResult(x, state.value, state.gradient / jacobian, ~state.done)

    def _uses_float32(self, x: Array) -> bool:
        return self.is_single_precision and x.dtype == jnp.float32


@dataclass(frozen=True)
class AnnealingSolver(SearchSpaceSolver):
    schedule: anneal.Schedule

    def init(self, start: Array, instance: Instance) -> anneal.AnnealingState:
        return anneal.init(map_to_search_space(start, *self.get_transform_args(instance)), self.schedule)

    def step(
        self, state: anneal.AnnealingState, evaluate: Evaluate, instance: Instance, criteria: StoppingCriteria
    ) -> anneal.AnnealingState:
        value = evaluate(map_from_search_space(state.trial, *self.get_transform_args(instance))[0])[0]
        lower, upper = compute_search_bounds(*self.get_transform_args(instance))
        return anneal.step(state, value, lower, upper, self.schedule)

    def get_result(self, state: anneal.AnnealingState, instance: Instance) -> RunResult:
        x, _ = map_from_search_space(state.x, *self.get_transform_args(instance))
        return RunResult(x, state.value, jnp.zeros_like(x), ~state.done)


@dataclass(frozen=True)
class NewtonSolver:
    """Its result has the Hessian and the optimality check. `is_exact` is false for a Hessian from differences."""

    is_exact: bool = True

    order = 2

    def init(self, start: Array, instance: Instance) -> newton.NewtonState:
        return newton.init(start)

    def step(
        self, state: newton.NewtonState, evaluate: Evaluate, instance: Instance, criteria: StoppingCriteria
    ) -> newton.NewtonState:
        value, gradient, hessian = evaluate(state.trial)
        return newton.step(state, value, gradient, hessian, instance.lower, instance.upper)

    def get_result(self, state: newton.NewtonState, instance: Instance) -> RunResult:
        x, value, gradient, hessian = state.x, state.value, state.gradient, state.hessian
        optimality = check_optimality(x, value, gradient, hessian, instance.lower, instance.upper, self.is_exact)
        return RunResult(x, value, gradient, ~state.done, hessian, optimality)


class RegularPoint(NamedTuple):
    """The end point of a run, with all that a fit reports about it if it is regular."""

    x: Any
    value: Any
    inverse_hessian: Any  # of the free variables, and zero for the others
    standard_errors: Any  # NaN for a variable that is fixed or on a bound
    is_at_bound: Any
    is_regular: Any  # whether it is a strict minimum, with each variable exactly on an active bound or clear of both


@dataclass(frozen=True)
class RegularNewtonSolver(NewtonSolver):
    """The fastest Newton method for the number of variables. Its result is a `RegularPoint`."""

    def init(self, start: Array, instance: Instance) -> Any:
        return _select_newton_method(start).init(jnp.clip(start, instance.lower, instance.upper))

    def step(self, state: Any, evaluate: Evaluate, instance: Instance, criteria: StoppingCriteria) -> Any:
        return _select_newton_method(state.x).step(state, *evaluate(state.trial), instance.lower, instance.upper)

    def get_result(self, state: Any, instance: Instance) -> Any:
        x, lower, upper = state.x, instance.lower, instance.upper
        check = super().get_result(state, instance).optimality
        inverse = (check.inverse_hessian + check.inverse_hessian.T) / 2
        standard_errors = jnp.where(check.is_free, jnp.sqrt(get_diagonal(inverse)), jnp.nan)
        distance = find_nearest_bound(x, lower, upper).distance
        is_clear = ~check.is_at_bound & (~is_extremely_near_bound(x, lower, upper) | (distance > standard_errors))
        is_active = (distance == 0) & ~check.is_free
        is_regular = state.done & jnp.isfinite(state.trial).all() & check.is_strict & (is_clear | is_active).all()
        return RegularPoint(x, state.value, inverse, standard_errors, check.is_at_bound, is_regular)


def _select_newton_method(x: Array) -> Any:
    return modified_newton if len(x) <= modified_newton.MAX_VARIABLE_COUNT else newton


class EvaluatorState(NamedTuple):
    x: Array
    value: Array
    gradient: Array
    evaluation_count: Array
    done: Array


@dataclass(frozen=True)
class Evaluator:
    """A solver whose result is the value and the gradient at exactly the start."""

    order = 1

    def init(self, start: Array, instance: Instance) -> EvaluatorState:
        return EvaluatorState(start, start[0], start, jnp.zeros((), int), jnp.zeros((), bool))

    def step(
        self, state: EvaluatorState, evaluate: Evaluate, instance: Instance, criteria: StoppingCriteria
    ) -> EvaluatorState:
        value, gradient = evaluate(state.x)
        return EvaluatorState(state.x, value, gradient, state.evaluation_count + 1, jnp.ones((), bool))

    def get_result(self, state: EvaluatorState, instance: Instance) -> RunResult:
        return RunResult(state.x, state.value, state.gradient, ~state.done)
