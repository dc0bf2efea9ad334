"""Data errors that JAX would not report: missing values, out-of-bounds indices and reads of padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import SUBJECT_ROW_COUNTS, apply_per_subject, get_row_label, make_ragged_table
from pytest import approx

import jaxmle as mle


def make_model(loglik):
    return mle.Model(loglik, {"m": (-20, 20)})


def compute_squares_loglik(y, m=1.0):
    return -((y - m) ** 2)


def make_table_with_missing_value():
    table = make_ragged_table().assign(answered=1)
    row = get_row_label(table, "dee", 3)
    table.loc[row, ["y", "answered"]] = np.nan, 0
    return table, row


MASKED_LOGLIKS = {
    "isnan": lambda p, d: jnp.where(jnp.isnan(d["y"]), 0, compute_squares_loglik(d["y"], p["m"])),
    "another column": lambda p, d: jnp.where(d["answered"] == 1, compute_squares_loglik(d["y"], p["m"]), 0),
}


@pytest.mark.parametrize("loglik", MASKED_LOGLIKS.values(), ids=MASKED_LOGLIKS)
def test_masked_missing_value_is_ignored(loglik):
    table, _ = make_table_with_missing_value()
    fit = mle.fit(make_model(loglik), table, by="subject")
    assert fit.params["m"] == approx(apply_per_subject(table, np.nanmean), abs=1e-7)
    assert fit.se["m"] == approx(apply_per_subject(table, lambda y: (2 * np.isfinite(y).sum()) ** -0.5), rel=1e-4)


def test_missing_value_in_comparison_fails_its_group():
    table, row = make_table_with_missing_value()
    model = make_model(
        lambda p, d: jnp.where(d["y"] > 5, compute_squares_loglik(1, p["m"]), compute_squares_loglik(0, p["m"]))
    )
    with pytest.warns(UserWarning, match=rf"'y' has a missing value in row {row} \(subject dee\)"):
        fit = mle.fit(model, table, by="subject")
    assert fit.table.index[fit.status == "failed"].tolist() == ["dee"]
    expected = (table.y > 5).groupby(table.subject).mean().drop("dee")
    assert fit.table.m.dropna().to_dict() == approx(expected.to_dict(), abs=1e-7)


def test_evaluate_returns_nan_for_group_with_missing_value():
    model = make_model(lambda p, d: p["m"] * (d["y"] > 5))
    with pytest.warns(UserWarning, match="NaN for 1 of 6 subjects"):
        loglik = mle.evaluate(model, {"m": 1}, make_table_with_missing_value()[0], by="subject")
    assert np.isnan(loglik).tolist() == [name == "dee" for name in SUBJECT_ROW_COUNTS]


def compute_log_probabilities(p):
    return jax.nn.log_softmax(p["m"] * jnp.array([0.0, 0.1, 0.3]))


def compute_learning_loglik(p, d):
    def run_trial(q, choice):
        return q.at[choice].add(0.1 * p["m"]), jax.nn.log_softmax(q)[choice]

    return jax.lax.scan(run_trial, jnp.array([0.0, 0.1, 0.3]), d["choice"])[1]


INDEXING_MODELS = {
    "read": make_model(lambda p, d: compute_log_probabilities(p)[d["choice"]]),
    "take": make_model(lambda p, d: jnp.take(compute_log_probabilities(p), d["choice"])),
    "update": make_model(lambda p, d: jnp.zeros(3).at[d["choice"]].add(1.0) @ compute_log_probabilities(p)),
    "scan": make_model(compute_learning_loglik),
}


def make_choice_table(code=0):
    """Return a table of two subjects with six trials each, in which the choice in row 107 is `code`."""
    choice = [0, 1, 2, 2, 1, 0, 2, code, 1, 1, 0, 2]
    return pd.DataFrame({"subject": ["a", "b"] * 6, "choice": choice}, index=range(100, 112))


@pytest.mark.parametrize("code", [3, -1])
@pytest.mark.parametrize("name", INDEXING_MODELS)
def test_out_of_bounds_index_error_names_row(name, code):
    with pytest.raises(mle.DataError, match=rf"row 107 \(subject b\), column 'choice' is {code},.* 3 entries"):
        mle.fit(INDEXING_MODELS[name], make_choice_table(code), by="subject")


def test_fractional_index_error_names_row():
    with pytest.raises(mle.DataError, match=r"'choice' holds 1\.5 in row 107"):
        mle.fit(INDEXING_MODELS["read"], make_choice_table(1.5), by="subject")


@pytest.mark.parametrize("name", INDEXING_MODELS)
def test_index_column_cast_to_float_by_empty_rows_is_accepted(name):
    float_table = make_choice_table().reindex(range(100, 114))
    assert float_table.choice.dtype == float
    actual, expected = (
        mle.evaluate(INDEXING_MODELS[name], {"m": 2}, t, by="subject") for t in (float_table, make_choice_table())
    )
    assert actual.tolist() == expected.tolist()


def test_masked_out_of_bounds_index_is_accepted():
    model = make_model(lambda p, d: jnp.where(d["choice"] < 0, 0, compute_log_probabilities(p)[d["choice"]]))
    loglik = mle.evaluate(model, {"m": 0}, make_choice_table(-1), by="subject")
    assert loglik == approx(-np.log(3) * np.array([6, 5]))


def test_out_of_bounds_index_in_unmasked_state_update_raises():
    model = make_model(lambda p, d: jnp.where(d["choice"] < 0, 0, compute_learning_loglik(p, d)))
    with pytest.raises(mle.DataError, match=r"row 107 .*'choice' is -1"):
        mle.fit(model, make_choice_table(-1), by="subject")


def test_explicit_clip_mode_accepts_out_of_bounds_index():
    model = make_model(lambda p, d: jnp.take(compute_log_probabilities(p), d["choice"], mode="clip"))
    clipped_loglik, last_index_loglik = (
        mle.evaluate(model, {"m": 2}, make_choice_table(code), by="subject") for code in (7, 2)
    )
    assert clipped_loglik.tolist() == last_index_loglik.tolist()


def compute_accumulated_loglik(p, d):
    return jax.lax.scan(lambda total, y: (total + compute_squares_loglik(y, p["m"]), None), 0.0, d["y"])[0]


def make_three_subject_table():
    return make_ragged_table().query("subject in ['ann', 'bo', 'cy']")


CROSS_ROW_LOGLIKS = {
    "sum": (lambda p, d: compute_squares_loglik(d["y"], p["m"]).sum(), compute_squares_loglik),
    "accumulator": (compute_accumulated_loglik, compute_squares_loglik),
    "sum plus a constant": (
        lambda p, d: compute_squares_loglik(d["y"], p["m"]).sum() - p["m"],
        lambda y: compute_squares_loglik(y).sum() - 1,
    ),
    "mean of terms": (
        lambda p, d: compute_squares_loglik(d["y"], p["m"]).mean(),
        lambda y: compute_squares_loglik(y).mean(),
    ),
    "length": (
        lambda p, d: compute_squares_loglik(d["y"], p["m"]) / len(d["y"]),
        lambda y: compute_squares_loglik(y) / len(y),
    ),
    "mean": (
        lambda p, d: compute_squares_loglik(d["y"] - d["y"].mean(), p["m"]),
        lambda y: compute_squares_loglik(y - y.mean()),
    ),
    "median": (
        lambda p, d: compute_squares_loglik(d["y"] - jnp.median(d["y"]), p["m"]),
        lambda y: compute_squares_loglik(y - np.median(y)),
    ),
    "last row": (
        lambda p, d: compute_squares_loglik(d["y"] - d["y"][-1], p["m"]),
        lambda y: compute_squares_loglik(y - y[-1]),
    ),
    "reversed": (
        lambda p, d: compute_squares_loglik(d["y"][::-1].cumsum(), p["m"]),
        lambda y: compute_squares_loglik(y[::-1].cumsum()),
    ),
    "lagged": (
        lambda p, d: compute_squares_loglik(d["y"][1:], p["m"] * d["y"][:-1]),
        lambda y: compute_squares_loglik(y[1:], y[:-1]),
    ),
}


@pytest.mark.parametrize(("loglik", "compute_expected"), CROSS_ROW_LOGLIKS.values(), ids=CROSS_ROW_LOGLIKS)
def test_padding_does_not_change_loglik(loglik, compute_expected):
    actual = mle.evaluate(make_model(loglik), {"m": 1}, make_three_subject_table(), by="subject")
    assert actual == approx(
        apply_per_subject(make_three_subject_table(), lambda y: np.sum(compute_expected(y))), rel=1e-12
    )


def test_accumulated_loglik_fits_groups_of_unequal_length():
    table = make_three_subject_table().query("subject != 'cy'")
    fit = mle.fit(make_model(compute_accumulated_loglik), table, by="subject")
    assert fit.params["m"] == approx(apply_per_subject(table, np.mean), abs=1e-8)
    assert fit.table.n_obs.tolist() == [SUBJECT_ROW_COUNTS["ann"], SUBJECT_ROW_COUNTS["bo"]]


def test_out_of_bounds_index_beside_batched_while_loop_raises():
    def compute_loglik(p, d):
        ceiling = jax.vmap(lambda y: jax.lax.while_loop(lambda s: s < y, lambda s: s + 1.0, 0.0))(d["y"])
        return compute_squares_loglik(ceiling, p["m"] * jnp.array([1.0, 2.0])[d["k"]])

    model, y = make_model(compute_loglik), [2.5, 0.5, 4.5]
    assert mle.evaluate(model, {"m": 1}, {"k": [0, 1, 1], "y": y}) == -14
    with pytest.raises(mle.DataError, match="row 2, column 'k' is 5"):
        mle.evaluate(model, {"m": 1}, {"k": [0, 1, 5], "y": y})


def test_scatter_window_that_ends_out_of_bounds_raises():
    dimensions = jax.lax.ScatterDimensionNumbers((1,), (), (0,))
    model = make_model(
        lambda p, d: jax.lax.scatter_add(jnp.zeros(5), d["k"][:, None], jnp.full((3, 2), p["m"]), dimensions).sum()
    )
    assert mle.evaluate(model, {"m": 1}, {"k": [0, 1, 3]}) == 6
    with pytest.raises(mle.DataError, match="row 2, column 'k' is 4"):
        mle.evaluate(model, {"m": 1}, {"k": [0, 1, 4]})


def evaluate_with_captured_array(values):
    captured_array = jnp.array(values)
    return mle.evaluate(make_model(lambda p, d: d["y"] * (p["m"] * captured_array).sum()), {"m": 1}, {"y": [1.0]})


@pytest.mark.parametrize(
    "values",
    [1.6e9 + np.arange(5), 1.6e9 + 100 * np.arange(10**4), 1612345678.0, [[1, 2459000.3], [1, 2459001.9]]],
    ids=["merged timestamps", "long series", "scalar", "matrix"],
)
def test_captured_float32_array_warns_if_rounding_matters(values):
    with pytest.warns(UserWarning, match="captures a float32 array") as caught:
        evaluate_with_captured_array(values)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "values", [[2020.0, 2021.0], [0.1, 0.25, 0.7], np.linspace(0, 5, 200), 0.3, -1e10, [0, -np.inf]]
)
def test_captured_float32_array_is_accepted_if_rounding_is_harmless(values):
    evaluate_with_captured_array(values)
