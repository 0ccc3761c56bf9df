"""Steps that x86 has better instructions for than LLVM finds."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial, reduce

from samebits.compiler.cpu.isa import Isa
from samebits.compiler.ir import Function, Reg
from samebits.compiler.lowering import Lowering, joined, llvm_type, shuffle
from samebits.formula import where
from samebits.formula.op import Op
from samebits.formula.types import F32, I8, I16, I32, U8, U16, Type
from samebits.formula.value import Value, constant, node


def _packed(wide: Value, type: Type) -> Value:
    return node(Op.NARROW, type, wide, constant(0, I16))


class HostLowering(Lowering):
    def __init__(
        self,
        code: Function,
        lanes: int,
        scalars: Mapping[Value, Reg],
        fetch: Callable[[Value], Reg | None],
        isa: Isa,
    ) -> None:
        super().__init__(code, lanes, scalars, fetch, isa.converts_float16)
        self._width = 16 if isa.has("avx512bw") else 8 if isa.has("avx2") else 0  # in floats

    def _is_native(self, value: Value) -> bool:
        if value.op is Op.NARROW:
            return self._width == 8 and self.lanes > 16
        if value.op is Op.CAST and value.args[0].type.name == "bfloat16":
            return self._width == 8 and self.lanes % 8 == 0 and value.args[0].op is not Op.CAST
        return value.op is Op.TO_NEAREST and 0 < self._width <= self.lanes

    def _expanded(self, value: Value) -> Value:
        if self._is_native(value):
            return value
        if self._width == 8 and self.lanes > 16 and value.type == U8:
            match value:
                case Value(op=Op.CAST, args=(wide,)) if wide.type == I32:
                    return _packed(wide & 255, U8)
                case Value(op=Op.WHERE, args=(Value(op=Op.LT, args=(wide, zero)), a, b)):
                    if zero is constant(0, I32):  # packing keeps the sign
                        return where(_packed(wide, I8) < 0, a, b)
        return super()._expanded(value)

    def _emit(self, value: Value) -> Reg:
        if not self._is_native(value):
            return super()._emit(value)
        (source, *_), width = value.args, self._width
        starts = range(0, 1 << (self.lanes - 1).bit_length(), width)
        parts = [self._lanes(source, range(at, at + width)) for at in starts]
        if value.op is Op.CAST:
            results = [self._from_bfloat16(part) for part in parts]
        elif value.op is Op.TO_NEAREST:
            results = [self._to_nearest(part) for part in parts]
        else:
            results = [
                self._narrow(value, parts[i : i + 4], 8 * i) for i in range(0, len(parts), 4)
            ]
        return shuffle(joined(results, value.type), value.type, range(self.lanes))

    def _lanes(self, value: Value, lanes: Iterable[int]) -> Reg:
        """Beyond the last lane, any will do."""
        return shuffle(self[value], value.type, [lane % self.lanes for lane in lanes])

    def _from_bfloat16(self, halves: Reg) -> Reg:
        """Loading can fill both sides of a register, so one shuffle does the widening too."""
        twice = shuffle(halves, I16, [*range(8)] * 2).to("bitcast", llvm_type(U8, 32))
        picks = ", ".join(f"i8 {pick}" for i in range(0, 16, 2) for pick in (-1, -1, i, i + 1))
        wide = self.code.call(twice.type, "llvm.x86.avx2.pshuf.b", twice, f"{twice.type} <{picks}>")
        return wide.to("bitcast", llvm_type(F32, 8))

    def _to_nearest(self, floats: Reg) -> Reg:
        type = llvm_type(I32, self._width)
        if self._width == 8:
            return self.code.call(type, "llvm.x86.avx.cvt.ps2dq.256", floats)
        everywhere = (f"{type} zeroinitializer", "i16 -1", "i32 4")  # in the current rounding mode
        return self.code.call(type, "llvm.x86.avx512.mask.cvtps2dq.512", floats, *everywhere)

    def _narrow(self, value: Value, parts: list[Reg], start: int) -> Reg:
        """Packing works on each half of a register, so the order is mended once, at the end."""
        code, words, offset = self.code, llvm_type(I16, 16), value.args[1]
        halves = []
        for first in (0, 2):
            half = code.call(words, "llvm.x86.avx2.packssdw", *parts[first : first + 2])
            if offset is not constant(0, I16):
                lanes = [start + 8 * first + 4 * run + i for run in (0, 2, 1, 3) for i in range(4)]
                half = code.call(words, "llvm.sadd.sat", half, self._lanes(offset, lanes))
            halves.append(half)
        pack = f"llvm.x86.avx2.pack{'us' if value.type == U8 else 'ss'}wb"
        runs = code.call(llvm_type(U8, 32), pack, *halves).to("bitcast", llvm_type(I32, 8))
        return shuffle(runs, I32, (0, 4, 1, 5, 2, 6, 3, 7)).to("bitcast", llvm_type(U8, 32))

    def everywhere(self, condition: Value) -> Reg:
        """Where integers must all exceed one bound, their least is compared."""
        is_bound = condition.op is Op.LT and (
            condition.args[0] in self.scalars or condition.args[0].op is Op.CONSTANT
        )
        if not is_bound or condition.args[1].type != I32 or not 0 < self._width < self.lanes:
            return super().everywhere(condition)
        (bound, values), width = condition.args, self._width
        starts = range(0, self.lanes, width)
        # The low halves of integers can be compared as they lie, and masked once.
        are_low = values.op is Op.AND and values.args[1] is constant(0xFFFF, I32)
        source, type = (values.args[0], U16) if are_low else (values, I32)
        parts = (self._lanes(source, range(at, at + width)) for at in starts)
        vector = llvm_type(type, width * 4 // type.itemsize)
        least = reduce(
            partial(self.binary, Op.MIN, type), (own.to("bitcast", vector) for own in parts)
        )
        least = least.to("bitcast", llvm_type(I32, width))
        least = least & self._lanes(values.args[1], range(width)) if are_low else least
        holds = self.binary(Op.LT, I32, self._lanes(bound, range(width)), least)
        return holds.to("bitcast", f"i{width}").equals(-1)
