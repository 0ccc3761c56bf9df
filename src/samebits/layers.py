"""The public layers that have no weights.

Pooling, mean, softmax, concatenation and padding run on the CPU, on per-tensor grids.
"""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from samebits.arguments import (
    index_argument,
    layout_argument,
    padding_argument,
    pair_argument,
    remembered,
)
from samebits.arrays.dispatch import call
from samebits.functions import Clamp, parts, result_ends
from samebits.operators.activations import HARD_SWISH, LOGISTIC, RELU, TANH, Limits
from samebits.operators.moving import CONCATENATE, MOST_JOINED, PAD, Joining, Padding, concatenation
from samebits.operators.operator import Operator
from samebits.operators.pooling import (
    AVERAGE_POOL2D,
    MAX_POOL2D,
    MEAN,
    SOFTMAX,
    Mean,
    Pooling,
    Softmax,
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
    pooling = _pooling("max_pool2d", size, stride, padding, dilation, layout, ceil_mode, False)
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
    pooling = _pooling("average_pool2d", size, stride, padding, 1, layout, *flags)
    return _layer(AVERAGE_POOL2D, x, params, dialect, pooling, clamp)


def mean(
    x: Quantized, params: Affine | Range, dialect: str, axis: Any = None, keepdims: bool = False
) -> Quantized:
    """Over an axis, several or all. Over an image's rows and columns it is a global average."""
    axis = tuple(range(np.ndim(parts(x, "mean: x")[0]))) if axis is None else axis
    return _layer(MEAN, x, params, dialect, _mean(axis, keepdims))


def softmax(
    x: Quantized, params: Affine | Range, dialect: str, axis: int = -1, beta: float = 1.0
) -> Quantized:
    """exp(beta * x), divided by its sum along the axis."""
    return _layer(SOFTMAX, x, params, dialect, _softmax(axis, beta))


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
    return _layer(RELU, x, params, dialect, _limits(low, high), out=out)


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
    results = call(concatenation(len(xs)), dialect, tensors, (*grids, params), _joining(axis))
    return _new(Quantized, (results[0], params))


def pad(x: Quantized, dialect: str, widths: Any, value: int | None = None) -> Quantized:
    """`widths` has (before, after) for each axis. They get the code `value`, or the zero point."""
    codes, params = parts(x, "pad: x")
    filler = () if value is None else (index_argument(value, "pad: value"),)
    if filler and not params.dtype.min <= filler[0] <= params.dtype.max:
        raise ValueError(f"pad: value must be a code of {params.dtype}, not {value}.")
    results = call(PAD, dialect, (codes,), (params, params), _padding(widths), filler)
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


@remembered
def _pooling(name: str, size: Any, stride: Any, padding: Any, dilation: Any, *rest: Any) -> Pooling:
    layout, ceil_mode, count_include_pad = rest
    return Pooling(
        size=pair_argument(size, f"{name}: size"),
        stride=pair_argument(size if stride is None else stride, f"{name}: stride"),
        padding=padding_argument(padding, f"{name}: padding"),
        dilation=pair_argument(dilation, f"{name}: dilation"),
        layout=layout_argument(layout, f"{name}: layout"),
        ceil_mode=_flag(ceil_mode, f"{name}: ceil_mode"),
        count_include_pad=_flag(count_include_pad, f"{name}: count_include_pad"),
    )


@remembered
def _mean(axis: Any, keepdims: Any) -> Mean:
    axes = axis if isinstance(axis, (tuple, list)) else (axis,)
    indexes = tuple([index_argument(own, "mean: axis") for own in axes])
    return Mean(indexes, _flag(keepdims, "mean: keepdims"))


@remembered
def _softmax(axis: Any, beta: Any) -> Softmax:
    return Softmax(index_argument(axis, "softmax: axis"), _real(beta, "softmax: beta"))


@remembered
def _limits(low: Any, high: Any) -> Limits:
    limits = Limits(_real(low, "relu: low"), _real(high, "relu: high"))
    if not limits.low <= limits.high:
        raise ValueError(f"relu: low ({low}) must not be above high ({high}).")
    return limits


@remembered
def _joining(axis: Any) -> Joining:
    return Joining(index_argument(axis, "concatenate: axis"))


@remembered
def _padding(widths: Any) -> Padding:
    pairs = widths.tolist() if isinstance(widths, np.ndarray) else widths
    if not isinstance(pairs, (tuple, list)) or not all(isinstance(p, (tuple, list)) for p in pairs):
        raise TypeError(f"pad: widths must be a (before, after) for each axis, not {widths!r}.")
    return Padding(tuple([pair_argument(pair, "pad: each of widths", 0) for pair in pairs]))


def _flag(value: Any, name: str) -> bool:
    if not isinstance(value, (int, np.bool_)) or value not in (False, True):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _real(value: Any, name: str) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    return float(value)
