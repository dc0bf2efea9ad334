"""Figures plot the expected values, label their axes, and reject invalid arguments."""

import copy
import subprocess
import sys
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import NORMAL, make_ragged_table
from jax.scipy.stats import cauchy
from pytest import approx
from scipy import stats

import jaxmle as mle
from jaxmle import models, plot
from jaxmle.plot.labels import format_group_title
from jaxmle.status import Status

plt.switch_backend("agg")
#: Matplotlib omits a label with a leading underscore from legends, and parses `$...$` as mathtext.
SPECIAL_LABELS = {"ann": "_ann", "bo": r"$\nonsense{$"}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def fit():
    """Return a fit of six subjects, of which "ed" fails because of a missing value."""
    table = make_ragged_table().replace({"subject": SPECIAL_LABELS})
    table.loc[table.index[table.subject == "ed"][0], "y"] = np.nan
    with pytest.warns(UserWarning, match="1 of 6"):
        return mle.fit(NORMAL, table, by="subject")


@pytest.fixture(scope="module")
def multimodal_fit():
    model = mle.Model(lambda p, d: cauchy.logpdf(d["y"], p["m"], 0.5), {"m": (-8, 8)})
    return mle.fit(model, {"y": [-5.3, -5.0, -4.8, -0.1, 0.2, 4.6, 4.9, 5.1, 5.4]})


@pytest.fixture(scope="module")
def learning_fit():
    model = models.delta(models.reversal_task())
    trials = mle.simulate(model, models.reversal_design(4, 60), params={"alpha": 0.4, "beta": 2.0}, by="subject")
    trials["half"] = np.where(trials["trial"] % 2, "odd", "_even")
    return mle.fit(model, trials.sort_values("trial", kind="stable"), by="subject")


def render_artists(ax):
    """Render `ax`, assert that both axes are labeled, and return its legend artists by label."""
    ax.figure.draw_without_rendering()
    assert ax.get_xlabel() and ax.get_ylabel()
    return {label: handle for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)}


def get_points(artist):
    return np.asarray(artist.get_offsets())


def get_subject_y(fit, subject):
    return fit.data.y[fit.data.subject == subject].to_numpy()


def test_likelihood_is_the_profile_over_the_other_parameters(fit):
    _, ax = plt.subplots()
    assert plot.likelihood(fit, "mu", group="cy", points=21, ax=ax) is ax
    (mu, loglik), y = render_artists(ax)["profile log-likelihood"].get_data(), get_subject_y(fit, "cy")[:, None]
    assert loglik == approx(stats.norm.logpdf(y, mu, np.sqrt(np.mean((y - mu) ** 2, 0))).sum(0), abs=1e-4)
    assert get_points(render_artists(ax)["estimate"])[0] == approx([y.mean(), loglik.max()], abs=1e-4)


def test_surface_has_joint_region_and_optimizer_paths_that_converge_monotonically(fit):
    ax = plot.surface(fit, "mu", "sd", group="cy", starts={"mu": [3, 7], "sd": [1, 4]}, ylim=(0.5, 8), log="sd")
    y, estimate = get_subject_y(fit, "cy")[:, None], fit.table.loc["cy"]
    assert get_points(render_artists(ax)["start"]) == approx(np.array([[3, 1], [7, 4]]))
    for path in ax.lines:
        assert (np.diff(stats.norm.logpdf(y, *path.get_data()).sum(0)) > -1e-9).all()
        assert path.get_xydata()[-1] == approx([estimate["mu"], estimate["sd"]], abs=0.01)
    contours = ax.collections[0]
    assert contours.levels[1] == 0.5
    drop = estimate["loglik"] - stats.norm.logpdf(y, *contours.get_paths()[0].vertices.T).sum(0)
    assert drop == approx(0.5, abs=0.1)


def test_unimodal_likelihood_has_zero_miss_probability(fit):
    artists = render_artists(plot.waterfall(fit, group="cy", starts=4))
    assert len(get_points(artists["reached the maximum (4)"])) == 4
    ax = plot.misses(fit, starts=4)
    assert render_artists(ax)["hardest subject"].get_ydata()[-1] == 0 and ax.get_title() == "5 of 6 subjects"


