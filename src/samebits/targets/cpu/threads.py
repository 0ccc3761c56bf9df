"""How many threads the CPU kernels use."""

import operator

from samebits.targets.cpu.jit import jit
from samebits.targets.cpu.pool import MAX_THREADS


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
