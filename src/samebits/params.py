"""The grids that users pass: `Affine`, `Range` and `Dynamic`."""

from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from samebits import pytrees
from samebits.arguments import (
    check_shapes,
    form_of,
    least_and_greatest,
    operand_argument,
    signature_of,
)
from samebits.formula.types import Int
from samebits.libraries import framework_of
from samebits.operations.operation import PARAMETER_NAMES, Form

# The open interval of numbers that are finite and positive once they are rounded to float32.
_NO_SCALE, _INFINITE_SCALE = 2.0**-150, 2.0**128 - 2.0**103
_new = tuple.__new__


class Params:
    """What the three kinds of grid share."""

    __slots__ = ("_form", "_operands", "_static")
    _kind: ClassVar[str]
    _form: Form
    _operands: tuple[Any, ...]

    @classmethod
    def _unchecked(cls, like: Form, *operands: Any) -> Self:
        """A grid of values that a kernel measured or a framework is tracing."""
        params = object.__new__(cls)
        params._operands = operands
        params._form = _new(
            Form, (cls._kind, *like[1:6], False, *like[7:9], signature_of(*operands))
        )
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
            if framework_of(type(value))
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
        shown["dtype"] = str(self.dtype) if "int" in str(self.dtype)[:4] else self.dtype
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
        pytrees.register_if_possible()
        self._form = form = form_of(
            "affine", dtype, axis, block_size, False, signature_of(scale, zero_point)
        )
        for value in least_and_greatest(scale):
            if not _NO_SCALE < value < _INFINITE_SCALE:
                self._form = _with_signs(form, scale, value)
        for value in least_and_greatest(zero_point):
            if not form.lowest <= value <= form.highest:
                raise ValueError(
                    f"Affine: zero_point must be from {form.lowest} to {form.highest} "
                    f"for the dtype {form.codes}, not {value}."
                )
        if type(scale) is not float or type(zero_point) is not int:
            check_shapes(form, scale, zero_point)

    @property
    def scale(self) -> Any:
        return self._value(0)

    @property
    def zero_point(self) -> Any:
        return self._value(1)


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
        pytrees.register_if_possible()
        self._form = form = form_of(
            "range", dtype, axis, block_size, False, signature_of(low, high)
        )
        for name, value in (("min", low), ("max", high)):
            for end in least_and_greatest(value):
                if not -np.inf < end < np.inf:
                    raise ValueError(f"Range: {name} must be finite, not {end}.")
        if type(low) is float and type(high) is float:
            if low > high:
                raise ValueError(f"Range: min ({low}) is above max ({high}).")
            return
        check_shapes(form, low, high)
        if form.signature is not None and np.count_nonzero(above := np.greater(low, high)):
            at = f" at index {np.argwhere(above)[0].tolist()}" if np.ndim(above) else ""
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
        pytrees.register_if_possible()
        self._form = form_of("dynamic", dtype, axis, block_size, symmetric, ())

    @property
    def symmetric(self) -> bool:
        return self._form.symmetric

    def __reduce__(self) -> tuple[Any, ...]:
        return Dynamic, (self.dtype, self.axis, self.block_size, self.symmetric)


class Quantized(NamedTuple):
    """Integer codes, and the grid that they are on."""

    codes: Any
    params: Affine | Range


pytrees.waiting += (Affine, Range, Dynamic)
pytrees.register_if_possible()
