"""Times every cell against its peers, checks its bits, and prints the tables in Markdown."""

import argparse
import math
import os
import re
import sys
import warnings
from importlib.metadata import version
from statistics import geometric_mean

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
warnings.simplefilter("ignore")

import numpy as np  # noqa: E402
import torch  # noqa: E402

import samebits as sb  # noqa: E402
from benchmarks.cell import OWN, hold  # noqa: E402
from benchmarks.suites import SUITES  # noqa: E402
from samebits.compiler.cpu.isa import host  # noqa: E402

PACKAGES = (
    "numpy",
    "llvmlite",
    "torch",
    "jax",
    "tensorflow-cpu",
    "onnxruntime",
    "ai-edge-litert",
    "executorch",
)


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


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="the default is all")
    parser.add_argument("--match", default="", help="a pattern for 'NAME SIZE'")
    arguments = parser.parse_args()
    torch.set_num_threads(sb.get_num_threads())
    versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    print(
        f"{host().cpu}, {host().name}, {sb.get_num_threads()} threads. Python "
        f"{sys.version.split()[0]}, {versions}."
    )

    data = np.random.default_rng(0).standard_normal(34_000_000, np.float32)
    for suite in arguments.suite or SUITES:
        cells = [
            c
            for c in SUITES[suite]
            if re.search(arguments.match, f"{c[0]} {size_name(math.prod(c[1]))}")
        ]
        if not cells:
            continue
        print(
            f"\n### {suite}\n\n| cell | size | µs | x fastest peer | that peer | x runtime "
            "| memory limit | goal |"
        )
        print("|---|--:|--:|--:|---|--:|--:|---|")
        results = []
        for name, shape, function in cells:
            x = data[: math.prod(shape)].reshape(shape).copy()
            results.append(hold(name, x.size, function(x)))
            print(row(results[-1]), flush=True)
        # A framework's own overhead is most of a small call, so its means start at 64K.
        counted = [r for r in results if suite != "training" or r.size >= 2**16]
        print(f"\n{summary(counted or results)}")


main()
