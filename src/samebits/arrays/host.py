"""A request, ready to run on arrays in the host's memory, whichever library owns them."""

from collections.abc import Callable, Sequence
from typing import Any

from samebits.arrays.buffers import allocator
from samebits.arrays.repeat_code import Prepared
from samebits.compiler.cpu.jit import jit
from samebits.compiler.cpu.program import Program
from samebits.compiler.problem import Spec
from samebits.formula.types import F64, I64, Array
from samebits.operators.binding import bind
from samebits.operators.request import Request

NUMBER_SPECS = {float: Spec(F64, (), None), int: Spec(I64, (), None)}


class HostCall:
    def __init__(self, request: Request, specs: tuple[Spec, ...], out: Spec | None) -> None:
        binding = bind(request, specs, out)
        self.fail, self.results = binding.fail, binding.problem.results
        self.allocators = [allocator(spec) for spec in self.results[out is not None :]]
        self.program = Program(binding.problem)

    def prepared(self, makers: Sequence[Any], threads: Callable[[], int] = int) -> Prepared:
        run, program = jit().address("run_from_python"), self.program.address
        return Prepared(run, program, threads, tuple(makers), len(makers), self.fail, self)

    def launch(self, *arrays: Array | float) -> None:
        """On the operands and then the results."""
        if failed := self.program.launch(self.program.address, 0, *arrays):
            self.fail(failed)

    def run(self, operands: Sequence[Array | float]) -> list[Array]:
        """Gives the results that it allocates."""
        results = [allocate() for allocate in self.allocators]
        self.launch(*operands, *results)
        return results
