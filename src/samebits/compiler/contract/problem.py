"""A contraction, with the shapes that it is to run on."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from samebits.compiler.problem import Problem, memory_order
from samebits.compiler.window import Axis
from samebits.formula.sums import Pairing
from samebits.formula.types import Array, Shape
from samebits.formula.value import Value


@dataclass(frozen=True, kw_only=True)
class Contraction(Problem):
    """`sums` = `start` + the sum of (x - `x_zero`) * (w - `w_zero`) over a window. It wraps.

    The graph turns the sums into the result. The first two operands are x and w. A linear layer
    is a convolution of one column of pixels with filters of one tap.
    """

    sums: Value
    start: Value
    x_zero: Value
    w_zero: Value
    rows: Axis
    columns: Axis
    groups: int
    pairing: Pairing | None

    @cached_property
    def order(self) -> Shape:
        """The result has its channels last in memory if x has."""
        x, last = self.specs[0], self.channels_last
        is_last = memory_order(x.shape, x.strides or ())[-1] == last[-1]
        return last if is_last else tuple(range(len(last)))

    @property
    def channels(self) -> int:
        return self.specs[1].shape[0]

    @cached_property
    def channels_last(self) -> Shape:
        """The axes of x, or of the result, in the order that puts the channels last."""
        (channel,) = self.grouping.axes
        return (*(axis for axis in range(len(self.shape)) if axis != channel), channel)

    def filters(self, w: Array) -> Array:
        """As [channel, row, column, input channel]."""
        return w[:, None, None] if w.ndim == 2 else w.transpose(self.channels_last)

    def images(self, x: Array) -> Array:
        """As [image, row, column, channel]."""
        if len(self.specs[1].shape) == 2:
            return x.reshape(1, prod(x.shape[:-1]), 1, x.shape[-1])
        return x.transpose(self.channels_last)

    def pairs(self, shape: Shape) -> Array:
        """Two places in a flattened filter of this shape, for each pair that saturates."""
        places = np.arange(prod(shape)).reshape(shape)
        if self.pairing is Pairing.CHANNELS_FIRST:
            places = places.transpose(2, 0, 1)
        runs = (
            places.reshape(-1, shape[2])
            if self.pairing is Pairing.WITHIN_TAP
            else places.reshape(1, -1)
        )
        return runs[:, : runs.shape[1] & -2 if self.pairing else 0].reshape(-1, 2)
