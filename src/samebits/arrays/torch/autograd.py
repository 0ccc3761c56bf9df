"""Gradients in PyTorch, the same whether a call runs eagerly or is traced."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.arrays.torch import kernels, ops
from samebits.compiler.problem import memory_order
from samebits.operators.operator import Passes
from samebits.operators.request import Request

Run = Callable[[Request, Sequence[Any]], list[Tensor]]


def passes(request: Request, operands: Sequence[Any]) -> Passes | None:
    gradient, parameters = request.operator.gradient, operands[len(request.operator.tensors) :]
    learns = any(isinstance(own, Tensor) and own.requires_grad for own in parameters)
    return None if gradient is None else gradient(request, learns)


def _save(ctx: Any, plan: Passes, operands: Sequence[Any], results: Sequence[Tensor]) -> None:
    ctx.plan = plan
    if plan.masking:
        ctx.strides = None if results[0].is_contiguous() else results[0].stride()
        ctx.save_for_backward(results[1])
    else:
        kept = operands[plan.is_linear :]
        ctx.constants = [None if isinstance(operand, Tensor) else operand for operand in kept]
        ctx.save_for_backward(*[operand for operand in kept if isinstance(operand, Tensor)])


def _gradients(ctx: Any, dy: Tensor, run: Run) -> list[Tensor | None]:
    """Those of the leading operands."""
    plan: Passes = ctx.plan
    if plan.pass_back and ctx.strides is None:
        return [*run(plan.pass_back, (dy, *ctx.saved_tensors))]
    if plan.pass_back:
        # The mask's bits are in the order of x's memory, and `pass_back` goes in that of the axes.
        order = memory_order(dy.shape, ctx.strides)
        (dx,) = run(plan.pass_back, (dy.permute(order), *ctx.saved_tensors))
        return [dx.permute([order.index(axis) for axis in range(dy.ndim)])]
    saved = iter(ctx.saved_tensors)
    operands = [next(saved) if constant is None else constant for constant in ctx.constants]
    dx, *sums = run(plan.backward, (dy, *operands, *plan.extra))
    return [dx, *map(_like_parameter, sums, operands[1:])]


def _like_parameter(gradient: Tensor, parameter: object) -> Tensor | None:
    if not isinstance(parameter, Tensor) or not parameter.requires_grad:
        return None
    if gradient.shape != parameter.shape:
        gradient = gradient.reshape(parameter.shape)
    return gradient if gradient.dtype == parameter.dtype else gradient.to(parameter.dtype)


class Eager(torch.autograd.Function):
    """A third of the cost of a custom operator."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Request, Passes], *operands: Any) -> Tensor:
        request, plan = job
        results = kernels.run(plan.masking or request, operands)
        ctx.count = len(operands)
        _save(ctx, plan, operands, results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        (dy,) = dys
        plain = type(dy) is Tensor and not torch.is_grad_enabled()
        gradients = _gradients(ctx, dy, kernels.run if plain else ops.call)
        return None, *gradients, *[None] * (ctx.count - len(gradients))


def _save_traced(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    description, tensors, numbers = inputs
    request, operands = ops.joined(description, tensors, numbers)
    ctx.tensor_at = [index for index, operand in enumerate(operands) if isinstance(operand, Tensor)]
    ctx.no_numbers, ctx.plan, ctx.call = not numbers, None, request.call
    if plan := passes(request, operands):
        # A graph that was recorded without gradients made no mask.
        saved = plan if plan.masking == request else plan._replace(masking=None, pass_back=None)
        _save(ctx, saved, operands, output)


def _backward_traced(ctx: Any, dys: list[Tensor]) -> tuple[object, ...]:
    if ctx.plan is None:
        raise RuntimeError(f"{ctx.call} has no derivative.")
    gradients = _gradients(ctx, dys[0], ops.call)
    by_tensor = [gradients[index] if index < len(gradients) else None for index in ctx.tensor_at]
    return None, by_tensor, [] if ctx.no_numbers else None


ops.run.register_autograd(_backward_traced, setup_context=_save_traced)
