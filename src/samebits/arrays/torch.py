"""PyTorch tensors: chooses between a direct kernel call, autograd and a traceable operator."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad

from samebits.arrays import torch_autograd, torch_kernels, torch_onnx, torch_ops
from samebits.arrays.host import remember
from samebits.arrays.numpy import host_operand
from samebits.arrays.torch_kernels import TensorCall, describe_plain
from samebits.arrays.torch_tensors import apart_from, is_jit_tracing, one_device
from samebits.libraries import constant_when_traced, describe
from samebits.operations.operation import Operation

_PLAIN = (Tensor, torch.nn.Parameter)
# `Function.apply` only adds checks for torch.func, whose transforms never reach it from here.
_apply_eager: Any = super(torch.autograd.Function, torch_autograd.Eager).apply
_seen: dict[Any, tuple[TensorCall, bool]] = {}


def execute(
    operation: Operation, tensors: Sequence[Any], parameters: Sequence[Any], out: Any = None
) -> list[Any]:
    if out is None and not is_tracing():
        return execute_eagerly(operation, (*tensors, *parameters))
    return _execute_any(operation, [*tensors, *parameters], out)


def execute_eagerly(operation: Operation, operands: tuple[Any, ...]) -> list[Any]:
    """For a caller who knows that nothing is tracing."""
    key, words = describe_plain(operation, operands)
    if key is None:
        return _execute_any(operation, list(operands), None)
    key = (key, torch.is_grad_enabled())
    call, records = _seen.get(key) or remember(_seen, key, _choose(operation, operands))
    if records:
        return [_apply_eager((call.operation, call, words), *operands)]
    return call.run(operands[0], words)


def _choose(operation: Operation, operands: Sequence[Any]) -> tuple[TensorCall, bool]:
    """The call, and whether autograd records it."""
    wanted = torch.is_grad_enabled() and any(getattr(o, "requires_grad", False) for o in operands)
    if wanted and operation.name == "fake_quantize":
        return TensorCall(torch_autograd.forward_operation(operation, operands[1:]), operands), True
    return TensorCall(operation, operands), False


def _execute_any(operation: Operation, operands: list[Any], out: Any) -> list[Any]:
    parameters = operands[len(operation.tensors) :]
    traced, needs_gradient = is_tracing(), False
    for index, operand in enumerate(operands):
        if isinstance(operand, Tensor):
            needs_gradient = needs_gradient or operand.requires_grad
            traced = traced or type(operand) not in _PLAIN or operand.is_meta
            if (
                forward_ad._current_level >= 0
                and forward_ad.unpack_dual(operand).tangent is not None
            ):
                raise TypeError(f"{operation.call} has only a reverse-mode derivative.")
            if operand.layout is not torch.strided:
                raise TypeError(f"{operation.call}: a tensor must be dense, not {operand.layout}.")
        elif not traced:
            operands[index] = host_operand(operation, index, operand)
    needs_gradient = needs_gradient and torch.is_grad_enabled()

    if traced or isinstance(out, FakeTensor):
        _check_stand_ins(operation, [*operands, out])
    if traced and is_exporting_to_onnx():
        return [torch_onnx.fake_quantize(operation, operands[0], parameters)]
    if out is not None:
        return _into(out, operation, operands, traced, needs_gradient)
    if is_jit_tracing():
        return _deferred(operation, operands)
    if needs_gradient and operation.name == "fake_quantize":
        operation = torch_autograd.forward_operation(operation, parameters)
        if traced:
            return torch_ops.call(operation, operands)[:1]
        return [_apply_eager((operation, None, ()), *operands)]
    if not traced:
        return torch_kernels.run(operation, operands)
    if operation.name != "fake_quantize":
        operands = [o.detach() if isinstance(o, Tensor) else o for o in operands]
    return torch_ops.call(operation, operands)


def _deferred(operation: Operation, operands: Sequence[Any]) -> list[Tensor]:
    """Records the call as it is, and leaves all of the choices above until the graph runs.

    TorchScript's graphs serve with gradients and without, and cannot hold a list of numbers.
    """
    description, tensors, numbers = torch_ops.split(operation, operands)
    results: list[Tensor] = torch.ops.samebits.execute(description, tensors, json.dumps(numbers))
    return results


def _resume(description: str, tensors: list[Tensor], numbers: str) -> list[Tensor]:
    operation, operands = torch_ops.joined(description, tensors, json.loads(numbers))
    count = len(operation.tensors)
    return execute(operation, operands[:count], operands[count:])


LIBRARY = torch.library.Library("samebits", "FRAGMENT")
LIBRARY.define("execute(str description, Tensor[] tensors, str numbers) -> Tensor[]")
LIBRARY.impl("execute", _resume, "CompositeImplicitAutograd")


def _check_stand_ins(operation: Operation, operands: Sequence[Any]) -> None:
    """Meta and fake tensors have no values, so no real result can come from them."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    one_device(operation, tensors)
    if not is_tracing() and len({isinstance(tensor, FakeTensor) for tensor in tensors}) > 1:
        raise ValueError(f"{operation.call}: some tensors are real, but others are fake.")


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
    out: Any, operation: Operation, operands: list[Any], traced: bool, needs_gradient: bool
) -> list[Any]:
    call = operation.call
    if not isinstance(out, Tensor) or out.layout is not torch.strided:
        raise TypeError(f"{call}: out must be a dense PyTorch tensor, not {describe(out)}.")
    differentiable = needs_gradient and operation.name == "fake_quantize"
    if differentiable or (out.requires_grad and torch.is_grad_enabled()):
        raise ValueError(f"{call}: out cannot carry gradients. Drop it, or use torch.no_grad().")
    if traced:
        with torch.no_grad():
            record = _deferred if is_jit_tracing() else torch_ops.call
            first, *others = record(operation, operands)
        if (first.dtype, first.shape) != (out.dtype, out.shape):
            raise ValueError(f"{call}: out must be {first.dtype} of shape {tuple(first.shape)}.")
        return [out.copy_(first), *others]
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(
            f"{call}: out is an inference tensor, so only inference mode may write it."
        )
    results = torch_kernels.run(operation, [apart_from(out, o) for o in operands], out)
    # Autograd learns from the version that a tensor which it saved has changed.
    torch.autograd.graph.increment_version(out)
    return results
