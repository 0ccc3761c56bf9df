"""A step of a plan as links of a chain."""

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
from samebits.operators.contraction import CONV2D, LINEAR

# A chain hands over so much sooner than the pool that this part of a thread's worth is enough.
_CHEAPER = 4


def is_fixed(step: Step) -> bool:
    """Whether it can be prepared once. A layer's plan depends on its weights and parameters."""
    if step.request.operator not in (LINEAR, CONV2D):
        return True
    (x, *others), (result,) = step.operands, step.results
    is_plain = is_dense(cast(Operand, x)) and is_dense(result) and result.size > 0
    return is_plain and not any(isinstance(operand, View) for operand in others)


def links(
    step: Step, places: Sequence[Place], taken: int, isa: Isa, threads: int
) -> tuple[list[Link], int]:
    """With the shared scratch memory that they need, after the `taken` bytes of it."""

    def place(operand: Operand | float) -> Place | Array:
        if isinstance(operand, View):
            array, start = places[operand.buffer]
            return Place(array, start + operand.offset)
        if isinstance(operand, np.ndarray):
            return Place(ANYWHERE, operand.ctypes.data)
        return np.array(operand, NUMBER_SPECS[type(operand)].type)

    problem = bind(step.request, list(map(spec_of, step.operands)), step.out).problem
    first, result = step.operands[0], cast(View, step.results[0])
    source, target = place(first), cast(Place, place(result))
    if isinstance(problem, Contraction):
        layer = Layer(problem, cast(Sequence[Array], step.operands))
        return [link(layer, source, target, isa, threads)], 0
    if step.request.operator is COPY and (shape := _transposed(cast(Operand, first), result)):
        return [transposition(cast(Place, source), target, result.dtype, shape, threads)], 0
    steps, offsets, scratch, _ = work(problem, isa)
    buffers = [
        *map(place, step.operands + step.results),
        *(Place(SHARED, taken + at) for at in offsets),
    ]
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
