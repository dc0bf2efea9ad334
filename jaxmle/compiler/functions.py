"""Compile JAX functions of one problem: an objective with its derivatives, and the parts of a solver."""

import math
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import jax

from jaxmle.compiler.arrays import Array, Context, wrap_buffer
from jaxmle.compiler.codegen import Function
from jaxmle.compiler.control_flow import MAX_UNROLLED_ITERATIONS
from jaxmle.compiler.derivatives import compute_tangents
from jaxmle.compiler.elementwise import get_kind
from jaxmle.compiler.formats import FLOAT64, FloatFormat
from jaxmle.compiler.graph import (
    FLOAT,
    ZERO,
    Loop,
    Node,
    allow_deep_recursion,
    get_argument,
    make_constant,
    open_graph,
    read_buffer,
    select_value,
    sort_nodes,
)
from jaxmle.compiler.jax_compat import Program, get_aval, make_program
from jaxmle.compiler.lowering import lower_program, wrap_data_array
from jaxmle.compiler.strength_reduction import merge_logarithms
from jaxmle.compiler.tracing.jaxprs import remove_dead_code

#: If the gradient's node count times the parameter count exceeds this, a call gives one row of the Hessian, which
#: bounds the size of the code.
MAX_FULL_HESSIAN_SIZE = 10_000


class ObjectiveProgram(NamedTuple):
    """A traced objective function.

    Attributes:
        program: From the point, then `input_count` arrays that differ between instances, then the data, to one number.
        input_count: How many arrays differ between instances. They are contiguous in a kernel's inputs.
        row_lengths: The lengths of the axes that stand for rows.
        masked_length: The length of the masked sum over rows, if there is one.
        narrows_floats: As in `Context`.
    """

    program: Program
    input_count: int
    row_lengths: Container[int]
    masked_length: int | None = None
    narrows_floats: bool = True


class CompiledObjective(NamedTuple):
    """An objective function with its derivatives.

    Attributes:
        function: Its outputs are the value, the gradient, and for order 2 the Hessian's lower triangle by rows.
        returns_hessian_row: Whether the point is followed by a row index, and the gradient by only that full row of
            the Hessian.
    """

    function: Function
    returns_hessian_row: bool

    @property
    def precomputations(self) -> list[Any]:
        """The JAX functions that derive arrays from the data where the compiler has no rule. They are keys too."""
        return [key for key in self.function.table.keys if callable(key)]

    def precompute_arrays(self, data: Sequence[Any]) -> list[Any]:
        """Return the array for each of `precomputations`, from one group's data."""
        memo = dict(enumerate(data))
        with allow_deep_recursion():
            return [precomputation(memo) for precomputation in self.precomputations]


def get_row_lengths(row_count: int, term_count: int) -> frozenset[int]:
    """Return the axis lengths that are treated as the rows of data, and so get a loop.

    These are `term_count`, and `row_count` less up to `MAX_UNROLLED_ITERATIONS` rows, as in a lagged column. Short axes
    are unrolled.
    """
    lengths = range(max(row_count - MAX_UNROLLED_ITERATIONS, MAX_UNROLLED_ITERATIONS + 1), row_count + 1)
    return frozenset([*lengths, term_count]) - {1, 2}


