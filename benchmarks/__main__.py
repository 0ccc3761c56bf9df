"""Times every cell against its peers, checks its bits, and prints the tables in Markdown."""

import argparse
import math
import os
import re
import sys
import warnings
from importlib.metadata import version

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
warnings.simplefilter("ignore")

import numpy as np  # noqa: E402
import torch  # noqa: E402

import samebits as sb  # noqa: E402
from benchmarks.cell import HEADER, hold, row, size_name, summary  # noqa: E402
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
        print(f"\n### {suite}\n\n{HEADER}")
        results = []
        for name, shape, function in cells:
            x = data[: math.prod(shape)].reshape(shape).copy()
            results.append(hold(name, x.size, function(x)))
            print(row(results[-1]), flush=True)
        # A framework's own overhead is most of a small call, so its means start at 64K.
        counted = [r for r in results if suite != "training" or r.size >= 2**16]
        print(f"\n{summary(counted or results)}")


main()
