"""Chooses a layer's instruction, tile and tasks, by a rough count of the cycles that each takes."""

from collections.abc import Iterator
from typing import NamedTuple

from samebits.compiler.cpu.chain import HAND_OVER
from samebits.compiler.cpu.contract import winograd
from samebits.compiler.cpu.contract.dots import Dot, dots, registers
from samebits.compiler.cpu.contract.kernel import Shape
from samebits.compiler.cpu.contract.layer import Layer, are_loose
from samebits.compiler.cpu.contract.packing import block_starts, doubtful_pairs, slots
from samebits.compiler.cpu.isa import Isa
from samebits.formula.sums import Pairing
from samebits.formula.types import I16, I32

FIRST_CACHE, SECOND_CACHE = 24 << 10, 384 << 10  # bytes that a task may count on
# (pixels, vectors), by the number of registers. There are few, as each is a kernel to compile.
_TILES = {
    16: ((6, 2), (5, 2), (4, 2), (3, 3), (8, 1), (2, 4), (1, 4), (1, 1)),
    32: ((6, 4), (4, 4), (7, 3), (7, 2), (8, 2), (4, 2), (8, 1), (2, 4), (1, 4), (1, 1)),
}


class Method(NamedTuple):
    shape: Shape
    is_winograd: bool
    steps: float  # for each tile
    loose_steps: float  # for each vector
    blocks: int

    @property
    def patch(self) -> int:
        """The side of the square of results that one of a tile's pixels stands for."""
        return winograd.OUTPUTS if self.is_winograd else 1


class Choice(NamedTuple):
    cycles: float
    method: Method
    height: int  # of a task's rectangle of results
    width: int
    parts: int  # that the blocks are dealt into
    threads: int


def choose(layer: Layer, isa: Isa, threads: int) -> Choice:
    found = [method for dot in dots(isa) for method in methods(layer, dot, isa)]
    # Cutting a method into tasks changes its cost a little, so only the best few are cut.
    found.sort(
        key=lambda own: _cycles(
            layer, own, layer.rows.outputs, layer.columns.outputs, own.blocks, cached=True
        )
    )
    choices = (choice for method in found[:6] for choice in cuts(layer, method, threads))
    return min(choices, key=lambda choice: choice.cycles)


def _can_multiply(layer: Layer, dot: Dot) -> bool:
    if dot.w == I16:
        return True
    pairing, (least, most) = layer.problem.pairing, layer.weight_range
    if least < -128 or most > 127 or (pairing and layer.has_w_zero):
        return False
    is_native = pairing in (None, Pairing.ALONG_WINDOW, Pairing.WITHIN_TAP)
    return dot.x == I16 or (layer.source.itemsize == 1 and (is_native or not dot.saturates))


def _suits_winograd(layer: Layer, dot: Dot) -> bool:
    axes, depth = (layer.rows, layer.columns), layer.window[2]
    return (
        all(axis[1:4] == (3, 1, 1) and axis.outputs >= winograd.OUTPUTS for axis in axes)
        and (dot.w, layer.source.itemsize, layer.problem.sums.type) == (I16, 1, I32)
        and depth % 2 == 0
        and depth >= 2 * dot.lanes
        and max(map(abs, layer.weight_range)) <= winograd.MOST_WEIGHT
        and layer.most_sum <= winograd.MOST_SUM
        and not (layer.problem.pairing and layer.has_w_zero)
        and layer.padding_errors is None
    )


def methods(layer: Layer, dot: Dot, isa: Isa) -> Iterator[Method]:
    is_needlessly_narrow = (
        dot.lanes < dots(isa)[0].lanes and layer.channels // layer.groups > 8 * dot.lanes
    )
    if is_needlessly_narrow or not _can_multiply(layer, dot):
        return
    pairs, weights, limit = doubtful_pairs(layer, dot)
    sample = are_loose(pairs, weights[:64], limit)
    starts = range(0, len(sample), dot.lanes)
    loose = sum(sample[at : at + dot.lanes].any(0).sum() for at in starts) / len(starts)
    steps = len(slots(layer, dot))
    for pixels, vectors in _TILES[registers(isa)]:
        shape = Shape(dot, pixels, vectors)
        spare = registers(isa) - (pixels + 1) * vectors - dot.saturates
        if spare >= 2:
            method = Method(shape, False, steps, loose, len(block_starts(layer, shape)[0]))
            yield method
            if _suits_winograd(layer, dot) and pixels > 1:
                yield method._replace(is_winograd=True, steps=winograd.POINTS * layer.window[2] / 2)


