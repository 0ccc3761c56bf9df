"""The one cache of prepared calls. A key covers the request and every operand."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")
_MOST = 4096
CALLS: dict[Hashable, Any] = {}


def remember(key: Hashable, call: T) -> T:
    """It is read too often to keep track of what was used last, so it is emptied when full."""
    if len(CALLS) >= _MOST:
        CALLS.clear()
    CALLS[key] = call
    return call


def prepared(prepare: Callable[..., T], *arguments: object) -> T:
    key = (prepare, *arguments)
    call: T = CALLS.get(key) or remember(key, prepare(*arguments))
    return call
