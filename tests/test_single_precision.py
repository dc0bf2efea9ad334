"""The native back end in float32: its derivatives, its BFGS search, and its GPU code."""

import re
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from native_helpers import evaluate_natively, evaluate_with_jax, find_fallback_reason, make_jobs, make_objective
from pytest import approx
from test_compiler import PROGRAMS, make_inputs, sum_terms

from jaxmle.backends import WorkerPool, native
from jaxmle.backends.native import cpu, cuda, launch
from jaxmle.optimizers.protocol import Instance, StoppingCriteria
from jaxmle.optimizers.solvers import BFGSSolver, Evaluator

JOB_COUNT, ROW_COUNT = 37, 30
LOG_SCALE = (False, False, True)
SINGLE_SOLVER = BFGSSolver(LOG_SCALE, is_single_precision=True)
QUICK_PROGRAMS = {
    "learning",
    "special functions",
    "log gamma",
    "integers",
    "out of bounds",
    "while",
    "signs",
    "max and argmax",
}
#: These use `betaln`, which JAX computes with the bits of float64, or exceed the range of float32.
DOUBLE_PRECISION_PROGRAMS = {"mixture", "densities", "scaled sum of small terms"}


def compute_decay_loss(b, t, count):
    """A Poisson loss of about -100,000, where adjacent float32 numbers are 0.008 apart."""
    mean = b[2] * jnp.exp(-b[0] * t) + b[1]
    return -jnp.sum(count * jnp.log(mean) - mean)


OBJECTIVE = make_objective(compute_decay_loss, ROW_COUNT)


def make_decay_jobs(lower=(0.01, 0.1, 1), upper=(3, 100, np.inf), max_steps=200, min_change=1e-5):
    rng, t = np.random.default_rng(0), np.tile(np.linspace(0, 5, ROW_COUNT), (JOB_COUNT, 1))
    count = rng.poisson(3000 * np.exp(-rng.uniform(0.5, 1.5, (JOB_COUNT, 1)) * t) + 20)
    starts = np.clip(rng.uniform([0.6, 10, 2000], [1.4, 50, 4000], (JOB_COUNT, 3)), lower, upper)
    bounds = (np.tile(np.array(bound, float), (JOB_COUNT, 1)) for bound in (lower, upper))
    jobs = make_jobs(starts, (t, count))
    return jobs._replace(instances=Instance(*bounds, {}), criteria=StoppingCriteria(max_steps, min_change))


def run_jobs(solver, jobs):
    with WorkerPool(jax.devices("cpu")) as pool:
        return native.run_jobs(solver, OBJECTIVE, jobs, pool, False)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK_PROGRAMS else pytest.mark.slow)
        for name in PROGRAMS
        if name not in DOUBLE_PRECISION_PROGRAMS
    ],
)
def test_value_and_gradient_match_jax(name):
    arguments = sum_terms(PROGRAMS[name]), *make_inputs(12)
    results = evaluate_natively(*arguments, order=1, is_single=True), evaluate_with_jax(*arguments, order=1)
    for actual, expected in zip(*results, strict=True):
        assert actual == approx(expected, abs=1e-4 * (1 + np.abs(expected).max()))
        assert (actual == actual.astype(np.float32)).all()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda b: b[0] * b[1].view(np.int64), "`bitcast_convert_type`"),
        (lambda b: b[0] * (b[1].astype(int) << 3), "shift"),
        (lambda b: b[0] * (b[1].astype(int) % 2**40), str(2**40)),
    ],
)
def test_program_that_needs_64_bits_reports_its_reason(function, reason):
    assert find_fallback_reason(function, np.ones((1, 2)), order=1) is None
    assert reason in find_fallback_reason(function, np.ones((1, 2)), order=1, is_single=True)


def test_constants_beyond_the_range_of_float32_stay_finite_and_nonzero():
    value, _ = evaluate_natively(
        lambda b: jnp.log(jnp.maximum(b[0], 1e-300)) + jnp.log(jnp.minimum(b[1], 1e300)),
        np.array([[0, np.inf]]),
        order=1,
        is_single=True,
    )
    assert value == approx(np.log(4), abs=1e-4)


