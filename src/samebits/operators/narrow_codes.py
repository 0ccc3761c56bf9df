"""Codes narrower than a byte, packed in ONNX's order: flattened, the first in the lowest bits."""

from dataclasses import replace
from functools import reduce
from operator import or_
from typing import NamedTuple

from samebits.formats import Float, Format, Int, format_of
from samebits.formats.floating import E2M1
from samebits.formula import Value, bitcast, cast
from samebits.formula.primitives import highest, lowest
from samebits.formula.types import SMALL_FLOATS, U2, U4, U8, Shape
from samebits.operators.operator import CODES, Gives, Operator, packed
from samebits.operators.trace import Trace

_ITEMS = {2: U2, 4: U4}


class Packing(NamedTuple):
    bits: int = 4


class Unpacking(NamedTuple):
    dtype: str = "int4"
    shape: Shape = ()


def packed_bits(codes: Format) -> int:
    return 2 if codes.bits <= 2 else 4


def all_within(q: Value, codes: Int) -> Value:
    wide = cast(q, codes.exact_float)
    return (lowest(wide) >= codes.min) & (highest(wide) <= codes.max)


def _pack(trace: Trace, q: Value) -> list[Value]:
    bits = trace.attributes.bits
    if q.type in SMALL_FLOATS:
        if (q.type, bits) != (E2M1.storage, E2M1.bits):
            raise TypeError(f"codes of {q.type} cannot be packed in {bits} bits.")
        return [cast(bitcast(q, U8) & 15, U4)]
    unsigned, signed = Int.of(f"uint{bits}"), Int.of(f"int{bits}")
    # Eight-bit arrays say which kind they hold. Wider ones, such as lists, may hold either.
    kinds = [signed if q.type.kind == "i" else unsigned] + [unsigned] * (q.type.itemsize > 1)
    fits = reduce(or_, (all_within(q, kind) for kind in kinds))
    trace.checks[fits] = f"codes must all be {' or all be '.join(map(str, dict.fromkeys(kinds)))}"
    return [cast(cast(q, U8) & unsigned.max, _ITEMS[bits])]


def _unpack(trace: Trace, data: Value) -> list[Value]:
    codes = format_of(trace.attributes.dtype)
    if isinstance(codes, Float):
        return [bitcast(cast(data, U8), codes.storage)]
    return [(cast(cast(data, U8), codes.storage) ^ -codes.min) + codes.min]


PACK = Operator(
    name="pack",
    tensors={"codes": replace(CODES)},  # a copy, as these have no grid
    gives=Gives.CODES,
    attributes=Packing(),
    graph=_pack,
)
UNPACK = {
    bits: Operator(
        name=f"unpack{bits}",
        called="unpack",
        tensors={"data": packed(item)},
        gives=Gives.CODES,
        attributes=Unpacking(),
        shape=lambda shapes, attributes: attributes.shape,
        graph=_unpack,
    )
    for bits, item in _ITEMS.items()
}
