"""LiteRT's default delegate. Whatever it declines is left to the optimized kernels."""

from dataclasses import replace
from functools import partial

from samebits.dialects import litert, litert_accumulators, litert_layers
from samebits.dialects.common import ORDINARY_STEP, dequantize_in_float32
from samebits.dialects.dialect import Dialect, Formula
from samebits.dialects.fixed_point import binary_exponent, power_of_two, shift_ties_up
from samebits.dialects.grid import AffineGrid
from samebits.dialects.litert_grids import is_8_bit, steps
from samebits.formula import (
    Value,
    f32,
    f64,
    flush,
    i32,
    maximum,
    minimum,
    rint,
    saturate,
    shortcut,
    where,
)


def accepts(*grids: AffineGrid) -> bool:
    one_type = len({grid.codes.storage for grid in grids}) == 1
    return one_type and is_8_bit(*grids) and not any(grid.per_channel for grid in grids)


def quantize(builtin: Dialect, x: Value, grid: AffineGrid) -> Value:
    if not accepts(grid):
        return builtin.apply("quantize", x, grid)
    return litert.quantize_optimized(
        shortcut(flush(f32(x)), f32(grid.scale) > ORDINARY_STEP, f32(x)), grid
    )


def dequantize(builtin: Dialect, q: Value, grid: AffineGrid) -> Value:
    return dequantize_in_float32(q, grid) if accepts(grid) else builtin.apply("dequantize", q, grid)


def requantize(builtin: Dialect, q: Value, source: AffineGrid, grid: AffineGrid) -> Value:
    declined = builtin.apply("requantize", q, source, grid)
    if not accepts(source, grid):
        return declined
    ratio = f32(source.scale) / f32(grid.scale)
    multiplier = i32(rint(256 * ratio))
    code = shift_ties_up(steps(q, source) * multiplier, i32(8)) + i32(grid.zero_point)
    return _either((ratio >= 2**-8) & (ratio <= 128), code, declined, grid)


def add(
    builtin: Dialect,
    sign: int,
    a: Value,
    a_grid: AffineGrid,
    b: Value,
    b_grid: AffineGrid,
    grid: AffineGrid,
) -> Value:
    """a + b, or a - b if `sign` is -1."""
    declined = builtin.apply("add" if sign > 0 else "subtract", a, a_grid, b, b_grid, grid)
    if not accepts(a_grid, b_grid, grid):
        return declined
    a_ratio, b_ratio = (f64(f32(own.scale) / f32(grid.scale)) for own in (a_grid, b_grid))
    smaller, larger = minimum(a_ratio, b_ratio), maximum(a_ratio, b_ratio)
    fraction_bits = 20 - binary_exponent(larger)
    a_multiplier, b_multiplier = (
        i32(rint(ratio * power_of_two(fraction_bits))) for ratio in (a_ratio, b_ratio)
    )
    a_term, b_term = steps(a, a_grid) * a_multiplier, steps(b, b_grid) * b_multiplier
    weighted = litert.signed_sum(a_term, sign, b_term)
    code = shift_ties_up(weighted, fraction_bits) + i32(grid.zero_point)
    return _either((smaller >= 2**-10) & (larger < 256), code, declined, grid)


def multiply(a: Value, a_grid: AffineGrid, b: Value, b_grid: AffineGrid, grid: AffineGrid) -> Value:
    declined = litert.multiply(a, a_grid, b, b_grid, grid)
    if not accepts(a_grid, b_grid, grid):
        return declined
    ratio = f32(a_grid.scale) * f32(b_grid.scale) / f32(grid.scale)
    scaled = f32(steps(a, a_grid) * steps(b, b_grid)) * ratio
    code = i32(saturate(rint(scaled) + f32(grid.zero_point), grid.codes))
    return _either((ratio >= 2**-16) & (ratio < 256), code, declined, grid)


def _either(accepted: Value, code: Value, declined: Value, grid: AffineGrid) -> Value:
    return shortcut(where(accepted, code, i32(saturate(declined, grid.codes))), accepted, code)


def elementwise(builtin: Dialect) -> dict[str, Formula]:
    """The delegate's formulas, in front of the kernels that take what it declines."""
    return {
        "quantize": partial(quantize, builtin),
        "dequantize": partial(dequantize, builtin),
        "requantize": partial(requantize, builtin),
        "add": partial(add, builtin, 1),
        "subtract": partial(add, builtin, -1),
    }


def limit(x: Value, grid: AffineGrid) -> Value:
    """The code at which a fused activation clamps."""
    if not accepts(grid):
        return litert.quantize(x, grid)
    return rint(f32(x) / f32(grid.scale) + f32(grid.zero_point))


DIALECTS = (
    replace(litert.OPTIMIZED, signed_scales=()).variant(
        "litert-xnnpack",
        "LiteRT's default: the XNNPACK delegate, or else the optimized kernels",
        **elementwise(litert.OPTIMIZED),
        limit=limit,
        float_operand=flush,
        float_result=flush,
        multiply=multiply,
        accumulator=litert_accumulators.xnnpack,
        **litert_layers.XNNPACK,
    ),
)
