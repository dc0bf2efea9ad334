"""The general back end: `jax.jit` of `jax.vmap` of a solver, for any likelihood, optimizer and device."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxmle.backends.jobs import Jobs, Mode, Objective
from jaxmle.backends.worker_pool import WorkerPool
from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.data.rows import get_rows, set_rows
from jaxmle.optimizers.protocol import Instance, RunResult, Solver, StoppingCriteria, has_stopped, take_step
from jaxmle.specification.bounds import compute_interior

#: The maximum element count of one array, over all lanes and directions of differentiation. It is 64 MiB of float64.
MAX_ARRAY_SIZE = 2**23
#: The maximum lane count on a CPU, where they should fit the cache, and on an accelerator.
MAX_CPU_LANES, MAX_ACCELERATOR_LANES = 64, 2**14
#: A group with more data elements than this is run by itself, so that lanes need no copies of them.
MAX_COPIED_GROUP_SIZE = 2**14
#: With larger arrays than this, more than a few lanes gain nothing on a CPU, and idle ones cost as much as busy ones.
MAX_CACHED_FOOTPRINT = 2**12
#: The lanes for each group then, and for Newton's method, which refines only a few candidates of each group.
LARGE_GROUP_LANE_COUNT, NEWTON_LANE_COUNT = 8, 4
#: A call returns after about this many seconds, so that it can be interrupted.
SECONDS_PER_CALL = 0.2
#: While jobs are waiting, a call takes at most this many steps before finished lanes are refilled_lanes.
STEPS_PER_REFILL = 8
#: The limit once no job is waiting, in case the time for each step was underestimated.
MAX_STEPS_PER_CALL = 256
#: In bytes. XLA on a CPU copies a buffer that is not aligned to this.
BUFFER_ALIGNMENT = 64
#: The relative step of a central difference. The cube root of machine epsilon balances truncation and rounding error.
DIFFERENCE_STEP = 6e-6
#: The same for a difference of differences, where the fourth root does.
SECOND_DIFFERENCE_STEP = 1e-4
#: Near zero, a step is relative to this fraction of one, or of the box's width if that is less, so that it is not zero.
MIN_DIFFERENCE_SCALE = 1e-2


class Differentiation(NamedTuple):
    mode: Mode  # for the gradient
    is_exact: bool = True  # whether the Hessian is its forward derivative, or its finite difference


def make_derivative_function(
    objective: Objective,
    method: Differentiation,
    order: int,
    instance: Instance,
    data: Sequence[Array],
    lane_count: int = 1,
) -> Callable[[Array], tuple[Array, ...]]:
    """Return the function from a point to the value and its derivatives up to `order`.

    `lane_count` is how many copies of it run at once, which limits the memory for each.
    """
    if slice_block := objective.slice_block:
        block_objective = replace(objective, block_count=1, slice_block=None)

        def sum_blocks(x: Array) -> tuple[Array, ...]:
            def add_block(index: Array, totals: tuple[Array, ...]) -> tuple[Array, ...]:
                block_data = slice_block(data, index)
                evaluate = make_derivative_function(block_objective, method, order, instance, block_data, lane_count)
                return tuple(jax.tree.map(jnp.add, totals, evaluate(x)))

            zeros = tuple(jnp.zeros(x.shape * rank, x.dtype) for rank in range(order + 1))
            return lax.fori_loop(0, objective.block_count, add_block, zeros)

        return sum_blocks
    batch_size = max(MAX_ARRAY_SIZE // (lane_count * objective.footprint), 1)

    def compute_value(x: Array) -> Array:
        return objective.function(x, instance, data)

    def compute_gradient(x: Array) -> tuple[Array, Array]:
        if method.mode == "reverse":
            return jax.value_and_grad(compute_value)(x)
        if method.mode == "forward":
            return _push_forward(compute_value, x, batch_size)
        return _take_differences(compute_value, x, instance, DIFFERENCE_STEP)

    def compute_hessian(x: Array) -> tuple[Array, Array, Array]:
        def stack_gradient(x: Array) -> Array:
            value, gradient = compute_gradient(x)
            return jnp.concatenate([value[None], jnp.where(instance.lower < instance.upper, gradient, 0)])

        if method.is_exact:
            direction_count = max(batch_size // (len(x) if method.mode == "forward" else 1), 1)
            stacked, rows = _push_forward(stack_gradient, x, direction_count)
        else:
            relative_step = SECOND_DIFFERENCE_STEP if method.mode == "differences" else DIFFERENCE_STEP
            stacked, rows = _take_differences(stack_gradient, x, instance, relative_step)
        return stacked[0], stacked[1:], (rows[:, 1:] + rows[:, 1:].T) / 2

    return compute_hessian if order == 2 else compute_gradient


def _push_forward(function: Callable[[Array], Array], x: Array, batch_size: int) -> tuple[Array, Array]:
    """Return a function's value and its derivative along each variable, for `batch_size` variables at a time."""

    def compute_jvp(direction: Array) -> tuple[Array, Array]:
        return jax.jvp(function, (x,), (direction,))

    if batch_size >= len(x):
        return jax.vmap(compute_jvp, out_axes=(None, 0))(jnp.eye(len(x), dtype=x.dtype))
    batch_count = -(-len(x) // batch_size)
    padded_count = batch_count * -(-len(x) // batch_count)
    directions = jnp.eye(padded_count, len(x), dtype=x.dtype).reshape(batch_count, -1, len(x))
    values, rows = lax.map(jax.vmap(compute_jvp, out_axes=(None, 0)), directions)
    return values[0], rows.reshape(-1, *rows.shape[2:])[: len(x)]


def _take_differences(
    function: Callable[[Array], Array], x: Array, instance: Instance, relative_step: float
) -> tuple[Array, Array]:
    """Return a function's value and its central difference along each variable, one-sided at a bound."""
    low, high = compute_interior(instance.lower, instance.upper)
    scale = jnp.maximum(jnp.abs(x), MIN_DIFFERENCE_SCALE * jnp.minimum(instance.upper - instance.lower, 1))
    step = relative_step * scale
    above, below = jnp.minimum(x + step, high), jnp.maximum(x - step, low)

    def evaluate_point(index: Array) -> Array:  # one call site, so that the likelihood is compiled once
        return function(jnp.where(jnp.arange(len(x)) == index // 2, jnp.where(index % 2 == 0, above, below), x))

    values = lax.map(evaluate_point, jnp.arange(2 * len(x) + 1))
    return values[-1], (values[:-1:2] - values[1::2]) / (above - below).reshape(-1, *[1] * (values.ndim - 1))


def advance_run(
    solver: Solver, state: Any, evaluate: Any, instance: Instance, criteria: StoppingCriteria, step_count: Any
) -> Any:
    """Return the state of one run after `step_count` more steps, or once it has stopped."""

    def restore_dtype(new: Array, old: Array) -> Array:  # `optax.tree.cast_like` rejects a state with a random key
        return new if new.dtype == old.dtype else new.astype(old.dtype)

    def advance_state(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        state, iteration = carry
        return jax.tree.map(restore_dtype, take_step(solver, state, evaluate, instance, criteria), state), iteration + 1

    def is_running(carry: tuple[Any, Any]) -> Array:
        state, iteration = carry
        return ~has_stopped(state, criteria) & (iteration < step_count)

    return lax.while_loop(is_running, advance_state, (state, 0))[0]


class Kernel:
    """A program that advances a fixed number of lanes. The host gives a finished lane the next job between calls.

    Args:
        solver: The solver.
        objective: The function to minimize.
        method: How to differentiate it.
        lane_count: How many jobs advance at once.
        is_single_group: Whether all lanes have the same data.
        jobs: Any jobs of the shapes to compile for.
    """

    def __init__(
        self,
        solver: Solver,
        objective: Objective,
        method: Differentiation,
        lane_count: int,
        is_single_group: bool,
        jobs: Jobs,
    ) -> None:
        self.lane_count, self.is_single_group = lane_count, is_single_group
        self._axes = tuple(
            None if is_single_group or index < objective.shared_count else 0 for index in range(len(jobs.data))
        )
        self._seconds_per_step = SECONDS_PER_CALL

        def advance_lane(
            state: Any, is_new: Array, start: Array, instance: Instance, data: Any, criteria: Any, step_count: Array
        ) -> Any:
            def evaluate(x: Array, target: Any = instance.target) -> tuple[Array, ...]:
                step_instance = instance._replace(target=target)
                return make_derivative_function(objective, method, solver.order, step_instance, data, lane_count)(x)

            state = optax.tree.where(is_new, solver.init(start, instance), state)
            state = advance_run(solver, state, evaluate, instance, criteria, step_count)
            return state, has_stopped(state, criteria), solver.get_result(state, instance)

        arguments = self._gather_arguments(jobs, np.zeros(lane_count, int))
        specs = jax.eval_shape(jax.vmap(solver.init), *arguments[:2])
        self._specs = jax.tree.map(lambda spec: jax.ShapeDtypeStruct(spec.shape, spec.dtype), specs)
        in_axes = 0, 0, 0, 0, self._axes, None, None
        function = jax.jit(
            _map_one_lane(advance_lane) if lane_count == 1 and is_single_group else jax.vmap(advance_lane, in_axes)
        )
        traced = function.trace(self._specs, np.ones(lane_count, bool), *arguments, np.int64(1))
        self._compile = functools.partial(objective.cache.get_or_build, build=lambda: traced.lower().compile())

    def run_jobs(self, jobs: Jobs, pool: WorkerPool, shows_progress: bool) -> RunResult:
        """Return the result of each of `jobs`, which are divided into chunks for the threads of `pool`."""
        job_count, group_ids = len(jobs.starts), jobs.group_ids[jobs.instance_ids]
        chunk_count = min(pool.thread_count, -(-job_count // self.lane_count))
        group_starts = np.flatnonzero(np.diff(group_ids) * self.is_single_group) + 1
        chunk_edges = np.union1d(np.linspace(0, job_count, chunk_count + 1).astype(int), group_starts)
        finished_counts: list[int] = []
        tasks = [
            functools.partial(self._run_chunk, jobs.get_rows(slice(*edges)), pool, finished_counts)
            for edges in itertools.pairwise(chunk_edges)
        ]
        return jax.tree.map(
            lambda *parts: np.concatenate(parts),
            *pool.run_tasks(tasks, (lambda: sum(finished_counts)) if shows_progress else None),
        )

    def _run_chunk(self, jobs: Jobs, pool: WorkerPool, finished_counts: list[int], device: Any) -> RunResult:
        """Return the results of `jobs`, and append the number that each call finishes to `finished_counts`.

        A lane with no job of its own repeats another's, or keeps its final state.
        """
        job_count, results = len(jobs.starts), None
        lane_job_ids, issued_count = np.arange(self.lane_count) % job_count, min(self.lane_count, job_count)
        is_new, is_busy = np.ones(self.lane_count, bool), np.arange(self.lane_count) < job_count
        with use_standard_settings(), jax.default_device(device):
            program, state = self._compile((self, device)), jax.tree.map(_make_zeros, self._specs)
            if self.is_single_group:  # upload its data once
                data = tuple(map(_upload_array, self._gather_arguments(jobs, lane_job_ids)[2]))
            while is_busy.any():
                pool.raise_if_stopped()
                if is_new.any():
                    starts, instances, lane_data, criteria = self._gather_arguments(jobs, lane_job_ids)
                    arguments = starts, instances, data if self.is_single_group else lane_data, criteria
                max_steps = STEPS_PER_REFILL if issued_count < job_count else MAX_STEPS_PER_CALL
                step_count = int(np.clip(SECONDS_PER_CALL / self._seconds_per_step, 1, max_steps))
                start_time = time.perf_counter()
                state, *outputs = program(state, is_new, *arguments, np.int64(step_count))
                is_stopped, lane_results = jax.tree.map(np.asarray, outputs)
                if not is_stopped.all():
                    self._seconds_per_step = (time.perf_counter() - start_time) / step_count
                results = results or jax.tree.map(
                    lambda array: np.empty((job_count, *array.shape[1:]), array.dtype), lane_results
                )
                lanes = np.flatnonzero(is_stopped & is_busy)
                set_rows(results, lane_job_ids[lanes], get_rows(lane_results, lanes))
                finished_counts.append(len(lanes))
                refilled_lanes = lanes[: job_count - issued_count]
                is_new = np.isin(np.arange(self.lane_count), refilled_lanes)
                is_busy = (is_busy & ~is_stopped) | is_new
                lane_job_ids[refilled_lanes], issued_count = (
                    issued_count + np.arange(len(refilled_lanes)),
                    issued_count + len(refilled_lanes),
                )
        assert results is not None
        return results

    def _gather_arguments(self, jobs: Jobs, lane_job_ids: np.ndarray) -> tuple[Any, ...]:
        """Return the starts, instances, data and stopping criteria for the job in each lane."""
        instance_ids = jobs.instance_ids[lane_job_ids]
        group_ids = jobs.group_ids[instance_ids]
        data = tuple(
            array[group_ids] if axis == 0 else array[min(group_ids[0], len(array) - 1)]
            for array, axis in zip(jobs.data, self._axes, strict=True)
        )
        criteria = StoppingCriteria(np.int64(jobs.criteria.max_steps), np.float64(jobs.criteria.min_change))
        return (
            jobs.starts[lane_job_ids],
            jax.tree.map(lambda array: array[instance_ids], jobs.instances),
            data,
            criteria,
        )


def _map_one_lane(advance_lane: Callable[..., Any]) -> Callable[..., Any]:
    """Return `advance_lane` for one lane with shared data. Under `vmap`, each step would copy the whole state."""

    def advance_only_lane(*args: Any) -> Any:
        *lane_args, data, criteria, step_count = args
        outputs = advance_lane(*jax.tree.map(lambda array: array[0], lane_args), data, criteria, step_count)
        return jax.tree.map(lambda array: array[None], outputs)

    return advance_only_lane


def _upload_array(array: Any) -> Array:
    """Return `array` on the default device. A CPU uses an aligned array in place, and NumPy copies faster than XLA."""
    if isinstance(array, np.ndarray) and array.size > MAX_COPIED_GROUP_SIZE:
        array = align_array(array)
    return jax.device_put(array)


def align_array(array: np.ndarray, pool: WorkerPool | None = None) -> np.ndarray:
    """Return `array`, or a copy of it if it is not contiguous from a multiple of `BUFFER_ALIGNMENT`.

    The threads of any `pool` share the copy, by the array's second axis.
    """
    if array.flags.c_contiguous and not array.ctypes.data % BUFFER_ALIGNMENT:
        return array
    buffer = np.empty(array.nbytes + BUFFER_ALIGNMENT, np.uint8)
    aligned = buffer[-buffer.ctypes.data % BUFFER_ALIGNMENT :][: array.nbytes].view(array.dtype).reshape(array.shape)
    if pool is None:
        aligned[...] = array
    else:
        parts = zip(*(np.array_split(each, pool.thread_count, 1) for each in (aligned, array)), strict=True)
        pool.run_tasks([lambda _, part=part: np.copyto(*part) for part in parts], None)
    return aligned


def _make_zeros(spec: Any) -> Any:
    return (jnp if jax.dtypes.issubdtype(spec.dtype, jax.dtypes.prng_key) else np).zeros(spec.shape, spec.dtype)


def get_kernel(
    solver: Solver,
    objective: Objective,
    method: Differentiation,
    jobs: Jobs,
    group_count: int,
    start_count: int,
    is_cpu: bool,
) -> Kernel:
    """Return the kernel for a whole problem of `group_count` groups, each with about `start_count` starts.

    Its size does not depend on `jobs` or on the number of cores, so the results do not either.

    Raises:
        TypeError, ValueError, NotImplementedError: If JAX cannot differentiate the objective by `method`.
    """
    parameter_count, group_size = jobs.starts.shape[1], sum(array[0].size for array in jobs.data)
    is_single_group = group_count == 1 or group_size > MAX_COPIED_GROUP_SIZE
    if getattr(solver, "bounded_indices", None) is not None:  # a large model or a minibatch fills the vector units
        is_single_group, start_count = True, 1
    footprint = objective.footprint * objective.block_count
    if solver.order == 2 or (is_single_group and is_cpu and footprint > MAX_CACHED_FOOTPRINT):
        start_count = min(start_count, NEWTON_LANE_COUNT if solver.order == 2 else LARGE_GROUP_LANE_COUNT)
    job_count = start_count if is_single_group else group_count * start_count
    max_lanes = MAX_CPU_LANES if is_cpu else MAX_ACCELERATOR_LANES
    derivative_size = footprint * parameter_count ** (solver.order - 1)
    lane_size = max(derivative_size, parameter_count**2, 1 if is_single_group else group_size)
    lane_count = 1 << max(min(2 * job_count - 1, max_lanes, MAX_ARRAY_SIZE // lane_size), 1).bit_length() - 1
    options = solver, objective, method, lane_count, is_single_group
    with use_standard_settings():
        return objective.cache.get_or_build(options, lambda: Kernel(*options, jobs))
