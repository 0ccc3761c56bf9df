"""The language that dialects are written in.

Calling a formula on symbolic values records a graph, which every target compiles.
"""

from samebits.formula.grids import AffineGrid, Grid, RangeGrid
from samebits.formula.primitives import (
    bitcast,
    cast,
    clamp,
    copysign,
    equal,
    f16,
    f32,
    f64,
    floor,
    flush,
    fma,
    i32,
    i64,
    is_finite,
    is_nan,
    maximum,
    minimum,
    rint,
    round_away,
    saturate,
    trunc,
    where,
    widen,
)
from samebits.formula.types import BF16, F16, F32, F64, FLOATS, Int
from samebits.formula.value import Value

__all__ = [
    "BF16",
    "F16",
    "F32",
    "F64",
    "FLOATS",
    "AffineGrid",
    "Grid",
    "Int",
    "RangeGrid",
    "Value",
    "bitcast",
    "cast",
    "clamp",
    "copysign",
    "equal",
    "f16",
    "f32",
    "f64",
    "floor",
    "flush",
    "fma",
    "i32",
    "i64",
    "is_finite",
    "is_nan",
    "maximum",
    "minimum",
    "rint",
    "round_away",
    "saturate",
    "trunc",
    "where",
    "widen",
]
