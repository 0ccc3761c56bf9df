"""GGUF's block formats: a run of weights as one record of bytes, which holds its scales too."""

from dataclasses import dataclass
from functools import partial
from math import prod
from operator import or_
from typing import NamedTuple, NoReturn

from samebits.formats.format import Format
from samebits.formula import F16, Value, bitcast, f16, f32, i32, is_nan, where
from samebits.formula.loops import (
    at,
    entry_count,
    field,
    folded,
    index,
    place,
    record,
    table,
    turns,
)
from samebits.formula.types import U8, U16


class Parts(NamedTuple):
    """What a block holds. A K-quant's groups each have a multiple of its scale and its offset."""

    scale: Value  # a float32 that float16 can hold, as is the offset
    code: Value  # the rest are int32, of which the format stores the low bits
    offset: Value = f32(0)
    scale_multiple: Value = i32(0)
    offset_multiple: Value = i32(0)


class Half(NamedTuple):
    """A part as a float16.

    Every field has a size in bytes. It packs parts into a table that has those bytes, and unpacks
    what it has of each part from a record's.
    """

    part: str

    def size(self, format: "Block") -> int:
        return 2

    def pack(self, parts: Parts, format: "Block") -> Value:
        value = getattr(parts, self.part)
        # Processors differ in the NaN that they make. This one is x86's.
        return table(where(is_nan(value), 0xFE00, bitcast(f16(value), U16)), index("half", 1))

    def unpack(self, entries: Value, format: "Block") -> dict[str, Value]:
        return {self.part: f32(bitcast(at(entries, 0), F16))}


