"""Turns the user's parameters into the grid that a dialect works from, and notes what must hold."""

from dataclasses import replace
from typing import Any

import numpy as np

from samebits.dialects.common import as_zero_point, is_usable_scale
from samebits.dialects.dialect import Dialect
from samebits.formula import (
    FLOATS,
    AffineGrid,
    Grid,
    RangeGrid,
    Value,
    equal,
    f32,
    f64,
    is_finite,
    is_nan,
    rint,
    where,
    widen,
)
from samebits.formula.primitives import highest, lowest
from samebits.formula.types import Type
from samebits.operations.operation import Form

Checks = dict[Value, str]


def blank(form: Form, real: Type) -> Grid:
    return Grid(
        codes=form.codes,
        real=real,
        per_channel=form.axis is not None,
        blocked=form.block_size is not None,
        measured=form.kind in ("dynamic", "observed"),
        symmetric=form.symmetric,
    )


def parameters(grid: AffineGrid | RangeGrid) -> tuple[Value, Value]:
    return (grid.scale, grid.zero_point) if isinstance(grid, AffineGrid) else (grid.min, grid.max)


def check_scale(
    form: Form, scale: Value, dialect: str, checks: Checks, *, signed: bool, divides: bool
) -> None:
    refuses_zero = divides or not signed
    wanted = "nonzero" if signed else "positive"
    message = f"scale must be finite and {wanted} in float32, in the dialect {dialect!r}"
    if (form.has_negative_scale and not signed) or (form.has_zero_scale and refuses_zero):
        raise ValueError(f"{message}.")
    if form.signature is None and not refuses_zero:
        checks[is_finite(f32(scale))] = "scale must be finite in float32"
    elif form.signature is None:
        checks[is_usable_scale(abs(f32(scale)) if signed else f32(scale))] = message


def given(
    form: Form, real: Type, first: Value, second: Value, checks: Checks, *, learns: bool
) -> Any:
    """The grid as the user gave it. Values that a framework holds are checked on every call."""
    grid, held = blank(form, real), form.signature is None
    if form.kind == "affine":
        if held and learns and second.type in FLOATS:
            # A learned zero point may wander past the codes, and is clamped to them.
            checks[~is_nan(widen(second))] = "zero_point must not be NaN"
        elif held:
            within = (f64(second) >= form.lowest) & (f64(second) <= form.highest)
            checks[within] = f"zero_point must be from {form.lowest} to {form.highest}"
        return grid.affine(first, second)
    if held:
        checks[is_finite(f64(first)) & is_finite(f64(second))] = "min and max must be finite"
        checks[f64(first) <= f64(second)] = "min must not be above max"
    return grid.range(first, second)


def with_rounded_zero_point(grid: AffineGrid) -> AffineGrid:
    if grid.zero_point.type not in FLOATS:
        return grid
    return replace(grid, zero_point=as_zero_point(rint(widen(grid.zero_point)), grid.codes))


def as_range(grid: AffineGrid) -> RangeGrid:
    """The values of the lowest and the highest code."""
    ends = (grid.codes.min, grid.codes.max)
    return grid.range(*((end - f64(grid.zero_point)) * f64(grid.scale) for end in ends))


def converted(dialect: Dialect[Any], grid: AffineGrid | RangeGrid, checks: Checks) -> Any:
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
    elif dialect.grid is AffineGrid:
        grid = dialect.measure(widen(grid.min), widen(grid.max), grid)
        checks[is_usable_scale(f32(parameters(grid)[0]))] = unusable
    if dialect.usable and (usable := dialect.usable(grid)) is not None:
        checks[usable] = unusable
    return grid


def extremes(x: Value) -> tuple[Value, Value]:
    """+inf and -inf where there is nothing but NaN.

    Adding 0 makes -0 into +0, which would otherwise win or lose by the order of the visit.
    """
    return lowest(widen(x)) + 0, highest(widen(x)) + 0


def measured(dialect: Dialect[Any], low: Value, high: Value, grid: Grid, checks: Checks) -> Any:
    """The dialect's grid for these extremes. An infinite range gives NaN, and fails a check."""
    found = low <= high
    low, high = where(found, low, 0), where(found, high, 0)
    result = dialect.measure(low, high, grid)
    first, second = parameters(result)
    finite = is_finite(low) & is_finite(high) & is_finite(first)
    if isinstance(result, AffineGrid):
        finite &= is_finite(f32(first))
        result = replace(result, scale=where(finite, first, np.nan))
    else:
        usable = dialect.usable(result) if dialect.usable else None
        finite &= is_finite(second) if usable is None else usable
        result = result.range(where(finite, first, np.nan), where(finite, second, np.nan))
    checks[finite] = "x has an infinite range, so no scale fits it. Clip x, or give the grid"
    return result
