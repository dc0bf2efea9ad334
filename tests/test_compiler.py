"""Compiled values, gradients and Hessians must match JAX's automatic differentiation of the same program."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.scipy import special, stats
from native_helpers import evaluate_natively, evaluate_with_jax, find_fallback_reason, make_jobs, make_objective

from jaxmle.backends.native.launch import compile_for_jobs

GROUP_COUNT = 7


def compute_learning_loglik(b, d):
    def run_trial(q, trial):
        term = jax.nn.log_softmax(3 * b[0] * q)[trial["k"]] + jax.nn.log_sigmoid(b[2] * (q[0] - q.max()))
        utility = jnp.abs(trial["y"]) ** b[1] * jnp.sign(trial["y"])
        return lax.cond(
            trial["y"] > -1, lambda: q.at[trial["k"]].add(b[2] * (utility - q[trial["k"]])), lambda: q * b[1]
        ), term

    return lax.scan(run_trial, jnp.arange(3.0) * d["y"][0], dict(d))[1]


def compute_softmax_of_scan_outputs(b, d):
    def run_trial(q, trial):
        return q.at[trial["k"] % 2, trial["k"] // 2].set(b[0] * trial["y"]).at[0].multiply(b[1]), q.ravel()

    logits = b[2] * lax.scan(run_trial, jnp.ones((2, 2)), dict(d))[1]
    return jnp.take_along_axis(logits, d["k"][:, None], 1)[:, 0] - special.logsumexp(logits, 1)


def run_forward_algorithm(b, d):
    log_transitions = jnp.log(jnp.array([[b[0], 1 - b[0]], [1 - b[1], b[1]]]))

    def update_forward(log_forward, log_emission):
        return special.logsumexp(log_forward[:, None] + log_transitions, 0) + log_emission, None

    return special.logsumexp(
        lax.scan(update_forward, jnp.zeros(2), stats.norm.logpdf(d["y"][:, None], b[2] * jnp.arange(2)))[0]
    )


@jax.custom_jvp
def round_with_custom_jvp(x):
    return jnp.round(x, 1)


round_with_custom_jvp.defjvp(lambda primals, tangents: (round_with_custom_jvp(*primals), 2 * primals[0] * tangents[0]))


def run_recursion(b, d, reverse=False):
    return lax.scan(lambda state, y: (state * b[0] + y * b[1],) * 2, b[2], d["y"], reverse=reverse)


def solve_by_newton(b, d):
    """The number of iterations differs between points and between rows."""

    def solve_row(y):
        def take_newton_step(x):
            return x - (x**3 + b[0] * x - y) / (3 * x**2 + b[0])

        return lax.while_loop(lambda x: jnp.abs(take_newton_step(x) - x) > 1e-3, take_newton_step, b[1])

    return lax.map(solve_row, d["y"]) * b[2]


def run_guarded_while_loop(b, y):
    """The loop does not terminate for a negative `y`, so `cond` guards it. JAX's `vmap` drops that guard."""
    return lax.cond(y > 0, lambda: lax.while_loop(lambda u: u < 3, lambda u: u + y + b[0], b[1]), lambda: b[2])


def make_matrix(b):
    return jnp.outer(b, b[::-1]) + jnp.diag(b + 0.5) * jnp.array([1, -1, 0.01])


def update_matrix(b, k):
    return jnp.outer(b, b).at[k[0], k[1]].add(b[0]).at[:, k[2]].set(b).at[k[3]].multiply(b[::-1])[k[4]]


NODES, WEIGHTS = np.polynomial.hermite.hermgauss(70)

