"""The public operators.

Each returns arrays of its input's library, on the input's device, laid out like the input.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from operator import index
from typing import Any, NoReturn

import numpy as np

from samebits.arguments import form_of, operand_argument
from samebits.arrays.dispatch import call
from samebits.compiler.reference import evaluate
from samebits.dialects import fixed_point
from samebits.formats import Block, Int, format_of
from samebits.formula.types import F64, float_type
from samebits.formula.value import Level, argument
from samebits.libraries import framework_of
from samebits.operators.arithmetic import ADD, MULTIPLY, REQUANTIZE, SUBTRACT
from samebits.operators.narrow_codes import PACK, UNPACK, Packing, Unpacking, packed_bits
from samebits.operators.operator import Operator
from samebits.operators.quantizing import CALIBRATE, DEQUANTIZE, QUANTIZE, Floats
from samebits.operators.request import Given
from samebits.operators.rescaling import RESCALE, Multipliers, Rescaling
from samebits.operators.training import FAKE_QUANTIZE, FAKE_QUANTIZE_GRAD, Training
from samebits.params import Affine, Dynamic, Params, Quantized, Range, measured_grid

# A named tuple's own constructor would be a fifth of a small call.
_new = tuple.__new__
_FIXED, _LEARNABLE = Training(), Training(learnable=True)
_FLOATS = {name: Floats(name) for name in ("float16", "bfloat16", "float32", "float64")}
_UNTYPED = frozenset((int, list, tuple))
Clamp = tuple[int, int] | None


def quantize(
    x: Any, params: Affine | Range | Dynamic, dialect: str, *, out: Any = None
) -> Quantized:
    """The codes of `x`, with the grid that was given or measured."""
    if not isinstance(params, Params):
        _refuse_grid("quantize", params)
    results = call(QUANTIZE, dialect, (x,), (params,), out=out)
    if len(results) > 1:
        params = measured_grid(params, dialect, results[1:])
    return _new(Quantized, (results[0], params))


def dequantize(q: Quantized, dialect: str, dtype: object = "float32", *, out: Any = None) -> Any:
    """The floats that the codes stand for."""
    codes, params = parts(q, "dequantize: q")
    floats = (type(dtype) is str and _FLOATS.get(dtype)) or Floats(float_type(dtype).name)
    return call(DEQUANTIZE, dialect, (codes,), (params,), floats, out=out)[0]


def fake_quantize(
    x: Any,
    params: Affine | Range | Dynamic,
    dialect: str,
    learnable: bool = False,
    grad_factor: float = 1.0,
    *,
    out: Any = None,
) -> Any:
    """`x` rounded to the grid, in its own type. Differentiable in PyTorch, JAX and TensorFlow.

    With `learnable`, the zero point is rounded first, and the parameters get gradients, which are
    multiplied by `grad_factor`.
    """
    if not isinstance(params, Params):
        _refuse_grid("fake_quantize", params)
    if not learnable:
        return call(FAKE_QUANTIZE, dialect, (x,), (params,), _FIXED, out=out)[0]
    factor = _factor("fake_quantize", params, grad_factor)
    return call(FAKE_QUANTIZE, dialect, (x,), (params,), _LEARNABLE, factor, out)[0]


def fake_quantize_grad(
    dy: Any,
    x: Any,
    params: Affine | Range | Dynamic,
    dialect: str,
    learnable: bool = False,
    grad_factor: float = 1.0,
) -> tuple[Any, Any, Any]:
    """The gradients of `x` and of the grid's two parameters; None where the operator has none."""
    if not isinstance(params, Params):
        _refuse_grid("fake_quantize_grad", params)
    factor = _factor("fake_quantize_grad", params, grad_factor) if learnable else ()
    training = _LEARNABLE if learnable else _FIXED
    dx, *sums = call(FAKE_QUANTIZE_GRAD, dialect, (dy, x), (params,), training, factor)
    first, second, *_ = [*sums, None, None]
    return dx, first, second


def straight_through(x: Any, params: Dynamic, mask_by: Callable[[], Range], dialect: str) -> Any:
    """`fake_quantize` on one grid, with the gradient that it would have on another."""
    differentiable = framework_of(type(x)) in ("torch", "jax", "tensorflow", "keras")
    grids = (params, mask_by()) if differentiable else (params,)
    return call(FAKE_QUANTIZE, dialect, (x,), grids, _FIXED)[0]


