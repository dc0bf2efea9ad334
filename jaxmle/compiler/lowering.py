"""Lower a jaxpr to arrays of nodes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.compiler import elementwise
from jaxmle.compiler.arrays import Array, Context, Index, make_index_node, pack_elements, select_entry, wrap_buffer
from jaxmle.compiler.control_flow import lower_scan, lower_while
from jaxmle.compiler.derivatives import compute_tangents
from jaxmle.compiler.elementwise import get_kind, has_kind
from jaxmle.compiler.graph import (
    DATA,
    FLOAT,
    POINTER,
    TANGENT,
    VARYING,
    Node,
    UnsupportedError,
    apply_op,
    make_constant,
    make_node,
)
from jaxmle.compiler.jax_compat import (
    CALL_PRIMITIVES,
    CUSTOM_CALL_PRIMITIVES,
    JaxprEqn,
    Literal,
    Primitive,
    Program,
    decode_linear_solve,
    evaluate_equation,
    get_aval,
    get_body,
    get_branches,
    get_jax_function_name,
    get_primitive_name,
    get_specs,
    is_tracer,
)
from jaxmle.compiler.rules import DATA_RULES, RULES, get_broadcast_element
from jaxmle.compiler.tables import CapturedArray
from jaxmle.compiler.tracing.jaxprs import (
    NO_DEPENDENCIES,
    Dependencies,
    iterate_equations,
    propagate_dependencies,
    remove_dead_code,
    trace_program,
)
from jaxmle.errors import MISSING_DERIVATIVE_ERRORS

#: In a solver's jaxpr, a call of the separately compiled objective function, from a vector to one of length `size`.
call_objective = Primitive("call_objective")
call_objective.def_abstract_eval(lambda x, size: x.update(shape=(size,)))

#: The maximum element count of a data matrix that NumPy reduces. It stores every element, where XLA stores none.
MAX_REDUCED_SIZE = 2**22
#: Steps of iterative refinement after a linear solve. Each restores one order of derivatives, and a Hessian needs two.
REFINEMENT_STEP_COUNT = 2

_INLINED_PRIMITIVES = CALL_PRIMITIVES | {"Einsum"}
_IDENTITY_PRIMITIVES = frozenset({"copy", "name", "device_put", "sharding_constraint", "optimization_barrier"})


def lower_program(context: Context, program: Program, args: Sequence[Array]) -> list[Array]:
    """Return the outputs of `program` for the inputs `args`."""
    jaxpr = program.jaxpr
    arrays = {
        var: wrap_captured_array(context, value if hasattr(value, "dtype") else np.asarray(value))
        for var, value in zip(jaxpr.constvars, program.consts, strict=True)
    }
    arrays.update(zip(jaxpr.invars, args, strict=True))

    def read_atom(atom: Any) -> Array:
        return (
            wrap_captured_array(context, np.asarray(atom.val, get_aval(atom).dtype))
            if isinstance(atom, Literal)
            else arrays[atom]
        )

    for eqn in jaxpr.eqns:
        arrays.update(zip(eqn.outvars, _lower_equation(context, eqn, list(map(read_atom, eqn.invars))), strict=True))
    return list(map(read_atom, jaxpr.outvars))


def wrap_captured_array(context: Context, value: Any) -> Array:
    """Return an array that the program captured: constants if it is small, and otherwise an input."""
    if is_tracer(value):
        raise UnsupportedError("a derivative rule that closes over a traced value")
    if has_kind(value) and not context.is_lazy(value.shape):
        array = context.wrap_constant(np.asarray(value), get_kind(value.dtype))
    else:
        array = wrap_data_array(CapturedArray(value), value)
    array.is_data, array.precomputation = True, lambda _: value
    return array


def wrap_data_array(key: Any, aval: Any) -> Array:
    """Return the data array `key`, which has the shape and dtype of `aval`.

    A dtype with no kind is an error only if a kernel must read it.
    """

    def load_element(index: Index) -> Node:
        return make_node("load", list(map(make_index_node, index)), get_kind(aval.dtype), (key,), DATA)

    return Array(aval.shape, get_kind(aval.dtype) if has_kind(aval) else FLOAT, load_element, is_data=True)


def _lower_equation(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> list[Array]:
    """Return the outputs of `eqn` for the inputs `arrays`."""
    name, is_data = get_primitive_name(eqn), all(array.is_data for array in arrays)
    if name in _INLINED_PRIMITIVES or (name in CUSTOM_CALL_PRIMITIVES and is_data):
        return lower_program(context, get_body(eqn), arrays)
    if name in _IDENTITY_PRIMITIVES:
        return list(map(context.store_matrix, arrays))
    precomputations = [array.precomputation for array in arrays if array.precomputation]
    can_precompute = (
        is_data and len(precomputations) == len(arrays) and context.row_lengths is not None and not eqn.effects
    )
    output_precomputations = [
        functools.partial(_precompute_output, eqn, precomputations, k) if can_precompute else None
        for k in range(len(eqn.outvars))
    ]
    if can_precompute and not _can_evaluate_in_numpy(context, eqn):
        outputs = list(map(wrap_data_array, output_precomputations, map(get_aval, eqn.outvars), strict=True))
    elif name in RULES:
        getters = RULES[name](context, eqn, arrays)
        outputs = _wrap_getters(eqn, getters if isinstance(getters, list) else [getters])
    elif name in _HIGHER_ORDER_RULES:
        outputs, is_data = _HIGHER_ORDER_RULES[name](context, eqn, arrays), False
    else:
        raise UnsupportedError(f"the primitive `{name}`")
    for output, precomputation in zip(outputs, output_precomputations, strict=True) if is_data else ():
        output.is_data, output.precomputation = True, precomputation
    return list(map(context.evaluate_small_array, outputs))


def _can_evaluate_in_numpy(context: Context, eqn: JaxprEqn) -> bool:
    """Return whether an equation on data alone is lowered to nodes. JAX computes the others before the kernel runs."""
    name, avals = eqn.primitive.name, [get_aval(var) for var in (*eqn.invars, *eqn.outvars)]
    is_small = name in RULES and name != "sort" and not any(context.is_lazy(aval.shape) for aval in avals)
    is_pairwise = name.startswith("reduce") and avals[0].size > MAX_REDUCED_SIZE and avals[0].ndim > 1
    return (name in DATA_RULES or is_small) and not is_pairwise and all(map(has_kind, avals))


def _precompute_output(eqn: JaxprEqn, precomputations: Sequence[Any], position: int, memo: dict[Any, Any]) -> Any:
    """Compute the output `position` of `eqn` with JAX. `memo` has the program's inputs, and receives the results."""
    key = id(eqn), id(precomputations)
    if key not in memo:
        memo[key] = evaluate_equation(eqn, *(precomputation(memo) for precomputation in precomputations))
    return memo[key][position]


