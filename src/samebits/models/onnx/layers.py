"""Lowerings of ONNX's layers, whose images are channels first. Arguments have ONNX's names."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from samebits.compiler.window import Padding, slide
from samebits.formula import F16, F32
from samebits.models import arithmetic, layers, moves, plain
from samebits.models.arithmetic import NO_LIMITS, Limits
from samebits.models.grids import bound
from samebits.models.plan import Planner
from samebits.models.views import Operand, axis_of, broadcast, cut, integers, number
from samebits.operators.contraction import Convolution
from samebits.operators.pooling import Pooling, Softmax

Numbers = Sequence[int]


def _as_image(at: Planner, x: Operand, channels_last: int = 0) -> Operand:
    """NHWC. With one axis of positions, it is one row."""
    if x.ndim not in (3, 4):
        raise ValueError(f"its windows have {x.ndim - 2} axes, not one or two.")
    image = x if channels_last else x.transpose(0, *range(2, x.ndim), 1)
    return image if x.ndim == 4 else moves.unsqueeze(at, image, 1)


def _from_image(at: Planner, image: Operand, rank: int, channels_last: int = 0) -> Operand:
    y = image if rank == 4 else moves.squeeze(at, image, 1)
    return y if channels_last else y.transpose(0, rank - 1, *range(1, rank - 1))


def _pair(given: Numbers, usual: int = 1) -> Any:
    return (usual,) * (2 - len(given)) + tuple(integers(list(given)))


def _padding(auto_pad: str, pads: Numbers, image: Operand, *window: Any) -> Padding:
    """`window` is its size, stride and dilation."""
    if auto_pad == "SAME_LOWER":
        layers.check_window(*window, padding="same")
        rows, columns = slide(_pair(image.shape[1:3]), *window, "same")  # type: ignore[call-arg]
        return (rows.after, rows.before), (columns.after, columns.before)
    if auto_pad in ("SAME_UPPER", "VALID"):
        return "valid" if auto_pad == "VALID" else "same"
    half = len(pads) // 2
    (top, left), (bottom, right) = _pair(pads[:half], 0), _pair(pads[half:], 0)
    return (top, bottom), (left, right)


def conv(
    at: Planner,
    x: Operand,
    w: Operand,
    bias: Operand | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Numbers = (),
    group: int = 1,
    kernel_shape: Numbers = (),
    pads: Numbers = (),
    strides: Numbers = (),
    channels_last: int = 0,
    limits: Limits = NO_LIMITS,
) -> Operand:
    image, filters = _as_image(at, x, channels_last), _as_image(at, w)
    if image.shape[3] != group * filters.shape[3] or tuple(kernel_shape) not in ((), w.shape[2:]):
        raise ValueError(f"x {x.shape} and w {w.shape} do not fit its group and kernel_shape.")
    stride, dilation = _pair(strides), _pair(dilations)
    padding = _padding(auto_pad, pads, image, filters.shape[1:3], stride, dilation)
    window = Convolution(stride, padding, dilation)
    y = layers.convolve(at, image, filters, bias, window=window, limits=limits)
    return _from_image(at, y, x.ndim, channels_last)


def pool(
    lower: Callable[..., Operand],
    at: Planner,
    x: Operand,
    *,
    kernel_shape: Numbers,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Numbers = (),
    pads: Numbers = (),
    storage_order: int = 0,
    strides: Numbers = (),
    channels_last: int = 0,
    limits: Limits = NO_LIMITS,
) -> Operand:
    image = _as_image(at, x, channels_last)
    size, stride, dilation = _pair(kernel_shape), _pair(strides), _pair(dilations)
    padding = _padding(auto_pad, pads, image, size, stride, dilation)
    window = Pooling(
        size, stride, padding, dilation, "NHWC", bool(ceil_mode), bool(count_include_pad)
    )
    return _from_image(at, lower(at, image, window=window, limits=limits), x.ndim, channels_last)


def global_pool(at: Planner, x: Operand, *, channels_last: int = 0) -> Operand:
    image = _as_image(at, x, channels_last)
    return _from_image(at, layers.mean(at, image, [1, 2], keepdims=1), x.ndim, channels_last)


def global_max_pool(at: Planner, x: Operand) -> Operand:
    return pool(layers.max_pool, at, x, kernel_shape=x.shape[2:])


def reduce_mean(
    at: Planner,
    x: Operand,
    axes: moves.Integers | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Operand:
    along = [] if axes is None else integers(axes)
    if not along and noop_with_empty_axes:
        raise ValueError("it has no axes.")
    return layers.mean(at, x, along or list(range(x.ndim)), keepdims=keepdims)


def gemm(
    at: Planner,
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    limits: Limits = NO_LIMITS,
) -> Operand:
    """With no grid for the result, it gives floats."""
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError(f"shapes {a.shape} and {b.shape} are not those of matrices.")
    if alpha != 1:
        scale, zero_point = at.grids[0].constants
        at.grids[0] = at.grids[0]._replace(values=(np.asarray(F32.type(alpha) * scale), zero_point))
    at.grids[1] = at.grids[1].with_channels_first(0 if transB else 1, 2)
    x, w = a.transpose(1, 0) if transA else a, b if transB else b.transpose(1, 0)
    bias = None if c is None else at.reshape(broadcast(c, (1, w.shape[0])), (-1,))
    y = layers.linear(at, x, w, bias, limits=limits)
    return y if at.grids[2:] else layers.accumulators_as_reals(at, y)


def matmul(
    at: Planner, a: Operand, b: Operand, bias: Operand | None = None, *, limits: Limits = NO_LIMITS
) -> Operand:
    """As NumPy's. With no grid for the result, it gives the accumulators."""
    at.grids[1] = at.grids[1].with_channels_first(b.ndim - 1, b.ndim)
    if b.ndim == 1:
        return moves.squeeze(at, layers.linear(at, a, at.reshape(b, (1, -1)), limits=limits), -1)
    w = b.transpose(*range(b.ndim - 2), b.ndim - 1, b.ndim - 2)
    if w.ndim == 2:
        return layers.linear(at, a, w, bias, limits=limits)
    batch = np.broadcast_shapes(a.shape[:-2], w.shape[:-2])
    x, w = broadcast(a, batch + a.shape[-2:]), broadcast(w, batch + w.shape[-2:])
    products = []
    for index in range(prod(batch)):
        one = {axis: slice(i, i + 1) for axis, i in enumerate(np.unravel_index(index, batch))}
        left, right = (at.reshape(cut(own, one), own.shape[len(batch) :]) for own in (x, w))
        products.append(layers.linear(at, left, right, bias, limits=limits))
    joined = moves.concatenate(at, *products, axis=0)
    return at.reshape(joined, batch + products[0].shape)


