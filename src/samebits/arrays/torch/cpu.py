"""Launches an operation on PyTorch's CPU tensors, with PyTorch's threads."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.arrays import buffers
from samebits.arrays.cache import prepared
from samebits.arrays.host import HostCall
from samebits.arrays.torch.tensors import allocator, specs_of, torch_type
from samebits.compiler.cpu.threads import adopt_openmp
from samebits.compiler.problem import Spec
from samebits.formula.types import U8
from samebits.operators.request import Request

# From this size PyTorch's allocator often maps fresh pages for a tensor.
POOLED_FROM_BYTES = 1 << 22
# Up to this size a model tensor is kept, as `empty_like` takes half the time of `empty_strided`.
SMALL_BYTES = 1 << 13

# A pool of our own would fight PyTorch's spinning workers for the cores.
adopt_openmp(torch._C.__file__)


class CpuLauncher:
    def __init__(self, request: Request, operands: Sequence[Any], out: Tensor | None) -> None:
        self.specs, out_spec = specs_of(request, operands, out)
        self._call = prepared(HostCall, request, self.specs, out_spec)
        self.results = self._call.results

    def launch(self, *words: Any) -> None:
        self._call.launch(torch.get_num_threads(), *words)

    def pools(self, spec: Spec) -> bool:
        return spec.nbytes >= POOLED_FROM_BYTES

    def allocator(self, spec: Spec) -> Callable[[], Tensor]:
        if 0 < spec.nbytes <= SMALL_BYTES:
            return partial(torch.empty_like, allocator(spec, torch.device("cpu"))())
        if not self.pools(spec):
            return allocator(spec, torch.device("cpu"))
        dtype = torch_type(spec.type)
        pooled = buffers.allocator(Spec.dense(U8, (spec.nbytes,)))
        strides = tuple(step // spec.type.itemsize for step in spec.strides or ())

        def allocate() -> Tensor:
            # Not a view, or autograd would forbid changing the result in place.
            storage = torch.from_numpy(pooled()).untyped_storage()
            tensor = torch.empty(0, dtype=dtype, device="cpu")
            return tensor.set_(storage, 0, spec.shape, strides)

        return allocate
