"""Any Optax optimizer as a solver, on variables that a smooth transform keeps within the bounds."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxmle.optimizers.protocol import Evaluate, Instance, RunResult, StoppingCriteria
from jaxmle.specification.bounds import compute_interior, move_inside
from jaxmle.specification.link import apply_inverse_link, apply_link

#: Momentum carries an optimizer across flat regions, so a run stops only after this many stagnant steps in a row.
MAX_STAGNANT_STEPS = 10
#: The link is infinite on a bound, so a start there moves inside by this fraction of its box's width or of its scale.
START_MARGIN = 1e-6
#: What a line search, Sophia, opaque SAM and transparent SAM take. Each rejects the others' arguments.
EXTRA_ARGUMENTS = (("value", "grad", "value_fn"), ("obj_fn",), ("grad_fn",), ())


class OptaxState(NamedTuple):
    x: Array  # the best point so far, on the user's scale
    value: Array
    gradient: Array
    params: Any  # the optimizer's own, unconstrained point
    scale: Array  # the change on the link scale for each unit of `params`
    optimizer_state: Any
    last_value: Array
    stagnant_step_count: Array  # how many steps in a row changed the value by less than `min_change`
    evaluation_count: Array
    done: Array


def init_optimizer(optimizer: optax.GradientTransformation, u: Array) -> tuple[Any, Any]:
    """Return the parameters, in the form that `optimizer` updates, and its state."""
    params = optax.LookaheadParams.init_synced(u)
    is_lookahead = isinstance(jax.eval_shape(optimizer.init, params), optax.LookaheadState)
    return (params, optimizer.init(params)) if is_lookahead else (u, optimizer.init(u))


def update_optimizer(
    optimizer: optax.GradientTransformation, params: Any, optimizer_state: Any, gradient: Array, **extra_arguments: Any
) -> tuple[Any, Any]:
    """Return the next parameters and state. An optimizer gets the first of `EXTRA_ARGUMENTS` that it accepts."""
    errors = []
    for names in EXTRA_ARGUMENTS:
        options = {name: (extra_arguments | {"grad": gradient})[name] for name in names}
        try:
            updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
                gradient, optimizer_state, params, **options
            )
        except (TypeError, ValueError) as error:
            errors.append(error)
        else:
            return optax.apply_updates(params, updates), optimizer_state
    raise errors[0]


@dataclass(frozen=True)
class OptaxSolver:
    """Runs `optimizer` on the link scale. A variable that `log_scale` marks is replaced by its logarithm first.

    Given `bounded_indices`, only those variables have a link or a scale, and `log_scale` has an entry for each of them.
    """

    log_scale: tuple[bool, ...]
    optimizer: optax.GradientTransformation
    bounded_indices: tuple[int, ...] | None = None

    order = 1

    def init(self, start: Array, instance: Instance) -> OptaxState:
        lower, upper, x = map(self._select_linked, (instance.lower, instance.upper, start))
        scale = jnp.where(np.array(self.log_scale, bool), 1, jnp.maximum(jnp.abs(x), 1))
        lower, upper, x = map(self._apply_log_scale, (lower, upper, x))
        margin = START_MARGIN * jnp.where(jnp.isfinite(upper - lower), upper - lower, scale)
        low, high = compute_interior(lower, upper)
        x = move_inside(x, low, high, (margin, margin))
        scale = jnp.where(jnp.isinf(lower) & jnp.isinf(upper), scale, 1)
        params, optimizer_state = init_optimizer(
            self.optimizer, self._replace_linked(start, apply_link(x, lower, upper) / scale)
        )
        count, infinity = jnp.zeros((), int), jnp.full((), jnp.inf, x.dtype)
        return OptaxState(
            start, infinity, jnp.zeros_like(start), params, scale, optimizer_state, infinity, count, count, count > 0
        )

    def step(self, state: OptaxState, evaluate: Evaluate, instance: Instance, criteria: StoppingCriteria) -> OptaxState:
        log_scale = np.array(self.log_scale, bool)
        bounds = [self._apply_log_scale(self._select_linked(side)) for side in (instance.lower, instance.upper)]

        def convert_to_user_scale(u: Array) -> Array:
            x = apply_inverse_link(self._select_linked(u) * state.scale, bounds[0], bounds[1])
            return self._replace_linked(u, jnp.where(log_scale, jnp.exp(jnp.where(log_scale, x, 0)), x))

        def evaluate_unconstrained(u: Array) -> tuple[Array, Array, Array, Array]:
            """Return the point on the user's scale, its value, its gradient there, and the gradient in `u`."""
            x, jacobian = jax.jvp(convert_to_user_scale, (u,), (jnp.ones_like(u),))
            x = jnp.clip(x, instance.lower, instance.upper)
            value, gradient = evaluate(x)
            return x, value, gradient, gradient * jacobian

        def compute_linearized(u: Array) -> Array:
            """Return the value for a line search, with a gradient from whichever mode the likelihood allows."""
            anchor = jax.lax.stop_gradient(u)
            _, value, _, link_gradient = evaluate_unconstrained(anchor)
            return value + jnp.vdot(jnp.where(jnp.isfinite(link_gradient), link_gradient, 0), u - anchor)

        u = getattr(state.params, "fast", state.params)
        x, value, gradient, link_gradient = evaluate_unconstrained(u)
        params, optimizer_state = update_optimizer(
            self.optimizer,
            state.params,
            state.optimizer_state,
            link_gradient,
            value=value,
            value_fn=compute_linearized,
            obj_fn=lambda u: evaluate(convert_to_user_scale(u))[0],
            grad_fn=lambda u, _: evaluate_unconstrained(u)[3],
        )
        is_finite = jnp.isfinite(value) & jnp.isfinite(gradient).all()
        is_best = (state.evaluation_count == 0) | (is_finite & (value < state.value))
        x, best_value, gradient = optax.tree.where(
            is_best, (x, value, gradient), (state.x, state.value, state.gradient)
        )
        # A step with no update, as while gradients accumulate, is no sign of convergence.
        has_moved = (getattr(params, "fast", params) != u).any() | (link_gradient == 0).all()
        is_stagnant = jnp.abs(value - state.last_value) < criteria.min_change
        stagnant_step_count = jnp.where(is_stagnant, state.stagnant_step_count + 1, 0)
        stagnant_step_count = jnp.where(has_moved, stagnant_step_count, state.stagnant_step_count)
        last_value = jnp.where(has_moved, value, state.last_value)
        done = ~is_finite | (stagnant_step_count >= MAX_STAGNANT_STEPS)
        return OptaxState(
            x,
            best_value,
            gradient,
            params,
            state.scale,
            optimizer_state,
            last_value,
            stagnant_step_count,
            state.evaluation_count + 1,
            done,
        )

    def get_result(self, state: OptaxState, instance: Instance) -> RunResult:
        return RunResult(state.x, state.value, state.gradient, ~state.done)

    def _apply_log_scale(self, x: Array) -> Array:
        return jnp.where(np.array(self.log_scale, bool), jnp.log(x), x)

    def _select_linked(self, vector: Array) -> Array:
        return vector if self.bounded_indices is None else vector[np.array(self.bounded_indices, int)]

    def _replace_linked(self, vector: Array, values: Array) -> Array:
        return values if self.bounded_indices is None else vector.at[np.array(self.bounded_indices, int)].set(values)