#: Functions of three parameters and of the columns `y` (real), `k` (0, 1 or 2) and `x` (three reals).
PROGRAMS = {
    "learning": compute_learning_loglik,
    "softmax of scan outputs": compute_softmax_of_scan_outputs,
    "forward algorithm": run_forward_algorithm,
    "regression": lambda b, d: stats.poisson.logpmf(d["k"], jnp.exp(d["x"] @ b)),
    "mixture": lambda b, d: jnp.log(b[0] * stats.norm.pdf(d["y"], b[1]) + (1 - b[0]) * stats.t.pdf(d["y"], 9 * b[2])),
    "ordered": lambda b, d: jnp.log(jnp.diff(jnp.pad(jnp.cumsum(b), (1, 0)))[::-1][d["k"]]) - jnp.prod(b) * d["y"],
    "log gamma": lambda b, d: special.gammaln(d["k"] + 1 / b[0]) - special.gammaln(b[1] * jnp.exp(b[2] * d["y"])),
    "concentrated likelihood": lambda b, d: -len(d["y"]) * jnp.log(jnp.mean((d["y"] - d["x"] @ b) ** 2)),
    "inner product over rows": lambda b, d: -(d["x"] @ b - d["y"]) @ (d["x"] @ b) + stats.norm.logcdf(b[0]),
    "custom jvp": lambda b, d: (
        round_with_custom_jvp(b[0] * d["y"]) * b[1] - lax.stop_gradient(b[2]) * b[2] * d["x"][:, 0]
    ),
    "lagged": lambda b, d: stats.norm.logpdf(d["y"][1:], b[0] + b[1] * d["y"][:-1], b[2]),
    "matrix of terms": lambda b, d: stats.laplace.logpdf(d["x"], b, b.sum()),
    "scaled sum of small terms": lambda b, d: -1e16 * b[0] ** 2 * jnp.sum(jnp.log1p((d["y"] - b[1]) ** 2 / 1e16)),
    "conditional row count": lambda b, d: (jnp.sum(d["y"] > b[0]) + 1) * jnp.sum(jnp.tanh(b[1] * d["y"])),
    "single precision": lambda b, d: lax.scan(lambda n, y: (n + 1, jnp.sin(b[0] * y * n)), np.float32(0), d["y"])[1],
    "centered": lambda b, d: -((d["x"] @ b - jnp.mean(d["x"] @ b) - d["y"]) ** 2),
    "cumulative": lambda b, d: jnp.cumsum(d["x"] @ b) ** 2 + lax.cumlogsumexp(b[0] * d["y"]) + jnp.cumprod(b)[d["k"]],
    "reversed": lambda b, d: (d["x"] @ b)[::-1] * d["y"] + jnp.roll(b[0] * d["y"], 2) ** 2,
    "differenced": lambda b, d: jnp.diff(d["x"] @ b) ** 2,
    "max and argmax": lambda b, d: d["y"] * (d["x"] @ b).max() * b[jnp.argmin(b * d["x"], 1)] * jnp.argmax(d["x"] @ b),
    "equal to the maximum": lambda b, d: jnp.where(d["x"] @ b == (d["x"] @ b).max(), d["y"] * (d["x"] * b).min(1), 0),
    "backward scan": lambda b, d: run_recursion(b, d, reverse=True)[0],
    "shifted outputs": lambda b, d: run_recursion(b, d)[1][2:] * run_recursion(b, d)[1][:-2],
    "lagged outputs": lambda b, d: (jnp.concatenate([b[:1], run_recursion(b, d)[1][:-1]]) - d["y"]) ** 2,
    "burn-in": lambda b, d: run_recursion(b, d)[1][len(d["y"]) // 2 :] * run_recursion(b, d)[1][-1],
    "loop index": lambda b, d: lax.fori_loop(
        1, len(d["y"]), lambda t, s: s * b[0] + (d["y"][t] - b[1] * d["y"][t - 1]) ** 2, b[2]
    ),
    "while under vmap": lambda b, d: jax.vmap(
        lambda k: lax.fori_loop(0, k, lambda i, s: s * b[1] + jnp.log(b[0] + i), b[2])
    )(d["k"]),
    "softmax over rows": lambda b, d: jax.nn.softmax(d["x"] @ b) * d["y"] - special.logsumexp(b[0] * d["y"]),
    "linear recurrence": lambda b, d: functools.reduce(lambda h, _: h + 0.1 * (b[0] - h), range(40), b[1]) * 2,
    "two passes": lambda b, d: run_recursion(b, d)[1] / run_recursion(b, d)[1].std() * run_recursion(b, d)[0],
    "column in a scan": lambda b, d: lax.scan(lambda c, y: (c * b[1], jnp.sum(c * y * d["y"])), b[0], d["y"])[1],
    "while": solve_by_newton,
    "loop over a column": lambda b, d: lax.fori_loop(0, 30, lambda i, u: u + b[0] * jnp.sin(u + i) / 9, b[1] * d["y"]),
    "switch": lambda b, d: jax.vmap(lambda k, y: lax.switch(k, [jnp.sin, jnp.exp, jnp.arctan], b[k] * y))(
        d["k"], d["y"]
    ),
    "row and column index": lambda b, d: jax.nn.log_softmax(b * d["x"])[jnp.arange(len(d["k"])), d["k"]],
    "quadrature": lambda b, d: jnp.log(jax.nn.sigmoid(b[0] * NODES + b[1] * d["y"][:, None]) @ WEIGHTS),
    "data preprocessed by JAX": lambda b, d: (
        b[0] ** 2 * jnp.sort(d["y"]) * jnp.cumsum(d["k"]) + b[1] * jnp.median(d["y"])
    ),
    "data preprocessed by NumPy": lambda b, d: (
        jnp.exp(b[0] * (d["y"] - d["y"].mean()) / d["x"].std()) * special.gammaln(d["k"] + 2.5)
    ),
    "multivariate normal": lambda b, d: stats.multivariate_normal.logpdf(d["x"], b, jnp.outer(b, b) + jnp.diag(b)),
    "linear solve": lambda b, d: d["x"] @ jnp.linalg.solve(make_matrix(b), b) + jnp.linalg.slogdet(make_matrix(b))[1],
    "inverse": lambda b, d: jnp.linalg.inv(make_matrix(b))[d["k"], 0],
    "sorted": lambda b, d: jnp.sort(b * d["x"], axis=1) * jnp.arange(3) * jnp.argsort(b),
    "dynamic slices": lambda b, d: (
        lax.dynamic_update_slice(b, lax.dynamic_slice(b**2, d["k"][:1], (2,)), d["k"][1:2]) * b
    ),
    "updates": lambda b, d: (
        b.at[d["k"][:5]].add(b[0]).at[d["k"][5] * 2].max(0.5).at[d["k"][6] + 2].set(0, mode="clip") ** 3
    ),
    "matrix updates": lambda b, d: update_matrix(b, d["k"]),
    "out of bounds": lambda b, d: b[3 * d["k"] - 2] * jnp.take(b, 2 * d["k"], mode="fill", fill_value=0.5),
    "interpolation": lambda b, d: jnp.interp(d["y"], jnp.cumsum(b), b**2),
    "reshaped": lambda b, d: (b * d["x"]).ravel() ** 2 * jnp.repeat(d["y"], 3) * jnp.tile(b, len(d["y"])),
    "integers": lambda b, d: b[0] * ((9 * b[1] * d["y"]).astype(int) // (d["k"] - 1) % 5) + jnp.round(b[2] * d["y"]),
    "signs": lambda b, d: jnp.copysign(b[0], b[1] - d["y"]) * jnp.hypot(b[2], d["y"]) * jnp.mod(b[1] * d["y"], 0.7),
    "special functions": lambda b, d: (
        special.log_ndtr(9 * b[0] * d["y"]) + special.digamma(b[1] + d["k"]) * special.erf(b[2])
    ),
    "scaled residuals": lambda b, d: jnp.exp(-((d["y"] - b[0]) ** 2) / (2 * b[1] ** 2)) / b[2] * 3 - d["y"] / b[1],
    "long chain": lambda b, d: d["k"] * jnp.log(b[0] + jnp.exp(b[1] * d["y"])) * 10 ** jnp.tanh(b[2] * d["x"][:, 0]),
    "data ratios": lambda b, d: (
        (jnp.exp(d["y"]) / b[0]) ** (3 * b[1]) * jnp.log(-b[2] / (-1 - d["y"] ** 2)) + jnp.log((d["k"] + 1) / b[1])
    ),
    "einsum": lambda b, d: jnp.einsum("ni,nj,i,j->", d["x"], d["x"], b, b**2) + jnp.linalg.norm(b),
    "densities": lambda b, d: stats.betabinom.logpmf(d["k"], 2, b[0], b[1]) + stats.vonmises.logpdf(d["y"] / 9, b[2]),
}
#: Programs that the compiler does not support, keyed by a substring of the expected reason.
UNSUPPORTED_PROGRAMS = {
    "igamma": lambda b, d: special.gammainc(b[0], d["y"] ** 2),
    "sort": lambda b, d: jnp.sort(d["x"] @ b) * d["y"],
    "out of order": lambda b, d: run_recursion(b, d)[1][::-1] * d["y"],
    "applies a function": lambda b, d: b.at[d["k"][0]].apply(jnp.cos),
    "complex": lambda b, d: jnp.abs(b + 1j),
}


def make_inputs(row_count, seed=0):
    rng, shape = np.random.default_rng(seed), (GROUP_COUNT, row_count)
    data = rng.normal(size=shape), rng.integers(3, size=shape), rng.normal(size=(*shape, 3))
    return rng.uniform(0.1, 0.9, (GROUP_COUNT, 3)), data


def sum_terms(function):
    return lambda b, y, k, x: jnp.sum(function(b, {"y": y, "k": k, "x": x}))


def assert_matches_jax(function, points, data=(), rtol=1e-9):
    for actual, expected in zip(
        evaluate_natively(function, points, data), evaluate_with_jax(function, points, data), strict=True
    ):
        np.testing.assert_allclose(
            actual, expected, rtol=rtol, atol=rtol * (1 + np.abs(expected).max() / 100), equal_nan=False
        )


@pytest.mark.parametrize(
    "row_count", [70, pytest.param(20, marks=pytest.mark.slow), pytest.param(7, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", PROGRAMS)
def test_derivatives_match_jax(name, row_count):
    assert_matches_jax(sum_terms(PROGRAMS[name]), *make_inputs(row_count))


@pytest.mark.parametrize("reason", UNSUPPORTED_PROGRAMS)
def test_unsupported_program_reports_its_reason(reason):
    assert reason in find_fallback_reason(sum_terms(UNSUPPORTED_PROGRAMS[reason]), *make_inputs(70))


@pytest.mark.parametrize("param_count", [6, pytest.param(32, marks=pytest.mark.slow)])
def test_hessian_of_many_parameters_matches_jax(param_count):
    rng = np.random.default_rng(0)

    def compute_loss(b, x):
        return jnp.sum(jax.nn.softplus(x @ b) * jnp.tanh(x[:, ::-1] @ b)) + jnp.sum(b**4)

    assert_matches_jax(compute_loss, rng.normal(size=(5, param_count)), [rng.normal(size=(5, 40, param_count))])


@pytest.mark.parametrize("function", [lambda b, y: 2 * jnp.log(b * y), lambda b, y: jnp.log1p(b * y) - jnp.log(y)])
def test_log_product_preserves_zeros_infinities_and_nans(function):
    special_values = [0.0, 1.0, -1.0, 2.0, -3.0, 0.5, 1e-140, 1e140, np.inf, -np.inf, np.nan]
    triples = np.array(np.meshgrid(special_values, special_values, special_values)).reshape(3, -1).T
    arguments = lambda x, y: function(x[0], y).sum(), triples[:, :1], [np.tile(triples[:, 1:], 6)]
    actual, expected = evaluate_natively(*arguments, order=1)[0], evaluate_with_jax(*arguments, order=0)[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize(
    "function", [lambda b, y: jnp.log(y / b), lambda b, y: jnp.log(b / y), lambda b, y: (y / b) ** 1.5]
)
def test_data_ratio_preserves_signs_zeros_infinities_and_nans(function):
    special_values = [0.0, 1.0, -1.0, 2.0, -3.0, 1e-100, 1e100, np.inf, np.nan]
    pairs = np.array(np.meshgrid(special_values, special_values)).reshape(2, -1).T
    pairs = pairs[(pairs.min(1) >= 0) | ((pairs != 0) & np.isfinite(pairs)).all(1) | np.isnan(pairs).any(1)]
    arguments = lambda x, y: function(x[0], y).sum(), pairs[:, :1], [np.tile(pairs[:, 1:], 12)]
    actual, expected = evaluate_natively(*arguments, order=1)[0], evaluate_with_jax(*arguments, order=0)[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-14)


def test_logarithm_of_a_data_ratio_near_one_is_accurate():
    scales = 10.0 ** np.arange(-250, 250, 17)[:, None]
    y = scales * (1 + 1e-9 * np.random.default_rng(0).random((len(scales), 12)))
    value, _ = evaluate_natively(lambda b, y: jnp.log(y / b[0]).sum(), scales, [y], order=1)
    assert value == pytest.approx(np.log1p((y - scales) / scales).sum(1), abs=12 * 3e-16, rel=0)


def test_factor_that_is_nan_does_not_reach_a_sum_whose_terms_are_all_masked():
    def compute_loss(b, y):
        return jnp.where(y > 0, (y - b[0]) ** 2 / b[1] * jnp.log(b[1]), 0).sum()

    for result in evaluate_natively(compute_loss, np.array([[0.5, 0.0]]), [-np.ones((1, 12))]):
        assert (result == 0).all()


def test_quotient_that_is_rounded_is_exact():
    """For 49 and several other divisors, `y * (1 / y)` is below 1."""
    y = np.arange(40.0, 110)[:, None]
    value, _ = evaluate_natively(lambda b, y: jnp.floor(y / b[0]).sum(), y, [np.tile(y, 12)], order=1)
    assert (value == 12).all()


@pytest.mark.parametrize("row_count", [3, 4, 5])
def test_pipelined_loop_of_few_rows_matches_jax(row_count):
    assert_matches_jax(sum_terms(PROGRAMS["long chain"]), *make_inputs(row_count))


def test_sums_share_one_loop_despite_a_branch_before_some_of_them():
    function = sum_terms(lambda b, d: special.gammaln(b[0]) * jnp.exp(b[1] * d["y"]) + b[2] * d["y"])
    compiled = compile_for_jobs(make_objective(function, 70), 2, make_jobs(*make_inputs(70)))
    assert len(re.findall(r"icmp slt i64 %\w+\.index", compiled.function.write_definition("objective", 1))) == 1


def test_while_loop_does_not_run_in_a_branch_that_is_not_taken():
    points, y = np.array([[0.5, 0.0, 7.0]]), np.array([[2.0, -5, 0.25] * 4])
    value, _ = evaluate_natively(
        lambda b, y: lax.map(functools.partial(run_guarded_while_loop, b), y).sum(), points, [y], order=1
    )
    assert value == pytest.approx(4 * (5 + 7 + 3))


def test_hessian_of_a_logarithm_does_not_underflow():
    _, gradient, hessian = evaluate_natively(
        lambda x: jnp.log(1 + jnp.exp(x[0])) + jnp.log(1 / jnp.exp(x[0])), np.array([[600.0]])
    )
    assert (gradient.item(), hessian.item()) == pytest.approx((0, 0), abs=1e-12)


#: Valid arguments of each distribution's `logpdf` or `logpmf`.
DISTRIBUTIONS = {
    **dict.fromkeys(
        ["norm", "logistic", "cauchy", "laplace", "expon", "uniform"], lambda y, b: (y, -b[0], 9 * b[1] + 2)
    ),
    **dict.fromkeys(["gamma", "chi2", "t", "gennorm"], lambda y, b: (y, 3 * b[0])),
    "beta": lambda y, b: (y, b[0], 40 * b[1]),
    "pareto": lambda y, b: (1 + y, b[0]),
    "truncnorm": lambda y, b: (y, -2.0, 9.0, b[0], 1 + b[1]),
    "bernoulli": lambda y, b: (jnp.round(y), b[0]),
    "binom": lambda y, b: (jnp.round(5 * y), 5, b[0]),
    "geom": lambda y, b: (jnp.ceil(5 * y), b[0]),
    "nbinom": lambda y, b: (jnp.round(5 * y), 9 * b[0], b[1]),
    "poisson": lambda y, b: (jnp.round(5 * y), 9 * b[0]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distribution_matches_jax(name):
    module = getattr(stats, name)
    compute_density = module.logpdf if hasattr(module, "logpdf") else module.logpmf
    function = sum_terms(lambda b, d: compute_density(*DISTRIBUTIONS[name](jax.nn.sigmoid(d["y"]), b)))
    assert_matches_jax(function, *make_inputs(12))


UNARY_OPS = [
    *(jnp.sin, jnp.cos, jnp.arctan, jnp.tanh, jnp.arcsinh, jnp.abs, jnp.negative, jnp.square, jnp.exp, jnp.expm1),
    *(jax.nn.sigmoid, jax.nn.softplus, jax.nn.relu, special.erf, special.erfc, special.log_ndtr),
    *(
        lambda u, f=f: f(0.5 + u * u)
        for f in (jnp.log, jnp.log1p, jnp.sqrt, special.gammaln, special.digamma, jnp.reciprocal)
    ),
    lambda u: u - u.mean(),
    lambda u: jnp.cumsum(u) / 9,
    lambda u: lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] / 2 + jnp.cos(s[1])), (0, u))[1],
]
BINARY_OPS = [
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.minimum, jnp.logaddexp),
    lambda u, v: u / (1 + v * v),
    lambda u, v: (1 + u * u) ** jnp.tanh(v),
    lambda u, v: jnp.where(u > 0.1234, u, v),
    lambda u, v: lax.cond(u.sum() > 0.1234, lambda: u * v, lambda: v),
]
LEAVES = [
    *(lambda b, d, k=k: b[k] * jnp.ones_like(d["y"]) for k in range(3)),
    lambda b, d: b[d["k"]],
    lambda b, d: d["y"],
    lambda b, d: d["x"] @ b,
    lambda b, d: lax.scan(lambda q, t: (q.at[t["k"]].add(b[0] / 99 * t["y"]), q[t["k"]]), b, d)[1],
]
EXPRESSIONS = st.recursive(
    st.tuples(st.sampled_from(range(len(LEAVES)))),
    lambda inner: (
        st.tuples(st.sampled_from(range(len(UNARY_OPS))), inner)
        | st.tuples(st.sampled_from(range(len(BINARY_OPS))), inner, inner)
    ),
    max_leaves=5,
)


def evaluate_expression(expression, b, d):
    op_index, *operands = expression
    if not operands:
        return LEAVES[op_index](b, d)
    return (UNARY_OPS, BINARY_OPS)[len(operands) - 1][op_index](
        *(evaluate_expression(operand, b, d) for operand in operands)
    )


@settings(max_examples=30)
@given(first=EXPRESSIONS, second=EXPRESSIONS, choice=st.sampled_from(range(len(BINARY_OPS))), seed=st.integers(0, 99))
def test_generated_program_matches_jax(first, second, choice, seed):
    """`points[3:]` are extreme. A value is compared only if JAX's is finite, within its sensitivity to rounding."""
    function = sum_terms(lambda b, d: evaluate_expression((choice, first, second), b, d))
    points, data = make_inputs(11, seed)
    points[3:] *= np.array([[-1], [1e-30], [-40], [1e6]])
    perturbed = np.concatenate([points * (1 + change) for change in (0, 1e-13, -3e-13)])
    references = evaluate_with_jax(function, perturbed, [np.concatenate([column] * 3) for column in data])
    for actual, reference in zip(evaluate_natively(function, points, data), references, strict=True):
        expected, *perturbed_references = reference.reshape(3, GROUP_COUNT, -1)
        with np.errstate(all="ignore"):
            scale = 1 + np.abs(expected).max(1, keepdims=True)
            tolerance = 1e-8 * scale + 1e3 * np.abs(perturbed_references - expected).max(0)
            is_close = np.abs(actual.reshape(expected.shape) - expected) <= tolerance
        assert (is_close | ~np.isfinite(tolerance)).all(), (actual, expected)
