"""Pytree parameters, the limited-memory search, minibatches, deferred errors and the one-start concave search."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy.stats import norm
from scipy import optimize, special, stats

import jaxmle as mle
from jaxmle.optimizers.large_solvers import select_rows
from jaxmle.sklearn import MLEstimator

ignore_convergence_warning = pytest.mark.filterwarnings("ignore:.*did not converge")


def predict_with_network(p, d):
    return jax.vmap(p["network"])(d["x"])


def compute_network_loglik(p, d):
    return norm.logpdf(d["y"], predict_with_network(p, d), p["sd"])


def simulate_with_network(key, p, d):
    return {"y": predict_with_network(p, d) + p["sd"] * jax.random.normal(key, d["x"].shape[:1])}


def make_network_model(width):
    network = eqx.nn.MLP(2, "scalar", width, 2, jnp.tanh, key=jax.random.key(0))
    return mle.Model(
        compute_network_loglik,
        {"network": mle.Pytree(network, prior=stats.norm(0, 1)), "sd": mle.Param(0.05, 5, start=1.0)},
        predict=predict_with_network,
        simulate=simulate_with_network,
    )


def predict_with_line(p, d):
    return d["x"] @ p["line"]["slopes"] + p["line"]["intercept"]


def compute_linear_loglik(p, d):
    return norm.logpdf(d["y"], predict_with_line(p, d), 0.5)


def make_linear_model(slope_count):
    line = {"slopes": np.zeros(slope_count), "intercept": np.zeros(()), "label": "constant"}
    return mle.Model(compute_linear_loglik, {"line": mle.Pytree(line)}, predict=predict_with_line)


def simulate_lines(row_count, slope_count):
    """Return data, and the estimates and standard errors of least squares, with the intercept first."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, slope_count)) * rng.uniform(0.1, 10, slope_count)
    y = 1 + x @ rng.normal(0, 0.1, slope_count) + rng.normal(0, 0.5, row_count)
    design = np.c_[np.ones(row_count), x]
    inverse = np.linalg.inv(design.T @ design)
    return {"x": x, "y": y}, inverse @ design.T @ y, 0.5 * np.sqrt(np.diag(inverse))


