"""The row-parallel layout, in which one long group uses all lanes and threads."""

import math
import os
import threading
from concurrent.futures import CancelledError

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.scipy import stats
from native_helpers import evaluate_with_jax, make_jobs, make_objective
from pytest import approx

import jaxmle as mle
from jaxmle.backends import Objective, WorkerPool, native
from jaxmle.backends.devices import select_devices
from jaxmle.backends.native import block_tables, cuda, launch, row_parallel
from jaxmle.compiler import functions
from jaxmle.optimizers.solvers import Evaluator, NewtonSolver

ROW_COUNT = row_parallel.MIN_ROW_COUNT + 903
POINTS = np.random.default_rng(0).uniform(0.5, 1.5, (5, 2))
Y = np.random.default_rng(1).uniform(0.5, 2, (5, ROW_COUNT))


def compute_normal_loglik(p, d):
    return stats.norm.logpdf(d["y"], p["mu"], p["sigma"])


NORMAL = mle.Model(compute_normal_loglik, {"mu": (-9, 9), "sigma": (0.1, 9)})


def sum_logarithms(x, y):
    return jnp.log(x[0] + x[1] * y).sum()


def sum_iterated_roots(x, y):
    def compute_root(value):
        return lax.while_loop(lambda root: jnp.abs(root**2 - value) > 1e-13, lambda r: (r + value / r) / 2, value)

    return jax.vmap(compute_root)(x[0] + x[1] * y).sum()


INDEPENDENT_SUMS = {
    "running product": sum_logarithms,
    "function of sums": lambda x, y: jnp.log(((y - x[0]) ** 2).sum()) * jnp.sqrt((x[1] * y).sum()) + x[0] ** 3,
    "row index": lambda x, y: ((y - x[0] - x[1] * jnp.arange(len(y)) / len(y)) ** 2).sum(),
    "two lengths": lambda x, y: ((y[3:] - x[0] * y[:-3]) ** 2).sum() + jnp.exp(-x[1] * y).sum(),
    "concatenation": lambda x, y: ((y - jnp.concatenate([x[:1], x[1] * y[:-1]])) ** 2).sum(),
    "statistics of the data": lambda x, y: (x[0] * (y - y.mean()) * jnp.sort(y)).sum() + x[1] ** 2 * y.max(),
    "inner loop": lambda x, y: jnp.exp(-x[0] * y[:, None] * np.linspace(0, 1, 70) * x[1]).sum(1).sum(),
    "invariant loop": lambda x, y: jnp.sin(x[0] * y / jnp.exp(-x[1] * y[:70]).sum()).sum(),
    "while loop": sum_iterated_roots,
    "no data": lambda x, y: jnp.broadcast_to(x[0] * x[1], y.shape).sum(),
}
DEPENDENT_ROWS = {
    "scan": lambda x, y: lax.scan(lambda level, row: (x[0] * level / 2 + row, x[1] * level), 0.0, y)[1].sum(),
    "cumulative sum": lambda x, y: jnp.log(jnp.cumsum(x[0] + x[1] * y)).sum(),
    "two passes": lambda x, y: ((y * x[0] - jnp.exp(-x[1] * y).mean()) ** 2).sum(),
    "maximum": lambda x, y: (x[0] * y).max() + (x[1] * y**2).sum(),
    "long header": lambda x, y: jnp.sin(x[0] * y / jnp.exp(-x[1] * y[:600]).sum()).sum(),
}


@pytest.fixture
def launches(monkeypatch):
    """Return a list that records the job count of each row-parallel launch."""
    job_counts, run_jobs = [], row_parallel.run_jobs

    def record_launch(kernel, split, jobs, *args):
        job_counts.append(len(jobs.starts))
        return run_jobs(kernel, split, jobs, *args)

    monkeypatch.setattr(row_parallel, "run_jobs", record_launch)
    return job_counts


@pytest.fixture
def all_threads(monkeypatch):
    """Use every thread of a pool, however small the launch."""
    monkeypatch.setattr(row_parallel, "MIN_EVALUATION_COST_PER_THREAD", 1)
    monkeypatch.setattr(row_parallel, "MIN_LAUNCH_COST_PER_THREAD", 1)
    monkeypatch.setattr(block_tables, "PACKING_CHUNK_SIZE", 2**12)


