"""Memory for results.

A large fresh array costs more in page faults than a kernel takes to fill it, so a result's memory
is used again once the result is gone. Every view of a result keeps the result alive.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits.arrays.cache import PACKED
from samebits.compiler.cpu.memory import CACHE_LINE
from samebits.compiler.problem import Spec
from samebits.formula.types import Shape, Type

POOLED_FROM_BYTES = 1 << 15
POOL_BYTES = 1 << 29
_PER_SIZE = 12  # as many as a checkpoint's threads have in use
_new_array: Callable[..., NDArray[Any]] = np.ndarray


class _Memory(np.ndarray[Any, Any]):
    """Of a class of its own, or NumPy would let a result's views refer to it directly."""

    offset: int  # of its first cache line
    lease: "_Lease"


class _Lease(weakref.ref[NDArray[Any]]):
    """Watches a result, and joins the idle ones when that is gone."""

    __slots__ = ("memory",)
    memory: "weakref.ref[_Memory]"


# By size. A lease is idle once, and `pop` gives it to one taker, so no two results share memory.
_kept: dict[int, tuple[_Memory, ...]] = {}
_idle: dict[int, deque[_Lease]] = {}
_changing = threading.Lock()


def allocator(spec: Spec, *, aligned: bool = False) -> Callable[[], NDArray[Any]]:
    """A large array starts on a cache line, and with `aligned` so does any."""
    if spec.nbytes < POOLED_FROM_BYTES and not aligned:
        if spec == Spec.dense(spec.type, spec.shape):
            return partial(np.empty, spec.shape, spec.type)
        return partial(_new_array, spec.shape, spec.type, None, 0, spec.strides)
    granule = max(1 << spec.nbytes.bit_length() >> 4, CACHE_LINE)
    size = max(-(-spec.nbytes // granule), 1) * granule
    return partial(_pooled, *spec, size, _idle.setdefault(size, deque()))


def release_memory() -> None:
    """Free the buffers and packed weights kept for later calls. Results in use stay valid."""
    _kept.clear()
    PACKED.clear()


def kept_bytes() -> int:
    return sum(size * len(buffers) for size, buffers in _kept.copy().items())


def _pooled(
    type: Type, shape: Shape, strides: Shape | None, size: int, idle: deque[_Lease]
) -> NDArray[Any]:
    try:
        while (memory := idle.pop().memory()) is None:
            pass
    except IndexError:
        memory = _fresh(size)
    result = _new_array(shape, type, memory, memory.offset, strides)
    memory.lease = lease = _Lease(result, idle.append)
    lease.memory = weakref.ref(memory)
    return result


def _fresh(size: int) -> _Memory:
    memory = _Memory(size + CACHE_LINE, np.uint8)
    memory.offset = -memory.ctypes.data % CACHE_LINE
    if size <= POOL_BYTES and _changing.acquire(blocking=False):
        try:
            _keep(size, memory)
        finally:
            _changing.release()
    return memory


def _keep(size: int, memory: _Memory) -> None:
    """Add a buffer, and forget the oldest until the pool is within its bound."""
    room = min(_PER_SIZE, POOL_BYTES // size)
    _kept[size] = (*_kept.pop(size, ()), memory)[-room:]
    kept = 0
    for other, buffers in reversed(list(_kept.items())):
        kept += other * len(buffers)
        if kept > POOL_BYTES:
            _kept.pop(other, None)
