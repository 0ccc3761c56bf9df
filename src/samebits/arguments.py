"""Checks on the arguments that grids are built from."""

import operator
from collections.abc import Hashable
from functools import lru_cache, wraps
from typing import Any, cast

import numpy as np

from samebits.arrays.numpy import as_array
from samebits.formula.types import F32, F64, INTEGERS, Int, is_real
from samebits.libraries import F, framework_of, torch_is_compiling
from samebits.operations.operation import PARAMETER_NAMES, Form

_USUAL_FLOATS = (F32, F64)
_CONSTANTS = {bool, float, int, str, type(None)}


def operand_argument(value: Any, name: str, *, real: bool) -> Any:
    """A Python number, a private NumPy array, or a framework's array as it is."""
    kind = type(value)
    if kind is np.ndarray and not torch_is_compiling() and value.dtype in _USUAL_FLOATS:
        return value.copy()
    if kind is int and real:
        return float(value) if abs(value) < 2**1023 else np.inf
    if kind is float or (kind is int and abs(value) < 2**63) or framework_of(kind):
        return value
    if torch_is_compiling():
        return np.array(value, np.float64 if real and kind in (list, tuple) else None)
    array = as_array(value, name, "numbers").copy()
    if not is_real(array.dtype):
        raise TypeError(f"{name} must be a number or an array of numbers, not {value!r}.")
    return array.astype(np.float64) if real and array.dtype in INTEGERS else array


def index_argument(value: Any, name: str) -> int | None:
    if value is None:
        return None
    try:
        return operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None


def remembered(function: F) -> F:
    """Caches a function of numbers and names. Arrays, which may change, go straight through."""
    cached = lru_cache(maxsize=1024, typed=True)(function)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        if torch_is_compiling() or not _CONSTANTS.issuperset(map(type, arguments)):
            return function(*arguments)
        return cached(*arguments)

    return cast(F, call)


@remembered
def code_range(low: int, high: int, name: str) -> Int:
    """`Int(low, high)`, with errors that name the caller's arguments."""
    try:
        return Int(low, high)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {str(error).removeprefix('Int: ')}") from None


def signature_of(first: Any, second: Any) -> Hashable:
    """See `Form.signature`."""
    if type(first) is float and type(second) in (int, float):
        return False, type(second) is int
    if type(first) is type(second) is np.ndarray and not torch_is_compiling():
        return first.dtype, first.shape, first.strides, second.dtype, second.shape, second.strides
    parts: list[Hashable] = []
    for operand in (first, second):
        if type(operand) in (int, float):
            parts.append(type(operand) is int)
        elif type(operand) is np.ndarray and not torch_is_compiling():
            parts += (operand.dtype, operand.shape, operand.strides)
        else:
            return None
    return tuple(parts)


def least_and_greatest(operand: Any) -> tuple[Any, ...]:
    """Or NaN. Nothing for a framework's array, whose values are checked where they are used."""
    if type(operand) is float or type(operand) is int:
        return (operand,)
    if type(operand) is not np.ndarray or torch_is_compiling() or not operand.size:
        return ()
    return operand.item(operand.argmin()), operand.item(operand.argmax())


def check_shapes(form: Form, first: Any, second: Any) -> None:
    """What can be said without the tensor. The rest is checked when the grid is used."""
    shapes = tuple(getattr(first, "shape", ())), tuple(getattr(second, "shape", ()))
    if form.axis is not None and shapes[0] == shapes[1]:
        return
    owner, names = form.kind.title(), PARAMETER_NAMES[form.kind]
    if form.axis is None:
        for name, shape in zip(names, shapes, strict=True):
            if any(length not in (1, None) for length in shape):
                raise ValueError(f"{owner}: {name} has shape {shape}, so it needs an axis.")
    elif all(shapes) and shapes[0] != shapes[1] and None not in shapes[0] + shapes[1]:
        raise ValueError(
            f"{owner}: {names[0]} has shape {shapes[0]}, but {names[1]} has shape {shapes[1]}."
        )


def form_of(
    kind: str, dtype: Any, axis: Any, block_size: Any, symmetric: Any, signature: Hashable
) -> Form:
    if not torch_is_compiling():
        try:
            return _remembered_form(kind, dtype, axis, block_size, symmetric, signature)
        except TypeError:
            pass  # An argument may be unhashable. Without the cache, the error says which.
    return _new_form(kind, dtype, axis, block_size, symmetric, signature)


def _new_form(
    kind: str, dtype: Any, axis: Any, block_size: Any, symmetric: Any, signature: Hashable
) -> Form:
    owner = kind.title()
    try:
        codes = Int.of(dtype)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{owner}: {error}") from None
    axis = index_argument(axis, f"{owner}: axis")
    block_size = index_argument(block_size, f"{owner}: block_size")
    if block_size is not None and block_size < 1:
        raise ValueError(f"{owner}: block_size must be at least 1, not {block_size}.")
    if block_size is not None and axis is None:
        raise ValueError(f"{owner}: block_size needs the axis that the blocks run along.")
    if not isinstance(symmetric, bool | np.bool_):
        raise TypeError(f"{owner}: symmetric must be True or False, not {symmetric!r}.")
    storage = codes.storage.name
    form = Form(kind, codes.min, codes.max, storage, axis, block_size, bool(symmetric))
    return form._replace(signature=signature)


_remembered_form = lru_cache(maxsize=1024, typed=True)(_new_form)
