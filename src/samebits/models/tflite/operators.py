"""What each of LiteRT's operators lowers to."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from samebits.formula.types import F16, F32, I32, I64, Array, Shape, Type
from samebits.models import arithmetic, layers, plain
from samebits.models.graph import Coding, Lower, Node, Port
from samebits.models.plan import Planner
from samebits.models.tflite.moves import MOVES
from samebits.models.views import Operand, View
from samebits.operators import activations
from samebits.operators.arithmetic import ADD, MULTIPLY, REQUANTIZE, SUBTRACT
from samebits.operators.contraction import CONV2D, LINEAR, Convolution
from samebits.operators.operator import Operator
from samebits.operators.pooling import AVERAGE_POOL2D, MEAN, SOFTMAX, Pooling, Softmax
from samebits.operators.quantizing import DEQUANTIZE, QUANTIZE
from samebits.operators.shapes import Lengths

_RELUS = {"RELU": (0.0, math.inf), "RELU_N1_TO_1": (-1.0, 1.0), "RELU6": (0.0, 6.0)}
_FUSED = dict(enumerate([arithmetic.NO_LIMITS, *_RELUS.values()]))
_RELUS["RELU_0_TO_1"] = (0.0, 1.0)
_BIAS_TYPES = {2: I32, 4: I64}  # by their numbers in the schema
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


def _fully_connected(options: Any) -> Lower:
    keeps_axes, limits = getattr(options, "keepNumDims", False), _limits(options)
    sums = _BIAS_TYPES.get(getattr(options, "quantizedBiasType", 0))

    def lower(at: Planner, x: Operand, w: Operand, bias: Operand | None = None) -> Operand:
        # A bias's type picks the kernel for int16. Without a bias, the option does.
        if bias is None and sums is not None and x.dtype == np.int16:
            bias = np.broadcast_to(np.zeros((), sums), w.shape[:1])
        rows = x if keeps_axes else at.reshape(x, (-1, *w.shape[1:]))
        return layers.linear(at, rows, w, bias, limits=limits)

    return lower


def _pooling(lower: Lower, options: Any) -> Lower:
    size, stride = (options.filterHeight, options.filterWidth), (options.strideH, options.strideW)
    window = Pooling(size, stride, _padding(options))
    return partial(lower, window=window, limits=_limits(options))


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
    "FULLY_CONNECTED": (LINEAR, _fully_connected),
    "AVERAGE_POOL_2D": (AVERAGE_POOL2D, partial(_pooling, layers.average_pool)),
    "MAX_POOL_2D": (None, partial(_pooling, layers.max_pool)),
    "MEAN": (MEAN, lambda o: partial(layers.mean, keepdims=o and o.keepDims)),
    "REDUCE_MAX": (None, lambda o: partial(layers.maximum, keepdims=o and o.keepDims)),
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
        coded = (
            inputs if kind == "CONCATENATION" else inputs[: len(operator.coded) if operator else 1]
        )
        if not all(own.port.coding for own in coded):
            raise NotImplementedError("only some of its inputs are quantized")
        if _shifts_in_vain(options, [*coded, result]):
            raise NotImplementedError("its scales are powers of two, but pot_scale_int16 is off")
        return operator, build(options)
    if kind == "QUANTIZE" and gives:
        return QUANTIZE, arithmetic.quantize
    if kind == "DEQUANTIZE":
        return (DEQUANTIZE, arithmetic.dequantize) if takes else (None, _widen)
    if kind in MOVES:
        return None, MOVES[kind](options)
    if not (takes or gives) and result.dtype in (F32, I32, I64):
        if kind in _ON_NUMBERS:
            return _ON_NUMBERS[kind], partial(arithmetic.combine, limits=_limits(options))
        if kind == "CAST":
            return None, partial(arithmetic.convert, to=result.dtype)
        if kind in _RELUS:
            return None, partial(arithmetic.clip, min=_RELUS[kind][0], max=_RELUS[kind][1])
    raise NotImplementedError("it works on floats" if kind in _ON_CODES else Node.refusal)


def _is_declined(kind: str, inputs: Sequence[Stored], result: Stored) -> bool:
    """Whether XNNPACK leaves the node to the builtin kernels, for a reason that no formula sees."""
    if kind == "DEQUANTIZE":  # The delegate unpacks int8 constants with the builtin kernel.
        return inputs[0].value is not None and inputs[0].dtype == np.int8
    if kind not in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
        return kind == "AVERAGE_POOL_2D"
    x, w, *bias = inputs
    grid, is_linear = cast(Coding, w.port.coding), kind == "FULLY_CONNECTED"
    takes_int4 = is_linear and grid.dtype == "int4" and math.prod(w.shape[1:]) % 2 == 0
    return (
        any(own.value is None for own in (w, *bias))
        or not (bias or is_linear)
        or x.dtype != result.dtype
        or (x.dtype != w.dtype and not takes_int4)
        or (grid.dtype == "uint8" and grid.axis != 0)
    )


def _shifts_in_vain(options: Any, tensors: Sequence[Stored]) -> bool:
    """The dialects shift int16 codes whose scales are powers of two, which an option forbids."""
    if getattr(options, "potScaleInt16", True) or tensors[0].dtype != np.int16:
        return False
    with np.errstate(all="ignore"):
        exact = np.log2([cast(Any, own.port.coding).scale[0] for own in tensors])
    *powers, power = np.rint(exact)
    return bool((abs(exact - np.rint(exact)) < 0.001).all() and min(powers) < max(powers) == power)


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
    instead = _DECLINED if _is_declined(kind, given, results[0]) else {}
    return node(inputs=tuple(ports), lower=lower, operator=operator, instead=instead)
