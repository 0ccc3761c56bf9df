"""Formulas that follow from a dialect's own, written once for all dialects.

A dialect may bring its own `code_of_zero(grid)`, `fake_quantize(x, grid)`, `inside(x, grid)`,
`pass_back(dy, inside, grid)`, `gradient(dy, x, grid)` and `learnable_gradient(dy, x, grid,
grad_factor)`. Where a mask is not enough to pass dy back, it brings `scaled_gradient(dy, x, grid)`.
"""

from samebits.dialects.common import replace_nan
from samebits.dialects.dialect import Dialect, Gradient
from samebits.dialects.grid import AffineGrid, Grid
from samebits.formats import Int
from samebits.formula import FLOATS, Value, cast, where, widen


def rounded(dialect: Dialect, x: Value, grid: Grid) -> Value:
    """The code of x before saturation. Among integers, NaN takes the code of 0.0."""
    code = dialect.apply("quantize", x, grid)
    if code.type not in FLOATS or not isinstance(grid.codes, Int):
        return code
    if dialect.has("code_of_zero"):
        return replace_nan(code, dialect.apply("code_of_zero", grid))
    return replace_nan(code, without_nan(dialect.apply("quantize", cast(0, x.type), grid), grid))


def without_nan(code: Value, grid: Grid) -> Value:
    """With a denormal scale even 0.0 * (1 / scale) is NaN. The zero point stands in."""
    if code.type not in FLOATS:
        return code
    return replace_nan(
        code, cast(grid.zero_point if isinstance(grid, AffineGrid) else 0, code.type)
    )


def quantize(dialect: Dialect, x: Value, grid: Grid) -> Value:
    return grid.codes.encode(rounded(dialect, x, grid))


def fake_quantize(dialect: Dialect, x: Value, grid: Grid) -> Value:
    if dialect.has("fake_quantize"):
        return dialect.apply("fake_quantize", x, grid)
    return dialect.apply("dequantize", grid.codes.as_decoded(rounded(dialect, x, grid)), grid)


def inside(dialect: Dialect, x: Value, grid: Grid) -> Value:
    if dialect.has("inside"):
        return dialect.apply("inside", x, grid)
    return grid.codes.contains(dialect.apply("quantize", x, grid))


def masked(dy: Value, mask: Value) -> Value:
    """A real product, as in the runtimes: a masked -1 gives -0, and a masked inf gives NaN."""
    dy = widen(dy)
    return dy * cast(mask, dy.type)


def pass_back(dialect: Dialect, dy: Value, mask: Value, grid: Grid) -> Value:
    return (
        dialect.apply("pass_back", dy, mask, grid) if dialect.has("pass_back") else masked(dy, mask)
    )


def straight_through(dialect: Dialect, dy: Value, x: Value, grid: Grid) -> Gradient:
    if dialect.has("scaled_gradient"):
        return Gradient(dialect.apply("scaled_gradient", dy, x, grid))
    if dialect.has("gradient"):
        return Gradient(*dialect.formulas["gradient"](dy, x, grid))
    return Gradient(pass_back(dialect, dy, inside(dialect, x, grid), grid))


def learned_step(
    dialect: Dialect, dy: Value, x: Value, grid: Grid, learned: AffineGrid, factor: Value
) -> Gradient:
    """LSQ (Esser et al., 2020). `grid` is `learned` in the dialect's own terms."""
    mask = inside(dialect, x, grid)
    dx = widen(pass_back(dialect, dy, mask, grid))
    code = grid.codes.clamp(rounded(dialect, x, grid))
    steps = cast(code - cast(learned.zero_point, code.type), dx.type)
    dy, x, scale, factor = (cast(value, dx.type) for value in (dy, x, learned.scale, factor))
    slope = where(mask, steps - x * (1 / scale), steps)
    of_zero_point = where(mask, 0, -dy * scale * factor) if isinstance(grid.codes, Int) else None
    return Gradient(dx, dy * slope * factor, of_zero_point)


def learned_range(dialect: Dialect, dy: Value, x: Value, grid: Grid, factor: Value) -> Gradient:
    """Each end of the range takes the gradient of the elements that it clamps."""
    mask = inside(dialect, x, grid)
    code = dialect.apply("quantize", x, grid)
    middle = (grid.codes.min + grid.codes.max) // 2
    factor = cast(factor, widen(dy).type)
    return Gradient(
        pass_back(dialect, dy, mask, grid),
        masked(dy, ~mask & (code <= middle)) * factor,
        masked(dy, ~mask & (code > middle)) * factor,
    )
