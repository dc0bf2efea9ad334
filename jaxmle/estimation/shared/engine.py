"""Run the solvers on the shared coordinates, from the host, so that `Refiner` can classify their estimate."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.estimation.shared.objective import JointObjective, JointPoint
from jaxmle.optimizers.protocol import Instance, RunResult, Solver, StoppingCriteria, has_stopped, take_step
from jaxmle.optimizers.solvers import BFGSSolver, NewtonSolver
from jaxmle.runtime import Engine
from jaxmle.runtime.engine import make_empty_result
from jaxmle.runtime.objective import PerturbationArgs

#: A solver's step is tiny beside an evaluation, so optimizing its code would not repay the compilation.
COMPILER_OPTIONS = {"xla_backend_optimization_level": 0}


class SharedEngine(Engine):
    """An engine whose variables are the shared coordinates of `objective`. Each evaluation solves all groups.

    Args:
        objective: The function to minimize.
        points: For each instance, the best point so far. The own coordinates of every evaluation start from it, and one
            that improves on it replaces it.
        lower: The lower bounds, with shape (instances, shared coordinates). By default, the common bounds.
        upper: The upper bounds, likewise.
        perturbation: As in `ObjectiveArgs`, with shared coordinates as its `x`.
    """

    def __init__(
        self,
        objective: JointObjective,
        points: list[JointPoint],
        lower: np.ndarray | None = None,
        upper: np.ndarray | None = None,
        perturbation: PerturbationArgs | None = None,
    ) -> None:
        self.objective, self.points, self.perturbation = objective, list(points), perturbation
        self.layout, shared = objective.shared.coordinate_layout, objective.shared
        self.lower = np.tile(shared.lower, (len(points), 1)) if lower is None else lower
        self.upper = np.tile(shared.upper, (len(points), 1)) if upper is None else upper

    def run_bfgs(self, instance_ids: np.ndarray, starts: np.ndarray, criteria: StoppingCriteria) -> RunResult:
        return self._run_solver(BFGSSolver(tuple(self.layout.is_log_scale.tolist())), instance_ids, starts, criteria)

    def run_newton(self, instance_ids: np.ndarray, starts: np.ndarray, max_steps: Any) -> RunResult:
        return self._run_solver(NewtonSolver(), instance_ids, starts, StoppingCriteria(max_steps))

    def evaluate_points(self, instance_ids: np.ndarray, points: np.ndarray, hessian: bool = False) -> RunResult:
        if hessian:
            return self.run_newton(instance_ids, points, 0)
        if self.perturbation is None:
            values, gradients, _ = self._compute_derivatives(instance_ids, points)
        else:
            values, gradients = np.zeros(len(points)), self._sample_rounding_errors(instance_ids, self.perturbation)
        return RunResult(points.copy(), values, gradients, np.zeros(len(points), bool))

    def derive_engine(self, instance_ids: np.ndarray, lower: np.ndarray, upper: np.ndarray, **args: Any) -> Engine:
        return SharedEngine(self.objective, [self.points[index] for index in instance_ids], lower, upper, **args)

    def has_exact_hessian(self, instance_ids: np.ndarray) -> np.ndarray:
        """Return false for each instance, as no change of basis restores the digits that a Schur complement lost."""
        return np.zeros(len(instance_ids), bool)

    def move_point(self, instance_id: int, shared_x: np.ndarray) -> JointPoint:
        """Return the point of an instance at `shared_x`, without replacing its best point."""
        point = self.points[instance_id]
        if (point.shared_x == shared_x).all():
            return point
        return self.objective.move_points([point], shared_x[None])[0]

    def _compute_derivatives(self, instance_ids: np.ndarray, shared_x: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the values, the gradients and the Hessians at the rows of `shared_x`."""
        (count, size), origins = shared_x.shape, [self.points[index] for index in instance_ids]
        values, gradients, hessians = np.empty(count), np.empty((count, size)), np.empty((count, size, size))
        for row, origin in enumerate(origins):
            values[row], gradients[row], hessians[row] = origin.value, origin.gradient, origin.hessian
        moved_rows = np.flatnonzero([(origin.shared_x != x).any() for origin, x in zip(origins, shared_x, strict=True)])
        for chunk in self.objective.split_points(len(moved_rows), self.objective.lower.shape[1] ** 2):
            rows = moved_rows[chunk]
            points = self.objective.move_points([origins[row] for row in rows], shared_x[rows])
            for row, point in zip(rows, points, strict=True):
                values[row], gradients[row], hessians[row] = point.value, point.gradient, point.hessian
                if point.value < self.points[instance_ids[row]].value:
                    self.points[instance_ids[row]] = point
        return values, gradients, hessians

    def _sample_rounding_errors(self, instance_ids: np.ndarray, perturbation: PerturbationArgs) -> np.ndarray:
        """Return each instance's simulated error, with shape (instances, 1). The groups' errors are independent."""
        group_ids = np.flatnonzero(~self.objective.is_excluded)
        sizes, errors = np.zeros((len(group_ids), 1)), np.zeros((len(instance_ids), 1))
        for row, index in enumerate(instance_ids if group_ids.size else ()):
            x = self.move_point(index, perturbation.x[index]).x[group_ids]
            args = PerturbationArgs(x, np.full(len(x), perturbation.seed[index]))
            engine = self.objective.engine.derive_engine(group_ids, sizes - 1, sizes + 1, perturbation=args)
            errors[row] = np.sqrt(np.nansum(engine.evaluate_points(np.arange(len(x)), sizes).gradient ** 2))
        return errors

    def _run_solver(
        self, solver: Solver, instance_ids: np.ndarray, starts: np.ndarray, criteria: StoppingCriteria
    ) -> RunResult:
        """Step all the jobs together, so that each evaluation is one call of the groups' engine."""
        if not len(instance_ids):
            return make_empty_result(starts, solver.order)
        criteria = StoppingCriteria(np.int64(criteria.max_steps), np.float64(criteria.min_change))
        instances = [Instance(self.lower[index], self.upper[index], None) for index in instance_ids]
        states: list[Any] = [None] * len(starts)
        results, trials, rows = states.copy(), np.array(starts, float), np.arange(len(starts))
        while rows.size:
            derivatives = self._compute_derivatives(instance_ids[rows], trials[rows])[: solver.order + 1]
            is_stopped = np.zeros(len(rows), bool)
            with use_standard_settings(), jax.default_device(jax.devices("cpu")[0]):
                for index, row in enumerate(rows):
                    state = states[row] or _init_solver(solver, starts[row], instances[row])
                    evaluation = tuple(array[index] for array in derivatives)
                    states[row], outputs = _advance_solver(solver, state, evaluation, instances[row], criteria)
                    trials[row], is_stopped[index], results[row] = jax.device_get(outputs)
            rows = rows[~is_stopped]
        return jax.tree.map(lambda *arrays: np.stack(arrays), *results)


@partial(jax.jit, static_argnums=0, compiler_options=COMPILER_OPTIONS)
def _init_solver(solver: Solver, start: Any, instance: Instance) -> Any:
    return jax.tree.map(lambda array: jnp.asarray(array, jnp.result_type(array)), solver.init(start, instance))


@partial(jax.jit, static_argnums=0, compiler_options=COMPILER_OPTIONS)
def _advance_solver(
    solver: Solver, state: Any, evaluation: tuple[Any, ...], instance: Instance, criteria: StoppingCriteria
) -> Any:
    """Return the state after the step whose trial gave `evaluation`, and its next trial, stop flag and result."""
    trials = []

    def record_trial(x: jax.Array) -> tuple[jax.Array, ...]:
        trials.append(x)
        return evaluation

    state = take_step(solver, state, record_trial, instance, criteria)
    take_step(solver, state, record_trial, instance, criteria)  # only its trial is used, so the rest is not compiled
    return state, (trials[-1], has_stopped(state, criteria), solver.get_result(state, instance))
