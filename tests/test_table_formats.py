"""Table libraries, column types, key normalization, long integers and archive integrity."""

import contextlib
import datetime
import decimal
import subprocess
import sys
import unicodedata
import zipfile

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pytest import approx
from scipy import sparse

import jaxmle as mle
from jaxmle.data import Groups, Table, archive, convert_to_pandas, get_index_level, is_dataframe
from jaxmle.data.labels import encode_labels, find_levels

Y = [1.0, 2.0, 5.0, 7.0]
MEAN_MODEL = mle.Model(lambda p, d: -((d["y"] - p["m"]) ** 2), {"m": (-99, 99)})
#: Float64 rounds `LONG_ID + 1` and `LONG_ID + 2` to `LONG_ID`.
LONG_ID = 10**17
COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "Zoé") for form in ("NFC", "NFD"))
DAYS = [datetime.datetime(2026, 3, day) for day in (1, 1, 2, 2)]

#: Functions that convert a Polars frame to each supported form of table.
CONVERTERS = {
    "polars": lambda frame: frame,
    "arrow": lambda frame: frame.to_arrow(),
    "arrow record batch": lambda frame: frame.to_arrow().to_batches()[0],
    "dict of polars series": lambda frame: frame.to_dict(),
    "dict of arrow arrays": lambda frame: {series.name: series.to_arrow() for series in frame},
    "pandas": convert_to_pandas,
}
for_each_format = pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)


def evaluate_at_zero(data, by=None):
    return mle.evaluate(MEAN_MODEL, {"m": 0.0}, data, by=by)


def make_groups(**keys):
    row_count = len(next(iter(keys.values())))
    return Groups(Table({**keys, "y": np.zeros(row_count)}), list(keys))


def read_numbers(values):
    return Table({"x": values, "y": np.zeros(len(values))}).get_numbers("x")


# Table libraries


@for_each_format
def test_fit_equals_fit_of_dict(convert):
    data = {"subject": list("baba"), "y": Y}
    actual = mle.fit(MEAN_MODEL, convert(pl.DataFrame(data)), by="subject")
    pd.testing.assert_frame_equal(actual.table, mle.fit(MEAN_MODEL, data, by="subject").table)


@for_each_format
def test_key_keeps_time_zone(convert):
    days = pl.Series(DAYS).dt.replace_time_zone("Asia/Tokyo")
    index = Groups(Table(convert(pl.DataFrame({"day": days, "y": Y}))), "day").index
    assert str(index.tz) == "Asia/Tokyo"
    assert index.tolist() == days.unique().sort().to_list()


@for_each_format
@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["z", "b", "a"])], ids=str)
def test_null_key_is_rejected(convert, dtype):
    frame = pl.DataFrame({"key": pl.Series(["b", "a", None, "a"], dtype=dtype), "y": Y})
    assert Groups(Table(convert(frame.drop_nulls())), "key").index.tolist() == ["a", "b"]
    with pytest.raises(mle.DataError, match="'key' has a missing value in row 2"):
        Groups(Table(convert(frame)), "key")


@for_each_format
def test_nullable_columns_keep_their_values(convert):
    columns = {
        "count": [1, None, 3, None],
        "flag": [True, False, None, None],
        "id": [LONG_ID + 1, 5, LONG_ID + 2, None],
    }
    table = Table(convert(pl.DataFrame(columns)))
    np.testing.assert_array_equal(table.get_numbers("count"), [1, np.nan, 3])
    np.testing.assert_array_equal(table.get_numbers("flag"), [1, 0, np.nan])
    assert table.is_boolean("flag")
    assert Groups(table, "id").index.tolist() == [5, LONG_ID + 1, LONG_ID + 2]


@for_each_format
@pytest.mark.parametrize("dtype", [pl.List(pl.Int64), pl.Array(pl.Int64, 2), pl.Array(pl.Float32, 2)], ids=str)
def test_list_column_is_read_as_matrix(convert, dtype):
    frame = pl.DataFrame({"x": pl.Series([None, [1, 2], [3, None], [5, 6]], dtype=dtype), "y": Y})
    expected = [[np.nan, np.nan], [1, 2], [3, np.nan], [5, 6]]
    np.testing.assert_array_equal(Table(convert(frame)).get_numbers("x"), expected)


