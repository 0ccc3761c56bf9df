"""What formulas are written with, beyond the operators of `Value`.

Floats round to nearest, ties to even, and keep denormals. Integers wrap.
"""

from typing import Protocol

import numpy as np

from samebits.formula.op import Op
from samebits.formula.types import (
    BOOL,
    F16,
    F32,
    F64,
    FLOATS,
    HALVES,
    I16,
    I32,
    I64,
    SMALL_FLOATS,
    Array,
    Type,
)
from samebits.formula.value import Level, Operand, Value, alike, constant, node, step

# From 2^23 to 2^24 the float32s are the integers, so adding this rounds a small number to one,
# and leaves it in the low bits.
ROUNDER = 1.5 * 2**23


class Limits(Protocol):
    """A range of integers, and the type that they are kept in."""

    @property
    def min(self) -> float: ...
    @property
    def max(self) -> float: ...
    @property
    def storage(self) -> Type: ...


def cast(value: Operand, type: Type) -> Value:
    """Convert. A float becomes an integer by truncating and saturating, and NaN becomes 0.

    Narrower floats are reached by way of float32, as in every runtime. Those of one byte saturate,
    and NaN becomes 0 in one that has none.
    """
    if not isinstance(value, Value):
        return constant(value, type)
    if value.type == type:
        return value
    if type == BOOL:
        return ~equal(value, 0)
    if value.type == BOOL:
        return where(value, constant(1, type), 0)
    ends = (value.type, type)
    if F32 not in ends and any(end in HALVES or end in SMALL_FLOATS for end in ends):
        return cast(f32(value), type)
    if value.type in FLOATS and type not in FLOATS and type not in SMALL_FLOATS:
        own = np.iinfo(type)
        return _saturated(where(is_nan(value), 0, value), own.min, own.max, type)
    return node(Op.CAST, type, value)


def f16(value: Operand) -> Value:
    return cast(value, F16)


def f32(value: Operand) -> Value:
    return cast(value, F32)


def f64(value: Operand) -> Value:
    return cast(value, F64)


def i32(value: Operand) -> Value:
    return cast(value, I32)


def i64(value: Operand) -> Value:
    return cast(value, I64)


def widen(value: Value) -> Value:
    """float64 stays as it is; the other floats become float32."""
    return value if value.type == F64 else f32(value)


def bitcast(value: Value, type: Type) -> Value:
    if value.type.itemsize != type.itemsize or BOOL in (value.type, type):
        raise TypeError(f"bitcast needs number types of one size, not {value.type} and {type}.")
    return node(Op.BITCAST, type, value)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c in float32, rounded once. No other product is ever fused with a sum."""
    return step(Op.FMA, a, b, c, takes=(F32,))


def sqrt(value: Value) -> Value:
    return step(Op.SQRT, value, takes=(F32, F64))


def rint(value: Value) -> Value:
    """The nearest integer; ties go to even."""
    return step(Op.RINT, value, takes=(F32, F64))


def nearest(value: Value) -> Value:
    """For shortcuts: a float32 as the nearest int32. Past those, it is either end of them."""
    return node(Op.TO_NEAREST, I32, value)


def round_away(value: Value) -> Value:
    """The nearest integer; ties go away from zero, as with C's round."""
    return step(Op.ROUND_AWAY, value, takes=(F32, F64))


def floor(value: Value) -> Value:
    return step(Op.FLOOR, value, takes=(F32, F64))


def trunc(value: Value) -> Value:
    return step(Op.TRUNC, value, takes=(F32, F64))


def copysign(magnitude: Operand, sign: Operand) -> Value:
    return step(Op.COPYSIGN, magnitude, sign, takes=(F32, F64))


def minimum(a: Operand, b: Operand) -> Value:
    """a if a < b, else b. So NaN on either side, or zeros of both signs, give b."""
    return step(Op.MIN, a, b)


def maximum(a: Operand, b: Operand) -> Value:
    """a if a > b, else b. So NaN on either side, or zeros of both signs, give b."""
    return step(Op.MAX, a, b)


def clamp(value: Operand, low: Operand, high: Operand) -> Value:
    """NaN gives `low`."""
    return minimum(maximum(value, low), high)


def equal(a: Operand, b: Operand) -> Value:
    return step(Op.EQ, a, b, gives=BOOL)


