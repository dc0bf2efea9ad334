"""Split an objective function at its sums over the rows, so that blocks of rows can be summed independently.

One function computes the sums, and another computes the value and the derivatives from their totals. So a prior, or
anything else outside the loops, is computed once, and it may be any function of the sums.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

from jaxmle.compiler.codegen import Function
from jaxmle.compiler.functions import CompiledObjective
from jaxmle.compiler.graph import (
    DATA,
    FLOAT,
    INT,
    VARYING,
    Loop,
    Node,
    get_argument,
    make_constant,
    make_node,
    open_graph,
    read_buffer,
    sort_nodes,
)
from jaxmle.compiler.tables import is_tabulated

#: The operations whose `detail` starts with their loop.
LOOP_OPS = frozenset({"carry", "final", "reduce"})


class RowSums(NamedTuple):
    """An objective function in two parts, which take the same point and inputs, and have separate data tables.

    Attributes:
        sum_function: Its outputs are the sums over the rows that its table holds.
        output_function: It has the outputs of the objective function, and reads the sums from its last parameter.
        loops: The loops over the rows in `sum_function`. There are several if the sums differ in length.
        returns_hessian_row: As in `CompiledObjective`.
    """

    sum_function: Function
    output_function: Function
    loops: tuple[Loop, ...]
    returns_hessian_row: bool


def split_row_sums(compiled: CompiledObjective, row_lengths: Container[int]) -> RowSums | None:
    """Return the parts of `compiled`, or None unless all its outermost loops of `row_lengths` are independent sums.

    They are not if a loop has state, as a scan does, if it has another reduction, or if a term depends on a sum.
    """
    function = compiled.function

    def find_row_loops(nodes: Sequence[Node]) -> tuple[Loop, ...]:
        loops = dict.fromkeys(node.detail[0] for node in nodes if node.op in LOOP_OPS and not is_tabulated(node))
        return tuple(loop for loop in loops if loop.depth == 1 and loop.length in row_lengths)

    all_nodes = sort_nodes(function.outputs, _get_computed_operands)
    loops = find_row_loops(all_nodes)
    terms = {node: node.args[0] for node in all_nodes if _is_computed_sum(node) and node.detail[0] in loops}
    for loop in loops:
        terms |= loop.log_products
    outer_nodes = sort_nodes(function.outputs, lambda node: () if node in terms else _get_computed_operands(node))
    sums = [node for node in outer_nodes if node in terms]
    term_nodes = sort_nodes([terms[node] for node in sums], _get_computed_operands)
    if not sums or find_row_loops([*term_nodes, *(node for node in outer_nodes if node not in terms)]):
        return None
    indices = {loop.index for loop in loops}
    index_users = [node for node in term_nodes if not indices.isdisjoint(_get_computed_operands(node))]
    if any(node.op in LOOP_OPS for node in index_users):
        return None
    with open_graph():
        totals = {node: read_buffer(get_argument("objective"), k, FLOAT) for k, node in enumerate(sums)}
        replacements = {node: _tabulate_indices(node, indices) for node in index_users}
        return RowSums(
            Function(sums, reads_data=True, trimmed_loop=function.trimmed_loop, replacements=replacements),
            Function(function.outputs, reads_data=True, replacements=totals),
            loops,
            compiled.returns_hessian_row,
        )


def _is_computed_sum(node: Node) -> bool:
    return node.op == "reduce" and node.detail[1] == "add" and node.kind == FLOAT and not is_tabulated(node)


def _get_computed_operands(node: Node) -> Sequence[Node]:
    """Return the operands that a kernel computes for `node`, which are none if it is in the data table."""
    if is_tabulated(node):
        return ()
    return (*node.args, node.detail[0].condition) if node.op == "carry" and node.detail[0].condition else node.args


def _tabulate_indices(node: Node, indices: Container[Node]) -> Node:
    """Return `node` with `indices` read from the data table, since a loop's own index restarts in each block."""
    zero = make_constant(0, INT)
    args = [make_node("add", (arg, zero), INT, origin=DATA) if arg in indices else arg for arg in node.args]
    return Node(node.op, args, node.kind, node.detail, origin=VARYING)
