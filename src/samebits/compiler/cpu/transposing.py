"""Transposes dense matrices, as between images with their channels first and last."""

from typing import NamedTuple

from samebits.compiler.cpu.chain import Link, Place
from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.work import Step
from samebits.compiler.ir import Function, Reg
from samebits.compiler.lowering import joined, llvm_type, shuffle
from samebits.formula.types import Type

_PIECES = 64  # in a tile, which is a strip of the longer side
_TILES_PER_THREAD = 2


def transposition(
    source: Place, target: Place, type: Type, shape: tuple[int, int, int], threads: int
) -> Link:
    """From [matrix, row, column] to [matrix, column, row]."""
    count, rows, columns = shape
    side = 16 // type.itemsize
    kernel = _Transposer(type, min(rows, side), min(columns, side), side)
    pieces = -(-rows // kernel.rows) * -(-columns // kernel.columns)
    tiles = -(-pieces // _PIECES)
    step = Step(kernel, count * tiles, 1, False, [rows, columns, tiles, pieces])
    team = max(min(threads, step.tiles // _TILES_PER_THREAD), 1)
    return Link(step, (source, target), team, cycles=count * pieces * 50)


class _Transposer(NamedTuple):
    """A piece has so many rows and columns. With fewer than `side`, they are the whole matrix's."""

    type: Type
    rows: int
    columns: int
    side: int

    def ir(self, name: str, isa: Isa) -> str:
        code, item = Function(name, "i64", "ptr", "ptr", "i64", "i64"), llvm_type(self.type)
        rows, columns, tiles, pieces = (code.args[0].word(index) for index in range(4, 8))
        down, across = (
            (rows + self.rows - 1) // self.rows,
            (columns + self.columns - 1) // self.columns,
        )
        with code.range(*code.args[2:]) as tile:
            matrix, first = tile // tiles * rows * columns, tile % tiles * _PIECES
            source, target = (code.args[1].word(index, "ptr").at(matrix, item) for index in (0, 1))
            with code.range(first, (first + _PIECES).at_most(pieces)) as piece:
                # Along the shorter side first. The last piece of a side overlaps the one before.
                is_wide, shorter = down < across, down.at_most(across)
                slow, fast = piece // shorter, piece % shorter
                row = (is_wide.choose(fast, slow) * self.rows).at_most(rows - self.rows)
                column = (is_wide.choose(slow, fast) * self.columns).at_most(columns - self.columns)
                corner = source.at(row * columns + column, item)
                vector = llvm_type(self.type, self.columns)
                lines = [corner.at(columns * own, item).load(vector) for own in range(self.rows)]
                self._store(lines, target.at(column * rows + row, item), rows)
        code.finish(code.literal(0))
        return str(code)

    def _store(self, lines: list[Reg], corner: Reg, pitch: Reg) -> None:
        type, side = self.type, self.side
        if self.rows == self.columns == side:
            # Interleaving the two halves of the lines, again and again, transposes them.
            picks = [lane + half for lane in range(side) for half in (0, side)]
            for _ in range(side.bit_length() - 1):
                pairs = [
                    joined(pair, type) for pair in zip(lines, lines[side // 2 :], strict=False)
                ]
                lines = [
                    shuffle(own, type, picks[at : at + side]) for own in pairs for at in (0, side)
                ]
        else:
            whole = joined((lines * 2)[: 1 << (self.rows - 1).bit_length()], type)
            picks = [
                row * self.columns + at for at in range(self.columns) for row in range(self.rows)
            ]
            length = side if self.rows == side else len(picks)
            lines = [
                shuffle(whole, type, picks[at : at + length]) for at in range(0, len(picks), length)
            ]
        for index, line in enumerate(lines):
            corner.at(pitch * index, llvm_type(type)).store(line)
