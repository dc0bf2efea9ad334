"""Each operation of the scalar IR as LLVM instructions, on vectors of `width` lanes or on scalars."""

import functools
import struct
from collections.abc import Sequence

from jaxmle.compiler.formats import FLOAT64, FloatFormat
from jaxmle.compiler.graph import BOOL, FLOAT, INT, POINTER, Node

_FLOAT_OPCODES = {op: f"f{op}" for op in ("add", "sub", "mul", "div")}
_FLOAT_OPCODES |= {"eq": "fcmp oeq", "ne": "fcmp une", "lt": "fcmp olt", "le": "fcmp ole"}
_CONTRACTED_OPCODES = {op: f"f{op} contract" for op in ("add", "sub", "mul")}
_INTEGER_OPCODES = {op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl", "lshr", "ashr")} | {
    "quotient": "sdiv"
}
_INTEGER_OPCODES |= {"eq": "icmp eq", "ne": "icmp ne", "lt": "icmp slt", "le": "icmp sle"}
_INTRINSICS = {op: op for op in ("fma", "sqrt", "floor", "ceil", "trunc", "rint", "copysign")} | {"abs": "fabs"}


def get_type(kind: str, width: int, float_format: FloatFormat = FLOAT64) -> str:
    if kind == POINTER:
        return "ptr"
    scalar_type = {FLOAT: float_format.llvm_type, INT: f"i{float_format.bit_count}", BOOL: "i1"}[kind]
    return scalar_type if width == 1 else f"<{width} x {scalar_type}>"


def format_constant(value: float, kind: str, width: int, float_format: FloatFormat = FLOAT64) -> str:
    if kind == FLOAT:
        text = f"0x{struct.pack('>d', float_format.round_number(float(value))).hex()}"
    else:
        text = str(min(max(int(value), -float_format.max_integer - 1), float_format.max_integer))
    return text if width == 1 else f"splat ({get_type(kind, 1, float_format)} {text})"


