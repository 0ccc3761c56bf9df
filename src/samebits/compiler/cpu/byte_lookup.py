"""Looks up a vector of bytes in a table of 256, with shuffles where the processor has them."""

from functools import reduce
from operator import or_

from samebits.compiler.cpu.isa import Isa
from samebits.compiler.ir import Reg
from samebits.compiler.lowering import gather, joined, llvm_type, shuffle
from samebits.formula.types import I32, U8, Type


def look_up(table: Reg, index: Reg, type: Type, lanes: int, isa: Isa) -> Reg:
    """The entries, of any type, at unsigned bytes."""
    methods = (
        (isa.has("avx512vbmi"), 64, _by_permutes),
        (isa.has("avx2"), 32, _by_shuffles),
        (isa.is_arm, 16, _by_table_lookups),
    )
    for is_offered, width, method in methods:
        if is_offered and type.itemsize == 1 and lanes >= 8:
            parts = [
                method(table, shuffle(index, U8, [(start + i) % lanes for i in range(width)]))
                for start in range(0, lanes, width)
            ]
            return shuffle(joined(parts, U8), U8, range(lanes))
    return gather(table, index.to("zext", llvm_type(I32, lanes)), type, lanes)


def _every(byte: int, like: Reg) -> Reg:
    return like.code.literal(f"splat (i8 {byte})", like.type)


def _by_permutes(table: Reg, index: Reg) -> Reg:
    a, b, c, d = (table.at(start).load(index.type) for start in range(0, 256, 64))
    low, high = (
        index.code.call(index.type, "llvm.x86.avx512.vpermi2var.qi.512", first, index, second)
        for first, second in ((a, b), (c, d))
    )
    return index.apply("icmp slt", _every(0, index), "<64 x i1>").choose(high, low)


def _by_shuffles(table: Reg, index: Reg) -> Reg:
    """A shuffle reads 16 entries by the low four bits, or gives 0 if the top bit is set."""

    def shuffled(start: int, by: Reg) -> Reg:
        entries = shuffle(table.at(start).load("<16 x i8>"), U8, [*range(16)] * 2)
        return index.code.call(index.type, "llvm.x86.avx2.pshuf.b", entries, by)

    def within(start: int, bit: int) -> Reg:
        """Among the entries from `start` that the bits up to this one choose, and those 128 on."""
        if bit < 4:
            return shuffled(start, index) | shuffled(start + 128, flipped)
        low, high = (within(at, bit - 1) for at in (start, start + (1 << bit)))
        # Blends go by the top bit, so what a shift of 16-bit lanes carries in does no harm.
        raised = index.to("bitcast", "<16 x i16>") << code.literal(f"splat (i16 {7 - bit})")
        by = raised.to("bitcast", index.type)
        return code.call(index.type, "llvm.x86.avx2.pblendvb", low, high, by)

    code, flipped = index.code, index.apply("xor", _every(-128, index))
    return within(0, 6)


def _by_table_lookups(table: Reg, index: Reg) -> Reg:
    """NEON reads 64 entries at a time, and gives 0 beyond them."""
    quarters = (
        index.code.call(
            index.type,
            "llvm.aarch64.neon.tbl4.v16i8",
            *(table.at(start + at).load(index.type) for at in range(0, 64, 16)),
            index - _every(start, index),
        )
        for start in range(0, 256, 64)
    )
    return reduce(or_, quarters)