def test_legend_names_the_key_column_as_plain_text(fit):
    key_name = SPECIAL_LABELS["bo"]
    data = fit.data.rename(columns={"subject": key_name})
    ax = plot.misses(replace(fit, data=data, group_keys=fit.group_keys._replace(names=(key_name,))), starts=4)
    assert r"hardest group by \$\nonsense{\$" in render_artists(ax)


def test_title_pairs_integer_key_names_with_their_own_values():
    index = pd.MultiIndex.from_tuples([("north", 2020), ("south", 2021)], names=[1, 0])
    assert format_group_title(index, np.array([1])) == "1 south, 0 2021"


def test_figures_do_not_build_the_table_of_the_fit(fit):
    copied_fit = replace(fit)
    plot.estimates(copied_fit, "mu")
    plot.waterfall(copied_fit, starts=4)
    assert "table" not in vars(copied_fit)


def test_estimates_are_sorted_with_intervals_and_escaped_labels(fit):
    ax, table = plot.estimates(fit, "mu"), fit.table.dropna(subset="mu").sort_values("mu")
    bars = np.array(render_artists(ax)["95% Wald interval"].get_segments())[..., 1]
    assert bars[:, 0] == approx((table["mu"] - 1.959964 * table["mu_se"]).clip(ax.get_ylim()[0]).to_numpy())
    assert get_points(ax.collections[-1])[:, 1] == approx(table["mu"].to_numpy())
    tick_labels = [tick.get_text().replace(r"\$", "$").lstrip("\N{ZERO WIDTH SPACE}") for tick in ax.get_xticklabels()]
    assert tick_labels == list(table.index)


def test_estimates_mark_bounds_and_exclude_divergent_values_from_axis_limits(fit):
    arrays, rows = copy.deepcopy(fit.arrays), fit.index.get_indexer(["cy", "dee"])
    arrays.params["sd"][rows], arrays.standard_errors[rows, 1] = [0.0, 1e12], np.nan
    arrays.is_at_bound[rows[0], 1], arrays.status[rows[1]] = True, Status.UNBOUNDED
    ax = plot.estimates(replace(fit, arrays=arrays), "sd")
    assert get_points(render_artists(ax)["on a bound (1)"]).tolist() == [[1, 0]]
    assert {"bound", "unidentified or not converged (1)"} <= set(render_artists(ax)) and ax.get_ylim()[1] < 10


def test_group_without_the_level_is_rejected_and_not_selected_by_default():
    table = make_ragged_table().assign(cue=lambda d: np.where(d.subject == "flo", "rare", "common"))
    varied_fit = mle.fit(NORMAL.vary("mu", by="cue"), table, by="subject")
    with pytest.raises(mle.DataError, match=r"'cy' does not have rows at the level of 'mu\[rare\]'"):
        plot.likelihood(varied_fit, "mu[rare]", group="cy")
    assert plot.likelihood(varied_fit, "mu[rare]", points=5).get_title() == "subject flo"


def test_comparison_and_differences_exclude_the_failed_group(fit):
    worse_fit = replace(fit, arrays=fit.arrays._replace(loglik=fit.loglik - np.array([3, 3, 3, -1, 3, 3]) / 2))
    comparison = mle.Comparison({"$b^$": worse_fit, "_a": fit})
    ax = plot.comparison(comparison)
    assert not render_artists(ax) and [bar.get_width() for bar in ax.patches] == approx([0, 11])
    assert [text.get_text() for text in ax.texts] == ["0.0  (best in 4 of 5)", "11.0  (best in 1 of 5)"]
    ax = plot.differences(comparison, "_a", "$b^$")
    first_differences, second_differences = ([bar.get_height() for bar in bars] for bars in render_artists(ax).values())
    assert first_differences == approx([0, 3, 3, 3, 3]) and second_differences == approx([-1, 0, 0, 0, 0])
    assert len(ax.get_legend().get_texts()) == 2