def run_natively(objective, jobs, solver=None, thread_count=None):
    with WorkerPool(select_devices(), thread_count) as pool:
        return native.run_jobs(solver or NewtonSolver(), objective, jobs, pool, False)


def assert_matches_jax(function):
    actual = run_natively(make_objective(function, ROW_COUNT), make_jobs(POINTS, [Y]))
    expected = evaluate_with_jax(function, POINTS, [Y])
    for actual_array, expected_array in zip((actual.value, actual.gradient, actual.hessian), expected, strict=True):
        assert actual_array == approx(expected_array, rel=1e-9, abs=1e-9)


@pytest.mark.parametrize("name", INDEPENDENT_SUMS)
def test_independent_sums_are_row_parallel_and_match_jax(name, launches):
    assert_matches_jax(INDEPENDENT_SUMS[name])
    assert launches == [len(POINTS)]


@pytest.mark.parametrize("name", DEPENDENT_ROWS)
def test_dependent_rows_keep_one_job_in_each_lane(name, launches):
    assert_matches_jax(DEPENDENT_ROWS[name])
    assert not launches


def test_short_groups_keep_one_job_in_each_lane(launches):
    y = Y[:, : row_parallel.MIN_ROW_COUNT - 1]
    run_natively(make_objective(sum_logarithms, y.shape[1]), make_jobs(POINTS, [y]))
    assert not launches


def test_hessian_by_rows_matches_jax(monkeypatch, launches):
    monkeypatch.setattr(functions, "MAX_FULL_HESSIAN_SIZE", 0)
    assert_matches_jax(INDEPENDENT_SUMS["function of sums"])
    assert launches


MASKED_OBJECTIVE = Objective(
    lambda x, _, data: jnp.where(data[1], jnp.log(x[0] + x[1] * data[0]), 0).sum(), {ROW_COUNT}, masked_length=ROW_COUNT
)


@given(st.lists(st.integers(0, ROW_COUNT), min_size=len(Y), max_size=len(Y)), st.floats(0, 0.9))
def test_each_unmasked_row_counts_once(row_counts, masked_fraction):
    mask = np.arange(ROW_COUNT) < np.array(row_counts)[:, None]
    mask &= np.random.default_rng(2).random(mask.shape) >= masked_fraction
    actual = run_natively(MASKED_OBJECTIVE, make_jobs(POINTS, [Y, mask]), Evaluator()).value
    assert actual == approx((np.log(POINTS[:, :1] + POINTS[:, 1:] * Y) * mask).sum(1), rel=1e-12, abs=1e-12)


