"""Runs a plan as chains of compiled steps, on memory that is laid out once.

Only a layer whose weights or parameters depend on the input brings Python between two chains.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import cast

import numpy as np

from samebits.arrays.buffers import allocator
from samebits.arrays.dispatch import execute
from samebits.compiler.cpu.chain import SHARED, Place, chained, is_shared_in_vain
from samebits.compiler.cpu.jit import jit
from samebits.compiler.cpu.program import Loaded
from samebits.compiler.cpu.threads import get_num_threads
from samebits.compiler.problem import Spec
from samebits.formula.types import U8, Array
from samebits.models import arena
from samebits.models.links import is_fixed, links
from samebits.models.plan import Plan, Step
from samebits.models.quick import Ready
from samebits.models.views import Operand, View, is_dense

_MOST_ENDS = 32  # inputs and outputs
_MOST_SCRATCH_BYTES = 1 << 24  # with more, the allocator would ask for fresh pages on each run


class Runner:
    """Several threads may call one at once."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self._compiled = plan, (0, list[Loaded | Step]())
        self._starts, self._size = arena.offsets(plan)
        ends = [*plan.inputs.values(), *plan.outputs.values()]
        self._ends = [own.buffer for own in ends if isinstance(own, View) and self._is_whole(own)]
        # One chain can then work on the caller's arrays, and keep the rest in its scratch memory.
        self._is_direct = (
            len(set(self._ends)) == len(ends) <= _MOST_ENDS
            and self._size <= _MOST_SCRATCH_BYTES
            and all(map(is_fixed, plan.steps))
        )

    def __call__(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The arrays have the types and the shapes of the plan's inputs."""
        parts = self._parts(get_num_threads())
        if not self._is_direct:
            return self._in_one_block(parts, arrays)
        inputs = [np.ascontiguousarray(arrays[name]) for name in self.plan.inputs]
        results = {name: np.empty(own.shape, own.dtype) for name, own in self.plan.outputs.items()}
        for chain in cast(list[Loaded], parts):
            if chain.launch(chain.address, 0, *inputs, *results.values()):
                return self._in_one_block(self.plan.steps, arrays)
        return results

    def ready(self) -> Ready | None:
        """For `quick.caller`, once this has run."""
        threads, parts = self._compiled
        if not (self._is_direct and len(self.plan.inputs) == len(parts) == 1):
            return None
        ends = (*self.plan.inputs.values(), *self.plan.outputs.values())
        x, *outputs = (np.empty(own.shape, own.dtype) for own in ends)
        chain, (name,), names = cast(Loaded, parts[0]), self.plan.inputs, tuple(self.plan.outputs)
        return Ready(chain.address, threads, x, names, tuple(outputs), name, (self.plan, chain))

    def _is_whole(self, view: View) -> bool:
        return is_dense(view) and view.spec.nbytes == self.plan.sizes[view.buffer]

    def _parts(self, threads: int) -> list[Loaded | Step]:
        made_for, parts = self._compiled
        if made_for != threads:
            parts = []
            for are_fixed, group in groupby(self.plan.steps, is_fixed):
                steps = list(group)
                parts += [self._chain(steps, threads)] if are_fixed else steps
            self._compiled = threads, parts
        return parts

    def _chain(self, steps: list[Step], threads: int) -> Loaded:
        places = [Place(SHARED if self._is_direct else 0, start) for start in self._starts]
        for index, buffer in enumerate(self._ends if self._is_direct else ()):
            places[buffer] = Place(index)
        arrays, taken = (len(self._ends), self._size) if self._is_direct else (1, 0)
        groups, scratch = zip(
            *(links(own, places, taken, jit().isa, threads) for own in steps), strict=True
        )
        every = [own for group in groups for own in group]
        if is_shared_in_vain(every):
            return self._chain(steps, 1)
        return Loaded(chained(every, arrays, taken + max(scratch)), arrays)

    def _in_one_block(
        self, parts: Sequence[Loaded | Step], arrays: Mapping[str, Array]
    ) -> dict[str, Array]:
        block = allocator(Spec.dense(U8, (self._size,)), aligned=True)()

        def actual(operand: Operand | float) -> Array:
            if not isinstance(operand, View):
                return cast(Array, operand)
            return operand.over(
                block[self._starts[operand.buffer] :][: self.plan.sizes[operand.buffer]]
            )

        for name, view in self.plan.inputs.items():
            actual(view)[...] = arrays[name]
        for part in parts:
            if isinstance(part, Step):
                places = list(map(actual, part.results))
                made = execute(
                    part.request, tuple(map(actual, part.operands)), part.out and places[0]
                )
                for place, result in zip(places, made, strict=True):
                    place[...] = result
            elif part.launch(part.address, 0, block):
                # A chain only says that a check failed. Run by itself, that step says which.
                return self._in_one_block(self.plan.steps, arrays)
        return {name: np.array(actual(own), order="C") for name, own in self.plan.outputs.items()}
