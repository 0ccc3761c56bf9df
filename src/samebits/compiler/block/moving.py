"""Between an array, where a block's items follow one another, and a table, where lanes do."""

from collections.abc import Sequence
from dataclasses import dataclass

from samebits.compiler.block.scope import Table
from samebits.compiler.ir import Reg
from samebits.compiler.lowering import Lowering, joined, lanes_of, llvm_type, shuffle
from samebits.formula import cast
from samebits.formula.types import U8, Type
from samebits.formula.value import Level, argument

QUAD = 4  # entries that move together


@dataclass(frozen=True)
class Blocks:
    """Each lane's block of an array."""

    address: Reg
    offsets: Reg  # points to one for each lane, in bytes
    step: Reg
    type: Type
    converts_float16: bool

    def start(self, lane: Reg) -> Reg:
        return self.address.at(self.offsets.word(lane))


def move_singly(blocks: Blocks, first: int, table: Table, adjacent: bool, *, reads: bool) -> None:
    """The table is the items from `first` on. Entries of bytes with gaps go a byte at a time."""
    code, item, entry = table.address.code, blocks.type, table.type
    pieces = entry.itemsize if item == U8 else 1
    if item == U8:
        item = entry = entry if adjacent else U8
    with code.range(0, table.count) as position, code.range(0, table.lanes) as lane:
        near = table.address.at(position * table.lanes + lane, llvm_type(table.type))
        for piece in range(table.type.itemsize // entry.itemsize):
            far = blocks.start(lane).at((position * pieces + (first + piece)) * blocks.step)
            if reads:
                value = far.load(llvm_type(item), blocks.type.itemsize)
                near.at(piece).store(converted(blocks, value, item, entry, 1), entry.itemsize)
            else:
                value = near.at(piece).load(llvm_type(entry), entry.itemsize)
                far.store(converted(blocks, value, entry, item, 1), blocks.type.itemsize)


def move_quads(
    blocks: Blocks, first: int, table: Table, width: int, alignment: int, *, reads: bool
) -> None:
    """As `move_singly`, for adjacent items, `width` lanes and four 32-bit entries at a time.

    A vector takes a quad from every fourth lane's block. Four of those are then transposed within
    each 128 bits, which is one cheap instruction a step on every processor.
    """
    code, entry = table.address.code, table.type
    item = entry if blocks.type == U8 else blocks.type
    quad, vectors, length = llvm_type(item, QUAD), min(width, QUAD), max(width, QUAD)
    with code.range(0, table.lanes, width) as lane:
        starts = [blocks.start(lane + n).at(first * blocks.type.itemsize) for n in range(width)]
        with code.range(0, table.count, QUAD) as position:
            far = [
                [start.at(position, llvm_type(item)) for start in starts[n::QUAD]]
                for n in range(vectors)
            ]
            near = [
                table.address.at((position + n) * table.lanes + lane, llvm_type(entry))
                for n in range(vectors)
            ]
            if reads:
                rows = [joined([own.load(quad, alignment) for own in row], item) for row in far]
                rows = [converted(blocks, row, item, entry, length) for row in rows]
                for address, column in zip(near, _transposed(rows, entry), strict=True):
                    address.store(column, 4 * length)
            else:
                columns = [address.load(llvm_type(entry, length), 4 * length) for address in near]
                for addresses, row in zip(far, _transposed(columns, entry), strict=True):
                    row = converted(blocks, row, entry, item, length)
                    for n, address in enumerate(addresses):
                        address.store(
                            shuffle(row, item, range(QUAD * n, QUAD * (n + 1))), alignment
                        )


def converted(blocks: Blocks, register: Reg, source: Type, target: Type, lanes: int) -> Reg:
    value = argument("item", source, Level.ELEMENT)
    lowering = Lowering(register.code, lanes, {}, {value: register}.get, blocks.converts_float16)
    return lowering[cast(value, target)]


def _transposed(rows: Sequence[Reg], type: Type) -> Sequence[Reg]:
    if len(rows) == 1:
        return rows
    length = lanes_of(rows[0])

    def mixed(a: Reg, b: Reg, *pattern: int) -> Reg:
        """In each quad, 0 to 3 pick from `a` and 4 to 7 from `b`."""
        quads = range(0, length, QUAD)
        lanes = [quad + n % QUAD + n // QUAD * length for quad in quads for n in pattern]
        return shuffle(joined([a, b], type), type, lanes)

    (a, b, c, d), halves = rows, ((0, 4, 1, 5), (2, 6, 3, 7))
    pairs = [(mixed(a, b, *half), mixed(c, d, *half)) for half in halves]
    return [mixed(*pair, *half) for pair in pairs for half in ((0, 1, 4, 5), (2, 3, 6, 7))]
