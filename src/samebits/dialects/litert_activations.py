"""The activations of LiteRT and of TensorFlow Lite Micro."""

import math
from collections.abc import Callable

import numpy as np

from samebits.dialects import libm
from samebits.dialects.common import dequantize_in_float32
from samebits.dialects.fixed_point import (
    FixedPoint,
    binary_exponent,
    power_of_two,
    quantize_multiplier,
    rescale_double,
    shift_ties_away,
    shift_ties_up,
)
from samebits.dialects.gemmlowp import Q15, Q31
from samebits.dialects.grid import AffineGrid
from samebits.dialects.litert_grids import is_8_bit, power_of, steps, wide_scale
from samebits.formula import (
    F32,
    F64,
    Value,
    branch,
    cast,
    clamp,
    equal,
    f32,
    f64,
    i32,
    i64,
    lookup,
    maximum,
    minimum,
    rint,
    round_away,
    saturate,
    where,
)
from samebits.formula.types import Array, Type


def _logistic_table() -> Array:
    """In steps of 1/24. Each entry is raised by half of what a line to the next one would miss."""
    here, halfway, following = 2**16 / (1 + np.exp(-(np.arange(256) + np.c_[[0, 0.5, 1]]) / 24))
    table = np.rint(here + (halfway - (here + following) / 2) / 2)
    return np.append(table[:-1], 2**16 - 1).astype(np.int32)


_LOGISTIC = _logistic_table()


def _in_floats(
    function: Callable[[Value], Value], q: Value, source: AffineGrid, grid: AffineGrid
) -> Value:
    real = function(dequantize_in_float32(q, source))
    inverse = 1 / f32(grid.scale)
    scaled = real * inverse
    return round_away(scaled) + f32(grid.zero_point)


def _in_xnnpack(
    function: Callable[[Value], Value], q: Value, source: AffineGrid, grid: AffineGrid
) -> Value:
    real = function(dequantize_in_float32(q, source))
    inverse = 1 / f32(grid.scale)
    shifted = real * inverse + f32(grid.zero_point)
    return rint(shifted)


def _is_power(source: AffineGrid, *exponents: int) -> tuple[Value, Value]:
    """The scale's exponent, and whether the scale counts as one of these powers of two."""
    exponent, is_near = power_of(source)
    return exponent, is_near & (exponent >= min(exponents)) & (exponent <= max(exponents))


def _interpolated(q: Value, source: AffineGrid, bits: int, *exponents: int) -> tuple[Value, Value]:
    """An int16's place in the table, with `bits` fraction bits, and the value at its magnitude."""
    exponent, is_power = _is_power(source, *exponents)
    ratio = where(is_power, power_of_two(exponent), wide_scale(source)) * (3 * 4096)
    shift = clamp(14 - binary_exponent(ratio * (32768 / 32767) * (1 - 2**-50)), 0, 30)
    place = shift_ties_up(i32(q) * i32(ratio * power_of_two(shift)), shift)
    entry, fraction = abs(place) >> bits, abs(place) & (2**bits - 1)
    below, above = lookup(_LOGISTIC, entry), lookup(_LOGISTIC, entry + 1)
    return place, (below << bits) + fraction * (above - below)


def logistic(q: Value, source: AffineGrid, grid: AffineGrid) -> Value:
    if is_8_bit(source):
        return _in_floats(lambda x: 1 / (1 + libm.expf(-x)), q, source, grid)
    place, upper = _interpolated(q, source, 9, -12)
    upper = where(abs(place) >> 9 >= 255, 0x7FFF << 10, upper)
    return shift_ties_up(where(place >= 0, upper, 2**25 - 1 - upper), i32(10))


def tanh(q: Value, source: AffineGrid, grid: AffineGrid) -> Value:
    if is_8_bit(source):
        return _in_floats(libm.tanhf, q, source, grid)
    place, upper = _interpolated(q, source, 8, -12, -11)
    return shift_ties_up(where(place >= 0, upper - 2**23, 2**23 - 1 - upper), i32(8))


def logistic_optimized(q: Value, source: AffineGrid, grid: AffineGrid) -> Value:
    code = logistic(q, source, grid)
    if is_8_bit(source):
        return code
    return branch(_is_power(source, -12)[1], Q15.logistic(i32(q), 3), code)


