"""NVIDIA Model Optimizer's quantized tensors, on the CPU. All of its grids are symmetric."""

import operator

from samebits.dialects.common import (
    as_zero_point,
    dequantize_in_float32,
    middle_code,
    peak_of,
    steps_from_zero,
    times_scale,
)
from samebits.dialects.dialect import QUANTIZERS, Dialect, Family, Verified
from samebits.dialects.grid import AffineGrid, Grid, TensorScaled
from samebits.dialects.microscaling import IN_WORDS, by_power_of_two, ratio_ceil_rule
from samebits.dialects.tensor_math import as_data, narrowed, over, promoted, quotient
from samebits.dialects.torchao import FLOAT8_RULE
from samebits.formats.floating import E4M3, MXFP4, MXFP8, NVFP4
from samebits.formula import F32, Value, bitcast, equal, f32, f64, i32, maximum, rint, where
from samebits.formula.types import I32


def _multiplies(grid: Grid) -> bool:
    """int4 keeps the inverse of its step. Our scale is a float64, from which that comes back."""
    return grid.codes.bits <= 4


def _multiplier(grid: AffineGrid) -> Value:
    return f32(1 / f64(grid.scale))


def quantize(x: Value, grid: AffineGrid) -> Value:
    if not _multiplies(grid):
        scaled = f32(x) / where(equal(f32(grid.scale), 0), 1, f32(grid.scale))
        return rint(scaled) + f32(grid.zero_point)
    multiplier = as_data(_multiplier(grid), grid)
    scaled = f32(promoted(operator.mul, narrowed(x), multiplier))
    return rint(scaled) + f32(grid.zero_point)


def code_of_zero(grid: AffineGrid) -> Value:
    """Times an infinite multiplier it is NaN, which is stored as the lowest code."""
    overflowed = equal(grid.scale, 0) & _multiplies(grid)
    return where(overflowed, grid.codes.min, f32(grid.zero_point))


def dequantize(q: Value, grid: AffineGrid) -> Value:
    if not _multiplies(grid):
        return dequantize_in_float32(q, grid)
    return f32(steps_from_zero(q, grid)) / _multiplier(grid)


def measure(low: Value, high: Value, grid: Grid) -> AffineGrid:
    peak, middle = f32(peak_of(low, high)), middle_code(grid.codes)
    reach = max(grid.codes.max - middle, 1)
    scale = 1 / f64(over(reach, as_data(peak, grid))) if _multiplies(grid) else peak / reach
    return grid.affine(scale, as_zero_point(i32(middle), grid.codes))


def quantize_float8(x: Value, grid: AffineGrid) -> Value:
    return quotient(x, grid.scale)


def dequantize_float8(q: Value, grid: AffineGrid) -> Value:
    return f32(q) * f32(as_data(grid.scale, grid))


def measure_float8(peak: Value, grid: Grid) -> Value:
    """A group of zeros gets the scale 0, and so its codes are NaN."""
    return quotient(as_data(peak, grid), grid.codes.max)


def quantize_mxfp4(x: Value, grid: AffineGrid) -> Value:
    """Ties go toward zero, and zero counts as negative."""
    scaled = by_power_of_two(x, grid)
    # The last bit of a tie is 0, so this moves ties inward, and nothing else past or onto one.
    off_ties = bitcast(bitcast(scaled, I32) - 1 | 1, F32)
    return where(equal(scaled, 0), -0.0, off_ties)


def quantize_nvfp4(x: Value, grid: TensorScaled) -> Value:
    step = f32(grid.tensor_scale) * f32(grid.scale)
    scaled = f32(x) / step
    return scaled + 0  # here, and in dequantizing, -0 counts as positive


def dequantize_nvfp4(q: Value, grid: TensorScaled) -> Value:
    step = f32(grid.tensor_scale) * f32(grid.scale)
    return (f32(q) + 0) * step


def measure_nvfp4(peak: Value, tensor_peak: Value, grid: Grid) -> tuple[Value, Value]:
    tensor_scale = tensor_peak / (E4M3.max * NVFP4.max)
    wanted = peak / (NVFP4.max * tensor_scale)
    return E4M3.encode(where(equal(wanted, 0), 1, maximum(2.0**-9, wanted))), tensor_scale


_MX = {"dequantize": times_scale, "measure": ratio_ceil_rule}
_MX_RULE = IN_WORDS[ratio_ceil_rule]

DIALECTS = (
    Dialect(
        name="modelopt",
        description="NVIDIA Model Optimizer",
        verified=(Verified("nvidia-modelopt 0.49.0", "live"),),
        formulas={
            "quantize": quantize,
            "code_of_zero": code_of_zero,
            "dequantize": dequantize,
            "measure": measure,
        },
        families=(
            Family(
                (E4M3,),
                {
                    "quantize": quantize_float8,
                    "dequantize": dequantize_float8,
                    "measure": measure_float8,
                },
                scale_rule=FLOAT8_RULE,
            ),
            Family((MXFP8,), {"quantize": by_power_of_two, **_MX}, scale_rule=_MX_RULE),
            Family((MXFP4,), {"quantize": quantize_mxfp4, **_MX}, scale_rule=_MX_RULE),
            Family(
                (NVFP4,),
                {
                    "quantize": quantize_nvfp4,
                    "dequantize": dequantize_nvfp4,
                    "measure": measure_nvfp4,
                },
                TensorScaled,
                "divides the peak by {max} * tensor_scale, for a scale of at least 2^-9",
            ),
        ),
        signed_scales=QUANTIZERS,
    ),
)
