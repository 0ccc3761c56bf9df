"""MXNet's `contrib.quantize_asym`."""

from typing import Any

from samebits.arguments import remembered
from samebits.arrays.dispatch import call
from samebits.dialects import derived, mxnet
from samebits.dialects.grid import AffineGrid, RangeGrid
from samebits.formula import FLOATS, Value, f32
from samebits.formula.types import type_name
from samebits.operators.operator import NUMBERS, Gives, Operator
from samebits.operators.parameters import as_range
from samebits.operators.trace import Trace, per_group
from samebits.params import Dynamic, Range

_MEASURED = Dynamic("uint8")
# The kernel moves 8-bit input into uint8 with a scale of 1, whatever range was passed.
_FIXED = {"uint8": Range(0, 255, "uint8"), "int8": Range(-128, 127, "uint8")}


def quantize_asym(
    data: Any,
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
    *,
    dialect: str = "mxnet",
) -> tuple[Any, Any, Any]:
    """(codes, scale, shift), with codes ≈ data * scale + shift.

    The range is the data's own unless both ends are given. Scale and shift have shape (1,).
    """
    kind = type_name(getattr(data, "dtype", None))
    params = _grid(kind, min_calib_range, max_calib_range)
    codes, scale, shift = call(_QUANTIZE_ASYM, dialect, (data,), (params,))
    return codes, scale, shift


@remembered
def _grid(kind: str, low: float | None, high: float | None) -> Range | Dynamic:
    if kind in _FIXED or low is None or high is None:
        return _FIXED.get(kind, _MEASURED)
    try:
        return Range(low, high, "uint8")
    except (TypeError, ValueError) as error:
        raise type(error)(f"quantize_asym: min_calib_range, max_calib_range: {error}") from None


def _graph(trace: Trace, data: Value) -> list[Value]:
    if data.type not in FLOATS and data.type.itemsize > 1:
        raise TypeError(f"data must hold floats, int8 or uint8, not {data.type}.")
    x = data if data.type in FLOATS else f32(data)
    grid = trace.grid_for(x)
    ends = as_range(grid) if isinstance(grid, AffineGrid) else grid.of_kind(RangeGrid, *grid.values)
    return [derived.quantize(trace.dialect, x, grid), *per_group(*mxnet.scale_and_shift(ends))]


_QUANTIZE_ASYM = Operator(
    name="compat.mxnet:quantize_asym",
    tensors={"data": NUMBERS},
    gives=Gives.CODES,
    single=lambda parameters: (1,),
    graph=_graph,
)
