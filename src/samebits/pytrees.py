"""Makes the grids JAX pytrees and our kernels known to XLA, once JAX has been imported."""

import sys
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from samebits.libraries import torch_is_compiling

# The classes that are still to be registered.
waiting: list[Any] = []


class _Static:
    """Keeps a value out of the leaves. `jit` would narrow it to 32 bits, and so change results."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = (np.result_type(value), np.shape(value), np.asarray(value).tobytes())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def register_if_possible() -> None:
    if "jax" not in sys.modules or torch_is_compiling() or not waiting:
        return
    tree_util = sys.modules.get("jax.tree_util")
    while waiting and hasattr(tree_util, "register_pytree_node"):
        kind = waiting.pop()
        tree_util.register_pytree_node(kind, _flatten, partial(_unflatten, kind))  # type: ignore[union-attr]
        if not waiting and hasattr(sys.modules["jax"], "ffi"):
            # A compiled function may be loaded and run before any of ours is called.
            import_module("samebits.arrays.xla.handlers")


def _is_static(operand: Any, params: Any) -> bool:
    if type(operand) is np.ndarray:
        fits_int32 = operand.dtype.kind == "i" and params.dtype.bits < 32
        return operand.itemsize == 8 and not fits_int32
    return type(operand) in (int, float)


def _flatten(params: Any) -> tuple[list[Any], Any]:
    fixed = getattr(params, "_static", None) or [_is_static(o, params) for o in params._values]
    pairs = list(zip(params._values, fixed, strict=True))
    statics = tuple(_Static(operand) if static else None for operand, static in pairs)
    leaves = [operand for operand, static in pairs if not static]
    return leaves, (params._form._replace(is_checked=False), statics)


def _unflatten(kind: Any, structure: Any, leaves: Any) -> Any:
    """JAX also passes leaves that are no arrays at all, so nothing is checked here."""
    form, statics = structure
    rest = iter(leaves)
    params = object.__new__(kind)
    params._form, params._static = form, [static is not None for static in statics]
    params._values = tuple(next(rest) if static is None else static.value for static in statics)
    return params
