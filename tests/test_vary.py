"""`Model.vary`: a parameter with one value for each level of a column."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import NORMAL, POSITIVE, REAL
from jax.scipy.stats import norm
from pytest import approx

import jaxmle as mle

TABLE = pd.DataFrame({"id": [1] * 4 + [2] * 2, "cue": list("ababaa"), "y": [1.0, 10.0, 3.0, 12.0, 5.0, 9.0]})
VARIED_MODEL = NORMAL.vary("mu", by="cue")


@pytest.mark.slow
def test_absent_level_is_nan_in_all_results_and_excluded_from_n_params():
    fit = mle.fit(VARIED_MODEL, TABLE, by="id")
    expected = np.array([[2, 11, 1, 3], [7, np.nan, 2, 2]])
    assert fit.table[["mu[a]", "mu[b]", "sd", "n_params"]].to_numpy() == approx(expected, nan_ok=True)
    assert fit.table.identified.all() and "mu[b]" in repr(fit)
    assert mle.evaluate(VARIED_MODEL, fit.params, TABLE, by="id") == approx(fit.loglik)
    assert mle.evaluate(VARIED_MODEL, fit.table, TABLE, by="id") == approx(fit.loglik)
    intervals = mle.confint(fit)
    assert intervals[["estimate", "lower", "upper"]].isna().sum(axis=1).tolist() == [0, 0, 0, 0, 3, 0]
    assert mle.derive(fit, lambda p: p["mu[b]"] - p["mu[a]"]).se.tolist() == approx([1, np.nan], nan_ok=True)
    assert mle.derive(fit, lambda p: p["mu[a]"]).se.to_numpy() == approx(fit.se["mu[a]"])
    with pytest.raises(mle.DataError, match="holds 'c'"):
        mle.fit(fit.model, TABLE.replace("b", "c"))


def test_fix_accepts_one_level_or_all_levels():
    one_level_fixed, all_levels_fixed = VARIED_MODEL.fix(**{"mu[b]": 0}), VARIED_MODEL.fix(mu=0)
    assert mle.evaluate(one_level_fixed, {"mu[a]": 0, "sd": 1}, TABLE) == approx(
        mle.evaluate(all_levels_fixed, {"sd": 1}, TABLE)
    )
    with pytest.raises(mle.ModelError, match=r"no level for the fixed 'mu\[c\]'"):
        mle.fit(VARIED_MODEL.fix(**{"mu[c]": 0}), TABLE)


def test_integer_levels_cast_to_float_by_empty_row_keep_their_names():
    table = pd.DataFrame({"cue": [*range(20), np.nan], "y": [*range(20), np.nan]})
    assert mle.evaluate(VARIED_MODEL, {f"mu[{k}]": k for k in range(20)} | {"sd": 1}, table) == approx(
        -10 * np.log(2 * np.pi)
    )


@pytest.mark.slow
def test_absent_level_contributes_no_prior():
    model = mle.Model(NORMAL.loglik, {"mu": mle.Param(prior=norm.logpdf), "sd": POSITIVE}).fix(sd=1)
    varied_table, plain_table = (mle.fit(m, TABLE, by="id").table for m in (model.vary("mu", by="cue"), model))
    columns = ["loglik", "logpost", "log_evidence"]
    assert varied_table.loc[2, columns].tolist() == approx(plain_table.loc[2, columns].tolist())


def compute_scan_loglik(p, d):
    return jax.lax.scan(lambda level, y: (level + p["mu"] * (y - level), -((y - level) ** 2)), 0.0, d["y"])[1]


@pytest.mark.parametrize(
    "loglik",
    [
        compute_scan_loglik,
        lambda p, d: jax.lax.scan(lambda last, y: (y, -((y - p["mu"] * last) ** 2)), 0.0, d["y"])[1].sum(),
        lambda p, d: -((d["y"] - jnp.cumsum(p["mu"] * d["y"])) ** 2),
    ],
    ids=["scan", "summed scan", "running total"],
)
def test_varying_stateful_model_raises_and_suggests_trial_model(loglik):
    with pytest.raises(mle.ModelError, match="TrialModel"):
        mle.fit(mle.Model(loglik, {"mu": REAL}).vary("mu", by="cue"), TABLE)


def test_vary_rejects_missing_level_and_varied_or_fixed_parameter():
    with pytest.raises(mle.DataError, match="'cue' has a missing value in row 0"):
        mle.fit(VARIED_MODEL, TABLE.assign(cue=[None, *"babaa"]))
    with pytest.raises(mle.ModelError, match="already varies"):
        VARIED_MODEL.vary("mu", by="id")
    with pytest.raises(mle.ModelError, match="fixed"):
        NORMAL.fix(mu=0).vary("mu", by="cue")
