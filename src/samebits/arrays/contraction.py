"""Layers with weights, on any library's arrays in the host's memory."""

import sys
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy import ndarray

from samebits.arrays.buffers import allocator
from samebits.arrays.cache import PACKED, keep_packed, prepared
from samebits.arrays.numpy import are_plain, spec_of
from samebits.arrays.on_host import host_operands, in_library_of
from samebits.compiler.contract.problem import Contraction
from samebits.compiler.cpu.contract.plan import contraction_work, is_ready
from samebits.compiler.cpu.jit import jit
from samebits.compiler.cpu.program import Loaded
from samebits.compiler.cpu.records import OUT_OF_MEMORY
from samebits.compiler.problem import Spec
from samebits.formula.types import Array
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
        self.program = Loaded(contraction_work(problem, operands, jit().isa, threads), arrays=3)
        self.nbytes = self.program.constants.nbytes

    def run(self, x: Array, weights: Array, threads: int) -> Array | None:
        """None if the weights are not those that were packed."""
        result, program = self.allocate(), self.program
        x = np.ascontiguousarray(self.problem.images(x)) if self.copies_x else x
        failed = program.launch(program.address, threads, x, result, weights)
        if failed == OUT_OF_MEMORY:
            raise MemoryError("no memory is left for a layer's intermediate results.")
        return None if failed else result


class _Unhashed(list[object]):
    """A part of a key that is only compared, as hashing a bias takes longer than a small layer."""

    def __hash__(self) -> int:  # type: ignore[override]
        return 0


class Layers:
    """The calls of one request on operands of given layouts, whatever their values."""

    def __init__(self, request: Request, specs: tuple[Spec, ...], borrowed_threads: int) -> None:
        self.request, self.borrowed, self.pool = request, borrowed_threads, jit().pool

    def __call__(self, x: Array, w: Array, *rest: Any) -> list[Array]:
        weights, threads = w.ravel("K"), self.borrowed or self.pool.threads
        values = _Unhashed([own.tobytes() if type(own) is ndarray else own for own in rest])
        key = (self, threads, weights[:16].tobytes(), values)
        call = PACKED.get(key)
        if call is None or (result := call.run(x, weights, self.borrowed)) is None:
            call = keep_packed(key, LayerCall(self.request, (x, w, *rest), threads))
            if (result := call.run(x, weights, self.borrowed)) is None:
                raise RuntimeError(f"{self.request.call}: w changed during the call.")
        return [result]


def _layers(request: Request, operands: Sequence[Any], borrowed_threads: int = 0) -> Layers:
    return prepared(Layers, request, tuple(map(spec_of, operands)), borrowed_threads)


def repeatable(request: Request, operands: Sequence[Any], mode: bool) -> Layers | None:
    return _layers(request, operands) if are_plain(request, operands) else None


def execute(request: Request, operands: Sequence[Any], out: Any = None) -> list[Any]:
    arrays, is_torch = host_operands(request, operands), framework_of(type(operands[0])) == "torch"
    borrowed = sys.modules["torch"].get_num_threads() if is_torch else 0
    (result,) = _layers(request, arrays, borrowed)(*arrays)
    return [in_library_of(operands[0], result)]
