"""Rewrite the operations that have no machine instruction in terms of those that have one."""

import math

from jaxmle.compiler import elementary, special
from jaxmle.compiler.factoring import hoist_factors
from jaxmle.compiler.graph import (
    BOOL,
    FLOAT,
    Node,
    apply_op,
    get_float_format,
    intern_value,
    make_carry,
    make_constant,
    make_final,
    select_value,
)

EXPANSIONS = elementary.EXPANSIONS | special.EXPANSIONS


def get_reduction_identity(op: str, kind: str) -> Node:
    """Return the result of a reduction by `op` over no elements."""
    maximum = math.inf if kind == FLOAT else get_float_format().max_integer
    identities = {"add": 0, "or": 0, "mul": 1, "and": 1 if kind == BOOL else -1, "min": maximum, "max": -maximum}
    return make_constant(identities[op], kind)


def expand_reduction(node: Node) -> Node:
    """Return a "reduce" node as the final value of a carry."""

    def build_loop() -> Node:
        loop, op = node.detail
        carry = make_carry(loop, get_reduction_identity(op, node.kind), node.scope)
        carry.args = [*carry.args, apply_op(op, carry, node.args[0])]
        return make_final(carry)

    return intern_value((expand_reduction, node), build_loop)


def expand_node(node: Node) -> Node | None:
    """Return a node with the same value in simpler operations, or None if `node` is an instruction."""
    if node.op in ("custom", "stop_gradient"):
        return node.args[0]
    if node.op == "reduce":
        return expand_reduction(node)
    if node.op == "exp":
        return elementary.exp(hoist_factors(node.args[0]))
    if node.op in ("max", "min"):
        first, second = node.args
        result = select_value(
            first < second if node.op == "max" else first > second, second, first
        )  # NaN if `first` is
        is_number = node.kind != FLOAT or (second.op == "constant" and not math.isnan(second.detail))
        return result if is_number else select_value(second.equals(second), result, second)
    if node.op == "abs" and node.kind != FLOAT:
        return select_value(node.args[0] < 0, -node.args[0], node.args[0])
    return EXPANSIONS[node.op](*node.args, *node.detail) if node.op in EXPANSIONS else None
