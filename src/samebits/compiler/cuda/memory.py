"""A thread's loads and stores in global memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from samebits.compiler.ir import Reg, Variable
from samebits.compiler.lowering import first_lanes, llvm_type
from samebits.compiler.narrow_items import (
    byte_offset,
    from_stored,
    stored_counts,
    stored_type,
    to_stored,
)
from samebits.formula.types import PACKED_BITS, U8, Type

GLOBAL = "ptr addrspace(1)"
WIDEST_ACCESS = 16  # bytes


def alignment(type: Type, lanes: int) -> int:
    """What an address must be a multiple of, for a vector to move in the fewest instructions."""
    bits = PACKED_BITS.get(type, 8 * type.itemsize)
    return min(lanes * bits // 8, WIDEST_ACCESS)


@dataclass(frozen=True)
class Memory:
    """`lanes` items at a time. Where a `count` is given, only that many of them exist."""

    address: Reg
    type: Type
    lanes: int
    aligned: bool = False
    walk: Sequence[Reg] = ()  # a length and a stride for each axis, if the array has gaps

    def load(self, start: Reg, count: Reg | None = None) -> Reg:
        code, stored = self.address.code, stored_type(self.type, self.lanes)
        if self.walk:
            vector = llvm_type(self.type, self.lanes)
            places, mask = self._places(start), self._mask(count, self.lanes)
            size = f"i32 {self.type.itemsize}"
            return code.call(
                vector, "llvm.masked.gather.v.v", places, size, mask, f"{vector} zeroinitializer"
            )
        address = self.address.at(byte_offset(start, self.type))
        if count is None or self.lanes == 1:
            return from_stored(address.load(stored, self._align), self.type, self.lanes)
        result = Variable(code.literal("poison", stored))
        for whole in code.branches(count.equals(self.lanes)):
            if whole:
                result.set(address.load(stored, self._align))
                continue
            vector, size, mask = self._part(count)
            zeros = f"{vector} zeroinitializer"
            part = code.call(vector, "llvm.masked.load.v.p1", address, size, mask, zeros)
            result.set(part.to("bitcast", stored))
        return from_stored(result.get(), self.type, self.lanes)

    def store(self, start: Reg, count: Reg | None, vector: Reg) -> None:
        code = self.address.code
        if self.walk:
            places, mask = self._places(start), self._mask(count, self.lanes)
            size = f"i32 {self.type.itemsize}"
            code.call("void", "llvm.masked.scatter.v.v", vector, places, size, mask)
            return
        address = self.address.at(byte_offset(start, self.type))
        if count is None or self.lanes == 1:
            address.store(to_stored(vector, self.type, self.lanes), self._align)
            return
        stored = to_stored(vector, self.type, self.lanes, count)
        for whole in code.branches(count.equals(self.lanes)):
            if whole:
                address.store(stored, self._align)
            else:
                part, size, mask = self._part(count)
                code.call(
                    "void",
                    "llvm.masked.store.v.p1",
                    stored.to("bitcast", part),
                    address,
                    size,
                    mask,
                )

    @property
    def _align(self) -> int:
        return alignment(self.type, self.lanes) if self.aligned else self.type.itemsize

    def _part(self, count: Reg) -> tuple[str, str, Reg]:
        """The vector type, alignment and mask that move `count` items, one at a time."""
        unit = U8 if self.type in PACKED_BITS else self.type
        units, count = stored_counts(self.type, self.lanes, count)
        return f"<{units} x {llvm_type(unit)}>", f"i32 {unit.itemsize}", self._mask(count, units)

    def _mask(self, count: Reg | None, lanes: int) -> Reg:
        count = count or self.address.code.literal(lanes)
        return first_lanes(count, lanes).to("bitcast", f"<{lanes} x i1>")

    def _places(self, start: Reg) -> Reg:
        """Each lane's address. The first is found by dividing, and the others by counting on."""
        code, lengths, strides = self.address.code, self.walk[::2], self.walk[1::2]
        coordinates, rest = [], start
        for length in lengths[:-1]:
            coordinates.append(rest % length)
            rest //= length
        coordinates.append(rest)
        places = code.literal("poison", f"<{self.lanes} x {GLOBAL}>")
        for lane in range(self.lanes):
            place = self.address
            for coordinate, stride in zip(coordinates, strides, strict=True):
                place = place.at(coordinate * stride)
            places = code.value(places.type, f"insertelement {places}, {place}, i32 {lane}")
            carry = code.literal(1)
            for axis, length in enumerate(lengths):
                advanced = coordinates[axis] + carry
                wraps = advanced.equals(length)
                coordinates[axis], carry = (
                    wraps.choose(code.literal(0), advanced),
                    wraps.to("zext", "i64"),
                )
        return places
