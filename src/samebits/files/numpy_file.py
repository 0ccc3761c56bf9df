""".npy and .npz files. Nothing is unpickled, and nothing is allocated on a header's word alone."""

import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from math import prod
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from samebits.files.safetensors_file import TYPE_NAMES, numpy_type
from samebits.files.stored import Entry, Stored, TensorFile, Write, as_bytes

MOST_EXPANDED_BYTES = 1 << 31  # of an archive's compressed members together

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


def open_npy(path: Path) -> TensorFile:
    return TensorFile(path, {path.stem: _stored(lambda: path.open("rb"), path.stat().st_size)})


def open_npz(path: Path) -> TensorFile:
    with _refusing_damage():
        # Opening reads the whole directory, so the members share this. It closes when they go.
        archive = zipfile.ZipFile(path)
    members = archive.infolist()
    expanded = sum(m.file_size for m in members if m.compress_type != zipfile.ZIP_STORED)
    if expanded > MOST_EXPANDED_BYTES:
        raise ValueError(
            f"it expands to {expanded:,} bytes, past the limit of 2 GiB for compressed archives."
        )
    if sum(m.file_size for m in members) - expanded > path.stat().st_size:
        raise ValueError("it is damaged: its directory claims more than the file holds.")
    tensors = {
        m.filename.removesuffix(".npy"): _stored(partial(_member, archive, m), m.file_size)
        for m in members
    }
    if len(tensors) != len(members):
        raise ValueError("it has two arrays of one name.")
    return TensorFile(path, tensors)


@contextmanager
def writing_npy(file: BinaryIO, entry: Entry) -> Iterator[Write]:
    def write(name: str, entry: Entry, piece: NDArray[Any]) -> None:
        file.write(as_bytes(piece).data)

    description = np.dtype(numpy_type(entry.type_name)).str
    header = {"descr": description, "fortran_order": False, "shape": entry.shape}
    np.lib.format.write_array_header_1_0(file, header)
    yield write


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"it is damaged, truncated or not an .npz archive ({error}).") from None


@contextmanager
def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    with _refusing_damage(), archive.open(member) as file:
        yield file


def _stored(opener: Opener, size: int) -> Stored:
    with opener() as file:
        try:
            old = np.lib.format.read_magic(file) == (1, 0)
            read_header = (
                np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            )
            shape, _, type = read_header(file)
        except (ValueError, SyntaxError, tokenize.TokenError) as error:
            raise ValueError(f"it is damaged, truncated or not a NumPy array ({error}).") from None
        except (MemoryError, RecursionError):  # Python's parser raises either.
            raise ValueError("it is damaged: its header is nested too deep.") from None
        present = size - file.tell()
    if type.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded. Save plain arrays.")
    nbytes, type = prod(shape) * type.itemsize, type.newbyteorder("=")
    if nbytes != present or min(shape, default=0) < 0:
        raise ValueError(
            f"its header claims {nbytes:,} bytes of {type} {shape}, but it holds {present:,}."
        )
    return Stored(TYPE_NAMES.get(type.name, str(type)), type, shape, nbytes, partial(_read, opener))


def _read(opener: Opener) -> NDArray[Any]:
    with opener() as file:
        array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    return (
        array
        if array.dtype.isnative
        else array.byteswap(inplace=True).view(array.dtype.newbyteorder())
    )
