"""Sends a request to the adapter of its arrays' library."""

import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

from numpy import ndarray

from samebits import arrays
from samebits.arrays import repeating
from samebits.arrays.cache import remember
from samebits.dialects.registry import find
from samebits.libraries import constant_when_traced, framework_of
from samebits.operators.operator import Operator
from samebits.operators.request import Form, Given, Request


def call(
    operator: Operator,
    dialect: str,
    tensors: tuple[Any, ...],
    grids: tuple[Given, ...] = (),
    attributes: tuple[Any, ...] = (),
    numbers: tuple[float, ...] = (),
    out: Any = None,
) -> list[Any]:
    """Every result of the operator. `out` takes the first."""
    found, kind = None, type(tensors[0])
    mode = True if kind is ndarray else _eager_mode(kind, operator)
    if mode is not None and out is None:
        found = repeating.repeat(operator, dialect, tensors, grids, attributes, numbers, mode)
        if type(found) is list:
            return found
    if type(dialect) is not str:
        find(dialect)
    forms: tuple[Form, ...] = ()
    operands = tensors
    for grid in grids:
        forms += (grid._form,)
        operands += grid._values
    request = Request(operator, dialect, forms, attributes)
    operands += numbers
    if isinstance(found, tuple):
        adapter = _adapter(operator.adapter or framework_of(kind) or "numpy")
        entry = adapter.repeatable(request, operands, mode)
        remember(found, entry or (lambda *own: execute(request, own)))
    return execute(request, operands, out)


def _eager_mode(kind: type, operator: Operator) -> bool | None:
    """What else a repeated call depends on; or None if such arrays never take that path."""
    is_torch = framework_of(kind) == "torch" and not operator.is_cpu_only
    return _adapter("torch").eager_mode() if is_torch else None


def execute(request: Request, operands: tuple[Any, ...], out: Any = None) -> list[Any]:
    if "keras" in sys.modules:
        # A Keras variable stands for an array of whichever library is its backend.
        operands = tuple([o.value if framework_of(type(o)) == "keras" else o for o in operands])
    framework = framework_of(type(operands[0])) or _framework_of_others(request, operands)
    framework = "on_host" if request.operator.is_cpu_only else framework
    results: list[Any] = _adapter(request.operator.adapter or framework).execute(
        request, operands, out
    )
    return results


def _framework_of_others(request: Request, operands: Sequence[Any]) -> str:
    for tensor in operands[1 : len(request.operator.tensors)]:
        if framework := framework_of(type(tensor)):
            return framework
    # JAX code passes NumPy data beside traced parameters, which only JAX can then work with.
    others = set(map(type, operands)) - {ndarray, float, int}
    return "jax" if others and any("Tracer" in kind.__name__ for kind in others) else "numpy"


def _adapter(framework: str) -> ModuleType:
    _import(framework)
    adapter: ModuleType = getattr(arrays, framework)
    return adapter


@constant_when_traced
def _import(name: str) -> None:
    if not hasattr(arrays, name):
        import_module(f"samebits.arrays.{name}")
