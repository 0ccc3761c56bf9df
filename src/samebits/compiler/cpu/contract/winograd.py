"""Winograd's F(4x4, 3x3) in integers: 36 products for 16 results, where there would be 144.

The filters' transform is scaled to whole numbers, so the results come out 576 times too large.
That is 9 * 64. Multiplying by 9 is undone exactly modulo 2^32, and the 64 leaves room for 26 bits.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from samebits.compiler.cpu.contract.kernel import Direct, Writer
from samebits.compiler.cpu.contract.records import PIXEL, Row
from samebits.compiler.cpu.isa import Isa
from samebits.compiler.ir import Reg, Variable
from samebits.compiler.lowering import llvm_type, splat
from samebits.formula.types import F32, I16, I32, Array

OUTPUTS, INPUTS = 4, 6  # along each side of a patch
POINTS = INPUTS**2
MOST_SUM, MOST_WEIGHT = 2**25 - 1, 32767 // 144
_FILTER = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]], F32)


def transformed(filters: Array) -> Array:
    """From [..., tap, item] to [..., point, item]."""
    return np.asarray(np.kron(_FILTER, _FILTER) @ filters.astype(F32)).astype(I16)


def _times(value: Reg, power: int) -> Reg:
    return value << value.code.literal(f"splat ({value.type.split()[-1][:-1]} {power})", value.type)


def _of_inputs(d: Sequence[Reg]) -> list[Reg]:
    """It grows a code at most tenfold, so twice over it still fits in int16."""
    even, odd = d[4] - _times(d[2], 2), d[3] - _times(d[1], 2)
    near, far = d[4] - d[2], d[3] - d[1]
    first, last = _times(d[0] - d[2], 2) + near, d[5] - d[3] - _times(far, 2)
    return [first, even + odd, even - odd, near + _times(far, 1), near - _times(far, 1), last]


def _of_products(m: Sequence[Reg]) -> list[Reg]:
    sums, differences = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        m[0] + sums[0] + sums[1],
        differences[0] + _times(differences[1], 1),
        sums[0] + _times(sums[1], 2),
        differences[0] + _times(_times(differences[1], 1) + m[5], 2),
    ]


class Winograd(NamedTuple):
    """A task's pixels are the corners of its patches."""

    direct: Direct

    def ir(self, name: str, isa: Isa) -> str:
        writer = Writer(name, self.direct, isa)
        for is_new in writer.blocks():
            with writer.code.when(is_new):
                _transform_inputs(writer)
            _multiply(writer)
            _transform_products(writer)
        return writer.module()


def _down_columns(
    read: Callable[[int, Reg], Reg],
    transform: Callable[[list[Reg]], list[Reg]],
    rows: Reg,
    vector: str,
    count: int,
) -> None:
    """Transforms each of `count` columns of 6 vectors, and leaves the results in `rows`."""
    with rows.code.range(0, count) as column:
        for index, value in enumerate(transform([read(row, column) for row in range(INPUTS)])):
            rows.at(column + index * count, vector).store(value)


def _transform_inputs(writer: Writer) -> None:
    """To [point, patch, channel]."""
    code, layer, lanes = writer.code, writer.layer, 2 * writer.shape.dot.lanes
    vector, channels = llvm_type(I16, lanes), layer["staged_channels"]
    pixel, patches = channels * 2, layer["pixel_count"]
    line, half_done = layer["staged_width"] * pixel, code.stack(vector, POINTS)
    point = _point_bytes(writer)
    with code.range(0, patches) as patch, code.range(0, pixel, 2 * lanes) as start:
        at = start.at_most(pixel - 2 * lanes)
        source = writer.scratch.at(Row(layer.pointer("pixels"), PIXEL, patch)["staged"] + at)
        target = writer.scratch.at(layer["transformed"] + patch * pixel + at)

        def read(row: int, column: Reg) -> Reg:
            return source.at(line * row + pixel * column).load(vector)

        _down_columns(read, _of_inputs, half_done, vector, INPUTS)
        with code.range(0, POINTS, INPUTS) as first:
            row = [half_done.at(first + index, vector).load(vector) for index in range(INPUTS)]
            for index, value in enumerate(_of_inputs(row)):
                target.at((first + index) * point).store(value)


def _point_bytes(writer: Writer) -> Reg:
    return (writer.layer["products"] - writer.layer["transformed"]) // POINTS


def _multiply(writer: Writer) -> None:
    """To [patch, point, lane], for one block."""
    code, layer, shape = writer.code, writer.layer, writer.shape
    vector, steps = llvm_type(I32, shape.dot.lanes), layer["depth_steps"]
    pixel, point_bytes, weights = steps * 4, _point_bytes(writer), layer.pointer("weights")
    inputs, products = (writer.scratch.at(layer[name]) for name in ("transformed", "products"))
    first_step, patches = writer.block["first"], layer["pixel_count"]
    with code.range(0, POINTS) as point, code.range(0, patches, shape.pixels) as first:
        zero, own = code.literal("zeroinitializer", vector), first_step + point * steps
        tile = [[Variable(zero) for _ in range(shape.vectors)] for _ in range(shape.pixels)]
        corner = inputs.at(point * point_bytes + first * pixel)
        sources = [corner.at(pixel * index) for index in range(shape.pixels)]
        with writer.steps(code.literal(0), steps) as step:
            writer.multiply(
                tile, [source.at(step, "i32") for source in sources], weights, own + step
            )
        target = products.at((first * POINTS + point) * shape.vectors, vector)
        for patch, totals in enumerate(tile):
            for index, total in enumerate(totals):
                target.at(patch * POINTS * shape.vectors + index, vector).store(total.get())


def _transform_products(writer: Writer) -> None:
    code, layer, shape = writer.code, writer.layer, writer.shape
    lanes, count = shape.dot.lanes, INPUTS * shape.vectors
    vector = llvm_type(I32, lanes)
    half_done = code.stack(vector, OUTPUTS * count)
    ninth, six = (splat(code.literal(n, "i32"), lanes) for n in (pow(9, -1, 2**32), 6))
    pixel = layer["staged_channels"] * 2
    line, result_line, result_pixel = (
        layer["staged_width"] * pixel,
        layer["result_line"],
        layer["result_channels"],
    )
    with code.range(0, layer["pixel_count"]) as patch:
        corner = Row(layer.pointer("pixels"), PIXEL, patch)
        products = writer.scratch.at(layer["products"]).at(patch * (INPUTS * count), vector)

        def read(row: int, column: Reg) -> Reg:
            return products.at(column + row * count, vector).load(vector)

        _down_columns(read, _of_products, half_done, vector, count)
        with code.range(0, OUTPUTS) as row:
            tile = [writer.starts(corner) for _ in range(OUTPUTS)]
            for index in range(shape.vectors):
                places = (row * count + at for at in range(index, count, shape.vectors))
                sums = _of_products([half_done.at(at, vector).load(vector) for at in places])
                for totals, own in zip(tile, sums, strict=True):
                    totals[index].set(totals[index].get() + (own * ninth).apply("ashr", six))
            source = writer.scratch.at(corner["staged"] + row * line)
            result = corner["result"] + row * result_line
            writer.finish(
                tile,
                [source.at(pixel * index) for index in range(OUTPUTS)],
                [result + result_pixel * index for index in range(OUTPUTS)],
            )
