"""Opens whatever holds tensors: a file of any supported kind, or a folder of shards."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits.files.folder import check_link, open_folder
from samebits.files.numpy_file import open_npy, open_npz
from samebits.files.safetensors_file import open_safetensors
from samebits.files.stored import Stored, TensorFile
from samebits.files.stored import about as about
from samebits.files.text_file import read_text
from samebits.formats import Int
from samebits.formula.types import Type

_TEXT = (".csv", ".tsv", ".txt")
RAW = (".bin", ".raw")


def is_text(path: Path) -> bool:
    return path.suffix.lower() in _TEXT


def _open_text(path: Path) -> TensorFile:
    array = read_text(path)
    return TensorFile(
        path, {path.stem: Stored("F32", array.dtype, array.shape, array.nbytes, lambda: array)}
    )


OPENERS = {".safetensors": open_safetensors, ".npy": open_npy, ".npz": open_npz} | dict.fromkeys(
    _TEXT, _open_text
)


def open_file(path: Path) -> TensorFile:
    check_link(path)
    path.stat()
    with about(path):
        if path.suffix.lower() not in OPENERS or not path.is_file():
            pickled = " A pickled checkpoint is never loaded." * (
                path.suffix in (".pt", ".pth", ".bin", ".pkl", ".ckpt")
            )
            raise ValueError(
                f"it must be a file whose name ends in one of {', '.join(OPENERS)}.{pickled}"
            )
        return OPENERS[path.suffix.lower()](path)


def open_all(path: Path) -> list[TensorFile]:
    """One file, or every shard of a folder."""
    return open_folder(path).shards if path.is_dir() else [open_file(path)]


def split_selector(argument: str) -> tuple[Path, str | None]:
    """FILE, or FILE:NAME for one of its tensors or columns."""
    for colon in (index for index, character in enumerate(argument) if character == ":"):
        if not Path(argument).exists() and Path(argument[:colon]).is_file():
            return Path(argument[:colon]), argument[colon + 1 :]
    return Path(argument), None


def read_array(argument: str, codes: Int | None = None) -> NDArray[Any]:
    """One array. Text is read as `codes` if those are given."""
    path, name = split_selector(argument)
    if is_text(path):
        with about(path):
            return read_text(path, name, codes)
    tensors = open_file(path).tensors
    with about(path):
        if name is None and len(tensors) == 1:
            (name,) = tensors
        if name not in tensors:
            raise ValueError(f"name one of its arrays as FILE:NAME. It has {list(tensors)[:20]}.")
        if tensors[name].type is None:
            raise ValueError(
                f"{name!r} is {tensors[name].type_name}, which cannot be read as numbers."
            )
        return tensors[name].read()


def read_raw(path: Path, type: Type) -> NDArray[Any]:
    """A device's dump: a tensor's little-endian bytes, with no header."""
    size = path.stat().st_size
    if not path.is_file() or size % type.itemsize:
        raise ValueError(f"{path}: it must be a file of whole {type} values, not {size:,} bytes.")
    return np.fromfile(path, type)
