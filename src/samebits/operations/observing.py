"""One step of an observer: its running extremes, and the grid that follows from them."""

import math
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
    is_nan,
    maximum,
    minimum,
    where,
)
from samebits.operations import grids
from samebits.operations.trace import Trace

MIN_MAX, AVERAGE, FUSED = KINDS = ("min-max", "moving-average", "fused")


def observe(
    dialect: Dialect[Any],
    grid: Grid,
    kind: str,
    x: Value,
    state: list[Value],
    settings: list[Value],
) -> list[Value]:
    """The new state (lowest, highest, scale and zero point), and the scale for this batch.

    As in PyTorch, NaN or an infinite range makes that scale NaN, and so the loss. But one batch
    that overflowed must not spoil the rest of the training, so the state stays as it was.
    """
    old_low, old_high, old_scale, old_zero_point = state
    constant, eps, middle, observing, updating = settings
    # The state is a scale and a zero point, which a dialect of ranges has no rule for.
    rule: Any = (dialect if dialect.grid is AffineGrid else PYTORCH).measure
    average: Any = moving_average
    fused = dialect.fused_observer if kind == FUSED else None
    if fused:
        rule, average = fused
    elif isinstance(rule, ObserverRule):
        rule = replace(rule, eps=f32(eps), middle=middle)

    old_low, old_high = f32(old_low), f32(old_high)
    # Extremes skip NaN, so it is counted as +inf.
    low, high = grids.extremes(minimum(f32(x), math.inf))
    looked, finite = ~equal(observing, 0) & (low <= high), is_finite(high - low)
    taken, spoiled = looked & finite, looked & ~finite
    if kind == MIN_MAX:
        low, high = minimum(low, old_low), maximum(high, old_high)
    else:
        first = old_low > old_high
        low = where(first, low, average(old_low, low, f32(constant)))
        high = where(first, high, average(old_high, high, f32(constant)))
    low, high = where(taken, low, old_low), where(taken, high, old_high)

    measured = grids.measured(replace(PYTORCH, measure=rule), low, high, grid, {})
    updates = ~equal(updating, 0)
    # The fused operator makes a grid even before it has seen anything.
    updates &= ~is_nan(high - low) if fused else low <= high
    scale = where(updates, cast(measured.scale, old_scale.type), old_scale)
    zero_point = where(updates, cast(measured.zero_point, old_zero_point.type), old_zero_point)
    return [low, high, scale, zero_point, where(spoiled, math.nan, scale)]


def let_nan_through(trace: Trace) -> None:
    """A scale that counts as checked and is NaN can only be a module's, meant for the loss."""
    form = trace.operation.forms[0]
    if form.kind == "affine" and form.signature is not None:
        diverged = is_nan(f32(trace.pairs[0][0]))
        trace.checks = {holds | diverged: message for holds, message in trace.checks.items()}
