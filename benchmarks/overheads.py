"""What is paid before any element is: starting up, and each small call."""

import statistics
import subprocess
import sys
import time

import numpy as np
import torch

import samebits as sb
from benchmarks.timing import medians

FIRST_CALL = """
import time, numpy
start = time.perf_counter()
import samebits as sb
sb.quantize(numpy.ones(1000, "f4"), sb.Affine(0.1), "pytorch")
print(time.perf_counter() - start)
"""


class Empty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, dy):
        return dy


def run_python(*arguments):
    start = time.perf_counter()
    output = subprocess.run([sys.executable, *arguments], check=True, capture_output=True).stdout
    return time.perf_counter() - start, output


x, grid = np.ones(1000, np.float32), sb.Affine(0.1, 3)
tensor = torch.ones(1000, requires_grad=True)
first_call = statistics.median(float(run_python("-c", FIRST_CALL)[1]) for _ in range(7))
compare = statistics.median(run_python("-m", "samebits", "compare")[0] for _ in range(5))
print(f"| import and first call, beyond NumPy | {first_call:.2f} s |")
print(f"| `samebits compare` on its sample | {compare:.2f} s |")
calls = {
    "`quantize`, NumPy": lambda: sb.quantize(x, grid, "pytorch"),
    "`quantize`, NumPy, with a new `Affine`": lambda: sb.quantize(x, sb.Affine(0.1, 3), "pytorch"),
    "`fake_quantize`, a tensor that requires gradients": lambda: sb.fake_quantize(
        tensor, grid, "pytorch"
    ),
    "an empty `autograd.Function`, for comparison": lambda: Empty.apply(tensor),
}
for name, microseconds in medians(calls).items():
    print(f"| {name} | {microseconds:.1f} µs |")
