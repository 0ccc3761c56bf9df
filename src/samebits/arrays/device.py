"""An request, ready to run on arrays in a GPU's memory, whichever library owns them."""

import struct
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from samebits.arrays.host import NUMBER_SPECS
from samebits.compiler.cuda.program import WORD, Program
from samebits.compiler.problem import Spec
from samebits.operators.binding import bind
from samebits.operators.request import Request

T = TypeVar("T")
_double = struct.Struct("<d").pack


class DeviceCall:
    def __init__(self, request: Request, specs: tuple[Spec, ...], out: Spec | None) -> None:
        problem = bind(request, specs, out).problem
        self.results = problem.results
        self.program = Program(problem)


def travels_by_value(operand: Any) -> bool:
    """A single number of the host's is a kernel parameter, so it needs no memory on the GPU."""
    return type(operand) in NUMBER_SPECS or (type(operand) is np.ndarray and not operand.ndim)


def value_spec(operand: Any) -> Spec:
    return NUMBER_SPECS.get(type(operand)) or Spec(operand.dtype, (), None)


def value_bits(operand: Any) -> int:
    if type(operand) is int:
        return operand & WORD
    data = _double(operand) if type(operand) is float else operand.tobytes()
    return int.from_bytes(data, "little")


_uploads: dict[int, dict[Any, Any]] = {}


def uploaded(constant: np.ndarray[Any, Any], place: Any, upload: Callable[[Any], T]) -> T:
    """A grid's own NumPy array never changes, so it is copied once, for as long as it lives."""
    if id(constant) not in _uploads:
        weakref.finalize(constant, _uploads.pop, id(constant), None)
    copies = _uploads.setdefault(id(constant), {})
    if place not in copies:
        copies[place] = upload(constant)
    copy: T = copies[place]
    return copy
