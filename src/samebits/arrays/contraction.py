"""Layers with weights, on any library's arrays in the host's memory."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from samebits.arrays.numpy import host_operand, spec_of
from samebits.compiler import reference
from samebits.formula.types import Array
from samebits.libraries import describe, framework_of
from samebits.operators.binding import bind
from samebits.operators.request import Request

_FROM_NUMPY: dict[str | None, Callable[[Array], Any]] = {
    "torch": lambda array: sys.modules["torch"].from_numpy(array),
    "jax": lambda array: sys.modules["jax"].numpy.asarray(array),
    "tensorflow": lambda array: sys.modules["tensorflow"].convert_to_tensor(array),
    "dask": lambda array: sys.modules["dask.array"].from_array(array),
}


def execute(request: Request, operands: Sequence[Any], out: Any = None) -> list[Any]:
    arrays = [_on_host(request, *item) for item in enumerate(operands)]
    binding = bind(request, list(map(spec_of, arrays)))
    (result,), held = reference.run(binding.problem, arrays)
    if not all(held):
        binding.fail(1 << held.index(False))
    convert = _FROM_NUMPY.get(framework_of(type(operands[0])))
    return [convert(result) if convert else result]


def _on_host(request: Request, index: int, operand: Any) -> Any:
    if framework := framework_of(type(operand)):
        place = str(getattr(operand, "device", "cpu")).lower()
        if framework == "cupy" or "cpu" not in place:
            name = [*request.operator.tensors, "a parameter"][min(index, 3)]
            raise ValueError(
                f"{request.call}: runs on the CPU only, but {name} is {describe(operand)}. "
                "Move it to the CPU."
            )
        operand = operand.detach() if framework == "torch" else operand
    return host_operand(request, index, operand)
