"""Reductions over windows. Each formula takes (q, its grid, the result's, a `Window`)."""

from functools import partial
from math import prod
from typing import NamedTuple

from samebits.compiler.layers.problems import Windowed
from samebits.compiler.problem import Spec
from samebits.compiler.window import Axis, Padding, Pair, slide
from samebits.dialects.window import Window
from samebits.formula import Value, i32, maximum, minimum
from samebits.formula.graph import Graph
from samebits.formula.sums import COLUMN, ROW
from samebits.formula.types import Shape
from samebits.formula.value import Level
from samebits.operators.arithmetic import saturated
from samebits.operators.binding import Binding
from samebits.operators.layers import axis_of, bound, code_of, layer
from samebits.operators.request import Request
from samebits.operators.shapes import laid_out
from samebits.operators.trace import Trace

_MOST_PADDING = 4096
_MOST_ELEMENTS = 2**30  # along an axis, or in a window


class Pooling(NamedTuple):
    size: Pair = (2, 2)
    stride: Pair | None = None  # the size
    padding: Padding = ((0, 0), (0, 0))
    dilation: Pair = (1, 1)
    layout: str = "NCHW"
    ceil_mode: bool = False
    count_include_pad: bool = False


class Mean(NamedTuple):
    axis: Shape = (-1,)
    keepdims: bool = False


class Softmax(NamedTuple):
    axis: int = -1
    beta: float = 1.0


def _reduce(trace: Trace, x: Value, window: Window, *beta: float) -> list[Value]:
    code, _, grid = code_of(trace, x, 0, window, *beta)
    level, each = (Level.ELEMENT, "element") if beta else (Level.GROUP, "window")
    if code.level != level or not code.passes or x not in Graph((code,)).inputs:
        raise TypeError(f"its formula must reduce the window, and give one code for each {each}.")
    return [saturated(trace, code, grid)]


def _over_axes(
    request: Request,
    specs: tuple[Spec, ...],
    out: Spec | None,
    shape: Shape,
    along: Shape,
    *more: float,
    channels: int | None = None,
) -> Binding:
    """One window spans the whole of each of these axes."""
    size = max(prod(specs[0].shape[axis] for axis in along), 1)
    if size > _MOST_ELEMENTS:
        raise ValueError(f"a window may have at most 2**30 elements, not {size:,}.")
    nest = partial(Windowed, along=along, rows=Axis(1), columns=Axis(size, size))
    window = Window(size, i32(size), is_whole=True, channels=channels)
    return bound(request, specs, out, shape, nest, window, *more)


def _bind_mean(request: Request, specs: tuple[Spec, ...], out: Spec | None) -> Binding:
    (axes, keepdims), own = request.attributes, specs[0].shape
    along = tuple(sorted({axis_of(axis, own) for axis in axes}))
    if not all(own[axis] for axis in along):
        raise ValueError(f"x has shape {own}, so axis={axes} has no elements to average.")
    shape = tuple(1 if i in along else n for i, n in enumerate(own) if keepdims or i not in along)
    is_image = len(own) == 4 and keepdims and len(axes) == 2 and along == (1, 2)
    return _over_axes(request, specs, out, shape, along, channels=own[3] if is_image else None)


def _bind_softmax(request: Request, specs: tuple[Spec, ...], out: Spec | None) -> Binding:
    (axis, beta), shape = request.attributes, specs[0].shape
    if not 2.0**-126 <= beta < 2.0**127:
        raise ValueError(f"beta must be positive and finite, not {beta}.")
    return _over_axes(request, specs, out, shape, (axis_of(axis, shape),), beta)


def _bind_pooling(request: Request, specs: tuple[Spec, ...], out: Spec | None) -> Binding:
    given: Pooling = request.attributes
    own, along = specs[0].shape, tuple(map(given.layout.index, "HW"))
    if len(own) != 4 or not all(0 < own[axis] <= _MOST_ELEMENTS for axis in along):
        raise ValueError(f"x has shape {own}, which is not {given.layout} with rows and columns.")
    lengths = own[along[0]], own[along[1]]
    rows, columns = axes = _slide(lengths, given)
    shape = (*own[: along[0]], rows.outputs, columns.outputs, *own[along[1] + 1 :])
    if all(
        axis.size == axis.extent == axis.length and not axis.before + axis.after for axis in axes
    ):
        return _over_axes(request, specs, out, shape, along)
    if given.dilation != (1, 1) and request.operator is AVERAGE_POOL2D:
        raise ValueError(f"no runtime averages with a dilation, here {given.dilation}.")
    size = rows.size * columns.size
    if size > _MOST_ELEMENTS:
        raise ValueError(f"a window may have at most 2**30 elements, not {size:,}.")
    count = i32(size)
    if not given.count_include_pad and any(axis.before + axis.after for axis in axes):
        count = _inside(rows, ROW) * _inside(columns, COLUMN)
    nest = partial(Windowed, along=along, rows=rows, columns=columns)
    return bound(request, specs, out, shape, nest, Window(size, count, is_whole=False))


def _slide(lengths: Pair, given: Pooling) -> list[Axis]:
    """In ceil mode, more padding lets a last window overhang, if it starts before the padding."""
    stride = given.stride or given.size
    padding = ((0, 0), (0, 0)) if given.padding == "valid" else given.padding
    if given.ceil_mode and not isinstance(padding, str):
        (top, bottom), (left, right) = padding
        padding = (top, bottom + stride[0] - 1), (left, right + stride[1] - 1)
    axes = []
    for axis in slide(lengths, given.size, stride, given.dilation, padding):
        beyond = axis.span(axis.outputs) - axis.before - axis.length
        beyond -= axis.stride * (given.ceil_mode and beyond >= axis.extent)
        axes.append(axis := axis._replace(after=max(beyond, 0)))
        if max(axis.before, axis.after) >= min(axis.extent, _MOST_PADDING):
            raise ValueError(
                f"padding must be less than a window's {axis.extent} and than {_MOST_PADDING}, "
                f"but it comes to {axis.before} and {axis.after}."
            )
    return axes


def _inside(axis: Axis, window: Value) -> Value:
    start = window * axis.stride - axis.before
    return minimum(start + axis.size, axis.length) - maximum(start, 0)


def _image(given: Pooling) -> list[Shape]:
    height, width = (size * step + 7 for size, step in zip(given.size, given.dilation, strict=True))
    return [laid_out(given.layout, 4, 19, height, width)]


MAX_POOL2D = layer("max_pool2d", _reduce, _bind_pooling, Pooling(), example=_image)
AVERAGE_POOL2D = layer("average_pool2d", _reduce, _bind_pooling, Pooling(), example=_image)
MEAN = layer("mean", _reduce, _bind_mean, Mean(), example=lambda given: [(24, 4, 6, 20)])
# Its formula takes beta too.
SOFTMAX = layer("softmax", _reduce, _bind_softmax, Softmax(), example=lambda given: [(512, 10)])
