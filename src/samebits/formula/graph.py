"""A traced formula: its results, and the steps that lead to them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from samebits.formula.op import REDUCTIONS, Op
from samebits.formula.value import Level, Value, node


@dataclass(frozen=True)
class Graph:
    outputs: tuple[Value, ...]
    checks: tuple[Value, ...] = ()  # conditions on the parameters that must hold in every group

    @cached_property
    def steps(self) -> tuple[Value, ...]:
        return steps_to(self.outputs + self.checks)

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(value for value in self.steps if value.op is Op.INPUT)

    @cached_property
    def reductions(self) -> tuple[Value, ...]:
        return tuple(value for value in self.steps if value.op in REDUCTIONS)

    @cached_property
    def has_groups(self) -> bool:
        return any(value.level == Level.GROUP for value in self.steps)

    @cached_property
    def has_totals(self) -> bool:
        return any(value.op is Op.TOTAL for value in self.reductions)


def steps_to(
    results: Iterable[Value], stop: Callable[[Value], bool] = lambda value: False
) -> tuple[Value, ...]:
    """Every step behind `results`, operands first, looking no further back than a `stop`."""
    found: dict[Value, None] = {}
    pending = list(results)[::-1]
    while pending:
        value = pending[-1]
        if missing := [arg for arg in (() if stop(value) else value.args) if arg not in found]:
            pending += reversed(missing)
        else:
            found[pending.pop()] = None
    return tuple(found)


def hoisted(results: Iterable[Value]) -> tuple[Value, ...]:
    """The per-group values that the per-element steps behind `results` read."""
    steps = steps_to(results, stop=lambda value: value.level < Level.ELEMENT)
    return tuple(value for value in steps if value.level == Level.GROUP)


def substitute(results: Iterable[Value], changes: Mapping[Value, Value]) -> tuple[Value, ...]:
    """`results`, rebuilt with some steps replaced."""
    results = tuple(results)
    rebuilt = dict(changes)
    for value in steps_to(results, stop=changes.__contains__):
        if value not in rebuilt:
            args = (rebuilt[arg] for arg in value.args)
            fixed = value.op in (Op.INPUT, Op.REPEAT, Op.CARRIED, *REDUCTIONS)
            level = value.level if fixed else None
            rebuilt[value] = node(value.op, value.type, *args, level=level, label=value.label)
    return tuple(rebuilt[result] for result in results)


def bypassed(
    results: tuple[Value, ...], chosen: Callable[[Value], bool], operand: int
) -> tuple[Value, ...]:
    """`results`, with each chosen step replaced by one of its operands, however they nest."""
    while changes := {step: step.args[operand] for step in steps_to(results) if chosen(step)}:
        results = substitute(results, changes)
    return results


def without_shortcuts(graph: Graph) -> Graph:
    return Graph(bypassed(graph.outputs, lambda step: step.op is Op.SHORTCUT, 2), graph.checks)


def usual_steps(results: Iterable[Value]) -> tuple[Value, ...]:
    """The steps behind `results` that run when every shortcut holds."""
    steps = steps_to(results, stop=lambda value: value.op is Op.SHORTCUT)
    taken = [arg for step in steps if step.op is Op.SHORTCUT for arg in step.args[:2]]
    return tuple(dict.fromkeys((*usual_steps(taken), *steps))) if taken else steps
