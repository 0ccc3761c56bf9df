"""Some elements of any operator's result, each as a plain formula of numbers.

What a nest works out before its formula, such as a sum over a window, is an input here.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import singledispatch
from typing import TypeAlias

import numpy as np

from samebits.compiler import reference
from samebits.compiler.contract import interpreter as contraction
from samebits.compiler.contract.problem import Contraction
from samebits.compiler.layers.interpreter import in_result_shape, over_windows
from samebits.compiler.layers.problems import Pieced, Windowed
from samebits.compiler.problem import Problem
from samebits.compiler.window import Axis
from samebits.formula.graph import Graph, substitute
from samebits.formula.op import Op
from samebits.formula.types import Array, Shape
from samebits.formula.value import Level, Value, argument

Operands: TypeAlias = Sequence[Array | float]


@dataclass(frozen=True)
class Focus:
    inputs: dict[Value, Array]  # with an item for each element
    pieces: Array  # which of the graph's outputs each element is
    stand_ins: dict[Value, Value] = field(default_factory=dict)  # for the problem's steps
    originals: dict[Value, Value] = field(default_factory=dict)  # of the new inputs
    meanings: dict[Value, str] = field(default_factory=dict)  # of the new inputs

    def plain(self, steps: Iterable[Value]) -> tuple[Value, ...]:
        return substitute(steps, self.stand_ins)

    def restored(self, steps: Iterable[Value]) -> Graph:
        return Graph(substitute(steps, self.originals))

    def results(self, outputs: Sequence[Value]) -> Array:
        known = reference.evaluate(outputs, self.inputs)
        results: Array = np.choose(self.pieces, [known[output] for output in outputs])
        return results


def _picked(arrays: dict[Value, Array], shape: Shape, places: Sequence[Shape]) -> Focus:
    spread = {value: np.broadcast_to(array, shape) for value, array in arrays.items()}
    inputs = {value: np.array([array[at] for at in places]) for value, array in spread.items()}
    return Focus(inputs, np.zeros(len(places), int))


@singledispatch
def focus(problem: Problem, operands: Operands, places: Sequence[Shape]) -> Focus:
    return _picked(reference.inputs_of(problem, operands), problem.shape, places)


@focus.register
def _of_windows(problem: Windowed, operands: Operands, places: Sequence[Shape]) -> Focus:
    known, graph, x = over_windows(problem, operands), problem.graph, problem.arguments[0]
    stand_ins = {own: argument(str(own.op), own.type, Level.ELEMENT) for own in graph.reductions}
    leaves = {own: own for own in graph.inputs} | stand_ins
    if graph.outputs[0].level == Level.GROUP:
        del leaves[x]
    arrays = {new: in_result_shape(problem, known[own]) for own, new in leaves.items()}
    meanings = {
        new: f"the {'highest code' if own.op is Op.HIGHEST else 'sum'} of the window"
        for own, new in stand_ins.items()
    }
    originals = {new: own for own, new in stand_ins.items()}
    picked = _picked(arrays, problem.shape, places)
    return replace(picked, stand_ins=stand_ins, originals=originals, meanings=meanings)


@focus.register
def _of_pieces(problem: Pieced, operands: Operands, places: Sequence[Shape]) -> Focus:
    """The first boxes are those of the tensors. A tensor that is elsewhere counts as 0."""
    at, pieces = np.array(places), np.zeros(len(places), int)
    inputs = {
        value: np.full(len(at), 0 if value.level else np.ravel(operand)[0], value.type)
        for value, operand in zip(problem.arguments, operands, strict=True)
    }
    for index, (start, shape) in enumerate(problem.boxes):
        inside = ((at >= start) & (at - start < shape)).all(axis=1)
        pieces[inside] = index
        if index < len(operands) and (tensor := problem.arguments[index]).level:
            inputs[tensor][inside] = np.asarray(operands[index])[tuple((at - start)[inside].T)]
    return Focus(inputs, pieces)


@focus.register
def _of_contraction(problem: Contraction, operands: Operands, places: Sequence[Shape]) -> Focus:
    known = contraction.parameters(problem, operands)
    channels = [at[problem.channels_last[-1]] for at in places]
    picked = _picked(known, (problem.channels,), [(channel,) for channel in channels])
    pixels = (contraction.accumulators(*one_pixel(problem, operands, at)) for at in places)
    sums = np.array([own.flat[channel] for own, channel in zip(pixels, channels, strict=True)])
    start = reference.evaluate([problem.start], picked.inputs)[problem.start]
    products = argument("products", problem.sums.type, Level.ELEMENT)
    return Focus(
        picked.inputs | {products: sums - start},
        picked.pieces,
        {problem.sums: products if problem.start.op is Op.CONSTANT else products + problem.start},
        {products: problem.sums - problem.start},
        {products: f"the sum of {np.size(operands[1]) // problem.channels:,} products"},
    )


def one_pixel(problem: Contraction, operands: Operands, at: Shape) -> tuple[Contraction, Operands]:
    """The problem of one element's pixel, with all of its channels."""

    def only(axis: Axis, index: int) -> Axis:
        before = axis.before - index * axis.stride
        return axis._replace(before=before, after=axis.extent - before - axis.length)

    *pixel, _ = problem.channels_last
    place, lengths = [at[axis] for axis in pixel], [problem.shape[axis] for axis in pixel]
    index = int(np.ravel_multi_index(place, lengths)) if pixel else 0
    line, column = divmod(index, problem.columns.outputs)
    image, row = divmod(line, problem.rows.outputs)
    x = np.asarray(operands[0])
    x = x[image : image + 1] if np.ndim(operands[1]) > 2 else x
    shape = tuple(1 if axis in pixel else n for axis, n in enumerate(problem.shape))
    rows, columns = only(problem.rows, row), only(problem.columns, column)
    return replace(problem, shape=shape, rows=rows, columns=columns), (x, *operands[1:])
