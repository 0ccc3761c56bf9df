"""Cheaper steps with the same bits, for the end of a quantizer: round, offset, saturate, narrow.

Saturating first lets one addition do both the rounding and the conversion, and makes the operands
of a division tame enough to do without dividing.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import and_
from typing import NamedTuple

import numpy as np

from samebits.compiler import bfloat16
from samebits.compiler.estimates import estimate
from samebits.formula import (
    F32,
    F64,
    Value,
    bitcast,
    cast,
    clamp,
    equal,
    f32,
    fma,
    is_nan,
    maximum,
    minimum,
    shortcut,
    where,
)
from samebits.formula.graph import Graph, steps_to, substitute
from samebits.formula.op import Op
from samebits.formula.primitives import ROUNDER
from samebits.formula.sums import REACH, sums
from samebits.formula.types import I16, I32, Type
from samebits.formula.value import Level, node


class _Quantizer(NamedTuple):
    """clamp(rounding(scaled) + zero, low, high), where a NaN gives `for_nan`, or else `low`."""

    scaled: Value
    rounding: Op
    zero: Value
    low: int
    high: int
    for_nan: Value | None


def rewritten(graph: Graph, *, has_fma: bool, packs: bool = False) -> tuple[Graph, list[Value]]:
    """The graph for a main loop, and the conditions on the parameters under which it is right."""
    graph, conditions = _steady_taken(graph)
    for rewrite in (
        bfloat16.with_rough_quotients,
        lambda own: _steady_taken(cheaper(own, has_fma=has_fma, packs=packs)),
        bfloat16.without_nan_tests,
    ):
        graph, more = rewrite(graph)
        conditions += more
    return graph, conditions


def cheaper(graph: Graph, *, has_fma: bool, packs: bool = False) -> Graph:
    """The same results. A step that is right only sometimes is a shortcut.

    A processor that `packs` rounds a float to an integer in one step, and saturates as it narrows.
    """
    changes = {}
    for step in graph.steps:
        if step.level == Level.ELEMENT and (clamped := _saturation(step)):
            narrow = partial(_narrowed, step.type, *clamped[1:], packs)
            if quantizer := _match(step, *clamped):
                changes[step] = _codes(quantizer, step, has_fma, narrow if packs else None)
            elif has_fma and (guess := estimate(clamped[0])):
                changes[step] = shortcut(step, guess[0], narrow(guess[1]))
            elif packs and clamped[0].type == I32:
                changes[step] = narrow(clamped[0])
    return Graph(substitute(graph.outputs, changes))


def _saturation(step: Value) -> tuple[Value, int, int] | None:
    """What a step clamps to narrow codes, and their ends."""
    if step.op is not Op.CAST or step.type.kind not in "iu" or step.type.itemsize > 2:
        return None
    (value,) = step.args
    value = value.args[0] if value.op is Op.TO_INTEGER else value
    if value.op is not Op.MIN or value.args[0].op is not Op.MAX:
        return None
    (value, low), high, own = value.args[0].args, value.args[1], np.iinfo(step.type)
    if not low.op is high.op is Op.CONSTANT or not own.min <= low.number <= high.number <= own.max:
        return None
    ends = int(low.number), int(high.number)
    again = _saturation(value.args[0]) if value.op is Op.CAST else None
    return again if again and again[1:] == ends else (value, *ends)


def _narrowed(
    type: Type, low: int, high: int, packs: bool, whole: Value, zero: Value | int = 0
) -> Value:
    if packs and type.itemsize == 1:
        codes = node(Op.NARROW, type, whole, cast(zero, I16))
        return clamp(codes, low, high)
    return cast(clamp(whole + cast(zero, I32), low, high), type)


def _steady_taken(graph: Graph) -> tuple[Graph, list[Value]]:
    """Takes the shortcuts that depend on the parameters alone, and gives what they need to hold."""
    conditions: list[Value] = []
    while steady := [
        s for s in graph.steps if s.op is Op.SHORTCUT and s.args[0].level < Level.ELEMENT
    ]:
        conditions += (step.args[0] for step in steady)
        graph = Graph(substitute(graph.outputs, {step: step.args[1] for step in steady}))
    return graph, conditions


def _match(step: Value, value: Value, low: int, high: int) -> _Quantizer | None:
    for_nan = None
    if value.op is Op.WHERE and value.args[0] is is_nan(value.args[2]):
        _, for_nan, value = value.args
    zero = f32(0)
    if value.op is Op.ADD and _is_whole(value.args[1]):
        value, zero = value.args
    if value.op not in (Op.RINT, Op.ROUND_AWAY) or (
        for_nan is not None and for_nan.level == Level.ELEMENT
    ):
        return None
    (scaled,) = value.args
    if scaled.type != F32 and not (step.type.itemsize == 1 and _is_wide_quotient(scaled)):
        return None
    if scaled.op is Op.MAX and scaled.args[1] is f32(-np.inf):
        scaled, for_nan = scaled.args[0], None
    return _Quantizer(scaled, value.op, zero, low, high, for_nan)


def _is_wide_quotient(value: Value) -> bool:
    """A float32 element, divided in float64 by a parameter."""
    if value.op is not Op.DIV or value.type != F64:
        return False
    x, scale = value.args
    return x.op is Op.CAST and x.args[0].type == F32 and scale.level < Level.ELEMENT


def _is_whole(value: Value) -> bool:
    """A zero point or an offset, which lies among the codes and so is small."""
    if value.op is Op.CONSTANT:
        return bool(value.number == np.rint(value.number))
    return value.level < Level.ELEMENT and value.op is Op.CAST and value.args[0].type.kind in "iu"


def _codes(
    quantizer: _Quantizer, step: Value, has_fma: bool, narrow: Callable[..., Value] | None
) -> Value:
    scaled, rounding, zero, lowest, highest, for_nan = quantizer
    whole_zero = cast(zero, I32)
    if rounding is Op.RINT and (reach := _reach(scaled)) is not None:
        # Nothing can be NaN or too large to convert, and narrowing saturates integers for free.
        if narrow:
            codes = narrow(node(Op.TO_NEAREST, I32, scaled), whole_zero)
        else:
            whole = bitcast(scaled + ROUNDER, I32) - (bitcast(f32(ROUNDER), I32) - whole_zero)
            codes = cast(clamp(whole, lowest, highest), step.type)
        return shortcut(step, reach < 2.0**21, codes)
    low, high = lowest - f32(zero), highest - f32(zero)
    if_nan = None if for_nan is None else clamp(f32(for_nan) - f32(zero), low, high)
    narrow = narrow if step.type.itemsize == 1 else None
    conditions = []
    # The ends of a byte's codes, less a zero point, are bfloat16s, so clamping may come first.
    is_byte = max(highest, 0) - min(lowest, 0) < 256
    unrounded = bfloat16.before_rounding(scaled) if has_fma and is_byte else None
    scaled = scaled if unrounded is None else unrounded
    if narrow and if_nan is not None and scaled.op in (Op.MUL, Op.DIV, Op.BITCAST):
        conditions, if_nan = [equal(if_nan, 0)], f32(0)  # a mask is cheaper than a blend

    def tamed(value: Value, unit: Value | float = 1) -> Value:
        # Converted, NaN and whatever is too low come to the lowest integer by themselves.
        clamped = minimum(high * unit, value) if narrow else clamp(value, low * unit, high * unit)
        if if_nan is None:
            return clamped
        return where(is_nan(value), if_nan if if_nan is f32(0) else if_nan * unit, clamped)

    if scaled.type == F64:
        # Three float32 roundings move a quotient below 2^8 by less than 2^-14.
        scale = f32(scaled.args[1])
        # A NaN comes through the clamp, and fails the comparison.
        steps = minimum(high, maximum(low, scaled.args[0].args[0] * (1 / scale)))
        from_tie = where(bfloat16.is_moderate(scale), f32(0.5 - 2.0**-14), -1)
        conditions = [abs(steps - (steps + ROUNDER - ROUNDER)) < from_tie]
    elif has_fma and scaled.op is Op.DIV and scaled.args[1].level < Level.ELEMENT:
        # With a correctly rounded inverse, one correction gives the correctly rounded quotient, as
        # long as nothing overflows or underflows (Brisebarre, Muller and Raina, 2004).
        scale = scaled.args[1]
        x, inverse = tamed(scaled.args[0], scale), 1 / scale
        rough = x * inverse
        steps = fma(fma(rough, -scale, x), inverse, rough)
        conditions.append(bfloat16.is_moderate(scale))
    else:
        steps = tamed(scaled)
    if unrounded is not None:
        steps = bfloat16.to_eight_bits(steps)
    if rounding is Op.ROUND_AWAY:
        # A tie's last bit is 0, so setting it moves a tie outward, and no other number past one.
        steps = bitcast(bitcast(steps, I32) | 1, F32)
    if narrow:
        codes = narrow(node(Op.TO_NEAREST, I32, steps), whole_zero)
    else:
        codes = cast(bitcast(steps + ROUNDER, I32), step.type) + cast(whole_zero, step.type)
    return shortcut(step, reduce(and_, conditions), codes) if conditions else codes


def _reach(value: Value) -> Value | None:
    """A bound on a float32 that comes from codes, in terms of the parameters; or None."""
    bounds: dict[Value, Value] = {}
    for step in steps_to([value], stop=lambda step: step.level < Level.ELEMENT):
        source = step.args[0].type if step.op is Op.CAST else F32
        if step.type != F32:
            continue
        if step.level < Level.ELEMENT:
            bounds[step] = abs(step)
        elif source.kind in "iu" and source.itemsize <= 2:
            bounds[step] = f32(2.0 ** (8 * source.itemsize))
        elif step is f32(sums(I32)):
            bounds[step] = f32(REACH)
        elif step.op in (Op.ADD, Op.SUB, Op.MUL, Op.FMA) and bounds.keys() >= set(step.args):
            op = Op.ADD if step.op is Op.SUB else step.op
            bounds[step] = node(op, F32, *(bounds[arg] for arg in step.args))
    return bounds.get(value)
