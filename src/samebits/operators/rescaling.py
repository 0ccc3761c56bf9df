"""Multiplying accumulators by a number in fixed point."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samebits.dialects.fixed_point import ROUNDINGS, FixedPoint
from samebits.dialects.grid import Grid, Parameter
from samebits.formats import Int
from samebits.formula import Value, i32
from samebits.formula.types import INTEGERS
from samebits.operators.narrow_codes import all_within
from samebits.operators.operator import WHOLE_NUMBERS, Gives, Operator
from samebits.operators.trace import Trace

INT32 = Int.of("int32")


@dataclass(frozen=True, eq=False)
class Multipliers(Grid):
    parameters = tuple(Parameter(name, must_be_float=False) for name in FixedPoint._fields)
    multiplier: Value
    shift: Value


class Rescaling(NamedTuple):
    rounding: str = "double"


def _rescale(trace: Trace, acc: Value) -> list[Value]:
    ((multiplier, shift),) = trace.values
    if not {multiplier.type, shift.type} <= set(INTEGERS):
        raise TypeError("multiplier and shift must be integers. Use quantize_multiplier.")
    trace.checks[INT32.contains(multiplier)] = "multiplier must fit in int32"
    trace.checks[Int(-31, 31).contains(shift)] = "shift must be from -31 to 31"
    if not np.can_cast(acc.type, np.int32):
        trace.checks[all_within(acc, INT32)] = "acc must fit in int32"
    by = FixedPoint(i32(multiplier), i32(shift))
    return [INT32.encode(ROUNDINGS[trace.attributes.rounding](i32(acc), by))]


RESCALE = Operator(
    name="rescale",
    tensors={"acc": WHOLE_NUMBERS},
    gives=Gives.CODES,
    attributes=Rescaling(),
    graph=_rescale,
)
