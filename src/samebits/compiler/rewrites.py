"""Cheaper steps with the same bits, for the end of a quantizer: round, offset, saturate, narrow.

Saturating first lets one addition do both the rounding and the conversion, and makes the operands
of a division tame enough to do without dividing.
"""

from typing import NamedTuple

import numpy as np

from samebits.compiler.expansions import pushed_outward
from samebits.formula import (
    F32,
    F64,
    Value,
    bitcast,
    cast,
    clamp,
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
from samebits.formula.types import I32
from samebits.formula.value import Level, node


class _Quantizer(NamedTuple):
    """clamp(rounding(scaled) + zero, low, high), where a NaN gives `for_nan`, or else `low`."""

    scaled: Value
    rounding: Op
    zero: Value
    low: Value
    high: Value
    for_nan: Value | None


def rewritten(graph: Graph, *, has_fma: bool) -> tuple[Graph, list[Value]]:
    """The graph for a main loop, and the conditions on the parameters under which it is right."""
    graph, conditions = _steady_taken(graph)
    graph, more = _steady_taken(cheaper(graph, has_fma=has_fma))
    return graph, conditions + more


def cheaper(graph: Graph, *, has_fma: bool) -> Graph:
    """The same results. A step that is right only sometimes is a shortcut."""
    found = ((step, _match(step)) for step in graph.steps if step.level == Level.ELEMENT)
    changes = {step: _codes(match, step, has_fma) for step, match in found if match}
    return Graph(substitute(graph.outputs, changes))


def _steady_taken(graph: Graph) -> tuple[Graph, list[Value]]:
    """Takes the shortcuts that depend on the parameters alone, and gives what they need to hold."""
    conditions: list[Value] = []
    while steady := [
        s for s in graph.steps if s.op is Op.SHORTCUT and s.args[0].level < Level.ELEMENT
    ]:
        conditions += (step.args[0] for step in steady)
        graph = Graph(substitute(graph.outputs, {step: step.args[1] for step in steady}))
    return graph, conditions


def _match(step: Value) -> _Quantizer | None:
    chain, value = [], step
    for op in (Op.CAST, Op.TO_INTEGER, Op.MIN, Op.MAX):
        if value.op != op:
            return None
        chain.append(value)
        value = value.args[0]
    high, low = chain[2].args[1], chain[3].args[1]
    if step.type.kind not in "iu" or step.type.itemsize > 2 or not high.op == low.op is Op.CONSTANT:
        return None
    if max(abs(low.number), abs(high.number)) > 2**16:
        return None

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


def _codes(quantizer: _Quantizer, step: Value, has_fma: bool) -> Value:
    scaled, rounding, zero, low, high, for_nan = quantizer
    if rounding is Op.RINT and (reach := _reach(scaled)) is not None:
        # Nothing can be NaN or too large to convert, and narrowing saturates integers for free.
        whole = bitcast(scaled + ROUNDER, I32) - (bitcast(f32(ROUNDER), I32) - cast(zero, I32))
        codes = cast(clamp(whole, int(low.number), int(high.number)), step.type)
        return shortcut(step, reach < 2.0**21, codes)

    low, high, zero = f32(low) - f32(zero), f32(high) - f32(zero), f32(zero)
    if_nan = None if for_nan is None else clamp(f32(for_nan) - zero, low, high)

    def tamed(value: Value, unit: Value | float = 1) -> Value:
        clamped = clamp(value, low * unit, high * unit)
        return clamped if if_nan is None else where(is_nan(value), if_nan * unit, clamped)

    if scaled.type == F64:
        # Three float32 roundings move a quotient below 2^8 by less than 2^-14.
        scale = f32(scaled.args[1])
        # A NaN comes through the clamp, and fails the comparison.
        steps = minimum(high, maximum(low, scaled.args[0].args[0] * (1 / scale)))
        from_tie = where(_is_moderate(scale), f32(0.5 - 2.0**-14), -1)
        valid = abs(steps - (steps + ROUNDER - ROUNDER)) < from_tie
    elif has_fma and scaled.op is Op.DIV and scaled.args[1].level < Level.ELEMENT:
        # With a correctly rounded inverse, one correction gives the correctly rounded quotient, as
        # long as nothing overflows or underflows (Brisebarre, Muller and Raina, 2004).
        scale = scaled.args[1]
        x, inverse = tamed(scaled.args[0], scale), 1 / scale
        rough = x * inverse
        steps = fma(fma(rough, -scale, x), inverse, rough)
        valid = _is_moderate(scale)
    else:
        steps, valid = tamed(scaled), None

    if rounding is Op.RINT:
        whole = bitcast(steps + ROUNDER, I32)
    else:
        whole = node(Op.TO_INTEGER, I32, pushed_outward(steps))
    codes = cast(whole, step.type) + cast(cast(zero, I32), step.type)
    return codes if valid is None else shortcut(step, valid, codes)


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
        elif step.op in (Op.ADD, Op.SUB, Op.MUL, Op.FMA) and bounds.keys() >= set(step.args):
            op = Op.ADD if step.op is Op.SUB else step.op
            bounds[step] = node(op, F32, *(bounds[arg] for arg in step.args))
    return bounds.get(value)


def _is_moderate(scale: Value) -> Value:
    return (scale > 2.0**-60) & (scale < 2.0**60)
