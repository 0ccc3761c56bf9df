"""Tells which library an array belongs to, without importing any."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_BY_PACKAGE = {
    "torch": "torch",
    "jax": "jax",
    "jaxlib": "jax",
    "tensorflow": "tensorflow",
    "cupy": "cupy",
    "dask": "dask",
}


def constant_when_traced(function: F) -> F:
    """Has `torch.compile` call the function as it traces, rather than trace into it.

    This is `torch.compiler.assume_constant_result`, without the import of PyTorch.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def torch_is_compiling() -> bool:
    """Whether `torch.compile` is tracing this Python code, which rules out caches."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


@constant_when_traced
def framework_of(kind: type) -> str | None:
    """The library of an array's type. None for NumPy arrays, numbers and sequences."""
    return _framework_of(kind)


@lru_cache(maxsize=256)
def _framework_of(kind: type) -> str | None:
    if any(base.__module__.endswith("backend.common.variables") for base in kind.__mro__):
        return "keras"
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((_BY_PACKAGE[package] for package in packages if package in _BY_PACKAGE), None)


def describe(array: Any) -> str:
    """For errors about an array that is in the wrong place."""
    place = f" on {array.device}" if hasattr(array, "device") else ""
    return f"a {type(array).__module__.partition('.')[0]} {type(array).__name__}{place}"
