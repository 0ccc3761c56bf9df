"""From codes on some grids to codes on another. None of these is ever derived."""

from samebits.dialects import derived
from samebits.dialects.grid import Grid
from samebits.formula import F32, Value, cast, clamp
from samebits.operators.operator import CODES, Gives, Operator
from samebits.operators.shapes import broadcast
from samebits.operators.trace import Trace, per_element


def between_grids(trace: Trace, *tensors: Value) -> list[Value]:
    """The formula takes each tensor and its grid, then the result's."""
    *sources, grid = (trace.grid(F32, index) for index in range(len(tensors) + 1))
    operands = (item for pair in zip(tensors, sources, strict=True) for item in pair)
    code = trace.dialect.apply(trace.request.call, *operands, grid)
    return [as_codes(trace, code, grid)]


def as_codes(trace: Trace, code: Value, grid: Grid) -> Value:
    return per_element(saturated(trace, code, grid))


def saturated(trace: Trace, code: Value, grid: Grid) -> Value:
    """And then clamped, if the call has two numbers."""
    codes = grid.codes.encode(derived.without_nan(code, grid))
    if trace.numbers:
        codes = clamp(codes, *(cast(end, codes.type) for end in trace.numbers))
    return codes


def _between_grids(name: str, *tensors: str) -> Operator:
    return Operator(
        name=name,
        tensors=dict.fromkeys(tensors, CODES),
        gives=Gives.CODES,
        shape=broadcast,
        graph=between_grids,
        formula=name,
    )


REQUANTIZE = _between_grids("requantize", "codes")
ADD = _between_grids("add", "a", "b")
SUBTRACT = _between_grids("subtract", "a", "b")
MULTIPLY = _between_grids("multiply", "a", "b")
