"""`fake_quantize` for both of PyTorch's ONNX exporters, with the codes that its dialect gives.

QuantizeLinear and DequantizeLinear have ONNX Runtime's arithmetic. Any other dialect's formula is
written out before them, and leaves them nothing to round.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.arrays.torch import formula, kernels
from samebits.arrays.torch.formula import converted
from samebits.arrays.torch.tensors import from_numpy, is_jit_tracing, specs_of, torch_type, untraced
from samebits.compiler.problem import Grouping, Problem
from samebits.dialects import onnxruntime
from samebits.dialects.grid import AffineGrid
from samebits.dialects.registry import find
from samebits.formats import Int
from samebits.formula import F32, F64, FLOATS
from samebits.formula.op import Op
from samebits.operators import parameters as grids
from samebits.operators.binding import bind
from samebits.operators.request import Form, Request
from samebits.operators.training import FAKE_QUANTIZE, Training

_ONNX_TYPES = {torch.uint16: 4, torch.int16: 5, torch.int32: 6}
_LEAST_DEFAULT_OPSET = 18


def fake_quantize(request: Request, x: Tensor, parameters: Sequence[Any]) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        # The exporter's second attempt, which would take a minute to meet the first one's error.
        raise ValueError(
            f"{request.call}: ONNX export needs a model that non-strict tracing takes."
        )
    form = request.forms[0] if request.forms else None
    if request.operator is not FAKE_QUANTIZE or not form or form.kind is not AffineGrid:
        raise ValueError(f"{request.call}: only fake_quantize on an Affine has ONNX nodes.")
    if not isinstance(form.codes, Int) or form.codes.bits > 16:
        raise ValueError(
            f"fake_quantize: ONNX export takes integers up to 16 bits, not {form.codes}."
        )
    if len(form.grouping.axes) > 1:
        raise ValueError("fake_quantize: ONNX has blocks along one axis, not two.")
    with untraced():
        specs = specs_of(request, (x, *parameters))
    problem, dialect = bind(request, specs).problem, find(request.dialect)
    data, scale, zero_point = problem.arguments[:3]
    fractional = dialect.fractional_channel_zero_points and bool(form.grouping.axes)
    if fractional and zero_point.type in FLOATS and not request.attributes.learnable:
        raise ValueError("fake_quantize: ONNX has whole zero points. Pass them as integers.")

    given = [_as_tensor(parameter, x.device) for parameter in parameters[:2]]
    grid = dict(zip((scale, zero_point), given, strict=True))
    evaluate = partial(formula.evaluate, device=x.device)
    used = grids.blank(form, data.type).affine(scale, zero_point)
    try:
        standard = bind(request._replace(dialect="onnxruntime"), specs).problem.graph
    except ValueError:
        standard = None
    if standard and standard.outputs == problem.graph.outputs:
        y, step = x, evaluate(onnxruntime.scale_of(used), grid)
    else:
        inputs = {value: _per_element(tensor, x, problem) for value, tensor in grid.items()}
        y, step = evaluate(problem.graph.outputs[0], {data: x, **inputs}), grid[scale].float()
        y = y if x.ndim else y.reshape(())
        if dialect.grid is not AffineGrid or not _dequantizes_as_onnx(problem):
            return y
    whole = evaluate(grids.with_rounded_zero_point(used).zero_point, grid)
    return converted(_through_codes(converted(y, torch.float32), step, whole, form), x.dtype)


def _dequantizes_as_onnx(problem: Problem) -> bool:
    """Whether the values are one float32 product, whose last bit DequantizeLinear would keep."""
    (data, scale), product = problem.arguments[:2], problem.graph.outputs[0]
    while product.op is Op.CAST:
        (product,) = product.args
    exact = scale.type == F32 or (scale.type, product.type) == (F64, F32)
    return bool(data.type == F32 and product.op is Op.MUL and exact)


def _as_tensor(parameter: Any, device: torch.device) -> Tensor:
    held = isinstance(parameter, Tensor)
    tensor: Tensor = parameter.detach() if held else from_numpy(np.asarray(parameter), device)
    return tensor if tensor.ndim else tensor.reshape(1)


def _per_element(parameter: Tensor, x: Tensor, problem: Problem) -> Tensor:
    """A grid's parameter, in a shape that broadcasts against x."""
    axes, sizes = problem.grouping
    if not axes or parameter.numel() == 1:
        return parameter.reshape(1)
    if not sizes:
        return parameter.reshape(-1, *[1] * (x.ndim - axes[0] - 1))
    blocks = torch.arange(problem.shape[axes[0]], device=x.device) // sizes[0]
    return parameter.index_select(axes[0], blocks)


