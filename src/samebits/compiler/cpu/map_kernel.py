"""The loops around a graph on the CPU.

For each tile, a kernel prepares the parameters of its groups a vector at a time, into tables on
the stack, and then runs along its rows. A graph that measures does both twice.

Where a tile's parameters rule a shortcut out, the tile goes through a plainer copy of the loops.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from samebits.compiler.cpu.bundles import BUNDLE, folded, rows_in_a_step
from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.memory import STREAMING, Items, Span
from samebits.compiler.cpu.operands import Operands, Table
from samebits.compiler.cpu.spans import STEP, spans
from samebits.compiler.cpu.x86 import HostLowering
from samebits.compiler.ir import Function, Reg, Variable
from samebits.compiler.lowering import Lowering, first_lanes, shuffle, splat
from samebits.compiler.map.position import Tile
from samebits.compiler.map.tiling import LANES
from samebits.compiler.problem import is_packed
from samebits.compiler.rewrites import rewritten
from samebits.formula.graph import Graph, hoisted, without_shortcuts
from samebits.formula.op import Op
from samebits.formula.value import Level, Value


class KernelSpec(NamedTuple):
    """All that a kernel is specialised on."""

    graph: Graph
    by_column: bool
    strided: tuple[bool, ...]  # for each input, then each output
    bundled_length: int  # of short rows that are taken several to a vector; otherwise 0
    prefetches: bool  # the inputs come from beyond the cache
    streams: bool  # the first output bypasses the cache

    def ir(self, name: str, isa: Isa) -> str:
        writer = _Writer(name, self, isa)
        return "\n".join(map(str, [writer.code, *writer.operands.movers.values(), STREAMING]))


def can_shift_lanes(graph: Graph) -> bool:
    """Whether a row may start in any lane. That would reorder a sum, or split a packed byte."""
    return not graph.has_totals and not any(map(is_packed, graph.inputs + graph.outputs))


class _Pass(NamedTuple):
    """One visit to a tile's elements."""

    outputs: dict[int, Value]  # by slot
    totals: dict[Value, Table]  # for each reduction
    is_usual: bool = True

    @property
    def reads(self) -> Graph:
        return Graph((*self.outputs.values(), *(reduction.args[0] for reduction in self.totals)))


