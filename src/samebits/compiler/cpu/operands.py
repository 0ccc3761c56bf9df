"""Where a kernel finds its arrays, and where it keeps what it has prepared."""

from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.memory import Items
from samebits.compiler.cpu.records import STAGE, stage_field
from samebits.compiler.cpu.spans import STEP
from samebits.compiler.cpu.strided import mover
from samebits.compiler.ir import Function, Reg
from samebits.compiler.lowering import llvm_type
from samebits.compiler.map.position import GEOMETRY
from samebits.compiler.map.tiling import MAX_TILE_COLUMNS, MAX_TILE_ROWS, SUM_LENGTH
from samebits.compiler.narrow_items import byte_offset
from samebits.formula.graph import Graph
from samebits.formula.op import Op
from samebits.formula.types import BOOL, U8, Type
from samebits.formula.value import Value


class Operands:
    """Slots number a graph's inputs, and then its outputs."""

    def __init__(
        self, record: Reg, buffers: Reg, graph: Graph, strided: tuple[bool, ...], isa: Isa
    ) -> None:
        self._record, self._inputs, self._strided, self._isa = record, graph.inputs, strided, isa
        self._types = [value.type for value in graph.inputs + graph.outputs]
        numbers = (record.word(len(STAGE) + 2 * slot) for slot in range(len(self._types)))
        self._addresses = [buffers.word(number, "ptr") for number in numbers]
        self.sizes = {name: stage_field(record, name) for name in GEOMETRY}
        self.movers: dict[tuple[int, bool], Function] = {}

    def slot(self, input: Value) -> int:
        return self._inputs.index(input)

    def check_bit(self, index: int) -> Reg:
        return self._record.word(len(STAGE) + 2 * len(self._types) + index)

    def load_uniform(self, value: Value) -> Reg | None:
        if value.op is not Op.INPUT:
            return None
        return self._addresses[self.slot(value)].load(llvm_type(value.type))

    def items(self, slot: int, start: Reg, readable: Reg | None = None) -> Items:
        type = self._types[slot]
        return Items(self._addresses[slot].at(byte_offset(start, type)), type, self._isa, readable)

    def row(self, slot: int, start: Reg, length: Reg) -> Items:
        """Dense, by way of a buffer on the stack if the array has gaps."""
        if not self._strided[slot]:
            return self.items(slot, start, self.sizes["slabs"] * self.sizes["extent"] - start)
        buffer = start.code.stack(llvm_type(self._types[slot]), SUM_LENGTH)
        if slot < len(self._inputs):
            buffer = self._move(slot, start, length, buffer)
        return Items(buffer, self._types[slot], self._isa, length)

    def finish_row(self, slot: int, start: Reg, length: Reg, row: Items) -> None:
        if self._strided[slot]:
            self._move(slot, start, length, row.address)

    def _move(self, slot: int, start: Reg, length: Reg, buffer: Reg) -> Reg:
        kind = (self._types[slot].itemsize, slot < len(self._inputs))
        function = self.movers.setdefault(kind, mover(*kind))
        walk = self._record.word(len(STAGE) + 2 * slot + 1, "ptr")
        return start.code.call(
            "ptr", function.name, walk, self._addresses[slot], start, length, buffer
        )


class Table:
    """One value for each group of a tile, padded so that whole vectors always fit."""

    def __init__(self, code: Function, type: Type, by_column: bool) -> None:
        self._type, self._stored = type, U8 if type == BOOL else type
        self._address = code.stack(
            llvm_type(self._stored), (MAX_TILE_COLUMNS if by_column else MAX_TILE_ROWS) + STEP
        )

    def load(self, index: Reg, lanes: int) -> Reg:
        stored = self._address.at(index, llvm_type(self._stored)).load(
            llvm_type(self._stored, lanes)
        )
        return stored.to("trunc", llvm_type(self._type, lanes))

    def store(self, index: Reg, lanes: int, register: Reg) -> None:
        stored = register.to("zext", llvm_type(self._stored, lanes))
        # Otherwise a running extreme becomes a masked store, which some processors are slow at.
        address = self._address.at(index, llvm_type(self._stored))
        register.code.do(f"store volatile {stored}, {address}, align 1")