@pytest.fixture(scope="module")
def surface():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2))
    return {"x": x, "y": np.sin(x[:, 0]) * x[:, 1] + rng.normal(0, 0.2, 300), "half": np.arange(300) // 160}


@pytest.fixture(scope="module")
def network_fit(surface):
    with pytest.warns(UserWarning, match="max_steps"):
        return mle.fit(make_network_model(60), surface, max_steps=100)


@given(st.lists(st.lists(st.integers(0, 3), max_size=3), max_size=3), st.lists(st.integers(1, 2), max_size=2))
@settings(max_examples=25, deadline=None)
def test_flattening_inverts_building_a_tree(shapes, batch_shape):
    spec = mle.Pytree({"arrays": [np.ones(shape) for shape in shapes], "bias": np.ones(2), "size": 3, "act": abs})
    values = np.random.default_rng(0).normal(size=(*batch_shape, *spec.dims))
    tree = spec.build_tree(values)
    assert (tree["size"], tree["act"], tree["bias"].shape) == (3, abs, (*batch_shape, 2))
    np.testing.assert_array_equal(spec.flatten_tree(tree, "The tree"), values)


@pytest.mark.parametrize("initial", [{"a": 1.0}, {"a": np.array([np.nan])}, {"a": np.array([1j])}])
def test_invalid_initial_tree_is_rejected(initial):
    with pytest.raises(mle.ModelError, match="initial"):
        mle.Pytree(initial)


def test_small_pytree_has_standard_errors_of_its_own_structure():
    data, expected, expected_se = simulate_lines(50, 2)
    fit = mle.fit(make_linear_model(2), data)
    assert fit.params["line"]["label"] == "constant"
    np.testing.assert_allclose(fit.params["line"]["slopes"], expected[1:], rtol=1e-7)
    np.testing.assert_allclose(fit.se["line"]["intercept"], expected_se[0], rtol=1e-7)


def test_network_keeps_its_class_and_reports_no_errors(network_fit, surface):
    assert isinstance(network_fit.params["network"], eqx.nn.MLP)
    assert network_fit.params["sd"] < 0.3
    assert network_fit.table.n_starts.item() == 2 and network_fit.table.shape[1] < 20
    assert "Standard errors were not computed" in repr(network_fit)
    assert mle.evaluate(network_fit.model, network_fit.params, surface) == pytest.approx(network_fit.loglik)
    assert mle.score(network_fit, surface).loglik.item() == pytest.approx(network_fit.loglik)
    assert np.corrcoef(mle.simulate(network_fit).y, surface["y"])[0, 1] > 0.7


@pytest.mark.parametrize("request_errors", [mle.covariance, mle.confint, lambda fit: mle.derive(fit, len)])
def test_covariance_past_the_limit_is_rejected(network_fit, request_errors):
    with pytest.raises(mle.ModelError, match="limit is 3,000"):
        request_errors(network_fit)


def test_network_survives_pickling_and_saving(network_fit, tmp_path):
    mle.save(network_fit, path := tmp_path / "fit.mle")
    for restored in (pickle.loads(pickle.dumps(network_fit)), mle.load(path, network_fit.model)):
        assert mle.evaluate(restored.model, restored.params, network_fit.data) == pytest.approx(network_fit.loglik)
    expected = network_fit.params["network"].layers[1].weight
    np.testing.assert_array_equal(mle.load(path).params["network"][".layers[1].weight"], expected)
    assert repr(mle.load(path)) == repr(network_fit)
    with pytest.raises(mle.ModelError, match="differs"):
        mle.load(path, make_network_model(5))


@ignore_convergence_warning
def test_earlier_fit_is_continued(network_fit, surface):
    for starts in (network_fit, network_fit.params):
        table = mle.fit(network_fit.model, surface, starts=starts, max_steps=5).table
        assert table.n_starts.item() == 1 and table.logpost.item() > network_fit.table.logpost.item()


@pytest.mark.slow
def test_network_predicts_with_plug_in_intervals(network_fit, surface):
    with pytest.warns(UserWarning, match="omit the uncertainty"):
        frame = mle.predict(network_fit, {"x": surface["x"][:20]}, interval="prediction", draws=1000)
    np.testing.assert_allclose(frame.prediction, mle.predict(network_fit).prediction[:20])
    np.testing.assert_allclose(frame.se, network_fit.params["sd"], rtol=0.1)
    assert np.std(mle.residuals(network_fit)) < 0.3
    with pytest.raises(mle.ModelError, match="limit is 3,000"):
        mle.predict(network_fit, interval="confidence")


@pytest.mark.slow
@ignore_convergence_warning
def test_weights_apply_to_a_pytree_and_to_minibatches():
    data, *_ = simulate_lines(400, 2)
    data |= {"count": np.arange(400) % 3, "y": data["y"] + 2 * (np.arange(400) % 3)}
    model, root = make_linear_model(2), np.sqrt(data["count"])
    expected = np.linalg.lstsq(root[:, None] * np.c_[np.ones(400), data["x"]], root * data["y"])[0][0]
    assert mle.fit(model, data, weights="count").params["line"]["intercept"] == pytest.approx(expected)
    fit = mle.fit(model, data, weights="count", optimizer=optax.adam(0.01), batch_size=64, max_steps=2000)
    assert fit.params["line"]["intercept"] == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    "call",
    [
        lambda fit: mle.fit(fit.model, fit.data, by="half", shared="network"),
        lambda fit: mle.fit(fit.model, fit.data, starts=fit.table),
        lambda fit: mle.evaluate(fit.model, {"network": {"weight": np.ones(3)}, "sd": 1}, fit.data),
        lambda fit: mle.compare({"a": fit.model, "b": fit.model.fix(sd=1)}, fit.data),
        lambda fit: mle.fit_hierarchical(fit.model, fit.data, by="half"),
        lambda fit: fit.model.vary("network", by="half"),
        mle.bootstrap,
    ],
)
def test_unsupported_uses_of_a_network_are_rejected(network_fit, call):
    with pytest.raises(mle.ModelError, match="network"):
        call(network_fit)


