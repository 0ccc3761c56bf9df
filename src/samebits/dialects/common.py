"""Pieces of arithmetic that several runtimes share."""

from collections.abc import Callable

from samebits.dialects.grid import AffineGrid, Grid
from samebits.formats import Format, Int
from samebits.formula import (
    F32,
    F64,
    FLOATS,
    Value,
    cast,
    f32,
    f64,
    is_finite,
    is_nan,
    maximum,
    minimum,
    saturate,
    where,
)
from samebits.formula.graph import bypassed
from samebits.formula.op import Op
from samebits.formula.types import I32, I64, U64
from samebits.formula.value import Level

ORDINARY_STEP = 2.0**-60


def steps_from_zero(q: Value, grid: AffineGrid) -> Value:
    """q - zero_point with no overflow, in a float type that is exact up to 53 bits."""
    zero = grid.zero_point
    if q.type in FLOATS:
        return q - cast(zero, q.type)
    size = max(q.type.itemsize, grid.codes.storage.itemsize)
    if size < 8 or zero.type in FLOATS:
        wide = F32 if size <= 2 else F64
        return cast(q, wide) - cast(zero, wide)
    wide = U64 if grid.codes.storage == U64 else I64
    q, zero = cast(q, wide), cast(zero, wide)
    distance = f64(cast(maximum(q, zero) - minimum(q, zero), U64))
    return where(q < zero, -distance, distance)


def dequantize_in_float32(q: Value, grid: AffineGrid) -> Value:
    return f32(steps_from_zero(q, grid)) * f32(grid.scale)


def times_scale(q: Value, grid: AffineGrid) -> Value:
    return f32(q) * f32(grid.scale)


def middle_code(codes: Format) -> int:
    """0 for int4, and 8 for uint4."""
    return int((codes.min + codes.max + 1) / 2)


def replace_nan(code: Value, code_of_zero: Value) -> Value:
    return where(is_nan(code), code_of_zero, code)


def as_zero_point(code: Value, codes: Format) -> Value:
    """A rounded code as the integer type that measured zero points have."""
    storage = I32 if codes.storage.itemsize < 4 else codes.storage
    return saturate(code, Int(int(codes.min), int(codes.max), storage))


def is_usable_scale(scale: Value) -> Value:
    return (scale > 0) & is_finite(scale)


def unflushed(value: Value) -> Value:
    """Without flushing any element, which changes no code of a step above ORDINARY_STEP."""
    return bypassed((value,), lambda step: step.op is Op.FLUSH and step.level == Level.ELEMENT, 0)[
        0
    ]


def with_zero(low: Value, high: Value) -> tuple[Value, Value]:
    return minimum(low, 0), maximum(high, 0)


def peak_of(low: Value, high: Value) -> Value:
    return maximum(abs(low), abs(high))


def symmetric_range(low: Value, high: Value, grid: Grid) -> tuple[Value, Value]:
    """The least range around the data that has zero on the middle code, rounded up."""
    above = max(grid.codes.steps // 2, 1)
    ratio = -above / max(grid.codes.steps - above, 1)
    return minimum(low, high / ratio), maximum(high, low * ratio)


def widened_until(
    usable: Callable[[Value, Value], Value], low: Value, high: Value
) -> tuple[Value, Value]:
    """The measured range; failing that, the range with zero in it; failing that, [0, 1]."""
    wider_low, wider_high = with_zero(low, high)
    # A range too wide for floats is the caller's error to report, not one to replace.
    keep = usable(low, high) | ~is_finite(high - low)
    widen = usable(wider_low, wider_high)
    return (
        where(keep, low, where(widen, wider_low, 0)),
        where(keep, high, where(widen, wider_high, 1)),
    )
