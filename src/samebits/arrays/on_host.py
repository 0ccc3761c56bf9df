"""Operators that run only on the CPU, on any library's arrays, by way of NumPy."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from samebits.arrays import numpy as numpy_adapter
from samebits.formula.types import Array
from samebits.libraries import describe, framework_of
from samebits.operators.request import Request

_FROM_NUMPY: dict[str | None, Callable[[Array], Any]] = {
    "torch": lambda array: sys.modules["torch"].from_numpy(array),
    "jax": lambda array: sys.modules["jax"].numpy.asarray(array),
    "tensorflow": lambda array: sys.modules["tensorflow"].convert_to_tensor(array),
    "dask": lambda array: sys.modules["dask.array"].from_array(array),
}


def execute(request: Request, operands: Sequence[Any], out: Any = None) -> list[Any]:
    results = numpy_adapter.execute(request, host_operands(request, operands), out)
    return [in_library_of(operands[0], result) for result in results]


def host_operands(request: Request, operands: Sequence[Any]) -> list[Any]:
    names, arrays = list(request.operator.tensors), []
    for index, operand in enumerate(operands):
        if framework := framework_of(type(operand)):
            place = str(getattr(operand, "device", "cpu")).lower()
            if framework == "cupy" or "cpu" not in place:
                name = names[index] if index < len(names) else "a parameter"
                raise ValueError(
                    f"{request.call}: runs on the CPU only, but {name} is {describe(operand)}. "
                    "Move it to the CPU."
                )
            operand = operand.detach() if framework == "torch" else operand
        arrays.append(numpy_adapter.host_operand(request, index, operand))
    return arrays


def in_library_of(operand: Any, result: Array) -> Any:
    convert = _FROM_NUMPY.get(framework_of(type(operand)))
    return convert(result) if convert else result
