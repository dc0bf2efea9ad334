"""Serialization of fits with `save` and `load`."""

import errno
import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import NORMAL, Y, compute_normal_loglik, make_ragged_table
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import jaxmle as mle
from jaxmle.data import Groups, Table, archive
from jaxmle.inference.fit_access import rebuild_problem
from jaxmle.results.group_keys import GroupKeys

#: Written by the first release. Never regenerate it: it tests compatibility with users' existing files.
VERSION_1_PATH = Path(__file__).with_name("version1.mle")

SAVED_ATTRIBUTES = ["params", "se", "loglik", "status", "table", "optima", "unidentified", "failures"]
SAVED_ATTRIBUTES += ["inverse_information", "limits", "by", "batch_shape", "backend"]

DAYS = pd.date_range("2020-03-28", periods=4)
KEY_COLUMNS = {
    "small integers": np.arange(4, dtype=np.int8),
    "large unsigned integers": np.arange(4, dtype=np.uint64) + np.uint64(2**63),
    "floats": np.array([0.1, 0.2, np.inf, 3], np.float32),
    "booleans": [True, False, True, False],
    "mixed": ["b", 2, "é", 1.5],
    "days": DAYS,
    "timezone-aware days": DAYS.tz_localize("Europe/London"),
    "durations": DAYS - DAYS[0],
    "periods": DAYS.to_period("D"),
    "bins": pd.cut([1, 2, 3, 4], 2),
    "tuples": [(1, "a"), (1, "b"), (2, "a"), (2, "b")],
}
LABEL_STRATEGIES = [
    st.text(min_size=1).map(ascii),
    st.dates(),
    st.times().map(lambda time: time.replace(fold=0)),
    st.uuids(),
    st.binary(),
    st.integers(),
    st.datetimes(),
]
LABEL_STRATEGIES += [st.decimals(-9, 9, places=2)]


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(actual, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected, check_exact=True, check_index_type=True, check_column_type=True)
    elif isinstance(actual, pd.Series):
        pd.testing.assert_series_equal(actual, expected, check_exact=True, check_index_type=True)
    elif isinstance(actual, dict):
        assert_identical(tuple(actual.items()), tuple(expected.items()))
    elif isinstance(actual, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("saved") / "fit.mle"


@pytest.fixture(scope="module")
def fit():
    table = make_ragged_table()
    with pytest.warns(UserWarning, match="did not converge"):
        return mle.fit(NORMAL, table.assign(y=table.y.mask(table.subject == "cy")), by="subject")


def assert_round_trip(keys, path):
    groups = Groups(Table({**keys, "y": np.zeros(len(keys["key"]))}), list(keys))
    index = groups.index
    archive.write_archive(path, "fit", GroupKeys.from_groups(groups))
    pd.testing.assert_index_equal(GroupKeys(*archive.read_archive(path, "fit")).make_index(), index, exact=True)
    frame = pd.DataFrame({"x": np.float32(0.1), "status": "converged"}, index)
    archive.write_archive(path, "fit", frame)
    loaded = archive.read_archive(path, "fit")
    assert_identical(loaded, frame)
    assert repr(loaded.index.tolist()) == repr(index.tolist())


@pytest.mark.parametrize("key_type", KEY_COLUMNS)
def test_round_trip_preserves_key_types(key_type, path):
    assert_round_trip({"key": KEY_COLUMNS[key_type]}, path)
    assert_round_trip({"key": KEY_COLUMNS[key_type], 7: list("wxyz")}, path)


@given(st.one_of([st.lists(labels, min_size=1, max_size=4) for labels in LABEL_STRATEGIES]))
def test_round_trip_preserves_arbitrary_labels(path, labels):
    assert_round_trip({"key": pd.Series(labels, dtype=object)}, path)


@pytest.mark.parametrize("is_grouped", [True, False])
def test_round_trip_preserves_every_field(fit, is_grouped, path):
    fit = fit if is_grouped else mle.fit(NORMAL, {"y": Y})
    mle.save(fit, path)
    mle.save(mle.load(path), path)
    loaded = mle.load(path)
    for name in SAVED_ATTRIBUTES:
        assert_identical(getattr(loaded, name), getattr(fit, name))
    np.testing.assert_equal(loaded.arrays, fit.arrays)
    assert str(loaded) == str(pickle.loads(pickle.dumps(loaded))) == str(fit)
    assert_identical(mle.confint(loaded, method="wald"), mle.confint(fit, method="wald"))


def test_refitting_loaded_fit_requires_model_and_data(fit, path):
    mle.save(fit, path)
    with pytest.raises(mle.DataError, match=r"without its data.*load\(path, model"):
        mle.confint(mle.load(path, NORMAL))
    with pytest.raises(mle.ModelError, match="without its model"):
        mle.simulate(mle.load(path, data=fit.data))
    assert rebuild_problem(mle.load(path, NORMAL, fit.data)).n_obs.tolist() == fit.table.n_obs.tolist()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (NORMAL.fix(sd=1), "'sd' differs from"),
        (NORMAL.vary("mu", by="cue"), "vary by"),
        (mle.Model(compute_normal_loglik, {"m": (0, 1)}), "has the parameters"),
    ],
)
def test_load_rejects_mismatched_model(fit, path, model, message):
    mle.save(fit, path)
    with pytest.raises(mle.ModelError, match=message):
        mle.load(path, model)


