"""Codes a stored tensor a run of rows at a time, in whichever format it is then written."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from samebits.arrays.dispatch import call
from samebits.checkpoint.error import RelativeError, coding, squared_error
from samebits.checkpoint.rows import Rows
from samebits.compiler.problem import Grouping
from samebits.dialects import derived
from samebits.dialects.grid import Extremes, TensorPeak
from samebits.files.stored import Stored
from samebits.formats import Float
from samebits.formula import Value, bitcast, cast
from samebits.formula.types import U2, U4, U8, Array, float_type
from samebits.operators.operator import REALS, Gives, Operator
from samebits.operators.quantizing import EXTREMES, values_of
from samebits.operators.request import Given
from samebits.operators.trace import Trace, per_element
from samebits.params import Dynamic, measured_grid


class Storing(NamedTuple):
    packed_bits: int | None = None
    offset: int = 0  # what is added to each code


def _code(trace: Trace, x: Value) -> list[Value]:
    """In one visit: the codes as they are stored, the values that they stand for, and the grid."""
    grid, (packed_bits, offset) = trace.grid_for(x), trace.attributes
    stored = codes = derived.quantize(trace.dialect, x, grid)
    restored = trace.dialect.apply("dequantize", codes, grid)
    if packed_bits or offset:
        stored = (bitcast(codes, U8) if codes.type.itemsize == 1 else cast(codes, U8)) + offset
    if packed_bits:
        stored = cast(stored & (1 << packed_bits) - 1, U4 if packed_bits == 4 else U2)
    return [per_element(stored), per_element(restored, x.type), *values_of(trace, grid)]


_CODE = Operator(
    name="checkpoint.coder:code",
    called="quantize",
    tensors={"x": REALS},
    gives=Gives.CODES,
    attributes=Storing(),
    graph=_code,
)


def _extremes(name: str, stored: Stored, dynamic: Dynamic) -> tuple[Array, Array]:
    """Of groups that reach over all rows."""

    def of_run(x: Array) -> list[Array]:
        low, high = found = call(EXTREMES, "", (x,), (dynamic,))
        with coding(name, x):
            if x.size and not np.isfinite([low, high]).all():
                raise ValueError("it is not finite.")
        return found

    runs = Rows(stored.shape, float_type(stored.type), Grouping()).each(stored, of_run)
    low, high = next(runs)
    for own_low, own_high in runs:
        low, high = np.minimum(low, own_low), np.maximum(high, own_high)
    return np.asarray(low), np.asarray(high)


def peak_of(name: str, stored: Stored) -> float:
    """The extremes of any float format are the peak and its negative."""
    return float(_extremes(name, stored, Dynamic("float8_e4m3fn"))[1])


def code(
    name: str,
    stored: Stored,
    dynamic: Dynamic,
    dialect: str,
    storing: Storing,
    write: Callable[[Array], None],
    peak: float | None = None,
) -> tuple[Any, float]:
    """Writes the codes. Gives their grid, and the relative RMS error.

    A tensor scale is made from `peak`, if other tensors share that scale.
    """
    form, grid = dynamic._form, Given()
    rows = Rows(stored.shape, float_type(stored.type), form.grouping, storing.packed_bits or 8)
    grid._form, grid._values = form, ()
    if isinstance(form.codes, Float) and form.codes.has_tensor_scale:
        grid._form = form._replace(kind=TensorPeak)
        grid._values = (peak_of(name, stored) if peak is None else peak,)
    elif not rows.per_group and len(rows.runs()) > 1:
        grid._form, grid._values = form._replace(kind=Extremes), _extremes(name, stored, dynamic)

    def of_run(x: Array) -> tuple[Array, Array, list[Array], tuple[float, float]]:
        with coding(name, x):
            codes, restored, *values = call(_CODE, dialect, (x,), (grid,), storing)
            return x, codes, [value.copy() for value in values], squared_error(x, restored)

    error, grids = RelativeError(), []
    for x, codes, values, sums in rows.each(stored, of_run):
        with coding(name, x):
            error.add(x, *sums)
        write(codes)
        grids.append(values)
    parts = zip(*grids, strict=True)
    whole = [np.concatenate(own) if rows.per_group and own[0].ndim else own[0] for own in parts]
    return measured_grid(dynamic, dialect, whole), error.value
