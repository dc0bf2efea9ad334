"""Follow a profile likelihood outward by predictor-corrector continuation, to where it falls to a given level.

One coordinate, the *axis*, is fixed while projected BFGS optimizes the rest. Then it moves, by a safeguarded Newton
step on the square root of the drop in log-likelihood, which is linear if the maximum is quadratic. The BFGS matrix
carries over from one point to the next, and a run is only as exact as its distance from the level requires.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxmle.optimizers import bfgs
from jaxmle.optimizers.protocol import Evaluate, Instance, RunResult, StoppingCriteria
from jaxmle.optimizers.solvers import SearchSpaceSolver
from jaxmle.specification.bounds import compute_interior, compute_step_box
from jaxmle.specification.transforms import compute_search_bounds, map_from_search_space, map_to_search_space

#: In log-likelihood units. A value this much better than the best is a higher maximum.
IMPROVEMENT_TOLERANCE = 1e-3
#: A run stops when its predicted decrease is this fraction of its distance from the level.
STOPPING_FRACTION = 0.02
#: In log-likelihood units. It limits that tolerance far from the level, where an unconverged run's value misleads.
MAX_RUN_TOLERANCE = 0.3
#: Points of a box that are this near, in the coordinates of the search, are in the same basin.
BASIN_RADIUS = 0.03
#: The fraction of the distance to a bound that the predictor leaves, as its extrapolation is only linear.
PREDICTOR_BOUNDARY_FRACTION = 0.1

# The *root drop* is zero at the best value, and one at the level.
#: A point with a larger root drop says little about the path to the level, so no step is predicted from it.
MAX_USABLE_ROOT_DROP = 3
#: Above this root drop, a secant step would barely move, so the bracket is bisected.
MAX_SECANT_ROOT_DROP = 30
#: A secant step stays between these fractions of the bracket, so that each step shrinks it.
MIN_SECANT_FRACTION, MAX_SECANT_FRACTION = 0.25, 0.75
#: Within a bracket, Newton steps continue while each reduces the residual to this fraction. Otherwise they may cycle.
MAX_RESIDUAL_RATIO = 0.7
#: After this many Newton steps in a row point past the bracket's outer end, that end is optimized again.
MAX_CONFLICT_COUNT = 2
#: Until there is a bracket, a step is at most the first multiple of the distance so far. Beyond `FAST_GROWTH_DISTANCE`
#: initial steps the profile is probably unbounded, and the second reaches the horizon sooner.
GROWTH_FACTOR, FAST_GROWTH_FACTOR = 2, 30
FAST_GROWTH_DISTANCE = 300

#: The last Newton step needs no check if it starts within the first of the level, in log-likelihood units, and is
#: shorter than the second fraction of the distance so far.
LEVEL_TOLERANCE, MAX_UNCHECKED_STEP = 5e-3, 0.01
#: A bracket has closed on a discontinuity within the first fraction of its position or of the distance so far, plus the
#: second fraction of the initial step, which applies at zero.
RELATIVE_BRACKET_TOLERANCE, MIN_BRACKET_WIDTH = 1e-7, 1e-14


class ProfileTarget(NamedTuple):
    """The `target` of an instance. Values are negative log-likelihoods."""

    axis: Any  # which coordinate is fixed, as a mask
    origin: Any  # a point that is known to be within the level
    origin_value: Any
    initial_step: Any  # the initial step along the axis, whose sign gives the direction
    best_value: Any
    level: Any
    horizon: Any  # how far along the axis, on the user's scale, an unbounded side counts as infinite
    stops_on_improvement: Any  # whether to stop at any point that is better than `best_value`


class ProfilePoint(NamedTuple):
    u: Array  # in the coordinates of the search
    t: Array  # how far along the axis, increasing in the direction of travel
    value: Array


class ProfileState(NamedTuple):
    run: bfgs.BFGSState
    derivative: Array  # of the value along `t`, at the run's best point
    inside: ProfilePoint  # the farthest within the level
    outside: ProfilePoint  # the nearest beyond it, if there is one
    tangent: Array  # how the other coordinates changed with `t` on the way to `inside`
    residual: Array  # how far the last point's root drop was from one
    conflict_count: Array  # how many points in a row suggested that `outside` was a poorly converged run
    initial_step: Array  # along `t`
    origin_t: Array
    end: Array  # the axis's result, in the coordinates of the search
    evaluation_count: Array
    done: Array


@dataclass(frozen=True)
class ProfileSolver(SearchSpaceSolver):
    """Its result is the end point, with the axis exactly on its bound, or infinite, if the profile gets that far."""

    def init(self, start: Array, instance: Instance) -> ProfileState:
        target = instance.target
        first_step_end = jnp.clip(target.origin + target.initial_step, instance.lower, instance.upper)
        origin, u, first_step_end = (
            map_to_search_space(x, *self.get_transform_args(instance)) for x in (target.origin, start, first_step_end)
        )
        inside = ProfilePoint(origin, _get_axis_component(origin, target), target.origin_value)
        step, infinity, count = (
            _get_axis_component(first_step_end, target) - inside.t,
            inside.t + jnp.inf,
            jnp.zeros((), int),
        )
        outside, run = ProfilePoint(origin, infinity, infinity), _begin_run(u)
        return ProfileState(
            run, 0 * step, inside, outside, 0 * u, infinity, count, step, inside.t, inside.t, count, count > 0
        )

    def step(
        self, state: ProfileState, evaluate: Evaluate, instance: Instance, criteria: StoppingCriteria
    ) -> ProfileState:
        target, box = instance.target, self.get_transform_args(instance)
        trial, (lower, upper) = state.run.trial, compute_search_bounds(*box)
        x, jacobian = map_from_search_space(trial, *box)
        value, gradient = evaluate(jnp.clip(x, *compute_interior(instance.lower, instance.upper)))
        gradient = gradient * jacobian
        distance = jnp.abs(jnp.fmin(value, state.run.value) - target.level)
        tolerance = jnp.clip(STOPPING_FRACTION * distance, criteria.min_change, MAX_RUN_TOLERANCE)
        run_bounds = jnp.where(target.axis, trial, lower), jnp.where(target.axis, trial, upper)
        run = bfgs.step(state.run, value, jnp.where(target.axis, 0, gradient), *run_bounds, tolerance)
        derivative = jnp.where(run.value == value, _get_axis_component(gradient, target), state.derivative)
        state = state._replace(run=run, derivative=derivative, evaluation_count=state.evaluation_count + 1)

        bound = jnp.maximum(_get_axis_component(lower, target), _get_axis_component(upper, target))
        point = ProfilePoint(
            run.x, _get_axis_component(run.x, target), jnp.where(jnp.isfinite(run.value), run.value, jnp.inf)
        )
        is_at_limit = (point.t >= bound) | (_get_axis_component(x, target) > target.horizon)
        has_improved = target.stops_on_improvement & (point.value < target.best_value - IMPROVEMENT_TOLERANCE)
        has_ended = (is_at_limit & (point.value < target.level)) | has_improved
        # A restart that returns to the end point that it began beside has nothing to add.
        offset = jnp.where(target.axis, 0, jnp.abs(point.u - state.inside.u))
        is_same_basin = (offset <= jnp.where(upper - lower <= 1, BASIN_RADIUS, 0)).all()
        has_returned = (point.t == state.origin_t) & (point.value > target.level) & is_same_basin
        ended = state._replace(inside=point, end=jnp.where(is_at_limit, bound, point.t), done=has_ended)
        advanced = _advance_axis(state, point, target, bound, lower, upper)
        continued = optax.tree.where(run.done, advanced, state._replace(done=has_returned))
        return optax.tree.where(has_ended, ended, continued)

    def get_result(self, state: ProfileState, instance: Instance) -> RunResult:
        t = jnp.where(state.done, state.end, state.inside.t) * jnp.sign(instance.target.initial_step)
        x, _ = map_from_search_space(
            jnp.where(instance.target.axis, t, state.inside.u), *self.get_transform_args(instance)
        )
        gradient = jnp.where(jnp.isfinite(state.run.value), state.run.gradient, 0)  # an infeasible point has none
        return RunResult(x, state.inside.value, gradient, ~state.done)


def _begin_run(u: Array) -> bfgs.BFGSState:
    """Return a run that will not restart to confirm its minimum. The next point on the profile does that."""
    return bfgs.init(u)._replace(restart_value=jnp.full((), -jnp.inf, u.dtype))


def _get_axis_component(vector: Array, target: ProfileTarget) -> Array:
    """Return the component of `vector` in the direction of travel."""
    return jnp.where(target.axis, vector, 0).sum() * jnp.sign(target.initial_step)


def _advance_axis(
    state: ProfileState, point: ProfilePoint, target: ProfileTarget, bound: Array, lower: Array, upper: Array
) -> ProfileState:
    """Update the bracket with `point`, where a run has finished, and begin the next run or stop.

    Args:
        state: The state at the end of that run.
        point: The run's best point.
        target: The level to find.
        bound: The limit of `t` in the direction of travel.
        lower: The lower bounds, in the coordinates of the search.
        upper: The upper bounds, in the same coordinates.
    """
    level, level_drop = target.level, target.level - target.best_value

    def compute_root_drop(value: Array) -> Array:
        return jnp.sqrt(jnp.maximum(value - target.best_value, 0) / level_drop)

    is_inside, root_drop = point.value < level, compute_root_drop(point.value)
    is_usable = root_drop < MAX_USABLE_ROOT_DROP
    progress = point.t - state.inside.t
    tangent = jnp.where(is_usable & (progress > 0), (point.u - state.inside.u) / progress, state.tangent)
    inside, inside_tangent = optax.tree.where(is_inside, (point, tangent), (state.inside, state.tangent))
    outside = optax.tree.where(is_inside, state.outside, point)
    outside = outside._replace(t=jnp.where(is_inside & (point.t >= outside.t), jnp.inf, outside.t))

    is_increasing = (state.derivative > 0) & jnp.isfinite(state.derivative) & (root_drop > 0)
    newton_t = point.t + 2 * level_drop * root_drop * (1 - root_drop) / state.derivative
    newton_t = jnp.where(is_increasing, newton_t, jnp.inf)
    bracket_width, residual = outside.t - inside.t, jnp.abs(root_drop - 1)
    fraction = (1 - compute_root_drop(inside.value)) / (
        compute_root_drop(outside.value) - compute_root_drop(inside.value)
    )
    secant_t = inside.t + bracket_width * jnp.where(
        root_drop < MAX_SECANT_ROOT_DROP, jnp.clip(fraction, MIN_SECANT_FRACTION, MAX_SECANT_FRACTION), 0.5
    )
    is_trusted = is_usable & (inside.t < newton_t) & (newton_t < outside.t)
    is_trusted &= residual < MAX_RESIDUAL_RATIO * state.residual
    is_conflict = is_inside & (newton_t >= outside.t) & jnp.isfinite(bracket_width)
    conflict_count = jnp.where(is_conflict, state.conflict_count + 1, 0)
    is_retry = conflict_count >= MAX_CONFLICT_COUNT
    distance = inside.t - state.origin_t
    growth_factor = jnp.where(distance > FAST_GROWTH_DISTANCE * state.initial_step, FAST_GROWTH_FACTOR, GROWTH_FACTOR)
    max_step = jnp.maximum(state.initial_step, distance * growth_factor)
    outward_t = jnp.minimum(jnp.minimum(newton_t, inside.t + max_step), bound)
    t = jnp.where(
        jnp.isinf(bracket_width), outward_t, jnp.where(is_retry, outside.t, jnp.where(is_trusted, newton_t, secant_t))
    )

    scale = jnp.minimum(state.initial_step + distance, jnp.abs(inside.t))
    is_close = jnp.abs(point.value - level) < LEVEL_TOLERANCE
    is_close &= jnp.abs(newton_t - point.t) < MAX_UNCHECKED_STEP * (state.initial_step + distance)
    is_bracket_closed = bracket_width <= RELATIVE_BRACKET_TOLERANCE * scale + MIN_BRACKET_WIDTH * state.initial_step
    is_bracket_closed |= t == inside.t  # the profile is beyond the level at once

    base = optax.tree.where(is_usable & (is_trusted | is_inside), point, inside)
    predicted = base.u + (t - base.t) * tangent
    predicted = jnp.clip(predicted, *compute_step_box(base.u, lower, upper, PREDICTOR_BOUNDARY_FRACTION))
    u, infinity = jnp.where(target.axis, t * jnp.sign(target.initial_step), predicted), t + jnp.inf
    resumed_run = state.run._replace(
        x=u, trial=u, value=infinity, radius=infinity, restart_value=-infinity, done=jnp.zeros((), bool)
    )
    return state._replace(
        run=optax.tree.where(
            is_close | is_bracket_closed,
            state.run,
            optax.tree.where(state.run.is_initial | ~is_usable, _begin_run(u), resumed_run),
        ),
        inside=optax.tree.where(is_close, point, inside),
        outside=outside,
        tangent=inside_tangent,
        residual=jnp.where(is_usable, residual, jnp.inf),
        conflict_count=jnp.where(is_retry, 0, conflict_count),
        end=jnp.where(is_close, jnp.minimum(newton_t, bound), inside.t),
        done=is_close | is_bracket_closed,
    )
