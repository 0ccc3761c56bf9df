"""A graph together with the shapes and strides that it is to run on."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple, TypeAlias

from samebits.formula.graph import Graph
from samebits.formula.types import BOOL, PACKED_BITS, U8, Shape, Type
from samebits.formula.value import Level, Value


class Spec(NamedTuple):
    """An operand without its contents. Strides are in bytes, and None for a Python number."""

    type: Type
    shape: Shape
    strides: Shape | None

    @staticmethod
    def dense(type: Type, shape: Shape, order: Shape | None = None) -> "Spec":
        """Packed without gaps, with the axes of `order` running from slowest to fastest."""
        strides, stride = [0] * len(shape), type.itemsize
        for axis in reversed(order or range(len(shape))):
            strides[axis] = stride
            stride *= max(shape[axis], 1)
        return Spec(type, shape, tuple(strides))

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.type.itemsize


class Grouping(NamedTuple):
    """Which elements share their parameters: all, those of one channel, or those of one block."""

    axes: tuple[int, ...] = ()
    block_sizes: tuple[int, ...] = ()  # one for each axis, or none for channels

    @property
    def blocks(self) -> dict[int, int]:
        return dict(zip(self.axes, self.block_sizes, strict=False))

    @property
    def axis(self) -> int | tuple[int, ...] | None:
        """As users give it."""
        return self.axes[0] if len(self.axes) == 1 else self.axes or None

    @property
    def block_size(self) -> int | tuple[int, ...] | None:
        return self.block_sizes[0] if len(self.block_sizes) == 1 else self.block_sizes or None

    def shape(self, of: Shape) -> Shape:
        """That of a parameter with one value for each group of a tensor."""
        if not self.block_sizes:
            return tuple(of[axis] for axis in self.axes)
        return tuple(-(-length // self.blocks.get(axis, 1)) for axis, length in enumerate(of))


class Layout(NamedTuple):
    """Elements in memory order, as (outer, channels, inner).

    Without a block size each channel is a group. With one, each run of that many channels is, for
    every outer and inner index.
    """

    outer: int
    channels: int
    inner: int
    block_size: int | None = None

    @property
    def size(self) -> int:
        return self.outer * self.channels * self.inner

    @property
    def groups(self) -> int:
        if self.block_size is None:
            return self.channels
        return self.outer * -(-self.channels // self.block_size) * self.inner


# An array with gaps, as (length, stride in bytes) pairs from the fastest axis to the slowest.
Walk: TypeAlias = tuple[tuple[int, int], ...]


def is_packed(value: Value) -> bool:
    """Conditions and narrow codes share bytes, in the order of the visit."""
    return value.type in PACKED_BITS and value.level == Level.ELEMENT


def result_spec(value: Value, shape: Shape, order: Shape | None = None) -> Spec:
    if is_packed(value):
        return Spec.dense(U8, (-(-prod(shape) * PACKED_BITS[value.type] // 8),))
    return Spec.dense(value.type, shape, order)


def memory_order(shape: Shape, strides: Shape) -> Shape:
    """The axes from slowest to fastest. Those of length 1, or broadcast, keep their places."""
    moving = [axis for axis, length in enumerate(shape) if length > 1 and strides[axis]]
    ranked = iter(sorted(moving, key=lambda axis: -abs(strides[axis])))
    return tuple(next(ranked) if axis in moving else axis for axis in range(len(shape)))


@dataclass(frozen=True)
class Problem:
    graph: Graph
    arguments: tuple[Value, ...]  # the graph's input for each operand, whether used or not
    specs: tuple[Spec, ...]
    shape: Shape
    grouping: Grouping
    group_shape: Shape  # per tensor, it may be (1,) as well as ()
    out: Spec | None = None  # the array that the first result goes into, if one was given

    def without_checks(self) -> "Problem":
        return replace(self, graph=Graph(self.graph.outputs))

    def axes_of(self, value: Value) -> tuple[int, ...]:
        """The axes of the tensor that an operand or a result runs along."""
        if value.level == Level.ELEMENT or (value.level == Level.GROUP and self.grouping.blocks):
            return tuple(range(len(self.shape)))
        return self.grouping.axes if value.level == Level.GROUP else ()

    @cached_property
    def order(self) -> Shape:
        """The order in which the axes are visited: that of `out`, or of the last tensor."""
        full = [
            spec
            for value, spec in zip(self.arguments, self.specs, strict=True)
            if value.level == Level.ELEMENT and spec.shape == self.shape and not is_packed(value)
        ]
        lead = self.out or (full[-1] if full else None)
        # A mask is written in any order. Whatever else is packed goes in the order of the axes.
        narrow = [value for value in self.graph.outputs if value.type != BOOL]
        in_axis_order = any(map(is_packed, (*self.arguments, *narrow)))
        if lead is None or lead.strides is None or in_axis_order:
            return tuple(range(len(self.shape)))
        return memory_order(self.shape, lead.strides)

    @cached_property
    def layouts(self) -> tuple[Layout, ...]:
        """The first groups the elements. With blocks over two axes, a second groups its groups."""
        lengths = [self.shape[axis] for axis in self.order]
        if not all(lengths):
            return (Layout(1, prod(self.group_shape), 0),)
        layouts = []
        for at in sorted(map(self.order.index, self.grouping.axes), reverse=True):
            size = self.grouping.blocks.get(self.order[at])
            layouts.append(Layout(prod(lengths[:at]), lengths[at], prod(lengths[at + 1 :]), size))
            lengths[at] = -(-lengths[at] // (size or 1))
        return tuple(layouts) or (Layout(1, 1, prod(lengths)),)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @cached_property
    def results(self) -> tuple[Spec, ...]:
        dense = tuple(result_spec(value, *self._frame(value)) for value in self.graph.outputs)
        return dense if self.out is None else (self.out, *dense[1:])

    def _frame(self, value: Value) -> tuple[Shape, Shape]:
        """The shape that a value spans, and the order of its axes."""
        if value.level == Level.ELEMENT:
            return self.shape, self.order
        shape = self.group_shape if value.level == Level.GROUP else ()
        return shape, self.order if shape and self.grouping.blocks else tuple(range(len(shape)))

    def walk(self, value: Value, spec: Spec) -> Walk | None:
        """How to step through an operand in the order of the visit; None if it is dense."""
        shape, order = self._frame(value)
        if value.level == Level.UNIFORM or is_packed(value) or prod(shape) <= 1:
            return None
        own = zip(spec.shape, spec.strides or (), strict=True)
        strides = [0] * (len(shape) - len(spec.shape)) + [step * (n > 1) for n, step in own]
        walk: list[tuple[int, int]] = []
        for axis in reversed(order):
            if shape[axis] == 1:
                continue
            if walk and strides[axis] == prod(walk[-1]):
                walk[-1] = (walk[-1][0] * shape[axis], walk[-1][1])
            else:
                walk.append((shape[axis], strides[axis]))
        dense = len(walk) == 1 and walk[0][1] == spec.type.itemsize
        return None if dense else tuple(walk)
