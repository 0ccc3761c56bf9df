"""Runs an operation on real PyTorch tensors. Knows nothing of autograd."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from samebits.arrays.cache import CALLS, remember
from samebits.arrays.torch.cpu import CpuLauncher
from samebits.arrays.torch.gpu import GpuLauncher
from samebits.arrays.torch.tensors import address_of, is_lazy
from samebits.compiler.problem import Spec
from samebits.operators.request import Request


class TensorCall:
    """An request, ready for tensors of a certain device, types, shapes and strides."""

    def __init__(
        self, request: Request, operands: Sequence[Any], out: Tensor | None = None
    ) -> None:
        on_cpu = all(o.is_cpu for o in (*operands, out) if isinstance(o, Tensor))
        launcher = (CpuLauncher if on_cpu else GpuLauncher)(request, operands, out)
        specs, results = launcher.specs, launcher.results
        self.launch = launcher.launch
        # How many results could go, in order, into the memory of the operands after the tensor.
        self.replaceable = sum(takewhile(bool, map(_interchangeable, results, specs[1:])))
        # `empty_like` is quicker, having no arguments to parse.
        self._like_first = (
            out is None
            and results[0] == specs[0]
            and isinstance(operands[0], Tensor)
            and not launcher.pools(results[0])
        )
        self._allocators = [
            *map(launcher.allocator, results[out is not None or self._like_first :])
        ]

    def run(self, first: Tensor, words: Sequence[Any]) -> list[Tensor]:
        """`words` has the operands, with tensors as their addresses."""
        results = [torch.empty_like(first)] if self._like_first else []
        for allocate in self._allocators:
            results.append(allocate())
        if len(results) == 1:
            self.launch(*words, results[0].data_ptr())
        else:
            self.launch(*words, *map(Tensor.data_ptr, results))
        return results


def _interchangeable(a: Spec, b: Spec) -> bool:
    return a == b or (a.type == b.type and a.nbytes == b.nbytes == a.type.itemsize)


def describe_plain(request: Request, operands: Sequence[Any]) -> tuple[Any, list[Any]]:
    """A key that settles how a call is run, and the operands with tensors as their addresses.

    The key is None unless every tensor is an ordinary one, on the CPU or a GPU.
    """
    key: list[Any] = [request]
    words = list(operands)
    for index, operand in enumerate(operands):
        kind = type(operand)
        if kind is Tensor or kind is Parameter:
            if not operand.is_cpu:
                if not operand.is_cuda:
                    return None, words
                key.append(operand.get_device())
            try:
                words[index] = address = operand.data_ptr()
            except RuntimeError:  # it is not dense
                return None, words
            if not address or operand.is_neg():
                return None, words
            key += (operand.dtype, operand.shape, operand.stride(), operand.requires_grad)
        elif kind is float or kind is int:
            key.append(kind)
        elif kind is np.ndarray and operand.dtype.isnative:
            key += (operand.dtype, operand.shape, operand.strides)
        else:
            return None, words
    return tuple(key), words


def prepare(request: Request, operands: Sequence[Any]) -> tuple[TensorCall | None, list[Any]]:
    key, words = describe_plain(request, operands)
    if key is None:
        return None, words
    return CALLS.get(key) or remember(key, TensorCall(request, operands)), words


def run(request: Request, operands: Sequence[Any], out: Tensor | None = None) -> list[Tensor]:
    """`operands` are tensors, NumPy arrays and Python numbers."""
    if out is None:
        plain, words = prepare(request, operands)
        if plain:
            return plain.run(operands[0], words)
    operands = [o.clone() if is_lazy(o) else o for o in operands]
    prepared, given = TensorCall(request, operands, out), [] if out is None else [out]
    words = [address_of(o, request) if isinstance(o, Tensor) else o for o in operands + given]
    return given + prepared.run(operands[0], words)
