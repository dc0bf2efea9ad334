"""Rejection of input that would otherwise give a plausible but incorrect fit."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from pytest import approx

import jaxmle as mle

LEAST_SQUARES_MODEL = mle.Model(lambda p, d: -((d["y"] - p["a"]) ** 2), {"a": (None, None)})


def compute_one_hot_loglik(p, d):
    return jax.nn.one_hot(d["code"], 2) @ jnp.log(jnp.array([p["a"], 1 - p["a"]]))


def compute_switch_loglik(p, d):
    return jax.vmap(lambda code: jax.lax.switch(code, [jnp.log, lambda a: jnp.log(1 - a)], p["a"]))(d["code"])


@pytest.mark.parametrize("loglik", [compute_one_hot_loglik, compute_switch_loglik])
def test_one_based_code_out_of_bounds_raises(loglik):
    model = mle.Model(loglik, {"a": (0, 1)})
    assert mle.evaluate(model, {"a": 0.2}, {"code": [0, 0, 1]}) == approx(np.log(0.2 * 0.2 * 0.8))
    with pytest.raises(mle.DataError, match="row 2, column 'code' is 2"):
        mle.evaluate(model, {"a": 0.2}, {"code": [1, 1, 2]})


def test_negative_one_hot_code_contributes_zero():
    assert mle.evaluate(mle.Model(compute_one_hot_loglik, {"a": (0, 1)}), {"a": 0.2}, {"code": [0, -1, 1]}) == approx(
        np.log(0.16)
    )


def test_missing_value_compared_with_interior_code_raises():
    model = mle.Model(lambda p, d: -((d["y"] - p["a"] * (d["code"] == 1)) ** 2), {"a": (-9, 9)})
    with pytest.raises(mle.DataError, match="'code' has a missing value in row 3"):
        mle.fit(model, {"y": [1.0, 2, 3, 4], "code": [0, 1, 2, np.nan]})


def test_large_integer_keys_stay_distinct_or_raise():
    columns = {"id": [2**60, 2**60 + 1, None], "y": [1.0, 2.0, None]}
    nullable_frame = pd.DataFrame({"id": pd.array(columns["id"], "Int64"), "y": columns["y"]})
    assert mle.evaluate(LEAST_SQUARES_MODEL, {"a": 0}, nullable_frame, by="id") == approx([-1, -4])
    assert mle.evaluate(LEAST_SQUARES_MODEL, {"a": 0}, pl.DataFrame(columns), by="id") == approx([-1, -4])
    with pytest.raises(mle.DataError, match="too long"):
        mle.evaluate(LEAST_SQUARES_MODEL, {"a": 0}, pd.DataFrame(columns), by="id")


def test_grouped_loglik_that_reads_no_column_raises():
    y = np.arange(4.0)
    with pytest.raises(mle.ModelError, match="reads no column"):
        mle.fit(mle.Model(lambda p, d: -((y - p["a"]) ** 2), {"a": (-9, 9)}), {"y": y, "id": [1, 1, 2, 2]}, by="id")


def test_callback_without_x64_raises():
    model = mle.Model(lambda p, d: jax.pure_callback(np.cos, d["y"], d["y"] - p["a"]), {"a": (0, 1)})
    with pytest.raises(mle.ModelError, match="jax_enable_x64"):
        mle.fit(model, {"y": [0.5]})


def test_callback_is_named_if_the_native_backend_is_required():
    model = mle.Model(lambda p, d: jax.pure_callback(np.cos, d["y"], d["y"] - p["a"]), {"a": (0, 1)})
    with pytest.raises(mle.ModelError, match="pure_callback"):
        mle.fit(model, {"y": [0.5]}, backend="native")
