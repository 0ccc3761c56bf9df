"""The instruction set that code is generated for."""

import os
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

# Values of SAMEBITS_MAX_ISA: LLVM's name for each level, and the features that we ask about.
_X86_LEVELS = {
    "avx2": ("x86-64-v3", "+avx2,+fma,+f16c"),
    "sse4": ("x86-64-v2", "+sse4.2"),
    "sse2": ("x86-64", "+sse2"),
}


@dataclass(frozen=True)
class Isa:
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def model(self) -> str:
        """What LLVM tunes for. It aborts on some Arm cores' names, and the features say enough."""
        return "generic" if self.is_arm else self.cpu

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or self.has("f16c")

    @property
    def has_fma(self) -> bool:
        return self.is_arm or self.has("fma")

    def masks(self, itemsize: int) -> bool:
        """Whether part of a vector of such items can be loaded and stored in one instruction."""
        return self.has("avx512bw") or (self.has("avx2") and itemsize >= 4)

    @property
    def name(self) -> str:
        known = {"avx512bw": "AVX-512", "avx2": "AVX2", "sse4.2": "SSE4", "sse2": "SSE2"}
        fallback = "NEON" if self.is_arm else self.cpu
        return next((name for feature, name in known.items() if self.has(feature)), fallback)


@cache
def host() -> Isa:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Some systems do not say, and the processor's name then implies them.
        features = ""
    native = Isa(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    limit = os.environ.get("SAMEBITS_MAX_ISA")
    if not limit:
        return native
    if limit not in _X86_LEVELS:
        raise ValueError(f"SAMEBITS_MAX_ISA must be one of {list(_X86_LEVELS)}, not {limit!r}.")
    cpu, features = _X86_LEVELS[limit]
    available = all(native.has(feature[1:]) for feature in features.split(","))
    return Isa(native.triple, cpu, features) if available else native
