"""An operation, ready to run on arrays in the host's memory, whichever library owns them."""

from functools import lru_cache

from samebits.arrays.buffers import allocator
from samebits.formula.types import F64, I64
from samebits.operations.binding import bind
from samebits.operations.operation import Operation
from samebits.targets.cpu.program import Program
from samebits.targets.problem import Spec

NUMBER_SPECS = {float: Spec(F64, (), None), int: Spec(I64, (), None)}
REMEMBERED_CALLS = 2048


class HostCall:
    def __init__(self, operation: Operation, specs: tuple[Spec, ...], out: Spec | None) -> None:
        binding = bind(operation, specs, out)
        self.fail = binding.fail
        self.results = binding.problem.results
        self.allocators = [allocator(spec) for spec in self.results[out is not None :]]
        self.program = Program(binding.problem)
        self.launch, self.address = self.program.launch, self.program.address


host_call = lru_cache(maxsize=REMEMBERED_CALLS)(HostCall)
