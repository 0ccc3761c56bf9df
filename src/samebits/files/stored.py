"""Tensors that are known by type and shape, and read only when they are needed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits.formula.types import FLOATS, Type


@dataclass(frozen=True)
class Stored:
    type_name: str  # as safetensors has it
    type: Type | None  # None if NumPy has no such type. It is then read as bytes.
    shape: tuple[int, ...]
    nbytes: int
    read: Callable[[], NDArray[Any]]

    @property
    def is_float(self) -> bool:
        return self.type is not None and self.type in FLOATS

    @property
    def is_weight(self) -> bool:
        """Whether `quantize` codes it."""
        return self.is_float and len(self.shape) >= 2


@dataclass(frozen=True)
class TensorFile:
    path: Path
    tensors: dict[str, Stored]
    metadata: dict[str, str] = field(default_factory=dict)


def as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
