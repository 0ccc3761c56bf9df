"""What a dialect consists of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

from samebits.dialects.grid import AffineGrid, Grid
from samebits.formats import Format
from samebits.formats.integer import ANY_INTEGERS
from samebits.formula import Value

# Each operator's record says which formula it calls, and with what.
Formula: TypeAlias = Callable[..., Any]
QUANTIZERS = ("quantize", "dequantize", "fake_quantize", "fake_quantize_grad")


class Gradient(NamedTuple):
    """dx, and each element's share in the gradients of the grid's two parameters."""

    dx: Value
    first: Value | None = None
    second: Value | None = None


class Verified(NamedTuple):
    """One piece of evidence that a dialect gives its runtime's bits."""

    runtime: str
    how: Literal["live", "recording", "source"]

    def __str__(self) -> str:
        return f"{self.runtime} ({self.how})"


class Family(NamedTuple):
    """A dialect's arithmetic for some formats that are not integers. It has no other formulas.

    A float format's `measure` takes each group's peak, the tensor's if that has a scale too, and
    the grid. It gives their scales. `store_scale` converts one that is kept in another type.
    """

    formats: Sequence[Format | str]
    formulas: Mapping[str, Formula]
    grid: type[Grid] = AffineGrid
    scale_rule: str = ""  # what `measure` does, as a verb phrase; {max} is the greatest code


@dataclass(frozen=True, kw_only=True, eq=False)
class Dialect:
    """A runtime's arithmetic. A formula that it lacks is derived, or its operator is missing.

    A formula that gives codes stops after rounding, in a float or an integer type. Saturation and
    the rule for NaN are applied to its result, once, for every dialect.
    """

    name: str
    description: str
    verified: tuple[Verified, ...] = ()
    formulas: Mapping[str, Formula]  # for integers; none if the runtime has no such codes
    grid: type[Grid] = AffineGrid  # the kind that its formulas take
    families: tuple[Family, ...] = ()
    scale_rule: str = ""  # a family's
    # Operators whose formulas are ours, because the runtime has no such operator.
    derived: tuple[str, ...] = ()
    # Operators in which the runtime takes a negative scale, and a zero one that only multiplies.
    signed_scales: tuple[str, ...] = ()
    fractional_channel_zero_points: bool = False

    @cached_property
    def by_format(self) -> Mapping[str, "Dialect"]:
        """For each format that it has, the dialect with that format's formulas and kind of grid."""
        found = {ANY_INTEGERS: self} if self.formulas else {}
        for formats, formulas, grid, scale_rule in self.families:
            names = (own.family if isinstance(own, Format) else own for own in formats)
            special = replace(self, formulas=formulas, grid=grid, scale_rule=scale_rule)
            found |= dict.fromkeys(names, special)
        return found

    def has(self, formula: str) -> bool:
        return formula in self.formulas

    def apply(self, formula: str, *operands: Value | Grid) -> Value:
        result: Value = self.formulas[formula](*operands)
        return result

    def measure(self, low: Value, high: Value, grid: Grid) -> Grid:
        result: Grid = self.formulas["measure"](low, high, grid)
        return result

    def variant(
        self, name: str, description: str, *verified: Verified, **formulas: Formula
    ) -> "Dialect":
        """The same, but for some formulas."""
        return replace(
            self,
            name=name,
            description=description,
            verified=verified or self.verified,
            formulas={**self.formulas, **formulas},
        )
