"""Where a tile lies, as kernels on every target work it out from its number."""

from samebits.compiler.ir import Index, Reg
from samebits.compiler.map.tiling import Tiling

GEOMETRY = (
    "extent",
    "rows",
    "length",
    "tile_rows",
    "tile_length",
    "bands",
    "strips",
    "own_groups",
    "slabs",
)


def geometry(tiling: Tiling) -> list[int]:
    return [int(getattr(tiling, name)) for name in GEOMETRY]


class Tile:
    def __init__(self, number: Reg, sizes: dict[str, Reg], by_column: bool) -> None:
        self._sizes = sizes
        rows, length, strips = sizes["rows"], sizes["length"], sizes["strips"]
        overall_band, strip = number // strips, number % strips
        self._slab = overall_band // sizes["bands"]
        self._first_row = overall_band % sizes["bands"] * sizes["tile_rows"]
        self._first_column = strip * sizes["tile_length"]
        self.row_length = length
        self.rows = (rows - self._first_row).at_most(sizes["tile_rows"])
        self.columns = (length - self._first_column).at_most(sizes["tile_length"])

        # The tile's groups, and where their parameters are read and their results written.
        if by_column:
            self.groups = self.columns
            earlier, within = overall_band * length, self._first_column
            self.first_result = earlier + within
        else:
            self.groups = self.rows
            earlier, within = self._slab * rows, self._first_row
            self.first_result = (earlier + within) * strips + strip
        self.first_group = earlier * sizes["own_groups"] + within

    def run(self, row: Index) -> tuple[Reg, Reg]:
        """The first element and the length of one of the tile's rows."""
        extent = self._sizes["extent"]
        start = (self._first_row + row) * self.row_length + self._first_column
        return self._slab * extent + start, (extent - start).at_most(self.columns).at_least(0)
