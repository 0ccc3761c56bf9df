"""What a quantized checkpoint's metadata says. `docs/command-line.md` specifies it."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from samebits.dialects.registry import find
from samebits.formula import Int
from samebits.formula.types import float_type
from samebits.operations.operation import PARAMETER_NAMES
from samebits.packing import packed_bits

FORMAT_VERSION = 1
VERSION_KEY, DIALECT_KEY, TENSORS_KEY = KEYS = (
    "samebits.format_version",
    "samebits.dialect",
    "samebits.tensors",
)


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

    def parameter_names(self, name: str) -> list[str]:
        return [f"{name}_{suffix}" for suffix in PARAMETER_NAMES[self.grid]]


def metadata_for(dialect: str, records: Mapping[str, Record]) -> dict[str, str]:
    tensors = json.dumps({name: record._asdict() for name, record in records.items()})
    return {VERSION_KEY: str(FORMAT_VERSION), DIALECT_KEY: dialect, TENSORS_KEY: tensors}


def read_metadata(metadata: Mapping[str, str]) -> tuple[str, dict[str, Record]]:
    if VERSION_KEY not in metadata:
        raise ValueError("it was not written by samebits quantize.")
    if metadata[VERSION_KEY] != str(FORMAT_VERSION):
        raise ValueError(
            f"it has format version {metadata[VERSION_KEY]}, but this release reads version "
            f"{FORMAT_VERSION}. Upgrade samebits."
        )
    try:
        fields = json.loads(metadata[TENSORS_KEY])
        records = {name: _checked(Record(**own)) for name, own in fields.items()}
        dialect = metadata[DIALECT_KEY]
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"its metadata is damaged ({error}).") from None
    return find(dialect).name, records


def _checked(record: Record) -> Record:
    if record.grid not in ("affine", "range") or not all(
        type(n) is int and n >= 0 for n in record.shape
    ):
        raise ValueError(f"no tensor has grid {record.grid!r} and shape {record.shape}")
    if record.packed_bits not in (None, packing_of(record.codes)):
        raise ValueError(f"{record.codes} is not packed in {record.packed_bits} bits")
    return record._replace(shape=tuple(record.shape), dtype=float_type(record.dtype).name)


def packing_of(codes: Int) -> int | None:
    return packed_bits(codes) if codes.bits <= 4 else None
