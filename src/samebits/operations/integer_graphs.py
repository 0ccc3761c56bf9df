"""The graphs of operations from integers to integers."""

import operator
from dataclasses import replace
from functools import reduce

import numpy as np

from samebits.dialects import derived
from samebits.dialects.common import exact_float, within_codes
from samebits.dialects.fixed_point import ROUNDINGS, FixedPoint
from samebits.dialects.registry import REGISTRY
from samebits.formula import (
    F32,
    Int,
    Value,
    cast,
    clamp,
    saturate,
)
from samebits.formula.primitives import highest, i32, lowest
from samebits.formula.types import INTEGERS, U2, U4, U8
from samebits.operations.trace import Trace, per_element


def between_grids(trace: Trace, *tensors: Value) -> list[Value]:
    """add and requantize, which are never derived."""
    name = trace.operation.name
    formula = getattr(trace.dialect, name)
    if formula is None:
        others = ", ".join(key for key, dialect in REGISTRY.items() if getattr(dialect, name))
        raise ValueError(f"the dialect {trace.dialect.name!r} has no {name}. These do: {others}.")
    *sources, grid = (trace.grid(F32, index) for index in range(len(tensors) + 1))
    grid = replace(grid, broadcast=trace.broadcast)
    code = formula(*(item for pair in zip(tensors, sources, strict=True) for item in pair), grid)
    codes = saturate(derived.without_nan(code, grid), grid.codes)
    if trace.numbers:
        low, high = (cast(end, codes.type) for end in trace.numbers)
        codes = clamp(codes, low, high)
    # The option names a type to wrap the codes into, as ExecuTorch's kernel does last.
    return [per_element(codes, np.dtype(trace.operation.option or codes.type))]


def rescale(trace: Trace, acc: Value) -> list[Value]:
    (form,), ((multiplier, shift),) = trace.operation.forms, trace.pairs
    if not {multiplier.type, shift.type} <= set(INTEGERS):
        raise TypeError("multiplier and shift must be integers. Use quantize_multiplier.")
    trace.checks[within_codes(multiplier, form.codes)] = "multiplier must fit in int32"
    trace.checks[within_codes(shift, Int(-31, 31))] = "shift must be from -31 to 31"
    if not np.can_cast(acc.type, np.int32):
        trace.checks[_all_within(acc, form.codes)] = "acc must fit in int32"
    result = ROUNDINGS[trace.operation.option](i32(acc), FixedPoint(i32(multiplier), i32(shift)))
    return [saturate(result, form.codes)]


def _all_within(q: Value, codes: Int) -> Value:
    wide = cast(q, exact_float(codes))
    return (lowest(wide) >= codes.min) & (highest(wide) <= codes.max)


def pack(trace: Trace, q: Value) -> list[Value]:
    unsigned, signed = Int.of(trace.operation.option), Int.of(trace.operation.option[1:])
    # Eight-bit arrays say which kind they hold. Wider ones, such as lists, may hold either.
    kinds = [signed if q.type.kind == "i" else unsigned] + [unsigned] * (q.type.itemsize > 1)
    fits = reduce(operator.or_, (_all_within(q, kind) for kind in kinds))
    trace.checks[fits] = f"codes must all be {' or all be '.join(map(str, dict.fromkeys(kinds)))}"
    return [cast(cast(q, U8) & unsigned.max, U4 if unsigned.bits == 4 else U2)]


def unpack(trace: Trace, data: Value) -> list[Value]:
    codes = Int.of(trace.operation.option)
    return [(cast(cast(data, U8), codes.storage) ^ -codes.min) + codes.min]
