"""The loops of a move. A box is slabs of rows, whose elements are adjacent in both arrays."""

from math import prod
from typing import NamedTuple

from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.layer_kernel import LayerKernel, counting, most_lanes, power_within
from samebits.compiler.ir import Reg, Variable
from samebits.compiler.layers.schedule import Move
from samebits.compiler.layers.tables import INDEX
from samebits.compiler.lowering import llvm_type
from samebits.formula.graph import Graph
from samebits.formula.op import Op

TILE = 8192  # elements
# Followed by a length and two strides for the rows, and for each further axis.
_SIZES = ("offset", "length", "strips", "tile_rows", "bands", "further_axes")


class MoveKernel(NamedTuple):
    graph: Graph
    lanes: int  # no row is shorter

    def ir(self, name: str, isa: Isa) -> str:
        return str(_Writer(name, self, isa).code)


def tiled(move: Move, isa: Isa) -> tuple[MoveKernel, int, int, list[int]]:
    """The kernel, its tiles, the elements in one of them, and the sizes for its record."""
    graph, axes, length = move.graph, list(move.axes), 1
    sizes = [value.type.itemsize for value in (*graph.inputs, *graph.outputs) if value.level]
    if axes and axes[0][1:] == (sizes[-1] if INDEX in graph.inputs else sizes[0], sizes[-1]):
        length = axes.pop(0)[0]
    rows, *further = axes or [(1, 0, 0)]
    strips, tile_rows = max(length // TILE, 1), min(max(TILE // length, 1), rows[0])
    bands = -(-rows[0] // tile_rows)
    # Two vectors at a time would keep a table in registers, and AVX2 has too few.
    looks_up = any(step.op is Op.LOOKUP for step in graph.steps)
    most = 32 if looks_up and not isa.has("avx512vbmi") else 64
    kernel = MoveKernel(graph, min(most_lanes(graph), power_within(length), most))
    words = [move.target.offset, length, strips, tile_rows, bands, len(further)]
    words += (word for axis in (rows, *further) for word in axis)
    tiles = strips * bands * prod(axis[0] for axis in further)
    return kernel, tiles, tile_rows * length // strips, words


class _Writer(LayerKernel):
    def __init__(self, name: str, spec: MoveKernel, isa: Isa) -> None:
        super().__init__(name, spec.graph, isa)
        code, self.lanes = self.code, spec.lanes
        for index, check in enumerate(self.graph.checks):
            with code.when(~self.uniforms[check]):
                code.finish(code.literal(1 << index))
        if self.graph.outputs:
            self.vectors = self.splats(self.lanes)
            with code.range(self.first, self.end) as number:
                self.tile(number)
        code.finish(code.literal(0))

    def tile(self, number: Reg) -> None:
        code, axes = self.code, self.sizes.at(len(_SIZES), "i64")
        offset, length, strips, tile_rows, bands, further = map(self.sizes.word, range(len(_SIZES)))
        strip, first_row = number % strips, number // strips % bands * tile_rows
        slab, starts = Variable(number // strips // bands), map(Variable, (code.literal(0), offset))
        source, target = starts
        with code.range(3, further * 3 + 3, 3) as at:
            index = slab.get() % axes.word(at)
            slab.set(slab.get() // axes.word(at))
            for which, start in enumerate((source, target), 1):
                start.set(start.get() + index * axes.word(at + which))
        rows, source_stride, target_stride = map(axes.word, range(3))
        first, last = length * strip // strips, length * (strip + 1) // strips - self.lanes
        with code.range(first_row, (first_row + tile_rows).at_most(rows)) as row:
            self.row(
                source.get() + row * source_stride, target.get() + row * target_stride, first, last
            )

    def row(self, source: Reg, target: Reg, first: Reg, last: Reg) -> None:
        """The last vector overlaps the others. It is read first, as the move may be in place."""
        (result,), lanes = self.graph.outputs, self.lanes
        tensors = [value for value in self.graph.inputs if value.level and value is not INDEX]

        def load(at: Reg) -> list[Reg]:
            items = (self.address(x).at(source).at(at, llvm_type(x.type)) for x in tensors)
            return [
                own.load(llvm_type(x.type, lanes)) for own, x in zip(items, tensors, strict=True)
            ]

        ends, position = load(last), Variable(first)
        with self.code.loop() as leave_if:
            at = position.get().at_most(last)
            is_last = at.equals(last)
            loaded = (is_last.choose(*pair) for pair in zip(ends, load(at), strict=True))
            known = dict(zip(tensors, loaded, strict=True)) | {INDEX: counting(at, range(lanes))}
            vector = self.lowering(lanes, self.vectors | known)[result]
            self.target.at(target).at(at, llvm_type(result.type)).store(vector)
            leave_if(is_last)
            position.set(at + lanes)
