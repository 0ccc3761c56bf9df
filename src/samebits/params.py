"""The grids that users pass: `Affine`, `Range` and `Dynamic`."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from samebits import pytrees
from samebits.arguments import check_shapes, form_of, least_and_greatest, operand_argument
from samebits.dialects.grid import (
    KINDS,
    AffineGrid,
    Grid,
    RangeGrid,
    TensorDivided,
    TensorScaled,
    Weighted,
)
from samebits.dialects.registry import measured_kind
from samebits.formats import Block, Float, Format, Int
from samebits.libraries import framework_of, torch_is_compiling
from samebits.operators.request import Form, Given

# The open interval of numbers that are finite and positive once they are rounded to float32.
_NO_SCALE, _INFINITE_SCALE = 2.0**-150, 2.0**128 - 2.0**103
_OURS = (float, int, np.ndarray)  # values that were copied, so that one check is enough
Axes = int | tuple[int, int] | None


class Params(Given):
    """What all kinds of grid share."""

    __slots__ = ("_static",)
    _kind: ClassVar[type[Grid]]

    def _set_up(self, values: tuple[Any, Any], dtype: object, axis: Axes, block_size: Axes) -> Form:
        first, second = self._values = values
        are_numbers = type(first) is float and type(second) in (float, int)
        is_checked = are_numbers or (
            type(first) in _OURS and type(second) in _OURS and not torch_is_compiling()
        )
        pytrees.register_if_possible()
        owner = type(self).__name__
        self._form = form = form_of(owner, self._kind, dtype, axis, block_size, is_checked)
        if not are_numbers:
            check_shapes(owner, form, values)
        return form

    @property
    def dtype(self) -> Format:
        return self._form.codes

    @property
    def axis(self) -> Any:
        return self._form.grouping.axis

    @property
    def block_size(self) -> Any:
        return self._form.grouping.block_size

    def _value(self, index: int) -> Any:
        operand = self._values[index]
        if not isinstance(operand, np.ndarray):
            return operand
        view = operand.view()
        view.flags.writeable = False
        return view[()]

    def _identity(self) -> tuple[object, ...]:
        values = (
            id(value)
            if framework_of(type(value))
            else (np.shape(value), np.result_type(value), np.asarray(value).tobytes())
            for value in self._values
        )
        return self._form[:4], *values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Params) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[Any, ...]:
        return grid_of, (self._form, self._values)

    def __repr__(self) -> str:
        names = (own.name for own in self._form.kind.parameters)
        shown = {name: self._value(index) for index, name in enumerate(names)}
        shown["dtype"] = str(self.dtype) if "int" in str(self.dtype)[:4] else self.dtype
        shown |= {key: getattr(self, key) for key in ("axis", "block_size")}
        shown["symmetric"] = self._form.symmetric or None
        arguments = (f"{key}={value!r}" for key, value in shown.items() if value is not None)
        return f"{type(self).__name__}({', '.join(arguments)})"


class Affine(Params):
    """A grid given by its step and its zero: code q stands for (q - zero_point) * scale.

    With `axis`, there is one scale for each index of that axis. With `block_size` too, there is
    one for each run of that many elements along it; pairs make blocks over two axes. A single
    number serves for all.

    NVFP4 has one more scale, for the tensor, which the others are multiplied or divided by.
    """

    __slots__ = ()
    _kind = AffineGrid

    def __init__(
        self,
        scale: Any,
        zero_point: Any = 0,
        dtype: object = "int8",
        axis: Axes = None,
        block_size: Axes = None,
        *,
        tensor_scale: Any = None,
        tensor_divisor: Any = None,
    ) -> None:
        given = scale
        if type(scale) is not float:
            scale = operand_argument(scale, "Affine: scale", real=True)
        if type(zero_point) is not int or abs(zero_point) >= 2**63:
            zero_point = operand_argument(zero_point, "Affine: zero_point", real=False)
        form = self._set_up((scale, zero_point), dtype, axis, block_size)
        codes = form.codes
        if type(codes) is not Int or tensor_scale is not None or tensor_divisor is not None:
            self._set_up_floats(given, tensor_scale, tensor_divisor)
            scale, form = self._values[0] if self._form.is_checked else None, self._form
        for value in least_and_greatest(scale):
            if not _NO_SCALE < value < _INFINITE_SCALE:
                self._form = _with_signs(form, scale, value)
        for value in least_and_greatest(zero_point):
            if not codes.min <= value <= codes.max:
                raise ValueError(
                    f"Affine: zero_point must be from {codes.min} to {codes.max} "
                    f"for the dtype {codes}, not {value}."
                )

    def _set_up_floats(self, scale: Any, multiplier: Any, divisor: Any) -> None:
        form, codes = self._form, self._form.codes
        if any(least_and_greatest(self._values[1])) and isinstance(codes, Float):
            raise ValueError(f"Affine: zero_point must be 0, as {codes} is symmetric.")
        if codes.block_size and type(self._values[0]) is np.ndarray:
            # Such scales are codes, which may be given by their bits, and each call checks them.
            bits = getattr(scale, "dtype", None) == np.uint8
            self._values = (np.array(scale) if bits else self._values[0], self._values[1])
            self._form = form = form._replace(is_checked=False)
        if not (isinstance(codes, Float) and codes.has_tensor_scale):
            if multiplier is not None or divisor is not None:
                raise ValueError(f"Affine: {codes} has no tensor_scale or tensor_divisor.")
            return
        if multiplier is not None and divisor is not None:
            raise ValueError("Affine: give tensor_scale or tensor_divisor, not both.")
        kind, own = (TensorScaled, multiplier) if divisor is None else (TensorDivided, divisor)
        name = f"Affine: {kind.parameters[-1].name}"
        own = operand_argument(1.0 if own is None else own, name, real=True)
        if not all(_NO_SCALE < value < _INFINITE_SCALE for value in least_and_greatest(own)):
            raise ValueError(f"{name} must be finite and positive in float32, not {own}.")
        self._form, self._values = form._replace(kind=kind), (*self._values, own)
        check_shapes("Affine", self._form, self._values)

    @property
    def scale(self) -> Any:
        return self._value(0)

    @property
    def zero_point(self) -> Any:
        return self._value(1)

    @property
    def tensor_scale(self) -> Any:
        return self._value(2) if self._form.kind is TensorScaled else None

    @property
    def tensor_divisor(self) -> Any:
        return self._value(2) if self._form.kind is TensorDivided else None


def _with_signs(form: Form, scale: Any, extreme: float) -> Form:
    """Whether a negative or a zero scale will do is for each call's dialect to say."""
    if not abs(extreme) < _INFINITE_SCALE:
        raise ValueError(f"Affine: scale must be finite in float32, not {extreme}.")
    wide = np.asarray(scale, np.float64)
    return form._replace(
        has_negative_scale=bool((wide < -_NO_SCALE).any()),
        has_zero_scale=bool((abs(wide) <= _NO_SCALE).any()),
    )


