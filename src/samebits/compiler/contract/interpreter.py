"""What a contraction means, in NumPy. Compiled code must equal it."""

from collections.abc import Sequence
from math import prod

import numpy as np

from samebits.compiler import reference
from samebits.compiler.contract.problem import Contraction
from samebits.formula.sums import CHANNEL, REACH, Pairing
from samebits.formula.types import F64, I32, I64, Array
from samebits.formula.value import Level, Value


def parameters(problem: Contraction, operands: Sequence[Array | float]) -> dict[Value, Array]:
    """The graph's inputs but the sums: numbers, and vectors with an item for each channel."""
    known = {CHANNEL: np.arange(problem.channels, dtype=I32), REACH: np.array(np.inf)}
    for value, operand in zip(problem.arguments[2:], operands[2:], strict=True):
        known[value] = np.reshape(operand, () if value.level == Level.UNIFORM else -1)
    return known


def accumulators(problem: Contraction, operands: Sequence[Array | float]) -> Array:
    """With the channels last."""
    terms = (problem.x_zero, problem.w_zero, problem.start)
    known = reference.evaluate(terms, parameters(problem, operands))
    x_zero, w_zero, start = (known[term] for term in terms)
    images, filters = (
        problem.images(np.asarray(operands[0])),
        problem.filters(np.asarray(operands[1])),
    )
    size, groups = prod(filters.shape[1:]), problem.groups
    # [group, pixel, place] and [group, place, channel]. float64 holds such sums exactly.
    x = windows(problem, images, int(x_zero))
    w, centred = (
        own.reshape(groups, problem.channels // groups, size).swapaxes(1, 2)
        for own in (filters.astype(I32), filters - np.reshape(w_zero, (-1, 1, 1, 1)).astype(F64))
    )
    sums = ((x.astype(F64) - x_zero) @ centred).astype(I64)
    x = paired_codes(problem, operands) if problem.pairing else x
    for pair in problem.pairs(filters.shape[1:]):
        both = x[:, :, pair].astype(I32) @ w[:, pair]
        sums += both.clip(-(2**15), 2**15 - 1) - both
    shape = [problem.shape[axis] for axis in problem.channels_last]
    return np.asarray(sums.swapaxes(0, 1).reshape(shape) + start).astype(problem.sums.type)


def paired_codes(problem: Contraction, operands: Sequence[Array | float]) -> Array:
    """The windows of x as they enter the pairs. Within taps, padding takes no part."""
    zero = reference.evaluate([problem.x_zero], parameters(problem, operands))[problem.x_zero]
    filler = 0 if problem.pairing is Pairing.WITHIN_TAP else int(zero)
    return windows(problem, problem.images(np.asarray(operands[0])), filler)


def windows(problem: Contraction, images: Array, filler: int) -> Array:
    """As [group, pixel, place in the filter]."""
    rows, columns = (axis.taps().clip(-1, axis.length) for axis in (problem.rows, problem.columns))
    # One row and one column of padding stand for all of it.
    padded = np.pad(images, ((0, 0), (0, 1), (0, 1), (0, 0)), constant_values=filler)
    padded = padded.reshape(*padded.shape[:3], problem.groups, images.shape[3] // problem.groups)
    found = np.moveaxis(padded[:, rows[:, None, :, None], columns[None, :, None, :]], 5, 0)
    return found.reshape(problem.groups, prod(found.shape[1:4]), prod(found.shape[4:]))


@reference.run.register
def _run(problem: Contraction, operands: Sequence[Array | float]) -> tuple[list[Array], list[bool]]:
    graph, sums = problem.graph, accumulators(problem, operands)
    inputs = parameters(problem, operands) | {problem.sums: sums}
    known = reference.evaluate(graph.outputs + graph.checks, inputs)
    result = np.broadcast_to(known[graph.outputs[0]], sums.shape)
    held = [bool(known[check].all()) for check in graph.checks]
    return [result.transpose(np.argsort(problem.channels_last).tolist()).copy()], held
