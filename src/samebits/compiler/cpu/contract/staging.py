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

    def ir(self, name: str, isa: Isa) -> str:
        """`name`(layer record, task, x, the first channel, scratch)."""
        code = Function(name, "void", "ptr", "ptr", "ptr", "i64", "ptr")
        layer, task = Row(code.args[0], LAYER), Row(code.args[1], TASK)
        x, first_channel, scratch = code.args[2:]
        width, channels, pitch = layer["staged_width"], layer["staged_channels"], layer["channels"]
        left = (task["column"] * -1).at_least(0).at_most(width)
        right = (layer["width"] - task["column"]).at_least(left).at_most(width)
        # Whole pixels lie side by side, so they make one run.
        is_whole = channels.equals(pitch)
        runs = is_whole.choose(code.literal(1), right - left)
        run = is_whole.choose((right - left) * channels, channels)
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
                with code.range(0, runs) as number:
                    target = row.at((left + number) * channels, item)
                    self._copy(target, x, start + number * pitch, run, size)
                fill(row, right, width)
        code.finish()
        return str(code)

    def _copy(self, target: Reg, x: Reg, start: Reg, count: Reg, size: Reg) -> None:
        code = target.code

        def move(at: Reg, lanes: int) -> None:
            codes = x.at(start + at, llvm_type(self.source)).load(llvm_type(self.source, lanes))
            if flips(self.source, self.staged):
                codes = codes.apply("xor", splat(code.literal(-128, "i8"), lanes))
            widening = "sext" if self.source.kind == "i" else "zext"
            staged = codes.to(widening, llvm_type(self.staged, lanes))
            target.at(at, llvm_type(self.staged)).store(staged)

        # A vector may read past the run, but not past the end of x.
        in_vectors = count.at_most(size - start & -self.lanes)
        with code.range(0, in_vectors, self.lanes) as at:
            move(at, self.lanes)
        with code.range(in_vectors, count) as at:
            move(at, 1)
