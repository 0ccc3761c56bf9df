"""What kernels need to know of PyTorch tensors, wherever those are."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.arrays.numpy import spec_of as host_spec_of
from samebits.arrays.overlap import clashes
from samebits.compiler.problem import Spec
from samebits.formula.types import FLOATS, INTEGERS, SMALL_FLOATS, Type, named_type
from samebits.libraries import describe
from samebits.operators.request import Request

_NAMES = (*FLOATS.names, *SMALL_FLOATS.names, *(type.name for type in INTEGERS))
_TYPES = {getattr(torch, name): name for name in _NAMES if hasattr(torch, name)}


def torch_type(type: Type) -> torch.dtype:
    """Floats that PyTorch lacks are held as their bits."""
    dtype: torch.dtype = getattr(torch, type.name, torch.uint8)
    return dtype


def _is_real(tensor: Tensor) -> bool:
    return tensor.dtype in _TYPES


def is_lazy(operand: Any) -> bool:
    """PyTorch keeps some negated and all-zero tensors with no memory that says so."""
    return isinstance(operand, Tensor) and (operand.is_neg() or operand._is_zerotensor())


def is_jit_tracing() -> bool:
    return torch._C._get_tracing_state() is not None


@contextmanager
def untraced() -> Iterator[None]:
    """Pauses TorchScript's tracer, under which even a tensor's lengths are tensors."""
    tracer = torch._C._get_tracing_state()
    if tracer is None:
        yield
        return
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(tracer)  # type: ignore[attr-defined]


def one_device(request: Request, operands: Sequence[Any]) -> torch.device:
    """That of all the tensors. Only a parameter may be a number or an array of the host's."""
    device = next(operand for operand in operands if isinstance(operand, Tensor)).device
    for index, operand in enumerate(operands):
        is_data = index < len(request.operator.tensors)
        if (is_data or isinstance(operand, Tensor)) and getattr(operand, "device", None) != device:
            raise ValueError(
                f"{request.call}: the arrays must be on one device, "
                f"but one is on {device} and another is {describe(operand)}."
            )
    return device


def specs_of(request: Request, operands: Sequence[Any]) -> tuple[Spec, ...]:
    try:
        return tuple(map(spec_of, operands))
    except KeyError as error:
        raise TypeError(
            f"{request.call}: a tensor is {error.args[0]}, which holds no real numbers."
        ) from None


def spec_of(operand: Any) -> Spec:
    if not isinstance(operand, Tensor):
        return host_spec_of(operand)
    type = named_type(_TYPES[operand.dtype])
    return Spec(
        type, tuple(operand.shape), tuple(step * type.itemsize for step in operand.stride())
    )


def from_numpy(array: np.ndarray[Any, Any], device: Any) -> Tensor:
    if array.dtype.name in ("bfloat16", *SMALL_FLOATS.names):
        return from_numpy(array.view(f"i{array.itemsize}"), device).view(torch_type(array.dtype))
    return torch.tensor(array, device=device)


def apart_from(out: Tensor, operand: Any) -> Any:
    """The operand, copied if writing `out` could change it before it is read."""
    if (
        operand is out
        or not isinstance(operand, Tensor)
        or not (_is_real(operand) and _is_real(out))
    ):
        return operand
    overlapping = clashes(operand.data_ptr(), spec_of(operand), out.data_ptr(), spec_of(out))
    return operand.clone() if overlapping else operand
