"""Declaring a model, fixing its parameters and evaluating it."""

import dataclasses
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import NORMAL, POSITIVE, REAL, Y, apply_per_subject, compute_normal_loglik, make_ragged_table
from pytest import approx
from scipy import stats

import jaxmle as mle
from jaxmle import Param

INVALID_SPECS = {
    "reversed": ((1, 0), "invalid bounds"),
    "nan bound": ((np.nan, 1), "invalid bounds"),
    "fixed at infinity": ((np.inf, np.inf), "invalid bounds"),
    "scalar": (0.5, "lower, upper"),
    "three numbers": ((0, 0.5, 1), "lower, upper"),
    "string bound": (("low", 1), "must be numbers"),
    "empty shape": (Param(shape=0), "shape"),
    "fractional shape": (Param(shape=1.5), "shape"),
    "mismatched bounds shape": (Param([0, 0, 0], 1, shape=2), "shape"),
    "negative on a log scale": (Param(-1, 1, log=True), "log scale"),
    "start outside": (Param(0, 1, start=2), "not within"),
    "start range outside": (Param(0, 1, start=(0.5, 2)), "not within"),
    "start range reversed": (Param(0, 1, start=(0.9, 0.1)), "range"),
    "infinite start": (Param(start=np.inf), "not within"),
}


@pytest.mark.parametrize(("spec", "message"), INVALID_SPECS.values(), ids=INVALID_SPECS)
def test_invalid_specification_error_names_the_parameter(spec, message):
    with pytest.raises(mle.ModelError, match=message) as exc_info:
        mle.Model(compute_normal_loglik, {"mu": REAL, "sd": spec})
    assert "'sd'" in str(exc_info.value)


@pytest.mark.parametrize(
    ("loglik", "params", "message"),
    [
        (None, {"mu": REAL}, "function"),
        (compute_normal_loglik, ["mu"], "dict"),
        (compute_normal_loglik, {1: REAL}, "strings"),
    ],
)
def test_malformed_model_is_rejected(loglik, params, message):
    with pytest.raises(mle.ModelError, match=message):
        mle.Model(loglik, params)


@pytest.mark.parametrize("name", ["loglik", "aic", "status", "n_obs", "n_hits", "log_evidence", "mu_se"])
def test_names_of_result_columns_are_reserved(name):
    with pytest.raises(mle.ModelError, match=f"Rename the parameter '{name}'"):
        mle.Model(compute_normal_loglik, {"mu": REAL, name: REAL})


def test_model_error_and_data_error_are_value_errors():
    assert issubclass(mle.ModelError, ValueError)
    assert issubclass(mle.DataError, ValueError)


def test_model_is_immutable():
    params = {"mu": REAL, "sd": POSITIVE}
    model = mle.Model(compute_normal_loglik, params)
    params["extra"] = REAL
    assert list(model.params) == ["mu", "sd"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.name = "other"
    with pytest.raises(TypeError):
        model.params["mu"] = (0, 1)


def test_evaluated_model_round_trips_through_pickle():
    model = NORMAL.fix(sd=2)
    expected = mle.evaluate(model, {"mu": 1}, {"y": Y})
    unpickled_model = pickle.loads(pickle.dumps(model))
    assert unpickled_model.name == model.name
    assert mle.evaluate(unpickled_model, {"mu": 1}, {"y": Y}) == expected


def test_fix_does_not_modify_the_original_model():
    assert NORMAL.fix(sd=2).params["sd"].is_fixed
    assert not NORMAL.params["sd"].is_fixed


@pytest.mark.parametrize(
    ("values", "message"),
    [({"sd": -1}, "outside its bounds"), ({"Mu": 0}, "Did you mean 'mu'"), ({"mu": [1, 2]}, "shape")],
)
def test_fix_rejects_invalid_values(values, message):
    with pytest.raises(mle.ModelError, match=message):
        NORMAL.fix(**values)


def test_evaluate_matches_scipy_in_double_precision():
    expected = stats.norm.logpdf(Y, 0.1, 1.7).sum()
    assert mle.evaluate(NORMAL, {"mu": 0.1, "sd": 1.7}, {"y": Y}) == approx(expected, rel=1e-14)


def test_evaluate_accepts_a_value_for_each_group():
    table = make_ragged_table()
    actual = mle.evaluate(NORMAL, {"mu": apply_per_subject(table, np.mean), "sd": 2}, table, by="subject")
    assert actual == approx(apply_per_subject(table, lambda y: stats.norm.logpdf(y, y.mean(), 2).sum()), rel=1e-13)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"mu": 0}, "no value for parameter 'sd'"),
        ({"mu": 0, "sd": 1, "tau": 1}, "no parameter 'tau'"),
        ({"mu": [0, 1], "sd": 1}, "'mu' must have shape"),
    ],
)
def test_evaluate_rejects_invalid_parameters(params, message):
    with pytest.raises(mle.ModelError, match=message):
        mle.evaluate(NORMAL, params, {"y": Y})


INVALID_LIKELIHOODS = {
    "numpy": (lambda p, d: np.exp(p["rate"]) * d["y"], "jax.numpy"),
    "python if": (lambda p, d: d["y"] if p["rate"] > 0 else -d["y"], "jnp.where"),
    "boolean index": (lambda p, d: p["rate"] * d["y"][d["y"] > 0], "jnp.where"),
    "misspelled parameter": (lambda p, d: p["rates"] * d["y"], "Did you mean 'rate'"),
    "no return": (lambda p, d: None, "NoneType"),
    "tuple": (lambda p, d: (p["rate"], d["y"]), "tuple"),
    "complex": (lambda p, d: 1j * p["rate"] * d["y"], "real numbers"),
    "outer product": (lambda p, d: p["rate"] * jnp.outer(d["y"], d["y"]), r"9 rows.*\(9, 9\)"),
}


@pytest.mark.parametrize(("loglik", "message"), INVALID_LIKELIHOODS.values(), ids=INVALID_LIKELIHOODS)
def test_invalid_likelihood_error_gives_cause_or_remedy(loglik, message):
    with pytest.raises(mle.ModelError, match=message):
        mle.fit(mle.Model(loglik, {"rate": (0, 1)}), {"y": Y})


def test_sum_over_an_accidental_outer_broadcast_is_rejected():
    model = mle.Model(lambda p, d: -jnp.sum((d["y"] - p["b"] * d["x"]) ** 2), {"b": REAL})
    with pytest.raises(mle.ModelError, match="broadcast"):
        mle.fit(model, {"y": Y, "x": Y[:, None]})


def test_fit_rejects_a_function_in_place_of_a_model():
    with pytest.raises(mle.ModelError, match="Expected a Model"):
        mle.fit(compute_normal_loglik, {"y": Y})
