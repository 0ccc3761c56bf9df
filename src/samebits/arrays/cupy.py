"""CuPy arrays, on their device's current stream."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import cupy
import numpy as np

from samebits.arrays import repeating
from samebits.arrays.call_key import READERS
from samebits.arrays.device import DeviceCall, travels_by_value, uploaded
from samebits.arrays.numpy import spec_of
from samebits.arrays.overlap import clashes
from samebits.compiler.problem import Spec
from samebits.formula.types import SMALL_FLOATS, U8, Array
from samebits.libraries import describe
from samebits.operators.request import Request

READERS[cupy.ndarray] = (
    attrgetter("data.ptr"),
    attrgetter("dtype", "shape", "strides", "device.id"),
)
repeating.start()


def execute(request: Request, operands: Sequence[Any], out: Any = None) -> list[Any]:
    count = len(request.operator.tensors)
    tensors, parameters, given = operands[:count], operands[count:], [] if out is None else [out]
    if getattr(getattr(cupy.cuda, "runtime", None), "is_hip", False):
        raise ValueError(f"{request.call}: runs on CPUs and NVIDIA GPUs, not on ROCm.")
    ordinal = next(t for t in tensors if isinstance(t, cupy.ndarray)).device.id
    held = [p for p in parameters if not travels_by_value(p) and type(p) is not np.ndarray]
    for array in (*tensors, *held, *given):
        if not isinstance(array, cupy.ndarray) or array.device.id != ordinal:
            raise ValueError(
                f"{request.call}: the arrays must all be CuPy's, on GPU {ordinal}, "
                f"but one is {describe(array)}."
            )
        READERS.setdefault(type(array), READERS[cupy.ndarray])
    with cupy.cuda.Device(ordinal):
        arrays = (*(_on_device(operand, ordinal, out) for operand in operands), *given)
        return given + (repeating.run(_prepare, request, arrays, (ordinal, bool(given))) or [])


def _prepare(request: Request, arrays: Sequence[Any], mode: tuple[int, bool]) -> repeating.Entry:
    ordinal, has_out = mode
    call = DeviceCall(request, arrays, list(map(spec_of, arrays)), has_out)
    makers = list(map(_allocator, call.results))
    return call.prepared(ordinal, lambda: cupy.cuda.get_current_stream().ptr, makers, _allocator)


def _on_device(operand: Any, ordinal: int, out: Any) -> Any:
    if travels_by_value(operand):
        return operand
    if type(operand) is np.ndarray:
        return uploaded(operand, ("cupy", ordinal), _upload)
    if out is not None and clashes(operand.data.ptr, spec_of(operand), out.data.ptr, spec_of(out)):
        return operand.copy("K")
    return operand


def _upload(array: Array) -> Any:
    """CuPy has no floats of one byte, so it holds their bits."""
    return cupy.asarray(array.view(U8) if array.dtype in SMALL_FLOATS else array, blocking=True)


def _allocator(spec: Spec) -> Callable[[], Any]:
    type = U8 if spec.type in SMALL_FLOATS else spec.type
    return lambda: cupy.ndarray(spec.shape, type, cupy.cuda.alloc(spec.nbytes), spec.strides)
