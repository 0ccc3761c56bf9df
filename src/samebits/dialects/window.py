"""What the formulas of pooling, mean and softmax know of the elements that they work on."""

from dataclasses import dataclass

import numpy as np

from samebits.dialects.grid import AffineGrid
from samebits.formula import Value, cast, i32
from samebits.formula.primitives import highest, summed
from samebits.formula.types import I32, I64, U8


@dataclass(frozen=True)
class Window:
    size: int  # with any padding
    count: Value  # what an average divides by
    is_whole: bool = True  # it is a whole image or row, with no padding
    # If it is a whole NHWC image, and the result keeps all four axes.
    channels: int | None = None


def whole_sum(terms: Value, reach: int) -> Value:
    """The int32 sum, or int64 if need be. No sum is beyond `reach`, which may save a few bits."""
    type = next(own for own in (np.dtype(np.int16), I32, I64) if reach <= np.iinfo(own).max)
    return cast(summed(cast(terms, type)), np.promote_types(type, I32))


def code_sum(q: Value, window: Window) -> Value:
    return whole_sum(q, window.size << (8 * q.type.itemsize))


def below_highest(q: Value) -> Value:
    """By way of a byte if it fits in one, since the compiler makes tables over bytes."""
    if q.type.itemsize == 1:
        return i32(cast(highest(q) - q, U8))
    return i32(highest(q)) - i32(q)


def max_pool(q: Value, source: AffineGrid, grid: AffineGrid, window: Window) -> Value:
    return highest(q)


def copy(q: Value, source: AffineGrid, grid: AffineGrid) -> Value:
    return q
