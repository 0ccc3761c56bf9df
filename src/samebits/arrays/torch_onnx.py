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

from samebits.arrays import torch_formula, torch_kernels
from samebits.arrays.torch_formula import converted
from samebits.arrays.torch_tensors import from_numpy, is_jit_tracing, specs_of, torch_type, untraced
from samebits.dialects import onnxruntime
from samebits.dialects.registry import find
from samebits.formula import F32, F64, FLOATS, AffineGrid
from samebits.operations import grids
from samebits.operations.binding import bind
from samebits.operations.operation import LEARNABLE, Form, Operation
from samebits.targets.problem import Problem

_ONNX_TYPES = {torch.uint16: 4, torch.int16: 5, torch.int32: 6}
_LEAST_DEFAULT_OPSET = 18


def fake_quantize(operation: Operation, x: Tensor, parameters: Sequence[Any]) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        # The exporter's second attempt, which would take a minute to meet the first one's error.
        raise ValueError(
            f"{operation.call}: ONNX export needs a model that non-strict tracing takes."
        )
    form = operation.forms[0] if operation.forms else None
    if operation.call != "fake_quantize" or not form or form.kind != "affine":
        raise ValueError(f"{operation.call}: only fake_quantize on an Affine has ONNX nodes.")
    if form.codes.bits > 16:
        raise ValueError(f"fake_quantize: ONNX has codes of up to 16 bits, not {form.codes}.")
    with untraced():
        specs, _ = specs_of(operation, (x, *parameters))
    problem, dialect = bind(operation, specs).problem, find(operation.dialect)
    data, scale, zero_point = problem.arguments[:3]
    fractional = dialect.fractional_channel_zero_points and form.axis is not None
    if fractional and zero_point.type in FLOATS and operation.option != LEARNABLE:
        raise ValueError("fake_quantize: ONNX has whole zero points. Pass them as integers.")

    given = [_as_tensor(parameter, x.device) for parameter in parameters[:2]]
    grid = dict(zip((scale, zero_point), given, strict=True))
    evaluate = partial(torch_formula.evaluate, device=x.device)
    used = grids.blank(form, data.type).affine(scale, zero_point)
    try:
        standard = bind(operation._replace(dialect="onnxruntime"), specs).problem.graph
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
    while product.op == "cast":
        (product,) = product.args
    exact = scale.type == F32 or (scale.type, product.type) == (F64, F32)
    return bool(data.type == F32 and product.op == "mul" and exact)


def _as_tensor(parameter: Any, device: torch.device) -> Tensor:
    held = isinstance(parameter, Tensor)
    tensor: Tensor = parameter.detach() if held else from_numpy(np.asarray(parameter), device)
    return tensor if tensor.ndim else tensor.reshape(1)


def _per_element(parameter: Tensor, x: Tensor, problem: Problem) -> Tensor:
    """A grid's parameter, in a shape that broadcasts against x."""
    axis = problem.axis
    if axis is None or parameter.numel() == 1:
        return parameter.reshape(1)
    if problem.block_size is None:
        return parameter.reshape(-1, *[1] * (x.ndim - axis - 1))
    blocks = torch.arange(problem.shape[axis], device=x.device) // problem.block_size
    return parameter.index_select(axis, blocks)


def _through_codes(x: Tensor, scale: Tensor, zero_point: Tensor, form: Form) -> Tensor:
    scale, zero_point = torch.broadcast_tensors(scale, zero_point)
    if form.axis is None or scale.numel() == 1:
        scale, zero_point = scale.reshape(()), zero_point.reshape(())
        form = form._replace(axis=None, block_size=None)
    plain = form.axis is None and form.codes.steps == 255
    needed = 21 if form.block_size or form.codes.storage.itemsize > 1 else 10 if plain else 13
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
    attributes = {"axis": form.axis, "block_size": form.block_size}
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
        operation = Operation("fake_quantize", "onnxruntime", (form,))
        y = torch.empty_like(x)  # the tracer must know where the result came from
        with untraced():
            return torch_kernels.run(operation, (x, scale, zero_point), y)[0]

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
