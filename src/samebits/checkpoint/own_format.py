"""Our own checkpoint format. `docs/checkpoints.md` specifies it."""

import json
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from numpy.typing import NDArray

from samebits.checkpoint.rows import Rows
from samebits.dialects.grid import AffineGrid
from samebits.dialects.registry import find
from samebits.files.json_text import parse_json
from samebits.files.safetensors_file import TYPE_NAMES, entry_for, is_shape
from samebits.files.stored import Entry, Stored
from samebits.formats import Format, Int, format_of
from samebits.formula.types import U8, float_type
from samebits.operators.narrow_codes import packed_bits
from samebits.params import Affine, Axes, Dynamic, Range

FORMAT_VERSION = "2"
VERSION_KEY, DIALECT_KEY, TENSORS_KEY = KEYS = (
    "samebits.format_version",
    "samebits.dialect",
    "samebits.tensors",
)
# Loaders find a folder's weights by their file names, and would take the codes for weights.
FILE_PREFIX = "samebits-"
# For each kind of grid, the tensors that hold it, under the names of its arguments.
GRID_PARTS = {
    "affine": ("scale", "zero_point"),
    "range": ("min", "max"),
    "scale": ("scale",),
    "tensor_scale": ("scale", "tensor_scale"),
    "tensor_divisor": ("scale", "tensor_divisor"),
}


class Record(NamedTuple):
    """How one tensor was coded."""

    grid: str
    axis: Axes
    block_size: Axes
    packed_bits: int | None
    shape: tuple[int, ...]
    dtype: str
    # Integer codes have these three, and float codes have a format.
    min: int | None = None
    max: int | None = None
    storage: str | None = None
    format: str | None = None

    @staticmethod
    def of(stored: Stored, dynamic: Dynamic, dialect: str) -> "Record":
        codes, kind = dynamic.dtype, find(dialect, dynamic.dtype).grid
        if isinstance(codes, Int):
            grid = "affine" if kind is AffineGrid else "range"
            fields: dict[str, Any] = {"min": codes.min, "max": codes.max}
            fields["storage"] = codes.storage.name
        else:
            grid = "scale" if kind is AffineGrid else kind.parameters[-1].name
            fields = {"format": codes.spelling}
        like = stored.shape, float_type(stored.type).name
        return Record(grid, dynamic.axis, dynamic.block_size, packing_of(codes), *like, **fields)

    @property
    def codes(self) -> Format:
        if self.format is not None:
            return format_of(self.format)
        return Int(self.min, self.max, self.storage)  # type: ignore[arg-type]

    @property
    def codes_entry(self) -> Entry:
        if self.packed_bits:
            return entry_for(U8, (-(-prod(self.shape) * self.packed_bits // 8),))
        storage = self.codes.storage
        return entry_for(storage if storage.name in TYPE_NAMES else U8, self.shape)

    @property
    def rows(self) -> Rows:
        grouping = Dynamic(self.codes, self.axis, self.block_size)._form.grouping
        if not all(-len(self.shape) <= axis < len(self.shape) for axis in grouping.axes):
            raise ValueError(f"axis={self.axis} is out of range for its shape {self.shape}.")
        grouping = grouping._replace(axes=tuple(a % len(self.shape) for a in grouping.axes))
        return Rows(self.shape, float_type(self.dtype), grouping, self.packed_bits or 8)

    @property
    def grid_shape(self) -> tuple[int, ...]:
        return self.rows.grouping.shape(self.shape)

    def grid_names(self, name: str) -> list[str]:
        return [f"{name}_{part}" for part in GRID_PARTS[self.grid]]

    def params(self, *parts: NDArray[Any]) -> Affine | Range:
        kind = Range if self.grid == "range" else Affine
        values = dict(zip(GRID_PARTS[self.grid], parts, strict=True))
        return kind(**values, dtype=self.codes, axis=self.axis, block_size=self.block_size)


def packing_of(codes: Format) -> int | None:
    return packed_bits(codes) if codes.bits <= 4 else None


def metadata_for(dialect: str, records: Mapping[str, Record]) -> dict[str, str]:
    tensors = json.dumps({name: _fields(record) for name, record in records.items()})
    return {VERSION_KEY: FORMAT_VERSION, DIALECT_KEY: dialect, TENSORS_KEY: tensors}


def _fields(record: Record) -> dict[str, object]:
    pairs = record._asdict().items()
    return {key: own for key, own in pairs if own is not None or key not in record._field_defaults}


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
