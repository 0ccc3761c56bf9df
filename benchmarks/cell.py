"""One job, every way of doing it, and how ours compares."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

import samebits as sb
from benchmarks.timing import medians
from tests.support.bits import arrays_in, assert_same_bits
from tests.support.interpreter import interpreted

OWN = "runtime"


@dataclass
class Contest:
    ours: Callable
    expected: Callable  # gives our result on NumPy arrays, for the interpreter to run
    peers: dict  # the runtime's own operator is under OWN
    read: int  # bytes
    written: int
    to_numpy: Callable = field(default=np.asarray)


class Result(NamedTuple):
    name: str
    size: int
    ours: float
    peers: dict
    limit: float

    @property
    def fastest(self):
        return min(self.peers, key=self.peers.get)

    @property
    def speedup(self):
        return self.peers[self.fastest] / self.ours

    @property
    def progress(self):
        """1 or more where the cell meets its goal."""
        return max(self.speedup / 2, self.limit / self.ours / 0.85)


def _movers(read, written):
    """Moving the bytes and no more: by PyTorch's copy, and by our cheapest kernel of that ratio."""
    source, target = torch.ones(2, (read + written) // 8).unbind()
    movers = {"copy": lambda: target.copy_(source)}
    grid, count = sb.Affine(1.0), max(read, written) // 4
    floats = np.ones(count, np.float32)
    if read >= 3 * written:
        codes = np.ones(count, np.int8)
        movers["narrow"] = lambda: sb.quantize(floats, grid, "pytorch", out=codes)
    elif written >= 3 * read:
        q = sb.Quantized(np.ones(count, np.int8), grid)
        movers["widen"] = lambda: sb.dequantize(q, "pytorch", out=floats)
    else:
        x, y = np.ones((2, (read + written) // 8), np.float32)
        movers["pass on"] = lambda: sb.fake_quantize(x, grid, "pytorch", out=y)
    return movers


def hold(name, size, contest):
    got, expected = arrays_in(contest.ours()), arrays_in(interpreted(contest.expected))
    for actual, wanted in zip(got, expected, strict=True):
        assert_same_bits(contest.to_numpy(actual).reshape(np.shape(wanted)), wanted)
    del got, expected
    movers = _movers(contest.read, contest.written)
    times = medians({"ours": contest.ours, **contest.peers, **movers})
    peers = {peer: times[peer] for peer in contest.peers}
    return Result(name, size, times["ours"], peers, min(times[mover] for mover in movers))
