"""The fixed-point pieces of integer inference: multipliers, and rescaling by them."""

from typing import Any

import numpy as np

from samebits.arguments import index_argument, operand_argument
from samebits.arrays.dispatch import execute
from samebits.dialects import fixed_point
from samebits.formula.types import F64
from samebits.formula.value import Level, argument
from samebits.operations.operation import Form, Operation
from samebits.targets.reference import evaluate


def quantize_multiplier(real: Any) -> tuple[Any, Any]:
    """(multiplier, shift) with real ≈ multiplier * 2 ** (shift - 31), as LiteRT chooses them.

    A number gives two integers, and an array gives two int32 arrays.
    """
    values = np.asarray(operand_argument(real, "quantize_multiplier: real", real=True), F64)
    if not np.isfinite(values).all():
        raise ValueError(f"quantize_multiplier: real must be finite, not {real!r}.")
    source = argument("real", F64, Level.ELEMENT)
    multiplier, shift = results = fixed_point.quantize_multiplier(source)
    known = evaluate(results, {source: values})
    if values.ndim:
        return known[multiplier], known[shift]
    return int(known[multiplier]), int(known[shift])


def rescale(
    acc: Any,
    multiplier: Any,
    shift: Any,
    rounding: str,
    axis: int | None = None,
    *,
    out: Any = None,
) -> Any:
    """acc * multiplier * 2 ** (shift - 31) as int32, saturated.

    `rounding` is "double" (LiteRT's reference kernels), "double-up" (its optimized ones) or
    "single". With `axis`, the multiplier and the shift may have one value for each channel.
    """
    if not isinstance(rounding, str) or rounding not in fixed_point.ROUNDINGS:
        choices = ", ".join(map(repr, fixed_point.ROUNDINGS))
        raise ValueError(f"rescale: rounding must be one of {choices}, not {rounding!r}.")
    axis = index_argument(axis, "rescale: axis")
    form = Form("fixed-point", -(2**31), 2**31 - 1, "int32", axis, signature=None)
    operands = (
        operand_argument(multiplier, "rescale: multiplier", real=False),
        operand_argument(shift, "rescale: shift", real=False),
    )
    return execute(Operation("rescale", "", (form,), rounding), (acc,), operands, out)[0]
