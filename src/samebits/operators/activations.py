"""Functions of one code. Each formula takes (q, its grid, the result's, any attributes)."""

import math
from typing import NamedTuple

from samebits.formula import Value
from samebits.operators.arithmetic import as_codes
from samebits.operators.layers import code_of, layer
from samebits.operators.trace import Trace


class Limits(NamedTuple):
    low: float = 0.0
    high: float = math.inf


def _relu(trace: Trace, x: Value) -> list[Value]:
    low, high = trace.attributes
    if not low <= high:
        raise ValueError(f"low ({low}) must not be above high ({high}).")
    return _activate(trace, x)


def _activate(trace: Trace, x: Value) -> list[Value]:
    code, _, grid = code_of(trace, x, 0, *trace.attributes)
    return [as_codes(trace, code, grid)]


LOGISTIC = layer("logistic", _activate)
TANH = layer("tanh", _activate)
HARD_SWISH = layer("hard_swish", _activate)
RELU = layer("relu", _relu, attributes=Limits())
