"""Mask columns in any storage, empty rows, and the count of observations that are not masked."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from jax import lax
from jax.scipy import stats
from pytest import approx

import jaxmle as mle
from jaxmle.problem import make_problem, masked_terms

Y = np.array([0.5, 40.0, 2.0, 3.5, 70.0, 1.5])
MISSED = np.array([0, 1, 0, 0, 1, 0])
LATE = np.array([0, 1, 1, 0, 0, 0])
TERMS = -((Y - 1) ** 2)
TABLE = pd.DataFrame({"y": Y, "missed": MISSED, "late": LATE})


def make_model(loglik):
    return mle.Model(loglik, {"m": (-99, 99)})


def compute_terms(p, d):
    return -((d["y"] - p["m"]) ** 2)


def compute_masked_terms(p, d):
    return jnp.where(~d["missed"], compute_terms(p, d), 0)


def evaluate_at_one(model, data, by=None):
    return mle.evaluate(model, {"m": 1.0}, data, by=by)


def scan_rows(compute_row):
    return lambda p, d: lax.scan(lambda _, row: (None, compute_row(p, row)), None, d)[1]


def test_inverted_mask_is_independent_of_storage_and_of_earlier_tables():
    model, booleans = make_model(compute_masked_terms), TABLE.astype({"missed": bool})
    tables = [
        TABLE,
        booleans,
        TABLE.astype(float),
        TABLE.astype({"missed": "uint8"}),
        booleans.convert_dtypes().reindex(range(7)),
        booleans.astype(str),
        pd.read_csv(io.StringIO(booleans.to_csv(index=False) + ",,\n")),
        pl.DataFrame(booleans.to_dict("list")),
    ]
    assert [evaluate_at_one(model, table) for table in tables] == approx([TERMS @ (1 - MISSED)] * len(tables))


#: Each likelihood, with the weight that it gives to each of `TERMS`.
MASK_FORMS = {
    "and": (lambda p, d: compute_terms(p, d) * (~d["missed"] & ~d["late"]), (1 - MISSED) * (1 - LATE)),
    "or": (lambda p, d: jnp.where(~(d["missed"] | (d["y"] < 1)), compute_terms(p, d), 0), (1 - MISSED) * (Y >= 1)),
    "number": (lambda p, d: compute_terms(p, d) * (~d["missed"] + ~d["late"] + d["late"]), 2 - MISSED),
    "index": (lambda p, d: compute_terms(p, d) * ~d["late"] * jnp.array([2.0, 5.0])[d["late"]], 2 * (1 - LATE)),
    "scan": (scan_rows(compute_masked_terms), 1 - MISSED),
    "cond": (scan_rows(lambda p, d: lax.cond(d["y"] > 1, compute_masked_terms, compute_terms, p, d)), 1 - MISSED),
    "jit": (jax.jit(compute_masked_terms), 1 - MISSED),
    "where argument and index": (
        lambda p, d: jnp.sum(compute_terms(p, d) * jnp.array([1.0, 3.0])[d["late"]], where=~d["missed"]),
        (1 - MISSED) * (1 + 2 * LATE),
    ),
}


@pytest.mark.parametrize(("loglik", "weights"), MASK_FORMS.values(), ids=MASK_FORMS)
def test_logical_operators_on_mask_columns(loglik, weights):
    for dtype in (int, bool, float):
        table = TABLE.astype({"missed": dtype, "late": dtype})
        assert evaluate_at_one(make_model(loglik), table) == approx(TERMS @ weights)


def test_trial_model_inverts_integer_mask():
    def run_trial(p, state, t):
        t.choice("choice", jnp.array([0.0, p["m"] * ~t["missed"]]))

    model = mle.TrialModel(run_trial, {"m": (-9, 9)}, task=mle.Task(responses={"choice": ["L", "R"]}))
    assert evaluate_at_one(model, TABLE.assign(choice="L")) == approx(-np.logaddexp(0, 1 - MISSED).sum())


@pytest.mark.parametrize("name", ["and", "or", "scan", "where argument and index"])
def test_mask_that_holds_two_raises(name):
    with pytest.raises(mle.DataError, match=r"'missed' holds 2\.0 in row 1, but the likelihood requires a boolean"):
        evaluate_at_one(make_model(MASK_FORMS[name][0]), TABLE.assign(missed=2 * MISSED))


def test_bit_fields_keep_bitwise_operators():
    model = make_model(lambda p, d: p["m"] * ((d["bits"] & 4) + (d["bits"] & ~(1 << d["shift"]))))
    assert evaluate_at_one(model, {"bits": [7, 2], "shift": [1, 0]}) == 4 + 5 + 2


@pytest.mark.parametrize("select", [lambda d: d["late"], lambda d: ~d["missed"]])
def test_boolean_selection_of_rows_raises(select):
    with pytest.raises(mle.ModelError, match=r"jnp\.where"):
        evaluate_at_one(make_model(lambda p, d: compute_terms(p, d)[select(d)].sum()), TABLE.astype({"late": bool}))


def test_host_functions_can_invert_and_index_with_a_mask():
    bounds = {"m": (0, lambda d: d["y"][~d["missed"]].max())}
    model = mle.Model(compute_masked_terms, bounds, n_obs=lambda d: (~d["missed"] & ~d["late"]).sum())
    problem = make_problem(model, TABLE, None)
    assert (problem.upper.item(), problem.n_obs.item()) == (3.5, 3)


def test_solve_inverts_integer_mask():
    model = make_model(compute_masked_terms)
    solve_masked = jax.jit(lambda missed: mle.solve(model, {"y": Y, "missed": missed}, starts=2))
    assert solve_masked(MISSED).params["m"] == approx(Y[MISSED == 0].mean(), rel=1e-4)
    assert not solve_masked(2 * MISSED).converged


def test_solve_accepts_polars_frame():
    frame = pl.DataFrame(TABLE.assign(note="text").to_dict("list"))
    solution = jax.jit(lambda: mle.solve(make_model(compute_masked_terms), frame, starts=2))()
    assert solution.params["m"] == approx(Y[MISSED == 0].mean(), rel=1e-4)


# Empty rows

SERIES = np.array([np.nan, 1.0, 2.5, np.nan, np.nan, 4.0, 6.5, np.nan])


def compute_trend_terms(p, d):
    return jnp.where(jnp.isnan(d["y"]), 0, -((d["y"] - p["m"] * jnp.arange(len(d["y"]))) ** 2))


TREND_MODEL = make_model(compute_trend_terms)
TIMED_SERIES = pd.DataFrame({"y": SERIES, "time": range(8)})
SERIES_TABLES = {
    "one column": ({"y": SERIES}, None),
    "unused column": (TIMED_SERIES, None),
    "empty column": ({"y": SERIES, "note": [None] * 8}, None),
    "column with the same missing rows": ({"y": SERIES, "unused": 2 * SERIES}, None),
    "key in the index": (pd.DataFrame({"y": SERIES}, pd.Index(["a"] * 8, name="id")), "id"),
    "separator rows": (TIMED_SERIES.reindex([-1, 0, 1, -2, *range(2, 10)]), None),
    "separator rows with a key": (TIMED_SERIES.assign(id="a").reindex([-1, 0, 1, -2, *range(2, 10)]), "id"),
}


@pytest.mark.parametrize(("table", "by"), SERIES_TABLES.values(), ids=SERIES_TABLES)
def test_missing_observations_keep_their_rows(table, by):
    assert evaluate_at_one(TREND_MODEL, table, by) == approx(-np.nansum((SERIES - np.arange(8)) ** 2))


def test_empty_row_is_dropped_if_the_model_needs_a_covariate_there():
    model = make_model(lambda p, d: jnp.nan_to_num(d["y"]) * p["m"] - d["x"] ** 2)
    assert evaluate_at_one(model, {"y": [1.0, np.nan, 2.0], "x": [1.0, np.nan, 3.0]}) == -7


def test_lone_series_is_not_joined_across_missing_values():
    model = make_model(lambda p, d: -((d["y"][1:] - p["m"] * d["y"][:-1]) ** 2))
    with pytest.raises(mle.DataError, match="'y' has a missing value in row 3"):
        evaluate_at_one(model, {"y": SERIES})
    assert evaluate_at_one(model, {"y": [1.0, 3.0, np.nan]}) == -4


def test_missed_trial_in_an_empty_row_reaches_on_miss():
    def run_trial(p, state, t):
        t.choice("choice", jnp.array([0.0, p["m"] * state]))
        return state

    task = mle.Task(responses={"choice": ["L", "R"]})
    model = mle.TrialModel(run_trial, {"m": (-9, 9)}, task=task, init=lambda p: 0.0, on_miss=lambda p, s, t: s + 1)
    assert evaluate_at_one(model, {"choice": ["L", None, "L"]}) == approx(-np.logaddexp(0, [0, 1]).sum())


def test_compare_accepts_models_that_keep_different_empty_rows():
    comparison = mle.compare({"trend": TREND_MODEL, "mean": make_model(compute_terms)}, {"y": SERIES}, starts=2)
    assert [fit.table.n_obs.item() for fit in comparison.fits.values()] == [4, 4]


# Observation counts


def compute_hidden_markov_terms(p, d):
    def update_filter(prediction, y):
        joint = prediction * jnp.where(jnp.isnan(y), 1, stats.cauchy.pdf(y, jnp.array([0, p["m"]])))
        return joint / joint.sum() @ jnp.array([[0.7, 0.3], [0.1, 0.9]]), jnp.log(joint.sum())

    return lax.scan(update_filter, jnp.array([0.3, 0.7]), d["gappy"])[1]


def accumulate_masked_terms(p, d):
    return lax.scan(lambda total, row: (total + compute_masked_terms(p, row), None), 0.0, d)[0]


MASKED_LOGLIKS = {
    "where": compute_masked_terms,
    "sum": lambda p, d: compute_masked_terms(p, d).sum(),
    "accumulator": accumulate_masked_terms,
    "skipped accumulation": lambda p, d: lax.scan(
        lambda total, row: (jnp.where(row["missed"], total, total + compute_terms(p, row)), None), 0.0, d
    )[0],
    "product": lambda p, d: (1 - d["missed"]) * compute_terms(p, d),
    "sum of products": lambda p, d: (1 - d["missed"]) * compute_terms(p, d) - (1 - d["missed"]) * p["m"] ** 2,
    "inner product": lambda p, d: (1 - d["missed"]) @ compute_terms(p, d),
    "sum with a penalty": lambda p, d: compute_masked_terms(p, d).sum() / 2 - p["m"] ** 2,
    "code": lambda p, d: (d["y"] < 30) * compute_terms(p, d),
    "isnan": lambda p, d: jnp.where(jnp.isnan(d["gappy"]), 0, -((d["gappy"] - p["m"]) ** 2)).sum(),
    "cond": scan_rows(lambda p, d: lax.cond(d["missed"], lambda: 0.0, lambda: compute_terms(p, d))),
    "hidden Markov model": compute_hidden_markov_terms,
}


@pytest.mark.parametrize("loglik", MASKED_LOGLIKS.values(), ids=MASKED_LOGLIKS)
def test_masked_terms_are_not_observations(loglik):
    table = TABLE.assign(gappy=np.where(MISSED, np.nan, Y))
    ragged_table = pd.concat([table.assign(id=0), table.head(5).assign(id=1)])
    assert make_problem(make_model(loglik), ragged_table, "id").n_obs.tolist() == [4, 3]


def test_saturated_term_is_an_observation():
    model = mle.Model(lambda p, d: (1 - d["missed"]) * jax.nn.log_sigmoid(p["m"] * (d["y"] - 1)), {"m": (50, 99)})
    assert make_problem(model, TABLE, None).n_obs.tolist() == [4]


def compute_probability(p):
    return jax.nn.sigmoid(p["m"])


UNMASKED_LOGLIKS = {
    "normal": lambda p, d: stats.norm.logpdf(d["y"], p["m"] * d["late"]),
    "Poisson": lambda p, d: stats.poisson.logpmf(d["late"], jnp.exp(p["m"])),
    "Poisson with an exposure": lambda p, d: d["late"] * p["m"] - d["y"] * jnp.exp(p["m"]),
    "Bernoulli": lambda p, d: stats.bernoulli.logpmf(d["late"], compute_probability(p)),
    "binomial": lambda p, d: stats.binom.logpmf(d["late"], 3, compute_probability(p)),
    "complementary factors": lambda p, d: (
        d["late"] * jnp.log(compute_probability(p)) + (1 - d["late"]) * jnp.log1p(-compute_probability(p))
    ),
    "censored": lambda p, d: jnp.where(d["late"], stats.norm.logsf(d["y"], p["m"]), stats.norm.logpdf(d["y"], p["m"])),
    "mean": lambda p, d: compute_terms(p, d).mean(),
}


@pytest.mark.parametrize("loglik", UNMASKED_LOGLIKS.values(), ids=UNMASKED_LOGLIKS)
def test_likelihood_without_mask_is_counted_without_evaluation(loglik, monkeypatch):
    monkeypatch.delattr(masked_terms, "evaluate_terms")
    assert make_problem(make_model(loglik), TABLE, None).n_obs.tolist() == [6]


def test_binary_column_can_index_one_entry_of_each_row():
    def compute_loglik(p, d):
        logits = jnp.stack([0 * d["x"], p["b"] * d["x"]], axis=1)
        return jax.nn.log_softmax(logits)[jnp.arange(len(logits)), d["y"]]

    data = {"x": np.ones(40), "y": np.arange(40) % 4 > 0}
    assert mle.fit(mle.Model(compute_loglik, {"b": (-5, 5)}), data).params["b"] == approx(np.log(3))
