import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm
from pytest import approx
from scipy import stats

import jaxmle as mle
from jaxmle.optimizers.anneal import draw_uniform


def compute_changepoint_loglik(p, d):
    """The mean increases by one at each unknown time in `at`, so the gradient is zero wherever it exists."""
    return norm.logpdf(d["y"], jnp.sum(d["t"][:, None] > p["at"], axis=1), 0.3)


@pytest.mark.slow
def test_annealing_finds_change_points_where_gradient_search_stalls():
    t, true_times = np.arange(400.0), np.array([60.5, 130.5, 250.5, 330.5])
    data = {"t": t, "y": (t[:, None] > true_times).sum(1) + np.random.default_rng(0).normal(0, 0.3, 400)}
    model = mle.Model(compute_changepoint_loglik, {"at": mle.Ordered(4, 0, 400)})
    true_loglik = mle.evaluate(model, {"at": true_times}, data)
    annealing_fit = mle.fit(model, data, optimizer=mle.optimizers.annealing(), starts=8)
    assert annealing_fit.loglik >= true_loglik - 1e-9
    assert annealing_fit.params["at"] == approx(true_times, abs=2)
    with pytest.warns(UserWarning, match="stalled"):
        assert mle.fit(model, data, starts=8).loglik < true_loglik - 5


def test_annealing_finds_the_same_change_points_on_both_back_ends():
    data = {"t": np.arange(100.0), "y": np.repeat([0.0, 1, 2], [30, 45, 25])}
    model = mle.Model(compute_changepoint_loglik, {"at": mle.Ordered(2, 0, 100)})
    for backend, expected in {"auto": "native", "xla": "xla"}.items():
        fit = mle.fit(model, data, optimizer=mle.optimizers.annealing(seed=-1), starts=4, backend=backend)
        assert (fit.backend, np.floor(fit.params["at"]).tolist()) == (expected, [29, 74])


def test_draws_are_uniform_and_uncorrelated_across_keys_counters_and_indices():
    draw_chain = jax.vmap(lambda key, counter: draw_uniform(key, counter, 16), (None, 0))
    draws = np.asarray(jax.vmap(draw_chain, (0, None))(jnp.arange(32, dtype=jnp.uint32), jnp.arange(500)))
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 0.001
    for axis in range(3):
        series = np.moveaxis(draws, axis, 0)
        assert abs(np.corrcoef(series[1:].ravel(), series[:-1].ravel())[0, 1]) < 0.01


def test_annealing_minimizes_rastrigin_in_a_user_written_loop():
    def compute_rastrigin(x):
        return jnp.sum((x["a"] - 1) ** 2 - 3 * jnp.cos(2 * jnp.pi * x["a"]))

    optimizer, x = mle.optimizers.annealing(-5.0, 5.0, steps=3000), {"a": jnp.array([-4.0, 9.0])}

    def take_step(carry):
        updates, state = optimizer.update(None, carry[1], carry[0], value=compute_rastrigin(carry[0]))
        return optax.apply_updates(carry[0], updates), state

    x, _ = jax.lax.while_loop(lambda carry: ~carry[1].done, take_step, (x, optimizer.init(x)))
    assert np.asarray(x["a"]) == approx([1, 1], abs=0.01)


def test_annealing_rejects_zero_steps():
    with pytest.raises(mle.ModelError, match="positive"):
        mle.optimizers.annealing(steps=0)
