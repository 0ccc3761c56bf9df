"""How a layout is cut into tiles.

Every layout is seen as slabs of rows. Either each row has one set of parameters, or each column
has. A tile is a rectangle of a slab. The tiles of a sum depend on the layout alone, and they fix
its order on every target.
"""

from math import gcd
from typing import NamedTuple

from samebits.compiler.problem import Layout

# Element i of a row is added into lane i % LANES. Then the lanes are halved until one is left.
LANES = 16
SUM_LENGTH = 2048
SUM_ROWS = 64

MAX_TILE_ROWS = 256
MAX_TILE_COLUMNS = 1024
TILE_ELEMENTS = 4096  # stays in the first-level cache between measuring and quantizing
CACHED_ROW = 1 << 15  # a row up to this long is measured and quantized by one thread
SHORT_ROW = 24  # below this, vectors are better filled across channels


class Tiling(NamedTuple):
    by_column: bool
    slabs: int
    extent: int  # elements in a slab, whose last row may be short
    rows: int
    length: int
    tile_rows: int
    tile_length: int
    own_groups: bool = False  # blocks: no group recurs in another tile
    # By column, a row may hold several copies of (channels, inner); parameters are spread to match.
    spread: Layout | None = None

    @property
    def bands(self) -> int:
        return -(-self.rows // self.tile_rows)

    @property
    def strips(self) -> int:
        return max(-(-self.length // self.tile_length), 1)

    @property
    def tiles(self) -> int:
        return self.slabs * self.bands * self.strips

    @property
    def partials(self) -> Layout:
        """What a reduction leaves: a value for each row, or each column, of each tile."""
        if self.spread:
            return self.spread._replace(outer=self.bands * self.spread.outer)
        if self.by_column and self.own_groups:
            return Layout(1, self.slabs * self.bands * self.length, 1)
        if self.by_column:
            return Layout(self.bands, self.length, 1)
        if self.own_groups:
            return Layout(1, self.slabs * self.rows, self.strips)
        return Layout(self.slabs, self.rows, self.strips)

    @property
    def holds_whole_groups(self) -> bool:
        return self.partials.size == self.partials.groups

    def rows_start_on(self, multiple: int) -> bool:
        """Whether every row starts on such a multiple of elements."""
        rows_aligned = self.rows == 1 or self.length % multiple == 0
        return rows_aligned and (self.slabs == 1 or self.extent % multiple == 0)


def tile(
    layout: Layout, *, reduces: bool, longest_run: int | None = None, narrow: bool = False
) -> Tiling:
    """`longest_run` bounds the length of a tile's rows, and `narrow` takes few columns at a time.

    A sum needs a `longest_run` of SUM_LENGTH, and is never `narrow`.
    """
    outer, channels, inner, block_size = layout
    if block_size is None:
        short = inner < SHORT_ROW or (narrow and inner % 2 and inner < MAX_TILE_COLUMNS)
        if inner == 1 or (inner and short and outer >= 8):
            return _channels_by_column(layout, reduces, narrow)
        return _by_row(_rows(outer, channels, inner), reduces, longest_run)
    block_size = min(block_size, channels)
    if inner > 1:
        return _rows(outer, channels, inner)._replace(
            by_column=True,
            tile_rows=block_size,
            tile_length=min(inner, MAX_TILE_COLUMNS),
            own_groups=True,
        )
    if channels % block_size == 0:
        outer, channels = 1, outer * channels
    blocks = _rows(outer, -(-channels // block_size), block_size)
    return _by_row(blocks._replace(extent=channels, own_groups=True), reduces, longest_run)


def spreading(layout: Layout) -> Tiling:
    """For repeating each channel's parameters, which the tiling from `tile` might need done."""
    outer, channels, inner, _ = layout
    if inner == 1:
        return _rows(1, outer, channels)._replace(by_column=True)
    return _rows(outer, channels, inner)._replace(tile_rows=MAX_TILE_ROWS)


def _rows(slabs: int, rows: int, length: int) -> Tiling:
    """By row, with one tile to a slab."""
    return Tiling(
        by_column=False,
        slabs=slabs,
        extent=rows * length,
        rows=rows,
        length=length,
        tile_rows=rows,
        tile_length=length,
    )


def _by_row(whole: Tiling, reduces: bool, longest_run: int | None) -> Tiling:
    length = whole.length
    if longest_run is None:
        many_rows = whole.slabs * whole.rows >= 16
        is_cached = reduces and length <= CACHED_ROW * (8 if many_rows else 1)
        longest_run = length if is_cached else 2 * TILE_ELEMENTS
    tile_length = max(min(length, longest_run), 1)
    # Parameters are prepared a vector at a time, so short rows come in whole vectors of rows.
    wanted = LANES if length <= SUM_LENGTH // 4 else 1
    tile_rows = min(max(TILE_ELEMENTS // tile_length // wanted, 1) * wanted, MAX_TILE_ROWS)
    return whole._replace(
        tile_rows=1 if tile_length < length else tile_rows, tile_length=tile_length
    )


def _channels_by_column(layout: Layout, reduces: bool, narrow: bool) -> Tiling:
    outer, channels, inner, _ = layout
    period, copies = channels * inner, 1
    if period < MAX_TILE_COLUMNS // 4 and layout.size >= TILE_ELEMENTS:
        copies = max(min(MAX_TILE_COLUMNS // period, outer // 16), 1)
        # So many copies fill whole vectors, and keep every row aligned.
        if copies >= (whole := LANES // gcd(period, LANES)):
            copies = whole if narrow else copies - copies % whole
    length = period * copies
    tile_length = max(min(length, MAX_TILE_COLUMNS), 1)
    tile_rows = max(4 * TILE_ELEMENTS // tile_length, SUM_ROWS if reduces else 1)
    return _rows(1, -(-outer // copies), length)._replace(
        by_column=True,
        extent=layout.size,
        tile_rows=SUM_ROWS if narrow else tile_rows,
        tile_length=tile_length,
        spread=Layout(copies, channels, inner) if length > channels else None,
    )
