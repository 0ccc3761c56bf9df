"""From floats to codes and back."""

from collections.abc import Sequence
from typing import NamedTuple

from samebits.dialects import derived
from samebits.dialects.grid import Grid
from samebits.formats import Float
from samebits.formula import Value, bitcast
from samebits.formula.primitives import peak
from samebits.formula.types import U8, float_type
from samebits.operators import blocks, float_grids, parameters
from samebits.operators.operator import CODES, REALS, Gives, Operator
from samebits.operators.trace import Trace, per_element, per_group


class Floats(NamedTuple):
    dtype: str = "float32"


def values_of(trace: Trace, grid: Grid) -> list[Value]:
    """A measured grid's parameters, as results."""
    if isinstance(grid.codes, Float):
        return float_grids.results(trace.dialect, grid)
    pairs = zip(grid.parameters, grid.values, strict=True)
    return [value if own.per_tensor else per_group(value)[0] for own, value in pairs]


def _quantize(trace: Trace, x: Value) -> list[Value]:
    grid = trace.grid_for(x)
    codes = per_element(derived.quantize(trace.dialect, x, grid))
    return [codes, *(values_of(trace, grid) if grid.measured else ())]


def _dequantize(trace: Trace, codes: Value) -> list[Value]:
    real = float_type(trace.attributes.dtype)
    grid = trace.grid(real)
    if isinstance(grid.codes, Float) and codes.type == U8:
        codes = bitcast(codes, grid.codes.storage)
    return [per_element(trace.dialect.apply("dequantize", codes, grid), real)]


def _extremes(trace: Trace, x: Value) -> Sequence[Value]:
    is_symmetric = isinstance(trace.request.forms[0].codes, Float)
    return (-peak(x), peak(x)) if is_symmetric else parameters.extremes(x)


QUANTIZE = Operator(
    name="quantize",
    tensors={"x": REALS},
    gives=Gives.CODES,
    graph=_quantize,
    on_blocks=blocks.quantize,
    formula="quantize",  # (x, grid) -> code
)
DEQUANTIZE = Operator(
    name="dequantize",
    tensors={"codes": CODES},
    gives=Gives.FLOATS,
    attributes=Floats(),
    graph=_dequantize,
    on_blocks=blocks.dequantize,
    formula="dequantize",  # (code, grid) -> float
)
CALIBRATE = Operator(
    name="calibrate",
    tensors={"x": REALS},
    gives=Gives.GRID,
    graph=lambda trace, x: values_of(trace, trace.grid_for(x)),
    formula="measure",  # (lowest, highest, grid without parameters) -> grid
)
EXTREMES = Operator(
    name="extremes",
    tensors={"x": REALS},
    gives=Gives.GRID,
    graph=_extremes,
)
