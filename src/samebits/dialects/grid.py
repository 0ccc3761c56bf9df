"""A grid as a formula sees it. Each subclass is a kind of grid, and names its parameters."""

from dataclasses import dataclass, fields
from enum import Enum, auto
from itertools import groupby, zip_longest
from typing import ClassVar, NamedTuple, Self, TypeVar

from samebits.formats import Format
from samebits.formula import Value
from samebits.formula.types import Shape, Type

G = TypeVar("G", bound="Grid")


class Parameter(NamedTuple):
    name: str
    must_be_float: bool = True
    per_tensor: bool = False  # it has one value, however the others are grouped


class Repeated(Enum):
    NEITHER, A, B = auto(), auto(), auto()


class Broadcast(NamedTuple):
    """Which of two operands is repeated along each run of axes, from the innermost outwards."""

    runs: tuple[Repeated, ...] = (Repeated.NEITHER,)  # none if both hold one element

    @staticmethod
    def of(a: Shape, b: Shape) -> "Broadcast":
        pairs = [pair for pair in zip_longest(a[::-1], b[::-1], fillvalue=1) if pair != (1, 1)]
        axes = (
            Repeated.NEITHER if m == n else Repeated.A if m == 1 else Repeated.B for m, n in pairs
        )
        return Broadcast(tuple(run for run, _ in groupby(axes)))

    @property
    def innermost(self) -> Repeated | None:
        return self.runs[0] if self.runs else None

    @property
    def repeats(self) -> bool:
        return Repeated.A in self.runs or Repeated.B in self.runs


@dataclass(frozen=True, eq=False, kw_only=True)
class Grid:
    """What is known while tracing, so a formula may branch on it with `if`."""

    parameters: ClassVar[tuple[Parameter, ...]] = ()

    codes: Format
    real: Type  # the float type of the tensor
    per_channel: bool = False  # true for blocks too
    blocked: bool = False
    measured: bool = False
    symmetric: bool = False
    broadcast: Broadcast = Broadcast()  # on the result's grid  # noqa: RUF009

    def __init_subclass__(cls) -> None:
        KINDS[cls.__name__] = cls

    @property
    def values(self) -> tuple[Value, ...]:
        return tuple(getattr(self, parameter.name) for parameter in self.parameters)

    def of_kind(self, kind: type[G], *values: Value) -> G:
        return kind(*values, **{field.name: getattr(self, field.name) for field in fields(Grid)})

    def with_values(self, *values: Value) -> Self:
        return self.of_kind(type(self), *values)

    def affine(self, scale: Value, zero_point: Value) -> "AffineGrid":
        return self.of_kind(AffineGrid, scale, zero_point)

    def range(self, min: Value, max: Value) -> "RangeGrid":
        return self.of_kind(RangeGrid, min, max)


KINDS: dict[str, type[Grid]] = {"Grid": Grid}


@dataclass(frozen=True, eq=False)
class AffineGrid(Grid):
    """Both values are in the type that the user gave: narrowing is the dialect's business."""

    parameters: ClassVar[tuple[Parameter, ...]] = (
        Parameter("scale"),
        Parameter("zero_point", must_be_float=False),
    )
    scale: Value
    zero_point: Value


@dataclass(frozen=True, eq=False)
class TensorScaled(AffineGrid):
    """Each block's scale is multiplied by the tensor's."""

    parameters = (*AffineGrid.parameters, Parameter("tensor_scale", per_tensor=True))
    tensor_scale: Value


@dataclass(frozen=True, eq=False)
class TensorDivided(AffineGrid):
    """Each block's scale is divided by the tensor's."""

    parameters = (*AffineGrid.parameters, Parameter("tensor_divisor", per_tensor=True))
    tensor_divisor: Value


@dataclass(frozen=True, eq=False)
class RangeGrid(Grid):
    parameters = (Parameter("min"), Parameter("max"))
    min: Value
    max: Value


@dataclass(frozen=True, eq=False)
class Weighted(Grid):
    """A block format's, to be searched for with more care where `importance` is large."""

    parameters = (Parameter("importance"),)
    importance: Value


@dataclass(frozen=True, eq=False)
class Extremes(Grid):
    """Of data that was seen before, for a dialect to measure a grid from."""

    parameters = (Parameter("low"), Parameter("high"))
    low: Value
    high: Value


@dataclass(frozen=True, eq=False)
class TensorPeak(Grid):
    """The groups are to be measured, but they are only some of those that share a tensor scale."""

    parameters = (Parameter("peak", per_tensor=True),)
    peak: Value
