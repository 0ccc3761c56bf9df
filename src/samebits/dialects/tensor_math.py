"""Arithmetic as PyTorch's tensor expressions do it: each step is rounded to the operands' type."""

import operator
from collections.abc import Callable

from samebits.dialects.grid import Grid
from samebits.formula import F32, F64, FLOATS, Value, cast, f32, widen


def in_own_type(step: Callable[[Value], Value], value: Value) -> Value:
    return cast(step(widen(value)), value.type)


def promoted(step: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """An integer takes the other's float type, and floats of two types meet in a wider one."""
    types = {own.type for own in (a, b) if own.type in FLOATS}
    common = types.pop() if len(types) == 1 else F64 if F64 in types else F32
    return cast(step(widen(cast(a, common)), widen(cast(b, common))), common)


def narrowed(value: Value) -> Value:
    """As a library of weights takes it, which has no float64."""
    return f32(value) if value.type == F64 else value


def as_data(value: Value, grid: Grid) -> Value:
    """Rounded to the type of the data."""
    return narrowed(cast(value, grid.real))


def quotient(a: Value, b: Value | float) -> Value:
    """A Python number is a float32, and leaves the tensor's type as it is."""
    if isinstance(b, Value):
        return promoted(operator.truediv, narrowed(a), narrowed(b))
    return in_own_type(lambda own: own / b, narrowed(a))


def over(number: float, value: Value) -> Value:
    """`number / tensor`, which is the tensor's reciprocal times the number."""
    inverse = in_own_type(lambda own: 1 / own, narrowed(value))
    return inverse if number == 1 else in_own_type(lambda own: own * number, inverse)
