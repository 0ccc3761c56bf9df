"""The `quantized_decomposed` operators, which are PyTorch tensor expressions."""

from samebits.dialects.common import steps_from_zero
from samebits.dialects.dialect import Dialect, Verified
from samebits.dialects.measuring import observer_rule
from samebits.dialects.pytorch import FUSED_OBSERVER
from samebits.formula import AffineGrid, Value, cast, f32, f64, rint, widen


def quantize(x: Value, grid: AffineGrid) -> Value:
    # Per tensor the scale is a Python float, so its inverse is taken in float64. Per channel the
    # product has the type of the scales.
    inverse = 1 / widen(grid.scale) if grid.per_channel else f32(1 / f64(grid.scale))
    scaled = cast(f32(x), inverse.type) * inverse
    rounded = rint(scaled)
    return rounded + cast(grid.zero_point, rounded.type)


def dequantize(q: Value, grid: AffineGrid) -> Value:
    if grid.per_channel:
        scale = widen(grid.scale)
        return cast(steps_from_zero(q, grid), scale.type) * scale
    # Each step is rounded to the type that was asked for, even a 16-bit one.
    code = widen(cast(q, grid.real))
    steps = widen(cast(code - widen(cast(grid.zero_point, grid.real)), grid.real))
    return steps * cast(grid.scale, steps.type)


DIALECTS = (
    Dialect(
        name="pytorch-decomposed",
        description="The quantized_decomposed operators that PT2E export uses",
        verified=(Verified("torch 2.13.0", "live"),),
        grid=AffineGrid,
        quantize=quantize,
        dequantize=dequantize,
        measure=observer_rule,
        fused_observer=FUSED_OBSERVER,
    ),
)
