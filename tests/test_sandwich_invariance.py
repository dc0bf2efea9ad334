"""Sandwich intervals against their closed form, under changes of units and of the log-likelihood's scale."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmle as mle

TIME = np.linspace(0, 4, 60)
Y = 3 / (1 + 0.8 * TIME) + np.random.default_rng(1).normal(0, 0.1, 60)
UNSCALED = {"factor": np.ones(60), "offset": np.zeros(60)}
MODEL = mle.Model(
    lambda p, d: d["offset"] - d["factor"] * (d["y"] - p["a"] / (1 + jnp.abs(p["k"]) * d["t"])) ** 2,
    {"a": (0, 9), "k": (0, 9)},
)


def compute_expected_errors(a, k, cluster_ids):
    denominator = 1 + k * TIME
    residuals, jacobian = Y - a / denominator, np.column_stack([1 / denominator, -a * TIME / denominator**2])
    mixed, curvature = residuals @ (-TIME / denominator**2), residuals @ (2 * a * TIME**2 / denominator**3)
    influences = residuals[:, None] * jacobian @ np.linalg.inv(jacobian.T @ jacobian - [[0, mixed], [mixed, curvature]])
    return [np.linalg.norm(np.bincount(cluster_ids, column - column.mean())) for column in influences.T]


@pytest.mark.parametrize(("factor", "offset"), [(1e-10, 0), (1e-5, 0), (1, 0), (1e10, 0), (1e-7, -1), (1, 1e6)])
def test_sandwich_errors_match_closed_form(factor, offset):
    data = {"t": TIME, "y": Y, "factor": np.full(60, factor), "offset": np.full(60, offset), "site": np.arange(60) % 12}
    fit = mle.fit(MODEL, data, starts=8)
    np.testing.assert_allclose(
        list(fit.params.values()), mle.fit(MODEL, data | UNSCALED).table[["a", "k"]].iloc[0], 1e-3
    )
    for cluster, cluster_ids in [(None, np.arange(60)), ("site", data["site"])]:
        intervals = mle.confint(fit, method="sandwich", cluster=cluster)
        actual = (intervals.upper - intervals.lower) / (2 * 1.959964)
        np.testing.assert_allclose(actual, compute_expected_errors(*intervals.estimate, cluster_ids), rtol=1e-4)
