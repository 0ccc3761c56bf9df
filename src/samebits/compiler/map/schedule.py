"""Turns a problem into stages, each of which is one kernel over one tiling.

A kernel makes one round of reductions, over groups that a tile holds, and can use them at once.
Most problems are a single stage. Whatever else must be known first is computed by earlier stages
into scratch memory, and the rest of the graph then reads it as an input.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from samebits.compiler.map.tiling import LANES, SUM_LENGTH, Tiling, spreading, tile
from samebits.compiler.problem import Layout, Problem, Walk, is_packed
from samebits.formula.graph import Graph, steps_to, substitute
from samebits.formula.primitives import cast, repeat
from samebits.formula.types import PACKED_BITS, U8
from samebits.formula.value import Level, Value, argument, node


class Place(NamedTuple):
    """Buffers are numbered: the operands, then the results, then scratch memory."""

    buffer: int
    walk: Walk | None = None


class Check(NamedTuple):
    number: int  # among the problem's


Results: TypeAlias = list[tuple[Value, Place | Check]]


class Stage(NamedTuple):
    graph: Graph
    tiling: Tiling
    places: tuple[Place, ...]  # of the graph's inputs, then of its outputs
    checks: tuple[Check, ...]
    revisits: bool = False  # an earlier stage read the same elements


@dataclass(frozen=True)
class Schedule:
    stages: tuple[Stage, ...]
    scratch_offsets: tuple[int, ...]
    scratch_bytes: int


def schedule(problem: Problem, *, thread_run: int | None = None) -> Schedule:
    """A target with thousands of threads gives `thread_run`, the longest row of a tile."""
    planner, graph = _Planner(problem, thread_run), problem.graph
    ends = zip(graph.outputs, problem.results, strict=True)
    results: Results = [
        (value, Place(buffer, problem.walk(value, spec)))
        for buffer, (value, spec) in enumerate(ends, len(problem.specs))
    ]
    planner.plan_tensor(results + [(check, Check(n)) for n, check in enumerate(graph.checks)])
    *offsets, size = accumulate((-(-size // 64) * 64 for size in planner.scratch), initial=0)
    return Schedule(tuple(planner.stages), tuple(offsets), size)


class _Planner:
    def __init__(self, problem: Problem, thread_run: int | None) -> None:
        self.layouts, self.groups = problem.layouts, problem.layouts[-1].groups
        self.first_scratch = len(problem.specs) + len(problem.results)
        self.thread_run = thread_run
        self.stages: list[Stage] = []
        self.scratch: list[int] = []
        self.sources: dict[Value, Place] = {}
        for index, (value, spec) in enumerate(zip(problem.arguments, problem.specs, strict=True)):
            self.sources[value] = place = Place(index, problem.walk(value, spec))
            if place.walk and value.level == Level.GROUP:
                self.sources[value] = self.gathered(value, place)

    def plan_tensor(self, results: Results) -> None:
        """Reductions over the whole tensor come first, the innermost of them before the others."""
        while wanted := [r for r in _graph(results).reductions if r.level == Level.UNIFORM]:
            first = [r for r in wanted if r.passes == min(other.passes for other in wanted)]
            direct = [r for r in first if r.args[0].level == Level.ELEMENT]
            direct = [r for r in direct if not Graph(r.args).has_groups]
            by_group = {r: _of_each_group(r) for r in first if r not in direct}
            stores, terms = self.stored(by_group.values(), self.groups, Level.ELEMENT)
            beside = [r for r in results if by_group and not _depends_on(r[0], wanted)]
            self.plan_groups(beside + stores)
            known = self.reduced({r: r.args[0] for r in direct}, Layout(1, 1, self.layouts[0].size))
            parts = {reduction: terms[term] for reduction, term in by_group.items()}
            known |= self.reduced(parts, Layout(1, 1, self.groups))
            results = _rewritten([result for result in results if result not in beside], known)
        self.plan_groups(results)

    def plan_groups(self, results: Results) -> None:
        """A block over two axes is several blocks over one, which kernels can work with."""
        uniform = [(repeat(v, Level.GROUP), to) for v, to in results if v.level == Level.UNIFORM]
        self.plan(uniform, Layout(1, 1, 1))
        results = [result for result in results if result[0].level > Level.UNIFORM]
        if len(self.layouts) == 1:
            self.plan_rounds(results, self.layouts[0])
            return
        fine, coarse = self.layouts
        while first := [r for r in _graph(results).reductions if r.passes == 1]:
            stores, partials = self.stored(first, fine.groups, Level.ELEMENT)
            self.plan(self.spread(stores, coarse), fine)
            results = _rewritten(results, self.reduced(partials, coarse))
        self.plan([result for result in results if result[0].level < Level.ELEMENT], coarse)
        elements = [result for result in results if result[0].level == Level.ELEMENT]
        self.plan(self.spread(elements, coarse), fine)

    def plan_rounds(self, results: Results, layout: Layout) -> None:
        while later := [result for result in results if result[0].passes > 1]:
            now = [result for result in results if result not in later]
            stores, known = self.stored(_first_round(later), layout.groups, Level.GROUP, now)
            self.plan(now + stores, layout)
            results = _rewritten(later, known)
        self.plan(results, layout)

    def plan(self, results: Results, layout: Layout) -> None:
        """For one round. A tile that holds whole groups is measured, then used while in cache."""
        # What needs no element runs first, so that a refused parameter leaves `out` untouched.
        early = [r for r in results if r[0].level < Level.ELEMENT and not r[0].passes]
        self.emit(early, tile(Layout(1, layout.groups, 1), reduces=False))
        if not (results := [result for result in results if result not in early]):
            return
        graph = _graph(results)
        places = [self.sources[value] for value in graph.inputs] + _places(results)
        run = None if graph.has_totals else self.thread_run
        bounded = graph.has_totals or any(place.walk for place in places)
        tiling = tile(
            layout if graph.has_groups else _ungrouped(layout.size, graph, places),
            reduces=bool(graph.reductions),
            longest_run=run or (SUM_LENGTH if bounded else None),
            narrow=run is not None,
        )
        if graph.reductions and not tiling.holds_whole_groups:
            self.split(results, layout, tiling)
        else:
            self.emit(results, tiling)

    def split(self, results: Results, layout: Layout, tiling: Tiling) -> None:
        """Reduce each tile; combine the partial results; then do what was waiting for them."""
        reductions = _graph(results).reductions
        stores, partials = self.stored(reductions, tiling.partials.size, Level.ELEMENT)
        self.emit([result for result in results if not result[0].passes] + stores, tiling)
        waiting = [r for r in results if r[0].level == Level.ELEMENT and r[0].passes]
        finished = [result for result in results if result[0].level == Level.GROUP]
        stores, known = self.stored(_first_round(waiting), layout.groups, Level.GROUP, finished)
        combined = {reduction: _like(reduction, part) for reduction, part in partials.items()}
        self.plan(_rewritten(finished + stores, combined), tiling.partials)
        done = len(self.stages)
        self.plan(_rewritten(waiting, known), layout)
        self.stages[done:] = (stage._replace(revisits=True) for stage in self.stages[done:])

    def emit(self, results: Results, tiling: Tiling) -> None:
        if not results:
            return
        size, results = tiling.slabs * tiling.extent, list(results)
        packing: Results = []
        for index, (value, place) in enumerate(results):
            if is_packed(value) and not tiling.rows_start_on(8):
                (results[index],), unpacked = self.stored([value], size, Level.ELEMENT)
                packing.append((unpacked[value], place))
        if tiling.spread:
            results = self.spread(results, tiling.spread, spreading(tiling.spread))
        checks = [(value, to) for value, to in results if isinstance(to, Check)]
        outputs = tuple(value for value, to in results if isinstance(to, Place))
        graph = Graph(outputs, tuple(value for value, _ in checks))
        places = (*(self.sources[value] for value in graph.inputs), *_places(results))
        self.stages.append(Stage(graph, tiling, places, tuple(check for _, check in checks)))
        self.plan(packing, Layout(1, 1, size))

    def reduced(self, terms: Mapping[Value, Value], layout: Layout) -> dict[Value, Value]:
        """Inputs that stand for reductions, once each has been made of the given terms."""
        known: dict[Value, Value] = {}
        results: Results = []
        for reduction, own in terms.items():
            stores, readers = self.stored([_like(reduction, own)], layout.groups, reduction.level)
            results, (known[reduction],) = results + stores, readers.values()
        self.plan(results, layout)
        return known

    def spread(self, results: Results, over: Layout, tiling: Tiling | None = None) -> Results:
        """The results, reading copies of their groups' inputs that have a value for each member."""
        inputs = [value for value in _graph(results).inputs if value.level == Level.GROUP]
        repeated = [repeat(value, Level.ELEMENT) for value in inputs]
        stores, copies = self.stored(repeated, over.size, Level.GROUP)
        self.emit(stores, tiling or tile(over, reduces=False))
        return _rewritten(results, dict(zip(inputs, copies.values(), strict=True)))

    def gathered(self, value: Value, place: Place) -> Place:
        """A dense copy of parameters that have gaps, or another order than the elements."""
        source = argument("source", value.type, Level.ELEMENT)
        self.sources[source] = place
        stores, copies = self.stored([source], self.groups, Level.GROUP)
        self.plan(stores, Layout(1, 1, self.groups))
        return self.sources[copies[source]]

    def stored(
        self, values: Iterable[Value], count: int, level: Level, results: Results | None = None
    ) -> tuple[Results, dict[Value, Value]]:
        """Results that keep the values in scratch memory, and what reads each back at `level`.

        One that is among `results` is read from there.
        """
        stores: Results = []
        readers, written = {}, {v: to for v, to in results or () if isinstance(to, Place)}
        for value in dict.fromkeys(values):
            kept = cast(value, U8) if value.type in PACKED_BITS else value
            if not (place := written.get(kept)):
                place = Place(self.first_scratch + len(self.scratch))
                self.scratch.append(kept.type.itemsize * count)
                stores.append((kept, place))
            reader = argument(f"buffer {place.buffer}", kept.type, level)
            self.sources[reader], readers[value] = place, cast(reader, value.type)
        return stores, readers


