"""Projected BFGS and simulated annealing as Optax transformations, for any tree of parameters."""

from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxmle.errors import ModelError
from jaxmle.optimizers import anneal, bfgs

#: In units of the loss. No refinement follows in the user's own loop, so `box_bfgs` runs to about full precision.
DEFAULT_MIN_CHANGE = 1e-12
#: For that reason too, a step may go almost the whole way to a bound: it leaves machine epsilon to this power of the
#: distance, which is 1e-10 in float64.
BOUNDARY_FRACTION_EXPONENT = 0.64


class BoxBFGS(optax.GradientTransformationExtraArgs):
    """The type that `box_bfgs` returns. For it, `fit` projects onto the bounds instead of using a transform."""

    has_bounds: bool
    min_change: float | None


def box_bfgs(lower: Any = None, upper: Any = None, *, min_change: float | None = None) -> BoxBFGS:
    """Minimize within a box by projected BFGS, with one value and gradient per update.

    Pass the loss to `update` as `value=`. The updated parameters are the next point to *evaluate*, so the loss can
    increase for a step. Once `state.done` is true they return to the best point, and stay there.

    Args:
        lower: A number, or a tree of the parameters' structure. None is unbounded. In `fit`, the model has the bounds.
        upper: The upper bounds, in the same form.
        min_change: Stop when a step's predicted decrease is less than this. In a loop of your own the default is 1e-12.

    Example:
        >>> loss = lambda x: jnp.sum((x - jnp.array([0.5, 2.0])) ** 2)
        >>> optimizer, x = box_bfgs(0.0, 1.0), jnp.full(2, 0.1)
        >>> state = optimizer.init(x)
        >>> while not state.done:
        ...     value, grads = jax.value_and_grad(loss)(x)
        ...     updates, state = optimizer.update(grads, state, x, value=value)
        ...     x = optax.apply_updates(x, updates)
        >>> [round(float(coordinate), 3) for coordinate in x]
        [0.5, 1.0]
    """

    def init(params: Any) -> bfgs.BFGSState:
        return bfgs.init(ravel_pytree(params)[0])

    def update(grads: Any, state: bfgs.BFGSState, params: Any, *, value: Array, **_: Any) -> tuple[Any, bfgs.BFGSState]:
        x, unravel = ravel_pytree(params)
        low, high = _flatten_bound(lower, -jnp.inf, params), _flatten_bound(upper, jnp.inf, params)
        tolerance = DEFAULT_MIN_CHANGE if min_change is None else min_change
        boundary_fraction = float(jnp.finfo(x.dtype).eps) ** BOUNDARY_FRACTION_EXPONENT
        stepped = bfgs.step(
            state._replace(trial=x),
            value,
            ravel_pytree(grads)[0],
            low,
            high,
            tolerance,
            boundary_fraction=boundary_fraction,
        )
        is_outside = ((x < low) | (x > high)).any()  # then restart from the nearest point inside
        initial = bfgs.init(jnp.clip(x, low, high))
        state = optax.tree.where(is_outside, initial, optax.tree.where(state.done, state, stepped))
        return unravel(_compute_update(x, state.trial, low, high)), state

    transformation = BoxBFGS(init, update)
    transformation.has_bounds, transformation.min_change = lower is not None or upper is not None, min_change
    return transformation


class Annealing(optax.GradientTransformationExtraArgs):
    """The type that `annealing` returns. For it, `fit` computes no gradient during the search."""

    has_bounds: bool
    schedule: anneal.Schedule


def annealing(
    lower: Any = None, upper: Any = None, *, steps: int = 2000, temperature: float | None = None, seed: int = 0
) -> Annealing:
    """Minimize within a box by simulated annealing, for a loss that is rough or has no useful gradient.

    Pass the loss to `update` as `value=`. Gradients are ignored, and can be None. The updated parameters are the
    next point to evaluate. After `steps` updates `state.done` is true, and they return to the best point.

    Args:
        lower: The lower bounds, as in `box_bfgs`.
        upper: The upper bounds, in the same form.
        steps: How many evaluations a run takes.
        temperature: The initial temperature, which is an increase in the loss that is readily accepted. By default the
            first steps measure it.
        seed: Another seed gives other runs from the same starts.
    """
    if not isinstance(steps, Integral) or steps < 1 or not (temperature is None or 0 < temperature < jnp.inf):
        raise ModelError(
            f"Invalid annealing schedule: steps={steps!r}, temperature={temperature!r}. Expected a positive integer "
            "for `steps`, and a positive finite number or None for `temperature`."
        )
    schedule = anneal.Schedule(steps, temperature, seed)

    def init(params: Any) -> anneal.AnnealingState:
        return anneal.init(ravel_pytree(params)[0], schedule)

    def update(
        grads: Any, state: anneal.AnnealingState, params: Any, *, value: Array, **_: Any
    ) -> tuple[Any, anneal.AnnealingState]:
        x, unravel = ravel_pytree(params)
        low, high = _flatten_bound(lower, -jnp.inf, params), _flatten_bound(upper, jnp.inf, params)
        stepped = anneal.step(state._replace(trial=x), value, low, high, schedule)
        is_outside = ((x < low) | (x > high)).any()
        initial = anneal.init(jnp.clip(x, low, high), schedule)
        state = optax.tree.where(is_outside, initial, optax.tree.where(state.done, state, stepped))
        return unravel(_compute_update(x, state.trial, low, high)), state

    transformation = Annealing(init, update)
    transformation.has_bounds, transformation.schedule = lower is not None or upper is not None, schedule
    return transformation


def _compute_update(x: Array, trial: Array, low: Array, high: Array) -> Array:
    """Return the update that takes `x` to `trial`, and not past a bound by rounding."""
    change = trial - x
    return jnp.nextafter(change, jnp.where(x + change < low, jnp.inf, jnp.where(x + change > high, -jnp.inf, change)))


def _flatten_bound(bound: Any, default: float, params: Any) -> Array:
    """Return `bound`, which is a tree prefix of `params`, with an entry for each parameter. None becomes `default`."""

    def fill_subtree(value: Any, subtree: Any) -> Any:
        return optax.tree.full_like(subtree, default if value is None else value)

    return ravel_pytree(jax.tree.map(fill_subtree, bound, params, is_leaf=lambda value: value is None))[0]
