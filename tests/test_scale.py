"""Warm starts, checkpoints, multiple devices and executors.

The `killed_run` fixture runs this file as a script, in a subprocess that kills itself during a fit.
"""

import errno
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import Executor, ThreadPoolExecutor

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import NORMAL, make_ragged_table
from pytest import approx

import jaxmle as mle
from jaxmle.backends import WorkerPool
from jaxmle.backends.native import cpu
from jaxmle.runtime import dispatch
from jaxmle.runtime.checkpoint import Checkpoint
from jaxmle.status import Status


def make_root_model(tilt=(0.01,), bound=9):
    """Return a model with local maxima near `m = +/-sqrt(y)`. A positive `tilt` makes the positive one global."""
    tilt = np.array(tilt)
    return mle.Model(lambda p, d: tilt * p["m"] - jnp.square(p["m"] ** 2 - d["y"]), {"m": (-bound, bound)})


ROOT_MODEL = make_root_model()
TABLE = pd.DataFrame({"curve": np.arange(120), "y": np.random.default_rng(0).uniform(1, 9, 120)})
SMALL_TABLE = TABLE[:6].assign(y=[1.0, 4, 9, 16, 25, 36])


def fit_curves(model=ROOT_MODEL, table=TABLE, **options):
    return mle.fit(model, table, by="curve", progress=False, **options)


def assert_fits_equal(actual, expected):
    pd.testing.assert_frame_equal(actual.table, expected.table, check_exact=True)
    pd.testing.assert_frame_equal(actual.optima, expected.optima, check_exact=True)


@pytest.fixture(scope="module")
def expected():
    return fit_curves()


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(dispatch, "TARGET_SHARD_SECONDS", 0)


def test_warm_starts_join_by_key_and_other_groups_get_auto_starts():
    warm_starts = pd.DataFrame({"curve": [4, 1, 99, 2, 3], "m": [-4.9, -2.1, 1, np.nan, -1e6]})
    table = fit_curves(table=SMALL_TABLE, starts=warm_starts).table
    assert table.m.to_numpy() == approx([1, -2, 3, 4, -5, 6], abs=0.01)
    assert (table.n_starts == 1).tolist() == [False, True, False, False, True, False]
    assert fit_curves(table=SMALL_TABLE, starts=[warm_starts, "auto"]).params["m"] == approx(
        [1, 2, 3, 4, 5, 6], abs=0.01
    )


def test_warm_start_reuses_optima_and_adds_auto_starts_if_unconverged(expected):
    expected = pickle.loads(cloudpickle.dumps(expected))
    expected.arrays.status[expected.index.get_loc(7)] = Status.MAX_STEPS
    refit = fit_curves(starts=expected)
    assert refit.loglik == approx(expected.loglik, abs=1e-12)
    assert set(refit.table.n_starts.drop(7)) == {2}
    assert refit.table.n_starts[7] > 32


def test_warm_start_with_missing_parameter_adds_auto_starts():
    initial_fit = mle.fit(NORMAL, make_ragged_table(), by="subject")
    refit = mle.fit(NORMAL, make_ragged_table(), by="subject", starts=initial_fit.table[["mu"]])
    assert refit.loglik == approx(initial_fit.loglik)
    assert (refit.table.n_starts > 32).all()


@pytest.mark.parametrize(
    ("frame", "error", "message"),
    [
        (pd.DataFrame({"m": [1.0]}), mle.DataError, "no key"),
        (pd.DataFrame({"m": [1.0]}, pd.Index([0], name="plate")), mle.DataError, "plate"),
        (pd.DataFrame({"curve": [0], "mu": [1.0]}), mle.ModelError, "none of the parameters m"),
        (pd.DataFrame({"curve": [0], "m": ["high"]}), mle.DataError, "must be numbers"),
    ],
)
def test_invalid_warm_starts_raise(frame, error, message):
    with pytest.raises(error, match=message):
        fit_curves(starts=frame)


