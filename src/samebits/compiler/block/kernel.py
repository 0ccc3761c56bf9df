"""What a kernel does for a block in each lane. A target supplies the lanes, and the addresses."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from samebits.compiler.block.moving import QUAD, Blocks, move_quads, move_singly
from samebits.compiler.block.problem import EARLIER, Stage, arrays
from samebits.compiler.block.scope import Nest, Scope, Table
from samebits.compiler.ir import Reg, Variable
from samebits.formula.graph import Graph
from samebits.formula.loops import ROW_LENGTH, items_per_entry, unbound
from samebits.formula.op import Op
from samebits.formula.types import U8


class Outline(NamedTuple):
    """All of a stage that a kernel is specialised on. The tuples cover `arrays(graph)`."""

    graph: Graph
    adjacent: tuple[bool, ...]
    walk_axes: tuple[int, ...]

    @staticmethod
    def of(stage: Stage) -> "Outline":
        pairs = zip(arrays(stage.graph), stage.places, strict=True)
        adjacent = tuple(place.step == value.type.itemsize for value, place in pairs)
        return Outline(stage.graph, adjacent, tuple(len(place.walk) for place in stage.places))

    @property
    def word_count(self) -> int:
        return 3 + sum(1 + 2 * axes for axes in self.walk_axes)


class Target(NamedTuple):
    lanes: int
    width: int  # the 32-bit lanes of one register
    converts_float16: bool = True
    needs_alignment: bool = False  # to move a vector


class Kernel:
    def __init__(
        self, outline: Outline, target: Target, words: Iterator[Reg], addresses: Sequence[Reg]
    ) -> None:
        """`words` are a stage's, and `addresses` its arrays'."""
        self.outline, self.target, self.addresses = outline, target, addresses
        self.count, self.rounds, self.row_length = next(words), next(words), next(words)
        self.places = [[next(words) for _ in range(1 + 2 * axes)] for axes in outline.walk_axes]

    def run(self, first: Reg) -> Reg:
        """On the blocks from `first` on. Gives a bit for each check that one of them fails."""
        code, graph, lanes = first.code, self.outline.graph, self.target.lanes
        needs = unbound(graph.outputs + graph.checks)
        nest = Nest(code, lanes, self.target.converts_float16, needs)
        failed, values = Variable(code.literal(0)), arrays(graph)
        with code.range(0, self.rounds) as earlier:
            blocks = self.blocks(first, earlier)
            for field in (step for step in graph.steps if step.op is Op.FIELD):
                slot, start = values.index(field.args[0]), int(field.args[2].number)
                self._move(slot, blocks[slot], start, nest.table(field), reads=True)

            numbers = {ROW_LENGTH: self.row_length, EARLIER: earlier}
            scope = Scope(nest, {value: own.to("trunc", "i32") for value, own in numbers.items()})
            scope.prepare(graph.outputs + graph.checks)
            for bit, check in enumerate(graph.checks):
                holds = nest.everywhere(scope.lowering[check])
                failed.set(failed.get() | holds.choose(code.literal(0), 1 << bit))

            for slot, whole in enumerate(graph.outputs, len(values) - len(graph.outputs)):
                start = 0
                for entries in whole.args:
                    self._move(slot, blocks[slot], start, table := nest.table(entries), reads=False)
                    start += table.count * items_per_entry(entries, whole.type)
        return failed.get()

    def blocks(self, first: Reg, earlier: Reg) -> list[Blocks]:
        """Lanes past the end repeat the last block, so they need no masks."""
        code, lanes = first.code, self.target.lanes
        tables = [code.stack("i64", lanes) for _ in self.places]
        with code.range(0, lanes) as lane:
            number = (first + lane).at_most(self.count - 1) + earlier * self.count
            for offsets, (_, *walk) in zip(tables, self.places, strict=True):
                offset, rest = code.literal(0), number
                for length, stride in zip(walk[:-2:2], walk[1:-2:2], strict=True):
                    offset, rest = offset + rest % length * stride, rest // length
                offsets.at(lane, "i64").store(offset + rest * walk[-1], 8)
        own = zip(self.addresses, tables, self.places, arrays(self.outline.graph), strict=True)
        return [
            Blocks(address, offsets, place[0], value.type, self.target.converts_float16)
            for address, offsets, place, value in own
        ]

    def _move(self, slot: int, blocks: Blocks, start: int, table: Table, *, reads: bool) -> None:
        adjacent, target = self.outline.adjacent[slot], self.target
        has_quads = adjacent and table.count % QUAD == 0 and table.type.itemsize == 4
        if not has_quads or (target.needs_alignment and blocks.type == U8):
            move_singly(blocks, start, table, adjacent, reads=reads)
        elif not target.needs_alignment:
            move_quads(blocks, start, table, target.width, 1, reads=reads)
        else:
            size = min(QUAD * blocks.type.itemsize, 16)
            address = blocks.start(table.address.code.literal(0)).to("ptrtoint", "i64")
            for is_aligned in address.code.branches((address % size).equals(0)):
                if is_aligned:
                    move_quads(blocks, start, table, target.width, size, reads=reads)
                else:
                    move_singly(blocks, start, table, adjacent, reads=reads)
