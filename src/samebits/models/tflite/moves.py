"""What LiteRT's operators that only move elements, or work out shapes, lower to."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from samebits.models import moves
from samebits.models.graph import Lower
from samebits.models.plan import Planner
from samebits.models.views import Operand, axis_of, cut, integers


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
    return moves.pad(at, x, _pairs(paddings), _zero(at) if value is None else value)


def _pairs(ends: Operand) -> list[tuple[int, int]]:
    widths = integers(ends)
    return list(zip(widths[::2], widths[1::2], strict=True))


def _zero(at: Planner) -> Operand:
    return at.grids[-1].constants[1] if at.grids else np.array(0)


def _block(x: Operand, block: Operand) -> tuple[int, int]:
    """Its rows and columns. A sequence counts as an image of one column."""
    sides = integers(block)
    if x.ndim not in (3, 4) or len(sides) != x.ndim - 2 or min(sides) < 1:
        raise ValueError(f"shape {x.shape} has no blocks of {sides}.")
    return sides[0], prod(sides[1:])


def _space_to_batch(at: Planner, x: Operand, block: Operand, paddings: Operand) -> Operand:
    """The converter puts this and its inverse around a plain convolution, to dilate it."""
    rows, columns = _block(x, block)
    is_micro = at.dialect == "tflite-micro"
    if is_micro and None in at.graph.shapes.get(at.node.writes[0], ()):
        raise ValueError(
            "that runtime drops blocks if the batch size is open. Convert with a fixed one."
        )
    # TensorFlow Lite Micro never sets its padding, which is 0 in an arena that starts as zeros.
    value = np.array(0) if is_micro else _zero(at)
    x = moves.pad(at, x, [(0, 0), *_pairs(paddings), (0, 0)], value)
    batch, channels = x.shape[0], x.shape[-1]
    height, width = x.shape[1] // rows, prod(x.shape[2:-1]) // columns
    blocks = at.reshape(x, (batch, height, rows, width, columns, channels))
    shape = (rows * columns * batch, *(height, width)[: x.ndim - 2], channels)
    return at.reshape(blocks.transpose(2, 4, 0, 1, 3, 5), shape)


def _batch_to_space(at: Planner, x: Operand, block: Operand, crops: Operand) -> Operand:
    rows, columns = _block(x, block)
    batch, channels = x.shape[0] // (rows * columns), x.shape[-1]
    height, width = x.shape[1], prod(x.shape[2:-1])
    blocks = at.reshape(x, (rows, columns, batch, height, width, channels))
    sides = (height * rows, width * columns)[: x.ndim - 2]
    y = at.reshape(blocks.transpose(2, 3, 0, 4, 1, 5), (batch, *sides, channels))
    runs = list(zip(_pairs(crops), sides, strict=True))
    if any(min(pair) < 0 or sum(pair) > n for pair, n in runs):
        raise ValueError(f"shape {y.shape} cannot be cropped by {_pairs(crops)}.")
    return cut(y, {axis: slice(start, n - end) for axis, ((start, end), n) in enumerate(runs, 1)})


def _resize(at: Planner, x: Operand, size: Operand, *, options: Any) -> Operand:
    if options and options.alignCorners:
        raise ValueError("it aligns the corners.")
    y = moves.repeat(at, x, (x.shape[0], *integers(size), *x.shape[3:]))
    if not all(map(_steps_exactly, x.shape[1:3], y.shape[1:3])):
        raise ValueError(f"the kernels' rounding matters in a resize from {x.shape} to {y.shape}.")
    return y


def _steps_exactly(length: int, new: int) -> bool:
    """A resize steps through an axis in 16-bit fixed point, or in float32."""
    if new * (new // length) >= 1 << 16:
        return False
    places = np.arange(length, dtype=np.float32)
    return bool((places * (new // length) * np.float32(length / new) >= places).all())


def _split(at: Planner, axis: Operand, x: Operand) -> list[Operand]:
    return moves.split(at, x, axis=integers(at.reshape(axis, ()))[0])


def _split_by(at: Planner, x: Operand, lengths: Operand, axis: Operand) -> list[Operand]:
    return moves.split(at, x, lengths, axis=integers(at.reshape(axis, ()))[0])


# Each is (the node's options) -> its lowering.
MOVES: dict[str, Callable[[Any], Lower]] = {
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
    "RESIZE_NEAREST_NEIGHBOR": lambda o: partial(_resize, options=o),
    "TILE": lambda o: moves.tile,
    "FILL": lambda o: moves.fill,
    "PAD": lambda o: _pad,
    "PADV2": lambda o: _pad,
    "SPACE_TO_BATCH_ND": lambda o: _space_to_batch,
    "BATCH_TO_SPACE_ND": lambda o: _batch_to_space,
    "SHAPE": lambda o: partial(moves.shape_of, dtype="int64" if o and o.outType == 4 else "int32"),
    "REDUCE_PROD": lambda o: partial(moves.product, keepdims=o and o.keepDims),
}
