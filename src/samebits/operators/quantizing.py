"""From floats to codes and back."""

from typing import NamedTuple

from samebits.dialects import derived
from samebits.dialects.grid import Grid
from samebits.formula import Value
from samebits.formula.types import float_type
from samebits.operators import parameters
from samebits.operators.operator import CODES, REALS, Gives, Operator
from samebits.operators.trace import Trace, per_element, per_group


class Floats(NamedTuple):
    dtype: str = "float32"


def values_of(grid: Grid) -> list[Value]:
    """A measured grid's parameters, as results."""
    pairs = zip(grid.parameters, grid.values, strict=True)
    return [value if own.per_tensor else per_group(value)[0] for own, value in pairs]


def _quantize(trace: Trace, x: Value) -> list[Value]:
    grid = trace.grid_for(x)
    codes = per_element(derived.quantize(trace.dialect, x, grid))
    return [codes, *(values_of(grid) if grid.measured else ())]


def _dequantize(trace: Trace, codes: Value) -> list[Value]:
    real = float_type(trace.attributes.dtype)
    return [per_element(trace.dialect.apply("dequantize", codes, trace.grid(real)), real)]


QUANTIZE = Operator(
    name="quantize",
    tensors={"x": REALS},
    gives=Gives.CODES,
    graph=_quantize,
    formula="quantize",  # (x, grid) -> code
)
DEQUANTIZE = Operator(
    name="dequantize",
    tensors={"codes": CODES},
    gives=Gives.FLOATS,
    attributes=Floats(),
    graph=_dequantize,
    formula="dequantize",  # (code, grid) -> float
)
CALIBRATE = Operator(
    name="calibrate",
    tensors={"x": REALS},
    gives=Gives.GRID,
    graph=lambda trace, x: values_of(trace.grid_for(x)),
    formula="measure",  # (lowest, highest, grid without parameters) -> grid
)
EXTREMES = Operator(
    name="extremes",
    tensors={"x": REALS},
    gives=Gives.GRID,
    graph=lambda trace, x: parameters.extremes(x),
)
