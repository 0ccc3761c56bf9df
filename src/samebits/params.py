"""The grids that users pass: `Affine`, `Range` and `Dynamic`."""

import operator
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from samebits.arrays.libraries import framework_of
from samebits.arrays.numpy import as_array
from samebits.formula.types import FLOATS, INTEGERS, Int
from samebits.operations.operation import PARAMETER_NAMES, Form

# The open interval of numbers that are finite and positive once they are rounded to float32.
_NO_SCALE, _INFINITE_SCALE = 2.0**-150, 2.0**128 - 2.0**103


class Params:
    """What the three kinds of grid share."""

    __slots__ = ("_form", "_operands")
    _kind: ClassVar[str]
    _form: Form
    _operands: tuple[Any, ...]

    @classmethod
    def _unchecked(cls, like: Form, *operands: Any) -> Self:
        """A grid of values that a kernel measured or a framework is tracing."""
        params = object.__new__(cls)
        params._operands = operands
        params._form = Form(cls._kind, *like[1:6], False, _signature(*operands))
        return params

    @property
    def dtype(self) -> Int:
        return self._form.codes

    @property
    def axis(self) -> int | None:
        return self._form.axis

    @property
    def block_size(self) -> int | None:
        return self._form.block_size

    def _value(self, index: int) -> Any:
        operand = self._operands[index]
        if not isinstance(operand, np.ndarray):
            return operand
        view = operand.view()
        view.flags.writeable = False
        return view[()]

    def _identity(self) -> Hashable:
        values = (
            id(value)
            if framework_of(value)
            else (np.shape(value), np.result_type(value), np.asarray(value).tobytes())
            for value in self._operands
        )
        return self._form._replace(signature=()), *values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Params) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[Any, ...]:
        return self._unchecked, (self._form, *self._operands)

    def __repr__(self) -> str:
        names = PARAMETER_NAMES[self._kind]
        shown = {name: self._value(index) for index, name in enumerate(names)}
        shown["dtype"] = self.dtype if str(self.dtype).startswith("Int") else str(self.dtype)
        shown |= {key: getattr(self, key) for key in ("axis", "block_size")}
        shown["symmetric"] = self._form.symmetric or None
        arguments = (f"{key}={value!r}" for key, value in shown.items() if value is not None)
        return f"{type(self).__name__}({', '.join(arguments)})"


class Affine(Params):
    """A grid given by its step and its zero: code q stands for (q - zero_point) * scale.

    With `axis`, there is one scale for each index of that axis. With `block_size` too, there is
    one for each run of that many elements along it. A single number serves for all.
    """

    __slots__ = ()
    _kind = "affine"

    def __init__(
        self,
        scale: Any,
        zero_point: Any = 0,
        dtype: Any = "int8",
        axis: int | None = None,
        block_size: int | None = None,
    ) -> None:
        if type(scale) is not float:
            scale = operand_argument(scale, "Affine: scale", real=True)
        if type(zero_point) is not int or abs(zero_point) >= 2**63:
            zero_point = operand_argument(zero_point, "Affine: zero_point", real=False)
        self._operands = (scale, zero_point)
        self._form = form = _form(
            "affine", dtype, axis, block_size, False, _signature(scale, zero_point)
        )
        for value in _ends(scale):
            if not _NO_SCALE < value < _INFINITE_SCALE:
                raise ValueError(
                    f"Affine: scale must be finite and positive in float32, not {value}."
                )
        for value in _ends(zero_point):
            if not form.lowest <= value <= form.highest:
                raise ValueError(
                    f"Affine: zero_point must be from {form.lowest} to {form.highest} "
                    f"for the dtype {form.codes}, not {value}."
                )
        if type(form.signature) is not str:
            _check_shapes(form, scale, zero_point)

    @property
    def scale(self) -> Any:
        return self._value(0)

    @property
    def zero_point(self) -> Any:
        return self._value(1)


class Range(Params):
    """A grid given by its ends, as TensorFlow and MXNet take it."""

    __slots__ = ()
    _kind = "range"

    def __init__(
        self,
        min: Any,
        max: Any,
        dtype: Any = "int8",
        axis: int | None = None,
        block_size: int | None = None,
    ) -> None:
        low = min if type(min) is float else operand_argument(min, "Range: min", real=True)
        high = max if type(max) is float else operand_argument(max, "Range: max", real=True)
        self._operands = (low, high)
        self._form = form = _form("range", dtype, axis, block_size, False, _signature(low, high))
        for name, value in (("min", low), ("max", high)):
            for end in _ends(value):
                if not -np.inf < end < np.inf:
                    raise ValueError(f"Range: {name} must be finite, not {end}.")
        if type(form.signature) is str:
            if low > high:
                raise ValueError(f"Range: min ({low}) is above max ({high}).")
            return
        _check_shapes(form, low, high)
        if (
            form.signature is not None
            and (reversed_ := np.asarray(low, float) > np.asarray(high, float)).any()
        ):
            at = f" at index {np.argwhere(reversed_)[0].tolist()}" if reversed_.ndim else ""
            raise ValueError(f"Range: min is above max{at}.")

    @property
    def min(self) -> Any:
        return self._value(0)

    @property
    def max(self) -> Any:
        return self._value(1)