@for_each_format
def test_likelihood_reads_array_column(convert):
    model = mle.Model(lambda p, d: -((d["y"] - (d["x"] * p["b"]).sum((1, 2))) ** 2), {"b": (-9, 9)})
    frame = pl.DataFrame({"x": pl.Series(np.ones((4, 2, 2))), "y": Y})
    assert mle.evaluate(model, {"b": 0.25}, convert(frame)) == -53


def test_ragged_list_column_is_rejected():
    table = Table(pl.DataFrame({"x": [[1], [2, 3]]}))
    with pytest.raises(mle.DataError, match=r"'x'.*same shape"):
        table.get_numbers("x")
    with pytest.raises(mle.DataError, match="'x' must hold one label"):
        Groups(table, "x")


UNUSED_COLUMNS = {
    "int128": pl.Series([1, None, 2**100, 4], dtype=pl.Int128),
    "list of int128": pl.Series([[1], [2], None, [3, 4]], dtype=pl.List(pl.Int128)),
    "array of int128": pl.Series([[1], [2], None, [3]], dtype=pl.Array(pl.Int128, 1)),
    "struct": pl.Series([{"a": 1, "b": "x"}, None] * 2),
    "binary": pl.Series([b"\xff", None] * 2),
    "object": pl.Series([object(), None, {1}, 2], dtype=pl.Object),
    "null": pl.Series([None] * 4),
    "long ids": pl.Series(LONG_ID + np.arange(4)),
    "arrow map": pa.array([[("a", 1)], None] * 2, pa.map_(pa.string(), pa.int8())),
    "arrow decimal": pa.array([decimal.Decimal(1), None] * 2, pa.decimal256(50)),
    "arrow interval": pa.array([(1, 2, 3), None] * 2, pa.month_day_nano_interval()),
    "arrow uuid": pa.array([bytes(16), None] * 2, pa.uuid()),
    "arrow string view": pa.array(["a", None] * 2, pa.string_view()),
    "arrow null integers": pa.array([None] * 4, pa.int64()),
    "arrow null dictionary": pa.array([None] * 4, pa.string()).dictionary_encode(),
}


@pytest.mark.parametrize("column", UNUSED_COLUMNS.values(), ids=UNUSED_COLUMNS)
def test_unused_column_of_any_type_is_ignored(column):
    make_frame = pl.DataFrame if isinstance(column, pl.Series) else pa.table
    assert evaluate_at_zero(make_frame({"unused": column, "y": Y})) == -79
    table = Table(make_frame({"unused": column, "y": [None, *Y[1:]]}))
    assert len(table.get_values("unused")) == table.row_count  # resampling copies every column


def test_unused_column_is_not_converted(monkeypatch):
    monkeypatch.delattr(pl.Series, "to_list")
    assert evaluate_at_zero(pl.DataFrame({"unused": UNUSED_COLUMNS["struct"], "y": Y})) == -79


def test_int128_column_can_be_read():
    frame = pl.DataFrame({"id": [2**100, 2**100 + 1] * 2, "y": [1, 2, 5, 7]}, dict.fromkeys(["id", "y"], pl.Int128))
    assert evaluate_at_zero(frame, by="id") == approx([-26, -53])


@pytest.mark.parametrize("read_frame", [Table, convert_to_pandas])
def test_lazy_frame_is_rejected(read_frame):
    with pytest.raises(mle.DataError, match=r"lazy frame.*collect\(\)"):
        read_frame(pl.LazyFrame({"y": Y}))


def test_duplicate_arrow_column_names_are_rejected():
    with pytest.raises(mle.DataError, match=r"(?s)duplicate column names.*'y'"):
        Table(pa.table([Y, Y], names=["y", "y"]))


def test_is_dataframe_accepts_only_frames():
    data = {"y": Y}
    assert all(is_dataframe(make(data)) for make in (pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table))
    assert not any(map(is_dataframe, [data, Y, "auto", None, np.eye(2), pd.Series(Y), pl.Series(Y)]))


