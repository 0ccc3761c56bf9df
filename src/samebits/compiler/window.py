"""How a window slides over an image."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from samebits.formula.types import Array

Pair: TypeAlias = tuple[int, int]
Padding: TypeAlias = tuple[Pair, Pair] | Literal["same", "valid"]


class Axis(NamedTuple):
    length: int
    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def extent(self) -> int:
        """From the window's first element to its last."""
        return (self.size - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return (self.before + self.length + self.after - self.extent) // self.stride + 1

    def taps(self) -> Array:
        """As [output, tap]: the index of the element that is read. Padding is out of range."""
        starts = np.arange(self.outputs) * self.stride - self.before
        return np.add.outer(starts, np.arange(self.size) * self.dilation)

    def span(self, outputs: int) -> int:
        """How many elements, padding included, lie under so many windows."""
        return (outputs - 1) * self.stride + self.extent


def slide(
    lengths: Pair, size: Pair, stride: Pair, dilation: Pair, padding: Padding
) -> tuple[Axis, Axis]:
    """Down the rows, then along the columns. "same" puts an odd element last, as LiteRT does."""
    axes = []
    for index, axis in enumerate(map(Axis, lengths, size, stride, dilation)):
        if padding == "same":
            total = max(axis.span(-(-axis.length // axis.stride)) - axis.length, 0)
            axis = axis._replace(before=total // 2, after=total - total // 2)
        elif padding != "valid":
            axis = axis._replace(before=padding[index][0], after=padding[index][1])
        if axis.outputs < 1:
            raise ValueError(
                f"a window spans {axis.extent} {('rows', 'columns')[index]}, but x has only "
                f"{axis.before + axis.length + axis.after}, padding included."
            )
        axes.append(axis)
    return axes[0], axes[1]
