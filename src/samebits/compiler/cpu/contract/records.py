"""The tables of 64-bit words through which a plan describes a layer to its kernel."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from samebits.compiler.cpu.records import STAGE
from samebits.compiler.ir import Function, Index, Reg
from samebits.formula.types import I64, Array

# Offsets and sizes are in bytes, but those into x and into the result, which are in items.
LAYER = (
    *STAGE[:4],
    *("tasks", "blocks", "pixels", "pixel_count", "classes"),
    *("columns", "offsets", "weights", "ahead", "pace"),
    *("loose_offsets", "loose_weights", "loose_bounds"),
    *("stage", "height", "width", "channels", "size", "filler"),
    *("staged_height", "staged_width", "staged_channels"),
    *("transformed", "products", "depth_steps", "result_line", "result_channels"),  # for Winograd
)
# A rectangle of an image, and a range of blocks. All rectangles have one size, so some overlap.
TASK = ("image", "row", "column", "result", "pixel", "first_block", "end_block")
# The channels that one tile spans. The last of a group may overlap the one before it.
BLOCK = ("source", "channel", "count", "column", "first", "end", "vector")
PIXEL = ("staged", "result", "number")  # from the corner of a task's rectangle
DEPTHWISE = (
    *STAGE[:4],
    *("columns", "block_bytes", "blocks", "per_line", "padding", "stride", "above", "left"),
    *("image", "height", "width", "inputs", "channels", "result_height", "result_width"),
    "parts",  # that a tile's blocks are dealt into, as a power of two
)
X, RESULT, SCRATCH = range(3)  # a kernel's buffers


def kernel_function(name: str) -> Function:
    # Without this, LLVM may split 512-bit vectors on the processors that prefer 256.
    wide = '"min-legal-vector-width"="512"'
    return Function(name, "i64", "ptr", "ptr", "i64", "i64", attributes=wide)


class Row:
    """One row of a table. A field is loaded each time that it is read."""

    def __init__(self, table: Reg, fields: tuple[str, ...], index: Index = 0) -> None:
        self.address, self.fields = table.at(index, f"[{len(fields)} x i64]"), fields

    def __getitem__(self, name: str) -> Reg:
        return self.address.word(self.fields.index(name))

    def pointer(self, name: str) -> Reg:
        return self.address.word(self.fields.index(name), "ptr")

    def next(self, count: int) -> "Row":
        return Row(self.address, self.fields, count)


def table(fields: tuple[str, ...], columns: Mapping[str, ArrayLike]) -> Array:
    """The columns are broadcast against each other."""
    stacked = np.stack(np.broadcast_arrays(*(columns[name] for name in fields)), -1)
    return stacked.astype(I64).reshape(-1, len(fields))
