"""Copies the part of an image that a task reads into its thread's scratch memory.

There it is padded, and in the type that the dot product takes, so the loops that multiply have no
edges to mind.
"""

from typing import NamedTuple

from samebits.compiler.cpu.contract.records import LAYER, TASK, Row
from samebits.compiler.cpu.isa import Isa
from samebits.compiler.ir import Function, Reg
from samebits.compiler.lowering import llvm_type, splat
from samebits.formula.types import Type

SLACK = 256  # bytes after the staged items that may be written, or read for a weight of 0


def flips(source: Type, staged: Type) -> bool:
    """Whether codes change between int8 and uint8, which moves them by 128."""
    return source.itemsize == staged.itemsize and source != staged


class Stager(NamedTuple):
    source: Type
    staged: Type
    lanes: int
    is_one_vector: bool  # of each pixel is what is staged

    def ir(self, name: str, isa: Isa) -> str:
        """`name`(layer record, task, x, the first channel, scratch)."""
        code = Function(name, "void", "ptr", "ptr", "ptr", "i64", "ptr")
        layer, task = Row(code.args[0], LAYER), Row(code.args[1], TASK)
        x, first_channel, scratch = code.args[2:]
        width, channels, pitch = layer["staged_width"], layer["staged_channels"], layer["channels"]
        left = (task["column"] * -1).at_least(0).at_most(width)
        right = (layer["width"] - task["column"]).at_least(left).at_most(width)
        item, size = llvm_type(self.staged), layer["size"]
        filler = splat(layer["filler"].to("trunc", item), self.lanes)

        def fill(row: Reg, start: Reg, stop: Reg) -> None:
            with code.range(start * channels, stop * channels, self.lanes) as at:
                row.at(at, item).store(filler)

        # Each write may run over its end, so they go in order.
        with code.range(0, layer["staged_height"]) as index:
            row, source_row = scratch.at(index * width * channels, item), task["row"] + index
            is_inside = (source_row >= 0) & (source_row < layer["height"]) & (right > left)
            fill(row, code.literal(0), is_inside.choose(left, width))
            with code.when(is_inside):
                pixel = source_row * layer["width"] + task["column"] + left
                start = task["image"] + pixel * pitch + first_channel
                source, target = x.at(start, llvm_type(self.source)), row.at(left * channels, item)
                if self.is_one_vector:
                    with code.range(0, right - left) as at:
                        self._move(source, at * pitch, target, at * self.lanes, self.lanes)
                else:
                    self._copy(source, target, right - left, channels, pitch, size - start)
                fill(row, right, width)
        code.finish()
        return str(code)

    def _copy(
        self, source: Reg, target: Reg, pixels: Reg, channels: Reg, pitch: Reg, readable: Reg
    ) -> None:
        # Whole pixels lie side by side, so they make one run.
        code, is_whole = source.code, channels.equals(pitch)
        length = is_whole.choose(pixels * channels, channels)
        with code.range(0, is_whole.choose(code.literal(1), pixels)) as run:
            # A vector may read past the run, but not past the end of x.
            in_vectors = length.at_most(readable - run * pitch & -self.lanes)
            for start, stop, lanes in ((0, in_vectors, self.lanes), (in_vectors, length, 1)):
                with code.range(start, stop, lanes) as at:
                    self._move(source, run * pitch + at, target, run * channels + at, lanes)

    def _move(self, source: Reg, index: Reg, target: Reg, place: Reg, lanes: int) -> None:
        codes = source.at(index, llvm_type(self.source)).load(llvm_type(self.source, lanes))
        if flips(self.source, self.staged):
            codes = codes.apply("xor", splat(source.code.literal(-128, "i8"), lanes))
        staged = codes.to(
            "sext" if self.source.kind == "i" else "zext", llvm_type(self.staged, lanes)
        )
        target.at(place, llvm_type(self.staged)).store(staged)
