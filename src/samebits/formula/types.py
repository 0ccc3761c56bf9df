"""Number formats: the machine types of a formula's steps, and ranges of integer codes."""

import operator
import re
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Type: TypeAlias = np.dtype[Any]

BOOL: Type = np.dtype(np.bool_)
F16: Type = np.dtype(np.float16)
F32: Type = np.dtype(np.float32)
F64: Type = np.dtype(np.float64)
U8: Type = np.dtype(np.uint8)
U16: Type = np.dtype(np.uint16)
U32: Type = np.dtype(np.uint32)
U64: Type = np.dtype(np.uint64)
I32: Type = np.dtype(np.int32)
I64: Type = np.dtype(np.int64)

U2: Type = np.dtype([("uint2", np.uint8)])
U4: Type = np.dtype([("uint4", np.uint8)])
# Arrays of these types are packed. In a formula they are only converted.
PACKED_BITS = {BOOL: 1, U2: 2, U4: 4}
INTEGERS = tuple(np.dtype(f"{kind}{size}") for size in (1, 2, 4, 8) for kind in "ui")


def bfloat16() -> Type:
    """Importing ml_dtypes takes longer than all the rest, so it waits until it is needed."""
    import ml_dtypes

    type: Type = np.dtype(ml_dtypes.bfloat16)
    return type


class TypeSet:
    """Types by name, so that asking about one never imports its library."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def __contains__(self, type: Type) -> bool:
        return type.type.__name__ in self.names


HALVES = TypeSet("float16", "bfloat16")
FLOATS = TypeSet("float32", "float64", *HALVES.names)


def is_real(type: Type) -> bool:
    return type in FLOATS or type in INTEGERS


_KINDS = {"i": "int", "u": "uint", "f": "float"}


def type_name(dtype: object) -> str:
    """The name of a NumPy, PyTorch, JAX or TensorFlow type, without importing its library."""
    if isinstance(dtype, np.dtype) and dtype.kind in "iuf":
        return f"{_KINDS[dtype.kind]}{8 * dtype.itemsize}"  # `name` takes as long as a small call
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or dtype
    return str(name).removeprefix("torch.")


def float_type(dtype: object) -> Type:
    name = "float64" if dtype is float else type_name(dtype)
    if name in FLOATS.names:
        return bfloat16() if name == "bfloat16" else np.dtype(name)
    raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, not {dtype!r}.")


@dataclass(frozen=True, init=False, repr=False)
class Int:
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
        self.__dict__.update(min=low, max=high, storage=fitting[0])

    @staticmethod
    def of(dtype: object) -> "Int":
        """The codes that a `dtype` argument stands for."""
        if isinstance(dtype, Int):
            return dtype
        if ends := re.fullmatch(r"(-?\d{1,20})\.\.(-?\d{1,20})", type_name(dtype)):
            return Int(int(ends[1]), int(ends[2]))
        name = re.fullmatch(r"q?(u?)int(\d\d?)", type_name(dtype))
        if not name or not 2 <= int(name[2]) <= 64:
            raise (ValueError if isinstance(dtype, str) else TypeError)(
                f'dtype must be a name such as "int8" or "uint4", a range such as "-127..127", '
                f"an integer type or an Int, not {dtype!r}."
            )
        count = 1 << int(name[2])
        return Int(0, count - 1) if name[1] else Int(-count // 2, count // 2 - 1)

    @property
    def steps(self) -> int:
        return self.max - self.min

    @property
    def bits(self) -> int:
        """The width of the smallest integer that holds every code, signed if one is negative."""
        if self.min >= 0:
            return max(self.max.bit_length(), 1)
        return max(~self.min, self.max).bit_length() + 1

    def __repr__(self) -> str:
        usual = Int(self.min, self.max).storage == self.storage
        return f"Int({self.min}, {self.max}" + (")" if usual else f", {self.storage.name!r})")

    def __str__(self) -> str:
        name = f"{'' if self.min < 0 else 'u'}int{self.bits}"
        spellings = [name] * (self.bits > 1) + [f"{self.min}..{self.max}"]
        return next((text for text in spellings if Int.of(text) == self), repr(self))
