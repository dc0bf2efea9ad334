"""Sparse forward-mode differentiation of the scalar IR, with local preaccumulation.

Most states of a learning model depend on few of its parameters, so a tangent that is known to be zero is left out. A
node that only one other node depends on gets no tangents at all: its derivatives are accumulated in reverse, into
coefficients of that node (Griewank and Walther, Evaluating Derivatives, 2008, chapter 10).
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from jaxmle.compiler.expansion import expand_reduction
from jaxmle.compiler.graph import (
    FLOAT,
    VARYING,
    ZERO,
    Node,
    Operand,
    UnsupportedError,
    apply_op,
    close_loop,
    make_carry,
    make_constant,
    make_final,
    select_value,
    sort_nodes,
)

#: The tangent of one of these is the same operation on the tangents of its sources. `select` is one so that a NaN in
#: the branch that is not taken stays out of the result.
STRUCTURAL_OPS = frozenset({"select", "carry", "final", "reduce"})
PIECEWISE_CONSTANT_OPS = frozenset({"stop_gradient", "floor", "ceil", "trunc", "rint", "convert", "bitcast", "read"})


def _compute_extremum_partial(result: Node, operand: Node, other: Node) -> Node:
    """Return the derivative of the maximum or minimum `result` in `operand`. As in JAX, it is 1/2 at a tie."""
    return select_value(operand.equals(result), select_value(other.equals(result), 0.5, 1), 0)


#: For each operation, its partial derivatives as a function of its result, its arguments and its `detail`.
PARTIALS: dict[str, Callable[..., Sequence[Operand]]] = {
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1 / b, -y),  # the tangent of `b` is divided by `b` first
    "neg": lambda y, x: (-1,),
    "abs": lambda y, x: (select_value(x >= 0, 1, -1),),
    "narrow": lambda y, x, dtype: (1,),
    "max": lambda y, a, b: (_compute_extremum_partial(y, a, b), _compute_extremum_partial(y, b, a)),
    "min": lambda y, a, b: (_compute_extremum_partial(y, a, b), _compute_extremum_partial(y, b, a)),
    "rem": lambda y, a, b: (1, -apply_op("trunc", a / b)),
    "sqrt": lambda y, x: (0.5 / y,),
    "cbrt": lambda y, x: (1 / (3 * y * y),),
    "exp": lambda y, x: (y,),
    "expm1": lambda y, x: (y + 1,),
    "log": lambda y, x: (1 / x,),
    "log1p": lambda y, x: (1 / (x + 1),),
    "sin": lambda y, x: (apply_op("cos", x),),
    "cos": lambda y, x: (-apply_op("sin", x),),
    "atan2": lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    "sinh": lambda y, x: (apply_op("cosh", x),),
    "cosh": lambda y, x: (apply_op("sinh", x),),
    "tanh": lambda y, x: ((1 + y) * (1 - y),),
    "asinh": lambda y, x: (1 / apply_op("sqrt", x * x + 1),),
    "acosh": lambda y, x: (1 / apply_op("sqrt", (x - 1) * (x + 1)),),
    "atanh": lambda y, x: (1 / ((1 + x) * (1 - x)),),
    "erf": lambda y, x: (2 / math.sqrt(math.pi) * apply_op("exp", -abs(x * x)),),
    "erfc": lambda y, x: (-2 / math.sqrt(math.pi) * apply_op("exp", -abs(x * x)),),
    "lgamma": lambda y, x: (apply_op("polygamma", x, detail=(0,)),),
    "polygamma": lambda y, x, order: (apply_op("polygamma", x, detail=(order + 1,)),),
    "i0e": lambda y, x: (apply_op("i1e", x) - select_value(x < 0, -y, y),),
    "i1e": lambda y, x: (
        select_value(x.equals(0), 0.5, apply_op("i0e", x) - y * (select_value(x < 0, -1, 1) + 1 / x)),
    ),
}


def compute_tangents(
    outputs: Sequence[Node], seeds: Mapping[Node, Mapping[int, Node]], origin: int = VARYING
) -> list[dict[int, Node]]:
    """Return the tangents of each of `outputs` by direction index. A direction that is absent is zero.

    Args:
        outputs: Float nodes.
        seeds: For each input node, its tangents by direction index.
        origin: A bit of `Node.origin` that every node which depends on the inputs has.
    """
    get_sources = functools.cache(lambda node: () if node in seeds or not node.origin & origin else _get_sources(node))
    order = sort_nodes(outputs, get_sources)
    directions: dict[Node, frozenset[int]] = defaultdict(frozenset, {x: frozenset(seeds[x]) for x in seeds})
    has_changed = True
    while has_changed:  # a fixed point, because of carries
        has_changed = False
        for node in order:
            reached = directions[node].union(*(directions[source] for source in get_sources(node)))
            has_changed |= reached != directions[node]
            directions[node] = reached
    order = [node for node in order if directions[node] and node not in seeds]
    coefficients = _preaccumulate_coefficients(order, outputs, get_sources, directions)

    tangents: dict[Node, dict[int, Node]] = defaultdict(dict, {x: dict(seeds[x]) for x in seeds})
    for node in filter(coefficients.__contains__, order):
        for direction in sorted(directions[node]):
            if node.op in STRUCTURAL_OPS:
                tangent = _make_structural_tangent(node, [tangents[x].get(direction, ZERO) for x in get_sources(node)])
            else:
                tangent = ZERO
                for (source, is_relative), coefficient in coefficients[node].items():
                    change = tangents[source].get(direction, ZERO)
                    tangent += (change * (1 / source) if is_relative else change) * coefficient
            tangents[node][direction] = tangent
    for node in order:
        for direction, tangent in tangents[node].items() if node.op == "carry" else ():
            tangent.args = [*tangent.args, tangents[node.args[1]].get(direction, ZERO)]
    return [tangents[output] for output in outputs]


def _preaccumulate_coefficients(
    order: list[Node],
    outputs: Sequence[Node],
    get_sources: Callable[[Node], Sequence[Node]],
    directions: Mapping[Node, frozenset[int]],
) -> dict[Node, dict[tuple[Node, bool], Node]]:
    """For each node that needs tangents, return its derivative in each such node that it directly depends on.

    A key with True is a denominator, and its coefficient is for the relative change. The absolute one, `-a / b**2`,
    would underflow for `b` above 1e154.
    """
    retained = {*outputs, *(x for node in order if node.op in STRUCTURAL_OPS for x in (node, *get_sources(node)))}
    owners: dict[Node, Node] = {}
    coefficients: dict[Node, dict[tuple[Node, bool], Node]] = {}
    for node in reversed(order):
        if node in retained:
            owner, adjoint, coefficients[node] = node, make_constant(1), {}
        else:
            owner = owners[node]
            adjoint = coefficients[owner].pop((node, False))
        if node.op in STRUCTURAL_OPS:
            continue
        for position, (source, partial) in enumerate(zip(get_sources(node), _get_partials(node), strict=True)):
            if directions[source]:
                key = source, node.op == "div" and position == 1
                coefficients[owner][key] = coefficients[owner].get(key, ZERO) + adjoint * partial
                if key[1] or source.scope != node.scope or owners.setdefault(source, owner) is not owner:
                    retained.add(source)
    return coefficients


def _get_sources(node: Node) -> Sequence[Node]:
    """Return the nodes that the derivative of `node` goes through."""
    if node.kind != FLOAT or node.op in PIECEWISE_CONSTANT_OPS:
        return ()
    if node.op == "custom":
        return [source for source, _ in node.detail[0]()]
    if node.op == "reduce" and node.detail[1] != "add":
        return [expand_reduction(node)]
    return node.args[1:] if node.op == "select" else node.args


def _get_partials(node: Node) -> Sequence[Operand]:
    if node.op == "custom":
        return [partial for _, partial in node.detail[0]()]
    if node.op not in PARTIALS:
        raise UnsupportedError(f"the derivative of `{node.op}`")
    return PARTIALS[node.op](node, *node.args, *node.detail)


def _make_structural_tangent(node: Node, tangents: list[Node]) -> Node:
    """Return the tangent of a node in `STRUCTURAL_OPS`, given the `tangents` of its sources."""
    match node.op:
        case "select":
            return select_value(node.args[0], *tangents)
        case "carry":
            return make_carry(node.detail[0], tangents[0], node.scope)
        case "final":
            return make_final(tangents[0])
        case _:
            is_sum = node.detail[1] == "add" and tangents[0] is not ZERO
            return close_loop("reduce", node.detail[0], tangents, FLOAT, "add") if is_sum else tangents[0]
