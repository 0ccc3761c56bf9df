"""A dialect's steps for one value, with the names that its formulas give them."""

import math
import re
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cached_property
from string import digits
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from samebits.analysis.focus import Focus, focus
from samebits.analysis.report import number
from samebits.analysis.roundings import SHIFTS, Rounding, rounding_at
from samebits.analysis.subject import Subject
from samebits.compiler.reference import evaluate
from samebits.formula import FLOATS
from samebits.formula.graph import steps_to
from samebits.formula.op import Op
from samebits.formula.types import Array, Shape
from samebits.formula.value import Level, Value
from samebits.operators.trace import forget_traces

_LONGEST_OPERAND = 26  # characters, past which a nameless parameter is shown by its value
CONVERSIONS = (Op.CAST, Op.TO_INTEGER, Op.REPEAT)
_CHOICES = (Op.WHERE, Op.BRANCH)
# How a step is written, and what it does to its first operand.
_WORDS = {
    Op.ADD: ("({} + {})", "adds {}"),
    Op.SUB: ("({} - {})", "subtracts {}"),
    Op.MUL: ("({} * {})", "multiplies by {}"),
    Op.DIV: ("({} / {})", "divides by {}"),
    Op.SHL: ("({} << {})", "shifts left by {}"),
    Op.SHR: ("({} >> {})", ""),
    Op.AND: ("({} & {})", ""),
    Op.OR: ("({} | {})", ""),
    Op.XOR: ("({} ^ {})", ""),
    Op.NEG: ("-{}", "negates"),
    Op.FMA: ("", "multiplies by {} and adds {} with one rounding"),
    Op.FLOOR: ("", "rounds down"),
    Op.MIN: ("", "clamps to at most {}"),
    Op.MAX: ("", "clamps to at least {}"),
    Op.FLUSH: ("", "flushes a denormal to zero"),
    Op.WHERE: ("replaced({}, {})", ""),
}


class Step(NamedTuple):
    name: str
    expression: str
    type: str
    value: Any
    hex: str
    on_value: bool  # false for a step that depends on the parameters alone

    @staticmethod
    def of(name: str, expression: str, value: Array, *, on_value: bool) -> "Step":
        bits = f"0x{int.from_bytes(value.tobytes(), 'little'):0{2 * value.itemsize}x}"
        return Step(name, expression, value.dtype.name, value[()], bits, on_value)


