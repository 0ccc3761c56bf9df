"""Why ONNX Runtime, with its default settings on x86, would leave a QDQ group in float.

A note is "" where there is no obstacle.
"""

from collections.abc import Sequence

import numpy as np

from samebits.formats import Int
from samebits.formula.types import I32, Array
from samebits.models.arithmetic import Limits
from samebits.models.graph import Coding, Port
from samebits.models.grids import BYTES
from samebits.models.onnx.operators import INTEGER_OPERATORS

_IN_FLOAT = "ONNX Runtime leaves it in float, as"
OTHER_BIAS = f"{_IN_FLOAT} its bias is not on the scale of its accumulators"
FLOAT_GEMM = f"{_IN_FLOAT} a float bias is added to a result that is not quantized"
INT8 = (
    f"{_IN_FLOAT} an int8 tensor of it is constant, an input, an output or used twice, unless "
    "session.qdqisint8allowed is 1"
)
CLAMP = f"{_IN_FLOAT} its grid does not imply its clamp"
MERGED = "ONNX Runtime merges this pair of Q and DQ with the one before, on a new grid"
# Grids are carried past these. A Pad becomes a part of the layer that follows.
_PASSED = ("Identity", "MaxPool", "Pad", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def obstacle(op: str, integer_operator: str, ports: Sequence[Port]) -> str:
    """`ports` are the group's inputs and its result."""
    types = ["uint8" if port.as_unsigned else port.coding.dtype for port in ports if port.coding]
    if op in ("Tanh", "HardSwish"):
        return ""  # It has no integer form of these, so its dialects have the float one.
    if integer_operator not in INTEGER_OPERATORS:
        return f"{_IN_FLOAT} it has no integer {op}"
    if not set(types) <= set(BYTES):
        return f"{_IN_FLOAT} it fuses only 8-bit codes"
    weight = types.pop(1) if op in ("Conv", "Gemm", "MatMul") else None
    takes_int8 = weight is None or (integer_operator == "QGemm" and weight == "int8")
    if len(set(types)) > 1 or (types[0] == "int8" and not takes_int8):
        return INT8
    return ""


def barrier(moves: Sequence[str]) -> str:
    return next(
        (f"{_IN_FLOAT} it carries no grid past {op}" for op in moves if op not in _PASSED), ""
    )


def is_implied(limits: Limits, coding: Coding) -> bool:
    """Whether every code's value is within the limits, give or take the runtime's epsilon."""
    codes, zero_point = Int.of(coding.dtype), int(np.ravel(coding.zero_point)[0])
    low, high = (np.ravel(coding.scale)[0] * (end - zero_point) for end in (codes.min, codes.max))
    return bool(max(np.float32(limits[0]) - low, high - np.float32(limits[1])) <= 2**-23)


def takes_bias(codes: Array, scale: Array, zero_point: Array, step: Array) -> bool:
    """The runtime uses the codes as they are if their scale is near that of the accumulators."""
    is_near = np.allclose(scale, step, rtol=1e-2, atol=1e-6)
    return codes.dtype == I32 and not zero_point.any() and is_near
