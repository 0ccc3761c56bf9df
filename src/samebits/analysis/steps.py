"""A dialect's steps for one value, with the names that its formulas give them."""

import sys
from collections.abc import Callable
from string import digits
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from samebits.analysis.report import number
from samebits.analysis.subject import Subject
from samebits.formula import FLOATS
from samebits.formula.graph import steps_to
from samebits.formula.value import Level, Value
from samebits.operations.graphs import trace
from samebits.targets.reference import evaluate

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "shl": "<<",
    "shr": ">>",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lt": "<",
    "le": "<=",
    "eq": "==",
}
_LONGEST_OPERAND = 24  # characters, past which a nameless parameter is shown by its value
_CONVERSIONS = ("cast", "to_integer", "repeat")
_VERBS = {
    "add": "adds {}",
    "sub": "subtracts {}",
    "mul": "multiplies by {}",
    "div": "divides by {}",
    "fma": "multiplies by {} and adds {} with one rounding",
    "rint": "rounds ties to even",
    "round_away": "rounds ties away from zero",
    "floor": "rounds down",
    "trunc": "rounds toward zero",
    "min": "clamps to at most {}",
    "max": "clamps to at least {}",
    "flush": "flushes a denormal to zero",
    "shl": "shifts left by {}",
    "shr": "shifts right by {}",
}


class Step(NamedTuple):
    name: str
    expression: str
    type: str
    value: Any
    hex: str
    on_value: bool  # false for a step that depends on the parameters alone
    action: str  # what it does, as a verb phrase
    changes: bool  # false if its result equals its operand


def steps_of(subject: Subject, dialect: str) -> list[Step]:
    """Those on the parameters, then those on the value. Only the branches taken are shown."""
    problem, names = subject.problem(dialect), dict[Value, str]()
    operation = subject.operation(dialect).without_signatures()
    _noting_names(names, lambda: trace.__wrapped__(operation, problem.arguments, ""))
    inputs = {
        value: np.asarray(o).reshape(())
        for value, o in zip(problem.arguments, subject.operands, strict=True)
    }
    return _Walk(evaluate(problem.graph.outputs, inputs), names).steps(problem.graph.outputs[0])


def _noting_names(names: dict[Value, str], run: Callable[[], object]) -> None:
    """A step is named after the first local variable of a formula that holds it."""

    def on_return(frame: FrameType, event: str, result: object) -> None:
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if event == "return" and not module.startswith(("samebits.formula", "samebits.operations")):
            for name, value in frame.f_locals.items():
                if isinstance(value, Value) and name not in code.co_varnames[: code.co_argcount]:
                    names.setdefault(value, name)

    previous = sys.getprofile()
    sys.setprofile(on_return)
    try:
        run()
    finally:
        sys.setprofile(previous)


class _Walk:
    def __init__(self, known: dict[Value, Any], names: dict[Value, str]) -> None:
        self.known, self.names = known, names
        self.shown: dict[Value, Step] = {}

    def steps(self, result: Value) -> list[Step]:
        self.visit(result)
        return sorted(self.shown.values(), key=lambda step: step.on_value)

    def resolved(self, value: Value) -> Value:
        """Past choices, and past clamps and conversions that change nothing."""
        name = None
        while value.args:
            name = name or self.names.get(value)
            if value.op == "shortcut":
                value = value.args[2]
            elif value.op in ("where", "branch"):
                value = value.args[1 if self.known[value.args[0]] else 2]
            elif value.op in ("min", "max", "flush", *_CONVERSIONS) and self.keeps(value):
                value = self.main_operand(value)
            elif value.op in _CONVERSIONS and value.level < Level.ELEMENT:
                value = value.args[0]
            else:
                if name:
                    self.names.setdefault(value, name)
                break
        return value

    def main_operand(self, value: Value) -> Value:
        return max(value.args, key=lambda arg: (arg.level, arg.op != "constant"))

    def keeps(self, value: Value) -> bool:
        return same_number(self.known[value], self.known[self.main_operand(value)])

    def visit(self, value: Value) -> None:
        if value.level == Level.ELEMENT and value.op in ("min", "max"):
            # A bound is worth seeing even if the value is within it.
            for arg in value.args:
                self.visit(arg)
        value = self.resolved(value)
        if value in self.shown or not value.args:
            return
        for arg in value.args:
            self.visit(arg)
        varies = any(step.op == "input" for step in steps_to([value]))
        if value.level == Level.ELEMENT or (value in self.names and varies):
            self.shown[value] = self.step(value)

    def step(self, value: Value) -> Step:
        name, taken = self.names.get(value, ""), [step.name for step in self.shown.values()]
        if not name or name in taken:
            stem = name or "t"
            name = f"{stem}{sum(other.rstrip(digits) == stem for other in taken) + 1}"
        result = self.known[value][()]
        bits = f"0x{int.from_bytes(result.tobytes(), 'little'):0{2 * value.type.itemsize}x}"
        on_value = value.level == Level.ELEMENT
        return Step(
            name,
            self.expression(value),
            value.type.name,
            result,
            bits,
            on_value,
            self.action(value),
            not self.keeps(value),
        )

    def action(self, value: Value) -> str:
        if value.op in _CONVERSIONS:
            return (
                f"rounds to {value.type}" if value.type in FLOATS else f"converts to {value.type}"
            )
        others = list(value.args)
        others.remove(self.main_operand(value))
        return _VERBS.get(value.op, value.op).format(*map(self.spelled_out, others))

    def spelled_out(self, value: Value) -> str:
        """A parameter by how it is computed, since that is where dialects differ."""
        value = self.resolved(value)
        if not value.args or value.level == Level.ELEMENT:
            return self.operand(value)
        text = self.expression(value)
        return number(self.known[value]) if value.type not in FLOATS else text

    def operand(self, value: Value, *, bracket: bool = True) -> str:
        value = self.resolved(value)
        if value in self.shown:
            return self.shown[value].name
        if value.op == "input":
            return str(value.label)
        if not any(step.op == "input" for step in steps_to([value])):
            return number(self.known[value]).removesuffix(".0")
        text = self.expression(value)
        if len(text) > _LONGEST_OPERAND:
            return number(self.known[value])
        return f"({text})" if bracket and value.op in _INFIX else text

    def expression(self, value: Value) -> str:
        operands = [self.operand(arg, bracket=value.op in (*_INFIX, "neg")) for arg in value.args]
        if value.op in _INFIX:
            return f" {_INFIX[value.op]} ".join(operands)
        if value.op == "neg":
            return f"-{operands[0]}"
        return f"{value.type if value.op in _CONVERSIONS else value.op}({', '.join(operands)})"


def same_number(a: Any, b: Any) -> bool:
    a, b = np.asarray(a).item(), np.asarray(b).item()
    return bool(a == b or (a != a and b != b))