def _graph(results: Results) -> Graph:
    return Graph(tuple(value for value, _ in results))


def _places(results: Results) -> list[Place]:
    return [to for _, to in results if isinstance(to, Place)]


def _rewritten(results: Results, changes: Mapping[Value, Value]) -> Results:
    values = substitute((value for value, _ in results), changes)
    return [(value, to) for value, (_, to) in zip(values, results, strict=True)]


def _depends_on(value: Value, others: Sequence[Value]) -> bool:
    return any(step in others for step in steps_to([value]))


def _like(reduction: Value, terms: Value) -> Value:
    return node(reduction.op, reduction.type, terms, level=Level.GROUP)


def _of_each_group(reduction: Value) -> Value:
    (terms,) = reduction.args
    return _like(reduction, terms) if terms.level == Level.ELEMENT else repeat(terms, Level.GROUP)


def _first_round(results: Results) -> list[Value]:
    """The per-group values behind the results that are known after one round."""

    def is_known(value: Value) -> bool:
        return value.level < Level.ELEMENT and value.passes <= 1

    steps = steps_to((value for value, _ in results), stop=is_known)
    return [value for value in steps if is_known(value) and value.passes]


def _ungrouped(size: int, graph: Graph, places: Sequence[Place]) -> Layout:
    """One row; or, for an array with gaps, a row for each line, which can be read where it is."""
    line = next((place.walk[0][0] for place in places if place.walk), size)
    if line < 4 * LANES or any(map(is_packed, graph.inputs + graph.outputs)):
        line = size
    return Layout(1, size // max(line, 1), line) if size else Layout(1, 1, 0)
