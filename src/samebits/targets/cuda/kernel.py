"""The loops around a graph on the GPU.

By row, a team of neighbouring threads takes a tile of one row, a vector each in turn, and combines
its reductions. By column, one thread takes a vector of columns down a tile's rows.
Either way a thread keeps its groups, so their parameters are prepared once, in registers.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from samebits.formula.graph import Graph, hoisted, passes_before
from samebits.formula.value import Level, Value
from samebits.targets.cuda.memory import GLOBAL, Array
from samebits.targets.cuda.team import SHARED_MEMORY, Team, special_register
from samebits.targets.ir import Function, Reg, Variable
from samebits.targets.lowering import Lowering, llvm_type
from samebits.targets.problem import is_packed
from samebits.targets.tiles import GEOMETRY, Tile

NAME = "samebits"
IN_FLIGHT = 16  # elements that a thread loads before it waits for the first
SUM_LANES, SUM_IN_FLIGHT = 2, 16

# The kernel's one parameter. Each input and output follows, as its address or value and its walk.
HEADER = ("tiles", "team_bits", "backwards", *GEOMETRY)


class KernelSpec(NamedTuple):
    """All that a kernel is specialised on. The tuples cover the inputs, then the outputs."""

    graph: Graph
    by_column: bool
    by_value: tuple[bool, ...]
    walk_axes: tuple[int, ...]
    aligned: bool


def lanes_of(graph: Graph) -> int:
    """Elements in a vector: 128 bits of the widest array, or more if another would be tiny."""
    arrays = [value for value in graph.inputs + graph.outputs if value.level == Level.ELEMENT]
    sizes = [value.type.itemsize for value in arrays]
    if any(map(is_packed, arrays)):
        return 8
    # Wide steps would take more registers than a thread has.
    wide = any(step.type.itemsize == 8 and step.level == Level.ELEMENT for step in graph.steps)
    if graph.has_totals:
        return SUM_LANES
    if wide or not sizes:
        return 4
    return 16 if max(sizes) == 1 else 8 if min(sizes) <= 2 else 4


def batch_of(graph: Graph) -> int:
    """How many vectors a thread has in flight."""
    return max((SUM_IN_FLIGHT if graph.has_totals else IN_FLIGHT) // lanes_of(graph), 2)


def kernel_ir(spec: KernelSpec) -> str:
    return SHARED_MEMORY + str(_Writer(spec).code)


class _Writer:
    def __init__(self, spec: KernelSpec) -> None:
        self.spec, graph = spec, spec.graph
        self.values, self.lanes = graph.inputs + graph.outputs, lanes_of(graph)
        length = len(HEADER) + sum(1 + 2 * axes for axes in spec.walk_axes)
        self.code = code = Function(
            NAME, "void", f"ptr byval([{length} x i64])", prefix="ptx_kernel"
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
        self.uniforms = {step: once[step] for step in graph.steps if step.level == Level.UNIFORM}
        self.group_lanes = self.lanes if spec.by_column else 1
        self.groups = Lowering(code, self.group_lanes, self.uniforms, self.load_group)

        slots = range(len(graph.inputs), len(self.values))
        per_element = [slot for slot in slots if self.values[slot].level == Level.ELEMENT]
        self.run(
            [slot for slot in per_element if not passes_before(self.values[slot])], graph.reductions
        )
        self.run([slot for slot in per_element if passes_before(self.values[slot])], ())
        results = {
            slot: self.groups[self.values[slot]] for slot in slots if slot not in per_element
        }
        with code.when(self.team.member.equals(0)):
            for slot, result in results.items():
                self.array(slot).store(self.tile.first_result, self.tile.groups, result)
        code.finish()

    def array(self, slot: int) -> Array:
        value, (address, *walk) = self.values[slot], self.words[slot]
        pointer = address.to("inttoptr", GLOBAL)
        if value.level == Level.ELEMENT:
            return Array(pointer, value.type, self.lanes, self.spec.aligned, walk)
        return Array(pointer, value.type, self.group_lanes if value.level == Level.GROUP else 1)

    def load_uniform(self, value: Value) -> Reg | None:
        if value.op != "input":
            return None
        slot = self.values.index(value)
        if not self.spec.by_value[slot]:
            return self.array(slot).load(self.code.literal(0))
        bits = self.words[slot][0].to("trunc", f"i{8 * value.type.itemsize}")
        return bits.to("bitcast", llvm_type(value.type))

    def load_group(self, value: Value) -> Reg | None:
        if value.op != "input":
            return None
        return self.array(self.values.index(value)).load(self.tile.first_group, self.tile.groups)

    def run(self, slots: Sequence[int], reductions: Sequence[Value]) -> None:
        """One pass over this thread's elements."""
        reads = Graph((*(self.values[slot] for slot in slots), *(r.args[0] for r in reductions)))
        if not reads.outputs:
            return
        prepared = {value: self.groups[value] for value in hoisted(reads.outputs)}
        scalars, vectors = (
            (self.uniforms, prepared) if self.spec.by_column else (self.uniforms | prepared, {})
        )
        sources = [value for value in reads.inputs if value.level == Level.ELEMENT]
        wide = Lowering(self.code, self.lanes, {}, lambda value: None)
        running = {reduction: Variable(wide.identity(reduction)) for reduction in reductions}

        for batch in self.batches():
            loaded = [
                {value: self.array(self.values.index(value)).load(*span[:2]) for value in sources}
                for span in batch
            ]
            for (start, count, exists), elements in zip(batch, loaded, strict=True):
                lowering = Lowering(self.code, self.lanes, scalars, (vectors | elements).get)
                with self.code.when(exists):
                    for reduction, so_far in running.items():
                        terms = lowering.terms(reduction, count)
                        so_far.set(lowering.combine(reduction, terms, so_far.get()))
                    for slot in slots:
                        self.array(slot).store(start, count, lowering[self.values[slot]])

        for reduction, so_far in running.items():
            own = so_far.get()
            result = own if self.spec.by_column else self.team.combined(reduction, own, wide)
            self.groups.known[reduction] = result

    def batches(self) -> Iterator[list[tuple[Reg, Reg | None, Reg]]]:
        """Yields inside a loop over several whole vectors at once, then in one over the rest.

        Each comes with whether it exists. One that does not repeats the first, so it can be loaded.
        """
        code, step, span = self.code, Variable(self.code.literal(0)), self.spans()
        if not any(self.spec.walk_axes):
            with code.loop() as leave_if:
                spans = [span(step.get() + ahead) for ahead in range(batch_of(self.spec.graph))]
                first, whole = spans[0][0], [count >= self.lanes for _, count in spans]
                leave_if(whole[0].equals("false"))
                yield [
                    (exists.choose(start, first), None, exists)
                    for (start, _), exists in zip(spans, whole, strict=True)
                ]
                for exists in whole:
                    step.set(step.get() + exists.to("zext", "i64"))
        with code.loop() as leave_if:
            start, count = span(step.get())
            leave_if(count <= 0)
            yield [(start, count, code.literal("true", "i1"))]
            step.set(step.get() + 1)

    def spans(self) -> Callable[[Reg], tuple[Reg, Reg]]:
        """Gives the first element and the count of this thread's n-th vector. Counts never rise."""
        tile = self.tile

        def down_the_columns(step: Reg) -> tuple[Reg, Reg]:
            start, count = tile.run(step)
            return start, (step < tile.rows).choose(count, 0)

        def along_the_row(step: Reg) -> tuple[Reg, Reg]:
            offset = (step * self.team.size + self.team.member) * self.lanes
            return row_start + offset, (length - offset).at_most(self.lanes)

        row_start, length = tile.run(0)
        return down_the_columns if self.spec.by_column else along_the_row
