"""JAX arrays. XLA rewrites float arithmetic, so it is never shown any: it calls our kernels."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from samebits import pytrees
from samebits.arrays import jax_autodiff
from samebits.arrays.jax_primitive import Request, apply, as_pairs, call_on_host, compiled
from samebits.arrays.numpy import host_operand, in_whole_bytes
from samebits.operations.operation import Operation
from samebits.targets.cuda import driver

pytrees.register_if_possible()
jax_autodiff.register()


def execute(
    operation: Operation, tensors: Sequence[Any], parameters: Sequence[Any], out: Any = None
) -> list[Any]:
    if out is not None:
        raise TypeError(f"{operation.call}: out cannot be used, as JAX arrays never change.")
    operands = [
        in_whole_bytes(operand)
        if isinstance(operand, jax.Array)
        else host_operand(operation, index, operand)
        for index, operand in enumerate((*tensors, *parameters))
    ]
    if not any(isinstance(operand, Tracer) for operand in operands):
        return _eager(operation, operands)
    request, arrays = _prepared(operation, operands, as_pairs)
    return apply(request, arrays)


def _prepared(
    operation: Operation, operands: Sequence[Any], carry: Any
) -> tuple[Request, list[Any]]:
    arrays, wide = [], []
    for index, operand in enumerate(operands):
        is_ours = not isinstance(operand, jax.Array) and index >= len(operation.tensors)
        type = np.result_type(operand) if is_ours else None
        wide.append(type if type is not None and type.itemsize == 8 else None)
        if wide[-1] is not None:
            operand = carry(operand)
        arrays.append(
            operand if is_ours or isinstance(operand, jax.Array) else jax.numpy.asarray(operand)
        )
    x64 = bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]
    return Request(operation.without_signatures(), tuple(wide), x64), arrays


@lru_cache(maxsize=1024, typed=True)
def _number_on_device(number: float, sign: float) -> Any:
    with jax.ensure_compile_time_eval():
        return jax.numpy.asarray(as_pairs(number))


def _carried(operand: Any) -> Any:
    if isinstance(operand, np.ndarray):
        return as_pairs(operand)
    return _number_on_device(operand, np.copysign(1, operand))


def _eager(operation: Operation, operands: Sequence[Any]) -> list[Any]:
    request, arrays = _prepared(operation, operands, _carried)
    binding = request.binding(arrays)
    first = next((array for array in arrays if isinstance(array, jax.Array)), None)
    devices = [] if first is None or isinstance(first, Tracer) else list(first.devices())
    if any(device.platform != "cpu" for device in devices):
        _check_gpu(operation, devices[0])
    elif binding.messages and len(devices) == 1:
        *results, failed = _checked(request)(*arrays)
        if not isinstance(failed, Tracer) and (checks := int(failed)):
            binding.fail(checks)
        return list(results)
    return list(compiled(request)(*arrays))


def _check_gpu(operation: Operation, device: Any) -> None:
    if "cuda" not in device.client.platform_version.lower():
        raise ValueError(
            f"{operation.call}: runs on CPUs and NVIDIA GPUs, not on {device.device_kind}."
        )
    driver.bindings()


@lru_cache(maxsize=1024)
def _checked(request: Request) -> Any:
    return jax.jit(partial(call_on_host, request, checks=True))
