"""The gradient of `fake_quantize` in PyTorch, the same whether it runs eagerly or is traced."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from samebits.arrays import torch_kernels, torch_ops
from samebits.operations import differentiation
from samebits.operations.operation import LEARNABLE, Operation
from samebits.targets.problem import memory_order

_passes = lru_cache(maxsize=1024)(differentiation.passes)
_pass_back = lru_cache(maxsize=1024)(differentiation.pass_back)

Run = Callable[[Operation, Sequence[Any]], list[Tensor]]


def forward_operation(operation: Operation, parameters: Sequence[Any]) -> Operation:
    """With a fixed grid, a bit mask is saved instead of x."""
    if operation.option == LEARNABLE:
        return operation
    for parameter in parameters:
        if isinstance(parameter, Tensor) and parameter.requires_grad:
            return differentiation.passes(operation, True).forward
    return differentiation.with_mask(operation)


def _save(
    ctx: Any, operation: Operation, operands: Sequence[Any], results: Sequence[Tensor]
) -> None:
    ctx.operation = operation
    if operation.name == "fake_quantize_with_mask":
        ctx.strides = None if results[0].is_contiguous() else results[0].stride()
        ctx.save_for_backward(results[1])
    else:
        ctx.constants = [None if isinstance(operand, Tensor) else operand for operand in operands]
        ctx.save_for_backward(*[operand for operand in operands if isinstance(operand, Tensor)])


def _gradients(ctx: Any, dy: Tensor, run: Run) -> list[Tensor]:
    """Those of the leading operands: x, and perhaps the grid's two parameters."""
    if ctx.operation.name == "fake_quantize_with_mask":
        operation, (mask,) = _pass_back(ctx.operation), ctx.saved_tensors
        if ctx.strides is None:
            return run(operation, (dy, mask))
        # The mask's bits are in the order of x's memory, and `pass_back` goes in that of the axes.
        order = memory_order(dy.shape, ctx.strides)
        (dx,) = run(operation, (dy.permute(order), mask))
        return [dx.permute([order.index(axis) for axis in range(dy.ndim)])]
    saved = iter(ctx.saved_tensors)
    x, *parameters = (next(saved) if constant is None else constant for constant in ctx.constants)
    plan = _passes(ctx.operation, any(getattr(p, "requires_grad", False) for p in parameters))
    dx, *sums = run(plan.backward, (dy, x, *parameters, *plan.extra))
    return [dx, *map(_like_parameter, sums, parameters)]


def _like_parameter(gradient: Tensor, parameter: Any) -> Any:
    if not isinstance(parameter, Tensor) or not parameter.requires_grad:
        return None
    if gradient.shape != parameter.shape:
        gradient = gradient.sum().reshape(parameter.shape)
    return gradient if gradient.dtype == parameter.dtype else gradient.to(parameter.dtype)


class Eager(torch.autograd.Function):
    """A third of the cost of a custom operator."""

    @staticmethod
    def forward(ctx: Any, request: tuple[Operation, Any, Sequence[Any]], *operands: Any) -> Tensor:
        operation, call, words = request
        results = call.run(operands[0], words) if call else torch_kernels.run(operation, operands)
        ctx.count = len(operands)
        _save(ctx, operation, operands, results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Any, ...]:
        (dy,) = dys
        plain = type(dy) is Tensor and not torch.is_grad_enabled()
        gradients = _gradients(ctx, dy, torch_kernels.run if plain else torch_ops.call)
        return None, *gradients, *[None] * (ctx.count - len(gradients))


def _save_traced(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    description, tensors, numbers = inputs
    operation, operands = torch_ops.joined(description, tensors, numbers)
    ctx.tensor_at = [index for index, operand in enumerate(operands) if isinstance(operand, Tensor)]
    ctx.no_numbers = not numbers
    _save(ctx, operation, operands, output)


def _backward_traced(ctx: Any, dys: list[Tensor]) -> tuple[Any, ...]:
    if ctx.operation.name == "pass_back":
        gradients = torch_ops.call(ctx.operation, (dys[0], ctx.saved_tensors[1]))
    elif ctx.operation.name in ("fake_quantize", "fake_quantize_with_mask"):
        gradients = _gradients(ctx, dys[0], torch_ops.call)
    else:
        raise RuntimeError(f"{ctx.operation.call} has no derivative.")
    by_tensor = [gradients[index] if index < len(gradients) else None for index in ctx.tensor_at]
    return None, by_tensor, [] if ctx.no_numbers else None


torch_ops.run.register_autograd(_backward_traced, setup_context=_save_traced)
