"""The interface between a format and the writing that all formats share.

A format is a `Writer`. It says what each stored tensor turns into, and checks all that it can,
before anything is written. Overwriting, folders, progress and the error's limit are not its job.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from samebits.checkpoint.selection import Selection
from samebits.files.folder import Folder
from samebits.files.safetensors_file import TYPE_NAMES, numpy_type, writing_safetensors
from samebits.files.stored import PIECE_BYTES, Entry, Stored, TensorFile, Write, as_bytes


class Loss(NamedTuple):
    """What coding did to one tensor."""

    error: float
    # For a limit that the error passes: options that would meet it, or None if none is known.
    remedy: Callable[[float], str | None]
    is_meant: bool = False  # so only a limit that the user sets applies to it


class Job(NamedTuple):
    name: str
    bytes_read: int
    entries: dict[str, Entry]  # what it writes, at most
    run: Callable[[Write], Loss | None]
    converts: bool = True


class Plan(NamedTuple):
    """One file of the output."""

    source: TensorFile
    jobs: list[Job]
    writing: Callable[[BinaryIO], AbstractContextManager[Write]]


class Writer(Protocol):
    def plan(self, shards: Sequence[TensorFile]) -> list[Plan]:
        """All shards come at once, as a tensor's fate may depend on another shard."""

    def file_name(self, name: str) -> str:
        """What a shard or an index of the input's folder is called in the output's."""


class Order(NamedTuple):
    """What a user asks of a scheme. It must refuse an option that it has no use for."""

    scheme: str
    source: Path
    target: Path
    ignore: Sequence[str]
    block_size: int | None
    imatrix: str | Path | None = None  # as it was typed
    linear: Sequence[str] = ()


class Conversion(NamedTuple):
    source: Folder | TensorFile
    writer: Writer
    selection: Selection | None = None
    rewritten: Mapping[Path, bytes] = {}  # new contents for some of a folder's other files
    notes: Mapping[str, Any] = {}  # further fields of the summary


def entries_of(jobs: Sequence[Job]) -> dict[str, Entry]:
    return {name: entry for job in jobs for name, entry in job.entries.items()}


def result_of(job: Job) -> Stored:
    """The one tensor that it writes. Reading that runs the job."""
    type_name, shape, nbytes = job.entries[job.name]
    type = numpy_type(type_name)

    def read() -> NDArray[Any]:
        data = BytesIO()
        job.run(lambda name, entry, piece: data.writelines([as_bytes(piece).data]))
        return np.frombuffer(data.getbuffer(), type).reshape(shape)

    return Stored(type_name, type, shape, nbytes, read)


def safetensors_plan(source: TensorFile, jobs: list[Job], metadata: Mapping[str, str]) -> Plan:
    writing = partial(writing_safetensors, planned=entries_of(jobs), metadata=metadata)
    return Plan(source, jobs, writing)


def copy_job(name: str, stored: Stored) -> Job:
    if stored.type is not None and stored.type.name not in TYPE_NAMES:
        raise ValueError(f"tensor {name!r} is {stored.type}, which safetensors cannot hold.")
    entry = Entry(stored.type_name, stored.shape, stored.nbytes)

    def run(write: Write) -> None:
        for piece in stored.pieces(PIECE_BYTES):
            write(name, entry, piece)

    return Job(name, stored.nbytes, {name: entry}, run, converts=False)
