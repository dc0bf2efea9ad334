"""Back end selection, agreement between back ends, and GPU code generation."""

import logging
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import NORMAL, REAL, Y, compute_normal_loglik, make_ragged_table
from jax.scipy import stats
from pytest import approx

import jaxmle as mle
from jaxmle.backends import WorkerPool
from jaxmle.backends.native import cpu, cuda, launch
from jaxmle.estimation.settings import SearchSettings
from jaxmle.optimizers.protocol import StoppingCriteria
from jaxmle.optimizers.solvers import BFGSSolver, NewtonSolver
from jaxmle.problem import make_problem
from jaxmle.runtime import Engine, make_batches

HYBRID = mle.models.abcd_models()["hybrid"]
HAS_GPU = jax.default_backend() == "gpu"


def simulate_bandit(subject_count):
    rng = np.random.default_rng(0)
    params = {name: rng.uniform(0.05, 0.95, subject_count) for name in HYBRID.params}
    return mle.simulate(HYBRID, mle.models.abcd_design(subject_count), params=params, by="subject")


def assert_same_fit(actual, expected):
    columns = actual.table.select_dtypes(float).columns
    pd.testing.assert_frame_equal(actual.table[columns], expected.table[columns], rtol=1e-6, atol=1e-8)


def test_back_ends_agree_on_ragged_groups_with_a_prior():
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(8), np.arange(40, 48))
    data = {"subject": subject, "y": rng.logistic(0.3, 1.4, len(subject))}
    model = mle.Model(compute_normal_loglik, NORMAL.params, log_prior=lambda p: stats.gamma.logpdf(p["sd"], 2, scale=5))
    native, xla = (mle.fit(model, data, by="subject", backend=backend) for backend in ("native", "xla"))
    assert (native.backend, xla.backend) == ("native", "xla")
    assert_same_fit(native, xla)


def test_transferred_starts_find_a_maximum_that_random_starts_miss():
    """All groups share a maximum whose basin is wide only in group 0. Without it, the others seldom converge there."""

    def compute_loglik(p, d):
        squared_distance = jnp.sum((p["x"] - jnp.array([0.37, 0.61, 0.48])) ** 2)
        return 2 * jnp.exp(-squared_distance / d["width"] ** 2) + d["decoy"] * jnp.exp(-jnp.sum((p["x"] - 0.9) ** 2))

    model = mle.Model(compute_loglik, {"x": mle.Param(0, 1, shape=3)})
    table = pd.DataFrame({"group": range(13), "width": [0.5] + [0.003] * 12, "decoy": [0] + [0.5] * 12})
    assert (mle.fit(model, table[1:], by="group").loglik < 1).all()
    assert (mle.fit(model, table, by="group").loglik > 1.99).all()


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_solve_agrees_with_fit(backend):
    model, y = mle.Model(compute_normal_loglik, {"mu": (-9, 2.5), "sd": (0, np.inf)}), np.array([Y, Y / 2, 3 - Y])
    fit = mle.fit(model, {"group": np.repeat(range(3), len(Y)), "y": y.ravel()}, by="group")
    with jax.enable_x64(True):
        solution = jax.device_get(jax.jit(jax.vmap(lambda y: mle.solve(model, {"y": y}, backend=backend)))(y))
    assert solution.converged.all()
    assert fit.table.at_bound.tolist() == ["mu", "", ""]
    assert solution.loglik == approx(fit.loglik, abs=1e-9)
    for name, estimates in fit.params.items():
        assert solution.params[name] == approx(estimates, rel=1e-7)


INCOMPLETE_GAMMA_MODEL = mle.Model(
    lambda p, d: jnp.log(jax.scipy.special.gammainc(2.0, p["rate"] * d["y"])) - p["rate"], {"rate": (0.1, 9)}
)


def test_fallback_is_logged_with_its_reason(caplog):
    with caplog.at_level(logging.INFO, "jaxmle"):
        fit = mle.fit(INCOMPLETE_GAMMA_MODEL, {"y": Y}, starts=2)
    assert (fit.backend, fit.status) == ("xla", "converged")
    assert caplog.messages == ["Using the xla back end, because of the primitive `igamma`."]


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (INCOMPLETE_GAMMA_MODEL, {}, "`igamma`"),
        (NORMAL, {"optimizer": optax.adam(0.1)}, "`optimizer`"),
        (mle.Model(lambda p, d: -(p["b"] ** 2).sum() * d["y"], {"b": mle.Param(shape=33)}), {}, "33 searched.*32"),
    ],
)
def test_required_native_back_end_raises_with_the_unsupported_feature(model, options, reason):
    with pytest.raises(mle.ModelError, match=reason):
        mle.fit(model, {"y": Y}, backend="native", **options)


