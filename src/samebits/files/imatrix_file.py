"""llama.cpp's importance matrices: the mean square of each input of each weight matrix."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from gguf import Keys
from numpy.typing import NDArray

from samebits.files.gguf_file import mapped, open_gguf
from samebits.files.safetensors_file import stored_at
from samebits.files.stored import Entry, Stored, about

_SUMS, _COUNTS = ".in_sum2", ".counts"
_MOST_NAME_BYTES = 4096


@dataclass(frozen=True)
class Imatrix:
    typed_path: str
    # For each tensor, a function that reads its columns' importance, expert after expert.
    entries: dict[str, Callable[[], NDArray[np.float32]]]
    dataset: str | None
    chunks: int


def open_imatrix(typed_path: str | Path) -> Imatrix:
    """A GGUF file, or one in the older format, whatever its name."""
    path = Path(typed_path)
    with mapped(path, "an importance matrix") as cursor:
        is_gguf = cursor.data[:4] == b"GGUF"
    imatrix = (_from_gguf if is_gguf else _from_older_format)(path, os.fspath(typed_path))
    with about(path), np.errstate(all="ignore"):
        if not imatrix.entries:
            raise ValueError("it is not an importance matrix, or has no entries.")
        for name, read in imatrix.entries.items():
            if not np.isfinite(read()).all():
                raise ValueError(f"the importance of {name!r} is not finite.")
    return imatrix


def _from_gguf(path: Path, typed_path: str) -> Imatrix:
    file, entries = open_gguf(path), dict[str, Callable[[], NDArray[np.float32]]]()
    with about(path):
        for own in (name for name in file.tensors if name.endswith((_SUMS, _COUNTS))):
            name = own.rpartition(".")[0]
            sums, counts = (file.tensors.get(name + suffix) for suffix in (_SUMS, _COUNTS))
            if not (sums and counts and _belong_together(sums, counts)):
                raise ValueError(f"it lacks float32 sums for {name!r}, with a count for each row.")
            entries[name] = partial(_means, sums, counts)
        if not entries:
            return Imatrix(typed_path, {}, None, 0)
        dataset, chunks = file.first(Keys.IMatrix.DATASETS, str), Keys.IMatrix.CHUNK_COUNT
        return Imatrix(typed_path, entries, dataset, file.first(chunks, int))


def _belong_together(sums: Stored, counts: Stored) -> bool:
    are_floats = sums.type_name == counts.type_name == "F32"
    return are_floats and counts.nbytes * sums.shape[-1] == sums.nbytes


def _means(sums: Stored, counts: Stored) -> NDArray[np.float32]:
    """The columns of an expert that was never used all count alike."""
    each = counts.read().reshape(-1, 1)
    rows = sums.read().reshape(len(each), -1)
    means = np.ones_like(rows)
    np.divide(rows, each, out=means, where=each > 0)
    return means.ravel()


def _from_older_format(path: Path, typed_path: str) -> Imatrix:
    entries = dict[str, Callable[[], NDArray[np.float32]]]()
    with mapped(path, "an importance matrix") as cursor:
        for _ in range(cursor.number("<i")):
            name = cursor.text("<i", _MOST_NAME_BYTES)
            calls, count = cursor.number("<i"), cursor.number("<i")
            if count < 1:
                raise ValueError(f"it claims {count} values for {name!r}")
            sums = stored_at(path, cursor.skip(4 * count), Entry("F32", (count,), 4 * count))
            entries[name] = partial(_per_call, sums, max(calls, 1))
        if cursor.position == len(cursor.data):
            return Imatrix(typed_path, entries, None, 0)
        chunks = cursor.number("<i")
        return Imatrix(typed_path, entries, cursor.text("<i", _MOST_NAME_BYTES), chunks)


def _per_call(sums: Stored, calls: int) -> NDArray[np.float32]:
    means: NDArray[np.float32] = sums.read() / np.float32(calls)
    return means
