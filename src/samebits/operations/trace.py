"""The state of one operation while its formulas are being traced."""

from collections.abc import Sequence
from typing import Any

from samebits.dialects.dialect import Dialect
from samebits.dialects.registry import find
from samebits.formula import (
    AffineGrid,
    Value,
    cast,
    where,
    widen,
)
from samebits.formula.primitives import repeat
from samebits.formula.types import BOOL, Type
from samebits.formula.value import Level
from samebits.operations import grids
from samebits.operations.operation import LEARNABLE, PARAMETER_NAMES, Operation


class Trace:
    """One operation's symbolic operands, and the checks that come up while it is traced."""

    def __init__(self, operation: Operation, parameters: Sequence[Value], broadcast: str) -> None:
        self.operation, self.broadcast = operation, broadcast
        self.checks: grids.Checks = {}
        rest = iter(parameters)
        self.pairs = [[next(rest) for _ in PARAMETER_NAMES[form.kind]] for form in operation.forms]
        self.numbers = list(rest)
        self.switch = cast(self.numbers.pop(), BOOL) if operation.switched else None

    @property
    def dialect(self) -> Dialect[Any]:
        return find(self.operation.dialect)

    def given(self, real: Type, index: int = 0) -> Any:
        first, second = self.pairs[index]
        operation, dialect = self.operation, self.dialect
        form, learns = operation.forms[index], operation.option == LEARNABLE
        if form.kind == "affine":
            signed = operation.call in dialect.signed_scales
            divides = index >= list(operation.tensors.values()).count("codes")
            grids.check_scale(
                form, first, dialect.name, self.checks, signed=signed, divides=divides
            )
        return grids.given(form, real, first, second, self.checks, learns=learns)

    def grid(self, real: Type, index: int = 0) -> Any:
        grid = self.given(real, index)
        if self.operation.option == LEARNABLE and isinstance(grid, AffineGrid):
            grid = grids.with_rounded_zero_point(grid)
        return grids.converted(self.dialect, grid, self.checks)

    def grid_for(self, x: Value, *, refuse_infinite: bool = True) -> Any:
        form = self.operation.forms[0]
        if form.kind not in ("dynamic", "observed"):
            return self.grid(x.type)
        low, high = map(widen, self.pairs[0]) if self.pairs[0] else grids.extremes(x)
        checks = self.checks if refuse_infinite else {}
        return grids.measured(self.dialect, low, high, grids.blank(form, x.type), checks)

    def if_on(self, value: Value, otherwise: Value | float) -> Value:
        return value if self.switch is None else where(self.switch, value, otherwise)


def per_element(value: Value, type: Type | None = None) -> Value:
    return repeat(value if type is None else cast(value, type), Level.ELEMENT)


def per_group(*values: Value) -> list[Value]:
    return [repeat(value, Level.GROUP) for value in values]