def tanh_optimized(q: Value, source: AffineGrid, grid: AffineGrid) -> Value:
    code = tanh(q, source, grid)
    if is_8_bit(source):
        return code
    exponent, is_power = _is_power(source, -12, -11)
    x = where(equal(exponent, -11), Q15.shifted(i32(q), 1), i32(q))
    return branch(is_power, Q15.tanh(x, 3), code)


def _logistic_in_float64(x: Value) -> Value:
    power = libm.exp(f64(x))
    return f32(power / (1 + power))


def logistic_xnnpack(q: Value, source: AffineGrid, grid: AffineGrid) -> Value:
    if not is_8_bit(source):
        return logistic_optimized(q, source, grid)
    return _in_xnnpack(_logistic_in_float64, q, source, grid)


def tanh_xnnpack(q: Value, source: AffineGrid, grid: AffineGrid) -> Value:
    if not is_8_bit(source):
        return tanh_optimized(q, source, grid)
    return _in_xnnpack(libm.tanhf, q, source, grid)


def _in_fixed_point(
    function: Callable[[Value, int], Value], bits: int, lowest: int, q: Value, source: AffineGrid
) -> Value:
    """With four integer bits in, and `bits` fraction bits out, above `lowest`."""
    ratio = quantize_multiplier(wide_scale(source) * 2**27)
    radius = i32(i64(15 << 27) >> i64(clamp(ratio.shift, 0, 63)))
    x = steps(q, source)
    real = function(i32(rescale_double(x, ratio)), 4)
    code = i32(shift_ties_away(i64(real), i32(31 - bits))) + lowest
    return where(x <= -radius, -128, where(x >= radius, 127, code))


def logistic_micro(q: Value, source: AffineGrid, grid: AffineGrid) -> Value:
    if not is_8_bit(source):
        return logistic(q, source, grid)
    return _in_fixed_point(Q31.logistic, 8, -128, q, source)


def tanh_micro(q: Value, source: AffineGrid, grid: AffineGrid) -> Value:
    return _in_fixed_point(Q31.tanh, 7, 0, q, source) if is_8_bit(source) else tanh(q, source, grid)


def _short_multiplier(ratio: Value) -> FixedPoint:
    multiplier, shift = quantize_multiplier(f64(ratio))
    return FixedPoint(minimum((multiplier >> 15) + 1 >> 1, Q15.one), maximum(shift, -30))


def hard_swish(q: Value, source: AffineGrid, grid: AffineGrid) -> Value:
    """x times a gate that rises from 0 at -3 to 1 at 3, all in 16 bits."""
    x, step = steps(q, source) << 7, f32(source.scale) / 128
    to_output, to_gate = (_short_multiplier(step / to) for to in (f32(grid.scale), 3 / 32768))
    raised = clamp(x << clamp(to_gate.shift - 1, 0, 15), ~Q15.one, Q15.one)
    thirds = Q15.times(raised, to_gate.multiplier)
    thirds = where(
        to_gate.shift > 0, Q15.shifted(thirds, 1), shift_ties_away(thirds, -to_gate.shift)
    )
    gate = (thirds + 2**15) >> 1
    product = gate * Q15.times(x, to_output.multiplier)
    truncated = where(product < 0, -(-product >> 15), product >> 15)
    return shift_ties_away(truncated, -to_output.shift) + i32(grid.zero_point)


def _code_of(limit: float, grid: AffineGrid) -> Value:
    if math.isinf(limit):
        return i32(grid.codes.max if limit > 0 else grid.codes.min)
    code = round_away(limit / f32(grid.scale)) + f32(grid.zero_point)
    return i32(saturate(code, grid.codes))


def relu(
    q: Value, source: AffineGrid, grid: AffineGrid, low: float, high: float, real: Type = F64
) -> Value:
    ratio = quantize_multiplier(f64(cast(f32(source.scale), real) / cast(f32(grid.scale), real)))
    code = rescale_double(steps(q, source), ratio) + i64(grid.zero_point)
    return minimum(maximum(code, i64(_code_of(low, grid))), i64(_code_of(high, grid)))


def relu_micro(q: Value, source: AffineGrid, grid: AffineGrid, low: float, high: float) -> Value:
    """Its RELU6 stays on the input's grid, whatever the result's is."""
    if (low, high) == (0, 6):
        return clamp(i32(q), _code_of(0, source), _code_of(6, source))
    if (low, high) != (0, math.inf):
        raise ValueError(f"tflite-micro has only RELU and RELU6, not limits of {low} and {high}.")
    return relu(q, source, grid, low, high, F32)
