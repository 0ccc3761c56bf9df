"""JAX arrays. XLA rewrites float arithmetic, so it is never shown any: it calls our kernels."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from samebits import pytrees
from samebits.arrays.jax_primitive import Request, call_with_checks, compiled, primitive
from samebits.arrays.numpy import host_operand
from samebits.operations.differentiation import passes
from samebits.operations.operation import Operation
from samebits.targets.cuda import driver

pytrees.register_if_possible()


def execute(
    operation: Operation, tensors: Sequence[Any], parameters: Sequence[Any], out: Any = None
) -> list[Any]:
    if out is not None:
        raise TypeError(f"{operation.call}: out cannot be used, as JAX arrays never change.")
    operands = [
        operand if isinstance(operand, jax.Array) else host_operand(operation, index, operand)
        for index, operand in enumerate((*tensors, *parameters))
    ]
    if not any(isinstance(operand, Tracer) for operand in operands):
        return _eager(operation, operands)
    if operation.name == "fake_quantize":
        return [_differentiable(operation, operands)]
    return _traced(operation, operands)


def _prepared(operation: Operation, operands: Sequence[Any], carry: Any) -> tuple[Request, list[Any]]:
    arrays, wide = [], []
    for index, operand in enumerate(operands):
        is_ours = not isinstance(operand, jax.Array) and index >= len(operation.tensors)
        type = np.result_type(operand) if is_ours else None
        wide.append(type if type is not None and type.itemsize == 8 else None)
        if wide[-1] is not None:
            operand = carry(operand)
        arrays.append(operand if is_ours or isinstance(operand, jax.Array) else jax.numpy.asarray(operand))
    x64 = bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]
    return Request(operation.without_signatures(), tuple(wide), x64), arrays


def _as_pairs(operand: Any) -> Any:
    return np.ascontiguousarray(np.asarray(operand)[..., None]).view(np.uint32)


def _traced(operation: Operation, operands: Sequence[Any]) -> list[Any]:
    request, arrays = _prepared(operation, operands, _as_pairs)
    return list(primitive.bind(*map(jax.lax.stop_gradient, arrays), request=request))


@lru_cache(maxsize=1024, typed=True)
def _number_on_device(number: float, sign: float) -> Any:
    with jax.ensure_compile_time_eval():
        return jax.numpy.asarray(_as_pairs(number))


def _carried(operand: Any) -> Any:
    if isinstance(operand, np.ndarray):
        return _as_pairs(operand)
    return _number_on_device(operand, np.copysign(1, operand))


def _eager(operation: Operation, operands: Sequence[Any]) -> list[Any]:
    request, arrays = _prepared(operation, operands, _carried)
    binding = request.binding(arrays)
    first = next((array for array in arrays if isinstance(array, jax.Array)), None)
    devices = [] if first is None or isinstance(first, Tracer) else list(first.devices())
    if any(device.platform != "cpu" for device in devices):
        driver.bindings()
    elif binding.messages and len(devices) == 1:
        *results, failed = _checked(binding.problem)(*arrays)
        if not isinstance(failed, Tracer) and (checks := int(failed)):
            binding.fail(checks)
        return results
    return list(compiled(request)(*arrays))


@lru_cache(maxsize=1024)
def _checked(problem: Any) -> Any:
    return jax.jit(partial(call_with_checks, problem))


def _differentiable(operation: Operation, operands: Sequence[Any]) -> Any:
    held = [index for index, operand in enumerate(operands) if index == 0 or isinstance(operand, jax.Array)]

    def filled(arrays: Sequence[Any]) -> list[Any]:
        given = dict(zip(held, arrays, strict=True))
        return [given.get(index, operand) for index, operand in enumerate(operands)]

    @jax.custom_vjp
    def forward(*arrays: Any) -> Any:
        return _traced(operation, filled(arrays))[0]

    def forward_saving(*primals: Any) -> tuple[Any, Any]:
        arrays = [primal.value for primal in primals]
        learning = any(primal.perturbed for primal in primals[1:])
        passes(operation, learning)
        # The choice is part of the structure, since saved values are traced.
        return forward(*arrays), (arrays, () if learning else None)

    def backward(saved: Any, dy: Any) -> tuple[Any, ...]:
        if isinstance(dy, jax.custom_derivatives.SymbolicZero):
            return (None,) * len(held)
        plan, inputs = passes(operation, saved[1] is not None), filled(saved[0])
        dx, *sums = _traced(plan.backward, [dy, *inputs, *plan.extra])
        gradients = [dx, *(map(_like_parameter, sums, inputs[1:]) if plan.learns else (None, None))]
        return tuple(gradients[index] for index in held)

    forward.defvjp(forward_saving, backward, symbolic_zeros=True)
    return forward(*(operands[index] for index in held))


def _like_parameter(gradient: Any, parameter: Any) -> Any:
    if not isinstance(parameter, jax.Array) or not jax.numpy.issubdtype(parameter.dtype, np.floating):
        return None
    if gradient.shape != parameter.shape:
        gradient = gradient.sum().reshape(parameter.shape)
    return gradient.astype(parameter.dtype)
