"""Our own checkpoint format. `docs/command-line.md` specifies it."""

import json
from collections.abc import Mapping
from math import gcd, lcm, prod
from typing import Any, NamedTuple

from numpy.typing import NDArray

from samebits.dialects.registry import find
from samebits.files.json_text import parse_json
from samebits.files.safetensors_file import entry_for, is_shape
from samebits.files.stored import PIECE_BYTES, Entry
from samebits.formats import Int
from samebits.formula.types import U8, float_type
from samebits.operators.narrow_codes import packed_bits
from samebits.params import Affine, Dynamic, Range

FORMAT_VERSION = "2"
VERSION_KEY, DIALECT_KEY, TENSORS_KEY = KEYS = (
    "samebits.format_version",
    "samebits.dialect",
    "samebits.tensors",
)
# Loaders find a folder's weights by their file names, and would take the codes for weights.
FILE_PREFIX = "samebits-"
GRID_PARTS = {"affine": ("scale", "zero_point"), "range": ("min", "max")}


class Record(NamedTuple):
    """How one tensor was coded."""

    grid: str  # "affine" or "range"
    min: int
    max: int
    storage: str
    axis: int | None
    block_size: int | None
    packed_bits: int | None
    shape: tuple[int, ...]
    dtype: str

    @property
    def codes(self) -> Int:
        return Int(self.min, self.max, self.storage)

    @property
    def codes_entry(self) -> Entry:
        if self.packed_bits:
            return entry_for(U8, (-(-prod(self.shape) * self.packed_bits // 8),))
        return entry_for(self.codes.storage, self.shape)

    @property
    def grid_shape(self) -> tuple[int, ...]:
        if self.axis is None:
            return ()
        if not -len(self.shape) <= self.axis < len(self.shape):
            raise ValueError(f"axis={self.axis} is out of range for its shape {self.shape}.")
        if self.block_size is None:
            return (self.shape[self.axis],)
        shape = list(self.shape)
        shape[self.axis] = -(-shape[self.axis] // self.block_size)
        return tuple(shape)

    @property
    def rows_per_group(self) -> int | None:
        """How many indexes of the first axis share one of the grid's; None if all rows do."""
        if self.axis is not None and self.axis % len(self.shape) == 0:
            return self.block_size or 1
        return 1 if self.block_size else None

    def pieces(self, *, measuring: bool = False) -> list[range]:
        """Runs of rows that end on whole bytes of codes, and that split no block.

        For `measuring` they split no group at all.
        """
        count, row = self.shape[0], prod(self.shape[1:])
        if not count * row or (measuring and not self.rows_per_group):
            return [range(count)]
        unit = lcm(self.rows_per_group or 1, 8 // gcd(8, row * (self.packed_bits or 8)))
        step = unit * max(PIECE_BYTES // (unit * row * float_type(self.dtype).itemsize), 1)
        return [range(start, min(start + step, count)) for start in range(0, count, step)]

    def grid_names(self, name: str) -> list[str]:
        return [f"{name}_{part}" for part in GRID_PARTS[self.grid]]

    def params(self, first: NDArray[Any], second: NDArray[Any]) -> Affine | Range:
        kind = Affine if self.grid == "affine" else Range
        return kind(first, second, self.codes, self.axis, self.block_size)


def packing_of(codes: Int) -> int | None:
    return packed_bits(codes) if codes.bits <= 4 else None


def metadata_for(dialect: str, records: Mapping[str, Record]) -> dict[str, str]:
    tensors = json.dumps({name: record._asdict() for name, record in records.items()})
    return {VERSION_KEY: FORMAT_VERSION, DIALECT_KEY: dialect, TENSORS_KEY: tensors}


def read_metadata(metadata: Mapping[str, str]) -> tuple[str, dict[str, Record]]:
    if VERSION_KEY not in metadata:
        raise ValueError("it was not written by samebits quantize.")
    if metadata[VERSION_KEY] not in ("1", FORMAT_VERSION):
        raise ValueError(
            f"it has format version {metadata[VERSION_KEY]}, but this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade samebits."
        )
    try:
        fields = parse_json(metadata[TENSORS_KEY])
        records = {name: _checked(Record(**own)) for name, own in fields.items()}
        dialect = metadata[DIALECT_KEY]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"its metadata is damaged ({str(error).rstrip('.')}).") from None
    return find(dialect).name, records


def _checked(record: Record) -> Record:
    if record.grid not in GRID_PARTS or not is_shape(record.shape) or not record.shape:
        raise ValueError(f"no tensor has grid {record.grid!r} and shape {record.shape}")
    packing = record.packed_bits and packing_of(record.codes)
    if record.packed_bits != packing or record.packed_bits == 0:
        raise ValueError(f"{record.codes} is not packed in {record.packed_bits} bits")
    Dynamic(record.codes, record.axis, record.block_size)  # checks all three
    dtype = float_type(record.dtype).name
    return record._replace(packed_bits=packing, shape=tuple(record.shape), dtype=dtype)
