"""NumPy arrays, and whatever converts to one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from samebits.arrays import repeating
from samebits.arrays.buffers import POOLED_FROM_BYTES
from samebits.arrays.cache import prepared
from samebits.arrays.host import NUMBER_SPECS, HostCall
from samebits.arrays.overlap import clashes
from samebits.arrays.repeating import Entry
from samebits.compiler.problem import Spec
from samebits.formula.types import Array
from samebits.libraries import describe, framework_of
from samebits.operators.operator import REALS
from samebits.operators.request import Request

_unread = bytes(POOLED_FROM_BYTES)  # under the images of small results


def execute(request: Request, operands: Sequence[Any], out: Any = None) -> list[Array]:
    operands = [host_operand(request, *item) for item in enumerate(operands)]
    if out is None:
        return prepare(request, operands).run(operands)
    if not isinstance(out, np.ndarray):
        raise TypeError(f"{request.call}: out must be a NumPy array, not {type(out).__name__}.")
    if not out.flags.writeable:
        raise ValueError(f"{request.call}: out is read-only.")
    if not out.dtype.isnative:
        native = out.view(out.dtype.newbyteorder())
        results = execute(request, operands, native)
        native.byteswap(inplace=True)
        return [out, *results[1:]]
    count = len(request.operator.tensors)
    operands[:count] = (a.copy("K") if _clashes(a, out) else a for a in operands[:count])
    others = repeating.run(_into, request, (*operands, out), None)
    return [
        out,
        *(prepare(request, operands, out).run((*operands, out)) if others is None else others),
    ]


def _into(request: Request, arrays: Sequence[Any], mode: None) -> Entry:
    call = prepare(request, arrays[:-1], arrays[-1])
    return call.prepared(call.allocators)


def prepare(request: Request, operands: Sequence[Any], out: Array | None = None) -> HostCall:
    specs = tuple([spec_of(operand) for operand in operands])
    return prepared(HostCall, request, specs, None if out is None else spec_of(out))


def are_plain(request: Request, operands: Sequence[Any]) -> bool:
    """Whether kernels can take the operands as they are."""
    return not any(
        framework_of(type(operand)) or host_operand(request, index, operand) is not operand
        for index, operand in enumerate(operands)
    )


def repeatable(request: Request, operands: Sequence[Any], mode: bool) -> Entry | None:
    if not are_plain(request, operands):
        return None
    call = prepare(request, operands)
    makers = [
        np.ndarray(spec.shape, spec.type, _unread, 0, spec.strides)
        if spec.nbytes < POOLED_FROM_BYTES
        else allocate
        for spec, allocate in zip(call.results, call.allocators, strict=True)
    ]
    return call.prepared(makers)


def spec_of(operand: Any) -> Spec:
    return NUMBER_SPECS.get(type(operand)) or Spec(operand.dtype, operand.shape, operand.strides)


def host_operand(request: Request, index: int, operand: Any) -> Any:
    """An operand as a NumPy array in this machine's byte order, or as the number that it is."""
    tensors = request.operator.tensors
    if index >= len(tensors):
        plain = type(operand) in NUMBER_SPECS or type(operand) is np.ndarray
        return operand if plain else as_array(operand, f"{request.call}: a parameter")
    name = list(tensors)[index]
    return as_array(operand, f"{request.call}: {name}", floats=tensors[name] is REALS)


def as_array(tensor: Any, name: str, *, floats: bool = False) -> Array:
    """With `floats`, Python numbers and lists become float32."""
    if type(tensor) is not np.ndarray:
        if hasattr(tensor, "mask") and isinstance(tensor, np.ndarray):
            raise TypeError(f"{name} is a masked array. Pass its .filled(value) instead.")
        if "gpu" in (place := str(getattr(tensor, "device", "")).lower()) or "cuda" in place:
            raise ValueError(f"{name} is {describe(tensor)}, but the other arrays are on the CPU.")
        if isinstance(tensor, tuple) and hasattr(tensor, "codes"):
            raise TypeError(f"{name} must be an array, not a Quantized. Pass its .codes.")
        typed = any(hasattr(tensor, mark) for mark in ("__array__", "itemsize"))
        try:
            tensor = np.asarray(tensor)
        except (RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"{name} is {describe(tensor)} that NumPy cannot read: {error}"
            ) from None
        if floats and not typed and tensor.dtype.kind in "iuf":
            # As the runtimes take them. A list of NumPy's own numbers counts as one of Python's.
            with np.errstate(over="ignore"):
                tensor = tensor.astype(np.float32)
    array: Array = in_whole_bytes(tensor)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def in_whole_bytes(array: Any) -> Any:
    """The 2- and 4-bit integers of ml_dtypes, in which ONNX and JAX hold codes, as bytes."""
    name = getattr(array.dtype, "name", "") if array.dtype.kind == "V" else ""
    return array.astype(f"{name[:-1]}8") if name in ("int2", "int4", "uint2", "uint4") else array


def _clashes(array: Array, out: Array) -> bool:
    if array is out or not np.may_share_memory(array, out):
        return False
    return clashes(array.ctypes.data, spec_of(array), out.ctypes.data, spec_of(out))
