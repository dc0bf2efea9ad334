"""Every function takes a batch of arrays, or its fit, and agrees with the equivalent long table."""

import pickle
from dataclasses import replace

import cloudpickle
import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from pytest import approx
from scipy import stats

import jaxmle as mle
from jaxmle import models, plot
from jaxmle.inference import delta, simulation
from jaxmle.results.group_keys import GroupKeys
from jaxmle.status import Status

plt.switch_backend("agg")
pytestmark = pytest.mark.filterwarnings("ignore:.*(1 of 12|did not converge)")

SHAPE, ROW_COUNT, KEY_NAMES, FAILED_KEY = (3, 4), 10, ["axis0", "axis1"], (1, 2)
X = np.linspace(-1, 1, ROW_COUNT).reshape(1, 1, -1)


def compute_mean(p, d):
    return p["base"] + p["slope"] * d["x"]


LINE = mle.Model(
    lambda p, d: norm.logpdf(d["y"], compute_mean(p, d)),
    {"base": (-20, 20), "slope": (-20, 20)},
    simulate=lambda key, p, d: {"y": compute_mean(p, d) + jax.random.normal(key, d["x"].shape)},
)
CANDIDATES = {"flat": LINE.fix(slope=0), "line": LINE}


def make_arrays(seed=0):
    rng = np.random.default_rng(seed)
    y = rng.normal(2, 2, (*SHAPE, 1)) + rng.normal(1, 2, (*SHAPE, 1)) * X + rng.normal(size=(*SHAPE, ROW_COUNT))
    y[*FAILED_KEY, 3] = np.nan
    return {"x": X, "y": y, "block": np.arange(ROW_COUNT).reshape(1, 1, -1) % 3}


def make_long_table(arrays):
    shape = np.broadcast_shapes(*(values.shape for values in arrays.values()))
    columns = dict(zip(KEY_NAMES, np.indices(shape), strict=False)) | arrays
    return pd.DataFrame({name: np.broadcast_to(values, shape).ravel() for name, values in columns.items()})


def assert_frames_close(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-5, atol=1e-6)


ARRAYS = make_arrays()
TABLE = make_long_table(ARRAYS)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def fit():
    return mle.fit(LINE, ARRAYS, batch_ndim=2)


@pytest.fixture(scope="module")
def table_fit():
    return mle.fit(LINE, TABLE, by=KEY_NAMES)


def test_results_have_the_batch_shape(fit, table_fit):
    assert (fit.batch_shape, table_fit.batch_shape) == (SHAPE, (12,))
    assert fit.params["base"].shape == fit.se["slope"].shape == fit.loglik.shape == fit.status.shape == SHAPE
    assert fit.params["base"] == approx(ARRAYS["y"].mean(-1), nan_ok=True)
    assert fit.status[FAILED_KEY] == "failed" and fit.failures.index.tolist() == [FAILED_KEY]
    assert "12 groups in a batch of shape (3, 4); 11 converged\n! Status 'failed' in 1 group ((1, 2))" in str(fit)


@pytest.mark.parametrize("shape", [(), (5,), (2, 3), (2, 1, 3)])
def test_index_of_some_groups_is_a_selection_from_the_whole(shape):
    keys = GroupKeys(tuple(f"axis{axis}" for axis in range(len(shape))), shape)
    group_ids = np.array([keys.group_count - 1, 0])
    assert keys.make_index().tolist() == (list(np.ndindex(shape)) if len(shape) > 1 else list(range(keys.group_count)))
    pd.testing.assert_index_equal(keys.make_index(group_ids), keys.make_index()[group_ids])


