"""The symbolic value that formulas compute with. Each is one step of a graph."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NoReturn, TypeAlias

import numpy as np

from samebits.formula.types import BOOL, F32, F64, FLOATS, HALVES, INTEGERS, Type

Operand: TypeAlias = "Value | float"
ARITHMETIC = (F32, F64, *INTEGERS)


class Level(IntEnum):
    """How often a value changes, which decides the loop that it is computed in."""

    UNIFORM = 0
    GROUP = 1  # once per channel or block
    ELEMENT = 2


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Value:
    """One correctly rounded operation on earlier values. Equal steps are the same object."""

    op: str
    type: Type
    level: Level
    args: tuple["Value", ...]
    label: Any  # an input's name, or a constant's bytes

    __array_ufunc__ = None  # a NumPy number on the left defers to the reflected operators

    def __add__(self, other: Operand) -> "Value":
        return step("add", self, other)

    def __radd__(self, other: float) -> "Value":
        return step("add", other, self)

    def __sub__(self, other: Operand) -> "Value":
        return step("sub", self, other)

    def __rsub__(self, other: float) -> "Value":
        return step("sub", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return step("mul", self, other)

    def __rmul__(self, other: float) -> "Value":
        return step("mul", other, self)

    def __truediv__(self, other: Operand) -> "Value":
        return step("div", self, other, takes=(F32, F64))

    def __rtruediv__(self, other: float) -> "Value":
        return step("div", other, self, takes=(F32, F64))

    def __neg__(self) -> "Value":
        return step("neg", self) if self.type in FLOATS else 0 - self

    def __abs__(self) -> "Value":
        return step("abs", self) if self.type in FLOATS else step("max", self, -self)

    def __lt__(self, other: Operand) -> "Value":
        return step("lt", self, other, gives=BOOL)

    def __le__(self, other: Operand) -> "Value":
        return step("le", self, other, gives=BOOL)

    def __gt__(self, other: Operand) -> "Value":
        return step("lt", other, self, gives=BOOL)

    def __ge__(self, other: Operand) -> "Value":
        return step("le", other, self, gives=BOOL)

    def __and__(self, other: Operand) -> "Value":
        return step("and", self, other, takes=(BOOL, *INTEGERS))

    def __or__(self, other: Operand) -> "Value":
        return step("or", self, other, takes=(BOOL, *INTEGERS))

    def __xor__(self, other: Operand) -> "Value":
        return step("xor", self, other, takes=(BOOL, *INTEGERS))

    def __invert__(self) -> "Value":
        return self ^ int(~np.zeros((), self.type))

    def __lshift__(self, count: Operand) -> "Value":
        """The count is taken modulo the type's width, in both shifts."""
        return step("shl", self, count, takes=INTEGERS)

    def __rshift__(self, count: Operand) -> "Value":
        """Rounds down, so a negative number stays negative."""
        return step("shr", self, count, takes=INTEGERS)

    def __bool__(self) -> NoReturn:
        raise TypeError("A formula cannot branch on a value. Use where(condition, a, b).")

    @property
    def number(self) -> Any:
        """A constant's value, as a NumPy scalar."""
        return np.frombuffer(self.label, self.type)[0]

    def __repr__(self) -> str:
        if self.op == "constant":
            return str(self.number)
        return str(self.label) if self.op == "input" else f"<{self.op}: {self.type}>"


_steps: dict[tuple[Any, ...], Value] = {}


def node(op: str, type: Type, *args: Value, level: Level | None = None, label: Any = None) -> Value:
    if level is None:
        level = max((arg.level for arg in args), default=Level.UNIFORM)
    key = (op, type, level, args, label)
    return _steps.setdefault(key, Value(*key))


def argument(name: str, type: Type, level: Level) -> Value:
    return node("input", type, level=level, label=name)


def constant(number: float, type: Type) -> Value:
    if not isinstance(number, int | float | np.number | np.bool_):
        raise TypeError(f"A formula computes with values and numbers, not with {number!r}.")
    if type not in FLOATS and int(number) != number:
        raise TypeError(f"{number} is not an {type}. Cast the other operand to a float type.")
    with np.errstate(over="ignore"):
        return node("constant", type, label=np.array(number, type).tobytes())


def alike(*operands: Operand) -> list[Value]:
    """The operands as values of one type. Numbers adapt; values never convert silently."""
    types = {operand.type for operand in operands if isinstance(operand, Value)}
    if len(types) != 1:
        found = " and ".join(sorted(type.name for type in types)) or "only numbers"
        raise TypeError(f"A step's operands need one type, but got {found}. Cast, as in f32(x).")
    (type,) = types
    return [item if isinstance(item, Value) else constant(item, type) for item in operands]


def step(
    op: str, *operands: Operand, takes: tuple[Type, ...] = ARITHMETIC, gives: Type | None = None
) -> Value:
    args = alike(*operands)
    type = args[0].type
    if type not in takes:
        remedy = " Widen it first, as in f32(x)." if type in HALVES else ""
        raise TypeError(f"The step {op!r} does not take {type}.{remedy}")
    return node(op, type if gives is None else gives, *args)
