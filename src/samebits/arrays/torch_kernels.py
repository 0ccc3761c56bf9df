"""Runs an operation on real PyTorch tensors. Knows nothing of autograd."""

from collections.abc import Callable, Sequence
from operator import call
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from samebits.arrays import buffers, torch_gpu
from samebits.arrays.host import host_call, remember
from samebits.arrays.torch_tensors import allocator, materialised, specs_of, torch_type
from samebits.formula.types import U8
from samebits.operations.operation import Operation
from samebits.targets.cpu.threads import adopt_openmp
from samebits.targets.problem import Spec

# From this size PyTorch's allocator often maps fresh pages for a tensor.
POOLED_FROM_BYTES = 1 << 22

# A pool of our own would fight PyTorch's spinning workers for the cores.
adopt_openmp(torch._C.__file__)


class TensorCall:
    """An operation, ready for CPU tensors of certain types, shapes and strides."""

    def __init__(
        self, operation: Operation, operands: Sequence[Any], out: Tensor | None = None
    ) -> None:
        specs, out_spec = specs_of(operation, operands, out)
        self.operation, self.host = operation, host_call(operation, specs, out_spec)
        self._allocators = [_host_allocator(spec) for spec in self.host.results[out is not None :]]
        # Whether each result could go into the memory of the operand that follows the tensor.
        pairs = zip(self.host.results, specs[1:], strict=False)
        self.replaces_parameters = all(_interchangeable(*pair) for pair in pairs)
        # `empty_like` is quicker, having no arguments to parse.
        first = self.host.results[0]
        self._like_first = (
            out is None
            and first == specs[0]
            and isinstance(operands[0], Tensor)
            and first.nbytes < POOLED_FROM_BYTES
        )
        del self._allocators[: self._like_first]

    def run(self, first: Tensor, words: Sequence[Any]) -> list[Tensor]:
        """`words` has the operands, with tensors as their addresses."""
        results = [torch.empty_like(first)] if self._like_first else []
        results += map(call, self._allocators)
        host, threads = self.host, torch.get_num_threads()
        if failed := host.launch(host.address, threads, *words, *map(Tensor.data_ptr, results)):
            host.fail(failed)
        return results

    def replace_parameters(self, words: Sequence[Any]) -> None:
        """Puts the results in the place of the operands that follow the tensor."""
        results = words[1 : 1 + len(self.host.results)]
        if failed := self.host.launch(self.host.address, torch.get_num_threads(), *words, *results):
            self.host.fail(failed)


def _interchangeable(a: Spec, b: Spec) -> bool:
    return a == b or (a.type == b.type and a.nbytes == b.nbytes == a.type.itemsize)


def describe_plain(operation: Operation, operands: Sequence[Any]) -> tuple[Any, list[Any]]:
    """A key that settles how a call is run, and the operands with tensors as their addresses.

    The key is None unless every tensor is an ordinary one on the CPU.
    """
    key: list[Any] = [operation]
    words = list(operands)
    for index, operand in enumerate(operands):
        kind = type(operand)
        if kind is Tensor or kind is Parameter:
            if not operand.is_cpu or operand.layout is not torch.strided or operand.is_neg():
                return None, words
            words[index] = address = operand.data_ptr()
            if not address:
                return None, words
            key += (operand.dtype, operand.shape, operand.stride(), operand.requires_grad)
        elif kind is float or kind is int:
            key.append(kind)
        elif kind is np.ndarray and operand.dtype.isnative:
            key += (operand.dtype, operand.shape, operand.strides)
        else:
            return None, words
    return tuple(key), words


_seen: dict[Any, TensorCall] = {}


def prepare(operation: Operation, operands: Sequence[Any]) -> tuple[TensorCall | None, list[Any]]:
    key, words = describe_plain(operation, operands)
    if key is None:
        return None, words
    return _seen.get(key) or remember(_seen, key, TensorCall(operation, operands)), words


def run(operation: Operation, operands: Sequence[Any], out: Tensor | None = None) -> list[Tensor]:
    """`operands` are tensors, NumPy arrays and Python numbers."""
    if out is None:
        plain, words = prepare(operation, operands)
        if plain:
            return plain.run(operands[0], words)
    if not all(o.is_cpu for o in (*operands, out) if isinstance(o, Tensor)):
        return torch_gpu.run(operation, operands, out)
    operands, given = materialised(operation, operands, out), [] if out is None else [out]
    words = [o.data_ptr() if isinstance(o, Tensor) else o for o in operands + given]
    return given + TensorCall(operation, operands, out).run(operands[0], words)


def _host_allocator(spec: Spec) -> Callable[[], Tensor]:
    fresh = allocator(spec, torch.device("cpu"))
    if spec.nbytes < POOLED_FROM_BYTES:
        return fresh
    dtype = torch_type(spec.type)
    pooled = buffers.allocator(Spec.dense(U8, (spec.nbytes,)))
    strides = tuple(step // spec.type.itemsize for step in spec.strides or ())

    def allocate() -> Tensor:
        # Not a view, or autograd would forbid changing the result in place.
        storage = torch.from_numpy(pooled()).untyped_storage()
        tensor = torch.empty(0, dtype=dtype, device="cpu")
        return tensor.set_(storage, 0, spec.shape, strides)

    return allocate
