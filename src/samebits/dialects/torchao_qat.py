"""torchao's fake-quantizers for training, and the gradients that autograd takes through them.

Each backward formula gives dx, and then the terms that autograd sums for each use of a parameter.
"""

import math
import operator
from functools import partial

from samebits.dialects import torchao
from samebits.dialects.common import middle_code
from samebits.dialects.dialect import QUANTIZERS, Dialect, Family
from samebits.dialects.grid import AffineGrid, Grid
from samebits.dialects.microscaling import elements
from samebits.dialects.tensor_math import as_data, in_own_type, narrowed, over, promoted, quotient
from samebits.formats.floating import FLOAT8, Specials
from samebits.formula import F32, Value, cast, copysign, equal, f32, maximum, minimum, rint, where
from samebits.formula.primitives import peak, total

_times = partial(promoted, operator.mul)


def _clamped(code: Value, grid: Grid) -> Value:
    """NaN stays."""
    return minimum(grid.codes.max, maximum(grid.codes.min, f32(code)))


def _if_within(code: Value, grid: Grid, gradient: Value) -> Value:
    return where((f32(code) >= grid.codes.min) & (f32(code) <= grid.codes.max), gradient, 0)


def _code(x: Value, grid: AffineGrid) -> Value:
    scaled = _times(narrowed(x), over(1, grid.scale))
    if grid.measured:  # so the zero point is a code, and the sum is exact among the codes
        return rint(f32(scaled)) + f32(grid.zero_point)
    return promoted(operator.add, in_own_type(rint, scaled), narrowed(grid.zero_point))


def _steps(code: Value, grid: AffineGrid) -> Value:
    if grid.measured:
        return _clamped(code, grid) - f32(grid.zero_point)
    q, zero_point = as_data(_clamped(code, grid), grid), as_data(grid.zero_point, grid)
    return f32(promoted(operator.sub, q, zero_point))


def intx(x: Value, grid: AffineGrid) -> Value:
    return _steps(_code(x, grid), grid) * f32(grid.scale)


def intx_backward(dy: Value, x: Value, grid: AffineGrid) -> list[Value]:
    """The uses are the scale, the zero point that is taken away and that is added, and 1/scale."""
    dy, x, scale, code = narrowed(dy), narrowed(x), narrowed(grid.scale), _code(x, grid)
    product_type = _times(x, scale).type
    of_steps = as_data(_times(dy, scale), grid)
    of_code = _if_within(code, grid, of_steps)
    return [
        _times(of_code, over(1, scale)),
        cast(f32(dy) * _steps(code, grid), product_type),
        in_own_type(operator.neg, of_steps),
        cast(of_code, code.type),
        cast(f32(of_code) * f32(x), product_type),
    ]


def measure_offset(low: Value, high: Value, grid: Grid, eps: float | None) -> tuple[Value, Value]:
    """An asymmetric group's scale, and the middle code's value, which is used as its zero point."""
    scale = quotient(as_data(high - low, grid), grid.codes.steps)
    scale = as_data(maximum(f32(scale), 1e-6 if eps is None else eps), grid)
    half_range = as_data(f32(scale) * middle_code(grid.codes), grid)
    return scale, as_data(f32(low) + f32(half_range), grid)


def int4(x: Value, grid: AffineGrid) -> Value:
    """Int4WeightFakeQuantizer. In the zero point's place it has the group's minimum."""
    middle = middle_code(grid.codes)
    code = _clamped(rint((x - grid.zero_point) / grid.scale), grid)
    return (code - middle) * grid.scale + (grid.zero_point + grid.scale * middle)


def int4_backward(dy: Value, x: Value, grid: AffineGrid) -> list[Value]:
    """The uses: the middle code's value, the scale in a product and a quotient, and the least."""
    scaled = (x - grid.zero_point) / grid.scale
    of_code = _if_within(rint(scaled), grid, dy * grid.scale)
    steps, dx = _clamped(rint(scaled), grid) - middle_code(grid.codes), of_code / grid.scale
    return [dx, dy, dy * steps, -of_code * (scaled / grid.scale), -dx]


def float8(x: Value, grid: AffineGrid) -> Value:
    return grid.codes.clamp(torchao.quantize_float8(x, grid)) * f32(grid.scale)


def float8_backward(dy: Value, x: Value, grid: AffineGrid) -> list[Value]:
    """The gradient passes through a float8 tensor, and so is rounded: most small ones become 0.

    The uses are the scale that multiplies and that divides.
    """
    codes, scale, scaled = elements(grid), f32(grid.scale), torchao.quantize_float8(x, grid)
    wanted = f32(dy) * scale
    of_code = codes.clamp(wanted)
    if codes.specials is not Specials.TOP_CODE:  # PyTorch's cast saturates only in e4m3fn
        past = math.inf if codes.specials is Specials.TOP_EXPONENT else math.nan
        overflows = abs(wanted) >= codes.max + codes.top_step / 2
        of_code = where(overflows, copysign(past, wanted), of_code)
    of_code = _if_within(scaled, grid, of_code)
    return [of_code / scale, f32(dy) * codes.clamp(scaled), -of_code * (scaled / scale)]


def shared_out(gradient: Value, x: Value, extreme: Value) -> Value:
    """The gradient of a group's extreme goes in equal parts to the elements that reach it."""
    reaches = f32(equal(f32(x), f32(extreme)))
    return cast(
        f32(quotient(gradient, cast(total(reaches), gradient.type))) * reaches, gradient.type
    )


def shared_by_peaks(gradient: Value, x: Value, own_peak: Value) -> Value:
    sign = f32(f32(x) > 0) - f32(f32(x) < 0)
    return f32(shared_out(gradient, abs(f32(x)), own_peak)) * sign


def _float8_gradient(dy: Value, x: Value, grid: AffineGrid) -> Value:
    dx, *terms = float8_backward(dy, x, grid)
    if not grid.measured:
        return dx
    of_scale = f32(total(terms[0])) + f32(total(terms[1]))
    of_peak = quotient(as_data(of_scale, grid), grid.codes.max)
    return f32(as_data(dx, grid)) + shared_by_peaks(of_peak, x, peak(x))


DIALECTS = (
    Dialect(
        name="torchao-qat",
        description="torchao's fake-quantizers for training, with their gradients",
        verified=torchao.TORCHAO.verified,
        formulas={
            **torchao.TORCHAO.formulas,
            "measure": partial(torchao.measure, scale_type=F32),
            "fake_quantize": intx,
            "scaled_gradient": lambda dy, x, grid: intx_backward(dy, x, grid)[0],
        },
        families=(
            Family(
                FLOAT8,
                torchao.FLOAT8_FORMULAS
                | {"fake_quantize": float8, "scaled_gradient": _float8_gradient},
                scale_rule=torchao.FLOAT8_RULE,
            ),
        ),
        signed_scales=QUANTIZERS,
    ),
)