@pytest.mark.parametrize("library", ["polars", "arrow"])
def test_convert_to_pandas_keeps_types(library):
    frame = pl.DataFrame(
        {
            "count": pl.Series([1, None], dtype=pl.Int32),
            "flag": [None, True],
            "dose": pl.Series(["low", None], dtype=pl.Enum(["low", "high"])),
            "day": pl.Series(DAYS[1:3]).dt.replace_time_zone("Asia/Tokyo"),
        }
    )
    expected = pd.DataFrame(
        {
            "count": pd.array([1, None], "Int32"),
            "flag": pd.array([None, True], "boolean"),
            "dose": pd.Categorical(["low", None], ["low", "high"], ordered=True),
            "day": pd.DatetimeIndex(DAYS[1:3], tz="Asia/Tokyo"),
        }
    )
    pd.testing.assert_frame_equal(convert_to_pandas(CONVERTERS[library](frame)), expected)
    assert convert_to_pandas(expected) is expected


def test_narwhals_is_imported_on_demand_and_needs_no_pyarrow():
    script = """
import sys
sys.modules["pyarrow"] = None
import datetime, jax.numpy as jnp, pandas as pd, polars as pl
from jaxmle.data import Groups, Table, convert_to_pandas, is_dataframe

Table(pd.DataFrame({"y": [1]})), Table({"y": jnp.ones(1), "x": 2}), is_dataframe({})
assert "narwhals" not in sys.modules
frame = pl.DataFrame({
    "day": pl.Series([datetime.datetime(2026, 3, 1)] * 2).dt.replace_time_zone("Asia/Tokyo"),
    "dose": pl.Series(["b", "a"], dtype=pl.Enum(["b", "a"])),
    "name": ["x", "y"], "count": [1, None], "flag": [None, True], "x": [[1.0], [2.0]],
})
table = Table(frame)
assert len(Groups(table, ["day", "dose", "name"])) == 2
assert [table.get_numbers(name).shape for name in ("count", "flag", "x")] == [(2,), (2,), (2, 1)]
assert convert_to_pandas(frame).shape == (2, 6)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize("make_sparse", [sparse.csr_array, sparse.coo_matrix, sparse.dia_array, sparse.dok_array])
def test_sparse_column_is_densified(make_sparse):
    model = mle.Model(lambda p, d: -((d["y"] - d["x"] @ p["b"]) ** 2), {"b": mle.Param(shape=4)})
    assert mle.evaluate(model, {"b": np.ones(4)}, {"x": make_sparse(np.eye(4)), "y": Y}) == -53


def test_sparse_column_too_large_for_memory_is_rejected_only_if_read():
    data = {"x": sparse.csr_array((4, 2**50)), "y": Y}
    assert evaluate_at_zero(data) == -79
    with pytest.raises(mle.DataError, match=r"'x'.*too large"):
        Table(data).get_numbers("x")


# Keys and labels


@pytest.mark.parametrize("names", [[1, 2], [1, 0], [None, 0], ["a", 0]], ids=str)
def test_integer_level_name_selects_that_level(names):
    index = pd.MultiIndex.from_arrays([list("aabb"), list("xzxz")], names=names)
    assert evaluate_at_zero(pd.DataFrame({"y": Y}, index), by=names[1]) == approx([-26, -53])
    pd.testing.assert_index_equal(get_index_level(index, 0), pd.Index(list("aabb"), name=names[0]))


@pytest.mark.parametrize("make_column", [list, np.array, pd.Categorical, pl.Series])
def test_keys_in_two_normal_forms_are_merged(make_column):
    groups = make_groups(key=make_column([DECOMPOSED, "Zof", COMPOSED]))
    assert groups.index.tolist() == ["Zof", COMPOSED]
    assert groups.row_group_ids.tolist() == [1, 0, 1]


def test_key_in_one_normal_form_is_unchanged_and_has_the_same_hash():
    groups = make_groups(key=[DECOMPOSED])
    assert groups.index.tolist() == [DECOMPOSED]
    assert groups.hashes == make_groups(key=[COMPOSED]).hashes


def test_labels_in_two_normal_forms_are_merged():
    groups = Groups(Table({"cue": [DECOMPOSED, "a", COMPOSED]}), None)
    assert find_levels(groups.table, "cue") == (COMPOSED, "a")
    assert encode_labels(groups, "cue", ["a", DECOMPOSED], "").tolist() == [1, 0, 1]


def test_keys_that_differ_in_case_get_one_warning():
    data = {"subject": ["Anna", "ANNA", "bo", "bo"], "site": ["x", "x", "x", "X"], "y": Y}
    with pytest.warns(UserWarning, match="'ANNA' and 'Anna' in column 'subject', 'X' and 'x' in column 'site'") as log:
        fit = mle.fit(MEAN_MODEL, data, by=["subject", "site"])
    assert len(fit.table) == 4
    assert [warning.filename for warning in log] == [__file__]


@pytest.mark.parametrize("variant", ["Ann B.", "Ann  B", "Ann\tB", "Ann\xa0B", "Ann B\u200b", "\uff21nn B"], ids=ascii)
def test_keys_that_look_alike_stay_separate_with_a_warning(variant):
    with pytest.warns(UserWarning, match="separate groups") as log:
        assert len(mle.evaluate(MEAN_MODEL, {"m": 0}, {"key": ["Ann B", variant, "Ann C"], "y": Y[:3]}, by="key")) == 3
    assert repr(variant) in str(log.pop().message)


TIME_KEYS = {
    "naive": pd.DatetimeIndex(DAYS),
    "zoned": pd.DatetimeIndex(DAYS, tz="Asia/Tokyo"),
    "duration": pd.to_timedelta([1, 1, 2, 2], "D"),
}


@pytest.mark.parametrize("key", TIME_KEYS.values(), ids=TIME_KEYS)
@pytest.mark.parametrize("other_keys", [{}, {"site": list("abab")}], ids=["one key", "two keys"])
def test_hash_is_independent_of_time_resolution(key, other_keys):
    hashes = [make_groups(key=key.as_unit(unit), **other_keys).hashes.tolist() for unit in ("s", "ms", "us", "ns")]
    assert hashes == [hashes[0]] * 4


def test_hash_distinguishes_nanoseconds():
    assert len(set(make_groups(key=pd.Timestamp(2026, 3, 1) + pd.to_timedelta([0, 1, 2], "ns")).hashes)) == 3


@pytest.mark.parametrize("keys", [{"a": [-1, 7]}, {"a": ["bo", COMPOSED]}, {"a": [1, 2], "b": ["x", "y"]}], ids=str)
def test_integer_and_text_keys_use_the_pandas_hash(keys):
    """Seeds and checkpoints depend on these values."""
    groups = make_groups(**keys)
    np.testing.assert_array_equal(groups.hashes, pd.util.hash_pandas_object(groups.index, index=False))


# Long integers

#: Functions that store a list of integers and None in each way that can hold long integers exactly.
INTEGER_STORAGE = {
    "list": list,
    "objects": lambda values: np.array(values, object),
    "nullable": lambda values: pd.array(values, "Int64"),
    "unsigned": lambda values: pd.array(values, "UInt64"),
    "arrow-backed": lambda values: pd.array(values, "int64[pyarrow]"),
    "categorical": lambda values: pd.Categorical(pd.array(values, "Int64")),
    "masked": lambda values: np.ma.masked_equal([value or 0 for value in values], 0),
    "text": lambda values: [value and f" {value}" for value in values],
    "decimal": lambda values: [value and decimal.Decimal(value) for value in values],
    "polars": pl.Series,
    "arrow": pa.array,
}
for_each_storage = pytest.mark.parametrize("store", INTEGER_STORAGE.values(), ids=INTEGER_STORAGE)
with_and_without_null = pytest.mark.parametrize("suffix", [[], [None]], ids=["complete", "null"])


@for_each_storage
@with_and_without_null
def test_rounding_that_merges_integers_is_rejected(store, suffix):
    with pytest.raises(mle.DataError, match=f"'x' holds +{LONG_ID + 1} in row 2.*round to {LONG_ID}"):
        read_numbers(store([1, LONG_ID, LONG_ID + 1, *suffix]))


@for_each_storage
@with_and_without_null
def test_nanosecond_timestamps_are_accepted(store, suffix):
    timestamps = [1_780_000_000_123_456_789 + second * 10**9 for second in (0, 0, 1, 2)]
    np.testing.assert_array_equal(read_numbers(store(timestamps + suffix)), np.array(timestamps + suffix, float))


@pytest.mark.parametrize(
    "values",
    [
        np.array([LONG_ID + 1, LONG_ID + 1000]),
        np.array([-(2**53) - 1]),
        np.array([2**63 - 1]),
        np.array([2**64 - 1], np.uint64),
        np.array([[LONG_ID + 1, LONG_ID]]),
        [[LONG_ID + 1, LONG_ID, 0.5]],
        [LONG_ID + 1, LONG_ID, 0.5],
        [10**30 + 1],
        [10**400, 0.5],
        pl.Series([[LONG_ID + 1, LONG_ID, None]], dtype=pl.Array(pl.Int64, 3)),
        pd.DataFrame({"a": [LONG_ID + 1, LONG_ID], "b": 0.5}),
    ],
)
def test_harmful_rounding_is_rejected_at_any_magnitude_and_shape(values):
    with pytest.raises(mle.DataError, match=r"'x' holds .*float64"):
        read_numbers(values)


@pytest.mark.parametrize("values", [[2**53, 2**60], [2**100], [1e300, np.inf], ["6.022e23"], [str(LONG_ID), "0.5"]])
def test_large_values_that_lose_no_integer_are_accepted(values):
    assert read_numbers(values).tolist() == list(map(float, values))


@pytest.mark.parametrize("make_frame", [dict, pd.DataFrame, pl.DataFrame])
def test_unused_long_ids_do_not_affect_schema_inference(make_frame):
    """An index that is stored as floats makes schema inference convert every numeric column."""
    model = mle.Model(lambda p, d: jnp.array([0.0, p["a"]])[d["choice"]], {"a": (-9, 9)})
    assert mle.evaluate(model, {"a": 2.0}, make_frame({"id": [LONG_ID + 1, LONG_ID + 2], "choice": [0.0, 1.0]})) == 2


@for_each_storage
def test_long_integer_labels_stay_distinct(store):
    labels = [LONG_ID + 2, LONG_ID + 1, LONG_ID]
    groups = Groups(Table({"cue": store([*labels, None]), "y": Y}), None)
    assert find_levels(groups.table, "cue") == tuple(map(str, sorted(labels)))
    assert encode_labels(groups, "cue", labels, "").tolist() == [0, 1, 2, -1]


def test_long_integer_keys_among_fractions_stay_distinct():
    assert make_groups(key=[LONG_ID + 1, LONG_ID + 2, 0.5]).index.tolist() == [0.5, LONG_ID + 1, LONG_ID + 2]


def test_labels_with_underscores_are_text():
    assert find_levels(Table({"cue": ["1_12", "11_2", "112"]}), "cue") == ("112", "11_2", "1_12")


# Archives


def test_every_single_bit_corruption_is_harmless_or_rejected(tmp_path):
    """The array is longer than the read buffer of `zipfile`, so that a parser can stop before the CRC is verified."""
    expected = np.tile([0.5, 1.5], 1000)
    archive.write_archive(path := tmp_path / "fit.mle", "fit", (expected, expected[:1]))
    original = path.read_bytes()
    for byte_index, bit_index in np.ndindex(len(original), 8):
        corrupted = bytearray(original)
        corrupted[byte_index] ^= 1 << bit_index
        with path.open("r+b") as file:
            file.write(corrupted)
        with contextlib.suppress(mle.DataError):
            first, second = archive.read_archive(path, "fit")
            assert np.array_equal(first, expected) and np.array_equal(second, expected[:1])


def test_invalid_array_header_with_valid_crc_is_rejected(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "fit.mle", "w") as file:
        file.writestr("jaxmle.json", '{"kind": "fit", "version": 2, "value": ["array", 0]}')
        file.writestr("0.npy", b"\x93NUMPY\x01\x00\x04\x00{'a\n")
    with pytest.raises(mle.DataError, match=r"fit\.mle.*damaged"):
        archive.read_archive(path, "fit")
