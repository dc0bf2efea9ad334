"""`Model.regress`: a parameter that is a linear predictor on its link scale."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import formulaic
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from helpers import NORMAL, POSITIVE, REAL
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy.special import xlogy
from jax.scipy.stats import bernoulli, norm, poisson
from native_helpers import evaluate_natively, evaluate_with_jax
from pytest import approx
from scipy import stats
from scipy.special import expit

import jaxmle as mle
from jaxmle.data.grouping import resolve_grouping
from jaxmle.problem.binding import bind_table


def compute_poisson_loglik(p, d):
    return poisson.logpmf(d["y"], p["rate"])


def draw_counts(key, p, d):
    return {"y": jax.random.poisson(key, p["rate"], d["x"].shape)}


def make_counts(row_count=240, seed=1):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "id": np.arange(row_count) // 80,
            "x": rng.normal(size=row_count),
            "site": rng.choice(["north", "south", "west"], row_count),
            "dose": rng.choice([1, 2, 10], row_count),
            "is_treated": rng.random(row_count) < 0.5,
            "year": rng.integers(2018, 2024, row_count),
            "income": rng.lognormal(11, 0.7, row_count),
        }
    )
    return table.assign(y=rng.poisson(np.exp(1 + 0.4 * table.x + 0.5 * (table.site == "south"))))


POISSON = mle.Model(compute_poisson_loglik, {"rate": POSITIVE}, simulate=draw_counts)
MODEL, TABLE = POISSON.regress(rate="x + site"), make_counts()
COEFFICIENTS = {"rate[Intercept]": 1.0, "rate[x]": 0.4, "rate[site[T.south]]": 0.5, "rate[site[T.west]]": 0.0}


def get_design(model, table):
    model, groups = bind_table(model, table, None, has_responses=False)
    regression = model.regressions["rate"]
    return model, pd.DataFrame(regression.get_design_matrix(groups.table), columns=regression.terms)


def assert_matches_statsmodels(row, expected, name="rate"):
    labels = [f"{name}[{term}]" for term in expected.params.index]
    assert row[labels].tolist() == approx(expected.params.tolist(), rel=1e-5)
    assert row[[f"{label}_se" for label in labels]].tolist() == approx(expected.bse.tolist(), rel=1e-5)


FACTORS = ["x", "site", "C(dose)", "is_treated", "center(year)", "bs(x, df=4)", "poly(income, 2)", "C(site, Sum)"]
FACTORS += ["np.log(income)", "C(is_treated)", "cr(x, df=3)", "scale(income)", "I(site == 'west')", "Q('year')"]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from(FACTORS), min_size=1, max_size=3), min_size=1, max_size=3), st.booleans())
def test_design_matrix_is_formulaics_and_is_reproduced_for_a_subset(terms, has_intercept):
    formula = " + ".join([str(int(has_intercept)), *map(":".join, terms)])
    expected = pd.DataFrame(formulaic.model_matrix(formula, TABLE, context={})).astype(float)
    model, actual = get_design(POISSON.regress(rate=formula), TABLE)
    pd.testing.assert_frame_equal(actual, expected)
    np.testing.assert_allclose(get_design(model, TABLE[5:7])[1], expected[5:7], atol=1e-12)


@pytest.mark.parametrize(
    ("bounds", "invert_link"),
    [
        (REAL, lambda u: u),
        ((2, None), lambda u: 2 + np.exp(u)),
        ((None, 2), lambda u: 2 - np.exp(-u)),
        ((-1, 3), lambda u: 4 * expit(u) - 1),
        (mle.Param(log=True), np.exp),
    ],
)
def test_bounds_imply_the_link(bounds, invert_link):
    model = mle.Model(lambda p, d: p["w"] * d["y"], {"w": bounds}).regress(w="x")
    actual = mle.evaluate(model, {"w[Intercept]": 0.3, "w[x]": -0.7}, TABLE)
    assert actual == approx((invert_link(0.3 - 0.7 * TABLE.x) * TABLE.y).sum())


@pytest.mark.slow
def test_groups_match_statsmodels_and_an_absent_level_is_nan():
    table = TABLE[(TABLE.id != 1) | (TABLE.site != "west")].sample(frac=1, random_state=0)
    fit = mle.fit(MODEL, table, by="id")
    assert fit.backend == "native" and fit.table.n_params.tolist() == [4, 3, 4] and fit.table.identified.all()
    assert fit.table["rate[site[T.west]]"].isna().tolist() == [False, True, False]
    for key, rows in table.groupby("id"):
        assert_matches_statsmodels(fit.table.loc[key], smf.poisson("y ~ x + site", rows).fit(disp=0))
    assert mle.evaluate(MODEL, fit.table, table, by="id") == approx(fit.loglik)


@pytest.mark.slow
def test_group_without_the_reference_level_is_reported_as_unidentified():
    fit = mle.fit(MODEL, TABLE[(TABLE.id != 1) | (TABLE.site != "north")], by="id")
    assert fit.table.identified.tolist() == [True, False, True] and "rate[site[T.south]]" in repr(fit).split("\n")[1]


@pytest.mark.slow
def test_badly_scaled_terms_give_the_fit_of_standardized_ones():
    table = TABLE.assign(y=TABLE.y * 1000 + TABLE.dose, tiny=TABLE.x * 1e-7, is_high=TABLE.y > 3)
    logistic = mle.Model(lambda p, d: bernoulli.logpmf(d["is_high"], p["rate"]), {"rate": (0, 1)})
    for model, names in ((POISSON, ["rate"]), (logistic, ["rate"]), (NORMAL, ["mu", "sd"])):
        actual, expected = (
            mle.fit(model.regress(**dict.fromkeys(names, formula)), table)
            for formula in ("year + income + tiny", "scale(year) + scale(income) + scale(tiny)")
        )
        assert actual.loglik == approx(expected.loglik, abs=1e-6)
        expected_error = expected.se[f"{names[0]}[scale(year)]"] / table.year.std()
        assert actual.se[f"{names[0]}[year]"] == approx(expected_error, rel=1e-4)


def test_fix_accepts_a_coefficient_or_the_parameter():
    offset_model = POISSON.regress(rate="x + log(dose)").fix(**{"rate[log(dose)]": 1})
    actual = mle.evaluate(offset_model, {"rate[Intercept]": 0.1, "rate[x]": 0.2}, TABLE)
    assert actual == approx(stats.poisson.logpmf(TABLE.y, TABLE.dose * np.exp(0.1 + 0.2 * TABLE.x)).sum())
    expected = stats.poisson.logpmf(TABLE.y, 3).sum()
    for model in (MODEL, get_design(MODEL, TABLE)[0], POISSON.regress(rate="0 + site")):
        assert mle.evaluate(model.fix(rate=3), {}, TABLE) == approx(expected)
        assert mle.evaluate(model, {"rate": 3}, TABLE) == approx(expected)
    with pytest.raises(mle.ModelError, match=r"no term for the fixed 'rate\[z\]'"):
        mle.fit(MODEL.fix(**{"rate[z]": 0}), TABLE)


@pytest.mark.slow
def test_coefficients_are_named_in_starts_and_inference():
    expected = smf.poisson("y ~ x + site", TABLE).fit(disp=0)
    for starts in (COEFFICIENTS, {"rate": 2.0}, mle.fit(POISSON, TABLE), mle.fit(POISSON.regress(rate="x"), TABLE)):
        fit = mle.fit(MODEL, TABLE, starts=starts)
        assert_matches_statsmodels(fit.table.iloc[0], expected)
    assert mle.derive(fit, lambda p: jnp.exp(p["rate[x]"])).estimate.item() == approx(np.exp(expected.params["x"]))
    interval = mle.confint(fit).set_index("param").loc["rate[site[T.south]]"]
    at_endpoint = mle.fit(MODEL.fix(**{"rate[site[T.south]]": interval.upper}), TABLE)
    assert 2 * (fit.loglik - at_endpoint.loglik) == approx(stats.chi2.ppf(0.95, 1), rel=1e-3)
    assert mle.profile(fit, "rate[site[T.south]]").loglik.max() == approx(fit.loglik, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("start", [0.0, 4.0, (1.0, 5.0), lambda d: d["y"].mean()])
def test_start_of_the_parameter_applies_to_the_intercept(start):
    model = mle.Model(compute_poisson_loglik, {"rate": mle.Param(0, None, start=start)}).regress(rate="x + site")
    assert mle.fit(model, TABLE, starts=1).loglik == approx(smf.poisson("y ~ x + site", TABLE).fit(disp=0).llf)


@pytest.mark.slow
def test_nested_formulas_are_tested_whatever_their_term_names():
    models = {
        "constant": POISSON,
        "varied": POISSON.vary("rate", by="site"),
        "x": POISSON.regress(rate="x"),
        "dose": POISSON.regress(rate="dose"),
        "full": POISSON.regress(rate="0 + site + center(x)"),
    }
    comparison = mle.compare(models, TABLE)
    full_loglik = smf.poisson("y ~ x + site", TABLE).fit(disp=0).llf
    for name, formula, df in (("constant", "1", 3), ("varied", "site", 1), ("x", "x", 2)):
        test, null_loglik = comparison.lr_test(name, "full"), smf.poisson(f"y ~ {formula}", TABLE).fit(disp=0).llf
        assert (test.statistic.item(), test.df.item()) == approx((2 * (full_loglik - null_loglik), df))
        assert test.method.item() == "chi-square"
    with pytest.raises(mle.ModelError, match="not nested"):
        comparison.lr_test("dose", "full")


@pytest.mark.slow
def test_simulation_recovery_and_cross_validation():
    simulated = mle.simulate(MODEL, make_counts(2400).drop(columns="y"), params=COEFFICIENTS)
    fit = mle.fit(MODEL, simulated)
    assert all(abs(fit.params[name] - value) < 4 * fit.se[name] for name, value in COEFFICIENTS.items())
    recovery = mle.recover(MODEL, TABLE, params={"rate": (2, 9), "rate[x]": (-1, 1)}, n=10, intervals=None)
    slopes = recovery.table[recovery.table.param == "rate[x]"]
    assert np.corrcoef(slopes.true, slopes.estimate)[0, 1] > 0.95
    score = mle.cross_validate(MODEL, TABLE, folds="id").loglik.iloc[0]
    training, held_out = TABLE[TABLE.id > 0], TABLE[TABLE.id == 0]
    rates = smf.poisson("y ~ x + site", training).fit(disp=0).predict(held_out)
    assert score == approx(stats.poisson.logpmf(held_out.y, rates).sum())


def test_saved_fit_reproduces_the_encoding_for_new_rows(tmp_path):
    model = POISSON.regress(rate="scale(x) + bs(income, df=3) + C(dose) + site")
    fit = mle.fit(model, TABLE, starts={"rate": 3.0})
    mle.save(fit, path := tmp_path / "fit.mle")
    pd.testing.assert_frame_equal(mle.load(path).table, fit.table)
    expected = get_design(fit.model, TABLE)[1][:2]
    for other_model in (model, get_design(model, TABLE[20:])[0], pickle.loads(pickle.dumps(fit.model))):
        pd.testing.assert_frame_equal(get_design(mle.load(path, other_model).model, TABLE[:2])[1], expected)
    with pytest.raises(mle.ModelError, match="has the formulas"):
        mle.load(path, MODEL)


def test_levels_follow_declared_categories_in_any_table_format():
    order = ["west", "unused", "north", "south"]
    for table in (
        TABLE.astype({"site": pd.CategoricalDtype(order)}),
        pl.from_pandas(TABLE).with_columns(pl.col("site").cast(pl.Enum(order))),
    ):
        assert list(get_design(MODEL, table)[1])[2:] == ["site[T.north]", "site[T.south]"]
    table = {"dose": [1.0, 2.0, np.nan], "a b": [1, 3, None], "scale": [" u", "v", None]}
    design = get_design(POISSON.regress(rate="C(dose) + log(`a b`) + C(scale)"), table)[1]
    assert list(design) == ["Intercept", "C(dose)[T.2]", "log(`a b`)", "C(scale)[T.v]"] and len(design) == 2


@pytest.mark.slow
def test_many_concave_groups_take_one_start_from_a_table_or_arrays():
    rng, design = np.random.default_rng(0), TABLE[:40]
    y = rng.poisson(np.exp(2 + 0.4 * design.x.to_numpy()), (2100, 40))
    y[7, design.site == "west"] = 0
    arrays = {"y": y, "x": design.x.to_numpy()[None], "site": design.site.to_numpy(str)[None]}
    table = pd.concat([design] * len(y)).assign(y=y.ravel(), id=np.arange(y.size) // 40)
    with pytest.warns(UserWarning, match="converge"), ThreadPoolExecutor(2) as executor:
        fits = mle.fit(MODEL, arrays, batch_ndim=1), mle.fit(MODEL, table, by="id", executor=executor)
    for fit in fits:
        assert np.flatnonzero(fit.table.n_starts > 1).tolist() == [7] and fit.table.status[7] == "unbounded"
        expected = smf.poisson("y ~ x + site", design.assign(y=y[2050])).fit(disp=0)
        assert_matches_statsmodels(fit.table.loc[2050], expected)


@pytest.mark.slow
def test_coefficient_can_be_shared():
    expected = smf.poisson("y ~ x + C(id) * site", TABLE).fit(disp=0)
    fit = mle.fit(MODEL, TABLE, by="id", shared=["rate[x]"])
    assert fit.params["rate[x]"] == approx(np.full(3, expected.params["x"]), rel=1e-5)
    assert fit.se["rate[x]"] == approx(np.full(3, expected.bse["x"]), rel=1e-4)


def test_rows_that_a_batch_shares_are_encoded_once():
    design = TABLE[:30]
    arrays = {
        "y": np.ones((4, 5, 30)),
        "x": design.x.to_numpy()[None, None],
        "site": design.site.to_numpy(str)[None, None],
    }
    model, groups = bind_table(MODEL, *resolve_grouping(arrays, None, 2))
    assert model.regressions["rate"].get_design_matrix(groups.table).shape == (30, 4)
    expected = mle.evaluate(MODEL, COEFFICIENTS, design.assign(y=1))
    assert mle.evaluate(MODEL, COEFFICIENTS, arrays, batch_ndim=2) == approx(np.full((4, 5), expected))


def update_value(p, value, t):
    choice = t.choice("choice", p["beta"] * value)
    return value.at[choice].add(p["alpha"] * (t.outcome("reward") - value[choice]))


@pytest.mark.slow
def test_trial_model_with_a_factor_equals_vary_and_allows_missing_values_in_missed_trials():
    task = mle.Task(
        responses={"choice": [0, 1]},
        outcomes={"reward": lambda key, t: jax.random.bernoulli(key, 0.3 + 0.4 * t["choice"])},
    )
    model = mle.TrialModel(update_value, {"alpha": (0, 1), "beta": (0, 20)}, task=task, init=lambda p: jnp.zeros(2))
    model, design = model.vary("beta", by="is_treated"), make_counts(900)[["site", "is_treated"]]
    table = mle.simulate(model.regress(alpha="site"), design, params={"alpha": 0.3, "beta": 4.0})
    table.loc[[0, 5], ["choice", "reward", "site"]] = np.nan
    actual, expected = mle.fit(model.regress(alpha="site"), table), mle.fit(model.vary("alpha", by="site"), table)
    assert actual.backend == "native" and actual.loglik == approx(expected.loglik)
    assert expit(actual.params["alpha[Intercept]"]) == approx(expected.params["alpha[north]"], rel=1e-4)
    with pytest.raises(mle.ModelError, match="'reward' before it has happened"):
        mle.fit(model.regress(alpha="reward"), table)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("x + stie", r"no column 'stie'. Did you mean 'site'\?.*'x \+ stie' of 'rate'"),
        ("log(incme)", "no column 'incme'"),
        ("gap", r"'gap' has a missing value in row 3 \(id 0\)"),
        ("center(gap)", "'gap' has a missing value in row 3"),
        ("log(y)", r"the term 'log\(y\)' is -inf in row \d+"),
        ("x + dose + I(2 * x - 1)", r"term 'I\(2 \* x - 1\)' is collinear with 'Intercept', 'x', so"),
        ("site + I(site == 'west')", r"is collinear with 'site\[T.west\]', so"),
        ("I(0 * x)", "is zero in every row"),
        ("C(dose, levels=[1, 2])", r"is 10 in row \d+"),
        ("date", "Convert it to plain numbers"),
    ],
)
def test_invalid_data_is_named(formula, message):
    table = TABLE.assign(gap=TABLE.x.mask(TABLE.index == 3), date=pd.Timestamp("2020-01-01"))
    with pytest.raises(mle.DataError, match=message):
        mle.fit(POISSON.regress(rate=formula), table, by="id")


@pytest.mark.parametrize(("column", "value"), [("site", "east"), ("dose", 5)])
def test_unseen_level_is_named(column, value):
    model = get_design(POISSON.regress(rate="site + C(dose)"), TABLE)[0]
    with pytest.raises(mle.DataError, match=f"{column}.*{value!r} in row 0"):
        get_design(model, TABLE.assign(**{column: value}))


@pytest.mark.parametrize(
    ("spec", "formula", "message"),
    [
        (REAL, "y ~ x", "has a left side.*w='x'"),
        (REAL, "x +* z", "Cannot parse"),
        (REAL, "x | id", "fit_hierarchical"),
        (REAL, "0", "no terms"),
        (REAL, ["x"], "must be a string"),
        (REAL, "smooth(x)", "Cannot evaluate.*smooth"),
        ((1, 1), "x", "it is fixed"),
        (mle.Param(shape=2), "x", "not a scalar"),
        (mle.Simplex(3), "x", "not a scalar"),
        (mle.Param(0, lambda d: d["y"].max()), "x", "function of the data"),
        (mle.Param(prior=norm.logpdf), "x", "its prior"),
    ],
)
def test_invalid_model_is_named(spec, formula, message):
    with pytest.raises(mle.ModelError, match=message):
        mle.fit(mle.Model(lambda p, d: -((d["y"] - p["w"]) ** 2), {"w": spec}).regress(w=formula), TABLE)


def test_native_xlogy_of_a_log_link_has_the_derivatives_of_jax():
    def compute_sum(x, counts):
        return xlogy(counts, jnp.exp(x[0] + x[1] * counts)).sum() + xlogy(x[1], jnp.exp(x[0]))

    points, data = np.array([[0.3, -0.2], [-2.0, 0.0], [np.nan, 1.0]]), (np.tile([0.0, 1, 4, 0], (3, 1)),)
    actual, expected = (evaluate(compute_sum, points, data) for evaluate in (evaluate_natively, evaluate_with_jax))
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-12)
    for actual_derivative, expected_derivative in zip(actual[1:], expected[1:], strict=True):
        np.testing.assert_allclose(actual_derivative[:2], expected_derivative[:2], atol=1e-12)


def test_likelihood_that_mixes_rows_is_rejected():
    model = mle.Model(lambda p, d: -((d["y"] - jnp.cumsum(p["w"] * d["x"])) ** 2), {"w": (0, 1)})
    with pytest.raises(mle.ModelError, match="`regress` gives 'w' one value for each row"):
        mle.fit(model.regress(w="site"), TABLE)


@pytest.mark.slow
def test_joint_prior_identifies_collinear_terms():
    def compute_log_prior(p):
        return norm.logpdf(p["rate[x]"]) + norm.logpdf(p["rate[I(x)]"])

    model = mle.Model(compute_poisson_loglik, {"rate": POSITIVE}, log_prior=compute_log_prior)
    fit = mle.fit(model.regress(rate="x + I(x)"), TABLE)
    assert fit.params["rate[x]"] == approx(fit.params["rate[I(x)]"])
    with pytest.raises(mle.ModelError, match=r"reads p\['rate\[I\(x\)\]'\], but the parameters are"):
        mle.fit(model.regress(rate="x"), TABLE)


def test_formula_of_a_fit_loaded_without_its_model_is_not_evaluated(tmp_path, capsys):
    mle.save(mle.fit(POISSON.regress(rate="I(x + (print('evaluated') or 0))"), TABLE), path := tmp_path / "fit.mle")
    assert "evaluated" in capsys.readouterr().out
    comparison = mle.compare({"loaded": mle.load(path), "full": mle.fit(MODEL, TABLE, starts=mle.load(path))})
    with pytest.raises(mle.ModelError, match="loaded without its model"):
        comparison.lr_test("loaded", "full", at={"rate[site[T.south]]": 0, "rate[site[T.west]]": 0})
    assert not capsys.readouterr().out


@pytest.mark.parametrize("formula", ["income", "site:income", "log(income)"])
def test_numbers_as_text_are_not_silently_a_factor(formula):
    text = TABLE.income.round(1).astype(str)
    for values, message in (
        (text, "'income' holds numbers as text, such as"),
        (text.str.replace(".", ","), "`decimal`"),
        (text.mask(TABLE.index == 5, "n.d."), "'n.d.' in row 5"),
    ):
        with pytest.raises(mle.DataError, match=message):
            get_design(POISSON.regress(rate=formula), TABLE.assign(income=values))


def test_numbers_as_text_can_be_declared_a_factor():
    text = TABLE.dose.astype(str)
    for formula, values in (("C(dose)", text), ("dose", text.astype("category")), ("dose", text.replace("10", "3+"))):
        assert get_design(POISSON.regress(rate=formula), TABLE.assign(dose=values))[1].shape[1] == 3


def test_formula_syntax_errors_give_the_remedy():
    for formula in ("x + x**2", "x^2", "log(income) ** 2"):
        with pytest.raises(mle.ModelError, match=r"For a power, write I\(x\*\*2\)"):
            POISSON.regress(rate=formula)
    with pytest.raises(mle.ModelError, match="backticks"):
        POISSON.regress(rate="x + two words")
    assert get_design(POISSON.regress(rate="(x + dose)**2 + I(x**2)"), TABLE)[1].shape[1] == 5


def test_centered_cubic_spline_is_fitted_with_an_intercept_and_saved(tmp_path):
    model = POISSON.regress(rate='cr(x, df=5, constraints="center")')
    fit = mle.fit(model, TABLE, starts={"rate": 3.0})
    mle.save(fit, path := tmp_path / "fit.mle")
    predictions = mle.predict(mle.load(path, model), TABLE[:3], param="rate")
    pd.testing.assert_frame_equal(predictions, mle.predict(fit, param="rate")[:3])


def test_levels_that_differ_in_case_are_reported():
    with pytest.warns(UserWarning, match="'South' and 'south' in column 'site'") as records:
        mle.fit(MODEL, TABLE.assign(site=TABLE.site.mask(TABLE.index < 5, "South")), starts={"rate": 3.0})
    assert len(records) == 1


def test_prediction_from_unidentified_coefficients_warns():
    fit = mle.fit(MODEL, TABLE[(TABLE.id != 1) | (TABLE.site != "north")], by="id")
    with pytest.warns(UserWarning, match=r"not identified: rate\[Intercept\]"):
        mle.predict(fit, {"id": [1], "x": [0.0], "site": ["north"]}, param="rate")
    for data in (None, {"id": [0], "x": [0.0], "site": ["north"]}):
        assert mle.predict(fit, data, param="rate").prediction.notna().all()
