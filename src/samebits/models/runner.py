"""Runs a plan as chains of compiled steps, on memory that is laid out once.

Only a layer whose weights or parameters depend on the input brings Python between two chains.
"""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import NamedTuple, cast

import numpy as np

from samebits.arrays.dispatch import execute
from samebits.compiler.cpu.chain import Link, chained
from samebits.compiler.cpu.jit import jit
from samebits.compiler.cpu.program import Loaded
from samebits.formula.types import U8, Array
from samebits.models import arena
from samebits.models.links import links
from samebits.models.plan import Plan, Step
from samebits.models.views import Operand, View

_MOST_KEPT_BYTES = 1 << 26  # of memory that waits for the next run


class _Memory(NamedTuple):
    """For one run at a time."""

    whole: Array
    inputs: list[tuple[str, Array]]
    outputs: list[tuple[str, Array]]


class Runner:
    def __init__(self, plan: Plan) -> None:
        self.plan, self._pool = plan, jit().pool
        self._starts, self._size = arena.offsets(plan)
        self._idle: list[_Memory] = []
        self._compiled: tuple[int, list[Loaded | Step]] = (0, [])

    def __call__(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The arrays have the types and the shapes of the plan's inputs."""
        threads, parts = self._compiled
        if threads != self._pool.threads:
            parts = self._compile(self._pool.threads)
        try:
            whole, inputs, outputs = memory = self._idle.pop()
        except IndexError:
            whole, inputs, outputs = memory = self._memory()
        for name, place in inputs:
            place[...] = arrays[name]
        for part in parts:
            if isinstance(part, Step):
                self._run_alone(part, whole)
            elif part.launch(part.address, 0, whole):
                self._fail(arrays)
        results = {name: place.copy() for name, place in outputs}
        if self._size <= _MOST_KEPT_BYTES:
            self._idle.append(memory)
        return results

    def _compile(self, threads: int) -> list[Loaded | Step]:
        found = ((step, links(step, self._starts, jit().isa, threads)) for step in self.plan.steps)
        parts: list[Loaded | Step] = []
        for is_alone, run in groupby(found, lambda pair: pair[1] is None):
            steps, linked = zip(*run, strict=True)
            parts += steps if is_alone else [_chain(linked)]
        self._compiled = threads, parts
        return parts

    def _memory(self) -> _Memory:
        block = np.empty(self._size + arena.ALIGNMENT, U8)
        whole = block[-block.ctypes.data % arena.ALIGNMENT :]
        inputs, outputs = (
            [(name, self._actual(own, whole)) for name, own in tensors.items()]
            for tensors in (self.plan.inputs, self.plan.outputs)
        )
        return _Memory(whole, inputs, outputs)

    def _actual(self, operand: Operand | float, whole: Array) -> Array:
        if not isinstance(operand, View):
            return cast(Array, operand)
        return operand.over(
            whole[self._starts[operand.buffer] :][: self.plan.sizes[operand.buffer]]
        )

    def _run_alone(self, step: Step, whole: Array) -> None:
        operands, places = (
            [self._actual(own, whole) for own in some] for some in (step.operands, step.results)
        )
        made = execute(step.request, tuple(operands), step.out and places[0])
        for place, result in zip(places, made, strict=True):
            place[...] = result

    def _fail(self, arrays: Mapping[str, Array]) -> None:
        """A chain only says that a check failed. Run by itself, that step says which."""
        whole, inputs, _ = self._memory()
        for name, place in inputs:
            place[...] = arrays[name]
        for step in self.plan.steps:
            self._run_alone(step, whole)
        raise MemoryError("no memory is left for the model's intermediate results.")


def _chain(linked: Iterable[tuple[list[Link], int]]) -> Loaded:
    groups, scratch = zip(*linked, strict=True)
    return Loaded(chained([link for own in groups for link in own], 1, max(scratch)), arrays=1)
