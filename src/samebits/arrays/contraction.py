"""Layers with weights, on any library's arrays in the host's memory."""

import sys
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from samebits.arrays.buffers import allocator
from samebits.arrays.cache import PACKED, keep_packed
from samebits.arrays.numpy import spec_of
from samebits.arrays.on_host import host_operands, in_library_of
from samebits.compiler.contract.problem import Contraction
from samebits.compiler.cpu.contract.plan import contraction_work, is_ready
from samebits.compiler.cpu.jit import jit
from samebits.compiler.cpu.program import Loaded
from samebits.compiler.cpu.threads import get_num_threads
from samebits.formula.types import U8, Array
from samebits.libraries import framework_of
from samebits.operators.binding import bind
from samebits.operators.request import Request


class LayerCall:
    """A layer with its weights packed. It runs on any x of one layout."""

    def __init__(self, request: Request, operands: Sequence[Any], threads: int) -> None:
        problem = bind(request, list(map(spec_of, operands))).checked(operands)
        self.problem = problem = cast(Contraction, problem)
        self.allocate = allocator(problem.results[0])
        self.copies_x = not is_ready(problem)
        self.program = Loaded(contraction_work(problem, operands, jit().isa, threads), arrays=2)
        self.given = [bytearray(_bytes(own)) for own in operands[1:] if type(own) is np.ndarray]
        self.nbytes = self.program.constants.nbytes + sum(map(len, self.given))

    def has(self, operands: Sequence[Any]) -> bool:
        """Whether the weights and parameters are still what was packed."""
        return self.given == [_bytes(own) for own in operands[1:] if type(own) is np.ndarray]

    def run(self, x: Array, threads: int = 0) -> Array:
        result, program = self.allocate(), self.program
        x = np.ascontiguousarray(self.problem.images(x)) if self.copies_x else x
        if program.launch(program.address, threads, x, result):
            raise MemoryError("no memory is left for a layer's intermediate results.")
        return result


def _bytes(array: Array) -> memoryview:
    return array.ravel("K").view(U8).data


def execute(request: Request, operands: Sequence[Any], out: Any = None) -> list[Any]:
    arrays, borrowed = host_operands(request, operands), 0
    if framework_of(type(operands[0])) == "torch":
        borrowed = sys.modules["torch"].get_num_threads()
    threads = borrowed or get_num_threads()
    marks = [
        (own.dtype, own.shape, own.strides, index and own.flat[:16].tobytes())
        if type(own) is np.ndarray
        else own
        for index, own in enumerate(arrays)
    ]
    key: Any = (request, threads, *marks)
    call = PACKED.get(key)
    if call is None or not call.has(arrays):
        call = keep_packed(key, LayerCall(request, arrays, threads))
    result = call.run(arrays[0], borrowed)
    return [in_library_of(operands[0], result)]
