"""Lowerings of layers. Images are channels last here, and the readers see to that."""

from math import prod
from typing import Any, cast

import numpy as np

from samebits.compiler.window import Padding
from samebits.dialects.registry import find
from samebits.formats import Int
from samebits.formula import F32
from samebits.models import moves, plain
from samebits.models.arithmetic import NO_LIMITS, Limits, clamp, convert, elementwise
from samebits.models.grids import Bound
from samebits.models.plan import Planner
from samebits.models.views import Operand, View, axis_of, integers
from samebits.operators.arithmetic import REQUANTIZE
from samebits.operators.contraction import CONV2D, LINEAR, NO_BIAS, Convolution
from samebits.operators.moving import MOST_JOINED, Joining, concatenation
from samebits.operators.operator import Operator
from samebits.operators.pooling import AVERAGE_POOL2D, MAX_POOL2D, MEAN, Mean, Pooling
from samebits.params import Affine


def _contract(
    at: Planner,
    operator: Operator,
    x: Operand,
    w: Operand,
    bias: Operand | None,
    attributes: tuple[Any, ...],
    limits: Limits,
) -> Operand:
    """With no grid for the result, it is the accumulators."""
    if bias is not None and find(at.dialect).has("bias"):
        bias = accumulators_as_reals(at, bias)
    tensors = (at.dense(x), w, NO_BIAS if bias is None else bias)
    x_grid, w_grid, *result = at.grids
    is_measured = _varies(*x_grid.values) and not (result or _varies(w, *w_grid.values))
    # Pairs that saturate take in the padding too, but ConvInteger has none for uint8 codes.
    if is_measured and (operator is LINEAR or (at.is_own and x.dtype == np.uint8)):
        return _sums_on_any_grid(at, operator, tensors, attributes)
    return at.apply(operator, *tensors, attributes=attributes, numbers=clamp(at, limits))


def _varies(*operands: Operand | float) -> bool:
    return any(isinstance(operand, View) for operand in operands)


def _sums_on_any_grid(
    at: Planner, operator: Operator, tensors: tuple[Operand, ...], attributes: tuple[Any, ...]
) -> Operand:
    """The zero point of x is taken out afterwards, so that the weights are packed only once."""
    (x_grid, w_grid), (x, w, _) = at.grids, tensors
    given = {"attributes": attributes, "grids": [x_grid._replace(values=(1.0, 0)), w_grid]}
    sums = at.apply(operator, *tensors, **given)
    one_sample = x.shape[-1:] if operator is LINEAR else (1, *x.shape[1:])
    ones = at.dense(np.broadcast_to(np.ones((), x.dtype), one_sample))
    zero_point = x_grid.values[1]
    factors = (
        at.apply(operator, ones, w, NO_BIAS, **given),
        at.reshape(zero_point if isinstance(zero_point, View) else np.array(zero_point), ()),
    )
    excess = at.apply(plain.PRODUCT, *(convert(at, f, to=sums.dtype) for f in factors), grids=())
    return at.apply(plain.DIFFERENCE, sums, excess, grids=())


def accumulators_as_reals(at: Planner, sums: Operand) -> Operand:
    """Their channels are last."""
    x_scale, w_scale = (cast(Operand, grid.values[0]) for grid in at.grids[:2])
    scale = at.apply(plain.PRODUCT, x_scale, w_scale, grids=())
    return at.apply(plain.PRODUCT, convert(at, sums, to=F32), scale, grids=())


def check_window(*pairs: tuple[int, ...], padding: Padding) -> None:
    widths = () if isinstance(padding, str) else (*padding[0], *padding[1])
    if any(len(pair) != 2 or min(pair) < 1 for pair in pairs) or min(widths, default=0) < 0:
        raise ValueError(f"no window has sizes and steps of {pairs} and a padding of {padding}.")


def convolve(
    at: Planner,
    x: Operand,
    w: Operand,
    bias: Operand | None = None,
    *,
    window: Convolution,
    limits: Limits = NO_LIMITS,
) -> Operand:
    check_window(window.stride, window.dilation, padding=window.padding)
    return _contract(at, CONV2D, x, w, bias, window._replace(layout="NHWC"), limits)


