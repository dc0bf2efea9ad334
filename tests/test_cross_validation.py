"""Held-out log-likelihoods from `cross_validate` and `score`."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import NORMAL, compute_normal_loglik, make_ragged_table
from pytest import approx
from scipy import stats

import jaxmle as mle
from jaxmle import models


def compute_expected_loglik(train, test):
    return stats.norm.logpdf(test, np.mean(train), np.std(train)).sum()


def test_folds_from_column_match_closed_form():
    data = make_ragged_table().assign(
        day=lambda t: np.array(["mon", "tue", "wed"])[t.groupby("subject").cumcount() % 3]
    )
    scores = mle.cross_validate(NORMAL, data, by="subject", folds="day")
    assert len(scores) == 18
    for row in scores.itertuples():
        rows = data[data.subject == row.subject]
        assert row.loglik == approx(
            compute_expected_loglik(rows.y[rows.day != row.fold], rows.y[rows.day == row.fold]), rel=1e-6
        )


def test_random_folds_are_balanced_and_independent_of_other_groups():
    data = make_ragged_table()
    scores = mle.cross_validate(NORMAL, data, by="subject")
    fold_sizes = scores.groupby("subject").n_obs
    assert fold_sizes.sum().to_dict() == data.subject.value_counts().to_dict()
    assert (fold_sizes.max() - fold_sizes.min()).max() == 1
    subset_scores = mle.cross_validate(NORMAL, data[data.subject != "ann"], by="subject")
    assert subset_scores.loglik.tolist() == approx(scores.loglik[scores.subject != "ann"].tolist())
    assert mle.cross_validate(NORMAL, data, by="subject", seed=1).loglik.sum() != approx(scores.loglik.sum())


@pytest.mark.slow
def test_forward_folds_score_later_trials_with_state_from_all_earlier_trials():
    model = models.delta()
    data = mle.simulate(model, models.design(2, 90), params={"alpha": 0.3, "beta": 2}, by="subject")
    scores = mle.cross_validate(model, data, by="subject", folds="forward", steps=2).query("fold == 2")
    early_fit = mle.fit(model, data[data.trial <= 60], by="subject")
    expected = mle.evaluate(model, early_fit.params, data, by="subject") - early_fit.loglik
    assert scores.loglik.to_numpy() == approx(expected, abs=1e-5)
    late_scores = mle.score(early_fit, data.assign(late=data.trial > 60), where="late")
    assert late_scores.loglik.to_numpy() == approx(expected)
    assert late_scores.n_obs.tolist() == scores.n_obs.tolist() == [30, 30]


def test_zero_likelihood_fold_scores_negative_infinity_and_warns():
    bernoulli_model = mle.Model(lambda p, d: jnp.log(jnp.where(d["y"] == 1, p["w"], 1 - p["w"])), {"w": (0, 1)})
    with pytest.warns(UserWarning, match="1 of 4 folds.*likelihood of zero"):
        scores = mle.cross_validate(bernoulli_model, {"y": [0, 0, 0, 1], "fold": range(4)}, folds="fold")
    assert scores.loglik.tolist() == approx([np.log(2 / 3)] * 3 + [-np.inf])


def test_scalar_loglik_raises():
    with pytest.raises(mle.ModelError, match="one term per row"):
        mle.cross_validate(
            mle.Model(lambda p, d: compute_normal_loglik(p, d).sum(), NORMAL.params), make_ragged_table(), by="subject"
        )


def test_score_joins_new_data_by_key():
    data, new_data = make_ragged_table(), pd.DataFrame({"subject": ["flo", "bo"], "y": [1.0, 2.0]})
    fit = mle.fit(NORMAL, data, by="subject")
    assert mle.score(fit, new_data).loglik["flo"] == approx(
        compute_expected_loglik(data.y[data.subject == "flo"], [1.0])
    )
    with pytest.raises(mle.DataError, match="subject gus"):
        mle.score(fit, new_data.replace("bo", "gus"))


def test_loglik_with_fewer_terms_than_rows_raises():
    paired_model = mle.Model(lambda p, d: compute_normal_loglik(p, d).reshape(-1, 2).sum(1), NORMAL.params)
    with pytest.raises(mle.ModelError, match="4 terms for 8 rows"):
        mle.cross_validate(paired_model, {"y": np.arange(8.0)})


def test_named_index_levels_are_treated_as_columns():
    data = make_ragged_table().assign(day=lambda t: t.groupby("subject").cumcount() % 2)
    column_scores, index_scores = (
        mle.cross_validate(NORMAL, t, "subject", "day") for t in (data, data.set_index(["subject", "day"]))
    )
    pd.testing.assert_frame_equal(column_scores, index_scores)
