"""Runs an operation on PyTorch's CUDA tensors, on their device's current stream."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.arrays.device import device_call, travels_by_value, uploaded, value_bits, value_spec
from samebits.arrays.torch_tensors import allocator, from_numpy, materialised, specs_of
from samebits.libraries import describe
from samebits.operations.operation import Operation
from samebits.targets.cuda import driver


def run(operation: Operation, operands: Sequence[Any], out: Tensor | None) -> list[Tensor]:
    tensors = [operand for operand in (*operands, out) if isinstance(operand, Tensor)]
    device = tensors[0].device
    for index, operand in enumerate((*operands, out)):
        is_data = index < len(operation.tensors)
        if (is_data or isinstance(operand, Tensor)) and getattr(operand, "device", None) != device:
            raise ValueError(
                f"{operation.call}: the arrays must be on one device, "
                f"but one is on {device} and another is {describe(operand)}."
            )
    ordinal, stream = gpu_of(device, operation)
    operands = [
        uploaded(o, device, partial(from_numpy, device=device))
        if type(o) is np.ndarray and o.ndim
        else o
        for o in materialised(operation, operands, out)
    ]
    specs, out_spec = specs_of(operation, operands, out)
    specs = tuple(
        value_spec(o) if travels_by_value(o) else s for o, s in zip(operands, specs, strict=True)
    )
    call = device_call(operation, specs, out_spec)
    results = [] if out is None else [out]
    results += (allocator(spec, device)() for spec in call.results[len(results) :])
    words = [o.data_ptr() if isinstance(o, Tensor) else value_bits(o) for o in operands + results]
    # The allocator hands this memory out again only behind the work queued on this stream.
    size = call.program.scratch_bytes
    scratch = torch.empty(size, dtype=torch.uint8, device=device) if size else None
    call.program.run(
        driver.device(ordinal), words, 0 if scratch is None else scratch.data_ptr(), stream
    )
    return results


def gpu_of(device: torch.device, operation: Operation) -> tuple[int, int]:
    """The GPU's ordinal, and its current stream."""
    if device.type != "cuda" or torch.version.hip:
        raise ValueError(f"{operation.call}: runs on CPUs and NVIDIA GPUs, not on {device}.")
    return device.index, torch.cuda.current_stream(device).cuda_stream
