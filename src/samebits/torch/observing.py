"""One step of an observer: its running extremes, and the grid that follows from them."""

import math
from dataclasses import replace
from typing import NamedTuple

from samebits.dialects.dialect import Formula
from samebits.dialects.grid import AffineGrid
from samebits.dialects.measuring import ObserverRule
from samebits.dialects.pytorch import PYTORCH
from samebits.formula import (
    F32,
    Value,
    branch,
    cast,
    equal,
    f32,
    is_finite,
    is_nan,
    maximum,
    minimum,
    where,
)
from samebits.operators import parameters
from samebits.operators.operator import REALS, Gives, Operator
from samebits.operators.trace import Trace, per_group

MIN_MAX, AVERAGE, FUSED = KINDS = ("min-max", "moving-average", "fused")


class Observer(NamedTuple):
    kind: str = AVERAGE


def _moving_average(old: Value, new: Value, constant: Value) -> Value:
    return old + constant * (new - old)


def _observe(trace: Trace, x: Value) -> list[Value]:
    """The new state (lowest, highest, scale and zero point), and the scale for this batch.

    As in PyTorch, NaN or an infinite range makes that scale NaN, and so the loss. But one batch
    that overflowed must not spoil the rest of the training, so the state stays as it was.
    """
    (old_low, old_high), (old_scale, old_zero_point) = trace.values
    constant, eps, middle, observing, updating = trace.numbers
    dialect, kind = trace.dialect, trace.attributes.kind
    # The state is a scale and a zero point, which a dialect of ranges has no rule for.
    rule = (dialect if dialect.grid is AffineGrid else PYTORCH).formulas["measure"]
    average: Formula = _moving_average
    if fused := kind == FUSED and dialect.has("fused_measure"):
        rule = dialect.formulas["fused_measure"]
        average = dialect.formulas.get("fused_average", average)
    elif isinstance(rule, ObserverRule):
        rule = replace(rule, eps=f32(eps), middle=middle)

    old_low, old_high = f32(old_low), f32(old_high)
    # Extremes skip NaN, so it is counted as +inf.
    seen = branch(equal(observing, 0), math.nan, minimum(f32(x), math.inf))
    low, high = parameters.extremes(seen)
    looked, finite = low <= high, is_finite(high - low)
    taken, spoiled = looked & finite, looked & ~finite
    if kind == MIN_MAX:
        low, high = minimum(low, old_low), maximum(high, old_high)
    else:
        first = old_low > old_high
        low = where(first, low, average(old_low, low, f32(constant)))
        high = where(first, high, average(old_high, high, f32(constant)))
    low, high = where(taken, low, old_low), where(taken, high, old_high)

    by_rule, grid = (
        replace(PYTORCH, formulas={"measure": rule}),
        parameters.blank(trace.request.forms[0], F32),
    )
    new_scale, new_zero_point = parameters.measured(by_rule, low, high, grid, {}).values
    updates = ~equal(updating, 0)
    # The fused operator makes a grid even before it has seen anything.
    updates &= ~is_nan(high - low) if fused else low <= high
    # A learned scale is kept positive, so none may start out negative, as MatMulNBits' can.
    scale = where(updates, cast(abs(new_scale), old_scale.type), old_scale)
    zero_point = where(updates, cast(new_zero_point, old_zero_point.type), old_zero_point)
    return per_group(low, high, scale, zero_point, where(spoiled, math.nan, scale))


OBSERVE = Operator(
    name="torch.observing:observe",
    tensors={"x": REALS},
    gives=Gives.GRID,
    attributes=Observer(),
    single=lambda parameters: parameters[0],  # the state keeps its shape
    graph=_observe,
)
