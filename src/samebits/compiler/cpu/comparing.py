"""Checks that an array still has the bytes that it had."""

from typing import NamedTuple

from samebits.compiler.cpu.chain import Link, Place, team
from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.work import Step
from samebits.compiler.ir import Function, Variable
from samebits.formula.types import U8, Array

CHANGED = 1  # among a program's failed checks
_TILE_BYTES, _WIDEST = 8192, 128


def comparison(array: Place, expected: Array, threads: int) -> Link:
    """Both are dense, and not empty."""
    size = expected.nbytes
    kernel = _Comparer(_WIDEST if size >= _WIDEST else 1)
    step, cycles = Step(kernel, -(-size // _TILE_BYTES), 1, False, [size]), size / 16
    return Link(step, (array, expected.view(U8)), team(cycles, threads), cycles=cycles)


class _Comparer(NamedTuple):
    bytes_at_once: int
    name: str = "compare"

    def ir(self, name: str, isa: Isa) -> str:
        code, width = Function(name, "i64", "ptr", "ptr", "i64", "i64"), self.bytes_at_once
        (record, buffers, first, end), vector = code.args, f"<{width} x i8>"
        size, arrays = record.word(4), [buffers.word(index, "ptr") for index in (0, 1)]
        changes = Variable(code.literal("zeroinitializer", vector))
        with code.range(first * _TILE_BYTES, (end * _TILE_BYTES).at_most(size), width) as at:
            now, then = (own.at(at.at_most(size - width)).load(vector) for own in arrays)
            changes.set(changes.get() | now.apply("xor", then))
        has_changed = code.call("i8", "llvm.vector.reduce.or", changes.get()).differs(0)
        code.finish(has_changed.choose(code.literal(CHANGED), 0))
        return str(code)
