"""ONNX Runtime's CPU provider."""

import math
from dataclasses import replace

from samebits.dialects import onnxruntime_layers
from samebits.dialects.common import as_zero_point, is_usable_scale, steps_from_zero, with_zero
from samebits.dialects.dialect import QUANTIZERS, Dialect, Family, Formula, Verified
from samebits.dialects.grid import AffineGrid, Grid, Repeated
from samebits.dialects.layer import Layer, scale_in_float32
from samebits.dialects.measuring import PEAK_RULE, peak_rule
from samebits.formats.floating import FLOAT8, Float
from samebits.formula import (
    F16,
    F32,
    F64,
    Value,
    bitcast,
    equal,
    f16,
    f32,
    f64,
    fma,
    i32,
    maximum,
    rint,
    where,
)
from samebits.formula.sums import Pairing
from samebits.formula.types import I32


def is_half(grid: AffineGrid) -> bool:
    """ONNX has no float64 scale, so beside float16 data such a scale is a float16."""
    return grid.scale.type == F16 or (grid.real == F16 and grid.scale.type == F64)


def usable(grid: AffineGrid) -> Value | None:
    if not is_half(grid) or grid.scale.type == F16:
        return None
    return is_usable_scale(abs(scale_of(grid))) | equal(grid.scale, 0)


def scale_of(grid: AffineGrid) -> Value:
    return f32(f16(grid.scale) if is_half(grid) else grid.scale)


def to_code(scaled: Value, grid: AffineGrid) -> Value:
    if isinstance(grid.codes, Float):
        return scaled
    # The source orders its clamp so that NaN gives the lowest code.
    rounded = rint(maximum(scaled, -math.inf))
    return rounded + f32(grid.zero_point)


def quantize(x: Value, grid: AffineGrid) -> Value:
    scaled = f32(x) / scale_of(grid)
    return to_code(scaled, grid)


def quantize_opset23(x: Value, grid: AffineGrid) -> Value:
    if not is_half(grid):
        return quantize(x, grid)
    scaled = f32(f16(x)) / scale_of(grid)
    return to_code(f32(f16(scaled)), grid)


def dequantize(q: Value, grid: AffineGrid) -> Value:
    return f32(steps_from_zero(q, grid)) * scale_of(grid)


def float8(quantize: Formula) -> tuple[Family, ...]:
    def times_scale(q: Value, grid: AffineGrid) -> Value:
        return f32(q) * scale_of(grid)

    formulas = {"quantize": quantize, "dequantize": times_scale, "measure": peak_rule}
    return (Family(FLOAT8, formulas, scale_rule=PEAK_RULE),)


def add(a: Value, a_grid: AffineGrid, b: Value, b_grid: AffineGrid, grid: AffineGrid) -> Value:
    """QLinearAdd. It does not commute, and it takes a repeated operand second."""
    if grid.broadcast.innermost in (Repeated.A, None):
        a, a_grid, b, b_grid = b, b_grid, a, a_grid
    a_ratio, b_ratio = scale_of(a_grid) / scale_of(grid), scale_of(b_grid) / scale_of(grid)
    zeros = fma(a_ratio, f32(a_grid.zero_point), b_ratio * f32(b_grid.zero_point))
    offset = f32(grid.zero_point) - zeros
    shifted = fma(f32(a), a_ratio, fma(f32(b), b_ratio, offset))
    return rint(shifted)


def multiply(a: Value, a_grid: AffineGrid, b: Value, b_grid: AffineGrid, grid: AffineGrid) -> Value:
    ratio = scale_of(a_grid) * scale_of(b_grid) / scale_of(grid)
    product = f32(steps_from_zero(a, a_grid)) * f32(steps_from_zero(b, b_grid))
    shifted = product * ratio + f32(grid.zero_point)
    return rint(shifted)


def accumulator(acc: Value, layer: Layer) -> Value:
    ratio = scale_of(layer.x) * scale_of(layer.w) / scale_of(layer.y)
    return scale_in_float32(acc, ratio, layer.y)


