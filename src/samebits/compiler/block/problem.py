"""A graph that runs once for each block of a tensor, and the stages that run it."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from samebits.compiler.problem import Problem, Spec, Walk, memory_order
from samebits.formula import Value, equal, where
from samebits.formula.graph import Graph, substitute
from samebits.formula.loops import added, at, field, index, record, record_length, table
from samebits.formula.op import Op
from samebits.formula.types import I32, Shape
from samebits.formula.value import Level, argument

# In the stage that sums along rows, how many of the row's blocks came before.
EARLIER = argument("earlier blocks", I32, Level.UNIFORM)


class Place(NamedTuple):
    """Where the blocks of one of a graph's arrays are."""

    buffer: int
    step: int  # the bytes from one item of a block to the next
    walk: Walk  # from one block to the next


class Stage(NamedTuple):
    """Lane `n` takes the blocks `n`, `n + lanes`, ..., `rounds` of them, in turn."""

    graph: Graph
    places: tuple[Place, ...]  # for each of `arrays(graph)`
    lanes: int
    rounds: int
    row_length: int

    @property
    def words(self) -> list[int]:
        """What a kernel is told when it runs. `kernel.py` reads them."""
        places = [(place.step, *(n for axis in place.walk for n in axis)) for place in self.places]
        return [self.lanes, self.rounds, self.row_length, *(n for own in places for n in own)]


def arrays(graph: Graph) -> tuple[Value, ...]:
    return tuple(value for value in graph.inputs if value.level != Level.UNIFORM) + graph.outputs


@dataclass(frozen=True)
class BlockProblem(Problem):
    """`shape` is the weights'. Every array has their rank, and as many blocks along one axis.

    An operand may be broadcast.
    """

    @property
    def axis(self) -> int:
        return self.grouping.axes[0]

    @cached_property
    def results(self) -> tuple[Spec, ...]:
        dense = [Spec.dense(v.type, self.shape_for(record_length(v))) for v in self.graph.outputs]
        return tuple(dense if self.out is None else [self.out, *dense[1:]])

    def shape_for(self, items: int) -> Shape:
        """That of an array with so many items for each block."""
        return tuple(n * items if a == self.axis else n for a, n in enumerate(self.group_shape))

    @cached_property
    def scratch(self) -> Spec | None:
        """A sum for each row, if the graph needs one."""
        rows = tuple(1 if axis == self.axis else n for axis, n in enumerate(self.shape))
        return None if self._row_sum is None else Spec.dense(self._row_sum.type, rows)

    @cached_property
    def stages(self) -> list[Stage]:
        if not self.size:
            return []
        lead = self._place_strides(self.specs[0])
        order = memory_order(self.group_shape, lead)
        buffers = dict(zip(self.arguments, range(len(self.specs)), strict=True))
        buffers |= {value: len(self.specs) + n for n, value in enumerate(self.graph.outputs)}
        if (whole := self._row_sum) is None:
            return [self._stage(self.graph, buffers, order, 1)]

        sums, (item, term) = argument("row sums", whole.type, Level.GROUP), whole.args
        so_far = at(field(sums, whole.type, 1), 0)
        onward = added(term, item, start=where(equal(EARLIER, 0), 0, so_far))
        summing = Graph((record(whole.type, table(onward, index("sum", 1))),))
        count = len(self.graph.outputs)
        rest = substitute(self.graph.outputs + self.graph.checks, {whole: so_far})
        buffers |= {new: buffers[old] for new, old in zip(rest, self.graph.outputs, strict=False)}
        buffers |= dict.fromkeys((sums, *summing.outputs), len(self.specs) + count)
        rows_first = (self.axis, *(axis for axis in order if axis != self.axis))
        return [
            self._stage(summing, buffers, rows_first, self.group_shape[self.axis]),
            self._stage(Graph(rest[:count], rest[count:]), buffers, order, 1),
        ]

    @cached_property
    def _row_sum(self) -> Value | None:
        return next((step for step in self.graph.steps if step.op is Op.ROW_SUM), None)

    def _stage(self, graph: Graph, buffers: dict[Value, int], order: Shape, rounds: int) -> Stage:
        specs = (*self.specs, *self.results, self.scratch)
        places = []
        for buffer in map(buffers.__getitem__, arrays(graph)):
            spec = specs[buffer]
            assert spec is not None
            strides, walk = self._place_strides(spec), list[tuple[int, int]]()
            for length, stride in ((self.group_shape[a], strides[a]) for a in reversed(order)):
                if walk and stride == prod(walk[-1]):
                    walk[-1] = (walk[-1][0] * length, walk[-1][1])
                elif length > 1:
                    walk.append((length, stride))
            step = (spec.strides or ())[self.axis]
            places.append(Place(buffer, step, tuple(walk) or ((1, 0),)))
        lanes = prod(self.group_shape) // rounds
        return Stage(graph, tuple(places), lanes, rounds, self.shape[self.axis])

    def _place_strides(self, spec: Spec) -> Shape:
        """The bytes from a block to the next along each axis."""
        own = zip(spec.shape, spec.strides or (), self.group_shape, strict=True)
        return tuple(stride * (n // blocks) if n > 1 else 0 for n, stride, blocks in own)
