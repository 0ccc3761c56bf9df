"""Launches an operation on PyTorch's CUDA tensors, on their device's current stream."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.arrays.cache import prepared
from samebits.arrays.device import DeviceCall, travels_by_value, uploaded, value_bits, value_spec
from samebits.arrays.torch.tensors import allocator, from_numpy, one_device, specs_of
from samebits.compiler.cuda import driver
from samebits.compiler.problem import Spec
from samebits.formula.types import U8
from samebits.operators.request import Request


class GpuLauncher:
    def __init__(self, request: Request, operands: Sequence[Any], out: Tensor | None) -> None:
        self._place = one_device(request, (*operands, out))
        ordinal, self._current_stream = gpu_of(self._place, request)
        self._device = driver.device(ordinal)

        self._host_operands: list[tuple[int, Callable[[Any], int]]] = []
        specs, out_spec = specs_of(request, operands, out)
        self.specs = list(specs)
        for index, operand in enumerate(operands):
            if travels_by_value(operand):
                self._host_operands.append((index, value_bits))
                self.specs[index] = value_spec(operand)
            elif not isinstance(operand, Tensor):
                self._host_operands.append((index, lambda array: self._copy_of(array).data_ptr()))
                (self.specs[index],), _ = specs_of(request, [self._copy_of(operand)])

        call = prepared(DeviceCall, request, tuple(self.specs), out_spec)
        self.results, self._program = call.results, call.program
        self._new_scratch = self.allocator(Spec.dense(U8, (call.program.scratch_bytes,)))

    def launch(self, *words: Any) -> None:
        arrays, program = list(words), self._program
        for index, as_word in self._host_operands:
            arrays[index] = as_word(arrays[index])
        # The allocator hands this memory out again only behind the work queued on this stream.
        scratch = self._new_scratch() if program.scratch_bytes else None
        address = 0 if scratch is None else scratch.data_ptr()
        program.run(self._device, arrays, address, self._current_stream())

    def pools(self, spec: Spec) -> bool:
        return False

    def allocator(self, spec: Spec) -> Callable[[], Tensor]:
        return allocator(spec, self._place)

    def _copy_of(self, array: Any) -> Tensor:
        return uploaded(array, self._place, partial(from_numpy, device=self._place))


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