def test_unknown_back_end_is_rejected():
    with pytest.raises(mle.ModelError, match="'cuda'"):
        mle.fit(NORMAL, {"y": Y}, backend="cuda")


def test_new_row_counts_and_equal_models_do_not_recompile():
    mle.fit(NORMAL, {"y": np.resize(Y, 100)})
    module_count = cpu.compile_module.cache_info().misses
    for row_count in (12, 345):
        y = np.resize(Y, row_count)
        assert mle.fit(mle.Model(compute_normal_loglik, NORMAL.params), {"y": y}).params["sd"] == approx(y.std())
    assert cpu.compile_module.cache_info().misses == module_count


def test_masked_rows_contribute_to_a_reduction_over_all_rows():
    """Cross-validation masks the last terms, but the mean that the others use is over every row."""
    model = mle.Model(lambda p, d: -((d["y"] - jnp.mean(p["m"] * d["x"])) ** 2), {"m": REAL})
    x, y = np.arange(12.0), np.resize(Y, 12)
    problem = make_problem(model, {"x": x, "y": y}, None).restrict_to_rows(x < 5)
    with Engine(make_batches(problem, np.zeros(1, int)), 1) as engine:
        assert engine.evaluate_points(np.zeros(1, int), np.ones((1, 1))).value == approx(
            ((y[:5] - x.mean()) ** 2).sum()
        )


def test_masked_rows_contribute_to_a_reduction_in_a_custom_jvp():
    scale = jax.custom_jvp(lambda m, x: m * 66)
    scale.defjvp(
        lambda primals, tangents: (scale(*primals), tangents[0] * (primals[0] * primals[1]).sum() / primals[0])
    )
    x = np.arange(12.0)
    problem = make_problem(
        mle.Model(lambda p, d: -scale(p["m"], d["x"]) * d["x"], {"m": REAL}), {"x": x}, None
    ).restrict_to_rows(x < 5)
    with Engine(make_batches(problem, np.zeros(1, int)), 1) as engine:
        assert engine.evaluate_points(np.zeros(1, int), np.ones((1, 1))).gradient.item() == approx(66 * x[:5].sum())


@pytest.fixture(scope="module", params=[BFGSSolver((False,) * 3), NewtonSolver()], ids=["bfgs", "newton"])
def bandit_kernel(request):
    """Return a solver's kernel, objective and arguments for ragged bandit data, and the expected CPU results."""
    table = simulate_bandit(6)
    problem = make_problem(HYBRID, table[table.groupby("subject").cumcount() < 200 - 5 * table.subject], "subject")
    (batch,), groups, solver = make_batches(problem, problem.valid_groups), problem.valid_groups, request.param
    starts = problem.start_sampler.sample_random_starts(groups, np.arange(4)).reshape(-1, 3)
    jobs = batch.make_jobs(starts, groups.repeat(4), StoppingCriteria(200, 1e-9))
    compiled = launch.compile_for_jobs(batch.objective, solver.order, jobs)
    with WorkerPool(jax.devices("cpu")) as pool:
        expected = launch.run_jobs(solver, batch.objective, jobs, pool, False)
    launcher = launch.Launcher(solver, batch.objective, compiled, jobs)
    return launcher.kernel, compiled.function, launcher.pack_arguments(jobs), expected


def test_gpu_ir_finds_the_same_maxima_when_run_on_cpu(bandit_kernel):
    kernel, objective, arguments, expected = bandit_kernel
    code = cpu.MachineCode(kernel.write_thread_module(objective, ""), "run")
    words = np.zeros((len(arguments.starts), kernel.counts.result), np.int64)
    cpu.call_kernel(code, 0, arguments, words, np.zeros(1, np.int64), np.zeros(1, np.int64))
    assert kernel.unpack_results(words).value == approx(expected.value, abs=1e-6)


@pytest.mark.skipif(not shutil.which("ptxas"), reason="requires ptxas from the CUDA toolkit")
def test_ptx_assembles(bandit_kernel, tmp_path):
    (tmp_path / "kernel.ptx").write_text(cuda.compile_to_ptx(*bandit_kernel[:2]))
    subprocess.run(["ptxas", "-arch=sm_90", "kernel.ptx", "-o", "kernel.cubin"], cwd=tmp_path, check=True)
    assert (tmp_path / "kernel.cubin").stat().st_size > 0


def raise_launch_error(*_):
    raise cuda.LaunchError("cuLaunchKernel failed")


def test_gpu_launch_that_matches_cpu_is_used(fake_gpu):
    fit = mle.fit(mle.Model(compute_normal_loglik, NORMAL.params), {"y": Y})
    assert (fit.backend, fit.params["sd"]) == ("native", approx(Y.std()))


