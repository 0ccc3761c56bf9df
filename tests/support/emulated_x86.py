"""Runs code for AVX-512 and VNNI on any processor with AVX2, by writing out their intrinsics."""

import re

from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.jit import jit


def _emulation(name, lanes):
    """An x86 dot product in plain IR, as Intel's manual defines it."""
    depth = 4 if "busd" in name else 2
    item, x_widening = ("i8", "zext") if re.search("busd|ub", name) else ("i16", "sext")
    items, result = lanes * depth, f"<{lanes} x {'i16' if 'ub' in name else 'i32'}>"
    narrow, wide, sums = f"<{items} x {item}>", f"<{items} x i32>", f"<{lanes} x i32>"
    given = sums if "vpdp" in name else narrow
    lines = [f"%s0 = add {sums} zeroinitializer, {'%t' if 'vpdp' in name else 'zeroinitializer'}"]
    for own, widening in (("x", x_widening), ("w", "sext")):
        lines += [f"%{own}1 = bitcast {given} %{own} to {narrow}"]
        lines += [f"%{own}2 = {widening} {narrow} %{own}1 to {wide}"]
    lines += [f"%p = mul {wide} %x2, %w2"]
    for k in range(depth):
        picks = ", ".join(f"i32 {at}" for at in range(k, items, depth))
        lines += [f"%p{k} = shufflevector {wide} %p, {wide} poison, {sums} <{picks}>"]
        lines += [f"%s{k + 1} = add {sums} %s{k}, %p{k}"]
    if "ub" in name:
        lines += [f"%low = call {sums} @llvm.smin({sums} %s2, {sums} splat (i32 32767))"]
        lines += [f"%both = call {sums} @llvm.smax({sums} %low, {sums} splat (i32 -32768))"]
    lines += [
        f"%r = trunc {sums} %both to {result}" if "ub" in name else f"%r = freeze {sums} %s{depth}"
    ]
    operands = f"{sums} %t, " * ("vpdp" in name) + f"{given} %x, {given} %w"
    body = "\n".join(lines)
    return (
        f"define internal {result} @emulated.{name}({operands}) {{\n{body}\nret {result} %r\n}}\n"
    )


_ROUNDING = """
define internal <16 x i32> @emulated.mask.cvtps2dq.512(<16 x float> %x, <16 x i32>, i16, i32) {
%r = call <16 x float> @llvm.rint(<16 x float> %x)
%i = call <16 x i32> @llvm.fptosi.sat(<16 x float> %r)
%fits = fcmp olt <16 x float> %r, splat (float 2147483648.0)
%s = select <16 x i1> %fits, <16 x i32> %i, <16 x i32> splat (i32 -2147483648)
ret <16 x i32> %s
}"""

_PERMUTING = """
define internal <64 x i8> @emulated.vpermi2var.qi.512(<64 x i8> %a, <64 x i8> %i, <64 x i8> %b) {
%both = alloca [2 x <64 x i8>]
%second = getelementptr <64 x i8>, ptr %both, i64 1
store <64 x i8> %a, ptr %both
store <64 x i8> %b, ptr %second
%low = and <64 x i8> %i, splat (i8 127)
%at = getelementptr i8, ptr %both, <64 x i8> %low
%r = call <64 x i8> @llvm.masked.gather.v.p(
    <64 x ptr> %at, i32 1, <64 x i1> splat (i1 true), <64 x i8> poison)
ret <64 x i8> %r
}"""


def emulate(features):
    """From now on this process makes code for an AVX2 processor that has these features too."""
    real, load = jit().isa, jit().load

    def emulated(source, name):
        source = re.sub(r"declare .*avx512.*\n", "", source).replace("llvm.x86.avx512", "emulated")
        for own, bits in set(re.findall(r"@emulated\.((?:vpdp|pm)[\w.]+\.(\d+))", source)):
            source += _emulation(own, int(bits) // (16 if "ub" in own else 32))
        return load(source + _ROUNDING + _PERMUTING * ("vpermi2var" in source), name)

    jit().isa, jit().load = Isa(real.triple, real.cpu, f"+avx2,+fma,+f16c,{features}"), emulated
