"""A request, ready to run on arrays in the host's memory, whichever library owns them."""

from collections.abc import Sequence

from samebits.arrays.buffers import allocator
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

    def launch(self, threads: int, *arrays: Array | float) -> None:
        """On the operands and then the results, each an array, a number or an address."""
        if failed := self.program.launch(self.program.address, threads, *arrays):
            self.fail(failed)

    def run(self, operands: Sequence[Array | float]) -> list[Array]:
        """Gives the results that it allocates."""
        results = [allocate() for allocate in self.allocators]
        self.launch(0, *operands, *results)
        return results
