"""Decide from a jaxpr alone whether the data can mask its output, and recover the terms inside a scalar output.

Finding which terms are masked takes an evaluation, and so a compilation. This analysis spares that to a likelihood that
has no mask, including one such as `y * log(p) + (1 - y) * log(1 - p)` that multiplies by its data.
"""

from collections.abc import Hashable, Sequence
from itertools import product
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxmle.compiler.jax_compat import (
    CALL_PRIMITIVES,
    CUSTOM_CALL_PRIMITIVES,
    JaxprEqn,
    Literal,
    Program,
    decode_loop,
    get_aval,
    get_body,
    get_branches,
    get_jax_function_name,
    get_primitive_name,
    get_specs,
)
from jaxmle.compiler.tracing.index_rewrite import PARAMETER_DEPENDENCY, depends_only_on_data
from jaxmle.compiler.tracing.interpreter import Interpreter, get_arrays, get_dependencies
from jaxmle.compiler.tracing.jaxprs import (
    NO_DEPENDENCIES,
    Dependencies,
    TrackedArray,
    find_loop_dependencies,
    merge_dependencies,
    trace_program,
)

#: The primitives whose output has the entries of their first input.
_COPYING_PRIMITIVES = frozenset(
    "broadcast_in_dim convert_element_type copy dynamic_slice gather reshape rev slice squeeze transpose".split()  # noqa: SIM905
)
#: The primitives whose output is masked if their first input is. A masked probability is 1, and its logarithm 0.
_MASK_PRESERVING_PRIMITIVES = _COPYING_PRIMITIVES | {"abs", "div", "integer_pow", "log", "neg", "reduce_sum", "square"}
_PRODUCT_PRIMITIVES = frozenset({"mul", "dot_general", "Einsum"})


class _Factor(NamedTuple):
    """A function of the `columns` alone that multiplies a value. Equal expressions have equal `expression_key`.

    That key is None for a condition that selects a constant in place of the value.
    """

    columns: Dependencies
    expression_key: Hashable


class _AbstractValue(NamedTuple):
    """What is known of a value: `factors` can each make it zero, and `is_neutral` if it is the constant 0 or 1."""

    dependencies: Dependencies
    expression_key: Hashable
    factors: frozenset[_Factor] = frozenset()
    is_neutral: bool = False


def find_masking_columns(
    program: Program, input_dependencies: Sequence[Dependencies], nonzero_columns: Dependencies
) -> Dependencies:
    """Return the columns that can make an entry of the output of `program` zero for all parameters.

    The `nonzero_columns` are known to hold no zero.
    """
    inputs = [_AbstractValue(dependencies, dependencies) for dependencies in input_dependencies]
    (output,) = _MaskAnalysis(nonzero_columns).analyze_program(program, inputs)
    return merge_dependencies(factor.columns for factor in output.factors)


def _make_constant(value: Any) -> _AbstractValue:
    if not isinstance(value, np.ndarray | np.generic | int | float) and np.ndim(value):
        return _AbstractValue(NO_DEPENDENCIES, id(value))
    key = np.asarray(value).item() if np.size(value) == 1 else id(value)
    return _AbstractValue(NO_DEPENDENCIES, key, is_neutral=key in (0, 1))


def _intersect_factors(first: _AbstractValue, second: _AbstractValue) -> frozenset[_Factor]:
    """Return the factors of a sum. Different functions of one column, such as `y` and `1 - y`, are not zero at once."""
    if first.is_neutral or second.is_neutral:
        return first.factors | second.factors
    pairs = product(first.factors, second.factors)
    return frozenset().union(
        *(
            (a, b)
            for a, b in pairs
            if a.expression_key in (None, b.expression_key) or b.expression_key is None or not a.columns & b.columns
        )
    )


