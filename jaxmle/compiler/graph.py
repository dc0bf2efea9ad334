"""The scalar IR: a hash-consed graph of operations on single numbers, with loops.

A node has no position. Its `scope` names the loops that it depends on, and the scheduler emits it in the innermost of
those, so common subexpressions, dead code and loop invariants need no pass of their own.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy import special

from jaxmle.compiler.formats import FLOAT64, FloatFormat

#: The kinds of value: a float, an integer, a boolean, and the address of a buffer of those. Constants and data have 64
#: bits, and a kernel rounds them to its `FloatFormat`.
FLOAT, INT, BOOL, POINTER = "f", "i", "b", "p"
DTYPES = {FLOAT: np.float64, INT: np.int64, BOOL: np.bool_}
#: Bits of `Node.origin`. A node with neither is the same in every lane, and one with only `DATA` is precomputed.
#: `TANGENT` marks what depends on the input tangents of a custom derivative rule.
DATA, VARYING, TANGENT = 1, 2, 4
#: Compilation takes about 50 microseconds for each node, so a larger graph is left to XLA.
MAX_NODE_COUNT = 150_000
#: An element of a long array is computed by recursion through the equations that it depends on, three frames for each.
MIN_RECURSION_LIMIT = 30_000

#: The float64 range that converts to int64 without overflow. The spacing of float64 below 2**63 is 1024.
_INT64_RANGE = -(2.0**63), 2.0**63 - 1024

_OTHER_KIND = {FLOAT: INT, INT: FLOAT}
COMPARISONS: dict[str, Callable[..., Any]] = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
#: `lgamma` of the whole numbers below this size, which covers most counts. A lookup takes a quarter of the time.
_LGAMMA_TABLE = special.gammaln(np.arange(1024.0))


def _compute_lgamma(x: Any) -> Any:
    is_in_range = np.size(x) > len(_LGAMMA_TABLE) and x.min() >= 0 and x.max() < len(_LGAMMA_TABLE)
    if is_in_range and x.dtype == float and ((counts := x.astype(int)) == x).all():
        return _LGAMMA_TABLE[counts]
    return special.gammaln(x)


#: Each operation on NumPy arrays, as a function of its arguments and then its `detail`.
NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **COMPARISONS,
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "rem": np.fmod},
    **{"max": np.maximum, "min": np.minimum, "select": np.where, "quotient": lambda a, b: (a - np.fmod(a, b)) // b},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{name: getattr(np, name) for name in ("abs", "floor", "ceil", "trunc", "rint", "sqrt", "cbrt", "exp", "expm1")},
    **{name: getattr(np, name) for name in ("log", "log1p", "sin", "cos", "sinh", "cosh", "tanh", "atan2")},
    **{name: getattr(np, name) for name in ("asinh", "acosh", "atanh")},
    **{"erf": special.erf, "erfc": special.erfc, "lgamma": _compute_lgamma, "i0e": special.i0e, "i1e": special.i1e},
    "polygamma": lambda x, order: special.polygamma(order, x),
    "convert": lambda x, kind: (np.nan_to_num(x).clip(*_INT64_RANGE) if _is_float_to_int(x, kind) else x).astype(
        DTYPES[kind]
    ),
    "bitcast": lambda x, size: (
        x.astype(f"{x.dtype.kind}{size}")
        .view(f"{_OTHER_KIND[x.dtype.kind]}{size}")
        .astype(DTYPES[_OTHER_KIND[x.dtype.kind]])
    ),
    **{
        "shl": np.left_shift,
        "ashr": np.right_shift,
        "lshr": lambda x, n: (x.view(np.uint64) >> n.view(np.uint64)).view(np.int64),
    },
    "narrow": lambda x, dtype: x.astype(dtype).astype(x.dtype),
}

_LOCK = threading.RLock()
_INTERNED: dict[Any, Any] = {}


class UnsupportedError(Exception):
    """The program uses a primitive, or exceeds a limit, that the compiler does not cover. The message names it."""


class Loop:
    """A loop of `length` iterations, or if that is None, one that runs while `condition` holds in any lane."""

    def __init__(self, length: int | None, depth: int) -> None:
        self.length, self.depth, self.bit = length, depth, 1 << depth - 1
        self.index = Node("index", (), INT, (self,), self.bit)
        self.condition: Node | None = None
        #: The reductions that the program itself has, unlike those that differentiation adds.
        self.reductions: set[Node] = set()
        #: The sums of logarithms that are computed as running products, each with its factor.
        self.log_products: dict[Node, Node] = {}


class Node:
    """One value. `op` is a key of `NUMPY_FUNCTIONS`, an instruction in `instructions`, or one of these:

    - "constant": `detail` is its value.
    - "index": the iteration number of the loop `detail[0]`.
    - "load": the element of the input array `detail[0]` at the indices in `args`.
    - "carry": a variable of the loop `detail[0]`. `args` are its initial value and its next.
    - "final": the value of the carry `args[0]` after its loop.
    - "reduce": the operation `detail[1]` folded over the values of `args[0]` in the loop `detail[0]`.
    - "custom": `args[0]`, whose partial derivatives `detail[0]()` gives as pairs of input and derivative.
    - "argument": the buffer that the function receives as `detail[0]`.
    - "pack", "rows": a buffer of `args`, or of their values in every iteration of the loop `detail[0]`.
    - "call": the buffer that the objective function fills, given the buffer `args[0]`.
    - "read": the element `args[1]` of the buffer `args[0]`.

    The last entry of a buffer's `detail` is its element count. `scope` is a bit mask of the loops that the value
    depends on, with one bit for each depth, and `origin` is a bit mask of `DATA`, `VARYING` and `TANGENT`.
    """

    __slots__ = ("args", "detail", "kind", "op", "origin", "scope")
    scope: int
    origin: int
    __array_ufunc__ = None  # so that a NumPy scalar defers to the reflected operators

    def __init__(self, op: str, args: Sequence[Node], kind: str, detail: Any = (), scope: int = 0, origin: int = 0):
        for arg in args:
            scope |= arg.scope
            origin |= arg.origin
        self.op, self.args, self.kind, self.detail, self.scope, self.origin = op, args, kind, detail, scope, origin

    def __add__(self, other: Operand) -> Node:
        return apply_op("add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return apply_op("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return apply_op("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply_op("mul", self, other)

    def __truediv__(self, other: Operand) -> Node:
        return apply_op("div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return apply_op("div", other, self)

    def __neg__(self) -> Node:
        return apply_op("neg", self)

    def __abs__(self) -> Node:
        return apply_op("abs", self)

    def __and__(self, other: Operand) -> Node:
        return apply_op("and", self, other)

    def __or__(self, other: Operand) -> Node:
        return apply_op("or", self, other)

    def __invert__(self) -> Node:
        return apply_op("not", self)

    def __lt__(self, other: Operand) -> Node:
        return apply_op("lt", self, other)

    def __le__(self, other: Operand) -> Node:
        return apply_op("le", self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply_op("lt", other, self)

    def __ge__(self, other: Operand) -> Node:
        return apply_op("le", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def equals(self, other: Operand) -> Node:
        return apply_op("eq", self, other)

    def is_constant(self, number: float) -> bool:
        return self.op == "constant" and self.detail == number


type Operand = Node | float

#: The derivative of a value that does not vary. Unlike the number 0, it cancels an infinite factor.
ZERO = Node("constant", (), FLOAT, np.float64(0))


@contextlib.contextmanager
def allow_deep_recursion() -> Iterator[None]:
    with _LOCK:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, MIN_RECURSION_LIMIT))
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)


@contextlib.contextmanager
def open_graph(float_format: FloatFormat = FLOAT64) -> Iterator[None]:
    """Enter the context in which nodes are built. One thread holds it at a time, and discards its nodes on exit."""
    with _LOCK, allow_deep_recursion(), np.errstate(all="ignore"):
        try:
            _INTERNED[FloatFormat] = float_format
            yield
        except RecursionError:
            raise UnsupportedError("a chain of array operations that exceeds Python's recursion limit") from None
        finally:
            _INTERNED.clear()


def get_float_format() -> FloatFormat:
    """Return the format that the open graph is compiled for."""
    return _INTERNED[FloatFormat]


def intern_value[Value](key: Any, create_value: Callable[[], Value]) -> Value:
    """Return the value that the open graph has for `key`, which the first call gets from `create_value()`."""
    if key not in _INTERNED:
        if len(_INTERNED) > MAX_NODE_COUNT:
            raise UnsupportedError(f"a program of more than {MAX_NODE_COUNT:,} scalar operations")
        _INTERNED[key] = create_value()
    return _INTERNED[key]


def make_constant(number: Any, kind: str = FLOAT) -> Node:
    key = kind, number if number == number and number else repr(DTYPES[kind](number))  # NaN and -0.0 by their text
    return _INTERNED.get(key) or intern_value(key, lambda: Node("constant", (), kind, DTYPES[kind](number)))


def make_node(op: str, args: Sequence[Node], kind: str, detail: tuple[Any, ...] = (), origin: int = 0) -> Node:
    """Return the node for these fields, with no simplification."""
    key = op, kind, detail, *args
    return _INTERNED.get(key) or intern_value(key, lambda: Node(op, args, kind, detail, 0, origin))


def apply_op(op: str, *operands: Operand, kind: str | None = None, detail: tuple[Any, ...] = ()) -> Node:
    """Return the node for an operation. A number takes the kind of the other operands, and so does the result."""
    operand_kind = next((operand.kind for operand in operands if isinstance(operand, Node)), FLOAT)
    args = [operand if isinstance(operand, Node) else make_constant(operand, operand_kind) for operand in operands]
    kind = kind or (BOOL if op in COMPARISONS else operand_kind)
    if simplified := _simplify_op(op, args, kind):
        return simplified
    if op in NUMPY_FUNCTIONS and all(arg.op == "constant" for arg in args):
        return make_constant(NUMPY_FUNCTIONS[op](*(arg.detail for arg in args), *detail).item(), kind)
    commuted = op in ("add", "mul") and _INTERNED.get((op, kind, detail, *args[::-1]))
    return commuted or make_node(op, args, kind, detail)


def select_value(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    """Return the node for `if_true if condition else if_false`. Both branches are computed."""
    kind = next((branch.kind for branch in (if_true, if_false) if isinstance(branch, Node)), FLOAT)
    first, second = (x if isinstance(x, Node) else make_constant(x, kind) for x in (if_true, if_false))
    if condition.op == "constant" or first is second:
        return first if first is second or condition.detail else second
    if condition.op == "not":
        return select_value(condition.args[0], second, first)
    if first.op == "select" and first.args[2] is second:
        return select_value(condition & first.args[0], first.args[1], second)
    is_masked_update = kind == FLOAT and second.origin & VARYING and condition.origin == DATA
    return (is_masked_update and _mask_update(condition, first, second)) or make_node(
        "select", (condition, first, second), kind
    )


def _mask_update(condition: Node, updated: Node, base: Node) -> Node | None:
    """Return `updated if condition else base` with the selects on an increment or a factor, if `updated` has those.

    The elements of a state usually share these, so fewer values and tangents are selected.
    """
    if updated.op not in ("add", "mul"):
        return None
    for part, other in (updated.args, updated.args[::-1]):
        if part is base or (updated.op == "add" and part.op == "mul" and base in part.args):
            return apply_op(
                updated.op, select_value(condition, part, base), select_value(condition, other, updated.op == "mul")
            )
    return None


def convert_kind(value: Node, kind: str) -> Node:
    if value.kind == kind:
        return value
    if kind == BOOL:
        return apply_op("ne", value, 0)
    if value.kind == BOOL:
        return select_value(value, make_constant(1, kind), 0)
    return apply_op("convert", value, kind=kind, detail=(kind,))


def cast_bits(value: Node, size: int | None = None) -> Node:
    """Return the bits of a float as a signed integer, or the reverse. `size`, in bytes, defaults to the graph's."""
    return apply_op("bitcast", value, kind=_OTHER_KIND[value.kind], detail=(size or get_float_format().size,))


