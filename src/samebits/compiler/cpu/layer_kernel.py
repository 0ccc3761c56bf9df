"""What the kernels of moves and of windows start with."""

from collections.abc import Mapping, Sequence

from samebits.compiler.cpu.byte_lookup import look_up
from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.records import STAGE_HEAD
from samebits.compiler.cpu.x86 import HostLowering
from samebits.compiler.ir import Function, Reg
from samebits.compiler.layers.tables import INDEX
from samebits.compiler.lowering import Lowering, llvm_type, splat
from samebits.compiler.rewrites import cheaper
from samebits.formula.graph import Graph, substitute
from samebits.formula.op import Op
from samebits.formula.sums import PLACES
from samebits.formula.value import Level, Value, argument


def buffer_names(graph: Graph) -> list[str]:
    """Of the inputs and the tables, in the order of a stage's record."""
    read = (step for step in graph.steps if step not in (INDEX, *PLACES))
    return list(dict.fromkeys(step.label for step in read if isinstance(step.label, str)))


def most_lanes(graph: Graph) -> int:
    """So many that the widest step takes 128 bytes."""
    return 128 // max((step.type.itemsize for step in graph.steps if step.level), default=1)


def power_within(count: int) -> int:
    return 1 << max(count, 1).bit_length() - 1


def counting(start: Reg, offsets: Sequence[int], type: str = "i32") -> Reg:
    """An index plus each lane's offset."""
    starts = splat(start.to("trunc", type), len(offsets))
    numbers = ", ".join(f"{type} {offset}" for offset in offsets)
    return starts + start.code.literal(f"<{numbers}>" if len(offsets) > 1 else offsets[0])


def _cheaper(graph: Graph, isa: Isa) -> Graph:
    """The rewrites work on elements, so a result for each window poses as one."""
    by_window = [output.level for output in graph.outputs] == [Level.GROUP]
    sources = (*graph.reductions, *PLACES) if by_window else ()
    posing = {own: argument(f"as {i}", own.type, Level.ELEMENT) for i, own in enumerate(sources)}
    posed = Graph(substitute(graph.outputs, posing))
    outputs = cheaper(posed, has_fma=isa.has_fma, packs=isa.has("avx2")).outputs
    return Graph(substitute(outputs, {new: own for own, new in posing.items()}), graph.checks)


class LayerKernel:
    """The record goes on with the target's buffer, those of `buffer_names`, and then `sizes`."""

    def __init__(self, name: str, graph: Graph, isa: Isa) -> None:
        self.code, self.isa = Function(name, "i64", "ptr", "ptr", "i64", "i64"), isa
        self.graph = _cheaper(graph, isa)
        record, buffers, self.first, self.end = self.code.args
        names, words = ["", *buffer_names(graph)], record.at(len(STAGE_HEAD), "i64")
        self.addresses = {own: buffers.word(words.word(i), "ptr") for i, own in enumerate(names)}
        self.target, self.sizes = self.addresses[""], words.at(len(names), "i64")
        self.uniforms: dict[Value, Reg] = {}
        parameters = (value for value in self.graph.inputs if value.level == Level.UNIFORM)
        once = self.lowering(1, {p: self.address(p).load(llvm_type(p.type)) for p in parameters})
        self.uniforms = {own: once[own] for own in self.graph.steps if own.level == Level.UNIFORM}

    def address(self, value: Value) -> Reg:
        return self.addresses[str(value.label)]

    def lowering(
        self, lanes: int, known: Mapping[Value, Reg], scalars: Mapping[Value, Reg] | None = None
    ) -> Lowering:
        def fetch(value: Value) -> Reg | None:
            if value.op is not Op.LOOKUP or not isinstance(value.label, str):
                return None
            return look_up(self.address(value), own[value.args[0]], value.type, lanes, self.isa)

        scalars = {**self.uniforms, **(scalars or {})}
        own = HostLowering(self.code, lanes, scalars, fetch, self.isa)
        own.known |= known
        return own

    def splats(self, lanes: int) -> dict[Value, Reg]:
        """Of the parameters. LLVM would not move these out of the loops by itself."""
        lowering = self.lowering(lanes, {})
        return {value: lowering[value] for value in self.uniforms}
