"""A `TrialModel` matches a reference Python loop, for any missing values and labels in the table."""

import io
import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from jax.scipy.stats import norm
from pytest import approx
from scipy.special import log_softmax

import jaxmle as mle

TRUE_PARAMS = {"alpha": 0.5, "beta": 2.0}
BOUNDS = {"alpha": (0, 1), "beta": (0, 20)}
TASK = mle.Task({"choice": list("ABC")}, outcomes={"reward": None}, missing=[-1, "late"])
OFFER_TASK = replace(TASK, offered={"choice": ["left", "right"]}, all_offered=["any"])


def run_delta_trial(p, q, t):
    choice = t.choice("choice", p["beta"] * q)
    return q.at[choice].add(p["alpha"] * (t.outcome("reward") - q[choice]))


def make_initial_values(p):
    return jnp.zeros(3)


def make_model(run_trial=run_delta_trial, task=TASK, **options):
    return mle.TrialModel(run_trial, BOUNDS, task=task, init=make_initial_values, **options)


def compute_expected_loglik(table):
    total, q, block = 0.0, None, None
    for row in table.itertuples():
        q, block = q if row.block == block else np.zeros(3), row.block
        if row.choice in list("ABC"):
            options = list("ABC") if row.left == "any" else sorted({row.left, row.right} & set("ABC"))
            total += log_softmax([2 * q["ABC".index(option)] for option in options])[options.index(row.choice)]
            k = "ABC".index(row.choice)
            q[k] += 0.5 * (row.reward - q[k])
    return total


OFFER_MODEL = make_model(task=OFFER_TASK, reset="block")
TRIAL_STRATEGY = st.tuples(
    st.sampled_from([("A", "A", "B"), ("B", "C", "B"), ("C", "C", "A"), ("B", "any", "any"), ("A", "A", None)]),
    st.sampled_from(["made", "made", None, -1, "late"]),
    st.sampled_from([-1.0, 0.0, 2.5]),
    st.sampled_from(["one", "two"]),
)


@given(st.lists(TRIAL_STRATEGY, min_size=8, max_size=8))
def test_loglik_matches_reference_for_any_missing_values_offers_and_blocks(trials):
    # `evaluate` raises unless a response is scored, which takes a choice among at least two options.
    assume(any(status == "made" and None not in choice_and_offer for choice_and_offer, status, *_ in trials))
    # These rows make every generated table compile to the same program.
    fixed_rows = [("A", "A", None, 1.0, "one"), (None, "A", "B", np.nan, "one")]
    rows = [
        (choice if response_status == "made" else response_status, *offer, reward, block)
        for (choice, *offer), response_status, reward, block in trials
    ]
    table = pd.DataFrame(rows + fixed_rows, columns=["choice", "left", "right", "reward", "block"])
    assert mle.evaluate(OFFER_MODEL, TRUE_PARAMS, table) == approx(compute_expected_loglik(table))


@pytest.mark.slow
def test_ragged_subjects_match_reference_and_n_obs_excludes_forced_and_missed_trials():
    rng = np.random.default_rng(0)
    pairs = np.array([rng.permutation(list("ABC"))[:2] for _ in range(90)])
    table = pd.DataFrame({"id": rng.integers(4, size=90), "left": pairs[:, 0], "right": pairs[:, 1], "block": 1})
    table = table.assign(choice=np.where(rng.random(90) < 0.5, table.left, table.right), reward=rng.normal(size=90))
    assert mle.evaluate(OFFER_MODEL, TRUE_PARAMS, table, by="id") == approx(
        [compute_expected_loglik(rows) for _, rows in table.groupby("id")]
    )

    table.loc[table.id == 3, "choice"] = "late"
    table.loc[table.index[table.id == 0][:5], ["choice", "left", "right"]] = "A"
    with pytest.warns(UserWarning, match="no scored response for id 3"):
        fit = mle.fit(OFFER_MODEL, table, by="id")
    assert fit.table.n_obs.tolist() == (table.groupby("id").size() * [1, 1, 1, 0] - [5, 0, 0, 0]).tolist()


def test_numeric_labels_match_float_and_text_columns():
    model = make_model(task=replace(TASK, responses={"choice": [1, 2, 3]}))
    integer_loglik = mle.evaluate(model, TRUE_PARAMS, {"choice": [1, -1, 1, 3], "reward": [1, 0, -1, 0]})
    assert integer_loglik == approx(np.log(1 / 3) + log_softmax([1, 0, 0])[0] + log_softmax([-0.5, 0, 0])[2])
    for csv_rows in ("1.0,1\n,\n,0\n1.0,-1\n3.0,0", " 1,1\nlate,late\n1 ,-1\n3,0\n,"):
        assert mle.evaluate(model, TRUE_PARAMS, pd.read_csv(io.StringIO(f"choice,reward\n{csv_rows}"))) == approx(
            integer_loglik
        )


