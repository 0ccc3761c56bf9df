"""Between lanes and memory, for items narrower than a byte. The first is in the lowest bits."""

from samebits.compiler.ir import Reg
from samebits.compiler.lowering import first_lanes, llvm_type
from samebits.formula.types import BOOL, PACKED_BITS, U8, U16, U32, Type


def stored_type(type: Type, lanes: int) -> str:
    return f"i{lanes * PACKED_BITS[type]}" if type in PACKED_BITS else llvm_type(type, lanes)


def byte_offset(index: Reg, type: Type) -> Reg:
    return index // (8 // PACKED_BITS[type]) if type in PACKED_BITS else index * type.itemsize


def stored_counts(type: Type, lanes: int, count: Reg) -> tuple[int, Reg]:
    """A vector's length and a count of its items, in the units that memory has: bytes if packed."""
    if type not in PACKED_BITS:
        return lanes, count
    per_byte = 8 // PACKED_BITS[type]
    return lanes // per_byte, (count + (per_byte - 1)) // per_byte


def to_stored(vector: Reg, type: Type, lanes: int, count: Reg | None = None) -> Reg:
    """Packed items from `count` on are zero, since they may share the last byte."""
    if type in PACKED_BITS and count is not None:
        zeros = vector.code.literal("zeroinitializer", vector.type)
        vector = first_lanes(count, lanes).choose(vector, zeros)
    if type in PACKED_BITS and type != BOOL:
        group, size, shifts = _byte_groups(type, lanes)
        words = merged = vector.to("bitcast", llvm_type(group, size))
        for shift in shifts:
            merged |= words.apply("lshr", _each(words, group, size, shift))
        vector = merged.to("trunc", llvm_type(U8, size))
    return vector.to("bitcast", stored_type(type, lanes))


def from_stored(stored: Reg, type: Type, lanes: int) -> Reg:
    if type in PACKED_BITS and type != BOOL:
        group, count, shifts = _byte_groups(type, lanes)
        words = spread = stored.to("bitcast", llvm_type(U8, count)).to(
            "zext", llvm_type(group, count)
        )
        for shift in shifts:
            spread |= words << _each(words, group, count, shift)
        item = bytes([(1 << PACKED_BITS[type]) - 1])
        stored = spread & _each(words, group, count, int.from_bytes(item * group.itemsize))
    return stored.to("bitcast", llvm_type(type, lanes))


def _byte_groups(type: Type, lanes: int) -> tuple[Type, int, list[int]]:
    """The word that one byte's items fill, how many there are, and how far each item moves."""
    bits = PACKED_BITS[type]
    per_byte = 8 // bits
    return (
        U16 if bits == 4 else U32,
        lanes // per_byte,
        [i * (8 - bits) for i in range(1, per_byte)],
    )


def _each(like: Reg, type: Type, lanes: int, number: int) -> Reg:
    return like.code.literal(
        f"splat ({llvm_type(type)} {number})" if lanes > 1 else number, like.type
    )
