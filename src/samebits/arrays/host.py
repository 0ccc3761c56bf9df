"""An operation, ready to run on arrays in the host's memory, whichever library owns them."""

from collections.abc import Sequence
from functools import lru_cache
from operator import call
from typing import Any, TypeVar

from samebits.arrays.buffers import allocator
from samebits.formula.types import F64, I64
from samebits.operations.binding import bind
from samebits.operations.operation import Operation
from samebits.targets.cpu.program import Program
from samebits.targets.problem import Spec

NUMBER_SPECS = {float: Spec(F64, (), None), int: Spec(I64, (), None)}
REMEMBERED_CALLS = 2048
T = TypeVar("T")


class HostCall:
    def __init__(self, operation: Operation, specs: tuple[Spec, ...], out: Spec | None) -> None:
        binding = bind(operation, specs, out)
        self.fail = binding.fail
        self.results = binding.problem.results
        self.allocators = [allocator(spec) for spec in self.results[out is not None :]]
        self.program = Program(binding.problem)
        self.launch, self.address = self.program.launch, self.program.address

    def run(self, operands: Sequence[Any]) -> list[Any]:
        """On NumPy arrays and numbers. Gives the results that it allocates."""
        allocators = self.allocators
        results = [allocators[0]()] if len(allocators) == 1 else [*map(call, allocators)]
        if failed := self.launch(self.address, 0, *operands, *results):
            self.fail(failed)
        return results


host_call = lru_cache(maxsize=REMEMBERED_CALLS)(HostCall)


def remember(cache: dict[Any, T], key: Any, value: T) -> T:
    """For a cache that is read too often to keep track of what was used last."""
    if len(cache) >= REMEMBERED_CALLS:
        cache.clear()
    cache[key] = value
    return value
