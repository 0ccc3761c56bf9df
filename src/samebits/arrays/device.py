"""A request, ready to run on arrays in a GPU's memory, whichever library owns them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from samebits.arrays.call_key import READERS
from samebits.arrays.host import NUMBER_SPECS
from samebits.arrays.repeat_code import Prepared
from samebits.compiler.cuda import driver, launcher
from samebits.compiler.cuda.memory import WIDEST_ACCESS
from samebits.compiler.cuda.program import Program
from samebits.compiler.problem import Spec
from samebits.formula.types import U8
from samebits.operators.binding import bind
from samebits.operators.request import Request

T = TypeVar("T")


class DeviceCall:
    """`arrays` are the operands, and then `out` if it `has_out`."""

    def __init__(
        self, request: Request, arrays: Sequence[Any], specs: Sequence[Spec], has_out: bool
    ) -> None:
        own = [
            spec._replace(strides=None) if travels_by_value(array) else spec
            for array, spec in zip(arrays, specs, strict=True)
        ]
        out = own.pop() if has_out else None
        problem = bind(request, own, out).problem
        offsets = [
            READERS[type(a)][0](a) % WIDEST_ACCESS if type(a) in READERS else 0 for a in arrays
        ]
        self.results = problem.results[has_out:]
        self.program = Program(problem, offsets)

    def prepared(
        self, ordinal: int, stream: Callable[[], int], makers: Sequence[Any], allocator: Any
    ) -> Prepared:
        """The allocator must hand freed scratch out again only behind the stream's work."""
        loaded, size = self.program.on(driver.device(ordinal)), self.program.scratch_bytes
        scratch = [allocator(Spec.dense(U8, (size,)))] if size else []
        run, everything = launcher.address_of("run_on_gpu_from_python"), (*makers, *scratch)
        return Prepared(run, loaded.address, stream, everything, len(makers), driver.check, loaded)


def travels_by_value(operand: Any) -> bool:
    """A single number of the host's is a kernel parameter, so it needs no memory on the GPU."""
    return type(operand) in NUMBER_SPECS or (type(operand) is np.ndarray and not operand.ndim)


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
