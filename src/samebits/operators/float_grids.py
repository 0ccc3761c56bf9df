"""The grids of float formats, as a dialect works from them.

They are symmetric. NaN and infinity are not skipped or refused in measuring: they come through,
in the scale or in the codes, as they do in the runtimes.
"""

from dataclasses import replace

from samebits.dialects.common import peak_of
from samebits.dialects.dialect import Dialect
from samebits.dialects.grid import AffineGrid, Extremes, Grid, RangeGrid, TensorPeak
from samebits.formats import Float
from samebits.formats.floating import E8M0, biased_exponent, power_of_two
from samebits.formula import Value, bitcast, cast, equal, f32, f64, i32, is_nan
from samebits.formula.primitives import peak, repeat
from samebits.formula.types import U8, named_type
from samebits.formula.value import Level
from samebits.operators.parameters import Checks


def with_own_scale(grid: AffineGrid, checks: Checks) -> AffineGrid:
    """In the type that the format has for it. uint8 holds its bits, and any float its value."""
    codes, given = grid.codes, grid.scale
    if not isinstance(codes, Float) or not codes.scale_type:
        return grid
    type = named_type(codes.scale_type)
    if given.type in (type, U8):
        return replace(grid, scale=given if given.type == type else bitcast(given, type))
    is_power = codes.scale_type == E8M0
    scale = power_of_two(biased_exponent(f32(given))) if is_power else cast(given, type)
    message = f"scale must be a {codes.scale_type} value for the dtype {codes}"
    checks[equal(f64(scale), f64(given)) | is_nan(f32(given))] = message
    return replace(grid, scale=scale)


def converted(dialect: Dialect, grid: Grid) -> Grid:
    if isinstance(grid, RangeGrid):
        return _from_peaks(dialect, peak_of(f32(grid.min), f32(grid.max)), grid)
    if type(grid) is dialect.grid:
        return grid
    scale, zero_point, of_tensor = grid.values  # one multiplies, and the other divides
    return grid.of_kind(dialect.grid, scale, zero_point, 1 / f32(of_tensor))


def measured(dialect: Dialect, x: Value, grid: Grid) -> Grid:
    if isinstance(grid, Extremes):
        return _from_peaks(dialect, peak_of(f32(grid.low), f32(grid.high)), grid)
    of_tensor = f32(grid.peak) if isinstance(grid, TensorPeak) else peak(x, Level.UNIFORM)
    return _from_peaks(dialect, peak(x), grid, of_tensor)


def _from_peaks(dialect: Dialect, own: Value, grid: Grid, of_tensor: Value | None = None) -> Grid:
    if dialect.grid is AffineGrid:
        return grid.affine(dialect.apply("measure", own, grid), i32(0))
    if of_tensor is None:
        raise ValueError(f"{grid.codes} takes an Affine or a Dynamic, as it has a tensor scale.")
    scale, tensor_scale = dialect.formulas["measure"](own, of_tensor, grid)
    return grid.of_kind(dialect.grid, scale, i32(0), tensor_scale)


def results(dialect: Dialect, grid: Grid) -> list[Value]:
    """A measured grid's parameters as they are kept, which is without the zero point."""
    scale, _, *of_tensor = grid.values
    kept = dialect.apply("store_scale", scale) if dialect.has("store_scale") else scale
    return [repeat(kept, Level.GROUP), *of_tensor]
