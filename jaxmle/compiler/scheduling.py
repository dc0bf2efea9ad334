"""Order the loops and the instructions in one block."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Sequence

from jaxmle.compiler.graph import Node

#: Typical latencies in cycles, where they are not 1.
LATENCIES = {"add": 3, "sub": 3, "mul": 3, "fma": 4, "div": 13, "sqrt": 20}
#: The typical number of floating-point instructions that start in one cycle.
ISSUE_WIDTH = 2

type GetOperands = Callable[[Node], Sequence[Node]]


def assign_stages(order: Sequence[Node], loop_results: Collection[Node], get_operands: GetOperands) -> dict[Node, int]:
    """Return a stage for each node, which is above those of the loops that it needs. A node that is absent has 0.

    The longest loops are delayed until the shorter ones before them are done, so that their results are fused.
    """
    max_length = max(node.detail[0].length or 0 for node in loop_results)
    periods = {node: len(loop_results) if node.detail[0].length == max_length else 1 for node in loop_results}
    stages: dict[Node, int] = {}
    operands, has_changed = list(map(get_operands, order)), True
    while has_changed:  # a fixed point, because of carries
        has_changed = False
        for node, args in zip(order, operands, strict=True):
            stage = max([stages.get(arg, 0) for arg in args], default=0)
            if node in periods:
                stage += periods[node] - stage % periods[node]
            if stage != stages.get(node, 0):
                has_changed, stages[node] = True, stage
    return stages


def interleave_chains(nodes: Sequence[Node], get_operands: GetOperands, aliases: Container[Node]) -> list[Node]:
    """Return `nodes` in nearly their order, with independent instructions moved into each stall (list scheduling).

    A long chain, such as a polynomial, would otherwise fill a processor's queue and stall the rest of the loop.
    `aliases` are the nodes that take no instruction.
    """
    positions = {node: position for position, node in enumerate(nodes)}
    users, pending_operand_counts = defaultdict(list), [0] * len(nodes)
    for position, node in enumerate(nodes):
        for operand in filter(positions.__contains__, get_operands(node)):
            users[operand].append(position)
            pending_operand_counts[position] += 1
    ready_times, time, order = [0.0] * len(nodes), 0.0, []
    waiting = [(0.0, position) for position, count in enumerate(pending_operand_counts) if not count]
    ready: list[int] = []
    while waiting or ready:
        time = time if ready else max(time, waiting[0][0])
        while waiting and waiting[0][0] <= time:
            heapq.heappush(ready, heapq.heappop(waiting)[1])
        order.append(node := nodes[heapq.heappop(ready)])
        latency = 0 if node in aliases or node.op == "constant" else LATENCIES.get(node.op, 1)
        for user in users[node]:
            ready_times[user] = max(ready_times[user], time + latency)
            pending_operand_counts[user] -= 1
            if not pending_operand_counts[user]:
                heapq.heappush(waiting, (ready_times[user], user))
        time += bool(latency) / ISSUE_WIDTH
    return order
