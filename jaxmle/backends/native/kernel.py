"""A solver as the functions of a kernel, and its arguments and results as arrays of 64-bit words."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.backends.jobs import Jobs
from jaxmle.backends.native.job_loop import WordCounts, write_job_loop
from jaxmle.compiler import FLOAT32, FLOAT64, Function, call_objective, compile_solver_function
from jaxmle.compiler.tracing.settings import use_standard_settings
from jaxmle.data.rows import get_rows
from jaxmle.optimizers.protocol import Solver, StoppingCriteria, has_stopped, is_single_precision, take_step
from jaxmle.specification.bounds import get_namespace

#: How many solver kernels a process keeps. Each solver needs one for each parameter count and form of instance.
SOLVER_CACHE_SIZE = 128


class KernelArguments(NamedTuple):
    """The arrays that `job_loop` describes. For a GPU, any of them may be in its memory already."""

    starts: Any
    instance_ids: Any
    instances: Any
    data_tables: Any


class SolverKernel:
    """A solver's code, which is the same for every objective with this parameter count and these instance arrays.

    Args:
        solver: The solver.
        structure: The tree structure of an instance.
        specs: The shapes and dtypes of its leaves, of which the first is the lower bound.
        returns_hessian_row: As in `CompiledObjective`.
    """

    def __init__(self, solver: Solver, structure: Any, specs: Sequence[Any], returns_hessian_row: bool) -> None:
        float_format = FLOAT32 if is_single_precision(solver) else FLOAT64
        specs = [spec.update(dtype=float_format.dtype) if spec.dtype.kind == "f" else spec for spec in specs]
        instance, start = structure.unflatten(specs), specs[0]
        inputs = instance, StoppingCriteria(jax.ShapeDtypeStruct((), int), jax.ShapeDtypeStruct((), start.dtype)), start
        evaluate = functools.partial(_call_objective, order=solver.order, returns_hessian_row=returns_hessian_row)

        def init_state(_: Any, inputs: Any) -> Any:
            return False, solver.init(inputs[2], inputs[0])

        def advance_state(state: Any, inputs: Any) -> Any:
            next_state = take_step(solver, state[1], evaluate, *inputs[:2])
            return has_stopped(next_state, inputs[1]), next_state

        self.functions: dict[str, Function] = {}
        self.functions["init"], state = compile_solver_function(init_state, (), inputs, float_format)
        self.functions["step"], _ = compile_solver_function(advance_state, state, inputs, float_format)
        self.functions["result"], self.result_specs = compile_solver_function(
            lambda state, inputs: solver.get_result(state[1], inputs[0]), state, inputs, float_format, is_exported=True
        )
        counts = WordCounts(*map(_count_words, (start, inputs[:2], state, self.result_specs)))
        self.counts = counts._replace(state_word_size=float_format.size)

    def write_module(self, width: int) -> str:
        """Return LLVM IR for `width` lanes, which calls the objective function through its parameter `objective`."""
        functions = [function.write_definition(name, width) for name, function in self.functions.items()]
        return "".join([*functions, write_job_loop(self.counts, width)])

    def write_thread_module(self, objective: Function, calling_convention: str) -> str:
        """Return LLVM IR for one lane, with `objective` and all other functions inlined."""
        functions = (self.functions | {"objective": objective}).items()
        texts = [function.write_definition(name, 1, is_inlined=True) for name, function in functions]
        return "".join([*texts, write_job_loop(self.counts, 1, calling_convention)])

    def unpack_results(self, words: Any) -> Any:
        """Return the solver's results from their `words`, a NumPy or a JAX array. Floats are views of it."""
        specs, structure = jax.tree.flatten(self.result_specs)
        arrays, offset = [], 0
        for spec in specs:
            columns = words[:, offset : (offset := offset + spec.size)]
            array = columns.view(np.float64) if spec.dtype.kind == "f" else columns.astype(spec.dtype)
            arrays.append(array.reshape(len(words), *spec.shape))
        return jax.tree.unflatten(structure, arrays)


