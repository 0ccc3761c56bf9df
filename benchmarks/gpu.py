"""Runs the GPU tests and the GPU benchmark, and writes build/gpu-report.md."""

import multiprocessing
import os
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

from benchmarks.gpu_cells import CELLS
from benchmarks.timing import medians
from tests.support.bits import arrays_in
from tests.support.gpu import DEVICE, assert_same_tensors

SHAPES = {
    "68K": (36, 40, 48),
    "1M": (96, 104, 112),
    "32M": (312, 320, 336),
    "256M": (624, 640, 672),
}
LARGE = ("32M", "256M")
WORKERS = min(os.cpu_count(), 10)
warnings.simplefilter("ignore")


def fill_the_compilers_cache(name):
    for shape in SHAPES.values():
        if compiled := CELLS[name](torch.randn(shape, device=DEVICE)).compiled:
            compiled()
        torch.cuda.empty_cache()


def measure(name, x, on_cpu):
    """Our microseconds, how many times longer each peer takes, and our share of the bandwidth."""
    expected = arrays_in(CELLS[name](on_cpu).ours())
    traffic, *functions = CELLS[name](x)
    for pair in zip(arrays_in(functions[0]()), expected, strict=True):
        assert_same_tensors(*pair, name)
    functions.append(partial(torch.empty_like(x).copy_, x))
    times = medians({i: f for i, f in enumerate(functions) if f}, torch.cuda.synchronize)
    ours, own, compiled, copying = map(times.get, range(4))
    return ours, own and own / ours, compiled and compiled / ours, copying * traffic / 8 / ours


def table():
    yield "| cell | size | µs | x PyTorch | x torch.compile | copy bandwidth |"
    yield "|---|--:|--:|--:|--:|--:|"
    rows = []
    for size, shape in SHAPES.items():
        x = torch.randn(shape, device=DEVICE)
        on_cpu = x.cpu()
        for name in CELLS:
            ours, own, compiled, share = measure(name, x, on_cpu)
            rows.append((own, compiled, share if size in LARGE else None))
            ratios = " | ".join(f"{ratio:.2f}" if ratio else "-" for ratio in (own, compiled))
            yield f"| {name} | {size} | {ours:,.1f} | {ratios} | {share:.0%} |"
    own, compiled, shares = ([*filter(None, column)] for column in zip(*rows, strict=True))
    yield (
        f"\nGeometric mean: {geometric_mean(own):.1f}x PyTorch's own kernels, and "
        f"{geometric_mean(compiled):.1f}x `torch.compile`, which is ahead in "
        f"{sum(ratio < 1 for ratio in compiled)} of {len(compiled)} cells. Of the "
        f"{len(shares)} large cells, {sum(share >= 0.9 for share in shares)} reach 90% of "
        "the copy's bandwidth."
    )


def main():
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU and a CUDA build of PyTorch.")
    tests = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=line", f"-n{WORKERS}", "tests/gpu"],
        env=os.environ | {"OMP_NUM_THREADS": "2", "PYTEST_ADDOPTS": "--disable-warnings"},
        stdout=subprocess.PIPE,
        text=True,
    )
    title = f"# {torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    print(head := f"{title}\n\n```\n{tests.stdout}```\n", flush=True)
    with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
        pool.map(fill_the_compilers_cache, CELLS, chunksize=1)
    lines = [head]
    for line in table():
        print(line, flush=True)
        lines.append(line)
    Path("build").mkdir(exist_ok=True)
    Path("build/gpu-report.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
