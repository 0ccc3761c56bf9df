"""gemmlowp's exp, logistic and tanh, in fixed point.

A number of `bits` bits is kept in an int32. Results lie from -1 to 1, and have no integer bits.
"""

import math
from dataclasses import dataclass

from samebits.dialects.fixed_point import shift_ties_away
from samebits.formula import Value, equal, i32, i64, where


@dataclass(frozen=True)
class Fractions:
    bits: int

    @property
    def one(self) -> int:
        """As near as a number without integer bits comes to it."""
        return (1 << self.bits - 1) - 1

    def constant(self, number: float, integer_bits: int = 0) -> int:
        return round(number * (1 << self.bits - 1 - integer_bits))

    def times(self, a: Value, b: Value | int) -> Value:
        """The doubled high half of the product, with ties going up."""
        wide = i64 if self.bits > 16 else i32
        return i32((wide(a) * wide(b) + 2 ** (self.bits - 2)) >> (self.bits - 1))

    def shifted(self, a: Value, count: int) -> Value:
        """To the left, saturating."""
        most = self.one >> count
        return where(a > most, self.one, where(a < -most, ~self.one, a << count))

    def exp(self, a: Value, integer_bits: int) -> Value:
        """For a <= 0: a series within each quarter, and a factor for each higher bit."""
        quarter = self.constant(0.25, integer_bits)
        within = (a & (quarter - 1)) - quarter
        x = self.shifted(within, integer_bits) + self.constant(1 / 8)
        square = self.times(x, x)
        higher = shift_ties_away(self.times(square, square), i32(2)) + self.times(square, x)
        series = x + shift_ties_away(self.times(higher, self.constant(1 / 3)) + square, i32(1))
        middle = self.constant(math.exp(-1 / 8))
        change = self.times(series, middle)
        power = where(change > self.one - middle, self.one, change + middle)
        for bit in range(integer_bits + 2):
            smaller = self.times(power, self.constant(math.exp(-(2.0**bit) / 4)))
            power = where(equal((within - a) & (quarter << bit), 0), power, smaller)
        return where(equal(a, 0), self.one, power)

    def _two_over_one_plus(self, a: Value) -> Value:
        """With two integer bits, by three of Newton's steps."""
        half_sum = (a >> 1) + self.constant(0.5)
        x = self.times(half_sum, self.constant(-32 / 17, 2)) + self.constant(48 / 17, 2)
        for _ in range(3):
            x += self.shifted(self.times(x, self.constant(1, 2) - self.times(half_sum, x)), 2)
        return x

    def one_over_one_plus(self, a: Value) -> Value:
        return self.shifted(self._two_over_one_plus(a), 1)

    def logistic(self, a: Value, integer_bits: int) -> Value:
        upper = self.one_over_one_plus(self.exp(-abs(a), integer_bits))
        return where(equal(a, 0), self.constant(0.5), where(a > 0, upper, self.one - upper))

    def tanh(self, a: Value, integer_bits: int) -> Value:
        ratio = self._two_over_one_plus(self.exp(-abs(a), integer_bits + 1))
        size = self.shifted(ratio - self.constant(1, 2), 2)
        return where(equal(a, 0), 0, where(a < 0, -size, size))


Q15, Q31 = Fractions(16), Fractions(32)
