"""Vector loads and stores that never touch a byte outside their array."""

from dataclasses import dataclass

from samebits.compiler.cpu.isa import Isa
from samebits.compiler.ir import Reg
from samebits.compiler.lowering import first_lanes
from samebits.compiler.narrow_items import (
    byte_offset,
    from_stored,
    stored_counts,
    stored_type,
    to_stored,
)
from samebits.formula.types import PACKED_BITS, Type

CACHE_LINE = 64
PREFETCH_BYTES = 4096
STREAM_FROM_BYTES = 24 << 20  # more than this, read and written, will not stay in cache
STREAMING = "!0 = !{i32 1}\n"


@dataclass(frozen=True)
class Span:
    """`lanes` items from `start`, of which only the first `count` exist, if that is given."""

    start: Reg
    lanes: int
    count: Reg | None = None


@dataclass(frozen=True)
class Items:
    """An array from some item on. Spans of packed items start on whole bytes."""

    address: Reg
    type: Type
    isa: Isa
    readable: Reg | None = None  # how many items may be read from `address` on

    def load(self, span: Span) -> Reg:
        code, stored = self.address.code, stored_type(self.type, span.lanes)
        address = self.address.at(byte_offset(span.start, self.type))
        if span.count is None:
            return from_stored(address.load(stored), self.type, span.lanes)
        if self._has_masks:
            mask, zeros = first_lanes(span.count, span.lanes), f"{stored} zeroinitializer"
            return code.call(stored, "llvm.masked.load.v.p0", address, "i32 1", mask, zeros)
        spare = code.stack(stored)
        whole = span.start + span.lanes <= self.readable if self.readable else code.literal(0, "i1")
        for in_bounds in code.branches(whole):
            if in_bounds:
                spare.store(address.load(stored))
            else:
                spare.store(code.literal("zeroinitializer", stored))
                self._copy(spare, address, span.lanes, span.count)
        return from_stored(spare.load(stored), self.type, span.lanes)

    def store(self, span: Span, vector: Reg, *, streaming: bool = False) -> None:
        code = self.address.code
        address = self.address.at(byte_offset(span.start, self.type))
        if streaming:
            line = min(span.lanes * self.type.itemsize, CACHE_LINE)
            for aligned in code.branches((address.to("ptrtoint", "i64") & line - 1).equals(0)):
                # Unless one were volatile, LLVM would merge the two, and drop the hint.
                hinted = f"store {vector}, {address}, align {line}, !nontemporal !0"
                code.do(hinted if aligned else f"store volatile {vector}, {address}, align 1")
        elif span.count is None:
            address.store(to_stored(vector, self.type, span.lanes))
        elif self._has_masks and self.isa.has("avx512bw"):  # AVX2's masked store is slow on AMD
            mask = first_lanes(span.count, span.lanes)
            code.call("void", "llvm.masked.store.v.p0", vector, address, "i32 1", mask)
        else:
            stored = to_stored(vector, self.type, span.lanes, span.count)
            for is_whole in code.branches(span.count.equals(span.lanes)):
                place = address if is_whole else code.stack(stored.type)
                place.store(stored)
                if not is_whole:
                    self._copy(address, place, span.lanes, span.count)

    def prefetch(self, span: Span) -> None:
        """Asks for what will be read a little later. Past an array's end that does nothing."""
        ahead = self.address.at(byte_offset(span.start, self.type) + PREFETCH_BYTES)
        for line in range(0, span.lanes * self.type.itemsize, CACHE_LINE):
            ahead.code.call("void", "llvm.prefetch.p0", ahead.at(line), "i32 0", "i32 3", "i32 1")

    @property
    def _has_masks(self) -> bool:
        return self.type not in PACKED_BITS and self.isa.masks(self.type.itemsize)

    def _copy(self, to: Reg, source: Reg, lanes: int, count: Reg) -> None:
        """One move for each set bit of the count, which is cheaper than a loop or a call."""
        piece, count = stored_counts(self.type, lanes, count)
        size = self.type.itemsize
        while piece:
            with to.code.when((count & piece).differs(0)):
                done = (count & -2 * piece) * size
                to.at(done).store(source.at(done).load(f"<{piece * size} x i8>"))
            piece //= 2
