"""Loads generated code into this process."""

import ctypes
import os
import sys
from collections.abc import Callable

import llvmlite.binding as llvm

from samebits.targets import compiler
from samebits.targets.cpu.isa import host
from samebits.targets.cpu.kernel import KernelSpec, kernel_ir
from samebits.targets.cpu.launcher import PYTHON_API, launcher_ir
from samebits.targets.cpu.pool import PoolState

_METH_FASTCALL = 0x80


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Jit:
    def __init__(self) -> None:
        self.isa = isa = host()
        if not (isa.is_x86 or isa.is_arm):
            raise RuntimeError(f"samebits runs on x86-64 and AArch64, not on {isa.triple}.")
        self._machine = compiler.machine(isa.triple, isa.model, isa.features, jit=True)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine)
        self._kernels: dict[KernelSpec, int] = {}

        for name in PYTHON_API:
            llvm.add_symbol(name, address_of(getattr(ctypes.pythonapi, name)))
        if sys.platform == "win32":
            llvm.add_symbol("yield_processor", address_of(ctypes.windll.kernel32.SwitchToThread))
        else:
            llvm.add_symbol("yield_processor", address_of(ctypes.CDLL(None).sched_yield))
        entry = self.load(launcher_ir(isa), "launch")

        self.pool = PoolState.from_address(self._engine.get_global_value_address("pool"))
        self.hire = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(self.address("hire"))
        self._definition = _MethodDefinition(b"launch", entry, _METH_FASTCALL, None)
        new_function = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
            ("PyCFunction_NewEx", ctypes.pythonapi)
        )
        self.launch: Callable[..., int] = new_function(
            ctypes.addressof(self._definition), None, None
        )
        # Workers still run this code while the interpreter shuts down, so it is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_threads)

    def load(self, source: str, name: str) -> int:
        with compiler.LOCK:
            self._engine.add_module(compiler.optimised(source, self._machine))
            self._engine.finalize_object()
            return self.address(name)

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))

    def kernel(self, spec: KernelSpec) -> int:
        with compiler.LOCK:
            if spec not in self._kernels:
                name = f"kernel{len(self._kernels)}"
                self._kernels[spec] = self.load(kernel_ir(name, spec, self.isa), name)
            return self._kernels[spec]

    def _forget_threads(self) -> None:
        """A child has none of its parent's threads, and OpenMP would wait for them forever."""
        threads = self.pool.threads
        ctypes.memset(ctypes.addressof(self.pool), 0, ctypes.sizeof(self.pool))
        self.pool.threads = threads


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


_started: list[Jit] = []


def jit() -> Jit:
    with compiler.LOCK:
        if not _started:
            _started.append(Jit())
            _started[0].pool.threads = _default_threads()
        return _started[0]


def _default_threads() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(outermost) if outermost.isdecimal() and int(outermost) else usable or 1