def linear(
    at: Planner, x: Operand, w: Operand, bias: Operand | None = None, *, limits: Limits = NO_LIMITS
) -> Operand:
    return _contract(at, LINEAR, x, w, bias, (), limits)


def _pool(
    at: Planner, operator: Operator, x: Operand, window: Pooling, limits: Limits, dialect: str
) -> Operand:
    check_window(window.size, window.stride or window.size, window.dilation, padding=window.padding)
    given = {"attributes": window._replace(layout="NHWC"), "numbers": clamp(at, limits)}
    return at.apply(operator, at.dense(x), dialect=dialect, **given)


def max_pool(at: Planner, x: Operand, *, window: Pooling, limits: Limits = NO_LIMITS) -> Operand:
    """It only picks codes, so one dialect serves for all."""
    return _pool(at, MAX_POOL2D, x, window, limits, "litert")


def maximum(at: Planner, x: Operand, axes: moves.Integers, *, keepdims: int) -> Operand:
    """Over axes that are next to each other."""
    first, *_ = along = sorted({axis_of(axis, x.ndim) for axis in integers(axes)})
    before, after = x.shape[:first], x.shape[first + len(along) :]
    if along[-1] != first + len(along) - 1 or not at.grids[0].is_same(at.grids[-1]):
        raise ValueError("its axes are apart, or its two grids differ.")
    rows = at.reshape(x, (prod(before), 1, -1, prod(after)))
    y = max_pool(at, rows, window=Pooling((1, rows.shape[2]), (1, 1)))
    return at.reshape(y, (*before, *[1] * (len(along) if keepdims else 0), *after))


def average_pool(
    at: Planner, x: Operand, *, window: Pooling, limits: Limits = NO_LIMITS
) -> Operand:
    source, grid = at.grids
    if source.is_same(grid) or not _requantizes_apart(at):
        return _pool(at, AVERAGE_POOL2D, x, window, limits, at.dialect)
    at.grids = [source, source]
    y = _pool(at, AVERAGE_POOL2D, x, window, limits, at.dialect)
    return at.apply(REQUANTIZE, y, grids=[source, grid])


def _requantizes_apart(at: Planner) -> bool:
    """LiteRT has some layers on one grid only. Its converter would add a node to change that."""
    return not at.is_own and find(at.dialect).has("requantize")


def squash(
    at: Planner, x: Operand, *, attributes: tuple[object, ...] = (), low: int = 0
) -> Operand:
    """A function into the range from `low` to 1, for which LiteRT has one grid."""
    source, grid = at.grids
    codes = Int.of(grid.form.dtype)
    count = codes.steps + 1
    fixed = Bound.of(Affine(np.float32((1 - low) / count), codes.min - low * count // 2, codes))
    if fixed.is_same(grid) or codes.bits != 8 or not _requantizes_apart(at):
        return elementwise(at, x, attributes=attributes)
    at.grids = [source, fixed]
    return at.apply(REQUANTIZE, elementwise(at, x, attributes=attributes), grids=[fixed, grid])


def mean(at: Planner, x: Operand, axes: moves.Integers, *, keepdims: int) -> Operand:
    return at.apply(MEAN, x, attributes=Mean(tuple(integers(axes)), bool(keepdims)))


def concatenate(at: Planner, *xs: Operand, axis: int) -> Operand:
    *sources, grid = at.grids
    if not (all(own.is_same(grid) for own in sources) or _requantizes_apart(at)):
        rounds = [slice(start, start + MOST_JOINED) for start in range(0, len(xs), MOST_JOINED)]
        joined = [
            at.apply(
                concatenation(len(xs[some])),
                *xs[some],
                attributes=Joining(axis),
                grids=[*sources[some], grid],
            )
            for some in rounds
        ]
        return moves.concatenate(at, *joined, axis=axis) if joined[1:] else joined[0]
    alike = (
        x if own.is_same(grid) else at.apply(REQUANTIZE, x, grids=[own, grid])
        for x, own in zip(xs, sources, strict=True)
    )
    return moves.concatenate(at, *alike, axis=axis)
