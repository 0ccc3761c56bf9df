"""ExecuTorch's quantized add. What makes the kernel abort raises an exception here."""

from typing import Any

from samebits.arguments import code_range
from samebits.arrays.dispatch import execute
from samebits.formula import Int
from samebits.formula.types import type_name
from samebits.operations.operation import Operation
from samebits.params import Affine

_TYPES = ("uint8", "int8", "int16", "int32", "int64")


def add(
    a: Any,
    a_scale: float,
    a_zero_point: int,
    a_quant_min: int,
    a_quant_max: int,
    b: Any,
    b_scale: float,
    b_zero_point: int,
    b_quant_min: int,
    b_quant_max: int,
    out_scale: float,
    out_zero_point: int,
    out_quant_min: int,
    out_quant_max: int,
    out: Any = None,
    *,
    dialect: str = "executorch",
) -> Any:
    """The sum is clamped to the output's range and then cast, so in int8 a 200 becomes -56."""
    for name, array in (("a", a), ("b", b)):
        if type_name(getattr(array, "dtype", None)) not in _TYPES:
            found = getattr(array, "dtype", type(array).__name__)
            raise TypeError(f"add: {name} must be an array of {', '.join(_TYPES)}, not {found}.")
    if a.dtype != b.dtype:
        raise TypeError(f"add: a is {a.dtype} and b is {b.dtype}, but they must be alike.")
    if a.shape != b.shape:
        raise ValueError(f"add: a has shape {tuple(a.shape)}, but b has shape {tuple(b.shape)}.")
    storage = type_name(a.dtype)
    first = _grid("a", a_scale, a_zero_point, a_quant_min, a_quant_max, storage)
    second = _grid("b", b_scale, b_zero_point, b_quant_min, b_quant_max, storage)
    result = _grid("out", out_scale, out_zero_point, out_quant_min, out_quant_max, storage)
    operation = Operation("add", dialect, (first._form, second._form, result._form), storage)
    operands = (*first._operands, *second._operands, *result._operands)
    return execute(operation, (a, b), (*operands, int(out_quant_min), int(out_quant_max)), out)[0]


def _grid(name: str, scale: float, zero_point: int, low: int, high: int, storage: str) -> Affine:
    codes = code_range(low, high, f"add: {name}_quant_min and {name}_quant_max")
    if codes.min < 0 or codes.max > 255:
        raise ValueError(
            f"add: {name}_quant_min and {name}_quant_max must be within 0 to 255, "
            f"not {low} and {high}."
        )
    # The kernel applies no range to a zero point, so any code of the tensors' type will do.
    own = Int.of(storage)
    ends = (max(own.min, -(2**31)), min(max(own.max, 255), 2**31 - 1))
    try:
        return Affine(scale, zero_point, code_range(*ends, name))
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("Affine: ", f"add: {name}_")) from None
