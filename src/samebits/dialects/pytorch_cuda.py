"""PyTorch's CUDA kernels: today's, and those just after and before commit 4d6110939a72."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from samebits.dialects import pytorch
from samebits.dialects.common import clamp_to_codes, replace_nan, steps_from_zero, within_codes
from samebits.dialects.derived import masked
from samebits.dialects.dialect import QUANTIZERS, Dialect, FusedObserver, Gradient, Verified
from samebits.dialects.measuring import cuda_observer_rule, fbgemm_rule
from samebits.formula import AffineGrid, Value, cast, clamp, f32, f64, fma, rint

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
    return within_codes(order(f32(x), grid), grid.codes)


def learnable_gradient_2020(
    order: Order, dy: Value, x: Value, grid: AffineGrid, factor: Value
) -> Gradient:
    dy, x, grid, codes = f32(dy), f32(x), pytorch.backward_grid(grid), grid.codes
    # The patch did not touch the per-channel kernel.
    code = (pytorch.zero_point_before if grid.per_channel else order)(x, grid)
    clamped = clamp_to_codes(code, codes)
    steps = f32(steps_from_zero(clamped, grid))
    error = steps * grid.scale - x
    # The branch comes after the clamp, so the lowest and highest codes count as out of range.
    interior = (clamped > codes.min) & (clamped < codes.max)
    terms = pytorch.learnable_terms(dy, grid, f32(factor), steps, error, interior)
    return Gradient(masked(dy, within_codes(code, codes)), *terms)


CUDA = Dialect(
    name="pytorch-cuda",
    description="PyTorch's CUDA kernels: quantize divides in float64",
    verified=(Verified("torch 2.11.0 on an H100", "recording"),),
    grid=AffineGrid,
    quantize=quantize,
    dequantize=pytorch.dequantize_by_given_scale,
    measure=cuda_observer_rule,
    fake_quantize=fake_quantize,
    fused_observer=FusedObserver(partial(fbgemm_rule, least_scale=0), moving_average),
    inside=pytorch.inside,
    learnable_gradient=learnable_gradient,
    fractional_channel_zero_points=True,
    signed_scales=QUANTIZERS,
)


def _of_2020(order: Order) -> Dialect[AffineGrid]:
    return replace(
        CUDA,
        fake_quantize=partial(fake_quantize_2020, order),
        inside=partial(inside_2020, order),
        learnable_gradient=partial(learnable_gradient_2020, order),
        fractional_channel_zero_points=False,
    )


DIALECTS = (
    CUDA,
    replace(
        _of_2020(pytorch.zero_point_after),
        name="pytorch-patch",
        description="PyTorch's CUDA source of 2020, once the zero point came after the rounding",
        verified=(Verified("PyTorch commit 4d6110939a72", "source"),),
    ),
    replace(
        _of_2020(pytorch.zero_point_before),
        name="pytorch-legacy",
        description="PyTorch's CUDA source of 2020, with the zero point inside the rounding",
        verified=(Verified("the parent of PyTorch commit 4d6110939a72", "source"),),
        quantize=quantize_legacy,
    ),
)
