"""GGUF files, a piece of a tensor at a time.

The `gguf` package's reader takes seconds over a large vocabulary, so metadata stays as bytes here.
"""

import mmap
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUF_MAGIC, GGUF_VERSION, Keys
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFValueType as ValueType
from numpy.typing import NDArray

from samebits.files.folder import check_link
from samebits.files.json_text import MOST_BYTES
from samebits.files.safetensors_file import stored_at
from samebits.files.stored import Entry, Stored, TensorFile, Write, about, as_bytes
from samebits.formula.types import U16

SPLIT_KEYS = (Keys.Split.LLM_KV_SPLIT_NO, Keys.Split.LLM_KV_SPLIT_COUNT)
SPLIT_KEYS_AND_TOTAL = (*SPLIT_KEYS, Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT)
_MOST_ENTRIES, _MOST_AXES, _MOST_NAME_BYTES = 1 << 17, 4, 65535
_SCALARS = {
    ValueType[name]: f"<{letter}"
    for name, letter in zip(
        "UINT8 INT8 UINT16 INT16 UINT32 INT32 UINT64 INT64 FLOAT32 FLOAT64 BOOL".split(),  # noqa: SIM905
        "BbHhIiQqfd?",
        strict=True,
    )
}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class GgufFile(TensorFile):
    """Shapes are NumPy's, the reverse of ggml's. A split model's parts are one file here."""

    values: dict[str, bytes] = field(default_factory=dict)  # each with its type, as it is stored
    parts: tuple[Path, ...] = ()

    def first(self, key: str, kind: type, default: Any = None) -> Any:
        """A key's number or text, or the first of its array. `default` stands in for none."""
        cursor = Cursor(self.values.get(key, b""))
        type = ValueType(cursor.number("<I")) if key in self.values else None
        if type is ValueType.ARRAY:
            type = ValueType(cursor.number("<I"))
            type = type if cursor.number("<Q") else None
        found = default
        if type is not None:
            found = cursor.text() if type is ValueType.STRING else cursor.number(_SCALARS[type])
        if not isinstance(found, kind):
            raise ValueError(f"its metadata has no {'text' if kind is str else 'count'} {key}.")
        return found


class _Bfloat16(Stored):
    """Read as uint16, since loading NumPy's type for it takes as long as quantizing 200M."""

    is_float = True


def as_floats(values: NDArray[Any]) -> NDArray[Any]:
    """Some of a tensor of floats."""
    return (values.astype(np.uint32) << 16).view(np.float32) if values.dtype == U16 else values


class Cursor:
    """Reads on through some bytes, and believes no length that reaches past them."""

    def __init__(self, data: bytes | mmap.mmap) -> None:
        self.data, self.position = data, 0

    def skip(self, count: int) -> int:
        if not 0 <= count <= len(self.data) - self.position:
            raise ValueError(f"it claims {count:,} bytes at {self.position:,}, which it lacks")
        self.position += count
        return self.position - count

    def number(self, layout: str) -> Any:
        return struct.unpack_from(layout, self.data, self.skip(struct.calcsize(layout)))[0]

    def text(self, length: str = "<Q", most: int = MOST_BYTES) -> str:
        if (count := self.number(length)) > most:
            raise ValueError(f"it claims a name or a text of {count:,} bytes")
        return self.data[self.skip(count) : self.position].decode(errors="surrogateescape")


def encoded(value: int | str) -> bytes:
    """As a value of the metadata: a uint32, or text."""
    if isinstance(value, int):
        return struct.pack("<II", ValueType.UINT32, value)
    return struct.pack("<I", ValueType.STRING) + _text(value)


def _text(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return _LENGTH.pack(len(data)) + data


def entry_of(type_name: str, shape: tuple[int, ...]) -> Entry:
    size, nbytes = GGML_QUANT_SIZES[TensorType[type_name]]
    return Entry(type_name, shape, prod(shape) // size * nbytes)


def open_gguf(path: Path) -> GgufFile:
    """With the later parts of a split model, if `path` is the first."""
    whole = _open_part(path)
    with about(path):
        number, count = (whole.first(key, int, 0) for key in SPLIT_KEYS)
        if count <= 1:
            return whole
        name = re.fullmatch(rf"(.*)-00001(-of-{count:05}\.gguf)", path.name, re.S)
        if number or not name:
            raise ValueError(
                f"it is part {number + 1} of {count}. Name the first, under the name that it was "
                f"given: NAME-00001-of-{count:05}.gguf."
            )
    tensors, parts = dict(whole.tensors), [path]
    for number in range(1, count):
        parts.append(path.with_name(f"{name[1]}-{number + 1:05}{name[2]}"))
        part = _open_part(parts[-1])
        with about(part.path):
            if part.first(SPLIT_KEYS[0], int) != number or tensors.keys() & part.tensors.keys():
                raise ValueError(f"it is not part {number + 1} of the model in {path.name}.")
        tensors |= part.tensors
    with about(path):
        if (total := whole.first(SPLIT_KEYS_AND_TOTAL[-1], int)) != len(tensors):
            raise ValueError(f"it claims {total} tensors, but its parts hold {len(tensors)}.")
    return GgufFile(path, tensors, values=whole.values, parts=tuple(parts))


@contextmanager
def mapped(path: Path, kind: str, most: int | None = None) -> Iterator[Cursor]:
    """A cursor at the start of a file. A ValueError within says that the file is no `kind`."""
    check_link(path)
    size = path.stat().st_size
    try:
        if not path.is_file() or not size:
            raise ValueError("it is no file, or an empty one")
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), min(size, most or size), access=mmap.ACCESS_READ)
        with data:
            yield Cursor(data)
    except ValueError as error:
        raise ValueError(f"{path}: it is damaged, truncated or not {kind} ({error}).") from None


