"""The parameters of a quantizer, as a formula sees them."""

from dataclasses import dataclass, fields
from typing import Any

from samebits.formula.types import Int, Type
from samebits.formula.value import Value


@dataclass(frozen=True, kw_only=True)
class Grid:
    """What is known while tracing, so a formula may branch on it with `if`."""

    codes: Int
    real: Type  # the float type of the tensor
    per_channel: bool = False  # true for blocks too
    blocked: bool = False
    measured: bool = False
    symmetric: bool = False
    # For the result of add: from the innermost axis outwards, which operand is repeated ("a", "b")
    # or neither ("="). Axes of length 1 are left out, and neighbours of one kind count once.
    broadcast: str = "="

    def affine(self, scale: Value, zero_point: Value) -> "AffineGrid":
        return AffineGrid(scale, zero_point, **self._facts())

    def range(self, min: Value, max: Value) -> "RangeGrid":
        return RangeGrid(min, max, **self._facts())

    def _facts(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Grid)}


@dataclass(frozen=True)
class AffineGrid(Grid):
    """Both values are in the type that the user gave: narrowing is the dialect's business."""

    scale: Value
    zero_point: Value


@dataclass(frozen=True)
class RangeGrid(Grid):
    min: Value
    max: Value