class Route:
    """The steps that one element takes in a dialect, without the branches that it does not."""

    def __init__(
        self,
        dialect: str,
        result: Value,
        known: dict[Value, Array],
        names: dict[Value, str],
        focus: Focus,
    ) -> None:
        self.dialect, self.result, self.known, self.names = dialect, result, known, dict(names)
        self.focus = focus
        self.same: dict[Value, Value] = {}  # the earliest step that each step only hands on
        for value in steps_to([result]):
            source = self._handed_on(value)
            self.same[value] = value if source is None else self.same[source]
            if value in names:
                self.names.setdefault(self.same[value], names[value])
        self.end, self.outcome = self.same[result], known[result]

    @staticmethod
    def of(subject: Subject, dialect: str, at: Shape | None = None) -> "Route":
        """That of one element of the result: by default, the first."""
        names = dict[Value, str]()
        forget_traces()
        _noting_names(names, lambda: subject.problem(dialect))
        problem = subject.problem(dialect)
        own = focus(problem, subject.operands, [at or (0,) * len(problem.shape)])
        (result,) = own.plain([problem.graph.outputs[own.pieces[0]]])
        names |= {step: str(step.label) for step in own.stand_ins if step.op is Op.INPUT}
        names = dict(zip(own.plain(names), names.values(), strict=True))
        known = evaluate([result], {value: array[0, ...] for value, array in own.inputs.items()})
        return Route(dialect, result, known, names, own)

    def given(self, step: Value, value: Array) -> "Route":
        """What follows if one step gives another number."""
        known = {own: n for own, n in self.known.items() if not own.args} | {step: value}
        known = self.known | evaluate([self.result], known)
        return Route(self.dialect, self.result, known, self.names, self.focus)

    def value_of(self, value: Value) -> Array:
        return evaluate([value], self.known)[value]

    def _handed_on(self, value: Value) -> Value | None:
        if value.op is Op.SHORTCUT:
            return value.args[2]
        if value.op in _CHOICES:
            chosen, other = value.args[1:] if self.known[value.args[0]] else value.args[:0:-1]
            replaces = chosen.level < other.level == Level.ELEMENT
            return None if replaces else chosen
        if value.op in CONVERSIONS and value.level < Level.ELEMENT:
            return value.args[0]
        if value.op in (Op.MIN, Op.MAX, Op.FLUSH, Op.SHL, Op.SHR, *CONVERSIONS):
            main = self._arguments(value)[0]
            return main if same_number(self.known[value], self.known[main]) else None
        return None

    def _arguments(self, value: Value) -> Sequence[Value]:
        """With the one that is worked on first, where their order is free."""
        if value.op is Op.SHR and (rounding := rounding_at(value)):
            return rounding.operand, value.args[1]
        if value.op in (Op.ADD, Op.MUL, Op.MIN, Op.MAX, Op.FMA, *_CHOICES):
            args = value.args[value.op in _CHOICES :]
            pair = sorted(args[:2], key=lambda arg: (-arg.level, arg.op is Op.CONSTANT))
            return *pair, *args[2:]
        return value.args

    def operands(self, value: Value) -> list[Value]:
        return [self.same[arg] for arg in self._arguments(value)]

    def behind(self, end: Value, stop: Container[Value] = ()) -> list[Value]:
        """The steps from any `stop` to `end`, operands first."""
        needed = {self.same[end]}
        for value in reversed(self.same):
            if value in needed and value not in stop:
                needed.update(self.operands(value))
        return [value for value in self.same if value in needed and value not in stop]

    @cached_property
    def rounding(self) -> Rounding | None:
        """Where the value becomes a whole number for good."""
        found, value = None, self.result
        while value.args:
            rounding = rounding_at(value)
            if value.op is Op.TO_INTEGER:
                rounding = Rounding(value, "truncate", value.args[0])
            if rounding and (rounding.bits is None or self.known[rounding.bits]):
                found = rounding
            if found and (found.bits is not None or value.op in (Op.MUL, Op.DIV, Op.FMA)):
                break
            source = self._handed_on(value)
            value = self._arguments(value)[0] if source is None else source
        return found

    @cached_property
    def steps(self) -> dict[Value, Step]:
        """Those on the parameters that have names, then those on the value."""
        steps, self._texts = dict[Value, Step](), dict[Value, str]()
        varying = {value for value in self.known if value.op is Op.INPUT}
        taken = [str(value.label) for value in varying]
        for value in sorted(self._shown(), key=lambda own: own.level == Level.ELEMENT):
            result, on_value = self.known[value], value.level == Level.ELEMENT
            self._texts[value] = str(value.label) if value in varying else _short(result)
            if meaning := self.focus.meanings.get(value):
                steps[value] = Step.of(str(value.label), meaning, result, on_value=True)
            if varying.isdisjoint(self.operands(value)):
                continue
            varying.add(value)
            text, name = self._written(value, self._texts), self.names.get(value, "")
            if on_value or name:
                if not name or name in taken:
                    stem = name or "t"
                    name = f"{stem}{sum(other.rstrip(digits) == stem for other in taken) + 1}"
                taken.append(name)
                steps[value] = Step.of(name, _bare(text), result, on_value=on_value)
            if name or (value.type in FLOATS and len(text) <= _LONGEST_OPERAND):
                self._texts[value] = name or text
        return steps

    def _shown(self) -> list[Value]:
        """A bound is worth seeing even if the value is within it."""
        shown = set(self.behind(self.end))
        for value, same in self.same.items():
            if value.op in (Op.MIN, Op.MAX) and value.level == Level.ELEMENT and same in shown:
                shown.update(*(self.behind(arg) for arg in value.args if arg in self.names))
        return [value for value in self.same if value in shown]

    def _written(self, value: Value, texts: Mapping[Value, str]) -> str:
        operands = [texts[operand] for operand in self.operands(value)]
        form, function = _WORDS.get(value.op, ("", ""))[0], str(value.op)
        if value.op in CONVERSIONS:
            function = value.type.name
        elif value.op is Op.SHR and (own := rounding_at(value)) and own.operand not in value.args:
            form, function = "", SHIFTS[own.rule].__name__
        return form.format(*operands) if form else f"{function}({', '.join(map(_bare, operands))})"

    def expression(self, steps: Sequence[Value]) -> str:
        """Several steps as one."""
        texts = {value: step.name for value, step in self.steps.items()} | self._texts
        for value in steps:
            texts[value] = self._written(value, texts)
        return _bare(texts[steps[-1]])

    def by(self, value: Value) -> str:
        """The numbers that a step works with, apart from the one that it works on."""
        return ", ".join(_short(self.known[other]) for other in self._arguments(value)[1:])

    def action(self, value: Value) -> str:
        """What a step does, as a verb phrase."""
        if value.op in CONVERSIONS:
            return f"{'converts' if value.type.kind in 'iub' else 'rounds'} to {value.type}"
        if value.op in _CHOICES:
            return f"replaces it by {self.by(value)}"
        main, *others = self.operands(value)
        verb = _WORDS.get(value.op, ("", ""))[1]
        if not verb and (rounding := rounding_at(value)):
            verb = (
                f"shifts right by {{}} ({does(rounding.rule)})" if others else does(rounding.rule)
            )
        if not verb or main.level < value.level:
            return f"computes {self.steps[value].expression}"
        return verb.format(*map(self._spelled, others))

    def _spelled(self, value: Value) -> str:
        """A parameter that comes straight from the grid by how, since dialects differ in that."""
        if value in self.steps and not any(operand.args for operand in self.operands(value)):
            return self.steps[value].expression
        return _bare(self._texts[value])


def does(rule: str) -> str:
    return re.sub(r"\b(add|round|truncate)\b", r"\1s", rule)


def _bare(text: str) -> str:
    return text[1:-1] if text.startswith("(") and text.endswith(")") else text


def _short(value: Any) -> str:
    return number(value).removesuffix(".0")


def same_number(a: Any, b: Any) -> bool:
    """In whatever types. -0 is not 0, and NaN is NaN."""
    a, b = np.asarray(a).item(), np.asarray(b).item()
    return bool((a == b and math.copysign(1, a) == math.copysign(1, b)) or (a != a and b != b))


def _noting_names(names: dict[Value, str], run: Callable[[], object]) -> None:
    """A step is named after the first local variable of a formula that holds it."""

    def on_return(frame: FrameType, event: str, result: object) -> None:
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        is_formula = not module.startswith("samebits.") or module.startswith("samebits.dialects.")
        if event == "return" and is_formula and module != "samebits.dialects.dialect":
            for name, value in frame.f_locals.items():
                if isinstance(value, Value) and name not in code.co_varnames[: code.co_argcount]:
                    names.setdefault(value, name)

    previous = sys.getprofile()
    sys.setprofile(on_return)
    try:
        run()
    finally:
        sys.setprofile(previous)