def is_nan(value: Value) -> Value:
    return ~equal(value, value)


def is_finite(value: Value) -> Value:
    return abs(widen(value)) < np.inf


def where(condition: Value, a: Operand, b: Operand) -> Value:
    if not isinstance(condition, Value) or condition.type != BOOL:
        raise TypeError("where needs a comparison first. For ==, write equal(a, b).")
    chosen, other = alike(a, b)
    return node(Op.WHERE, chosen.type, condition, chosen, other)


def branch(condition: Value, a: Operand, b: Operand) -> Value:
    """As `where`, for costly alternatives: per tensor, only the chosen one is computed."""
    chosen = where(condition, a, b)
    return node(Op.BRANCH, chosen.type, *chosen.args)


def shortcut(exact: Value, valid: Value, cheap: Value) -> Value:
    """`exact`, with a promise that `cheap` has the same bits wherever `valid` holds.

    A kernel takes it where it holds for a whole vector. The interpreter never does, so
    comparing the two tests the promise.
    """
    return node(Op.SHORTCUT, exact.type, *where(valid, cheap, exact).args)


def lookup(table: Array, index: Value) -> Value:
    """An entry of a constant table. An index beyond either end gives the entry there."""
    inside = clamp(i32(index), 0, len(table) - 1)
    return node(Op.LOOKUP, table.dtype, inside, label=table.tobytes())


def flush(value: Value) -> Value:
    """A denormal becomes the zero of its sign."""
    return step(Op.FLUSH, value, takes=(F32, F64))


def saturate(value: Value, codes: Limits) -> Value:
    """Clamp to the codes, truncate, and convert to their storage. NaN gives the lowest."""
    return _saturated(value, int(codes.min), int(codes.max), codes.storage)


def _saturated(value: Value, least: int, greatest: int, storage: Type) -> Value:
    if value.type not in FLOATS:
        own = np.iinfo(value.type)
        low, high = (min(max(end, own.min), own.max) for end in (least, greatest))
        return cast(clamp(value, low, high), storage)
    # float32 cannot hold 2^31 - 1, so clamp to the floats just inside and mend the ends after.
    low, high = _inward(least, value.type, np.inf), _inward(greatest, value.type, -np.inf)
    fits_int32 = least >= -(2**31) and greatest < 2**31
    whole = node(Op.TO_INTEGER, I32 if fits_int32 else storage, clamp(value, low, high))
    if low != least:
        whole = where(value >= low, whole, least)
    if high != greatest:
        whole = where(value > high, greatest, whole)
    return cast(whole, storage)


def _inward(end: int, type: Type, direction: float) -> int:
    nearest = type.type(end)
    outside = int(nearest) < end if direction > 0 else int(nearest) > end
    return int(np.nextafter(nearest, type.type(direction)) if outside else nearest)


def lowest(value: Value, level: Level = Level.GROUP) -> Value:
    """The least of each group, or of the tensor, skipping NaN: +inf if nothing is left."""
    return node(Op.LOWEST, value.type, value, level=level)


def highest(value: Value, level: Level = Level.GROUP) -> Value:
    """The greatest of each group, or of the tensor, skipping NaN: -inf if nothing is left."""
    return node(Op.HIGHEST, value.type, value, level=level)


def peak(value: Value, level: Level = Level.GROUP) -> Value:
    """The greatest size, as a float32: NaN if any is, and 0 if there are none."""
    own, bits = (value, I16) if value.type in HALVES else (f32(value), I32)
    sizes = bitcast(own, bits) & np.iinfo(bits).max  # as integers they rise, and NaN is last
    return f32(bitcast(maximum(highest(sizes, level), 0), own.type))


def total(value: Value, level: Level = Level.GROUP) -> Value:
    """The float64 sum of each group, in one order on every target, or of the groups' values."""
    if level == Level.UNIFORM and value.level == Level.ELEMENT:
        value = total(value)
    return node(Op.TOTAL, F64, f64(value), level=level)


def summed(value: Value) -> Value:
    """The sum of a window, in its own type, from its first element to its last."""
    return node(Op.SUM, value.type, value, level=Level.GROUP)


def repeat(value: Value, level: Level) -> Value:
    """The same number, once for each group or element."""
    return value if value.level == level else node(Op.REPEAT, value.type, value, level=level)
