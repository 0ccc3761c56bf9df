"""Safetensors files, a piece of a tensor at a time.

The safetensors library maps a whole file to open it, holds every tensor in memory to write them,
and cannot hand NumPy every type.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from math import gcd, prod
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from samebits.arrays.buffers import allocator
from samebits.compiler.problem import Spec
from samebits.files.json_text import MOST_BYTES, parse_json
from samebits.files.stored import PIECE_BYTES, Entry, Stored, TensorFile, Write, as_bytes
from samebits.formula.types import INTEGERS, U8, Type, named_type

METADATA = "__metadata__"
_MOST_DIMENSIONS = 64  # as in NumPy
_NUMPY_NAMES = {
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "BOOL": "bool",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_NUMPY_NAMES |= {f"{type.kind.upper()}{8 * type.itemsize}": type.name for type in INTEGERS}
TYPE_NAMES = {numpy_name: name for name, numpy_name in _NUMPY_NAMES.items()}


def numpy_type(name: str) -> Type | None:
    return named_type(_NUMPY_NAMES[name]) if name in _NUMPY_NAMES else None


def entry_for(type: Type, shape: tuple[int, ...]) -> Entry:
    return Entry(TYPE_NAMES[type.name], shape, prod(shape) * type.itemsize)


def is_shape(lengths: object) -> bool:
    return (
        isinstance(lengths, list)
        and len(lengths) <= _MOST_DIMENSIONS
        and all(type(length) is int and 0 <= length < 2**63 for length in lengths)
    )


def is_safetensors(path: Path) -> bool:
    """Whether it starts as one does: with its header's length, and then JSON."""
    with path.open("rb") as file:
        return int.from_bytes(file.read(8), "little") <= MOST_BYTES and file.read(1) == b"{"


def open_safetensors(path: Path) -> TensorFile:
    try:
        return _open(path)
    except ValueError as error:
        raise ValueError(f"it is damaged, truncated or not a safetensors file ({error}).") from None


def _open(path: Path) -> TensorFile:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        start, present = 8 + length, path.stat().st_size - 8 - length
        if present < 0 or length > MOST_BYTES:
            raise ValueError(f"its header claims to be {length:,} bytes long")
        header = parse_json(file.read(length).decode())
    if not isinstance(header, dict):
        raise ValueError("its header is no table of tensors")
    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(type(own) is str for own in metadata.values()):
        raise ValueError("its metadata is not all text")

    tensors, end = {}, 0
    for offset, size, name in sorted((*_extent(name, own), name) for name, own in header.items()):
        if offset != end:
            raise ValueError(f"tensor {name!r} does not start where the one before it ends")
        type_name, shape = header[name]["dtype"], tuple(header[name]["shape"])
        tensors[name] = stored_at(path, start + offset, Entry(type_name, shape, size))
        end += size
    if end != present:
        raise ValueError(f"its header claims {end:,} bytes of tensors, but it holds {present:,}")
    return TensorFile(path, tensors, metadata)


def _extent(name: str, fields: object) -> tuple[int, int]:
    """The offset and the size of a tensor, which must suit its type and shape."""
    match fields:
        case {"dtype": str(type_name), "shape": shape, "data_offsets": [int(start), int(end)]}:
            if is_shape(shape) and prod(shape) * _bits(type_name) == 8 * (end - start):
                return start, end - start
    raise ValueError(f"the type, shape and offsets of tensor {name!r} do not agree")


def _bits(type_name: str) -> int:
    if narrow_float := re.fullmatch(r"F([468])(_E\dM\d\w*)?", type_name):
        return int(narrow_float[1])
    if (type := numpy_type(type_name)) is None:
        raise ValueError(f"the type {type_name[:20]!r} is unknown")
    return 8 * type.itemsize


def stored_at(path: Path, offset: int, entry: Entry) -> Stored:
    """A tensor whose bytes lie plainly in a file."""
    read, read_bytes = partial(_read, path, offset, entry), partial(_read_bytes, path, offset)
    type = numpy_type(entry.type_name)
    return Stored(entry.type_name, type, entry.shape, entry.nbytes, read, read_bytes)


def _read_bytes(path: Path, base: int, offset: int, count: int) -> NDArray[np.uint8]:
    data = allocator(Spec.dense(U8, (count,)))()  # fresh pages would cost more than the reading
    with path.open("rb") as file:
        file.seek(base + offset)
        if file.readinto(data.data) != count:
            raise ValueError(f"{path} was truncated while it was being read.")
    return data


def _read(path: Path, base: int, entry: Entry) -> NDArray[Any]:
    data, type = _read_bytes(path, base, 0, entry.nbytes), numpy_type(entry.type_name)
    return data if type is None else data.view(type).reshape(entry.shape)


@contextmanager
def writing_safetensors(
    file: BinaryIO, planned: Mapping[str, Entry], metadata: Mapping[str, str]
) -> Iterator[Write]:
    """The header is written last, so a tensor may turn out smaller than it was `planned`.

    The format forbids gaps. So that every tensor is aligned all the same, those whose size is no
    multiple of 8 wait in scratch files, and go at the end: first multiples of 4, then 2, then 1.
    """
    if METADATA in planned:
        raise ValueError(f"a tensor cannot be called {METADATA}.")
    most = sum(entry.nbytes for entry in planned.values())
    room = len(_header(metadata, planned, dict.fromkeys(planned, most)))
    room += -room % 8
    if room > MOST_BYTES:
        raise ValueError("the output's header would be past the format's limit of 100 MB.")
    file.seek(8 + room)
    entries: dict[str, Entry] = {}

    def alignment(name: str) -> int:
        return gcd(entries[name].nbytes, 8)

    def write(name: str, entry: Entry, piece: NDArray[Any]) -> None:
        entries[name] = entry
        places[alignment(name)].write(as_bytes(piece).data)

    scratch = partial(tempfile.SpooledTemporaryFile, PIECE_BYTES, dir=Path(file.name).parent)
    with ExitStack() as stack:
        waiting = {size: stack.enter_context(scratch()) for size in (4, 2, 1)}
        places: dict[int, IO[bytes]] = {8: file, **waiting}
        yield write
        for place in waiting.values():
            place.seek(0)
            shutil.copyfileobj(place, file)

    offsets, end = {}, 0
    for name in sorted(entries, key=alignment, reverse=True):
        offsets[name] = end
        end += entries[name].nbytes
    header = _header(metadata, entries, offsets)
    assert len(header) <= room, "a tensor is larger than was planned"
    file.seek(0)
    file.write(room.to_bytes(8, "little") + header.ljust(room))


def _header(
    metadata: Mapping[str, str], entries: Mapping[str, Entry], offsets: Mapping[str, int]
) -> bytes:
    header: dict[str, object] = {METADATA: dict(metadata)} if metadata else {}
    for name, start in offsets.items():
        type_name, shape, size = entries[name]
        header[name] = {"dtype": type_name, "shape": shape, "data_offsets": (start, start + size)}
    return json.dumps(header, separators=(",", ":")).encode()
