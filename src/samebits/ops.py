"""The public operators.

Each returns arrays of its input's library, on the input's device, laid out like the input.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from samebits.arrays.dispatch import execute
from samebits.dialects.registry import REGISTRY, find
from samebits.formula import AffineGrid
from samebits.formula.types import float_type
from samebits.libraries import framework_of
from samebits.operations.operation import LEARNABLE, Operation
from samebits.params import Affine, Dynamic, Params, Quantized, Range

# A named tuple's own constructor would be a fifth of a small call.
_new = tuple.__new__


def quantize(
    x: Any, params: Affine | Range | Dynamic, dialect: str, *, out: Any = None
) -> Quantized:
    """The codes of `x`, with the grid that was given or measured."""
    results = execute(_operation("quantize", dialect, params), (x,), params._operands, out)
    if len(results) > 1:
        params = _measured(params, dialect, results[1], results[2])
    return _new(Quantized, (results[0], params))


def dequantize(q: Quantized, dialect: str, dtype: Any = "float32", *, out: Any = None) -> Any:
    """The floats that the codes stand for."""
    codes, params = _parts(q, "dequantize: q")
    name = dtype if type(dtype) is str else float_type(dtype).name
    return execute(
        _operation("dequantize", dialect, params, name), (codes,), params._operands, out
    )[0]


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
    operation = _operation("fake_quantize", dialect, params, LEARNABLE if learnable else "")
    operands = _learning("fake_quantize", params, grad_factor) if learnable else params._operands
    return execute(operation, (x,), operands, out)[0]


def fake_quantize_grad(
    dy: Any,
    x: Any,
    params: Affine | Range | Dynamic,
    dialect: str,
    learnable: bool = False,
    grad_factor: float = 1.0,
) -> tuple[Any, Any, Any]:
    """The gradients of `x` and of the grid's two parameters; None where the operator has none."""
    name = "fake_quantize_grad"
    operation = _operation(name, dialect, params, LEARNABLE if learnable else "")
    operands = _learning(name, params, grad_factor) if learnable else params._operands
    dx, *sums = execute(operation, (dy, x), operands)
    return (dx, sums[0], sums[1]) if sums else (dx, None, None)


def straight_through(x: Any, params: Dynamic, mask_by: Callable[[], Range], dialect: str) -> Any:
    """`fake_quantize` on one grid, with the gradient that it would have on another."""
    if framework_of(type(x)) not in ("torch", "jax", "tensorflow"):
        return fake_quantize(x, params, dialect)
    bounds = mask_by()
    operation = _operation("fake_quantize", dialect, params)
    return execute(operation._replace(forms=(params._form, bounds._form)), (x,), bounds._operands)[
        0
    ]


def calibrate(x: Any, dynamic: Dynamic, dialect: str) -> Affine | Range:
    """The grid that the dialect measures for `x`."""
    if not isinstance(dynamic, Dynamic):
        raise TypeError(f"calibrate: dynamic must be a Dynamic, not {type(dynamic).__name__}.")
    first, second = execute(_operation("calibrate", dialect, dynamic), (x,), ())
    return _measured(dynamic, dialect, first, second)


def add(
    a: Quantized,
    b: Quantized,
    params: Affine | Range,
    dialect: str,
    clamp: tuple[int, int] | None = None,
    *,
    out: Any = None,
) -> Quantized:
    """The sum, broadcast, on the grid `params`. `clamp` is a fused activation's two codes."""
    (a_codes, a_params), (b_codes, b_params) = _parts(a, "add: a"), _parts(b, "add: b")
    _check_result_grid("add", dialect, params)
    forms = (a_params._form, b_params._form, params._form)
    operands = a_params._operands + b_params._operands + params._operands
    if clamp is not None:
        operands += _clamp("add", clamp, params)
    operation = _new(Operation, ("add", dialect, forms, "", None, False))
    return _new(Quantized, (execute(operation, (a_codes, b_codes), operands, out)[0], params))


def requantize(
    q: Quantized,
    params: Affine | Range,
    dialect: str,
    clamp: tuple[int, int] | None = None,
    *,
    out: Any = None,
) -> Quantized:
    """The same values on the grid `params`. `clamp` is a fused activation's two codes."""
    codes, source = _parts(q, "requantize: q")
    _check_result_grid("requantize", dialect, params)
    operands = source._operands + params._operands
    if clamp is not None:
        operands += _clamp("requantize", clamp, params)
    operation = _new(
        Operation, ("requantize", dialect, (source._form, params._form), "", None, False)
    )
    return _new(Quantized, (execute(operation, (codes,), operands, out)[0], params))


def _operation(name: str, dialect: str, params: Params, option: str = "") -> Operation:
    if not isinstance(params, Params):
        raise TypeError(
            f"{name}: params must be an Affine, a Range or a Dynamic, not {type(params).__name__}."
        )
    if type(dialect) is not str:
        find(dialect)
    return _new(Operation, (name, dialect, (params._form,), option, None, False))


def _measured(dynamic: Params, dialect: str, first: Any, second: Any) -> Affine | Range:
    if REGISTRY[dialect].grid is AffineGrid:
        return Affine._unchecked(dynamic._form, first, second)
    return Range._unchecked(dynamic._form, first, second)


def _parts(q: Quantized, name: str) -> Quantized:
    if not isinstance(q, tuple) or len(q) != 2:
        raise TypeError(f"{name} must be a Quantized(codes, params), not {type(q).__name__}.")
    if not isinstance(q[1], (Affine, Range)):
        raise TypeError(f"{name}.params must be an Affine or a Range, not {type(q[1]).__name__}.")
    return q


def _check_result_grid(call: str, dialect: str, params: Params) -> None:
    if not isinstance(params, (Affine, Range)):
        raise TypeError(
            f"{call}: params must be an Affine or a Range, not {type(params).__name__}."
        )
    if type(dialect) is not str:
        find(dialect)


def _learning(call: str, params: Params, grad_factor: float) -> tuple[Any, ...]:
    if isinstance(params, Dynamic):
        raise ValueError(f"{call}: learnable needs an Affine or a Range, as a Dynamic is measured.")
    try:
        finite = -math.inf < grad_factor < math.inf
    except TypeError:
        raise TypeError(f"{call}: grad_factor must be a number, not {grad_factor!r}.") from None
    if not finite:
        raise ValueError(f"{call}: grad_factor must be finite, not {grad_factor}.")
    return (*params._operands, float(grad_factor))


def _clamp(call: str, clamp: tuple[int, int], params: Params) -> tuple[int, int]:
    try:
        low, high = map(operator.index, clamp)
    except (TypeError, ValueError):
        raise TypeError(f"{call}: clamp must be two integer codes, not {clamp!r}.") from None
    form = params._form
    if not form.lowest <= low <= high <= min(form.highest, 2**63 - 1):
        raise ValueError(
            f"{call}: clamp must be two rising codes from {form.lowest} to {form.highest}, "
            f"not {clamp!r}."
        )
    return low, high