def test_recovery_and_confusion_plots_show_estimates_and_proportions():
    true_values = np.linspace(0, 1, 5)
    table = {
        "draw": range(5),
        "param": "a",
        "true": true_values,
        "estimate": [*true_values[:4] / 2, 1e9],
        "lower": 0.0,
        "upper": 0.6,
    }
    recovery = mle.Recovery(pd.DataFrame(table).assign(status=["converged"] * 4 + ["unbounded"]), 0.95)
    ax = plot.recovery(recovery, "a")
    assert "not converged (1)" in render_artists(ax) and ax.get_ylim()[1] < 2 and "coverage 60%" in ax.get_title()
    assert get_points(ax.collections[0]) == approx(np.c_[true_values, true_values / 2][:4])

    index = pd.MultiIndex.from_product([["a", "b"], range(2)], names=["simulated", "draw"])
    model_recovery = mle.ModelRecovery(
        pd.DataFrame({"a": [1, 1, 1, -1], "b": 0}, index), "bic", {"a": recovery, "b": recovery}
    )
    for inverse, expected_texts in (
        (False, ["1.00", "0.00", "0.50", "0.50"]),
        (True, ["0.67", "0.00", "0.33", "1.00"]),
    ):
        ax = plot.confusion(model_recovery, inverse=inverse)
        assert not render_artists(ax) and [text.get_text() for text in ax.texts] == expected_texts


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: plot.likelihood(fit, "muu"), "Did you mean 'mu'"),
        (lambda fit: plot.likelihood(fit, "mu", group="zoe"), "no group 'zoe'"),
        (lambda fit: plot.likelihood(fit, "mu", group="ed"), "'ed' has no estimate"),
        (lambda fit: plot.likelihood(fit, "mu", starts=-1), "`starts` must be"),
        (lambda fit: plot.likelihood(fit, "sd", xlim=(-2, -1)), "must be non-empty"),
        (lambda fit: plot.likelihood(fit, "mu", xlim=(-1, 9), log=True), "positive"),
        (lambda fit: plot.surface(fit, "mu", "mu"), "two different"),
        (lambda fit: plot.waterfall(fit, group=["cy", "dee"]), "one group"),
        (lambda fit: plot.estimates(fit, "mu", intervals=fit.table), "`confint`"),
        (lambda fit: plot.estimates(fit, "mu", ax=plt.subplots(2)[1]), "one matplotlib Axes"),
        (lambda fit: plot.comparison(fit), "`compare`, not a Fit"),
        (lambda fit: plot.confusion(fit), "`recover`"),
        (lambda fit: plot.shrinkage(fit, fit, "mu"), "`fit_hierarchical`"),
        (lambda fit: plot.predictive(fit, "y", "subject"), "cannot simulate"),
        (lambda fit: plot.predictive(fit, "y", "subjct"), "Did you mean 'subject'"),
        (lambda fit: plot.predictive(fit, "subject", "y"), "one number for each row"),
        (lambda fit: plot.latents(fit, "y"), "TrialModel"),
    ],
)
def test_invalid_argument_error_names_the_cause(fit, call, message):
    with pytest.raises((mle.ModelError, mle.DataError), match=message):
        call(fit)


def test_missing_matplotlib_error_names_the_plot_extra(fit, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"jaxmle\[plot\]"):
        plot.estimates(fit, "mu")


@pytest.mark.slow
def test_importing_jaxmle_does_not_import_matplotlib():
    code = "import sys; sys.modules['matplotlib'] = None; import jaxmle; print(jaxmle.plot.surface.__name__)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "surface\n"


@pytest.mark.slow
def test_likelihood_shows_three_starts_converging_to_three_local_maxima(multimodal_fit):
    artists = render_artists(plot.likelihood(multimodal_fit, "m", starts={"m": [6.5, 1.5, -3]}))
    assert get_points(artists["end"]) == approx(multimodal_fit.optima[["m", "loglik"]].to_numpy(), abs=1e-2)
    assert len(get_points(artists["local maximum"])) == 2


@pytest.mark.slow
def test_miss_probability_is_hypergeometric_in_the_waterfall_counts(multimodal_fit):
    hits, miss_gaps = (
        get_points(artist)[:, 1] for artist in render_artists(plot.waterfall(multimodal_fit, starts=40)).values()
    )
    assert np.unique(miss_gaps.round(2)) == approx(
        (multimodal_fit.loglik - multimodal_fit.optima["loglik"][1:]).to_numpy(), abs=0.01
    )
    start_counts, miss_probability = plot.misses(multimodal_fit, starts=40).lines[0].get_data()
    assert miss_probability == approx(stats.hypergeom.pmf(0, 40, len(hits), start_counts))


