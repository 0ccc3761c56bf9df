"""One step of an observer: its running extremes, and the grid that follows from them."""

from dataclasses import replace
from typing import Any

from samebits.dialects.dialect import Dialect
from samebits.dialects.measuring import ObserverRule, moving_average
from samebits.dialects.pytorch import PYTORCH
from samebits.formula import (
    AffineGrid,
    Grid,
    Value,
    cast,
    equal,
    f32,
    is_finite,
    maximum,
    minimum,
    where,
)
from samebits.operations import grids

MIN_MAX, AVERAGE, FUSED = KINDS = ("min-max", "moving-average", "fused")


def observe(
    dialect: Dialect[Any],
    grid: Grid,
    kind: str,
    x: Value,
    state: list[Value],
    settings: list[Value],
) -> list[Value]:
    """The new state: lowest, highest, scale and zero point."""
    old_low, old_high, old_scale, old_zero_point = state
    constant, eps, middle, observing, updating = settings
    # The state is a scale and a zero point, which a dialect of ranges has no rule for.
    rule: Any = (dialect if dialect.grid is AffineGrid else PYTORCH).measure
    average: Any = moving_average
    if kind == FUSED and dialect.fused_observer:
        rule, average = dialect.fused_observer
    elif isinstance(rule, ObserverRule):
        rule = replace(rule, eps=f32(eps), middle=middle)

    old_low, old_high = f32(old_low), f32(old_high)
    low, high = grids.extremes(f32(x))
    # One batch that overflowed must not spoil the range for the rest of the training.
    taken = ~equal(observing, 0) & is_finite(high - low)
    if kind == MIN_MAX:
        low, high = minimum(low, old_low), maximum(high, old_high)
    else:
        first = old_low > old_high
        low = where(first, low, average(old_low, low, f32(constant)))
        high = where(first, high, average(old_high, high, f32(constant)))
    low, high = where(taken, low, old_low), where(taken, high, old_high)

    measured = grids.measured(replace(PYTORCH, measure=rule), low, high, grid, {})
    updates = ~equal(updating, 0) & (low <= high)
    scale = where(updates, cast(measured.scale, old_scale.type), old_scale)
    zero_point = where(updates, cast(measured.zero_point, old_zero_point.type), old_zero_point)
    return [low, high, scale, zero_point]
