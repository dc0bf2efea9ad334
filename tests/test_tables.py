"""Input tables: supported formats, grouping and validation errors."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import NORMAL, SUBJECT_ROW_COUNTS, Y, apply_per_subject, get_row_label, make_ragged_table
from pytest import approx
from scipy import stats

import jaxmle as mle


def evaluate_at_standard_normal(table, by="subject"):
    return mle.evaluate(NORMAL, {"mu": 0, "sd": 1}, table, by=by)


def compute_standard_normal_loglik(y):
    return stats.norm.logpdf(y).sum()


def test_ragged_interleaved_groups_match_closed_form():
    table = make_ragged_table()
    fit = mle.fit(NORMAL, table, by="subject")
    assert fit.table.index.tolist() == sorted(SUBJECT_ROW_COUNTS)
    assert fit.table.index.name == "subject"
    assert fit.table.n_obs.to_dict() == SUBJECT_ROW_COUNTS
    assert fit.params["mu"] == approx(apply_per_subject(table, np.mean), abs=1e-8)
    assert fit.params["sd"] == approx(apply_per_subject(table, np.std), abs=1e-8)


FORMAT_CONVERTERS = {
    "polars": lambda t: pl.DataFrame(t.to_dict("list")),
    "polars with a null row": lambda t: pl.DataFrame({name: [None, *t[name]] for name in t}),
    "dict of lists": lambda t: t.to_dict("list"),
    "dict of arrays": lambda t: {"subject": np.array(t.subject, str), "y": t.y.to_numpy()},
    "nullable": lambda t: t.convert_dtypes(),
    "category with an unused level": lambda t: t.assign(
        subject=pd.Categorical(t.subject, ["zed", *SUBJECT_ROW_COUNTS])
    ),
    "key in the index": lambda t: t.set_index("subject"),
    "repeated index": lambda t: t.set_axis([7] * len(t)),
    "empty rows": lambda t: t.reindex([-1, *t.index[:9], -2, *t.index[9:], -3]),
    "numbers as text": lambda t: t.assign(y=t.y.map(" {} ".format)),
    "unused columns": lambda t: t.assign(note="n/a", rt=np.nan, day=pd.Timestamp("2020-01-01")),
}


@pytest.mark.parametrize("convert_table", FORMAT_CONVERTERS.values(), ids=FORMAT_CONVERTERS)
def test_loglik_is_independent_of_table_format(convert_table):
    assert evaluate_at_standard_normal(convert_table(make_ragged_table())) == approx(
        apply_per_subject(make_ragged_table(), compute_standard_normal_loglik), rel=1e-13
    )


def test_polars_fit_equals_pandas_fit():
    fit = mle.fit(NORMAL, pl.DataFrame(make_ragged_table().to_dict("list")), by="subject")
    pd.testing.assert_frame_equal(fit.table, mle.fit(NORMAL, make_ragged_table(), by="subject").table)


def test_composite_key_keeps_integer_ids_despite_empty_row():
    table = make_ragged_table()
    rank = table.subject.map({name: k for k, name in enumerate(SUBJECT_ROW_COUNTS)})
    table = pd.DataFrame({"id": 5 * (rank // 2), "day": np.where(rank % 2, "tue", "mon"), "y": table.y})
    fit = mle.fit(NORMAL, table.reindex(range(len(table) + 1)), by=["id", "day"])
    pd.testing.assert_series_equal(fit.table.mu, table.groupby(["id", "day"]).y.mean().rename("mu"))


def test_fit_does_not_mutate_table():
    table = make_ragged_table()
    mle.fit(NORMAL, table, by="subject")
    pd.testing.assert_frame_equal(table, make_ragged_table())


def test_float32_data_is_fitted_in_float64():
    y = (1e4 + Y / 10).astype(np.float32)
    fit = mle.fit(NORMAL, {"y": y})
    assert fit.params == approx({"mu": y.astype(float).mean(), "sd": y.astype(float).std()}, abs=1e-8)


def replace_in_row_13(table, column, value):
    return table.assign(**{column: table[column].astype(object).mask(table.index == 13, value)})


INVALID_TABLES = {
    "misspelled column name": (lambda t: t.rename(columns={"y": " Y"}), "no column 'y'. Did you mean ' Y'"),
    "misspelled key name": (lambda t: t.rename(columns={"subject": "Subject"}), "Did you mean 'Subject'"),
    "decimal comma": (lambda t: replace_in_row_13(t, "y", "3,25"), "'y' holds '3,25' in row 13"),
    "missing key": (lambda t: replace_in_row_13(t, "subject", None), "'subject' has a missing value in row 13"),
    "whitespace key": (lambda t: replace_in_row_13(t, "subject", "  "), "'subject' has a missing value in row 13"),
    "key with trailing space": (lambda t: replace_in_row_13(t, "subject", "bo "), r"'bo ' \(row 13\)"),
    "no rows": (lambda t: t.head(0), "no rows"),
    "only empty rows": (lambda t: t.reindex([-1, -2]), "no rows"),
    "duplicate column": (lambda t: t[["subject", "y", "y"]], "2 columns called 'y'"),
    "dates": (lambda t: t.assign(y=pd.Timestamp("2020-01-01")), "'y' holds datetime"),
    "dict among numbers": (lambda t: t.assign(y=[{}, *t.y[1:]]), "'y' holds {} in row 0"),
    "complex objects": (lambda t: replace_in_row_13(t, "y", 1j), "'y' holds complex"),
    "masked text": (lambda t: {**t, "y": np.ma.array(t.subject.tolist(), mask=t.index == 0)}, "in row 1"),
    "wrong separator": (lambda t: pd.DataFrame({"subject;y": ["a;1"]}), "`sep`"),
    "unequal column lengths": (lambda t: {"subject": t.subject, "y": t.y[:-1]}, "46 rows"),
    "array": (lambda t: t.to_numpy(), "not a ndarray"),
}


@pytest.mark.parametrize(("corrupt_table", "message"), INVALID_TABLES.values(), ids=INVALID_TABLES)
def test_invalid_table_raises(corrupt_table, message):
    with pytest.raises(mle.DataError, match=message):
        mle.fit(NORMAL, corrupt_table(make_ragged_table()), by="subject")


@pytest.mark.parametrize(("value", "description"), [(np.nan, "a missing"), (np.inf, "an infinite")])
def test_nonfinite_value_fails_only_its_group(value, description):
    table = make_ragged_table()
    row = get_row_label(table, "cy", 2)
    table.loc[row, "y"] = value
    with pytest.warns(UserWarning, match="1 of 6 subjects did not converge") as caught:
        fit = mle.fit(NORMAL, table, by="subject")
    assert len(caught) == 1
    assert f"'y' has {description} value in row {row} (subject cy)" in fit.failures["cy"]
    assert fit.table.status["cy"] == "failed"
    assert fit.table.loc["cy", ["mu", "sd", "mu_se", "loglik", "aic"]].isna().all()
    assert fit.table.mu.drop("cy").to_dict() == approx(
        make_ragged_table().groupby("subject").y.mean().drop("cy").to_dict()
    )


def test_fit_raises_if_no_group_is_valid():
    table = make_ragged_table()
    table.loc[table.groupby("subject").head(1).index, "y"] = np.nan
    with pytest.raises(mle.DataError, match=r"No group can be fitted.*'y' has a missing value"):
        mle.fit(NORMAL, table.assign(trial=1), by="subject")


def test_compare_warns_once_about_similar_keys():
    table = {"subject": ["ann"] * 4 + ["Ann"] * 4, "y": Y[:8]}
    with pytest.warns(UserWarning, match="separate groups") as caught:
        mle.compare({"free": NORMAL, "fixed": NORMAL.fix(mu=3)}, table, by="subject")
    assert len(caught) == 1
