"""A kernel as PTX text."""

import re
from typing import Protocol

from samebits.compiler import llvm

# PTX for one of these also runs on every later GPU.
ARCHITECTURES = (70, 75, 80, 86, 89, 90, 100, 120)

# For later ones LLVM pairs float32 steps, and ptxas fuses those in spite of their rounding suffix.
_LAST_UNPAIRED = 90
_STORE = re.compile(r"(st\.\S+\.[bu](8|16|32)\s+\[.*\],)(.*);")
_REGISTER = re.compile(r"%(rd?)\d+")


class Kernel(Protocol):
    """All that a kernel is specialised on. Equal ones are compiled once."""

    def ir(self) -> str: ...


def ptx(spec: Kernel, architecture: str) -> str:
    if architecture not in (known := [f"sm_{number}" for number in ARCHITECTURES]):
        raise ValueError(f"target must be cpu or one of {', '.join(known)}, not {architecture!r}.")
    with llvm.LOCK:
        machine = llvm.machine(
            "nvptx64-nvidia-cuda", f"sm_{min(int(architecture[3:]), _LAST_UNPAIRED)}"
        )
        text = machine.emit_assembly(llvm.optimised(spec.ir(), machine))
    return _STORE.sub(_narrowed_first, text)


def _narrowed_first(store: re.Match[str]) -> str:
    """LLVM leaves it to a store to drop a register's high bits.

    If a float instruction wrote that register, ptxas (12.8 to 13.0 at least) stores its value as an
    integer instead. An explicit conversion costs nothing, and keeps the bits.
    """
    bits = max(int(store[2]), 16)
    steps: list[str] = []

    def narrowed(register: re.Match[str]) -> str:
        own, name = 64 if register[1] == "rd" else 32, f"low{len(steps)}"
        if own == bits:
            return register[0]
        steps.append(f".reg .b{bits} {name}; cvt.u{bits}.u{own} {name}, {register[0]};")
        return name

    operands = _REGISTER.sub(narrowed, store[3])
    return f"{{ {' '.join(steps)} {store[1]}{operands}; }}" if steps else store[0]
