"""How many threads the CPU kernels use."""

import ctypes
import operator
import os
from pathlib import Path

from samebits.compiler.cpu.jit import address_of, jit
from samebits.compiler.cpu.pool import MAX_THREADS

_IMPORTING_PROCESS = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process's flags


def set_num_threads(n: int) -> None:
    """Use up to `n` threads. PyTorch tensors follow `torch.get_num_threads()` instead."""
    try:
        n = operator.index(n)
    except TypeError:
        raise TypeError(f"set_num_threads: n must be an integer, not {n!r}.") from None
    if not 1 <= n <= MAX_THREADS:
        raise ValueError(f"set_num_threads: n must be from 1 to {MAX_THREADS}, not {n}.")
    jit().pool.threads = n


def get_num_threads() -> int:
    """At first `OMP_NUM_THREADS`, or else the number of CPUs that this process may run on."""
    return min(int(jit().pool.threads), MAX_THREADS)


def adopt_openmp(library: str) -> None:
    """Let calls that ask for it use the OpenMP runtime that `library` has loaded, if it has one.

    After a fork that runtime would wait for threads that are gone, so our own pool serves.
    """
    symbols = ctypes.CDLL(library)
    if not _is_forked() and hasattr(symbols, "GOMP_parallel"):
        jit().pool.openmp_thread_number = address_of(symbols.omp_get_thread_num)
        jit().pool.openmp_parallel = address_of(symbols.GOMP_parallel)


def _is_forked() -> bool:
    """The fork may have come before this module's import, which only the system can tell."""
    status = Path("/proc/self/stat")
    flags = int(status.read_bytes().rpartition(b")")[2].split()[6]) if status.exists() else 0
    return bool(flags & _FORKED_WITHOUT_EXEC) or os.getpid() != _IMPORTING_PROCESS
