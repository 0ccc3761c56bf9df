"""Tells which library an array belongs to, without importing any."""

from typing import Any

_BY_PACKAGE = {
    "torch": "torch",
    "jax": "jax",
    "jaxlib": "jax",
    "tensorflow": "tensorflow",
    "keras": "tensorflow",
    "cupy": "cupy",
    "dask": "dask",
}


def framework_of(array: Any) -> str | None:
    """None for NumPy arrays, numbers and sequences."""
    for base in type(array).__mro__:
        framework = _BY_PACKAGE.get(base.__module__.partition(".")[0])
        if framework:
            return framework
    return None
