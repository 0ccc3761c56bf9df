"""Arithmetic as PyTorch's tensor expressions do it: each step is rounded to the operands' type."""

from collections.abc import Callable

from samebits.formula import F32, F64, FLOATS, Value, cast, widen


def in_own_type(step: Callable[[Value], Value], value: Value) -> Value:
    return cast(step(widen(value)), value.type)


def promoted(step: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """An integer takes the other's float type, and floats of two types meet in a wider one."""
    types = {own.type for own in (a, b) if own.type in FLOATS}
    common = types.pop() if len(types) == 1 else F64 if F64 in types else F32
    return cast(step(widen(cast(a, common)), widen(cast(b, common))), common)
