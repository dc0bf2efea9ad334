"""`Model.fix` with one element of an array, and models with no parameters."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import gamma, norm

import jaxmle as mle
from jaxmle import models

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
DATA = {"X": X, "y": X @ [1, 0.2, 2] + RNG.normal(size=60), "g": np.arange(60) // 30, "cue": np.tile(["a", "c"], 30)}


def compute_loglik(p, d):
    return norm.logpdf(d["y"], (d["X"] * p["b"]).sum(-1))


def draw_response(key, p, d):
    return {"y": (d["X"] * p["b"]).sum(-1) + jax.random.normal(key, d["X"].shape[:1])}


def compute_upper_bound(d):
    return 10 * jnp.abs(d["y"]).max()


def make_regression(**options):
    return mle.Model(compute_loglik, {"b": mle.Param(shape=3, **options)}, simulate=draw_response)


def solve_least_squares(rows, fixed_value=0.0):
    first, last = np.linalg.lstsq(X[rows][:, [0, 2]], (DATA["y"] - fixed_value * X[:, 1])[rows])[0]
    return [first, fixed_value, last]


def test_fixed_element_through_fit_inference_and_storage(tmp_path):
    full = make_regression(upper=compute_upper_bound, start=1.0)
    null = pickle.loads(pickle.dumps(full.fix(**{"b[1]": 0.5})))
    comparison = mle.compare({"null": null, "full": full}, DATA)
    fit = comparison.fits["null"]
    np.testing.assert_allclose(fit.params["b"], solve_least_squares(slice(None), 0.5), atol=1e-7)
    assert np.isnan(fit.se["b"]).tolist() == [False, True, False]
    assert fit.table[["n_params", "at_bound", "identified"]].to_numpy().tolist() == [[2, "", True]]
    assert comparison.lr_test("null", "full")[["df", "method"]].to_numpy().tolist() == [[1, "chi-square"]]
    assert mle.evaluate(null, {"b": fit.params["b"] + [0, 9, 0]}, DATA) == pytest.approx(fit.loglik)
    pd.testing.assert_frame_equal(mle.simulate(fit), mle.simulate(fit, params={"b": fit.params["b"] + [0, 9, 0]}))
    assert mle.fit(null, DATA, starts={"b": [1, 1, 1]}).loglik == pytest.approx(fit.loglik)
    for method in ("profile", "wald", "sandwich"):
        assert mle.confint(fit, method=method, starts=0).dropna().param.tolist() == ["b[0]", "b[2]"]
    with pytest.raises(mle.ModelError, match="is fixed"):
        mle.profile(fit, "b[1]")
    mle.save(fit, path := tmp_path / "fit.mle")
    for loaded in (mle.load(path), mle.load(path, null, DATA)):
        assert [line.split()[0] for line in str(loaded).splitlines() if "fixed" in line.split()] == ["b[1]"]
        assert mle.covariance(loaded).columns.tolist() == ["b[0]", "b[2]"]


def test_fixed_element_is_not_recovered():
    model = make_regression(lower=0, upper=9, log=True).fix(**{"b[1]": 0})
    recovery = mle.recover(model, {"X": X}, n=4, params={"b": (1, 2)}, intervals="wald")
    assert recovery.summary.index.tolist() == ["b[0]", "b[2]"]
    assert recovery.table.status.eq("converged").all()


def test_prior_of_fixed_element_is_ignored():
    """The gamma density is zero at the fixed value."""
    options = {"lower": 0, "prior": lambda b: gamma.logpdf(b, 2)}
    actual = mle.fit(make_regression(**options).fix(**{"b[1]": 0}), DATA)
    expected = mle.fit(mle.Model(compute_loglik, {"b": mle.Param(shape=2, **options)}), DATA | {"X": X[:, [0, 2]]})
    columns = ["loglik", "logpost", "log_evidence"]
    np.testing.assert_allclose(actual.table[columns], expected.table[columns], rtol=1e-6)


@pytest.mark.parametrize("backend", ["native", pytest.param("xla", marks=pytest.mark.slow)])
def test_infinite_derivative_of_fixed_element_is_ignored(backend):
    model = mle.Model(lambda p, d: norm.logpdf(d["y"], d["X"] @ p["b"] ** 0.5), {"b": mle.Param(0, 99, shape=3)})
    fit = mle.fit(model.fix(**{"b[1]": 0}), DATA, starts=4, backend=backend)
    np.testing.assert_allclose(fit.params["b"] ** 0.5, solve_least_squares(slice(None)), atol=1e-6)
    assert np.isnan(fit.se["b"]).tolist() == [False, True, False]


def test_fixed_element_of_varied_parameter():
    model = make_regression()
    varied = model.vary("b", by="cue")
    fit = mle.fit(varied.fix(**{"b[1]": 0}), DATA, starts=2)
    np.testing.assert_allclose(fit.params["b[c]"], solve_least_squares(DATA["cue"] == "c"), atol=1e-7)
    for nested, expected_count in [
        (model.fix(**{"b[1]": 0}).vary("b", by="cue"), 4),
        (varied.fix(**{"b[a][1]": 0}), 5),
        (varied.fix(**{"b[a][1]": 0}).fix(**{"b[a][0]": 1, "b[2]": 2}), 2),
        (fit.model.fix(**{"b[0]": 1}), 2),
    ]:
        assert len(nested.bind_levels(mle.data.Table(DATA)).layout.free_labels) == expected_count


def test_elements_are_fixed_repeatedly_and_validated():
    params = {"b": mle.Param(-1, lambda d: 1, shape=(2, 2)), "w": mle.Simplex(3), "s": (0, 1)}
    model = mle.Model(compute_loglik, params).fix(**{"b[0,1]": 0}).fix(**{"b[1, 0]": 0.5, "b[1,1]": 1})
    assert model.layout.free_labels[:2] == ["b[0,0]", "w[0]"]
    assert model.fix(**{"b[0,0]": 0}).params["b"].is_fixed
    for label, value, message in [
        ("w[0]", 0.5, "Simplex constrain"),
        ("b[0]", 0, "has shape"),
        ("b[0,2]", 0, "has shape"),
        ("s[0]", 0, "has shape"),
        ("b[0,0]", -2, "outside its bounds"),
        ("b[0,1]", 1, "outside its bounds"),
        ("b[0,0]", [0, 0], r"b\[0,0\]"),
        ("b[0,0]", None, "must be a number"),
        ("c[0]", 0, "no parameter 'c'"),
    ]:
        with pytest.raises(mle.ModelError, match=message):
            model.fix(**{label: value})


def guess_choice(p, state, t):
    t.choice("choice", jnp.zeros(2))


def make_chance_models(kind):
    """Return a chance baseline, a model that it is nested in, and the values at which that reduces to it."""
    if kind == "trial":
        task = mle.Task({"choice": [0, 1]})

        def choose_with_bias(p, state, t):
            t.choice("choice", jnp.array([0, p["bias"]]))

        return mle.TrialModel(guess_choice, {}, task=task), mle.TrialModel(
            choose_with_bias, {"bias": (-3, 3)}, task=task
        )

    def compute_terms(p, d):
        return jax.nn.log_sigmoid((2 * d["choice"] - 1) * p.get("bias", 0.0))

    def draw_choices(key, p, d):
        return {"choice": jax.random.bernoulli(key, jax.nn.sigmoid(p.get("bias", 0.0)), d["trial"].shape).astype(int)}

    return (mle.Model(compute_terms, params, simulate=draw_choices) for params in ({}, {"bias": (-3, 3)}))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "trial"])
def test_model_without_parameters(kind, tmp_path):
    chance, biased = make_chance_models(kind)
    data = mle.simulate(chance, models.design(3, 20), by="subject")
    expected = np.full(3, 20 * np.log(0.5))
    np.testing.assert_allclose(mle.evaluate(chance, {}, data, by="subject"), expected)
    fit = mle.fit(chance, data, by="subject")
    mle.save(fit, path := tmp_path / "fit.mle")
    for result in (fit, mle.load(path), mle.load(path, chance, data), mle.fit(chance, data, by="subject", starts=fit)):
        assert (result.params, result.se) == ({}, {})
        assert result.table.columns[0] == result.optima.columns[0] == "loglik"
        np.testing.assert_allclose(result.table.bic, -2 * expected)
        assert "no parameters" in str(result) and "!" not in str(result)
        assert mle.confint(result).empty and mle.covariance(result).empty
    assert "no parameters" in mle.fit(chance, data)._repr_html_()
    assert mle.simulate(fit, draws=2).shape == (120, 4)
    assert mle.bootstrap(fit, 2).columns.tolist() == ["subject", "draw", "loglik", "status"]
    assert "placeholder" not in str(mle.cross_validate(chance, data, by="subject", folds=2))

    comparison = mle.compare({"chance": chance, "biased": biased}, data, by="subject")
    assert comparison.totals.n_params.tolist() == [0, 3]
    assert len(comparison.bms()) == 2 and "chance" in str(comparison)
    assert comparison.lr_test("chance", "biased", at={"bias": 0}).df.tolist() == [1, 1, 1]
    assert comparison.lr_test("chance", "biased", at={"bias": 0}, method="bootstrap", n=3).p_value.notna().all()
    recovery = mle.recover(comparison, n=4, intervals="wald")
    assert recovery.confusion.shape == (2, 2) and recovery.parameters["chance"].table.empty
    assert "placeholder" not in str(recovery) + str(mle.recover(chance, data[["trial"]], n=2, params="priors"))


@pytest.mark.slow
def test_evidence_of_model_without_parameters_is_its_likelihood():
    null = mle.Model(lambda p, d: norm.logpdf(d["y"]), {})
    full = mle.Model(lambda p, d: norm.logpdf(d["y"], p["mu"]), {"mu": mle.Param(prior=norm.logpdf)})
    comparison = mle.compare({"null": null, "full": full}, DATA)
    assert comparison.criterion == "log_evidence"
    assert comparison.evidence()["null"].item() == pytest.approx(comparison.fits["null"].loglik)
    assert mle.solve(null, {"y": DATA["y"]}).loglik == pytest.approx(comparison.fits["null"].loglik, rel=1e-5)
