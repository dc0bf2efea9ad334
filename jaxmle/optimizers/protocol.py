"""What a back end needs of a solver: pure functions over a named state, for one problem."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.data.rows import get_rows, set_rows

#: From a point to its value, its gradient and, for a solver of order 2, its Hessian.
type Evaluate = Callable[..., tuple[Array, ...]]


class Instance(NamedTuple):
    """What distinguishes one optimization problem from another, apart from its data."""

    lower: Any
    upper: Any
    args: Any  # a pytree, for the objective function
    target: Any = None  # for the solver


class StoppingCriteria(NamedTuple):
    """With a `max_steps` of zero, a run only evaluates its start."""

    max_steps: Any
    min_change: Any = 0.0


class RunResult(NamedTuple):
    """The end point of a run, on the user's scale. On the host, each array has the jobs as its first axis."""

    x: Any
    value: Any  # the negative log-likelihood
    gradient: Any
    reached_max_steps: Any  # whether the run stopped only because it reached `max_steps`
    hessian: Any = None  # from Newton's method only
    optimality: Any = None  # an `Optimality`, from Newton's method only

    def get_rows(self, rows: Any) -> RunResult:
        return get_rows(self, rows)

    def set_rows(self, rows: np.ndarray, results: RunResult) -> None:
        set_rows(self, rows, results)


class Solver(Hashable, Protocol):
    """A minimizer whose states have the fields `evaluation_count` and `done`. Equal solvers share compiled code."""

    @property
    def order(self) -> int:
        """The order of the derivatives that it needs."""

    def init(self, start: Array, instance: Instance) -> Any: ...

    def step(self, state: Any, evaluate: Evaluate, instance: Instance, criteria: StoppingCriteria) -> Any: ...

    def get_result(self, state: Any, instance: Instance) -> RunResult: ...


def is_single_precision(solver: Solver) -> bool:
    """Return whether `solver` has a true field of this name, for which the native back end computes in float32."""
    return getattr(solver, "is_single_precision", False)


def take_step(solver: Solver, state: Any, evaluate: Evaluate, instance: Instance, criteria: StoppingCriteria) -> Any:
    """Return the next state. The solver sees zero derivatives for a variable between equal bounds."""
    is_free = instance.lower < instance.upper

    def evaluate_free(x: Array, *args: Any) -> tuple[Array, ...]:
        value, gradient, *hessians = evaluate(x, *args)
        gradient = jnp.where(is_free, gradient, 0)
        return value, gradient, *(jnp.where(is_free[:, None] & is_free[None], hessian, 0) for hessian in hessians)

    return solver.step(state, evaluate_free, instance, criteria)


def has_stopped(state: Any, criteria: StoppingCriteria) -> Array:
    return state.done | (state.evaluation_count > criteria.max_steps)
