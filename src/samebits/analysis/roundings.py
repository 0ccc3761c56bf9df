"""The rules for rounding to an integer, and where a graph applies one."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from samebits.dialects.fixed_point import power_of_two, shift_ties_away, shift_ties_up
from samebits.formula import (
    Value,
    cast,
    copysign,
    equal,
    f64,
    floor,
    i64,
    rint,
    round_away,
    trunc,
    where,
)
from samebits.formula.op import Op


def _ties(direction: Callable[[Value], Value | float]) -> Callable[[Value], Value]:
    return lambda v: where(equal(abs(v - trunc(v)), 0.5), trunc(v + direction(v)), rint(v))


ADDING_A_HALF = "add a half and round down"
RULES: dict[str, Callable[[Value], Value]] = {
    "round ties to even": rint,
    "round ties away from zero": round_away,
    "round ties up": _ties(lambda v: 0.5),
    "round ties down": _ties(lambda v: -0.5),
    "round ties toward zero": _ties(lambda v: copysign(0.5, -v)),
    ADDING_A_HALF: lambda v: floor(v + 0.5),
    "truncate": trunc,
    "round down": floor,
}
SHIFTS: dict[str, Callable[[Value, Value], Value]] = {
    "round ties up": shift_ties_up,
    "round ties away from zero": shift_ties_away,
    "round down": operator.rshift,
}


class Rounding(NamedTuple):
    step: Value
    rule: str
    operand: Value  # without any half that is added to it
    bits: Value | None = None  # if it is an integer: how many are shifted out

    @property
    def position(self) -> Value:
        """The real number that is rounded."""
        if self.bits is None:
            return self.operand
        return f64(self.operand) * power_of_two(-i64(self.bits))


def _is_half(added: Value, bits: Value) -> bool:
    """As users write it before a shift: a number, or `1 << (bits - 1)`."""
    if added.op is bits.op is Op.CONSTANT:
        return bool(0 < bits.number < 64 and int(added.number) == 1 << (int(bits.number) - 1))
    return added is cast(1, bits.type) << (bits - 1)


def rounding_at(step: Value) -> Rounding | None:
    """Equal steps are one object, so a rule is known by applying it again."""
    if step.op not in (Op.RINT, Op.ROUND_AWAY, Op.FLOOR, Op.TRUNC, Op.SHR):
        return None
    last, *bits = step.args
    if bits and last.op is Op.ADD:
        for operand, added in (last.args, last.args[::-1]):
            if _is_half(added, *bits):
                return Rounding(step, "round ties up", operand, *bits)
    rules: dict[str, Callable[..., Value]] = {**(SHIFTS if bits else RULES)}
    return next(
        Rounding(step, name, operand, *bits)
        for operand in (*last.args[: last.op is Op.ADD], last)
        for name, rule in rules.items()
        if rule(operand, *bits) is step
    )
