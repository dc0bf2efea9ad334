"""The compact arrays behind a `Fit`: status codes, secondary maxima, views, narrow counts and the pilot report."""

import pickle
import re
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import NORMAL

import jaxmle as mle
from jaxmle.results.fit_arrays import PilotReport
from jaxmle.results.summary import format_convergence_warning
from jaxmle.status import STATUS_LABELS, Status, decode_statuses, encode_statuses

GROUP_COUNT, ROW_COUNT = 5, 200


@pytest.fixture(scope="module")
def fit():
    y = np.random.default_rng(0).normal(size=GROUP_COUNT * ROW_COUNT)
    return mle.fit(NORMAL, {"y": y, "well": np.repeat(np.arange(GROUP_COUNT), ROW_COUNT)}, by="well")


def make_compact_fit(fit):
    """Return `fit` with read-only broadcast bounds and one-byte counts."""
    arrays = fit.arrays
    broadcast_arrays = {
        name: np.broadcast_to(values[:1] if values.ndim > 1 else values[:1].astype(np.uint8), values.shape)
        for name in ("lower", "upper", "n_obs", "n_params")
        for values in [getattr(arrays, name)]
    }
    counts = {name: getattr(arrays, name).astype(np.uint8) for name in ("n_starts", "n_hits")}
    return replace(fit, arrays=arrays._replace(**broadcast_arrays, **counts))


def test_status_codes_round_trip_and_zero_is_converged():
    codes = encode_statuses(STATUS_LABELS)
    assert codes.dtype == np.where([True], Status.STALLED, Status.FAILED).dtype == np.uint8
    assert decode_statuses(codes).tolist() == ["converged", "stalled", "max_steps", "unbounded", "failed"]
    assert codes.tolist() == [0, 1, 2, 3, 4]


def test_views_and_narrow_counts_do_not_change_public_results(fit, tmp_path):
    mle.save(compact_fit := make_compact_fit(fit), tmp_path / "fit.mle")
    for actual in (compact_fit, mle.load(tmp_path / "fit.mle", NORMAL, fit.data)):
        assert str(actual) == str(fit)
        pd.testing.assert_frame_equal(actual.table, fit.table, check_exact=True)
        pd.testing.assert_frame_equal(actual.optima, fit.optima, check_exact=True)
        pd.testing.assert_frame_equal(mle.confint(actual), mle.confint(fit))
        pd.testing.assert_frame_equal(*(mle.Comparison({"a": each, "b": each}).table for each in (actual, fit)))
        actual.limits[0][0], actual.params["mu"][0] = 7, 7
        assert 7 not in actual.limits[0][1] and 7 not in actual.arrays.params["mu"]


def test_optima_list_each_estimate_first_and_split_the_hits_of_tied_maxima():
    model = mle.Model(lambda p, d: d["tilt"] * p["x"] - jnp.square(p["x"] ** 2 - 1), {"x": (-2, 2)})
    with pytest.warns(UserWarning, match="failed"):
        fit = mle.fit(model, {"tilt": [0.3, np.nan, 0, 9, -0.3], "well": range(5)}, by="well", starts=40)
    optima = fit.optima
    assert optima.index.tolist() == [0, 0, 2, 2, 3, 4, 4]
    assert optima.groupby("well")["x"].first().tolist() == fit.table["x"].dropna().tolist()
    assert optima["n_hits"].groupby("well").sum().tolist() == [40] * 4
    assert optima["n_hits"].min() > 0 and fit.table["n_hits"][2] == 40


def test_summary_and_warning_build_no_index_and_pickle_has_no_groups(fit):
    fit = replace(fit, arrays=fit.arrays._replace(status=np.array([0, 1, 0, 2, 1], np.uint8)))
    assert "3 of 5 wells did not converge" in format_convergence_warning(fit)
    assert "Status 'stalled' in 2 wells (1, 4)" in str(fit)
    assert "index" not in vars(fit)
    assert b"jaxmle.data" not in pickle.dumps((fit.arrays, fit.group_keys))


@pytest.mark.parametrize(
    ("pilot", "expected"),
    [
        (PilotReport(1000, 5, 120, 0, 1300, False), "once 5 starts.*\n.*1,300 got the full search, 120 .* in none"),
        (PilotReport(1000, 6, 120, 2, 1300, True), "float32.*\n.*higher maximum in 2,"),
        (PilotReport(1000, None, 0, 0, 9000, False), "all got the full search"),
    ],
)
def test_pilot_is_summarized_and_saved(fit, pilot, expected, tmp_path):
    assert "pilot" not in str(fit)
    mle.save(replace(fit, arrays=fit.arrays._replace(pilot=pilot)), tmp_path / "fit.mle")
    loaded = mle.load(tmp_path / "fit.mle")
    assert loaded.arrays.pilot == pilot
    assert re.search(expected, str(loaded)) and "A pilot of 1,000 wells" in loaded._repr_html_()


def test_columns_added_to_the_table_are_saved(fit, tmp_path):
    fit = replace(fit)
    fit.table["plate"] = list("aabbc")
    mle.save(fit, tmp_path / "fit.mle")
    pd.testing.assert_frame_equal(mle.load(tmp_path / "fit.mle").table, fit.table)