def get_loop(length: int, scope: int) -> Loop:
    """Return the loop of `length` iterations directly inside the loops of `scope`. All its users are fused."""
    depth = scope.bit_length() + 1
    return intern_value((Loop, length, depth), lambda: Loop(length, depth))


def make_carry(loop: Loop, initial: Node, scope: int) -> Node:
    """Return a variable of `loop`, within the outer loops of `scope`. The caller appends its next value to `args`."""
    detail = (loop, initial.detail[-1]) if initial.kind == POINTER else (loop,)
    return Node("carry", [initial], initial.kind, detail, scope | loop.bit, VARYING)


def close_loop(op: str, loop: Loop, args: Sequence[Node], kind: str, *detail: Any) -> Node:
    """Return a node that is computed by `loop` and used after it: a "final", "reduce" or "rows"."""
    if args[0].origin & TANGENT:
        raise UnsupportedError("a `custom_jvp` rule that sums tangents over a long axis")
    node = make_node(op, args, kind, (loop, *detail), DATA if op == "reduce" else VARYING)
    node.scope &= ~loop.bit
    return node


def make_final(carry: Node) -> Node:
    """Return the value of `carry` after its loop."""
    return close_loop("final", carry.detail[0], (carry,), carry.kind, *carry.detail[1:])


