"""Each step as LLVM instructions, on any number of lanes. Shared by the CPU and the GPU.

No instruction carries a fast-math flag, so LLVM may neither fuse nor reorder.
"""

import struct
from collections.abc import Callable, Mapping, Sequence

from samebits.compiler.expansions import expand
from samebits.compiler.ir import Function, Reg, Variable
from samebits.formula.op import Op, of_nothing
from samebits.formula.types import BOOL, F16, F32, F64, Type
from samebits.formula.value import Value, constant

# For floats, signed integers and unsigned integers.
_ARITHMETIC = {
    Op.ADD: ("fadd", "add", "add"),
    Op.SUB: ("fsub", "sub", "sub"),
    Op.MUL: ("fmul", "mul", "mul"),
    Op.DIV: ("fdiv", "", ""),
    Op.AND: ("", "and", "and"),
    Op.OR: ("", "or", "or"),
    Op.XOR: ("", "xor", "xor"),
    Op.SHL: ("", "shl", "shl"),
    Op.SHR: ("", "ashr", "lshr"),
}
_COMPARISONS = {
    Op.LT: ("fcmp olt", "icmp slt", "icmp ult"),
    Op.LE: ("fcmp ole", "icmp sle", "icmp ule"),
    Op.EQ: ("fcmp oeq", "icmp eq", "icmp eq"),
}
_INTRINSICS = {
    Op.FMA: "fma",
    Op.SQRT: "sqrt",
    Op.ABS: "fabs",
    Op.COPYSIGN: "copysign",
    Op.RINT: "rint",
    Op.FLOOR: "floor",
    Op.TRUNC: "trunc",
}
_COMBINATIONS = {Op.LOWEST: Op.MIN, Op.HIGHEST: Op.MAX, Op.TOTAL: Op.ADD, Op.SUM: Op.ADD}


def llvm_type(type: Type, lanes: int = 1) -> str:
    """The 16-bit floats are only ever converted, so they travel as integers."""
    scalar = {F32: "float", F64: "double", BOOL: "i1"}.get(type, f"i{8 * type.itemsize}")
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _kind(type: Type) -> int:
    return 0 if type in (F32, F64) else 1 if type.kind == "i" else 2


def shuffle(vector: Reg, type: Type, lanes: Sequence[int]) -> Reg:
    """Some of a vector's lanes."""
    if lanes_of(vector) == 1:
        return splat(vector, len(lanes))
    if len(lanes) == 1:
        return vector.code.value(llvm_type(type), f"extractelement {vector}, i32 {lanes[0]}")
    picks = ", ".join(f"i32 {lane}" for lane in lanes)
    instruction = f"shufflevector {vector}, {vector.type} poison, <{len(lanes)} x i32> <{picks}>"
    return vector.code.value(llvm_type(type, len(lanes)), instruction)


def lanes_of(register: Reg) -> int:
    return int(register.type[1:].split()[0]) if register.type.startswith("<") else 1


def joined(vectors: Sequence[Reg], type: Type) -> Reg:
    """One vector from several, of which there are a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    low, high = joined(vectors[:half], type), joined(vectors[half:], type)
    lanes = 2 * lanes_of(low)
    picks = ", ".join(f"i32 {lane}" for lane in range(lanes))
    instruction = f"shufflevector {low}, {high}, <{lanes} x i32> <{picks}>"
    return low.code.value(llvm_type(type, lanes), instruction)


def splat(scalar: Reg, lanes: int) -> Reg:
    if lanes == 1:
        return scalar
    code, type = scalar.code, f"<{lanes} x {scalar.type}>"
    first = code.value(type, f"insertelement {type} poison, {scalar}, i32 0")
    return code.value(
        type, f"shufflevector {first}, {type} poison, <{lanes} x i32> zeroinitializer"
    )


def first_lanes(count: Reg, lanes: int) -> Reg:
    """A mask of the first `count` lanes. Made from bits, it would take AVX2 fifty instructions."""
    numbers = ", ".join(f"i32 {lane}" for lane in range(lanes))
    counts = splat(count.to("trunc", "i32"), lanes)
    own = count.code.literal(f"<{numbers}>" if lanes > 1 else 0, counts.type)
    return own.apply("icmp slt", counts, llvm_type(BOOL, lanes))


def gather(table: Reg, index: Reg, type: Type, lanes: int) -> Reg:
    """Each lane's entry of a table."""
    code, entry = table.code, llvm_type(type)
    if lanes == 1:
        return table.at(index, entry).load(entry)
    addresses = code.value(f"<{lanes} x ptr>", f"getelementptr {entry}, {table}, {index}")
    vector, every = llvm_type(type, lanes), f"<{lanes} x i1> splat (i1 true)"
    aligned = f"i32 {type.itemsize}"
    return code.call(
        vector, "llvm.masked.gather.v.p", addresses, aligned, every, f"{vector} poison"
    )


