"""The `quantized_decomposed` operators, which are PyTorch tensor expressions."""

import operator

from samebits.dialects.common import steps_from_zero
from samebits.dialects.dialect import QUANTIZERS, Dialect, Verified
from samebits.dialects.grid import AffineGrid
from samebits.dialects.measuring import fbgemm_rule, observer_rule
from samebits.dialects.pytorch import has_float_zero_point
from samebits.dialects.tensor_math import in_own_type, promoted
from samebits.formula import Value, cast, f32, f64, rint, trunc, widen


def quantize(x: Value, grid: AffineGrid) -> Value:
    if not grid.per_channel:
        inverse = f32(1 / f64(grid.scale))  # the scale is a Python float
        scaled = f32(x) * inverse
        rounded = rint(scaled)
        return rounded + f32(grid.zero_point)
    inverse = in_own_type(lambda scale: 1 / scale, grid.scale)
    if grid.blocked:
        scaled = promoted(operator.mul, x, inverse)
        shifted = promoted(operator.add, scaled, grid.zero_point)
        return rint(widen(shifted))
    scaled = promoted(operator.mul, f32(x), inverse)
    rounded = rint(scaled)
    code = promoted(operator.add, rounded, grid.zero_point)
    return trunc(code) if has_float_zero_point(grid) else code


def dequantize(q: Value, grid: AffineGrid) -> Value:
    if not grid.per_channel:
        # Each step is rounded to the type that was asked for, even a 16-bit one.
        steps = widen(promoted(operator.sub, cast(q, grid.real), cast(grid.zero_point, grid.real)))
        return steps * cast(grid.scale, steps.type)
    if has_float_zero_point(grid):
        steps = promoted(operator.sub, cast(q, grid.zero_point.type), grid.zero_point)
    else:
        steps = cast(steps_from_zero(q, grid), grid.scale.type)
    return promoted(operator.mul, steps, grid.scale)


DIALECTS = (
    Dialect(
        name="pytorch-decomposed",
        description="The quantized_decomposed operators that PT2E export uses",
        verified=(Verified("torch 2.13.0", "live"),),
        formulas={
            "quantize": quantize,
            "dequantize": dequantize,
            "measure": observer_rule,
            "fused_measure": fbgemm_rule,
        },
        fractional_channel_zero_points=True,
        signed_scales=QUANTIZERS,
    ),
)
