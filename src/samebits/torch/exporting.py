"""Reads a module's real state during an ONNX export, which needs it as constants."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from samebits.arrays.torch.tensors import untraced
from samebits.torch.step import State


@contextmanager
def real(state: State) -> Iterator[State]:
    """The state itself where the exporter put stand-ins, with nothing recorded meanwhile."""
    with untraced(), _disable_current_modes(), torch._C.DisableTorchFunction():
        yield State._make(map(_behind, state))


def _behind(tensor: Any) -> Any:
    if not isinstance(tensor, FakeTensor):
        return tensor
    converter = tensor.fake_mode.fake_tensor_converter.meta_converter
    for original, number in converter.describer.lookup_tensor.items():
        if converter.tensor_memo.get(number) is tensor:
            return original
    raise ValueError("A fake-quantizer whose state changes as it is exported has no ONNX form.")