def saturating_pairs(layer: Layer) -> Pairing | None:
    if layer.kind != "linear" and not layer.gives_codes:
        # ConvInteger puts the filters first in its product, so it is they that must be unsigned.
        swapped = replace(layer, x=layer.w, w=layer.x)
        return Pairing.CHANNELS_FIRST if swapped.is_unsigned_by_signed else None
    has_own_kernel = layer.kind != "linear" and layer.groups == layer.channels == layer.inputs
    return Pairing.ALONG_WINDOW if layer.is_unsigned_by_signed and not has_own_kernel else None


def measure(low: Value, high: Value, grid: Grid) -> AffineGrid:
    """DynamicQuantizeLinear. It has no symmetric form, so that one is the quantizer's."""
    if grid.symmetric:
        return measure_as_quantizer(low, high, grid)
    codes = grid.codes
    low, high = with_zero(f32(low), f32(high))
    scale = (high - low) / codes.steps
    zero_point = rint(codes.min - where(scale > 0, low / scale, 0))
    # The runtime takes 1 for constant data. A range too small for any scale counts as [0, 1].
    scale = where(scale > 0, scale, where(equal(low, high), f32(1), 1 / f32(codes.steps)))
    return grid.affine(scale, as_zero_point(zero_point, codes))


def measure_as_quantizer(low: Value, high: Value, grid: Grid) -> AffineGrid:
    """`onnxruntime.quantization` works in float64, and stores the scale in the data's type."""
    lowest, highest = grid.codes.min, grid.codes.max
    low, high = with_zero(f64(f32(low)), f64(f32(high)))
    if grid.symmetric:
        high = maximum(-low, high)
        low = -high
        if highest in (127, 32767) and lowest == -highest - 1:
            lowest = -highest
    scale = (high - low) / (highest - lowest)
    zero_point = rint(f64((lowest + highest) / 2) if grid.symmetric else lowest - low / scale)
    stored = f32(to_float16(scale) if grid.real == F16 else scale)
    vanishes = equal(stored, 0) if grid.real == F16 else scale < 2.0**-126
    scale, zero_point = where(vanishes, 1, stored), where(vanishes, 0, zero_point)
    return grid.affine(
        f16(scale) if grid.real == F16 else scale, as_zero_point(zero_point, grid.codes)
    )


def to_float16(value: Value) -> Value:
    """With one rounding, as in NumPy. By way of float32, a value beside a tie could land on it."""
    narrow = f32(value)
    toward_zero = bitcast(narrow, I32) - i32(f64(narrow) > value)
    return f16(bitcast(toward_zero | i32(~equal(f64(narrow), value)), F32))


ONNXRUNTIME = Dialect(
    name="onnxruntime",
    description="ONNX Runtime's CPU provider, up to opset 21",
    verified=(Verified("onnxruntime 1.32.0", "live"),),
    formulas={
        "quantize": quantize,
        "dequantize": dequantize,
        "measure": measure,
        "usable": usable,
        "add": add,
        "multiply": multiply,
        "accumulator": accumulator,
        **onnxruntime_layers.FORMULAS,
    },
    signed_scales=(*QUANTIZERS, "add", "multiply", "linear", "conv2d"),
    families=float8(quantize),
)

DIALECTS = (
    ONNXRUNTIME,
    ONNXRUNTIME.variant(
        "onnxruntime-avx2",
        "As onnxruntime, on x86 without VNNI, where pairs of products saturate",
        pairs=saturating_pairs,
    ),
    replace(ONNXRUNTIME, families=float8(quantize_opset23)).variant(
        "onnxruntime-opset23",
        "ONNX Runtime from opset 23, which divides by a float16 scale in float16",
        quantize=quantize_opset23,
    ),
    ONNXRUNTIME.variant(
        "onnxruntime-quantizer",
        "As onnxruntime, but measures as onnxruntime.quantization does",
        measure=measure_as_quantizer,
    ),
)
