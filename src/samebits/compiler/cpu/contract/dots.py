"""The instructions that multiply a few small integers and add them into each 32-bit lane."""

from typing import NamedTuple

from samebits.compiler.cpu.isa import Isa
from samebits.compiler.ir import Reg
from samebits.compiler.lowering import llvm_type, shuffle
from samebits.formula.types import I8, I16, I32, U8, Type


class Dot(NamedTuple):
    lanes: int
    x: Type
    w: Type  # as it is kept. Beside int16, int8 is widened as it is loaded.
    cycles: float
    intrinsic: str | None = None  # without one, plain IR
    accumulates: bool = False  # the intrinsic does
    saturates: bool = False  # each pair of products, to int16

    @property
    def depth(self) -> int:
        return 4 // self.x.itemsize

    @property
    def is_vnni(self) -> bool:
        return self.accumulates and "x86" in str(self.intrinsic)

    @property
    def declaration(self) -> str:
        """Older LLVMs give these 32-bit operands. Newer ones upgrade what is declared so."""
        vector = llvm_type(I32, self.lanes)
        return f"declare {vector} @{self.intrinsic}({vector}, {vector}, {vector})\n" * self.is_vnni

    def weights(self, address: Reg) -> Reg:
        items = self.lanes * self.depth
        kept = address.load(llvm_type(self.w, items), min(items * self.w.itemsize, 64))
        return kept.to("sext", llvm_type(self.x, items))

    def __call__(self, total: Reg, x: Reg, w: Reg, *, saturate: bool = False) -> Reg:
        """`total`, which may be int64, plus the products. Pairs of int16s may saturate."""
        vector = llvm_type(I32, self.lanes)
        if saturate:
            both = self.products(x, w)
            for bound, end in (("smin", 2**15 - 1), ("smax", -(2**15))):
                both = x.code.call(vector, f"llvm.{bound}", both, f"{vector} splat (i32 {end})")
            return total + both
        if not self.accumulates or total.type != vector:
            return total + self.products(x, w).to("sext", total.type)
        operands = (own.to("bitcast", vector if self.is_vnni else w.type) for own in (x, w))
        return total.code.call(vector, str(self.intrinsic), total, *operands)

    def products(self, x: Reg, w: Reg) -> Reg:
        code, vector, items = x.code, llvm_type(I32, self.lanes), self.lanes * self.depth
        x = x.to("bitcast", w.type)
        if self.accumulates:
            return self(code.literal("zeroinitializer", vector), x, w)
        if self.intrinsic is None:
            wide = x.to("sext", llvm_type(I32, items)) * w.to("sext", llvm_type(I32, items))
            return shuffle(wide, I32, range(0, items, 2)) + shuffle(wide, I32, range(1, items, 2))
        if not self.saturates:
            return code.call(vector, self.intrinsic, x, w)
        pairs = code.call(llvm_type(I16, 2 * self.lanes), self.intrinsic, x, w)
        ones = code.literal("splat (i16 1)", pairs.type)
        return code.call(vector, _X86_WORDS[self.lanes], pairs, ones)


_X86_WORDS = {
    4: "llvm.x86.sse2.pmadd.wd",
    8: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.avx512.pmaddw.d.512",
}
_X86_BYTES = {
    4: "llvm.x86.ssse3.pmadd.ub.sw.128",
    8: "llvm.x86.avx2.pmadd.ub.sw",
    16: "llvm.x86.avx512.pmaddubs.w.512",
}


def dots(isa: Isa) -> list[Dot]:
    """The widest come first. The cycles of AVX2 were measured on Zen 3."""
    if isa.is_arm:
        quads = Dot(4, I8, I8, 0.5, "llvm.aarch64.neon.sdot.v4i32.v16i8", accumulates=True)
        return [Dot(4, I16, I16, 2), Dot(4, I16, I8, 2), *[quads] * isa.has("dotprod")]
    found = []
    for lanes in (16, 8, 4)[0 if isa.has("avx512bw") else 1 if isa.has("avx2") else 2 :]:
        slower = 1.3 if lanes == 16 else 1  # half of these processors have half the units for 512
        if isa.has("avx512vnni") or (isa.has("avxvnni") and lanes < 16):
            name = f"llvm.x86.avx512.vpdp{{}}.{32 * lanes}".format
            words = Dot(lanes, I16, I16, 0.5 * slower, name("wssd"), accumulates=True)
            found.append(words._replace(x=U8, w=I8, intrinsic=name("busd")))
        else:
            words = Dot(lanes, I16, I16, 0.62 * slower, _X86_WORDS[lanes])
        if isa.has("avx2") or isa.has("sse4.2"):  # beside VNNI, for the dialects that saturate
            found.append(Dot(lanes, U8, I8, 1.04 * slower, _X86_BYTES[lanes], saturates=True))
        found += [words, words._replace(w=I8)]
    return found


def word_dots(isa: Isa) -> list[Dot]:
    """Those that take any codes and any weights."""
    return [dot for dot in dots(isa) if dot.w == I16]


def registers(isa: Isa) -> int:
    return 32 if isa.is_arm or isa.has("avx512bw") else 16