class Range(Params):
    """A grid given by its ends, as TensorFlow and MXNet take it."""

    __slots__ = ()
    _kind = RangeGrid

    def __init__(
        self,
        min: Any,
        max: Any,
        dtype: object = "int8",
        axis: Axes = None,
        block_size: Axes = None,
    ) -> None:
        low = min if type(min) is float else operand_argument(min, "Range: min", real=True)
        high = max if type(max) is float else operand_argument(max, "Range: max", real=True)
        form = self._set_up((low, high), dtype, axis, block_size)
        for name, value in (("min", low), ("max", high)):
            for end in least_and_greatest(value):
                if not -np.inf < end < np.inf:
                    raise ValueError(f"Range: {name} must be finite, not {end}.")
        if type(low) is float and type(high) is float:
            if low > high:
                raise ValueError(f"Range: min ({low}) is above max ({high}).")
            return
        if form.is_checked and np.count_nonzero(above := np.greater(low, high)):
            at = f" at index {np.argwhere(above)[0].tolist()}" if np.ndim(above) else ""
            raise ValueError(f"Range: min is above max{at}.")

    @property
    def min(self) -> Any:
        return self._value(0)

    @property
    def max(self) -> Any:
        return self._value(1)


class Dynamic(Params):
    """A grid that is measured from the input, by the dialect's own rule.

    A block format such as Q4_K keeps its scales among its codes, so this is their grid too. Its
    search may be given the `importance` of each weight of a row, as in llama.cpp's imatrix.
    """

    __slots__ = ()
    _kind = Grid

    def __init__(
        self,
        dtype: object = "int8",
        axis: Axes = None,
        block_size: Axes = None,
        symmetric: bool = False,
        *,
        importance: Any = None,
    ) -> None:
        self._values = ()
        pytrees.register_if_possible()
        self._form = form = form_of("Dynamic", Grid, dtype, axis, block_size, True, symmetric)
        if importance is not None:
            if not isinstance(form.codes, Block):
                raise ValueError(f"Dynamic: importance is for GGUF's formats, not {form.codes}.")
            self._values = (operand_argument(importance, "Dynamic: importance", real=True),)
            self._form = form._replace(kind=Weighted)

    @property
    def scale(self) -> None:
        return None

    @property
    def symmetric(self) -> bool:
        return self._form.symmetric


class Quantized(NamedTuple):
    """Codes, and the grid that they are on."""

    codes: Any
    params: Affine | Range  # or, for a block format, the Dynamic that names it


_BY_KIND: dict[type[Grid], type[Params]] = {own._kind: own for own in Params.__subclasses__()}
pytrees.waiting += _BY_KIND.values()
_BY_KIND |= {TensorScaled: Affine, TensorDivided: Affine, Weighted: Dynamic}


def grid_of(form: Form, values: tuple[Any, ...]) -> Any:
    """Without checking the values."""
    params = object.__new__(_BY_KIND[form.kind])
    params._form, params._values = form, values
    return params


def measured_grid(dynamic: Params, dialect: str, values: list[Any]) -> Any:
    is_ours = type(values[0]) is np.ndarray
    form = (_remembered_form if is_ours else _measured_form)(dynamic._form, dialect, is_ours)
    if len(values) < len(form.kind.parameters):
        values = [values[0], 0, *values[1:]]  # float formats measure no zero point
    return grid_of(form, tuple(values))


def _measured_form(dynamic: Form, dialect: str, is_checked: bool) -> Form:
    kind = KINDS[measured_kind(dialect, dynamic.dtype)]
    return Form(kind, dynamic.dtype, dynamic.grouping, is_checked=is_checked)


_remembered_form: Callable[..., Form] = lru_cache(maxsize=1024)(_measured_form)
pytrees.register_if_possible()
