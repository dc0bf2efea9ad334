"""The null distribution of `lr_test` where nuisance parameters are on bounds, and the search of its bootstrap."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import POSITIVE, REAL
from jax.scipy.special import gammaln, xlog1py, xlogy
from jax.scipy.stats import norm, poisson
from pytest import approx
from scipy import stats

import jaxmle as mle
from jaxmle.comparison import likelihood_ratio

NONNEGATIVE = (0, np.inf)
ROW_COUNT = 4


def compute_mean(p, d):
    return p["a"] * d["xa"] + p["b"] * d["xb"] + p["c"] * d["xc"]


def compute_loglik(p, d):
    return norm.logpdf(d["y"], compute_mean(p, d))


def simulate_response(key, p, d):
    return {"y": compute_mean(p, d) + jax.random.normal(key, d["xa"].shape)}


def make_model(simulate=None, **bounds):
    return mle.Model(compute_loglik, dict.fromkeys("abc", NONNEGATIVE) | bounds, simulate=simulate)


def make_table(group_count, correlations, coefficients=(0, 0, 0)):
    """Return a table whose information has a unit diagonal, and `correlations` for (a, b), (a, c) and (b, c)."""
    rng, (ab, ac, bc) = np.random.default_rng(3), correlations
    root = np.linalg.cholesky([[1, ab, ac], [ab, 1, bc], [ac, bc, 1]])
    design = np.tile(np.linalg.qr(rng.normal(size=(ROW_COUNT, 3)))[0] @ root.T, (group_count, 1))
    table = pd.DataFrame(design, columns=["xa", "xb", "xc"])
    return table.assign(id=table.index // ROW_COUNT, y=rng.normal(design @ coefficients))


def compare_with_null(model, table, null_names="a", **options):
    null_model = model.fix(**dict.fromkeys(null_names, 0))
    return mle.compare({"null": null_model, "full": model}, table, by="id", **{"starts": 2} | options)


def assert_valid_size(comparison, min_rate=0.0, **options):
    p_values = comparison.lr_test("null", "full", **options).p_value
    assert min_rate <= (p_values <= 0.05).mean() < 0.065
    assert comparison.lr_test("null", "full", pooled=True, **options).p_value.item() > 0.005


@pytest.mark.parametrize(
    ("bounds", "correlations", "coefficients", "min_rate"),
    [
        ({"c": REAL}, (-0.8, 0.2, 0), (0, 0, 1), 0.035),
        ({"c": REAL}, (0.8, 0.2, 0), (0, 0, 1), 0),
        ({"b": (-np.inf, 0), "c": REAL}, (0.8, 0, 0), (0, 0, 0), 0.035),
        ({}, (-0.65, -0.65, 0), (0, 0, 0), 0.035),
        ({}, (-0.4, -0.4, -0.6), (0, 0, 1.5), 0.03),
        ({"a": REAL}, (-0.65, -0.65, 0), (0, 0, 0), 0.03),
    ],
    ids=["negative", "positive", "upper bound", "two bounds", "near a bound", "interior null"],
)
def test_type_one_error_rate_with_nuisance_parameters_on_bounds(bounds, correlations, coefficients, min_rate):
    comparison = compare_with_null(make_model(**bounds), make_table(2000, correlations, coefficients))
    assert_valid_size(comparison, min_rate)


@pytest.mark.parametrize("correlation", [-0.8, 0.8])
def test_power_with_a_nuisance_parameter_on_its_bound(correlation):
    weak, strong = (
        compare_with_null(make_model(), make_table(300, (correlation, 0, 0), (effect, 0, 0))) for effect in (1, 4)
    )
    assert weak.lr_test("null", "full", pooled=True).p_value.item() < 1e-6
    assert (strong.lr_test("null", "full").p_value < 0.05).mean() > 0.7


def test_p_value_matches_closed_form_in_the_far_tail():
    table = make_table(1, (-np.sqrt(3) / 2, 0, 0))
    comparison = compare_with_null(make_model(c=REAL), table.assign(y=12 * table.xa))
    test = comparison.lr_test("null", "full").iloc[0]
    # The cone's angle is 150 degrees. Given an active bound, the score's angle is uniform on a half circle, of which a
    # third is inside the cone and a half projects onto its edge.
    expected = stats.chi2.sf(144, 2) / 3 + stats.chi2.sf(144, 1) / 2
    assert (test.statistic, test.method) == (approx(144), "conditional")
    assert test.p_value == approx(expected, rel=0.03, abs=0)
    assert comparison.lr_test("null", "full", pooled=True).p_value.item() == test.p_value


def test_uncorrelated_nuisance_parameters_on_bounds_keep_the_exact_mixture():
    comparison = compare_with_null(make_model(), make_table(50, (0, 0, 0.5)))
    tests = comparison.lr_test("null", "full")
    assert not tests.regular.all()
    assert set(tests.method) == set(comparison.lr_test("null", "full", pooled=True).method) == {"mixture"}
    assert tests.p_value.to_numpy() == approx(
        np.where(tests.statistic > 1e-6, stats.chi2.sf(tests.statistic, 1) / 2, 1)
    )


def test_group_p_value_is_independent_of_other_groups_and_of_units():
    table = make_table(40, (-0.6, -0.3, 0.2))
    expected = compare_with_null(make_model(), table).lr_test("null", "full").p_value[25:]
    subset = table[table.id >= 25].assign(xb=lambda t: 1e4 * t.xb)
    actual = compare_with_null(make_model(), subset).lr_test("null", "full").p_value
    assert actual.to_numpy() == approx(expected.to_numpy(), rel=1e-4)


@pytest.mark.slow
def test_several_tested_parameters_on_bounds_need_no_simulator():
    assert_valid_size(compare_with_null(make_model(), make_table(2000, (-0.5, -0.4, -0.3)), "ab"), 0.035)


@pytest.mark.slow
def test_tied_parameters_on_a_bound():
    null_model = mle.Model(lambda p, d: compute_loglik(p | {"a": p["b"]}, d), {"b": NONNEGATIVE, "c": NONNEGATIVE})
    table = make_table(2000, (-0.7, -0.3, -0.3))
    comparison = mle.compare({"null": null_model, "full": make_model()}, table, by="id", starts=2)
    assert_valid_size(comparison, 0.02, at={"a": "b"})


@pytest.mark.slow
def test_infinite_curvature_at_an_active_bound_gives_the_largest_reference_distribution():
    model = mle.Model(lambda p, d: compute_loglik(p, d) - jnp.abs(p["b"]) ** 1.5 / 100, make_model(c=REAL).params)
    table = make_table(1, (-0.8, 0, 0))
    test = compare_with_null(model, table.assign(y=2 * table.xa)).lr_test("null", "full").iloc[0]
    assert stats.chi2.sf(4, 1) / 2 < test.p_value <= stats.chi2.sf(4, 2) * (1 + 1e-6)


@pytest.mark.slow
def test_bootstrap_is_valid_with_a_nuisance_parameter_on_its_bound():
    comparison = compare_with_null(make_model(simulate_response, c=REAL), make_table(1000, (-0.9, 0, 0)))
    assert_valid_size(comparison, method="bootstrap", n=39)
    assert comparison.lr_test("null", "full", pooled=True, method="bootstrap", n=39).p_value.item() > 0.025


@pytest.mark.slow
def test_bootstrap_repeats_the_search_options_of_compare(monkeypatch):
    model, table = make_model(simulate_response), make_table(3, (0, 0, 0))
    options = {"max_steps": 500, "min_change": 1e-9, "backend": "auto"}
    starts = [3, {"a": 1.0}, pd.DataFrame({"id": [0], "a": 1.0, "b": 1.0, "c": 1.0})]
    comparison = compare_with_null(model, table, starts=starts, progress=False, **options)
    calls, fit_jointly = [], likelihood_ratio.fit_jointly
    monkeypatch.setattr(
        likelihood_ratio, "fit_jointly", lambda *args, **kwargs: calls.append(kwargs) or fit_jointly(*args, **kwargs)
    )
    comparison.lr_test("null", "full", method="bootstrap", n=5)
    assert calls == [options | {"seed": 0, "starts": [3, {"a": 1.0}, "auto"]}]


@pytest.mark.slow
def test_comparison_that_used_an_optax_optimizer_can_be_pickled():
    comparison = compare_with_null(make_model(), make_table(2, (-0.5, 0, 0)), optimizer=optax.adam(0.1))
    restored = pickle.loads(pickle.dumps(comparison))
    pd.testing.assert_frame_equal(restored.lr_test("null", "full"), comparison.lr_test("null", "full"))


def compute_negative_binomial_loglik(p, d):
    size, odds, y = 1 / p["alpha"], p["alpha"] * jnp.exp(p["b"]), d["y"]
    return gammaln(y + size) - gammaln(size) - gammaln(y + 1) + y * jnp.log(odds) - (y + size) * jnp.log1p(odds)


def compare_with_poisson(loglik, params, mean=5):
    counts = np.random.default_rng(0).poisson(mean, (8, 24))
    null_model = mle.Model(lambda p, d: poisson.logpmf(d["y"], jnp.exp(p["b"])), {"b": REAL})
    table = {"id": np.arange(8).repeat(24), "y": counts.ravel()}
    return mle.compare({"null": null_model, "full": mle.Model(loglik, {"b": REAL} | params)}, table, by="id"), counts


def assert_half_chi_square(result):
    assert (result.method == "mixture").all()
    assert result.p_value.to_numpy() == approx(np.where(result.statistic, stats.chi2.sf(result.statistic, 1) / 2, 1))


@pytest.mark.parametrize("mean", [5, 500])
def test_null_at_a_singular_bound_is_nested_as_a_limit(mean):
    comparison, counts = compare_with_poisson(compute_negative_binomial_loglik, {"alpha": POSITIVE}, mean)
    for alpha in (0, 1e-8):
        result = comparison.lr_test("null", "full", at={"alpha": alpha})
        assert_half_chi_square(result)
        assert np.array_equal(result.statistic > 0, counts.var(1) > counts.mean(1))
    for alpha in (1e-3, -1e-8):
        with pytest.raises(mle.ModelError, match="not nested"):
            comparison.lr_test("null", "full", at={"alpha": alpha})


def test_null_at_an_infinite_bound_is_nested_as_a_limit():
    with pytest.warns(UserWarning, match="unbounded"):
        comparison, _ = compare_with_poisson(
            lambda p, d: compute_negative_binomial_loglik(p | {"alpha": 1 / p["size"]}, d), {"size": POSITIVE}
        )
    assert_half_chi_square(comparison.lr_test("null", "full", at={"size": np.inf}))


def test_limit_with_a_different_loglik_is_not_nested():
    comparison, _ = compare_with_poisson(
        lambda p, d: compute_negative_binomial_loglik(p, d) - 1e-3, {"alpha": POSITIVE}
    )
    for alpha in (0, 1e-14):
        with pytest.raises(mle.ModelError, match="not nested"):
            comparison.lr_test("null", "full", at={"alpha": alpha})


def test_parameter_without_effect_in_the_limit_is_unidentified():
    def compute_power_loglik(p, d):
        return compute_negative_binomial_loglik(p | {"alpha": p["alpha"] * (1 + d["y"]) ** p["power"]}, d)

    comparison, _ = compare_with_poisson(compute_power_loglik, {"alpha": POSITIVE, "power": (-1, 1)})
    with pytest.raises(mle.ModelError, match=r"leaves .?power.? unidentified"):
        comparison.lr_test("null", "full", at={"alpha": 0})


@pytest.mark.filterwarnings("ignore:.*did not converge")  # with no successes, rounding decides the status
def test_binomial_is_nested_in_beta_binomial_with_a_nuisance_parameter_on_a_bound():
    def compute_beta_binomial_loglik(p, d):
        a, b, y = p["m"] / p["r"], (1 - p["m"]) / p["r"], d["y"]
        return gammaln(y + a) + gammaln(20 - y + b) - gammaln(20 + a + b) - gammaln(a) - gammaln(b) + gammaln(a + b)

    counts = np.random.default_rng(0).binomial(20, np.array([0.3] * 5 + [0])[:, None], (6, 25))
    models = {
        "null": mle.Model(lambda p, d: xlogy(d["y"], p["m"]) + xlog1py(20 - d["y"], -p["m"]), {"m": (0, 1)}),
        "full": mle.Model(compute_beta_binomial_loglik, {"m": (0, 1), "r": POSITIVE}),
    }
    comparison = mle.compare(models, {"id": np.arange(6).repeat(25), "y": counts.ravel()}, by="id")
    result = comparison.lr_test("null", "full", at={"r": 0})
    assert_half_chi_square(result[:5])
    assert result.p_value[5] == 1
