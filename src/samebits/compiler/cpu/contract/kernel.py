"""The loops of a contraction, for every instruction set.

A task stages a rectangle of the image, and then takes a block of channels at a time over its
pixels. A tile of some pixels by one block stays in registers from the bias to the codes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from samebits.compiler.cpu.contract.dots import Dot, word_dots
from samebits.compiler.cpu.contract.epilogue import Epilogue, Lanes
from samebits.compiler.cpu.contract.records import (
    BLOCK,
    LAYER,
    PIXEL,
    RESULT,
    SCRATCH,
    TASK,
    Row,
    X,
    kernel_function,
)
from samebits.compiler.cpu.contract.staging import flips
from samebits.compiler.cpu.isa import Isa
from samebits.compiler.ir import Reg, Variable
from samebits.compiler.lowering import joined, llvm_type, shuffle, splat
from samebits.formula.types import I16, Type

Tile = list[list[Variable]]  # by pixel, then by vector


class Shape(NamedTuple):
    """Of a tile."""

    dot: Dot
    pixels: int
    vectors: int

    @property
    def width(self) -> int:
        return self.vectors * self.dot.lanes

    @property
    def lanes(self) -> int:
        """That the formula is computed on, which are a power of two."""
        return 1 << (self.width - 1).bit_length()


class Direct(NamedTuple):
    shape: Shape
    epilogue: Epilogue
    source: Type  # of x
    is_partial: bool  # a block has fewer channels than lanes
    has_loose: bool  # some pairs of products are taken apart from the rest
    loose_saturate: bool
    loose_are_words: bool  # whose halves are staged side by side, so one load serves
    has_classes: bool  # of pixels, each with its own start

    def ir(self, name: str, isa: Isa) -> str:
        writer = Writer(name, self, isa)
        for _ in writer.blocks():
            first, end = writer.block["first"], writer.block["end"]
            offsets, weights = writer.layer.pointer("offsets"), writer.layer.pointer("weights")
            for pixels in writer.pixels(self.shape.pixels):
                sources = [writer.scratch.at(pixel["staged"]) for pixel in pixels]
                tile = [writer.starts(pixel) for pixel in pixels]
                with writer.steps(first, end) as step:
                    offset = offsets.word(step)
                    writer.multiply(tile, [own.at(offset) for own in sources], weights, step)
                writer.finish(tile, sources, [pixel["result"] for pixel in pixels])
        return writer.module()


class Writer:
    layer: Row
    task: Row
    block: Row

    def __init__(self, name: str, spec: Direct, isa: Isa) -> None:
        self.spec, self.shape, self.isa = spec, spec.shape, isa
        self.code = kernel_function(name)
        self.layer, self.buffers = Row(self.code.args[0], LAYER), self.code.args[1]
        self.scratch = self.buffers.word(SCRATCH, "ptr")
        self.words = next(own for own in word_dots(isa) if own.lanes == spec.shape.dot.lanes)

    def module(self) -> str:
        self.code.finish(self.code.literal(0))
        declarations = {self.shape.dot.declaration, self.words.declaration}
        return "".join(sorted(declarations)) + str(self.code)

    def blocks(self) -> Iterator[Reg]:
        """Yields inside the loop over each task's blocks, with whether x was just staged."""
        code, layer, type = self.code, self.layer, llvm_type(self.spec.epilogue.result.type)
        with code.range(*code.args[2:]) as number:
            self.task = task = Row(layer.pointer("tasks"), TASK, number)
            staged = Variable(code.literal(-1))
            with code.range(task["first_block"], task["end_block"]) as index:
                self.block = block = Row(layer.pointer("blocks"), BLOCK, index)
                is_new = staged.get().differs(block["source"])
                with code.when(is_new):
                    staged.set(block["source"])
                    where = (self.buffers.word(X, "ptr"), staged.get(), self.scratch)
                    code.call("void", layer.pointer("stage"), layer.address, task.address, *where)
                self.columns = layer.pointer("columns").at(block["column"])
                corner = task["result"] + block["channel"]
                each = self.shape.width * self.shape.dot.depth * self.shape.dot.w.itemsize
                self.ahead = Variable(
                    layer.pointer("weights").at(block["first"] * each + layer["ahead"])
                )
                self.pace = layer["pace"]
                self.result = self.buffers.word(RESULT, "ptr").at(corner, type)
                yield is_new

    def pixels(self, count: int) -> Iterator[list[Row]]:
        """Yields inside the loop over a task's pixels. The last is repeated to fill a tile."""
        table = self.layer.pointer("pixels")
        with self.code.range(0, self.layer["pixel_count"], count) as first:
            row = Row(table, PIXEL, first)
            yield [row.next(index) for index in range(count)]

    @contextmanager
    def steps(self, first: Reg, end: Reg) -> Iterator[Reg]:
        """A loop that runs at least once, which spares each tile a test and a copy of its sums."""
        step = Variable(first)
        with self.code.loop() as leave_if:
            yield step.get()
            step.set(step.get() + 1)
            leave_if(step.get() >= end)

    def starts(self, pixel: Row) -> list[Variable]:
        shape, epilogue = self.shape, self.spec.epilogue
        starts = self.columns.at(epilogue.offset(None, shape.lanes))
        if self.spec.has_classes:
            starts = starts.at(
                self.layer.pointer("classes").word(self.task["pixel"] + pixel["number"])
            )
        vector = llvm_type(epilogue.sums.type, shape.dot.lanes)
        return [Variable(starts.at(index, vector).load(vector)) for index in range(shape.vectors)]

    def multiply(self, tile: Tile, sources: Sequence[Reg], weights: Reg, step: Reg) -> None:
        """Adds a few items of each pixel times those of each channel."""
        dot = self.shape.dot
        vectors = self._weights(dot, weights, step, self.shape.vectors)
        if self.shape.pixels > 1:
            # The weights that come next are fetched a little at each step.
            self.code.call("void", "llvm.prefetch.p0", self.ahead.get(), "i32 0", "i32 2", "i32 1")
            self.ahead.set(self.ahead.get().at(self.pace))
        for totals, source in zip(tile, sources, strict=True):
            x = splat(source.load("i32"), dot.lanes)
            for total, w in zip(totals, vectors, strict=True):
                total.set(dot(total.get(), x, w))

    def _weights(self, dot: Dot, weights: Reg, step: Reg, count: int) -> list[Reg]:
        vector = llvm_type(dot.w, dot.lanes * dot.depth)
        first = weights.at(step, f"[{count} x {vector}]")
        return [dot.weights(first.at(index, vector)) for index in range(count)]

    def _add_loose(self, tile: Tile, sources: Sequence[Reg]) -> None:
        """Each vector has steps of its own, as a pair is seldom loose in two channels."""
        offsets, weights, bounds = (
            self.layer.pointer(f"loose_{own}") for own in ("offsets", "weights", "bounds")
        )
        bounds = bounds.at(self.block["vector"], "i64")
        for index, totals in enumerate(zip(*tile, strict=True)):
            with self.code.range(bounds.word(index), bounds.word(index + 1)) as step:
                places = [offsets.at(step, "[2 x i64]").word(own) for own in (0, 1)]
                if self.spec.loose_are_words:
                    places[1] = places[0] + 2
                (w,) = self._weights(self.words, weights, step, 1)
                for total, source in zip(totals, sources, strict=True):
                    x = self._pair(*map(source.at, places))
                    total.set(self.words(total.get(), x, w, saturate=self.spec.loose_saturate))

    def _pair(self, first: Reg, second: Reg) -> Reg:
        """Two raw codes as int16, in every lane."""
        staged, lanes = self.shape.dot.x, self.shape.dot.lanes
        # Each is broadcast from where it falls in its own half of a word, so a blend joins them.
        halves = [
            splat(own.load("i32"), lanes).to("bitcast", llvm_type(I16, 2 * lanes))
            for own in (first, second.at(-2))
        ]
        pair = shuffle(joined(halves, I16), I16, [i + i % 2 * 2 * lanes for i in range(2 * lanes)])
        if staged == I16:
            return pair
        codes = pair.to("trunc", llvm_type(staged, 2 * lanes))
        if flips(self.spec.source, staged):
            codes = codes.apply("xor", "splat (i8 -128)")
        return codes.to("sext" if self.spec.source.kind == "i" else "zext", pair.type)

    def finish(self, tile: Tile, sources: Sequence[Reg], results: Sequence[Reg]) -> None:
        """Adds the loose pairs, applies the formula, and stores a row at each of `results`."""
        shape, epilogue = self.shape, self.spec.epilogue
        if self.spec.has_loose:
            self._add_loose(tile, sources)
        vectors = shape.lanes // shape.dot.lanes
        rows = [
            joined([own.get() for own in (row * 2)[:vectors]], epilogue.sums.type) for row in tile
        ]
        targets = [self.result.at(own, llvm_type(epilogue.result.type)) for own in results]
        count = self.block["count"] if self.spec.is_partial else shape.width
        lanes = Lanes(list(range(shape.lanes)), shape.dot.lanes, count)
        epilogue.write(rows, targets, self.columns, lanes, self.isa)
