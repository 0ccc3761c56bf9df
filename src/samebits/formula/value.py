"""The symbolic value that formulas compute with. Each is one step of a graph."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NoReturn, TypeAlias

import numpy as np

from samebits.formula.op import REDUCTIONS, Op
from samebits.formula.types import BOOL, F32, F64, FLOATS, HALVES, INTEGERS, Type

Operand: TypeAlias = "Value | float"
ARITHMETIC = (F32, F64, *INTEGERS)


class Level(IntEnum):
    """How often a value changes, which decides the loop that it is computed in."""

    UNIFORM = 0  # once per tensor
    GROUP = 1  # once per channel or block
    ELEMENT = 2


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Value:
    """One correctly rounded operation on earlier values. Equal steps are the same object."""

    op: Op
    type: Type
    level: Level
    args: tuple["Value", ...]
    label: str | bytes | None  # an input's name, or the bytes of a constant or a table
    passes: int  # how many rounds of reduction must come before it

    __array_ufunc__ = None  # a NumPy number on the left defers to the reflected operators

    def __add__(self, other: Operand) -> "Value":
        return step(Op.ADD, self, other)

    def __radd__(self, other: float) -> "Value":
        return step(Op.ADD, other, self)

    def __sub__(self, other: Operand) -> "Value":
        return step(Op.SUB, self, other)

    def __rsub__(self, other: float) -> "Value":
        return step(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> "Value":
        return step(Op.MUL, self, other)

    def __rmul__(self, other: float) -> "Value":
        return step(Op.MUL, other, self)

    def __truediv__(self, other: Operand) -> "Value":
        return step(Op.DIV, self, other, takes=(F32, F64))

    def __rtruediv__(self, other: float) -> "Value":
        return step(Op.DIV, other, self, takes=(F32, F64))

    def __neg__(self) -> "Value":
        return step(Op.NEG, self) if self.type in FLOATS else 0 - self

    def __abs__(self) -> "Value":
        return step(Op.ABS, self) if self.type in FLOATS else step(Op.MAX, self, -self)

    def __lt__(self, other: Operand) -> "Value":
        return step(Op.LT, self, other, gives=BOOL)

    def __le__(self, other: Operand) -> "Value":
        return step(Op.LE, self, other, gives=BOOL)

    def __gt__(self, other: Operand) -> "Value":
        return step(Op.LT, other, self, gives=BOOL)

    def __ge__(self, other: Operand) -> "Value":
        return step(Op.LE, other, self, gives=BOOL)

    def __and__(self, other: Operand) -> "Value":
        return step(Op.AND, self, other, takes=(BOOL, *INTEGERS))

    def __or__(self, other: Operand) -> "Value":
        return step(Op.OR, self, other, takes=(BOOL, *INTEGERS))

    def __xor__(self, other: Operand) -> "Value":
        return step(Op.XOR, self, other, takes=(BOOL, *INTEGERS))

    def __invert__(self) -> "Value":
        return self ^ int(~np.zeros((), self.type))

    def __lshift__(self, count: Operand) -> "Value":
        """The count is taken modulo the type's width, in both shifts."""
        return step(Op.SHL, self, count, takes=INTEGERS)

    def __rshift__(self, count: Operand) -> "Value":
        """Rounds down, so a negative number stays negative."""
        return step(Op.SHR, self, count, takes=INTEGERS)

    def __bool__(self) -> NoReturn:
        raise TypeError("A formula cannot branch on a value. Use where(condition, a, b).")

    @property
    def number(self) -> Any:
        """A constant's value, as a NumPy scalar."""
        assert isinstance(self.label, bytes)
        return np.frombuffer(self.label, self.type)[0]

    def __repr__(self) -> str:
        if self.op is Op.CONSTANT:
            return str(self.number)
        return str(self.label) if self.op is Op.INPUT else f"<{self.op}: {self.type}>"


_steps: dict[tuple[object, ...], Value] = {}


def node(
    op: Op, type: Type, *args: Value, level: Level | None = None, label: str | bytes | None = None
) -> Value:
    if level is None:
        level = max((arg.level for arg in args), default=Level.UNIFORM)
    key = (op, type, level, args, label)
    passes = max((arg.passes for arg in args), default=0) + (op in REDUCTIONS)
    return _steps.setdefault(key, Value(*key, passes))


def argument(name: str, type: Type, level: Level) -> Value:
    return node(Op.INPUT, type, level=level, label=name)


def constant(number: float, type: Type) -> Value:
    if not isinstance(number, int | float | np.number | np.bool_):
        raise TypeError(f"A formula computes with values and numbers, not with {number!r}.")
    if type not in FLOATS and int(number) != number:
        raise TypeError(f"{number} is not an {type}. Cast the other operand to a float type.")
    with np.errstate(over="ignore"):
        return node(Op.CONSTANT, type, label=np.array(number, type).tobytes())


def alike(*operands: Operand) -> list[Value]:
    """The operands as values of one type. Numbers adapt; values never convert silently."""
    types = {operand.type for operand in operands if isinstance(operand, Value)}
    if len(types) != 1:
        found = " and ".join(sorted(type.name for type in types)) or "only numbers"
        raise TypeError(f"A step's operands need one type, but got {found}. Cast, as in f32(x).")
    (type,) = types
    return [item if isinstance(item, Value) else constant(item, type) for item in operands]


def step(
    op: Op, *operands: Operand, takes: tuple[Type, ...] = ARITHMETIC, gives: Type | None = None
) -> Value:
    args = alike(*operands)
    type = args[0].type
    if type not in takes:
        remedy = " Widen it first, as in f32(x)." if type in HALVES else ""
        raise TypeError(f"The step '{op}' does not take {type}.{remedy}")
    return node(op, type if gives is None else gives, *args)
