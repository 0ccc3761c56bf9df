"""What the problems mean, in NumPy. Compiled code must equal it."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from samebits.compiler import reference
from samebits.compiler.layers.problems import Pieced, Windowed
from samebits.compiler.problem import Problem
from samebits.formula.op import Op
from samebits.formula.sums import PLACES
from samebits.formula.types import I32, Array
from samebits.formula.value import Level, Value

Operands: TypeAlias = Sequence[Array | float]


def _inputs(problem: Problem, operands: Operands) -> dict[Value, Array]:
    pairs = zip(problem.arguments, map(np.asarray, operands), strict=True)
    return {value: array if value.level else array.reshape(()) for value, array in pairs}


def over_windows(problem: Windowed, operands: Operands) -> dict[Value, Array]:
    """Every step, on the axes [image, row, column, channel, place in the window]."""
    x = np.asarray(operands[0]).transpose(problem.visit).reshape(problem.frame)
    rows, columns = problem.rows.taps(), problem.columns.taps()
    rows, columns = (
        places.reshape(*places.shape[:2], -1)
        for places in np.broadcast_arrays(rows[:, None, :, None], columns[None, :, None, :])
    )
    nearest = rows.clip(0, x.shape[1] - 1), columns.clip(0, x.shape[2] - 1)
    inside = ((rows == nearest[0]) & (columns == nearest[1]))[:, :, None]

    def reduce(reduction: Value, terms: Array) -> Array:
        if reduction.op is Op.SUM:
            return np.add.accumulate(np.where(inside, terms, 0), -1, terms.dtype)[..., -1:]
        highest: Array = np.where(inside, terms, np.iinfo(terms.dtype).min).max(-1, keepdims=True)
        return highest

    places = np.indices((*rows.shape[:2], x.shape[3], 1), I32, sparse=True)
    inputs = _inputs(problem, operands) | dict(zip(PLACES, places, strict=False))
    inputs[problem.arguments[0]] = x[:, nearest[0], nearest[1]].swapaxes(3, 4)
    return reference.evaluate(problem.graph.outputs + problem.graph.checks, inputs, reduce)


def in_result_shape(problem: Windowed, values: Array) -> Array:
    """One step's values, from `over_windows`."""
    images, *_, channels = problem.frame
    places = problem.columns.size if problem.graph.outputs[0].level == Level.ELEMENT else 1
    windows = (images, problem.rows.outputs, problem.columns.outputs, channels, places)
    values = np.broadcast_to(values, windows).swapaxes(3, 4)
    values = values.reshape([problem.shape[axis] for axis in problem.order])
    return values.transpose(np.argsort(problem.order).tolist())


@reference.run.register
def _windowed(problem: Windowed, operands: Operands) -> tuple[list[Array], list[bool]]:
    known, graph = over_windows(problem, operands), problem.graph
    held = [bool(known[check]) for check in graph.checks]
    return [in_result_shape(problem, known[graph.outputs[0]]).copy()], held


@reference.run.register
def _pieced(problem: Pieced, operands: Operands) -> tuple[list[Array], list[bool]]:
    graph = problem.graph
    known = reference.evaluate(graph.outputs + graph.checks, _inputs(problem, operands))
    result = np.empty(problem.shape, graph.outputs[0].type)
    for value, box in zip(graph.outputs, problem.boxes, strict=True):
        result[tuple(slice(at, at + n) for at, n in zip(*box, strict=True))] = known[value]
    return [result], [bool(known[check]) for check in graph.checks]
