"""`solve` in single precision, against derivatives that are known in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NORMAL, REAL, Y
from pytest import approx

import jaxmle as mle


def test_failed_fits_in_batch_contribute_zero_gradient():
    def estimate_sd(y, scale):
        model = mle.Model(lambda p, d: NORMAL.loglik(p, {"y": scale * d["y"]}), NORMAL.params)
        solution = mle.solve(model, {"y": y}, 4)
        return solution.params["sd"], solution

    def sum_sd_estimates(batch, scale):
        sd_estimates, solution = jax.vmap(estimate_sd, (0, None))(batch, scale)
        return sd_estimates.sum(), solution

    batch = jnp.array([Y, 100 * Y, np.full(9, 3.0), np.r_[np.nan, Y[1:]]])
    (data_gradient, scale_gradient), solution = jax.jit(jax.grad(sum_sd_estimates, (0, 1), has_aux=True))(batch, 1.0)
    assert solution.converged.tolist() == [True, True, False, False]
    assert solution.loglik.dtype == jnp.float32
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(solution))
    assert np.asarray(data_gradient) == approx(np.outer([1, 1, 0, 0], (Y - Y.mean()) / 9 / Y.std()), abs=1e-5)
    assert scale_gradient == approx(101 * Y.std(), rel=1e-5)


def test_jacobians_with_data_dependent_bound_prior_fixed_parameter_and_singular_hessian():
    """Fit a shifted exponential, whose shift estimate is `min(y)`. With `weight=0` the rate is unidentified."""

    def compute_estimates(y, strength, weight):
        rate = mle.Param(log=True, prior=lambda r: -strength * r)
        model = mle.Model(
            lambda p, d: weight * (jnp.log(p["rate"]) - p["rate"] * (d["y"] - p["shift"])) + p["constant"],
            {"rate": rate, "shift": mle.Param(0, lambda d: d["y"].min()), "constant": (2, 2)},
        )
        solution = mle.solve(model, {"y": y}, {"rate": y[:2]})
        return jnp.array([solution.params["rate"], solution.params["shift"], solution.loglik]), solution

    compute_jacobians, y = jax.jit(jax.jacfwd(compute_estimates, (0, 1), has_aux=True)), jnp.array([1.0, 2.0, 5.0])
    (data_jacobian, strength_jacobian), solution = compute_jacobians(y, 1.0, 1.0)
    assert solution.converged
    assert solution.params == approx({"rate": 0.5, "shift": 1, "constant": 2})
    assert solution.loglik == approx(3 * np.log(0.5) - 2.5 + 6)
    assert np.asarray(data_jacobian[:2]) == approx(np.array([[1 / 6, -1 / 12, -1 / 12], [1, 0, 0]]), abs=1e-5)
    assert np.asarray(strength_jacobian) == approx([-1 / 12, 0, -1 / 12], abs=1e-5)
    gradients, solution = compute_jacobians(y, 0.0, 0.0)
    assert not solution.converged
    assert not any(gradient.any() for gradient in gradients)


def test_trial_model_with_levels_and_simplex_traces_in_caller_precision():
    def run_trial(p, q, t):
        t.choice("choice", p["beta"] * jnp.log(p["bias"]))

    task = mle.Task(responses={"choice": ["A", "B", "C"]})
    model = mle.TrialModel(run_trial, {"beta": (0, 5), "bias": mle.Simplex(3)}, task=task).vary("beta", by="cue")
    with jax.enable_x64(True):
        solution = jax.eval_shape(lambda: mle.solve(model, {"choice": list("ABCA"), "cue": list("xxyy")}))
    assert {name: value.shape for name, value in solution.params.items()} == {
        "beta[x]": (),
        "beta[y]": (),
        "bias": (3,),
    }
    assert solution.loglik.dtype == np.float64
    with pytest.raises(mle.DataError, match=r"'cue'.*cannot be traced"):
        jax.eval_shape(lambda cue: mle.solve(model, {"choice": list("ABCA"), "cue": cue}), np.arange(4))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((NORMAL, {"Y": Y}), mle.DataError, "Did you mean 'Y'"),
        ((NORMAL, Y), mle.DataError, "dict"),
        ((NORMAL, {"y": Y}, "auto"), mle.ModelError, "positive count"),
        ((NORMAL, {"y": Y}, {"sd": [-1.0]}), mle.ModelError, "outside its bounds"),
        ((mle.Model(lambda p, d: np.exp(p["m"]), {"m": REAL}), {"y": Y}), mle.ModelError, "jax.numpy"),
    ],
)
def test_invalid_input_raises(arguments, error, message):
    with pytest.raises(error, match=message):
        mle.solve(*arguments)
