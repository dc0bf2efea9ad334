"""The work that stays on a GPU, run on XLA's CPU device, or on a real GPU if there is one."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import NORMAL, compute_normal_loglik
from jax.scipy.special import gammaln
from native_helpers import make_jobs, make_objective
from pytest import approx

import jaxmle as mle
from jaxmle.backends.native import launch
from jaxmle.estimation import device_reduction
from jaxmle.problem import make_problem

RNG = np.random.default_rng(0)
Y = RNG.normal(3, 2, (2500, 12))


@pytest.fixture
def use_gpu(request):
    """Return a function after which fits take the GPU's code path."""
    if jax.default_backend() != "gpu":
        yield lambda: request.getfixturevalue("fake_gpu")
        return
    yield lambda: jax.config.update("jax_default_device", jax.devices()[0])
    jax.config.update("jax_default_device", None)


def compute_count_loglik(p, d):
    log_rate = p["level"][d["site"]] + p["slope"] * jnp.sort(d["dose"])
    return d["count"] * log_rate - jnp.exp(log_rate) - gammaln(d["count"] + 1)


def simulate_counts(group_count):
    counts = RNG.poisson(20, (group_count, 16)).astype(np.uint16)
    return {"count": counts, "dose": RNG.random((1, 16)), "site": np.arange(16)[None] % 2}


COUNT_MODEL = mle.Model(
    compute_count_loglik,
    {
        "level": mle.Param(-5, 9, shape=2, start=lambda d: jnp.log(d["count"].mean())),
        "slope": mle.Param(-3, 3, start=0),
    },
)
RAGGED_TABLE = pd.DataFrame({"y": Y.ravel(), "group": np.arange(Y.size) // 12})[RNG.random(Y.size) > 0.05]


@pytest.mark.parametrize(
    ("model", "data", "options"),
    [
        (COUNT_MODEL, simulate_counts(2500), {"batch_ndim": 1, "starts": 1}),
        (COUNT_MODEL, simulate_counts(2500), {"batch_ndim": 1}),
        pytest.param(NORMAL, RAGGED_TABLE, {"by": "group"}, marks=pytest.mark.slow),
    ],
    ids=["one start", "default", "ragged and unbounded"],
)
def test_short_search_matches_the_host(use_gpu, model, data, options):
    expected = mle.fit(model, data, **options)
    launches = use_gpu()
    actual = mle.fit(model, data, **options)
    assert actual.backend == "native"
    pd.testing.assert_frame_equal(actual.table, expected.table, rtol=1e-5, atol=1e-6)
    assert launches is None or isinstance(launches[-1].data_tables, jax.Array) or len(launches[-1].starts) < 1000
    assert launches is None or any(isinstance(arguments.starts, jax.Array) for arguments in launches)


def test_reduced_round_finds_the_same_maxima_and_hits(use_gpu, monkeypatch):
    monkeypatch.setattr(device_reduction, "MIN_JOB_COUNT", 1)
    model = mle.Model(lambda p, d: -jnp.log1p((d["y"] - p["root"] ** 2) ** 2), {"root": (-6, 6)})
    data = {"y": Y[:20] / 10 + np.r_[np.full(7, 16), np.full(5, 4)]}
    expected = mle.fit(model, data, batch_ndim=1, starts=1000)
    launches = use_gpu()
    actual = mle.fit(model, data, batch_ndim=1, starts=1000)
    assert launches is None or any(isinstance(arguments.starts, jax.Array) for arguments in launches)
    assert actual.optima.loglik.to_numpy() == approx(expected.optima.loglik.to_numpy())
    assert actual.table.n_hits.to_numpy() == approx(expected.table.n_hits.to_numpy(), abs=2)
    assert not actual.table.identified.any()


def test_starts_under_jit_match_numpy():
    params = {
        "mu": mle.Param(start=2.0),
        "sd": mle.Param(1e-3, 1e3, log=True),
        "weights": mle.Simplex(3),
        "cuts": mle.Ordered(3),
        "covariance": mle.Covariance(2),
    }
    problem = make_problem(mle.Model(compute_normal_loglik, params), RAGGED_TABLE[:200], "group", seed=5)
    sampler, indices = problem.start_sampler.compute_arrays(), (problem.valid_groups, np.arange(16))
    with jax.enable_x64(True):
        actual = jax.jit(type(sampler).sample_random_starts)(sampler, *indices)
    np.testing.assert_allclose(actual, problem.start_sampler.sample_random_starts(*indices), rtol=1e-9)


def test_data_table_under_jit_matches_numpy():
    def compute_value(x, y, code):
        scale = jnp.log1p(jnp.abs(y)).sum() + jnp.asarray([2.0, 5.0, 7.0])[code // 2] + (code % 3) + (code >> 1)
        return (x[0] * scale * jnp.where(y > 3, gammaln(jnp.abs(y)), jnp.sqrt(y**2)) * y.astype(int)).sum()

    data = Y[:5], RNG.integers(0, 6, (5, 12))
    table = launch.compile_for_jobs(
        make_objective(compute_value, 12), 1, make_jobs(np.ones((5, 1)), data)
    ).function.table
    expected = table.compute_words(dict(enumerate(data)), 5, None)
    with jax.enable_x64(True):
        actual = np.asarray(jax.jit(lambda *data: table.trace_words(dict(enumerate(data)), 5, None))(*data))
    np.testing.assert_allclose(actual.view(float), expected.view(float), rtol=1e-12, atol=0)
