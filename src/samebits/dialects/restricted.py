"""Formulas that hold only for the types and grids that their runtime takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from samebits.dialects.grid import AffineGrid
from samebits.formula import Value, equal, f32
from samebits.formula.types import Type

# Conditions on the grids of the input and the result, each with what it asks for.
Demands: TypeAlias = dict[Value, str]


@dataclass(frozen=True)
class Restricted:
    formula: Callable[..., Value]
    types: tuple[str, ...]
    demands: Callable[[AffineGrid, AffineGrid], Demands] = lambda source, grid: {}
    may_widen: bool = False  # to int16; otherwise the result has the input's type

    def __call__(self, *operands: object) -> Value:
        return self.formula(*operands)

    def check_types(
        self, dialect: str, name: str, type: Type, source: AffineGrid, grid: AffineGrid
    ) -> None:
        if type.name not in self.types:
            offered = " or ".join(self.types)
            raise TypeError(f"{name} must be {offered} in the dialect {dialect!r}, not {type}.")
        if source.codes.storage != type:
            raise TypeError(f"{name} is an array of {type}, but its grid has dtype {source.codes}.")
        if grid.codes.storage.name not in (type.name, *["int16"] * self.may_widen):
            raise TypeError(f"params must have the dtype of {name}, {type}, not {grid.codes}.")


def are_same(one: AffineGrid, other: AffineGrid) -> Value:
    scales, zero_points = (map(f32, pair) for pair in zip(one.values, other.values, strict=True))
    return equal(*scales) & equal(*zero_points)
