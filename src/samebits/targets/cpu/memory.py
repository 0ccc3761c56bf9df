"""Vector loads and stores that never touch a byte outside their array."""

from dataclasses import dataclass

from samebits.formula.types import BOOL, Type
from samebits.targets.cpu.isa import Isa
from samebits.targets.ir import Reg
from samebits.targets.lowering import first_lanes, llvm_type

STREAMING = "!0 = !{i32 1}\n"


@dataclass(frozen=True)
class Span:
    """`lanes` items from `start`, of which only the first `count` exist, if that is given."""

    start: Reg
    lanes: int
    count: Reg | None = None


@dataclass(frozen=True)
class Items:
    """An array from some item on. Conditions are bits, and their spans start on whole bytes."""

    address: Reg
    type: Type
    isa: Isa
    readable: Reg | None = None  # how many items may be read from `address` on

    def load(self, span: Span) -> Reg:
        code, vector = self.address.code, llvm_type(self.type, span.lanes)
        address = self._address(span)
        if span.count is None:
            return address.load(self._stored(span)).to("bitcast", vector)
        if self.type != BOOL and self.isa.masks(self.type.itemsize):
            mask = first_lanes(span.count, span.lanes)
            zeros = f"{vector} zeroinitializer"
            return code.call(vector, "llvm.masked.load.v.p0", address, "i32 1", mask, zeros)
        spare = code.stack(self._stored(span))
        whole = code.literal("false", "i1")
        if self.readable:
            whole = span.start + span.lanes <= self.readable
        for in_bounds in code.branches(whole):
            if in_bounds:
                spare.store(address.load(self._stored(span)))
            else:
                spare.store(code.literal("zeroinitializer", self._stored(span)))
                self._copy(spare, address, span, span.count)
        return spare.load(self._stored(span)).to("bitcast", vector)

    def store(self, span: Span, vector: Reg, *, streaming: bool = False) -> None:
        code, address = self.address.code, self._address(span)
        if streaming:
            align = min(span.lanes * self.type.itemsize, 64)
            address.store(vector, align, ", !nontemporal !0")
        elif span.count is None:
            address.store(vector.to("bitcast", self._stored(span)))
        elif self.type != BOOL and self.isa.masks(self.type.itemsize):
            mask = first_lanes(span.count, span.lanes)
            code.call("void", "llvm.masked.store.v.p0", vector, address, "i32 1", mask)
        else:
            if self.type == BOOL:
                vector = vector & first_lanes(span.count, span.lanes)
            spare = code.stack(self._stored(span))
            spare.store(vector.to("bitcast", self._stored(span)))
            self._copy(address, spare, span, span.count)

    def _stored(self, span: Span) -> str:
        return f"i{span.lanes}" if self.type == BOOL else llvm_type(self.type, span.lanes)

    def _address(self, span: Span) -> Reg:
        if self.type == BOOL:
            return self.address.at(span.start // 8)
        return self.address.at(span.start, llvm_type(self.type))

    def _copy(self, to: Reg, source: Reg, span: Span, count: Reg) -> None:
        """One move for each set bit of the count, which is cheaper than a loop or a call."""
        piece, size = span.lanes, self.type.itemsize
        if self.type == BOOL:
            piece, count = span.lanes // 8, (count + 7) // 8
        while piece:
            with to.code.when((count & piece).differs(0)):
                done = (count & -2 * piece) * size
                to.at(done).store(source.at(done).load(f"<{piece * size} x i8>"))
            piece //= 2
