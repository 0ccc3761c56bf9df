"""The loops of a contraction, for every instruction set.

A task stages a rectangle of the image, and then takes a block of channels at a time over its
pixels. A tile of some pixels by one block stays in registers from the bias to the codes.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from samebits.compiler.cpu.contract.dots import Dot, word_dot
from samebits.compiler.cpu.contract.epilogue import Epilogue
from samebits.compiler.cpu.contract.records import (
    BLOCK,
    LAYER,
    PIXEL,
    RESULT,
    SCRATCH,
    TASK,
    Row,
    X,
)
from samebits.compiler.cpu.contract.staging import flips
from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.memory import Items, Span
from samebits.compiler.ir import Function, Reg, Variable
from samebits.compiler.lowering import joined, llvm_type, shuffle, splat
from samebits.formula.types import I16, I32, Type

Tile = list[list[Variable]]  # by pixel, then by vector


class Shape(NamedTuple):
    """Of a tile."""

    dot: Dot
    pixels: int
    vectors: int
    depthwise: bool = False  # each lane reads its own channel of x, two taps at a time

    @property
    def width(self) -> int:
        return self.vectors * self.dot.lanes

    @property
    def order(self) -> list[int]:
        """The channel in each lane. x86 interleaves within each 128 bits of a register."""
        if not self.depthwise:
            return list(range(self.width))
        return sorted(range(self.width), key=lambda channel: channel & 4)


class Direct(NamedTuple):
    shape: Shape
    epilogue: Epilogue
    source: Type  # of x
    total: Type  # that the products are summed in
    is_partial: bool  # a block has fewer channels than lanes
    has_loose: bool  # some pairs of products are taken apart from the rest
    loose_saturate: bool
    has_classes: bool  # of pixels, each with its own start

    def ir(self, name: str, isa: Isa) -> str:
        writer = Writer(name, self, isa)
        for _ in writer.blocks():
            first, end = writer.block["first"], writer.block["end"]
            offsets, weights = writer.layer.pointer("offsets"), writer.layer.pointer("weights")
            for pixels in writer.pixels(self.shape.pixels):
                sources = [writer.scratch.at(pixel["staged"]) for pixel in pixels]
                tile = [writer.starts(pixel, self.total) for pixel in pixels]
                with writer.code.range(first, end) as step:
                    writer.step(tile, sources, offsets, weights, step)
                writer.finish(tile, sources, [pixel["result"] for pixel in pixels])
        return writer.module()


class Writer:
    layer: Row
    task: Row
    block: Row

    def __init__(self, name: str, spec: Direct, isa: Isa) -> None:
        self.spec, self.shape, self.isa = spec, spec.shape, isa
        self.code = Function(name, "i64", "ptr", "ptr", "i64", "i64", attributes=_WIDE)
        self.layer, self.buffers = Row(self.code.args[0], LAYER), self.code.args[1]
        self.scratch = self.buffers.word(SCRATCH, "ptr")
        self.words = word_dot(isa, spec.shape.dot.lanes)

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
                self.result = self.buffers.word(RESULT, "ptr").at(corner, type)
                yield is_new

    def pixels(self, count: int) -> Iterator[list[Row]]:
        """Yields inside the loop over a task's pixels. The last is repeated to fill a tile."""
        table = self.layer.pointer("pixels")
        with self.code.range(0, self.layer["pixel_count"], count) as first:
            row = Row(table, PIXEL, first)
            yield [row.next(index) for index in range(count)]

    def starts(self, pixel: Row, total: Type) -> list[Variable]:
        """Where the sums are int64, the bias is added after the products, in `finish`."""
        vector = llvm_type(total, self.shape.dot.lanes)
        if self.spec.epilogue.sums.type != I32:
            zero = self.code.literal("zeroinitializer", vector)
            return [Variable(zero) for _ in range(self.shape.vectors)]
        starts = self._start_column
        if self.spec.has_classes:
            starts = starts.at(
                self.layer.pointer("classes").word(self.task["pixel"] + pixel["number"])
            )
        return [Variable(starts.at(v, vector).load(vector)) for v in range(self.shape.vectors)]

    @property
    def _start_column(self) -> Reg:
        return self.columns.at(self.spec.epilogue.offset(None, self.shape.width))

    def step(
        self, tile: Tile, sources: Sequence[Reg], offsets: Reg, weights: Reg, step: Reg
    ) -> None:
        if self.shape.depthwise:
            self._pair_step(tile, sources, offsets, weights, step, saturates=False)
        else:
            offset = offsets.word(step)
            self.multiply(tile, [source.at(offset) for source in sources], weights, step)

    def multiply(self, tile: Tile, sources: Sequence[Reg], weights: Reg, step: Reg) -> None:
        """Adds a few items of each pixel times those of each channel."""
        dot = self.shape.dot
        vectors = self._weights(dot, weights, step)
        for totals, source in zip(tile, sources, strict=True):
            x = splat(source.load("i32"), dot.lanes)
            for total, w in zip(totals, vectors, strict=True):
                total.set(dot(total.get(), x, w))

    def _weights(self, dot: Dot, weights: Reg, step: Reg) -> list[Reg]:
        vector, count = llvm_type(dot.w, dot.lanes * dot.depth), self.shape.vectors
        first = weights.at(step, f"[{count} x {vector}]")
        return [dot.weights(first.at(index, vector)) for index in range(count)]

    def _pair_step(
        self,
        tile: Tile,
        sources: Sequence[Reg],
        offsets: Reg,
        weights: Reg,
        step: Reg,
        *,
        saturates: bool,
    ) -> None:
        """Adds the products of two codes that may lie anywhere."""
        places = [offsets.at(step, "[2 x i64]").word(index) for index in (0, 1)]
        vectors = self._weights(self.words, weights, step)
        for totals, source in zip(tile, sources, strict=True):
            pairs = self._pairs(*(source.at(place) for place in places))
            for total, x, w in zip(totals, pairs, vectors, strict=True):
                if not saturates:
                    total.set(self.words(total.get(), x, w))
                    continue
                both = self.words.products(x, w)
                for bound, end in (("smin", 2**15 - 1), ("smax", -(2**15))):
                    both = self.code.call(
                        both.type, f"llvm.{bound}", both, f"{both.type} splat (i32 {end})"
                    )
                total.set(total.get() + both)

    def _pairs(self, first: Reg, second: Reg) -> list[Reg]:
        """For each vector of a tile's row, two codes in each lane."""
        shape, staged, lanes = self.shape, self.shape.dot.x, self.shape.dot.lanes
        if shape.depthwise:
            both = joined([own.load(llvm_type(I16, shape.width)) for own in (first, second)], I16)
            picks = [channel + half for channel in shape.order for half in (0, shape.width)]
            return [shuffle(both, I16, picks[at : at + 2 * lanes]) for at in (0, 2 * lanes)]
        # Each is broadcast from where it falls in its own half of a word, so a blend joins them.
        low, high = (
            splat(own.load("i32"), lanes).to("bitcast", llvm_type(I16, 2 * lanes))
            for own in (first, second.at(-2))
        )
        pair = shuffle(
            joined([low, high], I16), I16, [i + i % 2 * 2 * lanes for i in range(2 * lanes)]
        )
        if staged.itemsize == 1:
            codes = pair.to("trunc", llvm_type(staged, 2 * lanes))
            if flips(self.spec.source, staged):
                codes = codes.apply("xor", "splat (i8 -128)")
            pair = codes.to("sext" if self.spec.source.kind == "i" else "zext", pair.type)
        return [pair] * shape.vectors

    def finish(self, tile: Tile, sources: Sequence[Reg], results: Sequence[Reg]) -> None:
        """Adds the loose pairs, applies the formula, and stores a row at each of `results`."""
        spec, shape, epilogue = self.spec, self.shape, self.spec.epilogue
        if spec.has_loose:
            offsets, weights = (
                self.layer.pointer(f"loose_{own}") for own in ("offsets", "weights")
            )
            with self.code.range(self.block["first_loose"], self.block["end_loose"]) as step:
                self._pair_step(
                    tile, sources, offsets, weights, step, saturates=spec.loose_saturate
                )
        rows = [joined([total.get() for total in totals], spec.total) for totals in tile]
        if epilogue.sums.type != I32:
            wide = llvm_type(epilogue.sums.type, shape.width)
            rows = [row.to("sext", wide) + self._start_column.load(wide) for row in rows]
        together, type = max(4 // shape.vectors, 1), epilogue.result.type
        in_order = [shape.order.index(channel) for channel in range(shape.width)]
        span = Span(
            self.code.literal(0), shape.width, self.block["count"] if spec.is_partial else None
        )
        for at in range(0, len(rows), together):
            codes = epilogue.apply(rows[at : at + together], self.columns, self.isa)
            for row, result in zip(codes, results[at:], strict=False):
                target = Items(self.result.at(result, llvm_type(type)), type, self.isa)
                target.store(span, shuffle(row, type, in_order))


# Without it, LLVM may split 512-bit vectors on the processors that prefer 256.
_WIDE = '"min-legal-vector-width"="512"'
