"""MXNet's `contrib.quantize_asym`."""

from typing import Any

from samebits.arguments import remembered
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
    kind = type_name(getattr(data, "dtype", None))
    operation, operands = _request(kind, min_calib_range, max_calib_range, dialect)
    codes, scale, shift = execute(operation, (data,), operands)
    return codes, scale, shift


@remembered
def _request(kind: str, low: Any, high: Any, dialect: str) -> tuple[Operation, tuple[Any, ...]]:
    params: Range | Dynamic = _FIXED.get(kind, _MEASURED)
    if kind not in _FIXED and low is not None and high is not None:
        try:
            params = Range(low, high, "uint8")
        except (TypeError, ValueError) as error:
            raise type(error)(f"quantize_asym: min_calib_range, max_calib_range: {error}") from None
    return Operation("quantize_asym", find(dialect).name, (params._form,)), params._operands
