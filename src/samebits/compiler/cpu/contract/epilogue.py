"""The formula after the sums, for parameters whose values are known."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from samebits.compiler import reference
from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.x86 import HostLowering
from samebits.compiler.ir import Reg
from samebits.compiler.lowering import joined, lanes_of, llvm_type, shuffle
from samebits.compiler.rewrites import cheaper
from samebits.formula import equal, i32
from samebits.formula.graph import Graph, steps_to, substitute
from samebits.formula.op import Op
from samebits.formula.types import BOOL, U8, Array, Type
from samebits.formula.value import Level, Value, argument


class Epilogue(NamedTuple):
    """All that comes from the parameters alone is read from columns, with an item for each lane."""

    sums: Value
    result: Value
    columns: tuple[Value, ...]

    def offset(self, column: Value | None, width: int) -> int:
        """Within a block's columns. With None, their size."""
        before = self.columns[: None if column is None else self.columns.index(column)]
        return sum(width * own.type.itemsize for own in before)

    def apply(self, rows: Sequence[Reg], columns: Reg, isa: Isa) -> list[Reg]:
        """The results for some pixels' sums. They share vectors, which narrow best when long."""
        width = lanes_of(rows[0])
        rows_at_once = 1 << (len(rows) - 1).bit_length()
        lanes = rows_at_once * width

        def fetch(value: Value) -> Reg | None:
            if value not in self.columns:
                return None
            own = columns.at(self.offset(value, width)).load(llvm_type(value.type, width))
            return shuffle(own, value.type, list(range(width)) * rows_at_once)

        lowering = HostLowering(columns.code, lanes, {}, fetch, isa)
        lowering.known[self.sums] = joined([*rows, *rows][:rows_at_once], self.sums.type)
        results, starts = lowering[self.result], range(0, len(rows) * width, width)
        return [shuffle(results, self.result.type, range(at, at + width)) for at in starts]


def specialised(
    result: Value, sums: Value, known: Mapping[Value, Array], isa: Isa
) -> tuple[Epilogue, list[Array]]:
    """The cheapest form that is right for these parameters, and the values of its columns."""
    known = dict(known)
    graph = Graph((_settled(result, known),))
    (result,) = cheaper(graph, has_fma=isa.has_fma, packs=isa.has("avx2")).outputs
    result = _settled(result, known)
    # Columns are numbered, so that layers and dialects whose loops are alike share a kernel.
    changes, columns, values = {}, list[Value](), []
    for step in _steady(result):
        if step.op is not Op.CONSTANT:
            kept = i32(step) if step.type == BOOL else step
            columns.append(argument(f"column {len(columns)}", kept.type, Level.GROUP))
            changes[step] = equal(columns[-1], 1) if step.type == BOOL else columns[-1]
            values.append(known[step].astype(kept.type))
    return Epilogue(sums, substitute([result], changes)[0], tuple(columns)), values


def _steady(result: Value) -> list[Value]:
    steps = steps_to([result], stop=lambda step: step.level < Level.ELEMENT)
    return [step for step in steps if step.level < Level.ELEMENT]


def _settled(result: Value, known: dict[Value, Array]) -> Value:
    """Without the choices that the parameters decide, and the steps that they make idle."""
    while True:
        known |= reference.evaluate(_steady(result), known)
        steps = (step for step in steps_to([result]) if step.level == Level.ELEMENT)
        changes = {step: own for step in steps if (own := _simpler(step, known)) is not None}
        if not changes:
            return result
        (result,) = substitute([result], changes)


def _simpler(step: Value, known: Mapping[Value, Array]) -> Value | None:
    if step.op in (Op.SHORTCUT, Op.BRANCH, Op.WHERE) and step.args[0] in known:
        condition, if_true, if_false = step.args
        if known[condition].all():
            return if_true
        return if_false if step.op is Op.SHORTCUT or not known[condition].any() else None
    if step.type.kind in "iu" and len(step.args) == 2 and step.args[1] in known:
        own = np.iinfo(step.type)
        idle = {Op.MAX: own.min, Op.MIN: own.max, Op.SHL: 0, Op.ADD: 0, Op.AND: -1}.get(step.op)
        if idle is not None and (known[step.args[1]] == idle).all():
            return step.args[0]
    return None


def column_table(values: Sequence[Array], types: Sequence[Type], channels: Array) -> Array:
    """A row of bytes for each block, from the channel in each of its lanes."""
    columns = (
        np.take(np.asarray(own).astype(type), channels, mode="clip").view(U8)
        for own, type in zip(values, types, strict=True)
    )
    return np.concatenate(list(columns), 1)
