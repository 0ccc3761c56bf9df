"""JAX arrays. XLA rewrites float arithmetic, so it is never shown any: it calls our kernels."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from samebits import pytrees
from samebits.arrays.jax import autodiff
from samebits.arrays.jax.primitive import Job, apply, as_pairs, call_on_host, compiled
from samebits.arrays.numpy import host_operand, in_whole_bytes
from samebits.compiler.cuda import driver
from samebits.operators.request import Request

pytrees.register_if_possible()
autodiff.register()


def execute(request: Request, operands: Sequence[Any], out: Any = None) -> list[Any]:
    if out is not None:
        raise TypeError(f"{request.call}: out cannot be used, as JAX arrays never change.")
    operands = [
        in_whole_bytes(operand)
        if isinstance(operand, jax.Array)
        else host_operand(request, index, operand)
        for index, operand in enumerate(operands)
    ]
    if not any(isinstance(operand, Tracer) for operand in operands):
        return _eager(request, operands)
    job, arrays = _prepared(request, operands, as_pairs)
    return apply(job, arrays)


def _prepared(request: Request, operands: Sequence[Any], carry: Any) -> tuple[Job, list[Any]]:
    arrays, wide = [], []
    for index, operand in enumerate(operands):
        is_ours = not isinstance(operand, jax.Array) and index >= len(request.operator.tensors)
        type = np.result_type(operand) if is_ours else None
        wide.append(type if type is not None and type.itemsize == 8 else None)
        if wide[-1] is not None:
            operand = carry(operand)
        arrays.append(
            operand if is_ours or isinstance(operand, jax.Array) else jax.numpy.asarray(operand)
        )
    x64 = bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]
    return Job(request, tuple(wide), x64), arrays


@lru_cache(maxsize=1024, typed=True)
def _number_on_device(number: float, sign: float) -> Any:
    with jax.ensure_compile_time_eval():
        return jax.numpy.asarray(as_pairs(number))


def _carried(operand: Any) -> Any:
    if isinstance(operand, np.ndarray):
        return as_pairs(operand)
    return _number_on_device(operand, np.copysign(1, operand))


def _eager(request: Request, operands: Sequence[Any]) -> list[Any]:
    job, arrays = _prepared(request, operands, _carried)
    binding = job.binding(arrays)
    first = next((array for array in arrays if isinstance(array, jax.Array)), None)
    devices = [] if first is None or isinstance(first, Tracer) else list(first.devices())
    if any(device.platform != "cpu" for device in devices):
        _check_gpu(request, devices[0])
    elif binding.messages and len(devices) == 1:
        *results, failed = _checked(job)(*arrays)
        if not isinstance(failed, Tracer) and (checks := int(failed)):
            binding.fail(checks)
        return list(results)
    return list(compiled(job)(*arrays))


def _check_gpu(request: Request, device: Any) -> None:
    if "cuda" not in device.client.platform_version.lower():
        raise ValueError(
            f"{request.call}: runs on CPUs and NVIDIA GPUs, not on {device.device_kind}."
        )
    driver.bindings()


@lru_cache(maxsize=1024)
def _checked(job: Job) -> Any:
    return jax.jit(partial(call_on_host, job, checks=True))
