"""`MLEstimator` in scikit-learn's pipelines, model selection and estimator checks."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from sklearn import config_context
from sklearn.base import is_regressor
from sklearn.ensemble import StackingRegressor, VotingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import estimator_checks_generator

import jaxmle as mle
from jaxmle.sklearn import MLEstimator


def predict_mean(p, d):
    return p["slope"] * d["x"].reshape(len(d["x"]), -1).mean(1)


def compute_loglik(p, d):
    return -((d["y"] - predict_mean(p, d)) ** 2)


LINEAR_MODEL = mle.Model(compute_loglik, {"slope": (-99, 99)}, predict=predict_mean)
RNG = np.random.default_rng(0)
X = pd.DataFrame({"g": np.tile(list("cab"), 8), "x": RNG.normal(size=24)}, index=RNG.permutation(24))
Y = X.g.map({"a": 1.0, "b": 2.0, "c": 3.0}) * X.x + RNG.normal(0, 0.1, 24)
WITHIN_GROUP_SPLITS = list(StratifiedKFold(2).split(X, X.g))
TRAIN_INDICES, TEST_INDICES = WITHIN_GROUP_SPLITS[0]
EXPECTED_SLOPES = ((X.x * Y).iloc[TRAIN_INDICES].groupby(X.g).sum() / (X.x**2).iloc[TRAIN_INDICES].groupby(X.g).sum())[
    X.g
].to_numpy()

#: Each new data shape triggers a compilation, so these select the checks whose data are rejected or that never fit.
QUICK_CHECK_KEYWORDS = (
    "clon",
    "tags",
    "repr",
    "in_init",
    "mixin",
    "sparse",
    "unfitted",
    "et_params",
    "complex",
    "empty",
    "fit1d",
)


def make_estimator():
    return MLEstimator(LINEAR_MODEL, by="g", starts=2)


def test_transform_predict_and_score_preserve_row_order():
    fitted = make_estimator().fit(X.iloc[TRAIN_INDICES], Y.iloc[TRAIN_INDICES])
    assert fitted.transform(X)[:, 0] == approx(EXPECTED_SLOPES)
    assert fitted.predict(X) == approx(EXPECTED_SLOPES * X.x.to_numpy())
    assert fitted.score(X.assign(y=Y).iloc[TEST_INDICES]) == approx(
        -((Y - EXPECTED_SLOPES * X.x) ** 2).iloc[TEST_INDICES].mean()
    )
    assert list(X) == ["g", "x"]


def test_pipeline_receives_estimates_as_features():
    pipeline = make_pipeline(make_estimator(), LinearRegression()).set_output(transform="pandas")
    pipeline.fit(X.iloc[TRAIN_INDICES], Y.iloc[TRAIN_INDICES])
    assert list(pipeline[-1].feature_names_in_) == ["slope"]
    assert len(np.unique(pipeline.predict(X))) == 3


def test_grid_search_selects_true_model():
    search = GridSearchCV(
        make_estimator(), {"model": [LINEAR_MODEL.fix(slope=2), LINEAR_MODEL]}, cv=WITHIN_GROUP_SPLITS, refit=False
    ).fit(X, Y)
    assert search.best_params_["model"] is LINEAR_MODEL
    assert search.best_score_ == approx(cross_val_score(make_estimator(), X, Y, cv=WITHIN_GROUP_SPLITS).mean())


def test_unseen_group_raises_and_suggests_stratified_folds():
    train_data = X.iloc[TRAIN_INDICES].assign(y=Y)
    with pytest.raises(mle.DataError, match=r"no estimate for g .*StratifiedKFold"):
        cross_val_score(make_estimator(), train_data, cv=GroupKFold(3), groups=train_data.g, error_score="raise")


def test_predict_requires_callable_model_predict():
    assert not hasattr(MLEstimator(mle.Model(compute_loglik, LINEAR_MODEL.params)), "predict")
    with pytest.raises(mle.ModelError, match="`predict`"):
        mle.Model(compute_loglik, LINEAR_MODEL.params, predict="mean")


def test_sklearn_estimator_checks_pass():
    checks = estimator_checks_generator(MLEstimator(LINEAR_MODEL, starts=2))
    quick_checks = [
        (instance, check)
        for instance, check in checks
        if any(keyword in check.func.__name__ for keyword in QUICK_CHECK_KEYWORDS)
    ]
    assert len(quick_checks) > 10
    for instance, check in quick_checks:
        check(instance)


def test_sample_weight_equals_repeated_rows():
    counts = np.arange(24) % 4
    rows = np.arange(24).repeat(counts)
    weighted, repeated = make_estimator().fit(X, Y, counts), make_estimator().fit(X.iloc[rows], Y.iloc[rows])
    assert weighted.predict(X) == approx(repeated.predict(X))
    assert weighted.score(X, Y, counts) == approx(repeated.score(X.iloc[rows], Y.iloc[rows]))
    assert weighted.score(X, Y) == approx(repeated.score(X, Y))
    assert weighted.score(X, Y, X.g != "a") == approx(repeated.score(X[X.g != "a"], Y[X.g != "a"]))


def test_estimator_is_regressor_only_if_model_predicts():
    assert is_regressor(make_estimator())
    assert not is_regressor(MLEstimator(mle.Model(compute_loglik, LINEAR_MODEL.params)))
    assert cross_val_score(make_estimator(), X, Y, cv=WITHIN_GROUP_SPLITS, scoring="r2").min() > 0.9


@pytest.mark.slow
def test_meta_estimators_route_sample_weight():
    x, y, weights = X[["x"]].to_numpy(), Y.to_numpy(), np.linspace(0.5, 3, 24)
    estimator, reference = MLEstimator(LINEAR_MODEL, starts=2), LinearRegression(fit_intercept=False)
    for ensemble in (VotingRegressor, partial(StackingRegressor, cv=2)):
        actual, expected = (ensemble([("a", each)]).fit(x, y, sample_weight=weights) for each in (estimator, reference))
        assert actual.predict(x) == approx(expected.predict(x))
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(estimator.set_fit_request(sample_weight=True).set_score_request(sample_weight=True))
        search = GridSearchCV(pipeline, {"mlestimator__seed": [0]}, cv=2).fit(x, y, sample_weight=weights)
    assert search.predict(x) == approx(reference.fit(x, y, weights).predict(x))
    training, test = slice(12, None), slice(12)
    errors = reference.fit(x[training], y[training], weights[training]).predict(x[test]) - y[test]
    assert search.cv_results_["split0_test_score"][0] == approx(-np.average(errors**2, weights=weights[test]))
