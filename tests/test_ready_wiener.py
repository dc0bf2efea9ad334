"""The Wiener first-passage time density and its sampler."""

from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import integrate, stats

from jaxmle.models import wiener_logpdf, wiener_sample

REFERENCE_PATH = Path(__file__).resolve().parents[2] / "shared" / "reference" / "wiener_density" / "data.csv"
compute_logpdf = jax.jit(wiener_logpdf)


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True):
        yield


@pytest.mark.skipif(not REFERENCE_PATH.exists(), reason="the table is not in ../shared/reference/wiener_density")
def test_log_density_matches_reference():
    table = pd.read_csv(REFERENCE_PATH)
    actual = compute_logpdf(*(table[name].to_numpy() for name in ["t", "upper", "v", "a", "w"]))
    assert np.asarray(actual) == approx(table.log_density.to_numpy(), abs=1e-8, rel=0)


def test_small_and_large_time_series_agree_at_switch_point():
    upper, z = np.meshgrid([0, 1], [0.001, 0.1, 0.5, 0.77, 0.999])
    small_time, large_time = (
        np.asarray(compute_logpdf(1 / 3 + offset, upper, 0.7, 1.0, z)) for offset in (-1e-15, 1e-15)
    )
    assert small_time == approx(large_time, abs=1e-11, rel=0)


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_gradient_is_finite_for_extreme_times(differentiate):
    t, upper = (grid.ravel() for grid in np.meshgrid([-1, 0, 1e-17, 1e-6, 0.3, 1e3, 1e12], [0, 1]))
    compute_gradients = jax.vmap(differentiate(wiener_logpdf, (0, 2, 3, 4)), (0, 0, None, None, None))
    gradients = np.array(jax.jit(compute_gradients)(t, upper, -1.5, 1.2, 0.3))
    assert np.isfinite(gradients).all()
    assert (gradients[:, t <= 0] == 0).all()
    assert (np.isneginf(compute_logpdf(t, upper, -1.5, 1.2, 0.3)) == (t <= 0)).all()


@pytest.mark.parametrize(("v", "a", "z"), [(0, 1, 0.5), (1e-9, 2, 0.1), (1.3, 1.5, 0.3), (-2, 0.8, 0.95), (15, 5, 0.5)])
def test_samples_follow_density(v, a, z):
    t, upper = map(np.asarray, jax.jit(wiener_sample)(jax.random.key(0), np.full(50_000, float(v)), float(a), z))
    grid = np.geomspace(1e-7, 100, 20_000)
    signed_times = np.concatenate([-grid[::-1], grid])  # times at the lower boundary are negative
    cdf = integrate.cumulative_trapezoid(
        np.exp(compute_logpdf(abs(signed_times), signed_times > 0, float(v), float(a), z)), signed_times
    )
    assert cdf[-1] == approx(1, abs=1e-5)
    assert stats.kstest(np.where(upper, t, -t), lambda x: np.interp(x, signed_times[1:], cdf)).pvalue > 0.001