def calibrate(x: Any, dynamic: Dynamic, dialect: str) -> Affine | Range:
    """The grid that the dialect measures for `x`."""
    if not isinstance(dynamic, Dynamic):
        raise TypeError(f"calibrate: dynamic must be a Dynamic, not {type(dynamic).__name__}.")
    values = call(CALIBRATE, dialect, (x,), (dynamic,))
    params: Affine | Range = measured_grid(dynamic, dialect, values)
    return params


def add(
    a: Quantized,
    b: Quantized,
    params: Affine | Range,
    dialect: str,
    clamp: Clamp = None,
    *,
    out: Any = None,
) -> Quantized:
    """The sum, broadcast, on the grid `params`. `clamp` is a fused activation's two codes."""
    return _combine(ADD, parts(a, "add: a"), parts(b, "add: b"), params, dialect, clamp, out)


def subtract(
    a: Quantized,
    b: Quantized,
    params: Affine | Range,
    dialect: str,
    clamp: Clamp = None,
    *,
    out: Any = None,
) -> Quantized:
    """`a` less `b`, as `add` gives their sum."""
    a, b = parts(a, "subtract: a"), parts(b, "subtract: b")
    return _combine(SUBTRACT, a, b, params, dialect, clamp, out)


def multiply(
    a: Quantized,
    b: Quantized,
    params: Affine | Range,
    dialect: str,
    clamp: Clamp = None,
    *,
    out: Any = None,
) -> Quantized:
    """The product, as `add` gives the sum."""
    a, b = parts(a, "multiply: a"), parts(b, "multiply: b")
    return _combine(MULTIPLY, a, b, params, dialect, clamp, out)


def _combine(
    operator: Operator,
    a: Quantized,
    b: Quantized,
    params: Affine | Range,
    dialect: str,
    clamp: Clamp,
    out: Any,
) -> Quantized:
    ends = result_ends(operator, params, clamp)
    results = call(operator, dialect, (a[0], b[0]), (a[1], b[1], params), (), ends, out)
    return _new(Quantized, (results[0], params))


def requantize(
    q: Quantized, params: Affine | Range, dialect: str, clamp: Clamp = None, *, out: Any = None
) -> Quantized:
    """The same values on the grid `params`. `clamp` is a fused activation's two codes."""
    (codes, source), ends = parts(q, "requantize: q"), result_ends(REQUANTIZE, params, clamp)
    results = call(REQUANTIZE, dialect, (codes,), (source, params), (), ends, out)
    return _new(Quantized, (results[0], params))


def quantize_multiplier(real: Any) -> tuple[Any, Any]:
    """(multiplier, shift) with real ≈ multiplier * 2 ** (shift - 31), as LiteRT chooses them.

    A number gives two integers, and an array gives two int32 arrays.
    """
    values = np.asarray(operand_argument(real, "quantize_multiplier: real", real=True), F64)
    if not np.isfinite(values).all():
        raise ValueError(f"quantize_multiplier: real must be finite, not {real!r}.")
    source = argument("real", F64, Level.ELEMENT)
    multiplier, shift = results = fixed_point.quantize_multiplier(source)
    known = evaluate(results, {source: values})
    if values.ndim:
        return known[multiplier], known[shift]
    return int(known[multiplier]), int(known[shift])


def rescale(
    acc: Any,
    multiplier: Any,
    shift: Any,
    rounding: str,
    axis: int | None = None,
    *,
    out: Any = None,
) -> Any:
    """acc * multiplier * 2 ** (shift - 31) as int32, saturated.

    `rounding` is "double" (LiteRT's reference kernels), "double-up" (its optimized ones) or
    "single". With `axis`, the multiplier and the shift may have one value for each channel.
    """
    if not isinstance(rounding, str) or rounding not in fixed_point.ROUNDINGS:
        choices = ", ".join(map(repr, fixed_point.ROUNDINGS))
        raise ValueError(f"rescale: rounding must be one of {choices}, not {rounding!r}.")
    by = Given()
    by._form = form_of("rescale", Multipliers, "int32", axis, None, False)
    by._values = (
        operand_argument(multiplier, "rescale: multiplier", real=False),
        operand_argument(shift, "rescale: shift", real=False),
    )
    return call(RESCALE, "", (acc,), (by,), Rescaling(rounding), out=out)[0]


