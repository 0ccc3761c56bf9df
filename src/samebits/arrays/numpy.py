"""NumPy arrays, and whatever converts to one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits.arrays.host import NUMBER_SPECS, HostCall, host_call
from samebits.operations.graphs import SIGNATURES
from samebits.operations.operation import Operation
from samebits.targets.problem import Spec


def execute(
    operation: Operation, tensors: Sequence[Any], parameters: Sequence[Any], out: Any = None
) -> list[Any]:
    signature = SIGNATURES[operation.name]
    arrays = [
        as_array(tensor, f"{signature.call}: {name}", holds)
        for tensor, (name, holds) in zip(tensors, signature.tensors.items(), strict=True)
    ]
    if out is None:
        return run(prepare(operation, arrays, parameters), (*arrays, *parameters))

    if not isinstance(out, np.ndarray):
        raise TypeError(f"{signature.call}: out must be a NumPy array, not {type(out).__name__}.")
    if not out.flags.writeable:
        raise ValueError(f"{signature.call}: out is read-only.")
    if not out.dtype.isnative:
        native = out.view(out.dtype.newbyteorder())
        results = execute(operation, tensors, parameters, native)
        native.byteswap(inplace=True)
        return [out, *results[1:]]
    arrays = [array.copy("K") if _clashes(array, out) else array for array in arrays]
    call = prepare(operation, arrays, parameters, out)
    return [out, *run(call, (*arrays, *parameters, out))]


def prepare(
    operation: Operation, arrays: Sequence[Any], parameters: Sequence[Any], out: Any = None
) -> HostCall:
    specs = tuple([spec_of(operand) for operand in (*arrays, *parameters)])
    return host_call(operation, specs, None if out is None else spec_of(out))


def run(call: HostCall, operands: Sequence[Any]) -> list[Any]:
    results = [allocate() for allocate in call.allocators]
    if failed := call.launch(call.address, 0, *operands, *results):
        call.fail(failed)
    return results


def spec_of(operand: Any) -> Spec:
    return NUMBER_SPECS.get(type(operand)) or Spec(operand.dtype, operand.shape, operand.strides)


def as_array(tensor: Any, name: str, holds: str = "floats") -> NDArray[Any]:
    if type(tensor) is not np.ndarray:
        if hasattr(tensor, "mask") and isinstance(tensor, np.ndarray):
            raise TypeError(f"{name} is a masked array. Pass its .filled(value) instead.")
        typed = hasattr(tensor, "dtype")
        try:
            tensor = np.asarray(tensor)
        except ValueError as error:
            raise ValueError(f"{name} is not an array: {error}") from None
        if holds == "floats" and not typed and tensor.dtype.kind in "iu":
            tensor = tensor.astype(np.float64)
    array: NDArray[Any] = tensor
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _clashes(array: NDArray[Any], out: NDArray[Any]) -> bool:
    """Whether writing `out` could change an element of `array` before it is read."""
    if array is out or not np.may_share_memory(array, out):
        return False
    same_steps = (array.shape, array.strides, array.itemsize) == (
        out.shape,
        out.strides,
        out.itemsize,
    )
    return not (same_steps and array.ctypes.data == out.ctypes.data)
