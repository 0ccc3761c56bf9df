"""Loads generated code into this process."""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

from llvmlite import binding

from samebits.compiler import llvm
from samebits.compiler.cpu.isa import host
from samebits.compiler.cpu.launcher import launcher_ir
from samebits.compiler.cpu.pool import PoolState
from samebits.compiler.cpu.python import API, DECLARATIONS
from samebits.compiler.cpu.work import Kernel
from samebits.compiler.ir import Function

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
        self._machine = llvm.machine(isa.triple, isa.model, isa.features, jit=True)
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), self._machine)
        self._kernels: dict[Kernel, int] = {}

        for name in API:
            binding.add_symbol(name, address_of(getattr(ctypes.pythonapi, name)))
        if sys.platform == "win32":
            binding.add_symbol("yield_processor", address_of(ctypes.windll.kernel32.SwitchToThread))
        else:
            binding.add_symbol("yield_processor", address_of(ctypes.CDLL(None).sched_yield))
        entry = self.load(launcher_ir(isa), "launch")

        self.pool = PoolState.from_address(self._engine.get_global_value_address("pool"))
        self.hire = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(self.address("hire"))
        self._definitions: list[_MethodDefinition] = []
        self.launch: Callable[..., int] = self._builtin_at(entry, "launch")
        # Workers still run this code while the interpreter shuts down, so it is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_threads)

    def load(self, source: str, name: str) -> int:
        with llvm.LOCK:
            self._engine.add_module(llvm.optimised(source, self._machine))
            self._engine.finalize_object()
            return self.address(name)

    def builtin(self, code: Function) -> Callable[..., Any]:
        """A Python function from code for (self, arguments, their count)."""
        return self._builtin_at(self.load(DECLARATIONS + str(code), code.name), code.name)

    def _builtin_at(self, address: int, name: str) -> Callable[..., Any]:
        self._definitions.append(own := _MethodDefinition(name.encode(), address, _METH_FASTCALL))
        new = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        function: Callable[..., Any] = new(("PyCFunction_NewEx", ctypes.pythonapi))(
            ctypes.addressof(own), None, None
        )
        return function

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))

    def kernel(self, spec: Kernel) -> int:
        with llvm.LOCK:
            if spec not in self._kernels:
                name = f"kernel{len(self._kernels)}"
                self._kernels[spec] = self.load(spec.ir(name, self.isa), name)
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
    with llvm.LOCK:
        if not _started:
            _started.append(Jit())
            _started[0].pool.threads = _default_threads()
        return _started[0]


def _default_threads() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(outermost) if outermost.isdecimal() and int(outermost) else usable or 1
