"""The public layers that have weights. They run on the CPU."""

from typing import Any

from samebits.arguments import layout_argument, padding_argument, pair_argument, remembered
from samebits.arrays.dispatch import call
from samebits.functions import Clamp, parts, result_ends
from samebits.operators.contraction import CONV2D, LINEAR, NO_BIAS, Convolution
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
    attributes = _convolution(stride, padding, dilation, layout)
    return _layer(CONV2D, x, w, bias, params, dialect, attributes, clamp)


@remembered
def _convolution(stride: Any, padding: Any, dilation: Any, layout: Any) -> Convolution:
    return Convolution(
        stride=pair_argument(stride, "conv2d: stride"),
        padding=padding_argument(padding, "conv2d: padding"),
        dilation=pair_argument(dilation, "conv2d: dilation"),
        layout=layout_argument(layout, "conv2d: layout"),
    )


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