def get_solver_kernel(solver: Solver, jobs: Jobs, returns_hessian_row: bool) -> SolverKernel:
    leaves, structure = jax.tree.flatten(jobs.instances)
    return _build_solver_kernel(
        solver, structure, tuple((leaf.shape[1:], leaf.dtype) for leaf in leaves), returns_hessian_row
    )


@functools.lru_cache(maxsize=SOLVER_CACHE_SIZE)
def _build_solver_kernel(
    solver: Solver, structure: Any, shapes: tuple[Any, ...], returns_hessian_row: bool
) -> SolverKernel:
    with use_standard_settings():
        return SolverKernel(solver, structure, [jax.ShapeDtypeStruct(*pair) for pair in shapes], returns_hessian_row)


def drop_unused_instances(jobs: Jobs) -> tuple[Jobs, np.ndarray | slice]:
    """Return `jobs` with only the instances that have a job and their groups, renumbered, and those groups' old ids.

    The arrays of `jobs.data` are left as they are.
    """
    instance_ids, instance_rows = _renumber_ids(jobs.instance_ids, len(jobs.group_ids))
    group_ids, table_rows = _renumber_ids(jobs.group_ids[instance_ids], int(jobs.group_ids.max()) + 1)
    instances = get_rows(jobs.instances, instance_ids)
    return jobs._replace(instance_ids=instance_rows, instances=instances, group_ids=table_rows), group_ids


def _renumber_ids(ids: np.ndarray, id_count: int) -> tuple[np.ndarray | slice, np.ndarray]:
    """Return the distinct `ids`, which are below `id_count`, and the index of each entry among them."""
    is_used = np.zeros(id_count, bool)
    is_used[ids] = True
    return (slice(id_count), ids) if is_used.all() else (np.flatnonzero(is_used), np.cumsum(is_used)[ids] - 1)


def pack_instances(jobs: Jobs) -> Any:
    """Return the kernel's array `instances`, in the array library of `jobs`."""
    xp, instance_count = get_namespace(jobs.instances.lower), len(jobs.group_ids)
    criteria = xp.full(1, jobs.criteria.max_steps, np.int64), xp.full(1, jobs.criteria.min_change, float)
    columns = [
        (column.view(np.int64) if column.dtype.kind == "f" else column).reshape(len(column), -1)
        for column in (*jax.tree.leaves(jobs.instances), *criteria, jobs.group_ids)
    ]
    return xp.concatenate([xp.broadcast_to(x, (instance_count, x.shape[1])) for x in columns], axis=1, dtype=np.int64)


def _count_words(specs: Any) -> int:
    return sum(math.prod(spec.shape) for spec in jax.tree.leaves(specs))


def _call_objective(x: Array, order: int, returns_hessian_row: bool) -> tuple[Array, ...]:
    """Call the compiled objective at `x`, and unpack its outputs into the value and the derivatives up to `order`."""
    size = len(x)
    if returns_hessian_row:
        rows = lax.map(
            lambda row: call_objective.bind(jnp.append(x, row), size=1 + 2 * size), jnp.arange(size, dtype=float)
        )
        rows = lax.optimization_barrier(rows)  # so that it is stored, and read from there
        hessian = rows[:, 1 + size :]
        return rows[0, 0], rows[0, 1 : 1 + size], (hessian + hessian.T) / 2
    outputs = call_objective.bind(x, size=1 + size + (order - 1) * size * (size + 1) // 2)
    if order == 1:
        return outputs[0], outputs[1:]
    row, column = lax.broadcasted_iota(int, (size, size), 0), lax.broadcasted_iota(int, (size, size), 1)
    major, minor = jnp.maximum(row, column), jnp.minimum(row, column)
    return outputs[0], outputs[1 : 1 + size], outputs[1 + size + lax.div(major * (major + 1), 2) + minor]
