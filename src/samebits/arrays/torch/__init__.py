"""PyTorch tensors: chooses between a direct kernel call, autograd and a traceable operator."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad

from samebits.arrays import repeating
from samebits.arrays.numpy import host_operand
from samebits.arrays.torch import autograd, kernels, onnx, ops
from samebits.arrays.torch.kernels import PLAIN, Into
from samebits.arrays.torch.tensors import apart_from, is_jit_tracing, one_device
from samebits.libraries import constant_when_traced, describe
from samebits.operators.request import Request

# `Function.apply` only adds checks for torch.func, whose transforms never reach it from here.
_apply_eager: Any = super(torch.autograd.Function, autograd.Eager).apply


def execute(request: Request, operands: tuple[Any, ...], out: Any = None) -> list[Tensor]:
    if out is None and not is_tracing():
        return execute_eagerly(request, operands)
    return _execute_any(request, list(operands), out)


def execute_eagerly(request: Request, operands: tuple[Any, ...]) -> list[Tensor]:
    """For a caller who knows that nothing is tracing."""
    results = repeating.run(repeatable, request, operands, torch.is_grad_enabled())
    return results or _execute_any(request, list(operands), None)


def eager_mode() -> bool | None:
    """Whether gradients are on; or None under a tracer."""
    return None if is_tracing() else torch.is_grad_enabled()


def repeatable(request: Request, operands: Sequence[Any], records: bool) -> repeating.Entry:
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if not all(tensor.data_ptr() for tensor in tensors):
        return lambda *own: _execute_any(request, list(own), None)
    wanted = records and any(tensor.requires_grad for tensor in tensors)
    if wanted and (plan := autograd.passes(request, operands)):
        job = (request, plan)
        return lambda *own: [_apply_eager(job, *own)]
    return kernels.prepare(request, operands)


def _execute_any(request: Request, operands: list[Any], out: Any) -> list[Any]:
    parameters = operands[len(request.operator.tensors) :]
    traced, needs_gradient = is_tracing(), False
    for index, operand in enumerate(operands):
        if isinstance(operand, Tensor):
            needs_gradient = needs_gradient or operand.requires_grad
            traced = traced or type(operand) not in PLAIN or operand.is_meta
            if (
                forward_ad._current_level >= 0
                and forward_ad.unpack_dual(operand).tangent is not None
            ):
                raise TypeError(f"{request.call} has only a reverse-mode derivative.")
            if operand.layout is not torch.strided:
                raise TypeError(f"{request.call}: a tensor must be dense, not {operand.layout}.")
        elif not traced:
            operands[index] = host_operand(request, index, operand)
    needs_gradient = needs_gradient and torch.is_grad_enabled()

    if traced or isinstance(out, FakeTensor):
        _check_stand_ins(request, [*operands, out])
    if traced and is_exporting_to_onnx():
        return [onnx.fake_quantize(request, operands[0], parameters)]
    if out is not None:
        return _into(out, request, operands, traced, needs_gradient)
    if is_jit_tracing():
        return _deferred(request, operands)
    if needs_gradient and (plan := autograd.passes(request, operands)):
        if traced:
            return ops.call(plan.masking or request, operands)[:1]
        return [_apply_eager((request, plan), *operands)]
    if not traced:
        return kernels.run(request, operands)
    if not request.operator.gradient:
        operands = [o.detach() if isinstance(o, Tensor) else o for o in operands]
    return ops.call(request, operands)


def _deferred(request: Request, operands: Sequence[Any]) -> list[Tensor]:
    """Records the call as it is, and leaves all of the choices above until the graph runs.

    TorchScript's graphs serve with gradients and without, and cannot hold a list of numbers.
    """
    description, tensors, numbers = ops.split(request, operands)
    results: list[Tensor] = torch.ops.samebits.execute(description, tensors, json.dumps(numbers))
    return results


def _resume(description: str, tensors: list[Tensor], numbers: str) -> list[Tensor]:
    request, operands = ops.joined(description, tensors, json.loads(numbers))
    return execute(request, tuple(operands))


LIBRARY = torch.library.Library("samebits", "FRAGMENT")
LIBRARY.define("execute(str description, Tensor[] tensors, str numbers) -> Tensor[]")
LIBRARY.impl("execute", _resume, "CompositeImplicitAutograd")


def _check_stand_ins(request: Request, operands: Sequence[Any]) -> None:
    """Meta and fake tensors have no values, so no real result can come from them."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    one_device(request, tensors)
    if not is_tracing() and len({isinstance(tensor, FakeTensor) for tensor in tensors}) > 1:
        raise ValueError(f"{request.call}: some tensors are real, but others are fake.")


def is_tracing() -> bool:
    """Whether something is recording operators, and would miss a direct call."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


@constant_when_traced
def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def _into(
    out: Any, request: Request, operands: list[Any], traced: bool, needs_gradient: bool
) -> list[Any]:
    call = request.call
    if not isinstance(out, Tensor) or out.layout is not torch.strided:
        raise TypeError(f"{call}: out must be a dense PyTorch tensor, not {describe(out)}.")
    differentiable = needs_gradient and request.operator.gradient
    if differentiable or (out.requires_grad and torch.is_grad_enabled()):
        raise ValueError(f"{call}: out cannot carry gradients. Drop it, or use torch.no_grad().")
    if traced:
        with torch.no_grad():
            record = _deferred if is_jit_tracing() else ops.call
            first, *others = record(request, operands)
        if (first.dtype, first.shape) != (out.dtype, out.shape):
            raise ValueError(f"{call}: out must be {first.dtype} of shape {tuple(first.shape)}.")
        return [out.copy_(first), *others]
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(
            f"{call}: out is an inference tensor, so only inference mode may write it."
        )
    results = kernels.run(request, [*(apart_from(out, o) for o in operands), out], Into(out=True))
    # Autograd learns from the version that a tensor which it saved has changed.
    torch.autograd.graph.increment_version(out)
    return [out, *results]