@pytest.mark.slow
def test_waterfall_shows_runs_that_improve_on_the_fit(multimodal_fit):
    suboptimal_fit = mle.fit(multimodal_fit.model, multimodal_fit.data, starts={"m": [1.5]})
    ax = plot.waterfall(suboptimal_fit, starts=20)
    improved_points = next(
        get_points(artist) for label, artist in render_artists(ax).items() if "exceeded the maximum" in label
    )
    assert improved_points[:, 1] == approx(suboptimal_fit.loglik - multimodal_fit.loglik, abs=1e-3)
    assert ax.get_ylim()[1] < improved_points[0, 1]


@pytest.mark.slow
def test_profiles_cross_the_threshold_at_the_interval_endpoints(fit):
    ax = plot.profile(fit, "mu", group=["_ann", "cy"], level=0.9)
    assert len(render_artists(ax)) == len(ax.get_legend().get_texts()) == 3
    y, (curve, bar) = get_subject_y(fit, "_ann"), ax.lines[:2]
    half_width = y.std() * np.sqrt(np.exp(stats.chi2.ppf(0.9, 1) / len(y)) - 1)
    assert bar.get_xdata() == approx([y.mean() - half_width, y.mean() + half_width], abs=1e-3)
    assert np.interp(bar.get_xdata(), *curve.get_data()) == approx(-stats.chi2.ppf(0.9, 1) / 2, abs=0.02)


@pytest.mark.slow
def test_predictive_check_has_the_observed_means_and_the_simulated_band(learning_fit):
    trials, is_correct = learning_fit.data, lambda d: d["choice"] == d["better"]
    ax = plot.predictive(learning_fit, is_correct, "trial", split="half", bins=3, draws=20)
    odd_trials = trials[trials["half"] == "odd"]
    assert render_artists(ax)["half odd"].get_ydata() == approx(
        is_correct(odd_trials).groupby((odd_trials["trial"] - 1) // 20).mean().to_numpy()
    )

    ax = plot.predictive(learning_fit, is_correct, "subject", group=2, draws=400, level=0.8)
    replicates = mle.simulate(learning_fit, draws=400, seed=5).query("subject == 2")
    band = is_correct(replicates).groupby(replicates["draw"]).mean().quantile([0.1, 0.9]).to_numpy()
    assert ax.patches[0].get_bbox().intervaly == approx(band, abs=0.04)
    with pytest.raises(mle.DataError, match="simulated table has no column 'won'"):
        plot.predictive(replace(learning_fit, data=trials.assign(won=trials["reward"] > 0)), "won", "trial", draws=2)


@pytest.mark.slow
def test_latents_are_aligned_with_interleaved_group_rows(learning_fit):
    states, trials = mle.latents(learning_fit), learning_fit.data
    subject_line = render_artists(plot.latents(learning_fit, "values", group=3))["values[1]"]
    assert subject_line.get_ydata() == approx(states["values[1]"].to_numpy()[trials["subject"] == 3])
    median = states["error"].groupby(trials["trial"].to_numpy()).median()
    assert plot.latents(learning_fit, "error").lines[0].get_ydata() == approx(median.to_numpy())


@pytest.mark.slow
def test_shrinkage_joins_the_two_fits_on_the_key():
    table = make_ragged_table().assign(y=lambda d: d.y + 3 * pd.factorize(d.subject)[0])
    population = mle.fit_hierarchical(NORMAL, table, "subject", shared="sd", quadrature=1)
    separate = mle.fit(NORMAL, table[table.subject != "ann"], by="subject")
    ax = plot.shrinkage(population, separate, "mu")
    assert render_artists(ax)["population median"].get_ydata()[0] == population.population["estimate"]["mu"]
    assert get_points(ax.collections[0]) == approx(np.c_[separate.params["mu"], population.subjects["mu"].iloc[1:]])
