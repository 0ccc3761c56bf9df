"""A contraction together with the values of its weights and parameters."""

from collections.abc import Sequence
from functools import cached_property
from math import prod

import numpy as np

from samebits.compiler import reference
from samebits.compiler.contract.interpreter import parameters
from samebits.compiler.contract.problem import Contraction
from samebits.compiler.window import Axis
from samebits.formula.sums import REACH, Pairing
from samebits.formula.types import I16, I32, I64, Array, Shape, Type

_FEW_CHANNELS = 8  # fewer leave most of a vector empty, even when their groups are joined


class Layer:
    """Filters are flattened: [channel, place], where a place is a (row, column, input channel)."""

    def __init__(self, problem: Contraction, operands: Sequence[Array | float]) -> None:
        self.problem, self.source, self.groups = problem, problem.specs[0].type, problem.groups
        terms = (problem.x_zero, problem.w_zero, problem.start)
        self.known = reference.evaluate(terms, parameters(problem, operands))
        x_zero, w_zero, bias = (self.known[term].astype(I64) for term in terms)
        filters = problem.filters(np.asarray(operands[1]))
        self.channels: int = filters.shape[0]
        if self.groups > 1 and self.channels < _FEW_CHANNELS and problem.pairing is None:
            filters, self.groups = _as_one_group(filters, self.groups, w_zero), 1
        self.window: Shape = filters.shape[1:]
        self.raw = filters.reshape(self.channels, prod(self.window))
        self.centred = self.raw - w_zero.reshape(-1, 1).astype(I16)
        self.x_zero, self.has_w_zero = int(x_zero), bool(w_zero.any())
        self.pairs = problem.pairs(filters.shape[1:])

        self.rows, self.columns = problem.rows, problem.columns
        self.images = prod(problem.shape) // (
            self.channels * self.rows.outputs * self.columns.outputs
        )
        if self.rows == Axis(self.rows.length) and self.columns == Axis(self.columns.length):
            pixels = self.images * self.rows.length * self.columns.length
            self.images, self.rows, self.columns = 1, Axis(1), Axis(pixels)

        sums, sizes = self.centred.sum(1, I64), np.abs(self.centred).sum(1, I64)
        self.start = bias - self.x_zero * sums  # so kernels can multiply the codes as they are
        own = np.iinfo(self.source)
        # The greatest size of a sum of raw codes times weights, and of a weight.
        extreme = ((own.max - own.min) * sizes + abs(own.max + own.min) * abs(sums)) // 2
        self.most_sum = int(extreme.max())
        self.weight_range = int(self.centred.min(initial=0)), int(self.centred.max(initial=0))
        reach = abs(self.start).astype(float) + extreme
        if len(self.pairs):
            reach += 255 * (sizes + abs(w_zero) * self.raw.shape[1])
        self.known[REACH] = np.minimum(reach, 2.0 ** (8 * problem.sums.type.itemsize - 1))

    @property
    def inputs(self) -> int:
        return self.groups * self.window[2]

    @property
    def pair_limit(self) -> int:
        """Two weights whose sum is no larger cannot saturate."""
        return 256 if self.source.kind == "i" else 128

    @property
    def total(self) -> Type:
        """The type that the products must be summed in."""
        return self.problem.sums.type if self.most_sum >= 2**31 else I32

    @cached_property
    def padding_errors(self) -> tuple[Array, Array] | None:
        """For a dialect that skips the padding, which kernels do not: what saturates there.

        It is the same for each class of pixels. Gives their classes, and [class, channel].
        """
        if self.problem.pairing is not Pairing.WITHIN_TAP:
            return None
        both = self.raw[:, self.pairs].sum(2, I64) * self.x_zero
        taps = (both.clip(-(2**15), 2**15 - 1) - both).reshape(self.channels, *self.window[:2], -1)
        (rows, row_classes), (columns, column_classes) = map(_insides, (self.rows, self.columns))
        outside = ~(rows[:, None, :, None] & columns[None, :, None, :])
        errors = np.tensordot(outside, taps.sum(3), ((2, 3), (1, 2))).reshape(-1, self.channels)
        return (
            (np.add.outer(row_classes * len(columns), column_classes), errors)
            if errors.any()
            else None
        )


def _as_one_group(filters: Array, groups: int, w_zero: Array) -> Array:
    """The same filters over every channel of x, with the code of zero for the other groups'."""
    channels, *_, depth = filters.shape
    is_own = np.arange(channels)[:, None] * groups // channels == np.arange(groups).repeat(depth)
    zeros = w_zero.astype(filters.dtype).reshape(-1, 1, 1, 1)
    return np.where(is_own[:, None, None], np.tile(filters, groups), zeros)


def are_loose(pairs: Array, weights: Array, limit: int) -> Array:
    """As [channel, pair]: whether the two weights add up to more than the limit."""
    sums = np.add(*(weights.take(places, 1) for places in pairs.T), dtype=I16)
    return np.asarray(np.abs(sums) > limit)


def covering(length: int, piece: int) -> Array:
    """Where pieces start. The last is moved back, rather than cut short."""
    return np.minimum(np.arange(0, length, piece), length - piece)


def _insides(axis: Axis) -> tuple[Array, Array]:
    """Each pattern of taps that are inside the image, and each output's pattern."""
    taps = axis.taps()
    patterns, numbers = np.unique((taps >= 0) & (taps < axis.length), axis=0, return_inverse=True)
    return patterns, numbers.ravel()