@pytest.mark.slow
def test_fixed_network_leaves_a_small_model(network_fit, surface):
    fit = mle.fit(network_fit.model.fix(network=network_fit.params["network"]), surface)
    with jax.enable_x64():
        residuals = surface["y"] - predict_with_network(fit.params, surface)
        assert fit.params["sd"] == pytest.approx(np.sqrt(np.mean(residuals**2)))
    assert fit.se["sd"] > 0


@pytest.mark.slow
@ignore_convergence_warning
def test_groups_get_their_own_networks_on_any_executor(surface, tmp_path):
    model, options = make_network_model(24), {"by": "half", "optimizer": optax.adam(0.01), "batch_size": 32}
    fit = mle.fit(model, surface, max_steps=200, **options)
    assert fit.params["network"].layers[0].weight.shape == (2, 24, 2)
    np.testing.assert_allclose(mle.evaluate(model, fit.params, surface, by="half"), fit.loglik)
    second_half = {name: column[160:] for name, column in surface.items()}
    assert mle.score(fit, second_half).loglik.item() == pytest.approx(fit.loglik[1])
    with ThreadPoolExecutor(2) as executor:
        again = mle.fit(model, surface, max_steps=200, executor=executor, checkpoint=tmp_path, **options)
    np.testing.assert_array_equal(again.loglik, fit.loglik)


@pytest.mark.slow
@ignore_convergence_warning
def test_estimator_fits_a_network(surface):
    estimator = MLEstimator(make_network_model(24), optimizer=optax.adam(0.01), batch_size=32, starts=1, max_steps=600)
    assert np.std(estimator.fit(surface["x"], surface["y"]).predict(surface["x"]) - surface["y"]) < 0.35


@pytest.mark.slow
def test_large_regression_converges_and_computes_errors_on_request():
    data, expected, expected_se = simulate_lines(1500, 520)
    fit = mle.fit(make_linear_model(520), data)
    assert fit.status == "converged" and fit.inverse_information.size == 0
    intervals = mle.confint(fit)
    np.testing.assert_allclose((intervals.estimate - expected) / expected_se, 0, atol=1e-3)
    np.testing.assert_allclose(np.sqrt(np.diag(mle.covariance(fit))), expected_se, rtol=1e-6)
    np.testing.assert_allclose(intervals.upper - intervals.estimate, stats.norm.ppf(0.975) * expected_se, rtol=1e-6)
    assert mle.predict(fit, {"x": np.zeros((1, 520))}, "confidence").se.item() == pytest.approx(expected_se[0])
    assert mle.derive(fit, lambda p: p["line"]["intercept"]).se.item() == pytest.approx(expected_se[0])


@pytest.mark.slow
def test_limited_memory_search_respects_bounds():
    data, *_ = simulate_lines(1000, 510)
    model = mle.Model(lambda p, d: norm.logpdf(d["y"], d["x"] @ p["b"]), {"b": mle.Param(0, None, shape=510)})
    fit, expected = mle.fit(model, data), optimize.nnls(data["x"], data["y"])[0]
    assert fit.status == "converged"
    np.testing.assert_allclose(fit.params["b"], expected, atol=1e-4)
    assert fit.table.at_bound.item().count("b") == (expected == 0).sum()


@pytest.mark.slow
def test_large_fit_reports_a_missing_maximum():
    data = {name: column[:100] for name, column in simulate_lines(600, 510)[0].items()}
    model = mle.Model(
        lambda p, d: jax.nn.log_sigmoid(jnp.sign(d["y"]) * (d["x"] @ p["b"])), {"b": mle.Param(shape=510)}
    )
    with pytest.warns(UserWarning, match="unbounded"):
        mle.fit(model, data)
    with pytest.warns(UserWarning, match="stalled"):
        mle.fit(make_linear_model(510), data, optimizer=optax.sgd(1e-20))


