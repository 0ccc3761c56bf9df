"""The neighbouring threads that share a tile, and how they combine their reductions."""

from samebits.compiler.ir import Function, Reg, Variable
from samebits.compiler.lowering import Lowering
from samebits.formula.op import Op
from samebits.formula.value import Value

BLOCK = 256  # threads, at most
WARP = 32
SHARED_MEMORY = f"@of_warps = internal addrspace(3) global [{BLOCK // WARP} x i64] undef, align 8\n"


def special_register(code: Function, name: str) -> Reg:
    return code.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}.x").to("zext", "i64")


class Team:
    """Its size is a power of two. If it reduces and is larger than a warp, it is a whole block."""

    def __init__(self, size: Reg, thread: Reg) -> None:
        self.code, self.size, self.member = size.code, size, thread & size - 1
        self._first_in_warp = thread - self.member & WARP - 1

    def combined(self, reduction: Value, own: Reg, lowering: Lowering) -> Reg:
        """Every member gets the team's result."""
        lanes = lowering.lanes
        if reduction.op is Op.TOTAL:
            # The team's vectors together are the CPU's lanes, and are halved as they are.
            return lowering.fold_lanes(
                reduction, self._of_warp(reduction, own, lanes, lowering), lanes
            )
        own = lowering.fold_lanes(reduction, own, lanes)
        return self._of_block(reduction, self._of_warp(reduction, own, 1, lowering), lowering)

    def _of_warp(self, reduction: Value, own: Reg, lanes: int, lowering: Lowering) -> Reg:
        code, size, so_far = self.code, self.size.at_most(WARP), Variable(own)
        members = (((code.literal(1) << size) - 1) << self._first_in_warp).to("trunc", "i32")
        distance = Variable(size // 2)
        with code.loop() as leave_if:
            leave_if(distance.get().equals(0))
            words = lanes * reduction.type.itemsize // 4
            other = _exchange(so_far.get(), words, members, distance.get())
            so_far.set(lowering.combine(reduction, other, so_far.get()))
            distance.set(distance.get() // 2)
        return so_far.get()

    def _of_block(self, reduction: Value, own: Reg, lowering: Lowering) -> Reg:
        code, so_far = self.code, Variable(own)
        shared, size = code.literal("@of_warps", "ptr addrspace(3)"), reduction.type.itemsize
        with code.when(self.size > WARP):
            with code.when((self.member & WARP - 1).equals(0)):
                shared.at(self.member // WARP, "i64").store(own, size)
            _wait_for_block(code)
            with code.range(0, self.size // WARP) as warp:
                other = shared.at(warp, "i64").load(own.type, size)
                so_far.set(lowering.combine(reduction, other, so_far.get()))
            _wait_for_block(code)  # before the next reduction writes there
        return so_far.get()


def _wait_for_block(code: Function) -> None:
    code.call("void", "llvm.nvvm.bar.sync", "i32 0")


def _exchange(value: Reg, words: int, members: Reg, distance: Reg) -> Reg:
    """`value` as the thread holds it whose number differs from this one's in the bit `distance`."""
    code, lane = value.code, distance.to("trunc", "i32")
    if not words:
        return _exchange(value.to("zext", "i32"), 1, members, distance).to("trunc", value.type)
    vector = value.to("bitcast", f"<{words} x i32>")
    for index in range(words):
        word = code.value("i32", f"extractelement {vector}, i32 {index}")
        word = code.call(
            "i32", "llvm.nvvm.shfl.sync.bfly.i32", members, word, lane, f"i32 {WARP - 1}"
        )
        vector = code.value(vector.type, f"insertelement {vector}, {word}, i32 {index}")
    return vector.to("bitcast", value.type)
