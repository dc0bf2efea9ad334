"""The binary floating-point formats that a kernel can compute in."""

import math
from fractions import Fraction

import numpy as np


class FloatFormat:
    """An IEEE 754 format. A kernel's integers have the same `size`, so that they fill the same vector lanes."""

    def __init__(self, dtype: type[np.floating], llvm_type: str) -> None:
        info = np.finfo(dtype)
        self.dtype, self.llvm_type, self.size, self.bit_count = info.dtype, llvm_type, info.bits // 8, info.bits
        self.mantissa_bits, self.exponent_bias = info.nmant, info.maxexp - 1
        self.min_normal, self.max_finite = float(info.smallest_normal), float(info.max)
        self.min_subnormal, self.max_integer = float(info.smallest_subnormal), 2 ** (info.bits - 1) - 1

    def get_bits(self, number: float) -> int:
        return int(np.array(number, self.dtype).view(f"i{self.size}"))

    def round_number(self, number: float) -> float:
        """Return `number` in this format. One that would overflow or underflow stays finite and nonzero.

        So a guard such as `maximum(p, 1e-300)` keeps its effect.
        """
        if number and abs(number) < self.min_subnormal:
            return math.copysign(self.min_normal, number)
        if self.max_finite < abs(number) < math.inf:
            return math.copysign(self.max_finite, number)
        return float(self.dtype.type(number))

    def split_number(self, number: Fraction, count: int) -> list[float]:
        """Return `count` numbers of this format, largest first, whose exact sum is nearest to `number`."""
        first = self.round_number(float(number))
        return [first, *self.split_number(number - Fraction(first), count - 1)] if count > 1 else [first]


FLOAT64, FLOAT32 = FloatFormat(np.float64, "double"), FloatFormat(np.float32, "float")