def test_non_finite_term_in_any_block_reaches_only_its_own_job():
    y = Y.copy()
    y[0, 0], y[1, -1], y[2, ROW_COUNT // 2] = -1, np.inf, -2
    actual = run_natively(make_objective(sum_logarithms, ROW_COUNT), make_jobs(np.ones((5, 2)), [y]), Evaluator()).value
    assert actual == approx([-np.inf, np.inf, np.nan, *np.log1p(y[3:]).sum(1)], nan_ok=True)


def test_result_is_exactly_invariant_to_threads_and_to_other_jobs(all_threads):
    y = np.random.default_rng(3).standard_cauchy((5, 30_001))
    objective = make_objective(lambda x, y: -stats.cauchy.logpdf(y, x[0], jnp.exp(x[1])).sum(), y.shape[1])
    jobs = make_jobs(POINTS, [y], max_steps=10)
    expected = run_natively(objective, jobs, thread_count=1)
    for thread_count, rows in [(2, [0, 1, 2, 3, 4]), (7, [0, 1, 2, 3, 4]), (3, [3]), (1, [1, 4])]:
        actual = run_natively(objective, jobs.get_rows(rows), thread_count=thread_count)
        jax.tree.map(np.testing.assert_array_equal, actual, expected.get_rows(rows))


def test_stop_flag_ends_a_launch_and_all_its_threads(all_threads):
    y = np.random.default_rng(4).uniform(0.5, 2, (1, 10**5))
    objective, jobs = make_objective(sum_logarithms, y.shape[1]), make_jobs(POINTS[:1], [y])
    run_natively(objective, jobs, Evaluator())  # compiles
    threads_before = set(threading.enumerate())
    with pytest.raises(CancelledError), WorkerPool(select_devices(), 3) as pool:
        threading.Timer(0.1, pool.stop_flag.fill, [1]).start()
        native.run_jobs(Evaluator(), objective, jobs.get_rows(np.zeros(10**6, int)), pool, False)
    for thread in set(threading.enumerate()) - threads_before:
        thread.join(timeout=30)
        assert not thread.is_alive()


def test_rows_are_packed_once_for_all_launches_and_orders(monkeypatch):
    group_counts, pack_rows = [], block_tables._pack_rows
    monkeypatch.setattr(block_tables, "_pack_rows", lambda *args: group_counts.append(args[2]) or pack_rows(*args))
    objective, jobs = make_objective(sum_logarithms, ROW_COUNT), make_jobs(POINTS, [Y])
    with WorkerPool(select_devices()) as pool:
        expected = native.run_jobs(Evaluator(), objective, jobs, pool, False).value
        assert native.run_jobs(NewtonSolver(), objective, jobs.get_rows([2]), pool, False).value == approx(expected[2])
        assert group_counts == [len(Y)]
        assert native.run_jobs(Evaluator(), objective, make_jobs(POINTS, [2 * Y]), pool, False).value[0] > expected[0]


def test_fit_sees_data_that_changed_in_place():
    y = Y[0].copy()
    first_mean = mle.fit(NORMAL, {"y": y}, starts=1).table["mu"].item()
    y += 1
    assert mle.fit(NORMAL, {"y": y}, starts=1).table["mu"].item() == approx(first_mean + 1)


def make_long_groups():
    row_counts = [ROW_COUNT, ROW_COUNT - 101, ROW_COUNT - 2, 40]
    y = np.random.default_rng(5).normal(1, 2, sum(row_counts))
    return pd.DataFrame({"group": np.repeat(np.arange(len(row_counts)), row_counts), "y": y})


def test_ragged_fit_has_the_closed_form_for_any_core_count(monkeypatch, all_threads, launches):
    table, fits = make_long_groups(), []
    for core_count in (1, 3):
        monkeypatch.setattr(os, "process_cpu_count", lambda core_count=core_count: core_count)
        fits.append(mle.fit(NORMAL, table, by="group"))
    pd.testing.assert_frame_equal(fits[0].table, fits[1].table, check_exact=True)
    assert fits[0].table["mu"].to_numpy() == approx(table.groupby("group")["y"].mean().to_numpy())
    assert fits[0].table["sigma"].to_numpy() == approx(table.groupby("group")["y"].std(ddof=0).to_numpy())
    assert launches


def test_prior_fixed_parameter_and_intervals_match_the_other_layout(monkeypatch, launches):
    params = {"mu": mle.Param(-9, 9, prior=lambda mu: -500 * mu**2), "sigma": (0.1, 9)}
    model, table = mle.Model(compute_normal_loglik, params), make_long_groups()

    def compute_estimates():
        fits = [mle.fit(model.fix(sigma=sigma), table, by="group") for sigma in (1.0, 3.0)]
        return np.concatenate([mle.confint(fit)[["estimate", "lower", "upper"]] for fit in fits])

    actual, launch_count = compute_estimates(), len(launches)
    monkeypatch.setattr(row_parallel, "MIN_ROW_COUNT", math.inf)
    assert actual == approx(compute_estimates(), abs=1e-6)
    assert len(launches) == launch_count > 0


def test_few_jobs_on_long_groups_stay_off_the_gpu(monkeypatch, launches):
    monkeypatch.setattr(launch, "uses_gpu", lambda device: True)
    monkeypatch.delattr(cuda, "compile_to_ptx")
    with WorkerPool(select_devices()) as pool:
        pool.is_cpu = False
        objective, jobs = make_objective(sum_logarithms, ROW_COUNT), make_jobs(POINTS, [Y])
        actual = native.run_jobs(Evaluator(), objective, jobs, pool, False).value
    assert actual == approx(np.log(POINTS[:, :1] + POINTS[:, 1:] * Y).sum(1))
    assert launches == [len(POINTS)]


def test_solve_is_row_parallel_under_vmap(launches):
    means = jax.vmap(lambda y: mle.solve(NORMAL, {"y": y}, starts=2).params["mu"])(jnp.asarray(Y, "float32"))
    assert np.asarray(means) == approx(Y.mean(1), rel=1e-4)
    assert launches