class _MaskAnalysis:
    def __init__(self, nonzero_columns: Dependencies) -> None:
        self.nonzero_keys = {frozenset({name}) for name in nonzero_columns}

    def analyze_program(self, program: Program, inputs: Sequence[_AbstractValue]) -> list[_AbstractValue]:
        jaxpr = program.jaxpr
        environment = dict(zip(jaxpr.invars, inputs, strict=True))

        def read_atom(atom: Any) -> _AbstractValue:
            if isinstance(atom, Literal):
                return _make_constant(atom.val)
            return environment.get(atom) or _AbstractValue(NO_DEPENDENCIES, id(atom))

        for eqn in jaxpr.eqns:
            outputs = self._analyze_equation(eqn, list(map(read_atom, eqn.invars)))
            environment.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read_atom, jaxpr.outvars))

    def _analyze_equation(self, eqn: JaxprEqn, inputs: list[_AbstractValue]) -> list[_AbstractValue]:
        name = get_primitive_name(eqn)
        if name in CALL_PRIMITIVES or (name in CUSTOM_CALL_PRIMITIVES and not get_jax_function_name(eqn)):
            return self.analyze_program(get_body(eqn), inputs)
        if name == "scan":
            loop = decode_loop(eqn)
            dependencies = find_loop_dependencies(loop, [value.dependencies for value in inputs])[loop.carry]
            # `expand_sum` resets an accumulator to zero in each iteration.
            is_reset = [isinstance(atom, Literal) and not np.any(atom.val) for atom in loop.body.jaxpr.outvars]
            inputs[loop.carry] = carry = [
                initial if initial.is_neutral and is_zero else _AbstractValue(each, object())
                for initial, each, is_zero in zip(inputs[loop.carry], dependencies, is_reset, strict=False)
            ]
            return carry + self.analyze_program(loop.body, inputs)[loop.carry_count :]
        if name == "cond":
            branch_outputs = [self.analyze_program(branch, inputs[1:]) for branch in get_branches(eqn)]
            return [
                self._combine_inputs("select_n", [inputs[0], *cases]) for cases in zip(*branch_outputs, strict=True)
            ]
        return [self._combine_inputs(name, inputs)] * len(eqn.outvars)

    def _combine_inputs(self, name: str, inputs: list[_AbstractValue]) -> _AbstractValue:
        """Return the output of the primitive `name`."""
        if name in _COPYING_PRIMITIVES and len(inputs) == 1:
            return inputs[0]
        factors: frozenset[_Factor] = frozenset()
        if name in _MASK_PRESERVING_PRIMITIVES:
            factors = inputs[0].factors
        elif name in ("add", "sub"):
            factors = _intersect_factors(*inputs)
        elif name in _PRODUCT_PRIMITIVES | {"select_n", "concatenate", "stack", "scatter"}:
            factors = factors.union(*(value.factors for value in inputs))
        if name in _PRODUCT_PRIMITIVES:
            factors |= {
                _Factor(value.dependencies, value.expression_key)
                for value in inputs
                if depends_only_on_data(value.dependencies) and value.expression_key not in self.nonzero_keys
            }
        elif name == "select_n" and depends_only_on_data(inputs[0].dependencies):
            factors |= {_Factor(inputs[0].dependencies, None) for value in inputs[1:] if value.is_neutral}
        dependencies = merge_dependencies(value.dependencies for value in inputs)
        return _AbstractValue(dependencies, hash((name, *(value.expression_key for value in inputs))), factors)


def extract_summands(program: Program, input_dependencies: Sequence[Dependencies], row_count: int) -> Program | None:
    """Return a program for the magnitude of what each row adds to the sums in `program`, or None if there is no sum.

    Only sums and inner products over all `row_count` rows that depend on a parameter count, and none inside a loop.
    """
    collector = _SummandCollector(row_count)

    def compute_magnitudes(*arrays: Any) -> list[Any]:
        collector.run_program(program, list(map(TrackedArray, arrays, input_dependencies, strict=True)))
        return [sum(jnp.abs(summand).reshape(row_count, -1).sum(1) for summand in collector.summands)]

    summand_program = trace_program(compute_magnitudes, *get_specs(program.jaxpr.invars))
    return summand_program if collector.summands else None


class _SummandCollector(Interpreter):
    def __init__(self, row_count: int) -> None:
        self.row_count = row_count
        self.summands: list[Any] = []

    def run_scan(self, eqn: JaxprEqn, inputs: list[TrackedArray]) -> list[TrackedArray]:
        return super().run_equation(eqn, inputs)

    def run_equation(self, eqn: JaxprEqn, inputs: list[TrackedArray]) -> list[TrackedArray]:
        name, arrays = get_primitive_name(eqn), get_arrays(inputs)
        if (
            (name == "reduce_sum" or (name in _PRODUCT_PRIMITIVES and len(set(map(jnp.shape, arrays))) == 1))
            and jnp.shape(arrays[0])[:1] == (self.row_count,)
            and not get_aval(eqn.outvars[0]).shape
            and merge_dependencies(get_dependencies(inputs)) & PARAMETER_DEPENDENCY
        ):
            self.summands.append(arrays[0] if len(arrays) == 1 else arrays[0] * arrays[1])
        return super().run_equation(eqn, inputs)
