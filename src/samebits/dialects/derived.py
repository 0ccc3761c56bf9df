"""Operators that follow from a dialect's own formulas, written once for all dialects."""

from typing import Any

from samebits.dialects.common import clamp_to_codes, replace_nan, within_codes
from samebits.dialects.dialect import Dialect, Gradient
from samebits.formula import (
    FLOATS,
    AffineGrid,
    Grid,
    Value,
    cast,
    f32,
    saturate,
    where,
    widen,
)


def rounded(dialect: Dialect[Any], x: Value, grid: Grid) -> Value:
    """The code of x before saturation. NaN takes the code of 0.0."""
    code = dialect.quantize(x, grid)
    if code.type not in FLOATS:
        return code
    return replace_nan(code, without_nan(dialect.quantize(cast(0, x.type), grid), grid))


def without_nan(code: Value, grid: Grid) -> Value:
    """With a denormal scale even 0.0 * (1 / scale) is NaN. The zero point stands in."""
    if code.type not in FLOATS:
        return code
    return replace_nan(
        code, cast(grid.zero_point if isinstance(grid, AffineGrid) else 0, code.type)
    )


def quantize(dialect: Dialect[Any], x: Value, grid: Grid) -> Value:
    return saturate(rounded(dialect, x, grid), grid.codes)


def fake_quantize(dialect: Dialect[Any], x: Value, grid: Grid) -> Value:
    if dialect.fake_quantize:
        return dialect.fake_quantize(x, grid)
    code = rounded(dialect, x, grid)
    if code.type in FLOATS and grid.codes.storage.itemsize <= 2:
        # Staying in floats saves two conversions. Adding 0 is what they would do to -0.
        return dialect.dequantize(f32(clamp_to_codes(code, grid.codes)) + 0, grid)
    return dialect.dequantize(saturate(code, grid.codes), grid)


def inside(dialect: Dialect[Any], x: Value, grid: Grid) -> Value:
    if dialect.inside:
        return dialect.inside(x, grid)
    return within_codes(dialect.quantize(x, grid), grid.codes)


def masked(dy: Value, mask: Value) -> Value:
    """A real product, as in the runtimes: a masked -1 gives -0, and a masked inf gives NaN."""
    dy = widen(dy)
    return dy * cast(mask, dy.type)


def pass_back(dialect: Dialect[Any], dy: Value, mask: Value, grid: Grid) -> Value:
    return dialect.pass_back(dy, mask, grid) if dialect.pass_back else masked(dy, mask)


def straight_through(dialect: Dialect[Any], dy: Value, x: Value, grid: Grid) -> Gradient:
    if dialect.gradient:
        return dialect.gradient(dy, x, grid)
    return Gradient(pass_back(dialect, dy, inside(dialect, x, grid), grid))


def learned_step(
    dialect: Dialect[Any], dy: Value, x: Value, grid: Grid, learned: AffineGrid, factor: Value
) -> Gradient:
    """LSQ (Esser et al., 2020). `grid` is `learned` in the dialect's own terms."""
    mask = inside(dialect, x, grid)
    dx = widen(pass_back(dialect, dy, mask, grid))
    code = clamp_to_codes(rounded(dialect, x, grid), grid.codes)
    steps = cast(code - cast(learned.zero_point, code.type), dx.type)
    dy, x, scale, factor = (cast(value, dx.type) for value in (dy, x, learned.scale, factor))
    slope = where(mask, steps - x * (1 / scale), steps)
    return Gradient(dx, dy * slope * factor, where(mask, 0, -dy * scale * factor))


def learned_range(
    dialect: Dialect[Any], dy: Value, x: Value, grid: Grid, factor: Value
) -> Gradient:
    """Each end of the range takes the gradient of the elements that it clamps."""
    mask = inside(dialect, x, grid)
    code = dialect.quantize(x, grid)
    middle = (grid.codes.min + grid.codes.max) // 2
    factor = cast(factor, widen(dy).type)
    return Gradient(
        pass_back(dialect, dy, mask, grid),
        masked(dy, ~mask & (code <= middle)) * factor,
        masked(dy, ~mask & (code > middle)) * factor,
    )