def matmul_to_reals(at: Planner, a: Operand, b: Operand, bias: Operand | None = None) -> Operand:
    y = layers.accumulators_as_reals(at, matmul(at, a, b))
    return y if bias is None else at.apply(plain.SUM, y, bias, grids=())


def measure_and_matmul(at: Planner, a: Operand, b: Operand, bias: Operand | None = None) -> Operand:
    codes, scale, zero_point = arithmetic.measure_and_quantize(at, a)
    at.grids.insert(0, bound(scale, zero_point, "uint8", None, None))
    return matmul_to_reals(at, codes, b, bias)


def softmax(at: Planner, x: Operand, *, opset: int, axis: int | None = None) -> Operand:
    if opset >= 13:
        return layers.squash(at, x, attributes=Softmax(-1 if axis is None else axis))
    rows = moves.flatten(at, x, axis=axis_of(1 if axis is None else axis, x.ndim))
    return at.reshape(layers.squash(at, rows, attributes=Softmax()), x.shape)


def pad(
    at: Planner,
    x: Operand,
    pads: moves.Integers,
    value: Operand | float | None = None,
    axes: Operand | None = None,
    *,
    mode: str = "constant",
    on_codes: bool = False,
) -> Operand:
    """`on_codes` says that `x` stands for its values, so that zero is the zero point."""
    if mode != "constant":
        raise ValueError(f"its mode is {mode!r}.")
    widths = integers(pads)
    along = range(x.ndim) if axes is None else [axis_of(axis, x.ndim) for axis in integers(axes)]
    pairs = dict(
        zip(along, zip(widths[: len(along)], widths[len(along) :], strict=True), strict=True)
    )
    filler = (
        at.grids[0].constants[1] if on_codes else np.array(0 if value is None else number(value))
    )
    return moves.pad(at, x, [pairs.get(axis, (0, 0)) for axis in range(x.ndim)], filler)


def resize(
    at: Planner,
    x: Operand,
    roi: Operand | None = None,
    scales: Operand | None = None,
    sizes: Operand | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    axes: Numbers = (),
    **of_other_modes: float,
) -> Operand:
    if axes or keep_aspect_ratio_policy != "stretch":
        raise ValueError("it names its axes, or keeps the aspect ratio.")
    rule = (mode, coordinate_transformation_mode, nearest_mode)
    if rule not in (
        ("nearest", "asymmetric", "floor"),
        ("nearest", "half_pixel", "round_prefer_floor"),
    ):
        raise ValueError(f"it resizes by the rule {rule}.")
    if sizes is not None and sizes.size:
        return moves.repeat(at, x, integers(sizes))
    if not isinstance(scales, np.ndarray) or (scales % 1).any():
        raise ValueError("its factors are not whole constants.")
    return moves.repeat(at, x, [n * int(by) for n, by in zip(x.shape, scales, strict=True)])


def hard_sigmoid(at: Planner, x: Operand, *, alpha: float = 0.2, beta: float = 0.5) -> Operand:
    """Of floats. ONNX Runtime's preprocessing writes HardSwish as this and a Mul."""
    if x.dtype != F32:
        raise TypeError(f"it works on {x.dtype}.")
    scaled = at.apply(plain.PRODUCT, x, np.array(alpha, F32), grids=())
    return arithmetic.clip(at, at.apply(plain.SUM, scaled, np.array(beta, F32), grids=()), 0, 1)


def combine(at: Planner, a: Operand, b: Operand, *, is_alone: bool) -> Operand:
    if a.dtype == F16 and not is_alone:
        raise TypeError("ONNX Runtime keeps float32 between such float16 nodes.")
    return arithmetic.combine(at, a, b)
