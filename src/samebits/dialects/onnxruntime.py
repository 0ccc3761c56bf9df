"""ONNX Runtime's CPU provider."""

import math
from dataclasses import replace

from samebits.dialects.common import is_usable_scale, steps_from_zero
from samebits.dialects.dialect import Dialect, Verified
from samebits.dialects.measuring import min_max_rule
from samebits.formula import F16, F32, AffineGrid, Grid, Value, f16, f32, fma, maximum, rint


def is_half(grid: AffineGrid) -> bool:
    """ONNX has no float64 scale, so beside float16 data such a scale is a float16."""
    return grid.real == F16 and grid.scale.type != F32


def scale_of(grid: AffineGrid) -> Value:
    return f32(f16(grid.scale) if is_half(grid) else grid.scale)


def to_code(scaled: Value, grid: AffineGrid) -> Value:
    # The source orders its clamp so that NaN gives the lowest code.
    rounded = rint(maximum(scaled, -math.inf))
    return rounded + f32(grid.zero_point)


def quantize(x: Value, grid: AffineGrid) -> Value:
    scaled = f32(x) / scale_of(grid)
    return to_code(scaled, grid)


def quantize_opset23(x: Value, grid: AffineGrid) -> Value:
    scaled = f32(x) / scale_of(grid)
    return to_code(f32(f16(scaled)) if is_half(grid) else scaled, grid)


def dequantize(q: Value, grid: AffineGrid) -> Value:
    return f32(steps_from_zero(q, grid)) * scale_of(grid)


def add(a: Value, a_grid: AffineGrid, b: Value, b_grid: AffineGrid, grid: AffineGrid) -> Value:
    """QLinearAdd. It does not commute, and it takes a repeated operand second."""
    if grid.broadcast[:1] in ("a", ""):
        a, a_grid, b, b_grid = b, b_grid, a, a_grid
    a_ratio, b_ratio = scale_of(a_grid) / scale_of(grid), scale_of(b_grid) / scale_of(grid)
    zeros = fma(a_ratio, f32(a_grid.zero_point), b_ratio * f32(b_grid.zero_point))
    offset = f32(grid.zero_point) - zeros
    shifted = fma(f32(a), a_ratio, fma(f32(b), b_ratio, offset))
    return rint(shifted)


def measure(low: Value, high: Value, grid: Grid) -> AffineGrid:
    return min_max_rule(low, high, grid, rint, half_range=grid.codes.steps / 2)


ONNXRUNTIME = Dialect(
    name="onnxruntime",
    description="ONNX Runtime's CPU provider, up to opset 21",
    verified=(Verified("onnxruntime 1.32.0", "live"),),
    grid=AffineGrid,
    quantize=quantize,
    dequantize=dequantize,
    measure=measure,
    add=add,
    usable=lambda grid: is_usable_scale(scale_of(grid)) if is_half(grid) else None,
)

DIALECTS = (
    ONNXRUNTIME,
    replace(
        ONNXRUNTIME,
        name="onnxruntime-opset23",
        description="ONNX Runtime from opset 23, where a float16 quotient is rounded to float16",
        quantize=quantize_opset23,
    ),
)
