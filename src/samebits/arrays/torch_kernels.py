"""Runs an operation on real PyTorch tensors, on the CPU or on a GPU. Knows nothing of autograd."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.arrays import buffers
from samebits.arrays.device import device_call, travels_by_value, uploaded, value_bits, value_spec
from samebits.arrays.host import REMEMBERED_CALLS, HostCall, host_call
from samebits.arrays.libraries import describe
from samebits.arrays.numpy import spec_of as host_spec_of
from samebits.arrays.overlap import clashes
from samebits.formula.types import F16, F32, F64, INTEGERS, U8, Type, bfloat16
from samebits.operations.operation import Operation
from samebits.targets.cpu.threads import adopt_openmp
from samebits.targets.cuda import driver
from samebits.targets.problem import Spec

_TYPES = {getattr(torch, type.name): type for type in (F16, F32, F64, *INTEGERS)}


def torch_type(type: Type) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, type.name)
    return dtype


def _is_real(tensor: Tensor) -> bool:
    return tensor.dtype in _TYPES or tensor.dtype is torch.bfloat16


# From this size PyTorch's allocator maps fresh pages for every tensor.
POOLED_FROM_BYTES = 1 << 22

# A pool of our own would fight PyTorch's spinning workers for the cores.
adopt_openmp(torch._C.__file__)

_seen: dict[tuple[Any, ...], tuple[HostCall, list[Callable[[], Tensor]]]] = {}


def run(operation: Operation, operands: Sequence[Any], out: Tensor | None = None) -> list[Tensor]:
    """`operands` are tensors, NumPy arrays and Python numbers."""
    key: list[Any] = [operation]
    words: list[Any] = []
    for operand in operands if out is None else (*operands, out):
        if isinstance(operand, Tensor):
            if not operand.is_cpu:
                return _run_on_gpu(operation, operands, out)
            if (not (address := operand.data_ptr()) or operand.is_neg()) and operand.numel():
                return run(operation, _materialised(operation, operands, out), out)
            key += (operand.dtype, operand.shape, operand.stride())
            words.append(address)
        else:
            key.append(host_spec_of(operand))
            words.append(operand)
    call, allocators = _seen.get(frozen := (*key, out is None)) or _first_sight(
        frozen, operands, out
    )
    results = [allocate() for allocate in allocators]
    if failed := call.launch(
        call.address, torch.get_num_threads(), *words, *map(Tensor.data_ptr, results)
    ):
        call.fail(failed)
    return results if out is None else [out, *results]


def _first_sight(
    key: tuple[Any, ...], operands: Sequence[Any], out: Tensor | None
) -> tuple[HostCall, list[Callable[[], Tensor]]]:
    call = host_call(key[0], *specs_of(key[0], operands, out))
    if len(_seen) >= REMEMBERED_CALLS:
        _seen.clear()
    entry = _seen[key] = (call, [_host_allocator(spec) for spec in call.results[out is not None :]])
    return entry


def _materialised(operation: Operation, operands: Sequence[Any], out: Tensor | None) -> list[Any]:
    """PyTorch keeps some negated and all-zero tensors lazily, with no memory that says so."""
    for tensor in (*operands, out):
        if isinstance(tensor, Tensor) and tensor.numel():
            lazy = tensor._is_zerotensor() or tensor.is_neg()
            if (lazy and tensor is out) or not (lazy or tensor.data_ptr()):
                raise ValueError(f"{operation.call}: a tensor has no memory of its own to use.")
    return [
        o.clone() if isinstance(o, Tensor) and (o.is_neg() or o._is_zerotensor()) else o
        for o in operands
    ]


def specs_of(
    operation: Operation, operands: Sequence[Any], out: Tensor | None = None
) -> tuple[tuple[Spec, ...], Spec | None]:
    try:
        return tuple(map(spec_of, operands)), None if out is None else spec_of(out)
    except KeyError as error:
        raise TypeError(
            f"{operation.call}: a tensor is {error.args[0]}, which holds no real numbers."
        ) from None


def spec_of(operand: Any) -> Spec:
    if not isinstance(operand, Tensor):
        return host_spec_of(operand)
    type = bfloat16() if operand.dtype is torch.bfloat16 else _TYPES[operand.dtype]
    return Spec(
        type, tuple(operand.shape), tuple(step * type.itemsize for step in operand.stride())
    )


def allocator(spec: Spec, device: Any) -> Callable[[], Tensor]:
    strides = tuple(step // spec.type.itemsize for step in spec.strides or ())
    return partial(
        torch.empty_strided, spec.shape, strides, dtype=torch_type(spec.type), device=device
    )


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


def from_numpy(array: np.ndarray[Any, Any], device: Any) -> Tensor:
    if array.dtype.name == "bfloat16":
        return from_numpy(array.view(np.int16), device).view(torch.bfloat16)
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


def _run_on_gpu(operation: Operation, operands: Sequence[Any], out: Tensor | None) -> list[Tensor]:
    tensors = [operand for operand in (*operands, out) if isinstance(operand, Tensor)]
    device = tensors[0].device
    for index, operand in enumerate((*operands, out)):
        is_data = index < len(operation.tensors)
        if (is_data or isinstance(operand, Tensor)) and getattr(operand, "device", None) != device:
            raise ValueError(
                f"{operation.call}: the arrays must be on one device, "
                f"but one is on {device} and another is {describe(operand)}."
            )
    ordinal, stream = gpu_of(device, operation)
    operands = [
        uploaded(o, device, partial(from_numpy, device=device))
        if type(o) is np.ndarray and o.ndim
        else o
        for o in _materialised(operation, operands, out)
    ]
    specs, out_spec = specs_of(operation, operands, out)
    specs = tuple(
        value_spec(o) if travels_by_value(o) else s for o, s in zip(operands, specs, strict=True)
    )
    call = device_call(operation, specs, out_spec)
    results = [] if out is None else [out]
    results += (allocator(spec, device)() for spec in call.results[len(results) :])
    words = [o.data_ptr() if isinstance(o, Tensor) else value_bits(o) for o in operands + results]
    # The allocator hands this memory out again only behind the work queued on this stream.
    size = call.program.scratch_bytes
    scratch = torch.empty(size, dtype=torch.uint8, device=device) if size else None
    call.program.run(
        driver.device(ordinal), words, 0 if scratch is None else scratch.data_ptr(), stream
    )
    return results


def gpu_of(device: torch.device, operation: Operation) -> tuple[int, int]:
    """The GPU's ordinal, and its current stream."""
    if device.type != "cuda" or torch.version.hip:
        raise ValueError(f"{operation.call}: runs on CPUs and NVIDIA GPUs, not on {device}.")
    return device.index, torch.cuda.current_stream(device).cuda_stream