class Lowering:
    """Computes values at one place in a function, each of them once.

    `scalars` are known from further out and are the same in every lane. `fetch` may supply any
    other value, from memory; for those it returns None, the steps are emitted.
    """

    def __init__(
        self,
        code: Function,
        lanes: int,
        scalars: Mapping[Value, Reg],
        fetch: Callable[[Value], Reg | None],
        converts_float16: bool = True,
    ) -> None:
        self.code, self.lanes, self.scalars, self.fetch = code, lanes, scalars, fetch
        self.converts_float16 = converts_float16
        self.known: dict[Value, Reg] = {}

    def __getitem__(self, value: Value) -> Reg:
        pending = [value]
        while pending:
            step = pending.pop()
            if step in self.known:
                continue
            if register := self._supplied(step):
                self.known[step] = register
            elif missing := [arg for arg in self._operands(step) if arg not in self.known]:
                pending += (step, *reversed(missing))
            else:
                self.known[step] = self._emit(step)
        return self.known[value]

    def identity(self, reduction: Value) -> Reg:
        return self[constant(of_nothing(reduction.op, reduction.type), reduction.type)]

    def terms(self, reduction: Value, count: Reg | None) -> Reg:
        """What a reduction takes in here. Lanes from `count` on add nothing to it."""
        terms = self[reduction.args[0]]
        if count is None:
            return terms
        return first_lanes(count, self.lanes).choose(terms, self.identity(reduction))

    def combine(self, reduction: Value, term: Reg, so_far: Reg) -> Reg:
        """A NaN term leaves a minimum or maximum as it was."""
        return self.binary(_COMBINATIONS[reduction.op], reduction.type, term, so_far)

    def fold_lanes(self, reduction: Value, vector: Reg, lanes: int) -> Reg:
        while lanes > 1:
            lanes //= 2
            low, high = (shuffle(vector, reduction.type, range(s, s + lanes)) for s in (0, lanes))
            vector = self.combine(reduction, high, low)
        return vector

    def binary(self, op: Op, type: Type, a: Reg, b: Reg) -> Reg:
        if op in _COMPARISONS:
            return a.apply(_COMPARISONS[op][_kind(type)], b, llvm_type(BOOL, lanes_of(a)))
        if op in (Op.MIN, Op.MAX):
            return self.binary(Op.LT, type, *((a, b) if op is Op.MIN else (b, a))).choose(a, b)
        if op in (Op.SHL, Op.SHR):
            b = b & self[constant(8 * type.itemsize - 1, type)]
        return a.apply(_ARITHMETIC[op][_kind(type)], b)

    def _supplied(self, value: Value) -> Reg | None:
        if value.op is Op.CONSTANT:
            return self._literal(value)
        if value in self.scalars:
            return splat(self.scalars[value], self.lanes)
        return self.fetch(value)

    def _expanded(self, value: Value) -> Value:
        return expand(value, converts_float16=self.converts_float16)

    def _jumps(self, value: Value) -> bool:
        """Whether only one of its alternatives is computed."""
        is_steady = value.op is Op.BRANCH and value.args[0] in self.scalars and self.lanes > 1
        return is_steady or value.op is Op.SHORTCUT

    def _operands(self, value: Value) -> tuple[Value, ...]:
        """What must be known before the step is emitted."""
        if (expanded := self._expanded(value)) is not value:
            return (expanded,)
        return () if self._jumps(value) else value.args

    def _emit(self, value: Value) -> Reg:
        if (expanded := self._expanded(value)) is not value:
            return self[expanded]
        op, type = value.op, llvm_type(value.type, self.lanes)
        if op is Op.SHORTCUT:
            return self._branch(value, self.everywhere(value.args[0]))
        if self._jumps(value):
            return self._branch(value, self.scalars[value.args[0]])
        args = [self[arg] for arg in value.args]
        if op in _INTRINSICS:
            return self.code.call(type, f"llvm.{_INTRINSICS[op]}", *args)
        if op in (Op.CAST, Op.TO_INTEGER):
            return self._convert(args[0], value.args[0].type, value.type)
        if op in (Op.BITCAST, Op.REPEAT):
            return args[0].to("bitcast", type)
        if op is Op.LOOKUP:
            assert isinstance(value.label, bytes)
            return gather(self.code.constant(value.label), args[0], value.type, self.lanes)
        if op is Op.NEG:
            return self.code.value(type, f"fneg {args[0]}")
        if op in (Op.WHERE, Op.BRANCH):
            return args[0].choose(args[1], args[2])
        return self.binary(op, value.args[0].type, *args)

    def everywhere(self, condition: Value) -> Reg:
        return self[condition].to("bitcast", f"i{self.lanes}").equals(-1)

    def _branch(self, value: Value, condition: Reg) -> Reg:
        _, if_true, if_false = value.args
        result = Variable(self.code.literal("poison", llvm_type(value.type, self.lanes)))
        before = self.known
        for holds in self.code.branches(condition, likely=value.op is Op.SHORTCUT):
            self.known = dict(before)
            result.set(self[if_true if holds else if_false])
        self.known = before
        return result.get()

    def _convert(self, register: Reg, source: Type, target: Type) -> Reg:
        type = llvm_type(target, self.lanes)
        half = llvm_type(F32, self.lanes).replace("float", "half")
        if source == F16:
            return register.to("bitcast", half).to("fpext", type)
        if target == F16:
            return register.to("fptrunc", half).to("bitcast", type)
        wider = target.itemsize > source.itemsize
        if _kind(source) == _kind(target) == 0:
            return register.to("fpext" if wider else "fptrunc", type)
        if _kind(source) == 0:
            return register.to("fptosi" if target.kind == "i" else "fptoui", type)
        if _kind(target) == 0:
            return register.to("sitofp" if source.kind == "i" else "uitofp", type)
        return register.to(("sext" if source.kind == "i" else "zext") if wider else "trunc", type)

    def _literal(self, value: Value) -> Reg:
        if _kind(value.type) == 0:
            text = f"0x{struct.pack('>d', value.number).hex()}"
        else:
            text = str(int.from_bytes(value.number.tobytes(), "little", signed=True))
        if self.lanes > 1:
            text = f"splat ({llvm_type(value.type)} {text})"
        return self.code.literal(text, llvm_type(value.type, self.lanes))
