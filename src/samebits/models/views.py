"""Tensors that have a place in a buffer, but no values yet."""

from dataclasses import dataclass, replace
from math import prod
from typing import TypeAlias

import numpy as np

from samebits.compiler.problem import Spec
from samebits.formula.types import Array, Shape, Type


@dataclass(frozen=True)
class View:
    """It is indexed and transposed as a NumPy array is. Strides and the offset are in bytes."""

    buffer: int
    dtype: Type
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape, self.strides)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def over(self, buffer: Array) -> Array:
        """NumPy checks that it lies within the buffer."""
        return np.ndarray(
            self.shape, self.dtype, buffer, self.offset * bool(self.size), self.strides
        )

    def transpose(self, *order: int) -> "View":
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"{order} is no order of {self.ndim} axes.")
        shape, strides = (tuple(own[axis] for axis in order) for own in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def __getitem__(self, cuts: tuple[slice, ...]) -> "View":
        """By one slice for each axis."""
        runs = [range(length)[cut] for length, cut in zip(self.shape, cuts, strict=True)]
        pairs = list(zip(runs, self.strides, strict=True))
        return replace(
            self,
            shape=tuple(map(len, runs)),
            strides=tuple(stride * (run.step if run[1:] else 1) for run, stride in pairs),
            offset=self.offset + sum(stride * run.start for run, stride in pairs if run),
        )

    def reshaped(self, shape: Shape) -> "View | None":
        """None if the elements would have to move."""
        strides = list(dense_strides(self.dtype, shape))
        if not is_dense(self):
            if [n for n in shape if n != 1] != [n for n in self.shape if n != 1]:
                return None
            own = (stride for n, stride in zip(self.shape, self.strides, strict=True) if n != 1)
            strides = [
                usual if n == 1 else next(own) for n, usual in zip(shape, strides, strict=True)
            ]
        return replace(self, shape=shape, strides=tuple(strides))


Operand: TypeAlias = View | Array  # an array is a constant


def dense_strides(dtype: Type, shape: Shape) -> Shape:
    return Spec.dense(dtype, shape).strides or ()


def is_dense(x: Operand) -> bool:
    strides = zip(x.shape, x.strides, dense_strides(x.dtype, x.shape), strict=True)
    return not x.size or all(length == 1 or own == usual for length, own, usual in strides)


def cut(x: Operand, cuts: dict[int, slice]) -> Operand:
    """Slices some axes. The result is an array or a view even if there are none."""
    return x[tuple(cuts.get(axis, slice(None)) for axis in range(x.ndim))] if x.ndim else x


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} among {rank}.")
    return int(axis % rank)


def integers(given: Operand | list[int] | tuple[int, ...] | int) -> list[int]:
    """A shape, some axes or the like, from an attribute or a constant."""
    if isinstance(given, View):
        raise TypeError("its shape, axes or indexes depend on the values of the model's inputs.")
    array = np.asarray(given)
    if array.size > 256 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"{array.dtype} {array.shape} stands where a few integers belong.")
    return list(map(int, array.ravel()))


def number(given: Operand | float) -> float:
    if isinstance(given, View) or np.size(given) != 1:
        raise TypeError("a limit or a padding value of it is not one constant.")
    return float(np.ravel(given)[0])


def broadcast(x: Operand, shape: Shape) -> Operand:
    if np.broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"shape {x.shape} cannot be repeated to {shape}.")
    if isinstance(x, np.ndarray):
        return np.broadcast_to(x, shape)
    strides = [stride * (length != 1) for length, stride in zip(x.shape, x.strides, strict=True)]
    return replace(x, shape=shape, strides=(0,) * (len(shape) - x.ndim) + tuple(strides))
