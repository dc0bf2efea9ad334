"""Evaluate a JAX function and its derivatives in a native kernel, and in plain JAX for comparison."""

import jax
import numpy as np

from jaxmle.backends import Jobs, Objective, WorkerPool, native
from jaxmle.backends.devices import select_devices
from jaxmle.compiler import get_row_lengths
from jaxmle.optimizers.protocol import Instance, StoppingCriteria
from jaxmle.optimizers.solvers import Evaluator, NewtonSolver


class SinglePrecisionEvaluator(Evaluator):
    is_single_precision = True


def make_jobs(points, data=(), max_steps=0):
    """Return a job for each point. Job `k` has group `k` of each array in `data`."""
    ids, bounds = np.arange(len(points)), np.full(points.shape, np.inf)
    return Jobs(points, ids, Instance(-bounds, bounds, {}), ids, tuple(data), StoppingCriteria(max_steps))


def make_objective(function, row_count=1):
    return Objective(lambda x, _, data: function(x, *data), get_row_lengths(row_count, row_count))


def find_fallback_reason(function, points, data=(), order=2, is_single=False):
    objective = make_objective(function, data[0].shape[1] if data else 1)
    return native.find_fallback_reason(objective, order, make_jobs(points, data), select_devices()[0], is_single)


def evaluate_natively(function, points, data=(), order=2, is_single=False):
    """Return the value, the gradient and for order 2 the Hessian of `function(x, *data)` at each of `points`."""
    objective, jobs = make_objective(function, data[0].shape[1] if data else 1), make_jobs(points, data)
    with WorkerPool(select_devices()) as pool:
        fallback_reason = native.find_fallback_reason(objective, order, jobs, pool.devices[0], is_single)
        assert fallback_reason is None, fallback_reason
        solver = NewtonSolver() if order == 2 else SinglePrecisionEvaluator() if is_single else Evaluator()
        result = native.run_jobs(solver, objective, jobs, pool, False)
    return [result.value, result.gradient, result.hessian][: order + 1]


def evaluate_with_jax(function, points, data=(), order=2):
    functions = [function, jax.jacfwd(function), jax.jacfwd(jax.jacfwd(function))][: order + 1]
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(
            jax.vmap(lambda *args: [f(*args) for f in functions]),
            compiler_options={"xla_backend_optimization_level": 0},
        )
        return jax.tree.map(np.asarray, compiled(points, *data))
