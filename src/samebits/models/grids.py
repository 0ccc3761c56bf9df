"""A node's grids, as a request takes them."""

from typing import NamedTuple

import numpy as np

from samebits.arguments import form_of
from samebits.arrays.numpy import in_whole_bytes
from samebits.dialects.grid import AffineGrid
from samebits.formula.types import Array
from samebits.models.views import Operand, View
from samebits.operators.request import Form
from samebits.params import Affine

BYTES = ("int8", "uint8")


class Bound(NamedTuple):
    form: Form
    values: tuple[Operand | float, ...]

    @staticmethod
    def of(grid: Affine) -> "Bound":
        return Bound(grid._form, grid._values)

    @property
    def constants(self) -> tuple[Array, Array]:
        """The scale and the zero point."""
        if any(isinstance(value, View) for value in self.values):
            raise TypeError("it needs a scale and a zero point that are constant.")
        return np.asarray(self.values[0]), np.asarray(self.values[1])

    def with_channels_first(self, axis: int, rank: int) -> "Bound":
        """For a weight whose output channels are moved from that axis to the first."""
        if not (grouping := self.form.grouping).axes:
            return self
        if grouping.axis not in (axis, axis - rank):
            raise ValueError("its weight's scales are not those of the output channels.")
        return self._replace(form=self.form._replace(grouping=grouping._replace(axes=(0,))))

    def flipped(self) -> "Bound":
        """Of the same values, with int8 codes as uint8 or the other way round."""
        scale, zero_point = self.constants
        shift, dtype = (128, "uint8") if self.form.codes.min < 0 else (-128, "int8")
        axis = next(iter(self.form.grouping.axes), None)
        return Bound.of(affine(scale, zero_point.astype(int) + shift, dtype, axis))

    def is_same(self, other: "Bound") -> bool:
        pairs = zip(self.values, other.values, strict=True)
        return self.form == other.form and all(np.array_equal(a, b) for a, b in pairs)  # type: ignore[arg-type]


def affine(
    scale: Array, zero_point: Array, dtype: str, axis: int | None, block_size: int | None = None
) -> Affine:
    zeros = in_whole_bytes(zero_point)
    if (
        not (scale.size and zeros.size)
        or len({1, zeros.size, scale.size}) > 2
        or zeros.dtype.kind not in "iu"
    ):
        raise ValueError(f"a grid has {scale.size} scales, and {zeros.size} {zeros.dtype} zeros.")
    zero = int(zeros.flat[0]) if (zeros == zeros.flat[0]).all() else zeros
    scale = scale.reshape(()) if scale.size == 1 and not block_size else scale
    axis = axis if scale.ndim or np.ndim(zero) else None
    return Affine(scale, zero, dtype, axis, block_size)


def bound(
    scale: Operand, zero_point: Operand, dtype: str, axis: int | None, block_size: int | None
) -> Bound:
    if isinstance(scale, np.ndarray) and isinstance(zero_point, np.ndarray):
        return Bound.of(affine(scale, zero_point, dtype, axis, block_size))
    axis = axis if block_size or max(scale.size, zero_point.size) > 1 else None
    return Bound(form_of("a grid", AffineGrid, dtype, axis, block_size, False), (scale, zero_point))