def read_buffer(buffer: Node, index: Node | int, kind: str) -> Node:
    index = index if isinstance(index, Node) else make_constant(index, INT)
    return make_node("read", (buffer, index), kind, origin=VARYING)


def get_argument(name: str) -> Node:
    """Return the buffer that the generated function receives as its parameter `name`."""
    return make_node("argument", (), POINTER, (name,), VARYING)


def sort_nodes(roots: Iterable[Node], get_operands: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """Return all nodes that `roots` depend on, each after its operands. A carry follows only its initial value."""
    order: list[Node] = []
    visited: set[Node] = set()
    pending = list(roots)
    for root in pending:
        stack: list[Node | None] = [root]
        while stack:
            node = stack.pop()
            if node is None:
                order.append(stack.pop())  # type: ignore[arg-type]
            elif node not in visited:
                visited.add(node)
                operands = get_operands(node)
                if node.op == "carry":
                    pending += operands[1:]
                    operands = operands[:1]
                stack += (node, None, *reversed(operands))
    return order


def split_offset(node: Node) -> tuple[Node, int]:
    """Return `base` and `offset` such that the integer `node` is `base + offset`."""
    is_shifted = node.op == "add" and node.args[1].op == "constant"
    return (node.args[0], int(node.args[1].detail)) if is_shifted else (node, 0)


def get_integer_range(node: Node) -> tuple[float, float]:
    """Return the minimum and the maximum of an integer node, which are known for a constant or a loop index."""
    base, offset = split_offset(node)
    if base.op == "index":
        return offset, offset + base.detail[0].length - 1
    return (int(node.detail),) * 2 if node.op == "constant" else (-np.inf, np.inf)


def fold_nodes(op: str, nodes: Iterable[Node]) -> Node:
    """Return the left fold of the binary operation `op` over `nodes`, of which there is at least one."""
    return functools.reduce(functools.partial(apply_op, op), nodes)


def _simplify_op(op: str, args: list[Node], kind: str) -> Node | None:
    """Return an existing or simpler node with the same value, if there is one. May reorder `args`."""
    if op in ("add", "mul", "and", "or", "max", "min") and args[0].op == "constant" and args[1] is not ZERO:
        args.reverse()
    first, last = args[0], args[-1]
    if first.kind == INT and op in ("lt", "le", "max", "min"):
        (first_low, first_high), (last_low, last_high) = get_integer_range(first), get_integer_range(last)
        is_always_less = first_high + (op == "lt") <= last_low
        is_never_less = first_low - (op == "le") >= last_high
        if is_always_less or is_never_less:
            return make_constant(is_always_less, BOOL) if kind == BOOL else args[is_always_less == (op == "max")]
    if op in ("neg", "not") and first.op == op:
        return first.args[0]
    if first is ZERO and op in ("neg", "div", "sub"):
        return -last if op == "sub" else ZERO
    if op == "add" and last.op == "neg":
        return first - last.args[0]
    if last.op != "constant" or len(args) != 2:
        return None
    if last is ZERO and op in ("add", "sub", "mul"):
        return ZERO if op == "mul" else first
    if op in ("add", "sub") and last.detail == 0 and first.op != "constant":
        return first
    if op in ("mul", "div") and abs(last.detail) == 1:
        return first if last.detail == 1 else -first
    if kind == BOOL and op in ("and", "or"):
        return first if last.detail == (op == "and") else last
    if kind == INT and op in ("add", "sub"):
        base, offset = split_offset(first)
        offset += int(last.detail) * (1 if op == "add" else -1)
        if base.op != "constant":
            return make_node("add", (base, make_constant(offset, INT)), INT) if offset else base
    return None


def _is_float_to_int(values: Any, kind: str) -> bool:
    return kind == INT and values.dtype.kind == "f"