def _open_part(path: Path) -> GgufFile:
    with mapped(path, "a GGUF file", MOST_BYTES) as cursor:
        if cursor.number("<I") != GGUF_MAGIC:
            raise ValueError("it does not start with GGUF")
        if (version := cursor.number("<I")) not in (2, GGUF_VERSION):
            raise ValueError(f"it is big-endian, or its version {version} is not 2 or 3")
        tensor_count, key_count = cursor.number("<Q"), cursor.number("<Q")
        if max(tensor_count, key_count) > _MOST_ENTRIES:
            raise ValueError(f"it claims {tensor_count:,} tensors and {key_count:,} keys")
        values = {name: _value(cursor) for name in _names(cursor, key_count)}
        places = {name: _place(cursor, name) for name in _names(cursor, tensor_count)}
        alignment, tensors = _alignment(values), dict[str, Stored]()
        start = end = cursor.position + -cursor.position % alignment
        for name, (entry, offset) in places.items():
            end += -end % alignment
            if start + offset != end:
                raise ValueError(f"tensor {name!r} does not start where the one before it ends")
            tensors[name], end = _tensor(path, end, entry), end + entry.nbytes
        if tensors and end > (size := path.stat().st_size):
            raise ValueError(f"its header claims {end:,} bytes in all, but it has {size:,}")
    return GgufFile(path, tensors, values=values, parts=(path,))


def _tensor(path: Path, offset: int, entry: Entry) -> Stored:
    if entry.type_name != "BF16":
        return stored_at(path, offset, entry)
    bits = stored_at(path, offset, entry._replace(type_name="U16"))
    return _Bfloat16("BF16", bits.type, bits.shape, bits.nbytes, bits.read, bits.read_bytes)


def _names(cursor: Cursor, count: int) -> Iterator[str]:
    seen = set()
    for _ in range(count):
        if (name := cursor.text(most=_MOST_NAME_BYTES)) in seen:
            raise ValueError(f"it has {name[:80]!r} twice")
        seen.add(name)
        yield name


def _value(cursor: Cursor) -> bytes:
    """As llama.cpp would write it again, which ends each text at its first NUL."""
    start, type, count = cursor.position, cursor.number("<I"), 1
    if type == ValueType.ARRAY:
        type, count = cursor.number("<I"), cursor.number("<Q")
    if type in _SCALARS:
        cursor.skip(count * struct.calcsize(_SCALARS[type]))
        return cursor.data[start : cursor.position]
    if type != ValueType.STRING:
        raise ValueError(f"a value has the type {type}, which is unknown or a nested array")
    data, at, kept = cursor.data, cursor.skip(8 * count), bytearray()
    length_at, find, last = _LENGTH.unpack_from, data.find, len(data) - 8
    for _ in range(count):  # A vocabulary has a quarter of a million, so this loop is bare.
        if at > last or (end := at + 8 + length_at(data, at)[0]) > last + 8:
            raise ValueError(f"a text at byte {at:,} reaches past the end")
        if (nul := find(b"\0", at + 8, end)) >= 0:
            kept += data[start:at] + _LENGTH.pack(nul - at - 8) + data[at + 8 : nul]
            start = end
        at = end
    cursor.position = at
    return bytes(kept) + data[start:at]


def _place(cursor: Cursor, name: str) -> tuple[Entry, int]:
    if (rank := cursor.number("<I")) > _MOST_AXES:
        raise ValueError(f"tensor {name!r} claims {rank} axes")
    shape = tuple(cursor.number("<Q") for _ in range(rank))[::-1] or (1,)
    type = TensorType(cursor.number("<I"))
    if not all(shape) or shape[-1] % GGML_QUANT_SIZES[type][0]:
        raise ValueError(f"tensor {name!r} is {type.name}, which cannot have the shape {shape}")
    return entry_of(type.name, shape), cursor.number("<Q")


def _alignment(values: dict[str, bytes]) -> int:
    given = GgufFile(Path(), {}, values=values)
    alignment: int = given.first(Keys.General.ALIGNMENT, int, GGUF_DEFAULT_ALIGNMENT)
    if alignment.bit_count() != 1 or not 0 < alignment <= 1 << 20:
        raise ValueError(f"its alignment of {alignment} is no power of two up to 2^20")
    return alignment


@contextmanager
def writing_gguf(
    file: BinaryIO, planned: Mapping[str, Entry], values: dict[str, bytes]
) -> Iterator[Write]:
    """The tensors must come whole, and in the order of `planned`."""
    alignment, offset = _alignment(values), 0
    file.write(struct.pack("<IIQQ", GGUF_MAGIC, GGUF_VERSION, len(planned), len(values)))
    file.writelines(_text(key) + value for key, value in values.items())
    for name, (type_name, shape, nbytes) in planned.items():
        lengths = squeezed(shape)[::-1]
        layout, type = f"<I{len(lengths)}QIQ", TensorType[type_name]
        file.write(_text(name) + struct.pack(layout, len(lengths), *lengths, type, offset))
        offset += nbytes + -nbytes % alignment
    begun = set()

    def pad() -> None:
        file.write(bytes(-file.tell() % alignment))

    def write(name: str, entry: Entry, piece: NDArray[Any]) -> None:
        if name not in begun:
            begun.add(name)
            pad()
        file.write(as_bytes(piece).data)

    yield write
    pad()


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """As ggml sees it, without leading axes of length 1."""
    return squeezed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape
