"""Opens whatever holds tensors: a file of any supported kind, or a folder of shards."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from samebits.files.numpy_file import open_npy, open_npz
from samebits.files.safetensors_file import open_safetensors
from samebits.files.stored import Stored, TensorFile
from samebits.files.text_file import read_text
from samebits.formula import Int

INDEXES = "*.safetensors.index*.json"
_TEXT = (".csv", ".tsv", ".txt")


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Errors say which file or tensor they are about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{subject}: {error}") from None


def _open_text(path: Path) -> TensorFile:
    array = read_text(path)
    return TensorFile(
        path, {path.stem: Stored("F32", array.dtype, array.shape, array.nbytes, lambda: array)}
    )


OPENERS = {".safetensors": open_safetensors, ".npy": open_npy, ".npz": open_npz} | dict.fromkeys(
    _TEXT, _open_text
)


def open_file(path: Path) -> TensorFile:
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
    """One file, or every safetensors file of a folder, checked against the folder's index."""
    if not path.is_dir():
        return [open_file(path)]
    shards = {
        p.name: open_file(p)
        for p in sorted(path.glob("*.safetensors"))
        if not p.name.startswith(".")
    }
    if not shards:
        raise ValueError(f"{path}: the folder has no .safetensors file.")
    for index in path.glob(INDEXES):
        for name, shard in read_index(index)["weight_map"].items():
            if shard not in shards or name not in shards[shard].tensors:
                raise ValueError(
                    f"{index}: it puts {name!r} in {shard!r}, which is missing or lacks it."
                )
    return list(shards.values())


def read_index(path: Path) -> dict[str, Any]:
    with about(path):
        index = json.loads(path.read_bytes())
        places = index.get("weight_map") if isinstance(index, dict) else None
        if not isinstance(places, dict) or not all(
            isinstance(shard, str) for shard in places.values()
        ):
            raise ValueError("it has no weight_map from tensors to files.")
    return dict(index)


def split_selector(argument: str) -> tuple[Path, str | None]:
    """FILE, or FILE:NAME for one of its tensors or columns."""
    for colon in (index for index, character in enumerate(argument) if character == ":"):
        if not Path(argument).exists() and Path(argument[:colon]).is_file():
            return Path(argument[:colon]), argument[colon + 1 :]
    return Path(argument), None


def read_array(argument: str, codes: Int | None = None) -> NDArray[Any]:
    """One array. Text is read as `codes` if those are given."""
    path, name = split_selector(argument)
    if path.suffix.lower() in _TEXT:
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
