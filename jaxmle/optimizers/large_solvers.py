"""Solvers for many variables or many rows. The time and memory of a step are linear in the number of variables."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxmle.optimizers import lbfgs
from jaxmle.optimizers.optax_solver import OptaxSolver, OptaxState
from jaxmle.optimizers.protocol import Evaluate, Instance, RunResult, StoppingCriteria
from jaxmle.specification.transforms import compute_search_bounds, map_from_search_space, map_to_search_space


@dataclass(frozen=True)
class LBFGSSolver:
    """Projected L-BFGS. Only the variables `bounded_indices` are transformed, and `log_scale` has an entry for each."""

    log_scale: tuple[bool, ...]
    bounded_indices: tuple[int, ...]

    order = 1

    def init(self, start: Array, instance: Instance) -> lbfgs.LBFGSState:
        return lbfgs.init(self._replace_bounded(start, self._transform(map_to_search_space, instance, start)))

    def step(
        self, state: lbfgs.LBFGSState, evaluate: Evaluate, instance: Instance, criteria: StoppingCriteria
    ) -> lbfgs.LBFGSState:
        x, jacobian = self._map_to_user_scale(state.trial, instance)
        value, gradient = evaluate(x)
        bounds = self._transform(compute_search_bounds, instance)
        lower, upper = map(self._replace_bounded, (instance.lower, instance.upper), bounds, strict=True)
        return lbfgs.step(state, value, gradient * jacobian, lower, upper, criteria.min_change)

    def get_result(self, state: lbfgs.LBFGSState, instance: Instance) -> RunResult:
        x, jacobian = self._map_to_user_scale(state.x, instance)
        return RunResult(x, state.value, state.gradient / jacobian, ~state.done)

    def _map_to_user_scale(self, u: Array, instance: Instance) -> tuple[Array, Array]:
        x, jacobian = self._transform(map_from_search_space, instance, u)
        return self._replace_bounded(u, x), self._replace_bounded(jnp.ones_like(u), jacobian)

    def _transform(self, function: Callable[..., Any], instance: Instance, *vectors: Array) -> Any:
        indices = np.array(self.bounded_indices, int)
        arrays = [vector[indices] for vector in (*vectors, instance.lower, instance.upper)]
        return function(*arrays, self.log_scale or (False,))

    def _replace_bounded(self, vector: Array, values: Array) -> Array:
        return vector.at[np.array(self.bounded_indices, int)].set(values)


class Minibatches(NamedTuple):
    """An Optax optimizer that sees `batch_size` rows in each step. `seed` determines which."""

    optimizer: optax.GradientTransformation
    batch_size: int
    seed: int


@dataclass(frozen=True)
class MinibatchSolver(OptaxSolver):
    """Runs the optimizer on the rows that `select_rows` gives, for exactly `max_steps` steps.

    An instance's `target` is its seed, and `evaluate` takes that and the step as a second argument. The values are
    those of minibatches, so the result is the last point at which one was finite, and not the best.
    """

    def step(self, state: OptaxState, evaluate: Any, instance: Instance, criteria: StoppingCriteria) -> OptaxState:
        def evaluate_minibatch(x: Array) -> tuple[Array, ...]:
            return evaluate(x, (instance.target, state.evaluation_count))

        unranked_state = state._replace(value=jnp.full_like(state.value, jnp.inf))
        return super().step(unranked_state, evaluate_minibatch, instance, criteria._replace(min_change=0.0))


def select_rows(seed: Array, step_index: Array, row_count: int, batch_size: int) -> Array:
    """Return the `batch_size` row indices of one step. Each row is equally likely, and an epoch visits every row.

    The rows are divided into `batch_size` strata of consecutive rows, and a step takes one from each. Each epoch draws
    where the strata begin, and the position from which each is cycled through. So it needs no stored permutation.
    """
    epoch_length = -(-row_count // batch_size)
    key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), step_index // epoch_length)
    draws = jax.random.bits(key, (batch_size + 1,), jnp.uint32).astype(int)
    positions = (draws[1:] + step_index) % epoch_length
    return (draws[0] + epoch_length * jnp.arange(batch_size) + positions) % row_count