def _through_codes(x: Tensor, scale: Tensor, zero_point: Tensor, form: Form) -> Tensor:
    scale, zero_point = torch.broadcast_tensors(scale, zero_point)
    if form.grouping.axis is None or scale.numel() == 1:
        scale, zero_point = scale.reshape(()), zero_point.reshape(())
        form = form._replace(grouping=Grouping())
    plain = form.grouping.axis is None and form.codes.steps == 255
    needed = (
        21 if form.grouping.block_size or form.codes.storage.itemsize > 1 else 10 if plain else 13
    )
    if _opset() < needed:
        raise ValueError(f"fake_quantize: this grid needs opset_version={needed} or later in ONNX.")
    zero_point = zero_point.to(torch_type(form.codes.storage))
    if is_jit_tracing():
        return _ForTorchScript.apply(x, scale, zero_point, form)  # type: ignore[no-any-return, no-untyped-call]

    def node(name: str, inputs: Sequence[Any], dtype: torch.dtype, **attributes: Any) -> Tensor:
        return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=dtype, shape=x.shape)

    return _nodes(node, partial(torch.tensor, device=x.device), x, scale, zero_point, form)  # type: ignore[no-any-return]


def _nodes(
    node: Callable[..., Any],
    constant: Callable[..., Any],
    x: Any,
    scale: Any,
    zero_point: Any,
    form: Form,
) -> Any:
    codes, storage = form.codes, torch_type(form.codes.storage)
    attributes = {"axis": form.grouping.axis, "block_size": form.grouping.block_size}
    grouping = {name: value for name, value in attributes.items() if value is not None}
    q = node("QuantizeLinear", (x, scale, zero_point), storage, **grouping)
    # QuantizeLinear saturates to its type, and Clip has no 16-bit kernel.
    if (codes.min, codes.max) != (torch.iinfo(storage).min, torch.iinfo(storage).max):
        wide = storage if codes.storage.itemsize == 1 else torch.int32
        ends = [constant(end, dtype=wide) for end in (codes.min, codes.max)]
        if wide != storage:
            q = node("Cast", (q,), wide, to=_ONNX_TYPES[wide])
        q = node("Clip", (q, *ends), wide)
        if wide != storage:
            q = node("Cast", (q,), storage, to=_ONNX_TYPES[storage])
    return node("DequantizeLinear", (q, scale, zero_point), torch.float32, **grouping)


class _ForTorchScript(torch.autograd.Function):
    """That exporter runs the model, and then asks each function for its nodes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, zero_point: Tensor, form: Form) -> Tensor:
        request = Request(FAKE_QUANTIZE, "onnxruntime", (form,), Training())
        y = torch.empty_like(x)  # the tracer must know where the result came from
        with untraced():
            kernels.run(request, (x, scale, zero_point, y), kernels.Into(out=True))
            return y

    @staticmethod
    def symbolic(graph: Any, x: Any, scale: Any, zero_point: Any, form: Form) -> Any:
        def node(name: str, inputs: Sequence[Any], dtype: torch.dtype, **attributes: int) -> Any:
            return graph.op(name, *inputs, **{f"{key}_i": n for key, n in attributes.items()})

        def constant(number: int, dtype: torch.dtype) -> Any:
            return graph.op("Constant", value_t=torch.tensor(number, dtype=dtype))

        return _nodes(node, constant, x, scale, zero_point, form)


def _opset() -> int:
    """Neither exporter tells the model which opset it is writing, so their frames are asked."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        in_exporter = frame.f_globals.get("__name__", "").startswith("torch.onnx")
        if in_exporter and isinstance(opset := frame.f_locals.get("opset_version"), int):
            return opset
    return _LEAST_DEFAULT_OPSET
