"""PyTorch's CUDA kernels: today's, and those just after and before commit 4d6110939a72."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from samebits.dialects import pytorch
from samebits.dialects.common import replace_nan, steps_from_zero
from samebits.dialects.derived import masked
from samebits.dialects.dialect import QUANTIZERS, Dialect, Formula, Gradient, Verified
from samebits.dialects.grid import AffineGrid
from samebits.dialects.measuring import cuda_observer_rule, fbgemm_rule
from samebits.formula import Value, cast, clamp, f32, f64, fma, rint

Order = Callable[[Value, AffineGrid], Value]


def quantize(x: Value, grid: AffineGrid) -> Value:
    if pytorch.has_float_zero_point(grid):
        return pytorch.zero_point_fused(f32(x), grid)
    scaled = f64(f32(x)) / f64(grid.scale)
    rounded = rint(scaled)
    return rounded + f64(grid.zero_point)


def quantize_legacy(x: Value, grid: AffineGrid) -> Value:
    scaled = f64(f32(x)) / f64(grid.scale)
    shifted = scaled + f64(grid.zero_point)
    return rint(shifted)


def back_in_float32(code: Value, grid: AffineGrid) -> Value:
    code = replace_nan(code, cast(grid.zero_point, code.type))
    clamped = clamp(f32(code), grid.codes.min, grid.codes.max)
    return steps_from_zero(clamped, grid) * f32(grid.scale)


def fake_quantize(x: Value, grid: AffineGrid) -> Value:
    """The CPU's formula, except that per channel the last product is never float64."""
    if grid.per_channel and not pytorch.has_float_zero_point(grid):
        return back_in_float32(pytorch.fake_code(x, grid), grid)
    return pytorch.fake_quantize(x, grid)


def learnable_gradient(dy: Value, x: Value, grid: AffineGrid, factor: Value) -> Gradient:
    return pytorch.learnable_gradient(dy, x, grid, factor, pytorch.zero_point_after)


def moving_average(old: Value, new: Value, constant: Value) -> Value:
    return fma(constant, new - old, old)


def fake_quantize_2020(order: Order, x: Value, grid: AffineGrid) -> Value:
    return back_in_float32(order(f32(x), grid), grid)


def inside_2020(order: Order, x: Value, grid: AffineGrid) -> Value:
    return grid.codes.contains(order(f32(x), grid))


def learnable_gradient_2020(
    order: Order, dy: Value, x: Value, grid: AffineGrid, factor: Value
) -> Gradient:
    dy, x, grid, codes = f32(dy), f32(x), pytorch.backward_grid(grid), grid.codes
    # The patch did not touch the per-channel kernel.
    code = (pytorch.zero_point_before if grid.per_channel else order)(x, grid)
    clamped = codes.clamp(code)
    steps = f32(steps_from_zero(clamped, grid))
    error = steps * grid.scale - x
    # The branch comes after the clamp, so the lowest and highest codes count as out of range.
    interior = (clamped > codes.min) & (clamped < codes.max)
    terms = pytorch.learnable_terms(dy, grid, f32(factor), steps, error, interior)
    return Gradient(masked(dy, codes.contains(code)), *terms)


CUDA = Dialect(
    name="pytorch-cuda",
    description="PyTorch's CUDA kernels: quantize divides in float64",
    verified=(Verified("torch 2.11.0 on an H100", "recording"),),
    formulas={
        "quantize": quantize,
        "dequantize": pytorch.dequantize_by_given_scale,
        "measure": cuda_observer_rule,
        "fused_measure": partial(fbgemm_rule, least_scale=0),
        "fused_average": moving_average,
        "fake_quantize": fake_quantize,
        "inside": pytorch.inside,
        "learnable_gradient": learnable_gradient,
    },
    signed_scales=QUANTIZERS,
    fractional_channel_zero_points=True,
)
_WHOLE_ZERO_POINTS = replace(CUDA, fractional_channel_zero_points=False)


def _of_2020(order: Order) -> dict[str, Formula]:
    return {
        "fake_quantize": partial(fake_quantize_2020, order),
        "inside": partial(inside_2020, order),
        "learnable_gradient": partial(learnable_gradient_2020, order),
    }


DIALECTS = (
    CUDA,
    _WHOLE_ZERO_POINTS.variant(
        "pytorch-patch",
        "PyTorch's CUDA source of 2020, once the zero point came after the rounding",
        Verified("PyTorch commit 4d6110939a72", "source"),
        **_of_2020(pytorch.zero_point_after),
    ),
    _WHOLE_ZERO_POINTS.variant(
        "pytorch-legacy",
        "PyTorch's CUDA source of 2020, with the zero point inside the rounding",
        Verified("the parent of PyTorch commit 4d6110939a72", "source"),
        quantize=quantize_legacy,
        **_of_2020(pytorch.zero_point_before),
    ),
)
