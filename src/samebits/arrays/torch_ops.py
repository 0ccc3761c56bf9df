"""Operations as PyTorch custom operators, for `torch.compile` and `torch.export` to trace.

An operator takes tensors and numbers in two lists, with a description that says how they mix.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.types import Number

from samebits.arrays import torch_kernels
from samebits.arrays.torch_tensors import allocator, one_device, specs_of
from samebits.libraries import constant_when_traced
from samebits.operations.binding import bind
from samebits.operations.operation import Operation


def split(operation: Operation, operands: Sequence[Any]) -> tuple[str, list[Tensor], list[Any]]:
    device = next(operand.device for operand in operands if isinstance(operand, Tensor))
    tensors: list[Tensor] = []
    numbers: list[Any] = []
    kinds = ""
    for operand in operands:
        if isinstance(operand, np.ndarray):
            tensor = torch.as_tensor(operand, device=device)
            tensors.append(_frozen(tensor) if _is_strict_export() else tensor)
        else:
            (tensors if isinstance(operand, Tensor) else numbers).append(operand)
        kinds += "t" if isinstance(operand, (Tensor, np.ndarray)) else "n"
    return _description(kinds, *operation.flattened()), tensors, numbers


@constant_when_traced
def is_exporting() -> bool:
    """Asked for real, as in 2.8 `torch.compile` would answer yes for itself."""
    return torch.compiler.is_exporting()


def _is_strict_export() -> bool:
    return torch.compiler.is_dynamo_compiling() and is_exporting()


@constant_when_traced
def _frozen(tensor: Tensor) -> Tensor:
    """A strict export would otherwise keep a NumPy array as a tensor with no contents."""
    return tensor.clone()


@constant_when_traced
def _description(kinds: str, *fields: Any) -> str:
    return f"{kinds} {json.dumps(fields)}"


def joined(
    description: str, tensors: Sequence[Tensor], numbers: Sequence[Any]
) -> tuple[Operation, list[Any]]:
    kinds, operation = _parsed(description)
    sources = {"t": iter(tensors), "n": iter(numbers)}
    return operation, [next(sources[kind]) for kind in kinds]


@lru_cache(maxsize=1024)
def _parsed(description: str) -> tuple[str, Operation]:
    kinds, text = description.split(" ", 1)
    return kinds, Operation.unflattened(json.loads(text))


@torch.library.custom_op("samebits::run", mutates_args=())
def run(description: str, tensors: list[Tensor], numbers: list[Number]) -> list[Tensor]:
    return torch_kernels.run(*joined(description, tensors, numbers))


@run.register_fake
def _results_like(description: str, tensors: list[Tensor], numbers: list[Number]) -> list[Tensor]:
    plain = [0.0 if isinstance(number, float | torch.SymFloat) else 0 for number in numbers]
    operation, operands = joined(description, tensors, plain)
    problem = bind(operation, *specs_of(operation, operands)).problem
    # One meta tensor brings a real call here, whose results would be memory that nothing wrote.
    device = one_device(operation, tensors)
    return [allocator(spec, device)() for spec in problem.results]


def call(operation: Operation, operands: Sequence[Any]) -> list[Tensor]:
    """Through the operator, so that whatever is tracing records it."""
    results: list[Tensor] = run(*split(operation, operands))
    return results
