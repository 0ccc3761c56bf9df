"""The one cache of prepared calls. A key covers the request and every operand."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")
_MOST = 4096
CALLS: dict[Hashable, Any] = {}
_MOST_PACKED_BYTES = 1 << 29
PACKED: dict[Hashable, Any] = {}  # layers, which hold copies of their weights


def remember(key: Hashable, call: T) -> T:
    """It is read too often to keep track of what was used last, so it is emptied when full."""
    if len(CALLS) >= _MOST:
        CALLS.clear()
    CALLS[key] = call
    return call


def keep_packed(key: Hashable, layer: T) -> T:
    """Forgets the oldest layers, until those that are left are few and small enough."""
    PACKED.pop(key, None)
    PACKED[key], size = layer, 0
    for count, (other, own) in enumerate(reversed(PACKED.copy().items())):
        size += own.nbytes
        if count and (size > _MOST_PACKED_BYTES or count >= _MOST // 8):
            PACKED.pop(other, None)
    return layer


def prepared(prepare: Callable[..., T], *arguments: object) -> T:
    key = (prepare, *arguments)
    call: T = CALLS.get(key) or remember(key, prepare(*arguments))
    return call