FUNCTIONS = {
    "table": lambda fit: fit.table,
    "optima": lambda fit: fit.optima,
    "covariance": mle.covariance,
    "derive": lambda fit: mle.derive(fit, lambda p: {"root": -p["base"] / p["slope"]}),
    "wald": lambda fit: mle.confint(fit, method="wald"),
    "sandwich": lambda fit: mle.confint(fit, method="sandwich", cluster="block"),
    "profile interval": lambda fit: mle.confint(fit, starts=0),
    "profile": lambda fit: mle.profile(fit, "slope", points=5, starts=0),
    "bootstrap": lambda fit: mle.bootstrap(fit, 3, parametric=False),
    "bootstrap interval": lambda fit: mle.confint(fit, method="bootstrap", n=3),
    "recover": lambda fit: mle.recover(fit, n=6, intervals="wald").table,
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.slow
def test_inference_matches_long_table(fit, table_fit, name):
    assert_frames_close(FUNCTIONS[name](fit), FUNCTIONS[name](table_fit))


def test_derive_does_not_depend_on_chunks(fit, monkeypatch):
    expected = FUNCTIONS["derive"](fit)
    monkeypatch.setattr(delta, "MATRIX_CHUNK_SIZE", 15)
    assert_frames_close(FUNCTIONS["derive"](fit), expected)


def test_evaluate_broadcasts_parameters_and_data(fit):
    assert mle.evaluate(LINE, fit.params, ARRAYS, batch_ndim=2) == approx(fit.loglik, nan_ok=True)
    assert mle.evaluate(LINE, fit.table, fit.data) == approx(fit.loglik, nan_ok=True)
    y, params = ARRAYS["y"][:1, :1], {"base": np.arange(2.0)[:, None], "slope": np.arange(5.0)[None]}
    expected = stats.norm.logpdf(y, params["base"][..., None] + params["slope"][..., None] * X).sum(-1)
    assert mle.evaluate(LINE, params, {"x": X, "y": y}, batch_ndim=2) == approx(expected)
    with pytest.raises(mle.ModelError, match=r"'base' has shape \(2, 1\).*\(3, 4\)"):
        mle.evaluate(LINE, params, ARRAYS, batch_ndim=2)
    with pytest.raises(mle.ModelError, match="not both"):
        mle.evaluate(LINE, params, ARRAYS, "axis0", batch_ndim=2)


def test_score_takes_arrays_or_a_long_table(fit, table_fit):
    new_arrays = make_arrays(seed=1)
    expected = mle.score(table_fit, make_long_table(new_arrays))
    assert_frames_close(mle.score(fit, new_arrays), expected)
    assert_frames_close(mle.score(fit, make_long_table(new_arrays)), expected)


@pytest.mark.parametrize("chunk_size", [simulation.BATCH_CHUNK_SIZE, 80])
@pytest.mark.slow
def test_simulate_returns_arrays_with_nan_for_failed_groups(fit, table_fit, chunk_size, monkeypatch):
    monkeypatch.setattr(simulation, "BATCH_CHUNK_SIZE", chunk_size)
    with pytest.warns(UserWarning, match="Filled with NaN 1 of 12 groups"):
        arrays = mle.simulate(fit, draws=2, keep=["block"])
    assert [values.shape for values in arrays.values()] == [(1, *X.shape), (1, *X.shape), (2, *SHAPE, ROW_COUNT)]
    assert np.isnan(arrays["y"][:, *FAILED_KEY]).all()
    assert arrays["y"][~np.isnan(arrays["y"])] == approx(mle.simulate(table_fit, draws=2)["y"].to_numpy())
    assert mle.simulate(fit, {"x": X})["y"] == approx(arrays["y"][0], nan_ok=True)
    with pytest.raises(mle.DataError, match=r"'blok'.*'block'"):
        mle.simulate(fit, keep=["blok"])


def test_simulate_takes_the_batch_shape_from_parameters():
    base = np.arange(6.0).reshape(2, 3)
    arrays = mle.simulate(LINE, {"x": X}, params={"base": 100 * base, "slope": 0}, batch_ndim=2)
    assert list(arrays) == ["x", "y"] and arrays["x"] is X
    assert (arrays["y"].mean(-1) / 100).round().tolist() == base.tolist()


def test_compare_takes_models_or_finished_fits(fit):
    expected = mle.compare(CANDIDATES, TABLE, by=KEY_NAMES)
    fits = {"flat": mle.fit(CANDIDATES["flat"], ARRAYS, batch_ndim=2), "line": fit}
    for comparison in (mle.compare(CANDIDATES, ARRAYS, batch_ndim=2), mle.compare(fits)):
        assert comparison.fits["flat"].loglik.shape == SHAPE and comparison.excluded.tolist() == [FAILED_KEY]
        assert "summed over 11 groups" in str(comparison)
        assert_frames_close(comparison.table, expected.table)
        assert_frames_close(comparison.lr_test("flat", "line"), expected.lr_test("flat", "line"))
        with pytest.warns(UserWarning, match="Excluded"):
            assert_frames_close(comparison.bms(over="axis0"), expected.bms(over="axis0"))
    assert plot.differences(comparison, "flat", "line").get_title() == "11 of 12 groups"


def test_compare_rejects_fits_of_other_observations(fit):
    fewer_rows = replace(fit, arrays=fit.arrays._replace(n_obs=fit.arrays.n_obs - (np.arange(12) == 5)))
    transposed = replace(fit, group_keys=fit.group_keys._replace(batch_shape=(4, 3)))
    for other, message in [(fewer_rows, r"\(1, 1\) one scores 10"), (transposed, "groups differ"), (LINE, "only fits")]:
        with pytest.raises(mle.ModelError, match=message):
            mle.compare({"a": fit, "b": other})
    with pytest.raises(mle.ModelError, match="no other argument"):
        mle.compare({"a": fit, "b": fit}, ARRAYS)
    with pytest.raises(mle.ModelError, match="needs `data`"):
        mle.compare(CANDIDATES)


@pytest.mark.filterwarnings("ignore:.*no score")
@pytest.mark.parametrize("folds", [2, "block"])
@pytest.mark.slow
def test_cross_validation_matches_long_table(folds):
    actual = mle.cross_validate(LINE, ARRAYS, folds=folds, batch_ndim=2)
    assert_frames_close(actual, mle.cross_validate(LINE, TABLE, KEY_NAMES, folds))


@pytest.mark.slow
def test_recovery_takes_a_design_of_arrays():
    options = {"n": 4, "params": {"base": (0, 1), "slope": 2}, "intervals": None}
    expected = mle.recover(LINE, make_long_table({"x": X}), by=KEY_NAMES, **options)
    assert_frames_close(mle.recover(LINE, {"x": X}, batch_ndim=2, **options).table, expected.table)


@pytest.mark.slow
def test_hierarchical_fit_matches_long_table(fit):
    arrays = ARRAYS | {"age": np.arange(12.0).reshape(*SHAPE, 1)}
    options = {"covariates": {"base": "age"}, "quadrature": 1}
    actual = mle.fit_hierarchical(LINE, arrays, batch_ndim=2, **options)
    expected = mle.fit_hierarchical(LINE, make_long_table(arrays), KEY_NAMES, **options)
    assert_frames_close(actual.subjects, expected.subjects)
    assert_frames_close(actual.effects, expected.effects)
    assert mle.simulate(actual, {"x": X})["y"].shape == (*SHAPE, ROW_COUNT)
    assert plot.shrinkage(actual, fit, "base").get_title() == "11 of 12 groups"
    assert_frames_close(mle.recover(actual, n=12).table, mle.recover(expected, n=12).table)


@pytest.mark.slow
def test_trial_model_simulates_and_records_latents_by_position():
    model, table = models.delta(models.reversal_task()), models.reversal_design(3, 30)
    design = {name: table[name].to_numpy().reshape(3, 30) for name in table if name != "subject"}
    arrays = mle.simulate(model, design, params={"alpha": 0.4, "beta": [1.0, 2.0, 3.0]}, batch_ndim=1)
    long_table = pd.DataFrame({"axis0": np.arange(90) // 30} | {name: arrays[name].ravel() for name in arrays})
    batch_fit = mle.fit(model, arrays, batch_ndim=1)
    states = mle.latents(batch_fit)
    assert states.index.names == ["axis0", "row"]
    assert_frames_close(states.reset_index(drop=True), mle.latents(mle.fit(model, long_table, by="axis0")))
    assert plot.latents(batch_fit, [states.columns[0]], group=2).get_title() == "axis0 2"


def test_earlier_fit_gives_starts_by_position(fit):
    refit = mle.fit(LINE, ARRAYS, batch_ndim=2, starts=fit)
    assert set(refit.table["n_starts"].drop(FAILED_KEY)) == {1}
    assert refit.loglik == approx(fit.loglik, nan_ok=True)


def test_saved_and_pickled_fits_keep_the_batch_shape(fit, tmp_path):
    mle.save(fit, path := tmp_path / "fit.mle")
    assert mle.load(path).batch_shape == SHAPE and str(mle.load(path)) == str(fit)
    for restored in (mle.load(path, LINE, ARRAYS), mle.load(path, LINE, TABLE), pickle.loads(cloudpickle.dumps(fit))):
        np.testing.assert_array_equal(restored.params["slope"], fit.params["slope"], strict=True)
        assert_frames_close(FUNCTIONS["sandwich"](restored), FUNCTIONS["sandwich"](fit))
    with pytest.raises(mle.DataError, match="has changed"):
        mle.confint(mle.load(path, LINE, ARRAYS | {"y": ARRAYS["y"][:2]}))


@pytest.mark.slow
def test_figures_select_groups_by_position(fit):
    axes = [
        plot.likelihood(fit, "base", group=(2, 1), points=5),
        plot.waterfall(fit, group=(2, 1), starts=3),
        plot.profile(fit, "base", group=(2, 1)),
        plot.predictive(fit, "y", "x", group=(2, 1), draws=2),
    ]
    assert {ax.get_title() for ax in axes} == {"axis0 2, axis1 1"}
    assert plot.estimates(fit, "base").get_title() == plot.misses(fit, starts=2).get_title() == "11 of 12 groups"


def get_legend_labels(ax):
    ax.figure.draw_without_rendering()
    return ax.get_legend_handles_labels()[1]


def test_maps_draw_each_parameter_and_mask_failed_groups(fit):
    axes = plot.maps(fit)
    assert [ax.get_title() for ax in axes] == ["base", "slope"]
    values, failure_mask = (image.get_array() for image in axes[1].images)
    np.testing.assert_array_equal(values.filled(np.nan), fit.params["slope"])
    assert np.argwhere(~failure_mask.mask).tolist() == [list(FAILED_KEY)]
    assert get_legend_labels(axes[1]) == ["failed (1)"]
    assert get_legend_labels(plot.maps(fit, "status")) == ["converged (11)", "failed (1)"]


def test_maps_draw_sections_and_other_columns(fit):
    ax = plot.maps(fit, "slope_se", section=np.s_[1, 1:])
    np.testing.assert_array_equal(ax.lines[0].get_xydata().T, [[1, 2, 3], fit.se["slope"][1, 1:]])
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_title()) == ("axis1", "slope_se", "axis0 1")
    fit = replace(fit)
    fit.table[r"$\nonsense{$"] = np.arange(12)
    _, ax = plt.subplots()
    assert plot.maps(fit, r"$\nonsense{$", section=np.s_[1:, ::2], limits=(0, 5), ax=ax) is ax
    assert ax.images[0].get_array().tolist() == [[4, 6], [8, 10]] and ax.images[0].get_clim() == (0, 5)
    assert ax.images[0].get_extent() == [-1, 3, 2.5, 0.5] and get_legend_labels(ax) == ["failed (1)"]


def test_map_colors_exclude_outliers_and_unconverged_groups(fit):
    group_ids = np.zeros(400, int)
    by_group = fit.arrays._replace(secondary_maxima=None, error_messages=None)
    arrays = jax.tree.map(lambda values: values[group_ids], by_group)
    arrays.params["base"][:] = np.linspace(0, 1, 400)
    arrays.params["base"][:21], arrays.status[:20] = 1e9, Status.UNBOUNDED
    large_fit = replace(fit, arrays=arrays, group_keys=fit.group_keys._replace(batch_shape=(20, 20)))
    assert plot.maps(large_fit, "base").images[0].get_clim() == approx((0.05, 1), abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": "slop"}, "Did you mean 'slope'"),
        ({"names": []}, "1 to 24"),
        ({"section": (0, 0)}, r"leaves the shape \(\)"),
        ({"section": 3}, "out of range"),
        ({"section": [0]}, "integers and slices"),
        ({"limits": (1, 0)}, "low < high"),
        ({"limits": ("a", "b")}, "`limits`"),
        ({"ax": [None]}, "each of the 2 maps"),
    ],
)
def test_maps_reject_invalid_arguments(fit, options, message):
    with pytest.raises(mle.ModelError, match=message):
        plot.maps(fit, **options)


def test_maps_reject_the_fit_of_a_table(table_fit):
    with pytest.raises(mle.DataError, match="batch_ndim"):
        plot.maps(table_fit)
