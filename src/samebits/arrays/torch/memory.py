"""Where results go: PyTorch's allocators, its streams, and our pool."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from samebits.arrays import buffers
from samebits.arrays.torch.tensors import torch_type
from samebits.compiler.problem import Spec
from samebits.formula.types import U8
from samebits.operators.request import Request

# From this size PyTorch's allocator often maps fresh pages for a tensor on the CPU.
POOLED_FROM_BYTES = 1 << 22


def allocator(spec: Spec, device: torch.device, pools: bool) -> Callable[[], Tensor]:
    strides = tuple(step // spec.type.itemsize for step in spec.strides or ())
    model = torch.empty(0, dtype=torch_type(spec.type), device=device)
    if not pools or spec.nbytes < POOLED_FROM_BYTES:
        return partial(model.new_empty_strided, spec.shape, strides)
    pooled = buffers.allocator(Spec.dense(U8, (spec.nbytes,)))

    def allocate() -> Tensor:
        # Not a view, or autograd would forbid changing the result in place.
        storage = torch.from_numpy(pooled()).untyped_storage()
        return model.new_empty(0).set_(storage, 0, spec.shape, strides)

    return allocate


def gpu_of(device: torch.device, request: Request) -> tuple[int, Callable[[], int]]:
    """The GPU's ordinal, and a function that gives its current stream."""
    if device.type != "cuda" or torch.version.hip:
        place = f"{device}, an AMD GPU under ROCm" if device.type == "cuda" else device
        raise ValueError(
            f"{request.call}: runs on CPUs and NVIDIA GPUs, not on {place}. "
            "Move the tensors with .cpu()."
        )
    # The public `current_stream` takes as long as the launch.
    return device.index, partial(torch._C._cuda_getCurrentRawStream, device.index)
