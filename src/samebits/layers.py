"""The public layers that have no weights.

Pooling, mean, softmax, concatenation and padding run on the CPU, on per-tensor grids.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from samebits.arguments import index_argument
from samebits.arrays.dispatch import call
from samebits.attributes import attributes_of
from samebits.functions import Clamp, parts, result_ends
from samebits.operators.activations import HARD_SWISH, LOGISTIC, RELU, TANH
from samebits.operators.moving import CONCATENATE, MOST_JOINED, PAD, concatenation
from samebits.operators.operator import Operator
from samebits.operators.pooling import (
    AVERAGE_POOL2D,
    MAX_POOL2D,
    MEAN,
    SOFTMAX,
)
from samebits.params import Affine, Quantized, Range

_new = tuple.__new__


def max_pool2d(
    x: Quantized,
    dialect: str,
    size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    layout: str = "NCHW",
    ceil_mode: bool = False,
    clamp: Clamp = None,
) -> Quantized:
    """The highest code of each window, on the grid of `x`. `stride` is `size` by default."""
    pooling = attributes_of("max_pool2d", size, stride, padding, dilation, layout, ceil_mode)
    return _layer(MAX_POOL2D, x, parts(x, "max_pool2d: x")[1], dialect, pooling, clamp)


def average_pool2d(
    x: Quantized,
    params: Affine | Range,
    dialect: str,
    size: Any,
    stride: Any = None,
    padding: Any = 0,
    layout: str = "NCHW",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    clamp: Clamp = None,
) -> Quantized:
    """The average of each window. `stride` is `size` by default, and `padding` as in `conv2d`."""
    flags = ceil_mode, count_include_pad
    pooling = attributes_of("average_pool2d", size, stride, padding, 1, layout, *flags)
    return _layer(AVERAGE_POOL2D, x, params, dialect, pooling, clamp)


def mean(
    x: Quantized, params: Affine | Range, dialect: str, axis: Any = None, keepdims: bool = False
) -> Quantized:
    """Over an axis, several or all. Over an image's rows and columns it is a global average."""
    axis = tuple(range(np.ndim(parts(x, "mean: x")[0]))) if axis is None else axis
    return _layer(MEAN, x, params, dialect, attributes_of("mean", axis, keepdims))


def softmax(
    x: Quantized, params: Affine | Range, dialect: str, axis: int = -1, beta: float = 1.0
) -> Quantized:
    """exp(beta * x), divided by its sum along the axis."""
    return _layer(SOFTMAX, x, params, dialect, attributes_of("softmax", axis, beta))


def logistic(x: Quantized, params: Affine | Range, dialect: str, *, out: Any = None) -> Quantized:
    """1 / (1 + exp(-x)), which is also called the sigmoid."""
    return _layer(LOGISTIC, x, params, dialect, out=out)


def tanh(x: Quantized, params: Affine | Range, dialect: str, *, out: Any = None) -> Quantized:
    """The hyperbolic tangent."""
    return _layer(TANH, x, params, dialect, out=out)


def hard_swish(x: Quantized, params: Affine | Range, dialect: str, *, out: Any = None) -> Quantized:
    """x * clip(x + 3, 0, 6) / 6."""
    return _layer(HARD_SWISH, x, params, dialect, out=out)


def relu(
    x: Quantized,
    params: Affine | Range,
    dialect: str,
    low: float = 0.0,
    high: float = math.inf,
    *,
    out: Any = None,
) -> Quantized:
    """`x` clamped between two real numbers, on the grid `params`. ReLU6 has `high=6`."""
    return _layer(RELU, x, params, dialect, attributes_of("relu", low, high), out=out)


def concatenate(
    xs: Sequence[Quantized], params: Affine | Range, dialect: str, axis: int = 0
) -> Quantized:
    """The tensors one after another along the axis, on the grid `params`."""
    if not isinstance(xs, (list, tuple)) or isinstance(xs, Quantized) or not xs:
        raise TypeError("concatenate: xs must be a list of at least one Quantized.")
    if len(xs) > MOST_JOINED:
        runs = (xs[start : start + MOST_JOINED] for start in range(0, len(xs), MOST_JOINED))
        joined = [concatenate(run, params, dialect, axis) for run in runs]
        return concatenate(joined, params, dialect, axis)
    result_ends(CONCATENATE, params, None)
    tensors, grids = zip(*[parts(x, "concatenate: each of xs") for x in xs], strict=True)
    joining = attributes_of("concatenate", axis)
    results = call(concatenation(len(xs)), dialect, tensors, (*grids, params), joining)
    return _new(Quantized, (results[0], params))


def pad(x: Quantized, dialect: str, widths: Any, value: int | None = None) -> Quantized:
    """`widths` has (before, after) for each axis. They get the code `value`, or the zero point."""
    codes, params = parts(x, "pad: x")
    filler = () if value is None else (index_argument(value, "pad: value"),)
    if filler and not params.dtype.min <= filler[0] <= params.dtype.max:
        raise ValueError(f"pad: value must be a code of {params.dtype}, not {value}.")
    results = call(PAD, dialect, (codes,), (params, params), attributes_of("pad", widths), filler)
    return _new(Quantized, (results[0], params))


def _layer(
    operator: Operator,
    x: Quantized,
    params: Affine | Range,
    dialect: str,
    attributes: tuple[Any, ...] = (),
    clamp: Clamp = None,
    out: Any = None,
) -> Quantized:
    (codes, source), ends = parts(x, f"{operator.name}: x"), result_ends(operator, params, clamp)
    results = call(operator, dialect, (codes,), (source, params), attributes, ends, out)
    return _new(Quantized, (results[0], params))
