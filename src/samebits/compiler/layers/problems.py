"""The two kinds of problem. All of their parameters are per tensor."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from samebits.compiler.problem import Problem, Spec, memory_order
from samebits.compiler.window import Axis
from samebits.formula.sums import CHANNEL
from samebits.formula.types import Shape


@dataclass(frozen=True, kw_only=True)
class Windowed(Problem):
    """A window is a group, whose elements are reduced in order, row by row, skipping any padding.

    The result has a value for each window or, if they are whole rows, for each element.
    """

    along: Shape  # the axes of the first operand that the windows span
    rows: Axis
    columns: Axis

    @cached_property
    def visit(self) -> Shape:
        """The operand's axes, slowest first: as in memory, but with those of `along` together."""
        _, shape, strides = self.specs[0]
        order = tuple(range(len(shape)))
        if strides and CHANNEL not in self.graph.inputs:
            order = memory_order(shape, strides)
        others = [axis for axis in order if axis not in self.along]
        at = min(map(order.index, self.along), default=0)
        return (*others[:at], *self.along, *others[at:])

    @cached_property
    def order(self) -> Shape:
        if len(self.shape) == len(self.visit):
            return self.visit
        kept = sorted(set(self.visit) - set(self.along))
        return tuple(kept.index(axis) for axis in self.visit if axis in kept)

    @property
    def frame(self) -> Shape:
        """The operand, in the order of the visit, as (images, rows, columns, channels)."""
        lengths = [self.specs[0].shape[axis] for axis in self.visit]
        at = min(map(self.visit.index, self.along), default=0)
        images, channels = prod(lengths[:at]), prod(lengths[at + len(self.along) :])
        return images, self.rows.length, self.columns.length, channels

    @cached_property
    def results(self) -> tuple[Spec, ...]:
        return (self.out or Spec.dense(self.graph.outputs[0].type, self.shape, self.order),)


class Box(NamedTuple):
    start: Shape
    shape: Shape


@dataclass(frozen=True, kw_only=True)
class Pieced(Problem):
    """Each of the graph's outputs fills one box of the one result, from at most one tensor."""

    boxes: tuple[Box, ...]

    @cached_property
    def results(self) -> tuple[Spec, ...]:
        order = memory_order(self.specs[0].shape, self.specs[0].strides or ())
        return (self.out or Spec.dense(self.graph.outputs[0].type, self.shape, order),)
