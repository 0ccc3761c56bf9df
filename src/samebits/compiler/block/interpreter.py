"""What the steps of `formula/loops.py` mean, in NumPy. Compiled code must equal it.

An array here has an axis for the blocks and one for each index, of length 1 where it is the same
throughout. A table has one more, for its entries.
"""

from collections.abc import Iterable, Sequence
from math import prod

import numpy as np

from samebits.compiler import reference
from samebits.compiler.block.problem import BlockProblem
from samebits.formula.graph import steps_to
from samebits.formula.loops import ROW_LENGTH, entry_count, items_per_entry, states, turns, unbound
from samebits.formula.op import Op
from samebits.formula.types import U8, Array
from samebits.formula.value import Value

Known = dict[Value, Array]


@reference.run.register
def run(problem: BlockProblem, operands: Sequence[Array | float]) -> tuple[list[Array], list[bool]]:
    if not problem.size:
        return [np.empty(spec.shape, spec.type) for spec in problem.results], []
    graph, interpreter = problem.graph, _Interpreter(problem)
    known = {ROW_LENGTH: np.array(problem.shape[problem.axis], ROW_LENGTH.type)}
    for value, spec, operand in zip(problem.arguments, problem.specs, operands, strict=True):
        array = np.reshape(operand, spec.shape)
        items = spec.shape[problem.axis] // problem.group_shape[problem.axis]
        rows = np.moveaxis(np.broadcast_to(array, problem.shape_for(items)), problem.axis, -1)
        known[value] = rows.reshape(*interpreter.frame, items)
    with np.errstate(all="ignore"):
        interpreter.evaluate(graph.outputs + graph.checks, known)
    others = [n for axis, n in enumerate(problem.shape) if axis != problem.axis]
    results = [np.moveaxis(known[v].reshape(*others, -1), -1, problem.axis) for v in graph.outputs]
    return [result.copy() for result in results], [bool(known[c].all()) for c in graph.checks]


class _Interpreter:
    def __init__(self, problem: BlockProblem) -> None:
        graph, self.blocks_in_row = problem.graph, problem.group_shape[problem.axis]
        self.unbound = unbound(graph.outputs + graph.checks)
        self.axes = {v: at for at, v in enumerate((s for s in graph.steps if s.op is Op.INDEX), 1)}
        self.frame = (prod(problem.group_shape), *[1] * len(self.axes))
        self.trails: dict[object, list[Array]] = {}  # of each state, by its label

    def evaluate(self, results: Iterable[Value], known: Known) -> None:
        """Adds every step behind `results` that waits for no loop's state."""
        for step in steps_to(results, stop=known.__contains__):
            waits = any(own.op is Op.CARRIED and own not in known for own in self.unbound[step])
            if step not in known and not waits:
                known[step] = (
                    self._loop(step, known) if step.op is Op.LOOP else self._of(step, known)
                )

    def _loop(self, whole: Value, known: Known) -> Array:
        """What the turns share, or have apart from their state, is known by now."""
        over, (starts, carried, changes) = whole.args[0], zip(*states(whole), strict=True)
        reads = [step for step in steps_to(changes, stop=known.__contains__) if step in known]
        state, history = [known[start] for start in starts], []
        for turn in range(turns(over)):
            own = {step: self._in_turn(known[step], over, turn) for step in reads}
            own = known | own | dict(zip(carried, state, strict=True))
            self.evaluate(changes, own)
            history.append(state := [own[change] for change in changes])
        for part, trail in zip(carried, zip(*history, strict=True), strict=True):
            self.trails[part.label] = list(trail)
        return np.array(turns(over))

    def _in_turn(self, array: Array, over: Value, turn: int) -> Array:
        axis = self.axes[over]
        return array.take([turn], axis) if array.ndim and array.shape[axis] > 1 else array

    def _of(self, step: Value, known: Known) -> Array:
        if step.op in (Op.FINAL, Op.TRAIL):
            trail = self.trails[step.label]
            if step.op is Op.FINAL:
                return trail[-1]
            return np.concatenate(np.broadcast_arrays(*trail), self.axes[step.args[1]])
        args = [known[arg] for arg in step.args]
        if step.op is Op.INDEX:
            shape = [-1 if axis == self.axes[step] else 1 for axis in range(len(self.frame))]
            return np.arange(turns(step), dtype=step.type).reshape(shape)
        if step.op is Op.AT:
            position = args[1] + np.zeros([1] * len(self.frame), int)
            return np.take_along_axis(args[0], position[..., None], -1)[..., 0]
        if step.op is Op.FIELD:
            count = entry_count(step) * items_per_entry(step, step.args[0].type)
            items = np.ascontiguousarray(args[0][..., args[2] : args[2] + count])
            return items.view(step.type) if items.dtype == U8 else items.astype(step.type)
        if step.op is Op.RECORD:
            fields = [a.view(U8) if step.type == U8 else a.astype(step.type) for a in args]
            return np.concatenate(fields, -1)
        if step.op in (Op.TABLE, Op.ROW_SUM):
            entries = self._table(step.args[0], args[1], step.args[1].op is Op.TABLE)
            return entries if step.op is Op.TABLE else self._row_sums(entries)
        return reference.evaluate([step], dict(zip(step.args, args, strict=True)))[step]

    def _table(self, over: Value, values: Array, are_tables: bool) -> Array:
        axis, entries = self.axes[over], values if are_tables else values[..., None]
        shape = [*self.frame, 1]
        shape[axis] = turns(over)
        entries = np.broadcast_to(entries, np.broadcast_shapes(entries.shape, tuple(shape)))
        moved = np.moveaxis(entries, axis, -2)
        return np.expand_dims(moved.reshape(*moved.shape[:-2], -1).copy(), axis)

    def _row_sums(self, terms: Array) -> Array:
        rows = terms.reshape(-1, self.blocks_in_row * terms.shape[-1])
        sums: Array = np.add.accumulate(rows, 1)[:, -1] + 0
        return sums.repeat(self.blocks_in_row).reshape(self.frame)
