"""Sends an operation to the adapter of its arrays' library."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from numpy import ndarray

from samebits import arrays
from samebits.arrays import numpy as numpy_adapter
from samebits.arrays.host import HostCall, remember
from samebits.libraries import constant_when_traced, framework_of
from samebits.operations.operation import Operation

# Calls on plain NumPy arrays with checked parameters, which need no second look.
_seen: dict[tuple[Any, ...], HostCall] = {}


def execute(
    operation: Operation, tensors: tuple[Any, ...], parameters: tuple[Any, ...], out: Any = None
) -> list[Any]:
    """Every result of the operation. `out` takes the first."""
    first, last = tensors[0], tensors[-1]
    if type(first) is ndarray and type(last) is ndarray and out is None:
        key: tuple[Any, ...] = (operation, len(parameters), first.dtype, first.shape, first.strides)
        if len(tensors) > 1:
            key += (last.dtype, last.shape, last.strides)
        call = _seen.get(key) or _first_sight(key, operation, tensors, parameters)
        if call:
            return call.run(tensors + parameters)
    if "keras" in sys.modules:
        tensors, parameters = _without_keras(tensors), _without_keras(parameters)
        first, last = tensors[0], tensors[-1]
    framework = (
        framework_of(type(first)) or framework_of(type(last)) or _tracing_framework(parameters)
    )
    return _adapter(framework).execute(operation, tensors, parameters, out)  # type: ignore[no-any-return]


def _first_sight(
    key: tuple[Any, ...], operation: Operation, tensors: Sequence[Any], parameters: Sequence[Any]
) -> HostCall | None:
    held = any(form.signature is None for form in operation.forms)
    if held or any(numpy_adapter.as_array(tensor, "") is not tensor for tensor in tensors):
        return None
    return remember(_seen, key, numpy_adapter.prepare(operation, tensors, parameters))


def _without_keras(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """A Keras variable stands for an array of whichever library is its backend."""
    return tuple([o.value if framework_of(type(o)) == "keras" else o for o in operands])


def _tracing_framework(parameters: Sequence[Any]) -> str | None:
    """JAX code passes NumPy data beside traced parameters, which only JAX can then work with."""
    traced = any("Tracer" in type(parameter).__name__ for parameter in parameters)
    return "jax" if traced else None


def _adapter(framework: str | None) -> Any:
    _import(framework or "numpy")
    return getattr(arrays, framework or "numpy")


@constant_when_traced
def _import(name: str) -> None:
    if not hasattr(arrays, name):
        import_module(f"samebits.arrays.{name}")
