"""compressed-tensors, with the min-max ranges that llm-compressor gives it."""

import math
import operator

from samebits.dialects.common import as_zero_point, middle_code, peak_of, steps_from_zero, with_zero
from samebits.dialects.dialect import QUANTIZERS, Dialect, Family, Verified
from samebits.dialects.grid import AffineGrid, Grid, TensorDivided
from samebits.dialects.microscaling import by_power_of_two, elements
from samebits.dialects.tensor_math import as_data, narrowed, over, promoted, quotient
from samebits.formats.floating import (
    BIAS,
    E2M1,
    E2M3,
    E4M3,
    FRACTION_BITS,
    MXFP4,
    MXFP6_E2M3,
    MXFP8,
    NVFP4,
    biased_exponent,
    power_of_two,
)
from samebits.formula import (
    F16,
    F32,
    Value,
    bitcast,
    cast,
    equal,
    f32,
    i32,
    is_finite,
    is_nan,
    maximum,
    rint,
    where,
)
from samebits.formula.types import I32, bfloat16

_EPSILON = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23}


def _never_zero(scale: Value) -> Value:
    return where(equal(f32(scale), 0), _EPSILON[scale.type.name], scale)


def quantize(x: Value, grid: AffineGrid) -> Value:
    scaled = quotient(x, grid.scale)
    if not grid.symmetric or middle_code(grid.codes):
        scaled = promoted(operator.add, scaled, cast(grid.zero_point, narrowed(x).type))
    return rint(f32(scaled))


def dequantize(q: Value, grid: AffineGrid) -> Value:
    scale = narrowed(grid.scale)
    return cast(f32(steps_from_zero(q, grid)) * f32(scale), scale.type)


def measure(low: Value, high: Value, grid: Grid) -> AffineGrid:
    codes, (low, high) = grid.codes, with_zero(f32(low), f32(high))
    if grid.symmetric:
        scale = quotient(as_data(peak_of(low, high), grid), codes.steps / 2)
        return grid.affine(_never_zero(scale), as_zero_point(i32(middle_code(codes)), codes))
    scale = quotient(as_data(high - low, grid), codes.steps)
    place = f32(as_data(codes.min - f32(quotient(as_data(low, grid), scale)), grid))
    zero_point = where(is_nan(place), 0, rint(place))
    return grid.affine(_never_zero(scale), as_zero_point(zero_point, codes))


def _without_minus_zero(scaled: Value, grid: Grid) -> Value:
    """FP4 is the size's code times the sign, which is 0 for -0."""
    return f32(scaled) + 0 if grid.codes.bits == E2M1.bits else scaled


def quantize_float(x: Value, grid: AffineGrid) -> Value:
    scaled = quotient(x, grid.scale)
    return _without_minus_zero(scaled, grid)


def dequantize_float(q: Value, grid: AffineGrid) -> Value:
    scale = narrowed(grid.scale)
    return cast(f32(q) * f32(scale), scale.type)


def measure_float(peak: Value, grid: Grid) -> Value:
    return _never_zero(quotient(as_data(peak, grid), grid.codes.max))


def quantize_mx(x: Value, grid: AffineGrid) -> Value:
    scaled = by_power_of_two(x, grid)
    if grid.codes.bits == E2M1.bits:
        # Rounding it to the data's type changes only what underflows, and so loses its sign.
        lost = {"bfloat16": 2.0**-134, "float16": 2.0**-25}.get(x.type.name, 0)
        return where(abs(scaled) <= lost, 0, scaled)
    return scaled


def dequantize_mx(q: Value, grid: AffineGrid) -> Value:
    return cast(f32(q) * f32(grid.scale), bfloat16())


def measure_mx(peak: Value, grid: Grid) -> Value:
    """Even for FP8 the peak is rounded to FP4's precision. The scale is in the data's type."""
    codes = elements(grid)
    precision = (codes if codes.bits == E2M3.bits else E2M1).mantissa_bits
    half_step = 1 << FRACTION_BITS - 1 - precision
    rounded = bitcast((bitcast(peak, I32) + half_step) & 0x7F800000, F32)
    if grid.real == F16:  # whose denormals can only be rounded up to the least normal, or to 0
        carries = peak >= 2.0**-14 * (1 - 2.0 ** (-1 - precision))
        rounded = where(carries, maximum(f32(as_data(rounded, grid)), 2.0**-14), 0)
    power = power_of_two(maximum(biased_exponent(rounded) - codes.max_exponent, 0))
    scale = f32(as_data(power, grid))
    overflowed = where(is_nan(peak), peak, rounded)
    return where(is_finite(overflowed), where(equal(scale, 0), 1, scale), overflowed)


def store_mx_scale(scale: Value) -> Value:
    """An infinite scale has made zeros of its block, and is stored as 1."""
    return power_of_two(where(equal(scale, math.inf), BIAS, biased_exponent(scale)))


def _step(grid: TensorDivided) -> Value:
    return f32(grid.scale) / f32(grid.tensor_divisor)


def quantize_nvfp4(x: Value, grid: TensorDivided) -> Value:
    step = _step(grid)
    scaled = f32(x) / step
    return _without_minus_zero(scaled, grid)


def dequantize_nvfp4(q: Value, grid: TensorDivided) -> Value:
    step = _step(grid)
    return cast(f32(q) * step, bfloat16())


def measure_nvfp4(peak: Value, tensor_peak: Value, grid: Grid) -> tuple[Value, Value]:
    divisor = f32(over(E4M3.max * NVFP4.max, as_data(tensor_peak, grid)))
    tensor_divisor = where(is_finite(divisor), divisor, 1)
    wanted = tensor_divisor * f32(quotient(as_data(peak, grid), NVFP4.max))
    vanishes = wanted <= 2.0**-10
    return E4M3.encode(where(vanishes, 0.125, wanted)), tensor_divisor


DIALECTS = (
    Dialect(
        name="compressed-tensors",
        description="What llm-compressor writes for vLLM and transformers",
        verified=(Verified("compressed-tensors 0.21.0", "live"),),
        formulas={"quantize": quantize, "dequantize": dequantize, "measure": measure},
        families=(
            Family(
                (E4M3, E2M3, E2M1),
                {
                    "quantize": quantize_float,
                    "dequantize": dequantize_float,
                    "measure": measure_float,
                },
                scale_rule="divides the peak by {max} in the data's type, and takes epsilon for 0",
            ),
            Family(
                (MXFP8, MXFP6_E2M3, MXFP4),
                {
                    "quantize": quantize_mx,
                    "dequantize": dequantize_mx,
                    "measure": measure_mx,
                    "store_scale": store_mx_scale,
                },
                scale_rule="rounds the peak to FP4 or FP6 and then down to a power of two",
            ),
            Family(
                (NVFP4,),
                {
                    "quantize": quantize_nvfp4,
                    "dequantize": dequantize_nvfp4,
                    "measure": measure_nvfp4,
                },
                TensorDivided,
                "divides the peak by {max} in the data's type and multiplies by tensor_divisor",
            ),
        ),
        signed_scales=QUANTIZERS,
    ),
)
