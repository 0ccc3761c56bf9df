"""LiteRT's builtin kernels: the reference ones, and the vector bodies of the optimized ones."""

import math
from collections.abc import Callable
from functools import partial

from samebits.dialects import litert_accumulators as accumulators
from samebits.dialects import litert_layers
from samebits.dialects.common import as_zero_point, dequantize_in_float32, with_zero
from samebits.dialects.dialect import QUANTIZERS, Dialect, Verified
from samebits.dialects.fixed_point import (
    FixedPoint,
    product,
    quantize_multiplier,
    rescale_double,
    rescale_double_up,
    rescale_small,
    shift_ties_away,
)
from samebits.dialects.grid import AffineGrid, Grid, Repeated
from samebits.dialects.litert_grids import is_8_bit, power_of, steps, wide_scale
from samebits.formula import (
    Value,
    branch,
    copysign,
    equal,
    f32,
    f64,
    i32,
    i64,
    maximum,
    rint,
    round_away,
    where,
)
from samebits.formula.types import U32, Type

NEAR_ZERO = 1e-6  # the converter widens a range that is narrower


def check_width(operator: str, bits: int, *types: Type) -> None:
    for type in types:
        if 8 * type.itemsize > bits or type == U32:
            raise TypeError(
                f"LiteRT's {operator} takes codes whose type fits in int{bits} or uint16, "
                f"not {type}."
            )


def quantize(x: Value, grid: AffineGrid) -> Value:
    scaled = f32(x) / f32(grid.scale)
    rounded = round_away(scaled)
    return rounded + f32(grid.zero_point)


def quantize_optimized(x: Value, grid: AffineGrid) -> Value:
    if grid.per_channel:
        return quantize(x, grid)
    inverse = 1 / f32(grid.scale)
    scaled = f32(x) * inverse
    rounded = rint(scaled)
    return rounded + f32(grid.zero_point)


def dequantize_optimized(q: Value, grid: AffineGrid) -> Value:
    if grid.per_channel:
        return dequantize_in_float32(q, grid)
    scale = f32(grid.scale)
    return f32(q) * scale + f32(-f64(grid.zero_point) * f64(scale) + 0)


def requantize(
    q: Value, source: AffineGrid, grid: AffineGrid, rescale: Callable[..., Value] = rescale_double
) -> Value:
    check_width("requantize", 32, q.type, source.codes.storage, grid.codes.storage)
    ratio = quantize_multiplier(wide_scale(source) / wide_scale(grid))
    if q.type.itemsize == 1 and is_8_bit(source) and grid.codes.bits <= 16:
        return rescale_small(rescale, steps(q, source), ratio) + i32(grid.zero_point)
    return rescale(i64(q) - i64(source.zero_point), ratio) + i64(grid.zero_point)


def requantize_optimized(q: Value, source: AffineGrid, grid: AffineGrid) -> Value:
    return requantize(
        q, source, grid, rescale_double_up if is_8_bit(source, grid) else rescale_double
    )


# (steps from the zero point, bits of headroom, ratio to the common scale) -> one term of the sum
Addend = Callable[[Value, int, FixedPoint], Value]


def rounded_twice(steps: Value, headroom: int, ratio: FixedPoint) -> Value:
    return rescale_double(steps << headroom, ratio)


def floored_after(steps: Value, headroom: int, ratio: FixedPoint) -> Value:
    return product(steps << headroom, ratio, i64(0)) >> -i64(ratio.shift)


def shifted_before(steps: Value, headroom: int, ratio: FixedPoint) -> Value:
    # The two shifts are merged, so where they come to a right shift, it truncates the input.
    count = headroom + ratio.shift
    return product(steps << maximum(count, 0) >> maximum(-count, 0), ratio, i64(0))


def optimized_addend(grid: AffineGrid) -> Addend:
    """Each type and each way of broadcasting has a loop of its own."""
    runs = grid.broadcast.runs
    fits_five_loops = runs.count(Repeated.A) <= 1 and runs.count(Repeated.B) <= 1
    if grid.broadcast.repeats and not (is_8_bit(grid) and fits_five_loops):
        return rounded_twice
    if grid.codes.min >= 0 or grid.broadcast.innermost in (Repeated.A, Repeated.B):
        return floored_after
    return shifted_before


def scaled_sum(
    addend: Addend,
    sign: int,
    a: Value,
    a_grid: AffineGrid,
    b: Value,
    b_grid: AffineGrid,
    grid: AffineGrid,
) -> Value:
    """a + b, or a - b if `sign` is -1."""
    check_width(
        "arithmetic", 16, a.type, b.type, *(own.codes.storage for own in (a_grid, b_grid, grid))
    )
    headroom = 20 if is_8_bit(a_grid, b_grid, grid) else 15
    common = 2 * maximum(wide_scale(a_grid), wide_scale(b_grid))
    a_term, b_term = (
        i32(addend(steps(q, own), headroom, quantize_multiplier(wide_scale(own) / common)))
        for q, own in ((a, a_grid), (b, b_grid))
    )
    to_output = quantize_multiplier(common / (2**headroom * wide_scale(grid)))
    return rescale_double(signed_sum(a_term, sign, b_term), to_output) + i64(grid.zero_point)


