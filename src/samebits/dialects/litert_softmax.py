"""Softmax in LiteRT and in TensorFlow Lite Micro."""

from collections.abc import Callable
from functools import cache

import numpy as np

from samebits.dialects import libm
from samebits.dialects.fixed_point import (
    binary_exponent,
    product,
    quantize_multiplier,
    rescale_double,
    shift_ties_away,
    shift_ties_up,
)
from samebits.dialects.gemmlowp import Q15, Q31
from samebits.dialects.grid import AffineGrid
from samebits.dialects.litert_grids import is_8_bit, wide_scale
from samebits.dialects.window import Window, below_highest, whole_sum
from samebits.formula import (
    F32,
    F64,
    Value,
    clamp,
    f32,
    f64,
    i32,
    i64,
    lookup,
    maximum,
    minimum,
    round_away,
    trunc,
    where,
)
from samebits.formula.primitives import summed
from samebits.formula.types import Array, Type


def _in_fixed_point(
    q: Value, source: AffineGrid, grid: AffineGrid, window: Window, beta: float
) -> Value:
    """The result's grid is taken to run from 0 to 1, whatever it is."""
    ratio = quantize_multiplier(minimum(f64(f32(beta)) * wide_scale(source) * 2**26, 2**31 - 1))
    below = below_highest(q)
    x = i32(product(-below, ratio, ratio.shift))
    power = where(below > i32(31 << 26) >> maximum(ratio.shift, 0), 0, Q31.exp(x, 5))
    total = whole_sum(i32(shift_ties_up(i64(power), i32(12))), window.size << 19)
    exponent = binary_exponent(f64(total))
    inverse = Q31.one_over_one_plus(i32(i64(total) << 31 - exponent) & Q31.one)
    storage = np.iinfo(grid.codes.storage)
    return (
        shift_ties_away(i64(Q31.times(power, inverse)), exponent + 12 - storage.bits) + storage.min
    )


def _in_floats(q: Value, source: AffineGrid, grid: AffineGrid, beta: float) -> Value:
    power = libm.expf(f32(below_highest(q)) * (-f32(source.scale) * beta))
    total = summed(power)
    inverse = 1 / (total * f32(grid.scale))
    scaled = power * inverse
    if grid.codes.storage.kind == "u":
        return trunc(scaled + 0.5)
    return round_away(scaled) + f32(grid.zero_point)


def _one_over_one_plus(x: Array) -> Array:
    return np.asarray(1 / (1 + x))


@cache
def _table(function: Callable[[Array], Array], low: int, high: int, real: Type) -> Array:
    """513 samples, each lowered by half of what a line to the next one would add."""

    def nearest(x: Array) -> Array:
        rounded: Array = np.trunc(x + np.copysign(0.5, x.astype(F64)))
        return rounded.astype(real)

    def sampled(x: Array) -> Array:
        exact = function(x.astype(F64)).astype(real) if function is np.exp else function(x)
        return np.asarray(exact * (2**16 / (unit * 32767 + unit * 32768)))

    unit, span = real.type(2) / 65535, real.type(high - low) / 65535 * 65535
    step = span / 512
    x = np.arange(513, dtype=real) * step - span * (low < 0)
    samples, middles = sampled(x), sampled(x[:-1] + step / 2)
    excess = nearest((samples[1:] + nearest(samples[:-1])) / 2) - nearest(middles)
    table = nearest(samples) - np.append(nearest(excess / 2), 0)
    return np.asarray(np.minimum(table, Q15.one), np.int32)


def _interpolated(table: Array, place: Value) -> Value:
    place = clamp(place, 0, 65535)
    below, above = lookup(table, place >> 7), lookup(table, (place >> 7) + 1)
    return below + shift_ties_up((above - below) * (place & 127), i32(7))


def _of_int16(q: Value, source: AffineGrid, window: Window, beta: float, real: Type) -> Value:
    """From two tables, which are made in the type `real`: exp from -10 to 0, and 1 / (1 + x)."""
    ratio = quantize_multiplier(wide_scale(source) * f64(f32(beta)) / (10 / 65535))
    x = i32(maximum(rescale_double(-below_highest(q), ratio), -65535))
    power = _interpolated(_table(np.exp, -10, 0, real), x + 65535)
    total = whole_sum(power, window.size << 15)
    exponent = binary_exponent(f64(total))
    fraction = i32(shift_ties_up(i64(total) << 16, exponent)) - 2**16
    inverse = _interpolated(_table(_one_over_one_plus, 0, 1, real), fraction)
    return shift_ties_up(power * inverse, minimum(exponent, 31))


def softmax(q: Value, source: AffineGrid, grid: AffineGrid, window: Window, beta: float) -> Value:
    if is_8_bit(source):
        return _in_fixed_point(q, source, grid, window, beta)
    return _of_int16(q, source, window, beta, F64)


def softmax_optimized(
    q: Value, source: AffineGrid, grid: AffineGrid, window: Window, beta: float
) -> Value:
    if is_8_bit(source):
        return _in_floats(q, source, grid, beta)
    return softmax(q, source, grid, window, beta)


def softmax_micro(
    q: Value, source: AffineGrid, grid: AffineGrid, window: Window, beta: float
) -> Value:
    if is_8_bit(source):
        return _in_fixed_point(q, source, grid, window, beta)
    return _of_int16(q, source, window, beta, F32)
