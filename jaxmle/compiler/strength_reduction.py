"""Replace a sum of logarithms over a loop by the logarithm of a running product, which needs one `log` in all."""

import functools
import math
from collections.abc import Container

from jaxmle.compiler.expansion import expand_reduction
from jaxmle.compiler.graph import (
    FLOAT,
    VARYING,
    ZERO,
    Loop,
    Node,
    apply_op,
    cast_bits,
    close_loop,
    convert_kind,
    get_float_format,
    make_carry,
    make_constant,
    make_final,
    select_value,
)

#: A product has an absolute rounding error, so a logarithm with a larger coefficient than this is left as it is.
MAX_COEFFICIENT = 8
#: The maximum number of logarithms to extract from one term. Each adds a running product to the loop.
MAX_LOGARITHM_COUNT = 4
#: The search depth in operations, for logarithms within a term and for sums within the result. It bounds compile time.
MAX_TERM_DEPTH, MAX_SUM_DEPTH = 40, 12
#: Finite factors that are scaled by this have a finite sum in any loop of fewer than 2**32 iterations.
OVERFLOW_CHECK_SCALE = 2.0**-32

#: Pairs `(c, u)`, each of which stands for `c * log(u)`.
type Logarithms = list[tuple[float, Node]]


def merge_logarithms(total: Node, retained: Container[Node]) -> Node:
    """Return `total` with its sums rewritten, except for the logarithms in `retained`, which are computed anyway."""

    @functools.cache
    def rewrite_sums(node: Node, scale: float, depth: int) -> Node:
        """Return `node`, whose coefficient in `total` is `scale`, with the sums within `depth` operations rewritten."""
        if node.op == "reduce" and node.detail[1] == "add" and node.kind == FLOAT:
            loop = node.detail[0]
            extractor = _LogarithmExtractor(loop, retained, MAX_COEFFICIENT / abs(scale))
            remainder, logarithms = extractor.split_node(node.args[0], MAX_TERM_DEPTH)
            remainder = remainder if remainder is ZERO else close_loop("reduce", loop, (remainder,), FLOAT, "add")
            return sum((c * _compute_log_product(loop, u) for c, u in logarithms), remainder)
        if depth and node.op in ("add", "sub", "neg"):
            return apply_op(node.op, *(rewrite_sums(arg, scale, depth - 1) for arg in node.args))
        if depth and node.op == "mul" and node.args[1].op == "constant" and scale * node.args[1].detail:
            return rewrite_sums(node.args[0], scale * node.args[1].detail, depth - 1) * node.args[1]
        return node

    return rewrite_sums(total, 1, MAX_SUM_DEPTH)


def _compute_log_product(loop: Loop, factor: Node) -> Node:
    """Return the logarithm of the product of `factor` over `loop`.

    The product is held as a mantissa and a sum of exponents. A subnormal factor counts as zero, as in XLA on a CPU.
    """
    float_format = get_float_format()
    mantissa_bits, bias = float_format.mantissa_bits, float_format.exponent_bias
    mantissa, min_factor = (make_carry(loop, make_constant(1), factor.scope) for _ in range(2))
    bits = cast_bits(mantissa * factor)
    mantissa.args = [*mantissa.args, cast_bits(bits & 2**mantissa_bits - 1 | bias << mantissa_bits)]
    min_factor.args = [*min_factor.args, select_value(factor < min_factor, factor, min_factor)]
    exponent = close_loop("reduce", loop, (apply_op("lshr", bits, mantissa_bits) - bias,), bits.kind, "add")
    # This sum is infinite or NaN if any factor is.
    overflow = expand_reduction(close_loop("reduce", loop, (factor * OVERFLOW_CHECK_SCALE,), FLOAT, "add"))
    value = apply_op("log", make_final(mantissa)) + convert_kind(exponent, FLOAT) * math.log(2)
    value += select_value(overflow < math.inf, 0, overflow)
    minimum = make_final(min_factor)
    value += select_value(minimum < 0, math.nan, select_value(minimum < float_format.min_normal, -math.inf, 0))
    loop.log_products[value] = factor
    return value


class _LogarithmExtractor:
    def __init__(self, loop: Loop, retained: Container[Node], max_coefficient: float) -> None:
        self.loop, self.retained, self.max_coefficient = loop, retained, max_coefficient
        self.split_node = functools.cache(self._split_node)

    def _split_node(self, node: Node, depth: int) -> tuple[Node, Logarithms]:
        """Return `node` as a remainder plus logarithms."""
        if depth and node.scope & self.loop.bit and node.origin & VARYING and node not in self.retained:
            remainder, logarithms = self._split_operation(node, depth - 1)
            is_accurate = all(0 < abs(c) <= self.max_coefficient for c, _ in logarithms)
            if is_accurate and 0 < len(logarithms) <= MAX_LOGARITHM_COUNT:
                return remainder, logarithms
        return node, []

    def _split_operation(self, node: Node, depth: int) -> tuple[Node, Logarithms]:
        def split_scaled(part: Node, factor: float) -> tuple[Node, Logarithms]:
            remainder, logarithms = self.split_node(part, depth)
            return remainder * factor, [(c * factor, u) for c, u in logarithms]

        op, args = node.op, node.args
        if op in ("log", "log1p"):
            return ZERO, [(1, args[0] if op == "log" else args[0] + 1)]
        if op in ("custom", "neg"):
            return split_scaled(args[0], -1 if op == "neg" else 1)
        if op in ("add", "sub"):
            left, right = split_scaled(args[0], 1), split_scaled(args[1], -1 if op == "sub" else 1)
            return left[0] + right[0], left[1] + right[1]
        if op in ("mul", "div") and args[1].op == "constant" and args[1].detail != 0:
            return split_scaled(args[0], args[1].detail if op == "mul" else 1 / args[1].detail)
        if op != "select":
            return node, []
        true_remainder, true_logarithms = split_scaled(args[1], 1)
        false_remainder, unmatched = split_scaled(args[2], 1)
        logarithms = []
        for c, u in true_logarithms:
            match_index = next((k for k, (other, _) in enumerate(unmatched) if other == c), None)
            false_argument = 1 if match_index is None else unmatched.pop(match_index)[1]
            logarithms.append((c, select_value(args[0], u, false_argument)))
        logarithms += [(c, select_value(args[0], 1, u)) for c, u in unmatched]
        return select_value(args[0], true_remainder, false_remainder), logarithms