class Bits(NamedTuple):
    """`width` bits of a part, from bit `lowest` up. Those that share a byte are `apart` apart."""

    part: str
    width: int
    apart: int = 1
    lowest: int = 0

    def size(self, format: "Block") -> int:
        return prod(map(turns, self._over(format))) * self.width // 8

    def pack(self, parts: Parts, format: "Block") -> Value:
        return self.words(table(getattr(parts, self.part), *self._over(format)))

    def unpack(self, entries: Value, format: "Block") -> dict[str, Value]:
        row, column = _divided(place(*self._over(format)), self.apart)
        run, turn = _divided(row, 8 // self.width)
        bits = i32(at(entries, run * self.apart + column)) >> turn * self.width
        return {self.part: (bits & (1 << self.width) - 1) << self.lowest}

    def words(self, entries: Value) -> Value:
        """A table of their bits, four bytes at a time."""
        slot = index("slot", 32 // self.width)
        word = index("word", entry_count(entries) // turns(slot))
        byte, turn = _divided(place(word, slot), 8 // self.width)
        run, column = _divided(byte, self.apart)
        entry = at(entries, (run * (8 // self.width) + turn) * self.apart + column)
        bits = (entry >> self.lowest) & (1 << self.width) - 1
        return table(folded(or_, bits << slot * self.width, 0, slot), word)

    def _over(self, format: "Block") -> tuple[Value, ...]:
        return format.indices if self.part == "code" else (format.group,)


def _divided(number: Value, power_of_two: int) -> tuple[Value, Value]:
    return number >> (power_of_two.bit_length() - 1), number & (power_of_two - 1)


class Multiples:
    """Both multiples of every group. Sixteen groups have a byte each, the scale's nibble lowest.

    Eight groups have six bits for each multiple, in three runs of four bytes. The first run has the
    scale's for groups 0 to 3, and the second the offset's. Groups 4 to 7 have their top two bits
    above those, and their low nibbles in the third run.
    """

    def size(self, format: "Block") -> int:
        return 16 if turns(format.group) == 16 else 12

    def pack(self, parts: Parts, format: "Block") -> Value:
        return Bits("", 8).words(self.bytes(parts, format))

    def bytes(self, parts: Parts, format: "Block") -> Value:
        scale, offset, group = parts.scale_multiple, parts.offset_multiple, format.group
        if turns(group) == 16:
            return table((scale | offset << 4) & 255, group)
        byte, tables = index("byte", 12), (table(scale, group), table(offset, group))
        early, late = ([at(own, (byte & 3) + first) for own in tables] for first in (0, 4))
        scale, offset = (low | (high >> 4) << 6 for low, high in zip(early, late, strict=True))
        nibbles = (late[0] & 15) | late[1] << 4
        return table(where(byte < 4, scale, where(byte < 8, offset, nibbles)) & 255, byte)

    def unpack(self, entries: Value, format: "Block") -> dict[str, Value]:
        if turns(group := format.group) == 16:
            scale, offset = i32(at(entries, group)) & 15, i32(at(entries, group)) >> 4
        else:
            scale, offset, nibbles = (i32(at(entries, (group & 3) + run)) for run in (0, 4, 8))
            scale = where(group < 4, scale & 63, (nibbles & 15) | (scale >> 6) << 4)
            offset = where(group < 4, offset & 63, nibbles >> 4 | (offset >> 6) << 4)
        return {"scale_multiple": scale, "offset_multiple": offset}


@dataclass(frozen=True, repr=False)
class Block(Format):
    """`block_size` weights, in groups of `group_size`, with codes from `min` to `max`."""

    name: str
    group_size: int
    min: int
    max: int
    fields: tuple[Half | Bits | Multiples, ...]
    block_size: int = 32
    storage = U8

    @property
    def spelling(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        return (self.max - self.min).bit_length()

    @property
    def nbytes(self) -> int:
        return sum(own.size(self) for own in self.fields)

    @property
    def group(self) -> Value:
        return index("group", self.block_size // self.group_size)

    @property
    def item(self) -> Value:
        return index("item", self.group_size)

    @property
    def indices(self) -> tuple[Value, ...]:
        """Those that run through a block's weights."""
        return (self.item,) if self.group_size == self.block_size else (self.group, self.item)

    def pack(self, parts: Parts) -> Value:
        return record(U8, *(own.pack(parts, self) for own in self.fields))

    def unpack(self, data: Value) -> Parts:
        found: dict[str, Value] = {}
        start = 0
        for own in self.fields:
            size = own.size(self)
            type = U16 if isinstance(own, Half) else U8
            entries = field(data, type, size // type.itemsize, start)
            for name, bits in own.unpack(entries, self).items():
                found[name] = found[name] | bits if name in found else bits
            start += size
        return Parts(**found)

    def read_back(self, parts: Parts) -> Parts:
        """With the multiples as they are stored. One that is too large spills into others."""
        return parts._replace(**_MULTIPLES.unpack(_MULTIPLES.bytes(parts, self), self))

    def encode(self, code: Value) -> NoReturn:
        raise TypeError(f"{self} codes whole blocks, so no element has a code of its own.")

    as_decoded = clamp = contains = encode

    def __repr__(self) -> str:
        return self.name


_SCALE, _OFFSET, _MULTIPLES = Half("scale"), Half("offset"), Multiples()
_HALVES, _FIFTH_BITS = Bits("code", 4, apart=16), Bits("code", 1, lowest=4)
_PAIRS, _NIBBLES = Bits("code", 2, apart=32), Bits("code", 4, apart=32)
_SIGNED_SIX_BITS = Bits("scale_multiple", 4, apart=8), Bits("scale_multiple", 2, apart=4, lowest=4)
_SIX_BIT_CODES = Bits("code", 4, apart=64), Bits("code", 2, apart=32, lowest=4)
_K_QUANT = partial(Block, block_size=256)

BLOCKS = (
    Block("Q4_0", 32, -8, 7, (_SCALE, _HALVES)),
    Block("Q4_1", 32, 0, 15, (_SCALE, _OFFSET, _HALVES)),
    Block("Q5_0", 32, -16, 15, (_SCALE, _FIFTH_BITS, _HALVES)),
    Block("Q5_1", 32, 0, 31, (_SCALE, _OFFSET, _FIFTH_BITS, _HALVES)),
    Block("Q8_0", 32, -127, 127, (_SCALE, Bits("code", 8))),
    _K_QUANT("Q2_K", 16, 0, 3, (_MULTIPLES, _PAIRS, _SCALE, _OFFSET)),
    _K_QUANT("Q3_K", 16, -4, 3, (Bits("code", 1, 32, 2), _PAIRS, *_SIGNED_SIX_BITS, _SCALE)),
    _K_QUANT("Q4_K", 32, 0, 15, (_SCALE, _OFFSET, _MULTIPLES, _NIBBLES)),
    _K_QUANT("Q5_K", 32, 0, 31, (_SCALE, _OFFSET, _MULTIPLES, Bits("code", 1, 32, 4), _NIBBLES)),
    _K_QUANT("Q6_K", 16, -32, 31, (*_SIX_BIT_CODES, Bits("scale_multiple", 8), _SCALE)),
)
