"""A log-likelihood that returns a sum is expanded into per-row terms only if the expansion is exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import jaxmle as mle
from jaxmle.problem import make_problem

Y = np.random.default_rng(0).normal(size=12)
DATA = {"y": Y, "group": np.repeat([1, 2, 3], [3, 4, 5])}


def make_scan_loglik(update_total, start=0.0):
    def compute_loglik(p, d):
        def run_trial(carry, y):
            return (carry[0] + p["a"] * (y - carry[0]), update_total(carry[1], (y - carry[0]) ** 2)), None

        return jax.lax.scan(run_trial, (0.0, start), d["y"])[0][1]

    return compute_loglik


@pytest.mark.parametrize(
    ("loglik", "programs"),
    [
        (lambda p, d: -0.5 * jnp.sum((d["y"] - p["a"]) ** 2), 1),
        (jax.jit(lambda p, d: -jnp.sum((d["y"] - p["a"]) ** 2)), 1),
        (make_scan_loglik(lambda total, error: total - error), 1),
        (lambda p, d: -make_scan_loglik(lambda total, error: error + total)(p, d), 1),
        (lambda p, d: jax.lax.fori_loop(0, len(d["y"]), lambda i, total: total - (d["y"][i] - p["a"]) ** 2, 0.0), 1),
        (make_scan_loglik(lambda total, error: total - error, start=1.0), 3),
        (make_scan_loglik(lambda total, error: error - total), 3),
        (make_scan_loglik(lambda total, error: total - error * jnp.cos(total)), 3),
        (lambda p, d: -jnp.log(jnp.sum((d["y"] - p["a"]) ** 2)), 3),
    ],
    ids=["scaled", "jitted", "running total", "negated", "fori", "offset", "alternating", "feedback", "log of a sum"],
)
def test_ragged_groups_share_one_program_only_if_loglik_is_a_plain_sum(loglik, programs):
    model = mle.Model(loglik, {"a": (0, 1)})
    with jax.enable_x64(True):
        expected = [float(loglik({"a": 0.3}, {"y": jnp.asarray(y)})) for y in np.split(Y, [3, 7])]
    assert mle.evaluate(model, {"a": 0.3}, DATA, by="group") == approx(expected, rel=1e-12)
    assert len(make_problem(model, DATA, "group").blocks) == programs