def signed_sum(a: Value, sign: int, b: Value) -> Value:
    return a + b if sign > 0 else a - b


def add_optimized(
    a: Value, a_grid: AffineGrid, b: Value, b_grid: AffineGrid, grid: AffineGrid
) -> Value:
    return add_with(optimized_addend(grid), 1, a, a_grid, b, b_grid, grid)


def add_with(
    addend: Addend,
    sign: int,
    a: Value,
    a_grid: AffineGrid,
    b: Value,
    b_grid: AffineGrid,
    grid: AffineGrid,
) -> Value:
    """With int16 and three powers of two, the finer input is shifted to the output's scale."""
    code = scaled_sum(addend, sign, a, a_grid, b, b_grid, grid)
    if is_8_bit(a_grid, b_grid, grid):
        return code
    (a_power, a_is), (b_power, b_is), (power, out_is) = map(power_of, (a_grid, b_grid, grid))
    applies = a_is & b_is & out_is & equal(maximum(a_power, b_power), power)
    a_term = shift_ties_away(i64(steps(a, a_grid)), power - a_power)
    b_term = shift_ties_away(i64(steps(b, b_grid)), power - b_power)
    return branch(applies, signed_sum(a_term, sign, b_term) + i64(grid.zero_point), code)


def multiply(a: Value, a_grid: AffineGrid, b: Value, b_grid: AffineGrid, grid: AffineGrid) -> Value:
    check_width("arithmetic", 16, a.type, b.type, grid.codes.storage)
    ratio = quantize_multiplier(wide_scale(a_grid) * wide_scale(b_grid) / wide_scale(grid))
    product = i64(steps(a, a_grid)) * i64(steps(b, b_grid))
    return rescale_double(product, ratio) + i64(grid.zero_point)


def finite(x: Value) -> Value:
    """With no fused activation, the clamp is to the largest floats."""
    return where(equal(abs(x), math.inf), copysign(f32(2.0**128 - 2.0**104), x), x)


def measure(low: Value, high: Value, grid: Grid) -> AffineGrid:
    """The converter's rule: for weights if symmetric, and otherwise for activations."""
    codes = grid.codes
    low, high = with_zero(f64(f32(low)), f64(f32(high)))
    if grid.symmetric:
        peak = maximum(maximum(-low, high), NEAR_ZERO / 2)
        middle = 0 if codes.min < 0 else (codes.min + codes.max + 1) // 2
        return grid.affine(f32(peak) / max(codes.steps // 2, 1), as_zero_point(f64(middle), codes))
    margin = where(high - low < NEAR_ZERO, f64(NEAR_ZERO), 0)
    low, high = low - margin, high + margin
    scale = (f32(high) - f32(low)) / codes.steps
    zero_point = round_away(f32(codes.min - low / f64(scale)))
    return grid.affine(scale, as_zero_point(zero_point, codes))


REFERENCE = Dialect(
    name="litert",
    description="LiteRT's reference kernels",
    verified=(Verified("ai-edge-litert 2.4.1", "live"),),
    formulas={
        "quantize": quantize,
        "dequantize": dequantize_in_float32,
        "measure": measure,
        "requantize": requantize,
        "add": partial(add_with, rounded_twice, 1),
        "subtract": partial(add_with, rounded_twice, -1),
        "multiply": multiply,
        "accumulator": accumulators.reference,
        "limit": quantize,  # the code at which a fused activation clamps
        "float_result": finite,  # of a model's float arithmetic
        **litert_layers.REFERENCE,
    },
    signed_scales=(*QUANTIZERS, "requantize", "multiply"),
)

OPTIMIZED = REFERENCE.variant(
    "litert-optimized",
    "LiteRT's optimized kernels, with no delegate",
    quantize=quantize_optimized,
    dequantize=dequantize_optimized,
    requantize=requantize_optimized,
    add=add_optimized,
    accumulator=accumulators.optimized,
    **litert_layers.OPTIMIZED,
)

MICRO = REFERENCE.variant(
    "tflite-micro",
    "TensorFlow Lite Micro's portable kernels",
    Verified("tflite-micro 0.dev20261023182759", "live"),
    add=partial(scaled_sum, rounded_twice, 1),
    subtract=partial(scaled_sum, rounded_twice, -1),
    accumulator=accumulators.micro,
    **litert_layers.MICRO,
)

DIALECTS = (REFERENCE, OPTIMIZED, MICRO)
