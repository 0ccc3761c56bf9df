"""Pooling, mean and concatenation in LiteRT."""

from samebits.dialects.fixed_point import (
    FixedPoint,
    quantize_multiplier,
    rescale_double,
    rescale_double_up,
)
from samebits.dialects.grid import AffineGrid
from samebits.dialects.litert_grids import is_8_bit, steps, wide_scale
from samebits.dialects.window import Window, code_sum, whole_sum
from samebits.formula import (
    F32,
    F64,
    Value,
    cast,
    copysign,
    f32,
    f64,
    i32,
    i64,
    minimum,
    rint,
    round_away,
    where,
)
from samebits.formula.sums import CHANNEL


def average_pool(q: Value, source: AffineGrid, grid: AffineGrid, window: Window) -> Value:
    """Of the codes themselves: the result's grid is taken to be the input's."""
    reach = window.size << (8 * q.type.itemsize)
    real = F32 if reach < 2**23 else F64  # so that it rounds as the runtime's integers do
    count = cast(window.count, real)
    total = cast(whole_sum(steps(q, source), reach), real) + count * cast(source.zero_point, real)
    average = total / count
    return round_away(average)


def mean(q: Value, source: AffineGrid, grid: AffineGrid, window: Window) -> Value:
    """The multiplier is raised as far as it can be, and then divided by the count."""
    ratio = quantize_multiplier(wide_scale(source) / wide_scale(grid))
    raised = minimum(window.size.bit_length() - 1, 31 + ratio.shift)
    multiplier = i32(f64(i64(ratio.multiplier) << i64(raised)) / window.size)
    total = i32(code_sum(q, window)) - window.count * i32(source.zero_point)
    scaled = rescale_double(total, FixedPoint(multiplier, ratio.shift - raised))
    return scaled + i64(grid.zero_point)


def mean_optimized(q: Value, source: AffineGrid, grid: AffineGrid, window: Window) -> Value:
    """Over an image, the zero point is scaled apart, and the last channels round in their way."""
    if window.channels is None or not is_8_bit(source):
        return mean(q, source, grid, window)
    zero = f32(source.zero_point) * f32(source.scale) / f32(grid.scale)
    bias = i32(grid.zero_point) - i32(zero + copysign(0.5, zero))
    ratio = quantize_multiplier(f64(f32(source.scale) / (window.size * f32(grid.scale))))
    total = code_sum(q, window)
    scaled = rescale_double_up(total, ratio)
    if window.channels % 16:
        scaled = where(window.channels & -16 > CHANNEL, scaled, rescale_double(total, ratio))
    return scaled + i64(bias)


def mean_xnnpack(q: Value, source: AffineGrid, grid: AffineGrid, window: Window) -> Value:
    if not is_8_bit(source):
        return mean(q, source, grid, window)
    ratio = f32(source.scale) / f32(grid.scale) * (1 / f32(window.size))
    offset = f32(grid.zero_point) - f32(window.count * i32(source.zero_point)) * ratio
    total = code_sum(q, window)
    shifted = f32(total) * ratio + offset
    return rint(shifted)


def concatenate(q: Value, source: AffineGrid, grid: AffineGrid) -> Value:
    """Only uint8 is rescaled."""
    if q.type.kind != "u":
        return q
    ratio = f32(source.scale) * (1 / f32(grid.scale))
    scaled = f32(q) * ratio - f32(source.zero_point) * ratio
    return round_away(scaled) + f32(grid.zero_point)
