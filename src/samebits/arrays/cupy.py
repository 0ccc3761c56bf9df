"""CuPy arrays, on their device's current stream."""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from samebits.arrays.cache import prepared
from samebits.arrays.device import DeviceCall, travels_by_value, uploaded, value_bits, value_spec
from samebits.arrays.numpy import spec_of
from samebits.arrays.overlap import clashes
from samebits.compiler.cuda import driver
from samebits.compiler.problem import Spec
from samebits.formula.types import SMALL_FLOATS, U8, Array
from samebits.libraries import describe
from samebits.operators.request import Request


def execute(request: Request, operands: Sequence[Any], out: Any = None) -> list[Any]:
    count = len(request.operator.tensors)
    tensors, parameters = operands[:count], operands[count:]
    if getattr(getattr(cupy.cuda, "runtime", None), "is_hip", False):
        raise ValueError(f"{request.call}: runs on CPUs and NVIDIA GPUs, not on ROCm.")
    ordinal = next(t for t in tensors if isinstance(t, cupy.ndarray)).device.id
    held = [p for p in parameters if not travels_by_value(p) and type(p) is not np.ndarray]
    for array in (*tensors, *held, *([] if out is None else [out])):
        if not isinstance(array, cupy.ndarray) or array.device.id != ordinal:
            raise ValueError(
                f"{request.call}: the arrays must all be CuPy's, on GPU {ordinal}, "
                f"but one is {describe(array)}."
            )
    with cupy.cuda.Device(ordinal):
        operands = [_on_device(operand, ordinal, out) for operand in operands]
        specs = (value_spec(o) if travels_by_value(o) else spec_of(o) for o in operands)
        call = prepared(DeviceCall, request, tuple(specs), None if out is None else spec_of(out))
        results = [] if out is None else [out]
        results += map(_empty, call.results[len(results) :])
        scratch = cupy.empty(call.program.scratch_bytes, np.uint8)
        words = [value_bits(a) if travels_by_value(a) else a.data.ptr for a in operands + results]
        stream = cupy.cuda.get_current_stream().ptr
        call.program.run(driver.device(ordinal), words, scratch.data.ptr, stream)
    return results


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


def _empty(spec: Spec) -> Any:
    memory = cupy.cuda.alloc(spec.nbytes)
    type = U8 if spec.type in SMALL_FLOATS else spec.type
    return cupy.ndarray(spec.shape, type, memory, spec.strides)
