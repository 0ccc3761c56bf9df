"""Writes LLVM functions as text, with Python's `with` for control flow.

Text can say all that LLVM can, where llvmlite's object model lacks much of what vectors need.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

Index: TypeAlias = "Reg | int"
_ESCAPE = "\\"


@dataclass(frozen=True, eq=False)
class Reg:
    """A typed register or literal. The operators are for indices: integers, never negative."""

    code: "Function"
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def apply(self, instruction: str, other: "Index | str", type: str | None = None) -> "Reg":
        operand = other.name if isinstance(other, Reg) else other
        return self.code.value(type or self.type, f"{instruction} {self}, {operand}")

    def __add__(self, other: Index) -> "Reg":
        return self.apply("add", other)

    def __sub__(self, other: Index) -> "Reg":
        return self.apply("sub", other)

    def __mul__(self, other: Index) -> "Reg":
        return self.apply("mul", other)

    def __floordiv__(self, other: Index) -> "Reg":
        return self.apply("udiv", other)

    def __mod__(self, other: Index) -> "Reg":
        return self.apply("urem", other)

    def __and__(self, other: Index) -> "Reg":
        return self.apply("and", other)

    def __or__(self, other: Index) -> "Reg":
        return self.apply("or", other)

    def __invert__(self) -> "Reg":
        return self.apply("xor", -1)

    def __lshift__(self, other: Index) -> "Reg":
        return self.apply("shl", other)

    def __lt__(self, other: Index) -> "Reg":
        return self.apply("icmp slt", other, "i1")

    def __le__(self, other: Index) -> "Reg":
        return self.apply("icmp sle", other, "i1")

    def __gt__(self, other: Index) -> "Reg":
        return self.apply("icmp sgt", other, "i1")

    def __ge__(self, other: Index) -> "Reg":
        return self.apply("icmp sge", other, "i1")

    def equals(self, other: "Index | str") -> "Reg":
        return self.apply("icmp eq", self._literal(other), "i1")

    def differs(self, other: "Index | str") -> "Reg":
        return self.apply("icmp ne", self._literal(other), "i1")

    def at_most(self, other: Index) -> "Reg":
        return (self < other).choose(self, self._literal(other))

    def at_least(self, other: Index) -> "Reg":
        return (self > other).choose(self, self._literal(other))

    def choose(self, if_true: "Reg", if_false: Index) -> "Reg":
        return self.code.value(
            if_true.type, f"select {self}, {if_true}, {if_true._literal(if_false)}"
        )

    def to(self, conversion: str, type: str) -> "Reg":
        if type == self.type:
            return self
        return self.code.value(type, f"{conversion} {self} to {type}")

    def at(self, index: Index, type: str = "i8") -> "Reg":
        """The address of an item of the array that this register points to."""
        offset = index if isinstance(index, Reg) else f"i64 {index}"
        return self.code.value(self.type, f"getelementptr {type}, {self}, {offset}")

    def load(self, type: str, align: int = 1) -> "Reg":
        return self.code.value(type, f"load {type}, {self}, align {align}")

    def store(self, value: "Reg", align: int = 1) -> None:
        self.code.do(f"store {value}, {self}, align {align}")

    def word(self, index: Index, type: str = "i64") -> "Reg":
        """An item of a table of 64-bit words."""
        return self.at(index, "i64").load(type, 8)

    def _literal(self, other: "Index | str") -> "Reg":
        return other if isinstance(other, Reg) else Reg(self.code, self.type, str(other))


class Variable:
    """A stack slot, which LLVM turns back into registers."""

    def __init__(self, initial: Reg) -> None:
        self.type = initial.type
        self.slot = initial.code.stack(initial.type)
        self.set(initial)

    def get(self) -> Reg:
        return self.slot.load(self.type)

    def set(self, value: Reg) -> None:
        self.slot.store(value)


class Function:
    def __init__(
        self, name: str, result: str, *parameters: str, prefix: str = "", attributes: str = ""
    ) -> None:
        self.name = name
        self.args = [Reg(self, type, f"%arg{index}") for index, type in enumerate(parameters)]
        self._head = f"define {prefix} {result} @{name}({', '.join(map(str, self.args))}) nounwind"
        self._head += f" {attributes}"
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._constants: dict[bytes, str] = {}
        self._count = 0

    def __str__(self) -> str:
        constants = (
            f'{name} = private constant [{len(data)} x i8] c"\\{data.hex(_ESCAPE)}", align 64'
            for data, name in self._constants.items()
        )
        body = (*self._slots, *self._lines, "unreachable")
        return "\n".join([*constants, self._head + " {", *body, "}", ""])

    def literal(self, value: int | str, type: str = "i64") -> Reg:
        return Reg(self, type, str(value))

    def pointer(self, address: int) -> Reg:
        return self.literal(f"inttoptr (i64 {address} to ptr)", "ptr")

    def constant(self, data: bytes) -> Reg:
        """The address of read-only bytes."""
        name = self._constants.setdefault(data, f"@{self.name}_constant{len(self._constants)}")
        return self.literal(name, "ptr")

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def value(self, type: str, instruction: str) -> Reg:
        register = Reg(self, type, f"%{self._fresh()}")
        self.do(f"{register.name} = {instruction}")
        return register

    def call(self, type: str, callee: "str | Reg", *args: "Reg | str") -> Reg:
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        instruction = f"call {type} {name}({', '.join(map(str, args))})"
        if type != "void":
            return self.value(type, instruction)
        self.do(instruction)
        return self.literal("", "void")

    def stack(self, type: str, count: int = 1) -> Reg:
        name = f"%{self._fresh()}"
        self._slots.append(f"{name} = alloca [{count} x {type}], align 64")
        return Reg(self, "ptr", name)

    def finish(self, result: Reg | None = None) -> None:
        self.do(f"ret {result or 'void'}")
        self.do(f"{self._fresh()}:")

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        body, after = self._fresh(), self._fresh()
        self.do(f"br {condition}, label %{body}, label %{after}\n{body}:")
        yield
        self.do(f"br label %{after}\n{after}:")

    def branches(self, condition: Reg, *, likely: bool = False) -> Iterator[bool]:
        """Yields True while the code for a true condition is written, then False for the rest."""
        if_true, if_false, after = self._fresh(), self._fresh(), self._fresh()
        weights = ', !prof !{!"branch_weights", i32 1000, i32 1}' if likely else ""
        self.do(f"br {condition}, label %{if_true}, label %{if_false}{weights}\n{if_true}:")
        yield True
        self.do(f"br label %{after}\n{if_false}:")
        yield False
        self.do(f"br label %{after}\n{after}:")

    @contextmanager
    def loop(self) -> Iterator[Callable[[Reg], None]]:
        """An endless loop. Gives a function that leaves it on a condition."""
        top, after = self._fresh(), self._fresh()

        def leave_if(condition: Reg) -> None:
            onward = self._fresh()
            self.do(f"br {condition}, label %{after}, label %{onward}\n{onward}:")

        self.do(f"br label %{top}\n{top}:")
        yield leave_if
        self.do(f"br label %{top}\n{after}:")

    @contextmanager
    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Reg]:
        if (start, stop) == (0, 1):
            yield self.literal(0)
            return
        counter = Variable(start if isinstance(start, Reg) else self.literal(start))
        with self.loop() as leave_if:
            index = counter.get()
            leave_if(index >= stop)
            yield index
            counter.set(index + step)

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"
