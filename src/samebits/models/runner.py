"""Runs a plan, one step at a time."""

from collections.abc import Mapping

import numpy as np

from samebits.arrays.dispatch import execute
from samebits.formula.types import U8, Array
from samebits.models.plan import Plan
from samebits.models.views import Operand, View


class Runner:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def __call__(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The arrays have the types and the shapes of the plan's inputs."""
        buffers = [np.empty(size, U8) for size in self.plan.sizes]

        def actual(operand: Operand | float) -> Array:
            return operand.over(buffers[operand.buffer]) if isinstance(operand, View) else operand  # type: ignore[return-value]

        for name, view in self.plan.inputs.items():
            actual(view)[...] = arrays[name]
        for step in self.plan.steps:
            places = list(map(actual, step.results))
            made = execute(step.request, tuple(map(actual, step.operands)), step.out and places[0])
            for place, result in zip(places, made, strict=True):
                place[...] = result
        return {name: np.array(actual(own), order="C") for name, own in self.plan.outputs.items()}