def pack(codes: Any, bits: int, *, out: Any = None) -> Any:
    """A flat uint8 array with two 4-bit or four 2-bit codes in each byte, the first lowest."""
    if type(bits) is bool or bits not in (2, 4):
        raise ValueError(f"pack: bits must be 2 or 4, not {bits!r}.")
    return call(PACK, "", (codes,), attributes=Packing(int(bits)), out=out)[0]


def unpack(data: Any, dtype: object, shape: Any, *, out: Any = None) -> Any:
    """The codes of type `dtype` that `pack` put into `data`, one to a byte."""
    codes = format_of(dtype)
    if isinstance(codes, Block):
        raise ValueError(f"unpack: {codes} has records of bytes, which dequantize reads.")
    if codes.bits > 4:
        raise ValueError(f"unpack: dtype must have at most 4 bits, but {codes} has {codes.bits}.")
    try:
        lengths = tuple([index(n) for n in (shape if hasattr(shape, "__len__") else (shape,))])
    except TypeError:
        raise TypeError(f"unpack: shape must be integers, not {shape!r}.") from None
    if min(lengths, default=0) < 0:
        raise ValueError(f"unpack: shape must have no negative length, but is {shape!r}.")
    bits = packed_bits(codes)
    whole = f"{'' if codes.min < 0 else 'u'}int{bits}"
    unpacking = Unpacking(whole if isinstance(codes, Int) else codes.spelling, lengths)
    return call(UNPACK[bits], "", (data,), attributes=unpacking, out=out)[0]


def _refuse_grid(name: str, params: object) -> NoReturn:
    raise TypeError(
        f"{name}: params must be an Affine, a Range or a Dynamic, not {type(params).__name__}."
    )


def parts(q: Quantized, name: str) -> Quantized:
    if not isinstance(q, tuple) or len(q) != 2:
        raise TypeError(f"{name} must be a Quantized(codes, params), not {type(q).__name__}.")
    if not isinstance(q[1], (Affine, Range)):
        if isinstance(q[1], Dynamic) and isinstance(q[1].dtype, Block):
            is_weighted = q[1]._values  # which dequantizing has no use for
            return _new(Quantized, (q[0], Dynamic(q[1].dtype, q[1].axis))) if is_weighted else q
        raise TypeError(f"{name}.params must be an Affine or a Range, not {type(q[1]).__name__}.")
    return _typed(*q) if type(q[0]) in _UNTYPED else q


def _typed(codes: Any, params: Affine | Range) -> Quantized:
    """Python's integers take the type of their grid's codes, where NumPy would choose int64."""
    with suppress(ValueError, TypeError, OverflowError):  # The call says what is wrong with them.
        array, storage = np.asarray(codes), params.dtype.storage
        if array.dtype.kind == "i" and isinstance(params.dtype, Int):
            codes = narrow if ((narrow := array.astype(storage)) == array).all() else array
    return Quantized(codes, params)


def _factor(name: str, params: Params, grad_factor: float) -> tuple[float]:
    if isinstance(params, Dynamic):
        raise ValueError(f"{name}: learnable needs an Affine or a Range, as a Dynamic is measured.")
    try:
        finite = -math.inf < grad_factor < math.inf
    except TypeError:
        raise TypeError(f"{name}: grad_factor must be a number, not {grad_factor!r}.") from None
    if not finite:
        raise ValueError(f"{name}: grad_factor must be finite, not {grad_factor}.")
    return (float(grad_factor),)


def result_ends(operator: Operator, params: Affine | Range, clamp: Clamp) -> tuple[int, ...]:
    """Checks the grid of a result. Gives the two codes of its clamp, if it has one."""
    if not isinstance(params, (Affine, Range)):
        kind = type(params).__name__
        raise TypeError(f"{operator.call}: params must be an Affine or a Range, not {kind}.")
    if clamp is None:
        return ()
    try:
        low, high = map(index, clamp)
    except (TypeError, ValueError):
        raise TypeError(
            f"{operator.call}: clamp must be two integer codes, not {clamp!r}."
        ) from None
    codes = params.dtype
    if not codes.min <= low <= high <= min(codes.max, 2**63 - 1):
        raise ValueError(
            f"{operator.call}: clamp must be two rising codes from {codes.min} to {codes.max}, "
            f"not {clamp!r}."
        )
    return low, high