def fit_until_killed_in_second_round(checkpoint_directory):
    """Run a checkpointed fit, and send SIGKILL to this process once a shard of the second round is saved.

    Before the signal, print whether jobs ran on every local device, and the number of devices used.
    """
    run, keep, devices, dispatch.TARGET_SHARD_SECONDS = WorkerPool._run_on_device, Checkpoint.save_result, set(), 0

    def record_device(self, task):
        return run(self, lambda device: devices.add(device) or task(device))

    def save_then_kill(self, piece, result):
        keep(self, piece, result)
        if piece.startswith("2-"):
            print(devices == set(jax.local_devices()), len(devices), flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    WorkerPool._run_on_device, Checkpoint.save_result, cpu.MAX_INLINE_COST = record_device, save_then_kill, 0
    fit_curves(checkpoint=checkpoint_directory)


@pytest.fixture(scope="module")
def killed_run(tmp_path_factory):
    checkpoint_directory = tmp_path_factory.mktemp("killed")
    env = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    child = subprocess.run(
        [sys.executable, __file__, checkpoint_directory], env=env, capture_output=True, text=True, timeout=240
    )
    assert child.returncode == -signal.SIGKILL, child.stderr
    return checkpoint_directory, child.stdout.split()


@pytest.mark.slow
def test_jobs_run_on_every_local_device(killed_run):
    assert killed_run[1] == ["True", "2"]


def test_killed_fit_resumes_from_intact_checkpoint_files_with_identical_results(killed_run, expected, small_shards):
    checkpoint_directory, _ = killed_run
    truncated_path, *intact_paths = sorted(checkpoint_directory.glob("*-*.mle"))
    truncated_path.write_bytes(truncated_path.read_bytes()[:50])
    original_inodes = [path.stat().st_ino for path in intact_paths]
    assert_fits_equal(fit_curves(checkpoint=checkpoint_directory), expected)
    assert [path.stat().st_ino for path in intact_paths] == original_inodes
    assert len(list(checkpoint_directory.glob("*-*.mle"))) > len(intact_paths) + 1 > 10


@pytest.fixture(scope="module")
def finished_checkpoint(tmp_path_factory):
    fit_curves(checkpoint=(checkpoint_directory := tmp_path_factory.mktemp("finished")))
    return checkpoint_directory


def test_checkpoint_is_reused_for_equivalent_model_and_data(finished_checkpoint, expected, monkeypatch):
    monkeypatch.setattr(dispatch.Shard, "run_task", None)  # nothing is left to do
    assert_fits_equal(
        fit_curves(make_root_model(), TABLE[::-1].assign(note="unread"), checkpoint=finished_checkpoint), expected
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"table": TABLE.assign(y=TABLE.y.mask(TABLE.curve == 77, 2.0))}, mle.DataError, "other data"),
        ({"table": TABLE.assign(curve=TABLE.curve + 1)}, mle.DataError, "other data"),
        ({"model": make_root_model(tilt=(0.02,))}, mle.ModelError, "another model"),
        ({"model": make_root_model(bound=8)}, mle.ModelError, "another model"),
        (
            {"model": mle.Model(ROOT_MODEL.loglik, ROOT_MODEL.params, log_prior=lambda p: -p["m"])},
            mle.ModelError,
            "another model",
        ),
        ({"seed": 1}, mle.ModelError, "other settings"),
        ({"starts": 32}, mle.ModelError, "other settings"),
        ({"min_change": 1e-3}, mle.ModelError, "other settings"),
        ({"optimizer": optax.sgd(0.1)}, mle.ModelError, "other settings"),
    ],
)
def test_checkpoint_with_different_fingerprint_raises(finished_checkpoint, changes, error, message):
    with pytest.raises(error, match=message):
        fit_curves(checkpoint=finished_checkpoint, **changes)


def test_checkpoint_directory_with_unrelated_files_raises(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(mle.DataError, match="not a checkpoint"):
        fit_curves(checkpoint=tmp_path)
    assert os.listdir(tmp_path) == ["thesis.tex"]


def test_full_disk_raises_and_fit_can_resume(tmp_path, expected, monkeypatch):
    def fail_after_two_files(_):
        if len(os.listdir(tmp_path)) > 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"checkpoint.*No space left"):
        patch.setattr(os, "fsync", fail_after_two_files)
        fit_curves(checkpoint=tmp_path)
    assert len(os.listdir(tmp_path)) == 2
    assert_fits_equal(fit_curves(checkpoint=tmp_path), expected)


class ObservedExecutor(Executor):
    """An executor that calls `on_submit` with each task before forwarding it to `executor`."""

    def __init__(self, executor, on_submit):
        self.executor, self.on_submit = executor, on_submit

    def submit(self, *task):
        self.on_submit(task)
        return self.executor.submit(*task)


def test_executor_gives_identical_results_and_tasks_hold_only_their_own_data(small_shards):
    table = pd.concat(
        [make_ragged_table().assign(subject=lambda t, k=k: t.subject + k, y=lambda t, k=k: t.y * int(k)) for k in "13"]
    )
    subjects = [rows.y.to_numpy() for _, rows in table.groupby("subject")]
    seen = []

    def record_task(task):
        sent = pickle.dumps(task)
        seen.append((len(task[2].start_sampler.lower), sum(y.tobytes() in sent for y in subjects)))

    with ThreadPoolExecutor(3) as threads:
        actual = mle.fit(NORMAL, table, by="subject", executor=ObservedExecutor(threads, record_task))
    assert_fits_equal(actual, mle.fit(NORMAL, table, by="subject"))
    assert all(group_count == sent_count for group_count, sent_count in seen)
    assert min(seen)[0] < len(subjects) / 2


def test_executor_of_wrong_type_raises():
    with pytest.raises(mle.ModelError, match="get_executor"):
        fit_curves(executor=object())


@pytest.mark.slow
def test_dask_fit_compiles_once_per_worker_and_tolerates_worker_failure(expected, small_shards):
    from distributed import Client, LocalCluster

    def count_objectives():
        return len(cpu._objective_code)

    def kill_worker_on_tenth_task(task):
        tasks.append(task)
        if len(tasks) == 10:
            os.kill(worker_pid, signal.SIGKILL)

    tasks = []
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, silence_logs=50)
    with cluster, Client(cluster) as client:
        # Prevent the nannies from restarting the killed worker.
        client.run(lambda dask_worker: dask_worker.close_gracefully(), nanny=True)
        worker_pid = min(client.run(os.getpid).values())
        assert_fits_equal(
            fit_curves(executor=ObservedExecutor(client.get_executor(), kill_worker_on_tenth_task)), expected
        )
        assert list(client.run(count_objectives).values()) == [3]  # the gradient, the Hessian, the rounding error
    assert len(tasks) > 20


if __name__ == "__main__":
    fit_until_killed_in_second_round(sys.argv[1])
