"""PyTorch's CPU operators, on x86 with FMA."""

from collections.abc import Callable

from samebits.dialects.common import dequantize_in_float32, replace_nan, steps_from_zero
from samebits.dialects.derived import masked
from samebits.dialects.dialect import QUANTIZERS, Dialect, Gradient, Verified
from samebits.dialects.grid import AffineGrid
from samebits.dialects.layer import Layer, scale_in_float32
from samebits.dialects.measuring import fbgemm_rule, observer_rule
from samebits.formula import (
    F16,
    F32,
    F64,
    FLOATS,
    Value,
    cast,
    clamp,
    f32,
    f64,
    fma,
    i32,
    rint,
    trunc,
    where,
    widen,
)
from samebits.formula.sums import Pairing


def scale_by_inverse(x: Value, grid: AffineGrid) -> Value:
    # 1 / scale is rounded first, so this is not x / scale. In float32, x = 1.55 with
    # scale = 0.1 rounds to 16 this way and to 15 by division.
    inverse = 1 / f32(grid.scale)
    return x * cast(inverse, x.type)


def zero_point_after(x: Value, grid: AffineGrid) -> Value:
    scaled = scale_by_inverse(x, grid)
    rounded = rint(scaled)
    return rounded + cast(grid.zero_point, x.type)


def zero_point_before(x: Value, grid: AffineGrid) -> Value:
    scaled = scale_by_inverse(x, grid)
    shifted = scaled + cast(grid.zero_point, x.type)
    return rint(f32(shifted))


def zero_point_fused(x: Value, grid: AffineGrid) -> Value:
    inverse = 1 / f32(grid.scale)
    shifted = fma(x, inverse, f32(grid.zero_point))
    return rint(shifted)


def has_float_zero_point(grid: AffineGrid) -> bool:
    return grid.zero_point.type in FLOATS


def quantize(x: Value, grid: AffineGrid) -> Value:
    order = zero_point_before if has_float_zero_point(grid) else zero_point_after
    return order(f32(x), grid)


def quantize_2_13(x: Value, grid: AffineGrid) -> Value:
    vectorised = not grid.per_channel and grid.codes.storage.itemsize == 1
    order = zero_point_fused if vectorised else zero_point_before
    return order(f32(x), grid)


def dequantize_by_given_scale(q: Value, grid: AffineGrid) -> Value:
    steps = f32(q) - f32(grid.zero_point)
    if grid.scale.type == F64 and not has_float_zero_point(grid):
        return f32(f64(steps) * grid.scale)
    return steps * f32(grid.scale)


def dequantize(q: Value, grid: AffineGrid) -> Value:
    return (dequantize_by_given_scale if grid.per_channel else dequantize_in_float32)(q, grid)


def fake_code(x: Value, grid: AffineGrid) -> Value:
    """The code that fake-quantize rounds to. Unlike quantize, it keeps float64 input."""
    x = widen(x)
    if not has_float_zero_point(grid):
        return zero_point_after(x, grid)
    fused = x.type == F32 and grid.zero_point.type != F16
    return (zero_point_fused if fused else zero_point_before)(x, grid)


def fake_quantize(x: Value, grid: AffineGrid) -> Value:
    code = fake_code(x, grid)
    if not grid.per_channel:
        # Here the source clamps before it casts to an integer, so NaN gives the lowest code.
        return dequantize_in_float32(grid.codes.clamp(code), grid)
    code = replace_nan(code, rint(cast(grid.zero_point, code.type)))
    code = grid.codes.clamp(code)
    # The source multiplies in float64. Two float32 factors give the same bits in float32.
    if x.type == F64 or has_float_zero_point(grid):
        code = f64(code) + 0  # it passes through an integer, which has no -0
    return steps_from_zero(code, grid) * cast(f32(grid.scale), code.type)


def inside(x: Value, grid: AffineGrid) -> Value:
    code = fake_code(x, grid)
    if grid.per_channel:
        return grid.codes.contains(code)
    # Per tensor the bounds are rounded to the code's type, so 2^31 counts as an int32.
    return (code >= grid.codes.min) & (code <= grid.codes.max)


def backward_grid(grid: AffineGrid) -> AffineGrid:
    """The learnable backward pass rounds the zero point by itself.

    Per tensor it adds a half and truncates, so -3 becomes -2 and 2.5 becomes 3.
    """
    zero_point, codes = f32(grid.zero_point), grid.codes
    zero_point = rint(zero_point) if grid.per_channel else trunc(zero_point + 0.5)
    return grid.affine(f32(grid.scale), clamp(zero_point + 0, codes.min, codes.max))