@pytest.mark.parametrize(("partial", "first_response_count"), [(True, 3), (False, 2)])
def test_partial_trial_scores_earlier_responses_and_preserves_state(partial, first_response_count):
    def run_trial(p, state, t):
        t.choice("first", jnp.array([p["beta"], 0.0]))
        room = t.outcome("room")
        t.response("time", lambda time: norm.logpdf(jnp.log(time), room + state), jax.random.exponential)
        return state + p["alpha"]

    labels = {"room": ["red", "blue"]}
    task = mle.Task(
        {"first": [1, 2], "time": None}, outcomes={"room": None}, labels=labels, missing=-1, partial=partial
    )
    table = {"first": [1, -1, 1, 1], "room": ["red", -1, -1, "blue"], "time": [1, -1, -1, 1]}
    model = mle.TrialModel(run_trial, BOUNDS, task=task, init=lambda p: 0.0)
    fit = mle.fit(model.fix(beta=2), table)
    assert fit.loglik == approx(first_response_count * log_softmax([2, 0])[0] - np.log(2 * np.pi) - 0.5, abs=1e-6)
    assert fit.table.n_obs.item() == first_response_count + 2


def test_on_miss_first_flag_outcome_default_and_scored_mask_combine():
    def run_trial(p, q, t):
        choice = t.choice("choice", p["beta"] * q)
        return q.at[choice].add(jnp.where(t.first, 10, t.outcome("reward", default=0.25)))

    model = make_model(run_trial, replace(TASK, scored=lambda t: t["test"] == 1), on_miss=lambda p, q, t: q / 2)
    table = {"choice": [None, "A", None, "B", "C"], "reward": [0, 1, 0, np.nan, 0], "test": [0, 0, 0, 0, 1]}
    assert mle.evaluate(model, TRUE_PARAMS, table) == approx(log_softmax([10, 0.5, 0])[2])


def test_trial_model_is_picklable_after_vary_and_fix():
    model = pickle.loads(pickle.dumps(OFFER_MODEL.vary("alpha", by="block").fix(beta=2)))
    table = pd.DataFrame({"choice": "A", "left": "A", "right": "B", "reward": [1.0, 0.0], "block": "one"})
    assert mle.evaluate(model, {"alpha": 0.5}, table) == approx(compute_expected_loglik(table))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"choice": ["A", "a"]}, "'choice' holds 'a' in row 1"),
        ({"choice": ["A", "C"]}, "'choice' holds 'C' in row 1, which was not offered"),
        ({"right": ["B", 0]}, "'right' holds 0 in row 1"),
        ({"left": None, "right": None}, "offer no option"),
        ({"reward": [1, np.nan]}, r"'reward' has a missing value in row 1, after a response.*default="),
        ({"block": [1, np.nan]}, "'block' has a missing value in row 1"),
    ],
)
def test_invalid_table_raises(overrides, message):
    table = {"choice": ["A", "B"], "left": ["A", "A"], "right": ["B", "B"], "reward": [1, 0], "block": [1, 1]}
    with pytest.raises(mle.DataError, match=message):
        mle.fit(OFFER_MODEL, pd.DataFrame(table | overrides))


@pytest.mark.parametrize("column", ["choice", "reward"])
def test_missing_column_error_suggests_similar_name(column):
    with pytest.raises(mle.DataError, match=f"no column '{column}'. Did you mean '{column.title()}'"):
        mle.fit(make_model(), pd.DataFrame({"choice": ["A"], "reward": [1]}).rename(columns={column: column.title()}))


@pytest.mark.parametrize(
    ("run_trial", "message"),
    [
        (lambda p, q, t: q.at[t.choice("choice", q + t["reward"])].add(1), r"t\['reward'\] before it has happened"),
        (lambda p, q, t: q, "never takes 'choice'"),
        (lambda p, q, t: q.at[t.choice("choice", q[:2])].add(1), "each of its 3 labels"),
        (lambda p, q, t: q.at[t.choice("choose", q)].add(1), "no 'choose' among its responses"),
        (lambda p, q, t: run_delta_trial(p, run_delta_trial(p, q, t), t), "twice"),
        (lambda p, q, t: [run_delta_trial(p, q, t), None][1], "must return a state like"),
    ],
)
def test_invalid_trial_function_raises(run_trial, message):
    with pytest.raises(mle.ModelError, match=message):
        mle.fit(make_model(run_trial), {"choice": ["A"], "reward": [1]})


@pytest.mark.parametrize(
    "options",
    [{"responses": ["choice"]}, {"missing": ["A"]}, {"offered": {"reward": ["x"]}}, {"outcomes": {"reward": 1}}],
    ids=str,
)
def test_invalid_task_raises(options):
    with pytest.raises(mle.ModelError):
        replace(TASK, **options)
