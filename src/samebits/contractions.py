"""The public layers that have weights. They run on the CPU."""

from typing import Any

from samebits.arrays.dispatch import call
from samebits.attributes import attributes_of
from samebits.functions import Clamp, parts, result_ends
from samebits.operators.contraction import CONV2D, LINEAR, NO_BIAS
from samebits.operators.operator import Operator
from samebits.params import Affine, Quantized, Range


def linear(
    x: Quantized,
    w: Quantized,
    bias: Any,
    params: Affine | Range | None,
    dialect: str,
    clamp: Clamp = None,
) -> Any:
    """`x` of shape [..., K] times `w` of shape [N, K], as a `Quantized` on the grid `params`.

    The grid of `w` may have axis=0. `bias` is None or N integers, or floats in PyTorch's dialects.
    With `params=None` the result is the array of accumulators.
    """
    return _layer(LINEAR, x, w, bias, params, dialect, (), clamp)


def conv2d(
    x: Quantized,
    w: Quantized,
    bias: Any,
    params: Affine | Range | None,
    dialect: str,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    layout: str = "NCHW",
    clamp: Clamp = None,
) -> Any:
    """As `linear`, over windows. Filters are OIHW, or OHWI with `layout="NHWC"`.

    The groups follow from the shapes. `padding` is a number, a pair, a pair of pairs, "same" or
    "valid", and is filled with the zero point of `x`.
    """
    attributes = attributes_of("conv2d", stride, padding, dilation, layout)
    return _layer(CONV2D, x, w, bias, params, dialect, attributes, clamp)


def _layer(
    operator: Operator,
    x: Quantized,
    w: Quantized,
    bias: Any,
    params: Affine | Range | None,
    dialect: str,
    attributes: tuple[Any, ...],
    clamp: Clamp,
) -> Any:
    x, w = parts(x, f"{operator.name}: x"), parts(w, f"{operator.name}: w")
    tensors = (x[0], w[0], NO_BIAS if bias is None else bias)
    if params is not None:
        ends = result_ends(operator, params, clamp)
        (codes,) = call(operator, dialect, tensors, (x[1], w[1], params), attributes, ends)
        return Quantized(codes, params)
    if clamp is not None:
        raise ValueError(f"{operator.name}: clamp needs params, as accumulators are not codes.")
    return call(operator, dialect, tensors, (x[1], w[1]), attributes)[0]
