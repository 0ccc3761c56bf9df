"""Codes narrower than a byte, packed in ONNX's order: flattened, the first in the lowest bits."""

import operator
from typing import Any

from samebits.arrays.dispatch import execute
from samebits.formula import Int
from samebits.operations.operation import Operation


def pack(codes: Any, bits: int, *, out: Any = None) -> Any:
    """A flat uint8 array with two 4-bit or four 2-bit codes in each byte."""
    if type(bits) is bool or bits not in (2, 4):
        raise ValueError(f"pack: bits must be 2 or 4, not {bits!r}.")
    return execute(Operation("pack", "", (), f"uint{int(bits)}"), (codes,), (), out)[0]


def unpack(data: Any, dtype: Any, shape: Any, *, out: Any = None) -> Any:
    """The codes of type `dtype` that `pack` put into `data`, one to a byte."""
    codes = Int.of(dtype)
    if codes.bits > 4:
        raise ValueError(f"unpack: dtype must have at most 4 bits, but {codes} has {codes.bits}.")
    try:
        lengths = [operator.index(n) for n in (shape if hasattr(shape, "__len__") else (shape,))]
    except TypeError:
        raise TypeError(f"unpack: shape must be integers, not {shape!r}.") from None
    if min(lengths, default=0) < 0:
        raise ValueError(f"unpack: shape must have no negative length, but is {shape!r}.")
    name = f"{'' if codes.min < 0 else 'u'}int{packed_bits(codes)}"
    operation = Operation("unpack", "", (), name, tuple(lengths))
    return execute(operation, (data,), (), out)[0]


def packed_bits(codes: Int) -> int:
    return 2 if codes.bits <= 2 else 4
