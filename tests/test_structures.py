"""The constrained parameter structures `Simplex`, `Ordered` and `Covariance`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy.stats import multivariate_normal, norm
from pytest import approx
from scipy.optimize import brentq
from scipy.special import xlogy

import jaxmle as mle
from jaxmle.specification import describe_invalid_value

#: The log-likelihood drop at the endpoints of a 95% profile interval: `chi2.ppf(0.95, 1) / 2`.
LOGLIK_DROP_95 = 1.920729410347062
SIZES = st.integers(2, 5)
STRUCTURES = st.one_of(
    st.builds(mle.Simplex, SIZES, st.sampled_from([None, 1, 3])),
    st.builds(mle.Ordered, st.integers(1, 5), st.sampled_from([-np.inf, -1]), st.sampled_from([np.inf, 4])),
    st.builds(mle.Covariance, st.integers(1, 4)),
)
CATEGORICAL_MODEL = mle.Model(lambda p, d: jnp.log(p["share"][d["kind"]]), {"share": mle.Simplex(4)})


def sample_interior_point(structure, seed, pivot=0):
    lower, upper = structure.compute_coordinate_bounds(pivot)
    return np.random.default_rng(seed).uniform(np.maximum(lower, -2) + 0.1, np.minimum(upper, 2) - 0.1)[:, None]


@settings(derandomize=True, deadline=None, database=None)
@given(STRUCTURES, st.integers(0, 99), st.integers(0, 99))
def test_any_element_can_be_a_coordinate_and_coordinates_round_trip(structure, element, seed):
    element %= np.prod(structure.dims)
    pivot, axis = structure.find_pivot(element)
    u = sample_interior_point(structure, seed, pivot)
    value = structure.compute_value(u, np.array([pivot]))
    assert not describe_invalid_value(structure, value[..., 0])
    assert value.ravel()[element] == approx(u[axis, 0])
    assert structure.compute_coordinates(value, np.array([pivot])) == approx(u)
    assert structure.compute_value(structure.compute_coordinates(value)) == approx(value)


@settings(derandomize=True, deadline=None, database=None)
@given(STRUCTURES, st.integers(0, 99))
def test_log_volume_equals_log_jacobian_determinant(structure, seed):
    u, layout = sample_interior_point(structure, seed), mle.Model(print, {"x": structure}).layout
    jacobian = layout.apply_jacobian(u.T, np.eye(len(u))[None])[0].reshape(*structure.dims, len(u))
    if isinstance(structure, mle.Simplex):
        jacobian = jacobian[..., :-1, :]
    if isinstance(structure, mle.Covariance):
        jacobian = jacobian[np.tril_indices(structure.k)]
    assert structure.compute_log_jacobian(u)[0] == approx(np.linalg.slogdet(jacobian.reshape(len(u), -1))[1], abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("counts", [(5, 3, 0, 2), (6, 4, 0, 0), (0, 1, 8, 1)])
def test_simplex_has_binomial_standard_errors_and_profile_intervals(counts):
    fit = mle.fit(CATEGORICAL_MODEL, {"kind": np.repeat(range(4), counts)})
    proportions, row = np.array(counts) / 10, fit.table.iloc[0]
    assert fit.params["share"] == approx(proportions, abs=1e-9)
    assert fit.se["share"] == approx(
        np.where(proportions, np.sqrt(proportions * (1 - proportions) / 10), np.nan), nan_ok=True
    )
    assert (row.status, row.identified, row.n_params) == ("converged", True, 3)
    assert row.at_bound == ",".join(f"share[{k}]" for k in np.flatnonzero(proportions == 0))
    for w, (_, interval) in zip(proportions, mle.confint(fit).iterrows(), strict=True):

        def compute_excess_drop(x, w=w):
            return 10 * (xlogy(w, w / x) + xlogy(1 - w, (1 - w) / (1 - x))) - LOGLIK_DROP_95

        expected = [w and brentq(compute_excess_drop, 1e-9, w), brentq(compute_excess_drop, w + 1e-9, 1 - 1e-9)]
        assert [interval.lower, interval.upper] == approx(expected, abs=5e-5)


def test_simplex_supports_starts_profile_and_fix():
    data = {"kind": np.repeat(range(4), (5, 3, 0, 2))}
    assert mle.fit(CATEGORICAL_MODEL, data, starts={"share": [0.1, 0.2, 0.3, 0.4]}).params["share"] == approx(
        [0.5, 0.3, 0, 0.2]
    )
    curve = mle.profile(mle.fit(CATEGORICAL_MODEL, data), "share[3]", [0.6])
    assert curve.iloc[0, :4].tolist() == approx([0.25, 0.15, 0, 0.6])
    assert mle.evaluate(CATEGORICAL_MODEL.fix(share=0.25), {}, data) == approx(10 * np.log(0.25))


def test_ordered_means_are_pooled_where_data_violate_order():
    model = mle.Model(lambda p, d: norm.logpdf(d["y"], p["mean"]), {"mean": mle.Ordered(4)})
    fit = mle.fit(model, {"y": [-10.0, 3.0, 1.0, 20.0]})
    assert fit.params["mean"] == approx([-10, 2, 2, 20])
    assert fit.se["mean"] == approx([1, np.nan, np.nan, 1], nan_ok=True)
    assert fit.table.at_bound.item() == "mean[1],mean[2]"


@pytest.mark.slow
def test_covariance_fit_matches_closed_form_at_any_scale():
    model = mle.Model(lambda p, d: multivariate_normal.logpdf(d["y"], jnp.zeros(3), p["s"]), {"s": mle.Covariance(3)})
    y = np.random.default_rng(0).normal(size=(100, 3)) @ np.array([[1, 0.9, 0], [0, 0.4, 1], [0, 0, 1]])
    for scale in (1, [1e4, 1, 1e-3]):
        fit, sample_covariance = mle.fit(model, {"y": y * scale}), (y * scale).T @ (y * scale) / 100
        assert (fit.status, fit.table.n_params.item()) == ("converged", 6)
        assert fit.params["s"] == approx(sample_covariance, rel=1e-6)
        assert fit.se["s"] == approx(
            np.sqrt((sample_covariance**2 + np.outer(*[np.diag(sample_covariance)] * 2)) / 100), rel=1e-5
        )


def test_loglik_that_sorts_parameters_can_be_fitted():
    model = mle.Model(lambda p, d: norm.logpdf(d["y"], jax.lax.sort(p["mean"])), {"mean": mle.Param(-9, 9, shape=2)})
    assert np.sort(mle.fit(model, {"y": [1.0, 2.0]}).params["mean"]) == approx([1, 2])


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: mle.Model(print, {"x": mle.Simplex(1)}), "at least 2"),
        (lambda: mle.Model(print, {"x": mle.Ordered(2, 1, 0)}), "invalid bounds"),
        (lambda: mle.Model(print, {"x": mle.Ordered(2, start=[2, 1])}), "increasing"),
        (lambda: mle.Model(print, {"x": mle.Covariance(2, start=[[1, 2], [2, 1]])}), "positive definite"),
        (lambda: CATEGORICAL_MODEL.fix(share=0.3), "sum to one"),
        (lambda: mle.fit(CATEGORICAL_MODEL, {"kind": [0]}, starts={"share": [0.5] * 4}), "sum to one"),
    ],
)
def test_invalid_structure_or_value_raises(invalid_call, message):
    with pytest.raises(mle.ModelError, match=message):
        invalid_call()
