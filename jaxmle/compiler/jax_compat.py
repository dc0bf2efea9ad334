"""The only module that imports JAX's internal and unstable interfaces.

It also knows how JAX nests one jaxpr in another: the names of the primitives that do so, and of their parameters. Where
those names differ between JAX versions, the structure is read from shapes.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental.buffer_callback import buffer_callback as buffer_callback
from jax.extend.core import JaxprEqn as JaxprEqn
from jax.extend.core import Literal as Literal
from jax.extend.core import Primitive as Primitive
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

#: The primitives that call one jaxpr, without and with a custom derivative rule.
CALL_PRIMITIVES = frozenset({"jit", "closed_call", "remat2"})
CUSTOM_CALL_PRIMITIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})

#: The primitive that wraps each of JAX's high-level primitives, such as `Einsum` and `SearchSorted`.
_HIGH_LEVEL_CALL = "call_hi_primitive"


class Program(NamedTuple):
    """An open jaxpr and the values of its constant variables."""

    jaxpr: Any
    consts: Sequence[Any]


class LoopStructure(NamedTuple):
    """The programs of a `scan` or `while` equation, and the role of each of its inputs.

    Attributes:
        body: The program of one iteration. Its first `carry_count` outputs are the next carry.
        condition: The program that tests whether a `while` loop continues. None for a `scan`.
        condition_constants: The inputs that `condition` takes before the carry.
        body_constants: The inputs that `body` takes before the carry.
        carry: The inputs that are the initial carry.
        scanned: The inputs of which each iteration of a `scan` takes one slice, after the carry.
    """

    body: Program
    condition: Program | None
    condition_constants: slice
    body_constants: slice
    carry: slice
    scanned: slice

    @property
    def carry_count(self) -> int:
        return self.carry.stop - self.carry.start


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def get_aval(atom: Any) -> Any:
    """Return the abstract value, with the shape and dtype, of a variable or a literal."""
    return atom.aval


def get_specs(atoms: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    """Return the shape and dtype of each of `atoms`, as arguments for tracing."""
    return [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in atoms]


def make_program(jaxpr: Any) -> Program:
    """Split `jaxpr`, which may be closed or open, into an open jaxpr and its constants."""
    return Program(getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ()))


def evaluate_jaxpr(jaxpr: Any, consts: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, consts, *args)


def evaluate_equation(eqn: JaxprEqn, *arrays: Any) -> list[Any]:
    """Return the outputs of `eqn` for the inputs `arrays`."""
    result = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def prune_program(
    original: Program, used_outputs: Sequence[bool] | None = None, required_inputs: Sequence[bool] | bool = False
) -> tuple[Program, list[bool]]:
    """Remove the equations and the inputs of `original` that no used output depends on (dead-code elimination).

    Args:
        original: The program to prune.
        used_outputs: For each output, whether to keep it. By default, all are kept.
        required_inputs: For each input, or for all of them, whether to keep it even if no used output depends on it.

    Returns:
        The pruned program, and for each input of `original`, whether the pruned program takes it.
    """
    used_outputs = [True] * len(original.jaxpr.outvars) if used_outputs is None else used_outputs
    jaxpr, used_inputs = dce_jaxpr(original.jaxpr, used_outputs, instantiate=required_inputs)
    return Program(jaxpr, original.consts), used_inputs


def iterate_nested_jaxprs(eqn: JaxprEqn) -> Iterator[Any]:
    """Yield the open jaxprs in the parameters of `eqn`."""
    return jaxprs_in_params(eqn.params)


def get_nested_constants(eqn: JaxprEqn) -> list[Any]:
    """Return the constants of the closed jaxprs that are parameters of `eqn`."""
    return [const for value in eqn.params.values() for const in getattr(value, "consts", ())]


def get_primitive_name(eqn: JaxprEqn) -> str:
    """Return the name of the primitive of `eqn`, which for a high-level primitive is the name of its class."""
    name = eqn.primitive.name
    return type(get_high_level_primitive(eqn)).__name__ if name == _HIGH_LEVEL_CALL else name


def get_high_level_primitive(eqn: JaxprEqn) -> Any:
    return eqn.params["_prim"]


def get_body(eqn: JaxprEqn) -> Program:
    """Return the program inside a call or a `scan`, or the one that a high-level primitive expands to."""
    if eqn.primitive.name == _HIGH_LEVEL_CALL:
        expand_primitive = functools.partial(eqn.primitive.to_lojax, **eqn.params)
        return make_program(jax.make_jaxpr(expand_primitive)(*get_specs(eqn.invars)))
    return make_program(eqn.params["call_jaxpr" if "call_jaxpr" in eqn.params else "jaxpr"])


def get_branches(eqn: JaxprEqn) -> list[Program]:
    """Return the branches of a `cond`. Its first input is the branch index, and each branch takes the others."""
    return list(map(make_program, eqn.params["branches"]))


def decode_loop(eqn: JaxprEqn) -> LoopStructure:
    """Return the structure of a `scan` or `while` equation."""
    if eqn.primitive.name == "while":
        body, condition = make_program(eqn.params["body_jaxpr"]), make_program(eqn.params["cond_jaxpr"])
        body_start = eqn.params["cond_nconsts"]
        carry = slice(body_start + eqn.params["body_nconsts"], len(eqn.invars))
    else:
        body, condition, body_start = get_body(eqn), None, 0
        carry_stop = _count_unsliced(eqn.invars, body.jaxpr.invars)
        carry = slice(carry_stop - _count_unsliced(eqn.outvars, body.jaxpr.outvars), carry_stop)
    return LoopStructure(
        body, condition, slice(0, body_start), slice(body_start, carry.start), carry, slice(carry.stop, None)
    )


def _count_unsliced(outer_atoms: Sequence[Any], body_atoms: Sequence[Any]) -> int:
    """Count the inputs or outputs of a `scan` that have the same rank inside its body."""
    return sum(outer.aval.ndim == inner.aval.ndim for outer, inner in zip(outer_atoms, body_atoms, strict=True))


def get_scan_options(eqn: JaxprEqn) -> dict[str, Any]:
    """Return the keyword arguments of `lax.scan` that a `scan` equation was traced with."""
    return {option: eqn.params[option] for option in ("length", "reverse", "unroll")}


def decode_linear_solve(eqn: JaxprEqn) -> tuple[tuple[Program, slice], tuple[Program, slice], slice]:
    """Return the structure of a `custom_linear_solve` equation.

    Returns:
        The matrix-vector product and the solver, each with the slice of the inputs that are its constants, and then
        the slice of the inputs that are the right-hand sides.
    """
    jaxprs, counts = eqn.params["jaxprs"], eqn.params["const_lengths"]
    solve_start = counts.matvec + counts.vecmat
    return (
        (make_program(jaxprs.matvec), slice(0, counts.matvec)),
        (make_program(jaxprs.solve), slice(solve_start, solve_start + counts.solve)),
        slice(sum(counts), None),
    )


def get_jax_function_name(eqn: JaxprEqn) -> str:
    """Return the name of the function that a `custom_jvp_call` wraps if that is one of JAX's own, and otherwise ""."""
    debug_info = get_body(eqn).jaxpr.debug_info
    return debug_info.func_name if (debug_info.func_filename or "").startswith(jax.__path__[0]) else ""


def get_callback_function(eqn: JaxprEqn) -> Any:
    """Return the Python function that a `pure_callback` equation calls."""
    return eqn.params["callback"].callback_func


def is_callback(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` calls Python, to print or to compute."""
    return "callback" in eqn.params or "debug" in eqn.primitive.name


def is_one_hot(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` is the call that `jax.nn.one_hot` is traced to."""
    return eqn.primitive.name == "jit" and eqn.params["name"] == "_one_hot"


def is_wrapped_function(value: Any) -> bool:
    """Return whether `value` is JAX's wrapper of a Python function, such as a derivative rule. It is not callable."""
    return hasattr(value, "call_wrapped")
