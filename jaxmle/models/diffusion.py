"""Choices with response times: the Wiener diffusion model, alone or driven by learning."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.errors import ModelError
from jaxmle.models.argument_types import check_argument_types
from jaxmle.models.bandit_tasks import bandit_task
from jaxmle.models.common import (
    Arrays,
    Bounds,
    get_task_columns,
    make_constant_state,
    override_bounds,
    require_option_count,
)
from jaxmle.models.first_passage import wiener_logpdf, wiener_sample
from jaxmle.specification import Param, Task, Trial, TrialModel

#: The largest fraction of trials that can be lapses. Only a lapse can be faster than `t0`, so this is also the
#: quantile of the response times that bounds `t0`.
_MAX_LAPSE_RATE = 0.5


@check_argument_types
def wiener(
    *,
    response: str = "response",
    rt: str = "rt",
    labels: Sequence[Any] = (0, 1),
    missing: Sequence[Any] = (),
    lapse_within: float | None = None,
    bounds: Bounds = None,
) -> TrialModel:
    """Create the Wiener diffusion model, with unit noise and no between-trial variability.

        density(response, rt) = exp(wiener_logpdf(rt - t0, response, v, a, z))

    The drift `v` is in [-20, 20], the boundary separation `a` in [0.05, 10], the relative starting point `z` in
    [0.01, 0.99], and the non-decision time `t0` between 0 and the minimum response time. `.vary("v", by=...)` gives
    each condition its own drift. Navarro and Fuss (2009), Journal of Mathematical Psychology, 53, 222-230.

    Args:
        response: The column of responses.
        rt: The column of response times, in seconds.
        labels: The response at the lower boundary, then that at the upper.
        missing: The codes in `response` for a missed trial.
        lapse_within: The maximum response time of a lapse, in seconds. If it is given, a fraction `lapse` in [0, 0.5]
            of the trials have a random response at a uniform time, and the upper bound of `t0` is the median
            response time.
        bounds: Overrides of the default bounds, by parameter name.
    """
    task = Task(responses={response: list(labels), rt: None}, missing=missing)
    require_option_count(task, response, 2)
    params = override_bounds({"v": (-20, 20)} | _make_diffusion_params(rt, lapse_within), bounds)
    run_trial = partial(_run_wiener_trial, (response, rt), lapse_within)
    return TrialModel(run_trial, params, task=task, name="Wiener diffusion")


def _run_wiener_trial(
    response_columns: tuple[str, str], lapse_within: float | None, p: Arrays, state: None, t: Trial
) -> None:
    _observe_response(response_columns, lapse_within, p, p["v"], t)


@check_argument_types
def delta_diffusion(
    task: Task | None = None,
    *,
    initial: float = 0.0,
    lapse_within: float | None = None,
    reset: str | Sequence[str] | None = None,
    bounds: Bounds = None,
) -> TrialModel:
    """Create a diffusion model of two options whose drift is proportional to their difference in delta-rule value.

        v = scale (Q[second] - Q[first]),    Q[choice] += alpha (reward - Q[choice])

    `alpha` is in [0, 1] and `scale` in [0, 20]. `a`, `z`, `t0` and `lapse` are those of `wiener`, and the second
    option is the upper boundary. It records `drift`, `value` and `error`. Pedersen, Frank and Biele (2017), The drift
    diffusion model as the choice rule in reinforcement learning, Psychonomic Bulletin & Review.

    Args:
        task: A binary choice, its response time in seconds, and a reward. The default is `bandit_task(rt="rt")`.
        initial: The initial value of both options.
        lapse_within: As in `wiener`.
        reset: A column, or a list of columns, whose every change resets the values.
        bounds: Overrides of the default bounds, by parameter name.
    """
    task = bandit_task(rt="rt") if task is None else task
    choice_column, rt_column, reward_column = get_task_columns(
        task, 'bandit_task(rt="rt")', ["choice", "rt"], ["reward"]
    )
    require_option_count(task, choice_column, 2)
    return TrialModel(
        partial(_run_delta_diffusion_trial, (choice_column, rt_column), reward_column, lapse_within),
        override_bounds({"alpha": (0, 1), "scale": (0, 20)} | _make_diffusion_params(rt_column, lapse_within), bounds),
        task=task,
        init=partial(make_constant_state, [2], initial),
        reset=reset,
        name="delta-rule diffusion",
    )


def _run_delta_diffusion_trial(
    response_columns: tuple[str, str],
    reward_column: str,
    lapse_within: float | None,
    p: Arrays,
    state: tuple[jax.Array],
    t: Trial,
) -> tuple[jax.Array]:
    (values,) = state
    drift = p["scale"] * (values[1] - values[0])
    choice = _observe_response(response_columns, lapse_within, p, drift, t)
    prediction_error = t.outcome(reward_column) - values[choice]
    t.record(drift=drift, value=values[choice], error=prediction_error)
    return (values.at[choice].add(p["alpha"] * prediction_error),)


def _make_diffusion_params(rt_column: str, lapse_within: float | None) -> dict[str, Any]:
    """Return the default bounds of `a`, `z` and `t0`, and of `lapse` if `lapse_within` is given."""
    params = {"a": Param(0.05, 10, log=True), "z": (0.01, 0.99)}
    if lapse_within is None:
        return params | {"t0": (0, partial(_compute_rt_quantile, rt_column, 0.0))}
    if isinstance(lapse_within, bool) or not 0 < lapse_within < np.inf:
        raise ModelError(
            "`lapse_within` is the maximum response time of a lapse, in seconds, and must be positive and finite, "
            f"not {lapse_within!r}."
        )
    return params | {
        "t0": (0, partial(_compute_rt_quantile, rt_column, _MAX_LAPSE_RATE)),
        "lapse": (0, _MAX_LAPSE_RATE),
    }


def _compute_rt_quantile(rt_column: str, probability: float, d: Mapping[str, np.ndarray]) -> float:
    """Return a quantile of the positive response times. A missed trial has NaN or a nonpositive code."""
    response_times = d[rt_column][d[rt_column] > 0]
    return np.quantile(response_times, probability) if response_times.size else 0.0


def _observe_response(
    response_columns: tuple[str, str], lapse_within: float | None, p: Arrays, drift: jax.Array, t: Trial
) -> jax.Array:
    """Score or sample a choice jointly with its response time, and return the choice's index."""

    def compute_log_density(choice: jax.Array, rt: jax.Array) -> jax.Array:
        log_density = wiener_logpdf(rt - p["t0"], choice, drift, p["a"], p["z"])
        if lapse_within is None:
            return log_density
        # Mix densities, not their logarithms, where a lapse is possible, so that the gradient is finite at lapse=0.
        can_lapse = (rt >= 0) & (rt <= lapse_within)
        diffusion_term = (1 - p["lapse"]) * jnp.where(can_lapse, jnp.exp(log_density), 1.0)
        lapse_term = p["lapse"] * can_lapse / (2 * lapse_within)
        return jnp.log(diffusion_term + lapse_term) + jnp.where(can_lapse, 0.0, log_density)

    def sample_response(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        diffusion_key, lapse_key = jax.random.split(key)
        decision_time, is_upper = wiener_sample(diffusion_key, drift, p["a"], p["z"])
        if lapse_within is None:
            return is_upper.astype(int), p["t0"] + decision_time
        lapse_uniform, choice_uniform, time_uniform = jax.random.uniform(lapse_key, (3,))
        is_lapse = lapse_uniform < p["lapse"]
        choice = jnp.where(is_lapse, choice_uniform < 0.5, is_upper).astype(int)
        return choice, jnp.where(is_lapse, time_uniform * lapse_within, p["t0"] + decision_time)

    return t.response(response_columns, compute_log_density, sample_response)[0]
