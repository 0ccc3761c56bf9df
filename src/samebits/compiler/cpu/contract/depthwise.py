"""Depthwise convolutions, in which each lane has a channel of its own.

A tile is a few neighbours in a row, with every tap written out. Two taps are interleaved for one
multiplication, and neighbours share both that and the loads. Nothing is staged.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product, zip_longest
from typing import NamedTuple

import numpy as np

from samebits.compiler.cpu.chain import Link, Place, team
from samebits.compiler.cpu.contract.dots import Dot, word_dots
from samebits.compiler.cpu.contract.epilogue import Epilogue, Lanes, specialised
from samebits.compiler.cpu.contract.layer import Layer, are_loose, covering
from samebits.compiler.cpu.contract.records import DEPTHWISE, RESULT, Row, X, kernel_function
from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.work import Step, Word
from samebits.compiler.ir import Reg
from samebits.compiler.lowering import joined, llvm_type, shuffle
from samebits.formula.types import I16, I32, U8, Array, Type

MOST_TAPS = 256
_TILE_TAPS = 100  # over all of its pixels, which bounds the size of the code

Tap = tuple[int, int]  # rows and columns from the corner of a window


def _order(dot: Dot) -> list[int]:
    """The channel in each lane. x86 interleaves within each 128 bits of a register."""
    return sorted(range(2 * dot.lanes), key=lambda channel: channel & 4)


class Term(NamedTuple):
    first: Tap
    second: Tap
    saturates: bool


class Depthwise(NamedTuple):
    dot: Dot
    epilogue: Epilogue
    source: Type
    multiplier: int  # filters for each channel of x
    terms: tuple[Term, ...]
    pixels: int
    stride: int  # along a row
    last_column: int  # of a window
    inside: range  # the columns under a tile that are never padding

    def ir(self, name: str, isa: Isa) -> str:
        code = kernel_function(name)
        layer, (buffers, first, end) = Row(code.args[0], DEPTHWISE), code.args[1:]
        parts, per_line, height = layer["parts"], layer["per_line"], layer["result_height"]
        with code.range(first // per_line, (end - 1) // per_line + 1) as line:
            image = buffers.word(X, "ptr").at(
                line // height * layer["image"], llvm_type(self.source)
            )
            row = line % height * layer["stride"] - layer["above"]
            start, stop = (own - line * per_line for own in (first, end))
            with code.range(start.at_least(0), stop.at_most(per_line)) as number:
                number, part = number.apply("lshr", parts), number & (code.literal(1) << parts) - 1
                column = (number * self.pixels).at_most(layer["result_width"] - self.pixels)
                sources = self._sources(layer, image, row, column * self.stride - layer["left"])
                corner = (line * layer["result_width"] + column) * layer["channels"]
                blocks = ((own * layer["blocks"]).apply("lshr", parts) for own in (part, part + 1))
                self._blocks(layer, sources, buffers.word(RESULT, "ptr"), corner, *blocks, isa=isa)
        code.finish(code.literal(0))
        return self.dot.declaration + str(code)

    def _taps(self, term: Term, pixel: int) -> tuple[Tap, ...]:
        """A tap without a weight may lie past the tile, where the one before it serves as well."""
        last = self.last_column + (self.pixels - 1) * self.stride
        return tuple((row, min(at + pixel * self.stride, last)) for row, at in term[:2])

    def _sources(self, layer: Row, image: Reg, top: Reg, left: Reg) -> dict[Tap, Reg]:
        """For each pixel under a tile, where the tile starts in its row: of x, or of padding."""
        item, channels, width = llvm_type(self.source), layer["inputs"], layer["width"]
        padding, sources = layer.pointer("padding"), dict[Tap, Reg]()

        @cache
        def start(row: int) -> Reg:
            own = image.at(((top + row) * width + left) * channels, item)
            return (top + row).apply("icmp ult", layer["height"], "i1").choose(own, padding)

        for term, pixel in product(self.terms, range(self.pixels)):
            for row, column in (tap for tap in self._taps(term, pixel) if tap not in sources):
                sources[row, column] = start(row)
                if column not in self.inside:
                    is_inside = (left + column).apply("icmp ult", width, "i1")
                    sources[row, column] = is_inside.choose(start(row), padding)
        return sources

    def _blocks(
        self,
        layer: Row,
        sources: dict[Tap, Reg],
        result: Reg,
        corner: Reg,
        first: Reg,
        end: Reg,
        *,
        isa: Isa,
    ) -> None:
        width, item = 2 * self.dot.lanes, llvm_type(self.epilogue.result.type)
        channels, inputs = layer["channels"], layer["inputs"]
        pixels = [result.at(corner + channels * pixel, item) for pixel in range(self.pixels)]
        table, each = layer.pointer("columns"), layer["block_bytes"]
        with result.code.range(first, end) as block:
            channel, columns = (block * width).at_most(channels - width), table.at(block * each)
            constants = columns.at(self.epilogue.offset(None, width))
            rows = self._sums(sources, channel // self.multiplier, inputs, constants)
            targets = [pixel.at(channel, item) for pixel in pixels]
            self.epilogue.write(
                rows, targets, columns, Lanes(_order(self.dot), self.dot.lanes, width), isa
            )

    def _sums(
        self, sources: dict[Tap, Reg], channel: Reg, channels: Reg, constants: Reg
    ) -> Iterator[Reg]:
        """Each pixel's, from `constants`: the two vectors that start them, then each term's two."""
        dot, width, vector = self.dot, 2 * self.dot.lanes, llvm_type(I32, self.dot.lanes)
        picks = [own + half for own in _order(self.dot) for half in (0, width)]

        @cache
        def across(column: int) -> Reg:
            # Hidden from LLVM, which would keep an address for each pixel on the stack.
            index = channel + channels * column
            return index.code.value("i64", f'call i64 asm "", "=r,0"({index})')

        @cache
        def codes(tap: Tap) -> Reg:
            address = sources[tap].at(across(tap[1]), llvm_type(self.source))
            own = address.load(llvm_type(self.source, width // self.multiplier))
            own = shuffle(own, self.source, [lane // self.multiplier for lane in range(width)])
            return own.to("sext" if self.source.kind == "i" else "zext", llvm_type(I16, width))

        @cache
        def interleaved(half: int, *taps: Tap) -> Reg:
            return shuffle(joined(list(map(codes, taps)), I16), I16, picks[half * width :][:width])

        def constant(index: int, type: str) -> Reg:
            # Unless it is volatile, LLVM keeps it in a register, and spills what is shared.
            address = constants.at(index, vector)
            return address.code.value(type, f"load volatile {type}, {address}, align 1")

        for pixel in range(self.pixels):
            totals = [constant(half, vector) for half in (0, 1)]
            for index, term in enumerate(self.terms, 1):
                for half in (0, 1):
                    x = interleaved(half, *self._taps(term, pixel))
                    w = constant(2 * index + half, x.type)
                    totals[half] = dot(totals[half], x, w, saturate=term.saturates)
            yield joined(totals, I32)


def link(layer: Layer, x: Place | Array, result: Place, isa: Isa, threads: int) -> Link | None:
    """None if the layer is not one that this kernel takes."""
    fitting = [dot for dot in word_dots(isa) if 2 * dot.lanes <= layer.channels]
    rows, columns, taps = layer.rows, layer.columns, layer.raw.shape[1]
    multiplier = layer.channels // layer.groups
    if not (
        layer.groups == layer.inputs > 1
        and fitting
        and fitting[0].lanes % multiplier == 0
        and taps <= MOST_TAPS
        and layer.total == I32
    ):
        return None
    dot, (terms, weights) = fitting[0], _terms(layer)
    # Each tile costs about as much as one pixel more.
    counts = range(1, min(max(_TILE_TAPS // max(taps, columns.stride), 1), 8, columns.outputs) + 1)
    pixels = min(
        counts, key=lambda count: -(-columns.outputs // count) * (count + 0.8 + count % 2 * 0.1)
    )
    lanes = np.add.outer(covering(layer.channels, 2 * dot.lanes), _order(dot))
    epilogue, table = specialised(layer, layer.start[None], lanes, isa)
    by_term = np.ascontiguousarray(weights[lanes].swapaxes(1, 2))
    table = np.hstack([table, by_term.view(U8).reshape(len(lanes), -1)])

    lines, across = layer.images * rows.outputs, -(-columns.outputs // pixels)
    cycles = lines * across * pixels * len(lanes) * (2 * len(terms) + 3)
    # Tiles are cut along the channels until the threads can share them evenly.
    threads, parts = team(cycles, threads), 0
    while (lines * across << parts) < 8 * threads and 2 << parts <= len(lanes) and threads > 1:
        parts += 1
    span, last = columns.span(pixels), (columns.outputs - pixels) * columns.stride - columns.before
    inside = range(columns.before, min(columns.length - last, span))
    words: dict[str, Word] = {
        "columns": table,
        "block_bytes": table.shape[1],
        "blocks": len(lanes),
        "parts": parts,
        "per_line": across << parts,
        "padding": np.full(span * layer.inputs, layer.x_zero, layer.source),
        "image": rows.length * columns.length * layer.inputs,
        "height": rows.length,
        "width": columns.length,
        "inputs": layer.inputs,
        "channels": layer.channels,
        "result_height": rows.outputs,
        "result_width": columns.outputs,
        "stride": rows.stride,
        "above": rows.before,
        "left": columns.before,
    }
    along_row = (pixels, columns.stride, columns.extent - 1, inside)
    kernel = Depthwise(dot, epilogue, layer.source, multiplier, terms, *along_row)
    step = Step(kernel, lines * across << parts, 1, False, [words[name] for name in DEPTHWISE[4:]])
    return Link(step, (x, result), min(threads, step.tiles), cycles=cycles)


def _terms(layer: Layer) -> tuple[tuple[Term, ...], Array]:
    """With their weights, as [channel, term, 2]. The pairs that may saturate come first."""
    height, width, _ = layer.window
    loose = layer.pairs[are_loose(layer.pairs, layer.raw, layer.pair_limit).any(0)]
    rest = np.pad(layer.centred, ((0, 0), (0, 1)))
    rest[:, loose] -= layer.raw[:, loose]
    # A tap is paired with the one below it, so that the windows of a row all use that pair.
    places = [
        place for place in range(height * width) if place not in loose or rest[:, place].any()
    ]
    places.sort(key=lambda place: (place // width // 2, place % width))
    exact = list(zip_longest(places[::2], places[1::2], fillvalue=-1))

    def tap(place: int, further: int = 0) -> Tap:
        row, column = divmod(place, width)
        return row * layer.rows.dilation, (column + further) * layer.columns.dilation

    terms = [Term(tap(a), tap(b), saturates=True) for a, b in loose.tolist()]
    terms += [Term(tap(a), tap(b) if b >= 0 else tap(a, 1), saturates=False) for a, b in exact]
    weights = [layer.raw[:, loose].astype(I16), rest[:, np.array(exact, int).reshape(-1, 2)]]
    return tuple(terms), np.concatenate(weights, 1)