class _Writer:
    def __init__(self, name: str, spec: KernelSpec, isa: Isa) -> None:
        self.spec, self.isa, graph = spec, isa, spec.graph
        self.code = code = Function(name, "i64", "ptr", "ptr", "i64", "i64")
        record, buffers, first_tile, end_tile = code.args
        self.operands = Operands(record, buffers, graph, spec.strided, isa)
        self.tables: dict[Value, Table] = {}
        self.failed = Variable(code.literal(0))

        quick, conditions = rewritten(graph, has_fma=isa.has_fma, packs=isa.has("avx2"))
        self.quick = dict(enumerate(quick.outputs, len(graph.inputs)))
        graph = without_shortcuts(graph)
        exact = dict(enumerate(graph.outputs, len(spec.graph.inputs)))
        per_group = {slot: value for slot, value in exact.items() if value.level < Level.ELEMENT}
        first = {s: v for s, v in exact.items() if s not in per_group and not v.passes}
        second = {s: v for s, v in exact.items() if s not in per_group and s not in first}

        once = self.lowering(1, {}, self.operands.load_uniform)
        steps = Graph((*graph.outputs, *quick.outputs, *conditions), graph.checks).steps
        self.uniforms = {step: once[step] for step in steps if step.level == Level.UNIFORM}
        with code.range(first_tile, end_tile) as number:
            self.tile = Tile(number, self.operands.sizes, spec.by_column)
            totals = {
                reduction: Table(code, reduction.type, spec.by_column)
                for reduction in graph.reductions
            }
            self.run(_Pass(first, totals), [c for c in conditions if not c.passes], {}, ())
            self.tables |= totals
            self.run(_Pass(second, {}), conditions, per_group, graph.checks)
        if spec.streams:
            code.do("fence seq_cst")
        code.finish(self.failed.get())

    def lowering(
        self,
        lanes: int,
        scalars: Mapping[Value, Reg],
        fetch: Callable[[Value], Reg | None] = lambda value: None,
    ) -> Lowering:
        return HostLowering(self.code, lanes, scalars, fetch, self.isa)

    def run(
        self,
        exact: _Pass,
        conditions: Sequence[Value],
        per_group: Mapping[int, Value],
        checks: Sequence[Value],
    ) -> None:
        quick = exact._replace(outputs={slot: self.quick[slot] for slot in exact.outputs})
        conditions = conditions if exact.outputs else ()
        allowed = self.prepare_groups(quick, conditions, per_group, checks)
        if not quick.reads.outputs:
            return
        plain = self.run_by_column if self.spec.by_column else self.run_by_row
        visit = self.run_by_bundle if self.spec.bundled_length else plain
        if self.spec.bundled_length:
            allowed &= (self.tile.rows & BUNDLE - 1).equals(0)
        elif not conditions:
            visit(quick)
            return
        shared = dict(self.tables)
        for is_allowed in self.code.branches(allowed, likely=True):
            if is_allowed:
                visit(quick)
            else:
                self.prepare_groups(exact, (), {}, ())
                plain(exact._replace(is_usual=False))
        self.tables = shared

    def prepare_groups(
        self,
        visit: _Pass,
        conditions: Sequence[Value],
        outputs: Mapping[int, Value],
        checks: Sequence[Value],
    ) -> Reg:
        """Fills the tables that a visit reads. Gives whether the conditions hold in every group."""
        tile, allowed = self.tile, Variable(self.code.literal("true", "i1"))
        missing = (value for value in hoisted(visit.reads.outputs) if value not in self.tables)
        tables = {value: Table(self.code, value.type, self.spec.by_column) for value in missing}
        for condition in filter(self.uniforms.__contains__, conditions):
            allowed.set(allowed.get() & self.uniforms[condition])
        conditions = [condition for condition in conditions if condition not in self.uniforms]
        if not (tables or conditions or outputs or checks):
            return allowed.get()
        with self.code.range(0, tile.groups, LANES) as start:
            count = (tile.groups - start).at_most(LANES)
            span = Span(start, LANES, count)

            def fetch(value: Value) -> Reg | None:
                if value in self.tables:
                    return self.tables[value].load(start, LANES)
                if value.op is not Op.INPUT:
                    return None
                return self.operands.items(self.operands.slot(value), tile.first_group).load(span)

            def holds(value: Value) -> Reg:
                return (
                    (lowering[~value] & first_lanes(count, LANES))
                    .to("bitcast", f"i{LANES}")
                    .equals(0)
                )

            lowering = self.lowering(LANES, self.uniforms, fetch)
            for value, table in tables.items():
                table.store(start, LANES, lowering[value])
            results = {slot: lowering[value] for slot, value in outputs.items()}
            for index, check in enumerate(checks):
                bit = self.operands.check_bit(index)
                self.failed.set(self.failed.get() | holds(check).choose(self.code.literal(0), bit))
            for condition in conditions:
                allowed.set(allowed.get() & holds(condition))
            for slot, result in results.items():
                self.operands.items(slot, tile.first_result).store(span, result)
        self.tables |= tables
        return allowed.get()

    def run_by_row(self, visit: _Pass) -> None:
        totals = visit.totals
        narrow, uniforms = self.lowering(LANES, {}), _splats(self.uniforms)
        with self.code.range(0, self.tile.rows) as row:
            own = {value: self.tables[value].load(row, 1) for value in hoisted(visit.reads.outputs)}
            vectors = {lanes: uniforms[lanes] | splats for lanes, splats in _splats(own).items()}
            running = {reduction: Variable(narrow.identity(reduction)) for reduction in totals}
            for span, lowering in self.along(row, visit, self.uniforms | own, vectors):
                for reduction, so_far in running.items():
                    so_far.set(
                        _taken_in(
                            reduction,
                            lowering.terms(reduction, span.count),
                            span.lanes,
                            so_far.get(),
                            narrow,
                        )
                    )
            for reduction, so_far in running.items():
                totals[reduction].store(row, 1, narrow.fold_lanes(reduction, so_far.get(), LANES))

    def run_by_bundle(self, visit: _Pass) -> None:
        length = self.spec.bundled_length
        count = BUNDLE if visit.totals else rows_in_a_step(length)
        lanes = count * length
        uniforms = _splats(self.uniforms, [lanes])[lanes]
        rows = [lane // length for lane in range(lanes)]
        with self.code.range(0, self.tile.rows, count) as row:
            own = {
                value: shuffle(self.tables[value].load(row, count), value.type, rows)
                for value in hoisted(visit.reads.outputs)
            }
            for _, lowering in self.along(
                row, visit, self.uniforms, {lanes: uniforms | own}, lanes
            ):
                for reduction, table in visit.totals.items():
                    table.store(row, count, folded(lowering, reduction, length))

    def run_by_column(self, visit: _Pass) -> None:
        totals = visit.totals
        for reduction, table in totals.items():
            with self.code.range(0, self.tile.columns + LANES, LANES) as start:
                table.store(start, LANES, self.lowering(LANES, {}).identity(reduction))
        vectors = _splats(self.uniforms)
        with self.code.range(0, self.tile.rows) as row:
            for span, lowering in self.along(row, visit, self.uniforms, vectors):
                for reduction, table in totals.items():
                    terms, so_far = (
                        lowering.terms(reduction, span.count),
                        table.load(span.start, span.lanes),
                    )
                    table.store(span.start, span.lanes, lowering.combine(reduction, terms, so_far))

    def along(
        self,
        row: Reg,
        visit: _Pass,
        scalars: Mapping[Value, Reg],
        vectors: Mapping[int, Mapping[Value, Reg]],
        bundle: int = 0,
    ) -> Iterator[tuple[Span, Lowering]]:
        """Computes and stores one row, or a bundle of so many elements.

        Yields inside each loop, for the caller to reduce.
        """
        operands, (start, length) = self.operands, self.tile.run(row)
        inputs = [value for value in visit.reads.inputs if value.level == Level.ELEMENT]
        sources = {value: operands.row(operands.slot(value), start, length) for value in inputs}
        targets = {slot: operands.row(slot, start, length) for slot in visit.outputs}
        streamed: Items | None = (
            targets.get(len(self.spec.graph.inputs)) if self.spec.streams else None
        )

        only = [Span(self.code.literal(0), bundle)] if bundle else []
        for span in only or spans(
            length, visit.is_usual, streamed, can_shift_lanes(self.spec.graph)
        ):

            def fetch(value: Value, span: Span = span) -> Reg | None:
                return (
                    self.tables[value].load(span.start, span.lanes)
                    if value in self.tables
                    else None
                )

            is_main = span.count is None
            for source in sources.values() if self.spec.prefetches and is_main else ():
                source.prefetch(span)
            lowering = self.lowering(span.lanes, scalars, fetch)
            lowering.known |= vectors[span.lanes]
            lowering.known |= {value: source.load(span) for value, source in sources.items()}
            results = {slot: lowering[v] for slot, v in visit.outputs.items()}
            yield span, lowering
            # Stores come last, because an output may be the very memory of an input.
            for slot, target in targets.items():
                target.store(span, results[slot], streaming=is_main and target is streamed)

        for slot, target in targets.items():
            operands.finish_row(slot, start, length, target)


def _splats(
    scalars: Mapping[Value, Reg], widths: Iterable[int] = (LANES, STEP)
) -> dict[int, dict[Value, Reg]]:
    """By lane count. LLVM would not move these out of the loops by itself."""
    varying = {value: scalar for value, scalar in scalars.items() if value.op is not Op.CONSTANT}
    return {n: {value: splat(scalar, n) for value, scalar in varying.items()} for n in widths}


def _taken_in(reduction: Value, terms: Reg, lanes: int, so_far: Reg, narrow: Lowering) -> Reg:
    """A sum must take its vectors in turn. Extremes need not wait for those before them."""
    in_turn = reduction.op is Op.TOTAL or lanes == LANES
    result = so_far if in_turn else narrow.identity(reduction)
    for start in range(0, lanes, LANES):
        result = narrow.combine(
            reduction, shuffle(terms, reduction.type, range(start, start + LANES)), result
        )
    return result if in_turn else narrow.combine(reduction, result, so_far)
