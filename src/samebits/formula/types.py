"""The machine types of a formula's steps."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Type: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL: Type = np.dtype(np.bool_)
F16: Type = np.dtype(np.float16)
F32: Type = np.dtype(np.float32)
F64: Type = np.dtype(np.float64)
U8: Type = np.dtype(np.uint8)
U16: Type = np.dtype(np.uint16)
U32: Type = np.dtype(np.uint32)
U64: Type = np.dtype(np.uint64)
I8: Type = np.dtype(np.int8)
I16: Type = np.dtype(np.int16)
I32: Type = np.dtype(np.int32)
I64: Type = np.dtype(np.int64)

U2: Type = np.dtype([("uint2", np.uint8)])
U4: Type = np.dtype([("uint4", np.uint8)])
# Arrays of these types are packed. In a formula they are only converted.
PACKED_BITS = {BOOL: 1, U2: 2, U4: 4}
INTEGERS = tuple(np.dtype(f"{kind}{size}") for size in (1, 2, 4, 8) for kind in "ui")


def named_type(name: str) -> Type:
    """Importing ml_dtypes takes longer than all the rest, so it waits until it is needed."""
    if name not in ("bfloat16", "int2", "uint2", "int4", "uint4", *SMALL_FLOATS.names):
        return np.dtype(name)
    import ml_dtypes

    type: Type = np.dtype(getattr(ml_dtypes, name))
    return type


def bfloat16() -> Type:
    return named_type("bfloat16")


class TypeSet:
    """Types by name, so that asking about one never imports its library."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def __contains__(self, type: Type) -> bool:
        return type.type.__name__ in self.names


HALVES = TypeSet("float16", "bfloat16")
FLOATS = TypeSet("float32", "float64", *HALVES.names)
# These take a byte each. In a formula they are only converted.
SMALL_FLOATS = TypeSet(
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
)


def is_real(type: Type) -> bool:
    return type in FLOATS or type in INTEGERS or type in SMALL_FLOATS


_KINDS = {"i": "int", "u": "uint", "f": "float"}


def type_name(dtype: object) -> str:
    """The name of a NumPy, PyTorch, JAX or TensorFlow type, without importing its library."""
    if isinstance(dtype, np.dtype) and dtype.kind in "iuf" and dtype.isbuiltin < 2:
        return f"{_KINDS[dtype.kind]}{8 * dtype.itemsize}"  # `name` takes as long as a small call
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or dtype
    return str(name).removeprefix("torch.")


def float_type(dtype: object) -> Type:
    name = "float64" if dtype is float else type_name(dtype)
    if name in FLOATS.names:
        return named_type(name)
    raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, not {dtype!r}.")
