"""Ranges of integer codes."""

import operator
import re
from dataclasses import dataclass

import numpy as np

from samebits.formats.format import Format
from samebits.formula import F32, F64, FLOATS, Value, cast, clamp, f32, saturate
from samebits.formula.types import INTEGERS, Type, type_name
from samebits.libraries import constant_when_traced

ANY_INTEGERS = "integers"


@constant_when_traced
def _groups(pattern: str, text: str) -> tuple[str, ...]:
    """As a match's, or none. Older releases of `torch.compile` cannot trace `re`."""
    match = re.fullmatch(pattern, text)
    return (text, *match.groups()) if match else ()


@dataclass(frozen=True, init=False, repr=False)
class Int(Format):
    """The codes from `min` to `max`, both included, kept in arrays of the type `storage`."""

    min: int
    max: int
    storage: Type

    def __init__(self, min: int, max: int, storage: object = None) -> None:
        try:
            low, high = operator.index(min), operator.index(max)
        except TypeError:
            raise TypeError(f"Int: min and max must be integers, not {min!r}, {max!r}.") from None
        if low > high:
            raise ValueError(f"Int: min ({low}) is above max ({high}).")
        offered = [t for t in INTEGERS if storage is None or t.name == type_name(storage)]
        if not offered:
            raise TypeError(f"Int: storage must be an 8- to 64-bit integer type, not {storage!r}.")
        fitting = [t for t in offered if np.iinfo(t).min <= low and high <= np.iinfo(t).max]
        if not fitting:
            room = "64 bits" if storage is None else f"storage {offered[0]}"
            raise ValueError(f"Int: the codes from min {low} to max {high} do not fit in {room}.")
        for name, value in (("min", low), ("max", high), ("storage", fitting[0])):
            object.__setattr__(self, name, value)

    @staticmethod
    def of(dtype: object) -> "Int":
        """The codes that a `dtype` argument stands for."""
        if isinstance(dtype, Int):
            return dtype
        if ends := _groups(r"(-?\d{1,20})\.\.(-?\d{1,20})(?::(\w+))?", type_name(dtype)):
            return Int(int(ends[1]), int(ends[2]), ends[3])
        name = _groups(r"q?(u?)int(\d\d?)", type_name(dtype))
        if not name or not 2 <= int(name[2]) <= 64:
            raise (ValueError if isinstance(dtype, str) else TypeError)(
                f'dtype must be a name such as "int8" or "uint4", a range such as "-127..127", '
                f"an integer type or an Int, not {dtype!r}."
            )
        count = 1 << int(name[2])
        return Int(0, count - 1) if name[1] else Int(-count // 2, count // 2 - 1)

    @property
    def family(self) -> str:
        return ANY_INTEGERS

    @property
    def steps(self) -> int:
        return self.max - self.min

    @property
    def bits(self) -> int:
        """The width of the smallest integer that holds every code, signed if one is negative."""
        if self.min >= 0:
            return max(self.max.bit_length(), 1)
        return max(~self.min, self.max).bit_length() + 1

    @property
    def spelling(self) -> str:
        return f"{self.min}..{self.max}:{type_name(self.storage)}"

    @property
    def exact_float(self) -> Type:
        """The narrower float type if it holds every code and every difference of two."""
        return F32 if max(self.steps, self.max, -self.min) <= 2**24 else F64

    def encode(self, code: Value) -> Value:
        return saturate(code, self)

    def as_decoded(self, code: Value) -> Value:
        if code.type in FLOATS and self.storage.itemsize <= 2:
            # Staying in floats saves two conversions. Adding 0 is what they would do to -0.
            return f32(self.clamp(code)) + 0
        return self.encode(code)

    def clamp(self, code: Value) -> Value:
        """NaN gives the lowest code."""
        return clamp(self._exact(code), self.min, self.max)

    def contains(self, code: Value) -> Value:
        return (self._exact(code) >= self.min) & (self._exact(code) <= self.max)

    def _exact(self, code: Value) -> Value:
        return code if code.type == F64 else cast(code, self.exact_float)

    def __repr__(self) -> str:
        usual = Int(self.min, self.max).storage == self.storage
        return f"Int({self.min}, {self.max}" + (")" if usual else f", {self.storage.name!r})")

    def __str__(self) -> str:
        name = f"{'' if self.min < 0 else 'u'}int{self.bits}"
        spellings = [name] * (self.bits > 1) + [f"{self.min}..{self.max}"]
        return next((text for text in spellings if Int.of(text) == self), repr(self))
