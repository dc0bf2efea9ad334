"""Starts, bounds and `n_obs` that are functions of a group's columns."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import apply_per_subject, make_ragged_table

import jaxmle as mle
from jaxmle.compiler.tracing.jaxprs import trace_program
from jaxmle.data import ArrayBatch
from jaxmle.problem import bind_groups, build_problem, make_problem
from jaxmle.problem.numpy_programs import evaluate_with_numpy
from jaxmle.sklearn import MLEstimator

#: Each row has a maximum of the likelihood near it, so a run ends near the row that it starts at.
MODES = np.array([[-8.0, 0.0, 8.0], [7.0, -7.0, 0.0]])
SAMPLES = np.random.default_rng(0).normal(size=(40, 12))
START_INDEX = 0


def compute_cauchy_loglik(p, d):
    return -jnp.log1p(((d["y"] - p["location"]) / 0.5) ** 2)


def get_start_row(d):
    return d["y"][START_INDEX]


def make_model(start=None, lower=-10, **options):
    return mle.Model(compute_cauchy_loglik, {"location": mle.Param(lower, 10, start=start)}, **options)


def make_batch_problem(model, **arrays):
    return make_problem(model, ArrayBatch(arrays, 1), "axis0")


def get_first_starts(problem):
    return problem.start_sampler.sample_random_starts(np.arange(len(problem.groups)), np.zeros(1, int))[:, 0]


CAUCHY = make_model(get_start_row)


@pytest.mark.parametrize(
    "function",
    [
        lambda y, x: jnp.average(x, weights=y**2) + jnp.ptp(y),
        lambda y, x: jnp.median(y) + jnp.nanmedian(y),
        lambda y, x: jnp.nanquantile(y, jnp.array([0.1, 0.9])),
        lambda y, x: jnp.stack([jnp.std(y), jnp.nanvar(y, ddof=1), x.max(), y @ x]),
        lambda y, x: x[jnp.argmax(y)] + y[jnp.argmin(y) + 3] + y[jnp.argmax(x)],
        lambda y, x: jnp.where(y > 0, jnp.log(y), -jnp.arange(12)).reshape(3, 4).mean(0),
        lambda y, x: jnp.concatenate([jnp.diff(y)[::2], x[-2:]]).clip(-1, 1),
        lambda y, x: jax.lax.div((y > 0).sum() - 9, 2) + jnp.all(jnp.isfinite(y) | (x < 3)),
    ],
)
def test_numpy_evaluation_equals_jax(function):
    y, x = SAMPLES[:5].copy(), np.arange(12.0)
    y[3, 4] = np.nan
    with jax.enable_x64(True):
        program, expected = trace_program(function, y[0], x), jax.jit(jax.vmap(function, (0, None)))(y, x)
    (actual,) = evaluate_with_numpy(program, [y.T, x[:, None]])
    np.testing.assert_allclose(np.moveaxis(actual, -1, 0), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("start", "reference"),
    [(lambda d: jnp.mean(d["y"]), np.mean), (lambda d: jnp.cumsum(d["y"])[-1] / 99, lambda y: y.sum() / 99)],
)
def test_start_of_a_ragged_group_ignores_padding(start, reference):
    table = make_ragged_table().query("subject in ['ann', 'bo', 'flo']")
    starts = get_first_starts(make_problem(make_model(start), table, "subject"))
    np.testing.assert_allclose(starts[:, 0], apply_per_subject(table, reference))


def test_start_is_the_same_in_a_chunk_of_any_size_and_under_jit():
    model, groups = bind_groups(make_model(lambda d: d["y"].std()), ArrayBatch({"y": SAMPLES}, 1), "axis0")
    functions = build_problem(model, groups).start_functions
    chunk_functions = [
        build_problem(model, groups.take(slice(index, index + 1))).start_functions for index in range(40)
    ]
    np.testing.assert_array_equal([each.compute_values()[0] for each in chunk_functions], functions.compute_values())
    program = functions.trace_program(12)
    assert program is chunk_functions[0].trace_program(12)
    with jax.enable_x64(True):
        actual = jax.jit(jax.vmap(program.compute_vector))(program.gather_data(groups, np.arange(40)))
    np.testing.assert_allclose(actual, SAMPLES.std(1, keepdims=True))


def test_nan_start_is_random_and_a_start_outside_the_bounds_is_moved_inside():
    guess = np.array([np.nan, 50, -50, 3])
    starts = get_first_starts(make_batch_problem(make_model(lambda d: d["guess"][0]), y=SAMPLES[:4], guess=guess))[:, 0]
    assert starts[0] == get_first_starts(make_batch_problem(make_model(), y=SAMPLES[:4]))[0, 0]
    assert starts[1:] == pytest.approx([10, -10, 3]) and (np.abs(starts) < 10).all()


def test_array_start_follows_fix_and_vary():
    params = {
        "b": mle.Param(-9, 9, shape=2, start=lambda d: d["y"][d["row"][:2]]),
        "c": mle.Param(-9, 9, start=lambda d: d["y"].max()),
        "e": mle.Param(-9, 9, start=0.25),
    }
    model = mle.Model(lambda p, d: -((d["y"] - p["b"].sum() - p["c"] - p["e"]) ** 2), params)
    arrays = {"y": MODES, "row": [[2, 0, 1]], "cue": [["u", "v", "u"]]}
    for variant, expected in (
        (model, [8, -8, 8, 0.25]),
        (model.fix(**{"b[1]": 1}), [8, 1, 8, 0.25]),
        (model.fix(b=0), [8, 0.25]),
        (model.vary("c", by="cue"), [8, -8, 8, 8, 0.25]),
    ):
        assert get_first_starts(make_batch_problem(variant, **arrays))[0].tolist() == expected


def test_trial_model_takes_a_start_function():
    def run_trial(p, state, t):
        t.choice("choice", jnp.stack([p["bias"], 0.0]))

    params = {"bias": mle.Param(-5, 5, start=lambda d: d["choice"].mean())}
    model = mle.TrialModel(run_trial, params, task=mle.Task(responses={"choice": [0, 1]}))
    assert get_first_starts(make_batch_problem(model, choice=[[0, 1, 1, 1], [0, 0, 0, 1]])).tolist() == [[0.75], [0.25]]


@pytest.mark.parametrize(
    ("start", "error_type", "message"),
    [
        (lambda d: d["y"], mle.ModelError, r"'location' must return numbers.*shape \(\)"),
        (lambda d: None, mle.ModelError, "'location' must return numbers"),
        (lambda d: np.median(d["y"]), mle.ModelError, "'location'.*cannot trace the start function.*jax.numpy"),
        (lambda d: d["z"][0], mle.DataError, "no column 'z'"),
    ],
)
def test_invalid_start_function_is_rejected(start, error_type, message):
    with pytest.raises(error_type, match=message):
        mle.fit(make_model(start), {"y": MODES}, batch_ndim=1)


def test_changed_global_changes_the_start_and_the_checkpoint(tmp_path, monkeypatch):
    fit = mle.fit(pickle.loads(pickle.dumps(CAUCHY)), {"y": MODES}, batch_ndim=1, starts=1, checkpoint=tmp_path / "run")
    np.testing.assert_allclose(fit.params["location"], MODES[:, 0], atol=0.1)
    mle.save(fit, tmp_path / "fit.mle")
    assert mle.load(tmp_path / "fit.mle", CAUCHY).loglik.tolist() == fit.loglik.tolist()
    monkeypatch.setitem(globals(), "START_INDEX", 2)
    np.testing.assert_array_equal(get_first_starts(make_batch_problem(fit.model, y=MODES)), MODES[:, 2:])
    np.testing.assert_array_equal(
        get_first_starts(make_batch_problem(fit.model.restore_snapshot(), y=MODES)), MODES[:, :1]
    )
    with pytest.raises(ValueError, match="model"):
        mle.fit(fit.model, {"y": MODES}, batch_ndim=1, starts=1, checkpoint=tmp_path / "run")


def test_solve_and_the_estimator_use_the_start_function():
    solutions = jax.jit(jax.vmap(lambda y: mle.solve(CAUCHY, {"y": y}, starts=1)))(MODES)
    np.testing.assert_allclose(solutions.params["location"], MODES[:, 0], atol=0.1)
    estimator = MLEstimator(CAUCHY, starts=1).fit({"y": MODES[0]})
    assert estimator.fit_.params["location"] == pytest.approx(MODES[0, 0], abs=0.1)


def sort_in_place(y):
    y.sort()
    return y[0]


@pytest.mark.parametrize(
    ("find_minimum", "is_vectorized"),
    [(np.min, True), (jnp.nanmin, True), (lambda y: float(y.min()), False), (sort_in_place, False)],
)
def test_bound_is_vectorized_only_if_its_trace_gives_the_same_values(find_minimum, is_vectorized):
    calls = []

    def compute_bound(d):
        calls.append(None)
        return find_minimum(d["y"])

    problem = make_batch_problem(make_model(lower=compute_bound), y=SAMPLES)
    np.testing.assert_array_equal(problem.lower[:, 0], SAMPLES.min(1))
    assert (len(calls) < len(SAMPLES)) == is_vectorized


def test_vectorized_n_obs_reads_a_mask():
    problem = make_batch_problem(make_model(n_obs=lambda d: (~d["miss"]).sum()), y=SAMPLES, miss=SAMPLES > 1)
    np.testing.assert_array_equal(problem.n_obs, (SAMPLES <= 1).sum(1))
