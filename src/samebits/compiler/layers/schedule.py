"""Turns a problem into stages, each of which is a move or a pass over windows."""

from math import prod
from typing import NamedTuple

from samebits.compiler.layers.problems import Pieced, Windowed
from samebits.compiler.layers.tables import ENTRIES, INDEX, LOOKUP, cost, is_byte, tabulated
from samebits.compiler.problem import Problem, Spec, memory_order
from samebits.compiler.rewrites import rewritten
from samebits.compiler.window import Axis
from samebits.formula.graph import Graph, substitute
from samebits.formula.types import Shape
from samebits.formula.value import Level, Value, argument


class Place(NamedTuple):
    """Buffers are numbered: the operands, then the result, then scratch memory."""

    buffer: int
    strides: Shape = ()
    offset: int = 0


class Move(NamedTuple):
    """The graph on every element of a box."""

    graph: Graph
    buffers: dict[str, int]  # of its inputs and its tables, by name
    target: Place
    axes: list[tuple[int, int, int]]  # length and the two strides, from the fastest axis


class Pass(NamedTuple):
    """The graph on every window of a dense array."""

    graph: Graph
    buffers: dict[str, int]
    target: Place
    images: int
    rows: Axis
    columns: Axis
    channels: int


def suits_a_table(problem: Problem) -> bool:
    """Whether an elementwise problem is better run as one piece."""
    graph = problem.graph
    ends = [value for value in (*graph.inputs, *graph.outputs) if value.level]
    if len(ends) != 2 or not all(map(is_byte, ends)) or len(graph.outputs) > 1:
        return False
    if problem.grouping.axes or graph.reductions or problem.specs[0].shape != problem.shape:
        return False
    steps = cost(rewritten(graph, has_fma=True, packs=True)[0].outputs[0])
    return ends[0] is problem.arguments[0] and problem.size * (steps - LOOKUP) > ENTRIES * steps


class Schedule:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.stages, self.scratch = problem, list[Move | Pass](), list[int]()
        pairs = enumerate(zip(problem.arguments, problem.specs, strict=True))
        self.places = {str(value.label): Place(i, own.strides or ()) for i, (value, own) in pairs}
        result, outputs = problem.results[0], problem.graph.outputs
        target = Place(len(problem.specs), result.strides or ())
        if checks := tuple(check.args[0] for check in problem.graph.checks):
            self.stages.append(Move(Graph((), checks), self._buffers(), Place(0), []))
        if isinstance(problem, Windowed):
            self._windows(problem, target)
        elif isinstance(problem, Pieced):
            for value, (start, shape) in zip(outputs, problem.boxes, strict=True):
                offset = sum(at * stride for at, stride in zip(start, target.strides, strict=True))
                self._move(
                    self._with_tables(value, prod(shape)), shape, target._replace(offset=offset)
                )
        else:
            self._move(self._with_tables(outputs[0], problem.size), problem.shape, target)

    def _windows(self, problem: Windowed, target: Place) -> None:
        x, (type, shape, strides) = problem.arguments[0], problem.specs[0]
        if not problem.size:
            return
        result = self._with_tables(problem.graph.outputs[0], prod(shape) * 4)
        if not _is_like(strides or (), dense := Spec.dense(type, shape, problem.visit)):
            self._move(x, shape, copy := self._scratch(dense))
            self.places[str(x.label)] = copy
        dense = Spec.dense(result.type, problem.shape, problem.order)
        place = target if _is_like(target.strides, dense) else self._scratch(dense)
        images, *_, channels = problem.frame
        geometry = images, problem.rows, problem.columns, channels
        self.stages.append(Pass(Graph((result,)), self._buffers(), place, *geometry))
        if place is not target:
            self.places["result"] = place
            self._move(argument("result", result.type, Level.ELEMENT), problem.shape, target)

    def _with_tables(self, value: Value, uses: int) -> Value:
        value, tables = tabulated(value) if uses > 2 * ENTRIES else (value, {})
        for name, entry in tables.items():
            self.places[name] = self._scratch(Spec.dense(entry.type, (ENTRIES,)))
            self._move(entry, (ENTRIES,), self.places[name])
        return value

    def _move(self, value: Value, shape: Shape, target: Place) -> None:
        if not prod(shape):
            return
        # Inputs are named by their order, so that pieces which are alike share a kernel.
        inputs = [own for own in Graph((value,)).inputs if own is not INDEX]
        tensors = [self.places[str(own.label)] for own in inputs if own.level]
        steps = tensors[0].strides if tensors else target.strides
        renamed = {own: argument(str(i), own.type, own.level) for i, own in enumerate(inputs)}
        buffers = {
            str(new.label): self.places[str(own.label)].buffer for own, new in renamed.items()
        }
        axes: list[tuple[int, int, int]] = []
        for axis in reversed(memory_order(shape, target.strides)):
            length, *strides = own = shape[axis], steps[axis], target.strides[axis]
            if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1:]]:
                axes[-1] = (axes[-1][0] * length, *axes[-1][1:])
            elif length > 1:
                axes.append(own)
        graph = Graph(substitute([value], renamed))
        self.stages.append(Move(graph, self._buffers() | buffers, target, axes))

    def _buffers(self) -> dict[str, int]:
        return {name: place.buffer for name, place in self.places.items()}

    def _scratch(self, spec: Spec) -> Place:
        self.scratch.append(spec.nbytes)
        return Place(len(self.problem.specs) + len(self.scratch), spec.strides or ())


def _is_like(strides: Shape, dense: Spec) -> bool:
    steps = zip(dense.shape, strides, dense.strides or (), strict=True)
    return all(own == wanted for length, own, wanted in steps if length > 1)