def learnable_terms(
    dy: Value, grid: AffineGrid, factor: Value, steps: Value, error: Value, in_range: Value
) -> tuple[Value, Value]:
    """An element's share in the gradients of the scale and of the zero point."""
    of_scale = where(in_range, dy * error * (1 / grid.scale), dy * steps) * factor
    return of_scale, where(in_range, 0, -dy * grid.scale * factor)


def learnable_gradient(
    dy: Value,
    x: Value,
    grid: AffineGrid,
    factor: Value,
    order: Callable[[Value, AffineGrid], Value] = zero_point_fused,
) -> Gradient:
    """On the CPU the zero point is inside the rounding here, though not in the forward pass."""
    dy, x, grid = f32(dy), f32(x), backward_grid(grid)
    code = order(x, grid)
    in_range = grid.codes.contains(code)
    steps = f32(steps_from_zero(grid.codes.clamp(code), grid))
    error = fma(steps, grid.scale, -x)
    terms = learnable_terms(dy, grid, f32(factor), steps, error, in_range)
    return Gradient(masked(dy, in_range), *terms)


def add(a: Value, a_grid: AffineGrid, b: Value, b_grid: AffineGrid, grid: AffineGrid) -> Value:
    return zero_point_after(_addend(a, a_grid) + _addend(b, b_grid), grid)


def add_2_13(a: Value, a_grid: AffineGrid, b: Value, b_grid: AffineGrid, grid: AffineGrid) -> Value:
    """Only the 32-bit loop goes through the quantize that 2.13 changed."""
    order = zero_point_before if grid.codes.storage.itemsize > 1 else zero_point_after
    return order(_addend(a, a_grid) + _addend(b, b_grid), grid)


def _addend(q: Value, grid: AffineGrid) -> Value:
    scale = f32(grid.scale)
    return fma(scale, f32(q), scale * -f32(grid.zero_point))


def multiply(a: Value, a_grid: AffineGrid, b: Value, b_grid: AffineGrid, grid: AffineGrid) -> Value:
    ratio = f32(a_grid.scale) * f32(b_grid.scale) * (1 / f32(grid.scale))
    product = f32(steps_from_zero(a, a_grid) * steps_from_zero(b, b_grid))
    scaled = product * ratio
    rounded = rint(scaled) if grid.codes.bits <= 16 else f64(rint(scaled))
    return rounded + cast(grid.zero_point, rounded.type)


def accumulator(acc: Value, layer: Layer) -> Value:
    """FBGEMM adds the bias to the accumulator as a float."""
    step = f32(layer.x.scale) * f32(layer.w.scale)
    if layer.w.per_channel:
        biased = f32(acc) + layer.float_bias / step
    else:
        biased = fma(layer.float_bias, 1 / step, f32(acc))
    return scale_in_float32(biased, step / f32(layer.y.scale), layer.y)


def saturating_pairs(layer: Layer) -> Pairing | None:
    return Pairing.ALONG_WINDOW if layer.is_unsigned_by_signed else None


PYTORCH = Dialect(
    name="pytorch",
    description="PyTorch 2.12 and 2.14 on an x86 CPU; measures as its observers do",
    verified=(Verified("torch 2.14.1", "recording"), Verified("torch 2.13.0", "live")),
    formulas={
        "quantize": quantize,
        "dequantize": dequantize,
        "measure": observer_rule,
        "fused_measure": fbgemm_rule,
        "fake_quantize": fake_quantize,
        "inside": inside,
        "learnable_gradient": learnable_gradient,
        "add": add,
        "multiply": multiply,
        "accumulator": accumulator,
        "bias": lambda layer: i32(0),  # it takes floats, and keeps them out of the sums
        "pairs": saturating_pairs,
    },
    signed_scales=(*QUANTIZERS, "add", "multiply"),
    fractional_channel_zero_points=True,
)

DIALECTS = (
    PYTORCH,
    PYTORCH.variant(
        "pytorch-fused", "As pytorch, but measures as the fused observer does", measure=fbgemm_rule
    ),
    PYTORCH.variant(
        "pytorch-2.13",
        "PyTorch 2.13, whose quantize has the zero point inside the rounding",
        Verified("torch 2.13.0", "live"),
        quantize=quantize_2_13,
        add=add_2_13,
    ),
)
