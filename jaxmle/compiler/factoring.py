"""Collect the loop-invariant factors and divisors of a product, so that they are combined once, outside the loop.

This reassociates products, which changes their rounding but not their accuracy. It is applied only to the terms of sums
and to the arguments of `exp`. A quotient that is compared, rounded or passed to `log` stays correctly rounded.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxmle.compiler.graph import (
    DATA,
    FLOAT,
    VARYING,
    Loop,
    Node,
    apply_op,
    close_loop,
    intern_value,
    make_constant,
    select_value,
    sort_nodes,
)

#: About how many multiplications take the time of one division.
DIVISION_COST = 8


class Product(NamedTuple):
    """The value `sign * invariant * varying`. A factor that is absent is the constant 1."""

    sign: int
    invariant: Node
    varying: Node

    def multiply_factors(self) -> Node:
        if self.invariant.is_constant(1):
            return self.varying * self.sign
        return self.varying * (self.invariant * self.sign)


def factor_sums(outputs: Sequence[Node]) -> dict[Node, Node]:
    """Return replacements for the sums in `outputs`, in each loop where moving their factors out saves operations.

    It may not, if the unfactored products are needed anyway. A loop with state is left as it is for that reason.
    """
    nodes, sums = sort_nodes(outputs, _get_computed_operands), defaultdict(list)
    for node in nodes:
        if node.op == "reduce" and node.detail[1] == "add" and node.kind == FLOAT and node.origin & VARYING:
            sums[node.detail[0]].append(node)
    replacements: dict[Node, Node] = {}
    for loop, totals in sums.items():
        terms = [total.args[0] for total in totals]
        body = _list_body(loop, terms)
        if any(node.op == "carry" and node.detail[0] is loop for node in body):
            continue
        products = [_split_product(term, loop.bit) for term in terms]
        # A sum of the data alone would be tabulated, but a kernel may be given only some of the rows.
        products = [
            product
            if product.varying.origin & VARYING and product.varying.scope & loop.bit
            else Product(1, make_constant(1), term)
            for product, term in zip(products, terms, strict=True)
        ]
        if _count_operations(_list_body(loop, [product.varying for product in products])) < _count_operations(body):
            replacements |= {
                total: _sum_product(loop, product)
                for total, product in zip(totals, products, strict=True)
                if product.varying is not total.args[0]
            }
    return replacements


def _sum_product(loop: Loop, product: Product) -> Node:
    """Return the sum of `product` over `loop`. If every term is masked, it is 0 even for a factor that is NaN."""
    total = close_loop("reduce", loop, (product.varying,), FLOAT, "add")
    scaled = product._replace(varying=total).multiply_factors()
    return scaled if product.invariant.op == "constant" else select_value(total.equals(0), 0, scaled)


def _get_computed_operands(node: Node) -> Sequence[Node]:
    return () if node.origin == DATA else node.args[:1] if node.op == "custom" else node.args


def _list_body(loop: Loop, terms: Sequence[Node]) -> list[Node]:
    nodes = sort_nodes(terms, lambda node: _get_computed_operands(node) if node.scope & loop.bit else ())
    return [node for node in nodes if node.scope & loop.bit]


def _count_operations(nodes: Iterable[Node]) -> int:
    return sum(DIVISION_COST if node.op == "div" else node.op != "custom" for node in nodes)


def hoist_factors(node: Node) -> Node:
    """Return the float `node` with fewer operations in its innermost loop."""
    return _split_product(node, 1 << node.scope.bit_length() >> 1).multiply_factors()


def _split_product(node: Node, loop_bit: int) -> Product:
    """Return the float `node` as a product, of which one factor does not depend on the loop of `loop_bit`."""
    return intern_value((_split_product, node, loop_bit), lambda: _compute_split(node, loop_bit))


def _compute_split(node: Node, loop_bit: int) -> Product:
    one, op, args = make_constant(1), node.op, node.args
    if op == "neg":
        sign, invariant, varying = _split_product(args[0], loop_bit)
        return Product(-sign, invariant, varying)
    if not node.scope & loop_bit:
        return Product(-1, -node, one) if op == "constant" and node.detail < 0 else Product(1, node, one)
    if node.origin == DATA:
        return Product(1, one, node)
    if op == "custom":
        return _split_product(args[0], loop_bit)
    if op == "div" and not args[1].scope & loop_bit:
        sign, invariant, varying = _split_product(args[0], loop_bit)
        return Product(sign, invariant / args[1], varying)
    if op == "select" and any(branch.is_constant(0) for branch in args[1:]):
        sign, invariant, varying = _split_product(args[1 + args[1].is_constant(0)], loop_bit)
        if not varying.is_constant(1):
            return Product(
                sign, invariant, select_value(args[0], *(x if x.is_constant(0) else varying for x in args[1:]))
            )
    if op not in ("mul", "add", "sub"):
        return Product(1, one, node)
    left, right = (_split_product(arg, loop_bit) for arg in args)
    if op == "mul":
        return Product(left.sign * right.sign, left.invariant * right.invariant, left.varying * right.varying)
    right = right._replace(sign=right.sign * (1 if op == "add" else -1))
    if left.varying is right.varying:
        return Product(1, left.invariant * left.sign + right.invariant * right.sign, left.varying)
    if left.invariant is right.invariant:
        op = "add" if left.sign == right.sign else "sub"
        return Product(left.sign, left.invariant, apply_op(op, left.varying, right.varying))
    return Product(1, one, left.multiply_factors() + right.multiply_factors())
