"""The scalar tails of LiteRT's optimized elementwise loops.

A loop runs over a whole tensor or, in a broadcast, over each innermost run. What follows its last
full vector goes through other formulas. Models follow that, so that they match the runtime.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from samebits.dialects import litert, xnnpack
from samebits.dialects.dialect import Dialect
from samebits.dialects.grid import AffineGrid, Broadcast, Repeated
from samebits.dialects.litert_grids import wide_scale
from samebits.formula import Value, f32, f64, round_away
from samebits.formula.types import U8, Type


class Tail(NamedTuple):
    # For each operator: (the types of its inputs, their broadcast) -> the elements in a vector.
    lanes: Mapping[str, Callable[[Sequence[Type], Broadcast], int]]
    dialect: Dialect


def add_lanes(types: Sequence[Type], broadcast: Broadcast) -> int:
    return 8 if types[0] == U8 or broadcast.innermost in (Repeated.A, Repeated.B) else 16


def quantize(x: Value, grid: AffineGrid) -> Value:
    """A third formula: the reference kernels divide in float32."""
    scaled = f64(f32(x)) / wide_scale(grid)
    rounded = round_away(scaled)
    return rounded + f64(grid.zero_point)


_LANES = {
    "quantize": lambda types, broadcast: 8,
    "dequantize": lambda types, broadcast: 8,
    "requantize": lambda types, broadcast: 16,
    "add": add_lanes,
}
_SCALAR = litert.REFERENCE.variant(
    "litert-optimized/tail", "The scalar tails of litert-optimized", quantize=quantize
)
_DELEGATED = _SCALAR.variant(
    "litert-xnnpack/tail", "Those tails where XNNPACK declines", **xnnpack.elementwise(_SCALAR)
)
TAILS = {"litert-optimized": Tail(_LANES, _SCALAR), "litert-xnnpack": Tail(_LANES, _DELEGATED)}
