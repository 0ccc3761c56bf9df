"""MXNet's `contrib.quantize_asym`."""

from typing import Any

from samebits.arrays.dispatch import execute
from samebits.dialects.registry import find
from samebits.formula.types import type_name
from samebits.operations.operation import Operation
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
    find(dialect)
    params: Range | Dynamic | None = _FIXED.get(type_name(getattr(data, "dtype", None)))
    if params is None and min_calib_range is not None and max_calib_range is not None:
        try:
            params = Range(min_calib_range, max_calib_range, "uint8")
        except (TypeError, ValueError) as error:
            raise type(error)(f"quantize_asym: min_calib_range, max_calib_range: {error}") from None
    params = params or _MEASURED
    operation = Operation("quantize_asym", dialect, (params._form,))
    codes, scale, shift = execute(operation, (data,), params._operands)
    return codes, scale[None], shift[None]
