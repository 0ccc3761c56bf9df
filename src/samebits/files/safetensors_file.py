"""Safetensors files, a tensor at a time.

The library checks a file's layout. It would hold every tensor in memory to write them, and it
cannot hand NumPy every type, so the bytes are moved here.
"""

import json
from collections.abc import Iterable, Mapping
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from samebits.files.stored import Stored, TensorFile, as_bytes
from samebits.formula.types import INTEGERS, Type, bfloat16

METADATA = "__metadata__"
_NUMPY_NAMES = {
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "BOOL": "bool",
    "C64": "complex64",
}
_NUMPY_NAMES |= {f"{type.kind.upper()}{8 * type.itemsize}": type.name for type in INTEGERS}
TYPE_NAMES = {numpy_name: name for name, numpy_name in _NUMPY_NAMES.items()}


def _numpy_type(name: str) -> Type | None:
    if name not in _NUMPY_NAMES:
        return None
    return bfloat16() if name == "BF16" else np.dtype(_NUMPY_NAMES[name])


def open_safetensors(path: Path) -> TensorFile:
    with path.open("rb") as file:
        try:
            safe_open(path, "numpy")
        except SafetensorError as error:
            raise ValueError(
                f"it is damaged, truncated or not a safetensors file ({error})."
            ) from None
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    metadata, tensors = header.pop(METADATA, None) or {}, {}
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        (start, end), type, shape = (
            entry["data_offsets"],
            _numpy_type(entry["dtype"]),
            tuple(entry["shape"]),
        )
        read = partial(_read, path, 8 + length + start, end - start, type, shape)
        tensors[name] = Stored(entry["dtype"], type, shape, end - start, read)
    return TensorFile(path, tensors, metadata)


def _read(
    path: Path, offset: int, size: int, type: Type | None, shape: tuple[int, ...]
) -> NDArray[Any]:
    data = np.fromfile(path, np.uint8, size, offset=offset)
    if data.size != size:
        raise ValueError(f"{path} was truncated while it was being read.")
    return data if type is None else data.view(type).reshape(shape)


Entry = tuple[str, tuple[int, ...], int]  # type name, shape, bytes


def write_safetensors(
    file: BinaryIO,
    entries: Mapping[str, Entry],
    metadata: Mapping[str, str],
    contents: Iterable[tuple[str, NDArray[Any]]],
) -> None:
    """`contents` may come in any order, and need exist only one at a time."""
    if METADATA in entries:
        raise ValueError(f"a tensor cannot be called {METADATA}.")
    header: dict[str, Any] = {METADATA: dict(metadata)} if metadata else {}
    end = 0
    # With the widest types first, every tensor is aligned without gaps, which the format forbids.
    for name in sorted(
        entries, key=lambda name: -entries[name][2] // max(prod(entries[name][1]), 1)
    ):
        type_name, shape, size = entries[name]
        header[name] = {"dtype": type_name, "shape": shape, "data_offsets": (end, end + size)}
        end += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name, array in contents:
        file.seek(8 + len(text) + header[name]["data_offsets"][0])
        file.write(as_bytes(array).data)
        del array