def _wrap_getters(eqn: JaxprEqn, getters: Sequence[Callable[[Index], Node]]) -> list[Array]:
    avals = map(get_aval, eqn.outvars)
    return [Array(aval.shape, get_kind(aval.dtype), getter) for aval, getter in zip(avals, getters, strict=True)]


def _lower_cond(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> list[Array]:
    """Compute every branch and select among their outputs, unless the branch index is constant."""
    branch_index, branches = arrays[0].get_element(()), get_branches(eqn)
    if branch_index.op == "constant":
        return lower_program(context, branches[int(np.clip(branch_index.detail, 0, len(branches) - 1))], arrays[1:])
    results = [
        lower_program(context.restrict_lanes(branch_index.equals(k)), branch, arrays[1:])
        for k, branch in enumerate(branches)
    ]

    def compute_element(position: int, index: Index) -> Node:
        return select_entry(branch_index, [outputs[position].get_element(index) for outputs in results])

    return _wrap_getters(eqn, [functools.partial(compute_element, position) for position in range(len(eqn.outvars))])


def _lower_linear_solve(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> list[Array]:
    """Solve with iterative refinement, which restores the matrix's derivatives that JAX hides from the solver."""
    (matvec, matvec_inputs), (solve, solve_inputs), right_side_inputs = decode_linear_solve(eqn)
    matvec_args, solve_args, right_sides = arrays[matvec_inputs], arrays[solve_inputs], arrays[right_side_inputs]
    if len(eqn.outvars) != len(right_sides):
        raise UnsupportedError("`custom_linear_solve` with auxiliary outputs")

    def combine_arrays(op: str, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        def compute_element(position: int, index: Index) -> Node:
            return apply_op(op, left[position].get_element(index), right[position].get_element(index))

        return _wrap_getters(eqn, [functools.partial(compute_element, position) for position in range(len(left))])

    solution = lower_program(context, solve, [*solve_args, *right_sides])
    for _ in range(REFINEMENT_STEP_COUNT):
        residual = combine_arrays("sub", right_sides, lower_program(context, matvec, [*matvec_args, *solution]))
        solution = combine_arrays("add", solution, lower_program(context, solve, [*solve_args, *residual]))
    return solution


def _lower_objective_call(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> list[Array]:
    size = eqn.params["size"]
    buffer = make_node("call", (pack_elements(arrays[0].get_elements()),), POINTER, (size,), VARYING)
    return [wrap_buffer(buffer, 0, (size,), FLOAT)]


def _lower_custom_jvp(context: Context, eqn: JaxprEqn, arrays: list[Array]) -> list[Array]:
    """Return the function's values, with the partial derivatives that its JVP rule gives.

    The rule's tangent is linear in those of the inputs, so its derivatives in them are the partial derivatives.
    """
    jax_function_name = get_jax_function_name(eqn)
    if jax_function_name == "logaddexp" and get_aval(eqn.outvars[0]).dtype.kind == "f":
        return _wrap_getters(
            eqn, [lambda index: elementwise.compute_logaddexp(*(get_broadcast_element(x, index) for x in arrays))]
        )
    values = lower_program(context, get_body(eqn), arrays)
    if jax_function_name.strip("_").startswith(("logsumexp", "softmax")) and _has_looped_sum(context, get_body(eqn)):
        return values  # their bodies have the correct derivatives too
    positions = [k for k, array in enumerate(arrays) if array.kind == FLOAT and not array.is_data]
    primals: dict[Node, Node] = {}

    def make_tangent(array: Array, index: Index) -> Node:
        tangent = Node("read", (), FLOAT, origin=VARYING | TANGENT)
        primals[tangent] = array.get_element(index)
        return tangent

    @functools.cache
    def lower_rule() -> list[Array]:
        tangents = [Array(arrays[k].shape, FLOAT, functools.partial(make_tangent, arrays[k])) for k in positions]
        return lower_program(context, _trace_jvp(eqn, positions), [*arrays, *tangents])

    def get_partials(position: int, index: Index) -> list[tuple[Node, Node]]:
        output_tangent = lower_rule()[position].get_element(index)
        seeds = {tangent: {k: make_constant(1)} for k, tangent in enumerate(primals)}
        (partials,), inputs = compute_tangents([output_tangent], seeds, TANGENT), list(primals.values())
        if any(partial.origin & TANGENT for partial in partials.values()):
            raise UnsupportedError("a `custom_jvp` rule that is not linear in its tangents")
        return [(inputs[k], partial) for k, partial in partials.items()]

    def compute_element(position: int, index: Index) -> Node:
        if jax_function_name == "xlogy":
            x, y = (get_broadcast_element(array, index) for array in arrays)
            if y.op == "exp" and x.kind == FLOAT and not x.origin & VARYING:
                return elementwise.compute_xlog_exp(x, *y.args)
        value = values[position].get_element(index)
        rule = functools.cache(functools.partial(get_partials, position, index))
        if value.origin & TANGENT:
            # Expanding this call's rule would never end. The bodies of JAX's linear functions agree with their rules.
            if jax_function_name:
                return value
            raise UnsupportedError("a `custom_jvp` rule that passes a tangent to a `custom_jvp` function")
        return Node("custom", (value,), FLOAT, (rule,), origin=VARYING) if value.kind == FLOAT else value

    return _wrap_getters(eqn, [functools.partial(compute_element, position) for position in range(len(values))])


def _trace_jvp(eqn: JaxprEqn, positions: Sequence[int]) -> Program:
    """Return the program from the inputs of `eqn`, and the tangents of those at `positions`, to its tangents."""

    def compute_jvp(args: list[Any], tangents: list[Any]) -> Any:
        def call_function(*varying: Any) -> list[Any]:
            inputs = dict(enumerate(args)) | dict(zip(positions, varying, strict=True))
            return evaluate_equation(eqn, *inputs.values())

        outputs = jax.jvp(call_function, [args[k] for k in positions], tangents)[1]
        return [jnp.zeros(output.shape) if output.dtype == jax.dtypes.float0 else output for output in outputs]

    def reject_tangent_loop(inner: JaxprEqn, dependencies: list[Dependencies]) -> None:
        if any(dependencies) and inner.primitive.name in ("scan", "while", "cumsum"):
            raise UnsupportedError(f"a `custom_jvp` rule that passes a tangent to `{inner.primitive.name}`")

    specs = get_specs(eqn.invars)
    try:
        program = remove_dead_code(trace_program(compute_jvp, specs, [specs[k] for k in positions]))
    except MISSING_DERIVATIVE_ERRORS as error:
        raise UnsupportedError(f"a `custom_jvp` rule that cannot be traced ({error})") from error
    propagate_dependencies(
        program.jaxpr, [NO_DEPENDENCIES] * len(specs) + [frozenset({"tangent"})] * len(positions), reject_tangent_loop
    )
    return program


def _has_looped_sum(context: Context, program: Program) -> bool:
    sums = (eqn for eqn in iterate_equations(program.jaxpr) if eqn.primitive.name == "reduce_sum")
    return any(context.is_looped(get_aval(eqn.invars[0]).shape, axis) for eqn in sums for axis in eqn.params["axes"])


_HIGHER_ORDER_RULES: dict[str, Callable[[Context, JaxprEqn, list[Array]], list[Array]]] = {
    "scan": functools.partial(lower_scan, lower_program),
    "while": functools.partial(lower_while, lower_program),
    "cond": _lower_cond,
    "custom_linear_solve": _lower_linear_solve,
    "custom_jvp_call": _lower_custom_jvp,
    call_objective.name: _lower_objective_call,
}