def compile_objective(
    objective: ObjectiveProgram, order: int, float_format: FloatFormat = FLOAT64
) -> CompiledObjective:
    """Compile `objective` with its derivatives up to `order`. The key of a data array is its position in the data."""
    avals = [get_aval(var) for var in objective.program.jaxpr.invars]
    (size,), context = (
        avals[0].shape,
        Context(objective.row_lengths, objective.narrows_floats and float_format is FLOAT64),
    )
    with open_graph(float_format):
        point = _wrap_arguments(context, "state", avals[:1])
        inputs = _wrap_arguments(context, "inputs", avals[1 : 1 + objective.input_count])
        data = [wrap_data_array(key, aval) for key, aval in enumerate(avals[1 + objective.input_count :])]
        for key, array in enumerate(data):
            array.precomputation = operator.itemgetter(key)
        value = lower_program(context, objective.program, [*point, *inputs, *data])[0].get_element(())

        parameters = point[0].get_elements()
        seeds = {parameter: {k: make_constant(1)} for k, parameter in enumerate(parameters)}
        (tangents,) = compute_tangents([value], seeds)
        derivatives = [tangents.get(k, ZERO) for k in range(size)]
        gradient_nodes = sort_nodes(derivatives, _get_primal_operands)
        returns_hessian_row = order == 2 and len(gradient_nodes) * size > MAX_FULL_HESSIAN_SIZE
        if returns_hessian_row:
            row = read_buffer(get_argument("state"), size, FLOAT)
            seeds = {parameter: {0: select_value(row.equals(k), 1, 0)} for k, parameter in enumerate(parameters)}
        if order == 2:
            for k, tangents in enumerate(compute_tangents(derivatives, seeds)):
                derivatives += [tangents.get(column, ZERO) for column in range(1 if returns_hessian_row else k + 1)]
        outputs = [merge_logarithms(value, set(gradient_nodes)), *derivatives]
        trimmed_loop = _find_trimmed_loop(value, derivatives, objective.masked_length)
        return CompiledObjective(Function(outputs, reads_data=True, trimmed_loop=trimmed_loop), returns_hessian_row)


def compile_solver_function(
    function: Callable[[Any, Any], Any],
    state: Any,
    inputs: Any,
    float_format: FloatFormat = FLOAT64,
    is_exported: bool = False,
) -> tuple[Function, Any]:
    """Return the function that stores the leaves of `function(state, inputs)`, and their shapes and dtypes.

    `is_exported` is as for `Function`.
    """
    jaxpr, specs = jax.make_jaxpr(function, return_shape=True)(state, inputs)
    solver_program, context = remove_dead_code(make_program(jaxpr)), Context(None, narrows_floats=False)
    with open_graph(float_format):
        trees = {"state": state, "inputs": inputs}
        args = [array for name in trees for array in _wrap_arguments(context, name, jax.tree.leaves(trees[name]))]
        outputs: list[Node] = []
        for array in lower_program(context, solver_program, args):
            if context.is_buffered(array.shape):
                outputs.append(context.store_matrix(Array(array.shape, array.kind, array.get_element)).buffer)  # type: ignore[arg-type]
            else:
                outputs += array.get_elements()
        return Function(outputs, is_exported=is_exported), specs


def _wrap_arguments(context: Context, name: str, avals: Sequence[Any]) -> list[Array]:
    """Return the arrays that are stored contiguously in the function's argument `name`."""
    arrays, offset = [], 0
    for aval in avals:
        array = wrap_buffer(get_argument(name), offset, aval.shape, get_kind(aval.dtype))
        if not context.is_buffered(aval.shape):
            array = context.wrap_elements(array.get_elements(), array.shape, array.kind)
        array.buffer = None
        arrays.append(array)
        offset += math.prod(aval.shape)
    return arrays


def _get_primal_operands(node: Node) -> Sequence[Node]:
    return node.args[:1] if node.op == "custom" else node.args


def _find_trimmed_loop(value: Node, derivatives: Sequence[Node], masked_length: int | None) -> Loop | None:
    """Return the loop of the masked sum, unless it has another result, which the masked rows may count in."""
    results = {node for node in sort_nodes([value], _get_primal_operands) if node.op in ("final", "reduce")}
    nodes = sort_nodes(derivatives, _get_primal_operands)  # a custom rule can have a sum of its own
    results.update(node for node in nodes if node.op == "reduce" and node in node.detail[0].reductions)
    loops = [node.detail[0] for node in results if (node.detail[0].length, node.detail[0].depth) == (masked_length, 1)]
    return loops[0] if len(loops) == 1 else None
