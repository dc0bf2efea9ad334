"""Prove from its jaxpr that an objective is concave, by composition rules.

The rules are those of disciplined convex programming (Grant, Boyd and Ye, 2006), with those for log-concave and
log-convex functions (Boyd and Vandenberghe, 2004, section 3.5). They are sufficient and not necessary. The signs that
they need come from interval arithmetic on the ranges of the data.
"""

from collections.abc import Sequence
from enum import Flag, auto
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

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
    get_jax_function_name,
    get_primitive_name,
)
from jaxmle.problem import Problem


class _Property(Flag):
    """What is known of every element `f` of an array, as a function of the parameters."""

    NONE = 0
    CONSTANT = auto()
    CONVEX = auto()
    CONCAVE = auto()
    LOG_CONVEX = auto()
    LOG_CONCAVE = auto()
    PROBABILITY = auto()  # both `f` and `1 - f` are log-concave
    NEGATED_PROBABILITY = auto()  # `-f` is a `PROBABILITY`
    INVERSE_PROBABILITY = auto()  # `1 / f` is one
    AFFINE = CONVEX | CONCAVE
    LOG_AFFINE = LOG_CONVEX | LOG_CONCAVE


P = _Property

#: The primitives that only copy elements, with the slice of their inputs that they copy from. The rest are indices.
COPIED_INPUTS = {
    **dict.fromkeys(["broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "copy"], slice(1)),
    **dict.fromkeys(["slice", "dynamic_slice", "gather", "split", "unstack", "tile"], slice(1)),
    **dict.fromkeys(["concatenate", "stack", "pad"], slice(None)),
    "select_n": slice(1, None),
}
#: For a function of one argument, each property of the argument with the property of the result that it implies.
COMPOSITION_RULES = {
    "neg": {P.CONVEX: P.CONCAVE, P.CONCAVE: P.CONVEX, P.PROBABILITY: P.NEGATED_PROBABILITY},
    "exp": {P.CONVEX: P.LOG_CONVEX, P.CONCAVE: P.LOG_CONCAVE},
    "log": {P.CONCAVE: P.CONCAVE, P.LOG_CONCAVE: P.CONCAVE, P.LOG_CONVEX: P.CONVEX},
    "sqrt": {P.CONCAVE: P.CONCAVE},
    "reciprocal": {P.LOG_CONVEX: P.LOG_CONCAVE, P.LOG_CONCAVE: P.LOG_CONVEX, P.INVERSE_PROBABILITY: P.PROBABILITY},
    **{name: {P.AFFINE: P.CONVEX} for name in ("square", "abs")},
    **{name: {P.AFFINE: P.PROBABILITY} for name in ("logistic", "ndtr")},
    "log_ndtr": {P.CONCAVE: P.CONCAVE},
    "log_softmax": {P.AFFINE: P.CONCAVE},
    "logsumexp_impl": {P.CONVEX: P.CONVEX},
    **{
        name: {P.CONVEX: P.CONVEX, P.CONCAVE: P.CONCAVE, P.LOG_CONVEX: P.LOG_CONVEX}
        for name in ("reduce_sum", "cumsum")
    },
}
#: JAX's functions that have a rule, although they are calls and not primitives. Any other call's body is analyzed.
RULE_CALLS = frozenset({"ndtr", "log_ndtr", "log_softmax", "logsumexp_impl", "logaddexp", "xlogy", "xlog1py"})
#: The functions of `COMPOSITION_RULES` whose result is never negative, and those that keep their argument's sign.
NONNEGATIVE_FUNCTIONS = frozenset({"exp", "sqrt", "square", "abs", "logistic", "ndtr"})
SIGN_PRESERVING_FUNCTIONS = frozenset({"reciprocal", "reduce_sum", "cumsum"})
#: For a function of two arguments, the properties that the result has if both arguments do.
PRESERVED_PROPERTIES = {"max": P.CONVEX, "min": P.CONCAVE, "logaddexp": P.CONVEX}


class _Value(NamedTuple):
    """An array in the abstract interpretation: its properties, and the range of its elements."""

    properties: _Property
    low: float = -np.inf
    high: float = np.inf
    data: np.ndarray | None = None  # for a column or a sum of columns, since ranges lose the sign of `trials - count`

    def has(self, properties: _Property) -> bool:
        return properties in self.properties

    def equals(self, number: float) -> bool:
        return self.has(P.CONSTANT) and self.low == self.high == number


def prove_concavity(problem: Problem) -> bool:
    """Return whether the rules show that every group's log-likelihood, and any log prior, is concave."""
    layout = problem.layout
    params = {
        name: _make_constant(layout.fixed_values[name])
        if name in layout.fixed_values
        else _make_value(P.AFFINE, spec.limits[0].min(), spec.limits[1].max())
        for name, spec in layout.params.items()
    }
    if prior := problem.prior:
        flags = [_make_value(P.CONSTANT, 0, 1)] * (len(prior.individual_names) + 1)
        args = [*flags, *(params[name] for name in prior.param_names)]
        if not _Analysis().run_program(prior.program, args)[0].has(P.CONCAVE):
            return False
    for block in problem.blocks:
        likelihood = block.likelihood
        args = [*(params[name] for name in likelihood.param_names), *map(_make_constant, block.data)]
        terms = _Analysis().run_program(likelihood.program, args)[0]
        if not _multiply(_make_constant(likelihood.factor), terms).has(P.CONCAVE):
            return False
    return True


class _Analysis:
    """An abstract interpreter of one program."""

    def __init__(self) -> None:
        self.is_analytic = True  # whether no function of the parameters so far is defined piecewise

    def run_program(self, program: Program, args: Sequence[_Value]) -> list[_Value]:
        jaxpr = program.jaxpr
        environment = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*map(_make_captured, program.consts), *args], strict=True)
        )

        def read_atom(atom: Any) -> _Value:
            return _make_captured(atom.val) if isinstance(atom, Literal) else environment[atom]

        for eqn in jaxpr.eqns:
            environment.update(zip(eqn.outvars, self._run_equation(eqn, list(map(read_atom, eqn.invars))), strict=True))
        return list(map(read_atom, jaxpr.outvars))

    def _run_equation(self, eqn: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
        primitive = get_primitive_name(eqn)
        is_call = primitive in CALL_PRIMITIVES | CUSTOM_CALL_PRIMITIVES or primitive != eqn.primitive.name
        name = get_jax_function_name(eqn).lstrip("_") if is_call else primitive
        if (not is_call or name in RULE_CALLS) and (result := self._apply_rule(name, eqn, inputs)) is not None:
            return [result] * len(eqn.outvars)
        if is_call:
            return self.run_program(get_body(eqn), inputs)
        if name == "scan" and _are_constant(inputs[(loop := decode_loop(eqn)).carry]):
            carry = [_make_value(P.CONSTANT)] * loop.carry_count
            slices = [value._replace(data=None) for value in inputs[loop.scanned]]
            outputs = self.run_program(loop.body, [*inputs[loop.body_constants], *carry, *slices])
            if _are_constant(outputs[: loop.carry_count]):
                return [*carry, *(output._replace(data=None) for output in outputs[loop.carry_count :])]
        properties = P.CONSTANT if _are_constant(inputs) else P.NONE
        return [
            _make_value(properties, 0, 1) if get_aval(var).dtype == bool else _make_value(properties)
            for var in eqn.outvars
        ]

    def _apply_rule(self, name: str, eqn: JaxprEqn, inputs: list[_Value]) -> _Value | None:
        """Return the result of the function `name`, or None if no rule applies to it."""
        if name in ("abs", "max", "min") and not _are_constant(inputs):
            self.is_analytic = False
        match name, inputs:
            case _ if name in COPIED_INPUTS:
                sources = inputs[COPIED_INPUTS[name]]
                indices = inputs[:1] if name == "select_n" else inputs[len(sources) :]
                return _join(sources) if _are_constant(indices) else None
            case "convert_element_type", [x]:
                return x if np.can_cast(get_aval(eqn.invars[0]).dtype, eqn.params["new_dtype"]) else None
            case "log1p", [x]:
                return _compose("log", _add(_make_constant(1), x))
            case "xlogy" | "xlog1py", [x, y]:
                return _multiply(x, _compose("log", y if name == "xlogy" else _add(_make_constant(1), y)))
            case "integer_pow" | "pow", [x, *exponent]:
                is_square = exponent[0].equals(2) if exponent else eqn.params["y"] == 2
                return _compose("square", x) if is_square else None
            case _, [x] if name in COMPOSITION_RULES:
                return _compose(name, x)
            case _, [x, y] if name in PRESERVED_PROPERTIES:
                return _make_value(x.properties & y.properties & (PRESERVED_PROPERTIES[name] | P.CONSTANT))
            case "add" | "add_any", [x, y]:
                return _add(x, y)
            case "sub", [x, y]:
                return _add(x, _compose("neg", y))
            case "mul", [x, y]:
                return _compose("square", x) if eqn.invars[0] is eqn.invars[1] else _multiply(x, y)
            case "div", [x, y]:
                is_exact = np.issubdtype(get_aval(eqn.outvars[0]).dtype, np.floating)  # integers are truncated
                return _multiply(x, _compose("reciprocal", y)) if is_exact else None
            case "dot_general", [x, y]:
                return _compose("reduce_sum", _multiply(x, y))
            case "eq" | "ne", [x, y] if self.is_analytic and x.properties and y.properties and x is not y:
                # Two analytic functions are equal everywhere or almost nowhere. Densities guard special cases this way.
                # A comparison of a value with itself is a test for NaN, which can hold in a whole region.
                return _make_value(P.CONSTANT, 0, 1)
        return None


def _make_value(properties: _Property, low: float = -np.inf, high: float = np.inf) -> _Value:
    """Return a value with `properties` and those that they imply. A limit of NaN is unknown."""
    low, high = float(np.fmax(low, -np.inf)), float(np.fmin(high, np.inf))
    if P.CONSTANT in properties:
        properties |= P.AFFINE | (P.LOG_AFFINE if low >= 0 else P.NONE)
    if P.PROBABILITY in properties or (P.CONCAVE in properties and low >= 0):
        properties |= P.LOG_CONCAVE
    if P.LOG_CONVEX in properties:
        properties |= P.CONVEX
    return _Value(properties, max(low, 0) if properties & P.LOG_AFFINE else low, high)


def _make_constant(array: Any) -> _Value:
    """Return the value of `array`, whose NaNs are ignored."""
    array = np.asarray(array, float)
    low, high = np.fmin.reduce(array, None, initial=np.inf), np.fmax.reduce(array, None, initial=-np.inf)
    return _make_value(P.CONSTANT, low, high)._replace(data=array)


def _make_captured(array: Any) -> _Value:
    """Return the value of a program's constant. Unlike a column it has no axis of groups, so only a scalar is kept."""
    if not (np.isscalar(array) or getattr(getattr(array, "dtype", None), "kind", "O") in "biuf"):
        return _make_value(P.CONSTANT)
    value = _make_constant(array)
    return value._replace(data=None) if np.ndim(array) else value


def _are_constant(values: Sequence[_Value]) -> bool:
    return all(value.has(P.CONSTANT) for value in values)


def _join(values: Sequence[_Value]) -> _Value:
    """Return what is known of an array whose elements are copies of those of `values`."""
    properties = reduce(and_, (value.properties for value in values))
    return _make_value(properties, min(value.low for value in values), max(value.high for value in values))


def _compose(name: str, x: _Value) -> _Value:
    """Return the result of the function `name` of `COMPOSITION_RULES`."""
    properties = x.properties & P.CONSTANT
    for condition, conclusion in COMPOSITION_RULES[name].items():
        properties |= conclusion if x.has(condition) else P.NONE
    if name == "neg":
        return _make_value(properties, -x.high, -x.low)._replace(data=None if x.data is None else -x.data)
    keeps_sign = name in SIGN_PRESERVING_FUNCTIONS
    low = 0 if name in NONNEGATIVE_FUNCTIONS or (keeps_sign and x.low >= 0) else -np.inf
    return _make_value(properties, low, 0 if keeps_sign and x.high <= 0 and low else np.inf)


def _add(x: _Value, y: _Value) -> _Value:
    if x.data is not None and y.data is not None and len({x.data.shape, y.data.shape} - {()}) <= 1:
        with np.errstate(all="ignore"):
            return _make_constant(x.data + y.data)
    properties = x.properties & y.properties & (P.CONSTANT | P.AFFINE | P.LOG_CONVEX)
    for constant, other in ((x, y), (y, x)):
        if constant.equals(0):
            return other._replace(data=None)
        if constant.equals(1):
            properties |= P.PROBABILITY if other.has(P.NEGATED_PROBABILITY) else P.NONE
            properties |= P.INVERSE_PROBABILITY if other.has(P.LOG_AFFINE) else P.NONE
    return _make_value(properties, x.low + y.low, x.high + y.high)


def _multiply(x: _Value, y: _Value) -> _Value:
    properties = x.properties & y.properties & (P.CONSTANT | P.LOG_AFFINE)
    for constant, other in ((x, y), (y, x)):
        if constant.equals(1):
            return other._replace(data=None)
        if constant.has(P.CONSTANT) and (constant.low >= 0 or other.has(P.AFFINE)):
            properties |= other.properties & P.AFFINE
        elif constant.has(P.CONSTANT) and constant.high <= 0:
            properties |= _compose("neg", other._replace(data=None)).properties & P.AFFINE
    products = [a * b if a and b else 0 for a in (x.low, x.high) for b in (y.low, y.high)]
    return _make_value(properties, min(products), max(products))
