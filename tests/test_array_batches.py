"""Batches of arrays, and the subsets of groups that a large job is split into."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import NORMAL, make_ragged_table
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import jaxmle as mle
from jaxmle.data import ArrayBatch, Groups, Table, array_reading
from jaxmle.data.array_groups import group_rows
from jaxmle.data.rows import get_rows
from jaxmle.problem import bind_groups, build_problem, make_problem
from jaxmle.problem.user_parameters import make_warm_starts

LINE = mle.Model(lambda p, d: -((d["y"] - p["slope"] * d["x"]) ** 2), {"slope": (-9, 9)})
COUNTS = np.random.default_rng(0).integers(1, 99, (6, 5))


class SliceOnlyArray:
    """An array like a dataset in a file: it takes only slices, and counts the entries that it returns."""

    def __init__(self, values):
        self._values, self.shape, self.dtype, self.read_count = values, values.shape, values.dtype, 0

    def __getitem__(self, index):
        assert all(isinstance(part, slice) for part in (index if isinstance(index, tuple) else [index]))
        self.read_count += self._values[index].size
        return np.array(self._values[index])


def bind_arrays(model, arrays, batch_ndim=1):
    batch = ArrayBatch(arrays, batch_ndim)
    return bind_groups(model, batch, list(batch.key_names))


def get_block_columns(problem):
    (block,) = problem.blocks
    return {column.name: values for column, values in zip(block.likelihood.columns, block.data, strict=True)}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data())
def test_any_subset_of_a_batch_equals_that_of_its_long_table(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 4), min_size=2, max_size=4)))
    rng, convert = np.random.default_rng(0), data.draw(st.sampled_from([np.asarray, np.asfortranarray, SliceOnlyArray]))
    arrays = {"y": rng.random(shape), "x": rng.random([data.draw(st.sampled_from([1, size])) for size in shape])}
    batch = ArrayBatch({name: convert(values) for name, values in arrays.items()}, len(shape) - 1)
    columns = arrays | dict(zip(batch.key_names, np.indices(shape), strict=False))
    table = {name: np.broadcast_to(values, shape).ravel() for name, values in columns.items()}
    group_ids = np.array(sorted(data.draw(st.sets(st.integers(0, batch.group_count - 1), min_size=1))))
    selection = data.draw(st.sampled_from([group_ids, slice(group_ids[0], group_ids[-1] + 1)]))

    all_groups = Groups(Table(table), batch.key_names)
    actual, expected = group_rows(batch, batch.key_names).take(selection), all_groups.take(selection)
    assert actual.index.equals(all_groups.index[selection]) and actual.index.names == list(batch.key_names)
    np.testing.assert_array_equal(actual.hashes, all_groups.hashes[selection])
    assert actual.describe_group(len(actual) - 1) == expected.describe_group(len(actual) - 1)
    for name in table:
        np.testing.assert_array_equal(actual.table.get_numbers(name), expected.table.get_numbers(name))


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        jnp.asarray,
        pd.DataFrame,
        sparse.coo_array,
        SliceOnlyArray,
        np.ma.asarray,
        lambda values: values.astype(np.uint8),
        lambda values: values.astype(">f4"),
        lambda values: values.astype(str),
        lambda values: jnp.asarray(values, jnp.bfloat16),
    ],
)
def test_array_types_give_the_same_block(convert):
    model, groups = bind_arrays(LINE, {"y": convert(COUNTS), "x": convert(COUNTS[:1])})
    columns = get_block_columns(build_problem(model, groups.take(np.array([1, 4]))))
    np.testing.assert_array_equal(columns["y"], COUNTS[[1, 4]].astype(float), strict=True)
    np.testing.assert_array_equal(columns["x"], COUNTS[[0, 0]])


def test_chunk_copies_no_column_and_no_constant():
    y = np.random.default_rng(0).normal(size=(50, 5))
    model, groups = bind_arrays(LINE, {"y": y, "x": np.arange(5)[None]})
    problem = build_problem(model, groups.take(slice(10, 30)))
    columns, block = get_block_columns(problem), problem.blocks[0]
    assert np.shares_memory(columns["y"], y) and columns["x"].shape == (20, 5)
    taken_x = block.take_groups(np.array([1, 5, 7])).data[list(columns).index("x")]
    for array in (columns["x"], taken_x, problem.lower, problem.n_obs, block.term_counts, problem.groups.lengths):
        assert array.strides[0] == 0
    assert not {"row_order", "offsets", "hashes", "index", "keys"} & {*vars(groups), *vars(problem.groups)}


def test_huge_batch_is_bound_without_reading_it():
    y = SliceOnlyArray(np.broadcast_to(np.arange(5.0), (10**6, 10**6, 5)))
    model, groups = bind_arrays(LINE, {"y": y, "x": 2}, batch_ndim=2)
    assert (len(groups), y.read_count) == (10**12, 0)
    subset = groups.take(np.array([3, 10**6 + 4, 10**12 - 1]))
    assert build_problem(model, subset).n_obs.tolist() == [5, 5, 5] and y.read_count == 15
    assert subset.take(slice(1, None)).describe_position(0, 2) == "row 2 (axis0 1, axis1 4)"


def test_memory_map_is_read_by_region_and_keeps_unsaved_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(array_reading, "MAX_RESIDENT_BYTES", 100)
    np.save(tmp_path / "y.npy", COUNTS)
    for mode, value in (("c", 500), ("r+", 600)):
        y = np.load(tmp_path / "y.npy", mmap_mode=mode)
        y[2, 0] = value
        expected = COUNTS[[0, 2, 3, 5]]
        expected[1, 0] = value
        np.testing.assert_array_equal(ArrayBatch({"y": y}, 1).read_array("y", np.array([0, 2, 3, 5])), expected)


@pytest.mark.parametrize(("x", "expected_x"), [(np.arange(1, 7), np.arange(1, 7)), (np.full((6, 1), 2), 2), (3, 3)])
def test_value_for_each_group_or_for_all_broadcasts_to_the_rows(x, expected_x):
    fit = mle.fit(LINE, {"y": COUNTS / 20, "x": x}, batch_ndim=1)
    np.testing.assert_allclose(fit.params["slope"], COUNTS.mean(1) / 20 / expected_x)


def test_no_batch_axis_is_one_group():
    assert mle.fit(LINE, {"y": COUNTS[0] / 20, "x": [1]}, batch_ndim=0).params["slope"] == pytest.approx(
        COUNTS[0].mean() / 20
    )


def test_missing_value_fails_only_its_group():
    y = np.ma.array(COUNTS / 20)
    y[1], y[4, 3] = np.nan, np.ma.masked
    problem = build_problem(*bind_arrays(LINE, {"y": y.reshape(2, 3, 5), "x": 1}, batch_ndim=2))
    assert problem.valid_groups.tolist() == [0, 2, 3, 5]
    assert "'y' has a missing value in row 3 (axis0 1, axis1 1)" in str(problem.group_errors[4])


def test_fractional_index_is_named_with_its_group_in_a_chunk():
    model = mle.Model(lambda p, d: jnp.stack([p["a"], -p["a"]])[d["code"]] * d["y"], {"a": (0, 1)})
    model, groups = bind_arrays(model, {"y": COUNTS, "code": np.array([0, 1, 0, 1, 0.5, 0])})
    with pytest.raises(mle.DataError, match=r"'code' holds 0.5 in row 0 \(axis0 4\)"):
        build_problem(model, groups.take(slice(3, None)))


@pytest.mark.parametrize(
    ("arrays", "batch_ndim", "message"),
    [
        ({"y": np.ones((4, 6)), "x": np.ones((4, 5))}, 1, r"'x' has shape \(4, 5\) and 'y'.*indexes the rows"),
        ({"y": np.ones((4, 6)), "x": np.ones(6)}, 1, r"'x' has shape \(6,\) and 'y'.*array\[None\]"),
        ({"y": np.ones((6, 6)), "x": np.ones(6)}, 1, "'x'.*both the groups and the rows"),
        ({"y": np.ones((2, 4, 6)), "x": np.ones(6)}, 2, r"'x'.*fewer axes.*array\[None, None\]"),
        ({"y": np.ones((4, 6))}, 2, "axis of rows.*'y'"),
        ({"y": np.ones((0, 6))}, 1, "'y'.*no groups"),
        ({"y": [[1, 2], [3]]}, 1, "'y' must be rectangular"),
        ({"y": np.ones((4, 6)), "axis0": 1}, 1, "Rename the array 'axis0'"),
        ({"y": np.ones((4, 6), complex), "x": 1}, 1, "'y' holds complex"),
        ({}, 1, "no arrays"),
        (np.ones((4, 6)), 1, "dict of arrays"),
    ],
)
def test_malformed_batch_is_rejected_by_name(arrays, batch_ndim, message):
    with pytest.raises(mle.DataError, match=message):
        mle.fit(LINE, arrays, batch_ndim=batch_ndim)


@pytest.mark.parametrize("options", [{"batch_ndim": -1}, {"batch_ndim": 1.0}, {"batch_ndim": 1, "by": "x"}])
def test_invalid_batch_ndim_is_rejected(options):
    with pytest.raises(mle.ModelError, match="batch_ndim"):
        mle.fit(LINE, {"y": COUNTS, "x": 1}, **options)


def test_batch_can_be_pickled():
    batch = pickle.loads(pickle.dumps(ArrayBatch({"y": COUNTS}, 1)))
    assert batch.batch_shape == (6,) and np.array_equal(batch["y"], COUNTS)


def test_levels_are_those_of_the_whole_batch():
    site = np.array([["a"], ["b"], ["c"]]).repeat(2, 0)
    model, groups = bind_arrays(LINE.vary("slope", by="site"), {"y": COUNTS, "x": 1, "site": site})
    problem = build_problem(model, groups.take(slice(3, 5)))
    assert {name: mask.tolist() for name, mask in problem.absent_levels.items()} == {
        "slope[a]": [True, True],
        "slope[b]": [False, True],
        "slope[c]": [True, False],
    }


def test_unnamed_index_of_warm_starts_is_the_position():
    model, groups = bind_arrays(LINE, {"y": COUNTS, "x": 1})
    starts = make_warm_starts(model, pd.DataFrame({"slope": np.arange(6.0)}), groups.take(slice(4, None)))
    assert (starts.group_ids.tolist(), starts.points.tolist()) == ([0, 1], [[4], [5]])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(-2, 2), st.integers(0, 2)), min_size=1, max_size=12), st.booleans())
def test_groups_are_those_of_pandas(keys, is_sorted):
    table = pd.DataFrame(sorted(keys) if is_sorted else keys, columns=["a", "b"])
    groups, expected = Groups(Table(table), ["a", "b"]), table.groupby(["a", "b"])
    assert groups.index.equals(expected.size().index)
    np.testing.assert_array_equal(groups.row_group_ids, expected.ngroup())
    np.testing.assert_array_equal(groups.row_order, np.argsort(expected.ngroup(), kind="stable"))


@pytest.mark.parametrize("selection", [slice(1, 4), np.array([0, 2, 3])])
def test_subset_of_a_table_has_the_programs_and_messages_of_the_whole(selection):
    table = make_ragged_table().rename(lambda index: index + 100)
    table.loc[table.index[table.subject == "cy"][2], "y"] = np.nan
    model, groups = bind_groups(NORMAL, table, "subject")
    whole, subset = build_problem(model, groups), build_problem(model, groups.take(selection))
    group_ids = np.arange(len(groups))[selection]
    assert subset.blocks[0].likelihood is whole.blocks[0].likelihood
    assert {group_ids[index]: str(error) for index, error in subset.group_errors.items()} == {
        2: str(whole.group_errors[2])
    }
    params = {"mu": np.ones(3), "sd": np.ones(3)}
    np.testing.assert_allclose(subset.compute_loglik(np.arange(3), params), whole.compute_loglik(group_ids, params))


def test_threads_trace_once_and_warn_once():
    times, calls = jnp.array(1.7e9 + 100 * np.arange(5)), []

    def compute_loglik(p, d):
        calls.append(None)
        return -((d["y"] - p["a"] * times) ** 2)

    model, groups = bind_arrays(mle.Model(compute_loglik, {"a": (0, 1)}), {"y": COUNTS})
    with warnings.catch_warnings(record=True) as records, ThreadPoolExecutor(3) as executor:
        warnings.simplefilter("always")
        problems = list(
            executor.map(lambda index: build_problem(model, groups.take(slice(index, index + 1))), range(6))
        )
    assert len({problem.blocks[0].likelihood for problem in problems}) == 1
    assert ["float32" in str(record.message) for record in records] == [True]


@pytest.mark.parametrize(
    ("compute_residual", "is_independent"),
    [
        (lambda y: jnp.where(y > 0, jnp.log1p(y), y), True),
        (lambda y: jnp.stack([y, y**2], 1).sum(1), True),
        (lambda y: y - y.mean(), False),
        (lambda y: y[::-1], False),
        (lambda y: jnp.roll(y, 1), False),
        (jnp.cumsum, False),
        (lambda y: (y[:, None] > y).sum(1), False),
        (lambda y: y[jnp.argsort(y)], False),
    ],
)
def test_only_a_likelihood_that_mixes_no_rows_has_independent_rows(compute_residual, is_independent):
    model = mle.Model(lambda p, d: -((compute_residual(d["y"]) - p["a"]) ** 2), {"a": (0, 1)})
    assert make_problem(model, {"y": COUNTS[0]}, None).blocks[0].likelihood.has_independent_rows == is_independent


@pytest.mark.parametrize(("compute_weight", "block_count"), [(lambda y: 1, 1), (len, 2)])
def test_many_ragged_groups_are_padded_only_if_that_changes_no_term(compute_weight, block_count):
    key = np.repeat(np.arange(600), np.where(np.arange(600) == 431, 4, 5))
    model = mle.Model(lambda p, d: -compute_weight(d["y"]) * (d["y"] - p["a"]) ** 2, {"a": (0, 1)})
    assert len(make_problem(model, {"key": key, "y": np.sin(key)}, "key").blocks) == block_count


def test_get_rows_keeps_broadcast_axes():
    shared, scalars = np.broadcast_to(np.arange(3), (4, 3)), np.broadcast_to(np.arange(4)[:, None], (4, 3))
    for indices in (np.array([3, 0]), np.array([True, False, True, True])):
        for array, actual in zip((shared, scalars), get_rows((shared, scalars), indices), strict=True):
            np.testing.assert_array_equal(actual, array[indices])
            assert actual.strides.index(0) == array.strides.index(0)
