"""Opens whatever holds tensors: a file of any supported kind, or a folder of shards."""

from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits.files.folder import check_link, open_folder
from samebits.files.numpy_file import open_npy, open_npz
from samebits.files.safetensors_file import is_safetensors, open_safetensors
from samebits.files.stored import Stored, TensorFile
from samebits.files.stored import about as about
from samebits.files.text_file import read_text
from samebits.formats import Int
from samebits.formula.types import Type

_TEXT = (".csv", ".tsv", ".txt")
RAW = (".bin", ".raw")
_FEW = 8  # names in a message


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
        if path.suffix.lower() not in OPENERS and path.is_file() and is_safetensors(path):
            return open_safetensors(path)  # An output may have been given any name.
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
    """FILE, or FILE:NAME for one of its tensors or columns. A folder serves as FILE too."""
    for colon in (index for index, character in enumerate(argument) if character == ":"):
        if not Path(argument).exists() and colon and Path(argument[:colon]).exists():
            return Path(argument[:colon]), argument[colon + 1 :]
    return Path(argument), None


def read_array(argument: str, codes: Int | None = None) -> NDArray[Any]:
    """One array. Text is read as `codes` if those are given."""
    path, name = split_selector(argument)
    if is_text(path):
        with about(path):
            return read_text(path, name, codes)
    tensors = [pair for file in open_all(path) for pair in file.tensors.items()]
    with about(path):
        return chosen_tensor(tensors, name).read()


def chosen_tensor(tensors: Collection[tuple[str, Stored]], name: str | None) -> Stored:
    """The one of that name or, with no name, the only one."""
    found = [pair for pair in tensors if name in (pair[0], None)]
    if name is not None and len(found) > 1:
        raise ValueError(f"several of its files hold {name!r}. Name one of those files.")
    if len(found) != 1:
        names = [own for own, _ in tensors]
        shown = (name and get_close_matches(name[:200], names, _FEW, 0)) or names[:_FEW]
        which = f"{len(names):,}, such as {shown}" if len(names) > _FEW else shown
        lack = "" if name is None else f"it has no array {name!r}, so "
        raise ValueError(f"{lack}name one of its arrays as FILE:NAME. It has {which}.")
    ((name, tensor),) = found
    if tensor.type is None:
        raise ValueError(f"{name!r} is {tensor.type_name}, which cannot be read as numbers.")
    return tensor


def read_raw(path: Path, type: Type) -> NDArray[Any]:
    """A device's dump: a tensor's little-endian bytes, with no header."""
    size = path.stat().st_size
    if not path.is_file() or size % type.itemsize:
        raise ValueError(f"{path}: it must be a file of whole {type} values, not {size:,} bytes.")
    return np.fromfile(path, type)