@pytest.mark.parametrize(
    ("launcher", "reason"),
    [(raise_launch_error, "cuLaunchKernel"), (lambda *args: None, "the CPU")],
    ids=["error", "mismatch"],
)
def test_failed_gpu_launch_warns_and_falls_back_to_xla(fake_gpu, monkeypatch, launcher, reason):
    monkeypatch.setattr(cuda, "launch_kernel", launcher)
    with pytest.warns(UserWarning, match=reason):
        fit = mle.fit(mle.Model(compute_normal_loglik, NORMAL.params), {"y": Y}, starts=4)
    assert (fit.backend, fit.params["sd"]) == ("xla", approx(Y.std()))


@pytest.mark.skipif(not HAS_GPU, reason="requires a GPU")
@pytest.mark.parametrize("backend", ["native", "xla"])
def test_gpu_fit_and_intervals_match_cpu(backend):
    table = simulate_bandit(20)
    expected = mle.fit(HYBRID, table, by="subject")
    with jax.default_device(jax.devices()[0]):
        actual = mle.fit(HYBRID, table, by="subject", backend=backend)
        intervals = mle.confint(actual)
    assert actual.backend == backend
    assert actual.loglik == approx(expected.loglik, abs=1e-7)
    assert intervals.upper.to_numpy() == approx(mle.confint(expected).upper.to_numpy(), abs=1e-2)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("jax_numpy_rank_promotion", "raise"),
        ("jax_numpy_dtype_promotion", "strict"),
        ("jax_disable_jit", True),
        ("jax_debug_nans", True),
    ],
)
@pytest.mark.parametrize("backend", ["native", pytest.param("xla", marks=pytest.mark.slow)])
def test_fit_converges_under_global_jax_option(option, value, backend):
    previous_value = jax.config.values[option]
    jax.config.update(option, value)
    try:
        model = mle.Model(
            compute_normal_loglik, NORMAL.params, log_prior=lambda p: stats.expon.logpdf(p["sd"]) - p["mu"] ** 2 / 99
        )
        fit = mle.fit(model, make_ragged_table(), by="subject", backend=backend)
        intervals = mle.confint(fit, method="profile" if backend == "native" else "sandwich")
    finally:
        jax.config.update(option, previous_value)
    assert (fit.status == "converged").all()
    assert (intervals.lower < intervals.upper).all()


OPTIMIZERS = {
    "lookahead": optax.lookahead(optax.adam(0.05), 5, 0.5),
    "sophia": optax.contrib.sophia(0.05),
    "transparent sam": optax.contrib.sam(optax.adam(0.05), optax.sgd(0.01)),
    "opaque sam": optax.contrib.sam(optax.adam(0.05), optax.sgd(0.01), opaque_mode=True),
    "accumulated": optax.MultiSteps(optax.adam(0.3), 16),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optax_optimizer_reaches_the_maximum_before_refinement(name):
    model = mle.Model(lambda p, d: -((d["y"] - p["m"]) ** 2), {"m": (-9, 9)})
    problem = make_problem(model, {"y": Y}, None)
    optimizer, criteria, *_ = SearchSettings.parse(problem.layout, OPTIMIZERS[name])
    with Engine(make_batches(problem, np.zeros(1, int)), 1, optimizer) as engine:
        assert engine.run_search(np.zeros(1, int), np.array([[-5.0]]), criteria).x.item() == approx(Y.mean(), abs=0.2)


@pytest.mark.slow
def test_diffrax_fits_with_default_arguments():
    diffrax = pytest.importorskip("diffrax")

    def compute_loglik(p, d):
        term, saveat = diffrax.ODETerm(lambda t, y, _: -p["k"] * y), diffrax.SaveAt(ts=d["t"])
        return -((d["y"] - diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, 4.0, 0.1, 5.0, saveat=saveat).ys) ** 2)

    t = np.linspace(0.5, 4, 8)
    fit = mle.fit(mle.Model(compute_loglik, {"k": (0.01, 3)}), {"t": t, "y": 5 * np.exp(-0.7 * t)}, starts=2)
    assert (fit.backend, fit.params["k"]) == ("xla", approx(0.7))


def test_custom_jvp_that_applies_its_function_to_the_tangent_falls_back_to_xla():
    double = jax.custom_jvp(lambda x: 2 * x)
    double.defjvp(lambda primals, tangents: (double(*primals), double(*tangents)))
    fit = mle.fit(
        mle.Model(lambda p, d: -((d["y"] - double(p["m"])) ** 2), {"m": (-9, 9)}), {"y": [1.0, 5.0]}, starts=2
    )
    assert fit.backend == "xla"
    assert fit.params["m"] == pytest.approx(1.5)
