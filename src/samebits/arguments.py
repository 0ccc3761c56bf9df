"""Checks on the arguments that grids are built from."""

import operator
from functools import lru_cache, wraps
from typing import Any, cast

import numpy as np

from samebits.arrays.numpy import as_array
from samebits.compiler.problem import Grouping
from samebits.compiler.window import Padding, Pair
from samebits.dialects.grid import Grid
from samebits.formats import Float, Int, format_of
from samebits.formula.types import F32, F64, INTEGERS, is_real
from samebits.libraries import F, framework_of, torch_is_compiling
from samebits.operators.request import Form

_USUAL_FLOATS = (F32, F64)
_CONSTANTS = {bool, float, int, str, tuple, type(None)}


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
    array = as_array(value, name).copy()
    if not is_real(array.dtype):
        raise TypeError(f"{name} must be a number or an array of numbers, not {value!r}.")
    return array.astype(np.float64) if real and array.dtype in INTEGERS else array


def index_argument(value: Any, name: str) -> int:
    try:
        return operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None


def pair_argument(value: Any, name: str, least: int = 1) -> Pair:
    """One integer serves for both."""
    items = value if isinstance(value, (tuple, list)) else (value, value)
    if len(items) != 2:
        raise ValueError(f"{name} must be an integer or a pair, not {value!r}.")
    first, second = (index_argument(item, name) for item in items)
    if not (least <= first < 2**31 and least <= second < 2**31):
        raise ValueError(f"{name} must be from {least} to 2**31 - 1, not {value!r}.")
    return first, second


def padding_argument(value: Any, name: str) -> Padding:
    """As ((top, bottom), (left, right)), unless it is a word."""
    if isinstance(value, str) and value.lower() in ("same", "valid"):
        return "same" if value.lower() == "same" else "valid"
    axes = value if isinstance(value, (tuple, list)) else (value, value)
    if isinstance(value, str) or len(axes) != 2:
        raise ValueError(
            f'{name} must be an integer, a pair, a pair of pairs, "same" or "valid", not {value!r}.'
        )
    return pair_argument(axes[0], name, 0), pair_argument(axes[1], name, 0)


def layout_argument(value: Any, name: str) -> str:
    if not isinstance(value, str) or value not in ("NCHW", "NHWC"):
        raise ValueError(f'{name} must be "NCHW" or "NHWC", not {value!r}.')
    return value


def remembered(function: F) -> F:
    """Caches a function of numbers, names and tuples. Arrays may change, so they go through."""
    cached = lru_cache(maxsize=1024, typed=True)(function)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        if not torch_is_compiling() and _CONSTANTS.issuperset(map(type, arguments)):
            try:
                return cached(*arguments)
            except TypeError:
                pass  # A tuple may hold a list.
        return function(*arguments)

    return cast(F, call)


@remembered
def code_range(low: int, high: int, name: str) -> Int:
    """`Int(low, high)`, with errors that name the caller's arguments."""
    try:
        return Int(low, high)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {str(error).removeprefix('Int: ')}") from None


def least_and_greatest(operand: Any) -> tuple[Any, ...]:
    """Or NaN. Nothing for a framework's array, whose values are checked where they are used."""
    if type(operand) is float or type(operand) is int:
        return (operand,)
    if type(operand) is not np.ndarray or torch_is_compiling() or not operand.size:
        return ()
    return operand.item(operand.argmin()), operand.item(operand.argmax())


def check_shapes(owner: str, form: Form, values: tuple[Any, ...]) -> None:
    """What can be said without the tensor. The rest is checked when the grid is used."""
    first = None
    for (name, _, per_tensor), value in zip(form.kind.parameters, values, strict=True):
        if not (shape := tuple(getattr(value, "shape", ()))):
            continue
        if per_tensor or not form.grouping.axes:
            if any(length not in (1, None) for length in shape):
                raise ValueError(f"{owner}: {name} has shape {shape}, so it needs an axis.")
        elif first is None:
            first = name, shape
        elif shape != first[1] and None not in shape + first[1]:
            raise ValueError(
                f"{owner}: {first[0]} has shape {first[1]}, but {name} has shape {shape}."
            )


def form_of(*arguments: Any) -> Form:
    """Those of `_new_form`."""
    if not torch_is_compiling():
        try:
            return _remembered_form(*arguments)
        except TypeError:
            pass  # An argument may be unhashable. Without the cache, the error says which.
    return _new_form(*arguments)


def _new_form(
    owner: str,
    kind: type[Grid],
    dtype: object,
    axis: object,
    block_size: object,
    is_checked: bool,
    symmetric: object = False,
) -> Form:
    try:
        codes = format_of(dtype)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{owner}: {error}") from None
    axes, sizes = _indexes(axis, f"{owner}: axis"), _indexes(block_size, f"{owner}: block_size")
    if codes.block_size:
        axes, sizes = axes or (-1,), sizes or (codes.block_size,)
        if sizes != (codes.block_size,) or len(axes) > 1:
            raise ValueError(
                f"{owner}: {codes} has blocks of {codes.block_size} along one axis, "
                f"not axis={axis} with block_size={block_size}."
            )
    if any(size < 1 for size in sizes):
        raise ValueError(f"{owner}: block_size must be at least 1, not {block_size}.")
    if sizes and not axes:
        raise ValueError(f"{owner}: block_size needs the axis that the blocks run along.")
    if len(axes) > 2 or (len(axes) != len(sizes) and len(axes + sizes) > 1):
        raise ValueError(
            f"{owner}: axis and block_size must be one number each or a pair each, "
            f"not {axis} and {block_size}."
        )
    if not isinstance(symmetric, (bool, np.bool_)):
        raise TypeError(f"{owner}: symmetric must be True or False, not {symmetric!r}.")
    symmetric = symmetric or (kind is Grid and isinstance(codes, Float))
    return Form(kind, codes.spelling, Grouping(axes, sizes), bool(symmetric), is_checked)


def _indexes(value: object, name: str) -> tuple[int, ...]:
    items = () if value is None else value if isinstance(value, (tuple, list)) else (value,)
    return tuple([index_argument(item, name) for item in items])


_remembered_form = lru_cache(maxsize=1024, typed=True)(_new_form)
