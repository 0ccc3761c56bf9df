"""Runs a request on real PyTorch tensors. Knows nothing of autograd."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.arrays import repeating
from samebits.arrays.cache import prepared
from samebits.arrays.call_key import READERS
from samebits.arrays.device import DeviceCall, travels_by_value, uploaded
from samebits.arrays.host import HostCall
from samebits.arrays.numpy import host_operand
from samebits.arrays.torch.memory import allocator, gpu_of
from samebits.arrays.torch.tensors import from_numpy, is_lazy, one_device, specs_of
from samebits.compiler.cpu.threads import adopt_openmp
from samebits.compiler.problem import Spec
from samebits.operators.request import Request

PLAIN = (Tensor, torch.nn.Parameter)
_traits = attrgetter("dtype", "shape", "requires_grad", "is_cuda")
for _kind in PLAIN:
    READERS[_kind] = (Tensor.data_ptr, _traits, Tensor.stride, Tensor.is_neg, Tensor.get_device)
repeating.start()
# A pool of our own would fight PyTorch's spinning workers for the cores.
adopt_openmp(torch._C.__file__)


class Into(NamedTuple):
    """Where the results go, if not into new tensors."""

    out: bool = False  # the first goes into one more operand
    state: int = 0  # so many replace the operands that follow the first


def run(request: Request, operands: Sequence[Any], into: Into | None = None) -> list[Tensor]:
    """`operands` are tensors, NumPy arrays and Python numbers. Gives the results but `out`."""
    results = run_plain(request, tuple(operands), into)
    if results is None:
        plain = (
            o.as_subclass(Tensor) if isinstance(o, Tensor) else host_operand(request, index, o)
            for index, o in enumerate(operands)
        )
        results = run_plain(request, tuple(plain), into)
    if results is None:
        raise _no_memory(request)
    return results


def prepare(request: Request, operands: Sequence[Any], into: Into | None = None) -> repeating.Entry:
    has_out, state = into or Into()
    on_cpu = all(o.is_cpu for o in operands if isinstance(o, Tensor))
    device = torch.device("cpu") if on_cpu else one_device(request, operands)
    gpu = None if on_cpu else gpu_of(device, request)
    usable = partial(_usable, request, None if on_cpu else device)
    if any(usable(index, operand) is not operand for index, operand in enumerate(operands)):
        if has_out and is_lazy(operands[-1]):
            raise _no_memory(request)
        return lambda *own: run(request, [usable(*item) for item in enumerate(own)], into)

    specs = specs_of(request, operands)
    if gpu:
        call = DeviceCall(request, operands, specs, has_out)
        results = call.results
    else:
        host = prepared(HostCall, request, *((specs[:-1], specs[-1]) if has_out else (specs, None)))
        results = host.results[has_out:]
    if not all(map(_fits, results[:state], specs[1:])):
        return partial(_replacing, request, state)
    new = partial(allocator, device=device, pools=on_cpu)
    makers = [*range(1, state + 1), *map(new, results[state:])]
    return call.prepared(*gpu, makers, new) if gpu else host.prepared(makers, torch.get_num_threads)


# Gives None for a subclass, or any other operand that is not plain.
run_plain: Callable[..., list[Tensor] | None] = partial(repeating.run, prepare)


def _usable(request: Request, gpu: torch.device | None, index: int, operand: Any) -> Any:
    if is_lazy(operand):
        return operand.clone()
    if isinstance(operand, Tensor):
        if operand.numel() and not operand.data_ptr():
            raise _no_memory(request)
        return operand
    operand = host_operand(request, index, operand)
    if gpu is None or travels_by_value(operand):
        return operand
    return uploaded(operand, gpu, partial(from_numpy, device=gpu))


def _no_memory(request: Request) -> ValueError:
    return ValueError(f"{request.call}: a tensor has no memory of its own to use.")


def _fits(a: Spec, b: Spec) -> bool:
    return a == b or (a.type == b.type and a.nbytes == b.nbytes == a.type.itemsize)


def _replacing(request: Request, state: int, *operands: Any) -> list[Tensor]:
    results = run(request, operands)
    for old, new in zip(operands[1 : state + 1], results, strict=False):
        old.detach().copy_(new)
    return results
