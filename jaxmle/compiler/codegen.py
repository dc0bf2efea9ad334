"""Schedule a graph into nested loops, and write it as an LLVM function."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from jaxmle.compiler.expansion import expand_node
from jaxmle.compiler.factoring import factor_sums
from jaxmle.compiler.formats import FLOAT64, FloatFormat
from jaxmle.compiler.graph import (
    BOOL,
    FLOAT,
    INT,
    POINTER,
    VARYING,
    Loop,
    Node,
    UnsupportedError,
    get_float_format,
    sort_nodes,
    split_offset,
)
from jaxmle.compiler.instructions import InstructionWriter, get_type
from jaxmle.compiler.pipelining import pipeline_loop
from jaxmle.compiler.scheduling import assign_stages, interleave_chains
from jaxmle.compiler.tables import DataTable, is_tabulated

#: The parameters of every function. `state` is the point for an objective function, which ignores `objective`.
FUNCTION_PARAMETERS = "ptr noalias %state, ptr noalias %out, ptr noalias %inputs, ptr noalias %table, ptr %objective"


class Function:
    """A graph with only instructions in it, ready to be written at any width. Build it within `open_graph`.

    Its buffers hold words of the graph's format, except for `inputs` and `table`, which hold 64-bit words. In float32
    with several lanes, each vector of `table` has been converted in advance: to floats, followed by integers.

    Args:
        outputs: Values and buffers, which are stored contiguously.
        reads_data: Whether the graph may have "load" nodes, and so needs a `table`.
        trimmed_loop: As for `DataTable`.
        is_exported: Whether `outputs`, which are then all values, are stored as 64-bit words.
        replacements: For some nodes, the node to compute instead.

    Attributes:
        cost: The approximate instruction count of one call, or infinity if it has a `while` loop.
    """

    def __init__(
        self,
        outputs: Sequence[Node],
        reads_data: bool = False,
        trimmed_loop: Loop | None = None,
        is_exported: bool = False,
        replacements: Mapping[Node, Node] = {},
    ) -> None:
        self.outputs, self.reads_data, self.float_format = outputs, reads_data, get_float_format()
        self.output_format = FLOAT64 if is_exported else self.float_format
        tabulated, factored = [], factor_sums(outputs) if reads_data else {}
        self.trimmed_loop, self.replacements = trimmed_loop, dict(replacements)

        def expand_operands(node: Node) -> Sequence[Node]:
            if node in replacements:
                return (replacements[node],)
            if reads_data and is_tabulated(node):
                tabulated.append(node)
                return ()
            if node.op == "carry" and len(node.args) < 2:
                raise UnsupportedError("a derivative rule that reads more of a loop's state than its function does")
            if self.float_format is not FLOAT64:
                _require_32_bits(node)
            if expansion := factored.get(node) or expand_node(node):
                self.replacements[node] = expansion
            return self.get_operands(node)

        nodes = sort_nodes(outputs, expand_operands)
        loops = dict.fromkeys(node.detail[0] for node in nodes if node.op == "carry")
        outermost_loops = [loop for loop in loops if reads_data and loop.depth == 1 and loop.length is not None]
        self.table = DataTable(tabulated, outermost_loops, trimmed_loop)
        self.replacements |= self.table.reads
        self.cost = _estimate_cost(nodes, loops)
        #: Whether LLVM may fuse multiplications and additions. It can do so differently in two passes over the rows,
        #: and then no row would equal the maximum of them all.
        self.allows_contraction = not reads_data or not any(
            node.op == "reduce" and node.kind == FLOAT and node.detail[1] in ("max", "min") and node.origin & VARYING
            for node in nodes
        )
        #: Further replacements for a CPU's vectors. A GPU hides latency with its other threads.
        self.pipelined: dict[Node, Node] = {}
        for loop, length in self.table.lengths.items():
            carries = [node for node in nodes if node.op == "carry" and node.detail[0] is loop]
            body = sort_nodes(carries, lambda node: self.get_operands(node) if node.scope & 1 else ())
            self.pipelined |= pipeline_loop(loop, length, [node for node in body if node.scope & 1], self.replacements)

    def get_operands(self, node: Node) -> Sequence[Node]:
        return _get_operands(self.replacements, node)

    def write_definition(self, name: str, width: int, is_inlined: bool = False) -> str:
        """Return the definition of the LLVM function `name`, which computes `width` lanes at once.

        A function that `is_inlined` calls the module's own `objective` instead of its parameter.
        """
        writer = _FunctionWriter(self, width, "@objective" if is_inlined else "%objective")
        writer.emit_block([*self.table.lengths.values()], 0)
        writer.emit_block(self.outputs, 0)
        offset = 0
        for node in self.outputs:
            if node.kind == POINTER:
                writer.copy_buffer(writer.get_address("%out", offset), writer.values[node][0], node.detail[-1])
            else:
                writer.store_node("%out", offset, node, self.output_format)
            offset += node.detail[-1] if node.kind == POINTER else 1
        header = (
            f"internal void @{name}({FUNCTION_PARAMETERS}) alwaysinline"
            if is_inlined
            else f"void @{name}({FUNCTION_PARAMETERS}) alignstack({8 * width})"
        )
        return "\n".join([f"define {header} nounwind {{", *writer.allocations, *writer.lines, "ret void\n}\n"])


def _get_operands(replacements: Mapping[Node, Node], node: Node) -> Sequence[Node]:
    if node in replacements:
        return (replacements[node],)
    if node.op == "carry" and node.detail[0].condition:
        return (*node.args, node.detail[0].condition)
    return node.args


def _require_32_bits(node: Node) -> None:
    """Raise if `node` needs 64-bit words. The limits of int64 are accepted, and become those of int32."""
    if node.op == "constant" and node.kind == INT and 2**31 < abs(int(node.detail)) < FLOAT64.max_integer:
        raise UnsupportedError(f"the integer {node.detail}, in single precision")
    if node.op == "bitcast" and node.detail[0] == FLOAT64.size:
        raise UnsupportedError("`bitcast_convert_type` of 64 bits, in single precision")
    if node.op == "narrow" and node.detail[0].name == "uint32":
        raise UnsupportedError("an array of dtype uint32, in single precision")


def _estimate_cost(nodes: Sequence[Node], loops: Iterable[Loop]) -> float:
    lengths: dict[int, float] = defaultdict(float)
    for loop in loops:
        is_branch = loop.condition is not None and loop.condition.op == "carry"  # from `compute_if`
        lengths[loop.bit] = max(lengths[loop.bit], 1 if is_branch else loop.length or math.inf)
    counts = Counter(node.scope for node in nodes)
    return sum(count * math.prod(n for bit, n in lengths.items() if scope & bit) for scope, count in counts.items())


class _FunctionWriter(InstructionWriter):
    def __init__(self, function: Function, width: int, callee: str) -> None:
        super().__init__(width, function.float_format, function.allows_contraction)
        self.function, self.callee = function, callee
        self.replacements = function.replacements | (function.pipelined if width > 1 else {})
        #: For each node that is available, its name and whether it is a scalar that all lanes share.
        self.values: dict[Node, tuple[str, bool]] = {}

    def get_operands(self, node: Node) -> Sequence[Node]:
        return () if node in self.values else _get_operands(self.replacements, node)

    def get_vector(self, node: Node) -> str:
        name, is_scalar = self.values[node]
        if node.op == "constant":
            return self.format_constant(node.detail, node.kind, self.width)
        return self.broadcast_scalar(name, node.kind) if is_scalar and self.width > 1 else name

    def emit_block(self, roots: Sequence[Node], scope: int) -> None:
        """Emit the nodes that `roots` need and that depend only on the loops of `scope`, hoisted ones included."""
        order = [node for node in sort_nodes(roots, self.get_operands) if node not in self.values]
        ready = [node for node in order if not node.scope & ~scope]
        loop_results = {node for node in ready if node.op in ("final", "rows")}
        stages = (
            assign_stages(order, loop_results, functools.partial(_get_operands, self.replacements))
            if loop_results
            else {}
        )
        schedule: dict[int, tuple[dict[Loop, list[Node]], list[Node]]] = defaultdict(lambda: (defaultdict(list), []))
        for node in ready:
            loops, instructions = schedule[stages.get(node, 0)]
            (loops[node.detail[0]] if node in loop_results else instructions).append(node)
        for _, (loops, instructions) in sorted(schedule.items()):
            for loop, results in loops.items():
                self._emit_loop(loop, results, scope)
            if scope and self.function.reads_data:
                instructions = interleave_chains(instructions, self.get_operands, self.replacements)
            for node in instructions:
                self.values[node] = self._emit_node(node)

    def _emit_node(self, node: Node) -> tuple[str, bool]:
        if node in self.replacements:
            return self.values[self.replacements[node]]
        match node.op:
            case "constant":
                return self.format_constant(node.detail, node.kind, 1), True
            case "argument":
                return f"%{node.detail[0]}", False
            case "read":
                address, word_format = self._find_words(node)
                return self.load_vector(address, node.kind, word_format), False
            case "lane_max":
                return self.reduce_lanes("smax", self.get_vector(node.args[0]), INT), True
            case "pack":
                return self._store_nodes(self.allocate_buffer(len(node.args)), node.args), False
            case "call":
                point, result = self.values[node.args[0]][0], self.allocate_buffer(node.detail[0])
                self.lines.append(
                    f"call void {self.callee}(ptr {point}, ptr {result}, ptr %inputs, ptr %table, ptr null)"
                )
                return result, False
        if all(self.values[arg][1] for arg in node.args):
            return self.emit_operation(node, [self.values[arg][0] for arg in node.args], 1), True
        return self.emit_operation(node, list(map(self.get_vector, node.args)), self.width), False

    def _find_words(self, node: Node) -> tuple[str, FloatFormat]:
        """Return the address that a "read" node loads from, and the format of the words there."""
        buffer, (index, offset) = self.values[node.args[0]][0], split_offset(node.args[1])
        word_format = FLOAT64 if buffer in ("%inputs", "%table") else self.float_format
        address = self.get_address(self.get_address(buffer, self.values[index][0], word_format), offset, word_format)
        if buffer == "%table" and self.width > 1 and word_format is not self.float_format:
            return self.get_address(address, int(node.kind != FLOAT)), self.float_format
        return address, word_format

    def _get_words(self, node: Node, word_format: FloatFormat) -> str:
        """Return `node` as words of `word_format`. An input that is only selected, such as a bound, is not rounded."""
        if word_format is not self.float_format and node.kind == FLOAT:
            if node.op == "read" and self.values[node.args[0]][0] == "%inputs":
                return self.load_words(self._find_words(node)[0], FLOAT, word_format)
            if node.op == "select":
                condition = f"{self.get_type(BOOL, self.width)} {self.get_vector(node.args[0])}"
                stored_type = get_type(FLOAT, self.width, word_format)
                first, second = (f"{stored_type} {self._get_words(arg, word_format)}" for arg in node.args[1:])
                return self.emit_instruction(f"select {condition}, {first}, {second}")
        return self.convert_to_words(self.get_vector(node), node.kind, word_format)

    def store_node(self, buffer: str, index: int, node: Node, word_format: FloatFormat) -> None:
        self.store_words(buffer, index, self._get_words(node, word_format), node.kind, word_format)

    def _store_nodes(self, buffer: str, nodes: Sequence[Node]) -> str:
        for position, node in enumerate(nodes):
            self.store_node(buffer, position, node, self.float_format)
        return buffer

    def _emit_loop(self, loop: Loop, results: list[Node], outer_scope: int) -> None:
        """Emit one loop that computes all of `results`."""
        nodes = sort_nodes([arg for result in results for arg in result.args], self.get_operands)
        carries = [node for node in nodes if node.op == "carry" and node.detail[0] is loop]
        registers = {carry: self.get_vector(carry.args[0]) for carry in carries if carry.kind != POINTER}
        outer_values, scope, label = dict(self.values), outer_scope | loop.bit, self.make_name()
        for carry in carries:
            self.values[carry] = (
                self.allocate_buffer(carry.detail[-1]) if carry.kind == POINTER else "%" + self.make_name(),
                False,
            )
            if carry.kind == POINTER:
                self.copy_buffer(self.values[carry][0], self.values[carry.args[0]][0], carry.detail[-1])
        index = f"%{label}.index"
        self.values[loop.index] = index, True
        self.lines.append(f"br label %{label}.entry\n{label}.entry:\nbr label %{label}.header\n{label}.header:")
        self.lines.append(f"{index} = phi {self.index_type} [0, %{label}.entry], [{index}.next, %{label}.latch]")
        phi_line_index = len(self.lines) - 1
        if loop.condition:
            self.emit_block([loop.condition], scope)
            should_continue = self.reduce_lanes("or", self.get_vector(loop.condition), BOOL)
        else:
            length = self.function.table.lengths.get(loop)
            should_continue = self.emit_instruction(
                f"icmp slt {self.index_type} {index}, {self.values[length][0] if length else loop.length}"
            )
        self.lines.append(f"br i1 {should_continue}, label %{label}.body, label %{label}.exit\n{label}.body:")

        stored_results = [result for result in results if result.op == "rows"]
        self.emit_block(
            [*(carry.args[1] for carry in carries), *(arg for rows in stored_results for arg in rows.args)], scope
        )
        for rows in stored_results:
            outer_values[rows] = self.allocate_buffer(rows.detail[-1]), False
            start = self.emit_instruction(f"mul {self.index_type} {index}, {len(rows.args)}")
            self._store_nodes(self.get_address(outer_values[rows][0], start), rows.args)
        for carry in carries:
            if carry in registers:
                incoming = f"[{registers[carry]}, %{label}.entry], [{self.get_vector(carry.args[1])}, %{label}.latch]"
                self.lines[phi_line_index] += (
                    f"\n{self.values[carry][0]} = phi {self.get_type(carry.kind, self.width)} {incoming}"
                )
            elif carry.args[1] is not carry:
                self.copy_buffer(self.values[carry][0], self.values[carry.args[1]][0], carry.detail[-1])
        self.lines.append(
            f"br label %{label}.latch\n{label}.latch:\n{index}.next = add nuw nsw {self.index_type} {index}, 1"
        )
        self.lines.append(f"br label %{label}.header\n{label}.exit:")
        outer_values |= {result: self.values[result.args[0]] for result in results if result.op == "final"}
        self.values = outer_values
