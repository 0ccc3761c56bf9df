"""The loops around a graph on the CPU.

For each tile, a kernel prepares the parameters of its groups a vector at a time, into tables on
the stack, and then runs along its rows. A graph that measures does both twice.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from samebits.formula.graph import Graph, hoisted, passes_before
from samebits.formula.types import BOOL, U8
from samebits.formula.value import Level, Value
from samebits.targets.cpu.isa import Isa
from samebits.targets.cpu.memory import STREAMING, Items, Span
from samebits.targets.cpu.records import STAGE, stage_field
from samebits.targets.cpu.strided import mover, mover_name
from samebits.targets.ir import Function, Reg, Variable
from samebits.targets.lowering import Lowering, first_lanes, llvm_type, shuffle
from samebits.targets.packing import byte_offset
from samebits.targets.problem import is_packed
from samebits.targets.tiles import GEOMETRY, Tile
from samebits.targets.tiling import LANES, MAX_TILE_COLUMNS, SUM_LENGTH

STEP = 2 * LANES  # elements in one turn of the main loop


class KernelSpec(NamedTuple):
    """All that a kernel is specialised on."""

    graph: Graph
    by_column: bool
    strided: tuple[bool, ...]  # for each input, then each output
    streams: bool  # the first output bypasses the cache


def kernel_ir(name: str, spec: KernelSpec, isa: Isa) -> str:
    """A module with `name`(stage record, buffers, first tile, end tile) -> failed checks."""
    writer = _Writer(name, spec, isa)
    movers = (str(mover(*kind)) for kind in sorted(writer.movers))
    return "\n".join([str(writer.code), *movers, STREAMING])


def can_shift_lanes(graph: Graph) -> bool:
    """Whether a row may start in any lane. That would reorder a sum, or split a packed byte."""
    return not graph.has_totals and not any(map(is_packed, graph.inputs + graph.outputs))


class _Table:
    """One value for each group of the tile, padded so that whole vectors always fit."""

    def __init__(self, code: Function, value: Value) -> None:
        self.type = value.type
        self.stored = U8 if value.type == BOOL else value.type
        self.address = code.stack(llvm_type(self.stored), MAX_TILE_COLUMNS + STEP)

    def load(self, index: Reg, lanes: int) -> Reg:
        stored = self.address.at(index, llvm_type(self.stored)).load(llvm_type(self.stored, lanes))
        return stored.to("trunc", llvm_type(self.type, lanes))

    def store(self, index: Reg, lanes: int, register: Reg) -> None:
        stored = register.to("zext", llvm_type(self.stored, lanes))
        self.address.at(index, llvm_type(self.stored)).store(stored)


class _Writer:
    def __init__(self, name: str, spec: KernelSpec, isa: Isa) -> None:
        self.spec, self.graph, self.isa = spec, spec.graph, isa
        self.code = code = Function(name, "i64", "ptr", "ptr", "i64", "i64")
        self.record, buffers, first_tile, end_tile = code.args
        graph = spec.graph
        self.values = graph.inputs + graph.outputs
        self.addresses = [
            buffers.word(self.record.word(len(STAGE) + 2 * slot), "ptr")
            for slot in range(len(self.values))
        ]
        self.sizes = {name: stage_field(self.record, name) for name in GEOMETRY}
        self.movers: set[tuple[int, bool]] = set()
        self.tables: dict[Value, _Table] = {}
        self.failed = Variable(code.literal(0))

        once = self.lowering(1, {}, self.load_uniform)
        self.uniforms = {step: once[step] for step in graph.steps if step.level == Level.UNIFORM}
        slots = range(len(graph.inputs), len(self.values))
        per_element = [slot for slot in slots if self.values[slot].level == Level.ELEMENT]
        first = [slot for slot in per_element if not passes_before(self.values[slot])]
        second = [slot for slot in per_element if slot not in first]
        per_group = [slot for slot in slots if slot not in per_element]

        with code.range(first_tile, end_tile) as number:
            self.tile = Tile(number, self.sizes, spec.by_column)
            self.groups_then_elements(first, graph.reductions, [], ())
            self.groups_then_elements(second, (), per_group, graph.checks)
        if spec.streams:
            code.do("fence seq_cst")
        code.finish(self.failed.get())

    def lowering(
        self, lanes: int, scalars: Mapping[Value, Reg], fetch: Callable[[Value], Reg | None]
    ) -> Lowering:
        return Lowering(self.code, lanes, scalars, fetch, self.isa.converts_float16)

    def load_uniform(self, value: Value) -> Reg | None:
        if value.op != "input":
            return None
        return self.addresses[self.values.index(value)].load(llvm_type(value.type))

    def groups_then_elements(
        self,
        slots: Sequence[int],
        reductions: Sequence[Value],
        group_slots: Sequence[int],
        checks: Sequence[Value],
    ) -> None:
        results = [self.values[slot] for slot in slots] + [r.args[0] for r in reductions]
        needed = hoisted(results)
        missing = [value for value in needed if value not in self.tables]
        if missing or group_slots or checks:
            self.prepare_groups(missing, group_slots, checks)
        if not results:
            return
        totals = {reduction: _Table(self.code, reduction) for reduction in reductions}
        run = self.run_by_column if self.spec.by_column else self.run_by_row
        run(slots, Graph(tuple(results)), needed, totals)
        self.tables |= totals

    def prepare_groups(
        self, wanted: Sequence[Value], slots: Sequence[int], checks: Sequence[Value]
    ) -> None:
        tile, tables = self.tile, {value: _Table(self.code, value) for value in wanted}
        with self.code.range(0, tile.groups, LANES) as start:
            count = (tile.groups - start).at_most(LANES)
            span = Span(start, LANES, count)

            def fetch(value: Value) -> Reg | None:
                if value in self.tables:
                    return self.tables[value].load(start, LANES)
                if value.op != "input":
                    return None
                return self.items(self.values.index(value), tile.first_group).load(span)

            lowering = self.lowering(LANES, self.uniforms, fetch)
            for value, table in tables.items():
                table.store(start, LANES, lowering[value])
            for slot in slots:
                self.items(slot, tile.first_result).store(span, lowering[self.values[slot]])
            for bit, check in enumerate(checks):
                broken = (lowering[~check] & first_lanes(count, LANES)).to("bitcast", f"i{LANES}")
                flag = broken.differs(0).choose(self.code.literal(1 << bit), 0)
                self.failed.set(self.failed.get() | flag)
        self.tables |= tables

    def run_by_row(
        self,
        slots: Sequence[int],
        reads: Graph,
        needed: Sequence[Value],
        totals: dict[Value, _Table],
    ) -> None:
        with self.code.range(0, self.tile.rows) as row:
            scalars = self.uniforms | {value: self.tables[value].load(row, 1) for value in needed}
            narrow = self.lowering(LANES, {}, lambda value: None)
            running = {reduction: Variable(narrow.identity(reduction)) for reduction in totals}
            for span, lowering in self.along(row, slots, reads, scalars):
                for reduction, so_far in running.items():
                    terms = lowering.terms(reduction, span.count)
                    # A sum must take its terms in turn. Extremes need not wait for each other.
                    in_turn = reduction.op == "total" or span.lanes == LANES
                    result = so_far.get() if in_turn else narrow.identity(reduction)
                    for start in range(0, span.lanes, LANES):
                        piece = shuffle(terms, reduction.type, range(start, start + LANES))
                        result = narrow.combine(reduction, piece, result)
                    so_far.set(
                        result if in_turn else narrow.combine(reduction, result, so_far.get())
                    )
            for reduction, so_far in running.items():
                totals[reduction].store(row, 1, narrow.fold_lanes(reduction, so_far.get(), LANES))

    def run_by_column(
        self,
        slots: Sequence[int],
        reads: Graph,
        needed: Sequence[Value],
        totals: dict[Value, _Table],
    ) -> None:
        for reduction, table in totals.items():
            with self.code.range(0, self.tile.columns + LANES, LANES) as start:
                empty = self.lowering(LANES, {}, lambda value: None).identity(reduction)
                table.store(start, LANES, empty)
        with self.code.range(0, self.tile.rows) as row:
            for span, lowering in self.along(row, slots, reads, self.uniforms):
                for reduction, table in totals.items():
                    terms = lowering.terms(reduction, span.count)
                    so_far = table.load(span.start, span.lanes)
                    table.store(span.start, span.lanes, lowering.combine(reduction, terms, so_far))

    def along(
        self, row: Reg, slots: Sequence[int], reads: Graph, scalars: Mapping[Value, Reg]
    ) -> Iterator[tuple[Span, Lowering]]:
        """Computes and stores one row. Yields inside each loop, for the caller to reduce."""
        start, length = self.tile.run(row)
        sources = {
            value: self.row(self.values.index(value), start, length)
            for value in reads.inputs
            if value.level == Level.ELEMENT
        }
        targets = {slot: self.row(slot, start, length) for slot in slots}
        streamed = len(self.graph.inputs) if self.spec.streams else None

        for span in self.spans(length, targets.get(streamed) if streamed else None):

            def fetch(value: Value, span: Span = span) -> Reg | None:
                if value in sources:
                    return sources[value].load(span)
                return (
                    self.tables[value].load(span.start, span.lanes)
                    if value in self.tables
                    else None
                )

            lowering = self.lowering(span.lanes, scalars, fetch)
            results = {slot: lowering[self.values[slot]] for slot in slots}
            yield span, lowering
            # Stores come last, because an output may be the very memory of an input.
            for slot, target in targets.items():
                target.store(span, results[slot], streaming=slot == streamed and not span.count)

        for slot, target in targets.items():
            if self.spec.strided[slot]:
                self.move(slot, start, length, target.address)

    def spans(self, length: Reg, streamed: Items | None) -> Iterator[Span]:
        """Yields inside the loop of whole steps, then inside the loop of what is left over."""
        code = self.code
        if streamed is None:
            whole = length & -STEP
            with code.range(0, whole, STEP) as start:
                yield Span(start, STEP)
            with code.range(whole, length, LANES) as start:
                yield Span(start, LANES, (length - start).at_most(LANES))
            return
        # Streaming stores must be aligned, so the leftover loop also runs up to the first of them.
        size = streamed.type.itemsize
        misplaced = streamed.address.to("ptrtoint", "i64") * -1 & min(STEP * size, 64) - 1
        reachable = (misplaced % size if can_shift_lanes(self.graph) else misplaced).equals(0)
        head = reachable.choose(misplaced // size, length).at_most(length)
        tail = head + (length - head & -STEP)
        with code.range(head, tail, STEP) as start:
            yield Span(start, STEP)
        position = Variable(code.literal(0))
        with code.loop() as leave_if:
            start = position.get().equals(head).choose(tail, position.get())
            leave_if(start >= length)
            count = ((start < head).choose(head, length) - start).at_most(LANES)
            yield Span(start, LANES, count)
            position.set(start + count)

    def items(self, slot: int, start: Reg, readable: Reg | None = None) -> Items:
        type = self.values[slot].type
        return Items(self.addresses[slot].at(byte_offset(start, type)), type, self.isa, readable)

    def row(self, slot: int, start: Reg, length: Reg) -> Items:
        if not self.spec.strided[slot]:
            return self.items(slot, start, self.sizes["slabs"] * self.sizes["extent"] - start)
        type = self.values[slot].type
        buffer = self.code.stack(llvm_type(type), SUM_LENGTH)
        if slot < len(self.graph.inputs):
            buffer = self.move(slot, start, length, buffer)
        return Items(buffer, type, self.isa, length)

    def move(self, slot: int, start: Reg, length: Reg, buffer: Reg) -> Reg:
        kind = (self.values[slot].type.itemsize, slot < len(self.graph.inputs))
        self.movers.add(kind)
        walk = self.record.word(len(STAGE) + 2 * slot + 1, "ptr")
        array = self.addresses[slot]
        return self.code.call("ptr", mover_name(*kind), walk, array, start, length, buffer)
