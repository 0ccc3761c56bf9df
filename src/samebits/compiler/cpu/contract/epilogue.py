"""The formula after the sums, for parameters whose values are known."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from samebits.compiler import reference
from samebits.compiler.cpu.contract.layer import Layer
from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.memory import Items, Span
from samebits.compiler.cpu.x86 import HostLowering
from samebits.compiler.ir import Reg
from samebits.compiler.lowering import joined, lanes_of, llvm_type, shuffle
from samebits.compiler.rewrites import cheaper
from samebits.formula import cast, i64
from samebits.formula.graph import Graph, bypassed, steps_to, substitute, without_shortcuts
from samebits.formula.op import Op
from samebits.formula.types import BOOL, I32, I64, U8, Array, Type
from samebits.formula.value import Level, Value, argument


class Lanes(NamedTuple):
    """How a row of a tile goes to memory."""

    order: list[int]  # the channel in each lane
    per_register: int
    channels: Reg | int  # that exist

    def store(self, rows: Reg, type: Type, targets: Sequence[Reg], isa: Isa) -> None:
        code, width = rows.code, len(self.order)
        starts = range(0, lanes_of(rows), width)
        rows = shuffle(
            rows, type, [at + self.order.index(own) for at in starts for own in range(width)]
        )
        # This keeps it one shuffle, which LLVM merges with the one that narrowing needs.
        rows = code.value(rows.type, f"freeze {rows}")
        for at, target in zip(starts, targets, strict=False):
            if isinstance(self.channels, int):
                target.store(shuffle(rows, type, range(at, at + self.channels)))
            else:
                row = shuffle(rows, type, range(at, at + width))
                Items(target, type, isa).store(Span(code.literal(0), width, self.channels), row)


class Epilogue(NamedTuple):
    """All that comes from the parameters alone is read from columns, with an item for each lane."""

    sums: Value
    result: Value
    columns: tuple[Value, ...]

    def offset(self, column: Value | None, width: int) -> int:
        """Within a block's columns. With None, their size."""
        before = self.columns[: None if column is None else self.columns.index(column)]
        return sum(width * own.type.itemsize for own in before)

    def write(
        self, rows: Iterable[Reg], targets: Sequence[Reg], columns: Reg, lanes: Lanes, isa: Isa
    ) -> None:
        """Stores the results of some pixels' sums, each row at its target.

        Shortcuts are taken unasked. If one proves not to hold, a plain loop does every row again.
        """
        code, type, width = columns.code, self.result.type, len(lanes.order)
        vector, rows = llvm_type(self.sums.type, width), iter(rows)
        shortcuts = [step for step in steps_to([self.result]) if step.op is Op.SHORTCUT]
        quick, exact = (bypassed((self.result,), shortcuts.__contains__, way)[0] for way in (1, 2))
        kept, held = code.stack(vector, len(targets)), code.literal("true", "i1")
        # Rows share vectors, which narrow best with 32 lanes or more.
        together = max(4 * lanes.per_register // width, 1)
        for at in range(0, len(targets), together):
            some = list(islice(rows, together))
            for index, row in enumerate(some if shortcuts else (), at):
                kept.at(index, row.type).store(row)
            lowering = self._lowering(
                joined((some * together)[:together], self.sums.type), columns, width, isa
            )
            for step in shortcuts:
                held &= lowering.everywhere(step.args[0])
            lanes.store(lowering[quick], type, targets[at : at + together], isa)
        for holds in code.branches(held, likely=True) if shortcuts else ():
            if not holds:
                addresses = code.stack("ptr", len(targets))
                for index, target in enumerate(targets):
                    addresses.at(index, "ptr").store(target)
                with code.range(0, len(targets)) as number:
                    row = kept.at(number, vector).load(vector)
                    result = self._lowering(row, columns, width, isa)[exact]
                    lanes.store(result, type, [addresses.word(number, "ptr")], isa)

    def _lowering(self, sums: Reg, columns: Reg, width: int, isa: Isa) -> HostLowering:
        def fetch(value: Value) -> Reg | None:
            if value not in self.columns:
                return None
            type = llvm_type(value.type, 1 if value.level == Level.UNIFORM else width)
            own = columns.at(self.offset(value, width)).load(type)
            return shuffle(own, value.type, [lane % width for lane in range(lanes_of(sums))])

        lowering = HostLowering(columns.code, lanes_of(sums), {}, fetch, isa)
        lowering.known[self.sums] = sums
        return lowering


def specialised(layer: Layer, starts: Array, lanes: Array, isa: Isa) -> tuple[Epilogue, Array]:
    """The cheapest form that is right for the layer's parameters, and each block's row of bytes.

    `lanes` has each block's channels. After its columns, a row has each of `starts`.
    """
    known, (result,), sums = dict(layer.known), layer.problem.graph.outputs, layer.problem.sums
    if layer.total != sums.type:
        # The products fit in 32 bits, though the bias may not.
        products, start = (
            argument("products", I32, Level.ELEMENT),
            argument("start", I64, Level.GROUP),
        )
        result, sums = _changed(result, (sums, i64(products) + start)), products
        known[start], starts = starts[0], 0 * starts
    result = _settled(_cheaper(_settled(result, known), isa), known)
    epilogue, steady = _with_columns(result, sums)
    values = [
        known[step].astype(own.type) for step, own in zip(steady, epilogue.columns, strict=True)
    ]
    columns = (
        own.take(lanes, mode="clip").view(U8) for own in (*values, *starts.astype(sums.type))
    )
    return epilogue, np.hstack(list(columns))


# The layers of a model have a few graphs between them, so the work on graphs alone is kept.
@lru_cache(maxsize=1024)
def _cheaper(result: Value, isa: Isa) -> Value:
    graph = Graph((result,)) if isa.has_fma else without_shortcuts(Graph((result,)))
    return cheaper(graph, has_fma=isa.has_fma, packs=isa.has("avx2")).outputs[0]


@lru_cache(maxsize=1024)
def _with_columns(result: Value, sums: Value) -> tuple[Epilogue, list[Value]]:
    """Columns are numbered, so that layers and dialects whose loops are alike share a kernel."""
    steady = [
        step for step in _steps(result) if step.level < Level.ELEMENT and step.op is not Op.CONSTANT
    ]
    changes, columns = {}, list[Value]()
    for index, step in enumerate(steady):
        type = I32 if step.type == BOOL else step.type
        # A narrow number is broadcast, as narrowing would otherwise have to shuffle its lanes.
        columns.append(
            argument(f"column {index}", type, step.level if type.itemsize < 4 else Level.GROUP)
        )
        changes[step] = cast(columns[-1], step.type)
    return Epilogue(sums, substitute([result], changes)[0], tuple(columns)), steady


@lru_cache(maxsize=1024)
def _steps(result: Value) -> tuple[Value, ...]:
    """Those on elements, and what they read."""
    return steps_to([result], stop=lambda step: step.level < Level.ELEMENT)


@lru_cache(maxsize=1024)
def _changed(result: Value, *changes: tuple[Value, Value]) -> Value:
    return substitute([result], dict(changes))[0]


def _settled(result: Value, known: dict[Value, Array]) -> Value:
    """Without the choices that the parameters decide, and the steps that they make idle."""
    while True:
        steps = _steps(result)
        known |= reference.evaluate((own for own in steps if own.level < Level.ELEMENT), known)
        found = ((step, _simpler(step, known)) for step in steps if step.level == Level.ELEMENT)
        if not (changes := [(step, own) for step, own in found if own is not None]):
            return result
        result = _changed(result, *changes)


def _simpler(step: Value, known: Mapping[Value, Array]) -> Value | None:
    if step.op in (Op.SHORTCUT, Op.BRANCH, Op.WHERE) and step.args[0] in known:
        condition, if_true, if_false = step.args
        if known[condition].all():
            return if_true
        return if_false if step.op is Op.SHORTCUT or not known[condition].any() else None
    if step.type.kind in "iu" and len(step.args) == 2 and step.args[1] in known:
        own = np.iinfo(step.type)
        idle = {Op.MAX: own.min, Op.MIN: own.max}.get(step.op)
        if idle is not None and (known[step.args[1]] == idle).all():
            return step.args[0]
    return None
