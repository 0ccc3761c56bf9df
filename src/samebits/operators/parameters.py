"""Turns a grid's parameters into those that a dialect works from, and notes what must hold."""

from dataclasses import replace
from typing import TypeAlias

import numpy as np

from samebits.dialects.common import as_zero_point, is_usable_scale
from samebits.dialects.dialect import Dialect
from samebits.dialects.grid import AffineGrid, Extremes, Grid, RangeGrid, TensorPeak
from samebits.formats import Float
from samebits.formula import FLOATS, Value, equal, f32, f64, is_finite, is_nan, rint, where, widen
from samebits.formula.primitives import highest, lowest
from samebits.formula.types import Type
from samebits.operators.request import Form

Checks: TypeAlias = dict[Value, str]  # each condition, and what to say if it fails


def blank(form: Form, real: Type) -> Grid:
    return Grid(
        codes=form.codes,
        real=real,
        per_channel=bool(form.grouping.axes),
        blocked=bool(form.grouping.block_sizes),
        measured=form.kind in (Grid, Extremes, TensorPeak),
        symmetric=form.symmetric,
    )


def check_scale(
    form: Form, scale: Value, dialect: str, checks: Checks, *, signed: bool, divides: bool
) -> None:
    refuses_zero = divides or not signed
    wanted = "nonzero" if signed else "positive"
    message = f"scale must be finite and {wanted} in float32, in the dialect {dialect!r}"
    if (form.has_negative_scale and not signed) or (form.has_zero_scale and refuses_zero):
        raise ValueError(f"{message}.")
    if form.is_checked:
        return
    if refuses_zero:
        checks[is_usable_scale(abs(f32(scale)) if signed else f32(scale))] = message
    elif not isinstance(form.codes, Float):  # whose groups may be NaN, as a whole
        checks[is_finite(f32(scale))] = "scale must be finite in float32"


def check_held(grid: Grid, checks: Checks, *, learns: bool) -> None:
    """What building a grid checks, for values that a framework holds."""
    codes = grid.codes
    if isinstance(grid, RangeGrid):
        low, high = f64(grid.min), f64(grid.max)
        checks[is_finite(low) & is_finite(high)] = "min and max must be finite"
        checks[low <= high] = "min must not be above max"
    elif isinstance(grid, AffineGrid) and isinstance(codes, Float):
        checks[equal(f32(grid.zero_point), 0)] = f"zero_point must be 0 for the dtype {codes}"
    elif isinstance(grid, AffineGrid) and learns and grid.zero_point.type in FLOATS:
        # A learned zero point may wander past the codes, and is clamped to them.
        checks[~is_nan(widen(grid.zero_point))] = "zero_point must not be NaN"
    elif isinstance(grid, AffineGrid):
        within = codes.contains(f64(grid.zero_point))
        checks[within] = f"zero_point must be from {codes.min} to {codes.max}"


def with_rounded_zero_point(grid: AffineGrid) -> AffineGrid:
    if grid.zero_point.type not in FLOATS or isinstance(grid.codes, Float):
        return grid
    return replace(grid, zero_point=as_zero_point(rint(widen(grid.zero_point)), grid.codes))


def as_range(grid: AffineGrid) -> RangeGrid:
    """The values of the lowest and the highest code."""
    ends = (grid.codes.min, grid.codes.max)
    return grid.range(*((end - f64(grid.zero_point)) * f64(grid.scale) for end in ends))


def converted(dialect: Dialect, grid: Grid, checks: Checks) -> Grid:
    """The grid in the dialect's own terms."""
    cause = "scale gives" if isinstance(grid, AffineGrid) else "min and max give"
    unusable = f"{cause} no finite, positive step for {grid.real} in the dialect {dialect.name!r}"
    if isinstance(grid, AffineGrid):
        fractional = dialect.fractional_channel_zero_points and grid.per_channel
        if grid.zero_point.type in FLOATS and not fractional:
            zero_point = widen(grid.zero_point)
            message = f"zero_point must be a whole number in the dialect {dialect.name!r}"
            checks[equal(zero_point, rint(zero_point))] = message
            grid = with_rounded_zero_point(grid)
        if dialect.grid is RangeGrid:
            grid = as_range(grid)
    elif isinstance(grid, RangeGrid) and dialect.grid is AffineGrid:
        grid = dialect.measure(widen(grid.min), widen(grid.max), grid)
        checks[is_usable_scale(f32(grid.values[0]))] = unusable
    if (usable := _usable(dialect, grid)) is not None:
        checks[usable] = unusable
    return grid


def _usable(dialect: Dialect, grid: Grid) -> Value | None:
    """Whether the parameters give a step that the formulas can use; None if they all do."""
    return dialect.apply("usable", grid) if dialect.has("usable") else None


def extremes(x: Value) -> tuple[Value, Value]:
    """+inf and -inf where there is nothing but NaN.

    Adding 0 makes -0 into +0, which would otherwise win or lose by the order of the visit.
    """
    return lowest(widen(x)) + 0, highest(widen(x)) + 0


def measured(dialect: Dialect, low: Value, high: Value, grid: Grid, checks: Checks) -> Grid:
    """The dialect's grid for these extremes. An infinite range gives NaN, and fails a check."""
    found = low <= high
    low, high = where(found, low, 0), where(found, high, 0)
    result = dialect.measure(low, high, grid)
    first, second = result.values
    finite = is_finite(low) & is_finite(high) & is_finite(first)
    if isinstance(result, AffineGrid):
        finite &= is_finite(f32(first))
        result = replace(result, scale=where(finite, first, np.nan))
    else:
        usable = _usable(dialect, result)
        finite &= is_finite(second) if usable is None else usable
        result = result.with_values(where(finite, first, np.nan), where(finite, second, np.nan))
    checks[finite] = "x has an infinite range, so no scale fits it. Clip x, or give the grid"
    return result
