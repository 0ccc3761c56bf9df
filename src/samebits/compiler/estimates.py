"""Fixed point on a few bytes, estimated in float32.

Products of 64 bits are slow on vectors. But a sum of scaled codes is nearly a linear function of
them, and only near a tie can the two round differently. The bound comes from the graph itself.
"""

from collections.abc import Mapping
from typing import NamedTuple

from samebits.formula import F64, Value, bitcast, f32, f64, fma, i32, i64, where
from samebits.formula.graph import steps_to
from samebits.formula.op import Op
from samebits.formula.types import I32, I64
from samebits.formula.value import Level, node

_FRACTION_BITS = 16


class _Term(NamedTuple):
    """A byte, or a product of two."""

    value: Value
    reach: Value


class _Linear(NamedTuple):
    """Within `error` of `offset` plus each term times its slope. All are float64 parameters."""

    slopes: Mapping[_Term, Value]
    offset: Value
    error: Value

    def times(self, factor: Value) -> "_Linear":
        slopes = {term: slope * factor for term, slope in self.slopes.items()}
        return _Linear(slopes, self.offset * factor, self.error * abs(factor))

    def plus(self, other: "_Linear") -> "_Linear":
        slopes = dict(self.slopes)
        for term, slope in other.slopes.items():
            slopes[term] = slopes[term] + slope if term in slopes else slope
        return _Linear(slopes, self.offset + other.offset, self.error + other.error)

    @property
    def reach(self) -> Value:
        sizes = (abs(slope) * term.reach for term, slope in self.slopes.items())
        return sum(sizes, abs(self.offset) + self.error)


def estimate(exact: Value) -> tuple[Value, Value] | None:
    """For an int64: where it is known without computing it, and its value there as an int32."""
    if exact.type != I64:
        return None
    known: dict[Value, _Linear] = {}
    fits = f64(0) <= 0
    for step in steps_to([exact], stop=lambda step: step.level < Level.ELEMENT):
        if step.type.kind in "iu" and (linear := _linear(step, known)):
            known[step] = linear
            if step.level == Level.ELEMENT and step.type == I32 and step.op is not Op.SHR:
                fits &= linear.reach < 2.0**31 - 1
            elif step.type == I64 and step.op in (Op.MUL, Op.SHL):
                fits &= linear.reach < 2.0**61
    if exact not in known:
        return None
    linear, unit = known[exact], 2.0**_FRACTION_BITS
    # Each slope, the offset and each sum is rounded to float32, and the last to an integer too.
    error = linear.error + linear.reach * ((len(linear.slopes) + 1.1) * 2**-24) + 1 / unit
    highest = f32((linear.offset + error) * unit)
    for term, slope in linear.slopes.items():
        fits &= term.reach <= 2.0**24
        highest = fma(f32(term.value), f32(slope * unit), highest)
    # The integer is at most 2 * error below that, so there may be only one for it to be.
    fits &= (linear.reach < 2.0 ** (30 - _FRACTION_BITS)) & (error < 1)
    margin = i32(where(fits, (2 * error - 1) * unit + 1, unit))
    fixed = node(Op.TO_NEAREST, I32, highest)
    return margin < (fixed & int(unit) - 1), fixed >> _FRACTION_BITS


def _linear(step: Value, known: Mapping[Value, _Linear]) -> _Linear | None:
    """What a step is, if nothing on the way to it overflows."""
    none = f64(0)
    if step.level < Level.ELEMENT:
        return _Linear({}, f64(step), none)
    if step.op is Op.INPUT:
        byte = _Term(step, f64(128 if step.type.kind == "i" else 255))
        return _Linear({byte: f64(1)}, none, none) if step.type.itemsize == 1 else None
    operands = step.args[step.op is Op.WHERE :]
    if step.type not in (I32, I64) or not known.keys() >= set(operands):
        return None
    first, last = known[operands[0]], known[operands[-1]]
    if step.op is Op.CAST:
        return first
    if step.op in (Op.ADD, Op.SUB):
        return first.plus(last if step.op is Op.ADD else last.times(f64(-1)))
    if step.op is Op.MUL and first.slopes and last.slopes:
        product = _Term(i32(operands[0]) * i32(operands[1]), first.reach * last.reach)
        return _Linear({product: f64(1)}, none, none)
    if operands[-1].level == Level.ELEMENT:
        return None
    if step.op is Op.MUL:
        return first.times(last.offset)
    if step.op is Op.WHERE and operands[0].level < Level.ELEMENT:
        return _Linear({}, (first.offset + last.offset) / 2, abs(first.offset - last.offset) / 2)
    if step.op not in (Op.SHL, Op.SHR):
        return None
    count = i64(operands[1] & 8 * step.type.itemsize - 1)
    power = bitcast(1023 + (count if step.op is Op.SHL else -count) << 52, F64)
    dropped = (1 - power) / 2 if step.op is Op.SHR else none  # on average, and at most beyond that
    return first.times(power).plus(_Linear({}, -dropped, dropped))
