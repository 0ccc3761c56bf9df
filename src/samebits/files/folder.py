"""A model's folder: shards, their indexes, and whatever lies beside them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from samebits.files.json_text import MOST_BYTES, parse_json
from samebits.files.safetensors_file import open_safetensors
from samebits.files.stored import TensorFile, about

# These hold the same weights again, in formats that are not converted.
_OTHER_WEIGHTS = (
    *(".bin", ".pt", ".pth", ".ckpt", ".h5", ".keras", ".msgpack", ".ot"),
    *(".onnx", ".onnx_data", ".onnx.data", ".tflite", ".pte", ".gguf"),
)


class Index(NamedTuple):
    path: Path
    content: dict[str, Any]
    shards: list[Path]


@dataclass
class Folder:
    """Every path starts with the folder's own, as it was given."""

    path: Path
    subfolders: list[Path] = field(default_factory=list)
    shards: list[TensorFile] = field(default_factory=list)
    indexes: list[Index] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)
    left_out: list[Path] = field(default_factory=list)

    @property
    def files(self) -> list[Path]:
        return [
            *(own.path for own in self.shards),
            *(own.path for own in self.indexes),
            *self.others,
        ]


def is_shard(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors" and not path.name.startswith(".")


def is_index(path: Path) -> bool:
    return path.match("*.safetensors.index*.json") and not path.name.startswith(".")


def check_link(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise ValueError(f"{path} is a broken link: {path.readlink()} does not exist.")


def open_folder(path: Path, *, shallow: bool = False) -> Folder:
    """Links are followed. If `shallow`, all files but the top's shards and indexes are `others`."""
    folder, indexes = Folder(path), []
    for child in _walk(path):
        counts = not shallow or child.parent == path
        if _is_left_out(child) and not (shallow and child.is_file()):
            folder.left_out.append(child)
        elif child.is_dir():
            folder.subfolders.append(child)
        elif counts and is_shard(child):
            with about(child):
                folder.shards.append(open_safetensors(child))
        elif counts and is_index(child):
            indexes.append(child)
        else:
            folder.others.append(child)
    if not folder.shards:
        raise ValueError(f"{path}: the folder has no .safetensors file.")
    shards = {shard.path: shard for shard in folder.shards}
    for index in indexes:
        with about(index):
            folder.indexes.append(_read_index(index, shards))
    return folder


def _is_left_out(path: Path) -> bool:
    name = path.name.lower()
    if path.is_dir():
        return name.startswith(".") or name == "lost+found"
    hidden_shard = name.startswith(".") and name.endswith(".safetensors")
    pipe_or_device = path.exists() and not path.is_file()
    return (
        name.removesuffix(".index.json").endswith(_OTHER_WEIGHTS) or hidden_shard or pipe_or_device
    )


def _walk(root: Path) -> Iterator[Path]:
    """Everything in a folder, parents first, without entering what is left out."""
    waiting: list[tuple[Path, ...]] = [(root,)]
    while waiting:
        chain = waiting.pop()
        for child in sorted(chain[-1].iterdir()):
            if not _is_left_out(child):
                check_link(child)
                if child.is_dir():
                    place = os.path.realpath(child)
                    if any(parent.resolve().is_relative_to(place) for parent in chain):
                        raise ValueError(f"{child} is a link to a folder that holds it.")
                    waiting.append((*chain, child))
            yield child


def _read_index(path: Path, shards: dict[Path, TensorFile]) -> Index:
    with path.open("rb") as file:
        content = parse_json(file.read(min(path.stat().st_size, MOST_BYTES + 1)))
    places = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(places, dict) or not all(type(own) is str for own in places.values()):
        raise ValueError("it has no weight_map from tensors to files.")
    named = {own: path.parent / own for own in dict.fromkeys(places.values())}
    for name, own in places.items():
        if named[own] not in shards or name not in shards[named[own]].tensors:
            raise ValueError(f"it puts {name!r} in {own!r}, which is missing or lacks it.")
    return Index(path, content, sorted(set(named.values())))
