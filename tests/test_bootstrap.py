import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import NORMAL, REAL
from jax.scipy.stats import norm
from pytest import approx

import jaxmle as mle

Y = np.random.default_rng(0).normal(3, 2, 20)


def compute_autoregression_loglik(p, d):
    return jax.lax.scan(lambda previous_y, y: (y, norm.logpdf(y, p["rho"] * previous_y)), 0.0, d["y"])[1]


def simulate_autoregression(key, p, d):
    return {
        "y": jax.lax.scan(
            lambda previous_y, noise: (p["rho"] * previous_y + noise,) * 2, 0.0, jax.random.normal(key, d["y"].shape)
        )[1]
    }


def test_rows_are_resampled_within_groups_independently_of_other_groups():
    data = pd.DataFrame({"id": ["b", "a"] * 15 + ["b"] * 5, "y": np.r_[np.c_[Y[:15], 100 + Y[:15]].ravel(), Y[15:]]})
    fit = mle.fit(NORMAL, data, by="id")
    refits = mle.bootstrap(fit, 1000)
    assert list(refits) == ["id", "draw", "mu", "sd", "loglik", "status"]
    assert refits.groupby("id").mu.mean().to_numpy() == approx(fit.params["mu"], abs=0.05)
    assert refits.groupby("id").mu.std().to_numpy() == approx(fit.se["mu"], rel=0.07)
    single_group_refits = mle.bootstrap(mle.fit(NORMAL, data[data.id == "b"], by="id"), 10)
    assert single_group_refits.mu.to_numpy() == approx(refits[refits.id == "b"].mu[:10].to_numpy())
    assert mle.bootstrap(fit, 1000, seed=1).mu[0] != refits.mu[0]

    intervals = mle.confint(fit, 0.9, "bootstrap").set_index(["id", "param"])
    assert list(intervals.loc["a", "mu"][["lower", "upper"]]) == approx(list(refits.mu[:1000].quantile([0.05, 0.95])))


@pytest.mark.slow
def test_sequential_model_uses_parametric_bootstrap_and_rejects_resampling():
    model = mle.Model(compute_autoregression_loglik, {"rho": (-1, 1)}, simulate=simulate_autoregression)
    fit = mle.fit(model, {"y": np.random.default_rng(0).normal(size=200)})
    refits = mle.bootstrap(fit, 500)
    assert [refits.rho.mean(), refits.rho.std()] == approx([fit.params["rho"], 200**-0.5], abs=0.008)
    with pytest.raises(mle.ModelError, match=r"sequential.*parametric"):
        mle.bootstrap(fit, 10, parametric=False)


@pytest.mark.slow
def test_replicates_do_not_switch_to_a_symmetric_maximum():
    model = mle.Model(lambda p, d: norm.logpdf(d["y"], p["root"] ** 2), {"root": (-9, 9)})
    fit = mle.fit(model, {"y": Y})
    assert (mle.bootstrap(fit, 50).root * fit.params["root"] > 0).all()


def test_resampling_requires_row_terms_and_parametric_bootstrap_requires_simulate():
    fit = mle.fit(mle.Model(lambda p, d: jnp.sum(norm.logpdf(d["y"], p["mu"])), {"mu": REAL}), {"y": Y})
    for method in ("sandwich", "bootstrap"):
        with pytest.raises(mle.ModelError, match=r"one term per row.*scalar"):
            mle.confint(fit, method=method)
    with pytest.raises(mle.ModelError, match="needs a model with `simulate`"):
        mle.bootstrap(fit, parametric=True)


def make_clustered_table(cluster_count):
    rng = np.random.default_rng(0)
    site = rng.permutation(np.repeat(np.arange(cluster_count), rng.integers(2, 7, cluster_count)))
    return pd.DataFrame({"site": site, "y": rng.normal(0, 3, cluster_count)[site] + rng.normal(size=len(site))})


@pytest.mark.slow
def test_cluster_bootstrap_matches_cluster_robust_interval():
    fit = mle.fit(NORMAL, make_clustered_table(60))
    wald, sandwich, resampled = (
        np.ptp(mle.confint(fit, **options).loc[0, ["lower", "upper"]].to_numpy())
        for options in (
            {"method": "wald"},
            {"method": "sandwich", "cluster": "site"},
            {"method": "bootstrap", "cluster": "site", "n": 500},
        )
    )
    assert resampled == pytest.approx(sandwich, rel=0.12)
    assert resampled > 1.5 * wald


@pytest.mark.slow
def test_cluster_bootstrap_draws_whole_clusters_within_each_group():
    table = {"g": list("aaaaaabbb"), "site": list("xyxyxyxxx"), "y": [0.0, 10, 1, 11, 2, 12, 5, 6, 8]}
    fit = mle.fit(NORMAL, table, by="g")
    with pytest.warns(UserWarning, match="30 failed"):
        refits = mle.bootstrap(fit, 30, cluster="site")
    assert set(refits.query("g == 'a'").mu.round(6)) == {1, 6, 11}
    assert refits.query("g == 'b'").mu.isna().all()
    with pytest.raises(mle.DataError, match="several clusters by 'g'"):
        mle.bootstrap(fit, cluster="g")
    with pytest.raises(mle.ModelError, match="only to resampling"):
        mle.bootstrap(fit, cluster="site", parametric=True)
