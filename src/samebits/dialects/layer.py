"""A linear layer or a convolution, as the formula for its accumulator sees it."""

from dataclasses import dataclass
from typing import Literal

from samebits.dialects.grid import AffineGrid
from samebits.formula import Value, f32, rint
from samebits.formula.sums import CHANNEL


@dataclass(frozen=True, kw_only=True)
class Layer:
    """All but the values is known while tracing, so a formula may branch on it with `if`."""

    kind: Literal["linear", "conv", "grouped", "depthwise"]
    x: AffineGrid
    w: AffineGrid
    y: AffineGrid
    bias: Value | None  # integers are in the accumulator already
    inputs: int  # channels of x
    channels: int  # of the result
    groups: int
    channel: Value = CHANNEL
    clamp: tuple[Value, ...] = ()  # two codes, which are applied after the formula
    gives_codes: bool = True  # if not, `y` only repeats `x`

    @property
    def is_unsigned_by_signed(self) -> bool:
        """Whether x86 can multiply the codes as they are, which is where pairs saturate."""
        return (self.x.codes.storage.name, self.w.codes.storage.name) == ("uint8", "int8")

    @property
    def float_bias(self) -> Value:
        return f32(0 if self.bias is None else self.bias)


def scale_in_float32(acc: Value, ratio: Value, grid: AffineGrid) -> Value:
    scaled = f32(acc) * ratio
    rounded = rint(scaled)
    return rounded + f32(grid.zero_point)
