"""One value through several dialects, step by step, and the first step at which they part."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from samebits.analysis.report import Report, Table, listed, number, plain
from samebits.analysis.steps import Step, same_number, steps_of
from samebits.analysis.subject import Subject, dialect_names, differs, one_group

_COLUMNS = 3


class Parting(NamedTuple):
    """Where a dialect leaves the first one. A step is None if that dialect has no more."""

    dialect: str
    first_step: int | None
    own_step: int | None
    reason: str


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    op: str
    inputs: tuple[Any, ...]
    steps: dict[str, list[Step]]
    results: dict[str, Any]
    partings: list[Parting]

    def parts(self) -> list[str | Table]:
        first = next(iter(self.steps))
        marked = {(first, p.first_step) for p in self.partings} | {
            (p.dialect, p.own_step) for p in self.partings
        }
        columns: dict[str, list[str]] = {}
        for name, steps in self.steps.items():
            columns.setdefault(repr((steps, self.results[name])), []).append(name)
        groups = list(columns.values())
        inputs = " and ".join(f"{number(value)} ({value.dtype})" for value in self.inputs)
        parts: list[str | Table] = [f"{self.op} of {inputs}"]
        parts += (
            self._table(groups[i : i + _COLUMNS], marked) for i in range(0, len(groups), _COLUMNS)
        )
        leaders = {names[0] for names in groups}
        parts += (f"> {parting.reason}" for parting in self.partings if parting.dialect in leaders)
        if len(self.steps) > 1 and not any(
            differs(self.results[first], own) for own in self.results.values()
        ):
            parts.append(
                f"{listed(list(self.steps))} give the same result, {number(self.results[first])}."
            )
        return parts

    def _table(self, groups: list[list[str]], marked: set[tuple[str, int | None]]) -> Table:
        rows: list[Sequence[object]] = []
        for on_value in (False, True):
            cells = (
                [
                    _cell(step, (names[0], index) in marked)
                    for index, step in enumerate(self.steps[names[0]])
                    if step.on_value == on_value
                ]
                for names in groups
            )
            rows += zip_longest(*cells, fillvalue="")
        rows.append([f"  result = {number(self.results[names[0]])}" for names in groups])
        return Table([", ".join(names) for names in groups], rows)

    def to_dict(self) -> dict[str, Any]:
        shown = ("name", "expression", "type", "value", "hex")
        steps = {
            name: [{key: getattr(s, key) for key in shown} for s in own]
            for name, own in self.steps.items()
        }
        facts = {"op": self.op, "inputs": self.inputs, "steps": steps}
        return dict(plain(facts | {"results": self.results, "partings": self.partings}))


def explain(value: Any, params: Any, dialects: Sequence[str], op: str = "quantize") -> Explanation:
    """Each dialect is set against the first."""
    subject = Subject.of("explain", value, params, op)
    if any(tensor.size != 1 for tensor in subject.tensors):
        raise ValueError("explain: value must be one number. For a whole tensor, use compare.")
    if any(np.size(operand) != 1 for grid in subject.grids for operand in grid._operands):
        raise ValueError(
            "explain: params must hold one channel's values, those that go with the value."
        )
    subject = Subject(
        subject.op,
        tuple(t.reshape(1) for t in subject.tensors),
        tuple(map(one_group, subject.grids)),
    )
    names = dialect_names("explain", dialects)
    results = {name: subject.run(name).reshape(()) for name in names}
    steps = {name: steps_of(subject, name) for name in names}
    partings = (
        _parting(
            names[0],
            steps[names[0]],
            name,
            steps[name],
            subject.op != "add" and bool(differs(results[names[0]], results[name])),
        )
        for name in names[1:]
    )
    inputs = tuple(tensor[0] for tensor in subject.tensors)
    return Explanation(subject.op, inputs, steps, results, [p for p in partings if p])


def _cell(step: Step, marked: bool) -> list[str]:
    return [
        f"{'>' if marked else ' '} {step.name} = {step.expression}",
        f"    {number(step.value)}  {step.hex}",
    ]


def _parting(
    first: str, first_steps: list[Step], other: str, other_steps: list[Step], lasting: bool
) -> Parting | None:
    """Steps that leave the value as it is are passed over, so unlike formulas stay in step."""
    mine, theirs = (
        [index for index, step in enumerate(steps) if step.on_value and step.changes]
        for steps in (first_steps, other_steps)
    )
    if lasting:
        # A difference that a later rounding removed is not why the results differ.
        met = [
            (m, n)
            for m, i in enumerate(mine, 1)
            for n, j in enumerate(theirs, 1)
            if same_number(first_steps[i].value, other_steps[j].value)
        ]
        m, n = met[-1] if met and met[-1] != (len(mine), len(theirs)) else (0, 0)
        mine, theirs = mine[m:], theirs[n:]
    for turn, (i, j) in enumerate(zip_longest(mine, theirs)):
        if i is None or j is None:
            sides = [(first, first_steps, i), (other, other_steps, j)]
            (name, steps, at), (idle, _, _) = sides[::-1] if i is None else sides
            action = f"{steps[at].action} and gets {number(steps[at].value)}"
            return Parting(other, i, j, f"{name} {action}, where {idle} leaves the value as it is.")
        if not same_number(first_steps[i].value, other_steps[j].value):
            ahead = ([first_steps[k] for k in mine[turn:]], [other_steps[k] for k in theirs[turn:]])
            return Parting(other, i, j, _reason(first, ahead[0], other, ahead[1]))
    reason = f"{first} and {other} each set this input's result from the parameters alone."
    return Parting(other, None, None, reason) if lasting else None


def _reason(first: str, mine: list[Step], other: str, theirs: list[Step]) -> str:
    a, b = mine[0], theirs[0]
    outcome = f"{number(a.value)} against {number(b.value)}"
    if [step.action for step in mine[:2]] == [
        step.action for step in theirs[1::-1]
    ] and a.action != b.action:
        return f"{first} {a.action} before it {b.action}, where {other} does so after: {outcome}."
    own, others = (
        f"{s.action} in {s.type}" if a.type != b.type and s.type not in s.action else s.action
        for s in (a, b)
    )
    if own == others:
        return f"{first} {own}, as does {other}, but they compute that differently: {outcome}."
    return f"{first} {own}, where {other} {others}: {outcome}."
