"""Multiplying an integer by a real number, in integers, as LiteRT does.

The number is multiplier * 2^(shift - 31). Products are int64, so nothing overflows.
"""

from collections.abc import Callable
from typing import NamedTuple

from samebits.formula import (
    F64,
    Value,
    bitcast,
    branch,
    cast,
    clamp,
    equal,
    f32,
    f64,
    fma,
    i32,
    i64,
    maximum,
    minimum,
    round_away,
    shortcut,
    where,
)
from samebits.formula.primitives import nearest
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


def estimate_double(
    x: Value, by: FixedPoint, ties_up: Value, zero_point: Value
) -> tuple[Value, Value]:
    """Where float32 can tell what double rounding comes to, as an 8-bit code; and that code.

    Together the two roundings are one floor, of the product plus a half, plus half a step of the
    first. That is taken away instead if x is negative and ties go away from zero.
    """
    unit, nudge = 2.0**16, where(by.shift < 0, power_of_two(by.shift - 1), 0)
    # In these units, five roundings move what does not saturate by less than 4.
    above, below = (
        f32((f64(zero_point) + 0.5 + own) * unit + 4)
        for own in (nudge, where(ties_up, nudge, -nudge))
    )
    slope = f32(f64(by.multiplier) * power_of_two(by.shift - 31) * unit)
    fixed = nearest(fma(f32(x), slope, branch(ties_up, above, where(x < 0, below, above))))
    return (fixed & 0xFFFF) > 7, fixed >> 16


ROUNDINGS: dict[str, Callable[[Value, FixedPoint], Value]] = {
    "double": rescale_double,
    "double-up": rescale_double_up,
    "single": rescale_single,
}
