"""One job, every way of doing it, and how ours compares."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import torch

import samebits as sb
from benchmarks.timing import medians
from tests.support.bits import arrays_in, assert_same_bits
from tests.support.interpreter import interpreted

OWN = "runtime"
HEADER = (
    "| cell | size | µs | x fastest peer | that peer | x runtime | memory limit | goal |\n"
    "|---|--:|--:|--:|---|--:|--:|---|"
)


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


def movers_of(read, written):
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
    movers = movers_of(contest.read, contest.written)
    times = medians({"ours": contest.ours, **contest.peers, **movers})
    peers = {peer: times[peer] for peer in contest.peers}
    return Result(name, size, times["ours"], peers, min(times[mover] for mover in movers))


def size_name(size):
    return f"{size / 2**20:.0f}M" if size > 2**19 * 1.4 else f"{size / 2**10:.0f}K"


def row(result):
    own = f"{result.peers[OWN] / result.ours:.1f}" if OWN in result.peers else "-"
    cells = (
        result.name,
        size_name(result.size),
        f"{result.ours:,.{1 if result.ours < 100 else 0}f}",
        f"{result.speedup:.1f}",
        result.fastest,
        own,
        f"{result.limit / result.ours:.0%}",
        "met" if result.progress >= 1 else "behind" if result.speedup < 1 else "short",
    )
    return f"| {' | '.join(cells)} |"


def summary(results):
    against_own = [r.peers[OWN] / r.ours for r in results if OWN in r.peers]
    against_fastest = geometric_mean(r.speedup for r in results)
    return (
        f"Geometric mean over {len(results)} cells: {against_fastest:.1f}x the fastest peer"
        + (f", {geometric_mean(against_own):.1f}x the runtime" if against_own else "")
        + f". {sum(r.progress >= 1 for r in results)} meet the goal, "
        + f"and {sum(r.speedup < 1 for r in results)} are behind a peer."
    )
