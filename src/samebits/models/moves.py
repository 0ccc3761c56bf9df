"""Lowerings of nodes that only move elements, or work out shapes. Most just make a view.

Arguments have ONNX's names, as what one opset passes as an input, another has as an attribute.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import TypeAlias

import numpy as np

from samebits.formula.types import Array
from samebits.models.plan import Planner
from samebits.models.views import Operand, View, axis_of, broadcast, cut, integers, number

Integers: TypeAlias = Operand | list[int] | int


def identity(at: Planner, x: Operand) -> Operand:
    return x


def reshape(at: Planner, x: Operand, shape: Integers, *, allowzero: int = 0) -> Operand:
    kept = dict(enumerate(() if allowzero else x.shape))
    return at.reshape(x, [n or kept.get(axis, 0) for axis, n in enumerate(integers(shape))])


def flatten(at: Planner, x: Operand, *, axis: int = 1) -> Operand:
    return at.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


def squeeze(at: Planner, x: Operand, axes: Integers | None = None) -> Operand:
    gone = [] if axes is None else [axis_of(axis, x.ndim) for axis in integers(axes)]
    gone = gone or [axis for axis, length in enumerate(x.shape) if length == 1]
    return at.reshape(x, [length for axis, length in enumerate(x.shape) if axis not in gone])


def unsqueeze(at: Planner, x: Operand, axes: Integers) -> Operand:
    shape, rank = list(x.shape), x.ndim + len(integers(axes))
    for axis in sorted(axis_of(axis, rank) for axis in integers(axes)):
        shape.insert(axis, 1)
    return at.reshape(x, shape)


def transpose(at: Planner, x: Operand, perm: Integers | None = None) -> Operand:
    order = range(x.ndim)[::-1] if perm is None else integers(perm)
    return x.transpose(*(axis_of(axis, x.ndim) for axis in order))


def sliced(
    at: Planner,
    x: Operand,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Operand:
    count = len(integers(starts))
    along = range(count) if axes is None else integers(axes)
    strides = [1] * count if steps is None else integers(steps)
    rows = zip(along, integers(starts), integers(ends), strides, strict=True)
    return cut(x, {axis_of(axis, x.ndim): slice(*run) for axis, *run in rows})


def split(
    at: Planner, x: Operand, split: Integers | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Operand]:
    """`split` has the lengths, of which one may be -1."""
    length, count = x.shape[(axis := axis_of(axis, x.ndim))], len(at.node.outputs)
    each = -(-length // max(count, 1))
    lengths = [each] * (count - 1) + [-1] if split is None else integers(split)
    lengths = [length - sum(lengths) - 1 if n == -1 else n for n in lengths]
    if sum(lengths) != length or min(lengths, default=0) < 0:
        raise ValueError(f"an axis of {length} cannot be split into {lengths}.")
    return [cut(x, {axis: slice(*ends)}) for ends in pairwise(accumulate(lengths, initial=0))]


def unstack(at: Planner, x: Operand, *, axis: int) -> list[Operand]:
    return [squeeze(at, part, axis) for part in split(at, x, axis=axis)]


def concatenate(at: Planner, *xs: Operand, axis: int) -> Operand:
    if not xs or any(x is None for x in xs):
        raise ValueError("one of its inputs is missing.")
    axis = axis_of(axis, xs[0].ndim)
    if len({(x.dtype, x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in xs}) > 1:
        raise ValueError(f"{', '.join(f'{x.dtype} {x.shape}' for x in xs)} do not fit together.")
    ends = list(accumulate((x.shape[axis] for x in xs), initial=0))
    out = at.empty((*xs[0].shape[:axis], ends[-1], *xs[0].shape[axis + 1 :]), *xs)
    for x, run in zip(xs, pairwise(ends), strict=True):
        at.copy(x, cut(out, {axis: slice(*run)}))
    return out


def stack(at: Planner, first: Operand, *others: Operand, axis: int) -> Operand:
    return concatenate(at, *(unsqueeze(at, x, axis) for x in (first, *others)), axis=axis)


def gather(at: Planner, x: Operand, indices: Operand, *, axis: int = 0) -> Operand:
    length = x.shape[(axis := axis_of(axis, x.ndim))]
    if not all(-length <= index < length for index in integers(indices)):
        raise ValueError(f"an index of it is outside an axis of {length}.")
    parts = [cut(x, {axis: slice(index, index + 1 or None)}) for index in integers(indices)]
    taken = parts[0] if len(parts) == 1 else concatenate(at, *parts, axis=axis)
    return at.reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def expand(at: Planner, x: Operand, shape: Integers) -> Operand:
    return at.copy(x, at.empty(np.broadcast_shapes(x.shape, tuple(integers(shape))), x))


def repeat(at: Planner, x: Operand, shape: Sequence[int]) -> Operand:
    """Resizes to the nearest neighbour, by whole factors."""
    if not all(0 < own <= new and not new % own for own, new in zip(x.shape, shape, strict=True)):
        raise ValueError(f"it resizes {x.shape} to {tuple(shape)}, not by whole factors.")
    for axis, length in enumerate(shape):
        x = _lengthened(at, x, axis, length // x.shape[axis], whole=False)
    return x


def tile(at: Planner, x: Operand, repeats: Integers) -> Operand:
    for axis, times in zip(range(x.ndim), integers(repeats), strict=True):
        x = _lengthened(at, x, axis, times, whole=True)
    return x


def _lengthened(at: Planner, x: Operand, axis: int, times: int, *, whole: bool) -> Operand:
    """Repeats the whole of an axis, or each of its elements."""
    if times == 1:
        return x
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    pieces = at.reshape(x, (prod(before if whole else (*before, length)), 1, -1))
    return at.reshape(expand(at, pieces, [times, 1]), (*before, length * times, *after))


def fill(at: Planner, shape: Operand, value: Operand | None = None) -> Operand:
    return expand(at, np.zeros((), np.float32) if value is None else at.reshape(value, ()), shape)


def pad(at: Planner, x: Operand, widths: Sequence[tuple[int, int]], value: Operand) -> Operand:
    if len(widths) != x.ndim or min(map(min, widths), default=0) < 0:
        raise ValueError(f"shape {x.shape} cannot be padded by {widths}.")
    rows = list(enumerate(zip(widths, x.shape, strict=True)))
    inner = {axis: slice(before, before + n) for axis, ((before, _), n) in rows}
    out = at.empty(tuple(sum(pair) + n for _, (pair, n) in rows), x)
    at.copy(broadcast(np.array(number(value)).astype(x.dtype), out.shape), out)
    at.copy(x, cut(out, inner))
    return out


def shape_of(
    at: Planner, x: Operand, *, start: int = 0, end: int | None = None, dtype: str = "int64"
) -> Array:
    return np.array(x.shape[start:end], dtype)


def product(
    at: Planner,
    x: Operand,
    axes: Integers | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Array:
    """Of a shape's lengths."""
    if isinstance(x, View) or x.ndim != 1 or noop_with_empty_axes:
        raise TypeError("it is not the product of a shape.")
    return np.array([prod(integers(x))] if keepdims else prod(integers(x)), x.dtype)