def test_version_1_file_loads():
    loaded = mle.load(VERSION_1_PATH)
    assert loaded.table.index.tolist() == [("ann", 1), ("ann", 2), ("bo", 1)]
    assert loaded.backend == "xla"
    assert loaded.status.tolist() == ["converged", "converged", "failed"]
    assert loaded.params["mu[a]"][:2] == approx([1.5, 11.5])
    assert loaded.params["w"][0] == approx([0.25, 0.75])
    assert str(loaded).startswith("Fit of example with mu by cue: 3 subject-day combinations; 2 converged")
    model = mle.Model(compute_normal_loglik, {"mu": (-99, 99), "w": mle.Simplex(2), "sd": (1, 1)}).vary("mu", by="cue")
    assert list(mle.load(VERSION_1_PATH, model).model.params) == ["mu[a]", "mu[b]", "w", "sd"]


def test_version_2_file_loads():
    loaded = mle.load(VERSION_1_PATH.with_name("version2.mle"))
    assert (loaded.backend, loaded.status.tolist()) == ("native", ["converged", "converged"])
    assert loaded.params["m"] == approx([1.5, 6])


def test_version_3_file_loads():
    loaded = mle.load(VERSION_1_PATH.with_name("version3.mle"))
    assert loaded.status.tolist() == [["converged", "failed", "converged"], ["converged"] * 3]
    assert loaded.optima["x"][0, 0].tolist() == approx([1.0356, -0.9602], abs=1e-3)
    assert loaded.limits[0].tolist() == [[[-2]] * 3] * 2
    assert "'tilt'" in loaded.failures[0, 1]
    assert loaded.arrays.pilot == (2, 3, 1, 0, 4, False)


def replace_archive_member(member_name, content):
    """Return the bytes of the version 1 archive, with `content` in the member `member_name`."""
    with zipfile.ZipFile(VERSION_1_PATH) as source, zipfile.ZipFile(buffer := io.BytesIO(), "w") as target:
        for member in source.namelist():
            target.writestr(member, content if member == member_name else source.read(member))
    return buffer.getvalue()


def serialize_object_array():
    np.save(buffer := io.BytesIO(), np.array([{}], object))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "truncated"),
        (pickle.dumps({}), "not a jaxmle fit"),
        (replace_archive_member("0.npy", serialize_object_array()), "damaged"),
        (replace_archive_member("jaxmle.json", json.dumps({"kind": "fit", "version": 4})), "version 4.*Upgrade"),
        (replace_archive_member("jaxmle.json", json.dumps({"kind": "checkpoint", "version": 1})), "holds a checkpoint"),
    ],
    ids=["empty", "pickle", "pickled member", "newer version", "checkpoint"],
)
def test_invalid_file_raises_with_file_name(path, content, message):
    path.write_bytes(content)
    with pytest.raises(mle.DataError, match=f"fit.mle.*{message}"):
        mle.load(path)


@given(st.integers(0, VERSION_1_PATH.stat().st_size - 1), st.booleans())
def test_truncated_or_corrupted_file_raises_or_loads_unchanged(path, byte_index, is_truncated):
    content = VERSION_1_PATH.read_bytes()
    path.write_bytes(
        content[:byte_index] + (b"" if is_truncated else bytes([content[byte_index] ^ 1]) + content[byte_index + 1 :])
    )
    try:
        loaded = mle.load(path)
    except mle.DataError as error:
        assert "fit.mle" in str(error)
    else:
        assert_identical(loaded.table, mle.load(VERSION_1_PATH).table)


def test_failed_save_preserves_existing_file(fit, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (path := tmp_path / "fit.mle").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"fit\.mle.*No space left"):
        mle.save(fit, path)
    assert (os.listdir(tmp_path), path.read_text()) == (["fit.mle"], "old")
