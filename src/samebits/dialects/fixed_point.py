"""Multiplying an integer by a real number, in integers, as LiteRT does.

The number is multiplier * 2^(shift - 31). Products are int64, so nothing overflows.
"""

from collections.abc import Callable
from typing import NamedTuple

from samebits.formula import (
    F64,
    Value,
    bitcast,
    cast,
    clamp,
    equal,
    i32,
    i64,
    maximum,
    minimum,
    round_away,
    shortcut,
    where,
)
from samebits.formula.types import I64


class FixedPoint(NamedTuple):
    multiplier: Value
    shift: Value


Product = Callable[[Value, FixedPoint, Value], Value]


def binary_exponent(real: Value) -> Value:
    """floor(log2 |real|) of a normal float64."""
    return ((bitcast(real, I64) >> 52) & 0x7FF) - 1023


def power_of_two(exponent: Value) -> Value:
    return bitcast((i64(exponent) + 1023) << 52, F64)


def quantize_multiplier(real: Value) -> FixedPoint:
    shift = binary_exponent(real) + 1
    multiplier = round_away(real * power_of_two(minimum(31 - shift, 1023)))
    carried = equal(multiplier, 2**31)
    multiplier, shift = where(carried, 2**30, multiplier), where(carried, shift + 1, shift)
    vanishes = shift < -31
    return FixedPoint(where(vanishes, 0, i32(multiplier)), where(vanishes, 0, i32(shift)))


def shift_ties_up(value: Value, count: Value) -> Value:
    return (value + _half(count, value)) >> cast(count, value.type)


def shift_ties_away(value: Value, count: Value) -> Value:
    half = _half(count, value)
    return (value + where(value < 0, maximum(half - 1, 0), half)) >> cast(count, value.type)


def _half(count: Value, like: Value) -> Value:
    return (cast(1, like.type) << cast(count, like.type)) >> 1


def product(x: Value, by: FixedPoint, shift: Value) -> Value:
    """x * multiplier * 2^(shift - 31), with ties going up."""
    return shift_ties_up(i64(x) * i64(by.multiplier), 31 - minimum(i64(shift), 31))


def small_product(x: Value, by: FixedPoint, shift: Value) -> Value:
    """The same in int32, for |x| < 2^15 and shift < 15. The multiplier is taken in halves."""
    upper, lower = by.multiplier >> 16, by.multiplier & 0xFFFF
    return shift_ties_up(x * upper + (x * lower >> 16), 15 - shift)


def rescale_single(x: Value, by: FixedPoint, multiply: Product = product) -> Value:
    return multiply(x, by, by.shift)


def rescale_double(x: Value, by: FixedPoint, multiply: Product = product) -> Value:
    """The high half of the product is rounded, ties up; then the shift is, ties away from zero."""
    high = multiply(x, by, maximum(by.shift, 0))
    return shift_ties_away(high, maximum(-by.shift, 0))


def rescale_double_up(x: Value, by: FixedPoint, multiply: Product = product) -> Value:
    high = multiply(x, by, maximum(by.shift, 0))
    return shift_ties_up(high, maximum(-by.shift, 0))


def rescale_small(rescale: Callable[..., Value], x: Value, by: FixedPoint) -> Value:
    """For |x| < 2^9, saturated far beyond any 16-bit code. It seldom needs 64 bits."""
    wide = i32(clamp(rescale(x, by), -(2**30), 2**30))
    return shortcut(wide, (by.shift < 15) & (by.shift > -31), rescale(x, by, small_product))


ROUNDINGS: dict[str, Callable[[Value, FixedPoint], Value]] = {
    "double": rescale_double,
    "double-up": rescale_double_up,
    "single": rescale_single,
}
