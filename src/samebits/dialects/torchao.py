"""torchao's inference configs, which are PyTorch tensor expressions."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from samebits.dialects import microscaling
from samebits.dialects.common import (
    as_zero_point,
    dequantize_in_float32,
    middle_code,
    peak_of,
    times_scale,
    with_zero,
)
from samebits.dialects.dialect import QUANTIZERS, Dialect, Family, Formula, Verified
from samebits.dialects.grid import AffineGrid, Grid, TensorScaled
from samebits.dialects.measuring import EPSILON
from samebits.dialects.tensor_math import as_data, narrowed, over, promoted, quotient
from samebits.formats.floating import E4M3, FLOAT8, MX, NVFP4
from samebits.formula import F16, F32, Value, cast, f32, i32, maximum, minimum, rint, where
from samebits.formula.types import Type

LEAST_NORMAL = 2.0**-126


def quantize(x: Value, grid: AffineGrid) -> Value:
    inverse = over(1, grid.scale)
    scaled = promoted(operator.mul, narrowed(x), inverse)
    rounded = rint(f32(scaled))
    return rounded + f32(grid.zero_point)


def measure(
    low: Value, high: Value, grid: Grid, eps: float | None = None, scale_type: Type | None = None
) -> AffineGrid:
    """`choose_qparams_affine`."""
    codes, (low, high) = grid.codes, with_zero(f32(low), f32(high))
    if grid.symmetric:
        scale = quotient(as_data(peak_of(low, high), grid), codes.steps / 2)
    else:
        scale = quotient(as_data(high - low, grid), codes.steps)
    if eps is None:
        eps = 2.0**-14 if grid.real == F16 else LEAST_NORMAL
    scale = cast(maximum(f32(scale), eps), scale.type)
    zero_point = i32(middle_code(codes))
    if not grid.symmetric:
        zero_point = codes.min - rint(f32(quotient(as_data(low, grid), scale)))
    return grid.affine(cast(scale, scale_type or scale.type), as_zero_point(zero_point, codes))


def quantize_float8(x: Value, grid: AffineGrid) -> Value:
    return f32(x) / f32(grid.scale)


def measure_float8(peak: Value, grid: Grid) -> Value:
    """A group of zeros gets the scale 0, and so its codes are NaN."""
    return f32(quotient(as_data(peak, grid), grid.codes.max))


def quantize_mx(x: Value, grid: AffineGrid) -> Value:
    """The lowest scale is taken for twice what it is, and NaN for infinity."""
    divisor = maximum(minimum(f32(grid.scale), math.inf), LEAST_NORMAL)
    inverse = 1 / divisor  # which is exact
    return f32(x) * inverse


def quantize_mx_rceil(x: Value, grid: AffineGrid) -> Value:
    inverse = where(f32(grid.scale) < LEAST_NORMAL, 1, 1 / f32(grid.scale))
    return f32(x) * inverse


def dequantize_mx(q: Value, grid: AffineGrid) -> Value:
    return f32(q) * f32(as_data(grid.scale, grid))


def quantize_nvfp4(x: Value, grid: TensorScaled) -> Value:
    inverse = 1 / f32(grid.tensor_scale) / f32(grid.scale)
    return f32(x) * inverse


def dequantize_nvfp4(q: Value, grid: TensorScaled) -> Value:
    step = f32(grid.tensor_scale) * f32(grid.scale)
    return f32(q) * step


def measure_nvfp4(peak: Value, tensor_peak: Value, grid: Grid) -> tuple[Value, Value]:
    tensor_scale = tensor_peak / (E4M3.max * NVFP4.max)
    wanted = peak / NVFP4.max / tensor_scale
    return E4M3.encode(maximum(E4M3.least_normal, wanted)), tensor_scale


FLOAT8_FORMULAS: dict[str, Formula] = {
    "quantize": quantize_float8,
    "dequantize": times_scale,
    "measure": measure_float8,
}
FLOAT8_RULE = "divides the peak by {max} in the data's type"
_NVFP4_RULE = "divides the peak by {max} and then by tensor_scale, for a scale of at least 2^-6"


def _families(rule: Callable[[Value, Grid], Value]) -> tuple[Family, ...]:
    mx = quantize_mx_rceil if rule is microscaling.ratio_ceil_rule else quantize_mx
    nvfp4: dict[str, Formula] = {
        "quantize": quantize_nvfp4,
        "dequantize": dequantize_nvfp4,
        "measure": measure_nvfp4,
    }
    return (
        Family(FLOAT8, FLOAT8_FORMULAS, scale_rule=FLOAT8_RULE),
        Family(
            MX,
            {"quantize": mx, "dequantize": dequantize_mx, "measure": rule},
            scale_rule=microscaling.IN_WORDS[rule],
        ),
        Family((NVFP4,), nvfp4, TensorScaled, _NVFP4_RULE),
    )


TORCHAO = Dialect(
    name="torchao",
    description="IntxWeightOnlyConfig, float8, MX with RCEIL scales, and NVFP4",
    verified=(Verified("torchao 0.18.0", "live"),),
    formulas={"quantize": quantize, "dequantize": dequantize_in_float32, "measure": measure},
    families=_families(microscaling.ratio_ceil_rule),
    signed_scales=QUANTIZERS,
)

DIALECTS = (
    TORCHAO,
    *(
        replace(
            TORCHAO,
            name=f"torchao-{mode}",
            description=f"As torchao, with {mode.upper()} scales for MX",
            families=_families(rule),
        )
        for mode, rule in (
            ("floor", microscaling.floor_rule),
            ("ceil", microscaling.ceil_rule),
            ("even", microscaling.even_rule),
        )
    ),
    replace(TORCHAO, families=()).variant(
        "torchao-int8",
        "Int8WeightOnlyConfig, whose scales are float32",
        measure=partial(measure, eps=EPSILON, scale_type=F32),
    ),
)
