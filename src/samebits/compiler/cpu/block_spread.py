"""A block with no loops in its graph, such as one to dequantize, spread over the lanes instead.

Its results are then stored in order, which memory takes twice as fast. Every index is a constant
in each lane, so reading a field is a load and a shuffle.
"""

import operator
from collections.abc import Callable, Mapping, Sequence

from samebits.compiler.block.kernel import Outline
from samebits.compiler.block.moving import Blocks, converted
from samebits.compiler.block.problem import arrays
from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.memory import Items, Span
from samebits.compiler.ir import Reg
from samebits.compiler.lowering import Lowering, llvm_type, shuffle
from samebits.formula.loops import entry_count, nested, turns, unbound
from samebits.formula.op import Op
from samebits.formula.types import U8
from samebits.formula.value import Level, Value

Indices = Mapping[Value, Sequence[int]]  # each one's number in each lane
_LANES = 32
_INDEX_STEPS: dict[Op, Callable[[int, int], int]] = {
    Op.ADD: operator.add,
    Op.MUL: operator.mul,
    Op.AND: operator.and_,
    Op.SHR: operator.rshift,
}


def can_spread(outline: Outline) -> bool:
    graph = outline.graph
    loops = [step for step in graph.steps if step.op in (Op.LOOP, Op.TABLE)]
    return all(outline.adjacent) and loops == nested(graph.outputs[0].args[0])[::-1]


def spread(outline: Outline, blocks: Sequence[Blocks], isa: Isa, streams: bool) -> None:
    (entries,), result = outline.graph.outputs[0].args, blocks[-1]
    code, value = result.address.code, nested(entries)[-1].args[1]
    *outer, item = (own.args[0] for own in nested(entries))
    sources, needs = dict(zip(arrays(outline.graph), blocks, strict=True)), unbound([value])

    def lowering(indices: Indices, lanes: int, of_groups: Lowering | None = None) -> Lowering:
        def fetch(step: Value) -> Reg | None:
            if step.op is Op.INDEX:
                numbers = ", ".join(f"i32 {number}" for number in indices[step])
                return code.literal(f"<{numbers}>", llvm_type(step.type, lanes))
            if of_groups and step.level != Level.UNIFORM and item not in needs.get(step, [item]):
                return shuffle(of_groups[step], step.type, indices[outer[0]])
            if step.op is Op.AT:
                field, position = step.args
                return _entries(sources[field.args[0]], field, _positions(position, indices, lanes))
            return None

        return Lowering(code, lanes, {}, fetch, isa.converts_float16)

    of_groups = next(
        (lowering({group: range(turns(group))}, turns(group)) for group in outer), None
    )
    stored = Items(result.start(code.literal(0)), result.type, isa)
    for first in range(0, entry_count(entries), _LANES):
        groups, items = zip(*(divmod(first + n, turns(item)) for n in range(_LANES)), strict=True)
        vector = lowering(dict.fromkeys(outer, groups) | {item: items}, _LANES, of_groups)[value]
        vector = converted(result, vector, value.type, result.type, _LANES)
        stored.store(Span(code.literal(first), _LANES), vector, streaming=streams)


def _positions(step: Value, indices: Indices, lanes: int) -> Sequence[int]:
    if step.op in _INDEX_STEPS:
        operands = (_positions(arg, indices, lanes) for arg in step.args)
        return list(map(_INDEX_STEPS[step.op], *operands))
    return indices[step] if step.op is Op.INDEX else [int(step.number)] * lanes


def _entries(blocks: Blocks, field: Value, positions: Sequence[int]) -> Reg:
    item = field.type if blocks.type == U8 else blocks.type
    low, count = min(positions), max(positions) - min(positions) + 1
    start = int(field.args[2].number) * blocks.type.itemsize + low * item.itemsize
    address = blocks.start(blocks.address.code.literal(0)).at(start)
    loaded = converted(blocks, address.load(llvm_type(item, count)), item, field.type, count)
    return shuffle(loaded, field.type, [position - low for position in positions])