def test_log_product_preserves_zeros_infinities_and_nans():
    special_values = [0.0, 1.0, -1.0, 2.0, -3.0, 0.5, 1e-18, 1e18, np.inf, -np.inf, np.nan]
    triples = np.array(np.meshgrid(special_values, special_values, special_values)).reshape(3, -1).T
    arguments = lambda x, y: jnp.log(x[0] * y).sum(), triples[:, :1], [np.tile(triples[:, 1:], 6)]
    actual = evaluate_natively(*arguments, order=1, is_single=True)[0]
    np.testing.assert_allclose(actual, evaluate_with_jax(*arguments, order=0)[0], rtol=1e-6, atol=1e-5)


def test_search_converges_below_the_resolution_of_its_value():
    jobs = make_decay_jobs(max_steps=2**40, min_change=1e-8)
    expected, result = run_jobs(BFGSSolver(LOG_SCALE), jobs), run_jobs(SINGLE_SOLVER, jobs)
    assert not result.reached_max_steps.any()
    assert run_jobs(Evaluator(), jobs._replace(starts=result.x)).value == approx(expected.value, abs=1e-4, rel=0)
    assert result.value == approx(expected.value, rel=1e-6)


def test_search_needs_no_more_steps_than_in_double_precision():
    jobs = make_decay_jobs(max_steps=30)
    double_count, single_count = (
        run_jobs(solver, jobs).reached_max_steps.sum() for solver in (BFGSSolver(LOG_SCALE), SINGLE_SOLVER)
    )
    assert 0 < double_count < JOB_COUNT
    assert single_count <= double_count + 3


@pytest.mark.parametrize("width", [0, 1e-10, 0.1])
def test_result_is_within_bounds_that_float32_cannot_represent(width):
    lower, upper = np.array([0.3, 70.1, 100.7]), np.array([0.3, 70.1, 100.7]) + width
    x = run_jobs(SINGLE_SOLVER, make_decay_jobs(lower, upper)).x
    assert ((lower <= x) & (x <= upper)).all()


def test_result_of_a_job_does_not_depend_on_the_other_jobs():
    jobs, rows = make_decay_jobs(), np.arange(3, JOB_COUNT, 5)
    assert (run_jobs(SINGLE_SOLVER, jobs.get_rows(rows)).x == run_jobs(SINGLE_SOLVER, jobs).x[rows]).all()


def test_search_leaves_subnormal_numbers_enabled_in_its_thread():
    run_jobs(SINGLE_SOLVER, make_decay_jobs(max_steps=1))
    assert np.float64(1e-300) * 1e-10 > 0


@pytest.fixture(scope="module")
def launcher():
    jobs = make_decay_jobs()
    return launch.Launcher(SINGLE_SOLVER, OBJECTIVE, launch.compile_for_jobs(OBJECTIVE, 1, jobs, True), jobs)


def test_gpu_ir_finds_the_same_maxima_when_run_on_cpu(launcher):
    jobs, words = make_decay_jobs(min_change=1e-8), np.zeros((JOB_COUNT, launcher.kernel.counts.result), np.int64)
    code = cpu.MachineCode(launcher.kernel.write_thread_module(launcher.compiled.function, ""), "run")
    cpu.call_kernel(code, 0, launcher.pack_arguments(jobs), words, np.zeros(1, np.int64), np.zeros(1, np.int64))
    assert launcher.kernel.unpack_results(words).x == approx(run_jobs(SINGLE_SOLVER, jobs).x, rel=2e-3)


def test_ptx_has_no_float64_arithmetic(launcher, tmp_path):
    ptx = cuda.compile_to_ptx(launcher.kernel, launcher.compiled.function)
    assert "fma.rn.f32" in ptx
    assert set(re.findall(r"(\w+)[.\w]*\.f64", ptx)) <= {"cvt", "ld", "st", "mov", "selp"}
    if shutil.which("ptxas"):
        (tmp_path / "kernel.ptx").write_text(ptx)
        subprocess.run(["ptxas", "-arch=sm_90", "kernel.ptx", "-o", "kernel.cubin"], cwd=tmp_path, check=True)
