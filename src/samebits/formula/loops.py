"""Loops and tables, for formulas that search within a block.

An *index* counts the turns of a loop. A value that was computed from one has a number for each
turn, as `x` has one for each item of its block, and a loop over that index reduces them to one.
"""

import itertools
from collections.abc import Callable, Sequence
from math import prod
from operator import add
from typing import NamedTuple, TypeAlias

from samebits.formula.graph import steps_to
from samebits.formula.op import Op
from samebits.formula.types import I32, U8, Type
from samebits.formula.value import Level, Operand, Value, alike, argument, constant, node

Values: TypeAlias = tuple[Value, ...]
ROW_LENGTH = argument("row length", I32, Level.UNIFORM)
_serials = itertools.count()


def index(name: str, turns: int) -> Value:
    return node(Op.INDEX, I32, constant(turns, I32), label=name)


def turns(over: Value) -> int:
    return int(over.args[0].number)


def place(*over: Value) -> Value:
    """The number of a turn among those of nested loops, the outermost first."""
    return over[0] if len(over) == 1 else place(*over[:-1]) * turns(over[-1]) + over[-1]


def loop(
    over: Value, step: Callable[[Values], Values], start: Values, *, settles: bool = False
) -> Values:
    """The state `start`, after `step` has changed it once for each turn. A part may be a table.

    `settles` promises that once the last part is true, further turns change nothing.
    """
    carried = tuple(
        node(Op.CARRIED, own.type, level=Level.GROUP, label=str(next(_serials))) for own in start
    )
    changed = step(carried)
    if [value.type for value in changed] != [value.type for value in start]:
        raise TypeError("A loop's step must give a state of the types that it takes.")
    whole = node(Op.LOOP, I32, over, *start, *carried, *changed, label="settles" * settles)
    return tuple(node(Op.FINAL, own.type, whole, label=own.label) for own in carried)


class Part(NamedTuple):
    """Of a loop's state."""

    start: Value
    carried: Value  # what stands for it within a turn
    changed: Value


def states(whole: Value) -> list[Part]:
    count = len(whole.args) // 3
    return [Part(*whole.args[first::count]) for first in range(1, count + 1)]


def state_of(result: Value) -> Part:
    """The part that a loop's result, or its trail, comes from."""
    return next(part for part in states(result.args[0]) if part.carried.label == result.label)


def trail(final: Value) -> Value:
    """What a part of a loop's result was after each turn."""
    (whole,) = final.args
    return node(Op.TRAIL, final.type, whole, whole.args[0], label=final.label)


def folded(
    combine: Callable[[Value, Value], Value], term: Value, start: Operand, *over: Value
) -> Value:
    """`combine(term, so_far)` for each term in turn."""
    if not over:
        return combine(term, alike(term, start)[1])
    first = (alike(term, start)[1],)
    return loop(over[0], lambda so_far: (folded(combine, term, so_far[0], *over[1:]),), first)[0]


def added(term: Value, *over: Value, start: Operand = 0) -> Value:
    """The sum in the terms' own type, rounded after each."""
    return folded(add, term, start, *over)


def row_sum(term: Value, over: Value) -> Value:
    """As `added`, but through all the blocks of a row, which has `ROW_LENGTH` items."""
    return node(Op.ROW_SUM, term.type, over, term)


def table(value: Value, *over: Value) -> Value:
    """Its numbers for every turn, for `at` to read or for a record to hold."""
    value = node(Op.TABLE, value.type, over[-1], value, place(*over))
    for outer in reversed(over[:-1]):
        value = node(Op.TABLE, value.type, outer, value)
    return value


def at(entries: Value, position: Operand) -> Value:
    """An entry of a table or a field. The position must lie within it, and come from indices."""
    position = position if isinstance(position, Value) else constant(position, I32)
    assert position.level == Level.UNIFORM, "every block must read the same entry"
    return node(Op.AT, entries.type, entries, position)


def field(operand: Value, type: Type, count: int, start: int = 0) -> Value:
    """A table of `count` entries from an operand's block, from its item `start` on.

    Bytes make up entries of `type`, the lowest first. Other items are converted to it.
    """
    return node(Op.FIELD, type, operand, constant(count, I32), constant(start, I32))


def record(type: Type, *tables: Value) -> Value:
    """A result's block, of which the tables are the fields."""
    return node(Op.RECORD, type, *tables)


def is_table(value: Value) -> bool:
    return (state_of(value).start if value.op is Op.FINAL else value).op in (Op.TABLE, Op.FIELD)


def entry_count(entries: Value) -> int:
    if entries.op is Op.FIELD:
        return int(entries.args[1].number)
    return prod(turns(own.args[0]) for own in nested(entries))


def nested(entries: Value) -> list[Value]:
    """A table over several indices is one step for each, the outermost first."""
    inner = entries.args[1]
    return [entries, *(nested(inner) if inner.op is Op.TABLE else ())]


def items_per_entry(entries: Value, array: Type) -> int:
    return entries.type.itemsize if array == U8 else 1


def record_length(whole: Value) -> int:
    return sum(entry_count(own) * items_per_entry(own, whole.type) for own in whole.args)


def unbound(results: Sequence[Value]) -> dict[Value, frozenset[Value]]:
    """For each step, the indices and the states whose loops it must be inside."""
    found: dict[Value, frozenset[Value]] = {}
    for step in steps_to(results):
        own = frozenset[Value]().union(*(found[arg] for arg in step.args))
        if step.op in (Op.INDEX, Op.CARRIED):
            own = frozenset([step])
        elif step.op in (Op.TABLE, Op.ROW_SUM):
            own -= {step.args[0]}
        elif step.op is Op.LOOP:
            own -= {step.args[0], *(carried for _, carried, _ in states(step))}
        found[step] = own
    return found
