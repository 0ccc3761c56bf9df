"""TensorFlow's QuantizeAndDequantize, in the tensor's own type, with denormals flushed."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from samebits.dialects.common import ORDINARY_STEP, unflushed, widened_until
from samebits.dialects.derived import masked
from samebits.dialects.dialect import Dialect, Gradient, Verified
from samebits.dialects.grid import Grid, RangeGrid
from samebits.formula import (
    F32,
    F64,
    Value,
    cast,
    f32,
    floor,
    flush,
    maximum,
    minimum,
    rint,
    shortcut,
    where,
    widen,
)
from samebits.formula.types import BOOL

Rounding = Callable[[Value], Value]


class Adjusted(NamedTuple):
    """The range, with one end moved so that zero is code 0."""

    min: Value
    max: Value
    scale: Value  # codes per unit
    step: Value


def bounds(grid: RangeGrid) -> tuple[Value, Value]:
    type = F64 if grid.real == F64 else F32
    return flush(cast(grid.min, type)), flush(cast(grid.max, type))


def adjust(grid: RangeGrid) -> Adjusted:
    low, high = bounds(grid)
    lowest, highest = cast(grid.codes.min, low.type), cast(grid.codes.max, low.type)
    unbounded = float(np.finfo(low.type).max)
    from_low = where(lowest * low > 0, flush(lowest / low), unbounded)
    from_high = where(highest * high > 0, flush(highest / high), unbounded)
    by_low = from_low < from_high
    scale = where(by_low, from_low, from_high)
    step = flush(where(by_low, low / lowest, high / highest))
    adjusted_min = where(by_low, low, lowest * step)
    adjusted_max = where(by_low, highest * step, high)
    return Adjusted(adjusted_min, adjusted_max, scale, step)


def half_up(scaled: Value) -> Value:
    # The sum is rounded first, so 0.49999997 gives 1.
    return floor(scaled + 0.5)


def quantize(rounding: Rounding, x: Value, grid: RangeGrid) -> Value:
    x, adjusted = flush(widen(x)), adjust(grid)
    clamped = x if grid.measured else maximum(adjusted.min, minimum(adjusted.max, x))
    scaled = clamped * adjusted.scale
    return rounding(scaled)


def dequantize(q: Value, grid: RangeGrid) -> Value:
    step = adjust(grid).step
    return cast(q, step.type) * step


def fake_quantize(rounding: Rounding, x: Value, grid: RangeGrid) -> Value:
    y = dequantize(quantize(rounding, x, grid), grid)
    adjusted = adjust(grid)
    # At an end that is zero, flushing decides the sign of the result.
    spans_zero = (adjusted.min < 0) & (adjusted.max > 0) | grid.measured
    return (
        shortcut(y, spans_zero & (adjusted.scale < 1 / ORDINARY_STEP), unflushed(y))
        if grid.codes.min < 0
        else y
    )


def measure(low: Value, high: Value, grid: Grid) -> RangeGrid:
    """The data's own range. The grid is symmetric about zero whether or not that is asked for."""
    return grid.range(
        *widened_until(lambda low, high: flush(maximum(abs(low), abs(high))) > 0, low, high)
    )


def inside(x: Value, grid: RangeGrid) -> Value:
    """By the bounds as passed, not as adjusted."""
    if grid.measured:
        return cast(True, BOOL)
    x, (low, high) = flush(widen(x)), bounds(grid)
    return (x >= low) & (x <= high)


def pass_back(dy: Value, mask: Value, grid: Grid) -> Value:
    return dy if grid.measured else masked(flush(widen(dy)), mask)


def gradient(dy: Value, x: Value, grid: RangeGrid) -> Gradient:
    return Gradient(pass_back(dy, inside(x, grid), grid), f32(0), f32(0))


def _dialect(name: str, description: str, rounding: Rounding) -> Dialect:
    return Dialect(
        name=name,
        description=description,
        verified=(Verified("tensorflow 2.22.1", "live"),),
        grid=RangeGrid,
        formulas={
            "quantize": partial(quantize, rounding),
            "dequantize": dequantize,
            "measure": measure,
            "fake_quantize": partial(fake_quantize, rounding),
            "inside": inside,
            "pass_back": pass_back,
            "gradient": gradient,
            "learnable_gradient": lambda dy, x, grid, factor: gradient(dy, x, grid),
        },
        derived=("quantize", "dequantize"),
    )


DIALECTS = (
    _dialect("tensorflow-qdq", "TensorFlow's QuantizeAndDequantize, ties to even", rint),
    _dialect("tensorflow-qdq-half-up", "TensorFlow's QuantizeAndDequantize, ties up", half_up),
)
