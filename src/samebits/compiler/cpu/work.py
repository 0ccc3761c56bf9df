"""What a nest hands the CPU: kernels, each with the record that it is run with."""

from collections.abc import Sequence
from functools import singledispatch
from typing import NamedTuple, Protocol, TypeAlias

from samebits.compiler.cpu.isa import Isa
from samebits.compiler.problem import Problem
from samebits.formula.types import Array


class Kernel(Protocol):
    """All that a kernel is specialised on. Equal ones are compiled once."""

    def ir(self, name: str, isa: Isa) -> str:
        """A module with `name`(stage record, buffers, first tile, end tile) -> failed checks."""


class Step(NamedTuple):
    kernel: Kernel
    tiles: int
    least_tiles: int  # that are worth a thread
    backwards: bool
    words: Sequence["Word"]  # the rest of its record


# All but an integer stands for its address. A list or a step is a record of its own.
Word: TypeAlias = int | Sequence["Word"] | Step | Kernel | Array


class Work(NamedTuple):
    steps: Sequence[Step]
    scratch_offsets: Sequence[int]  # of the buffers that follow the operands and the results
    scratch_bytes: int
    is_long: bool  # so it is worth threads, and releasing the GIL


@singledispatch
def work(problem: Problem, isa: Isa) -> Work:
    """Each nest registers its own."""
    raise NotImplementedError(type(problem))
