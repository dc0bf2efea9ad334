"""Optax optimizers in `fit`, and `box_bfgs` in a user-written loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import NORMAL, Y
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import optimize

import jaxmle as mle
from jaxmle.optimizers import box_bfgs


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [optax.adam(0.05), optax.lbfgs(), box_bfgs()], ids=["adam", "lbfgs", "box_bfgs"])
def test_fit_accepts_any_optax_optimizer(optimizer):
    fit = mle.fit(NORMAL, {"y": Y}, optimizer=optimizer, starts=8)
    assert fit.status == "converged"
    assert fit.params == approx({"mu": Y.mean(), "sd": Y.std()})


def test_fit_uses_the_supplied_optimizer():
    with pytest.warns(UserWarning, match="max_steps"):
        fit = mle.fit(NORMAL, {"y": Y}, optimizer=optax.sgd(1e-6), starts={"mu": 1, "sd": 5}, max_steps=50)
    assert fit.params == approx({"mu": 1, "sd": 5}, abs=0.01)
    assert fit.loglik > mle.evaluate(NORMAL, {"mu": 1, "sd": 5}, {"y": Y})


def run_optimizer(optimizer, loss, start, step_count=80):
    """Minimize `loss`, and return the final parameters, the final state and every iterate after `start`."""

    def take_step(carry, _):
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(grads, state, params, value=value)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    (params, state), trajectory = jax.lax.scan(take_step, (start, optimizer.init(start)), length=step_count)
    return params, state, trajectory


def test_box_bfgs_accepts_pytrees_of_float32_parameters_and_bounds():
    def compute_loss(p):
        return jnp.sum((p["w"] - jnp.array([0.25, 3.0])) ** 2) + (p["b"] + 7) ** 2

    optimizer = box_bfgs({"w": 0.0, "b": None}, {"w": jnp.array([1.0, 2.0]), "b": 5.0})
    start = {"w": jnp.full(2, 0.5), "b": jnp.float32(1)}
    params, state, _ = jax.jit(lambda start: run_optimizer(optimizer, compute_loss, start))(start)
    assert state.done
    assert params["w"].dtype == params["b"].dtype == jnp.float32
    assert [*params["w"].tolist(), params["b"].item()] == approx([0.25, 2, -7], abs=1e-3)


def test_vmapped_iterates_stay_within_bounds():
    def compute_loss(x):
        return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2

    starts = np.random.default_rng(0).uniform(-0.3, 0.7, (16, 2)).astype(np.float32)
    starts[:2] = [[-0.3, 0.7], [0.7, -0.3]]
    solutions, _, trajectories = jax.jit(
        jax.vmap(lambda start: run_optimizer(box_bfgs(-0.3, 0.7), compute_loss, start, 150))
    )(starts)
    assert np.float32(-0.3) <= np.min(trajectories)
    assert np.max(trajectories) <= np.float32(0.7)
    assert np.asarray(solutions) == approx(np.tile([0.7, 0.49], (16, 1)), abs=1e-3)


def test_start_outside_bounds_is_moved_inside():
    solution, _, trajectory = jax.device_get(
        run_optimizer(box_bfgs(-0.3, 0.7), lambda x: x @ x, jnp.array([5.0, -5.0]))
    )
    assert solution == approx(0, abs=1e-3)
    assert np.float32(-0.3) <= trajectory.min() <= trajectory.max() <= np.float32(0.7)


@jax.jit
def solve_least_squares(a, b, lower, upper, start):
    return run_optimizer(box_bfgs(lower, upper), lambda x: jnp.sum((a @ x - b) ** 2) / 2, start, 200)


@given(st.integers(0, 2**32))
def test_box_constrained_least_squares_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    a, b, start = rng.normal(size=(7, 4)) * 10 ** rng.uniform(-1, 1, 4), 3 * rng.normal(size=7), rng.normal(size=4)
    lower, upper = start + [[-1], [1]] * np.where(rng.random((2, 4)) < 0.25, np.inf, rng.uniform(0.01, 2, (2, 4)))
    with jax.enable_x64(True):
        x, state, trajectory = jax.device_get(solve_least_squares(a, b, lower, upper, start))
    assert state.done
    assert ((lower <= trajectory) & (trajectory <= upper)).all()
    assert np.sum((a @ x - b) ** 2) / 2 == approx(optimize.lsq_linear(a, b, (lower, upper), "bvls").cost, abs=1e-7)