class InstructionWriter:
    """Collects the text of one function. In memory, every lane of every value takes one word of `float_format`."""

    def __init__(self, width: int, float_format: FloatFormat = FLOAT64, allows_contraction: bool = True) -> None:
        self._float_opcodes = _FLOAT_OPCODES | (_CONTRACTED_OPCODES if allows_contraction else {})
        self.width, self.float_format, self.index_type = width, float_format, get_type(INT, 1, float_format)
        self.get_type = functools.cache(functools.partial(get_type, float_format=float_format))
        self.format_constant = functools.partial(format_constant, float_format=float_format)
        self.lines: list[str] = []
        self.allocations: list[str] = []
        self._name_count = 0

    def make_name(self) -> str:
        self._name_count += 1
        return f"v{self._name_count}"

    def emit_instruction(self, instruction: str) -> str:
        """Append `instruction`, and return the name of its result."""
        name = "%" + self.make_name()
        self.lines.append(f"{name} = {instruction}")
        return name

    def call_intrinsic(self, name: str, result_type: str, operand_type: str, args: Sequence[str]) -> str:
        """Emit a call of `llvm.<name>`. LLVM's parser adds the suffix for the types, and the declaration."""
        return self.emit_instruction(
            f"call {result_type} @llvm.{name}({', '.join(f'{operand_type} {arg}' for arg in args)})"
        )

    def emit_operation(self, node: Node, args: Sequence[str], width: int) -> str:
        op, kind = node.op, node.args[0].kind
        result_type, operand_type = self.get_type(node.kind, width), self.get_type(kind, width)
        if opcode := (self._float_opcodes if kind == FLOAT else _INTEGER_OPCODES).get(op):
            return self.emit_instruction(f"{opcode} {operand_type} {args[0]}, {args[1]}")
        match op:
            case "select":
                return self.emit_instruction(
                    f"select {operand_type} {args[0]}, {result_type} {args[1]}, {result_type} {args[2]}"
                )
            case "neg":
                return self.emit_instruction(
                    f"fneg {result_type} {args[0]}"
                    if kind == FLOAT
                    else f"sub {result_type} zeroinitializer, {args[0]}"
                )
            case "not":
                return self.emit_instruction(f"xor {result_type} {args[0]}, {self.format_constant(-1, kind, width)}")
            case "convert" if kind == FLOAT:
                return self.call_intrinsic("fptosi.sat", result_type, operand_type, args)
            case "convert":
                return self.emit_instruction(f"sitofp {operand_type} {args[0]} to {result_type}")
            case "bitcast":
                return self._reinterpret_bits(args[0], kind, node.kind, node.detail[0], width)
            case "narrow":
                return self._reinterpret_bits(args[0], kind, node.detail[0].kind, node.detail[0].itemsize, width)
        return self.call_intrinsic(_INTRINSICS[op], result_type, operand_type, args)

    def _reinterpret_bits(self, value: str, kind: str, result_kind: str, size: int, width: int) -> str:
        """Round `value` to `size` bytes, read those as the NumPy kind `result_kind`, and extend that to a word."""
        wide = [self.get_type(FLOAT if value_kind == FLOAT else INT, width) for value_kind in (kind, result_kind)]
        is_narrow = size < self.float_format.size
        narrow = (
            [text.replace("double", "float").replace(self.index_type, f"i{8 * size}") for text in wide]
            if is_narrow
            else wide
        )
        if is_narrow:
            value = self.emit_instruction(f"{'fptrunc' if kind == FLOAT else 'trunc'} {wide[0]} {value} to {narrow[0]}")
        value = self.emit_instruction(f"bitcast {narrow[0]} {value} to {narrow[1]}")
        extension = {"f": "fpext", "i": "sext", "u": "zext"}[result_kind]
        return self.emit_instruction(f"{extension} {narrow[1]} {value} to {wide[1]}") if is_narrow else value

    def broadcast_scalar(self, scalar: str, kind: str) -> str:
        vector_type = self.get_type(kind, self.width)
        first = self.emit_instruction(f"insertelement {vector_type} poison, {self.get_type(kind, 1)} {scalar}, i32 0")
        return self.emit_instruction(
            f"shufflevector {vector_type} {first}, {vector_type} poison, <{self.width} x i32> zeroinitializer"
        )

    def reduce_lanes(self, op: str, vector: str, kind: str) -> str:
        if self.width == 1:
            return vector
        return self.call_intrinsic(
            f"vector.reduce.{op}", self.get_type(kind, 1), self.get_type(kind, self.width), [vector]
        )

    def allocate_buffer(self, count: int) -> str:
        name = "%" + self.make_name()
        self.allocations.append(
            f"{name} = alloca [{count} x {self.get_type(INT, self.width)}], align {self.float_format.size * self.width}"
        )
        return name

    def get_address(self, buffer: str, index: str | int, word_format: FloatFormat | None = None) -> str:
        """Return the address of the vector `index` in `buffer`, whose words are of `word_format` if that is given."""
        vector_type = get_type(INT, self.width, word_format or self.float_format)
        return self.emit_instruction(f"getelementptr inbounds {vector_type}, ptr {buffer}, {self.index_type} {index}")

    def load_words(self, address: str, kind: str, word_format: FloatFormat) -> str:
        stored_type = get_type(INT if kind == BOOL else kind, self.width, word_format)
        return self.emit_instruction(f"load {stored_type}, ptr {address}, align {word_format.size}")

    def load_vector(self, address: str, kind: str, word_format: FloatFormat) -> str:
        """Load a vector of words of `word_format`, and convert it to this function's format."""
        value = self.load_words(address, kind, word_format)
        stored_type = get_type(INT if kind == BOOL else kind, self.width, word_format)
        if kind == BOOL:
            return self.emit_instruction(f"icmp ne {stored_type} {value}, zeroinitializer")
        if word_format is self.float_format:
            return value
        if kind == INT:  # so that a large `max_steps` stays large
            maximum = format_constant(self.float_format.max_integer, INT, self.width, word_format)
            value = self.call_intrinsic("smin", stored_type, stored_type, [value, maximum])
        opcode = "fptrunc" if kind == FLOAT else "trunc"
        return self.emit_instruction(f"{opcode} {stored_type} {value} to {self.get_type(kind, self.width)}")

    def convert_to_words(self, value: str, kind: str, word_format: FloatFormat) -> str:
        if kind != BOOL and word_format is self.float_format:
            return value
        opcode = {FLOAT: "fpext", INT: "sext", BOOL: "zext"}[kind]
        stored_type = get_type(INT if kind == BOOL else kind, self.width, word_format)
        return self.emit_instruction(f"{opcode} {self.get_type(kind, self.width)} {value} to {stored_type}")

    def store_words(self, buffer: str, index: int, words: str, kind: str, word_format: FloatFormat) -> None:
        stored_type = get_type(INT if kind == BOOL else kind, self.width, word_format)
        address = self.get_address(buffer, index, word_format)
        self.lines.append(f"store {stored_type} {words}, ptr {address}, align {word_format.size}")

    def copy_buffer(self, target: str, source: str, count: int) -> None:
        size = self.float_format.size
        operands = f"ptr align {size} {target}, ptr align {size} {source}, i64 {size * self.width * count}, i1 0"
        self.lines.append(f"call void @llvm.memcpy({operands})")