@given(st.integers(2, 40), st.integers(1, 39), st.integers(0, 3))
@settings(max_examples=5, deadline=None)
def test_an_epoch_visits_every_row(row_count, batch_size, epoch):
    epoch_length = -(-row_count // batch_size)
    with jax.enable_x64():
        steps = epoch * epoch_length + jnp.arange(epoch_length)
        rows = jax.jit(jax.vmap(lambda step: select_rows(7, step, row_count, batch_size)))(steps)
    assert set(np.ravel(rows).tolist()) == set(range(row_count))


@pytest.mark.slow
@ignore_convergence_warning
def test_minibatches_are_seeded_and_weigh_the_prior_correctly():
    y = np.random.default_rng(0).normal(3, 1, 1001)
    model = mle.Model(
        lambda p, d: norm.logpdf(d["y"], p["mu"]), {"mu": mle.Param(start=0, prior=lambda mu: -1001 * mu**2 / 2)}
    )
    options = {"optimizer": optax.adam(0.01), "batch_size": 50, "starts": 1, "max_steps": 1000}
    first, same, other = (mle.fit(model, {"y": y}, seed=seed, **options) for seed in (0, 0, 1))
    assert first.params["mu"] == same.params["mu"] != other.params["mu"]
    assert first.params["mu"] == pytest.approx(y.mean() / 2, abs=0.05)
    assert first.loglik == pytest.approx(stats.norm.logpdf(y, first.params["mu"]).sum())


@pytest.mark.parametrize(
    "loglik",
    [
        lambda p, d: norm.logpdf(d["y"][1:], p["a"] * d["y"][:-1]),
        lambda p, d: norm.logpdf(d["y"] - d["y"].mean(), p["a"]),
        lambda p, d: norm.logpdf(d["y"], p["a"] * jnp.cumsum(d["y"])),
        lambda p, d: norm.logpdf(d["y"], p["a"] * np.ones(300)),
    ],
)
def test_minibatches_of_dependent_rows_are_rejected(loglik, surface):
    with pytest.raises(mle.ModelError, match="independent rows"):
        mle.fit(mle.Model(loglik, {"a": (-1, 1)}), surface, optimizer=optax.adam(0.1), batch_size=16)


def test_minibatches_need_an_optax_optimizer(surface):
    with pytest.raises(mle.ModelError, match="Optax"):
        mle.fit(make_linear_model(2), surface, batch_size=16)


@pytest.mark.slow
@pytest.mark.parametrize("is_scaled_by_length", [False, True])
def test_long_concave_regression_takes_one_start(is_scaled_by_length):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(27_001, 40))
    sign = np.sign(x @ rng.normal(0, 0.2, 40) + rng.logistic(size=len(x)))

    def compute_loglik(p, d):
        terms = jax.nn.log_sigmoid(d["sign"] * (d["x"] @ p["b"]))
        return terms * (terms.shape[0] / len(x)) if is_scaled_by_length else terms

    model = mle.Model(compute_loglik, {"b": mle.Param(shape=40)})
    fit = mle.fit(model, {"x": x, "sign": sign}, backend="xla")
    probability = special.expit(sign * (x @ fit.params["b"]))
    assert (fit.status, fit.table.n_starts.item()) == ("converged", 1)
    assert fit.loglik == pytest.approx(np.log(probability).sum(), abs=1e-8)
    np.testing.assert_allclose((sign * (1 - probability)) @ x, 0, atol=1e-7)
    information = (x.T * probability * (1 - probability)) @ x
    np.testing.assert_allclose(fit.se["b"], np.sqrt(np.diag(np.linalg.inv(information))), rtol=1e-6)


@ignore_convergence_warning
def test_scale_beside_a_network_starts_at_one_for_every_seed():
    network = eqx.nn.MLP(2, "scalar", 8, 1, key=jax.random.key(0))
    model = mle.Model(compute_network_loglik, {"network": mle.Pytree(network), "sd": (0, None)})
    data, optimizer = {"x": np.ones((5, 2)), "y": np.arange(5.0)}, optax.sgd(0.0)
    for seed in (0, 1):
        fit = mle.fit(model, data, optimizer=optimizer, max_steps=1, starts=1, seed=seed)
        assert fit.params["sd"] == pytest.approx(1)
