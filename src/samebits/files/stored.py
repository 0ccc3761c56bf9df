"""Tensors that are known by type and shape, and read only when they are needed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samebits.formula.types import FLOATS, Type

PIECE_BYTES = 1 << 22  # stays in the cache from being read to being written


@dataclass(frozen=True)
class Stored:
    type_name: str  # as safetensors has it
    type: Type | None  # None if NumPy has no such type. It is then read as bytes.
    shape: tuple[int, ...]
    nbytes: int
    read: Callable[[], NDArray[Any]]
    # From an offset and a count, where the file holds the bytes plainly.
    read_bytes: Callable[[int, int], NDArray[np.uint8]] | None = None

    @property
    def is_float(self) -> bool:
        return self.type is not None and self.type in FLOATS

    @property
    def is_weight(self) -> bool:
        """Whether `quantize` codes it."""
        return self.is_float and len(self.shape) >= 2

    def pieces(self, size: int) -> Iterator[NDArray[np.uint8]]:
        """Its bytes in row-major order, `size` at a time. An empty tensor has one piece."""
        if not self.nbytes:
            yield np.empty(0, np.uint8)
        elif self.read_bytes:
            for start in range(0, self.nbytes, size):
                yield self.read_bytes(start, min(size, self.nbytes - start))
        else:
            yield from np.split(as_bytes(self.read()), range(size, self.nbytes, size))


@dataclass(frozen=True)
class TensorFile:
    path: Path
    tensors: dict[str, Stored]
    metadata: dict[str, str] = field(default_factory=dict)


class Entry(NamedTuple):
    """A tensor that is to be written."""

    type_name: str
    shape: tuple[int, ...]
    nbytes: int


# Takes a tensor's name, its entry, and its next piece. A tensor's pieces follow one another.
Write = Callable[[str, Entry, NDArray[Any]], None]


def as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Errors say which file or tensor they are about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{subject}: {error}") from None
