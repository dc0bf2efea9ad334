"""Profiles of two parameters, and their confidence regions."""

import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import pytest
from helpers import NORMAL, POSITIVE, REAL, Y, make_ragged_table
from jax.scipy.stats import norm
from pytest import approx
from scipy import stats

import jaxmle as mle

X = np.linspace(0, 3, len(Y))


@pytest.fixture(scope="module")
def line_fit():
    model = mle.Model(
        lambda p, d: norm.logpdf(d["y"], p["base"] + p["slope"] * d["x"], p["sd"]),
        {"base": REAL, "slope": REAL, "sd": POSITIVE},
    )
    return mle.fit(model, {"x": X, "y": Y})


def compute_line_profile(base, slope):
    errors = Y[:, None] - np.asarray(base) - np.outer(X, slope)
    return stats.norm.logpdf(errors, 0, np.sqrt((errors**2).mean(0))).sum(0)


def test_default_grid_maximizes_over_the_nuisance_parameter_and_spans_the_region(line_fit):
    grid = mle.profile(line_fit, ["slope", "base"], points=15, level=0.9)
    assert grid.loglik.to_numpy() == approx(compute_line_profile(grid.base, grid.slope))
    assert len(grid) == 15**2 and grid.slope.is_monotonic_increasing and grid["drop"].min() == approx(0, abs=1e-9)
    edge = mle.profile(line_fit, "slope", [grid.slope.min(), grid.slope.max()])
    assert edge["drop"].to_numpy() == approx(stats.chi2.ppf(0.9, 2) / 2, rel=1e-3)


def test_given_values_are_limited_to_the_bounds_in_every_group():
    table = make_ragged_table()
    grid = mle.profile(mle.fit(NORMAL, table, by="subject"), ("mu", "sd"), ([6, 4], [-1, 2, 3]))
    rows = grid[grid.subject == "cy"]
    assert len(grid) == 6 * 4 and rows[["mu", "sd"]].to_numpy().tolist() == [[4, 2], [4, 3], [6, 2], [6, 3]]
    y = table.y[table.subject == "cy"].to_numpy()
    assert rows.loglik.to_numpy() == approx(stats.norm.logpdf(y[:, None], rows.mu, rows.sd).sum(0))


def test_one_axis_can_be_an_element_of_a_simplex():
    model = mle.Model(
        lambda p, d: d["count"] * jnp.log(p["share"]) + norm.logpdf(d["y"], p["mu"]),
        {"mu": REAL, "share": mle.Simplex(3)},
    )
    fit = mle.fit(model, {"count": [1, 3, 6], "y": Y[:3]})
    grid = mle.profile(fit, ["mu", "share[2]"], ([1], [0.2]))
    assert grid.iloc[0, :4].tolist() == approx([1, 0.2, 0.6, 0.2])
    with pytest.raises(mle.ModelError, match="At most one"):
        mle.profile(fit, ["share[0]", "share[2]"])


@pytest.mark.parametrize(
    ("names", "values", "message"),
    [
        (["base", "base"], None, "different"),
        (["base", "slope", "sd"], None, "list of two"),
        (["base", "sd"], [1], "pair"),
    ],
)
def test_invalid_grid_is_rejected(line_fit, names, values, message):
    with pytest.raises(mle.ModelError, match=message):
        mle.profile(line_fit, names, values)


def test_contour_is_at_the_likelihood_ratio_threshold(line_fit):
    ax = mle.plot.contour(line_fit, "base", "slope", level=0.9, ax=matplotlib.figure.Figure().subplots())
    drops = line_fit.loglik - compute_line_profile(*ax.collections[1].get_paths()[0].vertices.T)
    assert drops == approx(stats.chi2.ppf(0.9, 2) / 2, rel=0.02)
    assert [text.get_text() for text in ax.get_legend().texts] == ["90% region", "estimate"]
