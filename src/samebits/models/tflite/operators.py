"""What each of LiteRT's operators lowers to."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from samebits.formula.types import F16, F32, I32, I64, Array, Shape, Type
from samebits.models import arithmetic, layers, moves, plain
from samebits.models.graph import Node, Port
from samebits.models.plan import Planner
from samebits.models.views import Operand, View, axis_of, cut, integers
from samebits.operators import activations
from samebits.operators.arithmetic import ADD, MULTIPLY, REQUANTIZE, SUBTRACT
from samebits.operators.contraction import CONV2D, LINEAR, Convolution
from samebits.operators.operator import Operator
from samebits.operators.pooling import AVERAGE_POOL2D, MEAN, SOFTMAX, Pooling, Softmax
from samebits.operators.quantizing import DEQUANTIZE, QUANTIZE
from samebits.operators.shapes import Lengths

Lower: TypeAlias = Callable[..., object]
_RELUS = {"RELU": (0.0, math.inf), "RELU_N1_TO_1": (-1.0, 1.0), "RELU6": (0.0, 6.0)}
_FUSED = dict(enumerate([arithmetic.NO_LIMITS, *_RELUS.values()]))
_RELUS["RELU_0_TO_1"] = (0.0, 1.0)
_DECLINED = {"litert-xnnpack": "litert-optimized"}


class Stored(NamedTuple):
    port: Port
    dtype: Type | None  # None if it is not a plain array of numbers
    shape: Shape
    signature: Lengths
    value: Array | None


def _limits(options: Any) -> arithmetic.Limits:
    if (fused := getattr(options, "fusedActivationFunction", 0)) not in _FUSED:
        raise NotImplementedError("its fused activation is not a clamp")
    return _FUSED[fused]


def _padding(options: Any) -> Any:
    return ("same", "valid")[options.padding]


def _convolution(options: Any, *, depthwise: bool) -> Lower:
    stride = (options.strideH, options.strideW)
    dilation = (options.dilationHFactor, options.dilationWFactor)
    window = Convolution(stride, _padding(options), dilation, depthwise=depthwise)
    lower = _depthwise if depthwise else layers.convolve
    return partial(lower, window=window, limits=_limits(options))


def _depthwise(
    at: Planner, x: Operand, w: Operand, bias: Operand | None = None, **given: Any
) -> Operand:
    at.grids[1] = at.grids[1].with_channels_first(3, 4)
    return layers.convolve(at, x, w.transpose(3, 1, 2, 0), bias, **given)


def _fully_connected(
    at: Planner, x: Operand, w: Operand, bias: Operand | None = None, *, options: Any
) -> Operand:
    if not getattr(options, "keepNumDims", False):
        x = at.reshape(x, (-1, *w.shape[1:]))
    return layers.linear(at, x, w, bias, limits=_limits(options))


def _pooling(lower: Lower, options: Any) -> Lower:
    size, stride = (options.filterHeight, options.filterWidth), (options.strideH, options.strideW)
    window = Pooling(size, stride, _padding(options))
    return partial(lower, window=window, limits=_limits(options))


def _reshape(at: Planner, x: Operand, shape: Operand | None = None, *, options: Any) -> Operand:
    if shape is not None and shape.ndim == 1:
        return at.reshape(x, integers(shape))
    lengths = integers([] if getattr(options, "newShape", None) is None else options.newShape)
    return at.reshape(x, [] if lengths == [0] else lengths)


def _slice(at: Planner, x: Operand, begin: Operand, size: Operand) -> Operand:
    rows = zip(integers(begin), integers(size), x.shape, strict=True)
    runs = [(start, n if count == -1 else start + count, n) for start, count, n in rows]
    if not all(0 <= start <= end <= n for start, end, n in runs):
        raise ValueError(f"it takes more than there is of shape {x.shape}.")
    return cut(x, {axis: slice(start, end) for axis, (start, end, _) in enumerate(runs)})


def _strided_slice(
    at: Planner, x: Operand, begin: Operand, end: Operand, strides: Operand, *, options: Any
) -> Operand:
    rows = list(zip(integers(begin), integers(end), integers(strides), strict=True))
    masks = ("begin", "end", "ellipsis", "newAxis", "shrinkAxis")
    cuts: dict[int, slice] = {}
    gone, axis = [], 0
    for index, (start, stop, step) in enumerate(rows):
        first, last, ellipsis, new, shrinks = (
            getattr(options, f"{m}Mask") >> index & 1 for m in masks
        )
        if ellipsis:
            later = range(index + 1, len(rows))
            axis = x.ndim - sum(not options.newAxisMask >> i & 1 for i in later)
            continue
        stop += start * options.offset
        if new:
            x = moves.unsqueeze(at, x, axis)
        elif shrinks:
            cuts[axis_of(axis, x.ndim)] = slice(0, 1) if first else slice(start, start + 1 or None)
            gone.append(axis)
        else:
            cuts[axis_of(axis, x.ndim)] = slice(
                None if first else start, None if last else stop, step
            )
        axis += 1
    return moves.squeeze(at, cut(x, cuts), gone) if gone else cut(x, cuts)


def _pad(at: Planner, x: Operand, paddings: Operand, value: Operand | None = None) -> Operand:
    widths = integers(paddings)
    zero = at.grids[-1].constants[1] if at.grids else np.array(0)
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    return moves.pad(at, x, pairs, zero if value is None else value)


def _split(at: Planner, axis: Operand, x: Operand) -> list[Operand]:
    return moves.split(at, x, axis=integers(at.reshape(axis, ()))[0])


def _split_by(at: Planner, x: Operand, lengths: Operand, axis: Operand) -> list[Operand]:
    return moves.split(at, x, lengths, axis=integers(at.reshape(axis, ()))[0])


def _widen(at: Planner, x: Operand) -> Operand:
    if isinstance(x, View) or x.dtype != F16:
        raise TypeError("it has no grid.")
    return arithmetic.convert(at, x, to=F32)


def _elementwise(options: Any) -> Lower:
    return partial(arithmetic.elementwise, limits=_limits(options))


def _with(attributes: tuple[object, ...]) -> Lower:
    return partial(arithmetic.elementwise, attributes=attributes)


# Each is (the node's options) -> its lowering.
_ON_CODES: dict[str, tuple[Operator | None, Callable[[Any], Lower]]] = {
    "ADD": (ADD, _elementwise),
    "SUB": (SUBTRACT, _elementwise),
    "MUL": (MULTIPLY, _elementwise),
    "QUANTIZE": (REQUANTIZE, _elementwise),
    "CONV_2D": (CONV2D, partial(_convolution, depthwise=False)),
    "DEPTHWISE_CONV_2D": (CONV2D, partial(_convolution, depthwise=True)),
    "FULLY_CONNECTED": (LINEAR, lambda o: partial(_fully_connected, options=o)),
    "AVERAGE_POOL_2D": (AVERAGE_POOL2D, partial(_pooling, layers.average_pool)),
    "MAX_POOL_2D": (None, partial(_pooling, layers.max_pool)),
    "MEAN": (MEAN, lambda o: partial(layers.mean, keepdims=o and o.keepDims)),
    "SOFTMAX": (SOFTMAX, lambda o: _with(Softmax(beta=o.beta))),
    "LOGISTIC": (activations.LOGISTIC, _elementwise),
    "TANH": (activations.TANH, _elementwise),
    "HARD_SWISH": (activations.HARD_SWISH, _elementwise),
    "CONCATENATION": (None, lambda o: partial(layers.concatenate, axis=o.axis)),
}
_ON_NUMBERS = {
    "ADD": plain.SUM,
    "SUB": plain.DIFFERENCE,
    "MUL": plain.PRODUCT,
    "DIV": plain.QUOTIENT,
}
_MOVES: dict[str, Callable[[Any], Lower]] = {
    "RESHAPE": lambda o: partial(_reshape, options=o),
    "SQUEEZE": lambda o: partial(moves.squeeze, axes=o and o.squeezeDims),
    "EXPAND_DIMS": lambda o: moves.unsqueeze,
    "TRANSPOSE": lambda o: moves.transpose,
    "SLICE": lambda o: _slice,
    "STRIDED_SLICE": lambda o: partial(_strided_slice, options=o),
    "SPLIT": lambda o: _split,
    "SPLIT_V": lambda o: _split_by,
    "CONCATENATION": lambda o: partial(moves.concatenate, axis=o.axis),
    "PACK": lambda o: partial(moves.stack, axis=o.axis),
    "UNPACK": lambda o: partial(moves.unstack, axis=o.axis),
    "GATHER": lambda o: partial(moves.gather, axis=o.axis),
    "BROADCAST_TO": lambda o: moves.expand,
    "FILL": lambda o: moves.fill,
    "PAD": lambda o: _pad,
    "PADV2": lambda o: _pad,
    "SHAPE": lambda o: partial(moves.shape_of, dtype="int64" if o and o.outType == 4 else "int32"),
    "REDUCE_PROD": lambda o: partial(moves.product, keepdims=o and o.keepDims),
}


def _lowering(
    kind: str, options: Any, inputs: Sequence[Stored], result: Stored
) -> tuple[Operator | None, Lower]:
    takes, gives = inputs[0].port.coding, result.port.coding
    if any(getattr(options, own, 0) for own in ("weightsFormat", "batchDims")) or (
        kind == "CONCATENATION" and _limits(options) != arithmetic.NO_LIMITS
    ):
        raise NotImplementedError("its options are not the usual ones")
    if takes and gives and kind in _RELUS:
        return activations.RELU, _with(activations.Limits(*_RELUS[kind]))
    if takes and gives and kind in _ON_CODES:
        operator, build = _ON_CODES[kind]
        coded = inputs[: len(operator.coded)] if operator else inputs
        if not all(own.port.coding for own in coded):
            raise NotImplementedError("only some of its inputs are quantized")
        return operator, build(options)
    if kind == "QUANTIZE" and gives:
        return QUANTIZE, arithmetic.quantize
    if kind == "DEQUANTIZE":
        return (DEQUANTIZE, arithmetic.dequantize) if takes else (None, _widen)
    if kind in _MOVES:
        return None, _MOVES[kind](options)
    if not (takes or gives) and result.dtype in (F32, I32, I64):
        if kind in _ON_NUMBERS:
            return _ON_NUMBERS[kind], partial(arithmetic.combine, limits=_limits(options))
        if kind == "CAST":
            return None, partial(arithmetic.convert, to=result.dtype)
        if kind in _RELUS:
            return None, partial(arithmetic.clip, min=_RELUS[kind][0], max=_RELUS[kind][1])
    raise NotImplementedError("it works on floats" if kind in _ON_CODES else Node.refusal)


def _is_declined(kind: str, inputs: Sequence[Stored]) -> bool:
    """Whether XNNPACK leaves the node to the builtin kernels, for a reason that no formula sees."""
    if kind == "DEQUANTIZE":  # The delegate unpacks int8 constants with the builtin kernel.
        return inputs[0].value is not None and inputs[0].dtype == np.int8
    if kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED") and (
        grid := inputs[1].port.coding
    ):
        is_odd = grid.dtype == "uint8" and grid.axis != 0
        return is_odd or any(own.value is None for own in inputs[1:])
    return kind == "AVERAGE_POOL_2D"


def node_of(
    kind: str, options: Any, inputs: list[Stored | None], outputs: list[Stored | None]
) -> Node:
    given, results = list(filter(None, inputs)), list(filter(None, outputs))
    ports = [own.port if own else Port("") for own in inputs]
    name = results[0].port.name if results else kind
    node = partial(Node, name=name, kind=kind, outputs=tuple(own.port for own in results))
    try:
        if not (given and results) or any(own.dtype is None for own in given + results):
            raise NotImplementedError("its tensors are not plain arrays of numbers")
        operator, lower = _lowering(kind, options, given, results[0])
    except NotImplementedError as reason:
        return node(inputs=tuple(ports), refusal=str(reason))
    except (AttributeError, IndexError):
        return node(inputs=tuple(ports), refusal="its options or inputs are missing or damaged")
    if operator:  # A bias has a grid too, which no kernel reads.
        ports[len(operator.coded) :] = (Port(port.name) for port in ports[len(operator.coded) :])
    instead = _DECLINED if _is_declined(kind, given) else {}
    return node(inputs=tuple(ports), lower=lower, operator=operator, instead=instead)
