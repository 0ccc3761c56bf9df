"""Operators that only models need. Every dialect has them."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from samebits.dialects import derived
from samebits.formula import F32, FLOATS, Value, cast, where, widen
from samebits.formula.types import U8
from samebits.operators.operator import NUMBERS, REALS, Gives, Operator
from samebits.operators.shapes import broadcast
from samebits.operators.trace import Trace, per_element


class Conversion(NamedTuple):
    dtype: str = "float32"


def _plain(name: str, graph: Callable[..., Value], *tensors: str) -> Operator:
    return Operator(
        name=f"models.plain:{name}",
        tensors=dict.fromkeys(tensors, NUMBERS),
        gives=Gives.FLOATS,
        shape=broadcast,
        graph=lambda trace, *values: [per_element(graph(trace, *values))],
    )


def _as_held(trace: Trace, x: Value, role: str = "float_operand") -> Value:
    """A runtime may take denormals for zero, or keep its results finite."""
    return trace.dialect.apply(role, x) if x.type == F32 and trace.dialect.has(role) else widen(x)


def _arithmetic(name: str, combine: Callable[[Value, Value], Value]) -> Operator:
    def graph(trace: Trace, a: Value, b: Value) -> Value:
        if a.type != b.type or (combine is operator.truediv and a.type not in FLOATS):
            raise TypeError(f"it cannot take {a.type} and {b.type}.")
        if a.type not in FLOATS:
            return combine(a, b)
        exact = combine(_as_held(trace, a), _as_held(trace, b))
        return cast(_as_held(trace, exact, "float_result"), a.type)

    return _plain(name, graph, "a", "b")


def _clip(trace: Trace, x: Value) -> Value:
    """NaN and -0 pass through."""
    wide = _as_held(trace, x) if x.type in FLOATS else x
    low, high = (cast(end, wide.type) for end in trace.numbers)
    raised = where(wide < low, low, wide)
    return cast(where(raised > high, high, raised), x.type)


def _flip(trace: Trace, codes: Value) -> Value:
    return cast(cast(codes, U8) ^ 128, np.dtype(np.int8) if codes.type == U8 else U8)


def _limit(trace: Trace, x: Value) -> list[Value]:
    grid = trace.grid(x.type)
    if not trace.dialect.has("limit"):
        return [per_element(derived.quantize(trace.dialect, x, grid))]
    return [per_element(grid.codes.encode(trace.dialect.apply("limit", x, grid)))]


COPY = _plain("copy", lambda trace, x: x, "x")
CONVERT = _plain("convert", lambda trace, x: cast(x, np.dtype(trace.attributes.dtype)), "x")
FLIP = _plain("flip", _flip, "codes")  # from int8 to uint8 by adding 128, or back
CLIP = _plain("clip", _clip, "x")
SUM = _arithmetic("sum", operator.add)
DIFFERENCE = _arithmetic("difference", operator.sub)
PRODUCT = _arithmetic("product", operator.mul)
QUOTIENT = _arithmetic("quotient", operator.truediv)
# The codes at which a fused activation clamps.
LIMIT = Operator(name="models.plain:limit", tensors={"x": REALS}, gives=Gives.CODES, graph=_limit)
