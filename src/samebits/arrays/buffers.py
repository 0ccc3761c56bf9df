"""Memory for results.

A large fresh array costs more in page faults than a kernel takes to fill it, so a buffer is used
again once nothing refers to it. Every view of a result holds a reference to its buffer.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits.formula.types import Type
from samebits.targets.cpu.memory import CACHE_LINE
from samebits.targets.problem import Shape, Spec

POOLED_FROM_BYTES = 1 << 15
POOL_BYTES = 1 << 29
_PER_SIZE = 4

_new_array: Callable[..., NDArray[Any]] = np.ndarray
_Entry = tuple[NDArray[np.uint8], int]  # a buffer, and its first offset on a cache line
_pool: dict[int, tuple[_Entry, ...]] = {}
_changing = threading.Lock()


def allocator(spec: Spec) -> Callable[[], NDArray[Any]]:
    if spec.nbytes < POOLED_FROM_BYTES:
        if spec == Spec.dense(spec.type, spec.shape):
            return partial(np.empty, spec.shape, spec.type)
        return partial(_new_array, spec.shape, spec.type, None, 0, spec.strides)
    granule = 1 << (spec.nbytes.bit_length() - 4)
    return partial(_pooled, *spec, -(-spec.nbytes // granule) * granule)


def aligned(spec: Spec) -> NDArray[Any]:
    """An array that starts on a cache line, however small."""
    if spec.nbytes >= POOLED_FROM_BYTES:
        return allocator(spec)()
    buffer, offset = _new_entry(spec.nbytes)
    return np.ndarray(spec.shape, spec.type, buffer, offset, spec.strides)


def release_memory() -> None:
    """Free the buffers kept for later results, at most 512 MiB. Results in use stay valid."""
    _pool.clear()


def _unused(entries: tuple[_Entry, ...], references: int) -> _Entry | None:
    # The buffer is held before it is counted, so two threads can never both find it unused.
    for buffer, offset in entries:
        if sys.getrefcount(buffer) == references:
            return buffer, offset
    return None


# How many references an unused buffer has in that loop depends on the interpreter.
_IDLE = next(count for count in range(9) if _unused(((np.empty(1, np.uint8), 0),), count))


def _pooled(type: Type, shape: Shape, strides: Shape | None, size: int) -> NDArray[Any]:
    buffer, offset = _unused(_pool.get(size, ()), _IDLE) or _fresh(size)
    return np.ndarray(shape, type, buffer, offset, strides)


def _new_entry(size: int) -> _Entry:
    buffer = np.empty(size + CACHE_LINE, np.uint8)
    return buffer, -buffer.ctypes.data % CACHE_LINE


def _fresh(size: int) -> _Entry:
    # Held here as well, or another thread could find it unused as soon as it is in the pool.
    buffer, offset = _new_entry(size)
    if size <= POOL_BYTES and _changing.acquire(blocking=False):
        try:
            _keep(size, (buffer, offset))
        finally:
            _changing.release()
    return buffer, offset


def _keep(size: int, entry: _Entry) -> None:
    """Add a buffer, and forget the oldest until the pool is within its bound."""
    room = min(_PER_SIZE, POOL_BYTES // size)
    _pool[size] = (*_pool.pop(size, ()), entry)[-room:]
    kept = 0
    for other, entries in reversed(list(_pool.items())):
        kept += other * len(entries)
        if kept > POOL_BYTES:
            _pool.pop(other, None)
