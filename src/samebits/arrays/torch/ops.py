"""Operations as PyTorch custom operators, for `torch.compile` and `torch.export` to trace.

An operator takes tensors and numbers in two lists, with a description that says how they mix.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.types import Number

from samebits.arrays.torch import kernels
from samebits.arrays.torch.memory import allocator
from samebits.arrays.torch.tensors import one_device, specs_of
from samebits.libraries import constant_when_traced
from samebits.operators.binding import bind
from samebits.operators.request import Request, parsed


def split(request: Request, operands: Sequence[Any]) -> tuple[str, list[Tensor], list[Any]]:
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
    return _description(kinds, *request.flattened()), tensors, numbers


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
) -> tuple[Request, list[Any]]:
    kinds, text = description.split(" ", 1)
    sources = {"t": iter(tensors), "n": iter(numbers)}
    return parsed(text), [next(sources[kind]) for kind in kinds]


@torch.library.custom_op("samebits::run", mutates_args=())
def run(description: str, tensors: list[Tensor], numbers: list[Number]) -> list[Tensor]:
    return kernels.run(*joined(description, tensors, numbers))


@run.register_fake
def _results_like(description: str, tensors: list[Tensor], numbers: list[Number]) -> list[Tensor]:
    plain = [0.0 if isinstance(number, float | torch.SymFloat) else 0 for number in numbers]
    request, operands = joined(description, tensors, plain)
    problem = bind(request, specs_of(request, operands)).problem
    # One meta tensor brings a real call here, whose results would be memory that nothing wrote.
    device = one_device(request, tensors)
    return [allocator(spec, device, pools=False)() for spec in problem.results]


def call(request: Request, operands: Sequence[Any]) -> list[Tensor]:
    """Through the operator, so that whatever is tracing records it."""
    results: list[Tensor] = run(*split(request, operands))
    return results
