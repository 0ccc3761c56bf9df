"""A graph's loops as LLVM's, on any number of lanes. Shared by the CPU and the GPU.

Three rules place every step:

- It is computed in the outermost loop that has all that it needs.
- Loops over one index run as one, unless one waits for another.
- What a loop computes and a later one needs is kept in a table on the stack.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import reduce
from operator import and_

from samebits.compiler.ir import Function, Reg, Variable
from samebits.compiler.lowering import Lowering, llvm_type, splat
from samebits.formula.graph import steps_to
from samebits.formula.loops import entry_count, is_table, nested, state_of, states, turns
from samebits.formula.op import Op
from samebits.formula.types import BOOL, U32, Type
from samebits.formula.value import Level, Value

_LOOPS = (Op.LOOP, Op.TABLE)


class Table:
    """A vector for each entry."""

    def __init__(self, code: Function, type: Type, lanes: int, count: int) -> None:
        self.type, self.lanes, self.count = type, lanes, count
        self._stored = llvm_type(U32 if type == BOOL else type, lanes)
        self._alignment = min(lanes * type.itemsize, 64)
        self.address = code.stack(self._stored, count)

    def load(self, position: Reg) -> Reg:
        stored = self.address.at(position, self._stored).load(self._stored, self._alignment)
        return stored.to("trunc", llvm_type(self.type, self.lanes))

    def store(self, position: Reg, vector: Reg) -> None:
        stored = vector.to("sext", self._stored)
        self.address.at(position, self._stored).store(stored, self._alignment)

    def copy(self, source: "Table") -> None:
        with self.address.code.range(0, self.count) as position:
            self.store(position, source.load(position))


@dataclass
class Nest:
    """What all the scopes of a kernel share."""

    code: Function
    lanes: int
    converts_float16: bool
    unbound: Mapping[Value, frozenset[Value]]
    tables: dict[Value, Table] = field(default_factory=dict)

    def new_table(self, type: Type, count: int) -> Table:
        return Table(self.code, type, self.lanes, count)

    def table(self, entries: Value) -> Table:
        """The memory of a field or a table."""
        own = nested(entries)[-1] if entries.op is Op.TABLE else entries
        own = state_of(own).carried if own.op is Op.FINAL else own
        if own not in self.tables:
            self.tables[own] = self.new_table(own.type, entry_count(entries))
        return self.tables[own]

    def everywhere(self, condition: Reg) -> Reg:
        return condition.to("bitcast", f"i{self.lanes}").equals(-1)


class Scope:
    """The body of a loop, or of the kernel."""

    def __init__(
        self, nest: Nest, scalars: Mapping[Value, Reg], outer: "Scope | None" = None
    ) -> None:
        self.nest = nest
        self.scalars: dict[Value, Reg] = {**(outer.scalars if outer else {}), **scalars}
        self.lowering = Lowering(nest.code, nest.lanes, {}, self._fetch, nest.converts_float16)
        self.lowering.known |= outer.lowering.known if outer else {}
        self.done: set[Value] = set(outer.done if outer else ())  # loops, and tables in a state
        self.finals: dict[object, Reg] = dict(outer.finals if outer else {})  # by their labels
        self.kept: dict[Value, tuple[Value, Table]] = dict(outer.kept if outer else {})

    def prepare(self, wanted: Sequence[Value]) -> None:
        """Runs the loops behind `wanted` that belong in this scope."""
        depths: dict[Value, int] = defaultdict(int)
        groups: dict[tuple[int, Value], list[Value]] = defaultdict(list)
        for step in steps_to(wanted, stop=self._has):
            if not self._has(step):
                depths[step] = max((depths[arg] for arg in step.args), default=0)
                if step.op in _LOOPS and self._is_ready(step):
                    depths[step] += 1
                    groups[depths[step], step.args[0]].append(step)
        for (_, over), loops in sorted(groups.items(), key=lambda group: group[0][0]):
            self._run(over, loops, wanted)

    def _has(self, step: Value) -> bool:
        return step in self.lowering.known or step in self.done or step in self.kept

    def _is_ready(self, step: Value, *further: Value) -> bool:
        """Whether it needs no index or state but this scope's, and `further` ones."""
        needs = self.nest.unbound[step].difference(further)
        return all(own in self.scalars or self._has(own) for own in needs)

    def _run(self, over: Value, loops: Sequence[Value], wanted: Sequence[Value]) -> None:
        nest, lowering = self.nest, self.lowering
        parts = [part for own in loops if own.op is Op.LOOP for part in states(own)]
        tables = [own for own in loops if own.op is Op.TABLE]
        body = [part.changed for part in parts] + [own.args[1] for own in tables]
        inside = steps_to(body, stop=lambda step: self._has(step) or self._is_ready(step))
        for step in inside:
            if self._is_ready(step) and not is_table(step) and step not in self.done:
                lowering[step]
        kept = self._needed_later(over, loops, inside, wanted)
        variables = {p.carried: Variable(lowering[p.start]) for p in parts if not is_table(p.start)}
        table_parts = [part for part in parts if is_table(part.start)]
        for start, carried, _ in table_parts:
            nest.tables[carried] = nest.new_table(start.type, entry_count(start))
            nest.table(carried).copy(nest.table(start))
        for own in tables:
            nest.table(own)

        with nest.code.range(0, turns(over)) as turn, self._unless_settled(loops, variables):
            inner = Scope(nest, {over: turn.to("trunc", "i32")}, self)
            inner.lowering.known |= {carried: own.get() for carried, own in variables.items()}
            inner.done.update(part.carried for part in table_parts)
            inner.prepare(body)
            for own in (own for own in tables if own.args[1].op is not Op.TABLE):
                nest.table(own).store(inner._position(own.args[2]), inner.lowering[own.args[1]])
            for step, table in kept.items():
                source = state_of(step).changed if step.op is Op.TRAIL else step
                table.store(turn, inner.lowering[source])
            for part in parts:
                if part.carried in variables:
                    variables[part.carried].set(inner.lowering[part.changed])
            for _, carried, changed in table_parts:
                nest.table(carried).copy(nest.table(changed))
        self.done.update(loops)
        self.finals |= {carried.label: own.get() for carried, own in variables.items()}
        self.kept |= {step: (over, table) for step, table in kept.items()}

    def _unless_settled(
        self, loops: Sequence[Value], variables: Mapping[Value, Variable]
    ) -> AbstractContextManager[None]:
        if not all(own.label for own in loops):
            return nullcontext()
        settled = reduce(and_, (variables[states(own)[-1].carried].get() for own in loops))
        return self.nest.code.when(~self.nest.everywhere(settled))

    def _needed_later(
        self, over: Value, loops: Sequence[Value], inside: Sequence[Value], wanted: Sequence[Value]
    ) -> dict[Value, Table]:
        """A table for each step that the loops compute anyway, and that `wanted` needs again."""
        computed = {
            step
            for step in inside
            if self._is_ready(step, over) and not (self._is_ready(step) or self._has(step))
        }

        def is_kept(step: Value) -> bool:
            if is_table(step) or step.op in (Op.LOOP, Op.AT) or step.level == Level.UNIFORM:
                return False
            if step.op is Op.TRAIL:
                return step.args[0] in loops
            return (step.args[0] if step.op is Op.FINAL else step) in computed

        later = steps_to(wanted, stop=lambda s: self._has(s) or is_kept(s) or s in loops)
        return {s: self.nest.new_table(s.type, turns(over)) for s in later if is_kept(s)}

    def _fetch(self, step: Value) -> Reg | None:
        if step.level == Level.UNIFORM:
            return splat(self._scalar(step), self.nest.lanes)
        if step in self.kept:
            over, table = self.kept[step]
            return table.load(self._position(over))
        if step.op is Op.AT:
            return self.nest.table(step.args[0]).load(self._position(step.args[1]))
        return self.finals[step.label] if step.op is Op.FINAL else None

    def _scalar(self, step: Value) -> Reg:
        # Nothing is remembered, as the caller may be within one arm of a branch.
        return Lowering(self.nest.code, 1, self.scalars, lambda _: None)[step]

    def _position(self, step: Value) -> Reg:
        return self._scalar(step).to("zext", "i64")
