"""ExecuTorch's quantized add. What makes the kernel abort raises an exception here."""

from dataclasses import replace
from typing import Any

from samebits.arguments import code_range, remembered
from samebits.arrays.dispatch import call
from samebits.formats import Int
from samebits.formula import Value, cast
from samebits.formula.types import type_name
from samebits.operators.arithmetic import ADD, between_grids
from samebits.operators.trace import Trace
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
    types = type_name(getattr(a, "dtype", type(a))), type_name(getattr(b, "dtype", type(b)))
    grids, ends = _grids(
        *types,
        *(a_scale, a_zero_point, a_quant_min, a_quant_max),
        *(b_scale, b_zero_point, b_quant_min, b_quant_max),
        *(out_scale, out_zero_point, out_quant_min, out_quant_max),
    )
    if a.shape != b.shape:
        raise ValueError(f"add: a has shape {tuple(a.shape)}, but b has shape {tuple(b.shape)}.")
    return call(_WRAPPING_ADD, dialect, (a, b), grids, (), ends, out)[0]


@remembered
def _grids(a_type: str, b_type: str, *numbers: Any) -> tuple[tuple[Affine, ...], tuple[int, ...]]:
    """Those of a, b and the sum, and the codes that the sum is clamped to."""
    for name, own in (("a", a_type), ("b", b_type)):
        if own not in _TYPES:
            raise TypeError(f"add: {name} must be an array of {', '.join(_TYPES)}, not {own}.")
    if a_type != b_type:
        raise TypeError(f"add: a is {a_type} and b is {b_type}, but they must be alike.")
    grids = [
        _grid(name, a_type, *numbers[at : at + 4]) for name, at in (("a", 0), ("b", 4), ("out", 8))
    ]
    return tuple(grids), tuple(map(int, numbers[-2:]))


def _grid(name: str, storage: str, scale: float, zero_point: int, low: int, high: int) -> Affine:
    codes = code_range(low, high, f"add: {name}_quant_min and {name}_quant_max")
    if codes.min < 0 or codes.max > 255:
        raise ValueError(
            f"add: {name}_quant_min and {name}_quant_max must be within 0 to 255, "
            f"not {low} and {high}."
        )
    # The kernel applies no range to a zero point, so any code of the tensors' type will do.
    own = Int.of(storage)
    ends = (max(own.min, -(2**31)), min(max(own.max, 255), 2**31 - 1))
    if name == "out" and low <= zero_point <= high:
        ends = (0, 255)
    try:
        return Affine(scale, zero_point, code_range(*ends, name))
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("Affine: ", f"add: {name}_")) from None


def _wrapped(trace: Trace, a: Value, b: Value) -> list[Value]:
    return [cast(codes, a.type) for codes in between_grids(trace, a, b)]


_WRAPPING_ADD = replace(ADD, name="compat.executorch:add", graph=_wrapped)