class Dynamic(Params):
    """A grid that is measured from the input, by the dialect's own rule."""

    __slots__ = ()
    _kind = "dynamic"

    def __init__(
        self,
        dtype: Any = "int8",
        axis: int | None = None,
        block_size: int | None = None,
        symmetric: bool = False,
    ) -> None:
        self._operands = ()
        self._form = _form("dynamic", dtype, axis, block_size, symmetric, ())

    @property
    def symmetric(self) -> bool:
        return self._form.symmetric

    def __reduce__(self) -> tuple[Any, ...]:
        return Dynamic, (self.dtype, self.axis, self.block_size, self.symmetric)


class Quantized(NamedTuple):
    """Integer codes, and the grid that they are on."""

    codes: Any
    params: Affine | Range


def code_range(low: int, high: int, name: str) -> Int:
    """`Int(low, high)`, remembered, with errors that name the caller's arguments."""
    try:
        return _remembered_codes(low, high)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {str(error).removeprefix('Int: ')}") from None


_remembered_codes = lru_cache(maxsize=256, typed=True)(Int)


def operand_argument(value: Any, name: str, *, real: bool) -> Any:
    """A Python number, a private NumPy array, or a framework's array as it is."""
    small_integer = type(value) is int and not real and abs(value) < 2**63
    if type(value) is float or small_integer or framework_of(value):
        return value
    if type(value) is int and real:
        return float(value) if abs(value) < 2**1023 else np.inf
    array = as_array(value, name, "numbers").copy()
    if array.dtype not in FLOATS + INTEGERS:
        raise TypeError(f"{name} must be a number or an array of numbers, not {value!r}.")
    return array.astype(np.float64) if real and array.dtype in INTEGERS else array


def _ends(operand: Any) -> tuple[Any, ...]:
    """The least and greatest value, or NaN. A framework's are checked where they are used."""
    if type(operand) is float or type(operand) is int:
        return (operand,)
    if type(operand) is not np.ndarray or not operand.size:
        return ()
    return operand.item(operand.argmin()), operand.item(operand.argmax())


def _signature(first: Any, second: Any) -> Hashable:
    if type(first) is float and type(second) in (int, float):
        return "float, int" if type(second) is int else "float, float"
    parts: list[Hashable] = []
    for operand in (first, second):
        if type(operand) is np.ndarray:
            parts += (operand.dtype, operand.shape, operand.strides)
        elif type(operand) in (int, float):
            parts.append(type(operand).__name__)
        else:
            return None
    return tuple(parts)


def _check_shapes(form: Form, first: Any, second: Any) -> None:
    """What can be said without the tensor. The rest is checked when the grid is used."""
    shapes = [getattr(operand, "shape", ()) for operand in (first, second)]
    owner, names = form.kind.title(), PARAMETER_NAMES[form.kind]
    if form.axis is None:
        for name, shape in zip(names, shapes, strict=True):
            if any(length != 1 for length in shape):
                raise ValueError(f"{owner}: {name} has shape {tuple(shape)}, so it needs an axis.")
    elif len(shapes[0]) and len(shapes[1]) and tuple(shapes[0]) != tuple(shapes[1]):
        raise ValueError(
            f"{owner}: {names[0]} has shape {tuple(shapes[0])}, "
            f"but {names[1]} has shape {tuple(shapes[1])}."
        )


def _form(
    kind: str, dtype: Any, axis: Any, block_size: Any, symmetric: Any, signature: Hashable
) -> Form:
    try:
        return _remembered_form(kind, dtype, axis, block_size, symmetric, signature)
    except TypeError:
        # An argument may have been unhashable. Without the cache, the error says which.
        return _new_form(kind, dtype, axis, block_size, symmetric, signature)


def _new_form(
    kind: str, dtype: Any, axis: Any, block_size: Any, symmetric: Any, signature: Hashable
) -> Form:
    owner = kind.title()
    try:
        codes = Int.of(dtype)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{owner}: {error}") from None
    axis, block_size = (
        index_argument(axis, f"{owner}: axis"),
        index_argument(block_size, f"{owner}: block_size"),
    )
    if block_size is not None and block_size < 1:
        raise ValueError(f"{owner}: block_size must be at least 1, not {block_size}.")
    if block_size is not None and axis is None:
        raise ValueError(f"{owner}: block_size needs the axis that the blocks run along.")
    if not isinstance(symmetric, bool | np.bool_):
        raise TypeError(f"{owner}: symmetric must be True or False, not {symmetric!r}.")
    storage = codes.storage.name
    return Form(kind, codes.min, codes.max, storage, axis, block_size, bool(symmetric), signature)


_remembered_form = lru_cache(maxsize=1024, typed=True)(_new_form)


def index_argument(value: Any, name: str) -> int | None:
    if value is not None and (isinstance(value, bool) or not hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer or None, not {value!r}.")
    return None if value is None else operator.index(value)
