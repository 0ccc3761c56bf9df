"""Turns a problem into stages, each of which is one kernel over one tiling.

Most problems are a single stage. More are needed where a group is too large for a tile, since
its partial results must then be combined before anything can use them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from samebits.formula.graph import Graph, hoisted, passes_before, substitute
from samebits.formula.primitives import cast, repeat
from samebits.formula.types import BOOL, U8
from samebits.formula.value import Level, Value, argument, node
from samebits.targets.problem import Layout, Problem, Walk, is_packed
from samebits.targets.tiling import LANES, MAX_TILE_ROWS, SUM_LENGTH, Tiling, tile


class Place(NamedTuple):
    """Buffers are numbered: the operands, then the results, then scratch memory."""

    buffer: int
    walk: Walk | None = None


Sources: TypeAlias = Mapping[Value, Place]
Results: TypeAlias = Sequence[tuple[Value, Place]]


class Stage(NamedTuple):
    graph: Graph
    tiling: Tiling
    places: tuple[Place, ...]  # of the graph's inputs, then of its outputs
    first_check: int  # where this stage's checks stand among the problem's
    revisits: bool = False  # an earlier stage read the same elements


@dataclass(frozen=True)
class Schedule:
    stages: tuple[Stage, ...]
    scratch_offsets: tuple[int, ...]
    scratch_bytes: int


def schedule(problem: Problem, *, thread_run: int | None = None) -> Schedule:
    """A tile that holds whole groups is measured and then used while it is in cache.

    A target with thousands of threads gives `thread_run`, the longest row of a tile.
    """
    graph, count = problem.graph, len(problem.specs)
    planner = _Planner(count + len(graph.outputs), thread_run)
    sources = {}
    for index, (value, spec) in enumerate(zip(problem.arguments, problem.specs, strict=True)):
        place = Place(index, problem.walk(value, spec))
        if place.walk and value.level == Level.GROUP:
            place = planner.gather(value, place, problem.layout.groups)
        sources[value] = place
    results = [
        (value, Place(count + index, problem.walk(value, spec)))
        for index, (value, spec) in enumerate(zip(graph.outputs, problem.results, strict=True))
    ]
    planner.plan(results, graph.checks, sources, problem.layout)
    *offsets, size = accumulate((-(-size // 64) * 64 for size in planner.scratch), initial=0)
    return Schedule(tuple(planner.stages), tuple(offsets), size)


class _Planner:
    def __init__(self, first_scratch: int, thread_run: int | None) -> None:
        self.first_scratch = first_scratch
        self.thread_run = thread_run
        self.stages: list[Stage] = []
        self.scratch: list[int] = []
        self.checks_done = 0

    def plan(
        self, results: Results, checks: tuple[Value, ...], sources: Sources, layout: Layout
    ) -> None:
        # What needs no element runs first, so that a refused parameter leaves `out` untouched.
        early = [result for result in results if _needs_no_element(result[0])]
        early_checks = tuple(filter(_needs_no_element, checks))
        if early or early_checks:
            per_group = tile(Layout(1, layout.groups, 1), reduces=False)
            self.emit(early, early_checks, sources, per_group)
        results = [result for result in results if result not in early]
        checks = tuple(check for check in checks if check not in early_checks)
        if not results:
            return

        graph = Graph(tuple(value for value, _ in results), checks)
        places = [sources[value] for value in graph.inputs] + [place for _, place in results]
        run = None if graph.has_totals else self.thread_run
        bounded = graph.has_totals or any(place.walk for place in places)
        tiling = tile(
            layout if graph.has_groups else _ungrouped(layout.size, graph, places),
            reduces=bool(graph.reductions),
            longest_run=run or (SUM_LENGTH if bounded else None),
            narrow=run is not None,
        )
        if graph.reductions and not tiling.holds_whole_groups:
            self.split(results, graph, sources, layout, tiling)
        else:
            self.emit(results, checks, sources, tiling)

    def split(
        self, results: Results, graph: Graph, sources: Sources, layout: Layout, tiling: Tiling
    ) -> None:
        """Reduce each tile; combine the partial results; then do what was waiting for them."""
        partials = [(r, self.allocate(r, tiling.partials.size)) for r in graph.reductions]
        at_once = [result for result in results if not passes_before(result[0])]
        self.emit(at_once + partials, (), sources, tiling)

        waiting = [result for result in results if _is_second_pass(result[0])]
        finished = [result for result in results if result[0].level == Level.GROUP]
        known, stand_ins = dict(sources), {}
        for index, value in enumerate(filter(passes_before, hoisted(v for v, _ in waiting))):
            stored = cast(value, U8) if value.type == BOOL else value
            if stored not in dict(finished):
                finished.append((stored, self.allocate(stored, layout.groups)))
            stand_in = argument(f"measured {index}", stored.type, Level.GROUP)
            known[stand_in], stand_ins[value] = dict(finished)[stored], cast(stand_in, value.type)

        combined = {}
        for index, (reduction, place) in enumerate(partials):
            partial = argument(f"partial {index}", reduction.type, Level.ELEMENT)
            known[partial] = place
            combined[reduction] = node(reduction.op, reduction.type, partial, level=Level.GROUP)
        checks = substitute(graph.checks, combined)
        self.plan(_rewritten(finished, combined), checks, known, tiling.partials)
        done = len(self.stages)
        self.plan(_rewritten(waiting, stand_ins), (), known, layout)
        self.stages[done:] = (stage._replace(revisits=True) for stage in self.stages[done:])

    def emit(
        self, results: Results, checks: tuple[Value, ...], sources: Sources, tiling: Tiling
    ) -> None:
        size = tiling.slabs * tiling.extent
        results, unpacked = list(results), []
        for index, (value, place) in enumerate(results):
            if is_packed(value) and not tiling.rows_start_on(8):
                results[index] = (cast(value, U8), self.allocate(value, size))
                unpacked.append((results[index][1], place))

        graph = Graph(tuple(value for value, _ in results), checks)
        if tiling.spread:
            per_channel = {v: sources[v] for v in graph.inputs if v.level == Level.GROUP}
            sources = {**sources, **self.spread(per_channel, tiling.spread)}
        places = (*(sources[value] for value in graph.inputs), *(place for _, place in results))
        self.stages.append(Stage(graph, tiling, places, self.checks_done))
        self.checks_done += len(checks)

        flags = argument("flags", U8, Level.ELEMENT)
        for source, place in unpacked:
            self.plan([(cast(flags, BOOL), place)], (), {flags: source}, Layout(1, 1, size))

    def spread(self, inputs: Sources, over: Layout) -> Sources:
        """Per-channel inputs, repeated to give one value for each column."""
        copies = {value: self.allocate(value, over.size) for value in inputs}
        outer, channels, inner, _ = over
        tiling = Tiling(True, 1, over.size, outer, channels, outer, channels, False)
        if inner > 1:
            tiling = Tiling(
                False, outer, channels * inner, channels, inner, MAX_TILE_ROWS, inner, False
            )
        if inputs:
            repeated = [(repeat(value, Level.ELEMENT), copy) for value, copy in copies.items()]
            self.emit(repeated, (), inputs, tiling)
        return copies

    def gather(self, value: Value, place: Place, count: int) -> Place:
        """A dense copy of parameters that have gaps, or another order than the elements."""
        source, copy = argument("source", value.type, Level.ELEMENT), self.allocate(value, count)
        self.plan([(source, copy)], (), {source: place}, Layout(1, 1, count))
        return copy

    def allocate(self, like: Value, count: int) -> Place:
        self.scratch.append(like.type.itemsize * count)
        return Place(self.first_scratch + len(self.scratch) - 1)


def _ungrouped(size: int, graph: Graph, places: Sequence[Place]) -> Layout:
    """One row; or, for an array with gaps, a row for each line, which can be read where it is."""
    line = next((place.walk[0][0] for place in places if place.walk), size)
    if line < 4 * LANES or any(map(is_packed, graph.inputs + graph.outputs)):
        line = size
    return Layout(1, size // max(line, 1), line) if size else Layout(1, 1, 0)


def _needs_no_element(value: Value) -> bool:
    return value.level < Level.ELEMENT and not passes_before(value)


def _is_second_pass(value: Value) -> bool:
    return value.level == Level.ELEMENT and passes_before(value) > 0


def _rewritten(results: Results, changes: Mapping[Value, Value]) -> Results:
    values = substitute((value for value, _ in results), changes)
    return [(value, place) for value, (_, place) in zip(values, results, strict=True)]