def cuts(layer: Layer, method: Method, threads: int) -> Iterator[Choice]:
    rows, columns, patch = layer.rows.outputs, layer.columns.outputs, method.patch
    down, across, bands = -(-rows // patch), -(-columns // patch), 1
    while True:
        height = min(-(-down // min(bands, down)) * patch, rows)
        width = min(-(-across // -(-bands // down)) * patch, columns)
        rectangles = layer.images * -(-rows // height) * -(-columns // width)
        for parts in {
            1,
            min(threads, method.blocks),
            min(-(-threads // rectangles), method.blocks),
        }:
            blocks, tasks = -(-method.blocks // parts), rectangles * parts
            cycles = _cycles(layer, method, height, width, blocks)
            if parts == 1:
                yield Choice(tasks * cycles, method, height, width, parts, 1)
            if (team := min(threads, tasks)) > 1:
                # Threads that share the channels of a pixel share its cache lines too.
                shared = (parts > 1) * height * width * 40
                turns = -(-tasks // team) + 0.05
                yield Choice(
                    turns * (cycles + shared) + HAND_OVER, method, height, width, parts, team
                )
        is_small = _bytes(layer, method, height, width) < FIRST_CACHE // 2
        if (height <= patch and width <= patch) or (is_small and rectangles >= 2 * threads):
            return
        bands = _more(bands, threads)


def _more(bands: int, threads: int) -> int:
    if bands < threads:
        return min(2 * bands, threads)
    return bands + max(bands // (3 * threads), 1) * threads


def _staged_bytes(layer: Layer, shape: Shape, height: int, width: int) -> int:
    pixels = layer.rows.span(height) * layer.columns.span(width)
    return pixels * layer.window[2] * shape.dot.x.itemsize


def _patches(method: Method, height: int, width: int) -> int:
    """Filled up to whole tiles."""
    count = -(-height // method.patch) * -(-width // method.patch)
    return count + -count % method.shape.pixels


def _bytes(layer: Layer, method: Method, height: int, width: int) -> int:
    """What a task touches for each block, but for the weights."""
    results = height * width * min(layer.channels, 64)
    if not method.is_winograd:
        return _staged_bytes(layer, method.shape, height, width) + results
    each = winograd.POINTS * (2 * layer.window[2] + 4 * method.shape.width)
    return _patches(method, height, width) * each + results


def _cycles(
    layer: Layer, method: Method, height: int, width: int, blocks: int, cached: bool = False
) -> float:
    """Of one task."""
    shape, dot, patches = method.shape, method.shape.dot, _patches(method, height, width)
    vectors, widens = shape.pixels * shape.vectors, dot.w.itemsize < dot.x.itemsize
    work = vectors * dot.cycles + 0.12 * widens * shape.vectors
    latency = 4 if dot.accumulates else 1.5
    step = max(work, (shape.pixels + shape.vectors + 1) * 0.6, latency) + 0.2
    results = vectors * method.patch**2
    loose = results * (1.5 if dot.x == I16 else 2) + shape.vectors * method.patch
    tile = method.steps * step + method.loose_steps * loose + 3 * results + 20
    staging = _staged_bytes(layer, shape, height, width) / 24 + 30 * layer.rows.span(height) + 100
    if method.is_winograd:
        tile += 4 * results + winograd.POINTS * (vectors + 10)
        staging += patches * layer.window[2] / dot.lanes * 40
    weights = shape.width * (method.steps * dot.depth * dot.w.itemsize + 6 * method.loose_steps)
    all_weights = weights * method.blocks
    fetching = weights / (
        64 if all_weights < SECOND_CACHE // 2 else 24 if all_weights < 3 << 20 else 6
    )
    stagings = -(-blocks * layer.groups // method.blocks)
    cycles = stagings * staging + blocks * (patches // shape.pixels * tile + fetching + 30)
    touched = 0 if cached else _bytes(layer, method, height, width)
    return cycles * (1.3 if touched > SECOND_CACHE else 1.03 if touched > FIRST_CACHE else 1)
