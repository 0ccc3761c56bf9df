"""TensorFlow's FakeQuant operators, in float32.

Its kernels run with denormals flushed. `flush` stands only where that can change a result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from samebits.dialects.common import (
    ORDINARY_STEP,
    is_usable_scale,
    symmetric_range,
    unflushed,
    widened_until,
    with_zero,
)
from samebits.dialects.derived import masked
from samebits.dialects.dialect import Dialect, Gradient, Verified
from samebits.dialects.grid import Grid, RangeGrid
from samebits.formula import (
    Value,
    cast,
    clamp,
    equal,
    f32,
    floor,
    flush,
    maximum,
    minimum,
    round_away,
    shortcut,
    where,
)


class Nudged(NamedTuple):
    """The range, moved so that zero is exactly a code."""

    min: Value
    max: Value
    scale: Value
    inverse: Value
    zero_point: Value  # as one of the user's codes
    empty: Value  # the range was [0, 0], which maps everything to 0


def nudge(grid: RangeGrid) -> Nudged:
    # TensorFlow counts from 0, or from 1 for a narrow range. Signed codes are those, offset.
    offset = 1 << (grid.codes.bits - 1) if grid.codes.min < 0 else 0
    lowest, highest = grid.codes.min + offset, grid.codes.max + offset
    low, high = flush(f32(grid.min)), flush(f32(grid.max))
    width = flush(high - low)
    scale = flush(width / grid.codes.steps)
    inverse = flush(grid.codes.steps / width)
    zero_point = clamp(round_away(lowest - low / scale), lowest, highest)
    nudged_min = (lowest - zero_point) * scale
    nudged_max = (highest - zero_point) * scale
    empty = equal(low, 0) & equal(high, 0)
    return Nudged(nudged_min, nudged_max, scale, inverse, zero_point - offset, empty)


def usable(grid: RangeGrid) -> Value:
    nudged = nudge(grid)
    return is_usable_scale(nudged.scale) | nudged.empty


def measure(low: Value, high: Value, grid: Grid) -> RangeGrid:
    """FakeQuant measures nothing, and moves a range that misses zero, so zero is taken in."""
    low, high = with_zero(f32(low), f32(high))
    if grid.symmetric:
        low, high = symmetric_range(low, high, grid)
    return grid.range(
        *widened_until(lambda low, high: nudge(grid.range(low, high)).scale > 0, low, high)
    )


def inside(x: Value, grid: RangeGrid) -> Value:
    x, nudged = flush(f32(x)), nudge(grid)
    return ((x >= nudged.min) & (x <= nudged.max)) | nudged.empty


def pass_back(dy: Value, mask: Value, grid: Grid) -> Value:
    return masked(flush(f32(dy)), mask)


def learnable_gradient(dy: Value, x: Value, grid: RangeGrid, factor: Value) -> Gradient:
    dy, nudged = f32(dy), nudge(grid)
    below, above = flush(f32(x)) < nudged.min, flush(f32(x)) > nudged.max
    return Gradient(
        where(nudged.empty, dy, pass_back(dy, inside(x, grid), grid)),
        where(nudged.empty, 0, pass_back(dy, below, grid) * f32(factor)),
        where(nudged.empty, 0, pass_back(dy, above, grid) * f32(factor)),
    )


def dequantize(q: Value, grid: RangeGrid) -> Value:
    nudged = nudge(grid)
    return where(nudged.empty, 0, (f32(q) - nudged.zero_point) * nudged.scale)


@dataclass(frozen=True)
class FakeQuant:
    """The variants differ in the inverse of the scale, and in whether they use it on x."""

    inverse: Callable[[Nudged], Value]
    divides_per_tensor: bool
    learns_per_tensor: bool

    def steps(self, x: Value, grid: RangeGrid) -> Value:
        """The integer that is multiplied by the scale at the end. NaN stays NaN."""
        nudged = nudge(grid)
        inverse = self.inverse(nudged)
        clamped = maximum(nudged.min, minimum(nudged.max, flush(f32(x))))
        shifted = flush(clamped - nudged.min)
        divides = self.divides_per_tensor and not grid.per_channel
        scaled = shifted / nudged.scale if divides else shifted * inverse
        zero = floor(-nudged.min * inverse + 0.5)
        return floor(scaled - zero + 0.5)

    def fake_quantize(self, x: Value, grid: RangeGrid) -> Value:
        nudged = nudge(grid)
        y = self.steps(x, grid) * nudged.scale
        return shortcut(where(nudged.empty, 0, y), nudged.scale > ORDINARY_STEP, unflushed(y))

    def quantize(self, x: Value, grid: RangeGrid) -> Value:
        return self.steps(x, grid) + nudge(grid).zero_point

    def gradient(self, dy: Value, x: Value, grid: RangeGrid) -> Gradient:
        full = learnable_gradient(dy, x, grid, cast(1, dy.type))
        return full if grid.per_channel or self.learns_per_tensor else Gradient(full.dx)

    def dialect(self, name: str, description: str, *verified: Verified) -> Dialect:
        return Dialect(
            name=name,
            description=description,
            verified=verified,
            grid=RangeGrid,
            formulas={
                "quantize": self.quantize,
                "dequantize": dequantize,
                "measure": measure,
                "usable": usable,
                "fake_quantize": self.fake_quantize,
                "inside": inside,
                "pass_back": pass_back,
                "gradient": self.gradient,
                "learnable_gradient": learnable_gradient,
            },
            derived=("quantize", "dequantize", "calibrate"),
        )


LIVE = Verified("tensorflow 2.22.1", "live")

DIALECTS = (
    FakeQuant(lambda n: n.inverse, divides_per_tensor=False, learns_per_tensor=False).dialect(
        "tensorflow", "TensorFlow's FakeQuant: the Args and PerChannel operators", LIVE
    ),
    FakeQuant(lambda n: n.inverse, divides_per_tensor=True, learns_per_tensor=True).dialect(
        "tensorflow-vars", "TensorFlow's FakeQuant: the Vars operator, which divides", LIVE
    ),
    FakeQuant(
        lambda n: flush(1 / n.scale), divides_per_tensor=False, learns_per_tensor=True
    ).dialect(
        "tensorflow-patch",
        "FakeQuant as its device-independent patch left it, with 1 / scale throughout",
        Verified("tensorflow 2.8.4", "recording"),
    ),
)
