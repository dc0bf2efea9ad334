"""Models with many parameters: a network against a plain Optax loop, and a regression against statsmodels."""

import cases
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from harness import format_duration, format_gigabytes, get_peak_memory, print_header, print_row, time_call
from jax.scipy.stats import norm

import jaxmle as mle

LAYER_SHAPES = [(4, 140), (140, 140), (140, 1)]
NETWORK_ROW_COUNT = 2000
#: The batch size and the step count of each case.
ADAM_CASES = [(None, 150), (128, 2000)]
REGRESSION_ROW_COUNT, COEFFICIENT_COUNT = 100_000, 100
#: The warm timings of each call, of which the minimum is reported.
TIMING_COUNT = 3


def compute_network_loglik(p, d):
    hidden = d["x"]
    for layer in p["network"][:-1]:
        hidden = jnp.tanh(hidden @ layer["weight"] + layer["bias"])
    return norm.logpdf(d["y"], (hidden @ p["network"][-1]["weight"] + p["network"][-1]["bias"])[:, 0], p["sd"])


def make_optax_loop(optimizer, layers, data, batch_size, step_count):
    """Return a function that trains the network with one jitted step at a time, and returns its `sd`."""

    def compute_loss(p, d):
        return -compute_network_loglik({"network": p["network"], "sd": jnp.exp(p["log_sd"])}, d).sum()

    @jax.jit
    def take_step(p, state, d, rows):
        batch = d if rows is None else {name: column[rows] for name, column in d.items()}
        updates, state = optimizer.update(jax.grad(compute_loss)(p, batch), state, p)
        return optax.apply_updates(p, updates), state

    def train_network():
        with jax.enable_x64():
            p, d = jax.device_put(({"network": layers, "log_sd": np.zeros(())}, data))
            state, rng = optimizer.init(p), np.random.default_rng(0)
            for _ in range(step_count):
                p, state = take_step(p, state, d, batch_size and rng.integers(NETWORK_ROW_COUNT, size=batch_size))
            return float(jnp.exp(p["log_sd"]))

    return train_network


def time_warm_call(function, *args, **options):
    """Return the result of a call, and its minimum seconds after the first."""
    result = function(*args, **options)
    return result, min(time_call(function, *args, **options)[1] for _ in range(TIMING_COUNT))


def compare_with_optax():
    rng, optimizer = np.random.default_rng(0), optax.adam(3e-3)
    x = rng.normal(size=(NETWORK_ROW_COUNT, 4))
    data = {"x": x, "y": np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + rng.normal(0, 0.3, len(x))}
    layers = [{"weight": rng.normal(0, shape[0] ** -0.5, shape), "bias": np.zeros(shape[1])} for shape in LAYER_SHAPES]
    model = mle.Model(compute_network_loglik, {"network": mle.Pytree(layers), "sd": mle.Param(0.01, None, start=1.0)})
    print_header("Adam on 20,581 weights", "Steps", "jaxmle", "Optax loop", "Ratio", "Fitted sd", "Peak memory")
    for batch_size, step_count in ADAM_CASES:
        options = {"optimizer": optimizer, "batch_size": batch_size, "max_steps": step_count}
        fit, seconds = time_warm_call(mle.fit, model, data, starts=1, progress=False, **options)
        peer_sd, peer_seconds = time_warm_call(make_optax_loop(optimizer, layers, data, batch_size, step_count))
        print_row(
            f"{batch_size or NETWORK_ROW_COUNT:,} rows per step",
            step_count,
            format_duration(seconds),
            format_duration(peer_seconds),
            f"{seconds / peer_seconds:.2f}",
            f"{fit.params['sd']:.3f}, {peer_sd:.3f}",
            format_gigabytes(get_peak_memory()),
        )


def compare_with_statsmodels():
    import statsmodels.api  # here, so that the peak memory of the networks excludes it

    data = cases.simulate_regression(REGRESSION_ROW_COUNT, COEFFICIENT_COUNT)
    frame = pd.DataFrame(data["x"]).add_prefix("x")
    matrix_model = mle.Model(cases.compute_logistic_loglik, {"b": mle.Param(shape=COEFFICIENT_COUNT)})
    formula_model = mle.Model(lambda p, d: jax.nn.log_sigmoid(d["sign"] * p["logit"]), {"logit": mle.Param()})
    inputs = {
        "matrix": (matrix_model, data),
        "formula": (formula_model.regress(logit=" + ".join(["0", *frame])), frame.assign(sign=data["sign"])),
    }

    def compute_peer_errors():
        return statsmodels.api.Logit(data["sign"] > 0, data["x"], hasconst=False, check_rank=False).fit(disp=False).bse

    expected_se, peer_seconds = time_warm_call(compute_peer_errors)
    print_header("Logistic regression, 100,000 x 100", "jaxmle", "statsmodels", "Speed-up", "Largest relative se error")
    for name, (model, table) in inputs.items():
        fit, seconds = time_warm_call(mle.fit, model, table, progress=False)
        error = np.abs(fit.coefficients.se / expected_se - 1).max()
        print_row(name, *map(format_duration, (seconds, peer_seconds)), f"{peer_seconds / seconds:.2f}", f"{error:.0e}")
