"""A step of a plan as links of a chain, which runs on one block of memory."""

from collections.abc import Sequence
from math import prod
from typing import cast

import numpy as np

from samebits.arrays.host import NUMBER_SPECS
from samebits.compiler.contract.problem import Contraction
from samebits.compiler.cpu.chain import ANYWHERE, SHARED, Link, Place
from samebits.compiler.cpu.contract.layer import Layer
from samebits.compiler.cpu.contract.plan import link
from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.transposing import transposition
from samebits.compiler.cpu.work import work
from samebits.formula.types import Array
from samebits.models.plain import COPY
from samebits.models.plan import Step, spec_of
from samebits.models.views import Operand, View, is_dense
from samebits.operators.binding import bind

# A chain hands over so much sooner than the pool that this part of a thread's worth is enough.
_CHEAPER = 4


def links(
    step: Step, starts: Sequence[int], isa: Isa, threads: int
) -> tuple[list[Link], int] | None:
    """With the scratch memory that they share. None if the step must be prepared for each run."""

    def place(operand: Operand | float) -> Place | Array:
        if isinstance(operand, View):
            return Place(0, starts[operand.buffer] + operand.offset)
        if isinstance(operand, np.ndarray):
            return Place(ANYWHERE, operand.ctypes.data)
        return np.array(operand, NUMBER_SPECS[type(operand)].type)

    problem = bind(step.request, list(map(spec_of, step.operands)), step.out).problem
    first, *others = step.operands
    result = cast(View, step.results[0])
    source, target = place(first), cast(Place, place(result))
    if isinstance(problem, Contraction):
        is_ready = is_dense(cast(Operand, first)) and is_dense(result) and result.size
        if not is_ready or any(isinstance(operand, View) for operand in others):
            return None
        layer = Layer(problem, cast(Sequence[Array], step.operands))
        return [link(layer, source, target, isa, threads)], 0
    if step.request.operator is COPY and (shape := _transposed(cast(Operand, first), result)):
        return [transposition(cast(Place, source), target, result.dtype, shape, threads)], 0
    steps, offsets, scratch, _ = work(problem, isa)
    buffers = [*map(place, step.operands + step.results), *(Place(SHARED, at) for at in offsets)]
    teams = (min(_CHEAPER * own.tiles // own.least_tiles, own.tiles, threads) for own in steps)
    pairs = zip(steps, teams, strict=True)
    return [
        Link(own, buffers, max(team, 1), cycles=problem.size / 4) for own, team in pairs
    ], scratch


def _transposed(source: Operand, target: View) -> tuple[int, int, int] | None:
    """The shape of the matrices, if a copy only exchanges their rows and columns."""
    shape, axes = source.shape, range(source.ndim)
    for cut in axes[2:] if is_dense(target) and source.size and not is_dense(source) else ():
        if is_dense(source.transpose(0, *axes[cut:], *axes[1:cut])):
            return shape[0], prod(shape[cut:]), prod(shape[1:cut])
    return None
