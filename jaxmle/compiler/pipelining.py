"""Software pipelining of the row loops on a CPU (Lam, 1988).

A row's `exp` and `log` form one chain of dependent instructions that fills the processor's queue, so successive rows
barely overlap. An iteration therefore computes the earlier stages of that chain for later rows, and passes their
results on in carries. A node's *lead* is how many rows ahead it is computed.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from jaxmle.compiler.graph import INT, Loop, Node, make_constant, select_value
from jaxmle.compiler.scheduling import LATENCIES

#: The approximate latency of a stage, in cycles, and the maximum stage count. More stages gain little, and each is
#: repeated before the loop for the first rows, which lengthens compilation.
STAGE_LATENCY, MAX_STAGE_COUNT = 50, 3
#: A loop of more instructions than this has enough independent ones, and too few registers for more carries.
MAX_PIPELINED_SIZE = 330


def pipeline_loop(
    loop: Loop, length: Node, nodes: Sequence[Node], replacements: Mapping[Node, Node]
) -> dict[Node, Node]:
    """Return the carries that replace some of `nodes`.

    Args:
        loop: An outermost loop.
        length: Its iteration count. The last iterations compute the early stages of the last row again.
        nodes: The nodes that depend on `loop`, each after its operands.
        replacements: The expansions of those nodes that are not instructions.
    """

    def resolve_node(node: Node) -> Node:
        return resolve_node(replacements[node]) if node in replacements else node

    operands = {node: list(map(resolve_node, node.args)) for node in nodes if node not in replacements}
    size = sum(node.scope == loop.bit for node in operands)
    leads = _assign_leads(loop, operands) if size <= MAX_PIPELINED_SIZE else {}
    last_row = select_value(length > 0, length - 1, 0)

    def clamp_row(row: Node) -> Node:
        return select_value(row < last_row, row, last_row)

    @functools.cache
    def compute_at_row(node: Node, row: int) -> Node:
        if node is loop.index:
            return clamp_row(make_constant(row, INT))
        if not node.scope:
            return node
        return Node(node.op, [compute_at_row(operand, row) for operand in operands[node]], node.kind, node.detail)

    @functools.cache
    def compute_ahead(node: Node, lead: int) -> Node:
        if node is loop.index:
            return clamp_row(node + lead)
        if not node.scope:
            return node
        if lead == leads.get(node, lead):
            return Node(node.op, [compute_ahead(operand, lead) for operand in operands[node]], node.kind, node.detail)
        return Node("carry", [compute_at_row(node, lead), compute_ahead(node, lead + 1)], node.kind, (loop,), loop.bit)

    return {node: compute_ahead(node, 0) for node, lead in leads.items() if lead}


def _assign_leads(loop: Loop, operands: Mapping[Node, Sequence[Node]]) -> dict[Node, int]:
    """Return the lead of each node that depends on no carry. Reads and their indices have none, and are repeated."""
    sequential: set[Node] = set()
    depths: dict[Node, int] = {}  # for each such node, the latency from the reads to its result
    for node, args in operands.items():
        if node.op in ("carry", "final") or node.scope != loop.bit or not sequential.isdisjoint(args):
            sequential.add(node)
        elif node.op != "read" and any(arg in depths or (arg.op == "read" and arg.scope) for arg in args):
            depths[node] = LATENCIES.get(node.op, 1) + max(depths.get(arg, 0) for arg in args)
    if max(depths.values(), default=0) < STAGE_LATENCY:
        return {}
    remaining_latencies: dict[Node, int] = defaultdict(int)  # from a node's start to the end of its row
    for node in reversed(list(operands)):
        remaining_latencies[node] += LATENCIES.get(node.op, 1)
        for operand in operands[node] if node.op != "carry" else ():
            remaining_latencies[operand] = max(remaining_latencies[operand], remaining_latencies[node])
    latency = max(remaining_latencies[node] for node in depths)
    stage_count = min(round(latency / STAGE_LATENCY), MAX_STAGE_COUNT)
    return {node: (remaining_latencies[node] - 1) * stage_count // latency for node in depths}
