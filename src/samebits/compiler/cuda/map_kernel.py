"""The loops around a graph on the GPU.

By row, a team of neighbouring threads takes a tile of one row, a vector each in turn, and combines
its reductions. By column, one thread takes a vector of columns down a tile's rows.
Either way a thread keeps its groups, so their parameters are prepared once, in registers.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from samebits.compiler.cuda.memory import GLOBAL, Memory
from samebits.compiler.cuda.team import BLOCK, SHARED_MEMORY, Team, special_register
from samebits.compiler.ir import Function, Reg, Variable
from samebits.compiler.lowering import Lowering, llvm_type
from samebits.compiler.map.position import GEOMETRY, Tile
from samebits.compiler.problem import is_packed
from samebits.formula.graph import Graph, usual_steps
from samebits.formula.op import Op
from samebits.formula.value import Level, Value

NAME = "samebits"

# Without this the assembler saves registers, by putting loads off until their values are needed.
FREE_REGISTERS = f'"nvvm.maxntid"="{BLOCK}" "nvvm.minctasm"="1"'

# The kernel's one parameter. Each input and output follows, as its address or value and its walk.
HEADER = ("tiles", "team_bits", "backwards", *GEOMETRY)


class KernelSpec(NamedTuple):
    """All that a kernel is specialised on. The tuples cover the inputs, then the outputs."""

    graph: Graph
    by_column: bool
    by_value: tuple[bool, ...]
    walk_axes: tuple[int, ...]
    aligned: bool
    lanes: int
    batch: int

    def ir(self) -> str:
        return SHARED_MEMORY + str(_Writer(self).code)


def _early(graph: Graph, level: Level) -> list[Value]:
    """What is known before the loop. Where a shortcut fails, the rest is worked out on the spot."""
    sources = (*graph.inputs, *graph.reductions)
    return [value for value in (*sources, *usual_steps(graph.outputs)) if value.level == level]


def _idle(reductions: Sequence[Value]) -> Value | None:
    """A switch that makes every term of these extremes NaN, so that nothing need be read."""
    (terms, *others), sums = {r.args[0] for r in reductions}, Graph(tuple(reductions)).has_totals
    if others or sums or terms.op is not Op.BRANCH or terms.args[0].level != Level.UNIFORM:
        return None
    switch, chosen, _ = terms.args
    return switch if chosen.op is Op.CONSTANT and math.isnan(chosen.number) else None


class _Writer:
    def __init__(self, spec: KernelSpec) -> None:
        self.spec, graph = spec, spec.graph
        self.values, self.lanes = graph.inputs + graph.outputs, spec.lanes
        length = len(HEADER) + sum(1 + 2 * axes for axes in spec.walk_axes)
        needs_many = bool(graph.reductions) or any(map(is_packed, self.values))
        self.code = code = Function(
            NAME,
            "void",
            f"ptr byval([{length} x i64])",
            prefix="ptx_kernel",
            attributes=FREE_REGISTERS * needs_many,
        )
        words = (code.literal(code.args[0].name, "ptr").word(index) for index in range(length))
        header = {name: next(words) for name in HEADER}
        self.words = [[next(words) for _ in range(1 + 2 * axes)] for axes in spec.walk_axes]

        block, size, thread = (special_register(code, name) for name in ("ctaid", "ntid", "tid"))
        self.team = Team(code.literal(1) << header["team_bits"], thread)
        number = (block * size + thread).apply("lshr", header["team_bits"])
        with code.when(number >= header["tiles"]):
            code.finish()
        number = header["backwards"].differs(0).choose(header["tiles"] - 1 - number, number)
        self.tile = Tile(number, header, spec.by_column)

        once = Lowering(code, 1, {}, self.load_uniform)
        self.uniforms = {step: once[step] for step in _early(graph, Level.UNIFORM)}
        self.group_lanes = self.lanes if spec.by_column else 1
        self.groups = Lowering(code, self.group_lanes, self.uniforms, self.load_group)

        slots = range(len(graph.inputs), len(self.values))
        per_element = [slot for slot in slots if self.values[slot].level == Level.ELEMENT]
        self.run([slot for slot in per_element if not self.values[slot].passes], graph.reductions)
        self.run([slot for slot in per_element if self.values[slot].passes], ())
        results = {
            slot: self.groups[self.values[slot]] for slot in slots if slot not in per_element
        }
        with code.when(self.team.member.equals(0)):
            for slot, result in results.items():
                self.array(slot).store(self.tile.first_result, self.tile.groups, result)
        code.finish()

    def array(self, slot: int) -> Memory:
        value, (address, *walk) = self.values[slot], self.words[slot]
        pointer = address.to("inttoptr", GLOBAL)
        if value.level == Level.ELEMENT:
            return Memory(pointer, value.type, self.lanes, self.spec.aligned, walk)
        return Memory(pointer, value.type, self.group_lanes if value.level == Level.GROUP else 1)

    def load_uniform(self, value: Value) -> Reg | None:
        if value.op is not Op.INPUT:
            return None
        slot = self.values.index(value)
        if not self.spec.by_value[slot]:
            return self.array(slot).load(self.code.literal(0))
        bits = self.words[slot][0].to("trunc", f"i{8 * value.type.itemsize}")
        return bits.to("bitcast", llvm_type(value.type))

    def load_group(self, value: Value) -> Reg | None:
        if value.op is not Op.INPUT:
            return None
        return self.array(self.values.index(value)).load(self.tile.first_group, self.tile.groups)

    def run(self, slots: Sequence[int], reductions: Sequence[Value]) -> None:
        """One pass over this thread's elements."""
        reads = Graph((*(self.values[slot] for slot in slots), *(r.args[0] for r in reductions)))
        if not reads.outputs:
            return
        prepared = {value: self.groups[value] for value in _early(reads, Level.GROUP)}
        scalars, vectors = (
            (self.uniforms, prepared) if self.spec.by_column else (self.uniforms | prepared, {})
        )
        sources = [value for value in reads.inputs if value.level == Level.ELEMENT]
        wide = Lowering(self.code, self.lanes, {}, lambda value: None)
        running = {reduction: Variable(wide.identity(reduction)) for reduction in reductions}

        idle = None if slots else _idle(reductions)
        for batch in self.batches(self.uniforms[idle] if idle is not None else None):
            loaded = [
                {value: self.array(self.values.index(value)).load(*span[:2]) for value in sources}
                for span in batch
            ]
            # Otherwise LLVM moves each load down to its first use, and they wait in turn.
            self.code.do('call void asm sideeffect "", "~{memory}"()')
            for (start, count, exists), elements in zip(batch, loaded, strict=True):
                lowering = Lowering(self.code, self.lanes, scalars, (vectors | elements).get)
                for reduction, so_far in running.items():
                    terms = lowering.terms(reduction, count)
                    taken_in = lowering.combine(reduction, terms, so_far.get())
                    is_sum = reduction.op is Op.TOTAL
                    so_far.set(exists.choose(taken_in, so_far.get()) if is_sum else taken_in)
                with self.code.when(exists):
                    for slot in slots:
                        self.array(slot).store(start, count, lowering[self.values[slot]])

        for reduction, so_far in running.items():
            own = so_far.get()
            result = own if self.spec.by_column else self.team.combined(reduction, own, wide)
            self.groups.known[reduction] = result

    def batches(self, idle: Reg | None) -> Iterator[list[tuple[Reg, Reg | None, Reg]]]:
        """Yields inside a loop over several whole vectors at once, then in one over the rest.

        Each is its start, its count and whether it exists. One that does not repeats the first.
        """
        code, always = self.code, self.code.literal("true", "i1")
        first, stride, end, width = self.vectors()
        end = idle.choose(first, end) if idle else end
        start = Variable(first)
        if not any(self.spec.walk_axes):
            last_whole = (width >= self.lanes).choose(end - self.lanes, -1)
            with code.range(first, last_whole + 1, stride * self.spec.batch) as at:
                later = [at + stride * ahead for ahead in range(1, self.spec.batch)]
                batch = [(at, always), *((own, own <= last_whole) for own in later)]
                yield [(exists.choose(own, at), None, exists) for own, exists in batch]
                for own, exists in batch:
                    start.set(exists.choose(own + stride, start.get()))
        with code.range(start.get(), end, stride) as at:
            yield [(at, (end - at).at_most(width), always)]

    def vectors(self) -> tuple[Reg, Reg, Reg, Reg]:
        """Where this thread's first vector starts, the step to the next, their end and width."""
        start, length = self.tile.run(0)
        if self.spec.by_column:
            last, count = self.tile.run(self.tile.rows - 1)
            return start, self.tile.row_length, last + count, self.tile.columns
        first, stride = start + self.team.member * self.lanes, self.team.size * self.lanes
        return first, stride, start + length, self.code.literal(self.lanes)
