"""The options that describe a call of an operator, which several commands share."""

import ast
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, wraps
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from samebits.analysis.arrays import codes_of
from samebits.analysis.grids import Grid
from samebits.analysis.report import listed
from samebits.analysis.subject import input_grids, operator_of, takes_floats
from samebits.cli import options
from samebits.files.reading import read_array, split_selector
from samebits.formats import Float, Int, format_of
from samebits.formula import F32
from samebits.formula.types import I32, INTEGERS, Type, float_type
from samebits.operators.operator import CODES, REALS, Operator
from samebits.params import Dynamic, Quantized

_LAYER = "A layer"
_Text = str | None


def _of_layer(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel=_LAYER)


@dataclass(frozen=True)
class Call:
    op: options.Op = "quantize"
    scale: options.Scale = None
    zero_point: options.ZeroPoint = "0"
    low: options.Min = None
    high: options.Max = None
    tensor_scale: options.TensorScale = None
    tensor_divisor: options.TensorScale = None
    dtype: options.Dtype = "int8"
    scale_dtype: options.ScaleDtype = "float64"
    axis: options.Axis = None
    input_scales: options.InputScales = None
    input_zero_points: options.InputZeroPoints = None
    input_dtypes: options.InputDtypes = None
    stride: Annotated[_Text, _of_layer("As 2, or 2,1 for rows and columns.")] = None
    padding: Annotated[_Text, _of_layer("As 1, 1,2, (0,1),(0,1), same or valid.")] = None
    dilation: Annotated[_Text, _of_layer("As --stride.")] = None
    layout: Annotated[_Text, _of_layer("NCHW, which is the default, or NHWC.")] = None
    others: Annotated[
        list[str] | None, _of_layer("Any other, as clamp=0,127 or size=3.", "--option")
    ] = None

    @cached_property
    def operator(self) -> Operator:
        return operator_of("samebits", self.op)

    @property
    def _has_own_axis(self) -> bool:
        """Such as softmax's, which --axis then stands for."""
        return hasattr(self.operator.attributes, "axis")

    @property
    def options(self) -> dict[str, Any]:
        named = {name: getattr(self, name) for name in ("stride", "padding", "dilation", "layout")}
        if self._has_own_axis and self.axis is not None:
            named["axis"] = str(self.axis)
        for name, is_pair, text in (other.partition("=") for other in self.others or ()):
            if not is_pair:
                raise ValueError(f"--option must be NAME=VALUE, not {name!r}.")
            named[name.replace("-", "_")] = text
        return {name: literal(text) for name, text in named.items() if text is not None}

    @property
    def has_grid(self) -> bool:
        """Whether any of the result's parameters is given."""
        return (self.scale, self.zero_point, self.low, self.high) != (None, "0", None, None)

    def grid(self, axis: int | None = None, block_size: Any = None, symmetric: bool = False) -> Any:
        """The result's. Without one, a layer with weights gives its accumulators.

        Without one, float codes are measured, and so are integers that are grouped or symmetric.
        """
        given = (self.scale, self.zero_point, self.low, self.high)
        if self.operator.weights and not self.has_grid:
            return None
        axis = axis if self.axis is None or self._has_own_axis else self.axis
        of_tensor = {n: text for n in ("tensor_scale", "tensor_divisor") if (text := vars(self)[n])}
        is_grouped = self.axis is not None and takes_floats(self.operator)
        measurable = is_grouped or symmetric or isinstance(format_of(self.dtype), Float)
        if not self.has_grid and measurable:
            if of_tensor:
                raise ValueError("A tensor's scale or divisor goes with --scale.")
            return Dynamic(self.dtype, axis, block_size, symmetric)
        if symmetric:
            raise ValueError("--symmetric is for a grid that is measured, not one that is given.")
        return options.grid(*given, self.dtype, self.scale_dtype, axis, block_size, **of_tensor)

    def forms(self, result: Grid | None) -> list[Grid | Type]:
        """For each input, its grid if it holds codes, or else its type."""
        op, count, dtypes = self.operator, input_grids(self.operator), self.input_dtypes or []
        scales, zero_points = self.input_scales or [], self.input_zero_points or ["0"] * count
        if len(scales) != count or len(zero_points) != count:
            raise ValueError(
                f"{op.name} takes --input-scale {count} times, and --input-zero-point as often or "
                "never."
            )
        if len(dtypes) > len(op.tensors):
            raise ValueError(f"{op.name} takes --input-dtype at most {len(op.tensors)} times.")
        dtypes = dtypes * len(op.tensors) if len(dtypes) == 1 and not op.weights else dtypes
        forms: list[Grid | Type] = []
        for index, (name, holds) in enumerate(op.tensors.items()):
            dtype = dtypes[index] if index < len(dtypes) else None
            if holds is not CODES:
                usual = F32 if holds is REALS else I32
                is_whole = holds is not REALS and "int" in (dtype or "")
                forms.append(
                    (Int.of(dtype).storage if is_whole else float_type(dtype)) if dtype else usual
                )
            elif index < count:
                dtype = dtype or ("int8" if name == op.weights else self.dtype)
                axis = 0 if name == op.weights and options.is_file(scales[index]) else None
                given = (scales[index], zero_points[index], None, None)
                forms.append(options.grid(*given, dtype, self.scale_dtype, axis))
            elif result:
                forms.append(result)
        return forms

    def operands(self, texts: Sequence[str], result: Grid | None, *, are_files: bool = True) -> Any:
        """As the tools take them. A bias may be left out."""
        op, forms = self.operator, self.forms(result)
        optional = sum(holds.absent is not None for holds in op.tensors.values())
        if not len(forms) - optional <= len(texts) <= len(forms):
            names = listed(list(op.tensors))
            count = f"{len(texts)} {'was' if len(texts) == 1 else 'were'}"
            raise ValueError(f"{op.name} takes {names}, but {count} given.")
        operands: list[Any] = [None] * len(forms)
        for index, (text, form, name) in enumerate(zip(texts, forms, op.tensors, strict=False)):
            is_file = are_files or options.is_file(text)
            held = form.dtype.storage if isinstance(form, Grid) else form
            codes = (
                Int.of(form.dtype if isinstance(form, Grid) else form) if held in INTEGERS else None
            )
            several = bool(op.binder) or isinstance(result, Dynamic)
            array = read_array(text, codes) if is_file else _numbers(text, several)
            if isinstance(form, Grid):
                operands[index] = Quantized(np.array(array, ndmin=2 * (name == op.weights)), form)
            elif codes:
                operands[index] = array if is_file else _bias(array, codes)
            else:
                converted = self.input_dtypes or not is_file
                operands[index] = options.as_floats(array, form) if converted else array
        return operands if len(operands) > 1 else operands[0]

    def every_code(self, result: Grid | None) -> Any:
        """The operands of an elementwise operator, with each code against each."""
        grids = [form for form in self.forms(result) if isinstance(form, Grid)]
        ranges = [own.dtype for own in grids if isinstance(own.dtype, Int) and own.axis is None]
        bits = sum(own.bits for own in ranges)
        if self.operator.binder or len(ranges) < len(self.operator.tensors) or bits > 16:
            raise ValueError(f"give a file for {listed(list(self.operator.tensors))}.")
        codes = np.meshgrid(*(np.arange(r.min, r.max + 1, dtype=r.storage) for r in ranges))
        operands = list(map(Quantized, codes, grids))
        return operands if len(operands) > 1 else operands[0]

    @property
    def files(self) -> list[Path]:
        """That its grids may have come from."""
        texts = [self.scale, self.zero_point, self.low, self.high]
        texts += [*(self.input_scales or ()), *(self.input_zero_points or ())]
        return [split_selector(text)[0] for text in texts if text]


def _numbers(text: str, several: bool) -> Any:
    """One number; or, for a layer or a block, several with commas between them."""
    if not several:
        return options.parse_number(text, "The value")
    return np.array([options.parse_number(item, "A value") for item in text.split(",")])


def _bias(values: Any, codes: Int) -> Any:
    return values if values.dtype.kind == "f" else codes_of(values, codes, "bias")


def literal(text: str) -> Any:
    """Numbers, tuples and truth values as Python writes them. Anything else is a word."""
    try:
        return ast.literal_eval({"true": "True", "false": "False", "inf": "1e999"}.get(text, text))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return text


def with_call(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the fields of `Call` as options, in the place of its parameter `call`."""
    signature, names = inspect.signature(command), [field.name for field in fields(Call)]
    parameters = [
        each.replace(kind=each.KEYWORD_ONLY)
        for own in signature.parameters.values()
        for each in (inspect.signature(Call).parameters.values() if own.name == "call" else [own])
    ]

    @wraps(command)
    def run(**given: Any) -> None:
        call = Call(**{name: given.pop(name) for name in names})
        command(call=call, **given)

    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {own.name: own.annotation for own in parameters}
    return run
